"""Third-party COPY, and failures of HTTP servers."""

import os
import signal
import socket
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from itertools import product

import pytest

from dsi_plugins.http_connection import HttpConnection
from dsi_plugins.webdav.http_client import Request
from gftpd.client import Client, Copied, CopyOptions, Retrying
from gftpd.client.copy import http_third_party
from gftpd.client.copy.batching import combine_limits
from gftpd.client.file_task import LARGE_FILE_BYTES
from gftpd.client.jobs import make_cancellation_error
from gftpd.client.location import parse_location
from gftpd.client.storage.base import BatchLimits
from gftpd.client.storage.http import HttpStorage
from gftpd.client.storage.http_client import UserHttpClient
from gftpd.runtime.job import Job
from tests.client.stores import write_files
from tests.support.endpoint import GFTPD
from tests.support.files import snapshot_directory, write_random_file
from tests.support.http_fault_relay import HttpFaultRelay, RelayedResponse
from tests.support.processes import allocate_port, run_program, wait_until


@pytest.mark.parametrize("kinds", [("xrootd", "davs"), ("davs", "xrootd")])
def test_copy_between_https_servers_passes_no_data_through_client(client, create_store, monkeypatch, kinds):
    source, destination = map(create_store, kinds)
    expected = write_files(source, {"f": 500_000})
    monkeypatch.setattr(HttpStorage, "open_source", None)

    client.copy(source.url("f"), destination.url("f"))

    assert destination.take_snapshot() == expected


def test_failed_third_party_copy_is_reported_once_and_then_streamed(client, create_store, monkeypatch):
    source, destination, events = create_store("davs"), create_store("xrootd"), []
    expected = write_files(source, {"a": 100, "b": 100})
    monkeypatch.setattr(http_third_party, "_get_source_token", lambda *_: None)

    client.copy(source.url(), destination.url(), CopyOptions(recursive=True, concurrency=1), events.append)

    [cause] = [event.cause for event in events if isinstance(event, Retrying)]
    assert cause.startswith("third-party COPY failed")
    assert destination.take_snapshot() == expected


def test_startup_error_names_cause_and_hint(https_endpoint, pki, tmp_path):
    url = https_endpoint.https_url("f")
    for location, options, expected_pattern in [
        (url, {"ca_dir": tmp_path}, "cannot trust .*X509_CERT_DIR"),
        (url.replace("localhost", "127.1"), {}, "cannot trust .*use the host name"),
        (f"davs://localhost:{allocate_port()}/f", {}, "Connection refused.*server is running"),
        (url, {"proxy": pki.proxy("mallory")}, "HTTP 40[13]|rejected the proxy"),
        (url, {}, "No such file or directory; check the path"),
    ]:
        with (
            Client(**{"proxy": pki.proxy(), "ca_dir": pki.ca_dir} | options) as client,
            pytest.raises(OSError, match=expected_pattern),
        ):
            client.stat(location)


def test_server_that_never_responds_exits_1_after_timeout(gftpd, local):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"davs://127.0.0.1:{listener.getsockname()[1]}/f"
        result = gftpd("copy", "--timeout", "0.2", url, local.root)

    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert "did not respond for 0.2 s; try again later, or raise --timeout" in result.stderr


def test_ctrl_c_during_stalled_download_exits_130_and_leaves_no_file(apache, local, pki):
    root = apache.create_directory()
    write_random_file(root / "f", 1_000_000)
    with HttpFaultRelay(apache.port) as relay:
        relay.inject_fault(lambda request: request.method == "GET", relay.stall_request)
        command = ["env", "--default-signal", GFTPD, "copy", f"{relay.url}/{root.name}/f", local.root]
        with subprocess.Popen(command, env=pki.env(), stderr=subprocess.PIPE, text=True) as process:
            wait_until(lambda: relay.injected_count, "the download to begin")
            process.send_signal(signal.SIGINT)
            error_text = process.stderr.read()

    assert (process.returncode, error_text) == (
        130,
        "gftpd: interrupted; run the same command again to resume\n",
    )
    assert snapshot_directory(local.root) == {}


def test_failed_download_resumes_in_later_run(client, apache, local):
    root, events = apache.create_directory(), []
    write_random_file(root / "f", LARGE_FILE_BYTES + 1)
    os.utime(root / "f", (0, 1_500_000_000))
    with HttpFaultRelay(apache.port) as relay:
        url = f"{relay.url}/{root.name}/f"
        relay.inject_fault(
            lambda request: request.headers.get("Range", "bytes=0-")[6] != "0", RelayedResponse(502)
        )
        with pytest.raises(OSError, match="HTTP 502"):
            client.copy(url, local.root, CopyOptions(retries=0))
        has_fragment = (local.root / "f").exists()
        relay.handler = relay.forward_request

        client.copy(url, local.root, on_event=events.append)

    assert not has_fragment
    assert [event.resumed > 0 for event in events if isinstance(event, Copied)] == [True]
    assert snapshot_directory(local.root) == snapshot_directory(root)


