"""A symbolic link gives no access that the file's own path would not give."""

import contextlib

import pytest

from tests.support.files import snapshot_directory
from tests.webdav.client import Dav

ALL_ACTIVITIES = "DOWNLOAD,UPLOAD,DELETE,MANAGE,LIST,READ_METADATA,UPDATE_METADATA"
SET_TIME_DOCUMENT = (
    '<propertyupdate xmlns="DAV:"><set><prop><lastmodified>1000000000</lastmodified></prop></set>'
    "</propertyupdate>"
)


def test_write_once_rules_of_nested_export_apply_through_link(start_endpoint, tmp_path):
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw/f").write_bytes(b"raw")
    (tmp_path / "other").write_bytes(b"other")
    (tmp_path / "latest").symlink_to("raw")
    export = {"dsi": "posix", "read": ["*"], "write": ["*"]}
    exports = [
        export | {"path": "/lsst", "options": {"root": tmp_path}},
        export | {"path": "/lsst/raw", "options": {"root": tmp_path / "raw"}, "write_once": True},
    ]
    dav = Dav(start_endpoint({"https": {}, "nodes": {"local": 1}, "export": exports}))

    with contextlib.closing(dav.connection):
        responses = [
            dav("DELETE", "lsst/latest/f"),
            dav("PUT", "lsst/latest/f", b"new"),
            dav("COPY", "lsst/other", Destination="/lsst/latest/f"),
            dav("MOVE", "lsst/latest/f", Destination="/lsst/latest/g"),
            dav("MOVE", "lsst/latest/f", Destination="/lsst/g"),
            dav("MOVE", "lsst/other", Destination="/lsst/latest/f"),
            dav("GET", "lsst/latest/f"),
        ]

    assert [response.status for response in responses] == [403, 409, 409, 403, 403, 403, 200]
    assert all(b"write-once" in response.body for response in responses[:3])
    assert responses[-1].body == b"raw"
    assert {path.name: path.read_bytes() for path in (tmp_path / "raw").iterdir()} == {"f": b"raw"}


@pytest.fixture
def public_dav(dav, https_endpoint):
    """A client with a macaroon for "public", which has links to its parent and to a private file."""
    root = https_endpoint.root
    for name in ("public", "private"):
        (root / name).mkdir()
        (root / name / "f").write_bytes(name.encode())
    (root / "public/parent").symlink_to("..")
    (root / "public/outer-link").symlink_to("../private/f")
    (root / "public/inner-link").symlink_to("f")
    client = Dav(https_endpoint, token=dav.request_macaroon("public", ALL_ACTIVITIES))
    with contextlib.closing(client.connection):
        yield client


@pytest.mark.parametrize(
    ("method", "path", "destination"),
    [
        *(
            (method, "parent/private/f", None)
            for method in ("GET", "HEAD", "PUT", "DELETE", "PROPFIND", "PROPPATCH")
        ),
        *((method, "outer-link", None) for method in ("GET", "HEAD", "PUT", "PROPFIND")),
        *((method, "parent/private", None) for method in ("GET", "DELETE", "PROPFIND")),
        ("GET", "parent", None),
        ("PROPFIND", "parent", None),
        ("PUT", "parent/private/new", None),
        ("MKCOL", "parent/private/new", None),
        *((method, "parent/private/f", "new") for method in ("COPY", "MOVE")),
        *((method, "f", "parent/private/new") for method in ("COPY", "MOVE")),
        ("COPY", "outer-link", "new"),
    ],
)
def test_request_through_link_outside_macaroon_scope_returns_403(
    public_dav, https_endpoint, method, path, destination
):
    headers = {"Destination": https_endpoint.path(f"public/{destination}")} if destination else {}
    if method == "PROPFIND":
        headers["Depth"] = "1"
    body = {"PUT": b"new", "PROPPATCH": SET_TIME_DOCUMENT}.get(method)
    expected_files = snapshot_directory(https_endpoint.root)

    response = public_dav(method, f"public/{path}", body, **headers)

    assert response.status == 403
    assert method == "HEAD" or b"outside the token's scope" in response.body
    assert snapshot_directory(https_endpoint.root) == expected_files


@pytest.mark.parametrize("method", ["GET", "PROPFIND"])
def test_listing_omits_links_outside_macaroon_scope(public_dav, method):
    listing = public_dav(method, "public/", Depth="1")
    download = public_dav("GET", "public/inner-link")

    assert b"inner-link" in listing.body
    assert b"outer-link" not in listing.body
    assert download.body == b"public"


def test_delete_removes_tree_with_dangling_links(dav, https_endpoint):
    tree = https_endpoint.root / "tree"
    (tree / "inner").mkdir(parents=True)
    (tree / "f").write_bytes(b"content")
    (tree / "dangling").symlink_to("missing")
    (tree / "inner/dangling").symlink_to("missing")
    (tree / "inner/valid").symlink_to("../f")

    response = dav("DELETE", "tree")

    assert response.status == 204
    assert list(https_endpoint.root.iterdir()) == []


def test_if_match_delete_of_link_compares_etag_of_its_target(dav, https_endpoint):
    etag = dav("PUT", "f", b"content").headers["ETag"]
    (https_endpoint.root / "link").symlink_to("f")

    statuses = [dav("DELETE", "link", If_Match=value).status for value in ('"other"', etag)]

    assert statuses == [412, 204]
    assert [path.name for path in https_endpoint.root.iterdir()] == ["f"]
