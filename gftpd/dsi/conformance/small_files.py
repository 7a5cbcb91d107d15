"""Tests of `read_small_files` and `store_small_files`. They are skipped for a plugin that handles no file."""

import errno
import time
from collections.abc import Sequence

import pytest

from gftpd.dsi import DSI, Failure, LockingDSI, MakeLink, SmallUpload, StoredFile
from gftpd.dsi.conformance.driver import (
    Driver,
    compute_adler32,
    make_random_bytes,
    make_staging_name,
    raises_errno,
)
from gftpd.dsi.conformance.fixtures import MAX_SAMPLE_BYTES, Fixtures

Files = dict[str, bytes]

_SIZES_BY_NAME = {"a": 100, "empty": 0, "c": 3000}
_CLOCK_TICK_SECONDS = 0.02
"""A plugin may decline a file for as long as a write could leave its version unchanged."""


class SmallFileTests(Fixtures):
    @pytest.fixture
    def readable_batch(self, request: pytest.FixtureRequest, store: Driver) -> Files:
        """Existing files, of which `read_small_files` returns at least the first."""
        if type(store.dsi).read_small_files is DSI.read_small_files:
            pytest.skip("the plugin does not implement read_small_files")
        if scratch := request.getfixturevalue("scratch_if_writable"):
            files = _make_contents(scratch)
            for path, data in files.items():
                store.put(path, data)
            time.sleep(_CLOCK_TICK_SECONDS)
        else:
            files = request.getfixturevalue("files")
        if not _read_batch(store, list(files)):
            pytest.skip("read_small_files returns no file")
        return files

    @pytest.fixture
    def storable_batch(self, request: pytest.FixtureRequest, store: Driver) -> Files:
        """The paths and contents of files that do not exist yet, in the scratch directory."""
        if not isinstance(store.dsi, LockingDSI):
            pytest.skip("the plugin is not a LockingDSI")
        scratch = request.getfixturevalue("scratch")
        if not _store_batch(store, {f"{scratch}/first": b"first"}):
            pytest.skip("store_small_files stores no file")
        return _make_contents(scratch)

    def test_read_batch_has_data_and_entry_of_leading_files(
        self, store: Driver, readable_batch: Files
    ) -> None:
        results = store.dsi.read_small_files(list(readable_batch), 3 * MAX_SAMPLE_BYTES, None)

        assert 0 < len(results) <= len(readable_batch)
        for result, (path, data) in zip(results, readable_batch.items(), strict=False):
            entry, expected = result.entry, store.dsi.stat(path)
            assert result.data == data
            assert (entry.size, entry.mtime, entry.version) == (len(data), expected.mtime, expected.version)

    def test_read_batch_has_at_most_max_bytes(self, store: Driver, readable_batch: Files) -> None:
        contents = list(readable_batch.values())
        for max_bytes in (len(contents[0]) - 1, sum(map(len, contents)) - 1):
            results = _read_batch(store, list(readable_batch), max_bytes)

            assert results == contents[: len(results)]
            assert sum(map(len, results)) <= max_bytes

    def test_read_batch_returns_range_only_within_file(self, store: Driver, readable_batch: Files) -> None:
        path, data = next(iter(readable_batch.items()))
        start, size = len(data) // 2, len(data)

        inside = store.dsi.read_small_files([path], size, (start, size))
        beyond_end = store.dsi.read_small_files([path], size + 1, (start, size + 1))

        assert [(result.data, result.entry.size) for result in inside] in ([], [(data[start:], size)])
        assert not beyond_end

    def test_read_batch_stops_at_missing_file_or_directory(
        self, store: Driver, readable_batch: Files
    ) -> None:
        path, data = next(iter(readable_batch.items()))
        for unreadable_path in (f"{path}.missing", "/"):
            assert _read_batch(store, [path, unreadable_path, path]) in ([], [data])

    def test_read_batch_stops_at_link(self, store: Driver, readable_batch: Files, scratch: str) -> None:
        path, data = next(iter(readable_batch.items()))
        store.command(MakeLink(f"{scratch}/link", path))

        results = _read_batch(Driver(store.dsi.without_link_following()), [path, f"{scratch}/link", path])

        assert results in ([], [data])

    def test_store_batch_publishes_leading_files_with_their_versions(
        self, store: Driver, other_node: Driver, storable_batch: Files, scratch: str
    ) -> None:
        stored = _store_batch(store, storable_batch)

        assert store.list_names(scratch) == sorted(["first", *list(_SIZES_BY_NAME)[: len(stored)]])
        for result, (path, data) in zip(stored, storable_batch.items(), strict=False):
            assert other_node.get(path) == data
            assert (result.version, result.replaced_size) == (other_node.dsi.stat(path).version, 0)
            with other_node.open_source(path) as source:
                assert source.checksum("adler32") in (None, compute_adler32(data))

    @pytest.mark.usefixtures("storable_batch")
    @pytest.mark.parametrize("replace", [False, True])
    def test_store_batch_replaces_file_only_if_allowed(
        self, store: Driver, scratch: str, replace: bool
    ) -> None:
        stored = _store_batch(store, {f"{scratch}/first": b"new content"}, replace)

        assert [result.replaced_size for result in stored] in ([], [len(b"first")] * replace)
        assert store.get(f"{scratch}/first") == (b"new content" if stored else b"first")
        assert store.list_names(scratch) == ["first"]

    def test_store_batch_stops_at_link(self, store: Driver, storable_batch: Files, scratch: str) -> None:
        store.command(MakeLink(f"{scratch}/empty", f"{scratch}/first"))

        stored = _store_batch(Driver(store.dsi.without_link_following()), storable_batch)

        assert len(stored) <= 1
        assert store.get(f"{scratch}/empty") == b"first"
        assert store.list_names(scratch) == ["a"] * len(stored) + ["empty", "first"]

    def test_store_batch_stops_at_staging_file_of_running_upload(
        self, store: Driver, storable_batch: Files
    ) -> None:
        assert isinstance(store.dsi, LockingDSI)
        path, data = next(iter(storable_batch.items()))
        with store.open_upload(path) as running:
            running.write(data)
            upload = SmallUpload(path, running.stage, memoryview(b"other"), compute_adler32(b"other"))

            stored = store.dsi.store_small_files([upload], True, lambda: None)
            running.commit(data)

        assert not stored
        assert store.get(path) == data

    def test_cancelled_store_batch_raises_and_leaves_nothing(
        self, store: Driver, storable_batch: Files, scratch: str
    ) -> None:
        assert isinstance(store.dsi, LockingDSI)

        def check_cancelled() -> None:
            raise Failure("the batch was cancelled", errno.ECANCELED)

        with raises_errno(errno.ECANCELED):
            store.dsi.store_small_files(_make_uploads(storable_batch), True, check_cancelled)

        assert store.list_names(scratch) == ["first"]


def _make_contents(directory: str) -> Files:
    return {f"{directory}/{name}": make_random_bytes(size, size) for name, size in _SIZES_BY_NAME.items()}


def _make_uploads(files: Files) -> list[SmallUpload]:
    return [
        SmallUpload(path, make_staging_name(), memoryview(data), compute_adler32(data))
        for path, data in files.items()
    ]


def _read_batch(store: Driver, paths: list[str], max_bytes: int = 3 * MAX_SAMPLE_BYTES) -> list[bytes]:
    return [result.data for result in store.dsi.read_small_files(paths, max_bytes, None)]


def _store_batch(store: Driver, files: Files, replace: bool = True) -> Sequence[StoredFile]:
    assert isinstance(store.dsi, LockingDSI)
    return store.dsi.store_small_files(_make_uploads(files), replace, lambda: None)
