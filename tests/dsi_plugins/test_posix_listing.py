"""A POSIX listing describes each entry exactly as `stat` does."""

import os
import random

import pytest

from dsi_plugins.posix import listing
from dsi_plugins.posix.operations import PosixOperations
from gftpd.dsi import SetTime


@pytest.fixture
def operations(tmp_path):
    """Return the operations on a directory of several batches, whose entries all differ."""
    generator = random.Random(1)
    for index in range(600):
        path = tmp_path / os.fsdecode([b"%d", b"\xff %d", "é%d".encode()][index % 3] % index)
        if index % 7:
            path.write_bytes(b"x" * index)
        else:
            path.mkdir()
        path.chmod(0o700 | generator.randrange(0o100))
        mtime_ns = generator.randrange(-(10**18), 2 * 10**18)
        os.utime(path, ns=(0, mtime_ns if index % 5 else mtime_ns - mtime_ns % 10**9))
    (tmp_path / "link").symlink_to("3")
    operations = PosixOperations(str(tmp_path), None, None)
    operations.run_command(SetTime("/6", 1000), None, None)  # gives the file a generation
    return operations


@pytest.mark.parametrize("has_statx", [True, False])
def test_listed_entries_equal_stat_results(operations, tmp_path, monkeypatch, has_statx):
    expected_entries = {operations.stat_link_target(f"/{name}") for name in os.listdir(tmp_path)}
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "dangling").symlink_to("missing")
    if not has_statx:
        monkeypatch.setattr(listing, "_statx", lambda *_: -1)

    entries = [entry for batch in operations.list_directory("/", frozenset()) for entry in batch]

    assert len(entries) == 601
    assert set(entries) == expected_entries


def test_entry_removed_before_its_statx_is_omitted(operations, tmp_path, monkeypatch):
    names = os.listdir(tmp_path)
    removed_name = next(name for name in names[500:] if name.startswith("é") and (tmp_path / name).is_file())
    statx = listing._statx

    def remove_and_statx(directory_fd, name, *arguments):
        if name == os.fsencode(removed_name):
            os.unlink(name, dir_fd=directory_fd)
        return statx(directory_fd, name, *arguments)

    monkeypatch.setattr(listing, "_statx", remove_and_statx)

    listed_names = {
        name for batch in operations.list_directory("/", frozenset({"version"})) for name in batch.names
    }

    assert listed_names == set(names) - {removed_name}
