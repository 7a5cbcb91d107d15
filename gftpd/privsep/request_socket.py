"""Requests from an unprivileged process to the privileged one.

A request is one short message that carries a new socket for the response. Many threads and processes
can therefore share one request socket, and a slow request delays no other.
"""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress

_MAX_REQUEST_BYTES = 8192
RequestHandler = Callable[[bytes, socket.socket], None]


def create_request_sockets() -> tuple[socket.socket, socket.socket]:
    """Return a connected pair: the clients' socket and the server's."""
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def send_request(request_socket: socket.socket, request: bytes) -> socket.socket:
    """Send `request`, and return the socket on which the response will arrive."""
    local_socket, remote_socket = socket.socketpair()
    with remote_socket:
        try:
            forward_request(request_socket, request, remote_socket)
        except OSError:
            local_socket.close()
            raise
    return local_socket


def forward_request(request_socket: socket.socket, request: bytes, response_socket: socket.socket) -> None:
    socket.send_fds(request_socket, [request], [response_socket.fileno()])


def dispatch_request(request_socket: socket.socket, handler: RequestHandler) -> bool:
    """Wait for a request and run `handler` in a new thread. Return False at end of file."""
    request, descriptors, _, _ = socket.recv_fds(request_socket, _MAX_REQUEST_BYTES, 1)
    for descriptor in descriptors:
        response_socket = socket.socket(fileno=descriptor)
        try:
            threading.Thread(target=_run_handler, args=(handler, request, response_socket)).start()
        except RuntimeError:  # no thread can be started, so the client reads end of file
            response_socket.close()
    return bool(request or descriptors)


def serve_requests(request_socket: socket.socket, handler: RequestHandler) -> None:
    while dispatch_request(request_socket, handler):
        pass


def _run_handler(handler: RequestHandler, request: bytes, response_socket: socket.socket) -> None:
    with response_socket, suppress(ConnectionError):
        handler(request, response_socket)
