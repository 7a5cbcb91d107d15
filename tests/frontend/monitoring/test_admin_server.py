import os
import re
import signal
import socket
from html.parser import HTMLParser

import pytest
import urllib3

from tests.frontend.monitoring.browser import run_chromium
from tests.support.admin import get_metric, get_page, get_status, wait_for_problem, wait_for_queue
from tests.support.endpoint import GFTPD, Endpoint
from tests.support.ftp_client import RawFtpClient, read_to_end
from tests.support.processes import allocate_port, require_program, run_program, wait_until
from tests.support.stream_upload import StreamUpload, store_file

MARKUP_NAME = '<img src=x onerror="alert(1)">[red]$host&amp;\x1b[2J\udce9'
ESCAPED_NAME = '<img src=x onerror="alert(1)">[red]$host&amp;\\x1b[2J\\xe9'


@pytest.fixture(scope="module")
def busy_server(tmp_path_factory, pki):
    """An endpoint with one finished upload, one running, one waiting, and two failed downloads."""
    settings = {"admin": {}, "admission": {"max_transfers": 1}, "limits": {"connect_timeout": 300}}
    server = Endpoint(tmp_path_factory.mktemp("gftpd"), pki, settings)
    events = {"webhook": f"http://127.0.0.1:{allocate_port()}/"}
    server.update_config({"export": [server.make_export(events=events)]})
    with server, RawFtpClient.login(server, pki) as ftp:
        store_file(ftp, "/done", b"12345")
        for name in (MARKUP_NAME, "absent"):
            ftp.upload(f"RETR /{name}", b"")
        uploads = [
            StreamUpload(server, pki, "running", b"x").wait_until_started(),
            StreamUpload(server, pki, MARKUP_NAME, b"x"),
        ]
        wait_for_queue(server, ["/running"], [f"/{ESCAPED_NAME}"])
        wait_for_problem(server, "Connection refused")
        yield server
        for upload in uploads:
            upload.ftp.close()


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_metrics_pass_promtool_and_contain_no_client_text(busy_server):
    text = get_page(busy_server, "/metrics").data.decode()

    run_program(require_program("promtool", "prometheus"), "check", "metrics", input=text)
    assert not re.search("img|absent|alice", text)


def test_metrics_count_transfers_nodes_and_events(busy_server):
    assert get_metric(busy_server, "gftpd_moved_bytes_total", export="/", direction="receive") == 5
    assert get_metric(busy_server, "gftpd_transfers_total", result="ok") == 1
    assert get_metric(busy_server, "gftpd_transfer_duration_seconds_count") == 1
    assert get_metric(busy_server, "gftpd_failures_total", direction="send", cause="ENOENT") == 2
    assert [
        get_metric(busy_server, "gftpd_active_transfers", state=state) for state in ("running", "waiting")
    ] == [1, 1]
    assert get_metric(busy_server, "gftpd_nodes", state="ready") == 2
    assert (
        get_metric(busy_server, "gftpd_events_failing")
        == get_metric(busy_server, "gftpd_events_pending")
        == 1
    )


def test_status_page_escapes_names_in_chromium(busy_server, tmp_path):
    page = ParsedPage(run_chromium(tmp_path, "--dump-dom", busy_server.admin_url()).stdout)

    assert page.texts.count(f"/{ESCAPED_NAME}") == 2
    assert {"degraded", "/running", "No such file or directory", "ready"} <= set(page.texts)
    assert "polyline" in page.tags and not page.tags & {"img", "script"}


def test_status_command_escapes_control_characters(busy_server):
    result = run_program(GFTPD, "status", "--config", busy_server.config_file, check=False)

    assert result.returncode == 1
    assert result.stdout.count(ESCAPED_NAME) == 2 and "\x1b" not in result.stdout
    assert all(text in result.stdout for text in ("/running", "Connection refused", "No such file"))


def test_status_command_reports_closed_port_and_other_server(busy_server):
    for url, text in (
        (f"http://127.0.0.1:{allocate_port()}", "no response"),
        (busy_server.admin_url("/x"), "not the admin"),
    ):
        result = run_program(GFTPD, "status", url, check=False)

        assert result.returncode == 2 and text in result.stderr


def test_status_command_accepts_host_and_port(busy_server):
    result = run_program(GFTPD, "status", busy_server.settings["admin"]["listen"], check=False)

    assert "/running" in result.stdout and not result.stderr


def test_pages_omit_export_options(busy_server):
    for page in ("/", "/status.json", "/metrics", "/healthz"):
        assert str(busy_server.root) not in get_page(busy_server, page).data.decode()


def test_admin_port_rejects_post_and_malformed_request(busy_server):
    with socket.create_connection(
        ("127.0.0.1", urllib3.util.parse_url(busy_server.admin_url()).port), 60
    ) as peer:
        peer.sendall(b"\xff nonsense\r\n\r\n")
        assert read_to_end(peer).startswith(b"HTTP/1.1 400")

    response = urllib3.request("POST", busy_server.admin_url(), body=bytes(1 << 20))
    assert response.status == 405
    assert [get_page(busy_server, page).status for page in ("/nothing", "/healthz?probe")] == [404, 200]
    assert not busy_server.get_log_records("bug")


def test_throughput_samples_count_received_bytes(start_with_exports, pki):
    server = start_with_exports(d={})
    reply = StreamUpload(server, pki, "d/f", bytes(4_000_000)).finish_upload()
    assert reply.code == 226

    wait_until(lambda: any(sample["received"] for sample in get_status(server)["throughput"]), "a sample")

    assert not any(sample["sent"] for sample in get_status(server)["throughput"])
    assert run_program(GFTPD, "status", server.admin_url()).stdout.splitlines()[0].endswith(": ok")


def test_healthz_reports_missing_root_and_rejected_reload_until_fixed(start_with_exports):
    server = start_with_exports(d={})
    assert get_page(server, "/healthz").data == b"ok\n"

    (server.root / "d").rmdir()
    server.reload()
    wait_for_problem(server, "export /d: Temporarily unavailable: the export's root directory is missing")
    server.reload({"admission": {"max_transfers": 0}})
    wait_for_problem(server, "admission.max_transfers")
    assert get_metric(server, "gftpd_export_up") == 0

    (server.root / "d").mkdir()
    server.reload({"admission": None})
    wait_until(lambda: get_page(server, "/healthz").data == b"ok\n", "/healthz to be ok")


def test_healthz_returns_503_during_shutdown(start_with_exports, pki):
    server = start_with_exports(d={})
    upload = StreamUpload(server, pki, "d/f", b"x").wait_until_started()

    os.kill(server.pid, signal.SIGTERM)
    wait_for_problem(server, "shutting down")

    assert get_page(server, "/healthz").status == 503
    reply = upload.finish_upload()
    assert reply.code == 226
