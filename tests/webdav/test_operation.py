"""The HTTPS server during shutdown, reconfiguration, queueing and failures."""

import os
import shutil
import signal

import pytest
from cryptography import x509

from tests.support.files import compute_fingerprint, snapshot_directory, write_random_file
from tests.support.processes import allocate_port, is_port_open, wait_until
from tests.support.remote_node import RemoteNode, make_node_listener_settings
from tests.webdav.client import Dav, read_status

ONE_NODE = {"https": {}, "nodes": {"local": 1}}
HANGING_PLUGIN = """
import time
from gftpd.dsi import DSI, Entry

class HangingDSI(DSI):
    def stat(self, path, *_):
        return Entry("", is_dir=True) if path == "/" else time.sleep(3600)

    listdir = send = recv = stat
"""


LOST_RESPONSE_PLUGIN = """
from dsi_plugins.posix.plugin import Posix
from gftpd.dsi import Rename, Unavailable

class LostResponsePosix(Posix):
    def command(self, command):
        result = super().command(command)
        if isinstance(command, Rename) and command.path == "/new":
            raise Unavailable("the response was lost")
        return result
"""


def start_partial_upload(server, name):
    sock = Dav(server).send_raw(
        f"PUT /{name} HTTP/1.1\r\nHost: h\r\nContent-Length: 6\r\nExpect: 100-continue\r\n\r\n"
    )
    assert read_status(sock) == 100
    sock.sendall(b"abc")
    return sock


def test_shutdown_lets_upload_finish_and_macaroon_survives_restart(start_endpoint):
    server = start_endpoint(ONE_NODE)
    token, sock = Dav(server).request_macaroon("f", "DOWNLOAD"), start_partial_upload(server, "f")
    os.kill(server.pid, signal.SIGTERM)
    wait_until(lambda: not is_port_open(server.https_port), "closing of the listener")
    sock.sendall(b"def")
    upload_status, exit_status = read_status(sock), server.process.popen.wait()
    download = Dav(server.start(), token=token)("GET", "f")

    assert (upload_status, exit_status) == (201, 0)
    assert download.body == b"abcdef"


def test_node_crash_keeps_old_file_and_next_upload_removes_staging_file(start_endpoint):
    server = start_endpoint(ONE_NODE)
    old, sock = write_random_file(server.root / "f", 5), start_partial_upload(server, "f")
    os.kill(server.node_pids()[0], signal.SIGKILL)
    server.wait_for_records(2, "node", state="ready")
    download = Dav(server)("GET", "f")
    upload = Dav(server)("PUT", "f", b"retry")

    assert download.body == old
    assert upload.status == 201
    assert snapshot_directory(server.root) == {"f": compute_fingerprint(b"retry")}
    sock.close()


def test_renewed_host_certificate_is_used_and_copy_verifies_hostname(start_endpoint, pki, tmp_path):
    files = {"host_cert": tmp_path / "cert", "host_key": tmp_path / "key"}
    shutil.copy(pki.host_cert, files["host_cert"])
    shutil.copy(pki.host_key, files["host_key"])
    server = start_endpoint(ONE_NODE | {"security": files})
    pki.issue_certificate("renewed", "subjectAltName=IP:127.0.0.1")
    shutil.copy(pki.cert("renewed"), files["host_cert"])
    shutil.copy(pki.key("renewed"), files["host_key"])

    def get_certificate_subject():
        with Dav(server).send_raw(b"") as sock:
            return x509.load_der_x509_certificate(sock.getpeercert(True)).subject.rfc4514_string()

    wait_until(lambda: "renewed" in get_certificate_subject(), "the new certificate")
    response = Dav(server)("COPY", "g", Source=server.https_url("f"))

    assert "for another host" in response.copy_result


def test_remote_node_listens_on_own_address_and_accepts_macaroons(start_endpoint, pki, tmp_path):
    server, port = start_endpoint({"https": {}} | make_node_listener_settings(pki, local=1)), allocate_port()
    with RemoteNode(tmp_path, server, {"node": {"https_listen": f"127.0.0.1:{port}"}}):
        server.wait_for_records(2, "node", state="ready")
        token = Dav(server).request_macaroon("f", "UPLOAD")

        upload = Dav(server, token=token, port=port)("PUT", "f", b"content")
        download = Dav(server, port=port)("GET", "f")

    assert upload.status == 201
    assert download.body == b"content"


