"""A node's end of an IPC connection to the front end.

Worker threads write to it directly, since an event loop would cost two thread switches for each result.
"""

import os
import socket
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from OpenSSL import SSL

from gftpd.auth.x509.trust_store import translate_tls_error
from gftpd.ipc.codec import (
    HEARTBEAT_TIMEOUT_SECONDS,
    NODE_ENVELOPES,
    FrameDecoder,
    FrontEndEnvelope,
    IpcProtocolError,
    NodeEnvelope,
    encode_frame,
)
from gftpd.ipc.messages import ToFrontEnd

_READ_BYTES = 65536


class IpcConnection:
    def __init__(self, sock: socket.socket, timeout: float | None = None) -> None:
        self._socket = sock
        self._decoder = FrameDecoder(NODE_ENVELOPES)
        self._send_lock = threading.Lock()
        sock.setblocking(True)
        if timeout:
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(timeout), 0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._send_lock:
            self._socket.close()

    def send(self, call: int, message: ToFrontEnd) -> None:
        self.send_batch(((call, message),))

    def send_batch(self, envelopes: Sequence[FrontEndEnvelope]) -> None:
        """Send `envelopes` in one frame. If the connection is broken, `receive_envelopes` reports that."""
        frame = encode_frame(envelopes)
        with self._send_lock:
            try:
                self._write(frame)
            except (OSError, SSL.Error):
                self.shut_down_socket()

    def receive_envelopes(self) -> list[NodeEnvelope]:
        """Wait for at least one message. Return none once the front end has closed the connection."""
        while data := self._read():
            if envelopes := self._decoder.feed(data):
                return envelopes
        return []

    def take_passed_descriptor(self) -> int | None:
        """Return the descriptor that arrived with a message, or None if this process could not accept it."""
        return None

    def shut_down_socket(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _write(self, data: bytes) -> None:
        self._socket.sendall(data)

    def _read(self) -> bytes:
        try:
            return self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            raise IpcProtocolError("the front end has stopped sending heartbeats") from None


class LocalIpcConnection(IpcConnection):
    """The Unix socket of a local node, over which the front end passes descriptors."""

    _passed_descriptor: int | None = None

    def take_passed_descriptor(self) -> int | None:
        descriptor, self._passed_descriptor = self._passed_descriptor, None
        return descriptor

    def _read(self) -> bytes:
        """Read up to the end of the first write that has a descriptor, as the kernel guarantees."""
        data, descriptors, _, _ = socket.recv_fds(self._socket, _READ_BYTES, 1)
        if descriptors:
            self._passed_descriptor = descriptors[0]
            os.set_inheritable(descriptors[0], False)
        return data


class TlsIpcConnection(IpcConnection):
    """The connection of a remote node. It uses memory BIOs, since only one thread may be in OpenSSL."""

    def __init__(self, sock: socket.socket, context: SSL.Context) -> None:
        super().__init__(sock, HEARTBEAT_TIMEOUT_SECONDS)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._tls_lock = threading.Lock()
        self.tls = SSL.Connection(context)
        self.tls.set_connect_state()
        while not self._advance_handshake():
            self._receive_records()

    def _advance_handshake(self) -> bool:
        try:
            self.tls.do_handshake()
        except SSL.WantReadError:
            return False
        except SSL.Error as error:
            raise translate_tls_error(self.tls, error) from None
        finally:
            self._send_records()
        return True

    def _write(self, data: bytes) -> None:
        with self._tls_lock:
            self.tls.sendall(data)
        self._send_records()

    def _read(self) -> bytes:
        while True:
            try:
                with self._tls_lock:
                    return self.tls.recv(_READ_BYTES)
            except SSL.WantReadError:
                self._receive_records()
            except SSL.ZeroReturnError:
                return b""
            except SSL.Error as error:
                raise translate_tls_error(self.tls, error) from None

    def _receive_records(self) -> None:
        data = super()._read()
        if not data:
            raise IpcProtocolError("the front end closed the connection")
        with self._tls_lock:
            self.tls.bio_write(data)

    def _send_records(self) -> None:
        while True:
            try:
                with self._tls_lock:
                    data = self.tls.bio_read(_READ_BYTES)
            except SSL.WantReadError:
                return
            super()._write(data)
