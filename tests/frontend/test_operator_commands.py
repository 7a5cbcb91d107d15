"""`gftpd cancel`, `gftpd drain` and `gridftp.enabled`."""

import http.client
import json
import os
import signal
import socket
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gftpd.config.endpoint import Config
from gftpd.config.load import ConfigError, parse_config
from gftpd.ipc.operator_messages import get_socket_path
from tests.support.admin import get_page, wait_for_queue
from tests.support.cli import run_operator_command
from tests.support.endpoint import Endpoint
from tests.support.ftp_client import RawFtpClient
from tests.support.processes import is_port_open, wait_until
from tests.support.stream_upload import StreamUpload
from tests.webdav.client import Dav, read_status

SETTINGS = {"nodes": {"local": 1}, "https": {}, "admin": {}}


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory, pki):
    directory = tmp_path_factory.mktemp("operator") / ("longer-than-a-socket-path-" * 5)
    with Endpoint(directory, pki, SETTINGS) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    run_operator_command(shared_server, "drain", "--undo")


def start_put(server, name, user="alice"):
    """Send the first two of four bytes, and return the socket."""
    return Dav(server, user).send_raw(f"PUT /{name} HTTP/1.1\r\nHost: h\r\nContent-Length: 4\r\n\r\nab")


def wait_for_closed_ports(server):
    wait_until(lambda: not (is_port_open(server.port) or is_port_open(server.https_port)), "closed ports")


def test_cancel_by_id_or_user_fails_only_selected_upload(server, pki):
    (server.root / "old").write_bytes(b"old")
    selected = StreamUpload(server, pki, "old", b"new").wait_until_started()
    other = StreamUpload(server, pki, "other", b"other").wait_until_started()
    put = start_put(server, "put", "bob")
    transfer_id = wait_for_queue(server, ["/old", "/other", "/put"], [])["/old"]["id"]

    by_id = run_operator_command(server, "cancel", transfer_id)
    by_user = run_operator_command(server, "cancel", "--user", pki.subject("bob"))
    replies = selected.read_final_reply(), other.finish_upload()

    assert by_id[:2] == (0, f"{transfer_id}\tcancelled\tSTOR\t/old\talice\t127.0.0.1\n")
    assert (by_user.exit_status, read_status(put)) == (0, 503)
    assert [reply.code for reply in replies] == [426, 226]
    assert "the operator cancelled" in replies[0].text
    assert (server.root / "old").read_bytes() == b"old"
    assert not (server.root / "put").exists()


def test_cancel_by_directory_breaks_downloads_of_both_protocols(server, pki):
    for name in ("night/f", "night2/f"):
        (server.root / name).parent.mkdir()
        with (server.root / name).open("wb") as file:
            file.truncate(64 << 20)
    selected, other = (Dav(server).start_request("GET", name) for name in ("night/f", "night2/f"))
    os.link(server.root / "night/f", server.root / "night/g")
    with RawFtpClient.login(server, pki) as ftp:
        ftp.connect_passive()
        ftp.send("RETR /night/g")
        wait_for_queue(server, ["/night/f", "/night/g", "/night2/f"], [])

        listed = run_operator_command(server, "cancel", "--all", "--dry-run")
        cancelled = run_operator_command(server, "cancel", "--path", "/night/")
        reply = ftp.read_final_reply()

    assert listed.stdout.count("\trunning\t") == 3
    assert (cancelled.exit_status, cancelled.stdout.count("\tcancelled\t"), reply.code) == (0, 2, 426)
    with pytest.raises((http.client.IncompleteRead, OSError)):
        selected.read()
    assert len(other.read()) == 64 << 20


@pytest.mark.parametrize(
    ("arguments", "exit_status", "message"),
    [
        (["cancel"], 2, "either --all"),
        (["cancel", "--all", "--user", "bob"], 2, "either --all"),
        (["cancel", "--user", ""], 2, "must not be empty"),
        (["cancel", "--path", ""], 2, "expected an absolute path"),
        (["cancel", "--path", "/a\nb"], 2, "line break"),
        (["cancel", "--path", "/\udcff"], 1, "no current transfer matches"),
        (["cancel", "0123"], 1, "no current transfer matches the id 0123"),
        (["drain", "--delay", "nan"], 2, "expected seconds"),
        (["drain", "--delay=-1"], 2, "expected seconds"),
    ],
)
def test_invalid_arguments_fail_with_their_cause(server, arguments, exit_status, message):
    result = run_operator_command(server, *arguments)

    assert result.exit_status == exit_status
    assert message in result.stderr


