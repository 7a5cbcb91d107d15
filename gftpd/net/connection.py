"""A blocking socket, plain or TLS, with a timeout on every operation.

pyOpenSSL ignores `settimeout`, so each call returns after POLL_SECONDS by SO_RCVTIMEO and SO_SNDTIMEO.
"""

import errno
import fcntl
import os
import select
import socket
import struct
import termios
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self, TypeVar, cast

from OpenSSL import SSL

from gftpd.auth.x509.trust_store import translate_tls_error
from gftpd.dsi import Bytes, Changed, Failure
from gftpd.net.tls_connection import RECORD_BYTES, TlsConnection
from gftpd.runtime.job import POLL_SECONDS
from gftpd.wire.addresses import Address, parse_ip

T = TypeVar("T")

_POLL_TIMEVAL = struct.pack("ll", 0, int(POLL_SECONDS * 1e6))
_RESET_ON_CLOSE, _FLUSH_ON_CLOSE = struct.pack("ii", 1, 0), struct.pack("ii", 0, 0)
_TLS_WRITE_BYTES = 256 << 10
_READ_AHEAD_BYTES = 65536
_UNSENT_BYTES = 64 << 10
"""The limit on unsent bytes in the socket. A longer queue takes kernel memory, has left the processor's
cache by the time it is sent, and is sent by whichever core handles the acknowledgements."""
_DEEP_UNSENT_BYTES = 4 << 20
_MIN_RTT_FIELD = struct.Struct("148xI")
"""tcpi_min_rtt in Linux's struct tcp_info, in microseconds."""
_BYTE_COUNT_FIELDS = struct.Struct("120xQQ")
"""tcpi_bytes_acked and tcpi_bytes_received."""
_LOCAL_RTT_SECONDS = 0.001
_DONT_WAIT = int(socket.MSG_DONTWAIT)
_EMPTY_VIEW = memoryview(b"")
_NETWORK_ERRORS = (errno.ECONNRESET, errno.EPIPE, errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)


class ConnectionLostError(Failure):
    default_errno = errno.ECONNABORTED


class ConnectError(Failure):
    default_errno = errno.ENOTCONN


class StallTimeoutError(Failure):
    default_errno = errno.ETIMEDOUT


def skip_cancellation_check() -> None:
    """The default for `Connection.check_cancelled`, which never cancels."""


