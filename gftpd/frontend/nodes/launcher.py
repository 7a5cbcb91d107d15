"""Starts local nodes and opens the host's secret files: the only steps that may need root."""

import errno
import os
import pwd
import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from gftpd.config.endpoint import Config
from gftpd.privsep.helpers.spawner import Spawner
from gftpd.privsep.import_paths import build_python_command, build_python_environment

_EXIT_TIMEOUT_SECONDS = 5


class Launcher:
    """All methods block."""

    def __init__(
        self,
        readable_paths: Sequence[str],
        node_arguments: Sequence[str] = (),
        spawner: Spawner | None = None,
    ) -> None:
        self.spawner = spawner
        self._readable_paths = readable_paths
        self._command = [*build_python_command("gftpd.node"), *node_arguments]
        self._children: dict[int, subprocess.Popen[bytes]] = {}

    @classmethod
    def for_endpoint(cls, config: Config, config_path: str, account: pwd.struct_passwd | None) -> Self:
        security = config.security
        readable_paths = [config_path, security.host_cert, security.host_key, security.gridmap]
        readable_paths += filter(None, [security.keytab, security.ban_file])
        arguments = [f"--ca-dir={security.ca_dir}", f"--state-dir={config.state_dir}"]
        if account:
            arguments.append(f"--run-as={account.pw_name}")
        return cls(readable_paths, arguments, Spawner(security) if security.is_per_user else None)

    def open(self, path: str) -> int:
        if path not in self._readable_paths:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        return os.open(path, os.O_RDONLY)

    def start_node(self) -> tuple[int, int]:
        """Start a node, and return its process id and the descriptor of its IPC connection."""
        own_end, node_end = socket.socketpair()
        with own_end, node_end:
            sockets = {"link": node_end.fileno()}
            if self.spawner:
                sockets["spawner"] = self.spawner.client_socket.fileno()
            child = subprocess.Popen(
                [*self._command, *(f"--{name}={number}" for name, number in sockets.items())],
                stdin=subprocess.DEVNULL,
                pass_fds=sockets.values(),
                env=build_python_environment(),
            )
            self._children[child.pid] = child
            return child.pid, own_end.detach()

    def reap_node(self, pid: int, timeout: float = _EXIT_TIMEOUT_SECONDS) -> None:
        """Wait `timeout` seconds for the disconnected node `pid` to exit, and then kill it."""
        if child := self._children.get(pid):
            with suppress(subprocess.TimeoutExpired):
                child.wait(timeout)
            child.kill()
            child.wait()
            self._children.pop(pid, None)

    def reap_all_nodes(self) -> None:
        deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
        for pid in list(self._children):
            self.reap_node(pid, max(deadline - time.monotonic(), 0))
