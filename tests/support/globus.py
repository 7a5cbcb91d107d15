"""The Globus GridFTP server, and its client globus-url-copy."""

import os
import pwd
import re
from pathlib import Path

from tests.support.processes import (
    allocate_port,
    assert_succeeded,
    require_program,
    run_program,
    run_server_process,
)
from tests.support.server_base import PeerServer, get_url_host

BUFFER_DEBUG_LINES = re.compile(r"^debug: .*buffer 0x.*\n", re.MULTILINE)


def build_guc_command(*arguments):
    return [require_program("globus-url-copy", "globus-gass-copy-progs"), *arguments]


def run_globus_url_copy(*arguments, env, check=True, **options):
    """Run globus-url-copy in an environment from `Pki.env`. Its stderr has the control channel."""
    result = run_program(*build_guc_command("-dbg", *arguments), env=env, check=False, **options)
    result.stderr = BUFFER_DEBUG_LINES.sub("", result.stderr)
    return assert_succeeded(result) if check else result


class Globus(PeerServer):
    """A Globus server as a context manager, with `stripes` separate data nodes.

    It maps alice and bob to the current account, and does not confine them to `root`.
    """

    def __init__(self, directory, pki, *flags, stripes=0, host="127.0.0.1"):
        self.directory = Path(directory)
        root = self.directory / "root"
        super().__init__(root, allocate_port(), prefix=str(root), host=get_url_host(host))
        gridmap = pki.write_gridmap(self.directory / "grid-mapfile", pwd.getpwuid(os.geteuid()).pw_name)
        self._env = pki.env(None, GRIDMAP=gridmap, X509_USER_CERT=pki.host_cert, X509_USER_KEY=pki.host_key)
        self._flags, self._stripes, self._host = flags, stripes, host.strip("[]")

    def _start(self, stack):
        node_ports = [allocate_port() for _ in range(self._stripes)]
        for port in node_ports:
            stack.enter_context(self._run_server(port, "-data-node"))
        nodes = ",".join(f"localhost:{port}" for port in node_ports)
        return stack.enter_context(self._run_server(self.port, *(["-r", nodes] if nodes else [])))

    def _run_server(self, port, *role):
        command = [require_program("globus-gridftp-server", "globus-gridftp-server-progs"), "-port", port]
        command += ["-allow-root", "-allow-disabled-login", "-disable-usage-stats", *role, *self._flags]
        for channel in ("control", "data", "ipc"):
            command += [f"-{channel}-interface", self._host]
        log = self.directory / f"globus-{port}.log"
        return run_server_process(command, port=port, host=self._host, log=log, env=self._env)
