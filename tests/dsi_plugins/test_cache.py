"""The `cache` DSI: hits, versions, concurrent fills, its size limit, and faults of its directory.

The whole conformance suite runs on the cache in `test_fsspec.TestCacheChain`.
"""

import math
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from gftpd.config.exports import Export
from gftpd.config.load import ConfigError, parse_endpoint_config
from gftpd.dsi import DSI, Changed, Delete, Entry, Failure, Identity, Rename, Source, create_dsi
from gftpd.dsi.conformance.driver import Driver, make_random_bytes, read_source
from gftpd.dsi.conformance.tape import TapeTests
from gftpd.storage.backends import BackendRegistry
from tests.support.endpoint import Endpoint
from tests.support.globus import build_guc_command
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS, run_program
from tests.support.storage_servers import MinIO
from tests.support.tape_library import TapeLibrary
from tests.support.webdav_servers import Nginx

MIB = 1 << 20
OLD_DATA, NEW_DATA = (make_random_bytes(3 * MIB + 17, seed) for seed in (1, 2))


class MutableSource(Source):
    """Reads the file's current bytes, as a store that overwrites in place does."""

    def __init__(self, store, path):
        self._store, self._path = store, path
        self.version, self.size = store.files[path][0], len(store.files[path][1])
        self.stable_time, self.has_weak_version = store.stable_time, self.version == "weak"

    def read(self, offset, length):
        self._store.bytes_read += length
        for start in range(offset, offset + length, 300_000):
            yield self._store.files[self._path][1][start : min(start + 300_000, offset + length)]

    def verify(self):
        if self._store.files[self._path][0] != self.version:
            raise Changed


class MutableStore(DSI):
    def __init__(self, options):
        super().__init__(options)
        self.files, self.bytes_read, self.stable_time = {"/f": ("v1", OLD_DATA)}, 0, 0.0

    def stat(self, path):
        return Entry("", is_dir=True)

    def listdir(self, path):
        names = {
            file.removeprefix(f"{path}/").split("/")[0] for file in self.files if file.startswith(f"{path}/")
        }
        return (Entry(name, is_dir=f"{path}/{name}" not in self.files) for name in names)

    def send(self, path):
        return MutableSource(self, path)

    def command(self, command):
        for path in [path for path in self.files if f"{path}/".startswith(f"{command.path}/")]:
            file = self.files.pop(path)
            if isinstance(command, Rename):
                self.files[command.target + path.removeprefix(command.path)] = file


def create_cache(directory, backend_name=f"{__name__}:MutableStore", backend_options=None, **options):
    backend = {"dsi": backend_name, "options": backend_options or {}}
    return create_dsi("cache", {"directory": str(directory), "backend": backend, **options})


def get_allocated_bytes(directory):
    return sum(file.stat().st_blocks * 512 for file in directory.iterdir())


@pytest.fixture
def cache(tmp_path):
    return Driver(create_cache(tmp_path))


@pytest.fixture
def backend(cache):
    return cache.dsi.inner


class TestCacheOverHsm(TapeTests):
    @pytest.fixture
    def dsi(self, tmp_path):
        options = TapeLibrary(tmp_path / "tape").make_options(tmp_path / "root")
        with closing(create_cache(tmp_path / "cache", "hsm", options)) as dsi:
            yield dsi

    @pytest.fixture
    def tape_timeout(self):
        return DEFAULT_TIMEOUT_SECONDS


def test_second_download_reads_nothing_from_store_and_has_descriptor(cache, backend):
    cache.get("/f")

    with cache.open_source("/f") as source:
        data, descriptor_data = read_source(source), os.pread(source.fileno, source.size, 0)

    assert data == OLD_DATA
    assert descriptor_data == OLD_DATA
    assert backend.bytes_read == len(OLD_DATA)


def test_new_version_replaces_cached_version(cache, backend, tmp_path):
    cache.get("/f")
    backend.files["/f"] = "v2", NEW_DATA

    data = cache.get("/f")

    assert data == NEW_DATA
    assert len(list(tmp_path.iterdir())) == 2  # one index and one data file


def test_open_warm_download_keeps_its_version_after_overwrite(cache, backend):
    cache.get("/f")

    with cache.open_source("/f") as source:
        backend.files["/f"] = "v2", NEW_DATA
        cache.get("/f")
        data = read_source(source)
        source.verify()

    assert data == OLD_DATA


def test_partly_cached_file_that_changes_fails_and_caches_no_new_byte(cache, backend):
    with cache.open_source("/f") as source:
        read_source(source, 0, 10)
        source.verify()

    with cache.open_source("/f") as source:
        backend.files["/f"] = "v2", NEW_DATA
        read_source(source)
        with pytest.raises(Changed):
            source.verify()
    backend.files["/f"] = "v1", OLD_DATA

    assert cache.get("/f") == OLD_DATA


