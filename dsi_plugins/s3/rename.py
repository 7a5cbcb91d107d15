"""Renames an object by copying it and deleting the source, since S3 has no rename request."""

import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from uuid import uuid4

from dsi_plugins.s3.bucket import Response, get_etag
from dsi_plugins.s3.part_layout import MIB, PartLayout
from dsi_plugins.s3.store import ObjectStore
from dsi_plugins.s3.tags import build_adler32_tag, parse_adler32_tag
from gftpd.dsi import STAGE_PREFIX, Changed, Failure, Unsupported

COPY_PART_BYTES = 128 * MIB
"""The size of one copy request. It is far below S3's 5 GiB limit, so that it ends within the timeout."""
ABANDONED_AFTER_SECONDS = 86_400
_RECORD_PATH_PREFIX = f"/{STAGE_PREFIX}rename-"
_MAX_CONCURRENT_PART_COPIES = 4
_COPIED_ATTRIBUTES = (
    "Metadata",
    "ContentType",
    "ContentEncoding",
    "ContentDisposition",
    "CacheControl",
    "StorageClass",
)


class ObjectRename:
    def __init__(
        self, store: ObjectStore, source_key: str, source_metadata: Response, target_key: str
    ) -> None:
        self._store, self._source_key, self._target_key = store, source_key, target_key
        self._capabilities = store.probe.get_capabilities()
        self._stage = uuid4().hex
        self._size, self._source_etag = source_metadata["ContentLength"], get_etag(source_metadata)
        self._attributes = {
            name: source_metadata[name] for name in _COPIED_ATTRIBUTES if name in source_metadata
        }
        self._copy_parameters = {
            "CopySource": {"Bucket": store.bucket.name, "Key": source_key},
            "CopySourceIfMatch": self._source_etag,
        }

    def move_object(self, replace: bool) -> None:
        tags = self._store.tags.read_tags(self._source_key) if self._capabilities.has_tags else None
        target_etag = self._copy_object(replace)
        is_source_unchanged = self._is_source_unchanged()
        if tags:
            # Some stores ignore CopySourceIfMatch, and may have copied a newer version.
            adler32 = parse_adler32_tag(tags, self._source_etag) if is_source_unchanged else None
            checksum_tag = build_adler32_tag(adler32, target_etag) if adler32 else {}
            self._store.tags.write_tags(self._target_key, tags | checksum_tag)
        if is_source_unchanged:  # otherwise another S3 client wrote a version that must be kept
            self._delete_source()

    def _copy_object(self, replace: bool) -> str:
        """Publish the target, and return its ETag."""
        publisher, capabilities = self._store.publisher, self._capabilities
        if self._size == 0:
            return publisher.put_object(self._target_key, self._stage, b"", replace, **self._attributes)
        prefers_parts = self._size > COPY_PART_BYTES or not (replace or capabilities.has_conditional_copy)
        if capabilities.has_copy and not (prefers_parts and capabilities.has_part_copy):
            parameters = self._copy_parameters | self._attributes
            return publisher.copy_object(self._target_key, self._stage, replace, **parameters)
        if capabilities.has_part_copy is False:
            raise Unsupported("this S3 store cannot copy an object, so it cannot rename one")
        with self._start_upload() as upload_id:
            etags = self._copy_parts(upload_id)
            if not self._is_source_unchanged():
                raise Changed("the object was replaced during the rename")
            return publisher.complete_upload(self._target_key, self._stage, upload_id, etags, replace)

    @contextmanager
    def _start_upload(self) -> Iterator[str]:
        """Yield the id of a multipart upload, and record it so that a crash does not leak its parts."""
        store = self._store
        with suppress(OSError):
            _abort_abandoned_renames(store)
        record_key = store.bucket.to_key(_RECORD_PATH_PREFIX + self._stage)
        upload_id = store.publisher.create_upload(self._target_key, self._stage, **self._attributes)
        try:
            if store.scratch.can_delete_objects() is not False:
                store.scratch.put_object(record_key, json.dumps([self._target_key, upload_id]).encode())
            yield upload_id
        except OSError:
            with suppress(OSError):  # if the abort fails, the record remains for a later attempt
                store.publisher.abort_upload(self._target_key, upload_id)
                store.scratch.delete_object(record_key)
            raise
        with suppress(OSError):
            store.scratch.delete_object(record_key)

    def _copy_parts(self, upload_id: str) -> dict[int, str]:
        parts = PartLayout(self._size, COPY_PART_BYTES).list_parts(self._size)

        def copy_part(part_number: int) -> str:
            extent = parts[part_number]
            # AWS rejects a range for an object under 5 MiB.
            byte_range = {"CopySourceRange": f"bytes={extent[0]}-{extent[-1]}"} if len(parts) > 1 else {}
            response = self._store.bucket.send_request(
                "upload_part_copy",
                Key=self._target_key,
                UploadId=upload_id,
                PartNumber=part_number,
                **byte_range,
                **self._copy_parameters,
            )
            if not (etag := get_etag(response.get("CopyPartResult", {}))):
                raise Unsupported("this S3 store ignores UploadPartCopy, so it cannot rename the object")
            return etag

        with ThreadPoolExecutor(_MAX_CONCURRENT_PART_COPIES, "s3-copy") as pool:
            return dict(zip(parts, pool.map(copy_part, parts), strict=True))

    def _is_source_unchanged(self) -> bool:
        metadata = self._store.bucket.head_object(self._source_key)
        return metadata is not None and get_etag(metadata) == self._source_etag

    def _delete_source(self) -> None:
        bucket = self._store.bucket
        if (bucket.head_object(self._target_key) or {}).get("ContentLength") != self._size:
            raise Failure(
                f"the S3 store's copy does not have the source's {self._size} bytes; the source is kept"
            )
        with suppress(Changed, FileNotFoundError):
            if self._capabilities.has_conditional_delete is not False:
                with suppress(Unsupported):
                    bucket.send_request("delete_object", Key=self._source_key, IfMatch=self._source_etag)
                    return
            bucket.send_request("delete_object", Key=self._source_key)


def _abort_abandoned_renames(store: ObjectStore) -> None:
    """Abort the multipart uploads of renames that started more than `ABANDONED_AFTER_SECONDS` ago."""
    record_prefix = store.bucket.to_key(_RECORD_PATH_PREFIX)
    for item in next(store.bucket.list_pages(record_prefix)).get("Contents", ()):
        age_seconds = time.time() - item["LastModified"].timestamp()
        if item["Key"].startswith(record_prefix) and age_seconds > ABANDONED_AFTER_SECONDS:
            with suppress(ValueError):
                target_key, upload_id = json.loads(store.bucket.read_object(item["Key"]))
                store.publisher.abort_upload(target_key, upload_id)
                store.scratch.delete_object(item["Key"])
