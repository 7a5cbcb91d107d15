"""Copies through the Python API, between all combinations of local files, gftpd and the Globus server."""

import array
import errno
import hashlib
import os
import socket
import threading
import time
import zlib
from unittest.mock import Mock

import pytest

from gftpd.client import Client, Copied, CopyOptions, Failed, Progress, Retrying, channels
from gftpd.client.control import ControlChannel
from gftpd.client.copy import operation
from gftpd.client.copy.gridftp_transfer import _BatchTransfer
from gftpd.client.copy.scheduler import CopyScheduler
from gftpd.client.file_task import LARGE_FILE_BYTES, FileTask
from gftpd.net.channel import ActiveChannel
from gftpd.net.connection import Connection, StallTimeoutError
from gftpd.runtime.job import Job
from gftpd.wire.addresses import Address
from tests.client.corruption import corrupt_sent_data
from tests.support.endpoint import Endpoint
from tests.support.files import compute_fingerprint, snapshot_directory, write_random_file
from tests.support.globus import Globus
from tests.support.processes import allocate_port

STORAGE_PAIRS = (
    "local-local local-endpoint endpoint-local local-globus globus-local endpoint-globus globus-endpoint"
)
RECURSIVE = CopyOptions(recursive=True)


@pytest.fixture(params=STORAGE_PAIRS.split())
def pair(request):
    return [request.getfixturevalue(name).create_subdirectory() for name in request.param.split("-")]


def create_tree(root):
    for name, size in {"empty": 0, "a b": 9, "é%41?": 70_000, "d/e/f": 3_000_000, "d/g": 4096}.items():
        write_random_file(root / name, size)
    (root / "empty_directory").mkdir()


def test_recursive_copy_is_complete_and_sync_copies_only_changed_files(client, pair):
    source, destination = pair
    create_tree(source.root)
    summary = client.copy(source.url(), destination.url("new/top"), RECURSIVE)
    assert summary.copied == 5
    assert (destination.root / "new/top/empty_directory").is_dir()
    assert snapshot_directory(destination.root / "new/top") == snapshot_directory(source.root)

    write_random_file(source.root / "d/g", 4096)
    summary = client.copy(source.url(), destination.url("new/top"), CopyOptions(recursive=True, sync=True))
    assert (summary.copied, summary.skipped) == (1, 4)
    assert snapshot_directory(destination.root / "new/top") == snapshot_directory(source.root)


def test_encrypted_byte_range_replaces_longer_file(pki, pair):
    source, destination = pair
    expected_content, events = write_random_file(source.root / "f", 3_000_000)[1000:2_501_000], []
    write_random_file(destination.root / "f", 2_900_000)
    options = CopyOptions(offset=1000, length=2_500_000, checksum="md5")
    with Client(proxy=pki.proxy(), ca_dir=pki.ca_dir, encrypt=True) as client:
        client.copy(source.url("f"), destination.url(), options, events.append)
    assert snapshot_directory(destination.root) == {"f": compute_fingerprint(expected_content)}
    assert [event.checksum for event in events if isinstance(event, Copied)] == [
        f"md5:{hashlib.md5(expected_content).hexdigest()}"
    ]


@pytest.mark.parametrize("server_type", ["endpoint", "striped_globus"])
def test_striped_upload_third_party_copy_and_download(client, local, request, server_type):
    server, striped = request.getfixturevalue(server_type), CopyOptions(striped=True, streams=2, retries=0)
    content = write_random_file(local.root / "a", 9_000_000)
    client.copy(local.url("a"), server.url("b"), striped)
    client.copy(server.url("b"), server.url("c"), striped)
    client.copy(server.url("c"), local.url("d"), striped)
    assert compute_fingerprint((local.root / "d").read_bytes()) == compute_fingerprint(content)


