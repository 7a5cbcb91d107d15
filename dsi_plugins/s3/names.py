"""Rejects names that the store would change, so that two paths never address one object."""

import re
from contextlib import suppress
from functools import partial
from itertools import islice

from dsi_plugins.probing import ProbeCache
from dsi_plugins.s3.bucket import Bucket
from dsi_plugins.s3.errors import is_transient
from dsi_plugins.s3.probe import StoreProbe
from dsi_plugins.s3.scratch import ScratchSpace
from gftpd.dsi import Invalid

NAME_CLASSES = {
    "a backslash": (re.compile(r"\\"), "-a\\b"),
    "a control character": (re.compile(r"[\x00-\x1f\x7f]"), "-a\x01\t\n\r\x7fb"),
    "a trailing space": (re.compile(r" (/|$)"), "-a "),
    "a trailing dot": (re.compile(r"\.(/|$)"), "-a."),
    "a percent or plus sign": (re.compile(r"[%+]"), "-a%41+b"),
    "a reserved character": (re.compile(r'[<>:"|?*#;&]'), '-a<>:"|?*#;&b'),
    "a non-ASCII character": (re.compile(r"[^\x00-\x7f]"), "-\u00e9e\u0301\U0001f52d"),
}
"""By description: the pattern that finds the class in a name, and the suffix of the key that tests it."""


class NameChecker:
    def __init__(self, bucket: Bucket, scratch: ScratchSpace, probe: StoreProbe) -> None:
        self._bucket, self._scratch, self._probe = bucket, scratch, probe
        self._results: dict[str, ProbeCache[bool]] = {name_class: ProbeCache() for name_class in NAME_CLASSES}

    def is_preserved(self, name_class: str) -> bool:
        """Return True if the store keeps names of that class unchanged. The first call writes."""
        return self._results[name_class].get_result(partial(self._test_suffix, NAME_CLASSES[name_class][1]))

    def check_new_path(self, path: str) -> None:
        """Raise `Invalid` if the store would not keep an object at exactly `path`."""
        key = self._bucket.to_key(path)
        is_case_sensitive = self._probe.get_capabilities().is_case_sensitive
        for name_class in _find_name_classes(path):
            if not self.is_preserved(name_class):
                raise Invalid(f"this S3 store changes or rejects names that contain {name_class}")
        if is_case_sensitive is False and self._bucket.head_object(key) and self.is_alias(path):
            raise Invalid("this S3 store ignores case, and has an object whose name differs only in case")

    def is_alias(self, path: str) -> bool:
        """Return True if the object that the store returned for `path` has another key. Writes nothing."""
        capabilities = self._probe.known_capabilities
        if not _find_name_classes(path) and not (capabilities and capabilities.is_case_sensitive is False):
            return False
        key = self._bucket.to_key(path)
        return not any(listed_key == key for listed_key in self._bucket.list_keys(key, page_size=100))

    def _test_suffix(self, suffix: str) -> bool:
        can_create_objects = self._scratch.can_delete_objects()
        try:
            # SeaweedFS would create a directory for "a\b", which it cannot remove from a versioned bucket.
            if not can_create_objects or self._scratch.is_versioned():
                is_key_echoed = self._test_with_multipart_upload(suffix)
                if not (is_key_echoed and can_create_objects):
                    return is_key_echoed
            return self._test_with_object(suffix)
        except OSError as error:
            if is_transient(error):
                raise
            return False

    def _test_with_object(self, suffix: str) -> bool:
        key = self._scratch.generate_key(suffix)
        unique_prefix = key.removesuffix(suffix)
        self._scratch.put_object(key, b"probe")
        listed_keys = [key]
        try:
            listed_keys = list(islice(self._bucket.list_keys(unique_prefix), 2))
            return listed_keys == [key]
        finally:
            self._scratch.delete_object(key)
            for listed_key in listed_keys:  # the store may have created a directory, as for "a\b"
                if listed_key.startswith(unique_prefix) and "/" in listed_key[len(unique_prefix) :]:
                    self._scratch.delete_object(listed_key.rpartition("/")[0] + "/")

    def _test_with_multipart_upload(self, suffix: str) -> bool:
        """Compare the key that CreateMultipartUpload returns, which creates no object."""
        # XML cannot represent most control characters.
        key = self._scratch.generate_key(suffix.replace("\x01", ""))
        response = self._bucket.send_request("create_multipart_upload", Key=key)
        with suppress(OSError):
            self._bucket.send_request("abort_multipart_upload", Key=key, UploadId=response.get("UploadId"))
        return response.get("Key") == key


def _find_name_classes(path: str) -> list[str]:
    return [name_class for name_class, (pattern, _) in NAME_CLASSES.items() if pattern.search(path)]
