"""GET and HEAD."""

import errno
import secrets
from functools import partial
from http import HTTPStatus as Status

from msgspec.structs import replace

from gftpd.auth.tokens.scopes import Activity
from gftpd.dsi import Direction, Entry, Failure, Invalid, Offline, Source
from gftpd.ipc.errors import get_errno
from gftpd.net.range_reader import read_small_range
from gftpd.net.sending import send_stream
from gftpd.runtime.job import Job
from gftpd.storage.filters import open_filter
from gftpd.storage.modules import find_filter_class
from gftpd.storage.tape import open_with_recall
from gftpd.webdav import listings
from gftpd.webdav.conditions import (
    CONDITIONAL_HEADERS,
    check_conditions,
    format_validator_lines,
    is_range_current,
)
from gftpd.webdav.digests import format_digest_header, select_digest_algorithm
from gftpd.webdav.exchange import HttpError
from gftpd.webdav.framing import Headers, format_headers
from gftpd.webdav.methods.modules import parse_module_query, send_filtered
from gftpd.webdav.ranges import format_content_range, parse_ranges
from gftpd.webdav.request import Request
from gftpd.webdav.transfer_reporter import NotATransferError
from gftpd.wire.ranges import ByteRange

_OK, _PARTIAL_CONTENT = Status.OK, Status.PARTIAL_CONTENT  # an enum's attributes are slow to read
FILE_TYPE = "application/octet-stream"
_FILE_TYPE_LINE = format_headers({"Content-Type": FILE_TYPE})
_FILE_HEADER_LINES = format_headers({"Content-Disposition": "attachment", "Accept-Ranges": "bytes"})
_UNCOMMON_HEADERS = CONDITIONAL_HEADERS | {"if-range", "want-digest", "want-repr-digest"}
MAX_BUFFERED_BYTES = 256 << 10
"""A body up to this size is read into memory, and sent in one write with its head."""

_BodyParts = list[tuple[bytes, ByteRange]]
"""The byte ranges of a response, each with the multipart headers that precede it."""


def handle_head(request: Request) -> None:
    if "?" in request.exchange.target and (module := parse_module_query(request.exchange.target)):
        request.require_activity(Activity.DOWNLOAD, request.path)
        _send_module_output(request, module)
        return
    request.require_activity(Activity.STAT, request.path)
    entry = request.stat(request.path)
    if entry.is_dir:
        request.exchange.send_response(Status.OK, listings.PAGE_HEADERS)
        return
    digest_header = {}
    if select_digest_algorithm(request.headers):
        with request.storage.open_for_checksum(request.path, request.job) as source:
            entry = _get_opened_entry(entry, source)
            digest_header = _compute_digest_header(request, source, request.job)
    _send_head(request, entry, digest_header)


def _send_head(request: Request, entry: Entry, digest_header: Headers) -> None:
    check_conditions("HEAD", request.headers, entry)
    status, header_lines = format_file_head(entry, None)
    request.exchange.send_formatted_response(
        status, header_lines + format_headers(digest_header), b"", entry.size
    )


def handle_get(request: Request) -> None:
    path = request.path
    if "?" in request.exchange.target and (module := parse_module_query(request.exchange.target)):
        _get_module_output(request, module)
        return
    request.require_activity(Activity.STAT, path)
    # Opening the file shows whether it is a directory, which saves a stat in the common case.
    needs_stat = (
        request.context.reporter.needs_admission
        or not request.is_allowed(Activity.DOWNLOAD, path)
        or request.storage.namespace.has_exports_below(path)
    )
    if needs_stat and _is_directory(request):
        listings.send_page(request)
        return
    request.require_activity(Activity.DOWNLOAD, path)
    http_error: HttpError | None = None

    def send_file() -> None:
        nonlocal http_error
        try:
            opened = request.storage.open_download(path, request.job)
        except Offline:
            opened = open_with_recall(request.storage, path, request.job, request.exchange.send_keepalive)
        except OSError as error:
            raise (NotATransferError if get_errno(error) == errno.EISDIR else error) from None
        with opened as source:
            try:
                _send_file(request, describe_source(request, source), source, request.job)
            except HttpError as error:
                http_error = error
                _raise_if_failed_transfer(error)

    try:
        request.run_transfer(Direction.SEND, path, send_file)
    except NotATransferError:
        listings.send_page(request)
    except Failure:
        if http_error is None:
            raise
    if http_error:
        raise http_error


def _raise_if_failed_transfer(error: HttpError) -> None:
    if error.status is not Status.NOT_MODIFIED:  # 412 and 416 are failed transfers
        raise Invalid(f"status {error.status:d}: {error}") from None


def _get_module_output(request: Request, module: tuple[str, str]) -> None:
    """Run `_send_module_output` as a transfer."""
    request.require_activity(Activity.DOWNLOAD, request.path)
    http_errors: list[HttpError] = []

    def send_output() -> None:
        try:
            _send_module_output(request, module)
        except HttpError as error:
            http_errors.append(error)
            _raise_if_failed_transfer(error)

    try:
        request.run_transfer(Direction.SEND, request.path, send_output)
    finally:
        if http_errors:
            raise http_errors[0]


