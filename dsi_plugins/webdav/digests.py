"""HTTP checksum headers: Digest (RFC 3230) and Content-MD5 (RFC 1864)."""

import base64
import hashlib
import re
from contextlib import suppress

from dsi_plugins.http_connection import Response
from dsi_plugins.webdav.http_client import HttpClient

_HEX_ALGORITHMS = ("adler32", "crc32c")
_BASE64_ALGORITHMS = {
    "md5": ("md5", 16),
    "sha1": ("sha", 20),
    "sha256": ("sha-256", 32),
    "sha512": ("sha-512", 64),
}


def fetch_digest(client: HttpClient, url: str, algorithm: str) -> str | None:
    """Return the store's `algorithm` checksum of `url` in lower-case hex, or None if it gives none."""
    if algorithm not in _HEX_ALGORITHMS and algorithm not in _BASE64_ALGORITHMS:
        return None
    return parse_digest(client.send_request("HEAD", url, make_want_digest_header(algorithm)), algorithm)


def make_want_digest_header(algorithm: str) -> dict[str, str]:
    return {"Want-Digest": _BASE64_ALGORITHMS.get(algorithm, (algorithm, 4))[0]}


def make_digest_header(algorithm: str, checksum: str) -> dict[str, str]:
    """Return the Digest header for the hexadecimal `checksum`."""
    if algorithm in _HEX_ALGORITHMS:
        return {"Digest": f"{algorithm}={checksum}"}
    encoded_checksum = base64.b64encode(bytes.fromhex(checksum)).decode()
    return {"Digest": f"{_BASE64_ALGORITHMS[algorithm][0]}={encoded_checksum}"}


def parse_digest(response: Response, algorithm: str) -> str | None:
    """Return the `algorithm` checksum in the Digest header in lower-case hex, or None if it has none."""
    digest_name, digest_size = _BASE64_ALGORITHMS.get(algorithm, (algorithm, 4))
    for digest in response.headers.get("digest", "").split(","):
        label, _, value = digest.strip().partition("=")
        if label.lower() != digest_name:  # XRootD substitutes for an algorithm that it lacks.
            continue
        if algorithm in _HEX_ALGORITHMS:
            return value.lower().zfill(8) if re.fullmatch("[0-9a-fA-F]{1,8}", value) else None
        with suppress(ValueError):
            digest_bytes = base64.b64decode(value, validate=True)
            return digest_bytes.hex() if len(digest_bytes) == digest_size else None
    return None


def make_content_md5_header(data: bytes) -> dict[str, str]:
    return {"Content-MD5": base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()}
