"""Reading open files: content, version checks and the number of transfers."""

import errno
import os
import pickle
import random
import sys

import fsspec
import h5py
import numpy
import pytest

from gftpd.client import remote_file, session_transfer
from gftpd.net.connection import Connection
from tests.support.files import compute_fingerprint, write_random_file
from tests.support.processes import run_program, wait_until

MIB = 1 << 20
SIZE = 60 * MIB + 13


@pytest.fixture
def open_url(storage_options):
    def open_url(url, **options):
        fs, path = fsspec.url_to_fs(url, **storage_options)
        return fs.open(path, **options)

    return open_url


@pytest.mark.parametrize("step", [100_003, 8 * MIB])
def test_sequential_read_uses_few_transfers(endpoint, open_url, step):
    content = write_random_file(endpoint.root / "f", SIZE)
    with open_url(endpoint.url("f")) as file:
        data = b"".join(iter(lambda: file.read(step), b""))
    assert compute_fingerprint(data) == compute_fingerprint(content)

    def get_complete_records():
        records = endpoint.get_log_records("transfer", path=endpoint.path("f"))
        return sum(record["bytes"] for record in records) == SIZE and records

    records = wait_until(get_complete_records, "the log to account for every byte once")
    assert len(records) <= 4


def test_small_read_transfers_under_one_mib(endpoint, open_url):
    content = write_random_file(endpoint.root / "f", SIZE)
    with open_url(endpoint.url("f")) as file:
        file.seek(20 * MIB)
        data = file.read(10)
        assert data == content[20 * MIB :][:10]
    assert endpoint.wait_for_record("transfer", path=endpoint.path("f"))["bytes"] < MIB


@pytest.mark.parametrize("options", [{}, {"block_size": 70_000}, {"cache_type": "blockcache"}])
def test_random_seeks_and_reads_match_local_file(server, open_url, options):
    write_random_file(server.root / "f", SIZE)
    rng = random.Random(1)
    with (
        open_url(server.url("f"), **options) as remote_stream,
        (server.root / "f").open("rb") as local_stream,
    ):
        for _ in range(120):
            if rng.random() < 0.15:
                offset = rng.choice(
                    [rng.randrange(SIZE + 9), max(local_stream.tell() + rng.randint(-99, 9999), 0)]
                )
                position = remote_stream.seek(offset)
                assert position == local_stream.seek(offset)
            method = rng.choice(["read", "read", "readline"])
            size = rng.choice([0, 1, 300, 700_001, 3 * MIB, 6 * MIB])
            data = getattr(remote_stream, method)(size)
            assert compute_fingerprint(data) == compute_fingerprint(getattr(local_stream, method)(size))
            assert remote_stream.tell() == local_stream.tell()


def test_readline_spans_blocks(endpoint, open_url):
    lines = [b"x" * length + b"\n" for length in (0, 5, 2500, 997, 0)] + [b"no end"]
    (endpoint.root / "f").write_bytes(b"".join(lines))
    with open_url(endpoint.url("f"), block_size=1000) as file:
        actual_lines = list(file)
    assert actual_lines == lines


def test_h5py_reads_slice(server, open_url):
    numbers = numpy.arange(2_000_000).reshape(2000, 1000)
    with h5py.File(server.root / "f.h5", "w") as store:
        store.create_dataset("numbers", data=numbers, chunks=(100, 100))
    with open_url(server.url("f.h5")) as file, h5py.File(file) as store:
        selection = store["numbers"][::300, 450:550]
    assert (selection == numbers[::300, 450:550]).all()


@pytest.mark.parametrize("bytes_read_first", [10, 20 * MIB], ids=["ranges", "streaming"])
@pytest.mark.parametrize("change", ["in place", "replaced", "removed"])
def test_read_never_returns_bytes_of_another_version(server, open_url, bytes_read_first, change):
    path = server.root / "f"
    path.write_bytes(b"a" * SIZE)
    os.utime(path, (0, 0))
    with open_url(server.url("f")) as file:
        while file.tell() < bytes_read_first:
            file.read(min(bytes_read_first, MIB))
        if change != "in place":
            path.unlink()
        if change != "removed":
            with open(os.open(path, os.O_WRONLY | os.O_CREAT), "wb") as writer:
                writer.write(b"b" * SIZE)
        with pytest.raises(OSError) as raised:
            while data := file.read(MIB):
                assert data.count(b"b") == 0
    assert raised.value.errno in ((errno.ENOENT, errno.ESTALE) if change == "removed" else (errno.ESTALE,))


