"""Parse and frame HTTP/1.1 messages, as a server or as a client.

httptools validates each message head. Bodies bypass it, so that they go from the socket to their sink
without a copy and a pipelined request stays in `Connection.unread`.
"""

import re
import time
from http import HTTPStatus as Status

import httptools

from gftpd.dsi import Bytes, Unsupported
from gftpd.net.connection import Connection, ConnectionLostError, StallTimeoutError
from gftpd.net.receiving import TransferProtocolError, Write, receive_exactly
from gftpd.runtime.job import Job

MAX_HEAD_BYTES = 64 << 10
LAST_CHUNK = b"0\r\n\r\n"
_HEAD_END, _LINE_END = re.compile(rb"\n\r?\n"), re.compile(rb"\n")
_VARYING_HEADERS = {b"Range: ": "range", b"Content-Length: ": "content-length"}
_SIMPLE_REQUEST_HEAD = re.compile(
    rb"(GET|PUT|HEAD|DELETE) (/[!\"$&->@-~]*+) HTTP/1\.1\r\n"
    rb"((?:(?!Range: |Content-Length: )[^\r\n][^\n]*+\n)*+)"
    rb"(?:(Range: (?=bytes=[0-9]{1,18}+-[0-9]{1,18}+\r)|Content-Length: (?=[0-9]{1,18}\r))([^\r]++)\r\n)?+"
    rb"((?:[^\r\n][^\n]*+\n)*+)\r\n"
)
"""Groups: the method, a target without "%", "?" or "#", header lines, a varying header's name and value, and
the other lines."""
_CHUNK_SIZE_LINE = re.compile(rb"([0-9a-fA-F]{1,15})[ \t]*(?:;[\t -~]*)?\r\n")
_TRAILER_LINE = re.compile(rb"([\w!#$%&'*+.^`|~-]+):[^\0\r\n]*\r\n")
_CHECKSUM_TRAILERS = (b"digest", b"repr-digest", b"content-digest", b"content-md5")

Headers = dict[str, str]
"""Received names are in lower case. Different values of a repeated header are joined by commas."""


