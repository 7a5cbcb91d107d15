"""Gateways to a remote store: gftpd, and rclone as its peer."""

import os
import signal
from functools import partial

import psutil

from tests.support.endpoint import Endpoint
from tests.support.processes import allocate_port, require_program, run_server_process
from tests.support.server_base import PeerServer


def get_gftpd_gateway(environment, store, https=False):
    grants = ["*", "anonymous"]
    export = {"path": "/", "dsi": store.dsi, "read": grants, "write": grants, "options": store.options}
    settings = {"nodes": None, "export": [export]} | ({"https": {}} if https else {})
    return environment.get_server(f"gftpd-{store.dsi}-{https}", partial(Endpoint, settings=settings))


def get_rclone_gateway(environment, store, https=False):
    server = environment.get_server(f"rclone-{store.dsi}-{https}", partial(_RcloneGateway, store, https))
    os.kill(server.pid, signal.SIGHUP)  # flush the directory cache: the store is written directly
    return server


class _RcloneGateway(PeerServer):
    """Anonymous FTP, or WebDAV over TLS."""

    def __init__(self, store, https, directory, pki):
        super().__init__(directory, allocate_port(), host="localhost" if https else "127.0.0.1")
        self.scheme, self.pki = "https" if https else "ftp", pki
        tls = ["--cert", pki.host_cert, "--key", pki.host_key]
        self._arguments = ["webdav", store.rclone_remote, *tls] if https else ["ftp", store.rclone_remote]

    def https_url(self, name=""):
        return self.url(name)

    def _start(self, stack):
        if any(name != "lo" and stats.isup for name, stats in psutil.net_if_stats().items()):
            raise RuntimeError(
                "rclone opens its data ports on every interface, so run this case in a network namespace:\n"
                "unshare -n sh -c 'ip link set lo up && python -m tests.benchmarks CASE'"
            )
        command = [require_program("rclone", "rclone (conda-forge)"), "serve", *self._arguments]
        command += ["--addr", f"127.0.0.1:{self.port}"]
        env = {"HOME": str(self.root), "AWS_EC2_METADATA_DISABLED": "true"}
        return stack.enter_context(
            run_server_process(command, port=self.port, log=self.root / "log", env=env)
        )
