"""Copies between every kind of storage, with the bytes compared."""

import errno
import hashlib
import os
from collections import Counter
from functools import partial
from unittest.mock import Mock

import pytest

from dsi_plugins.http_connection import HttpConnection
from gftpd.client import Copied, CopyOptions, Failed, Planned, Progress, Retrying
from gftpd.client.storage.local import LocalStorage
from tests.client.stores import write_files
from tests.support.files import compute_fingerprint

REMOTE_KINDS = ["gsiftp", "globus", "davs", "xrootd", "apache", "s3"]
TREE = {"empty": 0, "a b+é#": 4000, "d/medium": 300_000, "d/e/streamed": 2_100_000}
RECURSIVE = CopyOptions(recursive=True, retries=0)
PAIRS = [
    *(("local", kind) for kind in ("davs", "xrootd", "apache", "s3")),
    *((kind, "local") for kind in ("davs", "xrootd", "apache", "s3")),
    *(("davs", "gsiftp"), ("xrootd", "globus"), ("s3", "gsiftp"), ("gsiftp", "davs"), ("globus", "xrootd")),
    *(("globus", "s3"), ("davs", "s3"), ("s3", "s3"), ("s3", "davs"), ("apache", "davs")),
    *(("davs", "davs"), ("davs", "xrootd"), ("xrootd", "davs")),
]


@pytest.mark.parametrize(("source_kind", "destination_kind"), PAIRS)
def test_tree_is_copied_and_sync_sends_only_the_changed_file(
    client, create_store, source_kind, destination_kind
):
    source, destination, events = create_store(source_kind), create_store(destination_kind), []
    expected = write_files(source, TREE)

    client.copy(source.url(), destination.url(), RECURSIVE, events.append)
    first_snapshot = destination.take_snapshot()
    changes = write_files(source, {"d/medium": TREE["d/medium"]})
    summary = client.copy(source.url(), destination.url(), CopyOptions(recursive=True, sync=True, retries=0))

    assert first_snapshot == expected
    assert Counter(type(event) for event in events if not isinstance(event, Progress)) == {Copied: len(TREE)}
    assert events[-1] == Progress(sum(TREE.values()), sum(TREE.values()), len(TREE), len(TREE))
    assert (summary.copied, summary.skipped) == (1, len(TREE) - 1)
    assert destination.take_snapshot() == expected | changes


@pytest.mark.parametrize("kind", ["davs", "xrootd", "apache", "s3"])
def test_byte_ranges_and_checksums_match_the_content(client, create_store, tmp_path, kind):
    store, content, events = create_store(kind), os.urandom(1_500_000), []
    (tmp_path / "f").write_bytes(content)

    client.copy(tmp_path / "f", store.url("f"), CopyOptions(checksum="sha256", offset=10), events.append)
    client.copy(store.url("f"), tmp_path / "range", CopyOptions(offset=5, length=1000))
    client.write(store.url("g"), b"from memory")

    assert [event.checksum for event in events if isinstance(event, Copied)] == [
        f"sha256:{hashlib.sha256(content[10:]).hexdigest()}"
    ]
    assert (tmp_path / "range").read_bytes() == content[15:1015]
    assert client.checksum(store.url("f"), "md5") == hashlib.md5(content[10:]).hexdigest()
    assert client.read(store.url("g"), 5) == b"memory"


@pytest.mark.parametrize("kind", REMOTE_KINDS)
def test_upload_reads_each_source_byte_once_and_gridftp_uses_sendfile(
    client, create_store, monkeypatch, kind
):
    def count_read(read, descriptor, *arguments):
        data = read(descriptor, *arguments)
        if os.path.dirname(os.readlink(f"/proc/self/fd/{descriptor}")) == str(source.root):
            lengths.append(len(data))
        return data

    source, destination, lengths = create_store("local"), create_store(kind), []
    expected = write_files(source, {"small": 1000, "streamed": 6_000_000})
    for name in ("read", "pread"):
        monkeypatch.setattr(os, name, partial(count_read, getattr(os, name)))
    monkeypatch.setattr(os, "sendfile", sendfile := Mock(wraps=os.sendfile))
    monkeypatch.setattr("gftpd.net.connection._LOCAL_RTT_SECONDS", 60)

    client.copy(source.url(), destination.url(), RECURSIVE)

    assert sum(lengths) == 6_001_000
    assert sendfile.called == (kind in ("gsiftp", "globus"))
    assert destination.take_snapshot() == expected


@pytest.mark.parametrize("size", [100, 1_500_000])
@pytest.mark.parametrize("kind", ["davs", "xrootd", "apache", "s3"])
def test_upload_corrupted_in_transit_keeps_old_file(client, create_store, monkeypatch, kind, size):
    def send_corrupted(connection, data, send=HttpConnection._send_now):
        send(connection, bytes(data).replace(b"precious", b"worthles"))

    source, destination = create_store("local"), create_store(kind)
    source.write_file("f", b"precious".ljust(size))
    client.write(destination.url("f"), b"old")
    monkeypatch.setattr(HttpConnection, "_send_now", send_corrupted)

    with pytest.raises(OSError, match=r"corrupted|adler32"):
        client.copy(source.url("f"), destination.url("f"), CopyOptions(retries=0))

    assert destination.take_snapshot() == {"f": compute_fingerprint(b"old")}


