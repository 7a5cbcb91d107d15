import contextlib
import os
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import fsspec
import msgspec
import paramiko
import psutil
import pytest
from fsspec.implementations.local import LocalFileSystem

from dsi_plugins.fsspec.connections import FileSystemConnection
from dsi_plugins.fsspec.sftp import SftpConnection
from dsi_plugins.fsspec.sftp_protocol import RequestType, SftpSession
from gftpd.dsi import (
    Cancellation,
    Changed,
    Delete,
    Denied,
    Identity,
    Invalid,
    MakeDirectory,
    RemoveDirectory,
    Rename,
    Unavailable,
    Unsupported,
)
from gftpd.dsi.conformance import Conformance
from gftpd.dsi.conformance.driver import Driver, make_random_bytes, read_source
from gftpd.dsi.registry import create_dsi
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS, require_program, wait_until
from tests.support.sshd import Sshd

MEMBERS = {"/top": make_random_bytes(3_000_000), "/a/b/deep": b"deep" * 1000}


class GenericFileSystem(LocalFileSystem):
    """A file system for which the plugin has no specific connection class."""

    protocol = "generic"


class UnversionedFileSystem(GenericFileSystem):
    protocol = "unversioned"

    def info(self, path, **options):
        info = super().info(path, **options)
        return {key: info[key] for key in ("name", "size", "type")}


class ObjectStoreFileSystem(GenericFileSystem):
    """Like an object store, it has a directory only once a file is in it."""

    protocol = "flat"

    def mkdir(self, path, **options):
        pass


for implementation in (GenericFileSystem, UnversionedFileSystem, ObjectStoreFileSystem):
    fsspec.register_implementation(implementation.protocol, implementation, clobber=True)


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    with Sshd(tmp_path_factory.mktemp("sshd")).run_server() as server:
        yield server


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def connect(**options):
            dsi = stack.enter_context(contextlib.closing(create_dsi("fsspec", options)))
            return Driver(dsi.init(Identity("alice")))

        yield connect


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in members.items():
            archive.writestr(name.lstrip("/"), data)
    return path


def write_old_file(path, data, age=0):
    path.write_bytes(data)
    os.utime(path, (1e9 - age, 1e9 - age))


def make_cache_options(url, directory, protocol="simplecache"):
    return {"url": f"{protocol}::{url}", "storage_options": {protocol: {"cache_storage": str(directory)}}}


class TestSftp(Conformance):
    @pytest.fixture(scope="class")
    @staticmethod
    def options(sshd, tmp_path_factory):
        return sshd.get_plugin_options(tmp_path_factory.mktemp("sftp"))

    @pytest.fixture(scope="class")
    @staticmethod
    def dsi(options):
        with contextlib.closing(create_dsi("fsspec", options)) as dsi:
            yield dsi

    @pytest.fixture(autouse=True)
    def skip_the_wait_for_fresh_files(self, monkeypatch):
        """It would add up to a second to each test, and has a test of its own."""
        monkeypatch.setattr(FileSystemConnection, "wait_for_stable_version", lambda *_: None)


class TestGenericStoreWithAtomicRename(Conformance):
    @pytest.fixture
    def dsi(self, connect, root):
        return connect(url=f"generic://{root}", atomic_rename=True).dsi


class TestCacheChain(Conformance):
    """It also covers `file://` without a cache, whose other calls are the same."""

    @pytest.fixture
    def dsi(self, root, tmp_path):
        options = make_cache_options(f"file://{root}", tmp_path / "cache")
        with contextlib.closing(create_dsi("fsspec", options)) as dsi:
            yield dsi
        assert list(root.iterdir()) == []


class TestZip(Conformance):
    @pytest.fixture(scope="class")
    @staticmethod
    def dsi(tmp_path_factory):
        archive = write_zip(tmp_path_factory.mktemp("zip") / "a.zip", MEMBERS)
        with contextlib.closing(create_dsi("fsspec", {"url": f"zip::file://{archive}"})) as dsi:
            yield dsi

    @pytest.fixture
    def samples(self):
        return MEMBERS


