"""Third-party copies by globus-url-copy between a POSIX export and each type of remote store."""

import contextlib
import os
import re
import signal
import threading
import uuid

import pytest

from tests.support.endpoint import GFTPD, Endpoint
from tests.support.files import compute_fingerprint, snapshot_directory, write_random_file
from tests.support.globus import build_guc_command, run_globus_url_copy
from tests.support.http_fault_relay import HttpFaultRelay
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS, Process, allocate_port, run_program
from tests.support.sshd import Sshd
from tests.support.storage_servers import Apache, MinIO

MIB = 1 << 20
FILE_BYTES = 33 * MIB + 12345  # several parts and read ranges, with a short last one
TREE_FILE_SIZES = {"empty": 0, "a b": 1, "directory/deeper/file": 300_000}
STORES = ["minio", "apache", "xrootd"]
MARKER = "111 Range Marker"
FREQUENT_MARKERS = {"gridftp": {"marker_interval": 0.1}, "staging": {"marker_bytes": MIB}}


class BucketStore:
    dsi = "s3"

    def __init__(self, server):
        self.port = server.port
        self.options = server.create_bucket()
        self._client = server.client

    def get_relayed_options(self, url):
        return self.options | {"endpoint_url": url}

    def read_file(self, name):
        return self._client.get_object(Bucket=self.options["bucket"], Key=name)["Body"].read()

    def write_file(self, name, content):
        self._client.put_object(Bucket=self.options["bucket"], Key=name, Body=content)


class DirectoryStore:
    def __init__(self, dsi, port, root, options):
        self.dsi, self.port, self._root, self.options = dsi, port, root, options

    def get_relayed_options(self, url):
        return {"url": url}

    def read_file(self, name):
        return (self._root / name).read_bytes()

    def write_file(self, name, content):
        (self._root / name).write_bytes(content)
        (self._root / name).chmod(0o666)  # XRootD stores its checksum in an extended attribute
        os.utime(self._root / name, (1e9, 1e9))  # a download waits for a file to be a second old


def build_export(path, store, options=None):
    return {
        "path": path,
        "dsi": store.dsi,
        "read": ["*"],
        "write": ["*"],
        "options": options or store.options,
    }


@pytest.fixture(scope="module")
def stores(tmp_path_factory, pki, shared_xrootd):
    xrootd = shared_xrootd.create_subdirectory()
    sftp_root = tmp_path_factory.mktemp("sftp")
    delegated = {"url": xrootd.url(), "ca": pki.ca_dir, "delegated": True}
    with (
        MinIO(tmp_path_factory.mktemp("minio")) as minio,
        Apache() as apache,
        Sshd(tmp_path_factory.mktemp("sshd")).run_server() as sshd,
    ):
        yield {
            "minio": BucketStore(minio),
            "apache": DirectoryStore("webdav", apache.port, apache.root, {"url": apache.url}),
            "xrootd": DirectoryStore("webdav", xrootd.port, xrootd.root, delegated),
            "sftp": DirectoryStore("fsspec", sshd.port, sftp_root, sshd.get_plugin_options(sftp_root)),
        }


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, pki, stores):
    exports = [build_export(f"/{store_name}", store) for store_name, store in stores.items()]
    with Endpoint(tmp_path_factory.mktemp("gateway"), pki, {"export": exports}) as server:
        yield server
        print(server.read_log())


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.mark.parametrize("store_name", STORES)
@pytest.mark.parametrize("options", ["-p 8 -verify-checksum -checksum-alg ADLER32", "-stripe -p 2"])
def test_file_round_trips_through_store(endpoint, gateway, stores, pki, name, store_name, options):
    expected = compute_fingerprint(write_random_file(endpoint.root / "file", FILE_BYTES))

    run_globus_url_copy(
        *options.split(), endpoint.url("file"), gateway.url(f"{store_name}/{name}"), env=pki.env()
    )
    run_globus_url_copy(
        *options.split(), gateway.url(f"{store_name}/{name}"), endpoint.url("downloaded"), env=pki.env()
    )

    assert compute_fingerprint(stores[store_name].read_file(name)) == expected
    assert compute_fingerprint((endpoint.root / "downloaded").read_bytes()) == expected


