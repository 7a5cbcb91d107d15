"""Find external programs, and run them as servers that never outlive a test."""

import contextlib
import os
import random
import shlex
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

# Where .ci/run puts the peers that Debian lacks, and where Debian puts daemons.
EXTRA_PATH = ["/opt/gftpd-peers/bin", "/usr/sbin"]
DEFAULT_TIMEOUT_SECONDS = 60  # long, because only a failing test reaches it

_port_locks = []
_random = random.SystemRandom()  # tests may seed the global generator identically in every worker


def require_program(program, package):
    """Return the path of a program. Without it the test is skipped, or fails in CI."""
    path = shutil.which(program, path=os.pathsep.join([*os.get_exec_path(), *EXTRA_PATH]))
    if path is None:
        fail_or_skip = pytest.fail if os.environ.get("CI") else pytest.skip
        fail_or_skip(f"{program} is not installed: it comes with the package {package}")
    return path


def allocate_port(count=1):
    """Return the first of `count` consecutive ports that no other test process will be given."""
    while True:
        # Below the kernel's ephemeral range, so that no outgoing connection takes one meanwhile.
        first_port = _random.randrange(12000, 32000 - count)
        with contextlib.suppress(OSError):
            for port in range(first_port, first_port + count):
                _reserve_port(port)
            return first_port


def _reserve_port(port):
    # An abstract socket name is a machine-wide lock that ends with this process.
    lock = socket.socket(socket.AF_UNIX)
    _port_locks.append(lock)
    lock.bind(f"\0gftpd-tests-port-{port}")
    socket.create_server(("127.0.0.1", port)).close()


def wait_until(probe, description, timeout=DEFAULT_TIMEOUT_SECONDS):
    """Poll until `probe()` is true, and return its result."""
    deadline = time.monotonic() + timeout
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {description}")
        time.sleep(0.01)
    return result


def is_port_open(port, host="127.0.0.1"):
    """Return whether `port` accepts connections."""
    try:
        socket.create_connection((host, port), timeout=DEFAULT_TIMEOUT_SECONDS).close()
    except ConnectionError:
        return False
    return True


class Process:
    """A child in a process group of its own, whose output is appended to the file `log`."""

    def __init__(self, command, log, **popen_options):
        self.log = Path(log)
        self.name = Path(command[0]).name
        with self.log.open("ab") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self.popen = subprocess.Popen(
                [str(argument) for argument in command], start_new_session=True, **streams | popen_options
            )
        self.pid = self.popen.pid
        self._killed = False

    def read_output(self):
        return self.log.read_text(errors="replace")

    def wait_until(self, probe, description):
        """Poll until `probe()` is true. Raise ChildProcessError, with the log, if the process exits first."""

        def probe_while_alive():
            has_exited = self.popen.poll() is not None
            result = probe()
            if has_exited and not result:
                raise ChildProcessError(
                    f"{self.name} exited during the wait for {description}:\n{self.read_output()[-4000:]}"
                )
            return result

        return wait_until(probe_while_alive, description)

    def stop(self):
        """Send SIGTERM, wait, kill what is left of the group, and return the exit status."""
        self.popen.terminate()
        try:
            return self.popen.wait(DEFAULT_TIMEOUT_SECONDS)
        finally:
            self.kill()

    def kill(self):
        """Send SIGKILL to the whole group."""
        if not self._killed:  # afterwards the id may be reused
            self._killed = True
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self.popen.wait()


@contextlib.contextmanager
def run_server_process(command, *, port, log, host="127.0.0.1", **popen_options):
    """Run a server for the duration of a `with` block, which is entered once `port` accepts."""
    process = Process(command, log, **popen_options)
    try:
        process.wait_until(lambda: is_port_open(port, host), f"port {port} to open")
        yield process
    finally:
        process.kill()


def run_program(*command, env=None, check=True, timeout=120, **options):
    """Run a program to completion and return the result, with its output as text."""
    arguments = [
        os.fsdecode(argument) if isinstance(argument, bytes) else str(argument) for argument in command
    ]
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    result = subprocess.run(
        arguments, env=env, capture_output=True, errors="surrogateescape", timeout=timeout, **options
    )
    return assert_succeeded(result) if check else result


def assert_succeeded(result):
    """Return `result` if its exit status is 0, and otherwise fail with the end of its output."""
    if result.returncode != 0:
        report = f"{shlex.join(result.args)} exited with {result.returncode}:\n"
        report += result.stdout[-2000:] + result.stderr[-6000:]
        raise AssertionError(report.encode(errors="replace").decode())
    return result
