"""One HTTP request and its response on a connection."""

import errno
import select
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus as Status

from gftpd import __version__
from gftpd.dsi import Bytes, Failure
from gftpd.net.connection import Connection
from gftpd.net.receiving import Write
from gftpd.runtime.job import Job
from gftpd.webdav.dates import format_dates
from gftpd.webdav.framing import (
    LAST_CHUNK,
    BodyReader,
    FramingError,
    Headers,
    RequestHeadReader,
    format_chunk,
    format_headers,
    is_persistent,
    parse_body_length,
)

MAX_DOCUMENT_BYTES = 64 << 10
"""The maximum size of an XML or JSON request body."""
MAX_SMALL_BODY_BYTES = 64 << 10
SERVER_NAME = "gftpd"
_DRAIN_TIMEOUT_SECONDS = 2.0
_STATUSES_WITHOUT_BODY = (Status.NO_CONTENT, Status.NOT_MODIFIED)
_COMMON_HEADERS = format_headers(
    {
        "Server": f"{SERVER_NAME}/{__version__}",
        # A browser must not run a stored file, or a file name, as a page of this server.
        "X-Content-Type-Options": "nosniff",
        "Content-Security-Policy": "sandbox allow-downloads; default-src 'none'",
    }
)
_HEAD_PREFIXES = {status: f"HTTP/1.1 {status:d} {status.phrase}\r\n{_COMMON_HEADERS}" for status in Status}


