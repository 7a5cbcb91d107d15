import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.admin import get_metric, get_status, wait_for_queue
from tests.support.curl import request_https_status
from tests.support.endpoint import Endpoint
from tests.support.files import snapshot_directory, write_random_file
from tests.support.ftp_client import RawFtpClient, format_host_port
from tests.support.globus import run_globus_url_copy
from tests.support.processes import wait_until
from tests.support.stream_upload import StreamUpload
from tests.webdav.client import Dav, read_status

LONG_CONNECT_TIMEOUT = {"connect_timeout": 200}
"""Keeps a queued transfer from getting its preliminary reply during a test."""
ONE_SLOT = {"admission": {"max_transfers": 1}, "limits": LONG_CONNECT_TIMEOUT}
LARGE_SIZE = 64 << 20


def make_exports(server, **changes):
    """Return the exports /d, which gets `changes`, /raw, which has priority, and /products."""
    tables = {"d": changes, "raw": {"priority": 1}, "products": {}}
    for name in tables:
        (server.root / name).mkdir(exist_ok=True)
    return [
        server.make_export(path=f"/{name}", options={"root": server.root / name}, **table)
        for name, table in tables.items()
    ]


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory, pki):
    server = Endpoint(
        tmp_path_factory.mktemp("admission"), pki, {"nodes": {"local": 1}, "https": {}, "admin": {}}
    )
    server.update_config({"export": make_exports(server)})
    with server:
        yield server


@pytest.fixture
def configure_server(shared_server):
    """A function that empties the exports of the shared server, and reloads it with `settings`."""

    def reload_server(settings, **export_changes):
        for path in list(shared_server.root.glob("*/*")):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        shared_server.reset_log()
        shared_server.update_config({"admission": None})
        shared_server.reload(settings | {"export": make_exports(shared_server, **export_changes)})
        shared_server.wait_for_record("reload", result="ok")
        return shared_server

    return reload_server


@pytest.mark.parametrize(
    ("admission", "export", "bob_waits"),
    [
        ({"max_transfers": 1}, {}, True),
        ({}, {"max_transfers": 1}, True),
        ({"max_transfers_per_user": 1}, {}, False),
    ],
    ids=["endpoint", "export", "user"],
)
def test_transfer_over_limit_waits_for_slot(configure_server, pki, admission, export, bob_waits):
    server = configure_server({"admission": admission, "limits": LONG_CONNECT_TIMEOUT}, **export)
    first = StreamUpload(server, pki, "d/1", b"one").wait_until_started()
    second = StreamUpload(server, pki, "d/2", b"two")
    second.send_all()
    bob_upload = StreamUpload(server, pki, "d/3", b"three", "bob")

    wait_for_queue(server, ["/d/1", *["/d/3"] * (not bob_waits)], ["/d/2", *["/d/3"] * bob_waits])
    assert not (server.root / "d/2").exists()
    reply_codes = [
        first.finish_upload().code,
        second.read_final_reply().code,
        bob_upload.finish_upload().code,
    ]
    assert reply_codes == [226] * 3
    assert [(server.root / "d" / name).read_bytes() for name in "123"] == [b"one", b"two", b"three"]


def test_full_receive_slots_do_not_block_downloads_or_listings(configure_server, pki):
    server = configure_server(ONE_SLOT)
    (server.root / "d/f").write_bytes(b"there")
    upload = StreamUpload(server, pki, "d/1", b"one").wait_until_started()

    with RawFtpClient.login(server, pki) as ftp:
        results = (ftp.download("RETR /d/f"), ftp.download("NLST /d"))
        assert results == (b"there", b"f\r\n")
    reply = upload.finish_upload()
    assert reply.code == 226


def test_waiting_transfer_ends_on_abort_or_disconnect_and_starts_on_reload(configure_server, pki):
    server = configure_server(ONE_SLOT)
    first = StreamUpload(server, pki, "d/1", b"one").wait_until_started()
    aborting, disconnecting, remaining = (StreamUpload(server, pki, f"d/{name}", b"x") for name in "234")
    wait_for_queue(server, ["/d/1"], ["/d/2", "/d/3", "/d/4"])

    reply = aborting.ftp.command("ABOR")
    assert reply.code == 426
    disconnecting.ftp.close()
    wait_for_queue(server, ["/d/1"], ["/d/4"])
    server.reload({"admission": None})

    reply_codes = [remaining.finish_upload().code, first.finish_upload().code]
    assert reply_codes == [226, 226]
    assert sorted(snapshot_directory(server.root)) == ["d/1", "d/4"]


