"""PROPFIND and PROPPATCH."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from http import HTTPStatus as Status
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError
from xml.sax.saxutils import quoteattr

from defusedxml.ElementTree import fromstring

from gftpd.auth.tokens.scopes import Activity
from gftpd.dsi import Entry, EntryBatch, Invalid, Offline, SetTime, Space
from gftpd.ipc.errors import describe_failure, to_failure
from gftpd.state.usage import UNKNOWN_FREE_BYTES
from gftpd.webdav.audit import audit_failed_request
from gftpd.webdav.conditions import check_conditions, format_opaque_tags, quote_text
from gftpd.webdav.dates import format_date_columns, parse_date, parse_unix_time
from gftpd.webdav.exchange import HttpError
from gftpd.webdav.listings import escape_name, send_listing
from gftpd.webdav.methods.get import FILE_TYPE
from gftpd.webdav.request import Request, encode_href
from gftpd.wire.columns import format_integers, join_rows

MAX_PROPERTIES = 64
_MAX_NAME_LENGTH = 256
_DAV = "{DAV:}"
_GETETAG = f"{_DAV}getetag"
_CHECKSUMS = "{http://owncloud.org/ns}checksums"
"""ownCloud's property, which is how rclone reads and compares checksums."""
_QUOTA_PROPERTIES = (f"{_DAV}quota-used-bytes", f"{_DAV}quota-available-bytes")
_MTIME_PARSERS = {
    f"{_DAV}lastmodified": parse_unix_time,
    f"{_DAV}getlastmodified": parse_date,
    "{urn:schemas-microsoft-com:}Win32LastModifiedTime": parse_date,
}
_HEADERS = {"Content-Type": "application/xml; charset=utf-8"}
_PREFIX = '<?xml version="1.0" encoding="utf-8"?>\n<D:multistatus xmlns:D="DAV:">'
_SUFFIX = "</D:multistatus>\n"
_PLACEHOLDER = "\0"
"""Marks where a value goes in a template. XML cannot contain it, so no requested name does."""
_HREF_PREFIX, _HREF_NAME, _NAME, _SIZE, _ISO_DAY, _HTTP_DAY, _TIME_OF_DAY, _OPAQUE_TAG, _MD5 = (
    f"{_PLACEHOLDER}{index}{_PLACEHOLDER}" for index in range(9)
)


class _PropertyQuery(NamedTuple):
    names: tuple[str, ...] | None = None
    """Each as {namespace}name. None selects all properties."""
    has_values: bool = True


def handle_propfind(request: Request) -> None:
    path, depth = request.path, request.headers.get("depth", "infinity").lower()
    if depth not in ("0", "1", "infinity"):
        raise Invalid("Depth must be 0 or 1")
    query = _parse_query(request.document)
    request.require_activity(Activity.STAT, path)
    entry = request.stat(path)
    if entry.is_dir and depth == "infinity":
        raise HttpError(Status.FORBIDDEN, "a directory is listed one level at a time: send Depth: 0 or 1")
    space = None
    # RFC 4331 excludes the quota from allprop, but that is how Rucio requests it.
    if entry.is_dir and (depth == "0" if query.names is None else {*_QUOTA_PROPERTIES} & {*query.names}):
        with suppress(OSError):
            space = request.storage.get_space(path, request.job)
    formatter = _ResponseFormatter(request, query)
    prefix = _PREFIX + formatter.format_target(entry, space)
    if entry.is_dir and depth == "1":
        needs_etags = query.names is None or _GETETAG in query.names
        send_listing(
            request, Status.MULTI_STATUS, _HEADERS, prefix, formatter.format_children, _SUFFIX, needs_etags
        )
    else:
        request.exchange.send_response(Status.MULTI_STATUS, _HEADERS, (prefix + _SUFFIX).encode())


def send_file_properties(request: Request, entry: Entry) -> None:
    """Answer a PROPFIND for a file that the server generates."""
    formatter = _ResponseFormatter(request, _parse_query(request.document))
    formatter.needs_md5 = False
    body = _PREFIX + formatter.format_target(entry, None) + _SUFFIX
    request.exchange.send_response(Status.MULTI_STATUS, _HEADERS, body.encode())


