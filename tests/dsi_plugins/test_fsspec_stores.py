"""The fsspec plugin on FTP, HTTP and memory, its probe, links, and versions that cannot be trusted."""

import contextlib
import errno
import os
import shutil
import sys
import time
import uuid
import zipfile

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from gftpd.dsi import (
    Changed,
    Delete,
    Denied,
    Identity,
    MakeDirectory,
    RemoveDirectory,
    SymbolicLinkError,
    Unavailable,
    Unsupported,
)
from gftpd.dsi.conformance import Conformance
from gftpd.dsi.conformance.driver import Driver, make_random_bytes, raises_errno, read_source
from gftpd.dsi.registry import create_dsi
from tests.support.ftp_server import serve_ftp
from tests.support.processes import allocate_port, run_server_process, wait_until
from tests.support.sshd import Sshd


class RecursiveRmdirFileSystem(LocalFileSystem):
    """Omits dot files from listings, and deletes a directory with its contents."""

    protocol = "recursivermdir"

    def ls(self, path, detail=False, **options):
        return [info for info in super().ls(path, True) if not os.path.basename(info["name"]).startswith(".")]

    def rmdir(self, path):
        shutil.rmtree(path)


class ConstantTimeFileSystem(LocalFileSystem):
    protocol = "constanttime"

    def info(self, path, **options):
        info = super().info(path, **options)
        return {key: info[key] for key in ("name", "size", "type")} | {"mtime": 1e9 + 0.5}


class NoReplaceFileSystem(LocalFileSystem):
    protocol = "noreplace"

    def mv(self, path1, path2, **options):
        os.link(path1, path2)
        os.unlink(path1)


class MinuteTimeFileSystem(ConstantTimeFileSystem):
    protocol = "minutetime"

    def info(self, path, **options):
        return super().info(path, **options) | {"mtime": "Jan 10 06:20"}


for implementation in (
    RecursiveRmdirFileSystem,
    ConstantTimeFileSystem,
    NoReplaceFileSystem,
    MinuteTimeFileSystem,
):
    fsspec.register_implementation(implementation.protocol, implementation, clobber=True)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def connect(url, **options):
            dsi = stack.enter_context(contextlib.closing(create_dsi("fsspec", {"url": url, **options})))
            return Driver(dsi.init(Identity("alice")))

        yield connect


@pytest.fixture(params=["mlst", "legacy"])
def ftp_url(request, root):
    with serve_ftp(root, request.param) as url:
        yield url


@pytest.fixture(params=["no_ranges", "ranges"])
def http_url(request, root, tmp_path):
    """Python's http.server ignores Range. aiohttp's static handler supports it."""
    port = allocate_port()
    command = ["-m", "http.server", "--bind", "127.0.0.1", "--directory", root, str(port)]
    if request.param == "ranges":
        script = f"""
from aiohttp import web
app = web.Application()
app.router.add_static("/", {str(root)!r}, show_index=True)
web.run_app(app, host="127.0.0.1", port={port})
"""
        command = ["-c", script]
    with run_server_process([sys.executable, *command], port=port, log=tmp_path / "http.log"):
        yield f"http://127.0.0.1:{port}/"


def write_with_mtime(path, data, mtime):
    path.write_bytes(data)
    os.utime(path, (mtime, mtime))


def get_probe_results(driver, writable=True):
    return {capability.name: capability.is_supported for capability in driver.dsi.probe(writable)}


class TestMemory(Conformance):
    @pytest.fixture
    def dsi(self, connect):
        name = uuid.uuid4().hex
        yield connect(f"memory://{name}", atomic_rename=True).dsi
        with contextlib.suppress(FileNotFoundError):
            fsspec.filesystem("memory").rm(name, recursive=True)


class TestFtp(Conformance):
    @pytest.fixture(scope="class")
    @staticmethod
    def dsi(tmp_path_factory):
        with (
            serve_ftp(tmp_path_factory.mktemp("ftp")) as url,
            contextlib.closing(create_dsi("fsspec", {"url": url, "atomic_rename": True})) as dsi,
        ):
            yield dsi

    @pytest.fixture(autouse=True)
    def skip_waits_for_next_second(self, monkeypatch):
        """They would add a second to most tests, and have tests of their own."""
        monkeypatch.setattr("dsi_plugins.fsspec.connections.MTIME_RESOLUTION_SECONDS", 0)
        monkeypatch.setattr("dsi_plugins.fsspec.versions.MTIME_RESOLUTION_SECONDS", 0)


def test_memory_upload_can_be_read(connect):
    driver = connect(f"memory://{uuid.uuid4().hex}", atomic_rename=True)
    driver.put("/f", b"data")

    data = driver.get("/f")

    assert data == b"data"


