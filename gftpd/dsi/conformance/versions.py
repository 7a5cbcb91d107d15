"""A download returns one version of a file, regardless of concurrent changes."""

import errno
from collections.abc import Callable

import pytest

from gftpd.dsi import Delete, Truncate, Upload
from gftpd.dsi.conformance.driver import Driver, get_errno, make_random_bytes, make_staging_name, read_source
from gftpd.dsi.conformance.fixtures import Fixtures

FILE_SIZE = 200_000
CHANGES: dict[str, Callable[[Driver, str], object]] = {
    "replaced": lambda store, path: store.put(
        path, make_random_bytes(FILE_SIZE, seed=1), with_checksum=False
    ),
    "patched": lambda store, path: store.patch(path, 0, make_random_bytes(FILE_SIZE, seed=1)),
    "truncated": lambda store, path: store.command(Truncate(path, 10)),
}
for_each_change = pytest.mark.parametrize("change", CHANGES)


class VersionTests(Fixtures):
    def test_stat_and_send_return_same_version(self, store: Driver, files: dict[str, bytes]) -> None:
        for path in files:
            with store.open_source(path) as source:
                assert source.version == store.dsi.stat(path).version

    def test_source_mtime_is_unset_or_equals_that_of_stat(
        self, store: Driver, files: dict[str, bytes]
    ) -> None:
        for path in files:
            with store.open_source(path) as source:
                assert source.mtime in (None, store.dsi.stat(path).mtime)

    def test_published_version_is_unset_or_equals_that_of_stat(self, store: Driver, path: str) -> None:
        for content in (b"new file", b"replacement"):
            with store.open_upload(path, Upload(make_staging_name(), len(content))) as upload:
                upload.write(content)
                upload.commit(content)

            assert upload.sink.published_version in (None, store.dsi.stat(path).version)

    def test_every_node_sees_same_version(
        self, store: Driver, other_node: Driver, files: dict[str, bytes]
    ) -> None:
        for path in files:
            assert other_node.dsi.stat(path).version == store.dsi.stat(path).version

    @for_each_change
    def test_changed_content_has_new_version(self, store: Driver, path: str, change: str) -> None:
        store.put(path, make_random_bytes(FILE_SIZE))
        old_version = store.dsi.stat(path).version
        CHANGES[change](store, path)

        assert store.dsi.stat(path).version != old_version

    def test_overwrite_by_another_node_is_visible_after_earlier_read(
        self, store: Driver, other_node: Driver, path: str
    ) -> None:
        store.put(path, b"old")

        assert store.get(path) == b"old"
        other_node.put(path, b"new")

        assert store.get(path) == b"new"

    @pytest.mark.parametrize("change", [*CHANGES, "deleted"])
    def test_download_returns_opened_version_or_fails(self, store: Driver, path: str, change: str) -> None:
        old = make_random_bytes(FILE_SIZE)
        store.put(path, old)
        with store.open_source(path) as source:
            received = read_source(source, 0, FILE_SIZE // 2)
            if change == "deleted":
                store.command(Delete(path))
            else:
                CHANGES[change](store, path)
            try:
                received += read_source(source, FILE_SIZE // 2, FILE_SIZE // 2)
                source.verify()
            except OSError as error:
                assert get_errno(error) in (errno.ESTALE, errno.ENOENT)
            else:
                assert received == old
