"""Parse and format checksum headers: Digest (RFC 3230), Repr-Digest (RFC 9530) and vendors' headers."""

import errno
import re
from base64 import b64decode, b64encode
from collections.abc import Iterator

from gftpd.dsi import Failure
from gftpd.webdav.framing import Headers
from gftpd.wire.checksums import ALGORITHMS, parse_checksum_value

Checksum = tuple[str, str]
"""An algorithm of `ALGORITHMS`, and its value in lower-case hex."""

_DIGEST_NAMES = {
    "adler32": "adler32",
    "crc32c": "crc32c",
    "md5": "md5",
    "sha1": "sha",
    "sha256": "sha-256",
    "sha512": "sha-512",
}
"""The RFC 3230 name of each algorithm, the cheapest to compute first."""
_REPR_DIGEST_NAMES = _DIGEST_NAMES | {"adler32": "adler"}
_ALGORITHM_BY_NAME = {
    name: algorithm for names in (_DIGEST_NAMES, _REPR_DIGEST_NAMES) for algorithm, name in names.items()
}
_LIST_HEADERS = ("digest", "repr-digest", "content-digest", "x-goog-hash")
_ALGORITHM_BY_HEADER = {
    "content-md5": "md5",
    "x-ms-blob-content-md5": "md5",
    "x-amz-checksum-crc32c": "crc32c",
    "x-amz-checksum-sha1": "sha1",
    "x-amz-checksum-sha256": "sha256",
}
_CHECKSUM_HEADERS = frozenset({*_LIST_HEADERS, *_ALGORITHM_BY_HEADER, "oc-checksum"})
_HEX_ALGORITHMS = ("adler32", "crc32c")
_PREFERENCE_PATTERN = re.compile(r"\s*([\w-]+)\s*(?:(?:;\s*q)?\s*=\s*([0-9]{1,2}(?:\.[0-9]{0,3})?))?\s*")


def select_digest_algorithm(headers: Headers) -> str | None:
    """Return the requested algorithm with the highest weight. Only one, as davix cannot parse a list."""
    preferences = headers.get("want-digest") or headers.get("want-repr-digest")
    if not preferences:
        return None
    matches = map(_PREFERENCE_PATTERN.fullmatch, preferences.lower().split(","))
    weights = {
        _ALGORITHM_BY_NAME[match[1]]: float(match[2] or 1)
        for match in matches
        if match and match[1] in _ALGORITHM_BY_NAME
    }
    return max((name for name in weights if weights[name]), key=weights.__getitem__, default=None)


def format_digest_header(request_headers: Headers, checksum: Checksum) -> Headers:
    """Return Digest if the request has Want-Digest, and otherwise Repr-Digest."""
    if "want-digest" not in request_headers:
        return format_repr_digest(checksum)
    algorithm, value = checksum
    encoded_value = value if algorithm in _HEX_ALGORITHMS else _encode_base64(value)
    return {"Digest": f"{_DIGEST_NAMES[algorithm]}={encoded_value}"}


def format_repr_digest(checksum: Checksum) -> Headers:
    return {"Repr-Digest": f"{_REPR_DIGEST_NAMES[checksum[0]]}=:{_encode_base64(checksum[1])}:"}


def parse_checksums(headers: Headers) -> dict[str, str]:
    """Return hex checksums by algorithm, the cheapest first.

    Unknown algorithms are ignored. Raise ValueError for malformed or contradictory values.
    """
    if _CHECKSUM_HEADERS.isdisjoint(headers):
        return {}
    checksums: dict[str, str] = {}
    for algorithm, text in _find_checksums(headers):
        value = _decode_checksum(algorithm, text)
        if checksums.setdefault(algorithm, value) != value:
            raise ValueError(f"two different {algorithm} digests were given")
    return {algorithm: checksums[algorithm] for algorithm in _DIGEST_NAMES if algorithm in checksums}


def compare_checksums(expected: dict[str, str], actual: dict[str, str], subject: str) -> None:
    """Raise a checksum mismatch, naming `subject`, if an algorithm has two different values."""
    for algorithm, value in expected.items():
        if actual.get(algorithm, value) != value:
            raise Failure(
                f"expected {algorithm} {value}, but {subject} has {actual[algorithm]}", errno.EBADMSG
            )


def _find_checksums(headers: Headers) -> Iterator[tuple[str, str]]:
    """Yield the algorithm and the encoded value of each checksum in `headers`."""
    for header_name in _LIST_HEADERS:
        for item in headers.get(header_name, "").split(","):
            name, _, text = item.partition("=")
            if algorithm := _ALGORITHM_BY_NAME.get(name.strip().lower()):
                yield algorithm, text.partition(";")[0].strip()
    for header_name, algorithm in _ALGORITHM_BY_HEADER.items():
        # S3 marks the checksum of a multipart object's part checksums with "-COUNT".
        if header_name in headers and not re.search(r"=-[0-9]+$", headers[header_name]):
            yield algorithm, headers[header_name]
    for item in headers.get("oc-checksum", "").lower().split():  # ownCloud's header, which rclone sends
        algorithm, _, text = item.partition(":")
        if algorithm in _DIGEST_NAMES:
            yield algorithm, text


def _decode_checksum(algorithm: str, text: str) -> str:
    """Return a hex or base64 checksum as lower-case hex."""
    digit_count = ALGORITHMS[algorithm]
    # gfal2 writes an MD5 in hex, where the standard has base64.
    if not text.endswith((":", "=")) and (algorithm in _HEX_ALGORITHMS or len(text) == digit_count):
        return parse_checksum_value(algorithm, text)
    value = b64decode(text.strip(":"), validate=True).hex()
    if len(value) != digit_count:
        raise ValueError(f"a {algorithm} digest has {digit_count // 2} bytes")
    return value


def _encode_base64(value: str) -> str:
    return b64encode(bytes.fromhex(value)).decode()