@pytest.mark.parametrize("is_blackholed", [False, True])
def test_download_falls_back_to_passive_mode(pki, server, local, monkeypatch, request, is_blackholed):
    requests, original, port = [], channels.request_active_mode, allocate_port()
    if is_blackholed:
        request.addfinalizer(socket.create_server(("127.0.0.1", port)).close)

    def request_unreachable_address(session, _addresses, streams):
        requests.append(streams)
        original(session, [Address("127.0.0.1", port)], streams)

    monkeypatch.setattr(channels, "request_active_mode", request_unreachable_address)
    create_tree(server.root)
    with Client(proxy=pki.proxy(), ca_dir=pki.ca_dir) as client:
        client.copy(server.url(), local.url(), CopyOptions(recursive=True, retries=0))
    assert len(requests) == 1
    assert snapshot_directory(local.root) == snapshot_directory(server.root)


def test_failed_file_does_not_affect_other_files(client, pair):
    source, destination = pair
    for name in "abcde":
        write_random_file(source.root / name, 100)
    (destination.root / "c").mkdir()
    events = []
    with pytest.raises(IsADirectoryError):
        client.copy(source.url(), destination.url(), RECURSIVE, events.append)
    assert [event.source[-2:] for event in events if isinstance(event, Failed)] == ["/c"]
    assert snapshot_directory(destination.root) == {
        name: value for name, value in snapshot_directory(source.root).items() if name != "c"
    }


def test_link_loop_and_link_out_of_destination_fail(client, endpoint, local, tmp_path):
    write_random_file(endpoint.root / "out", 10)
    (endpoint.root / "loop").symlink_to(".")
    (local.root / "out").symlink_to(tmp_path / "outside")
    events = []
    with pytest.raises(OSError):
        client.copy(endpoint.url(), local.url(), RECURSIVE, events.append)
    assert {event.error.errno for event in events if isinstance(event, Failed)} == {errno.ELOOP, errno.EACCES}
    exists = (tmp_path / "outside").exists()
    assert not exists


@pytest.mark.parametrize("size", [20_000, LARGE_FILE_BYTES + 1])
@pytest.mark.parametrize("checksum", ["adler32", "md5"])
def test_corrupted_upload_fails_and_keeps_old_file(client, server, local, monkeypatch, size, checksum):
    (local.root / "f").write_bytes(bytes(size - 100) + b"precious".ljust(100))
    old = write_random_file(server.root / "f", 10)
    corrupt_sent_data(monkeypatch, b"precious", b"worthles")
    with pytest.raises(OSError) as raised:
        client.copy(local.url("f"), server.url("f"), CopyOptions(retries=1, checksum=checksum))
    assert raised.value.errno == errno.EBADMSG
    assert snapshot_directory(server.root) == {"f": compute_fingerprint(old)}


def test_third_party_copy_survives_source_restart(client, start_endpoint, globus):
    source = start_endpoint({"admission": {"bytes_per_second": 8_000_000}, "nodes": {"local": 1}})
    write_random_file(source.root / "f", LARGE_FILE_BYTES + 1)
    events = []

    def on_event(event):
        if isinstance(event, Progress) and event.done and "admission" in source.settings:
            source.kill()
            source.update_config({"admission": None})
            source.start()
        events.append(event)

    client.copy(source.url("f"), globus.url("f"), CopyOptions(retries=20), on_event)
    assert any(isinstance(event, Retrying) for event in events)
    assert snapshot_directory(globus.root) == snapshot_directory(source.root)


@pytest.fixture(scope="module")
def marker_endpoint(tmp_path_factory, pki):
    """A gftpd with two nodes that sends a restart marker after each MiB."""
    settings = {"staging": {"marker_bytes": 1 << 20}, "nodes": {"local": 2}}
    with Endpoint(tmp_path_factory.mktemp("markers"), pki, settings) as server:
        yield server


class StopCopy(Exception):
    pass


