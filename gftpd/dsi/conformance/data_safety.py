"""Cases in which real stores lose data and report success. A plugin must adapt, or reject the operation."""

import errno
import gzip
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pytest

from gftpd.dsi import MakeDirectory, RemoveDirectory, Rename, Unsupported, Upload
from gftpd.dsi.conformance.checksums import assert_checksums_match
from gftpd.dsi.conformance.driver import (
    Driver,
    compute_adler32,
    get_errno,
    make_random_bytes,
    make_staging_name,
    raises_errno,
    skip_if_unsupported,
)
from gftpd.dsi.conformance.fixtures import Fixtures

SPECIAL_NAMES = {
    "spaces": " two  words ",
    "url-syntax": "a%20b+c&d=e;f#g?h",
    "glob": "[ab]*{c,d}",
    "markup": '<a href="x">\'&amp;',
    "colons": "a::b:c",
    "backslash": "a\\b",
    "dot-file": ".zarray",
    "dots": "..a.",
    "carriage-return": "Icon\r",
    "dash-and-tilde": "-~$HOME",
    "unicode": "żółć-e\u0301-望遠鏡-🔭",
    "not-utf-8": "caf\udce9",
    "long": "n" * 255,
}
NAME_REJECTION_ERRNOS = (errno.EINVAL, errno.EILSEQ, errno.ENAMETOOLONG, errno.ENOTSUP)

for_each_special_name = pytest.mark.parametrize("name", SPECIAL_NAMES.values(), ids=SPECIAL_NAMES.keys())


class DataSafetyTests(Fixtures):
    @for_each_special_name
    def test_special_name_is_stored_exactly_or_rejected(self, store: Driver, scratch: str, name: str) -> None:
        with _skip_if_name_is_rejected(store, scratch):
            store.put(f"{scratch}/{name}", b"data")

        assert store.list_names(scratch) == [name]
        assert store.dsi.stat(f"{scratch}/{name}").name == name
        assert store.get(f"{scratch}/{name}") == b"data"

    @pytest.mark.parametrize("name", [".hidden", "a\\b"], ids=["dot-file", "backslash"])
    def test_directory_with_special_name_is_listed_or_rejected(
        self, store: Driver, scratch: str, name: str
    ) -> None:
        with _skip_if_name_is_rejected(store, scratch):
            store.command(MakeDirectory(f"{scratch}/{name}"))

        assert store.list_names(scratch) == [name]

    @pytest.mark.parametrize("name", [".hidden", "a\\b"], ids=["dot-file", "backslash"])
    def test_rename_to_special_name_is_listed_or_rejected(
        self, store: Driver, scratch: str, path: str, name: str
    ) -> None:
        store.put(path, b"data")

        with _skip_if_name_is_rejected(store, scratch):
            store.command(Rename(path, f"{scratch}/{name}"))

        assert store.list_names(scratch) == [name]
        assert store.get(f"{scratch}/{name}") == b"data"

    @pytest.mark.parametrize(
        ("name", "similar_path"),
        [("a\\b", "a/b"), ("a%2Fb", "a/b"), ("a\rb", "a_b"), ("b ", "b"), ("b?c", "b")],
        ids=["backslash", "encoded-slash", "carriage-return", "trailing-space", "question-mark"],
    )
    def test_upload_to_special_name_does_not_overwrite_similar_path(
        self, store: Driver, scratch: str, name: str, similar_path: str
    ) -> None:
        if "/" in similar_path:
            _make_directory_if_supported(store, f"{scratch}/a")
        store.put(f"{scratch}/{similar_path}", b"original")

        try:
            store.put(f"{scratch}/{name}", b"other")
        except OSError as error:
            assert error.errno in NAME_REJECTION_ERRNOS

        assert store.get(f"{scratch}/{similar_path}") == b"original"

    @for_each_special_name
    def test_remove_directory_keeps_file_with_special_name(
        self, store: Driver, scratch: str, name: str
    ) -> None:
        with _skip_if_name_is_rejected(store, scratch):
            store.put(f"{scratch}/{name}", b"data")

        with raises_errno(errno.ENOTEMPTY, errno.ENOTSUP):
            store.dsi.command(RemoveDirectory(scratch))

        assert store.get(f"{scratch}/{name}") == b"data"

    @pytest.mark.parametrize("replace", [True, False], ids=["replace", "no-replace"])
    def test_rename_of_file_onto_empty_directory_is_rejected(
        self, store: Driver, path: str, replace: bool
    ) -> None:
        store.command(MakeDirectory(f"{path}.d"))
        store.put(path, b"data")

        with raises_errno(errno.EISDIR, errno.EEXIST):
            store.command(Rename(path, f"{path}.d", replace))

        assert store.get(path) == b"data"
        assert store.list_names(f"{path}.d") == []

    def test_immediate_same_size_overwrite_changes_content_checksum_and_version(
        self, store: Driver, path: str
    ) -> None:
        versions = set()
        # Of three writes in quick succession, at least two fall within one second.
        for content in (b"first", b"again", b"third"):
            with skip_if_unsupported():
                store.put(path, content)

            assert store.get(path) == content
            assert_checksums_match(store, path)
            versions.add(store.dsi.stat(path).version)
            with store.open_source(path) as source:
                source.remember("adler32", compute_adler32(content))

        assert len(versions) == 3

    def test_multipart_no_replace_upload_keeps_file_created_before_commit(
        self, store: Driver, scratch: str, path: str, data: bytes
    ) -> None:
        with (
            skip_if_unsupported(),
            store.open_upload(path, Upload(make_staging_name(), len(data), replace=False)) as open_upload,
        ):
            open_upload.write(data)
            store.put(path, b"created first")

            with raises_errno(errno.EEXIST):
                open_upload.commit(data, replace=False)

        assert store.get(path) == b"created first"
        assert store.list_names(scratch) == ["file"]

    @pytest.mark.parametrize("size", [1 << 20, (1 << 20) + 1])
    def test_storing_a_checksum_does_not_change_content(self, store: Driver, path: str, size: int) -> None:
        content = make_random_bytes(size)

        store.put(path, content)
        content_after_commit = store.get(path)
        with store.open_source(path) as source:
            source.remember("adler32", compute_adler32(content))

        assert content_after_commit == content
        assert store.get(path) == content
        assert_checksums_match(store, path)

    def test_gzip_file_is_read_as_stored(self, store: Driver, path: str) -> None:
        compressed = gzip.compress(b"compressible " * 1000)

        store.put(f"{path}.gz", compressed)

        assert store.dsi.stat(f"{path}.gz").size == len(compressed)
        assert store.get(f"{path}.gz") == compressed


def _make_directory_if_supported(store: Driver, path: str) -> None:
    with suppress(Unsupported):  # Directories may be implied by file paths.
        store.dsi.command(MakeDirectory(path))


@contextmanager
def _skip_if_name_is_rejected(store: Driver, directory: str) -> Iterator[None]:
    """Skip the test if the block rejects a name and leaves the listing of `directory` unchanged."""
    names_before = store.list_names_if_exists(directory)
    try:
        yield
    except OSError as error:
        assert get_errno(error) in NAME_REJECTION_ERRNOS
        assert store.list_names_if_exists(directory) == names_before
        pytest.skip(f"the storage rejects the name: {error}")