class _ResponseFormatter:
    """Formats the DAV:response elements of one PROPFIND.

    It works on a column of values at a time, so that the loops over a large directory run in C.
    """

    def __init__(self, request: Request, query: _PropertyQuery) -> None:
        self._request, self._query = request, query
        self._origin = _get_href_origin(request)
        self.needs_md5 = _CHECKSUMS in (query.names or ())

    def format_target(self, entry: Entry, space: Space | None) -> str:
        path = self._request.path
        href = self._origin + encode_href(path, entry.is_dir).removesuffix("/")
        md5 = _compute_md5(self._request, path) if self.needs_md5 and not entry.is_dir else ""
        (batch,) = EntryBatch.from_entries([entry])
        return self._format_similar_entries(batch, href, "", escape_name(entry.name), md5, space)

    def format_children(self, batch: EntryBatch) -> Iterator[str]:
        """Yield the elements of `batch`. With checksums, which may take minutes, yield each separately."""
        directory = self._request.path.rstrip("/")
        href_prefix = self._origin + encode_href(directory, is_dir=True)
        for group in _split_batch(batch) if self.needs_md5 else _group_similar_entries(batch):
            quoted_names = names = group.names
            if quote_text(all_names := "".join(names)) != all_names:
                quoted_names, names = [*map(quote_text, names)], [*map(escape_name, names)]
            needs_md5 = self.needs_md5 and not group.are_dirs[0]
            md5 = _compute_md5(self._request, f"{directory}/{group.names[0]}") if needs_md5 else ""
            yield self._format_similar_entries(group, href_prefix, quoted_names, names, md5, None)

    def _format_similar_entries(
        self,
        batch: EntryBatch,
        href_prefix: str,
        quoted_names: str | list[str],
        escaped_names: str | list[str],
        md5: str,
        space: Space | None,
    ) -> str:
        """Format `batch`, which has only directories, only files with a version, or only files without."""
        sizes, dates = format_integers(batch.sizes), format_date_columns(batch.mtimes)
        opaque_tags = format_opaque_tags(batch.versions)
        columns = href_prefix, quoted_names, escaped_names, sizes, *dates, opaque_tags, md5
        template = _build_template(self._query, batch.are_dirs[0], bool(opaque_tags[0]), bool(md5), space)
        return join_rows([columns[part] if isinstance(part, int) else part for part in template], len(sizes))


def _split_batch(batch: EntryBatch) -> Iterator[EntryBatch]:
    for entry in batch:
        yield from EntryBatch.from_entries([entry])


def _group_similar_entries(batch: EntryBatch) -> list[EntryBatch]:
    """Split `batch` into its directories, its files with a version, and its files without one."""
    if not any(batch.are_dirs) and (all(batch.versions) or not any(batch.versions)):
        return [batch]
    keys = list(zip(batch.are_dirs, map(bool, batch.versions), strict=True))
    return [batch.select_entries(list(map(key.__eq__, keys))) for key in dict.fromkeys(keys)]


@lru_cache(64)
def _build_template(
    query: _PropertyQuery, is_dir: bool, has_etag: bool, has_md5: bool, space: Space | None
) -> list[str | int]:
    """Return the constant parts of a DAV:response element, with the indexes of its values between them."""
    href = _HREF_PREFIX + _HREF_NAME + "/" * is_dir
    text = _format_response(href, _list_properties(is_dir, has_etag, has_md5, space), query)
    return [int(part) if index % 2 else part for index, part in enumerate(text.split(_PLACEHOLDER)) if part]


def handle_proppatch(request: Request) -> None:
    """Set the modification time. All updates succeed or none does (RFC 4918, section 9.2)."""
    path, root = request.path, _parse_document(request.document, "propertyupdate")
    updates = [
        (element, instruction.tag == f"{_DAV}set")
        for instruction in root
        for element in instruction.iterfind(f"{_DAV}prop/*")
    ]
    _check_property_limits([element for element, _ in updates])
    request.require_activity(Activity.SET_METADATA, path)
    request.storage.namespace.authorize_write(request.storage.identity, path)
    entry = request.stat(path)
    check_conditions("PROPPATCH", request.headers, entry)
    errors: dict[str, Status] = {}
    mtime, mtime_names = None, []
    for element, is_set in updates:
        text = "".join(element.itertext()).strip()
        if is_set and element.tag in _MTIME_PARSERS:
            mtime_names.append(element.tag)
            if (mtime := _MTIME_PARSERS[element.tag](text)) is None:
                errors[element.tag] = Status.CONFLICT
        elif is_set and element.tag == _CHECKSUMS and not entry.is_dir:
            # rclone sends the checksum back with each new time. Only the true value is accepted.
            if text.lower() != f"md5:{_compute_md5(request, path)}":
                errors[element.tag] = Status.CONFLICT
        elif is_set or element.tag.startswith(_DAV) or element.tag == _CHECKSUMS:
            errors[element.tag] = Status.FORBIDDEN
    if errors:
        rejection = HttpError(min(errors.values()), "a property is read-only, or its value is invalid")
        audit_failed_request(
            request.context.storage, request.exchange, request.storage.requester, path, rejection
        )
    elif mtime is not None:
        try:
            request.run_command(SetTime(path, mtime))
        except OSError as error:
            errors = dict.fromkeys(mtime_names, describe_failure(to_failure(error)).http)
    default_status = Status.FAILED_DEPENDENCY if errors else Status.OK
    elements_by_status: dict[Status, str] = {}
    for name in dict.fromkeys(element.tag for element, _ in updates):
        status = errors.get(name, default_status)
        elements_by_status[status] = elements_by_status.get(status, "") + _format_element(name)
    href = _get_href_origin(request) + encode_href(path, entry.is_dir)
    body = _PREFIX + _join_propstats(href, elements_by_status or {Status.OK: ""}) + _SUFFIX
    request.exchange.send_response(Status.MULTI_STATUS, _HEADERS, body.encode())


