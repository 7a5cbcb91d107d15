"""Sends the requests that store data and publish objects, adapted to the store's capabilities."""

import errno
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dsi_plugins.s3.bucket import Bucket, get_etag
from dsi_plugins.s3.checksums import RequestChecksum, compute_md5_etag
from dsi_plugins.s3.errors import ChecksumRejectedError
from dsi_plugins.s3.probe import StoreProbe
from gftpd.dsi import Bytes, Changed, Unsupported

_STAGE_METADATA_NAME = "gftpd-stage"
"""Identifies the upload that published an object."""


class Publisher:
    def __init__(self, bucket: Bucket, probe: StoreProbe) -> None:
        self._bucket, self._probe = bucket, probe
        self._key_locks: weakref.WeakValueDictionary[str, threading.Lock] = weakref.WeakValueDictionary()
        self._key_locks_lock = threading.Lock()

    def can_put(self) -> bool:
        """Return True if PutObject detects corruption, and a failed request keeps the old object."""
        capabilities = self._probe.get_capabilities()
        return capabilities.has_atomic_put is not False and bool(
            capabilities.put_checksum or self._uses_tls()
        )

    def can_upload_parts(self) -> bool:
        """Return True if multipart uploads work, and corruption of a part is detected."""
        capabilities = self._probe.get_capabilities()
        is_verified = capabilities.part_checksum or capabilities.has_md5_part_etags or self._uses_tls()
        return capabilities.has_multipart and bool(is_verified)

    def check_multipart_support(self) -> None:
        if not self._probe.get_capabilities().has_multipart:
            raise Unsupported("this upload needs S3 multipart uploads, which fail on this store")
        if not self.can_upload_parts():
            raise Unsupported(
                "this S3 store verifies no checksum of uploaded data; use an https endpoint_url"
            )

    def put_object(self, key: str, stage: str, data: Bytes, replace: bool, **attributes: Any) -> str:
        """Publish `data` as a whole object, and return its ETag."""
        if len(data) > 0 and not self.can_put():
            return self._put_as_one_part(key, stage, data, replace, attributes)
        capabilities = self._probe.get_capabilities()
        checksum = (capabilities.put_checksum or RequestChecksum.MD5).build_parameters(data)
        parameters = _add_stage_metadata(attributes, stage) | checksum

        def send_request(**conditions: str) -> str:
            return self._bucket.send_data("put_object", data, Key=key, **parameters, **conditions)

        return self._publish_object(send_request, key, stage, replace, capabilities.has_conditional_put)

    def copy_object(self, key: str, stage: str, replace: bool, **parameters: Any) -> str:
        """Publish a server-side copy, and return its ETag."""
        parameters = _add_stage_metadata(parameters, stage)

        def send_request(**conditions: str) -> str:
            response = self._bucket.send_request("copy_object", Key=key, **parameters, **conditions)
            return get_etag(response.get("CopyObjectResult", {}))

        is_conditional = self._probe.get_capabilities().has_conditional_copy
        return self._publish_object(send_request, key, stage, replace, is_conditional)

    def create_upload(self, key: str, stage: str, **attributes: Any) -> str:
        """Start a multipart upload, and return its id."""
        self.check_multipart_support()
        parameters = _add_stage_metadata(attributes, stage)
        return str(self._bucket.send_request("create_multipart_upload", Key=key, **parameters)["UploadId"])

    def upload_part(self, key: str, upload_id: str, part_number: int, data: Bytes) -> str:
        """Store one part, and return its ETag."""
        capabilities = self._probe.get_capabilities()
        checksum = (capabilities.part_checksum or RequestChecksum.MD5).build_parameters(data)
        etag = self._bucket.send_data(
            "upload_part", data, Key=key, UploadId=upload_id, PartNumber=part_number, **checksum
        )
        if capabilities.has_md5_part_etags and etag != compute_md5_etag(data):
            raise ChecksumRejectedError(f"part {part_number} was corrupted before it reached the S3 store")
        return etag

    def complete_upload(
        self, key: str, stage: str, upload_id: str, etags: dict[int, str], replace: bool
    ) -> str:
        """Publish the parts in `etags`, and return the object's ETag."""
        parts = {"Parts": [{"PartNumber": number, "ETag": etags[number]} for number in sorted(etags)]}

        def send_request(**conditions: str) -> str:
            response = self._bucket.send_request(
                "complete_multipart_upload", Key=key, UploadId=upload_id, MultipartUpload=parts, **conditions
            )
            return get_etag(response)

        is_conditional = self._probe.get_capabilities().has_conditional_complete
        return self._publish_object(send_request, key, stage, replace, is_conditional)

    def abort_upload(self, key: str, upload_id: str) -> None:
        with suppress(FileNotFoundError):
            self._bucket.send_request("abort_multipart_upload", Key=key, UploadId=upload_id)

    def _uses_tls(self) -> bool:
        return self._bucket.endpoint_url.startswith("https:")

    def _put_as_one_part(
        self, key: str, stage: str, data: Bytes, replace: bool, attributes: dict[str, Any]
    ) -> str:
        upload_id = self.create_upload(key, stage, **attributes)
        try:
            etag = self.upload_part(key, upload_id, 1, data)
            return self.complete_upload(key, stage, upload_id, {1: etag}, replace)
        except OSError:
            with suppress(OSError):
                self.abort_upload(key, upload_id)
            raise

    def _publish_object(
        self,
        send_request: Callable[..., str],
        key: str,
        stage: str,
        replace: bool,
        is_conditional: bool | None,
    ) -> str:
        """Call `send_request`. `is_conditional` says whether that request type honours If-None-Match."""
        try:
            if replace:
                return send_request()
            if is_conditional:
                return send_request(IfNoneMatch="*")
            return self._publish_if_absent(send_request, key, is_untested=is_conditional is None)
        except OSError as error:
            # If only the response was lost, the retry conflicts with the object that it published.
            metadata = None
            with suppress(OSError):
                metadata = self._bucket.head_object(key)
            user_metadata = {
                name.lower(): value for name, value in (metadata or {}).get("Metadata", {}).items()
            }
            if metadata and user_metadata.get(_STAGE_METADATA_NAME) == stage:
                return get_etag(metadata)
            if not replace and (metadata or isinstance(error, Changed)):
                raise FileExistsError(errno.EEXIST, key) from None
            raise

    def _publish_if_absent(self, send_request: Callable[..., str], key: str, is_untested: bool) -> str:
        """Check with HeadObject, then publish. The core's path lock excludes the writers of other nodes."""
        with self._key_locks_lock:
            key_lock = self._key_locks.setdefault(key, threading.Lock())
        with key_lock:
            if self._bucket.head_object(key):
                raise FileExistsError(errno.EEXIST, key)
            if is_untested:
                with suppress(Unsupported):
                    return send_request(IfNoneMatch="*")
            return send_request()


def _add_stage_metadata(attributes: dict[str, Any], stage: str) -> dict[str, Any]:
    user_metadata = {name.lower(): value for name, value in attributes.get("Metadata", {}).items()}
    return attributes | {"Metadata": user_metadata | {_STAGE_METADATA_NAME: stage}}