class FramingError(TransferProtocolError):
    """A message is malformed. The text never quotes it, since it may contain a token."""

    def __init__(self, message: str, status: Status = Status.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status


class _HeadCallbacks:
    """Collects what httptools finds in one message head."""

    def __init__(self) -> None:
        self.target = ""
        self.headers: Headers = {}

    def on_url(self, url: bytes) -> None:
        self.target += url.decode("latin-1")

    def on_header(self, raw_name: bytes, raw_value: bytes) -> None:
        name, value = raw_name.lower().decode(), raw_value.rstrip(b" \t").decode("latin-1")
        # An identical repetition adds nothing: gfal2 sends "Credential: none" twice.
        if self.headers.setdefault(name, value) != value:
            self.headers[name] += f", {value}"


class RequestHeadReader:
    """Reads the request heads of one connection."""

    def __init__(self) -> None:
        self._header_block: tuple[bytes | None, ...] = ()
        """The groups of the last head that a repetition must have, or none if it was not simple."""
        self._headers: Headers = {}

    @property
    def is_repeatable(self) -> bool:
        return bool(self._header_block)

    @property
    def varying_header_name(self) -> str | None:
        """The header of the last head whose value a repetition may change."""
        return _VARYING_HEADERS.get(self._header_block[2] or b"") if self._header_block else None

    def match_repeated_head(self, data: Bytes) -> re.Match[bytes] | None:
        """Match the head at the start of `data`, if only its target and varying header are new."""
        match = _SIMPLE_REQUEST_HEAD.match(data, 0, MAX_HEAD_BYTES)
        return match if match and match.group(1, 3, 4, 6) == self._header_block else None

    def read_head(self, connection: Connection, deadline: float) -> tuple[str, str, str, Headers]:
        """Return the method, target, HTTP version and headers of the next request.

        A client that transfers many files repeats its headers, apart from a length or a range. Those
        that equal the previous request's are not parsed again.
        """
        data = _read_through(connection, _HEAD_END, deadline)
        if match := self.match_repeated_head(data):
            headers = self._headers.copy()
            if match[4]:
                headers[_VARYING_HEADERS[match[4]]] = match[5].decode()
            return match[1].decode(), match[2].decode(), "1.1", headers
        head = _HeadCallbacks()
        parser = httptools.HttpRequestParser(head)
        version = _parse_head(parser, data)
        self._header_block = ()
        has_distinct_headers = data.count(b"\n") == len(head.headers) + 2  # none is repeated or folded
        if has_distinct_headers and (match := _SIMPLE_REQUEST_HEAD.fullmatch(data)):
            self._header_block, self._headers = match.group(1, 3, 4, 6), head.headers.copy()
        return parser.get_method().decode(), head.target, version, head.headers


def read_response_head(connection: Connection, deadline: float) -> tuple[int, str, Headers]:
    """Return the status, HTTP version and headers of the next response, which may be an interim one."""
    head = _HeadCallbacks()
    parser = httptools.HttpResponseParser(head)
    # XRootD 5.5 ends its Content-Range line with a bare LF, which RFC 9112 lets a recipient accept.
    parser.set_dangerous_leniencies(lenient_optional_cr_before_lf=True)
    version = _parse_head(parser, _read_through(connection, _HEAD_END, deadline))
    return parser.get_status_code(), version, head.headers


def _parse_head(parser: httptools.HttpRequestParser | httptools.HttpResponseParser, data: bytes) -> str:
    """Feed one complete head to `parser`, and return its HTTP version."""
    try:
        parser.feed_data(data)
    except httptools.HttpParserUpgrade:
        pass  # the head is valid, and an Upgrade header may be ignored
    except httptools.HttpParserError:
        raise FramingError("the HTTP message head is malformed") from None
    version: str = parser.get_http_version()
    if version not in ("1.1", "1.0"):
        raise FramingError("the HTTP version must be 1.0 or 1.1")
    return version


def _read_through(
    connection: Connection, terminator: re.Pattern[bytes], deadline: float | None = None
) -> bytes:
    """Consume and return the bytes up to and including `terminator`, at most MAX_HEAD_BYTES."""
    while True:
        if match := terminator.search(connection.unread, 0, MAX_HEAD_BYTES):
            return connection.consume_unread(match.end()).tobytes()
        if len(connection.unread) >= MAX_HEAD_BYTES:
            raise FramingError(
                f"the headers exceed {MAX_HEAD_BYTES} bytes", Status.REQUEST_HEADER_FIELDS_TOO_LARGE
            )
        if deadline and time.monotonic() > deadline:
            raise StallTimeoutError(f"the headers were incomplete after {connection.timeout:g} s")
        if not connection.receive_more():
            raise ConnectionLostError("the peer closed it before the end of its message")


def parse_body_length(version: str, headers: Headers) -> int | None:
    """Return the Content-Length, 0 without one, or None for a chunked body. Reject ambiguous framing."""
    if "transfer-encoding" not in headers:
        return int(headers.get("content-length", 0))
    if "content-length" in headers or version == "1.0":
        raise FramingError("Transfer-Encoding requires HTTP/1.1 and no Content-Length")
    if headers["transfer-encoding"].lower() != "chunked":
        raise FramingError("the only supported Transfer-Encoding is chunked", Status.NOT_IMPLEMENTED)
    return None


def is_persistent(version: str, headers: Headers) -> bool:
    """Return whether the sender of a message keeps the connection open after this exchange."""
    return version == "1.1" and not ("connection" in headers and "close" in headers["connection"].lower())


def format_headers(headers: Headers) -> str:
    """Return one line per header. Raise ValueError for a character that could start another header."""
    lines = [*map(": ".join, headers.items()), ""]
    text = "".join(lines)
    if not (text.isascii() and text.isprintable()):
        raise ValueError("a header contains a control character or is not ASCII")
    return "\r\n".join(lines)


def format_chunk(data: bytes) -> bytes:
    return data and b"%x\r\n%b\r\n" % (len(data), data)


class BodyReader:
    """Reads the body that follows a message head. A `length` of None means chunked encoding."""

    def __init__(self, connection: Connection, length: int | None, trailers: Headers | None = None) -> None:
        """`trailers` receives the checksum trailer fields. If it is None, they are rejected."""
        self.length, self._trailers = length, trailers
        self.has_started = False
        self.is_finished = length == 0
        self._connection = connection

    def read_body(self, write: Write, job: Job, offset: int = 0) -> None:
        """Pass the body to `write`, with offsets that start at `offset`."""
        self.has_started = True
        if self.length is None:
            self._read_chunks(write, job, offset)
            self._read_trailers()
        elif not self.is_finished:
            self._read_data(write, job, offset, self.length)
        self.is_finished = True

    def _read_data(self, write: Write, job: Job, offset: int, length: int) -> None:
        if len(self._connection.unread) >= length:
            write(offset, self._connection.consume_unread(length))
            job.add_progress(length)
        else:
            receive_exactly(self._connection, write, offset, length, job)

    def _read_chunks(self, write: Write, job: Job, offset: int) -> None:
        while match := _CHUNK_SIZE_LINE.fullmatch(_read_through(self._connection, _LINE_END)):
            if not (chunk_size := int(match[1], 16)):
                return
            self._read_data(write, job, offset, chunk_size)
            offset += chunk_size
            if _read_through(self._connection, _LINE_END) != b"\r\n":
                break
        raise FramingError("the chunked encoding of the body is malformed")

    def _read_trailers(self) -> None:
        """Read the trailer section. An unannounced checksum arrives too late to compute, and is rejected."""
        byte_count = 0
        while (line := _read_through(self._connection, _LINE_END)) != b"\r\n":
            byte_count += len(line)
            if not (match := _TRAILER_LINE.fullmatch(line)) or byte_count > MAX_HEAD_BYTES:
                raise FramingError(f"the trailers are malformed or exceed {MAX_HEAD_BYTES} bytes")
            if (name := match[1].lower()) in _CHECKSUM_TRAILERS:
                if self._trailers is None or name.decode() in self._trailers:
                    raise Unsupported(
                        "a checksum in a trailer needs the Trailer and Want-Digest headers, and one field"
                    )
                self._trailers[name.decode()] = line[len(name) + 1 :].strip().decode("latin-1")
