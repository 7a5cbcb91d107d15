"""One HTTP/1.1 client connection, on which requests may be pipelined.

httptools parses each response head. Bodies bypass it, so that the next response stays in the buffer.
"""

import re
import select
import socket
import ssl
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import chain

import httptools

from gftpd.dsi import Bytes, Invalid

Headers = Mapping[str, str]
Body = bytes | Iterable[Bytes | Headers] | None
"""An iterable without a Content-Length header is sent in chunks. Its last item may be the trailer fields."""
ErrorTranslator = Callable[[OSError], OSError]

_MAX_HEAD_BYTES = 64 << 10
_BUFFER_BYTES = 64 << 10
_MAX_RECEIVE_BYTES = 1 << 20
_MAX_SEND_BYTES = 1 << 20
"""The timeout applies to a whole send, so a larger write is split."""
_HEAD_END, _LINE_END = re.compile(rb"\n\r?\n"), re.compile(rb"\n")
_CHUNK_SIZE_LINE = re.compile(rb"([0-9a-fA-F]{1,15})[ \t]*(?:;.*)?\r?\n")


class ConnectError(OSError):
    """The TCP connection could not be opened."""


class MalformedResponseError(OSError):
    """The peer's response is not valid HTTP/1.1."""


class HttpConnection:
    """Raises what `translate_error` returns for a network error. A request body's errors are unchanged."""

    def __init__(
        self,
        address: tuple[str, int],
        tls_context: ssl.SSLContext | None,
        timeout: float,
        translate_error: ErrorTranslator,
    ) -> None:
        self._translate_error = translate_error
        self._unread, self._unsent = b"", bytearray()
        self.is_send_broken = False
        """True once either side has closed the connection. The peer's responses may still be readable."""
        start_time = time.monotonic()
        try:
            self._socket = socket.create_connection(address, timeout)
        except OSError as error:
            raise translate_error(ConnectError(error.errno, error.strerror or "timed out")) from None
        self.connect_seconds = time.monotonic() - start_time
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        if tls_context:
            self.start_tls(tls_context, address[0])

    def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        try:
            self._socket = context.wrap_socket(self._socket, server_hostname=host.rstrip("."))
        except OSError as error:
            self.close()
            raise self._translate_error(error) from None

    def close(self) -> None:
        self.is_send_broken = True
        self._socket.close()

    def __del__(self) -> None:
        with suppress(AttributeError):
            self.close()

    def is_idle(self) -> bool:
        """Return False if the peer has closed the connection, or has sent bytes that nothing requested."""
        return not (self._unread or self.is_send_broken or self._poller.poll(0))

    def wait_for_peer_close(self, timeout: float) -> bool:
        """Return True once the peer has closed its socket, or False after `timeout` seconds."""
        poller = select.poll()
        poller.register(self._socket, select.POLLRDHUP)
        return bool(poller.poll(timeout * 1000))

    def send_request(self, method: str, target: str, headers: Headers, body: Body) -> None:
        """Send a request. Its end is buffered until `flush`, to share a packet with the next."""
        head = f"{method} {target} HTTP/1.1\r\n{_format_fields(headers)}"
        if body is None:
            self._send(f"{head}\r\n".encode("latin-1"))
        elif isinstance(body, bytes):
            self._send(f"{head}Content-Length: {len(body)}\r\n\r\n".encode("latin-1"))
            self._send(body)
        elif "Content-Length" in headers:
            self._send(f"{head}\r\n".encode("latin-1"))
            for block in body:
                assert not isinstance(block, Mapping), "only a chunked body has trailer fields"
                self._send(block)
                self.flush()
                if self.is_send_broken:
                    return
        else:
            self._send(f"{head}Transfer-Encoding: chunked\r\n\r\n".encode("latin-1"))
            self._send_chunks(body)

    def flush(self) -> None:
        """Send the buffered end of the last request."""
        if self._unsent:
            data, self._unsent = self._unsent, bytearray()
            self._send_now(data)

    def read_response(self, method: str, url: str) -> "Response":
        """Flush, and return the next final response. The previous one's body must have been read."""
        self.flush()
        while True:
            response = Response(self, method, url)
            if response.status >= 200:
                return response

    def read_through(self, terminator: re.Pattern[bytes]) -> bytes:
        while not (match := terminator.search(self._unread)):
            if len(self._unread) > _MAX_HEAD_BYTES:
                raise self.make_error(MalformedResponseError())
            if not (data := self._receive_bytes(_BUFFER_BYTES)):
                raise self.make_error(ConnectionResetError())
            self._unread += data
        data, self._unread = self._unread[: match.end()], self._unread[match.end() :]
        return data

    def read_available(self, max_bytes: int) -> bytes:
        """Return from 1 to `max_bytes` bytes, or none at the end of the stream."""
        if not self._unread:
            return self._receive_bytes(min(max_bytes, _MAX_RECEIVE_BYTES))
        data, self._unread = self._unread[:max_bytes], self._unread[max_bytes:]
        return data

    def make_error(self, cause: OSError) -> OSError:
        return self._translate_error(cause)

    def _receive_bytes(self, max_bytes: int) -> bytes:
        try:
            return self._socket.recv(max_bytes)
        except OSError as error:
            raise self._translate_error(error) from None

    def _send_chunks(self, body: Iterable[Bytes | Headers]) -> None:
        for block in chain(body, [{}]):
            if self.is_send_broken:
                return
            if isinstance(block, Mapping):
                self._send(f"0\r\n{_format_fields(block)}\r\n".encode("latin-1"))
                return
            if block:
                self._send(b"%x\r\n" % len(block))
                self._send(block)
                self._send(b"\r\n")

    def _send(self, data: Bytes) -> None:
        if len(self._unsent) + len(data) > _BUFFER_BYTES:
            self.flush()
        if len(data) <= _BUFFER_BYTES:
            self._unsent += data
            return
        with memoryview(data) as view:
            for start in range(0, len(view), _MAX_SEND_BYTES):
                with view[start : start + _MAX_SEND_BYTES] as block:
                    self._send_now(block)

    def _send_now(self, data: Bytes) -> None:
        try:
            if not self.is_send_broken:
                self._socket.sendall(data)
        except (ConnectionError, ssl.SSLEOFError):
            self.is_send_broken = True  # a server may reject a request before it has read the body
        except OSError as error:
            raise self._translate_error(error) from None