class HttpError(Exception):
    """An error response whose status does not follow from an errno."""

    def __init__(self, status: Status, message: str, headers: Headers | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers or {}


class Exchange:
    """Reads one request, and sends at most one response even if two threads try."""

    method = target = ""
    headers: Headers
    body_length: int | None = 0
    """None for a chunked body."""
    keep_alive = False
    _version = "1.0"
    _is_request_read = False

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._response_lock = threading.Lock()

    def read_head(self, reader: RequestHeadReader, deadline: float) -> None:
        """Read the request line and headers. Raise FramingError if they are invalid."""
        self.method, self.target, self._version, headers = reader.read_head(self.connection, deadline)
        self.headers = headers
        if ("," in headers["host"]) if "host" in headers else self._version == "1.1":
            raise FramingError("an HTTP/1.1 request must have one Host header")
        if not self.target.startswith("/"):
            self._convert_absolute_target()
        self.body_length = parse_body_length(self._version, headers)
        self._is_request_read = self.body_length == 0
        self.keep_alive = is_persistent(self._version, headers)

    @property
    def has_responded(self) -> bool:
        return self._response_lock.locked()

    def read_body(self, write: Write, job: Job, trailers: Headers | None = None) -> None:
        """Pass the request body to `write`, after sending 100 Continue if the client expects it."""
        job.raise_if_failed()
        job.expected_bytes = self.body_length
        if self.headers.get("expect", "").lower() == "100-continue" and self._version == "1.1":
            self.connection.send(b"HTTP/1.1 100 Continue\r\n\r\n")
        BodyReader(self.connection, self.body_length, trailers).read_body(write, job)
        self._is_request_read = True

    def read_small_body(self) -> memoryview | None:
        """Return the request body if it is short and needs no 100 Continue. Otherwise read nothing."""
        connection, length = self.connection, self.body_length
        if length is None or length > MAX_SMALL_BODY_BYTES or "expect" in self.headers:
            return None
        while len(connection.unread) < length:
            if not connection.receive_more():
                return None  # `read_body` reports the disconnect
        self._is_request_read = True
        return connection.consume_unread(length)

    def read_document(self, max_bytes: int = MAX_DOCUMENT_BYTES) -> bytes:
        """Return a request body of at most `max_bytes`."""
        if self.body_length == 0:
            return b""
        document, timeout = bytearray(), self.connection.timeout
        deadline = time.monotonic() + timeout

        def append_data(_offset: int, data: Bytes) -> None:
            document.extend(data)
            _check_document_size(len(document), max_bytes)
            if time.monotonic() > deadline:
                raise HttpError(Status.REQUEST_TIMEOUT, f"the body was incomplete after {timeout:g} s")

        _check_document_size(self.body_length or 0, max_bytes)
        self.read_body(append_data, Job())
        return bytes(document)

    def send_response(self, status: Status, headers: Headers | None = None, body: bytes = b"") -> None:
        lines = format_headers(headers) if headers else ""
        if status in _STATUSES_WITHOUT_BODY:
            self.connection.send(self._start_response(status, lines))
        else:
            self.send_formatted_response(status, lines, body, len(body))

    def send_formatted_response(self, status: Status, header_lines: str, body: bytes, length: int) -> None:
        """Send the head and `body` in one write. The caller sends the rest of `length` bytes."""
        head = self._start_response(status, f"{header_lines}Content-Length: {length}\r\n")
        self.connection.send(head if self.method == "HEAD" else head + body)

    def send_error(self, error: HttpError) -> None:
        headers = {"Content-Type": "text/plain; charset=utf-8"} | error.headers
        self.send_response(error.status, headers, f"{error}\n".encode(errors="replace"))

    @property
    def accepts_chunks(self) -> bool:
        return self._version == "1.1"

    def stream_response(self, status: Status, headers: Headers, chunks: Iterator[bytes]) -> None:
        """Send a body of unknown length. An error before the first chunk can still get its own status."""
        if self.method == "HEAD":
            self.connection.send(self._start_response(status, format_headers(headers)))
            return
        first_chunk, is_chunked = next(chunks), self.accepts_chunks
        lines = format_headers(headers) + ("Transfer-Encoding: chunked\r\n" if is_chunked else "")
        encode_chunk = format_chunk if is_chunked else bytes
        self.connection.send(self._start_response(status, lines) + encode_chunk(first_chunk))
        for chunk in chunks:
            self.connection.send(encode_chunk(chunk))
        if is_chunked:
            self.connection.send(LAST_CHUNK)

    def send_keepalive(self) -> None:
        """Restart the client's timeout with an interim response. Unlike 102, every client skips 100."""
        self.check_client_connected()
        if self._version == "1.1":
            self.connection.send(b"HTTP/1.1 100 Continue\r\n\r\n")

    def check_client_connected(self) -> None:
        if self.connection.is_ready(select.POLLRDHUP):
            raise Failure("the client disconnected", errno.ECANCELED)

    def drain_request_body(self) -> None:
        """Discard input for up to 2 s: closing with unread input would reset the response away."""
        if self._is_request_read:
            return
        connection, deadline = self.connection, time.monotonic() + _DRAIN_TIMEOUT_SECONDS
        connection.timeout = _DRAIN_TIMEOUT_SECONDS
        with suppress(OSError):
            while time.monotonic() < deadline and connection.receive_more():
                connection.consume_unread(len(connection.unread))

    def _convert_absolute_target(self) -> None:
        """Reduce an absolute URL to its path and query. Its authority replaces Host (RFC 9112, 3.2.2)."""
        scheme, _, remainder = self.target.partition("://")
        if scheme.lower() in ("http", "https", "dav", "davs"):
            self.headers["host"] = authority = remainder.partition("/")[0].partition("?")[0]
            self.target = "/" + remainder.removeprefix(authority).removeprefix("/")

    def _start_response(self, status: Status, header_lines: str) -> bytes:
        """Reserve the response for this thread, and return its head."""
        if not self._response_lock.acquire(False):
            raise Failure("the request was abandoned", errno.ECANCELED)
        if not (self.keep_alive and self._is_request_read):
            self.keep_alive = False
            header_lines += "Connection: close\r\n"
        return format_response_head(status, header_lines)


def format_response_head(status: Status, header_lines: str) -> bytes:
    return f"{_HEAD_PREFIXES[status]}Date: {format_dates(int(time.time()))[0]}\r\n{header_lines}\r\n".encode()


def _check_document_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise HttpError(Status.REQUEST_ENTITY_TOO_LARGE, f"the body exceeds {max_bytes} bytes")
