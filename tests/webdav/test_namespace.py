"""MKCOL, DELETE, MOVE, and COPY within the endpoint."""

import os

import pytest

from tests.support.files import compute_fingerprint, snapshot_directory, write_random_file


def test_mkcol_creates_one_level(dav):
    statuses = [dav("MKCOL", path).status for path in ("a/b", "a", "a", "a/b/")]

    assert statuses == [409, 201, 405, 201]


def test_delete_removes_tree_but_not_link_target(dav, https_endpoint):
    write_random_file(https_endpoint.root / "a/b/f", 1)
    write_random_file(https_endpoint.root / "target/f", 1)
    (https_endpoint.root / "link").symlink_to("target")

    statuses = [dav("DELETE", path).status for path in ("a/", "a", "link")]

    assert statuses == [204, 404, 204]
    assert list(snapshot_directory(https_endpoint.root)) == ["target/f"]


@pytest.mark.parametrize("method", ["MOVE", "COPY"])
@pytest.mark.parametrize(
    ("source", "destination", "headers", "status", "cause"),
    [
        ("new", "old", {"Overwrite": "F"}, 412, b"File exists"),
        ("new", "tree", {}, 409, b"send Overwrite: T"),
        ("new", "missing/f", {}, 409, b"parent directory"),
        ("tree", "tree/inner", {}, 403, b"contains the other"),
        ("missing", "old", {}, 404, b"No such file"),
    ],
)
def test_rejected_move_or_copy_changes_nothing(
    dav, https_endpoint, method, source, destination, headers, status, cause
):
    for path in ("new", "old", "tree/f"):
        write_random_file(https_endpoint.root / path, 5)
    expected_files = snapshot_directory(https_endpoint.root)

    response = dav(method, source, Destination=https_endpoint.path(destination), **headers)

    assert response.status == status
    assert cause in response.body
    assert snapshot_directory(https_endpoint.root) == expected_files


@pytest.mark.parametrize(
    ("method", "status", "paths"), [("MOVE", 201, ["old"]), ("COPY", 204, ["old", "new"])]
)
def test_move_or_copy_replaces_file_by_default(dav, https_endpoint, method, status, paths):
    content = write_random_file(https_endpoint.root / "new", 300_000)
    write_random_file(https_endpoint.root / "old", 5)

    response = dav(method, "new", Destination=https_endpoint.path("old"))

    assert response.status == status
    assert snapshot_directory(https_endpoint.root) == dict.fromkeys(paths, compute_fingerprint(content))


def test_overlap_through_symbolic_link_returns_403(dav, https_endpoint):
    write_random_file(https_endpoint.root / "tree/f", 5)
    (https_endpoint.root / "to-tree").symlink_to("tree")
    (https_endpoint.root / "to-f").symlink_to("tree/f")
    requests = ("MOVE to-tree tree", "MOVE to-f tree/f", "MOVE to-f tree", "COPY tree to-tree/inner")

    statuses = [
        dav(method, source, Destination=https_endpoint.path(destination), Overwrite="T").status
        for method, source, destination in map(str.split, requests)
    ]
    link_rename = dav("MOVE", "to-f", Destination=https_endpoint.path("renamed"))

    assert statuses == [403] * 4
    assert link_rename.status == 201
    assert os.listdir(https_endpoint.root / "tree") == ["f"]


def test_failed_tree_copy_restores_destination(dav, https_endpoint):
    source, destination = https_endpoint.root / "source", https_endpoint.root / "destination"
    write_random_file(source / "deep/f", 10)
    write_random_file(destination / "old", 10)
    (source / "loop").symlink_to(".")
    old_files = snapshot_directory(destination)

    failed_copy = dav("COPY", "source", Destination=https_endpoint.path("destination"), Overwrite="T")
    files_after_failure = snapshot_directory(destination)
    (source / "loop").unlink()
    retry = dav("COPY", "source", Destination=https_endpoint.path("destination"), Overwrite="T")

    assert (failed_copy.status, retry.status) == (501, 204)
    assert files_after_failure == old_files
    assert snapshot_directory(destination) == snapshot_directory(source)
    assert sorted(os.listdir(https_endpoint.root)) == ["destination", "source"]
