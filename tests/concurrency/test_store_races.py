"""A relay delays one request to a remote store, while a second operation on the same path starts."""

import contextlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import pytest

from tests.concurrency.helpers import send_request
from tests.support.endpoint import Endpoint
from tests.support.http_fault_relay import HttpFaultRelay
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS, wait_until
from tests.support.storage_servers import MinIO
from tests.support.webdav_servers import RcloneWebDav
from tests.support.xrootd import XRootD

OVERTAKE_TIMEOUT_SECONDS = 0.5
"""How long the second operation may run alone. A correct server blocks it, so no result depends on this."""


class AnonymousXRootD(XRootD):
    """Allows every request, so that the relay can use plain HTTP."""

    def _write_files(self):
        super()._write_files()
        (self.directory / "authdb").write_text("u * / a\n")


@pytest.fixture(scope="module")
def relayed_stores(tmp_path_factory, pki):
    """An endpoint with the exports /minio, /rclone and /xrootd, and the relay of each."""
    with contextlib.ExitStack() as stack:
        minio = stack.enter_context(MinIO(tmp_path_factory.mktemp("minio")))
        servers = {"minio": minio}
        servers["rclone"] = stack.enter_context(RcloneWebDav())
        servers["xrootd"] = stack.enter_context(AnonymousXRootD(pki))
        relays = {name: stack.enter_context(HttpFaultRelay(server.port)) for name, server in servers.items()}
        plugins = {name: {"dsi": "webdav", "options": {"url": relay.url}} for name, relay in relays.items()}
        plugins["minio"] = {
            "dsi": "s3",
            "options": minio.create_bucket() | {"endpoint_url": relays["minio"].url},
        }
        exports = [{"path": f"/{name}", "read": ["*"], "write": ["*"], **plugins[name]} for name in plugins]
        settings = {"export": exports, "https": {}, "nodes": {"local": 1}}
        endpoint = stack.enter_context(Endpoint(tmp_path_factory.mktemp("gftpd"), pki, settings))
        endpoint.xrootd_root = servers["xrootd"].root
        yield endpoint, relays
        assert not endpoint.get_log_records("bug")


@pytest.fixture
def gateway(relayed_stores):
    return relayed_stores[0]


@pytest.fixture
def run_race(relayed_stores):
    def run(store_name, is_delayed, first_operation, second_operation):
        """Start `second_operation` while the store request that `is_delayed` selects waits in the relay."""
        relay, is_released = relayed_stores[1][store_name], threading.Event()

        def delay_request(request):
            is_released.wait(DEFAULT_TIMEOUT_SECONDS)
            return relay.forward_request(request)

        relay.inject_fault(is_delayed, delay_request, times=1)
        with ThreadPoolExecutor(2) as pool:
            try:
                first = pool.submit(first_operation)
                wait_until(lambda: relay.injected_count, "the request was delayed")
                second = pool.submit(second_operation)
                wait([second], OVERTAKE_TIMEOUT_SECONDS)
            finally:
                relay.handler = relay.forward_request
                is_released.set()
            return first.result(), second.result()

    return run


def match_request(method, name):
    """Return a predicate for the store requests with this method whose URL or Destination ends in `name`."""

    def is_match(request):
        urls = request.target.partition("?")[0], request.headers.get("Destination", "")
        return request.method == method and any(url.endswith(f"/{name}") for url in urls)

    return is_match


def create_files(endpoint, *paths):
    """Upload files whose content is their path."""
    for path in paths:
        assert send_request(endpoint, "PUT", path, path.encode()).status == 201


def download_files(endpoint, *paths):
    """Return the content of each path, or None for a missing file."""
    responses = [send_request(endpoint, "GET", path) for path in paths]
    return [None if response.status == 404 else response.body for response in responses]


def move_file(endpoint, source, target):
    return send_request(endpoint, "MOVE", source, Destination=endpoint.path(target)).status


def test_put_during_s3_rename_of_its_path_is_kept(gateway, run_race):
    create_files(gateway, "minio/renamed")

    move_status, put = run_race(
        "minio",
        match_request("DELETE", "renamed"),
        partial(move_file, gateway, "minio/renamed", "minio/target"),
        partial(send_request, gateway, "PUT", "minio/renamed", b"new"),
    )

    assert (move_status, put.status) == (201, 201)
    assert download_files(gateway, "minio/renamed", "minio/target") == [b"new", b"minio/renamed"]