@pytest.mark.parametrize("store_name", STORES)
def test_tree_round_trips_through_store_in_stream_mode(endpoint, gateway, pki, name, store_name):
    files = {
        path: write_random_file(endpoint.root / "tree" / path, size) for path, size in TREE_FILE_SIZES.items()
    }
    options = ["-r", "-cd", "-cc", 2]

    run_globus_url_copy(*options, endpoint.url("tree/"), gateway.url(f"{store_name}/{name}/"), env=pki.env())
    run_globus_url_copy(
        *options, gateway.url(f"{store_name}/{name}/"), endpoint.url("downloaded/"), env=pki.env()
    )

    assert snapshot_directory(endpoint.root / "downloaded") == {
        path: compute_fingerprint(data) for path, data in files.items()
    }


def copy_with_node_crash(gateway, source, destination, is_ready_to_kill, after_kill):
    """Copy with -rst, kill the gateway's nodes once `is_ready_to_kill(output)`, and return its commands."""
    command = build_guc_command("-dbg", "-p", 2, "-rst", "-rst-interval", 1, source, destination)
    client = Process(command, gateway.directory / "client.log", env=gateway.pki.env())
    try:
        client.wait_until(
            lambda: is_ready_to_kill(client.read_output()), "the transfer was ready to be interrupted"
        )
        for pid in gateway.node_pids():
            os.kill(pid, signal.SIGKILL)
        after_kill()
        assert client.popen.wait(DEFAULT_TIMEOUT_SECONDS) == 0, client.read_output()[-4000:]
    finally:
        client.kill()
    return "\n".join(re.findall(r"debug: sending command.*\n(.*)", client.read_output()))


class RelayedCrash:
    """Delays the requests that `is_delayed` selects, and kills the nodes that wait for them."""

    def __init__(self, relay, gateway, is_delayed):
        self._relay, self._gateway = relay, gateway
        self._killed = threading.Event()
        relay.inject_fault(
            lambda request: is_delayed(request) and not self._killed.is_set(), self._delay_request
        )

    def _delay_request(self, _request):
        self._killed.wait(DEFAULT_TIMEOUT_SECONDS)

    def _release_requests(self):
        self._relay.requests.clear()
        self._killed.set()

    def run_copy(self, source, destination, after=MARKER):
        def is_ready_to_kill(output):
            return self._relay.injected_count and after in output

        return copy_with_node_crash(
            self._gateway, source, destination, is_ready_to_kill, self._release_requests
        )


@pytest.fixture
def start_relayed_gateway(start_endpoint, stores):
    """Start a relay in front of a store, and a gftpd that serves the store through it."""
    with contextlib.ExitStack() as stack:

        def start(store_name):
            relay = stack.enter_context(HttpFaultRelay(stores[store_name].port))
            options = stores[store_name].get_relayed_options(relay.url)
            return relay, start_endpoint(
                FREQUENT_MARKERS | {"export": [build_export("/", stores[store_name], options)]}
            )

        yield start


def test_s3_upload_resumes_from_parts_after_node_is_killed(start_relayed_gateway, endpoint, stores, name):
    relay, gateway = start_relayed_gateway("minio")
    expected = compute_fingerprint(write_random_file(endpoint.root / "file", FILE_BYTES))
    crash = RelayedCrash(relay, gateway, lambda request: "partNumber=4" in request.target)

    commands = crash.run_copy(endpoint.url("file"), gateway.url(name))

    assert re.search(r"^REST \d+-\d+", commands, re.MULTILINE)
    assert sum(len(request.body) for request in relay.requests) < FILE_BYTES
    assert compute_fingerprint(stores["minio"].read_file(name)) == expected


def test_webdav_upload_restarts_after_node_is_killed(start_relayed_gateway, endpoint, stores, name):
    relay, gateway = start_relayed_gateway("apache")
    expected = compute_fingerprint(write_random_file(endpoint.root / "file", FILE_BYTES))
    crash = RelayedCrash(relay, gateway, lambda request: len(request.body) == FILE_BYTES)

    crash.run_copy(endpoint.url("file"), gateway.url(name), after="")

    assert compute_fingerprint(stores["apache"].read_file(name)) == expected