def test_failing_download_cannot_overwrite_blocks_that_another_fills(cache, backend):
    with cache.open_source("/f") as failing_source:
        with cache.open_source("/f") as source:
            read_source(source)
            source.verify()
            backend.files["/f"] = "v2", NEW_DATA
            read_source(failing_source)
        backend.files["/f"], backend.bytes_read = ("v1", OLD_DATA), 0

    assert cache.get("/f") == OLD_DATA
    assert backend.bytes_read == 0


def test_random_ranges_from_concurrent_downloads_match_the_file(cache):
    def read_random_ranges(seed):
        generator = random.Random(seed)
        with cache.open_source("/f") as source:
            for _ in range(3):
                start = generator.choice([0, MIB - 1, MIB, 3 * MIB, generator.randrange(len(OLD_DATA))])
                length = min(generator.choice([0, 1, 5000, MIB + 1, 4 * MIB]), len(OLD_DATA) - start)
                assert read_source(source, start, length) == OLD_DATA[start : start + length]
            source.verify()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read_random_ranges, range(30)))

    assert cache.get("/f") == OLD_DATA


def test_small_reads_fetch_their_block_once(cache, backend):
    with cache.open_source("/f") as source:
        for offset in range(MIB, MIB + 100):
            read_source(source, offset, 1)

    assert backend.bytes_read == MIB


@pytest.mark.parametrize(
    ("version", "write_grants", "expected_content"),
    [("weak", ("*",), NEW_DATA), ("weak", (), OLD_DATA), ("v1", ("*",), OLD_DATA)],
    ids=["weak", "weak-read-only", "strong"],
)
def test_weak_version_is_not_cached_if_another_host_may_rename(
    tmp_path, version, write_grants, expected_content
):
    options = {"directory": str(tmp_path), "backend": {"dsi": f"{__name__}:MutableStore"}}
    registry = BackendRegistry()
    registry.replace_exports([Export("/", "cache", options, write=write_grants)], {}, has_other_hosts=True)
    cache = Driver(registry.by_path["/"].dsi)
    cache.dsi.inner.files["/f"] = version, OLD_DATA
    cache.get("/f")

    cache.dsi.inner.files["/f"] = version, NEW_DATA

    assert cache.get("/f") == expected_content


@pytest.mark.parametrize(("version", "stable_time"), [("", 0.0), ("v1", math.inf)])
def test_missing_or_unstable_version_is_not_cached(cache, backend, version, stable_time):
    backend.files["/f"], backend.stable_time = (version, OLD_DATA), stable_time
    cache.get("/f")
    backend.files["/f"] = version, NEW_DATA

    assert cache.get("/f") == NEW_DATA


@pytest.mark.parametrize("commands", [[Rename("/g", "/f")], [Delete("/f"), Rename("/g", "/f")]])
def test_rename_of_file_with_equal_version_is_not_served_from_cache(cache, backend, commands):
    backend.files["/g"] = "v1", NEW_DATA
    cache.get("/f")

    for command in commands:
        cache.command(command)

    assert cache.get("/f") == NEW_DATA


def test_rename_of_directory_with_equal_versions_is_not_served_from_cache(cache, backend):
    backend.files |= {"/current/night/f": ("v1", b"old"), "/next/night/f": ("v1", b"new")}
    cache.get("/current/night/f")

    cache.command(Rename("/current", "/previous"))
    cache.command(Rename("/next", "/current"))

    assert cache.get("/current/night/f") == b"new"


def test_entry_that_is_removed_during_a_download_is_not_filled_beyond_max_bytes(tmp_path):
    cache = Driver(create_cache(tmp_path, max_bytes=2 * MIB))

    with cache.open_source("/f") as source, next(tmp_path.glob("*.piece-*")).open("rb") as data_file:
        for file in tmp_path.iterdir():
            file.unlink()
        data = read_source(source)
        allocated_bytes = os.fstat(data_file.fileno()).st_blocks * 512

    assert data == OLD_DATA
    assert allocated_bytes <= 2 * MIB


def test_offline_file_stays_offline(cache, monkeypatch):
    cache.get("/f")
    monkeypatch.setattr(MutableSource, "is_offline", True)

    with cache.open_source("/f") as source:
        assert (source.is_offline, source.fileno) == (True, None)


def test_store_that_returns_excess_bytes_fails_the_download(cache, monkeypatch):
    monkeypatch.setattr(MutableSource, "read", lambda _self, _offset, length: [b"\1" * (length + 9)])

    with pytest.raises(Failure, match="more bytes"):
        cache.get("/f")


