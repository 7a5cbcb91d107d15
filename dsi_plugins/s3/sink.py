"""An upload: one PutObject if it is a single short part, otherwise a multipart upload to the final key."""

import errno
import threading
from contextlib import suppress

from dsi_plugins.s3.bucket import SMALL_OBJECT_BYTES, get_etag
from dsi_plugins.s3.glacier import build_checksum_metadata
from dsi_plugins.s3.part_layout import PartLayout
from dsi_plugins.s3.store import ObjectStore
from dsi_plugins.s3.tags import build_adler32_tag
from gftpd.dsi import Bytes, Denied, Failure, Order, Sink, Upload

_MISSING_PART_MESSAGE = "the S3 store has lost a part of the upload"


class ObjectSink(Sink):
    order = Order.PARTS

    def __init__(self, store: ObjectStore, path: str, upload: Upload) -> None:
        self._store, self._path, self._stage = store, path, upload.stage
        self._key = store.bucket.to_key(path)
        self._layout = PartLayout(upload.size, accepts_unequal_parts=store.probe.accepts_unequal_parts)
        last_part_number, _ = self._layout.locate_part(upload.size or 0)  # raises EFBIG
        if last_part_number > 1 or not store.publisher.can_put():
            store.publisher.check_multipart_support()
        self._create_lock = threading.Lock()
        self._only_part: Bytes = b""
        self._uploaded_parts: dict[int, tuple[int, str]] = {}
        """The length and the ETag of each part, by part number."""
        self.token = upload.token
        if self.token is not None:
            self._load_uploaded_parts()
            # SeaweedFS lists an unknown upload as empty instead of returning 404.
            if not self._uploaded_parts and not store.bucket.head_object(_get_record_key(store, self._stage)):
                raise FileNotFoundError(errno.ENOENT, "the multipart upload does not exist")

    def part(self, offset: int) -> range:
        return self._layout.locate_part(offset)[1]

    def write(self, offset: int, data: Bytes) -> None:
        part_number, extent = self._layout.locate_part(offset)
        if part_number == 1 and len(data) < len(extent) and self.token is None:
            self._only_part = data  # PutObject would publish it, so it is sent by commit
            return
        upload_id = self._get_or_create_upload_id()
        try:
            etag = self._store.publisher.upload_part(self._key, upload_id, part_number, data)
        except FileNotFoundError:
            raise Failure(_MISSING_PART_MESSAGE) from None
        self._uploaded_parts[part_number] = len(data), etag

    def commit(self, size: int, adler32: str | None, replace: bool) -> None:
        # The core's path lock makes this check atomic with the publication.
        self._store.directories.check_file_path(self._path)
        if self.token is not None and size > 0:
            etags = self._collect_part_etags(size)
            if replace:
                self._find_replaced_size()
            etag = self._store.publisher.complete_upload(self._key, self._stage, self.token, etags, replace)
            with suppress(OSError):
                self._store.scratch.delete_object(_get_record_key(self._store, self._stage))
        elif size == len(self._only_part):
            data = self._only_part
            self.abort()  # discards the parts of an earlier attempt
            etag = self._put_object(data, adler32, replace)
        else:
            raise Failure(_MISSING_PART_MESSAGE)
        self._store.directories.record_commit(self._path)
        self.published_version = etag or None
        # ObjectSource computes the checksum of a small object that it can read.
        if adler32 is not None and size > (0 if self._store.is_archive else SMALL_OBJECT_BYTES):
            self._store.tags.write_tags(self._key, build_adler32_tag(adler32, etag))

    def abort(self) -> None:
        self._only_part = b""
        if self.token is not None:
            discard_staged_upload(self._store, self._key, self._stage, self.token)

    def _put_object(self, data: Bytes, adler32: str | None, replace: bool) -> str:
        """Publish `data`, and return its ETag. A small object with a new key needs no HEAD request."""
        publisher = self._store.publisher
        attributes = self._store.upload_attributes if len(data) else {}  # an empty file is never recalled
        if adler32 and self._store.is_archive:
            attributes = attributes | {"Metadata": build_checksum_metadata(data, adler32)}
        if replace:
            is_conditional = publisher.can_put() and self._store.probe.get_capabilities().has_conditional_put
            if is_conditional and len(data) <= SMALL_OBJECT_BYTES:
                with suppress(FileExistsError):
                    return publisher.put_object(self._key, self._stage, data, False, **attributes)
            self._find_replaced_size()
        return publisher.put_object(self._key, self._stage, data, replace, **attributes)

    def _find_replaced_size(self) -> None:
        with suppress(Denied):  # the credential may allow only writes
            if metadata := self._store.bucket.head_object(self._key):
                self.replaced_size = metadata["ContentLength"]

    def _get_or_create_upload_id(self) -> str:
        with self._create_lock:
            if self.token is None:
                self.token = self._store.publisher.create_upload(
                    self._key, self._stage, **self._store.upload_attributes
                )
                # S3 does not list an upload's creator. This record lets DiscardStage find the id if the
                # node dies before the resume token is saved.
                if self._store.scratch.can_delete_objects() is not False:
                    record_key = _get_record_key(self._store, self._stage)
                    self._store.scratch.put_object(record_key, self.token.encode())
            return self.token

    def _load_uploaded_parts(self) -> None:
        part_number_marker = 0
        while True:
            page = self._store.bucket.send_request(
                "list_parts", Key=self._key, UploadId=self.token, PartNumberMarker=part_number_marker
            )
            for part in page.get("Parts", ()):
                self._uploaded_parts[part["PartNumber"]] = part["Size"], get_etag(part)
            if not page.get("IsTruncated") or page.get("NextPartNumberMarker", 0) <= part_number_marker:
                return
            part_number_marker = page["NextPartNumberMarker"]

    def _collect_part_etags(self, size: int) -> dict[int, str]:
        """Return the ETag of each part. Raise `Failure` on a gap, which S3 would concatenate across."""
        etags = {}
        for part_number, extent in self._layout.list_parts(size).items():
            length, etags[part_number] = self._uploaded_parts.get(part_number, (0, ""))
            if length != len(extent):
                raise Failure(_MISSING_PART_MESSAGE)
        return etags


def discard_staged_upload(store: ObjectStore, key: str, stage: str, upload_id: str | None) -> None:
    """Abort the multipart upload of `stage`, and delete the record of its id."""
    record_key = _get_record_key(store, stage)
    if upload_id is None:
        try:
            upload_id = store.bucket.read_object(record_key).decode()
        except FileNotFoundError:
            return
    store.publisher.abort_upload(key, upload_id)
    store.scratch.delete_object(record_key)


def _get_record_key(store: ObjectStore, stage: str) -> str:
    return store.bucket.to_key(f"/{stage}")