def _compute_md5(request: Request, path: str) -> str:
    """Return the MD5 of a file, or "" if it was deleted, is offline or may not be read."""
    try:
        with request.storage.open_for_checksum(path, request.job) as source:
            return request.compute_checksum(source, "md5", request.job)
    except Offline:
        return ""
    except OSError as error:
        if describe_failure(to_failure(error)).http not in (Status.NOT_FOUND, Status.FORBIDDEN):
            raise
        return ""


def _parse_document(document: bytes, root_name: str) -> Element:
    try:
        root: Element = fromstring(document, forbid_dtd=True)
    except (ParseError, ValueError, LookupError):
        raise Invalid("the body is not well-formed XML without a DTD") from None
    if root.tag != _DAV + root_name:
        raise Invalid(f"expected a DAV:{root_name} element")
    return root


def _parse_query(document: bytes) -> _PropertyQuery:
    if not document.strip():
        return _PropertyQuery()
    root = _parse_document(document, "propfind")
    if (requested := root.find(f"{_DAV}prop")) is None:
        return _PropertyQuery(has_values=root.find(f"{_DAV}propname") is None)
    _check_property_limits(list(requested))
    return _PropertyQuery(tuple(dict.fromkeys(element.tag for element in requested)))


def _check_property_limits(elements: list[Element]) -> None:
    if len(elements) > MAX_PROPERTIES or any(len(element.tag) > _MAX_NAME_LENGTH for element in elements):
        raise Invalid(f"a request may name {MAX_PROPERTIES} properties of {_MAX_NAME_LENGTH} characters each")


def _get_href_origin(request: Request) -> str:
    """Return the prefix of each href: davix decodes only absolute URLs, and Rucio matches only paths."""
    agent = request.headers.get("user-agent", "")
    is_davix = "davix" in agent or "neon/" in agent
    return f"https://{escape_name(request.headers['host'])}" if is_davix and "host" in request.headers else ""


def _list_properties(is_dir: bool, has_etag: bool, has_md5: bool, space: Space | None) -> dict[str, str]:
    """Return the XML content, with placeholders, of each property that such an entry has."""
    properties = {}
    if space:  # first, since davix takes the later of two sizes
        properties = dict(zip(_QUOTA_PROPERTIES, (str(space.used), str(space.free)), strict=True))
        if space.free == UNKNOWN_FREE_BYTES:
            del properties[_QUOTA_PROPERTIES[1]]
    properties[f"{_DAV}resourcetype"] = "<D:collection/>" if is_dir else ""
    properties[f"{_DAV}getcontentlength"] = "0" if is_dir else _SIZE
    properties[f"{_DAV}getlastmodified"] = f"{_HTTP_DAY} {_TIME_OF_DAY} GMT"
    properties[f"{_DAV}creationdate"] = f"{_ISO_DAY}T{_TIME_OF_DAY}Z"
    properties[f"{_DAV}displayname"] = _NAME
    if not is_dir:
        properties[f"{_DAV}getcontenttype"] = FILE_TYPE
        if has_etag:
            properties[_GETETAG] = f'"{_OPAQUE_TAG}"'
    if has_md5:
        properties[_CHECKSUMS] = f"<checksum>MD5:{_MD5}</checksum>"
    return properties


def _format_response(href: str, properties: dict[str, str], query: _PropertyQuery) -> str:
    found = "".join(
        _format_element(name, content if query.has_values else "")
        for name, content in properties.items()
        if query.names is None or name in query.names
    )
    missing = "".join(_format_element(name) for name in query.names or () if name not in properties)
    elements_by_status = {Status.OK: found} if found or not missing else {}
    return _join_propstats(href, elements_by_status | ({Status.NOT_FOUND: missing} if missing else {}))


def _join_propstats(href: str, elements_by_status: dict[Status, str]) -> str:
    propstats = "".join(
        f"<D:propstat><D:prop>{elements}</D:prop>"
        f"<D:status>HTTP/1.1 {status:d} {status.phrase}</D:status></D:propstat>"
        for status, elements in elements_by_status.items()
    )
    return f"<D:response><D:href>{href}</D:href>{propstats}</D:response>"


def _format_element(tag: str, content: str = "") -> str:
    namespace, _, name = tag.removeprefix("{").rpartition("}")
    name, attribute = (f"D:{name}", "") if namespace == "DAV:" else (name, f" xmlns={quoteattr(namespace)}")
    return f"<{name}{attribute}>{content}</{name}>" if content else f"<{name}{attribute}/>"
