"""Connect to remote servers, and cache idle connections for later copies."""

import os
import resource
import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from functools import lru_cache

from OpenSSL import SSL

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.x509.trust_store import TrustStore
from gftpd.net.connection import ConnectError, Connection, skip_cancellation_check
from gftpd.webdav.tpc.urls import Url
from gftpd.wire.addresses import Address

_IDLE_SECONDS = 30.0
_MAX_IDLE_CONNECTIONS = 128


def resolve_host(url: Url) -> list[str]:
    try:
        address_infos = socket.getaddrinfo(url.host, url.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ConnectError(f"the name {url.host} does not resolve") from None
    return [str(address[0]) for *_, address in address_infos]


def _is_readable(connection: Connection) -> bool:
    """Return whether the server has sent data or closed an idle connection, which makes it unusable."""
    return connection.has_unread() or connection.is_ready(select.POLLIN)


class HttpConnectionPool:
    def __init__(self, trust: TrustStore) -> None:
        self._trust = trust
        self._idle: list[tuple[object, Connection, float]] = []
        self._lock = threading.Lock()

    def connect(
        self, url: Url, addresses: Sequence[str], timeout: float, check: Callable[[], None]
    ) -> Connection:
        """Connect to the first reachable of `addresses`, with TLS if `url` is https."""
        for address in addresses:
            try:
                connection = Connection.connect(Address(address, url.port), timeout, check)
                break
            except OSError as error:
                check()
                cause = error if isinstance(error, ConnectError) else ConnectError(error.strerror or "")
        else:
            raise cause
        try:
            if url.is_secure:
                self._start_tls(connection, url.host)
        except BaseException as error:
            connection.close_with_reset()
            if isinstance(error, AuthenticationError):
                raise ConnectError(f"{url.authority}: {error}") from None
            raise
        return connection

    def acquire(self, key: object) -> Connection | None:
        """Remove and return a usable idle connection for `key`, or return None."""
        while True:
            with self._lock:
                entry = next(
                    (idle_entry for idle_entry in reversed(self._idle) if idle_entry[0] == key), None
                )
                if entry is None:
                    return None
                self._idle.remove(entry)
            if not _is_readable(entry[1]):
                return entry[1]
            entry[1].close()

    def release(self, key: object, connection: Connection) -> None:
        """Cache `connection` under `key` for _IDLE_SECONDS."""
        connection.check_cancelled = skip_cancellation_check
        with self._lock:
            self._idle.append((key, connection, time.monotonic() + _IDLE_SECONDS))
            if len(self._idle) > min(
                _MAX_IDLE_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 16
            ):
                self._idle.pop(0)[1].close()

    def close_expired(self, now: float) -> None:
        with self._lock:
            while self._idle and self._idle[0][2] < now:
                self._idle.pop(0)[1].close()

    def _start_tls(self, connection: Connection, host: str) -> None:
        ca_dir = self._trust.ca_dir
        context = _get_tls_context(ca_dir, os.stat(ca_dir).st_mtime_ns)
        is_hostname = ":" not in host and not host.replace(".", "").isdecimal()
        tls = connection.start_tls(context, as_server=False, server_name=host if is_hostname else None)
        self._trust.check_https_server(tls, host)


@lru_cache(1)
def _get_tls_context(ca_dir: str, _ca_dir_mtime: int) -> SSL.Context:
    """Return a context without a client certificate: with the host's, a client could impersonate the host."""
    context = SSL.Context(SSL.TLS_CLIENT_METHOD)
    context.set_min_proto_version(SSL.TLS1_2_VERSION)
    context.set_tls13_ciphersuites(b"TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384")
    context.set_default_verify_paths()
    context.load_verify_locations(None, ca_dir)
    context.set_verify(SSL.VERIFY_PEER)
    return context