def test_reader_does_not_see_both_names_during_s3_rename(gateway, run_race):
    create_files(gateway, "minio/old-name")

    move_status, contents = run_race(
        "minio",
        match_request("DELETE", "old-name"),
        partial(move_file, gateway, "minio/old-name", "minio/new-name"),
        partial(download_files, gateway, "minio/new-name", "minio/old-name"),
    )

    assert (move_status, contents) == (201, [b"minio/old-name", None])


def test_crossed_s3_renames_keep_one_file(gateway, run_race):
    create_files(gateway, "minio/left", "minio/right")

    statuses = run_race(
        "minio",
        match_request("DELETE", "left"),
        partial(move_file, gateway, "minio/left", "minio/right"),
        partial(move_file, gateway, "minio/right", "minio/left"),
    )

    assert statuses == (201, 201)
    assert download_files(gateway, "minio/left", "minio/right") == [b"minio/left", None]


def test_put_during_conditional_s3_delete_is_kept(gateway, run_race):
    create_files(gateway, "minio/deleted")
    etag = send_request(gateway, "HEAD", "minio/deleted").headers["ETag"]

    delete, put = run_race(
        "minio",
        match_request("DELETE", "deleted"),
        partial(send_request, gateway, "DELETE", "minio/deleted", If_Match=etag),
        partial(send_request, gateway, "PUT", "minio/deleted", b"new"),
    )

    assert (delete.status, put.status) == (204, 201)
    assert download_files(gateway, "minio/deleted") == [b"new"]


def test_s3_put_below_concurrently_uploaded_file_is_rejected(gateway, run_race):
    parent, child = run_race(
        "minio",
        match_request("PUT", "parent"),
        partial(send_request, gateway, "PUT", "minio/parent", b"parent"),
        partial(send_request, gateway, "PUT", "minio/parent/child", b"child"),
    )

    assert (parent.status, child.status) == (201, 404)
    assert b"Not a directory" in child.body
    assert download_files(gateway, "minio/parent", "minio/parent/child") == [b"parent", None]


def test_failed_second_rename_of_one_source_keeps_its_target(gateway, run_race):
    paths = "rclone/source", "rclone/first", "rclone/second"
    create_files(gateway, *paths)

    statuses = run_race(
        "rclone",
        match_request("MOVE", "source"),
        partial(move_file, gateway, "rclone/source", "rclone/first"),
        partial(move_file, gateway, "rclone/source", "rclone/second"),
    )

    assert download_files(gateway, *paths) == [None, b"rclone/source", b"rclone/second"]
    assert statuses == (201, 404)


def test_create_only_put_on_xrootd_does_not_replace_plain_put(gateway, run_race):
    create_only, plain = run_race(
        "xrootd",
        match_request("MOVE", "created"),
        partial(send_request, gateway, "PUT", "xrootd/created", b"create-only", If_None_Match="*"),
        partial(send_request, gateway, "PUT", "xrootd/created", b"plain"),
    )

    assert (create_only.status, plain.status) == (201, 201)
    assert download_files(gateway, "xrootd/created") == [b"plain"]


def test_path_lock_ends_with_killed_node(relayed_stores):
    gateway, relay = relayed_stores[0], relayed_stores[1]["xrootd"]
    put_file = partial(send_request, gateway, "PUT", "xrootd/locked", If_None_Match="*")
    relay.inject_fault(match_request("MOVE", "locked"), relay.stall_request, times=1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(put_file, b"killed")
        wait_until(lambda: relay.injected_count, "the node was publishing the file")
        os.kill(gateway.node_pids()[0], signal.SIGKILL)
    gateway.wait_for_records(2, "node", state="ready")

    response = put_file(b"retry")

    assert response.status == 201
    assert download_files(gateway, "xrootd/locked") == [b"retry"]


def test_etag_of_deleted_file_does_not_match_same_size_file_from_same_second(gateway):
    first_etag = send_request(gateway, "PUT", "xrootd/recreated", b"first").headers["ETag"]
    first_times = os.stat(gateway.xrootd_root / "recreated")
    send_request(gateway, "DELETE", "xrootd/recreated")
    send_request(gateway, "PUT", "xrootd/recreated", b"other")
    os.utime(gateway.xrootd_root / "recreated", ns=(first_times.st_atime_ns, first_times.st_mtime_ns))

    response = send_request(gateway, "PUT", "xrootd/recreated", b"stale", If_Match=first_etag)

    assert response.status == 412
    assert download_files(gateway, "xrootd/recreated") == [b"other"]