def interrupt_copy(client, source, destination, monkeypatch, **options):
    """Start a copy, block its data threads at 24 MiB, and cancel it once a range is confirmed."""

    def add_progress(job, count, original=Job.add_progress):
        original(job, count)
        while job.bytes_transferred > LARGE_FILE_BYTES * 0.75 and job in get_attempt_jobs():
            job.raise_if_failed()
            time.sleep(0.01)

    def get_attempt_jobs():
        return [task.attempt_job for task in tasks]

    def on_event(event):
        if isinstance(event, Progress) and tasks[0].get_confirmed_ranges().total:
            raise StopCopy

    tasks, plan = [], operation.plan_file
    with monkeypatch.context() as patch, pytest.raises(StopCopy):
        patch.setattr(Job, "add_progress", add_progress)
        patch.setattr(operation, "plan_file", lambda *arguments: tasks.append(plan(*arguments)) or tasks[0])
        client.copy(source, destination, CopyOptions(**options), on_event)


@pytest.mark.parametrize("changed", [False, True])
@pytest.mark.parametrize("direction", ["up", "down"])
def test_resume_never_mixes_two_versions(
    client, marker_endpoint, globus, local, monkeypatch, direction, changed
):
    source, destination = (
        (local, marker_endpoint.create_subdirectory()) if direction == "up" else (globus, local)
    )
    write_random_file(source.root / "f", LARGE_FILE_BYTES + 5000)
    interrupt_copy(client, source.url("f"), destination.url("f"), monkeypatch)
    exists = (destination.root / "f").exists()
    assert not exists
    if changed:  # same size and mtime
        before = (source.root / "f").stat()
        write_random_file(source.root / "f", before.st_size)
        os.utime(source.root / "f", ns=(before.st_atime_ns, before.st_mtime_ns))

    events = []
    client.copy(source.url("f"), destination.url("f"), CopyOptions(checksum=None), events.append)
    assert snapshot_directory(destination.root) == snapshot_directory(source.root)
    assert [bool(event.resumed) for event in events if isinstance(event, Copied)] == [not changed]
    assert any(isinstance(event, Retrying) for event in events) == changed


def test_anonymous_ftp_upload_third_party_copy_and_download(client, start_endpoint, local):
    export = {"path": "/", "dsi": "posix", "read": ["anonymous"], "write": ["anonymous"]}
    server = start_endpoint({"export": [export | {"options": {"root": local.create_subdirectory().root}}]})
    content = write_random_file(local.root / "a", 2_000_000)
    client.copy(local.url("a"), server.url("b", scheme="ftp"))
    client.copy(server.url("b", scheme="ftp"), server.url("c", scheme="ftp"))
    client.copy(server.url("c", scheme="ftp"), local.url("d"))
    assert compute_fingerprint((local.root / "d").read_bytes()) == compute_fingerprint(content)


def test_read_and_checksum_of_byte_range(client, server):
    content = write_random_file(server.root / "f", 5000)
    data = client.read(server.url("f"), 4000, 9999)
    assert data == content[4000:]
    checksum = client.checksum(server.url("f"), offset=10, length=20)
    assert checksum == f"{zlib.adler32(content[10:30]):08x}"


@pytest.mark.parametrize("server_type", ["gftpd", "globus"])
def test_all_transfer_types_over_ipv6(client, start_endpoint, pki, local, tmp_path, request, server_type):
    if server_type == "gftpd":
        server = start_endpoint({"gridftp": {"listen": f"[::1]:{allocate_port()}"}})
    else:
        server = Globus(tmp_path / "globus", pki, host="[::1]").__enter__()
        request.addfinalizer(server.__exit__)
    content = write_random_file(local.root / "a", 3_000_000)
    assert "[::1]" in server.url()
    for streams in (1, 2):
        options = CopyOptions(streams=streams, retries=0)
        client.copy(local.url("a"), server.url(f"b{streams}"), options)
        client.copy(server.url(f"b{streams}"), server.url(f"c{streams}"), options)
        client.copy(server.url(f"c{streams}"), local.url(f"d{streams}"), options)
        assert compute_fingerprint((local.root / f"d{streams}").read_bytes()) == compute_fingerprint(content)
    assert not client._storages._session_pool.passive_only_servers
    assert [entry.name for entry in client.listdir(server.url())] == ["b1", "b2", "c1", "c2"]


