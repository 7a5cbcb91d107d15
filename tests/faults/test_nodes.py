"""Nodes register, drain, crash and are rejected while the endpoint serves."""

import contextlib
import itertools
import os
import signal
import socket
import ssl
from pathlib import Path

import pytest

from gftpd.ipc.messages import VERSION
from tests.faults.conftest import FREQUENT_MARKERS
from tests.faults.crashes import has_exited, kill_and_wait, kill_endpoint, wait_for_nodes
from tests.support.files import snapshot_directory, write_random_file
from tests.support.globus import run_globus_url_copy
from tests.support.mode_e_upload import ModeEUpload
from tests.support.processes import (
    DEFAULT_TIMEOUT_SECONDS,
    is_port_open,
    require_program,
    run_program,
    wait_until,
)
from tests.support.remote_node import RemoteNode, make_node_listener_settings

CONTENT = os.urandom(4000)
HEAD_RANGE, TAIL_RANGE = (0, 1000), (1000, 4000)


@pytest.fixture
def front_end(start_endpoint, pki):
    """An endpoint without local nodes. It is not shared, since the tests count its log records."""
    return start_endpoint(FREQUENT_MARKERS | make_node_listener_settings(pki))


@pytest.fixture
def start_node(front_end, tmp_path, login):
    """Start a remote node with its own loopback address for data."""
    numbers = itertools.count(2)
    with contextlib.ExitStack() as stack:

        def start(settings=None, waits_until_ready=True, **options):
            host, ready = f"127.0.0.{next(numbers)}", len(front_end.get_log_records("node", state="ready"))
            settings = {"node": {"data_address": host}} | (settings or {})
            node = stack.enter_context(RemoteNode(tmp_path / host, front_end, settings, **options))
            node.host = host
            if waits_until_ready:
                front_end.wait_for_records(ready + 1, "node", state="ready")
            return node

        yield start


def start_upload(server, login, name):
    upload = ModeEUpload(login(server), f"STOR {server.path(name)}", len(CONTENT))
    return upload.send(CONTENT, HEAD_RANGE).wait_for_marker(HEAD_RANGE)


def get_data_host(upload):
    return upload.addresses[0][0]


def resume_upload(server, login, name):
    return (
        ModeEUpload(login(server), f"STOR {server.path(name)}", None, [HEAD_RANGE])
        .send(CONTENT, TAIL_RANGE)
        .finish_upload()
    )


def test_remote_nodes_stripe_to_and_from_globus(front_end, start_node, striped_globus, pki):
    nodes = start_node(), start_node()
    write_random_file(striped_globus.root / "f", 5_000_000)
    options = ["-stripe", "-p", 2, "-verify-checksum", "-checksum-alg", "ADLER32"]

    transcript = run_globus_url_copy(
        *options, striped_globus.url("f"), front_end.url("f"), env=pki.env()
    ).stderr
    run_globus_url_copy(*options, front_end.url("f"), striped_globus.url("g"), env=pki.env())

    assert all(node.host.replace(".", ",") in transcript for node in nodes)
    assert [record["stripes"] for record in front_end.wait_for_records(2, "transfer")] == [2, 2]
    assert snapshot_directory(striped_globus.root) == dict.fromkeys(
        "fg", snapshot_directory(front_end.root)["f"]
    )


def test_least_busy_node_is_selected_and_killed_node_fails_only_its_transfers(front_end, start_node, login):
    old = start_node()
    old_uploads = [start_upload(front_end, login, name) for name in "ab"]
    new = start_node()
    new_uploads = [start_upload(front_end, login, name) for name in "cd"]
    assert [*map(get_data_host, old_uploads + new_uploads)] == [old.host, old.host, new.host, new.host]

    old.kill()

    assert [upload.read_final_reply().code for upload in old_uploads] == [451, 451]
    reply_codes = [upload.send(CONTENT, TAIL_RANGE).finish_upload().code for upload in new_uploads]
    assert reply_codes == [226, 226]
    reply_codes = [resume_upload(front_end, login, name).code for name in "ab"]
    assert reply_codes == [226, 226]
    assert [path.read_bytes() for path in front_end.root.iterdir()] == [CONTENT] * 4


def test_draining_node_finishes_its_transfers_and_exits(front_end, start_node, login):
    draining_node = start_node()
    upload = start_upload(front_end, login, "a")
    other_node = start_node()

    draining_node.popen.terminate()
    front_end.wait_for_record("node", state="draining")

    assert [get_data_host(start_upload(front_end, login, name)) for name in "bc"] == [other_node.host] * 2
    reply = upload.send(CONTENT, TAIL_RANGE).finish_upload()
    assert reply.code == 226
    upload.ftp.close()
    assert draining_node.popen.wait(DEFAULT_TIMEOUT_SECONDS) == 0
    assert (front_end.root / "a").read_bytes() == CONTENT


def test_remote_node_reconnects_after_front_end_crash(front_end, start_node, login):
    start_node()
    start_upload(front_end, login, "f")

    kill_endpoint(front_end)

    reply = resume_upload(front_end, login, "f")
    assert reply.code == 226
    assert (front_end.root / "f").read_bytes() == CONTENT


def test_both_sides_reject_unlisted_subjects(front_end, start_node, pki):
    start_node(
        {"security": front_end.settings["security"] | get_unlisted_credential(pki)}, waits_until_ready=False
    )
    strict_node = start_node({"node": {"subjects": [pki.subject("bob")]}}, waits_until_ready=False)

    strict_node.wait_until(
        lambda: "CN=localhost is not among the subjects" in strict_node.read_output(), "the rejection"
    )
    front_end.process.wait_until(lambda: "CN=mallory is not among" in front_end.read_log(), "the rejection")
    assert not front_end.get_log_records("node", state="ready")