@pytest.mark.parametrize("clock_offset", [-3600, 3600])
def test_cached_ftp_returns_same_size_overwrite_within_one_second(
    connect, root, tmp_path, ftp_url, monkeypatch, clock_offset
):
    # The interval in which the mtime hides a write must outlast the test.
    monkeypatch.setattr("dsi_plugins.fsspec.versions.MTIME_RESOLUTION_SECONDS", 600)
    cache_options = {"simplecache": {"cache_storage": str(tmp_path / "cache")}}
    driver = connect(f"simplecache::{ftp_url}", storage_options=cache_options)
    store_time, downloads = int(time.time()) + clock_offset, []

    for data in (b"one", b"two"):
        write_with_mtime(root / "f", data, store_time)
        downloads.append(driver.get("/f"))

    assert downloads == [b"one", b"two"]


def test_ftp_download_detects_write_in_second_of_creation(connect, root, ftp_url):
    driver = connect(ftp_url)
    driver.dsi.stat("/")
    (root / "f").write_bytes(b"one")

    with driver.open_source("/f") as source, pytest.raises(Changed):
        read_source(source)
        (root / "f").write_bytes(b"two")
        source.verify()


def test_write_hidden_by_clock_offset_fails_download(connect, root, ftp_url, monkeypatch):
    monkeypatch.setattr("dsi_plugins.fsspec.versions.MTIME_RESOLUTION_SECONDS", 600)
    store_time = int(time.time()) - 3600
    write_with_mtime(root / "f", b"one", store_time)

    with connect(ftp_url).open_source("/f") as source, pytest.raises(Changed):
        read_source(source)
        write_with_mtime(root / "f", b"two", store_time)
        source.verify()


def test_ftp_text_time_is_parsed(connect, root, ftp_url):
    write_with_mtime(root / "f", b"data", 1_000_000_007)

    entries = list(connect(ftp_url).dsi.listdir("/"))

    assert [(entry.name, entry.size, entry.mtime) for entry in entries] == [("f", 4, 1_000_000_007)]


@pytest.mark.parametrize("path", ["/missing", "/missing/too"])
def test_ftp_missing_file_raises_enoent(connect, ftp_url, path):
    driver = connect(ftp_url)

    for operation in (driver.dsi.stat, driver.get, driver.list_names):
        with pytest.raises(OSError) as raised:
            operation(path)
        assert raised.value.errno == errno.ENOENT


def test_ftp_wrong_password_is_denied(connect, ftp_url):
    with pytest.raises(Denied, match="530"):
        connect(ftp_url.replace("secret", "wrong")).dsi.stat("/")


def test_ftp_with_untrusted_certificate_is_rejected(connect, root, pki):
    pem_file = root.parent / "server.pem"
    pem_file.write_text(pki.cert("mallory").read_text() + pki.key("mallory").read_text())

    with serve_ftp(root, f"tls={pem_file}") as url, pytest.raises(Unavailable, match="CERTIFICATE_VERIFY"):
        connect(url, storage_options={"ftp": {"tls": True}}).dsi.stat("/")


def test_ftp_without_dot_files_in_listings_keeps_them(connect, root):
    (root / "d").mkdir()
    (root / "d/.zarray").write_bytes(b"data")

    with serve_ftp(root, "legacy") as url:
        driver = connect(url, atomic_rename=True)
        with raises_errno(errno.ENOTEMPTY):
            driver.dsi.command(RemoveDirectory("/d"))
        with pytest.raises(Unsupported, match="start with a dot"):
            driver.put("/.hidden", b"data")
        for data in (b"one", b"two"):
            driver.put("/f", data)

    assert sorted(str(path.relative_to(root)) for path in root.rglob("*")) == ["d", "d/.zarray", "f"]
    assert (root / "f").read_bytes() == b"two"


def test_http_lists_and_reads_files(connect, root, http_url):
    files = {"large": make_random_bytes(2_500_000), "empty": b"", "http it's 100% #1?": b"odd"}
    (root / "d/sub").mkdir(parents=True)
    for name, data in files.items():
        write_with_mtime(root / "d" / name, data, 1e9)
    driver = connect(http_url)

    entries = {entry.name: (entry.is_dir, entry.size) for entry in driver.dsi.listdir("/d")}
    contents = {name: driver.get(f"/d/{name}") for name in files}
    with driver.open_source("/d/large") as source:
        ranges = [read_source(source, offset, 10) for offset in (2_000_000, 5)]

    assert driver.dsi.stat("/").is_dir
    assert entries == {"sub": (True, 0)} | {name: (False, len(data)) for name, data in files.items()}
    assert contents == files
    assert ranges == [files["large"][2_000_000:2_000_010], files["large"][5:15]]


def test_zip_on_http(connect, root, http_url):
    with zipfile.ZipFile(root / "a.zip", "w") as archive:
        archive.writestr("f", b"member")
    os.utime(root / "a.zip", (1e9, 1e9))

    data = connect(f"zip::{http_url}a.zip").get("/f")

    assert data == b"member"


