"""Signs requests by AWS Signature Version 4."""

import hashlib
import hmac
import re
import time
from functools import lru_cache

from botocore.credentials import ReadOnlyCredentials

from dsi_plugins.s3.messages import Request

_UNSIGNED_PAYLOAD = "UNSIGNED-PAYLOAD"
"""Uploads carry the checksum that the probe selected, so their bodies are not hashed again."""
_find_words = re.compile(r"[^ \t]+").findall
"""Unlike `str.split`, it keeps the bytes 0x85 and 0xA0, which occur in UTF-8 text."""


def sign_request(
    request: Request, host: str, path: str, region: str, credentials: ReadOnlyCredentials
) -> dict[str, str]:
    """Return the headers of `request` for the encoded `path` on `host`, with their signature."""
    timestamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    headers = {"host": host, "x-amz-content-sha256": _UNSIGNED_PAYLOAD, "x-amz-date": timestamp}
    headers |= request.headers
    if credentials.token:
        headers["x-amz-security-token"] = credentials.token
    names = sorted(headers)
    signed_names, scope = ";".join(names), f"{timestamp[:8]}/{region}/s3/aws4_request"
    query = "&".join(map("=".join, request.query))
    header_lines = "".join([f"{name}:{' '.join(_find_words(headers[name]))}\n" for name in names])
    canonical = f"{request.method}\n{path}\n{query}\n{header_lines}\n{signed_names}\n{_UNSIGNED_PAYLOAD}"
    digest = hashlib.sha256(canonical.encode("latin-1")).hexdigest()
    text = f"AWS4-HMAC-SHA256\n{timestamp}\n{scope}\n{digest}"
    signature = hmac.digest(_derive_key(credentials.secret_key, scope), text.encode(), "sha256").hex()
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={credentials.access_key}/{scope},"
        f" SignedHeaders={signed_names}, Signature={signature}"
    )
    return headers


@lru_cache(16)
def _derive_key(secret_key: str, scope: str) -> bytes:
    key = f"AWS4{secret_key}".encode()
    for component in scope.split("/"):
        key = hmac.digest(key, component.encode(), "sha256")
    return key
