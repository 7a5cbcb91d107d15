"""Tests, on scratch keys, each behaviour of the store that uploads, renames and deletes rely on."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from dsi_plugins.probing import ProbeCache
from dsi_plugins.s3.bucket import Bucket, Response, get_etag
from dsi_plugins.s3.checksums import RequestChecksum, compute_md5_etag
from dsi_plugins.s3.errors import ChecksumRejectedError, is_transient
from dsi_plugins.s3.scratch import ScratchSpace
from gftpd.dsi import Changed, Invalid

_OLD_DATA, _NEW_DATA = b"old", b"newer"
_WRONG_ETAG = f'"{"0" * 32}"'
_MIN_PART_BYTES = 5 << 20
_TAG_SET = [{"Key": "gftpd-probe", "Value": "1"}]


@dataclass(frozen=True)
class WriteCapabilities:
    """What the store does. None means untested, because the bucket would retain the test's object."""

    has_multipart: bool
    part_checksum: RequestChecksum | None
    put_checksum: RequestChecksum | None
    has_md5_part_etags: bool
    has_tags: bool
    has_atomic_put: bool | None = None
    has_conditional_put: bool | None = None
    has_conditional_complete: bool | None = None
    has_copy: bool | None = None
    has_conditional_copy: bool | None = None
    has_part_copy: bool | None = None
    has_conditional_delete: bool | None = None
    has_directory_markers: bool | None = None
    has_exact_prefixes: bool | None = None
    is_case_sensitive: bool | None = None


