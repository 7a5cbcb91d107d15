"""The endpoint survives a step of the wall clock, an early SIGHUP and a low descriptor limit."""

import contextlib
import errno
import os
import signal
import socket
import time

from tests.support.admin import get_page, get_status
from tests.support.bug_records import GftpdProcess
from tests.support.curl import request_https_status
from tests.support.endpoint import GFTPD, Endpoint
from tests.support.ftp_client import RawFtpClient
from tests.support.processes import (
    DEFAULT_TIMEOUT_SECONDS,
    allocate_port,
    require_program,
    wait_until,
)
from tests.support.stream_upload import StreamUpload, store_file

CLOCK_STEP_SECONDS = 1000
SITECUSTOMIZE = """
import os, time
get_real_time = time.time
time.time = lambda: get_real_time() + {seconds} * os.path.exists({flag_path!r})
"""


def test_wall_clock_step_expires_no_timeout(start_endpoint, tmp_path, pki, login):
    flag_path = tmp_path / "clock-stepped"
    script = SITECUSTOMIZE.format(seconds=CLOCK_STEP_SECONDS, flag_path=str(flag_path))
    (tmp_path / "sitecustomize.py").write_text(script)
    server = start_endpoint({"nodes": {"local": 1}, "admin": {}}, env={"PYTHONPATH": str(tmp_path)})
    upload, idle_ftp = StreamUpload(server, pki, "f", b"data").wait_until_started(), login(server)
    stepped_time = time.time() + CLOCK_STEP_SECONDS

    flag_path.touch()
    # Samples and heartbeat checks have the same period, so a check runs between any two samples.
    wait_until(
        lambda: sum(sample["time"] > stepped_time for sample in get_status(server)["throughput"]) >= 2,
        "two throughput samples after the step",
    )

    assert not server.get_log_records("node", state="gone")
    codes = [upload.finish_upload().code, idle_ftp.command("NOOP").code]
    assert codes == [226, 200]
    assert (server.root / "f").read_bytes() == b"data"


@contextlib.contextmanager
def start_with_early_sighup(command, config_path, log_path):
    """Run `gftpd COMMAND`, and send SIGHUP while it is blocked reading `config_path` from a FIFO."""
    regular_path = config_path.rename(config_path.with_suffix(".regular"))
    os.mkfifo(config_path)

    def open_fifo():
        try:
            return os.open(config_path, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            assert error.errno == errno.ENXIO  # no reader yet

    process = GftpdProcess([GFTPD, command, "--config", config_path], log_path)
    try:
        with open(process.wait_until(open_fifo, "it opened its configuration"), "wb") as fifo:
            regular_path.rename(config_path)
            os.kill(process.pid, signal.SIGHUP)
            fifo.write(config_path.read_bytes())
        yield process
    finally:
        process.kill()


def test_sighup_during_startup_causes_reload_after_startup(tmp_path, pki):
    server = Endpoint(tmp_path, pki, {"nodes": {"local": 1}})

    with start_with_early_sighup("serve", server.config_file, server.log_file) as server.process:
        record = server.wait_for_record("reload")

    assert record["result"] == "ok"


def test_sighup_during_startup_is_ignored_by_remote_node(tmp_path, pki):
    config_path = tmp_path / "node.toml"
    config_path.write_text(
        f'state_dir = "{tmp_path}/state"\n'
        f'node = {{ front_end = "127.0.0.1:{allocate_port()}", subjects = ["/CN=unused"] }}\n'
        f'[security]\nhost_cert = "{pki.host_cert}"\nhost_key = "{pki.host_key}"\nca_dir = "{pki.ca_dir}"\n'
        + ('run_as = "root"\n' if os.geteuid() == 0 else "")
    )

    with start_with_early_sighup("node", config_path, tmp_path / "log") as process:
        process.wait_until(lambda: "Connection refused" in process.read_output(), "it tried to connect")
        exit_status = process.stop()

    assert exit_status == 0


def test_idle_connections_cannot_exhaust_descriptors(start_endpoint, pki, login):
    launcher = [require_program("prlimit", "util-linux"), "--nofile=256:256"]
    server = start_endpoint({"nodes": {"local": 1}, "https": {}, "admin": {}}, launcher=launcher)
    ftp, greetings = login(server), []

    with contextlib.ExitStack() as stack:
        for _ in range(300):
            connection = socket.create_connection(("127.0.0.1", server.port), DEFAULT_TIMEOUT_SECONDS)
            greetings.append(stack.enter_context(connection).recv(200))
        results = [request_https_status(server, pki, "a", body="a"), store_file(ftp, "/b", b"b").code]

        assert results == [201, 226]
        assert get_page(server, "/healthz").data == b"ok\n"
        assert greetings[-1] == b"421 Too many sessions: the server's ulimit -n allows 128.\r\n"

    wait_until(lambda: get_status(server)["sessions"] == 1, "the idle sessions to end")
    with RawFtpClient.login(server, pki) as ftp:
        downloaded = ftp.download("RETR /a")
        assert downloaded == b"a"
