"""Stream a directory listing as XML or as an HTML page."""

import html
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from http import HTTPStatus as Status
from itertools import chain

from gftpd.auth.tokens.scopes import Activity
from gftpd.dsi import Entry, EntryBatch, Invalid
from gftpd.webdav.dates import format_http_date
from gftpd.webdav.digests import select_digest_algorithm
from gftpd.webdav.framing import Headers
from gftpd.webdav.request import Request, encode_href

PAGE_HEADERS = {"Content-Type": "text/html; charset=utf-8"}
_CHUNK_CHARACTERS = 32 << 10
_FLUSH_SECONDS = 1.0
_UNUSED_FIELDS = frozenset(("mode", "uid", "gid", "unique"))
_INVALID_XML_CHARACTERS = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def escape_name(name: str) -> str:
    """Escape a file name for HTML and XML. Characters that XML forbids become U+FFFD."""
    return html.escape(_INVALID_XML_CHARACTERS.sub("\ufffd", name))


def send_listing(
    request: Request,
    status: Status,
    headers: Headers,
    prefix: str,
    format_batch: Callable[[EntryBatch], Iterable[str]],
    suffix: str,
    needs_etags: bool = False,
) -> None:
    """Send `prefix`, then `format_batch` of each batch of the path's children, and then `suffix`."""
    request.require_activity(Activity.LIST, request.path)

    def generate_chunks(batches: Iterator[EntryBatch]) -> Iterator[bytes]:
        parts, length, flush_time = [prefix], 0, time.monotonic() + _FLUSH_SECONDS
        for part in chain.from_iterable(map(format_batch, batches)):
            parts.append(part)
            length += len(part)
            if length >= _CHUNK_CHARACTERS or time.monotonic() > flush_time:
                request.job.record_activity_or_raise()
                yield "".join(parts).encode()
                parts, length, flush_time = [], 0, time.monotonic() + _FLUSH_SECONDS
        yield ("".join(parts) + suffix).encode()

    unused_fields = _UNUSED_FIELDS if needs_etags else _UNUSED_FIELDS | {"version"}
    with closing(request.storage.list_batches(request.path, request.job, unused_fields)) as batches:
        request.exchange.stream_response(status, headers, generate_chunks(batches))


def send_page(request: Request) -> None:
    """Send the HTML listing that a browser gets for a directory."""
    if select_digest_algorithm(request.headers):  # or a pull would store this page as if it were a file
        raise Invalid("a directory has no digest")
    title = escape_name(request.path)
    prefix = f"<!DOCTYPE html>\n<title>{title}</title>\n<h1>{title}</h1>\n<table>\n"
    prefix += "<tr><th>Name<th>Bytes<th>Modified\n"
    if request.path != "/":
        prefix += f'<tr><td><a href="{encode_href(request.path.rpartition("/")[0], True)}">..</a>\n'
    format_rows = partial(map, partial(_format_row, request.path.rstrip("/")))
    send_listing(request, Status.OK, PAGE_HEADERS, prefix, format_rows, "</table>\n")


def _format_row(directory: str, entry: Entry) -> str:
    href = encode_href(f"{directory}/{entry.name}", entry.is_dir)
    link = f'<a href="{href}">{escape_name(entry.name)}{"/" * entry.is_dir}</a>'
    return f"<tr><td>{link}<td>{'' if entry.is_dir else entry.size}<td>{format_http_date(entry.mtime)}\n"