@pytest.mark.parametrize("store_name", ["minio", "apache"])
def test_download_resumes_after_node_is_killed(
    start_relayed_gateway, start_endpoint, stores, name, store_name
):
    relay, gateway = start_relayed_gateway(store_name)
    destination = start_endpoint(FREQUENT_MARKERS)
    content = os.urandom(FILE_BYTES)
    stores[store_name].write_file(name, content)
    last_range = f"-{FILE_BYTES - 1}"
    crash = RelayedCrash(relay, gateway, lambda request: last_range in request.headers.get("Range", ""))

    commands = crash.run_copy(gateway.url(name), destination.url("file"))

    assert re.search(r"^REST \d+-\d+", commands, re.MULTILINE)
    assert compute_fingerprint((destination.root / "file").read_bytes()) == compute_fingerprint(content)


@pytest.fixture
def throttled_endpoint(start_endpoint):
    """An endpoint limited to 1 MiB/s, and a function that removes the limit."""
    server = start_endpoint(FREQUENT_MARKERS | {"admission": {"bytes_per_second": MIB}})
    return server, lambda: server.reload({"admission": None})


@pytest.mark.parametrize(("store_name", "is_resumable"), [("xrootd", False), ("sftp", True)])
def test_upload_to_tls_or_ssh_store_completes_after_node_is_killed(
    throttled_endpoint, start_endpoint, stores, name, store_name, is_resumable
):
    source, remove_rate_limit = throttled_endpoint
    gateway = start_endpoint(FREQUENT_MARKERS | {"export": [build_export("/", stores[store_name])]})
    expected = compute_fingerprint(write_random_file(source.root / "file", FILE_BYTES))
    is_ready_to_kill = re.compile(MARKER if is_resumable else r"Bytes Transferred: \d{7}").search

    commands = copy_with_node_crash(
        gateway, source.url("file"), gateway.url(name), is_ready_to_kill, remove_rate_limit
    )

    assert commands.count("\nSTOR ") > 1
    assert bool(re.search(r"^REST \d+-\d+", commands, re.MULTILINE)) == is_resumable
    assert compute_fingerprint(stores[store_name].read_file(name)) == expected


@pytest.mark.parametrize("store_name", ["xrootd", "sftp"])
def test_download_from_tls_or_ssh_store_resumes_after_node_is_killed(
    throttled_endpoint, start_endpoint, stores, name, store_name
):
    destination, remove_rate_limit = throttled_endpoint
    gateway = start_endpoint({"export": [build_export("/", stores[store_name])]})
    stores[store_name].write_file(name, content := os.urandom(FILE_BYTES))
    is_ready_to_kill = re.compile(MARKER).search

    commands = copy_with_node_crash(
        gateway, gateway.url(name), destination.url("file"), is_ready_to_kill, remove_rate_limit
    )

    assert re.search(r"^REST \d+-\d+", commands, re.MULTILINE)
    assert compute_fingerprint((destination.root / "file").read_bytes()) == compute_fingerprint(content)


@pytest.mark.parametrize(
    ("store_name", "invalid_options", "cause"),
    [
        ("minio", {"secret_key": "a-wrong-secret"}, "rejects the export's secret key"),
        ("minio", {"bucket": "missing"}, "no bucket"),
        ("apache", {"url": f"http://127.0.0.1:{allocate_port()}", "attempts": 1}, "cannot connect"),
    ],
    ids=["wrong key", "missing bucket", "store down"],
)
def test_check_reports_cause_of_store_error(tmp_path, pki, stores, store_name, invalid_options, cause):
    stopped_endpoint = Endpoint(
        tmp_path,
        pki,
        {"export": [build_export("/", stores[store_name], stores[store_name].options | invalid_options)]},
    )

    result = run_program(GFTPD, "check", "--config", stopped_endpoint.config_file, check=False)

    assert result.returncode != 0
    assert cause in result.stdout + result.stderr
    assert "a-wrong-secret" not in result.stdout + result.stderr