def test_port_in_use_by_another_endpoint_fails_startup(https_endpoint, start_endpoint):
    with pytest.raises(ChildProcessError, match=r"https\.listen: cannot listen"):
        start_endpoint({"https": {"listen": f"127.0.0.1:{https_endpoint.https_port}"}})


def test_write_once_and_require_encryption_apply_to_https(start_endpoint, tmp_path):
    export = {"path": "/", "read": ["*"], "write": ["*"], "options": {"root": tmp_path}}
    server = start_endpoint(
        ONE_NODE | {"export": [export | {"write_once": True, "require_encryption": True}]}
    )
    dav = Dav(server)

    upload_statuses = [dav("PUT", "f.rucio.upload", body).status for body in (b"", b"first")]
    move = dav("MOVE", "f.rucio.upload", Destination="/f")
    overwrite, delete = dav("PUT", "f", b"second"), dav("DELETE", "f")
    plain_push = dav("COPY", "f", Destination=f"http://127.0.0.1:{allocate_port()}/")

    assert [*upload_statuses, move.status] == [201] * 3
    assert (overwrite.status, delete.status, plain_push.status) == (409, 403, 403)
    assert b"requires encrypted data" in plain_push.body
    assert snapshot_directory(tmp_path) == {"f": compute_fingerprint(b"first")}


def test_hung_store_fails_only_its_own_requests(start_endpoint, tmp_path):
    (tmp_path / "hanging.py").write_text(HANGING_PLUGIN)
    exports = [{"path": "/hanging", "dsi": "hanging:HangingDSI", "read": ["*"], "write": ["*"]}]
    settings = ONE_NODE | {"export": exports, "limits": {"stall_timeout": 1}}
    server = start_endpoint(settings, env={"PYTHONPATH": tmp_path})
    sockets = [
        Dav(server).send_raw(f"{method} /hanging/f HTTP/1.1\r\nHost: h\r\n\r\n") for method in ("HEAD", "PUT")
    ]

    root_status = Dav(server)("HEAD", "hanging").status
    blocked_statuses = [read_status(sock) for sock in sockets]

    assert root_status == 200
    assert blocked_statuses == [504, 504]


def test_partly_failed_move_over_directory_keeps_both_trees(start_endpoint, tmp_path):
    (tmp_path / "lost_response.py").write_text(LOST_RESPONSE_PLUGIN)
    root = tmp_path / "store"
    contents = [write_random_file(root / name / "f", 10) for name in ("old", "new")]
    export = {
        "path": "/",
        "dsi": "lost_response:LostResponsePosix",
        "write": ["*"],
        "options": {"root": root},
    }
    server = start_endpoint(ONE_NODE | {"export": [export | {"read": ["*"]}]}, env={"PYTHONPATH": tmp_path})

    response = Dav(server)("MOVE", "new", Destination="/old", Overwrite="T")

    assert response.status == 503
    assert b"response was lost" in response.body
    backup_path = server.wait_for_record("request", result="left behind")["path"]
    assert [(root / name / "f").read_bytes() for name in (backup_path[1:], "old")] == contents


def test_queued_copy_sends_markers_until_admitted(start_endpoint):
    server = start_endpoint({"https": {"marker_interval": 0.05}, "admission": {"max_transfers": 1}})
    content, dav, running_upload = (
        write_random_file(server.root / "f", 1000),
        Dav(server),
        start_partial_upload(server, "running_upload"),
    )
    token = dav.request_macaroon("f", "DOWNLOAD")
    response = dav.start_request(
        "COPY", "g", Source=server.https_url("f"), TransferHeaderAuthorization=f"Bearer {token}"
    )
    for _ in range(3):
        while (line := response.readline()) != b"End\n":
            assert line and not line.startswith((b"success", b"failure"))
    running_upload.sendall(b"def")
    assert response.read().endswith(b"success: Created\n")
    assert (server.root / "g").read_bytes() == content
