"""A real `gftpd serve` process, configured for one test."""

import contextlib
import json
import os
import signal
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

import psutil
import tomli_w

from tests.support.bug_records import GftpdProcess
from tests.support.processes import allocate_port
from tests.support.server_base import ServerDirectory, get_url_host

GFTPD = Path(os.environ.get("GFTPD_UNDER_TEST") or Path(sys.executable).with_name("gftpd"))
"""The variable selects another installation, to run the black-box tests against an earlier release."""


def merge_settings(base, changes):
    """Return `base` with the nested `changes` applied. Lists are replaced whole, and None removes a key."""
    result = dict(base)
    for key, value in changes.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, dict):
            result[key] = merge_settings(result.get(key, {}), value)
        else:
            result[key] = value
    return result


class Endpoint(ServerDirectory):
    """Serves `root` as "/" to alice and bob, from two nodes, unless `settings` override that.

    `settings` mirror the configuration file: `{"nodes": {"local": 1}, "https": {}}`. An empty
    `https` or `admin` table is given a port. `launcher` is a command prefix, such as strace.
    """

    def __init__(self, directory, pki, settings=None, *, root=None, env=None, launcher=()):
        self.directory = Path(directory)
        super().__init__(root or self.directory / "root", allocate_port())
        self.directory.mkdir(parents=True, exist_ok=True)
        self.pki = pki
        self.config_file = self.directory / "gftpd.toml"
        self.log_file = self.directory / "gftpd.log"
        self.process = None
        self._env = pki.env(None, **env or {})
        self._launcher = launcher
        self._expected_bugs = []
        self._log_start, self._log_since = 0, ""
        self.settings = self._make_default_settings()
        self.update_config(settings or {})

    def _make_default_settings(self):
        return {
            "state_dir": self.directory / "state",
            "gridftp": {"listen": f"127.0.0.1:{self.port}"},
            "security": {
                "host_cert": self.pki.host_cert,
                "host_key": self.pki.host_key,
                "ca_dir": self.pki.ca_dir,
                "gridmap": self.pki.write_gridmap(self.directory / "grid-mapfile"),
                **({"run_as": "root"} if os.geteuid() == 0 else {}),
            },
            "nodes": {"local": 2},
            "export": [self.make_export()],
        }

    def make_export(self, **changes):
        """Return the default `[[export]]` table with `changes` applied."""
        table = {"path": "/", "dsi": "posix", "read": ["*"], "write": ["alice", "bob"]}
        return merge_settings(table | {"options": {"root": self.root}}, changes)

    def update_config(self, changes):
        """Rewrite the configuration file. The server reads it at `start` or `reload`."""
        self.settings = merge_settings(self.settings, changes)
        for section in self.settings.keys() & {"https", "admin"}:
            self.settings[section].setdefault("listen", f"127.0.0.1:{allocate_port()}")
        serializable_settings = json.loads(json.dumps(self.settings, default=os.fspath))
        self.config_file.write_text(tomli_w.dumps(serializable_settings))

    def start(self):
        """Start serving, on the same ports as before if this is not the first time."""
        stdout_path = self.directory / "gftpd.out"
        with stdout_path.open("wb") as stdout:
            command = [*self._launcher, GFTPD, "serve", "--config", self.config_file]
            self.process = GftpdProcess(
                command, self.log_file, self._expected_bugs, stdout=stdout, env=self._env
            )
        try:
            self.process.wait_until(lambda: stdout_path.read_text().endswith("\n"), "its ready line")
            ready_line = stdout_path.read_text().splitlines()[0]
            assert ready_line.startswith("gftpd ready: "), ready_line
        except BaseException:
            self.kill()
            raise
        self._ports = {url.split(":")[0]: int(url.rsplit(":", 1)[1]) for url in ready_line.split()[2:]}
        self.port = self._ports.get("gsiftp", self.port)
        self.host = get_url_host(self.settings["gridftp"]["listen"].rpartition(":")[0])
        return self

    def stop(self):
        """Shut down by SIGTERM, and return the exit status."""
        return self.process.stop()

    def kill(self):
        """Crash the front end and every node."""
        nodes = self._find_nodes()
        self.process.kill()
        for node in nodes:  # they may have left the front end's process group
            with contextlib.suppress(psutil.NoSuchProcess):
                node.kill()

    def restart(self):
        self.stop()
        return self.start()

    def reload(self, changes=None):
        """Rewrite the configuration and send SIGHUP. The caller waits for the effect."""
        self.update_config(changes or {})
        os.kill(self.pid, signal.SIGHUP)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    @property
    def pid(self):
        return self.process.pid

    @property
    def https_port(self):
        return self._ports["https"]

    def https_url(self, name=""):
        return self.url(name, scheme="https", port=self.https_port)

    def admin_url(self, path="/"):
        return f"http://127.0.0.1:{self._ports['http']}{path}"

    def node_pids(self):
        return [node.pid for node in self._find_nodes()]

    def _find_nodes(self):
        if self.process.popen.poll() is not None:
            return []
        nodes = []
        for child in psutil.Process(self.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if "gftpd.node" in " ".join(child.cmdline()):
                    nodes.append(child)
        return nodes

    def create_subdirectory(self):
        """Return a view of this server that is rooted at a new directory and omits earlier log records."""
        view = super().create_subdirectory()
        view.reset_log()
        return view

    def expect_bug(self, text):
        """Do not fail tests for this server's `bug` records whose traceback contains `text`."""
        self._expected_bugs.append(text)

    def reset_log(self):
        """Omit the records of all earlier events from later reads, even if they are not yet written."""
        self._log_start = self.log_file.stat().st_size
        self._log_since = datetime.now(UTC).isoformat("T", "milliseconds")
        time.sleep(0.001)  # later events get a later timestamp

    def read_log(self):
        return self.log_file.read_bytes()[self._log_start :].decode(errors="replace")

    def get_log_records(self, event=None, **fields):
        """Return the log records that have `fields`, and the type `event` if it is given."""
        expected_fields = fields | ({"event": event} if event else {})
        complete_lines = self.read_log().split("\n")[:-1]
        records = [json.loads(line) for line in complete_lines if line.startswith("{")]
        return [
            record
            for record in records
            if record["time"] > self._log_since and expected_fields.items() <= record.items()
        ]

    def wait_for_records(self, count, event, **fields):
        """Wait for at least `count` matching records and return them. The log is written asynchronously."""
        self.process.wait_until(
            lambda: len(self.get_log_records(event, **fields)) >= count,
            f"{count} {event} records with {fields}",
        )
        return self.get_log_records(event, **fields)

    def wait_for_record(self, event, **fields):
        return self.wait_for_records(1, event, **fields)[-1]