class Response:
    """A response whose head has been read. The names in `headers` are in lower case."""

    def __init__(self, connection: HttpConnection, method: str, url: str) -> None:
        self.connection, self.url = connection, url
        self.headers: dict[str, str] = {}
        parser = httptools.HttpResponseParser(_HeaderCollector(self.headers))
        # XRootD 5.5 ends its Content-Range line with a bare LF, which RFC 9112 lets a recipient accept.
        parser.set_dangerous_leniencies(lenient_optional_cr_before_lf=True)
        try:
            parser.feed_data(connection.read_through(_HEAD_END))
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise connection.make_error(MalformedResponseError()) from None
        self.status: int = parser.get_status_code()
        self.length_remaining: int | None = None
        """The unread bytes of the body, or None if it has no Content-Length."""
        self._is_chunked = False
        self._chunk_remaining = 0
        self._deferred_error: OSError | None = None
        if method == "HEAD" or self.status < 200 or self.status in (204, 304):
            self.length_remaining = 0
        elif "transfer-encoding" in self.headers:
            self._is_chunked = True
        elif "content-length" in self.headers:
            self.length_remaining = int(self.headers["content-length"])
        self._is_finished = self.length_remaining == 0
        self._is_persistent = (
            parser.get_http_version() == "1.1"
            and "close" not in self.headers.get("connection", "").lower()
            and (self._is_chunked or self.length_remaining is not None)
        )

    @property
    def is_connection_reusable(self) -> bool:
        return self._is_finished and self._is_persistent

    def read(self, size: int) -> bytes:
        """Return the next `size` bytes of the body. It returns fewer only at the end, or before an error."""
        if self._deferred_error:
            raise self._deferred_error
        blocks = []
        try:
            while size and (block := self.read_available(size)):
                blocks.append(block)
                size -= len(block)
        except OSError as error:
            if not blocks:
                raise
            self._deferred_error = error
        return b"".join(blocks)

    def read_available(self, max_bytes: int) -> bytes:
        """Return up to `max_bytes` bytes of the body as soon as any arrive, or none at its end."""
        if self._is_chunked and not (self._chunk_remaining or self._is_finished):
            self._start_chunk()
        if self._is_finished:
            return b""
        remaining_bytes = self._chunk_remaining or self.length_remaining
        data = self.connection.read_available(min(max_bytes, remaining_bytes or max_bytes))
        if remaining_bytes is None:
            self._is_finished = not data
        elif not data:
            raise self.connection.make_error(ConnectionResetError())
        elif self._is_chunked:
            self._chunk_remaining -= len(data)
            if not self._chunk_remaining and self.connection.read_through(_LINE_END).strip():
                raise self.connection.make_error(MalformedResponseError())
        else:
            self.length_remaining = remaining_bytes - len(data)
            self._is_finished = not self.length_remaining
        return data

    def _start_chunk(self) -> None:
        if not (match := _CHUNK_SIZE_LINE.fullmatch(self.connection.read_through(_LINE_END))):
            raise self.connection.make_error(MalformedResponseError())
        self._chunk_remaining = int(match[1], 16)
        if not self._chunk_remaining:
            trailer_bytes = 0
            while line := self.connection.read_through(_LINE_END).strip():
                if (trailer_bytes := trailer_bytes + len(line)) > _MAX_HEAD_BYTES:
                    raise self.connection.make_error(MalformedResponseError())
            self._is_finished = True


class _HeaderCollector:
    def __init__(self, headers: dict[str, str]) -> None:
        self._headers = headers

    def on_header(self, raw_name: bytes, raw_value: bytes) -> None:
        name, value = raw_name.lower().decode(), raw_value.rstrip(b" \t").decode("latin-1")
        if self._headers.setdefault(name, value) != value:
            self._headers[name] += f", {value}"


def _format_fields(fields: Headers) -> str:
    text = "".join([f"{name}: {value}\r\n" for name, value in fields.items()])
    if text.count("\n") != len(fields) or text.count("\r") != len(fields):
        raise Invalid("an HTTP header value contains a line break")
    return text