def test_read_continues_after_stream_idle_timeout(endpoint, open_url, monkeypatch):
    monkeypatch.setattr(remote_file, "_IDLE_TIMEOUT_SECONDS", 0.5)
    content = write_random_file(endpoint.root / "f", SIZE)
    with open_url(endpoint.url("f")) as file:
        head = file.read(5 * MIB) + file.read(5 * MIB)
        endpoint.wait_for_records(2, "transfer", path=endpoint.path("f"))
        data = file.read()
        assert compute_fingerprint(head + data) == compute_fingerprint(content)


def test_close_aborts_transfer(endpoint, open_url, monkeypatch):
    monkeypatch.setattr(remote_file, "_IDLE_TIMEOUT_SECONDS", 3600)
    write_random_file(endpoint.root / "f", SIZE)
    with open_url(endpoint.url("f")) as file:
        file.read(5 * MIB)
        file.read(5 * MIB)
    assert endpoint.wait_for_records(2, "transfer", path=endpoint.path("f"))[1]["bytes"] < SIZE - 5 * MIB


def test_pickled_file_keeps_position(endpoint, open_url):
    content = write_random_file(endpoint.root / "f", 1000)
    with open_url(endpoint.url("f")) as file:
        file.read(10)
        with pickle.loads(pickle.dumps(file)) as restored_file:
            data = restored_file.read()
            assert data == content[10:]


def test_open_directory_raises_eisdir(server, open_url):
    with pytest.raises(IsADirectoryError):
        open_url(server.url())


def test_read_of_replaced_file_returns_new_version(client, server, monkeypatch):
    def open_and_replace(*arguments, **options):
        file = open_file(*arguments, **options)
        if file.entry.size == 3:
            (server.root / "f").write_bytes(b"longer")
        return file

    (server.root / "f").write_bytes(b"old")
    open_file = client.open
    monkeypatch.setattr(client, "open", open_and_replace)
    data = client.read(server.url("f"))
    assert data == b"longer"


def test_same_size_rewrite_within_one_second_raises_estale(endpoint, open_url):
    path = endpoint.root / "f"
    write_random_file(path, 3 << 20)
    os.utime(path, ns=(0, 1))
    with open_url(endpoint.url("f"), block_size=1000) as file:
        file.read(10)
        write_random_file(path, 3 << 20)
        os.utime(path, ns=(0, 2))
        file.seek(2 << 20)
        with pytest.raises(OSError) as raised:
            file.read(10)
    assert raised.value.errno == errno.ESTALE


@pytest.mark.parametrize("bytes_read_first", [0, 20 * MIB], ids=["ranges", "streaming"])
def test_early_eof_is_not_reported_as_estale(server, open_url, monkeypatch, bytes_read_first):
    content = write_random_file(server.root / "f", SIZE)
    with open_url(server.url("f")) as file:
        while file.tell() < bytes_read_first:
            file.read(MIB)
        with monkeypatch.context() as patch, pytest.raises(ConnectionAbortedError):
            patch.setattr(session_transfer, "_FINAL_REPLY_TIMEOUT_SECONDS", 0)
            patch.setattr(Connection, "receive_into", lambda *_: 0)
            file.read()
        data = file.read()
        assert compute_fingerprint(data) == compute_fingerprint(content[bytes_read_first:])


@pytest.mark.parametrize("offset", [MIB - 5, 4 * MIB])
def test_read_beyond_truncated_end_raises_estale(server, open_url, offset):
    write_random_file(server.root / "f", 6 * MIB)
    with open_url(server.url("f")) as file, pytest.raises(OSError) as raised:
        os.truncate(server.root / "f", MIB)
        file.seek(offset)
        file.read(10)
    assert raised.value.errno == errno.ESTALE


def test_buffer_of_failed_read_is_collected_without_warning():
    script = """
import gc, types
from gftpd.client.remote_file import _receive_exactly

def read():
    try:
        _receive_exactly(types.SimpleNamespace(check_cancelled=int, receive_into=lambda buffer: 1 / 0), 10)
    except ZeroDivisionError as error:
        kept = error

read()
gc.collect()
"""
    result = run_program(sys.executable, "-X", "dev", "-c", script)  # Python 3.13 warns even without -X dev
    assert result.stderr == ""
