"""Two endpoints that share a database, reached directly: resumes, fencing, and failures of the database."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random
from types import SimpleNamespace

import pytest

from tests.support.admin import get_page, get_status, wait_for_problem
from tests.support.cluster import start_endpoints
from tests.support.endpoint import Endpoint
from tests.support.event_receivers import WebhookServer
from tests.support.ftp_client import RawFtpClient
from tests.support.http_fault_relay import HttpFaultRelay, RelayedResponse
from tests.support.mode_e_upload import ModeEUpload
from tests.support.postgres import PASSWORD, USER, run_sql
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS, wait_until
from tests.support.stream_upload import store_file
from tests.webdav.client import Dav

LEASE_SECONDS = 5
MARKER_BYTES = 8 << 20
CONTENT = Random(1).randbytes(MARKER_BYTES + 1000)


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory, pki, shared_postgres, minio):
    """`first` reaches MinIO through `relay`, and the database as its own role, so it can be cut off."""
    directory = tmp_path_factory.mktemp("cluster")
    with contextlib.ExitStack() as stack:
        url = shared_postgres.create_database()
        if not run_sql(url, "SELECT 1 FROM pg_roles WHERE rolname = 'first'"):
            run_sql(url, f"CREATE ROLE first SUPERUSER LOGIN PASSWORD '{PASSWORD}'")
            run_sql(url, "ALTER ROLE first SET log_statement = 'all'")
        relay, webhook = stack.enter_context(HttpFaultRelay(minio.port)), WebhookServer().start()
        stack.callback(webhook.stop)
        bucket = minio.create_bucket()
        for name in ("events", "quota"):
            (directory / name).mkdir()

        def create_endpoint(role, store_url):
            endpoint = Endpoint(directory / role, pki, root=directory / "root")
            exports = [
                {},
                {"path": "/events", "options": {"root": directory / "events"}},
                {"path": "/quota", "options": {"root": directory / "quota"}, "quota_bytes": 1000},
                {"path": "/s3", "dsi": "s3", "options": bucket | {"root": None, "endpoint_url": store_url}},
            ]
            exports.append(exports[3] | {"path": "/s3-without-events"})
            exports[1]["events"] = exports[3]["events"] = {"webhook": webhook.url}
            settings = {"https": {}, "admin": {}, "nodes": {"local": 1}, "gridftp": {"marker_interval": 0.05}}
            settings["cluster"] = {"database": url.replace(USER, role), "lease_timeout": LEASE_SECONDS}
            endpoint.update_config(
                settings | {"export": [endpoint.make_export(**table) for table in exports]}
            )
            return endpoint

        endpoints = [create_endpoint("first", relay.url), create_endpoint(USER, minio.url)]
        first, second = start_endpoints(stack, endpoints)
        yield SimpleNamespace(
            first=first, second=second, postgres=shared_postgres, url=url, relay=relay, webhook=webhook
        )


@pytest.fixture
def cluster(shared_cluster):
    endpoints = shared_cluster.first, shared_cluster.second
    for endpoint in endpoints:
        wait_until_healthy(endpoint)
        endpoint.reset_log()
    yield shared_cluster
    shared_cluster.relay.handler = shared_cluster.relay.forward_request
    for endpoint in endpoints:
        print(endpoint.read_log())
        assert PASSWORD not in endpoint.log_file.read_text()


def wait_until_healthy(endpoint):
    wait_until(lambda: get_page(endpoint, "/healthz").data == b"ok\n", "/healthz to be ok")


def start_marked_upload(ftp, path):
    """Announce no size, since S3 would otherwise receive the file in one request, without a marker."""
    upload = ModeEUpload(ftp, f"STOR {path}").send(CONTENT, (0, MARKER_BYTES))
    return upload.wait_for_marker((0, MARKER_BYTES))


def resume_upload(endpoint, path):
    with RawFtpClient.login(endpoint, endpoint.pki) as ftp:
        upload = ModeEUpload(ftp, f"STOR {path}", None, [(0, MARKER_BYTES)])
        return upload.send(CONTENT, (MARKER_BYTES, len(CONTENT))).finish_upload()


@contextlib.contextmanager
def disconnect_first_endpoint(cluster):
    run_sql(cluster.url, "ALTER ROLE first NOLOGIN")
    run_sql(cluster.url, "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'first'")
    try:
        yield
    finally:
        run_sql(cluster.url, "ALTER ROLE first LOGIN")


@contextlib.contextmanager
def suspend_first_front_end(cluster):
    os.kill(cluster.first.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(cluster.first.pid, signal.SIGCONT)


@contextlib.contextmanager
def crash_database(cluster):
    cluster.postgres.stop(signal.SIGQUIT)
    try:
        yield
    finally:
        cluster.postgres.start()


@contextlib.contextmanager
def suspend_database(cluster):
    with cluster.postgres.suspend():
        yield


@contextlib.contextmanager
def store_newer_schema(cluster):
    run_sql(cluster.url, "INSERT INTO migrations VALUES (99)")
    try:
        yield
    finally:
        run_sql(cluster.url, "DELETE FROM migrations WHERE version = 99")


@contextlib.contextmanager
def change_password(cluster):
    run_sql(cluster.url, "ALTER ROLE first PASSWORD 'other'")
    run_sql(cluster.url, "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'first'")
    try:
        yield
    finally:
        run_sql(cluster.url, f"ALTER ROLE first PASSWORD '{PASSWORD}'")


class DelayedResponse:
    """Makes the relay hold its response to one request, until `release` is set."""

    def __init__(self, relay, is_selected, response=None):
        self.is_held, self.release = threading.Event(), threading.Event()
        previous_handler = relay.handler

        def handle_request(request):
            if self.is_held.is_set() or not is_selected(request):
                return previous_handler(request)
            held_response = response or relay.forward_request(request)
            self.is_held.set()
            self.release.wait(DEFAULT_TIMEOUT_SECONDS)
            return held_response

        relay.handler = handle_request


@pytest.mark.parametrize("path", ["/resumed", "/s3/resumed"])
def test_interrupted_upload_resumes_at_other_endpoint(cluster, pki, path):
    with RawFtpClient.login(cluster.first, pki) as ftp:
        start_marked_upload(ftp, path).disconnect_data()

    reply = resume_upload(cluster.second, path)

    assert reply.code == 226
    assert Dav(cluster.first)("GET", path[1:]).body == CONTENT


@pytest.mark.parametrize("method", ["PUT", "DELETE"])
def test_change_at_other_endpoint_invalidates_interrupted_upload(cluster, pki, method):
    name = f"s3/invalidated-{method}"
    with RawFtpClient.login(cluster.first, pki) as ftp:
        start_marked_upload(ftp, f"/{name}").disconnect_data()

    Dav(cluster.second, "bob")(method, name, b"newer" if method == "PUT" else None)
    reply = resume_upload(cluster.first, f"/{name}")

    assert reply.code == 554


def test_rmd_gets_450_while_other_endpoint_uploads_below(cluster, pki):
    with RawFtpClient.login(cluster.first, pki) as ftp, RawFtpClient.login(cluster.second, pki) as other_ftp:
        ftp.expect("MKD /busy", 257)
        start_marked_upload(ftp, "/busy/file")

        reply = other_ftp.command("RMD /busy")

    assert reply.code == 450


def test_macaroon_is_valid_at_other_endpoint(cluster):
    (cluster.first.root / "shared").write_bytes(b"content")
    macaroon = Dav(cluster.first).request_macaroon("shared", "DOWNLOAD")

    response = Dav(cluster.second, token=macaroon)("GET", "shared")

    assert response.body == b"content"


def test_quota_counts_uploads_at_both_endpoints(cluster):
    first_response = Dav(cluster.first)("PUT", "quota/first", bytes(600))
    wait_until(
        lambda: [
            export for export in get_status(cluster.second)["exports"] if export["space"]["used_bytes"] == 600
        ],
        "the other endpoint to see the usage",
    )

    second_response = Dav(cluster.second)("PUT", "quota/second", bytes(600))

    assert (first_response.status, second_response.status) == (201, 507)


def test_small_posix_files_reach_no_sql_statement(cluster, pki):
    dav = Dav(cluster.first)
    with RawFtpClient.login(cluster.first, pki) as ftp:
        assert store_file(ftp, "/fast-path", b"data").code == 226
        assert ftp.download("RETR /fast-path") == b"data"
    statuses = [dav(method, "fast-path", body).status for method, body in (("PUT", b"new"), ("DELETE", None))]
    dav("PUT", "s3/slow-path", b"data")

    statement_log = cluster.postgres.process.read_output()

    assert statuses == [201, 204]
    assert b"slow-path".hex() in statement_log and b"fast-path".hex() not in statement_log


@pytest.mark.parametrize("isolate", [disconnect_first_endpoint, suspend_first_front_end])
def test_node_does_not_commit_under_lost_lock(cluster, isolate):
    """One PUT has checked its If-Match and one is about to retry when their locks pass on.

    With events, the node's response would wait for the suspended front end until a timeout.
    """
    checked, retried = (f"s3-without-events/{isolate.__name__}-{name}" for name in ("checked", "retried"))
    other_dav = Dav(cluster.second)
    etag = other_dav("PUT", checked, b"old").headers["ETag"]
    lock_query = "SELECT 1 FROM path_locks WHERE NOT is_shared AND path = %s"

    def is_locked_request(request, method, name):
        is_match = request.method == method and request.target.endswith(name.partition("/")[2])
        return is_match and run_sql(cluster.url, lock_query, [f"/{name}".encode()])

    delays = [
        DelayedResponse(cluster.relay, lambda request: is_locked_request(request, "HEAD", checked)),
        DelayedResponse(
            cluster.relay, lambda request: is_locked_request(request, "PUT", retried), RelayedResponse(503)
        ),
    ]
    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(Dav(cluster.first), "PUT", checked, b"stale", If_Match=etag),
            pool.submit(Dav(cluster.first), "PUT", retried, b"stale"),
        ]
        assert all(delay.is_held.wait(DEFAULT_TIMEOUT_SECONDS) for delay in delays)
        with isolate(cluster):
            other_statuses = [other_dav("PUT", name, b"acknowledged").status for name in (checked, retried)]
            for delay in delays:
                delay.release.set()
            responses = [future.result() for future in futures]

    assert other_statuses == [201, 201]
    assert [other_dav("GET", name).body for name in (checked, retried)] == [b"acknowledged"] * 2
    assert all(response.status == 503 and b"cluster.database" in response.body for response in responses)
    assert "removed this one" in cluster.first.wait_for_record("cluster", state="joined")["error"]


def test_lock_of_killed_node_ends_only_after_its_lease(cluster):
    delay = DelayedResponse(cluster.relay, lambda request: request.body == b"first")
    request = "PUT /s3/killed-node HTTP/1.1\r\nHost: localhost\r\nContent-Length: 5\r\n\r\nfirst"
    with Dav(cluster.first).send_raw(request):
        assert delay.is_held.wait(DEFAULT_TIMEOUT_SECONDS)
        kill_time = time.monotonic()
        os.kill(*cluster.first.node_pids(), signal.SIGKILL)
    delay.release.set()

    response = Dav(cluster.second)("PUT", "s3/killed-node", b"second")

    assert response.status == 201 and time.monotonic() - kill_time > LEASE_SECONDS / 2


def test_released_lock_that_reappears_does_not_block_its_path(cluster):
    """A crash of the database restores a row whose deletion it had not yet flushed."""
    run_sql(cluster.url, "INSERT INTO path_locks SELECT id, '/s3/restored', FALSE, id FROM endpoints")

    wait_until(lambda: not run_sql(cluster.url, "SELECT 1 FROM path_locks"), "the locks to be removed")

    assert Dav(cluster.second)("PUT", "s3/restored", b"data").status == 201


@pytest.mark.parametrize(
    ("break_database", "cause"),
    [
        (crash_database, "Connection refused"),
        (suspend_database, "timed out"),
        (store_newer_schema, "schema version 99"),
        (change_password, "password authentication failed"),
    ],
)
def test_database_failure_rejects_only_dependent_operations(cluster, break_database, cause):
    dav, name = Dav(cluster.first), break_database.__name__
    assert dav("PUT", f"s3/{name}", b"stored").status == 201

    with break_database(cluster):
        wait_until(lambda: cause in cluster.first.read_log(), f"the log to name {cause!r}")
        # Until its next retry, the connection for locks repeats an error that it met during a shutdown.
        wait_until(lambda: cause in dav("PUT", f"events/{name}", b"rejected").body.decode(), "the cause")
        rejected_response = dav("PUT", f"events/{name}", b"rejected")
        download, absent_response = dav("GET", f"s3/{name}"), dav("GET", "s3/absent")
        posix_response = dav("PUT", name, b"data")
        wait_for_problem(cluster.first, "cluster.database")
        status_page = get_page(cluster.first, "/status.json").data.decode()
    wait_until_healthy(cluster.first)

    assert rejected_response.status == 503 and cause in rejected_response.body.decode()
    assert (download.body, absent_response.status, posix_response.status) == (b"stored", 503, 201)
    assert PASSWORD not in status_page + rejected_response.body.decode()
    assert dav("PUT", f"events/{name}", b"accepted").status == 201


def test_upload_whose_commit_finds_no_database_resumes_at_other_endpoint(cluster, pki):
    with RawFtpClient.login(cluster.first, pki) as ftp:
        upload = start_marked_upload(ftp, "/events/postponed")
        with disconnect_first_endpoint(cluster):
            failed_reply = upload.send(CONTENT, (MARKER_BYTES, len(CONTENT))).finish_upload()

    reply = resume_upload(cluster.second, "/events/postponed")

    assert (failed_reply.code, reply.code) == (451, 226)
    assert Dav(cluster.first)("GET", "events/postponed").body == CONTENT


def test_killed_endpoint_has_its_events_delivered_and_its_upload_resumed(cluster, pki):
    """It also leaves a commit whose result it never saw, and staged data without a marker."""
    cluster.webhook.status = 503
    assert Dav(cluster.first)("PUT", "events/undelivered", b"data").status == 201
    unmarked_path, staging_query = "/s3/unmarked", "SELECT retention FROM uploads WHERE path = %s"
    with RawFtpClient.login(cluster.first, pki) as ftp, RawFtpClient.login(cluster.first, pki) as other_ftp:
        start_marked_upload(ftp, "/orphaned")
        ModeEUpload(other_ftp, f"STOR {unmarked_path}", len(CONTENT)).send(CONTENT, (0, 1000))
        wait_until(lambda: run_sql(cluster.url, staging_query, [unmarked_path.encode()]), "its record")
        delay = DelayedResponse(cluster.relay, lambda request: request.body == b"in doubt")
        put_socket = Dav(cluster.first).send_raw(
            "PUT /s3/in-doubt HTTP/1.1\r\nHost: localhost\r\nContent-Length: 8\r\n\r\nin doubt"
        )
        with put_socket:
            assert delay.is_held.wait(DEFAULT_TIMEOUT_SECONDS)
            cluster.first.kill()
        delay.release.set()
    cluster.webhook.status = 200

    with change_password(cluster):  # it starts without its database, while its old lease runs out
        cluster.first.start()
        download = Dav(cluster.first)("GET", "events/undelivered")
        reply = resume_upload(cluster.second, "/orphaned")
        events = [cluster.webhook.wait_for_event(path) for path in ("/events/undelivered", "/s3/in-doubt")]
        wait_until(
            lambda: run_sql(cluster.url, staging_query, [unmarked_path.encode()]) == [("tombstone",)],
            "the staged data to be removed",
        )
        members = get_status(cluster.second)["cluster"]

    assert reply.code == 226 and (cluster.second.root / "orphaned").read_bytes() == CONTENT
    assert [event["payload"]["bytes"] for event in events] == [4, 8]
    assert download.body == b"data" and [row["is_self"] for row in members] == [True]
    wait_until(lambda: len(get_status(cluster.second)["cluster"]) == 2, "the endpoint to join")
