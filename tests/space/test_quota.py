"""The export /quota, whose `quota_bytes` is 1,000,000."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.space.helpers import parse_site_usage, sum_file_sizes, wait_for_usage
from tests.support.ftp_client import RawFtpClient
from tests.support.mode_e_upload import ModeEUpload
from tests.support.processes import wait_until
from tests.support.stream_upload import StreamUpload, store_file
from tests.webdav.client import Dav, read_status


@pytest.fixture(autouse=True)
def root(server, dav):
    """The export's directory, which holds one file of 600,000 bytes."""
    assert dav("PUT", "quota/old", bytes(600_000)).status == 201
    yield server.root / "quota"
    with closing((client := Dav(server)).connection):
        for path in (server.root / "quota").glob("[!.]*"):
            assert client("DELETE", f"quota/{path.name}").status == 204
    wait_for_usage(server, "/quota", 0)


def test_stor_of_known_size_over_quota_returns_552_before_data(ftp, root):
    ftp.expect("ALLO 400001", 200)
    with ftp.connect_passive():
        reply = ftp.command("STOR /quota/new")

    assert reply.code == 552
    assert "upload of 400001 bytes exceeds export.quota_bytes (600000 of 1000000 used" in reply.text
    assert [path.name for path in root.iterdir()] == ["old"]


def test_put_of_known_size_over_quota_returns_507_instead_of_100_continue(dav):
    head = "PUT /quota/new HTTP/1.1\r\nHost: h\r\nContent-Length: 400001\r\nExpect: 100-continue\r\n\r\n"

    with dav.send_raw(head) as sock:
        status = read_status(sock)

    assert status == 507


def test_upload_that_exactly_fills_quota_succeeds(ftp):
    codes = [store_file(ftp, f"/quota/{size}", bytes(size)).code for size in (400_000, 1, 0)]

    assert codes == [226, 552, 226]
    wait_until(
        lambda: parse_site_usage(ftp.command("SITE USAGE /quota")) == (10**6, 0, 10**6), "no free bytes"
    )


def test_overwrite_needs_quota_only_for_growth(dav, root):
    status = dav("PUT", "quota/old", bytes(1_000_000)).status

    assert (status, sum_file_sizes(root)) == (201, 1_000_000)


@pytest.mark.parametrize(
    ("new_name", "expected_code"), [("renamed", 552), (None, 226)], ids=["renamed", "deleted"]
)
def test_overwrite_whose_old_file_is_gone_needs_quota_for_its_whole_size(
    server, pki, dav, root, new_name, expected_code
):
    running = StreamUpload(server, pki, "quota/old", bytes(600_000)).wait_until_started()
    response = (
        dav("MOVE", "quota/old", Destination=f"/quota/{new_name}") if new_name else dav("DELETE", "quota/old")
    )

    reply = running.finish_upload()

    assert response.status in (201, 204)
    assert (reply.code, sum_file_sizes(root)) == (expected_code, 600_000)


def test_delete_frees_quota_for_next_upload_on_any_node(server, pki, dav):
    for _ in range(4):
        dav("DELETE", "quota/old")
        with RawFtpClient.login(server, pki) as ftp:
            codes = [store_file(ftp, f"/quota/{name}", bytes(600_000)).code for name in ("old", "second")]

        assert codes == [226, 552]


@pytest.mark.parametrize("line", ["STOR /quota/new", "APPE /quota/old", "ESTO A 500000 /quota/old"])
def test_upload_of_unknown_size_stops_at_quota(server, ftp, root, line):
    reply = ftp.upload(line, bytes(3_000_000))

    assert reply.code == 552
    assert [path.name for path in root.glob("[!.]*")] == ["old"]
    assert sum_file_sizes(root) <= 1_000_000
    wait_for_usage(server, "/quota", sum_file_sizes(root))


def test_chunked_put_over_quota_returns_507(dav, root):
    head = "PUT /quota/new HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n"

    with dav.send_raw(f"{head}{400_001:x}\r\n{'x' * 400_001}\r\n0\r\n\r\n") as sock:
        status = read_status(sock)

    assert (status, sum_file_sizes(root)) == (507, 600_000)


def test_secondary_stripe_cannot_exceed_quota(ftp, root):
    upload = ModeEUpload(ftp, "STOR /quota/new", striped=True)

    reply = upload.send(bytes(500_000), stripe=1).finish_upload()

    assert (reply.code, sum_file_sizes(root)) == (552, 600_000)


def test_truncate_beyond_quota_returns_552(ftp, root):
    codes = [ftp.command(f"SITE TRNC {size} /quota/old").code for size in (1_000_001, 900_000)]

    assert (codes, sum_file_sizes(root)) == ([552, 250], 900_000)


@pytest.mark.parametrize("verb", ["APPE", "ESTO A 600000"])
def test_write_in_place_after_truncate_fails_and_stays_within_quota(server, pki, ftp, root, verb):
    with RawFtpClient.login(server, pki) as writer:
        running = ModeEUpload(writer, f"{verb} /quota/old")
        assert writer.read_reply().code == 150
        ftp.expect("SITE TRNC 0 /quota/old", 250)
        assert store_file(ftp, "/quota/new", bytes(900_000)).code == 226

        reply = running.send(b"tail").finish_upload()

    assert "truncated" in reply.text
    assert sum_file_sizes(root) == 900_000


def test_running_upload_holds_its_quota_until_it_fails(server, pki, ftp):
    running = StreamUpload(server, pki, "quota/running", bytes(300_000)).wait_until_started()

    rejected = store_file(ftp, "/quota/new", bytes(300_000))
    running.data.sendall(b"partial")
    running.data.close()
    failed = running.read_final_reply()
    accepted = store_file(ftp, "/quota/new", bytes(300_000))

    assert (rejected.code, failed.code, accepted.code) == (552, 426, 226)
    assert "300000 reserved for running uploads" in rejected.text


def test_concurrent_uploads_on_two_nodes_stay_within_quota(server, pki, root):
    def upload_until_rejected(client_index):
        with RawFtpClient.login(server, pki) as ftp:
            for index in range(100):
                if (code := store_file(ftp, f"/quota/{client_index}-{index}", bytes(30_000)).code) != 226:
                    return code
        return None

    with ThreadPoolExecutor(6) as pool:
        final_codes = set(pool.map(upload_until_rejected, range(6)))

    assert final_codes == {552}
    assert 900_000 <= sum_file_sizes(root) <= 1_000_000
