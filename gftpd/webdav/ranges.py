"""Parse and format the Range and Content-Range headers."""

import re
from http import HTTPStatus as Status

from gftpd.webdav.exchange import HttpError
from gftpd.wire.ranges import ByteRange

_SINGLE_RANGE = re.compile("bytes=([0-9]{1,18})-([0-9]{1,18})")
MAX_RANGES = 4096
_CONTENT_RANGE = re.compile(r"bytes ([0-9]{1,18})-([0-9]{1,18})/([0-9]{1,18})")


def parse_ranges(header: str, size: int) -> list[ByteRange] | None:
    """Return the satisfiable ranges in request order, or None if RFC 9110 says to ignore `header`."""
    if match := _SINGLE_RANGE.fullmatch(header):
        start, end = int(match[1]), int(match[2]) + 1
        if start < end <= size:
            return [(start, end)]
    unit, _, items = header.partition("=")
    if unit.strip().lower() != "bytes":
        return None
    if items.count(",") >= MAX_RANGES:
        raise _make_range_error(f"a request may have at most {MAX_RANGES} ranges", size)
    byte_ranges, total_bytes = [], 0
    for item in items.split(","):
        first, dash, last = item.strip().partition("-")
        digits = first + last
        if not (dash and digits.isascii() and digits.isdecimal() and len(digits) < 40):
            return None
        if not first:
            start, end = max(size - int(last), 0), size
        else:
            start, end = int(first), int(last) + 1 if last else size
            if last and start >= end:
                return None
        if start < (end := min(end, size)):
            byte_ranges.append((start, end))
            total_bytes += end - start
    if not byte_ranges:
        raise _make_range_error("no range lies within the file", size)
    if total_bytes > 2 * size + (1 << 20):
        raise _make_range_error("the ranges total more than twice the file size plus 1 MiB", size)
    return byte_ranges


def format_content_range(byte_range: ByteRange, size: int) -> str:
    return f"bytes {byte_range[0]}-{byte_range[1] - 1}/{size}"


def parse_content_range(header: str) -> tuple[ByteRange, int] | None:
    """Return the byte range and the file size, or None if `header` is malformed."""
    match = _CONTENT_RANGE.fullmatch(header)
    if not match or not int(match[1]) <= int(match[2]) < int(match[3]):
        return None
    return (int(match[1]), int(match[2]) + 1), int(match[3])


def _make_range_error(message: str, size: int) -> HttpError:
    return HttpError(Status.REQUESTED_RANGE_NOT_SATISFIABLE, message, {"Content-Range": f"bytes */{size}"})
