"""A running endpoint on a POSIX export that loses its mount, or holds entries that are not listed."""

import os
from contextlib import ExitStack

from tests.dsi_plugins.posix_support import mount_file_system
from tests.support.endpoint import Endpoint
from tests.webdav.client import Dav

TMPFS = "-t", "tmpfs", "gftpd-test"


def test_delete_of_tree_with_dangling_link_returns_204(https_endpoint):
    (tree := https_endpoint.root / "tree").mkdir()
    (tree / "f").touch()
    (tree / "dangling").symlink_to("missing")

    response = Dav(https_endpoint)("DELETE", "tree")

    assert (response.status, tree.exists()) == (204, False)


def test_requests_to_unmounted_export_return_503_until_remount(tmp_path, pki):
    server = Endpoint(tmp_path, pki, {"https": {}, "nodes": {"local": 1}})
    with ExitStack() as stack:
        with mount_file_system(server.root, *TMPFS):
            stack.enter_context(server)
            assert Dav(server)("PUT", "f", b"first").status == 201

        responses = Dav(server)("PUT", "g", b"lost"), Dav(server)("GET", "f")
        with mount_file_system(server.root, *TMPFS):
            status_after_remount = Dav(server)("PUT", "g", b"stored").status

    assert [response.status for response in responses] == [503, 503]
    assert all(b"not mounted" in response.body for response in responses)
    assert (status_after_remount, os.listdir(server.root)) == (201, [])
