"""`gftpd demo`: a striped copy between two endpoints that resumes after a data node is killed."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gftpd.cli.copy_report import CopyReport, print_error
from gftpd.cli.quickstart import QuickStart
from gftpd.client import Client, Copied, CopyOptions, Event, Progress
from gftpd.config.load import ConfigError
from gftpd.runtime.formatting import format_size

_FILE_BYTES, _CHUNK_BYTES = 192 << 20, 1 << 20
_BYTES_PER_SECOND = 50_000_000
_NODE_COUNT = 2
_START_TIMEOUT_SECONDS = 60
_SETTINGS = f"""
[nodes]
local = {_NODE_COUNT}

[staging]
marker_bytes = {2 << 20}

[limits]
shutdown_grace = 1
"""
_RATE_LIMIT_SETTINGS = f"\n[admission]\nbytes_per_second = {_BYTES_PER_SECOND}\n"


class _DemoEndpoint:
    def __init__(self, name: str, base_directory: Path, settings: str) -> None:
        self.name, self.export_root, self._log_path = (
            name,
            base_directory / name,
            base_directory / f"{name}.log",
        )
        self.export_root.mkdir()
        self.quick_start = QuickStart(self.export_root, 0, base_directory / "home")
        self._config_path = self.quick_start.write_config()
        self._config_path.write_text(self._config_path.read_text() + settings)

    @contextmanager
    def run_server(self) -> Iterator[None]:
        command = [sys.executable, "-m", "gftpd", "serve", "--config", str(self._config_path)]
        with self._log_path.open("wb") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.export_root)
        try:
            yield
        finally:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
            self._process.kill()
            self._process.wait()

    def wait_for_url(self) -> str:
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while not (ready := [line for line in self._read_log_lines() if line.startswith("gftpd ready: ")]):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise ConfigError(f"the {self.name} did not start: {''.join(self._read_log_lines()[-1:])}")
            time.sleep(0.02)
        return ready[0].split()[2]

    def get_node_pid(self) -> int:
        records = (json.loads(line) for line in self._read_log_lines() if line.startswith("{"))
        return next(
            int(record["node"].removeprefix("local:")) for record in records if record["event"] == "node"
        )

    def _read_log_lines(self) -> list[str]:
        return self._log_path.read_text(errors="replace").split("\n")[:-1]


def run_demo() -> int:
    start_time = time.monotonic()
    try:
        with tempfile.TemporaryDirectory(prefix="gftpd-demo-") as base_directory, ExitStack() as servers:
            source = _DemoEndpoint("source", Path(base_directory), _SETTINGS + _RATE_LIMIT_SETTINGS)
            destination = _DemoEndpoint("destination", Path(base_directory), _SETTINGS)
            for endpoint in (source, destination):
                servers.enter_context(endpoint.run_server())
            with (source.export_root / "data").open("wb") as file:
                file.writelines(os.urandom(_CHUNK_BYTES) for _ in range(_FILE_BYTES // _CHUNK_BYTES))
            has_succeeded = _copy_with_node_failure(source, destination)
    except (OSError, ConfigError) as error:
        print_error(f"the demo failed: {error}")
        return 1
    print(f"Stopped both endpoints and removed their files; {time.monotonic() - start_time:.1f} s in all.")
    print("Next, serve a directory of your own: gftpd serve DIR")
    return 0 if has_succeeded else 1


def _copy_with_node_failure(source: _DemoEndpoint, destination: _DemoEndpoint) -> bool:
    """Kill a destination node during a copy. Return whether the copy resumed and its checksum matches."""
    urls = [f"{endpoint.wait_for_url()}/data" for endpoint in (source, destination)]
    print(f"Started two endpoints with {_NODE_COUNT} data nodes each, and a temporary CA.")
    print(f"Copying {format_size(_FILE_BYTES)} in stripes, limited to {format_size(_BYTES_PER_SECOND)}/s:")
    print(f"  {urls[0]} -> {urls[1]}", flush=True)
    report, is_node_killed, resumed_bytes = CopyReport(), False, 0

    def on_event(event: Event) -> None:
        nonlocal is_node_killed, resumed_bytes
        report.on_event(event)
        if (
            isinstance(event, Progress)
            and event.total * 0.4 < event.done < event.total
            and not is_node_killed
        ):
            os.kill(pid := destination.get_node_pid(), signal.SIGKILL)
            is_node_killed = True
            print(f"Killed the destination's data node {pid} at {format_size(event.done)}.", flush=True)
        elif isinstance(event, Copied):
            resumed_bytes = event.resumed

    with Client(proxy=source.quick_start.proxy, ca_dir=source.quick_start.ca_dir) as client:
        with report:
            summary = client.copy(urls[0], urls[1], CopyOptions(striped=True, streams=2), on_event)
        report.on_success(summary, CopyOptions())
        print(f"The copy resumed: {format_size(resumed_bytes)} did not have to be sent again.")
        checksums = [client.checksum(url, "sha256") for url in urls]
    print(f"SHA-256 at the source:      {checksums[0]}\nSHA-256 at the destination: {checksums[1]}")
    print("The checksums agree." if checksums[0] == checksums[1] else "The checksums differ.")
    return checksums[0] == checksums[1] and resumed_bytes > 0
