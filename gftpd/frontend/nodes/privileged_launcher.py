"""The one process that stays root, so that the front end and the nodes need not.

It runs a `Launcher`, with its spawner if there is one, and does nothing else. It never sees the network,
and the paths and the commands that it acts on were fixed before the front end dropped root.
"""

import errno
import os
import signal
import socket
import threading
from contextlib import suppress
from functools import partial

from gftpd.frontend.nodes.launcher import Launcher
from gftpd.privsep.request_socket import create_request_sockets, send_request, serve_requests
from gftpd.runtime import log

_OPEN, _START, _REAP = b"o", b"s", b"r"
_MAX_RESPONSE_BYTES = 32


class PrivilegedLauncher:
    """A stub for a `Launcher` in a child process. Create it before any thread, since it forks."""

    def __init__(self, launcher: Launcher) -> None:
        self.has_died = False
        self._request_socket, requests = create_request_sockets()
        if (pid := os.fork()) == 0:
            try:
                self._request_socket.close()
                _run_launcher(requests, launcher)
            finally:
                os._exit(0)
        requests.close()
        if launcher.spawner:
            launcher.spawner.server_socket.close()
        threading.Thread(target=self._shut_down_after_exit, args=(pid,), daemon=True).start()

    def open(self, path: str) -> int:
        return self._request_descriptor(_OPEN + os.fsencode(path), path)[1]

    def start_node(self) -> tuple[int, int]:
        return self._request_descriptor(_START)

    def reap_node(self, pid: int) -> None:
        with suppress(OSError), send_request(self._request_socket, _REAP + b"%d" % pid) as response_socket:
            response_socket.recv(1)  # the socket closes once the node has exited

    def _request_descriptor(self, request: bytes, path: str | None = None) -> tuple[int, int]:
        with send_request(self._request_socket, request) as response_socket:
            number, descriptors, _, _ = socket.recv_fds(response_socket, _MAX_RESPONSE_BYTES, 1)
        if not descriptors:
            code = int(number or 0) or errno.EPIPE
            raise OSError(code, os.strerror(code), path)
        os.set_inheritable(descriptors[0], False)
        return int(number), descriptors[0]

    def _shut_down_after_exit(self, pid: int) -> None:
        """Shut down when the process `pid` exits. Logins need it, and only a restart regains root."""
        os.waitpid(pid, 0)
        self.has_died = True
        os.kill(os.getpid(), signal.SIGTERM)


def _run_launcher(requests: socket.socket, launcher: Launcher) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # it exits only when the front end does
    if launcher.spawner:
        threading.Thread(target=launcher.spawner.serve_forever, daemon=True).start()
    serve_requests(requests, partial(_handle_request, launcher))
    launcher.reap_all_nodes()
    log.flush()


def _handle_request(launcher: Launcher, request: bytes, response_socket: socket.socket) -> None:
    opcode, argument = request[:1], request[1:]
    if opcode == _REAP:
        launcher.reap_node(int(argument))
        return
    try:
        pid, descriptor = (
            (0, launcher.open(os.fsdecode(argument))) if opcode == _OPEN else launcher.start_node()
        )
    except OSError as error:
        response_socket.send(b"%d" % (error.errno or errno.EIO))
        return
    try:
        socket.send_fds(response_socket, [b"%d" % pid], [descriptor])
    finally:
        os.close(descriptor)
