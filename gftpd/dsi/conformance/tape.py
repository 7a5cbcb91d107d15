"""Locality, recall, release and cancel. A disk-only plugin passes with the defaults of `DSI`."""

import errno
import time
from collections.abc import Callable

import pytest

from gftpd.dsi import Locality, Offline, unwrap_result
from gftpd.dsi.conformance.driver import Driver, compute_adler32, get_errno, make_random_bytes, read_source
from gftpd.dsi.conformance.fixtures import Fixtures

CONTENT = make_random_bytes(300_007)
_PIN_SECONDS = 3600.0
_POLL_SECONDS = 0.02


class TapeTests(Fixtures):
    @pytest.fixture
    def tape_timeout(self) -> float:
        """The maximum number of seconds that archiving or recalling one file takes. 0 without tape."""
        return 0.0

    @pytest.fixture
    def offline_path(self, store: Driver, path: str, tape_timeout: float) -> str:
        """The path of an offline file with `CONTENT`. By default it is uploaded, archived and released."""
        if not tape_timeout:
            pytest.skip("the fixture tape_timeout is 0")
        store.dsi.start_background_tasks()
        store.put(path, CONTENT)
        _wait_until(lambda: _get_locality(store, path) is not Locality.DISK, tape_timeout, "archived")
        unwrap_result(store.dsi.release_files([path])[0])
        _wait_until(lambda: _get_locality(store, path) is Locality.TAPE, tape_timeout, "evicted")
        return path

    def test_localities_have_one_result_per_path_in_order(self, store: Driver, scratch: str) -> None:
        store.put(f"{scratch}/file", b"data")
        store.put(f"{scratch}/empty", b"")
        paths = [f"{scratch}/missing", f"{scratch}/file", scratch, f"{scratch}/empty"]

        missing, file, directory, empty = store.dsi.get_localities(paths)

        assert isinstance(missing, OSError) and get_errno(missing) == errno.ENOENT
        assert file in (Locality.DISK, Locality.DISK_AND_TAPE, Locality.TAPE)
        assert isinstance(directory, OSError) and get_errno(directory) == errno.EISDIR
        assert empty is Locality.EMPTY

    def test_recall_of_missing_file_fails_only_that_file(
        self, store: Driver, files: dict[str, bytes]
    ) -> None:
        path = next(iter(files))

        missing, existing = store.dsi.recall_files([f"{path}.missing", path], _PIN_SECONDS)

        assert isinstance(missing, OSError) and get_errno(missing) == errno.ENOENT
        assert isinstance(existing, bool)

    def test_release_and_cancel_without_recall_keep_content(
        self, store: Driver, path: str, tape_timeout: float
    ) -> None:
        store.put(path, CONTENT)

        results = [*store.dsi.cancel_recalls([path]), *store.dsi.release_files([path])]
        _recall_and_wait(store, path, tape_timeout)

        assert results == [None, None]
        assert store.get(path) == CONTENT

    def test_offline_file_has_metadata_and_is_not_recalled_by_read(
        self, store: Driver, offline_path: str
    ) -> None:
        directory, _, name = offline_path.rpartition("/")

        entry = store.dsi.stat(offline_path)
        listed_sizes = {listed.name: listed.size for listed in store.dsi.listdir(directory)}
        with store.open_source(offline_path) as source, pytest.raises(Offline):
            adler32 = source.checksum("adler32")
            read_source(source)

        assert entry.size == listed_sizes[name] == source.size == len(CONTENT)
        assert (source.is_offline, source.fileno, source.version) == (True, None, entry.version)
        assert adler32 in (None, compute_adler32(CONTENT))
        assert _get_locality(store, offline_path) is Locality.TAPE

    def test_recall_restores_content_and_version_on_every_node(
        self, store: Driver, other_node: Driver, offline_path: str, tape_timeout: float
    ) -> None:
        offline_version = store.dsi.stat(offline_path).version

        unwrap_result(store.dsi.recall_files([offline_path], _PIN_SECONDS)[0])
        _recall_and_wait(other_node, offline_path, tape_timeout)

        assert _get_locality(store, offline_path) is Locality.DISK_AND_TAPE
        assert store.get(offline_path) == other_node.get(offline_path) == CONTENT
        assert store.dsi.stat(offline_path).version == offline_version

    def test_recall_after_cancel_restores_content(
        self, store: Driver, offline_path: str, tape_timeout: float
    ) -> None:
        unwrap_result(store.dsi.recall_files([offline_path], _PIN_SECONDS)[0])

        unwrap_result(store.dsi.cancel_recalls([offline_path])[0])
        _recall_and_wait(store, offline_path, tape_timeout)

        assert store.get(offline_path) == CONTENT

    def test_overwrite_during_recall_keeps_new_content(
        self, store: Driver, offline_path: str, tape_timeout: float
    ) -> None:
        unwrap_result(store.dsi.recall_files([offline_path], _PIN_SECONDS)[0])

        store.put(offline_path, b"new content")
        _recall_and_wait(store, offline_path, tape_timeout)

        assert store.get(offline_path) == b"new content"


def _get_locality(store: Driver, path: str) -> Locality:
    return unwrap_result(store.dsi.get_localities([path])[0])


def _recall_and_wait(store: Driver, path: str, timeout: float) -> None:
    store.dsi.start_background_tasks()
    _wait_until(lambda: unwrap_result(store.dsi.recall_files([path], _PIN_SECONDS)[0]), timeout, "recalled")


def _wait_until(condition: Callable[[], bool], timeout: float, expected_state: str) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, (
            f"the file was not {expected_state} in {timeout:g} s (tape_timeout)"
        )
        time.sleep(_POLL_SECONDS)
