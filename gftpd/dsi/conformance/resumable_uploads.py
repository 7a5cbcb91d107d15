"""Tests of uploads that are resumed after an interruption, or written by several nodes."""

import errno
from contextlib import suppress

import pytest

from gftpd.dsi import DiscardStage, LockingSink, Order, RemoveDirectory, Upload
from gftpd.dsi.conformance.driver import Driver, make_staging_name, raises_errno
from gftpd.dsi.conformance.fixtures import Fixtures


class ResumableUploadTests(Fixtures):
    @pytest.mark.parametrize("announced", [True, False], ids=["announced", "unannounced"])
    def test_another_node_resumes_upload_from_resume_token(
        self, store: Driver, other_node: Driver, path: str, data: bytes, announced: bool
    ) -> None:
        upload, remaining_ranges = _interrupt_upload(store, path, data, len(data) if announced else None)
        store.assert_missing(path)
        with other_node.open_upload(path, upload) as open_upload:
            assert open_upload.get_write_ranges(len(data))[1:] == remaining_ranges
            open_upload.write(data, remaining_ranges)
            open_upload.commit(data)

        assert store.get(path) == data

    def test_resumed_upload_commits_without_further_writes(
        self, store: Driver, other_node: Driver, path: str, data: bytes
    ) -> None:
        upload, remaining_ranges = _interrupt_upload(store, path, data)
        with other_node.open_upload(path, upload) as open_upload:
            open_upload.commit(data[: remaining_ranges[0].start])

        assert store.get(path) == data[: remaining_ranges[0].start]

    def test_unsynced_bytes_beyond_final_size_are_not_published(
        self, store: Driver, other_node: Driver, path: str, data: bytes
    ) -> None:
        upload, remaining_ranges = _interrupt_upload(store, path, data)
        with store.open_upload(path, upload) as open_upload:
            open_upload.write(bytes(len(data)), remaining_ranges[:-1])
            open_upload.suspend()
        shorter = data[: remaining_ranges[0].start + 100]
        with other_node.open_upload(path, upload) as open_upload:
            open_upload.write(shorter, open_upload.get_write_ranges(len(shorter))[1:])
            open_upload.commit(shorter)

        assert store.get(path) == shorter

    def test_another_node_joins_upload_as_stripe(
        self, store: Driver, other_node: Driver, path: str, data: bytes
    ) -> None:
        with store.open_upload(path) as primary:
            if primary.sink.order is not Order.ANY:
                pytest.skip("the sink's order is not ANY, so stripes are relayed to the primary stripe")
            ranges = primary.get_write_ranges(len(data))
            upload = Upload(primary.stage, None, primary.sync_for_token(), is_secondary_stripe=True)
            with other_node.open_upload(path, upload) as stripe:
                stripe.write(data, ranges[::2])
                primary.write(data, ranges[1::2])
                stripe.sink.sync()
                stripe.suspend()
            primary.commit(data)

        assert store.get(path) == data

    def test_abort_of_resumed_upload_removes_staged_data(
        self, store: Driver, other_node: Driver, scratch: str, path: str, data: bytes
    ) -> None:
        upload, _ = _interrupt_upload(store, path, data)
        with other_node.open_upload(path, upload) as open_upload:
            open_upload.abort()
        _assert_cannot_reopen(store, path, upload)

        assert store.list_names_if_exists(scratch) == []

    def test_committed_upload_cannot_be_reopened(self, store: Driver, path: str, data: bytes) -> None:
        upload, remaining_ranges = _interrupt_upload(store, path, data)
        with store.open_upload(path, upload) as open_upload:
            open_upload.write(data, remaining_ranges)
            open_upload.commit(data)
        _assert_cannot_reopen(store, path, upload)
        store.command(DiscardStage(path, upload.stage, upload.token))

        assert store.get(path) == data

    @pytest.mark.parametrize("with_token", [True, False], ids=["with-token", "without-token"])
    def test_discard_removes_staged_data_and_keeps_file(
        self, store: Driver, other_node: Driver, scratch: str, path: str, data: bytes, with_token: bool
    ) -> None:
        store.put(path, b"old")
        upload, _ = _interrupt_upload(store, path, data)
        other_node.command(DiscardStage(path, upload.stage, upload.token if with_token else None))
        _assert_cannot_reopen(store, path, upload)

        assert store.list_names(scratch) == ["file"]
        assert store.get(path) == b"old"

    def test_discard_removes_staged_data_of_crashed_node(
        self, store: Driver, scratch: str, path: str
    ) -> None:
        with store.open_upload(path) as open_upload:
            if isinstance(open_upload.sink, LockingSink):
                open_upload.suspend()  # A crash releases the node's locks.
            store.command(DiscardStage(path, open_upload.stage))
            remaining_names = store.list_names_if_exists(scratch)
            with suppress(OSError):  # Only releases the sink: a crashed node would not call it.
                open_upload.abort()

        assert remaining_names == []

    def test_discard_keeps_other_uploads_to_same_path(self, store: Driver, path: str, data: bytes) -> None:
        with store.open_upload(path) as open_upload:
            *ranges, last = open_upload.get_write_ranges(len(data))
            open_upload.write(data, ranges)
            store.command(DiscardStage(path, make_staging_name()))
            open_upload.write(data, [last])
            open_upload.commit(data)

        assert store.get(path) == data

    def test_directory_with_only_staged_data_can_be_removed(
        self, store: Driver, scratch: str, path: str, data: bytes
    ) -> None:
        upload, _ = _interrupt_upload(store, path, data)
        store.command(RemoveDirectory(scratch))
        store.assert_missing(scratch)
        store.command(DiscardStage(path, upload.stage, upload.token))


def _interrupt_upload(
    store: Driver, path: str, data: bytes, size: int | None = None
) -> tuple[Upload, list[range]]:
    """Write the first range and suspend. Return the `Upload` that resumes it, and the remaining ranges."""
    with store.open_upload(path, Upload(make_staging_name(), size)) as open_upload:
        first, *remaining_ranges = open_upload.get_write_ranges(len(data))
        open_upload.write(data, [first])
        token = open_upload.sync_for_token()
        open_upload.suspend()
    return Upload(open_upload.stage, size, token), remaining_ranges


def _assert_cannot_reopen(store: Driver, path: str, upload: Upload) -> None:
    with raises_errno(errno.ENOENT), store.open_upload(path, upload):
        pass