@pytest.mark.parametrize("protocol", ["simplecache", "filecache", "blockcache"])
def test_cache_hits_same_version_and_misses_new_version(connect, root, tmp_path, protocol):
    driver = connect(**make_cache_options(f"file://{root}", tmp_path / "cache", protocol))
    write_old_file(root / "f", b"one")
    data = driver.get("/f")
    assert data == b"one"
    write_old_file(root / "f", b"two")  # forges the same version, to show where the bytes come from
    data = driver.get("/f")
    assert data == b"one"
    write_old_file(root / "f", b"two", age=1)
    data = driver.get("/f")
    assert data == b"two"


def test_cache_stores_no_block_of_changed_file(connect, root, tmp_path):
    driver = connect(**make_cache_options(f"file://{root}", tmp_path / "cache"))
    write_old_file(root / "f", b"one")
    with driver.open_source("/f") as source, pytest.raises(Changed):
        (root / "f").write_bytes(b"two")
        read_source(source)
        source.verify()
    write_old_file(root / "f", b"one")
    data = driver.get("/f")
    assert data == b"one"


def test_cache_respects_size_limit_and_keeps_unrelated_files(connect, root, tmp_path):
    cache, data = tmp_path / "cache", make_random_bytes(12 << 20)
    cache.mkdir()
    write_old_file(cache / "notes", b"mine")
    write_old_file(root / "f", data)
    actual_data = connect(**make_cache_options(f"file://{root}", cache), cache_size=4 << 20).get("/f")
    assert actual_data == data
    assert 2 << 20 < sum(file.stat().st_blocks * 512 for file in cache.iterdir()) <= 5 << 20
    exists = (cache / "notes").exists()
    assert exists


def test_unusable_cache_directory_does_not_fail_download(connect, root):
    write_old_file(root / "f", b"data")
    actual_data = connect(**make_cache_options(f"file://{root}", root / "f" / "cache")).get("/f")
    assert actual_data == b"data"


def test_rewritten_archive_fails_open_download_and_is_reopened(connect, root, tmp_path):
    archive = write_zip(root / "a.zip", {"f": b"old"})
    options = make_cache_options(f"file://{archive}", tmp_path / "cache")
    driver = connect(**options | {"url": f"zip::{options['url']}"})
    with driver.open_source("/f") as source:
        data = read_source(source)
        assert data == b"old"
        write_zip(archive, {"f": b"new", "g": b""})
        with pytest.raises(Changed):
            source.verify()
    data = driver.get("/f")
    assert data == b"new"
    names = driver.list_names("/")
    assert names == ["f", "g"]


def test_zip_inside_tar_on_sftp(connect, root, sshd):
    write_zip(root / "a.zip", {"dir/f": b"nested"})
    with tarfile.open(root / "a.tar", "w") as archive:
        archive.add(root / "a.zip", "a.zip")
    os.utime(root / "a.tar", (1e9, 1e9))
    data = connect(**sshd.get_plugin_options(root / "a.tar", "zip://dir::tar://a.zip::")).get("/f")
    assert data == b"nested"


@pytest.mark.parametrize("over_sftp", [False, True])
def test_links_out_of_export_and_pipes_are_rejected(connect, root, tmp_path, sshd, over_sftp):
    write_old_file(tmp_path / "secret", b"secret")
    (root / "d").mkdir()
    (root / "d" / "out").symlink_to(tmp_path)
    (root / "d" / "secret").symlink_to(tmp_path / "secret")
    os.mkfifo(root / "pipe")
    driver = connect(**sshd.get_plugin_options(root) if over_sftp else {"url": str(root)})
    names = driver.list_names("/d")
    assert names == []
    for path in ("/d/out/secret", "/d/secret", "/pipe"):
        with pytest.raises(Denied):
            driver.get(path)
    with pytest.raises(Denied):
        driver.put("/d/out/new", b"data")
    if over_sftp:
        with pytest.raises(Unsupported, match="contains a link"):
            driver.dsi.command(Rename("/d", "/e"))


