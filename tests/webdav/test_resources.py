"""Descriptors, threads and storage reads that HTTPS clients consume."""

import os
import resource
import socket
from contextlib import ExitStack

import psutil
import pytest

from tests.support.files import compute_fingerprint, snapshot_directory, write_random_file
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS, wait_until
from tests.webdav.client import Dav

ONE_NODE = {"https": {}, "nodes": {"local": 1}}
SLOW_READ_PLUGIN = """
import time
from dsi_plugins.posix.plugin import Posix
from gftpd.dsi import Source

class SlowSource(Source):
    def __init__(self, source):
        self.size, self.version, self._source = source.size, source.version, source

    def read(self, offset, length):
        for _ in range(length // 4096):
            time.sleep(0.01)
            yield bytes(4096)

    def close(self):
        self._source.close()

class SlowPosix(Posix):
    def send(self, path):
        return SlowSource(super().send(path))
"""
THREAD_LIMIT_PLUGIN = """
import os, threading
from dsi_plugins.posix.plugin import Posix

start_thread = threading.Thread.start

def start_unless_limited(thread):
    if os.path.exists(os.environ["THREAD_LIMIT_FILE"]):
        raise RuntimeError("can't start new thread")
    start_thread(thread)

threading.Thread.start = start_unless_limited
"""


def is_file_open(server, path):
    return any(
        file.path == str(path) for pid in server.node_pids() for file in psutil.Process(pid).open_files()
    )


@pytest.mark.parametrize(
    ("method", "header"),
    [("HEAD", "Want-Digest: md5"), ("GET", "Want-Digest: adler32"), ("COPY", "Destination: /copy")],
)
def test_client_disconnect_stops_reading_of_large_file(start_endpoint, tmp_path, method, header):
    (tmp_path / "slow.py").write_text(SLOW_READ_PLUGIN)
    root = tmp_path / "root"
    write_random_file(root / "f", 0)
    os.truncate(root / "f", 1 << 28)
    export = {"path": "/", "dsi": "slow:SlowPosix", "read": ["*"], "write": ["*"], "options": {"root": root}}
    server = start_endpoint(ONE_NODE | {"export": [export]}, env={"PYTHONPATH": tmp_path})
    sock = Dav(server).send_raw(f"{method} /f HTTP/1.1\r\nHost: h\r\n{header}\r\n\r\n")
    wait_until(lambda: is_file_open(server, root / "f"), "opening of the file")

    sock.close()

    wait_until(lambda: not is_file_open(server, root / "f"), "closing of the file")


def test_client_is_served_while_idle_connections_exceed_descriptor_limit(start_endpoint):
    server = start_endpoint(ONE_NODE)
    resource.prlimit(server.node_pids()[0], resource.RLIMIT_NOFILE, (256, 256))
    with ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.https_port)))

        response = Dav(server)("PUT", "f", b"content")

    assert response.status == 201
    assert snapshot_directory(server.root) == {"f": compute_fingerprint(b"content")}
    assert not server.get_log_records("network")


def test_thread_start_failure_closes_only_that_connection(start_endpoint, tmp_path):
    (tmp_path / "thread_limit.py").write_text(THREAD_LIMIT_PLUGIN)
    export = {"path": "/", "dsi": "thread_limit:Posix", "read": ["*"], "options": {"root": tmp_path}}
    env = {"PYTHONPATH": tmp_path, "THREAD_LIMIT_FILE": tmp_path / "limit"}
    server = start_endpoint(ONE_NODE | {"export": [export]}, env=env)
    connected_client = Dav(server)
    assert connected_client("HEAD", "missing", Authorization="Bearer invalid").status == 401  # starts the log
    (tmp_path / "limit").touch()
    with ExitStack() as stack:
        for _ in range(20):  # each incomplete handshake occupies a thread, until no pooled thread is left
            sock = socket.create_connection(("127.0.0.1", server.https_port), DEFAULT_TIMEOUT_SECONDS)
            stack.enter_context(sock).sendall(b"\x16")
        record = server.wait_for_record("network")
        (tmp_path / "limit").unlink()

    responses = [client("HEAD") for client in (Dav(server), connected_client)]

    assert "cannot start a thread" in record["error"]
    assert [response.status for response in responses] == [200, 200]


def test_idle_connections_hold_no_threads(https_endpoint):
    clients = [Dav(https_endpoint) for _ in range(60)]
    nodes = [psutil.Process(pid) for pid in https_endpoint.node_pids()]

    first_statuses = {client("HEAD").status for client in clients}
    wait_until(lambda: sum(node.num_threads() for node in nodes) < 30, "exit of the worker threads")
    second_statuses = {client("HEAD").status for client in clients}

    assert first_statuses == second_statuses == {200}


def pipeline_put_behind_get(server, upload):
    get = f"GET {server.path('download')} HTTP/1.1\r\nHost: h\r\n\r\n"
    put = f"PUT {server.path('upload')} HTTP/1.0\r\nContent-Length: {len(upload)}\r\n\r\n"
    return Dav(server).send_raw((get + put).encode() + upload).makefile("rb").read()


def test_large_put_pipelined_behind_unread_get_completes(https_endpoint):
    download, upload = write_random_file(https_endpoint.root / "download", 20_000_000), os.urandom(20_000_000)

    output = pipeline_put_behind_get(https_endpoint, upload)

    body = output.partition(b"\r\n\r\n")[2]
    assert compute_fingerprint(body[: len(download)]) == compute_fingerprint(download)
    assert body[len(download) :].startswith(b"HTTP/1.1 201")
    assert snapshot_directory(https_endpoint.root)["upload"] == compute_fingerprint(upload)


def test_pipelined_data_beyond_spill_limit_fails_with_cause(start_endpoint):
    server = start_endpoint(ONE_NODE | {"limits": {"spill_bytes": 1 << 20}})
    write_random_file(server.root / "download", 20_000_000)

    with pytest.raises(OSError, match=r"reset|EOF|pipe"):
        pipeline_put_behind_get(server, bytes(40_000_000))

    assert "limits.spill_bytes" in server.wait_for_record("transfer", result="failed")["error"]
    assert os.listdir(server.root) == ["download"]
