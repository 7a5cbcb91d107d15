"""Downloads from an export with `recall_timeout`, whose recall outlasts the peers' timeouts."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.endpoint import Endpoint
from tests.support.ftp_client import RawFtpClient
from tests.support.globus import run_globus_url_copy
from tests.support.processes import wait_until
from tests.support.tape_library import TapeLibrary
from tests.tape.api_client import TapeClient

CONTENT = os.urandom(1_000_000)
PEER_TIMEOUT_SECONDS = 3


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return TapeLibrary(tmp_path_factory.mktemp("library"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, pki, library):
    """Serves one buffer at /, and at /short with a short `recall_timeout`. Copies go to /disk."""
    server = Endpoint(tmp_path_factory.mktemp("waiting"), pki)
    server.disk_root, options = tmp_path_factory.mktemp("disk"), library.make_options(server.root)
    exports = [
        server.make_export(dsi="hsm", options=options, recall_timeout=120, read=["anonymous"]),
        server.make_export(path="/short", dsi="hsm", options=options, recall_timeout=0.2),
        server.make_export(path="/disk", options={"root": server.disk_root}),
    ]
    limits = {"connect_timeout": PEER_TIMEOUT_SECONDS, "stall_timeout": PEER_TIMEOUT_SECONDS}
    server.update_config({"https": {"marker_interval": 0.5}, "limits": limits, "export": exports})
    with server:
        yield server
        print(server.read_log())


def test_copies_outlast_peer_timeouts_and_deliver_the_file(server, client, library, pki, globus, local):
    def copy_with_globus_url_copy(name, destination, *flags):
        run_globus_url_copy(*flags, server.url(name), destination, env=pki.env())

    def copy_with_https(name, **headers):
        assert TapeClient(server)("COPY", name, **headers).copy_result == "success: Created"

    def download_with_https(name):
        (local.root / name).write_bytes(TapeClient(server)("GET", name).body)

    authorization = f"Bearer {client.request_macaroon('disk', 'UPLOAD')}"
    copies = {
        server.disk_root / "mode-e": lambda: copy_with_globus_url_copy(
            "mode-e", server.url("disk/mode-e"), "-p", 2
        ),
        server.disk_root / "striped": lambda: copy_with_globus_url_copy(
            "striped", server.url("disk/striped"), "-stripe"
        ),
        globus.root / "globus": lambda: copy_with_globus_url_copy("globus", globus.url("globus"), "-p", 2),
        local.root / "stream": lambda: copy_with_globus_url_copy("stream", local.url("stream")),
        local.root / "get": lambda: download_with_https("get"),
        server.disk_root / "pull": lambda: copy_with_https("disk/pull", Source=server.https_url("pull")),
        server.disk_root / "push": lambda: copy_with_https(
            "push", Destination=server.https_url("disk/push"), TransferHeaderAuthorization=authorization
        ),
    }
    client.put_offline_files([path.name for path in copies], CONTENT)
    library.block_command("recall")

    with ThreadPoolExecutor(len(copies)) as pool:
        futures = [pool.submit(copy) for copy in copies.values()]
        try:
            wait_until(
                lambda: len(os.listdir(server.root / ".gftpd-hsm/recall")) == len(copies), "the recalls"
            )
            time.sleep(PEER_TIMEOUT_SECONDS + 1.5)
        finally:
            library.restore_command("recall")
        for future in futures:
            future.result()

    assert [path.name for path in copies if path.read_bytes() != CONTENT] == []


def test_download_fails_with_retryable_error_after_recall_timeout(server, client, library, pki):
    client.put_offline_file("slow", CONTENT)
    library.block_command("recall")

    response = client("GET", "short/slow")
    with RawFtpClient.login(server, pki) as ftp:
        ftp.connect_passive()
        reply = ftp.command("RETR /short/slow")
    library.restore_command("recall")

    assert (response.status, reply.code) == (503, 451)
    assert b"export.recall_timeout" in response.body and "export.recall_timeout" in reply.text
    assert client("GET", "slow").body == CONTENT
