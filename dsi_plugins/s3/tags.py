"""Stores an object's Adler-32 in a tag, together with the ETag that it describes.

Object metadata is unsuitable: it is fixed before the checksum is known, and other tools copy it to new
content.
"""

import re
from contextlib import suppress

from dsi_plugins.s3.bucket import Bucket
from dsi_plugins.s3.probe import StoreProbe

Tags = dict[str, str]

ADLER32_TAG_NAME = "gftpd-adler32"


class TagStore:
    def __init__(self, bucket: Bucket, probe: StoreProbe) -> None:
        self._bucket, self._probe = bucket, probe

    def is_writable(self) -> bool:
        """Return True once the probe has shown that tagging works, which never happens before a write.

        A store that ignores `?tagging` would replace the object with the XML of its tags.
        """
        capabilities = self._probe.known_capabilities
        return capabilities is not None and capabilities.has_tags

    def read_tags(self, key: str) -> Tags | None:
        """Return the tags of `key`, or None if the store does not return them."""
        try:
            return {tag["Key"]: tag["Value"] for tag in self._bucket.read_tags(key)}
        except (OSError, KeyError):
            return None

    def write_tags(self, key: str, tags: Tags) -> None:
        """Replace the tags of `key`. Errors are ignored: without its tag, a checksum is computed again."""
        if self.is_writable():
            tag_set = [{"Key": name, "Value": value} for name, value in tags.items()]
            with suppress(OSError):
                self._bucket.send_request("put_object_tagging", Key=key, Tagging={"TagSet": tag_set})


def build_adler32_tag(adler32: str, etag: str) -> Tags:
    return {ADLER32_TAG_NAME: adler32 + ":" + etag.strip('"')}


def parse_adler32_tag(tags: Tags, etag: str) -> str | None:
    """Return the Adler-32 in `tags` if it was computed for `etag`."""
    adler32, _, tagged_etag = tags.get(ADLER32_TAG_NAME, "").partition(":")
    is_valid = tagged_etag and tagged_etag == etag.strip('"') and re.fullmatch("[0-9a-f]{8}", adler32)
    return adler32 if is_valid else None
