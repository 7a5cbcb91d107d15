"""Each command behaves as documented, or raises `Unsupported`."""

import errno
import grp
import os

import pytest

from gftpd.dsi import (
    Delete,
    GetSpace,
    MakeDirectory,
    MakeLink,
    RemoveDirectory,
    Rename,
    SetGroup,
    SetMode,
    SetTime,
    Space,
    Truncate,
)
from gftpd.dsi.conformance.driver import Driver, raises_errno
from gftpd.dsi.conformance.fixtures import Fixtures


class CommandTests(Fixtures):
    def test_empty_directory_exists_until_removed(self, store: Driver, scratch: str, path: str) -> None:
        store.command(MakeDirectory(path))

        assert store.dsi.stat(path).is_dir
        assert store.list_names(path) == []
        assert store.list_names(scratch) == ["file"]
        store.command(RemoveDirectory(path))
        store.assert_missing(path)

    def test_listing_contains_only_direct_children(self, store: Driver, scratch: str) -> None:
        store.command(MakeDirectory(f"{scratch}/a"))
        for name in ("a/deep", "a.txt", "ab"):
            store.put(f"{scratch}/{name}", b"data")

        assert store.list_names(scratch) == ["a", "a.txt", "ab"]
        assert store.list_names(f"{scratch}/a") == ["deep"]

    def test_listing_tolerates_concurrent_deletes(self, store: Driver, scratch: str) -> None:
        for name in "abc":
            store.put(f"{scratch}/{name}", b"data")
        entries = iter(store.dsi.listdir(scratch))
        listed_name = next(entries).name
        for name in set("abc") - {listed_name}:
            store.command(Delete(f"{scratch}/{name}"))

        assert {entry.name for entry in entries} <= set("abc") - {listed_name}

    def test_make_directory_on_existing_path_raises_eexist(
        self, store: Driver, scratch: str, path: str
    ) -> None:
        store.put(path, b"data")
        for existing_path in (scratch, path):
            with raises_errno(errno.EEXIST):
                store.command(MakeDirectory(existing_path))

    def test_remove_non_empty_directory_raises_enotempty(
        self, store: Driver, scratch: str, path: str
    ) -> None:
        store.put(path, b"data")
        with raises_errno(errno.ENOTEMPTY):
            store.command(RemoveDirectory(scratch))

        assert store.get(path) == b"data"

    def test_remove_directory_on_file_raises_enotdir(self, store: Driver, path: str) -> None:
        store.put(path, b"data")
        with raises_errno(errno.ENOTDIR):
            store.command(RemoveDirectory(path))

        assert store.get(path) == b"data"

    def test_delete_removes_only_named_file(self, store: Driver, scratch: str) -> None:
        for name in ("a", "ab", "b"):
            store.put(f"{scratch}/{name}", b"data")
        with raises_errno(errno.ENOENT, errno.EINVAL, errno.ENOTSUP):
            store.dsi.command(Delete(f"{scratch}/*"))
        store.command(Delete(f"{scratch}/a"))

        assert store.list_names(scratch) == ["ab", "b"]

    def test_delete_on_directory_raises_eisdir(self, store: Driver, scratch: str, path: str) -> None:
        store.put(path, b"data")
        with raises_errno(errno.EISDIR):
            store.command(Delete(scratch))

        assert store.get(path) == b"data"

    @pytest.mark.parametrize("command_class", [Delete, RemoveDirectory, Rename])
    def test_command_on_missing_path_raises_enoent(
        self, store: Driver, path: str, command_class: type[Delete | RemoveDirectory | Rename]
    ) -> None:
        command = Rename(path, f"{path}.new") if issubclass(command_class, Rename) else command_class(path)
        with raises_errno(errno.ENOENT):
            store.command(command)

    @pytest.mark.parametrize("replace", [True, False], ids=["replace", "no-replace"])
    def test_rename_moves_file(self, store: Driver, scratch: str, path: str, replace: bool) -> None:
        store.put(path, b"data")
        store.command(Rename(path, f"{scratch}/moved", replace))

        assert store.list_names(scratch) == ["moved"]
        assert store.get(f"{scratch}/moved") == b"data"

    def test_rename_replaces_file_only_with_replace(self, store: Driver, path: str) -> None:
        store.put(path, b"old")
        store.put(f"{path}.new", b"newer")
        with raises_errno(errno.EEXIST):
            store.command(Rename(f"{path}.new", path, replace=False))

        assert store.get(path) == b"old"
        store.command(Rename(f"{path}.new", path))

        assert store.get(path) == b"newer"

    def test_rename_to_same_path_keeps_file(self, store: Driver, path: str) -> None:
        store.put(path, b"data")
        store.command(Rename(path, path))

        assert store.get(path) == b"data"

    def test_rename_of_file_onto_non_empty_directory_is_rejected(self, store: Driver, path: str) -> None:
        store.command(MakeDirectory(f"{path}.d"))
        store.put(f"{path}.d/kept", b"kept")
        store.put(path, b"data")
        with raises_errno(errno.EISDIR, errno.EEXIST, errno.ENOTEMPTY):
            store.command(Rename(path, f"{path}.d"))

        assert store.list_names(f"{path}.d") == ["kept"]

    def test_rename_moves_directory_with_its_files(self, store: Driver, scratch: str, path: str) -> None:
        store.command(MakeDirectory(path))
        store.put(f"{path}/inside", b"data")
        store.command(Rename(path, f"{scratch}/moved"))

        assert store.list_names(scratch) == ["moved"]
        assert store.get(f"{scratch}/moved/inside") == b"data"

    def test_set_mode_changes_stat(self, store: Driver, path: str) -> None:
        store.put(path, b"data")
        store.command(SetMode(path, 0o640))

        assert store.dsi.stat(path).mode == 0o640

    def test_set_group_changes_stat(self, store: Driver, path: str) -> None:
        store.put(path, b"data")
        store.command(SetGroup(path, grp.getgrgid(os.getgid()).gr_name))

        assert store.dsi.stat(path).gid == os.getgid()

    def test_set_time_changes_stat(self, store: Driver, path: str) -> None:
        store.put(path, b"data")
        store.command(SetTime(path, 1_000_000_000))

        assert store.dsi.stat(path).mtime == 1_000_000_000

    def test_truncate_shortens_file(self, store: Driver, path: str) -> None:
        store.put(path, b"hello world")
        store.command(Truncate(path, 5))

        assert store.get(path) == b"hello"

    def test_link_reads_as_its_target(self, store: Driver, path: str) -> None:
        store.put(path, b"data")
        store.command(MakeLink(f"{path}.link", path))

        assert store.get(f"{path}.link") == b"data"
        store.command(Delete(f"{path}.link"))

        assert store.get(path) == b"data"

    def test_get_space_returns_used_and_free_bytes(self, store: Driver) -> None:
        space = store.command(GetSpace("/"))

        assert isinstance(space, Space)
        assert min(space.used, space.free) >= 0

    def test_commit_reports_size_of_replaced_file(self, store: Driver, path: str) -> None:
        _skip_unless_reporting(store)
        replaced_sizes = []

        for data in (b"first version", b"second"):
            with store.open_upload(path) as upload:
                upload.write(data)
                upload.commit(data)
            replaced_sizes.append(upload.sink.replaced_size)

        assert replaced_sizes == [0, len(b"first version")]

    def test_rename_and_delete_report_freed_bytes(self, store: Driver, path: str) -> None:
        _skip_unless_reporting(store)
        store.put(path, b"replaced")
        store.put(f"{path}.new", b"new")

        results = [store.command(Rename(f"{path}.new", path)), store.command(Delete(path))]

        assert results == [Space.from_freed_bytes(len(b"replaced")), Space.from_freed_bytes(len(b"new"))]


def _skip_unless_reporting(store: Driver) -> None:
    if not store.dsi.reports_space_changes:
        pytest.skip("reports_space_changes is false")