def test_sftp_detects_write_in_second_of_creation(connect, root, sshd):
    driver = connect(**sshd.get_plugin_options(root))
    driver.dsi.stat("/")
    (root / "f").write_bytes(b"one" * 100_000)  # a small file is read and verified on opening
    with driver.open_source("/f") as source, pytest.raises(Changed):
        (root / "f").write_bytes(b"two" * 100_000)
        source.verify()


def test_sftp_small_file_takes_four_round_trips_to_store_and_three_to_read(connect, root, sshd, monkeypatch):
    (root / "a/b").mkdir(parents=True)
    driver = connect(**sshd.get_plugin_options(root))
    driver.put("/a/b/first", b"runs the probe")
    monkeypatch.setattr(
        paramiko.Channel,
        "sendall",
        send := mock.create_autospec(paramiko.Channel.sendall, side_effect=paramiko.Channel.sendall),
    )

    driver.put("/a/b/f", b"data")
    upload_count = send.call_count
    os.utime(root / "a/b/f", (1e9, 1e9))
    content = driver.get("/a/b/f")

    assert content == b"data"
    assert (upload_count, send.call_count - upload_count) == (4, 3)


@pytest.mark.parametrize("new_content", [b"new", b"longer", b""])
def test_sftp_small_file_changed_between_stat_and_read_raises_changed(
    connect, root, sshd, monkeypatch, new_content
):
    def change_and_read(*arguments):
        (root / "f").write_bytes(new_content)
        return read_small_file(*arguments)

    write_old_file(root / "f", b"old")
    read_small_file = SftpConnection.read_small_file
    monkeypatch.setattr(SftpConnection, "read_small_file", change_and_read)

    with pytest.raises(Changed):
        connect(**sshd.get_plugin_options(root)).get("/f")


def test_sftp_upload_inherits_mode_of_file_created_during_it(connect, root, sshd):
    with connect(**sshd.get_plugin_options(root)).open_upload("/f") as transfer:
        transfer.write(b"new")
        (root / "f").write_bytes(b"older")
        (root / "f").chmod(0o640)

        transfer.commit(b"new")

    assert ((root / "f").read_bytes(), (root / "f").stat().st_mode & 0o777) == (b"new", 0o640)
    assert transfer.sink.replaced_size == len(b"older")


def test_sftp_rename_over_same_size_and_mtime_changes_version(connect, root, sshd):
    driver = connect(**sshd.get_plugin_options(root))
    write_old_file(root / "f", b"one")
    write_old_file(root / "g", b"two")
    before = driver.dsi.stat("/f").version
    driver.dsi.command(Rename("/g", "/f"))
    entry = driver.dsi.stat("/f")
    assert entry.version != before


def test_sftp_rejects_unknown_host_key(connect, root, sshd, tmp_path):
    other = tmp_path / "known_hosts"
    other.write_text(f"[127.0.0.1]:{sshd.port} {(sshd.directory / 'user.pub').read_text()}")
    with pytest.raises(Denied, match="host key is not in known_hosts"):
        connect(**sshd.get_plugin_options(root) | {"known_hosts": str(other)}).dsi.stat("/")


def test_sftp_reports_rejected_login(connect, root, sshd):
    options = sshd.get_plugin_options(root)
    options["storage_options"]["sftp"]["key_filename"] = str(sshd.directory / "host")
    with pytest.raises(Denied, match="SSH login"):
        connect(**options).dsi.stat("/")


@pytest.mark.parametrize("invalid_option", ["key", "root"])
def test_sftp_closes_connection_after_failed_setup(connect, root, tmp_path, invalid_option):
    with Sshd(tmp_path).run_server() as server:
        options = server.get_plugin_options(root / "missing" / "too" if invalid_option == "root" else root)
        if invalid_option == "key":
            options["storage_options"]["sftp"]["key_filename"] = str(tmp_path / "host")
        with pytest.raises(OSError):
            connect(**options).dsi.stat("/")
        wait_until(lambda: not psutil.Process(server.process.pid).children(), "the session to end")


