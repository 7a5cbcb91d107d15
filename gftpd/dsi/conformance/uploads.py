"""Tests of uploads that run without interruption on one node."""

import errno
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager

import pytest

from gftpd.dsi import STAGE_PREFIX, MakeDirectory, Order, SetMode, Upload
from gftpd.dsi.conformance.driver import (
    Driver,
    OpenUpload,
    get_errno,
    make_staging_name,
    raises_errno,
    skip_if_unsupported,
)
from gftpd.dsi.conformance.fixtures import Fixtures


class UploadTests(Fixtures):
    @pytest.mark.parametrize("announced", [True, False], ids=["announced", "unannounced"])
    def test_uploaded_file_reads_back(self, store: Driver, path: str, data: bytes, announced: bool) -> None:
        with store.open_upload(
            path, Upload(make_staging_name(), len(data) if announced else None)
        ) as open_upload:
            open_upload.write(data)
            open_upload.commit(data)

        assert store.get(path) == data

    @pytest.mark.parametrize("size", [0, None], ids=["announced", "unannounced"])
    def test_empty_file_commits_without_write(self, store: Driver, path: str, size: int | None) -> None:
        with store.open_upload(path, Upload(make_staging_name(), size)) as open_upload:
            open_upload.commit(b"")

        assert not store.dsi.stat(path).is_dir
        assert store.get(path) == b""

    def test_file_may_end_at_part_boundary(self, store: Driver, path: str, data: bytes) -> None:
        with store.open_upload(path) as open_upload:
            data = data[: open_upload.get_write_ranges(len(data))[0].stop]
            open_upload.write(data)
            open_upload.commit(data)

        assert store.get(path) == data

    def test_every_offset_maps_to_its_part(self, store: Driver, path: str) -> None:
        with store.open_upload(path) as open_upload:
            if open_upload.sink.order is not Order.PARTS:
                pytest.skip("the sink's order is not PARTS")
            part = open_upload.sink.part
            assert part(0).start == 0
            for offset in (0, part(0).stop, 1 << 30, 1 << 38):
                assert offset in part(offset)
                assert part(part(offset).start) == part(part(offset).stop - 1) == part(offset)
                assert part(part(offset).stop).start == part(offset).stop

    @pytest.mark.parametrize("thread_count", [1, 4])
    def test_writes_may_arrive_in_any_order(
        self, store: Driver, path: str, data: bytes, thread_count: int
    ) -> None:
        with store.open_upload(path) as open_upload, ThreadPoolExecutor(thread_count) as pool:
            if open_upload.sink.order is Order.SEQUENTIAL:
                pytest.skip("the sink's order is SEQUENTIAL")
            ranges = open_upload.get_write_ranges(len(data))
            short_part = [ranges.pop()] if open_upload.sink.order is Order.PARTS else []
            list(pool.map(lambda byte_range: open_upload.write(data, [byte_range]), reversed(ranges)))
            open_upload.write(data, short_part)
            open_upload.commit(data)

        assert store.get(path) == data

    def test_later_overlapping_write_wins(self, store: Driver, path: str) -> None:
        with store.open_upload(path) as open_upload:
            if open_upload.sink.order is not Order.ANY:
                pytest.skip("the sink's order is not ANY")
            open_upload.sink.write(0, b"aaaaaa")
            open_upload.sink.write(2, b"bb")
            open_upload.commit(b"aabbaa", with_checksum=False)

        assert store.get(path) == b"aabbaa"

    def test_sync_runs_concurrently_with_writes(self, store: Driver, path: str, data: bytes) -> None:
        with store.open_upload(path) as open_upload, ThreadPoolExecutor(1) as pool:
            sync_futures = []
            *ranges, last = open_upload.get_write_ranges(len(data))
            for byte_range in ranges:
                sync_futures.append(pool.submit(open_upload.sink.sync))
                open_upload.write(data, [byte_range])
            for future in sync_futures:
                future.result()
            open_upload.write(data, [last])
            open_upload.commit(data)

        assert store.get(path) == data

    def test_new_file_is_invisible_until_commit(
        self, store: Driver, scratch: str, path: str, data: bytes
    ) -> None:
        with store.open_upload(path) as open_upload:
            _write_all_but_last_range(open_upload, data)
            store.assert_missing(path)
            assert all(name.startswith(STAGE_PREFIX) for name in store.list_names_if_exists(scratch))

    def test_old_file_is_served_until_commit(self, store: Driver, path: str, data: bytes) -> None:
        store.put(path, b"old")
        with store.open_upload(path) as open_upload:
            last = _write_all_but_last_range(open_upload, data)
            assert store.get(path) == b"old"
            open_upload.write(data, [last])
            open_upload.commit(data)

        assert store.get(path) == data

    def test_concurrent_stat_sees_only_old_or_new_file(self, store: Driver, path: str, data: bytes) -> None:
        store.put(path, b"old")
        published = threading.Event()

        def poll_sizes() -> set[int]:
            sizes = set()
            while not published.wait(0.0005):
                sizes.add(store.dsi.stat(path).size)
            return sizes

        with ThreadPoolExecutor(1) as pool:
            sizes_future = pool.submit(poll_sizes)
            try:
                store.put(path, data)
            finally:
                published.set()

        assert sizes_future.result() <= {3, len(data)}

    def test_shorter_file_fully_replaces_longer_file(self, store: Driver, scratch: str, path: str) -> None:
        store.put(path, b"a longer file")
        store.put(path, b"short")

        assert store.get(path) == b"short"
        assert store.list_names(scratch) == ["file"]

    def test_replaced_file_keeps_its_mode(self, store: Driver, path: str) -> None:
        store.put(path, b"old")
        store.command(SetMode(path, 0o604))
        store.put(path, b"newer")

        assert store.dsi.stat(path).mode == 0o604

    def test_abort_leaves_only_old_file(self, store: Driver, scratch: str, path: str, data: bytes) -> None:
        store.put(path, b"old")
        with store.open_upload(path) as open_upload:
            _write_all_but_last_range(open_upload, data)
            open_upload.abort()

        assert store.get(path) == b"old"
        assert store.list_names(scratch) == ["file"]

    def test_aborted_uploads_release_their_resources(self, store: Driver, path: str) -> None:
        for _ in range(10):
            with store.open_upload(path) as open_upload:
                open_upload.abort()
        store.assert_missing(path)
        store.put(path, b"at last")

        assert store.get(path) == b"at last"

    def test_concurrent_uploads_to_one_path_do_not_mix(self, store: Driver, path: str) -> None:
        with store.open_upload(path) as first:
            first.write(b"the first upload")
            store.put(path, b"second")
            assert store.get(path) == b"second"
            first.commit(b"the first upload")

        assert store.get(path) == b"the first upload"

    def test_no_replace_commit_raises_eexist_if_path_was_created(
        self, store: Driver, scratch: str, path: str
    ) -> None:
        with _open_no_replace_upload(store, path) as open_upload:
            open_upload.write(b"late")
            store.put(path, b"early")
            with raises_errno(errno.EEXIST):
                open_upload.commit(b"late", replace=False)

        assert store.get(path) == b"early"
        assert store.list_names(scratch) == ["file"]

    def test_concurrent_no_replace_commits_have_one_winner(
        self, store: Driver, scratch: str, commit_lock: AbstractContextManager[object]
    ) -> None:
        barrier = threading.Barrier(2)

        def try_commit(open_upload: OpenUpload, data: bytes) -> bool:
            barrier.wait()
            try:
                with commit_lock:
                    open_upload.commit(data, replace=False)
            except OSError as error:
                assert get_errno(error) == errno.EEXIST
            return open_upload.is_published

        for path in (f"{scratch}/{attempt}" for attempt in range(8)):
            with (
                _open_no_replace_upload(store, path) as first,
                _open_no_replace_upload(store, path) as second,
                ThreadPoolExecutor(2) as pool,
            ):
                first.write(b"one")
                second.write(b"two")
                results = list(pool.map(try_commit, (first, second), (b"one", b"two")))
            assert sum(results) == 1
            assert store.get(path) == (b"one" if results[0] else b"two")

    def test_upload_does_not_replace_directory(self, store: Driver, path: str) -> None:
        store.command(MakeDirectory(path))
        store.put(f"{path}/kept", b"kept")
        with raises_errno(errno.EISDIR, errno.EEXIST):
            store.put(path, b"data")

        assert store.list_names(path) == ["kept"]

    def test_upload_into_missing_directory_raises_enoent_or_creates_it(
        self, store: Driver, path: str
    ) -> None:
        try:
            store.put(f"{path}/below", b"data")
        except OSError as error:
            assert get_errno(error) == errno.ENOENT
            store.assert_missing(path)
        else:
            assert store.list_names(path) == ["below"]

    def test_patch_modifies_or_creates_file(self, store: Driver, path: str) -> None:
        store.patch(path, 0, b"hello world")
        store.patch(path, 6, b"there!")

        assert store.get(path) == b"hello there!"
        patch = store.dsi.patch(path, exclusive=True)
        patch.close()

        assert patch.size == 12


@contextmanager
def _open_no_replace_upload(store: Driver, path: str) -> Iterator[OpenUpload]:
    with ExitStack() as stack:
        with skip_if_unsupported():  # Only recv may reject it, since commit comes after the data.
            open_upload = stack.enter_context(
                store.open_upload(path, Upload(make_staging_name(), replace=False))
            )
        yield open_upload


def _write_all_but_last_range(open_upload: OpenUpload, data: bytes) -> range:
    *ranges, last = open_upload.get_write_ranges(len(data))
    open_upload.write(data, ranges)
    open_upload.sink.sync()
    return last