class StoreProbe:
    """Runs each group of tests once, when its result is first needed."""

    def __init__(self, bucket: Bucket, scratch: ScratchSpace) -> None:
        self._bucket, self._scratch = bucket, scratch
        self.known_capabilities: WriteCapabilities | None = None
        """None until the first write. Read paths use this attribute, since they must not run the tests."""
        self._capabilities: ProbeCache[WriteCapabilities] = ProbeCache()
        self._conditional_get: ProbeCache[bool] = ProbeCache()
        self._unequal_parts: ProbeCache[bool] = ProbeCache()

    def get_capabilities(self) -> WriteCapabilities:
        self.known_capabilities = self._capabilities.get_result(self._test_writes)
        return self.known_capabilities

    def has_conditional_get(self, existing_key: str) -> bool:
        """Return True if GetObject honours If-Match. Writes nothing."""
        parameters = {"IfMatch": _WRONG_ETAG, "Range": "bytes=0-0"}
        return self._conditional_get.get_result(
            lambda: _fails_precondition(lambda: self._bucket.read_object(existing_key, **parameters))
        )

    def accepts_unequal_parts(self) -> bool:
        """Return True if the parts of an upload may differ in size. The test uploads 10 MiB."""
        if not self._scratch.can_delete_objects():
            return ".r2.cloudflarestorage.com" not in self._bucket.endpoint_url
        return self._unequal_parts.get_result(lambda: _run_test(self._test_unequal_parts))

    def _test_writes(self) -> WriteCapabilities:
        can_create_objects = self._scratch.can_delete_objects()
        has_multipart = _run_test(self._test_multipart)
        if not has_multipart:
            with self._scratch.reserve_key() as key:  # raises Denied, which is not cached, for read-only keys
                _rejects_checksum(lambda: self._put_with_wrong_checksum(key))
        part_checksum = next(
            (item for item in RequestChecksum if has_multipart and _run_test(self._test_part_checksum, item)),
            None,
        )
        object_results = self._test_objects(has_multipart) if can_create_objects else {}
        # A store that ignored the wrong checksum would create an object, so try only a likely algorithm.
        put_checksums = [item for item in RequestChecksum if can_create_objects or item is part_checksum]
        return WriteCapabilities(
            has_multipart=has_multipart,
            part_checksum=part_checksum,
            put_checksum=next(
                (item for item in put_checksums if _run_test(self._test_put_checksum, item)), None
            ),
            has_md5_part_etags=has_multipart and not part_checksum and _run_test(self._test_md5_part_etags),
            has_tags=_run_test(self._test_tags if can_create_objects else self._test_tags_on_missing_key),
            **object_results,
        )

    def _test_objects(self, has_multipart: bool) -> dict[str, bool]:
        """Run the tests that create objects, concurrently. Return the results by field name."""
        with self._create_object() as key:  # an error here, such as Denied, fails the whole probe
            tests: dict[str, Callable[[], bool]] = {
                "is_case_sensitive": lambda: not self._bucket.head_object(key.replace("probe-", "PROBE-")),
                "has_atomic_put": self._test_atomic_put,
                "has_conditional_put": self._test_conditional_put,
                "has_conditional_complete": lambda: has_multipart and self._test_conditional_complete(),
                "has_copy": lambda: self._test_copy(key),
                "has_conditional_copy": lambda: self._test_conditional_copy(key),
                "has_part_copy": lambda: has_multipart and self._test_part_copy(key),
                "has_conditional_delete": self._test_conditional_delete,
            }
            # SeaweedFS cannot remove a directory in a versioned bucket, so these would leave one behind.
            if not self._scratch.is_versioned():
                tests["has_directory_markers"] = self._test_directory_markers
                tests["has_exact_prefixes"] = self._test_exact_prefixes
            with ThreadPoolExecutor(len(tests), "s3-probe") as pool:
                return dict(zip(tests, pool.map(_run_test, tests.values()), strict=True))

    def _test_multipart(self) -> bool:
        """Return whether multipart uploads work.

        A store that ignores `?uploadId` would publish each part, and delete the object on abort.
        """
        with self._scratch.reserve_key() as key:
            with self._start_upload(key) as upload:
                self._upload_part(upload, _NEW_DATA)
                if self._bucket.head_object(key):
                    return False
            if not self._scratch.can_delete_objects():
                return True
            with self._start_upload(key):
                self._scratch.put_object(key, _OLD_DATA)
            return self._bucket.read_object(key) == _OLD_DATA

    def _test_part_checksum(self, checksum: RequestChecksum) -> bool:
        with self._scratch.reserve_key() as key, self._start_upload(key) as upload:
            if not _rejects_checksum(lambda: self._upload_part(upload, _NEW_DATA, 1, checksum, _OLD_DATA)):
                return False
            etag = self._upload_part(upload, _NEW_DATA, 1, checksum)
            if not self._scratch.can_delete_objects():
                return checksum is RequestChecksum.MD5  # completion with CRC32 parts cannot be tested
            self._complete_upload(upload, [etag])
            return self._bucket.read_object(key) == _NEW_DATA

    def _test_md5_part_etags(self) -> bool:
        with self._start_upload(self._scratch.generate_key()) as upload:
            return self._upload_part(upload, _NEW_DATA) == compute_md5_etag(_NEW_DATA)

    def _test_put_checksum(self, checksum: RequestChecksum) -> bool:
        def put_object(key: str, checksummed_data: bytes) -> str:
            parameters = checksum.build_parameters(checksummed_data)
            return self._bucket.send_data("put_object", _NEW_DATA, Key=key, **parameters)

        with self._scratch.reserve_key() as key:
            if self._scratch.can_delete_objects():
                put_object(key, _NEW_DATA)
            return _rejects_checksum(lambda: put_object(key, _OLD_DATA))

    def _test_tags(self) -> bool:
        with self._create_object() as key:
            self._bucket.send_request("put_object_tagging", Key=key, Tagging={"TagSet": _TAG_SET})
            return self._bucket.read_object(key) == _OLD_DATA and self._bucket.read_tags(key) == _TAG_SET

    def _test_tags_on_missing_key(self) -> bool:
        """Return whether tagging a missing key fails. A store that ignores `?tagging` creates an object."""
        with self._scratch.reserve_key() as key:
            try:
                self._bucket.send_request("put_object_tagging", Key=key, Tagging={"TagSet": _TAG_SET})
            except FileNotFoundError:
                return True
            return False

    def _test_atomic_put(self) -> bool:
        """Return whether a failed PutObject keeps the old object, which `rclone serve s3` deletes."""
        with self._create_object() as key:
            is_rejected = _rejects_checksum(lambda: self._put_with_wrong_checksum(key))
            return not is_rejected or self._bucket.read_object(key) == _OLD_DATA

    def _test_conditional_put(self) -> bool:
        with self._scratch.reserve_key() as key:
            self._scratch.put_object(key, _OLD_DATA, IfNoneMatch="*")
            return _fails_precondition(lambda: self._scratch.put_object(key, _NEW_DATA, IfNoneMatch="*"))

    def _test_conditional_complete(self) -> bool:
        def upload_if_absent(key: str) -> None:
            with self._start_upload(key) as upload:
                self._complete_upload(upload, [self._upload_part(upload, _NEW_DATA)], IfNoneMatch="*")

        with self._scratch.reserve_key() as key:
            upload_if_absent(key)
            return _fails_precondition(lambda: upload_if_absent(key))

    def _test_copy(self, source_key: str) -> bool:
        with self._scratch.reserve_key() as key:
            self._copy_object(source_key, key)
            return self._bucket.read_object(key) == _OLD_DATA

    def _test_conditional_copy(self, source_key: str) -> bool:
        with self._scratch.reserve_key() as key:
            self._copy_object(source_key, key, IfNoneMatch="*")
            return _fails_precondition(lambda: self._copy_object(source_key, key, IfNoneMatch="*"))

    def _test_part_copy(self, source_key: str) -> bool:
        source = {"Bucket": self._bucket.name, "Key": source_key}
        with self._scratch.reserve_key() as key, self._start_upload(key) as upload:
            response = self._bucket.send_request(
                "upload_part_copy", PartNumber=1, CopySource=source, **upload
            )
            if not (etag := get_etag(response.get("CopyPartResult", {}))):
                return False
            self._complete_upload(upload, [etag])
            return self._bucket.read_object(key) == _OLD_DATA

    def _test_conditional_delete(self) -> bool:
        with self._scratch.reserve_key() as key:
            etag = self._scratch.put_object(key, _OLD_DATA)
            if not _fails_precondition(
                lambda: self._scratch.delete_current_version(key, IfMatch=_WRONG_ETAG)
            ):
                return False
            self._scratch.delete_current_version(key, IfMatch=etag)
            return True

    def _test_directory_markers(self) -> bool:
        """Return whether the object "name/" is listed under that key, and its deletion is not recursive."""
        with self._scratch.reserve_key("/") as marker_key:
            self._scratch.put_object(marker_key)
            if list(self._bucket.list_keys(marker_key)) != [marker_key]:
                return False
            child_key = marker_key + "child"
            try:
                self._scratch.put_object(child_key, _OLD_DATA)
                self._scratch.delete_object(marker_key)
                return self._bucket.head_object(child_key) is not None
            finally:
                self._scratch.delete_object(child_key)

    def _test_exact_prefixes(self) -> bool:
        """Return whether a delimited listing omits a prefix whose last key was deleted."""
        with self._scratch.reserve_key("/") as prefix:
            self._scratch.put_object(prefix + "empty/child", _OLD_DATA)
            self._scratch.delete_object(prefix + "empty/child")
            is_listed = bool(next(self._bucket.list_pages(prefix, Delimiter="/")).get("CommonPrefixes"))
            if is_listed:
                self._scratch.delete_object(prefix + "empty/")
            return not is_listed

    def _test_unequal_parts(self) -> bool:
        sizes = (_MIN_PART_BYTES, _MIN_PART_BYTES + 1, 1)
        with self._scratch.reserve_key() as key, self._start_upload(key) as upload:
            etags = [self._upload_part(upload, bytes(size), number) for number, size in enumerate(sizes, 1)]
            self._complete_upload(upload, etags)
            return True

    @contextmanager
    def _create_object(self) -> Iterator[str]:
        with self._scratch.reserve_key() as key:
            self._scratch.put_object(key, _OLD_DATA)
            yield key

    @contextmanager
    def _start_upload(self, key: str) -> Iterator[dict[str, str]]:
        """Yield the parameters that identify a new multipart upload, and abort it afterwards."""
        upload_id = self._bucket.send_request("create_multipart_upload", Key=key).get("UploadId")
        if not upload_id:
            raise OSError("the CreateMultipartUpload response has no UploadId")
        try:
            yield {"Key": key, "UploadId": upload_id}
        finally:
            with suppress(OSError):
                self._bucket.send_request("abort_multipart_upload", Key=key, UploadId=upload_id)

    def _upload_part(
        self,
        upload: dict[str, str],
        data: bytes,
        part_number: int = 1,
        checksum: RequestChecksum = RequestChecksum.MD5,
        checksummed_data: bytes | None = None,
    ) -> str:
        parameters = checksum.build_parameters(checksummed_data or data)
        return self._bucket.send_data("upload_part", data, PartNumber=part_number, **upload, **parameters)

    def _complete_upload(self, upload: dict[str, str], etags: list[str], **conditions: str) -> None:
        parts = {"Parts": [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(etags, 1)]}
        self._bucket.send_request("complete_multipart_upload", MultipartUpload=parts, **upload, **conditions)

    def _put_with_wrong_checksum(self, key: str) -> None:
        self._bucket.send_data(
            "put_object", _NEW_DATA, Key=key, **RequestChecksum.MD5.build_parameters(_OLD_DATA)
        )

    def _copy_object(self, source_key: str, key: str, **conditions: str) -> Response:
        source = {"Bucket": self._bucket.name, "Key": source_key}
        return self._bucket.send_request("copy_object", Key=key, CopySource=source, **conditions)


def _run_test(test: Callable[..., bool], *arguments: Any) -> bool:
    """Return the test's result, or False if the store rejects a request.

    A transient error propagates, so that it is not cached as a property of the store.
    """
    try:
        return test(*arguments)
    except OSError as error:
        if is_transient(error):
            raise
        return False


def _fails_precondition(send_request: Callable[[], object]) -> bool:
    try:
        send_request()
    except Changed:
        return True
    return False


def _rejects_checksum(send_request: Callable[[], object]) -> bool:
    try:
        send_request()
    except (ChecksumRejectedError, Invalid):
        return True
    return False