def test_sftp_without_fsync_rejects_upload_before_data(connect, root, tmp_path):
    with Sshd(tmp_path, "-P fsync").run_server() as server:
        driver = connect(**server.get_plugin_options(root))
        with pytest.raises(Unsupported, match="durable"), driver.open_upload("/f"):
            pass
    assert list(root.iterdir()) == []


def test_sftp_recovers_from_outage_and_broken_upload(connect, root, tmp_path):
    server = Sshd(tmp_path)
    driver = connect(**server.get_plugin_options(root))
    with pytest.raises(Unavailable):
        driver.dsi.stat("/")
    with server.run_server():
        with driver.open_upload("/f") as transfer, pytest.raises(OSError):
            transfer.write(b"first")
            sessions = psutil.Process(server.process.pid).children(recursive=True)
            for session in sessions:
                with contextlib.suppress(psutil.NoSuchProcess):
                    session.kill()
            wait_until(lambda: not transfer.sink._connection.is_usable(), "the connection to drop")
            transfer.commit(b"first")
        assert list(root.iterdir()) == []
        driver.put("/f", b"second")
    assert (root / "f").read_bytes() == b"second"


@pytest.mark.parametrize("flags", ["", "-P limits"], ids=["large requests", "default requests"])
def test_sftp_transfers_file_larger_than_request_window(connect, root, tmp_path, flags):
    data = make_random_bytes((5 << 20) + 3)
    with Sshd(tmp_path, flags).run_server() as server:
        driver = connect(**server.get_plugin_options(root))
        driver.put("/f", data)
        assert (root / "f").read_bytes() == data
        os.utime(root / "f", (1e9, 1e9))
        actual_data = driver.get("/f")
        assert actual_data == data


def test_sftp_requests_remainder_after_short_read(connect, root, sshd, monkeypatch):
    # OpenSSH sends at most 255 KiB.
    monkeypatch.setattr(SftpConnection, "_query_request_size", lambda _: 300_000)
    write_old_file(root / "f", data := make_random_bytes(2_000_000))
    actual_data = connect(**sshd.get_plugin_options(root)).get("/f")
    assert actual_data == data


def test_sftp_sync_and_commit_fail_after_failed_write(connect, root, sshd):
    driver = connect(**sshd.get_plugin_options(root))
    with driver.open_upload("/f") as transfer:
        transfer.sink.write(0, b"data")
        transfer.sink.write(1 << 63, b"no file is this large")
        for track_errors in (lambda: transfer.commit(b"data"), transfer.sink.sync, transfer.sink.sync):
            with pytest.raises(OSError):
                track_errors()
    assert list(root.iterdir()) == []


def test_sftp_stalled_connection_does_not_block_others(connect, root, sshd, monkeypatch):
    write_old_file(root / "f", b"data")
    request, has_stalled, may_respond = SftpSession.run_request, threading.Event(), threading.Event()

    def stall_once(client, kind, *arguments):
        if "limits@openssh.com" in arguments and not has_stalled.is_set():
            has_stalled.set()
            assert may_respond.wait(DEFAULT_TIMEOUT_SECONDS)
        return request(client, kind, *arguments)

    monkeypatch.setattr(SftpSession, "run_request", stall_once)
    with ThreadPoolExecutor() as pool:
        stalled = pool.submit(connect(**sshd.get_plugin_options(root)).get, "/f")
        assert has_stalled.wait(DEFAULT_TIMEOUT_SECONDS)
        actual_data = connect(**sshd.get_plugin_options(root)).get("/f")
        assert actual_data == b"data"
        may_respond.set()
        assert stalled.result() == b"data"


def test_sftp_rejects_upload_to_unsyncable_directory(connect, root, tmp_path):
    (root / "box").mkdir()
    write_old_file(root / "box" / "f", b"old")
    server = require_program("/usr/lib/openssh/sftp-server", "openssh-sftp-server")
    if os.geteuid() == 0:
        setpriv = require_program("setpriv", "util-linux")
        server = f"{setpriv} --bounding-set -dac_override,-dac_read_search {server}"
    with Sshd(tmp_path, Subsystem=f"sftp {server}").run_server() as sshd, contextlib.ExitStack() as stack:
        stack.callback((root / "box").chmod, 0o700)
        (root / "box").chmod(0o300)
        driver = connect(**sshd.get_plugin_options(root))
        driver.put("/elsewhere", b"data")
        with pytest.raises(OSError) as raised:
            driver.put("/box/f", b"new")
    assert [file.read_bytes() for file in (root / "box").iterdir()] == [b"old"]
    assert "durable" in str(raised.value)


