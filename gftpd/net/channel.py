"""Data channels: the connections to one address or from one port, cached between transfers."""

import os
import select
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.peer_policy import is_same_host
from gftpd.net.channel_security import DataChannelSecurity
from gftpd.net.connection import ConnectError, Connection, skip_cancellation_check
from gftpd.net.fireflies import FlowLabel, mark_flow
from gftpd.runtime.job import POLL_SECONDS, Job
from gftpd.runtime.thread_pool import spawn
from gftpd.wire.addresses import Address, parse_ip

_EARLY_DATA_TIMEOUTS_MILLISECONDS = (20, 2, 2, 2)
"""By the number of consecutive waits that have timed out."""
_EARLY_DATA_RETRY_INTERVAL = 64


@dataclass(slots=True)
class ConnectionOptions:
    """The security, buffer size and limits of a channel's connections."""

    security: DataChannelSecurity | None = None
    buffer_size: int = 0
    max_streams: int = 64
    connect_timeout: float = 30
    stall_timeout: float = 300


class Channel(ABC):
    """The base of active and passive data channels. One transfer at a time uses a channel."""

    address: Address

    def __init__(self) -> None:
        self.options = ConnectionOptions()
        self.connections: list[Connection] = []
        self._has_unused_stream = False
        self._flow_label: FlowLabel | None = None

    def apply_options(self, options: ConnectionOptions) -> None:
        """Set `options`, and close the cached connections if the security settings have changed."""
        if options.security is not self.options.security:
            for connection in self.connections[:]:
                self.close_connection(connection, cleanly=True)
        self.options = options

    @abstractmethod
    def open_stream(self, job: Job, receiving: bool, may_be_empty: bool = True) -> Connection:
        """Return the connection for a transfer in stream mode."""

    @abstractmethod
    def open_streams(self, job: Job, count: int) -> list[Connection]:
        """Open `count` connections, or accept the pending ones. Return those that are ready."""

    def open_early(self, job: Job, count: int, is_mode_e: bool) -> None:
        """Open connections for a transfer that has not started."""
        self._has_unused_stream = not is_mode_e
        self.open_streams(job, count)

    def mark_flows(self, label: FlowLabel | None) -> None:
        """Apply `label` to the current and the later connections."""
        self._flow_label = label
        for connection in self.connections[:]:
            mark_flow(connection, label)

    def get_peer_host(self) -> str | None:
        return next((connection.peer.host for connection in self.connections[:1]), None)

    def close_connection(self, connection: Connection, cleanly: bool = False) -> None:
        with suppress(ValueError):
            self.connections.remove(connection)
        # In stream mode, the peer would take a clean close for an empty file.
        connection.close() if cleanly and not self._has_unused_stream else connection.close_with_reset()

    def close(self, cleanly: bool = True) -> None:
        for connection in list(self.connections):
            self.close_connection(connection, cleanly)

    def force_close(self) -> None:
        """Close the sockets, but keep their descriptors allocated: a blocked thread may still use them."""
        with open(os.devnull) as null_device:
            for descriptor in self._list_descriptors():
                if descriptor >= 0:
                    os.dup2(null_device.fileno(), descriptor, inheritable=False)

    def _list_descriptors(self) -> list[int]:
        return [connection.fileno() for connection in self.connections]

    def _configure_connection(self, connection: Connection, is_accepted: bool) -> None:
        try:
            if self.options.buffer_size:
                connection.set_buffer_size(self.options.buffer_size)
            if self.options.security:
                self.options.security.secure_connection(connection, is_accepted)
        except AuthenticationError as error:
            connection.close_with_reset()
            raise ConnectError(str(error)) from None
        except BaseException:
            connection.close_with_reset()
            raise
        connection.timeout = self.options.stall_timeout
        if self._flow_label:
            mark_flow(connection, self._flow_label)


class ActiveChannel(Channel):
    def __init__(self, address: Address) -> None:
        super().__init__()
        self.address = address

    def open_stream(self, job: Job, receiving: bool, may_be_empty: bool = True) -> Connection:
        self._has_unused_stream = False
        return self.open_streams(job, 1)[0]

    def open_streams(self, job: Job, count: int) -> list[Connection]:
        """Return the cached connections, or else `count` new ones.

        No connection is added later: a receiver that is still reading one file would attribute the blocks of
        the next file on a new connection to the current one.
        """
        if not self.connections:
            job.notify_before_wait()
            for _ in range(min(count, self.options.max_streams) - 1):
                job.start_worker(lambda: self._add_connection(job))
            job.run_and_join_workers(lambda: self._add_connection(job))
        for connection in self.connections:
            connection.check_cancelled = job.raise_if_failed
        return self.connections

    def _add_connection(self, job: Job) -> None:
        connection = Connection.connect(
            self.address, self.options.connect_timeout, job.record_activity_or_raise
        )
        self._configure_connection(connection, is_accepted=False)
        self.connections.append(connection)