class Connection:
    close_observer: Callable[[], None] | None = None
    """Called once, before the socket is closed."""

    def __init__(self, sock: socket.socket, peer: Address, timeout: float) -> None:
        self.peer = Address(str(parse_ip(peer.host)), peer.port)
        self.timeout = timeout
        """The seconds for which the peer may be inactive."""
        self.check_cancelled: Callable[[], None] = skip_cancellation_check
        """Called while waiting; raises to end the wait."""
        self.tls: TlsConnection | None = None
        self.unread = _EMPTY_VIEW
        """Bytes that were received and not yet consumed."""
        self._socket = sock
        self._poller: select.poll | None = None
        self._unsent_limit = _UNSENT_BYTES
        sock.setblocking(True)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _POLL_TIMEVAL)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _POLL_TIMEVAL)
        # In stream mode a FIN marks the end of the file, so a crash must not send one.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)

    @classmethod
    def connect(
        cls, address: Address, timeout: float, check_cancelled: Callable[[], None] = skip_cancellation_check
    ) -> Self:
        """Connect to a numeric address."""
        sock = socket.socket(socket.AF_INET6 if address.is_ipv6 else socket.AF_INET)
        connection = cls(sock, address, timeout)
        connection.check_cancelled = check_cancelled
        deadline = time.monotonic() + timeout
        try:
            while (code := sock.connect_ex(address)) in (errno.EINPROGRESS, errno.EALREADY):
                check_cancelled()
                if time.monotonic() > deadline:
                    raise ConnectError(f"connecting to {address} timed out after {timeout:g} s")
            if code not in (0, errno.EISCONN):
                raise ConnectError(f"{address}: {os.strerror(code)}")
        except BaseException:
            sock.close()
            raise
        return connection

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def has_high_latency(self) -> bool:
        """False if the minimum round-trip time is known to be under 1 ms."""
        seconds = self.get_round_trip_seconds()
        return seconds is None or seconds >= _LOCAL_RTT_SECONDS

    def get_round_trip_seconds(self) -> float | None:
        """Return the minimum round-trip time so far, or None if the kernel does not report it."""
        info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _MIN_RTT_FIELD.size)
        return _MIN_RTT_FIELD.unpack(info)[0] / 1e6 if len(info) == _MIN_RTT_FIELD.size else None

    def get_local_address(self) -> Address:
        host, port = self._socket.getsockname()[:2]
        return Address(str(parse_ip(host)), port)

    def get_byte_counts(self) -> tuple[int, int]:
        """Return the TCP payload bytes that this process has sent, and that it has consumed."""
        info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTE_COUNT_FIELDS.size)
        acknowledged, received = _BYTE_COUNT_FIELDS.unpack(info.ljust(_BYTE_COUNT_FIELDS.size, b"\0"))
        sent = acknowledged + self._get_queue_size(termios.TIOCOUTQ)
        return sent, received - self._get_queue_size(termios.FIONREAD) - len(self.unread)

    def _get_queue_size(self, ioctl_request: int) -> int:
        return int(struct.unpack("i", fcntl.ioctl(self._socket, ioctl_request, b"\0" * 4))[0])

    @contextmanager
    def use_cancellation_check(self, check_cancelled: Callable[[], None]) -> Iterator[None]:
        """Call `check_cancelled` during each wait inside the `with` block."""
        self.check_cancelled = check_cancelled
        try:
            yield
        finally:
            self.check_cancelled = skip_cancellation_check

    def set_buffer_size(self, size: int) -> None:
        """Set both socket buffers to `size` bytes, which disables the kernel's autotuning."""
        for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            self._socket.setsockopt(socket.SOL_SOCKET, option, size)

    def start_tls(
        self, context: SSL.Context, as_server: bool, server_name: str | None = None
    ) -> SSL.Connection:
        """Complete the handshake within `timeout`. Raise AuthenticationError if the peer is rejected."""
        self.tls = tls = TlsConnection(context, self._socket)
        if as_server:
            tls.set_accept_state()
        else:
            tls.set_connect_state()
            if server_name:
                tls.set_tlsext_host_name(server_name.encode("idna"))
        try:
            self._call_with_retry(tls.do_handshake)
        except SSL.Error as error:
            raise translate_tls_error(tls, error) from None
        return tls

    def has_unread(self) -> bool:
        """Return whether bytes are buffered in this process, where polling the socket does not show them."""
        return bool(self.unread or (self.tls and self.tls.pending()))

    def is_ready(self, events: int, milliseconds: int = 0) -> bool:
        """Return whether one of the poll `events` is pending on the socket within `milliseconds`."""
        poller = select.poll()
        poller.register(self._socket, events)
        return bool(poller.poll(milliseconds))

    def receive_more(self) -> bool:
        """Wait for data and append it to `unread`. Return False at the end of the stream."""
        if self.tls:
            deadline = None
            while (data := self._receive_record()) is None:
                deadline = self._check_stall(deadline)
        else:
            data = self._call_with_retry(self._socket.recv, _READ_AHEAD_BYTES)
        if data:
            self.unread = memoryview(bytes(self.unread) + data if self.unread else data)
        return bool(data)

    def receive_once(self) -> bool:
        """Append one TLS record to `unread`. Return False if the read itself times out after POLL_SECONDS."""
        if (data := self._receive_record()) is None:
            return False
        self.unread = memoryview(bytes(self.unread) + data if self.unread else data)
        return True

    def consume_unread(self, count: int) -> memoryview:
        """Consume and return up to `count` bytes of `unread`."""
        consumed, remainder = self.unread[:count], self.unread[count:]
        self.unread = remainder or _EMPTY_VIEW
        return consumed

    def receive_into(self, buffer: memoryview) -> int:
        """Fill `buffer` until it is full or a read times out. Return the byte count, or 0 at the end."""
        filled = 0
        if self.unread:
            head = self.consume_unread(len(buffer))
            buffer[: (filled := len(head))] = head
        if filled == len(buffer):
            return filled
        if self.tls:
            return self._receive_tls_into(self.tls, buffer, filled)
        if not filled:
            return self._call_with_retry(self._socket.recv_into, buffer, 0, socket.MSG_WAITALL)
        with suppress(BlockingIOError):
            filled += self._call_socket(self._socket.recv_into, buffer[filled:], 0, socket.MSG_WAITALL)
        return filled

    def send(self, data: Bytes, more: bool = False) -> None:
        """Send all of `data`. With `more`, the kernel may delay it to share a packet with the next send."""
        if self.tls:
            self._send_tls(self.tls, data)
            return
        remainder = memoryview(data)
        while remainder:
            remainder = remainder[
                self._call_with_retry(self._socket.send, remainder, socket.MSG_MORE if more else 0) :
            ]

    def send_while_writable(self, parts: list[bytes], size: int, milliseconds: int) -> int:
        """Send `parts`, which have `size` bytes, until the socket stays full for `milliseconds`.

        Return the number of bytes sent. Under TLS, that is all or none, so `size` must be small.
        """
        if self.tls:
            if not self.is_ready(select.POLLOUT):
                return 0
            self.send(b"".join(parts))
            return size
        sent, remainder = 0, cast(list[Bytes], parts)
        while True:
            try:
                count = self._call_socket(self._socket.sendmsg, remainder, (), _DONT_WAIT)
            except BlockingIOError:
                count = 0
            if (sent := sent + count) == size or not self.is_ready(select.POLLOUT, milliseconds):
                return sent
            remainder = _skip_bytes(remainder, count)

    def receive_within(self, milliseconds: int) -> bool:
        """Add to `unread` if data arrives within `milliseconds`. Return False on a timeout or EOF."""
        if self._poller is None:
            self._poller = select.poll()
            self._poller.register(self._socket, select.POLLIN)
        return (
            bool((self.tls and self.tls.pending()) or self._poller.poll(milliseconds)) and self.receive_more()
        )

    def set_queue_depth(self, is_deep: bool) -> None:
        """Set TCP_NOTSENT_LOWAT. Use a deep queue if the link may drain a short one before it is refilled."""
        self._set_unsent_limit(_DEEP_UNSENT_BYTES if is_deep else _UNSENT_BYTES)

    def set_cork(self, is_enabled: bool) -> None:
        """Set TCP_CORK. A sender wakes below half of TCP_NOTSENT_LOWAT, which must exceed a 64 KiB cork."""
        if self._unsent_limit < 2 * _UNSENT_BYTES:
            self._set_unsent_limit(2 * _UNSENT_BYTES)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, is_enabled)

    def _set_unsent_limit(self, byte_count: int) -> None:
        self._unsent_limit = byte_count
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, byte_count)

    def _send_tls(self, tls: TlsConnection, data: Bytes) -> None:
        """Send `data`. OpenSSL writes each record separately, so cork long sends to fill the packets."""
        is_long = len(data) > RECORD_BYTES
        if is_long:
            self.set_cork(True)
            data = memoryview(data)
        deadline = None
        try:
            while data:
                if sent := tls.write_records(data[:_TLS_WRITE_BYTES]):
                    data, deadline = data[sent:], None
                else:
                    deadline = self._check_stall(None if self._unblock_peer() else deadline)
        except SSL.Error as error:
            raise _convert_tls_error(error) from None
        if is_long:
            self.set_cork(False)

    def send_file(self, descriptor: int, offset: int, count: int) -> int:
        """Send up to `count` bytes without copying them. Not under TLS."""
        sent: int = self._call_with_retry(os.sendfile, self._socket.fileno(), descriptor, offset, count)
        if not sent:
            raise Changed("the file shrank while it was being read")
        return sent

    def wait_for_delivery(self, max_unacknowledged: int) -> None:
        """Wait until the peer has acknowledged all but the last `max_unacknowledged` bytes."""
        deadline, previous_queued, delay = 0.0, None, 0.0001
        while (queued := self._get_queue_size(termios.TIOCOUTQ)) > max_unacknowledged:
            if code := self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise ConnectionLostError(os.strerror(code))
            if queued != previous_queued:
                deadline, previous_queued = time.monotonic() + self.timeout, queued
            self._check_deadline(deadline)
            time.sleep(delay)
            delay = min(delay * 2, 0.005)

    def close(self) -> None:
        """Close gracefully, so that all sent data is delivered."""
        with suppress(OSError):
            self._socket.setblocking(False)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _FLUSH_ON_CLOSE)
            if self.tls:
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 0)  # for the TLS alert
                with suppress(SSL.Error):
                    self.tls.shutdown()
            self._socket.recv(_READ_AHEAD_BYTES)  # closing with unread bytes would reset the connection
        self.close_with_reset()

    def close_with_reset(self) -> None:
        """Close with a TCP reset, so that the peer sees an error."""
        if observer := self.close_observer:
            self.close_observer = None
            observer()
        self._socket.close()
        self.tls, self.unread, self.check_cancelled = None, _EMPTY_VIEW, skip_cancellation_check

    def _receive_record(self) -> bytes | None:
        """Return one TLS record, b"" at the end of the stream, or None after POLL_SECONDS without data."""
        if (tls := self.tls) is None:
            raise ConnectionLostError("another thread closed it")
        try:
            return tls.read_record()
        except SSL.Error as error:
            raise _convert_tls_error(error) from None

    def _unblock_peer(self) -> bool:
        """Handle a TLS send that has been blocked for POLL_SECONDS. Return True to restart the timeout."""
        return False

    def _receive_tls_into(self, tls: TlsConnection, buffer: memoryview, filled: int) -> int:
        deadline = None
        try:
            while not (filled := filled + tls.read_records_into(buffer[filled:])) and not tls.has_ended:
                deadline = self._check_stall(deadline)
        except SSL.Error as error:
            raise _convert_tls_error(error) from None
        return filled

    def _call_with_retry(self, call: Callable[..., T], *arguments: Any) -> T:
        """Repeat `call` while it would block, until `check_cancelled` raises or `timeout` has passed."""
        deadline = None
        while True:
            try:
                return self._call_socket(call, *arguments)
            except (BlockingIOError, SSL.WantReadError, SSL.WantWriteError):
                deadline = self._check_stall(deadline)

    @staticmethod
    def _call_socket(call: Callable[..., T], *arguments: Any) -> T:
        """Run `call`, and convert network errors to ConnectionLostError."""
        try:
            return call(*arguments)
        except OSError as error:
            if error.errno in _NETWORK_ERRORS:
                raise ConnectionLostError(error.strerror or "") from None
            raise  # sendfile also reports the file's errors

    def _check_stall(self, deadline: float | None) -> float:
        """Check and return `deadline` after a call that blocked for POLL_SECONDS. None starts a new one."""
        deadline = deadline or time.monotonic() + self.timeout - POLL_SECONDS
        self._check_deadline(deadline)
        return deadline

    def _check_deadline(self, deadline: float) -> None:
        self.check_cancelled()
        if time.monotonic() > deadline:
            raise StallTimeoutError(f"the peer was inactive for {self.timeout:g} s")


def _skip_bytes(parts: list[Bytes], byte_count: int) -> list[Bytes]:
    """Return `parts`, which are longer than `byte_count` together, without their first `byte_count` bytes."""
    index = 0
    while byte_count >= len(parts[index]):
        byte_count, index = byte_count - len(parts[index]), index + 1
    return [memoryview(parts[index])[byte_count:], *parts[index + 1 :]]


def _convert_tls_error(error: SSL.Error) -> ConnectionLostError:
    if isinstance(error, SSL.SysCallError) and error.args[0] > 0:
        return ConnectionLostError(os.strerror(error.args[0]))
    return ConnectionLostError(f"TLS failed: {error}")
