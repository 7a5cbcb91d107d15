"""Accept HTTPS connections, and watch the idle ones with epoll so that they hold no thread."""

import math
import resource
import select
import socket
import threading
import time
from collections.abc import Callable

from gftpd.auth.x509.credentials import Credential
from gftpd.dsi import Failure
from gftpd.ipc.messages import HttpsMode, StartHttps
from gftpd.runtime.log import log
from gftpd.runtime.thread_pool import spawn
from gftpd.webdav.connection import HttpConnection
from gftpd.webdav.context import HttpsContext
from gftpd.wire.addresses import Address, parse_host_and_port

_SWEEP_SECONDS = 0.25
_BACKLOG = 4096
_DESCRIPTORS_PER_CONNECTION = 4
"""The socket, a file, its directory, and a reserve for GridFTP, plugins and the trust store."""
_MIN_IDLE_SECONDS = 0.5
"""A connection that has been idle for less is probably in its handshake, and is never evicted."""
_DRAIN_IDLE_SECONDS = 1.0
"""A drain closes a connection only after this idle time. A busy client's next request could be lost."""
_DRAIN_POLL_SECONDS = 0.02


class HttpsServer:
    def __init__(
        self, context: HttpsContext, listen: str | None, get_node_credential: Callable[[], Credential] | None
    ) -> None:
        """A remote node passes `get_node_credential`, and may override https.listen with `listen`."""
        self._context, self._listen, self._get_node_credential = context, listen, get_node_credential
        self._connections: set[HttpConnection] = set()
        self._idle_connections: dict[int, tuple[HttpConnection, float]] = {}
        """By descriptor, each with the time when it became idle, the earliest first."""
        self._lock = threading.Lock()
        self._mode = HttpsMode.SERVING
        self._listener: socket.socket | None = None
        """Opened by `open`, and closed by the event loop."""
        self._listener_lock = threading.Lock()
        self._has_event_loop = self._is_closed = self._allows_keep_alive = False

    def open(self, message: StartHttps) -> None:
        """Apply the settings, the host credential and the mode in `message`."""
        if self._get_node_credential:
            self._context.apply_settings(message, self._get_node_credential)
        else:
            credential = Credential.from_pem(message.credential or b"")
            self._context.apply_settings(message, lambda: credential)
        with self._listener_lock:
            if self._is_closed:
                return
            self._mode, self._allows_keep_alive = message.mode, message.mode is HttpsMode.SERVING
            if message.mode is not HttpsMode.NOT_LISTENING and not self._listener:
                self._open_listener(parse_host_and_port(self._listen or message.settings.listen))

    def close(self) -> None:
        """Stop listening and close idle connections. Running requests finish."""
        with self._listener_lock:
            self._is_closed, self._allows_keep_alive = True, False

    def wait_until_drained(self) -> None:
        """Wait until no client is connected and all transfers are reported, or until the drain ends."""
        idle_count = 0
        # A request has neither a deadline nor a job for an instant, so one observation is not enough.
        while idle_count < 2 and self._mode is HttpsMode.NOT_LISTENING:
            time.sleep(_DRAIN_POLL_SECONDS)
            with self._lock:  # an abandoned request, whose thread is blocked in a plugin, has no deadline
                has_clients = any(connection.deadline < math.inf for connection in self._connections)
            is_busy = has_clients or self._listener or self._context.reporter.has_running_requests()
            idle_count = 0 if is_busy else idle_count + 1
        self._context.reporter.send_reports()

    def _open_listener(self, address: Address) -> None:
        family = socket.AF_INET6 if address.is_ipv6 else socket.AF_INET
        try:
            listener = socket.create_server(
                address, family=family, backlog=_BACKLOG, reuse_port=True, dualstack_ipv6=address.is_ipv6
            )
        except OSError as error:
            raise Failure(f"https.listen: cannot listen on {address}: {error.strerror}") from None
        listener.setblocking(False)
        if not self._has_event_loop:
            self._has_event_loop, self._epoll = True, select.epoll()
            spawn(self._run_event_loop)
        self._epoll.register(listener, select.EPOLLIN)
        self._listener = listener

    def _close_listener(self) -> None:
        """Close the listener unless the drain has ended. Accept its backlog first, which would be reset."""
        with self._listener_lock:
            listener = self._listener
            if not (listener and (self._is_closed or self._mode is HttpsMode.NOT_LISTENING)):
                return
            poller = select.poll()
            poller.register(listener, select.POLLIN)
            for _ in range(_BACKLOG):
                if self._is_closed or not (poller.poll(0) and self._accept_connection(listener)):
                    break
            self._listener = None
            self._epoll.unregister(listener)
            listener.close()

    def _run_event_loop(self) -> None:
        with self._epoll as epoll:
            next_sweep_time = 0.0
            while not self._is_closed:
                descriptors = [descriptor for descriptor, _ in epoll.poll(_SWEEP_SECONDS)]
                for descriptor in descriptors:
                    with self._lock:
                        if descriptor not in self._idle_connections:
                            continue
                        connection = self._unregister_idle(descriptor)
                    self._start_thread(self._serve_connection, connection)
                listener = self._listener
                if listener and listener.fileno() in descriptors and not self._accept_connection(listener):
                    epoll.modify(listener, 0)  # clients wait in the backlog until the next sweep
                if (now := time.monotonic()) > next_sweep_time:
                    next_sweep_time = now + _SWEEP_SECONDS
                    if listener:
                        epoll.modify(listener, select.EPOLLIN)
                    self._close_expired(now)
                if listener and self._mode is HttpsMode.NOT_LISTENING:
                    self._close_listener()
            self._close_listener()
            self._close_idle(lambda *_: True)
        self._context.connection_pool.close_expired(math.inf)

    def _accept_connection(self, listener: socket.socket) -> bool:
        """Accept one connection. Return False if no descriptor is available for it."""
        max_connections = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _DESCRIPTORS_PER_CONNECTION
        if len(self._connections) >= max_connections and not self._evict_idle_connection():
            return False
        try:
            sock, peer = listener.accept()
        except (BlockingIOError, ConnectionError):
            return True
        except OSError as error:
            log("network", error=f"cannot accept an HTTPS connection: {error.strerror}")
            self._evict_idle_connection()
            return False
        if len(self._connections) >= self._context.storage.limits.sessions:
            sock.close()
            return True
        connection = HttpConnection(self._context, sock, Address(*peer[:2]), lambda: self._allows_keep_alive)
        with self._lock:
            self._connections.add(connection)
        if not self._register_idle(connection):
            self._close_connection(connection)
        return True

    def _evict_idle_connection(self) -> bool:
        """Close the connection that has been idle longest. Return False if there is none."""
        with self._lock:
            connection, idle_since = next(iter(self._idle_connections.values()), (None, math.inf))
            if connection is None or time.monotonic() - idle_since < _MIN_IDLE_SECONDS:
                return False
            self._unregister_idle(connection.descriptor)
            self._connections.discard(connection)
        connection.close_socket()
        self._start_thread(self._close_connection, connection)
        return True

    def _start_thread(self, function: Callable[[HttpConnection], None], connection: HttpConnection) -> None:
        """Run `function` on a worker thread. If none can be started, only `connection` is lost."""
        try:
            spawn(function, connection)
        except RuntimeError as error:
            log("network", error=f"cannot start a thread for an HTTPS connection: {error}")
            self._close_connection(connection)

    def _serve_connection(self, connection: HttpConnection) -> None:
        is_idle = False
        try:
            is_idle = connection.serve_requests() and self._register_idle(connection)
        finally:
            if not is_idle:
                self._close_connection(connection)

    def _register_idle(self, connection: HttpConnection) -> bool:
        with self._lock:
            if self._is_closed:
                return False
            try:
                self._epoll.register(connection.descriptor, select.EPOLLIN)
            except OSError as error:
                log("network", error=f"cannot watch an idle HTTPS connection: {error.strerror}")
                return False
            self._idle_connections[connection.descriptor] = connection, time.monotonic()
            return True

    def _unregister_idle(self, descriptor: int) -> HttpConnection:
        """Requires the lock."""
        self._epoll.unregister(descriptor)
        return self._idle_connections.pop(descriptor)[0]

    def _close_connection(self, connection: HttpConnection) -> None:
        with self._lock:
            self._connections.discard(connection)
        connection.close()

    def _close_idle(self, is_selected: Callable[[HttpConnection, float], bool]) -> None:
        """Close idle connections on worker threads, since ending a storage session may block."""
        with self._lock:
            selected = [idle for idle, since in self._idle_connections.values() if is_selected(idle, since)]
            for connection in selected:
                self._unregister_idle(connection.descriptor)
                self._connections.discard(connection)
        for connection in selected:
            self._start_thread(self._close_connection, connection)

    def _close_expired(self, now: float) -> None:
        self._context.connection_pool.close_expired(now)
        max_idle_seconds = _DRAIN_IDLE_SECONDS if self._mode is HttpsMode.NOT_LISTENING else math.inf
        self._close_idle(
            lambda connection, since: connection.deadline < now or now - since > max_idle_seconds
        )
        with self._lock:
            for connection in self._connections:
                if connection.deadline < now:
                    connection.interrupt_io()
