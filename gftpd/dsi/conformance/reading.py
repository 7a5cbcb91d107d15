"""Tests of stat, listdir and send, which apply to read-only plugins too."""

import errno
import os
import posixpath
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

from gftpd.dsi import DSI, Identity
from gftpd.dsi.conformance.driver import Driver, raises_errno, read_source
from gftpd.dsi.conformance.fixtures import Fixtures

Files = dict[str, bytes]


class ReadingTests(Fixtures):
    def test_root_is_directory(self, store: Driver) -> None:
        assert store.dsi.stat("/").is_dir

    def test_stat_returns_name_and_size(self, store: Driver, files: Files) -> None:
        for path, data in files.items():
            entry = store.dsi.stat(path)
            assert (entry.name, entry.is_dir, entry.size) == (posixpath.basename(path), False, len(data))

    def test_file_and_its_ancestors_are_each_listed_once(self, store: Driver, files: Files) -> None:
        for path, data in files.items():
            directory, name = posixpath.split(path)
            listed = [
                (entry.is_dir, entry.size) for entry in store.dsi.listdir(directory) if entry.name == name
            ]
            assert listed == [(False, len(data))]
            while directory != "/":
                assert store.dsi.stat(directory).is_dir
                directory, name = posixpath.split(directory)
                entries = store.dsi.listdir(directory)
                assert [entry.is_dir for entry in entries if entry.name == name] == [True]

    def test_batches_have_the_entries_of_listdir(self, store: Driver, files: Files) -> None:
        for directory in {posixpath.dirname(path) for path in files}:
            names = {posixpath.basename(path) for path in files if posixpath.dirname(path) == directory}
            batches = list(store.dsi.list_batches(directory, frozenset()))
            assert all(batch.names for batch in batches)
            batched_entries = {entry for batch in batches for entry in batch if entry.name in names}
            assert batched_entries == {entry for entry in store.dsi.listdir(directory) if entry.name in names}

    def test_source_returns_whole_file(self, store: Driver, files: Files) -> None:
        for path, data in files.items():
            assert store.dsi.stat(path).size == len(data)
            assert store.get(path) == data

    def test_source_returns_requested_range(self, store: Driver, files: Files) -> None:
        for path, data in files.items():
            size = len(data)
            with store.open_source(path) as source:
                for start, stop in [(size // 2, size), (0, 1), (size - 1, size), (size // 3, size // 2)]:
                    if 0 <= start < stop <= size:
                        assert read_source(source, start, stop - start) == data[start:stop]

    def test_source_supports_concurrent_reads(self, store: Driver, files: Files) -> None:
        for path, data in files.items():
            step = len(data) // 16 + 1
            starts = range(0, len(data), step)
            lengths = [min(step, len(data) - start) for start in starts]
            with store.open_source(path) as source, ThreadPoolExecutor(4) as pool:
                chunks = list(pool.map(partial(read_source, source), starts, lengths))
            assert b"".join(chunks) == data

    def test_unfinished_read_does_not_affect_another_read(self, store: Driver, files: Files) -> None:
        for path, data in files.items():
            with store.open_source(path) as source:
                length = min(source.piece_size, len(data))
                chunks = iter(source.read(0, length) if length else ())
                first_chunk = bytes(next(chunks, b""))
                other_range = read_source(source, len(data) // 2, len(data) // 4)
                remainder = b"".join(map(bytes, chunks))
            assert other_range == data[len(data) // 2 :][: len(data) // 4]
            assert first_chunk + remainder == data[:length]

    def test_fileno_contains_exactly_the_file(self, store: Driver, files: Files) -> None:
        for path, data in files.items():
            with store.open_source(path) as source:
                if source.fileno is None:
                    pytest.skip("the source has no fileno")
                assert os.pread(source.fileno, len(data) + 1, 0) == data

    def test_missing_path_raises_enoent(self, store: Driver) -> None:
        path = f"/missing-{uuid.uuid4().hex}"
        store.assert_missing(path)
        store.assert_missing(f"{path}/below")
        with raises_errno(errno.ENOENT):
            store.get(path)
        with raises_errno(errno.ENOENT):
            store.list_names(path)

    def test_prefix_of_name_does_not_exist(self, store: Driver, files: Files) -> None:
        for path in files:
            directory, name = posixpath.split(path)
            if name[:-1].strip(".") and name[:-1] not in store.list_names(directory):
                store.assert_missing(path[:-1])

    def test_send_on_directory_raises_eisdir(self, store: Driver, files: Files) -> None:
        for path in files:
            with raises_errno(errno.EISDIR):
                store.get(posixpath.dirname(path))

    def test_aborted_downloads_release_their_resources(self, store: Driver, files: Files) -> None:
        path, data = next(iter(files.items()))
        for _ in range(10):
            with raises_errno(errno.ENOENT):
                store.get(f"{path}.missing")
            with suppress(ConnectionAbortedError), store.open_source(path) as source:
                read_source(source, 0, min(1, len(data)))
                raise ConnectionAbortedError

        assert store.get(path) == data

    def test_destroying_one_session_does_not_affect_another(
        self, dsi: DSI, identity: Identity, store: Driver, files: Files
    ) -> None:
        dsi.init(identity).destroy()

        assert {path: store.get(path) for path in files} == files
