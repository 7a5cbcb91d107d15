"""Format and parse the dates of HTTP and WebDAV."""

import math
import re
from datetime import datetime
from email.utils import format_datetime, mktime_tz, parsedate_tz
from functools import lru_cache

from gftpd.wire.columns import collapse_columns, format_days_and_times

_MIN_SECONDS, _MAX_SECONDS = -62135596800, 253402300799
"""The years 1 to 9999. A file system can store other times, but both formats have four-digit years."""


def clamp_seconds(mtime: float) -> int:
    """Return the whole second nearest below `mtime` that a date can represent."""
    if _MIN_SECONDS <= mtime <= _MAX_SECONDS:
        return math.floor(mtime)
    return _MAX_SECONDS if mtime > 0 else _MIN_SECONDS


@lru_cache(1024)
def format_dates(seconds: int) -> tuple[str, str]:
    """Return a result of `clamp_seconds` as an HTTP date and as an RFC 3339 date."""
    (day,), (time_of_day,) = format_days_and_times([seconds])
    return f"{_format_http_day(day)} {time_of_day} GMT", f"{day}T{time_of_day}Z"


@lru_cache(16384)
def _format_http_day(iso_day: str) -> str:
    """Convert a day such as "2027-01-02" to "Sat, 02 Jan 2027"."""
    return format_datetime(datetime.fromisoformat(iso_day))[:16]


def format_date_columns(mtimes: list[float]) -> tuple[list[str], list[str], list[str]]:
    """Return columns for `join_rows`: the RFC 3339 day, the HTTP day and the time of day of `mtimes`."""
    try:
        days, times_of_day = format_days_and_times(*collapse_columns(list(map(math.floor, mtimes))))
    except (ValueError, OverflowError):
        days, times_of_day = format_days_and_times(list(map(clamp_seconds, mtimes)))
    return days, list(map(_format_http_day, days)), times_of_day


def format_http_date(mtime: float) -> str:
    return format_dates(clamp_seconds(mtime))[0]


def parse_date(text: str | None) -> int | None:
    """Return an HTTP date as Unix time, or None if `text` is not a date."""
    try:
        parts = parsedate_tz(text) if text else None
        return mktime_tz(parts) if parts else None
    except (ValueError, OverflowError):
        return None


def parse_unix_time(text: str) -> int | None:
    """Return the whole seconds of a decimal Unix time, or None if `text` is not one."""
    match = re.fullmatch(r"(-?[0-9]{1,12})(\.[0-9]*)?", text)
    return int(match[1]) if match else None
