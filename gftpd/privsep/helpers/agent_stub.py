"""The node's stubs for agents, which send each call to the account's helper process."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from gftpd.auth.namespace import ANONYMOUS
from gftpd.dsi import Agent, Identity, Unavailable
from gftpd.dsi.agents import install_stub_factory
from gftpd.privsep.helpers.rpc import (
    AgentMethod,
    MessageKind,
    Signature,
    close_descriptors,
    encode_value,
    enlarge_send_buffer,
    get_signature,
    raise_error,
    receive_message,
    send_message,
)
from gftpd.privsep.request_socket import send_request

_CONNECTION_LIFETIME_SECONDS = 2.0
"""The spawner looks the account up for each connection, so a change to it takes effect within this time."""
_ANONYMOUS_ACCOUNT = "nobody"
_HELPER_EXITED_MESSAGE = "the account's helper process has exited"
_VALUE, _ERROR = int(MessageKind.VALUE), int(MessageKind.ERROR)
_CANCELLATION_CHECK = int(MessageKind.CANCELLATION_CHECK)


def use_helpers(spawner: socket.socket, server: Identity) -> None:
    """Run every later agent as the account of its identity, except those of the `server` identity."""
    install_stub_factory(HelperConnectionPool(spawner, server).create_agent)


class HelperConnection(NamedTuple):
    socket: socket.socket
    expiry_time: float


class HelperConnectionPool:
    """The connections to helpers. Each carries one call at a time, so no call waits for another."""

    def __init__(self, spawner: socket.socket, server: Identity) -> None:
        self._spawner, self._server = spawner, server
        self._idle_connections: dict[str, list[HelperConnection]] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._close_expired_connections, daemon=True).start()

    def create_agent(
        self, identity: Identity, agent_class: type[Agent], arguments: tuple[Any, ...]
    ) -> object:
        if identity is self._server:  # not ==, which a client's identity could satisfy
            return agent_class(*arguments)
        account = _ANONYMOUS_ACCOUNT if identity.user == ANONYMOUS else identity.user
        return _AgentStub(self, account, agent_class, encode_value(arguments))

    def call_method(self, account: str, method: bytes, signature: Signature, *arguments: Any) -> Any:
        """Call the encoded `AgentMethod` in the helper of `account`."""
        if signature.has_cancellation_check:
            check_cancelled, check_time = arguments[-1], time.monotonic()
            check_cancelled()
            arguments = *arguments[:-1], check_time
        connection = self._send_request(account, method, signature, arguments)
        kind, value, descriptors = _receive_response(connection.socket)
        cancellation = None
        while kind == _CANCELLATION_CHECK and signature.has_cancellation_check:
            close_descriptors(descriptors)
            cancellation = _answer_cancellation_check(connection.socket, check_cancelled)
            kind, value, descriptors = _receive_response(connection.socket)
        self._release_connection(account, connection)
        try:
            if kind == _ERROR:
                if cancellation:
                    raise cancellation
                raise_error(value)
            return signature.result.decode(value, descriptors)
        except BaseException:
            close_descriptors(descriptors)
            raise

    def iterate_method(
        self, account: str, method: bytes, signature: Signature, *arguments: Any
    ) -> Iterator[Any]:
        """Call a method that returns an iterator in the helper of `account`, and yield its values."""
        connection = self._send_request(account, method, signature, arguments)
        try:
            while (response := _receive_response(connection.socket))[0] == MessageKind.BATCH:
                with suppress(ConnectionError):  # the next receive reports it
                    send_message(connection.socket, _VALUE, b"")
                yield from signature.result.decode(response[1])
        except BaseException:
            connection.socket.close()
            raise
        self._release_connection(account, connection)
        kind, value, _ = response
        if kind == _ERROR:
            raise_error(value)
        yield from signature.result.decode(value)

    def _send_request(
        self, account: str, method: bytes, signature: Signature, arguments: tuple[Any, ...]
    ) -> HelperConnection:
        value, descriptors = encode_value(arguments), signature.arguments.get_descriptors(arguments)
        while True:
            idle_connection = self._pop_idle_connection(account)
            connection = idle_connection or self._open_connection(account)
            try:
                send_message(connection.socket, _VALUE, value, descriptors, method)
                return connection
            except BaseException as error:
                connection.socket.close()
                if not isinstance(error, ConnectionError):
                    raise
                # A helper that has exited never received the request, so it is safe to send it again.
                if idle_connection is None:
                    raise Unavailable(_HELPER_EXITED_MESSAGE) from None

    def _open_connection(self, account: str) -> HelperConnection:
        try:
            helper_socket = send_request(self._spawner, os.fsencode(account))
        except ConnectionError:
            raise Unavailable(_HELPER_EXITED_MESSAGE) from None
        kind, value, _ = _receive_response(helper_socket)
        if kind == _ERROR:
            helper_socket.close()
            raise_error(value)
        enlarge_send_buffer(helper_socket)
        return HelperConnection(helper_socket, time.monotonic() + _CONNECTION_LIFETIME_SECONDS)

    def _release_connection(self, account: str, connection: HelperConnection) -> None:
        with self._lock:
            self._idle_connections.setdefault(account, []).append(connection)

    def _pop_idle_connection(self, account: str) -> HelperConnection | None:
        with self._lock:
            while idle := self._idle_connections.get(account):
                if (connection := idle.pop()).expiry_time > time.monotonic():
                    return connection
                connection.socket.close()
        return None

    def _close_expired_connections(self) -> None:
        """Close expired idle connections periodically, since a helper exits only when it has none."""
        while True:
            time.sleep(_CONNECTION_LIFETIME_SECONDS / 2)
            with self._lock:
                previous, self._idle_connections = self._idle_connections, {}
                for account, connections in previous.items():
                    for connection in connections:
                        if connection.expiry_time > time.monotonic():
                            self._idle_connections.setdefault(account, []).append(connection)
                        else:
                            connection.socket.close()


class _AgentStub:
    def __init__(
        self, pool: HelperConnectionPool, account: str, agent_class: type[Agent], encoded_arguments: bytes
    ) -> None:
        self._pool, self._account = pool, account
        self._agent_class, self._encoded_arguments = agent_class, encoded_arguments

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Create the stub of a method, and store it so that later lookups find it directly."""
        signature = get_signature(getattr(self._agent_class, name))
        class_path = f"{self._agent_class.__module__}:{self._agent_class.__qualname__}"
        encoded_method = encode_value(AgentMethod(class_path, self._encoded_arguments, name))
        call = self._pool.iterate_method if signature.is_iterator else self._pool.call_method
        method = self.__dict__[name] = partial(call, self._account, encoded_method, signature)
        return method


def _answer_cancellation_check(
    connection: socket.socket, check_cancelled: Callable[[], None]
) -> Exception | None:
    """Send the outcome of `check_cancelled`, and return what it has raised."""
    cancellation = None
    try:
        check_cancelled()
    except Exception as error:
        cancellation = error
    with suppress(ConnectionError):  # the next receive reports it
        send_message(connection, _ERROR if cancellation else _VALUE, b"")
    return cancellation


def _receive_response(connection: socket.socket) -> tuple[int, memoryview, Sequence[int]]:
    """Return the kind, value and descriptors of the next message. Close `connection` on failure."""
    try:
        return receive_message(connection)[:3]
    except BaseException as error:
        connection.close()
        if isinstance(error, ConnectionError):
            raise Unavailable(_HELPER_EXITED_MESSAGE) from None
        raise
