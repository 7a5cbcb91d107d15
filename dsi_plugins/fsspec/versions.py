"""Derives a file's version from fsspec's metadata, and decides when that version can be trusted."""

import hashlib
import re
import time
from collections.abc import Hashable
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import Any

Info = dict[str, Any]

MTIME_RESOLUTION_SECONDS = 1.05
"""The resolution of whole-second times, plus a margin for the kernel's coarse file clock."""
_MAX_CLOCK_OFFSET_SECONDS = 24 * 3600
"""The assumed maximum offset of the store's clock. It covers a server that reports local time as UTC."""

# Each fsspec implementation chooses its own key names.
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "Last-Modified", "modificationTime", "modify")
_CONTENT_ID_KEYS = ("ETag", "etag", "generation", "hex", "sha")
_INODE_KEYS = ("ino", "unique")
_FTP_TIME_PATTERN = re.compile(r"([0-9]{14})(\.[0-9]+)?")
_SECONDS_PATTERN = re.compile(r"[0-9]{2}:[0-9]{2}:[0-9]{2}")


def get_mtime(info: Info) -> float:
    """Return the modification time in seconds since the epoch, or 0 if it is not known to the second."""
    for value in (info.get(key) for key in _TIME_KEYS):
        if isinstance(value, str):
            value = _parse_time(value)
        if isinstance(value, datetime):
            return value.timestamp()
        if isinstance(value, int | float):
            return float(value)
    return 0.0


def has_content_id(info: Info) -> bool:
    return any(info.get(key) for key in _CONTENT_ID_KEYS)


def make_version(info: Info) -> str:
    """Return a hash of the size, time and identifiers, or "" if none of them tracks the content."""
    # A file may really date from the epoch, but a bare 0 means "unknown" in some implementations.
    if not (has_content_id(info) or get_mtime(info) or isinstance(info.get("mtime"), datetime)):
        return ""
    identifiers = [str(info[key]) for key in (*_CONTENT_ID_KEYS, *_INODE_KEYS) if info.get(key)]
    times = [str(info[key]) for key in _TIME_KEYS if info.get(key) is not None]
    return hashlib.sha256(repr((info["size"], identifiers, times[:1])).encode()).hexdigest()[:32]


def get_stable_time(file_version: Hashable, mtime: float) -> float:
    """Return the `time.monotonic` value after which any write changes a version derived from `mtime`.

    A whole-second time hides writes until the store's clock has left that second. That is the case
    `MTIME_RESOLUTION_SECONDS` after this process first saw `file_version`, at any offset between the clocks.
    """
    if not mtime.is_integer() or mtime < time.time() - _MAX_CLOCK_OFFSET_SECONDS:
        return 0.0
    return _get_first_seen_time(file_version) + MTIME_RESOLUTION_SECONDS


@lru_cache(maxsize=1 << 15)
def _get_first_seen_time(file_version: Hashable) -> float:
    return time.monotonic()


def _parse_time(text: str) -> datetime | float | None:
    """Parse an FTP (RFC 3659), ISO 8601 or HTTP time. A time without a zone is UTC."""
    with suppress(ValueError):
        if match := _FTP_TIME_PATTERN.fullmatch(text):
            whole_seconds = datetime.strptime(match[1], "%Y%m%d%H%M%S").replace(tzinfo=UTC)
            return whole_seconds.timestamp() + float(match[2] or 0)
        if _SECONDS_PATTERN.search(text):
            parsed = datetime.fromisoformat(text) if text[:4].isdigit() else parsedate_to_datetime(text)
            return parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)
    return None
