"""globus-url-copy copies, lists and synchronizes directories."""

import os

import pytest

from tests.interop import AGAINST_GLOBUS
from tests.interop.routes import BETWEEN_GFTPDS, GET, PUT, use_routes
from tests.support.files import compute_fingerprint, snapshot_directory, write_random_file
from tests.support.globus import run_globus_url_copy

SPECIAL_NAMES = [
    "two  spaces",
    "trailing space ",
    "-dash",
    "100%25 sure",
    "'single quotes'",
    "a;b=c",
    "Zürich 東京",
    os.fsdecode(b"latin-1 \xe9\xf1"),
]


def create_source_tree(route):
    # More files in one directory than a pipelining client keeps open at once.
    for index in range(14):
        route.create_source_file(f"tree/{index}", size=index * 1000)
    route.create_source_file("tree/a/large", size=3_000_001)
    route.create_source_file("tree/a/b/deep", size=1)


@pytest.mark.parametrize("options", ["-nodcau", "-fast", "-pp", "-fast -pp -p 4", "-fast -cc 3"])
def test_tree_is_copied(route, options):
    create_source_tree(route)

    route.run_guc("-r", "-cd", *options.split(), name="tree/")

    route.assert_copied()


@pytest.mark.parametrize("options", ["", "-fast -pp -dcpriv", "-fast -dp"])
def test_one_session_copies_several_files(route, options):
    for name in "abc":
        route.create_source_file(name, size=300_000)

    route.run_guc("-r", *options.split(), name="")

    route.assert_copied()


@use_routes(GET, PUT, BETWEEN_GFTPDS)
def test_data_connections_are_reused(route):
    for name in "abcdef":
        route.create_source_file(name, size=100)

    commands = route.run_guc("-r", "-fast", name="").splitlines()

    # One may be for the listing.
    assert 1 <= sum(command.startswith(("PASV", "PORT")) for command in commands) <= 3
    route.assert_copied()


@use_routes(PUT, "globus-to-server")
def test_missing_parents_are_created(route):
    route.create_source_file("a/b/c/file", size=10)

    route.run_guc("-cd", name="a/b/c/file")

    route.assert_copied()


def test_names_with_special_characters_are_preserved(route):
    for name in SPECIAL_NAMES:
        route.create_source_file(name, size=10)

    route.run_guc("-r", "-fast", name="")

    route.assert_copied()


# The client cannot recurse over this name, but accepts it in a URL.
@use_routes(GET, PUT)
def test_name_with_double_quotes_is_preserved(route):
    route.create_source_file('"quoted"/"file"', size=10)

    route.run_guc("-cd", name='"quoted"/"file"')

    route.assert_copied()


@use_routes(GET)
def test_wildcard_selects_matching_files(route):
    expected = route.create_source_file("a.root", size=10)
    route.create_source_file("b.log", size=10)

    run_globus_url_copy(route.source.url() + "*.root", route.destination.url(), env=route.env)

    assert snapshot_directory(route.destination.root) == {"a.root": compute_fingerprint(expected)}


def test_listing_distinguishes_files_from_directories(server, pki):
    write_random_file(server.root / "file", 10)
    (server.root / "directory").mkdir()

    listing = run_globus_url_copy("-list", server.url(), env=pki.env()).stdout

    assert sorted(listing.split()[1:]) == ["directory/", "file"]


@pytest.mark.parametrize(
    ("level", "copied"), [(2, {"absent", "resized", "stale"}), (3, {"absent", "resized", "altered"})]
)
def test_sync_copies_only_changed_files(route, level, copied):
    content = {
        name: route.create_source_file(name, size=100)
        for name in ("same", "absent", "resized", "stale", "altered")
    }
    for name in ("same", "stale"):
        (route.destination.root / name).write_bytes(content[name])
    os.utime(route.destination.root / "stale", (1e9, 1e9))
    write_random_file(route.destination.root / "resized", 50)
    write_random_file(route.destination.root / "altered", 100)
    expected = snapshot_directory(route.destination.root) | {
        name: compute_fingerprint(content[name]) for name in copied
    }

    commands = route.run_guc("-r", "-fast", "-sync", "-sync-level", level, name="").splitlines()

    assert {line.rpartition("/")[2] for line in commands if line.startswith(("RETR", "STOR"))} == copied
    assert snapshot_directory(route.destination.root) == expected


@pytest.mark.skipif(AGAINST_GLOBUS, reason="the Globus server lists the carriage return unescaped")
@use_routes(GET)
def test_name_with_carriage_return_fails_the_copy(route):
    route.create_source_file("tree/Icon\r", size=10)

    result = run_globus_url_copy(
        "-r", "-cd", route.source.url("tree/"), route.destination.url("tree/"), env=route.env, check=False
    )

    assert result.returncode != 0
    assert "No such file or directory" in result.stderr
