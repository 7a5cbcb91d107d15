"""Space, progress, peers and rejections, on the HTML page and in a terminal."""

import pytest

from tests.support.admin import get_page, get_status
from tests.support.cli import run_operator_command
from tests.support.endpoint import Endpoint
from tests.support.ftp_client import RawFtpClient
from tests.support.processes import wait_until
from tests.support.stream_upload import StreamUpload, store_file
from tests.webdav.client import Dav


@pytest.fixture(scope="module")
def server(tmp_path_factory, pki):
    """An endpoint with a stored file, a rejected delete, and three incomplete transfers."""
    endpoint = Endpoint(
        tmp_path_factory.mktemp("status"), pki, {"nodes": {"local": 1}, "admin": {}, "https": {}}
    )
    endpoint.update_config(
        {"export": [endpoint.make_export(write_once=True, quota_bytes=10**8, read=["*", "<b>"])]}
    )
    with endpoint, RawFtpClient.login(endpoint, pki) as ftp:
        assert store_file(ftp, "/stored", bytes(20_000_000)).code == 226
        ftp.expect("DELE /stored", 550, 553)
        upload = StreamUpload(endpoint, pki, "stor", bytes(4000)).wait_until_started()
        upload.data.sendall(bytes(1000))
        put = Dav(endpoint).send_raw(
            b"PUT /put HTTP/1.1\r\nHost: h\r\nContent-Length: 200000\r\n\r\n" + bytes(100_000)
        )
        download = Dav(endpoint).start_request("GET", "stored", Range="bytes=1000000-")

        def has_all_reports():
            status = get_status(endpoint)
            progress = [
                transfer["bytes"] > 0 for transfer in status["transfers"] if transfer["verb"] != "GET"
            ]
            sizes = [transfer["expected_bytes"] for transfer in status["transfers"]]
            return (
                progress == [True] * 2
                and len(sizes) == 3
                and all(sizes)
                and status["rejections"]
                and status["exports"][0]["space"]["used_bytes"]
            )

        wait_until(has_all_reports, "the progress reports, the usage and the audit record")
        yield endpoint
        for resource in (upload.ftp, put, download):
            resource.close()


def test_status_has_size_and_peer_of_each_transfer(server):
    transfers = get_status(server)["transfers"]

    assert {item["verb"]: (item["expected_bytes"], item["peer"]) for item in transfers} == {
        "STOR": (4000, "127.0.0.1"),
        "PUT": (200_000, None),
        "GET": (19_000_000, None),
    }


def test_page_and_terminal_show_space_progress_and_rejections(server):
    page = get_page(server, "/").data.decode()
    terminal = run_operator_command(server, "status").stdout

    for text in (page, terminal):
        assert "20.0 MB of " in text.partition("Space")[2].partition("Running")[0]
        assert "1.0 kB of 4.0 kB (25%)" in text
        assert "100.0 kB of 200.0 kB (50%)" in text
        assert "write-once" in text.partition("Rejected operations")[2]
    assert '<progress value="0.25">' in page
    assert "&lt;b&gt;" in page
    assert "warning: export /: the read grant '<b>'" in terminal
