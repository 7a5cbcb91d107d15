"""An OpenSSH server on loopback that offers only SFTP, to the account that runs the tests."""

import contextlib
import getpass
import os
from pathlib import Path

from tests.support.processes import allocate_port, require_program, run_program, run_server_process


class Sshd:
    def __init__(self, directory, sftp_flags="", **settings):
        self.directory, self.port = directory, allocate_port()
        directory.mkdir(exist_ok=True)
        self.known_hosts = directory / "known_hosts"
        for name in ("host", "user"):
            run_program(
                require_program("ssh-keygen", "openssh-client"),
                "-t",
                "ed25519",
                "-N",
                "",
                "-f",
                directory / name,
            )
        self.known_hosts.write_text(f"[127.0.0.1]:{self.port} {(directory / 'host.pub').read_text()}")
        self._settings = {
            "ListenAddress": f"127.0.0.1:{self.port}",
            "HostKey": directory / "host",
            "AuthorizedKeysFile": directory / "user.pub",
            "AuthenticationMethods": "publickey",
            "StrictModes": "no",
            "PidFile": "none",
            "Subsystem": f"sftp internal-sftp {sftp_flags}",
            **settings,
        }

    @contextlib.contextmanager
    def run_server(self):
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)  # normally created by the systemd unit
        config = self.directory / "sshd_config"
        config.write_text("".join(f"{key} {value}\n" for key, value in self._settings.items()))
        command = [require_program("sshd", "openssh-server"), "-D", "-e", "-f", config]
        with run_server_process(command, port=self.port, log=self.directory / "sshd.log") as self.process:
            yield self

    def get_plugin_options(self, root, chain=""):
        """Return the fsspec plugin's options for a path on this server."""
        login = {"key_filename": str(self.directory / "user"), "allow_agent": False, "look_for_keys": False}
        return {
            "url": f"{chain}sftp://{getpass.getuser()}@127.0.0.1:{self.port}{root}",
            "known_hosts": str(self.known_hosts),
            "storage_options": {"sftp": login},
        }