@pytest.mark.parametrize(
    ("latency_threshold", "requested_count", "expected_count"), [(60, None, 1), (0, None, 4), (60, 3, 3)]
)
def test_stream_count_depends_on_latency(
    client, endpoint, local, monkeypatch, latency_threshold, requested_count, expected_count
):
    def open_streams(channel, job, count, real=ActiveChannel.open_streams):
        counts.append(count)
        return real(channel, job, count)

    counts = []
    monkeypatch.setattr("gftpd.net.connection._LOCAL_RTT_SECONDS", latency_threshold)
    monkeypatch.setattr(ActiveChannel, "open_streams", open_streams)
    write_random_file(local.root / "f", 5_000_000)
    client.copy(local.url("f"), endpoint.url("f"), CopyOptions(streams=requested_count))
    assert counts == [expected_count]


def test_checksum_of_large_local_byte_range(client, local):
    content = write_random_file(local.root / "f", LARGE_FILE_BYTES + 9_000_001)
    checksum = client.checksum(local.url("f"), offset=77)
    assert checksum == f"{zlib.adler32(content[77:]):08x}"


@pytest.mark.parametrize("streams", [1, 4])
def test_byte_range_download_resumes(client, server, local, monkeypatch, streams):
    expected_content, events = write_random_file(server.root / "f", LARGE_FILE_BYTES + 5000)[1000:], []
    interrupt_copy(client, server.url("f"), local.url("f"), monkeypatch, offset=1000, streams=streams)
    client.copy(server.url("f"), local.url("f"), CopyOptions(offset=1000, streams=streams), events.append)
    assert snapshot_directory(local.root) == {"f": compute_fingerprint(expected_content)}
    assert [bool(event.resumed) for event in events if isinstance(event, Copied)] == [True]


@pytest.mark.parametrize("streams", [1, 2])
def test_large_download_uses_first_session_and_requests_checksum_meanwhile(
    storage_options, endpoint, local, monkeypatch, streams
):
    source = endpoint.create_subdirectory()
    write_random_file(source.root / "file", LARGE_FILE_BYTES + 1)
    channels_by_verb, checksum_requested = {}, threading.Event()
    send, add_progress, download_files = ControlChannel.send, Job.add_progress, _BatchTransfer.download_files

    def download_after_delay(*arguments):
        checksum_requested.wait(0.2)  # lets a premature checksum request take the idle session
        download_files(*arguments)

    def record_and_send(control, commands):
        commands = list(commands)
        for command in commands:
            channels_by_verb.setdefault(command.split()[0], control)
        send(control, commands)
        if "CKSM" in channels_by_verb:
            checksum_requested.set()

    def add_progress_after_checksum_request(job, byte_count):
        assert checksum_requested.wait(30)
        add_progress(job, byte_count)

    monkeypatch.setattr(_BatchTransfer, "download_files", download_after_delay)
    monkeypatch.setattr(ControlChannel, "send", record_and_send)
    monkeypatch.setattr(Job, "add_progress", add_progress_after_checksum_request)

    with Client(**storage_options) as client:
        client.copy(source.url("file"), local.url("file"), CopyOptions(streams=streams))

    assert channels_by_verb["RETR"] is channels_by_verb["USER"]
    assert channels_by_verb["CKSM"] is not channels_by_verb["USER"]
    assert snapshot_directory(local.root) == snapshot_directory(source.root)