class PassiveChannel(Channel):
    """A listening port. Any host can connect, so a connection that fails before any data is ignored."""

    def __init__(self, address: Address, client: str | None = None, client_only: bool = False) -> None:
        super().__init__()
        family = socket.AF_INET6 if address.is_ipv6 else socket.AF_INET
        self._listener = socket.create_server(address, family=family, backlog=256)
        self._listener.setblocking(False)
        self.address = Address(address.host, self._listener.getsockname()[1])
        self.verified_connections: set[Connection] = set()
        """The connections that have completed a MODE E transfer without the CLOSE flag."""
        self._client_host, self._accepts_only_client = client, client_only
        self._wakeup_descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._authenticating_connections: list[Connection] = []
        self._last_rejection_reason = ""
        self._timeout_count = 1
        self._lock = threading.Lock()

    def open_stream(self, job: Job, receiving: bool, may_be_empty: bool = True) -> Connection:
        self._has_unused_stream = False
        job.notify_before_wait()
        start_time = time.monotonic()
        while True:
            if self.connections and (self.options.security or not receiving):
                selected: Connection | None = max(reversed(self.connections), key=self._is_from_client)
            else:
                ready = self.wait(self.connections if receiving and not self.options.security else ())
                selected = next(
                    (candidate for candidate in ready if self._is_sender(candidate, may_be_empty)), None
                )
            if selected:
                selected.check_cancelled = job.raise_if_failed
                return selected
            self.check_peer_timeout(job, start_time)

    def open_streams(self, job: Job, count: int) -> list[Connection]:
        self._accept_connections()
        return self.connections

    def wait(self, connections: Sequence[Connection], timeout: float = POLL_SECONDS) -> list[Connection]:
        """Return the readable `connections`. Return early after an accept or `interrupt_wait`."""
        poller = select.poll()
        by_descriptor = {connection.fileno(): connection for connection in connections}
        for descriptor in (self._listener.fileno(), self._wakeup_descriptor, *by_descriptor):
            poller.register(descriptor, select.POLLIN)
        ready = []
        for descriptor, _ in poller.poll(timeout * 1000):
            if descriptor == self._wakeup_descriptor:
                os.eventfd_read(descriptor)
            elif descriptor in by_descriptor:
                ready.append(by_descriptor[descriptor])
            else:
                self._accept_connections()
        return [connection for connection in ready if connection.fileno() >= 0]

    def wait_for_early_data(self, connection: Connection) -> bool:
        """Return True if data arrives on `connection` before a preliminary reply could have caused it.

        Some clients send nothing until that reply. After several such timeouts, the wait is mostly skipped.
        """
        index = self._timeout_count % _EARLY_DATA_RETRY_INTERVAL or bool(self._timeout_count)
        timeouts = _EARLY_DATA_TIMEOUTS_MILLISECONDS
        has_data = connection.receive_within(timeouts[index] if index < len(timeouts) else 0)
        self._timeout_count = 0 if has_data else self._timeout_count + 1
        return has_data

    def is_trusted(self, connection: Connection) -> bool:
        """Return True if `connection` is authenticated, or comes from the client's own address."""
        if self.options.security is not None:
            return True
        return self._client_host is not None and parse_ip(connection.peer.host) == parse_ip(self._client_host)

    def interrupt_wait(self) -> None:
        with self._lock:
            if self._wakeup_descriptor >= 0:
                os.eventfd_write(self._wakeup_descriptor, 1)

    def check_peer_timeout(self, job: Job, start_time: float) -> None:
        """Raise `ConnectError` if the peer has not connected or sent data in time since `start_time`."""
        job.record_activity_or_raise()
        timeout = self.options.stall_timeout if self.connections else self.options.connect_timeout
        if time.monotonic() - start_time > timeout:
            raise ConnectError(self._last_rejection_reason or f"no data from the peer in {timeout:g} s")

    def close_connection(self, connection: Connection, cleanly: bool = False) -> None:
        self.verified_connections.discard(connection)
        super().close_connection(connection, cleanly)

    def close(self, cleanly: bool = True) -> None:
        with self._lock:
            if self._wakeup_descriptor >= 0:
                os.close(self._wakeup_descriptor)
            self._wakeup_descriptor = -1
        self._listener.close()
        super().close(cleanly)

    def _list_descriptors(self) -> list[int]:
        return [self._listener.fileno(), *super()._list_descriptors()]

    def _is_from_client(self, connection: Connection) -> bool:
        return self._client_host is not None and is_same_host(connection.peer.host, self._client_host)

    def _is_sender(self, connection: Connection, may_be_empty: bool) -> bool:
        """Return True unless `connection` is a port scan: an empty one that another connection follows."""
        with suppress(OSError):
            if connection.receive_more() or (may_be_empty and self._is_last_connection(connection)):
                return True
        self.close_connection(connection)
        return False

    def _is_last_connection(self, connection: Connection) -> bool:
        """Return True if no connection follows this one. The wait is longer if it is from another host."""
        poller = select.poll()
        poller.register(self._listener, select.POLLIN)
        timeout = 0.1 if self._is_from_client(connection) else 2.0
        return connection is self.connections[-1] and not poller.poll(timeout * 1000)

    def _accept_connections(self) -> None:
        for _ in range(self.options.max_streams):
            try:
                sock, peer = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            connection = Connection(sock, Address(*peer[:2]), self.options.connect_timeout)
            if self._accepts_only_client and not self._is_from_client(connection):
                self._last_rejection_reason = "the connection came from another host"
                connection.close_with_reset()
            elif len(self.connections) >= 2 * self.options.max_streams:
                self._last_rejection_reason = f"more than {self.options.max_streams} streams"
                connection.close_with_reset()
            elif self.options.security:
                self._authenticating_connections = [
                    *self._authenticating_connections[-2 * self.options.max_streams :],
                    connection,
                ]
                spawn(self._authenticate_connection, connection)
            else:
                self._authenticate_connection(connection)

    def _authenticate_connection(self, connection: Connection) -> None:
        def raise_if_abandoned() -> None:
            if self._wakeup_descriptor < 0 or connection not in self._authenticating_connections:
                raise ConnectError("the peer did not authenticate")

        connection.check_cancelled = raise_if_abandoned
        try:
            self._configure_connection(connection, is_accepted=True)
        except OSError as error:
            self._last_rejection_reason = str(error)
            return
        connection.check_cancelled = skip_cancellation_check
        with self._lock:
            if self._wakeup_descriptor < 0:
                connection.close_with_reset()
            else:
                self.connections.append(connection)
        self.interrupt_wait()