def test_least_recently_used_file_is_evicted(tmp_path):
    cache = Driver(create_cache(tmp_path, max_bytes=8 * MIB))
    backend = cache.dsi.inner
    backend.files |= {"/g": ("v1", NEW_DATA), "/h": ("v1", NEW_DATA)}
    cache.get("/f")
    cache.get("/g")
    for file in tmp_path.iterdir():
        os.utime(file, (0, 0))
    cache.get("/f")

    cache.get("/h")
    backend.bytes_read = 0
    cache.get("/f")
    cache.get("/h")

    assert backend.bytes_read == 0
    assert get_allocated_bytes(tmp_path) <= 8 * MIB


def test_file_larger_than_cache_is_served_within_the_limit_and_does_not_block_later_files(tmp_path):
    cache = Driver(create_cache(tmp_path, max_bytes=2 * MIB))
    backend = cache.dsi.inner
    backend.files["/small"] = "v1", b"small"

    data = cache.get("/f")
    allocated_bytes, backend.bytes_read = get_allocated_bytes(tmp_path), 0
    cache.get("/small")
    cache.get("/small")

    assert data == OLD_DATA
    assert MIB < allocated_bytes <= 2 * MIB * 17 // 16
    assert backend.bytes_read == len(b"small")


@pytest.mark.parametrize("pattern", ["*.piece", "*.piece-*"])
@pytest.mark.parametrize("damage_file", [os.unlink, lambda path: os.truncate(path, 40)])
def test_entry_with_missing_or_truncated_file_is_replaced(cache, tmp_path, pattern, damage_file):
    cache.get("/f")
    damage_file(next(tmp_path.glob(pattern)))

    assert cache.get("/f") == cache.get("/f") == OLD_DATA
    assert cache.dsi.inner.bytes_read == 2 * len(OLD_DATA)


def test_unusable_directory_is_reported_by_probe_and_fails_no_download(tmp_path):
    (tmp_path / "file").touch()
    dsi = create_cache(tmp_path / "file" / "cache").init(Identity("alice"))

    capability, data = dsi.probe(writable=False)[-1], Driver(dsi).get("/f")

    assert (capability.is_supported, data) == (False, OLD_DATA)
    assert "Not a directory" in capability.detail


@pytest.mark.parametrize(
    ("backend_table", "expected_message"),
    [
        ({"dsi": "s4"}, r"export\[0\].options.backend.dsi: there is no plugin 's4'.*\(line \d+\)"),
        ({"dsi": "posix", "options": {"root": 1}}, r"options.backend.options.root: Expected `str`.*\(line"),
        ({"dsi": "posix", "options": {"root": "/", "rot": 1}}, r"backend.options: unknown key `rot`"),
        ({"dsi": "fsspec", "options": {"url": "memory://"}}, "only inside one process"),
    ],
)
def test_invalid_backend_is_reported_with_its_key(tmp_path, pki, backend_table, expected_message):
    export = {"path": "/", "dsi": "cache", "options": {"directory": "/cache", "backend": backend_table}}
    config_file = Endpoint(tmp_path, pki, {"export": [export]}).config_file

    with pytest.raises(ConfigError, match=expected_message):
        parse_endpoint_config(config_file.read_bytes())


def test_overwrite_on_nginx_that_keeps_the_etag_is_not_served_from_cache(tmp_path):
    with Nginx() as nginx, closing(create_cache(tmp_path, "webdav", {"url": nginx.url})) as dsi:
        cache, downloads = Driver(dsi.init(Identity("alice"))), []
        mtime = int(time.time()) + 3600  # in the future, so that its second never counts as over

        for data in (b"old", b"new"):
            (nginx.root / "f").write_bytes(data)
            os.utime(nginx.root / "f", (mtime, mtime))
            downloads.append(cache.get("/f"))

    assert downloads == [b"old", b"new"]


def test_object_replaced_in_minio_is_downloaded_in_its_new_version(start_endpoint, tmp_path, pki, local):
    old_data, new_data = (make_random_bytes(9 * MIB + 1, seed) for seed in (1, 2))
    with MinIO(tmp_path / "minio") as minio:
        bucket = minio.create_bucket()
        options = {"directory": tmp_path / "cache", "backend": {"dsi": "s3", "options": bucket}}
        export = {"path": "/", "dsi": "cache", "read": ["*"], "options": options}
        server = start_endpoint({"nodes": {"local": 1}, "export": [export]})

        def download_file():
            run_program(*build_guc_command("-p", 4, server.url("f"), local.url("f")), env=pki.env("alice"))
            return (local.root / "f").read_bytes()

        minio.client.put_object(Bucket=bucket["bucket"], Key="f", Body=bytes(old_data))
        cold_data, warm_data = download_file(), download_file()
        minio.client.put_object(Bucket=bucket["bucket"], Key="f", Body=bytes(new_data))
        replaced_data = download_file()

    assert old_data == cold_data == warm_data
    assert new_data == replaced_data
    assert 9 * MIB < get_allocated_bytes(tmp_path / "cache") < 10 * MIB