def test_http_distinguishes_missing_file_from_outage_and_rejects_writes(connect, http_url):
    driver = connect(http_url, atomic_rename=True)

    driver.assert_missing("/missing")
    with pytest.raises(Unsupported, match="read-only"):
        driver.put("/f", b"data")
    with pytest.raises(Unavailable):
        connect(f"http://127.0.0.1:{allocate_port()}/", storage_options={"http": {"retries": 0}}).dsi.stat(
            "/f"
        )


def test_missing_archive_is_unavailable_not_enoent(connect, root):
    with pytest.raises(Unavailable, match="archive is missing"):
        connect(f"zip::file://{root}/a.zip").dsi.stat("/f")


def test_recursive_rmdir_is_rejected(connect, root):
    (root / "d").mkdir()
    (root / "d/.zarray").write_bytes(b"data")
    driver = connect(f"recursivermdir://{root}", atomic_rename=True)

    with pytest.raises(Unsupported, match="recursive"):
        driver.dsi.command(RemoveDirectory("/d"))

    assert [path.name for path in root.rglob("*")] == ["d", ".zarray"]


@pytest.mark.parametrize(
    ("protocol", "capability", "expected_message"),
    [
        ("constanttime", "a replaced file has a new version", "no ETag or time"),
        ("noreplace", "rename replaces its target", "does not replace"),
    ],
)
def test_failed_probe_rejects_upload(connect, root, protocol, capability, expected_message):
    driver = connect(f"{protocol}://{root}", atomic_rename=True)

    with pytest.raises(Unsupported, match=expected_message), driver.open_upload("/f"):
        pass
    results = get_probe_results(driver)

    assert results[capability] is False
    assert list(root.iterdir()) == []


def test_time_without_seconds_rejects_download(connect, root):
    (root / "f").write_bytes(b"data")

    with pytest.raises(Unsupported, match="ETag or time"):
        connect(f"minutetime://{root}").get("/f")


def test_probe_writes_only_once_and_only_if_writable(connect, root, tmp_path):
    def count_uploads():
        return next(tmp_path.glob("ftp-*.log")).read_text().count(" STOR ")

    write_with_mtime(root / "f", b"data", 1e9)
    with serve_ftp(root) as url:
        driver = connect(url, atomic_rename=True)
        read_only_results = get_probe_results(driver, writable=False)
        driver.get("/f")
        uploads_after_reads = count_uploads()
        results = get_probe_results(driver)
        driver.dsi.command(MakeDirectory("/d"))
        driver.dsi.command(RemoveDirectory("/d"))
        driver.put("/g", b"data")
        wait_until(lambda: count_uploads() >= 4, "the upload to be logged")

        assert (uploads_after_reads, count_uploads()) == (0, 4)  # three scratch files and /g
    assert set(read_only_results.values()) == {None}
    assert set(results.values()) == {True}
    assert sorted(os.listdir(root)) == ["f", "g"]


@pytest.mark.parametrize("protocol", ["file", "sftp"])
def test_link_within_export_is_reported_to_the_core(connect, root, tmp_path, protocol):
    (root / "raw").mkdir()
    write_with_mtime(root / "raw/f", b"data", 1e9)
    (root / "latest").symlink_to("raw")
    with contextlib.ExitStack() as stack:
        options = {"url": f"file://{root}"}
        if protocol == "sftp":
            options = stack.enter_context(Sshd(tmp_path / "sshd").run_server()).get_plugin_options(root)
        session = connect(**options)
        view = Driver(session.dsi.without_link_following())

        for operation in (
            view.dsi.stat,
            view.get,
            lambda path: view.put(path, b""),
            lambda path: view.dsi.command(Delete(path)),
        ):
            with pytest.raises(SymbolicLinkError) as raised:
                operation("/latest/f")
            assert (raised.value.resolved_path, raised.value.is_link) == ("/raw/f", False)
        names, data = view.list_names("/"), session.get("/latest/f")
        view.dsi.command(Delete("/latest"))

    assert (names, data) == (["latest", "raw"], b"data")
    assert [path.name for path in root.rglob("*")] == ["raw", "f"]


def test_file_url_on_other_storage_than_pinned_is_unavailable(root):
    with (
        contextlib.closing(create_dsi("fsspec", {"url": "file:///proc"})) as other_dsi,
        contextlib.closing(create_dsi("fsspec", {"url": f"file://{root}"})) as dsi,
    ):
        dsi.pin_storage_id(other_dsi.get_storage_id())
        driver = Driver(dsi.init(Identity("alice")).without_link_following())

        with pytest.raises(Unavailable):
            driver.put("/f", b"data")

    assert list(root.iterdir()) == []
