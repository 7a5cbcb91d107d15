"""Builds and parses the XML bodies of PROPFIND and PROPPATCH."""

import re
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from itertools import chain
from typing import NamedTuple, Protocol, cast
from xml.etree.ElementTree import Element, ParseError, XMLPullParser

from gftpd.dsi import Entry, Failure

METADATA_QUERY = (
    b'<?xml version="1.0"?><propfind xmlns="DAV:"><prop>'
    b"<resourcetype/><getcontentlength/><getlastmodified/><getetag/></prop></propfind>"
)
METADATA_AND_CHECKSUM_QUERY = METADATA_QUERY.replace(b"</prop>", b'<adler32 xmlns="urn:gftpd"/></prop>')
XML_HEADERS = {"Content-Type": "application/xml"}

_MAX_RESPONSE_ELEMENT_BYTES = 1 << 20
_READ_BYTES = 16 << 10
_MAX_HASHED_FILE_BYTES = 256 << 10
_MONTH_NAMES = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_HTTP_DATE_PATTERN = re.compile(r"[A-Z][a-z]{2}, ([0-9]{2}) ([A-Z][a-z]{2}) ([0-9]{4}) ([0-9:]{8}) GMT")


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Resource(NamedTuple):
    href: str
    """The URL or absolute path, exactly as the store sent it."""
    is_dir: bool
    size: int
    mtime: float
    """In whole seconds; 0 if the store gives no valid time."""
    etag: str
    adler32: str | None
    age_seconds: float
    """The time from `mtime` to the response."""

    @property
    def version(self) -> str:
        return self.etag or f"{self.size}-{self.mtime:.0f}"

    @property
    def needs_content_hash(self) -> bool:
        """Whether the version that clients see also has a hash of the content.

        Without an ETag, two files of one size from the same second would pass each other's If-Match.
        """
        return not self.etag and 0 < self.size <= _MAX_HASHED_FILE_BYTES

    def to_entry(self, name: str) -> Entry:
        """Return the entry, without a version if that needs the content."""
        if self.is_dir:
            return Entry(name, is_dir=True, mtime=self.mtime)
        return Entry(
            name, size=self.size, mtime=self.mtime, version="" if self.needs_content_hash else self.version
        )


def normalize_etag(etag: str) -> str:
    """Strip the weak prefix and the quotes from `etag`.

    Apache marks an ETag as weak during the file's first second, and some stores quote it only in headers.
    """
    return etag.strip().removeprefix("W/").strip('"')


@lru_cache(1024)
def parse_http_date(text: str) -> float:
    """Return the POSIX time of an HTTP date, or 0 if `text` is empty or invalid, as in the year 50,000."""
    try:
        if match := _HTTP_DATE_PATTERN.fullmatch(text):
            day, month, year, time_of_day = match.groups()
            month_number = _MONTH_NAMES.index(month) + 1
            return datetime.fromisoformat(f"{year}-{month_number:02}-{day}T{time_of_day}Z").timestamp()
        from email.utils import parsedate_to_datetime  # slow to import, and only for the obsolete formats

        return parsedate_to_datetime(text).timestamp()
    except (ValueError, OverflowError):
        return 0.0


def build_checksum_update(adler32: str, etag: str) -> bytes:
    """Return a PROPPATCH body that stores `adler32` together with `etag`, since properties survive a PUT."""
    escaped_etag = etag.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    value = f'<adler32 xmlns="urn:gftpd">{adler32}:{escaped_etag}</adler32>'
    update = f'<propertyupdate xmlns="DAV:"><set><prop>{value}</prop></set></propertyupdate>'
    return f'<?xml version="1.0"?>{update}'.encode()


def parse_multistatus(body: Readable, response_time: float) -> Iterator[Resource]:
    """Yield the resources of a multistatus `body` as they arrive, keeping only one in memory."""
    try:
        for element in _iterate_responses(body):
            if resource := _parse_response(element, response_time):
                yield resource
    except (ParseError, LookupError, ValueError):
        raise Failure("the store's PROPFIND response is not valid WebDAV") from None


def _iterate_responses(body: Readable) -> Iterator[Element]:
    """Yield each `response` element. Raise ValueError for a DTD, another root, or an oversized element."""
    parser: XMLPullParser[Element] = XMLPullParser(("start", "end"))
    root, prolog, byte_count = None, b"", 0
    for data in chain(iter(lambda: body.read(_READ_BYTES), b""), [b""]):
        if root is None:
            prolog += data.replace(b"\0", b"")  # UTF-16 then reads like ASCII
        if (byte_count := byte_count + len(data)) > _MAX_RESPONSE_ELEMENT_BYTES or b"<!DOCTYPE" in prolog:
            raise ValueError("the document has a DTD or an oversized element")
        if data:
            parser.feed(data)
        else:
            parser.close()
        for event, element in cast(Iterator[tuple[str, Element]], parser.read_events()):
            if root is None:
                root, prolog = element, b""
                if root.tag != "{DAV:}multistatus":
                    raise ValueError(root.tag)
            elif element.tag == "{DAV:}response" and event == "end":
                yield element
                root.clear()
                byte_count = 0


def _parse_size(text: str) -> int:
    """Raise ValueError for a missing or negative size."""
    if (size := int(text)) < 0:
        raise ValueError(text)
    return size


def _get_status_code(element: Element) -> str:
    return "".join(element.findtext("{DAV:}status", "").split()[1:2])


def _parse_response(response: Element, response_time: float) -> Resource | None:
    """Return the resource that `response` describes, or None if its status is 404."""
    if _get_status_code(response) == "404":
        return None
    properties = {
        element.tag: element
        for propstat in response.findall("{DAV:}propstat")  # unlike `iterfind`, it runs in C
        if _get_status_code(propstat) == "200"
        for prop in propstat.findall("{DAV:}prop")
        for element in prop
    }
    if not properties:
        # Skipping it would make a directory look empty. Status 507 also marks a truncated listing.
        raise Failure("the WebDAV store's PROPFIND response has an entry without properties")
    values = {tag: (element.text or "").strip() for tag, element in properties.items()}
    resource_type = properties.get("{DAV:}resourcetype")
    is_dir = resource_type is not None and resource_type.find("{DAV:}collection") is not None
    mtime = parse_http_date(values.get("{DAV:}getlastmodified", ""))
    etag = normalize_etag(values.get("{DAV:}getetag", ""))
    adler32, _, checksum_etag = values.get("{urn:gftpd}adler32", "").partition(":")
    return Resource(
        href=response.findtext("{DAV:}href", "").lstrip().rstrip("\r\n\t"),
        is_dir=is_dir,
        size=0 if is_dir else _parse_size(values.get("{DAV:}getcontentlength", "")),
        mtime=mtime,
        etag=etag,
        adler32=adler32 if etag and checksum_etag == etag else None,
        age_seconds=response_time - mtime,
    )