def test_dangling_link_fails_and_other_files_are_copied(client, endpoint, local):
    write_random_file(local.root / "f", 10)
    (local.root / "lost").symlink_to("unmounted/data")
    with pytest.raises(FileNotFoundError, match="lost: the link cannot be followed"):
        client.copy(local.url(), endpoint.url(), RECURSIVE)
    assert snapshot_directory(endpoint.root) == snapshot_directory(local.root)


def test_proc_file_with_zero_size_is_rejected(client, endpoint):
    with pytest.raises(OSError, match="no size"):
        client.copy("/proc/version", endpoint.url())
    assert snapshot_directory(endpoint.root) == {}


@pytest.mark.parametrize("fault", ["closed data ports", "silent logins"])
def test_fatal_error_stops_copy(storage_options, endpoint, local, monkeypatch, fault):
    def run_batch(copy, batch, real=CopyScheduler._run_batch):
        if fault == "closed data ports":
            monkeypatch.setattr(
                channels, "parse_addresses", lambda *_: [Address("127.0.0.1", allocate_port())]
            )
        else:
            monkeypatch.setattr(
                ControlChannel, "receive_reply", Mock(side_effect=StallTimeoutError("the peer was inactive"))
            )
        real(copy, batch)

    for name in "abcdef":
        write_random_file(local.root / name, 10)
    monkeypatch.setattr(CopyScheduler, "_run_batch", run_batch)
    events = []
    with Client(**storage_options) as client, pytest.raises(OSError, match=r"firewall|cannot log in"):
        client.copy(local.url(), endpoint.url(), CopyOptions(recursive=True, retries=0), events.append)
    assert sum(isinstance(event, Failed) for event in events) == 1


@pytest.mark.parametrize("size", [0, 1000, LARGE_FILE_BYTES + 4])
def test_write_accepts_any_buffer(client, server, size):
    content = os.urandom(size)
    client.write(server.url("f"), array.array("I", content))
    assert snapshot_directory(server.root) == {"f": compute_fingerprint(content)}


def test_corrupted_resumed_upload_keeps_old_file(client, marker_endpoint, local, monkeypatch):
    def send_corrupted(connection, data, more=False, send=Connection.send):
        send(connection, bytes(data).replace(b"precious", b"worthles"), more)

    server = marker_endpoint.create_subdirectory()
    (local.root / "f").write_bytes(bytes(LARGE_FILE_BYTES) + b"precious".ljust(100))
    old = write_random_file(server.root / "f", 10)
    interrupt_copy(client, local.url("f"), server.url("f"), monkeypatch)
    monkeypatch.setattr(Connection, "send", send_corrupted)
    with pytest.raises(OSError) as raised:
        client.copy(local.url("f"), server.url("f"), CopyOptions(retries=1))
    assert raised.value.errno == errno.EBADMSG
    assert (server.root / "f").read_bytes() == old


@pytest.mark.parametrize("striped", [False, True])
def test_upload_resumes_after_lost_restart_markers(client, marker_endpoint, local, monkeypatch, striped):
    def confirm_first_mib(task, start, end, confirm_range=FileTask.confirm_range):
        confirm_range(task, start, min(end, 1 << 20))

    server, events = marker_endpoint.create_subdirectory(), []
    write_random_file(local.root / "f", 2 * LARGE_FILE_BYTES)
    with monkeypatch.context() as patch:
        patch.setattr(FileTask, "confirm_range", confirm_first_mib)
        interrupt_copy(client, local.url("f"), server.url("f"), monkeypatch, striped=striped)
    client.copy(local.url("f"), server.url("f"), CopyOptions(striped=striped), events.append)
    assert [event for event in events if isinstance(event, Retrying)] == []
    assert [bool(event.resumed) for event in events if isinstance(event, Copied)] == [True]
    assert compute_fingerprint((server.root / "f").read_bytes()) == compute_fingerprint(
        (local.root / "f").read_bytes()
    )
