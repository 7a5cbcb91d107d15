"""Validators and conditional requests (RFC 9110, sections 8.8 and 13)."""

import re
from http import HTTPStatus as Status
from urllib.parse import quote

from gftpd.dsi import Entry
from gftpd.webdav.dates import clamp_seconds, format_dates, format_http_date, parse_date
from gftpd.webdav.exchange import HttpError
from gftpd.webdav.framing import Headers, format_headers

CONDITIONAL_HEADERS = frozenset(("if-match", "if-unmodified-since", "if-none-match", "if-modified-since"))
_YEAR_2286 = 1e10
_is_plain_version = re.compile("[0-9A-Za-z-]+").fullmatch
_UNRESERVED_BYTES = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-~/"


def quote_text(text: str) -> str:
    """Percent-encode `text`. Most names and versions need no encoding, which is quicker to test."""
    if text.isascii() and not text.encode().translate(None, _UNRESERVED_BYTES):
        return text
    return quote(text, errors="surrogateescape")


def format_etag(version: str) -> str | None:
    """Return the strong ETag for a DSI version, or None if the store has no versions."""
    if _is_plain_version(version):
        return f'"{version}"'
    opaque_tag = quote_text(version.replace('"', ""))
    return f'"{opaque_tag}"' if opaque_tag else None


def format_opaque_tags(versions: list[str]) -> list[str]:
    """Return `format_etag` of each version without its quotes. One test covers a list of plain versions."""
    if quote_text(all_versions := "".join(versions)) == all_versions:
        return versions
    return [(format_etag(version) or "")[1:-1] for version in versions]


def format_validators(entry: Entry) -> Headers:
    """Return the Last-Modified and ETag headers, as far as the store knows them."""
    headers = {"Last-Modified": format_http_date(entry.mtime)} if entry.mtime else {}
    if etag := format_etag(entry.version):
        headers["ETag"] = etag
    return headers


def format_validator_lines(entry: Entry) -> str:
    """As `format_validators`, as header lines. Neither value can contain a control character."""
    mtime, version = entry.mtime, entry.version
    if 0 < mtime < _YEAR_2286 and _is_plain_version(version):  # the common case, in fewer steps
        return f'Last-Modified: {format_dates(int(mtime))[0]}\r\nETag: "{version}"\r\n'
    return format_headers(format_validators(entry))


def check_conditions(method: str, headers: Headers, entry: Entry | None) -> None:
    """Raise an HttpError with status 412 or 304 unless the preconditions hold for `entry`."""
    mtime = clamp_seconds(entry.mtime) if entry else 0
    if "if-match" in headers:
        if not _has_matching_etag(headers["if-match"], entry):
            raise _make_precondition_error("If-Match")
    elif (date := parse_date(headers.get("if-unmodified-since"))) is not None and mtime > date:
        raise _make_precondition_error("If-Unmodified-Since")
    is_read = method in ("GET", "HEAD")
    if "if-none-match" in headers:
        is_unmodified = _has_matching_etag(headers["if-none-match"].replace("W/", ""), entry)
    else:
        date = parse_date(headers.get("if-modified-since"))
        is_unmodified = is_read and date is not None and 0 < mtime <= date
    if entry and is_unmodified:
        if is_read:
            raise HttpError(Status.NOT_MODIFIED, "", format_validators(entry))
        raise _make_precondition_error("If-None-Match")


def has_conditions(headers: Headers) -> bool:
    return not CONDITIONAL_HEADERS.isdisjoint(headers)


def is_range_current(headers: Headers, entry: Entry) -> bool:
    """Return False if an If-Range header names another version than `entry`."""
    return "if-range" not in headers or headers["if-range"] in format_validators(entry).values()


def _has_matching_etag(etags: str, entry: Entry | None) -> bool:
    if entry is None:
        return False
    return etags == "*" or format_etag(entry.version) in [etag.strip() for etag in etags.split(",")]


def _make_precondition_error(header_name: str) -> HttpError:
    return HttpError(Status.PRECONDITION_FAILED, f"the {header_name} condition does not hold")
