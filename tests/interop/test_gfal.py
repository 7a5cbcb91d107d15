"""The tools of gfal2, the library under FTS. They exit with the errno that they derive from a reply."""

import errno
import functools
import hashlib
import os
import zlib

import pytest

from tests.interop.routes import BETWEEN_GFTPDS, PUT, THIRD_PARTY, use_routes
from tests.support.files import compute_fingerprint, snapshot_directory, write_random_file
from tests.support.gfal import run_gfal_tool as run_gfal


@pytest.fixture
def gfal(pki):
    return functools.partial(run_gfal, env=pki.env(TZ="UTC"))


def test_copy_is_verified_by_adler32(gfal, route):
    route.create_source_file()

    gfal("copy", "--checksum", "ADLER32", *route.get_urls())

    route.assert_copied()


@use_routes(*THIRD_PARTY)
def test_copy_with_parallel_streams_creates_parents(gfal, route):
    route.create_source_file("a/b/file")

    gfal("copy", "--nbstreams", 4, "--parent", *route.get_urls("a/b/file"))

    route.assert_copied()


@use_routes(PUT, BETWEEN_GFTPDS)
def test_copy_replaces_file_only_with_force(gfal, route):
    route.create_source_file(size=100)
    old = write_random_file(route.destination.root / "file", 200)

    unforced = gfal("copy", *route.get_urls(), check=False)
    files_after_unforced = snapshot_directory(route.destination.root)
    gfal("copy", "--force", *route.get_urls())

    assert unforced.returncode == errno.EEXIST
    assert files_after_unforced == {"file": compute_fingerprint(old)}
    route.assert_copied()


@use_routes(BETWEEN_GFTPDS)
def test_recursive_copy_copies_tree(gfal, route):
    for name in ("tree/one", "tree/sub/two"):
        route.create_source_file(name, size=1000)

    gfal("copy", "--recursive", *route.get_urls("tree"))

    route.assert_copied()


def test_ls_shows_names_types_and_sizes(gfal, server):
    write_random_file(server.root / "a file", 1234)
    (server.root / "directory").mkdir()

    names = gfal("ls", server.url()).stdout.splitlines()
    rows = [line.split(maxsplit=8) for line in gfal("ls", "-l", server.url()).stdout.splitlines()]

    assert sorted(names) == ["a file", "directory"]
    entries = {row[8].strip(): (row[0][0], row[4]) for row in rows}
    assert entries["a file"] == ("-", "1234")
    assert entries["directory"][0] == "d"


def test_stat_shows_size_mode_and_mtime(gfal, server):
    write_random_file(server.root / "file", 1234)
    (server.root / "file").chmod(0o640)
    os.utime(server.root / "file", (1e9, 1e9))

    report = gfal("stat", server.url("file")).stdout

    assert "Size: 1234\tregular file" in report
    assert "(0640/-rw-r-----)" in report
    assert "Modify: 2001-09-09 01:46:40" in report


@pytest.mark.parametrize("algorithm", ["ADLER32", "MD5", "SHA1", "SHA256", "SHA512"])
def test_sum_matches_file_content(gfal, server, algorithm):
    content = write_random_file(server.root / "file", 1_000_003)
    adler32 = f"{zlib.adler32(content):08x}"
    expected = adler32 if algorithm == "ADLER32" else hashlib.new(algorithm, content).hexdigest()

    output = gfal("sum", server.url("file"), algorithm).stdout

    assert output.split()[1] == expected


def test_mkdir_creates_parents(gfal, server):
    gfal("mkdir", "-p", server.url("a/b/c"))

    assert (server.root / "a/b/c").is_dir()


def test_rename_moves_file(gfal, server):
    content = write_random_file(server.root / "old", 100)
    (server.root / "directory").mkdir()

    gfal("rename", server.url("old"), server.url("directory/new"))

    assert snapshot_directory(server.root) == {"directory/new": compute_fingerprint(content)}


def test_chmod_sets_mode(gfal, server):
    write_random_file(server.root / "file", 1)

    gfal("chmod", "0604", server.url("file"))

    assert (server.root / "file").stat().st_mode & 0o777 == 0o604


def test_rm_removes_file_and_tree(gfal, server):
    for name in ("file", "tree/one", "tree/sub/two", "other"):
        write_random_file(server.root / name, 1)

    gfal("rm", server.url("file"))
    gfal("rm", "-r", server.url("tree"))

    assert os.listdir(server.root) == ["other"]


@pytest.mark.parametrize(
    ("tool", "name", "expected"),
    [
        ("stat", "absent", errno.ENOENT),
        ("rm", "absent", errno.ENOENT),
        ("mkdir", "absent/child", errno.ENOENT),
        ("mkdir", "directory", errno.EEXIST),
        ("stat", "directory/file/child", errno.ENOTDIR),
    ],
)
def test_error_reply_maps_to_expected_errno(gfal, server, tool, name, expected):
    write_random_file(server.root / "directory/file", 1)

    result = gfal(tool, server.url(name), check=False)

    assert result.returncode == expected