@pytest.mark.parametrize("line", [b"\xff", b'{"type":"Other"}', b'{"type":"StartDrain","delay":-1}'])
def test_malformed_request_gets_error_on_private_socket(server, line):
    descriptor = os.open(server.directory / "state", os.O_PATH)
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(get_socket_path(descriptor))
        os.close(descriptor)

        sock.sendall(line + b"\n")
        response = json.loads(sock.makefile().readline())

    assert response["type"] == "RequestError"
    assert stat.S_IMODE((server.directory / "state/operator.sock").stat().st_mode) == 0o600


def test_drain_delay_fails_health_check_and_serves_without_keep_alive(server, pki):
    kept_alive = Dav(server)
    before = kept_alive("PROPFIND", Depth=0)

    result = run_operator_command(server, "drain", "--delay", 600, "--no-wait")
    health = get_page(server, "/healthz")
    responses = [client("PROPFIND", Depth=0) for client in (kept_alive, Dav(server))]

    assert (result.exit_status, health.status, before.headers["Connection"]) == (0, 503, None)
    assert b"draining" in health.data
    assert [(item.status, item.headers["Connection"]) for item in responses] == [(207, "close")] * 2
    RawFtpClient.login(server, pki).close()


def test_drain_closes_ports_waits_for_transfers_and_can_be_undone(server, pki):
    upload, put = StreamUpload(server, pki, "stor", b"data").wait_until_started(), start_put(server, "put2")
    idle_client = Dav(server)
    idle_client("OPTIONS")

    busy = run_operator_command(server, "drain", "--delay", 0, "--timeout", 0.3)
    wait_for_closed_ports(server)
    put.sendall(b"cd")
    codes = upload.finish_upload().code, read_status(put)
    put.close()
    drained = run_operator_command(server, "drain", "--timeout", 60)
    undone = run_operator_command(server, "drain", "--undo")
    response = Dav(server)("GET", "put2")

    assert (busy.exit_status, drained.exit_status, undone.exit_status, codes) == (1, 0, 0, (226, 201))
    assert drained.stdout.endswith("drained\n")
    assert idle_client.connection.sock.recv(1) == b""
    assert (response.body, response.headers["Connection"]) == (b"abcd", None)
    assert get_page(server, "/healthz").status == 200
    with RawFtpClient.login(server, pki) as ftp:
        assert ftp.download("RETR /stor") == b"data"


def test_undo_with_port_in_use_stays_drained_and_names_port(server):
    run_operator_command(server, "drain", "--delay", 0)

    with socket.create_server(("127.0.0.1", server.port)):
        failed = run_operator_command(server, "drain", "--undo")
        health = get_page(server, "/healthz")
    retried = run_operator_command(server, "drain", "--undo")

    assert (failed.exit_status, health.status, retried.exit_status) == (2, 503, 0)
    assert f"gridftp.listen: cannot listen on 127.0.0.1:{server.port}" in failed.stderr
    assert b"gridftp.listen" in health.data


def test_sigterm_during_drain_without_gridftp_fails_no_accepted_request(start_endpoint):
    server = start_endpoint(SETTINGS | {"gridftp": {"enabled": False}})
    is_gridftp_open, stop_requested = is_port_open(server.port), threading.Event()

    def upload_until_stopped():
        client, statuses = Dav(server), []
        while not stop_requested.is_set():
            statuses.append(client("PUT", "f", b"data").status)
        return statuses

    with ThreadPoolExecutor() as pool:
        uploads = pool.submit(upload_until_stopped)
        try:
            wait_until((server.root / "f").exists, "the first upload")
            run_operator_command(server, "drain", "--delay", 600, "--no-wait")
            os.kill(server.pid, signal.SIGTERM)
            server.wait_for_record("shutdown")
            undo = run_operator_command(server, "drain", "--undo")
            late_response = Dav(server)("GET", "f")
        finally:
            stop_requested.set()
    exit_status = server.stop()  # the second signal ends the delay
    after_exit = run_operator_command(server, "drain")

    assert not is_gridftp_open
    assert (set(uploads.result()), late_response.body, exit_status) == ({201}, b"data", 0)
    assert (undo.exit_status, after_exit.exit_status) == (2, 2)
    assert "shutting down" in undo.stderr
    assert "no endpoint is running" in after_exit.stderr


def test_gridftp_disabled_without_https_is_rejected():
    with pytest.raises(ConfigError, match=r"gridftp.enabled: .*\[https\].*line 2"):
        parse_config(b'[gridftp]\nenabled = false\n[[export]]\npath = "/"\n', Config)
