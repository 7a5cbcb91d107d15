"""Starts several endpoints together, and HAProxy in front of them."""

import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.processes import Process, require_program, wait_until


def start_endpoints(stack, endpoints):
    """Start `endpoints` at the same time, so that they race for the migrations. `stack` kills them."""
    for endpoint in endpoints:
        stack.callback(lambda endpoint=endpoint: endpoint.process and endpoint.kill())
    with ThreadPoolExecutor(len(endpoints)) as pool:
        return list(pool.map(lambda endpoint: endpoint.start(), endpoints))


class HAProxy:
    """A context manager that runs the configuration `text`."""

    def __init__(self, directory, text):
        self._directory, self._text = Path(directory), text
        self._socket_name = f"gftpd-tests-haproxy-{abs(hash(self._directory))}"

    def __enter__(self):
        self._directory.mkdir(parents=True, exist_ok=True)
        config_path = self._directory / "haproxy.cfg"
        config_path.write_text(f"global\n    stats socket abns@{self._socket_name}\n{self._text}")
        command = [require_program("haproxy", "haproxy"), "-db", "-f", config_path]
        self.process = Process(command, self._directory / "haproxy.log")
        try:
            self.process.wait_until(self._read_statistics, "its statistics socket")
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()

    def wait_for_servers(self, backend, expected_names):
        """Wait until exactly the servers `expected_names` of `backend` get clients."""

        def list_up_servers():
            rows = self._read_statistics()
            return {row[1] for row in rows if row[0] == backend and row[17].startswith("UP")} - {"BACKEND"}

        wait_until(
            lambda: list_up_servers() == set(expected_names), f"{expected_names} to be up in {backend}"
        )

    def _read_statistics(self):
        with socket.socket(socket.AF_UNIX) as sock:
            if sock.connect_ex(f"\0{self._socket_name}".ljust(108, "\0")):
                return []
            sock.sendall(b"show stat\n")
            with sock.makefile() as lines:
                return [line.split(",") for line in lines if "," in line]