def test_sftp_retries_logins_rejected_by_max_startups(connect, root, tmp_path):
    write_old_file(root / "f", b"data")
    barrier = threading.Barrier(8)

    def download_file(_):
        with driver.open_source("/f") as source:
            barrier.wait(DEFAULT_TIMEOUT_SECONDS)
            return read_source(source)

    with Sshd(tmp_path, MaxStartups=2).run_server() as server, ThreadPoolExecutor(8) as pool:
        driver = connect(**server.get_plugin_options(root))
        contents = list(pool.map(download_file, range(8)))
        assert contents == [b"data"] * 8


def test_empty_directory_on_object_store(connect, root):
    driver = connect(url=f"flat://{root}", atomic_rename=True, storage_options={"flat": {"auto_mkdir": True}})
    driver.dsi.command(MakeDirectory("/d"))
    names = driver.list_names("/d")
    assert names == []
    driver.dsi.command(RemoveDirectory("/d"))
    assert list(root.iterdir()) == []


def test_generic_store_is_read_only_by_default(connect, root):
    write_old_file(root / "f", b"data")
    driver = connect(url=f"generic://{root}")
    actual_data = driver.get("/f")
    assert actual_data == b"data"
    with pytest.raises(Unsupported, match="atomic_rename"):
        driver.put("/f", b"new")


@pytest.mark.parametrize("name", ["..\\secret", "%2e%2e", "f?versionId=1", "f\r\nDELE g"])
def test_generic_store_rejects_names_with_url_syntax(connect, root, name):
    with pytest.raises(Invalid):
        connect(url=f"generic://{root}").dsi.stat(f"/{name}")


def test_store_without_versions_rejects_download(connect, root):
    write_old_file(root / "f", b"data")
    with pytest.raises(Unsupported, match="detect a change"):
        connect(url=f"unversioned://{root}").get("/f")


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"url": "simplecache::file:///srv"}, "cache_storage must name a directory"),
        ({"url": "dir::file:///srv"}, "only caches and archives"),
        ({"url": "zip://"}, "no store behind"),
        ({"url": "simplecache://"}, "no store behind"),
        ({"url": "file:///srv", "storage_options": {"sftp": {}}}, "does not use"),
        ({"url": "nonesuch://x"}, "no protocol 'nonesuch'"),
    ],
)
def test_invalid_options_are_reported(options, expected_message):
    with pytest.raises(msgspec.ValidationError, match=expected_message):
        create_dsi("fsspec", options)


def test_sftp_send_on_lost_ssh_connection_is_not_reported_as_end_of_file():
    session = SftpSession(mock.Mock(sendall=mock.Mock(side_effect=EOFError)))

    with pytest.raises(ConnectionResetError):
        session.run_request(RequestType.READDIR, b"handle")


@pytest.mark.parametrize(
    "change",
    [
        lambda driver: driver.put("/target", b"stale"),
        lambda driver: driver.dsi.command(Rename("/source", "/target")),
        lambda driver: driver.dsi.command(Delete("/target")),
        lambda driver: driver.dsi.command(RemoveDirectory("/directory")),
    ],
    ids=["commit", "rename", "delete", "rmdir"],
)
def test_change_under_lost_path_lock_raises_and_keeps_the_files(connect, root, change):
    driver = connect(url=f"generic://{root}", atomic_rename=True)
    (root / "directory").mkdir()
    for name in ("source", "target"):
        write_old_file(root / name, name.encode(), age=len(name))
    job = Cancellation()
    job.check_lock = mock.Mock(side_effect=Unavailable("lost lock"))

    with job.set_as_current(), pytest.raises(Unavailable, match="lost lock"):
        change(driver)

    assert (root / "target").read_bytes() == b"target" and (root / "directory").is_dir()
