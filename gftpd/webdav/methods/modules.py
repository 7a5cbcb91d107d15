"""Parses the query `?module=NAME&arguments=TEXT`, and sends the output of a filter."""

from collections.abc import Generator
from contextlib import closing
from http import HTTPStatus as Status
from urllib.parse import parse_qs

from gftpd.dsi import Entry, Filter, Invalid, Source
from gftpd.storage.filters import read_filtered
from gftpd.webdav.conditions import check_conditions, format_validators
from gftpd.webdav.exchange import HttpError
from gftpd.webdav.request import Request

_STREAM_HEADERS = {
    "Content-Type": "application/octet-stream",
    "Content-Disposition": "attachment",
    "Accept-Ranges": "none",
}


def parse_module_query(target: str) -> tuple[str, str] | None:
    """Return the module's name and arguments from the request target, or None if it selects no module."""
    parameters = parse_qs(target.partition("?")[2], keep_blank_values=True, errors="surrogateescape")
    if "module" not in parameters:
        return None
    names, arguments = parameters["module"], parameters.get("arguments", [""])
    if len(names) > 1 or len(arguments) > 1:
        raise Invalid("the query must not repeat module or arguments")
    return names[0], arguments[0]


def send_filtered(request: Request, entry: Entry, source: Source, data_filter: Filter) -> None:
    """Send the output of `data_filter` in chunks. Its length is unknown, so a Range header is ignored."""
    exchange, job = request.exchange, request.job
    if not exchange.accepts_chunks:  # without a last chunk, a truncated body would look complete
        raise HttpError(Status.HTTP_VERSION_NOT_SUPPORTED, "a download through this module needs HTTP/1.1")
    check_conditions(exchange.method, request.headers, entry)

    def generate_body() -> Generator[bytes, None, None]:
        with closing(read_filtered(source, data_filter, job)) as chunks:
            for chunk in chunks:
                yield bytes(chunk)
                job.add_progress(len(chunk))
        yield b""  # `stream_response` needs a first chunk

    with closing(generate_body()) as body, exchange.connection.use_cancellation_check(job.raise_if_failed):
        exchange.stream_response(Status.OK, _STREAM_HEADERS | format_validators(entry), body)
