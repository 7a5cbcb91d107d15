"""Wildcards, and the commands that change or describe names, on every kind of storage."""

import errno
import json
from argparse import Namespace
from unittest.mock import Mock

import pytest

from dsi_plugins.webdav.dav_client import DavClient
from gftpd.cli.client_commands import _run_mv, _run_rm
from tests.client.stores import write_files

KINDS = ["local", "gsiftp", "globus", "davs", "xrootd", "apache", "s3"]


@pytest.mark.parametrize("kind", KINDS)
def test_mkdir_rename_and_remove_change_only_their_paths(client, create_store, kind):
    store = create_store(kind)
    files = write_files(store, {"a": 10, "b": 20, "kept": 30})

    client.mkdir(store.url("x/y"), parents=True)
    client.mkdir(store.url("x/empty"))
    client.rename(store.url("a"), store.url("x/y/moved"))
    client.remove(store.url("b"))
    client.rmdir(store.url("x/empty"))
    for operation in (client.mkdir, client.rmdir, client.remove):
        with pytest.raises(OSError):
            operation(store.url("x"))

    assert [entry.name for entry in client.listdir(store.url("x"))] == ["y"]
    assert store.take_snapshot() == {"x/y/moved": files["a"], "kept": files["kept"]}


@pytest.mark.parametrize("kind", KINDS)
def test_recursive_remove_deletes_tree_and_keeps_its_sibling(client, create_store, kind):
    store = create_store(kind)
    files = write_files(store, {"tree/a": 1, "tree/.hidden": 1, "tree/d/e/b": 1, "tree2/kept": 1})

    client.remove(store.url("tree"), recursive=True)

    assert [entry.name for entry in client.listdir(store.url())] == ["tree2"]
    assert store.take_snapshot() == {"tree2/kept": files["tree2/kept"]}


@pytest.mark.parametrize("name", ["tree", "tree/link", "tree/link/"])
@pytest.mark.parametrize("kind", ["local", "gsiftp", "globus", "davs", "xrootd"])
def test_recursive_remove_follows_no_link(client, create_store, kind, name):
    store = create_store(kind)
    write_files(store, {"tree/a": 1, "target/kept": 1})
    (store.root / "tree/link").symlink_to("../target")

    if kind == "xrootd":  # it cannot delete a link to a directory
        with pytest.raises(OSError):
            client.remove(store.url(name), recursive=True)
    else:
        client.remove(store.url(name), recursive=True)

    assert (store.root / "target/kept").exists()
    assert (store.root / "tree/link").is_symlink() == (kind == "xrootd")


def test_forced_removal_that_leaves_the_tree_exits_1(client, create_store, monkeypatch, capsys):
    store = create_store("apache")
    write_files(store, {"tree/f": 1})
    monkeypatch.setattr(DavClient, "delete_resource", Mock(side_effect=OSError(errno.ENOENT, "an entry")))
    arguments = Namespace(urls=[store.url("tree")], recursive=True, force=True, dry_run=False, json=False)

    exit_status = _run_rm(client, arguments)

    assert exit_status == 1
    assert "run the same command again" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["local", "gsiftp", "globus", "davs"])
def test_mv_of_link_onto_its_target_exits_1_and_keeps_the_file(client, create_store, kind):
    store = create_store(kind)
    store.write_file("f", b"data")
    (store.root / "link").symlink_to("f")
    arguments = Namespace(urls=[store.url("link")], destination=store.url("f"), dry_run=False, json=False)

    exit_status = _run_mv(client, arguments)

    assert exit_status == 1
    assert (store.root / "f").read_bytes() == b"data"


@pytest.mark.parametrize("name", ["d/..", "d/."])
def test_recursive_remove_of_dot_component_is_rejected(client, create_store, name):
    store = create_store("davs")
    files = write_files(store, {"d/f": 1})

    with pytest.raises(OSError, match="cannot be removed"):
        client.remove(store.url(name), recursive=True)

    assert store.take_snapshot() == files


@pytest.mark.parametrize(
    ("pattern", "expected_names"),
    [
        ("*.fits", ["a*b.fits", "a.fits", "axb.fits"]),
        (".*", [".hidden.fits"]),
        ("a%2A*", ["a*b.fits"]),
        ("a*b.fits", ["a*b.fits"]),
        ("night?/[0-9]", ["1", "2"]),
        ("*/", ["night1", "night2"]),
    ],
)
@pytest.mark.parametrize("kind", ["local", "davs"])
def test_glob_matches_like_a_shell(client, create_store, kind, pattern, expected_names):
    store = create_store(kind)
    names = ["a.fits", "a*b.fits", "axb.fits", ".hidden.fits", "night1/1", "night2/2", "night2/x"]
    write_files(store, dict.fromkeys(names, 1))

    matches = client.glob(store.url() + pattern)

    assert [match.name for match in matches] == expected_names


def test_commands_expand_wildcards_and_dry_runs_change_nothing(gftpd, create_store):
    source, store = create_store("local"), create_store("davs")
    files = write_files(source, {"a.fits": 10, "b.fits": 20, "c.txt": 30})
    commands = [
        ("copy", f"{source.root}/*.fits", source.root / "c.txt", store.url()),
        ("mkdir", "-p", store.url("x/y")),
        ("mv", store.url() + "*.fits", store.url("x/y")),
        ("mv", "-n", store.url("c.txt"), store.url("other")),
        ("rm", "-n", "-r", store.url("x")),
        ("rm", "-f", store.url("missing"), store.url("x/y/") + "a*"),
        ("stat", "--json", store.url("x/y/b.fits")),
    ]

    results = [gftpd(*command) for command in commands]

    assert [(result.returncode, result.stderr) for result in results] == [(0, "")] * len(commands)
    assert results[4].stdout == f"Would delete {store.url('x')}\n"
    assert json.loads(results[-1].stdout)["size"] == 20
    assert store.take_snapshot() == {"x/y/b.fits": files["b.fits"], "c.txt": files["c.txt"]}


@pytest.mark.parametrize("command", ["copy", "rm"])
def test_wildcard_without_match_exits_1_with_one_line(gftpd, create_store, tmp_path, command):
    pattern = create_store("davs").url() + "*.fits"

    result = gftpd(command, pattern, *([tmp_path / "output"] if command == "copy" else []))

    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert "*.fits: nothing matches the wildcard; check the pattern" in result.stderr
    assert not (tmp_path / "output").exists()
