"""What happens to a transfer, and to its peer, while it has no slot."""

import contextlib
import errno
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.admin import get_status
from tests.support.endpoint import Endpoint
from tests.support.files import write_random_file
from tests.support.ftp_client import RawFtpClient
from tests.support.gfal import run_gfal_tool
from tests.support.globus import run_globus_url_copy
from tests.support.processes import wait_until
from tests.support.stream_upload import StreamUpload
from tests.webdav.client import Dav

CONNECT_TIMEOUT_SECONDS = 3
LARGE_SIZE = 64 << 20


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory, pki):
    """Its export /limited has one slot in each direction, and its export / has no limit."""
    settings = {"nodes": {"local": 1}, "https": {}, "admin": {}}
    server = Endpoint(tmp_path_factory.mktemp("queue"), pki, settings)
    (server.root / "limited").mkdir()
    limited = server.make_export(path="/limited", max_transfers=1, options={"root": server.root / "limited"})
    server.update_config({"export": [server.make_export(), limited]})
    with (server.root / "limited/large").open("wb") as file:
        file.truncate(LARGE_SIZE)
    with server:
        yield server


@pytest.fixture
def configure(shared_server):
    def reload_server(connect_timeout=CONNECT_TIMEOUT_SECONDS, **admission):
        shared_server.reset_log()
        shared_server.update_config({"admission": None})
        shared_server.reload({"admission": admission, "limits": {"connect_timeout": connect_timeout}})
        shared_server.wait_for_record("reload", result="ok")
        return shared_server

    return reload_server


@contextlib.contextmanager
def occupy_both_slots(server, pki):
    """Run an upload that sends nothing, and a download that is read slowly, but without stalling."""
    upload = StreamUpload(server, pki, "limited/holder", b"x").wait_until_started()
    client = Dav(server)
    download, is_running = client.start_request("GET", "limited/large"), True

    def read_slowly():
        while is_running:
            download.read(256 << 10)
            time.sleep(0.1)

    with ThreadPoolExecutor() as pool:
        pool.submit(read_slowly)
        try:
            yield
        finally:
            is_running = False
    download.close()
    client.connection.close()
    upload.finish_upload()


def list_waiting_transfers(server):
    return [transfer for transfer in get_status(server)["transfers"] if transfer["is_waiting"]]


def test_queued_copies_open_no_file_and_outlast_connect_timeout(configure, pki, local):
    server = configure()
    content = write_random_file(server.root / "source", 300_000)
    (server.root / "limited/source").write_bytes(content)
    (local.root / "source").write_bytes(content)
    copies = {
        server.root / "limited/in-mode-e": ("-p", 2, server.url("source"), server.url("limited/in-mode-e")),
        server.root / "limited/in-stream": (server.url("source"), server.url("limited/in-stream")),
        server.root / "limited/put": (local.url("source"), server.url("limited/put")),
        server.root / "out-mode-e": ("-p", 2, server.url("limited/source"), server.url("out-mode-e")),
        server.root / "out-stream": (server.url("limited/source"), server.url("out-stream")),
        local.root / "get": ("-p", 2, server.url("limited/source"), local.url("get")),
    }

    def find_long_queue():
        waiting = list_waiting_transfers(server)
        return (
            sum(item["seconds"] > CONNECT_TIMEOUT_SECONDS + 1 for item in waiting) == len(copies) and waiting
        )

    with ThreadPoolExecutor(len(copies)) as pool, occupy_both_slots(server, pki):
        futures = [pool.submit(run_globus_url_copy, *items, env=pki.env()) for items in copies.values()]
        waiting = wait_until(find_long_queue, "all copies to be queued for longer than connect_timeout")
        staging_files = list((server.root / "limited").glob(".gftpd-*"))

    assert [future.result().returncode for future in futures] == [0] * len(copies)
    assert {item["bytes"] for item in waiting} == {0}
    assert len(staging_files) == 1
    assert {path.read_bytes() for path in copies} == {content}


def test_queue_timeout_rejects_with_retryable_error_and_keeps_destination(configure, pki):
    server = configure(queue_timeout=2)
    for name in ("limited/old", "old"):
        (server.root / name).write_bytes(name.encode())

    with (
        ThreadPoolExecutor(5) as pool,
        occupy_both_slots(server, pki),
        RawFtpClient.login(server, pki) as ftp,
    ):
        listener = ftp.listen_active()
        ftp.send("RETR /limited/old")
        upload = StreamUpload(server, pki, "limited/old", b"new")
        put, get = (pool.submit(Dav(server), method, "limited/old", b"new") for method in ("PUT", "GET"))
        guc = pool.submit(
            run_globus_url_copy, server.url("limited/old"), server.url("old"), env=pki.env(), check=False
        )
        gfal = pool.submit(
            run_gfal_tool, "copy", server.url("old"), server.url("limited/new"), env=pki.env(), check=False
        )
        data_socket = ftp.accept_connection(listener)
        replies = [ftp.read_final_reply(), upload.finish_upload()]
        with pytest.raises(ConnectionResetError):  # a clean close would be an empty file
            data_socket.recv(1)
        responses, results = [put.result(), get.result()], [guc.result(), gfal.result()]

    assert [reply.code for reply in replies] == [451, 451]
    assert [(item.status, item.headers["Retry-After"]) for item in responses] == [(503, "10")] * 2
    assert all("admission.queue_timeout" in result.stderr for result in results)
    assert results[1].returncode == errno.ECOMM  # FTS retries it
    assert [(server.root / name).read_bytes() for name in ("limited/old", "old")] == [b"limited/old", b"old"]
