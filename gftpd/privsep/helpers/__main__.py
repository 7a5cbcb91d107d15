"""A helper process: switches to one account, and runs agents for nodes with one thread per connection."""

import argparse
import ctypes
import errno
import os
import pkgutil
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

from gftpd.dsi import Agent, Failure
from gftpd.privsep.helpers.rpc import (
    AgentMethod,
    MessageKind,
    Signature,
    ValueCodec,
    close_descriptors,
    encode_value,
    enlarge_send_buffer,
    get_signature,
    receive_message,
    send_error,
    send_message,
)
from gftpd.privsep.privileges import change_ids
from gftpd.privsep.request_socket import dispatch_request, serve_requests

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE = 1, 4
_BATCH_SIZE, _BATCH_BYTES = 256, 64 << 10
_CANCELLATION_CHECK_SECONDS = 0.005
"""How long a node's check stays valid. A node's own thread may wait as long for the interpreter lock."""
_VALUE = int(MessageKind.VALUE)
_METHOD_CODEC = ValueCodec(AgentMethod)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--socket", "--uid", "--gid"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--timeout", type=float, required=True)
    parser.add_argument("groups", type=int, nargs="*")
    arguments = parser.parse_args()

    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a draining endpoint still needs its helpers
    spawner_pid = os.getppid()
    change_ids(arguments.uid, arguments.gid, arguments.groups)
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_DUMPABLE, 0)  # the account's own processes may not trace it or read its memory
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # after change_ids, which would clear it
    if os.getppid() == spawner_pid:
        _serve_until_idle(socket.socket(fileno=arguments.socket), arguments.timeout)


def _serve_until_idle(request_socket: socket.socket, idle_seconds: float) -> None:
    last_used_time = time.monotonic()
    poller = select.poll()
    poller.register(request_socket, select.POLLIN)
    while time.monotonic() - last_used_time < idle_seconds:
        has_request = bool(poller.poll(min(idle_seconds, 1) * 1000))
        if has_request and not dispatch_request(request_socket, _serve_connection):
            return
        if has_request or _has_connections():
            last_used_time = time.monotonic()
    # After the shutdown, the spawner's sends fail and it starts another helper. Queued requests are served.
    request_socket.shutdown(socket.SHUT_RD)
    serve_requests(request_socket, _serve_connection)


def _has_connections() -> bool:
    return sum(not thread.daemon for thread in threading.enumerate()) > 1


def _serve_connection(_: bytes, connection: socket.socket) -> None:
    enlarge_send_buffer(connection)
    send_message(connection, _VALUE, b"")
    while True:
        _kind, encoded_arguments, borrowed_fds, encoded_method = receive_message(connection)
        try:
            method, signature = _resolve_method(encoded_method)
            arguments = signature.arguments.decode(encoded_arguments, borrowed_fds)
            if signature.has_cancellation_check:
                arguments = *arguments[:-1], partial(_check_cancelled, connection, arguments[-1])
            result = method(*arguments)
        except Exception as error:
            close_descriptors(borrowed_fds)
            send_error(connection, error)
            continue
        if signature.is_iterator:
            try:
                _send_batches(connection, result)
            finally:
                close_descriptors(borrowed_fds)  # the iterator uses them until it ends
            continue
        close_descriptors(borrowed_fds)  # before the response, so that the node's close releases a lock
        result_fds = signature.result.get_descriptors(result)
        try:
            send_message(connection, _VALUE, encode_value(result), result_fds)
        finally:
            close_descriptors(result_fds)


def _check_cancelled(connection: socket.socket, last_check_time: float) -> None:
    """Raise if the node has cancelled the operation. Ask it only if its own last check is not recent."""
    if time.monotonic() - last_check_time > _CANCELLATION_CHECK_SECONDS:
        send_message(connection, MessageKind.CANCELLATION_CHECK, b"")
        if receive_message(connection)[0] != _VALUE:
            raise Failure("the operation was cancelled", errno.ECANCELED)


@lru_cache(maxsize=1024)
def _resolve_method(encoded_method: bytes) -> tuple[Callable[..., Any], Signature]:
    """Create the agent, and return its bound method."""
    class_path, constructor_arguments, name = _METHOD_CODEC.decode(encoded_method)
    agent_class = pkgutil.resolve_name(class_path)
    if not issubclass(agent_class, Agent) or name.startswith("_"):
        raise TypeError(f"{class_path}.{name} is not a public method of an Agent")
    agent = agent_class(*get_signature(agent_class.__init__).arguments.decode(constructor_arguments))
    return getattr(agent, name), get_signature(getattr(agent_class, name))


def _send_batches(connection: socket.socket, values: Iterator[object]) -> None:
    """Read each batch while the node consumes the previous one, and send it on the node's request."""
    is_first_batch = True
    while True:
        batch, has_more, error = list[object](), False, None
        try:
            batch, has_more = _read_batch(values)
        except Exception as caught:
            error = caught
        if not is_first_batch:
            receive_message(connection)
        is_first_batch = False
        if error:
            send_error(connection, error)
            return
        send_message(connection, MessageKind.BATCH if has_more else _VALUE, encode_value(batch))
        if not has_more:
            return


def _read_batch(values: Iterator[object]) -> tuple[list[object], bool]:
    """Return the next `values`, and whether they have reached `_BATCH_SIZE` or `_BATCH_BYTES`."""
    batch, byte_count = [], 0
    for value in values:
        batch.append(value)
        byte_count += len(encode_value(value))
        if len(batch) == _BATCH_SIZE or byte_count >= _BATCH_BYTES:
            return batch, True
    return batch, False


if __name__ == "__main__":
    main()