def _send_module_output(request: Request, module: tuple[str, str]) -> None:
    """Respond to a GET or HEAD with the output of `module`, which is a name and its arguments."""
    storage, path, job = request.storage, request.path, request.job
    export = storage.namespace.authorize_read(storage.identity, path).export
    open_source = partial(storage.open_download, path, job)
    if request.exchange.method == "GET":  # a HEAD request never recalls
        open_source = partial(open_with_recall, storage, path, job, request.exchange.send_keepalive)
    if filter_class := find_filter_class(export, module[0]):
        with open_filter(filter_class, module[1]) as data_filter, open_source() as source:
            send_filtered(request, describe_source(request, source), source, data_filter)
        return
    with open_source(module) as source:
        entry = describe_source(request, source)
        if request.exchange.method == "GET":
            _send_file(request, entry, source, job)
        else:
            _send_head(request, entry, _compute_digest_header(request, source, job))


def _is_directory(request: Request) -> bool:
    try:
        return request.stat(request.path).is_dir
    except OSError:
        return False  # the transfer fails with the same error, which is then logged


def describe_source(request: Request, source: Source) -> Entry:
    if source.mtime is not None:
        return Entry("", False, source.size, source.mtime, source.version)
    return _get_opened_entry(request.find_entry(request.path) or Entry(""), source)


def _get_opened_entry(entry: Entry, source: Source) -> Entry:
    """Return an entry that describes `source`, which may have replaced the file since its stat."""
    if entry.version == source.version and entry.size == source.size:
        return entry
    return replace(entry, size=source.size, version=source.version, mtime=0.0)


def _compute_digest_header(request: Request, source: Source, job: Job) -> Headers:
    if not (algorithm := select_digest_algorithm(request.headers)):
        return {}
    try:
        checksum = request.compute_checksum(source, algorithm, job)
    except Offline:
        return {}  # only a stored checksum is known without a recall
    return format_digest_header(request.headers, (algorithm, checksum))


def _send_file(request: Request, entry: Entry, source: Source, job: Job) -> None:
    exchange, size, byte_ranges = request.exchange, source.size, None
    request_headers, digest_line = exchange.headers, ""
    if not _UNCOMMON_HEADERS.isdisjoint(request_headers):
        check_conditions("GET", request_headers, entry)
        digest_line = format_headers(_compute_digest_header(request, source, job))
        if not is_range_current(request_headers, entry):
            request_headers = {}
    if "range" in request_headers:
        byte_ranges = parse_ranges(request_headers["range"], size)
    if byte_ranges and "," in request_headers["range"]:
        boundary = secrets.token_hex(16)
        header_lines = _FILE_HEADER_LINES + format_validator_lines(entry) + digest_line
        header_lines += f"Content-Type: multipart/byteranges; boundary={boundary}\r\n"
        parts, suffix = _format_parts(byte_ranges, size, boundary), f"\r\n--{boundary}--\r\n".encode()
        _send_parts(request, Status.PARTIAL_CONTENT, header_lines, parts, suffix, source)
        return
    byte_range = byte_ranges[0] if byte_ranges else None
    start, end = byte_range or (0, size)
    status, header_lines = format_file_head(entry, byte_range)
    if not 0 < end - start <= MAX_BUFFERED_BYTES:
        _send_parts(request, status, header_lines + digest_line, [(b"", (start, end))], b"", source)
        return
    body = read_small_range(source, start, end)
    source.verify()
    job.add_progress(end - start)
    exchange.send_formatted_response(status, header_lines + digest_line, body, end - start)


def format_file_head(entry: Entry, byte_range: ByteRange | None) -> tuple[Status, str]:
    """Return the status and the header lines of a response with the file `entry`, or `byte_range` of it."""
    lines = f"{_FILE_TYPE_LINE}{_FILE_HEADER_LINES}{format_validator_lines(entry)}"
    if byte_range is None:
        return _OK, lines
    return _PARTIAL_CONTENT, f"{lines}Content-Range: {format_content_range(byte_range, entry.size)}\r\n"


def _send_parts(
    request: Request, status: Status, header_lines: str, parts: _BodyParts, suffix: bytes, source: Source
) -> None:
    exchange, job = request.exchange, request.job
    length = sum(len(prefix) + end - start for prefix, (start, end) in parts) + len(suffix)
    if length <= MAX_BUFFERED_BYTES:
        exchange.send_formatted_response(
            status, header_lines, _read_parts(parts, source, job) + suffix, length
        )
        return
    job.expected_bytes = sum(end - start for _, (start, end) in parts)
    exchange.send_formatted_response(status, header_lines, b"", length)
    with exchange.connection.use_cancellation_check(job.raise_if_failed):
        for prefix, byte_range in parts:
            exchange.connection.send(prefix)
            send_stream(exchange.connection, source, [byte_range], job)
        exchange.connection.send(suffix)


def _format_parts(byte_ranges: list[ByteRange], size: int, boundary: str) -> _BodyParts:
    parts = []
    for index, byte_range in enumerate(byte_ranges):
        fields = f"Content-Type: {FILE_TYPE}\r\nContent-Range: {format_content_range(byte_range, size)}"
        parts.append((b"\r\n" * bool(index) + f"--{boundary}\r\n{fields}\r\n\r\n".encode(), byte_range))
    return parts


def _read_parts(parts: _BodyParts, source: Source, job: Job) -> bytes:
    """Return a small body, once the source has confirmed that all of it is from one version."""
    body = bytearray()
    for prefix, (start, end) in parts:
        body += prefix + (read_small_range(source, start, end) if start < end else b"")
        job.add_progress(end - start)
    source.verify()
    return bytes(body)