def test_higher_priority_preempts_and_throttles_lower_priority(configure_server, pki):
    admission = {"max_transfers": 2, "bytes_per_second": 10**9}
    server = configure_server({"admission": admission, "limits": LONG_CONNECT_TIMEOUT})
    products = [StreamUpload(server, pki, f"products/{name}", b"x").wait_until_started() for name in "12"]
    raw = StreamUpload(server, pki, "raw/f", b"exposure").wait_until_started()

    def is_throttled():
        raw.data.sendall(bytes(1 << 20))  # an idle transfer throttles no other
        return (
            wait_for_queue(server, ["/products/1", "/raw/f"], ["/products/2"])["/products/1"]["pace"] <= 10**8
        )

    wait_until(is_throttled, "products to be throttled")
    reply = raw.finish_upload()
    assert reply.code == 226

    def is_released():
        return wait_for_queue(server, ["/products/1", "/products/2"], [])["/products/1"]["pace"] > 4 * 10**8

    wait_until(is_released, "products to speed up")
    reply_codes = [upload.finish_upload().code for upload in products]
    assert reply_codes == [226, 226]


def test_copies_with_crossed_slots_do_not_deadlock(configure_server, start_with_exports, pki):
    source, target = (
        start_with_exports(ONE_SLOT | {"limits": {"connect_timeout": 6}}, d={}),
        configure_server(ONE_SLOT),
    )
    senders, receivers = ([RawFtpClient.login(server, pki) for _ in "01"] for server in (source, target))
    for name, sender, receiver in zip("01", senders, receivers, strict=True):
        write_random_file(source.root / "d" / name, 20 << 20)
        sender.expect(f"PORT {format_host_port(receiver.request_passive_address())}", 200)
    senders[0].send("RETR /d/0")
    receivers[1].send("STOR /d/1")
    wait_for_queue(source, ["/d/0"], [])
    wait_for_queue(target, ["/d/1"], [])

    senders[1].send("RETR /d/1")
    receivers[0].send("STOR /d/0")

    assert [ftp.read_final_reply().code for ftp in (*senders, *receivers)] == [226] * 4
    assert snapshot_directory(target.root) == snapshot_directory(source.root)


def test_endpoints_at_their_limits_copy_trees_to_each_other(configure_server, start_with_exports, pki):
    settings = ONE_SLOT | {"limits": {"connect_timeout": 15}}
    sites = [start_with_exports(settings, d={}), configure_server(settings)]
    routes = [(name, *(sites if name < "c" else sites[::-1])) for name in "abcd"]
    for name, source, _ in routes:
        for index in range(40):
            write_random_file(source.root / "d" / name / str(index), 5000)

    def copy_tree(route):
        name, source, target = route
        run_globus_url_copy(
            "-r", "-cd", "-fast", "-pp", source.url(f"d/{name}/"), target.url(f"d/{name}/"), env=pki.env()
        )

    with ThreadPoolExecutor() as pool:
        list(pool.map(copy_tree, routes))

    assert snapshot_directory(sites[0].root) == snapshot_directory(sites[1].root)
    assert [get_status(server)["transfers"] for server in sites] == [[], []]


@pytest.mark.parametrize(("count", "size"), [(1, 6_000_000), (200, 30_000)], ids=["large", "small"])
def test_bytes_per_second_limits_large_and_small_files(configure_server, endpoint, pki, count, size):
    server = configure_server({"admission": {"bytes_per_second": 4_000_000}})
    for index in range(count):
        write_random_file(endpoint.root / str(index), size)
    start_time = time.monotonic()

    run_globus_url_copy("-r", "-fast", "-pp", endpoint.url(), server.url("d/"), env=pki.env())

    assert time.monotonic() - start_time > 1.2  # a lower bound holds under any load
    assert snapshot_directory(server.root / "d") == snapshot_directory(endpoint.root)


def test_gridftp_and_https_share_slots(configure_server, pki):
    server = configure_server(ONE_SLOT)
    slot_holder = StreamUpload(server, pki, "d/1", b"one").wait_until_started()

    with ThreadPoolExecutor() as pool:
        put = pool.submit(request_https_status, server, pki, "d/2", body="two")
        wait_for_queue(server, ["/d/1"], ["/d/2"])
        assert get_metric(server, "gftpd_active_transfers", state="waiting") == 1
        results = (slot_holder.finish_upload().code, put.result())
        assert results == (226, 201)

    assert (server.root / "d/2").read_bytes() == b"two"


def test_preempted_upload_is_suspended_until_slot_is_free(configure_server, pki):
    server = configure_server(ONE_SLOT)
    head = f"PUT /products/f HTTP/1.1\r\nHost: h\r\nContent-Length: {LARGE_SIZE}\r\n\r\n"
    sock = Dav(server).send_raw(head)
    wait_for_queue(server, ["/products/f"], [])
    raw = StreamUpload(server, pki, "raw/f", b"exposure").wait_until_started()

    def get_suspended_transfer():
        return wait_for_queue(server, ["/raw/f"], ["/products/f"])["/products/f"]

    with ThreadPoolExecutor() as pool:
        pool.submit(sock.sendall, bytes(LARGE_SIZE))
        wait_until(lambda: get_suspended_transfer()["bytes"], "the current block to end")
        time.sleep(1)  # an upload that is not suspended would finish
        suspended = get_suspended_transfer()
        reply = raw.finish_upload()

    assert suspended["bytes"] <= 4 << 20
    assert (reply.code, read_status(sock)) == (226, 201)
    assert (server.root / "products/f").read_bytes() == bytes(LARGE_SIZE)