@pytest.mark.parametrize("size", [100, 1_500_000])
@pytest.mark.parametrize("kind", ["davs", "xrootd", "apache", "s3"])
def test_download_corrupted_once_is_never_published(client, create_store, monkeypatch, kind, size):
    def receive_corrupted(connection, max_bytes, receive=HttpConnection._receive_bytes):
        data = receive(connection, max_bytes)
        if b"precious" not in data or corruptions:
            return data
        corruptions.append(len(data))
        return data.replace(b"precious", b"worthles")

    source, destination, corruptions = create_store(kind), create_store("local"), []
    source.write_file("f", b"precious".ljust(size))
    monkeypatch.setattr(HttpConnection, "_receive_bytes", receive_corrupted)

    client.copy(source.url("f"), destination.url("f"), CopyOptions(retries=1))

    assert corruptions
    assert destination.take_snapshot() == source.take_snapshot()


@pytest.mark.parametrize("kind", ["local", "gsiftp", "globus", "davs"])
def test_preserve_times_copies_modification_time(client, create_store, kind):
    source, destination = create_store("local"), create_store(kind)
    source.write_file("f", b"data")
    os.utime(source.root / "f", (0, 1_500_000_000))

    client.copy(source.url("f"), destination.url("f"), CopyOptions(preserve_times=True))

    assert int((destination.root / "f").stat().st_mtime) == 1_500_000_000


def test_time_that_cannot_be_set_after_a_retry_fails_the_copy(client, tmp_path, monkeypatch):
    (tmp_path / "f").write_bytes(b"data")
    errors = [OSError(errno.EAGAIN, "injected"), *[OSError(errno.EACCES, "injected")] * 2]
    monkeypatch.setattr(LocalStorage, "set_times", Mock(side_effect=errors))

    with pytest.raises(PermissionError):
        client.copy(tmp_path / "f", tmp_path / "copy", CopyOptions(preserve_times=True))


@pytest.mark.parametrize("kind", ["xrootd", "s3"])
def test_preserve_times_is_rejected_before_any_data_moves(client, create_store, kind):
    source, destination = create_store("local"), create_store(kind)
    source.write_file("f", b"data")

    with pytest.raises(OSError, match="omit --preserve-times"):
        client.copy(source.url("f"), destination.url("f"), CopyOptions(preserve_times=True))

    assert destination.take_snapshot() == {}


@pytest.mark.parametrize("kind", ["local", "gsiftp", "davs"])
def test_dry_run_reports_differing_files_and_creates_nothing(client, create_store, kind):
    source, destination, events = create_store("local"), create_store(kind), []
    for name, content in {"same": b"1", "changed": b"2", "d/new": b"3"}.items():
        source.write_file(name, content)
    for name in ("same", "changed"):
        destination.write_file(name, b"1")
    options = CopyOptions(recursive=True, sync=True, dry_run=True)

    client.copy(source.url(), destination.url(), options, events.append)
    client.copy(source.url(), destination.url("missing"), options)

    assert {os.path.basename(event.source) for event in events if isinstance(event, Planned)} == {
        "changed",
        "new",
    }
    assert {path.name: path.read_bytes() for path in destination.root.iterdir()} == {
        "same": b"1",
        "changed": b"1",
    }


@pytest.mark.parametrize("kind", ["davs", "xrootd", "apache", "s3"])
def test_empty_directories_are_copied(client, create_store, kind):
    source, destination = create_store("local"), create_store(kind)
    source.write_file("a/f", b"data")
    (source.root / "b/empty").mkdir(parents=True)

    client.copy(source.url(), destination.url("new/tree"), RECURSIVE)

    assert client.stat(destination.url("new/tree/b/empty")).is_dir


@pytest.mark.parametrize(
    "kinds", [("local", "davs"), ("local", "xrootd"), ("local", "apache"), ("davs", "davs")], ids="-".join
)
def test_file_onto_directory_fails_and_keeps_its_contents(client, create_store, kinds):
    source, destination = map(create_store, kinds)
    expected = write_files(source, {"a": 10, "x": 10, "z": 10})
    del expected["x"]
    expected |= write_files(destination, {"x/kept": 10})

    with pytest.raises(IsADirectoryError):
        client.copy(source.url(), destination.url(), RECURSIVE)

    assert destination.take_snapshot() == expected


def test_sources_on_several_servers_go_into_one_directory(client, create_store):
    stores, destination, events = (
        [create_store(kind) for kind in ("local", "davs")],
        create_store("gsiftp"),
        [],
    )
    expected = write_files(stores[0], {"a": 10}) | write_files(stores[1], {"d/b": 20})
    sources = [stores[0].url("a"), stores[0].url("missing"), stores[1].url("d")]

    with pytest.raises(FileNotFoundError):
        client.copy(sources, destination.url(), RECURSIVE, events.append)

    assert [event.error.errno for event in events if isinstance(event, Failed | Retrying)] == [errno.ENOENT]
    assert destination.take_snapshot() == expected


def test_two_sources_with_one_name_are_rejected(client, tmp_path):
    with pytest.raises(ValueError, match="2 sources are named 'f'"):
        client.copy([tmp_path / "a/f", tmp_path / "b/f"], tmp_path / "output")
