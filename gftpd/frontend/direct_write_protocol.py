"""A protocol that writes its output as soon as the input that caused it has been handled.

A Twisted transport waits for the next reactor iteration, and changes its epoll registration twice for
each write. For many small files, that costs more than the commands themselves.
"""

import socket
from typing import Any, Generic, TypeVar

from twisted.internet.protocol import Protocol

from gftpd.runtime.log import log_bug

T = TypeVar("T")

_MAX_BATCHED_ITEMS = 256
_READ_SIZE = 65536

_protocols_with_output: list["DirectWriteProtocol[Any]"] = []
_input_depth = [0]
"""Non-zero while input is being handled. A list, since assigning a class attribute clears type caches."""


class DirectWriteProtocol(Protocol, Generic[T]):
    transport: Any

    def __init__(self) -> None:
        self.is_congested = False
        """True while the socket is full, and the transport buffers the remaining output."""
        self._output: list[T] = []
        self._plain_socket: socket.socket | None = None

    def connectionMade(self) -> None:
        if isinstance(handle := self.transport.getHandle(), socket.socket):  # not under TLS
            self._plain_socket = handle
            self.transport.registerProducer(self, False)  # resumeProducing then reports an empty buffer

    def receive_bytes(self, data: bytes) -> None:
        raise NotImplementedError

    def serialize_items(self, items: list[T]) -> bytes:
        raise NotImplementedError

    def dataReceived(self, data: bytes) -> None:
        _input_depth[0] += 1
        try:
            self.receive_bytes(data)
        finally:
            _input_depth[0] -= 1
            while _protocols_with_output:
                _protocols_with_output.pop().flush()

    def read_socket(self) -> bool:
        """Handle one read. Return False if it has no data: the transport then finds the cause."""
        try:
            data = self._plain_socket.recv(_READ_SIZE) if self._plain_socket else b""
        except OSError:
            return False
        try:
            if data:
                self.dataReceived(data)
        except Exception as error:
            log_bug(error)
            self.transport.abortConnection()
        return bool(data)

    def receive_pending_bytes(self) -> None:
        """Handle the input that the reactor has not read yet."""
        while self.read_socket():
            pass

    def write_soon(self, *items: T) -> None:
        """Write `items` once the current input has been handled, or at once if there is none."""
        output = self._output
        if _input_depth[0] and not output:
            _protocols_with_output.append(self)
        output += items
        if not _input_depth[0] or len(output) >= _MAX_BATCHED_ITEMS:
            self.flush()

    def write_with_descriptor(self, data: bytes, descriptor: int) -> bool:
        """Write `data` and pass `descriptor` over a Unix socket. Return False if neither was sent."""
        self.flush()
        if self.is_congested or not self._plain_socket:
            return False
        try:
            sent_count = socket.send_fds(self._plain_socket, [data], [descriptor])
        except OSError:
            return False
        self._buffer_remainder(data[sent_count:])
        return True

    def flush(self) -> None:
        if not self._output:
            return
        items, self._output = self._output, []
        data = self.serialize_items(items)
        if self._plain_socket and not self.is_congested:
            try:  # noqa: SIM105 (a context manager would cost as much as the call)
                data = data[self._plain_socket.send(data) :]
            except OSError:
                pass  # the transport waits for space, or gets the same error and reports it
        if data:
            self._buffer_remainder(data)

    def _buffer_remainder(self, data: bytes) -> None:
        if data:
            self.is_congested = True
            self.transport.write(data)

    def resumeProducing(self) -> None:
        self.is_congested = False

    def stopProducing(self) -> None:
        pass
