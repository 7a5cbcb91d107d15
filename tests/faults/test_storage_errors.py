"""How the errors of a plugin and the loss of a mount reach the clients and /healthz."""

import errno
import os

import pytest

from dsi_plugins.posix import Posix
from gftpd.dsi import Failure
from tests.faults.blocking_dsi import PLUGIN_ENV
from tests.faults.crashes import kill_endpoint, kill_nodes, wait_for_nodes
from tests.support.admin import get_page, wait_for_problem
from tests.support.curl import request_https_status
from tests.support.endpoint import Endpoint
from tests.support.processes import run_program, wait_until
from tests.support.stream_upload import store_file

STORAGE_ERRORS = ["ENOTCONN", "EBADMSG", "ESTALE"]


class FailingPosix(Posix):
    """Raises the errno that a file is named after, and reports a missing file by its errno alone."""

    def stat(self, path):
        try:
            return super().stat(path)
        except FileNotFoundError:
            raise Failure("no such object", errno.ENOENT) from None

    def send(self, path):
        raise_named_error(path)
        return super().send(path)

    def recv(self, path, upload):
        raise_named_error(path)
        return super().recv(path, upload)


def raise_named_error(path):
    if (name := path.rpartition("/")[2]) in STORAGE_ERRORS:
        raise OSError(getattr(errno, name), os.strerror(getattr(errno, name)))


@pytest.fixture(scope="module")
def failing_server(tmp_path_factory, pki):
    settings = {"nodes": {"local": 1}, "https": {}}
    server = Endpoint(tmp_path_factory.mktemp("gftpd"), pki, settings, env=PLUGIN_ENV)
    export = server.make_export(dsi="tests.faults.test_storage_errors:FailingPosix", write_once=True)
    server.update_config({"export": [export]})
    with server:
        yield server


def test_failure_with_enoent_counts_as_missing_file_on_write_once_export(failing_server, login):
    ftp = login(failing_server)

    codes = [store_file(ftp, "/f", content).code for content in (b"first", b"second")]

    assert codes == [226, 553]
    assert (failing_server.root / "f").read_bytes() == b"first"


@pytest.mark.parametrize("name", STORAGE_ERRORS)
def test_storage_errno_is_not_reported_as_transfer_error(failing_server, login, pki, name):
    replies = [login(failing_server).upload(f"{verb} /{name}", b"") for verb in ("STOR", "RETR")]
    http_status = request_https_status(failing_server, pki, name, body="data")

    assert [reply.code for reply in replies] == [451, 451]
    assert all(f"the storage reported {name}" in reply.text for reply in replies)
    assert http_status == 500


def test_unmounted_export_rejects_requests_across_restarts_and_recovers(
    needs_root, tmp_path, start_endpoint, login, pki, request
):
    file_system, root = tmp_path / "file-system", tmp_path / "root"
    for directory in (file_system, root):
        directory.mkdir()
        request.addfinalizer(
            lambda directory=directory: run_program("umount", "--lazy", directory, check=False)
        )
    run_program("mount", "-t", "tmpfs", "-o", "size=1m", "gftpd-test", file_system)
    run_program("mount", "--bind", file_system, root)
    (root / "old").write_bytes(b"old")
    server = start_endpoint({"nodes": {"local": 1}, "https": {}, "admin": {}}, root=root)
    downloaded = login(server).download("RETR /old")
    assert downloaded == b"old"

    run_program("umount", "--lazy", root)

    for restart in (None, kill_nodes, kill_endpoint):
        if restart:
            restart(server)
            wait_for_nodes(server)
        ftp = login(server)
        replies = [
            store_file(ftp, "/new", b"new"),
            ftp.upload("RETR /old", b""),
            ftp.command("MKD /directory"),
        ]
        http_statuses = [
            request_https_status(server, pki, "new", body="new"),
            request_https_status(server, pki, "old"),
        ]
        assert [reply.code for reply in replies] == [451, 451, 451], restart
        assert all("mount" in reply.text for reply in replies)
        assert http_statuses == [503, 503]
        wait_for_problem(server, "export /: ")
    assert os.listdir(root) == []

    run_program("mount", "--bind", file_system, root)

    reply = store_file(login(server), "/new", b"new")
    assert reply.code == 226
    assert (file_system / "new").read_bytes() == b"new"
    wait_until(lambda: get_page(server, "/healthz").data == b"ok\n", "/healthz to be ok")