@pytest.mark.parametrize(("kind", "expected_concurrencies"), [("davs", [4, 54]), ("xrootd", [8, 208])])
def test_concurrency_grows_with_round_trip_time(storage_options, create_store, kind, expected_concurrencies):
    concurrencies = []
    with Client(**storage_options) as client:
        storage = client._get_storage(parse_location(create_store(kind).url()))
        storage.http.get_server_name()

        for storage.http.min_connect_seconds in (0.0001, 0.1001):
            concurrencies.append(
                combine_limits(BatchLimits(), storage.get_batch_limits(Job()), None).concurrency
            )

    assert concurrencies == expected_concurrencies


@pytest.fixture
def xrootd_relay(apache, monkeypatch):
    """A relay to Apache that identifies itself as XRootD, so that the client interleaves small uploads."""
    monkeypatch.setattr(UserHttpClient, "is_xrootd", True)
    monkeypatch.setattr("gftpd.client.storage.http._LAN_CONNECT_SECONDS", 60)
    with HttpFaultRelay(apache.port) as relay:
        yield relay


def test_small_files_to_xrootd_take_three_interleaved_requests_each(
    create_store, storage_options, monkeypatch
):
    def record_request(connection, method, *arguments, send=HttpConnection.send_request):
        methods.append(method)
        send(connection, method, *arguments)

    source, destination, methods = create_store("local"), create_store("xrootd"), []
    expected = write_files(source, {f"d{index % 2}/f{index}": 30_000 for index in range(40)})
    monkeypatch.setattr(HttpConnection, "send_request", record_request)
    monkeypatch.setattr("gftpd.client.storage.http._LAN_CONNECT_SECONDS", 60)
    monkeypatch.setattr(HttpStorage, "_publish_file", None)

    with Client(**storage_options) as client:
        client.copy(source.url(), destination.url(), CopyOptions(recursive=True, concurrency=1, retries=0))

    assert Counter(methods) == {"PROPFIND": 1, "PUT": 40, "GET": 40, "MOVE": 40}
    assert destination.take_snapshot() == expected


@pytest.mark.parametrize(
    ("method", "fault_name"),
    [*product(["PUT", "GET", "MOVE"], ["disconnect", "drop", "redirect", "close"]), ("GET", "truncate")],
)
def test_interleaved_upload_with_one_fault_stores_every_file(
    apache, xrootd_relay, create_store, method, fault_name
):
    def apply_fault(request):
        if fault_name == "disconnect":
            return None
        if fault_name == "redirect":
            return RelayedResponse(307, {"Location": request.target})
        response = xrootd_relay.forward_request(request)
        if fault_name == "drop":
            return None
        if fault_name == "close":
            return replace(response, headers=response.headers | {"Connection": "close"})
        return replace(response, truncate_at=10)

    source, root = create_store("local"), apache.create_directory()
    expected = write_files(source, {f"f{index}": 100 for index in range(10)})
    xrootd_relay.inject_fault(lambda request: request.method == method, apply_fault, times=1)
    options = CopyOptions(recursive=True, concurrency=1, retries=0)

    with Client() as client:
        summary = client.copy(source.url(), f"{xrootd_relay.url}/{root.name}", options)

    assert (xrootd_relay.injected_count, summary.copied) == (1, 10)
    assert snapshot_directory(root) == expected


def test_interleaved_upload_never_publishes_corrupt_file(apache, xrootd_relay, create_store):
    source, root = create_store("local"), apache.create_directory()
    expected = write_files(source, {"a": 100, "z": 100})
    source.write_file("m", b"precious")
    xrootd_relay.inject_fault(
        lambda request: request.body == b"precious",
        lambda request: xrootd_relay.forward_request(replace(request, body=b"worthles")),
    )
    options = CopyOptions(recursive=True, concurrency=1, retries=0)

    with Client() as client, pytest.raises(OSError, match="adler32"):
        client.copy(source.url(), f"{xrootd_relay.url}/{root.name}", options)

    assert snapshot_directory(root) == expected


def test_cancelled_interleaving_completes_only_requests_in_flight(apache, xrootd_relay):
    def cancel_and_forward(request):
        job.record_failure(make_cancellation_error())
        return xrootd_relay.forward_request(request)

    root, job = apache.create_directory(), Job()
    requests = [Request("PUT", f"{xrootd_relay.url}/{root.name}/f{index}", {}, b"x") for index in range(9)]
    xrootd_relay.inject_fault(lambda request: request.method == "PUT", cancel_and_forward)

    with Client() as client:
        http = client._get_storage(parse_location(xrootd_relay.url)).http
        indexes = [index for index, _ in http.send_interleaved(requests, 2, 1000, job)]

    assert (indexes, sorted(os.listdir(root))) == ([0, 1], ["f0", "f1"])


def test_https_copy_imports_no_slow_library(https_endpoint, pki, tmp_path):
    write_random_file(tmp_path / "f", 10)
    program = "import sys, gftpd.client as c; c.Client().copy(*sys.argv[1:]); print(*sys.modules)"

    result = run_program(
        sys.executable, "-c", program, tmp_path / "f", https_endpoint.https_url(), env=pki.env()
    )

    assert (https_endpoint.root / "f").exists()
    assert not set(result.stdout.split()) & {"OpenSSL", "botocore", "cryptography", "twisted", "urllib3"}
