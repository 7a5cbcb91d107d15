"""The request checksums by which a store detects data that was corrupted in transit."""

import base64
import hashlib
from enum import Enum

from zlib_ng import zlib_ng

from gftpd.dsi import Bytes


class RequestChecksum(Enum):
    """The values are the names of request parameters, in order of CPU cost."""

    CRC32 = "ChecksumCRC32"
    MD5 = "ContentMD5"

    def build_parameters(self, data: Bytes) -> dict[str, str]:
        """Return the request parameter that carries the checksum of `data`."""
        if self is RequestChecksum.CRC32:
            digest = zlib_ng.crc32(data).to_bytes(4, "big")
        else:
            digest = hashlib.md5(data, usedforsecurity=False).digest()
        return {self.value: base64.b64encode(digest).decode()}


def compute_md5_etag(data: Bytes) -> str:
    """Return the ETag that most stores give to an unencrypted part or single-part object."""
    return f'"{hashlib.md5(data, usedforsecurity=False).hexdigest()}"'
