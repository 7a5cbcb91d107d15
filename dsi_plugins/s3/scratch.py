"""Temporary objects, which must leave no version or delete marker in the bucket."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import uuid4

from dsi_plugins.probing import ProbeCache
from dsi_plugins.s3.bucket import Bucket
from dsi_plugins.s3.checksums import RequestChecksum
from dsi_plugins.s3.errors import is_transient
from gftpd.dsi import STAGE_PREFIX, Denied, Invalid

_MAX_VERSIONS_PER_KEY = 16


class ScratchSpace:
    """Keys at the top of the export, where they cannot make a directory appear."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._versioning: ProbeCache[tuple[bool | None]] = ProbeCache()
        self._deletability: ProbeCache[tuple[bool | None]] = ProbeCache()
        self._has_delete_failed = False

    def is_versioned(self) -> bool | None:
        """Return whether versioning was ever enabled, or None if the query is denied. Writes nothing."""
        return self._versioning.get_result(lambda: (self._query_versioning(),))[0]

    def can_delete_objects(self) -> bool | None:
        """Return whether a new object can be deleted permanently, or None if the query is denied."""
        if self._has_delete_failed:
            return False
        return self._deletability.get_result(lambda: (self._query_deletability(),))[0]

    def generate_key(self, suffix: str = "") -> str:
        return self._bucket.to_key(f"/{STAGE_PREFIX}probe-{uuid4().hex}{suffix}")

    @contextmanager
    def reserve_key(self, suffix: str = "") -> Iterator[str]:
        """Yield an unused key, and delete every version of it afterwards."""
        key = self.generate_key(suffix)
        try:
            yield key
        finally:
            with suppress(OSError):
                self.delete_object(key)

    def put_object(self, key: str, data: bytes = b"", **parameters: str) -> str:
        checksum = RequestChecksum.MD5.build_parameters(data)
        return self._bucket.send_data("put_object", data, Key=key, **checksum, **parameters)

    def delete_object(self, key: str) -> None:
        """Delete every version of `key`."""
        if self.is_versioned() is False:
            self.delete_current_version(key)
            return
        for _ in range(_MAX_VERSIONS_PER_KEY):
            if (metadata := self._bucket.head_object(key)) is None:
                return
            if not metadata.get("VersionId") or not self._try_delete_version(key, metadata["VersionId"]):
                self.delete_current_version(key)
                return

    def delete_current_version(self, key: str, **conditions: str) -> None:
        """Send DeleteObject, and remove the delete marker if that created one."""
        with suppress(FileNotFoundError):
            response = self._bucket.send_request("delete_object", Key=key, **conditions)
            if response.get("DeleteMarker") and response.get("VersionId") and not self._has_delete_failed:
                self._try_delete_version(key, response["VersionId"])

    def _try_delete_version(self, key: str, version_id: str) -> bool:
        try:
            self._bucket.send_request("delete_object", Key=key, VersionId=version_id)
        except (Denied, Invalid):  # retention, or no DeleteObjectVersion permission
            self._has_delete_failed = True
            return False
        return True

    def _query_versioning(self) -> bool | None:
        try:
            return bool(self._bucket.send_request("get_bucket_versioning").get("Status"))
        except OSError as error:
            if is_transient(error):
                raise
            # A listing raises the real cause if the credentials, the bucket or the store are at fault.
            self._bucket.has_keys(self._bucket.root_prefix)
            return None if isinstance(error, Denied) else False

    def _query_deletability(self) -> bool | None:
        if not (is_versioned := self.is_versioned()):
            return None if is_versioned is None else True  # Object Lock requires versioning
        try:
            response = self._bucket.send_request("get_object_lock_configuration")
            if response.get("ObjectLockConfiguration", {}).get("Rule"):
                return False
        except Denied:
            return None
        except OSError as error:  # otherwise Object Lock is not configured or not implemented
            if is_transient(error):
                raise
        try:
            self._bucket.send_request("delete_object", Key=self.generate_key(), VersionId="null")
        except OSError as error:
            return not isinstance(error, Denied)
        return True
