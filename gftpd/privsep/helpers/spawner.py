"""Decides which accounts may be served, starts their helpers, and connects nodes to them. It needs root."""

import os
import pwd
import socket
import subprocess
import threading
from contextlib import suppress
from typing import NamedTuple

from gftpd.config.security import SecuritySection
from gftpd.dsi import Denied, Unavailable
from gftpd.privsep.helpers.rpc import send_error
from gftpd.privsep.import_paths import build_python_command, build_python_environment
from gftpd.privsep.request_socket import create_request_sockets, forward_request, serve_requests
from gftpd.runtime.log import log

_INHERITED_PREFIXES = ("LANG", "LC_", "LD_", "PYTHON")  # other variables may hold a store's keys


class UnixCredentials(NamedTuple):
    """The key of a helper. It includes the groups, so that a change of groups starts a new helper."""

    uid: int
    gid: int
    groups: tuple[int, ...]


class Spawner:
    def __init__(self, security: SecuritySection) -> None:
        self.client_socket, self.server_socket = create_request_sockets()
        """Nodes send requests on `client_socket`, and the spawner reads them from `server_socket`."""
        self._security = security
        self._service_uid = pwd.getpwnam(security.service_account).pw_uid
        self._helper_sockets: dict[UnixCredentials, socket.socket] = {}
        self._lock = threading.Lock()

    def serve_forever(self) -> None:
        serve_requests(self.server_socket, self._connect_node)

    def _connect_node(self, request: bytes, node_socket: socket.socket) -> None:
        name = os.fsdecode(request)
        try:
            self._forward_to_helper(self._find_credentials(name), node_socket)
        except OSError as error:
            log("account", user=name, error=str(error))
            send_error(node_socket, error)

    def _find_credentials(self, name: str) -> UnixCredentials:
        if not name:
            raise Denied("files here need a Unix account, and this identity is mapped to none")
        try:
            account = pwd.getpwnam(name)
        except (KeyError, ValueError):
            raise Denied(f"there is no Unix account {name!r}") from None
        groups = tuple(sorted(os.getgrouplist(name, account.pw_gid)))
        if account.pw_uid == 0 or 0 in groups:
            raise Denied(f"{name!r} is root or in root's group, so it may not access files")
        if account.pw_uid < self._security.min_uid:
            raise Denied(f"{name!r} is a system account: its uid is below security.min_uid")
        if account.pw_uid == self._service_uid:
            raise Denied(f"{name!r} is the server's own account")
        return UnixCredentials(account.pw_uid, account.pw_gid, groups)

    def _forward_to_helper(self, credentials: UnixCredentials, node_socket: socket.socket) -> None:
        for _ in range(2):  # the first helper may be exiting
            with self._lock:
                helper_socket = self._helper_sockets.get(credentials) or self._start_helper(credentials)
                request_socket = helper_socket.dup()  # sending may block, so it is done outside the lock
            with request_socket, suppress(ConnectionError):
                forward_request(request_socket, b"+", node_socket)
                return
            self._remove_helper(credentials, helper_socket)
        raise Unavailable("the account's helper process does not start")

    def _start_helper(self, credentials: UnixCredentials) -> socket.socket:
        client_socket, server_socket = create_request_sockets()
        threading.Thread(
            target=self._supervise_helper, args=(credentials, client_socket, server_socket), daemon=True
        ).start()
        self._helper_sockets[credentials] = client_socket
        return client_socket

    def _supervise_helper(
        self, credentials: UnixCredentials, client_socket: socket.socket, server_socket: socket.socket
    ) -> None:
        """Start a helper and wait for its exit. The kernel kills a helper when its parent thread ends."""
        try:
            with server_socket:
                child = self._spawn_process(credentials, server_socket.fileno())
            # The account's own processes can stop its helper, which would block the nodes.
            wait_result = os.waitid(os.P_PID, child.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
            if wait_result and wait_result.si_code == os.CLD_STOPPED:
                child.kill()
            if status := child.wait():
                log("account", uid=credentials.uid, error=f"its helper ended with status {status}")
        except OSError as error:
            log("account", uid=credentials.uid, error=f"cannot start its helper: {error}")
        finally:
            self._remove_helper(credentials, client_socket)

    def _spawn_process(self, credentials: UnixCredentials, socket_fd: int) -> subprocess.Popen[bytes]:
        """Execute a new interpreter, since a fork would keep the configuration's secrets in memory."""
        options = {"socket": socket_fd, "uid": credentials.uid, "gid": credentials.gid}
        environment = build_python_environment()
        return subprocess.Popen(
            [
                *build_python_command("gftpd.privsep.helpers"),
                *(f"--{name}={value}" for name, value in options.items()),
                f"--timeout={self._security.helper_timeout}",
                *map(str, credentials.groups),
            ],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[socket_fd],
            cwd="/",
            env={name: value for name, value in environment.items() if name.startswith(_INHERITED_PREFIXES)},
            start_new_session=True,
        )

    def _remove_helper(self, credentials: UnixCredentials, helper_socket: socket.socket) -> None:
        with self._lock:
            if self._helper_sockets.get(credentials) is helper_socket:
                del self._helper_sockets[credentials]
            helper_socket.close()