def get_unlisted_credential(pki):
    return {"host_cert": pki.cert("mallory"), "host_key": pki.key("mallory")}


@pytest.mark.parametrize(
    "security, sent, error",
    [
        ("certificate", b"\x63\0\0\0\0\0", "IPC version 99"),
        ("certificate", bytes([VERSION]) + b"\0\0\0\0\x03abc", "malformed"),
        ("certificate", bytes([VERSION]) + b"\0\xff\xff\xff\xff", "exceeds the limit"),
        ("no certificate", b"", "certificate"),
        ("no TLS", b"GET / HTTP/1.1\r\n\r\n", "http request"),
        ("no TLS", b"", "did not send Hello"),
    ],
)
def test_invalid_peer_is_dropped_with_cause(front_end, pki, security, sent, error):
    host, port = front_end.settings["nodes"]["listen"].split(":")
    context = ssl.create_default_context(capath=pki.ca_dir)
    if security == "certificate":
        context.load_cert_chain(pki.host_cert, pki.host_key)
    with contextlib.ExitStack() as stack, contextlib.suppress(ConnectionError, ssl.SSLError):
        peer = stack.enter_context(socket.create_connection((host, int(port)), DEFAULT_TIMEOUT_SECONDS))
        if security != "no TLS":
            peer = stack.enter_context(context.wrap_socket(peer, server_hostname="localhost"))
        peer.sendall(sent)
        while peer.recv(4096):
            pass

    assert error in front_end.wait_for_record("node", state="gone")["error"]


def build_mount_namespace_launcher(script):
    return [require_program("unshare", "util-linux"), "--mount", "sh", "-c", f'{script}; exec "$@"', "sh"]


def test_node_with_other_storage_is_rejected(needs_root, front_end, start_node):
    start_node()

    start_node(
        waits_until_ready=False,
        launcher=build_mount_namespace_launcher(f"mount -t tmpfs -o size=1m other {front_end.root}"),
    )

    assert "is not the same as the other nodes'" in front_end.wait_for_record("node", state="gone")["error"]
    assert len(front_end.get_log_records("node", state="ready")) == 1


def test_striped_upload_fails_if_node_storage_diverges(needs_root, front_end, start_node, login):
    start_node()
    diverging_node = start_node(launcher=build_mount_namespace_launcher("true"))
    run_program(
        "nsenter",
        "--mount",
        "--target",
        diverging_node.pid,
        "mount",
        "-t",
        "tmpfs",
        "-o",
        "size=1m",
        "other",
        front_end.root,
    )

    for _ in range(2):  # each node is the primary stripe once
        upload = ModeEUpload(login(front_end), f"STOR {front_end.path('f')}", striped=True)
        reply = upload.send(CONTENT, HEAD_RANGE).send(CONTENT, TAIL_RANGE, stripe=1).finish_upload()
        assert reply.code >= 400 and "this node's storage is not the same" in reply.text

    for view in (front_end.root, Path(f"/proc/{diverging_node.pid}/root{front_end.root}")):
        assert not (view / "f").exists()


def test_killed_local_node_fails_only_its_transfer_and_is_replaced(server, login):
    uploads = [start_upload(server, login, name) for name in "ab"]

    kill_and_wait(server.node_pids()[0])

    reply_codes = sorted(upload.send(CONTENT, TAIL_RANGE).finish_upload().code for upload in uploads)
    assert reply_codes == [226, 451]
    wait_for_nodes(server)


def test_busy_nodes_exit_after_front_end_is_killed(start_endpoint, login):
    server = start_endpoint(FREQUENT_MARKERS)
    start_upload(server, login, "f")
    nodes = server.node_pids()

    kill_and_wait(server.pid)

    assert len(nodes) == 2
    wait_until(lambda: all(map(has_exited, nodes)), "the nodes to exit")


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["front end", "every process"])
def test_sigterm_rejects_new_work_and_lets_transfer_finish(start_endpoint, login, send):
    server = start_endpoint(FREQUENT_MARKERS | {"nodes": {"local": 2}})
    upload, idle, nodes = start_upload(server, login, "f"), login(server), server.node_pids()

    send(server.pid, signal.SIGTERM)

    assert idle.read_reply().code == 421
    wait_until(lambda: not is_port_open(server.port), "the port to close")
    reply = upload.send(CONTENT, TAIL_RANGE).finish_upload()
    assert reply.code == 226
    assert server.process.popen.wait(DEFAULT_TIMEOUT_SECONDS) == 0
    assert all(map(has_exited, nodes))
    assert (server.root / "f").read_bytes() == CONTENT
    assert not [record for record in server.get_log_records() if "error" in record]


def test_transfer_that_exceeds_shutdown_grace_resumes_after_restart(start_endpoint, login):
    server = start_endpoint(FREQUENT_MARKERS | {"limits": {"shutdown_grace": 0.1}, "nodes": {"local": 1}})
    upload = start_upload(server, login, "f")

    exit_status = server.stop()
    assert exit_status == 0

    assert "shutting down" in upload.read_final_reply().text
    reply = resume_upload(server.start(), login, "f")
    assert reply.code == 226
    assert (server.root / "f").read_bytes() == CONTENT
