"""SSH login with host key verification."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paramiko  # type: ignore[import-untyped]

from dsi_plugins.fsspec.errors import ConnectionRejectedError
from gftpd.dsi import Denied

TIMEOUT_SECONDS = 60
MAX_PACKET_BYTES = 256 << 10
_BUFFER_BYTES = 16 << 10

# Without a handler, paramiko prints a traceback for each error that it also raises.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


class _KnownHostsPolicy(paramiko.MissingHostKeyPolicy):  # type: ignore[misc]
    """Checks host keys against a file. fsspec loads no host keys, so every key counts as missing."""

    def __init__(self, path: str) -> None:
        self._path = os.path.expanduser(path)

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        if not (os.path.exists(self._path) and paramiko.HostKeys(self._path).check(hostname, key)):
            raise Denied(f"the store's {key.get_name()} host key is not in known_hosts")


class _BufferedSocket:
    """Receives a burst of SSH packets by one system call.

    paramiko makes two for each packet, and waits for the interpreter lock after each.
    """

    def __init__(self, sock: socket.socket) -> None:
        self._socket, self._buffer, self._offset = sock, b"", 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)

    def recv(self, max_bytes: int) -> bytes:
        if self._offset == len(self._buffer):
            self._buffer, self._offset = self._socket.recv(max(max_bytes, _BUFFER_BYTES)), 0
        data = self._buffer[self._offset : self._offset + max_bytes]
        self._offset += len(data)
        return data


@contextmanager
def prepare_login(known_hosts: str) -> Iterator[dict[str, Any]]:
    """Yield settings for `SFTPFileSystem`. If the block fails, close the connection: fsspec does not."""
    transport = None

    def create_transport(sock: socket.socket, **settings: Any) -> paramiko.Transport:
        nonlocal transport
        # A write takes several SSH packets, and Nagle's algorithm would hold the last for a delayed ACK.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        transport = paramiko.Transport(
            _BufferedSocket(sock), default_max_packet_size=MAX_PACKET_BYTES, **settings
        )
        options = transport.get_security_options()
        options.ciphers = sorted(options.ciphers, key=lambda name: "gcm" not in name)  # the cheapest first
        return transport

    try:
        yield {
            "host_key_policy": _KnownHostsPolicy(known_hosts),
            "timeout": TIMEOUT_SECONDS,
            "transport_factory": create_transport,
        }
    except Exception as error:
        if transport is None:
            raise
        is_authenticating = transport.is_active() and not transport.is_authenticated()
        transport.close()
        if not transport.remote_version:  # as OpenSSH does beyond ten logins at once
            raise ConnectionRejectedError(
                "the store closed the connection before the SSH handshake"
            ) from error
        if is_authenticating and isinstance(error, paramiko.SSHException):
            raise Denied("the store does not accept the export's SSH login") from error
        raise
