"""Limits on lines, sessions, ports, disk space and memory, and timeouts."""

import socket
from pathlib import Path

import pytest

from tests.support.files import compute_fingerprint, write_random_file
from tests.support.ftp_client import RawFtpClient, parse_addresses, read_to_end
from tests.support.processes import allocate_port, require_program, run_program, wait_until

ONE_NODE = {"nodes": {"local": 1}}


def assert_disconnected_with_reply(ftp, code, expected_text):
    reply = ftp.read_reply()
    assert reply.code == code and expected_text in reply.text
    with pytest.raises((EOFError, ConnectionError)):
        ftp.read_reply()


def test_line_limit_is_64_kib_before_login_and_1_mib_after(ftp, endpoint):
    with RawFtpClient(endpoint.port) as unauthenticated:
        unauthenticated.socket.sendall(b"x" * 65537)
        assert_disconnected_with_reply(unauthenticated, 500, "65536 bytes")
    ftp.expect("REST " + ",".join(f"{start}-{start + 1}" for start in range(0, 40_000, 2)), 350)
    ftp.expect('ERET m="' + '" ' * 300_000 + "\nf", 501, 553)  # the worst case for its pattern
    ftp.socket.sendall(b"x" * (2**20 + 1))
    assert_disconnected_with_reply(ftp, 500, "1048576 bytes")


def test_session_limit_login_timeout_and_idle_timeout_return_421(start_endpoint, pki):
    server = start_endpoint(ONE_NODE | {"limits": {"sessions": 2}})
    with RawFtpClient.login(server, pki) as idle, RawFtpClient(server.port) as unauthenticated:
        with RawFtpClient(server.port) as third:
            assert (third.greeting.code, third.greeting.text) == (421, "Too many sessions: the limit is 2.")
        server.reload({"limits": {"login_timeout": 0.1}})
        assert_disconnected_with_reply(unauthenticated, 421, "No login within 0.1 s")
        idle.expect("NOOP", 200)
        server.reload({"limits": {"login_timeout": 60, "idle_timeout": 0.1}})
        assert_disconnected_with_reply(idle, 421, "Idle for 0.1 s")
    with RawFtpClient(server.port) as new_client:
        assert new_client.greeting.code == 220


def test_absent_or_stalled_data_peer_fails_transfer(start_endpoint, pki):
    server = start_endpoint(
        ONE_NODE | {"limits": {"connect_timeout": 0.3, "stall_timeout": 0.5, "streams": 2}}
    )
    old_content = write_random_file(server.root / "f", 10)
    with RawFtpClient.login(server, pki) as ftp:
        ftp.request_passive_address()
        reply = ftp.expect("STOR f", 425)
        assert "no data from the peer in 0.3 s" in reply.text
        ftp.connect_passive().sendall(b"half")
        reply = ftp.expect("STOR f", 426)
        assert "the peer was inactive for 0.5 s" in reply.text
        ftp.listen_active().close()
        reply = ftp.expect("RETR f", 425)
        assert "Connection refused" in reply.text
        ftp.expect("SPOR" + " 127,0,0,1,4,0" * 3, 501)
    assert (server.root / "f").read_bytes() == old_content


def test_single_data_port_is_shared_sequentially(start_endpoint, pki):
    port = allocate_port()
    server = start_endpoint({"gridftp": {"data_ports": port}})
    with RawFtpClient.login(server, pki) as first, RawFtpClient.login(server, pki) as second:
        for index in range(30):
            reply = first.upload("STOR f", b"%d" % index)
            assert reply.code == 226
            downloaded = second.download("RETR f")
            assert downloaded == b"%d" % index
        data = first.connect_passive()
        second.send("PASV")
        first.expect("RETR f", 226)
        received = read_to_end(data)
        assert received == b"29"
        reply = second.read_reply()
        assert parse_addresses(reply) == [("127.0.0.1", port)]
        server.reload({"limits": {"port_wait": 0.1}})
        server.wait_for_record("reload", result="ok")
        reply = first.expect("PASV", 425)
        assert "no data port is free" in reply.text
        second.close()
        wait_until(lambda: first.command("PASV").code == 227, "the port to come back")


def test_passive_reply_has_data_address_and_skips_bound_port(start_endpoint, pki):
    port = allocate_port(2)
    settings = {"data_address": "192.0.2.7", "data_ports": f"{port}-{port + 1}"}
    server = start_endpoint(ONE_NODE | {"gridftp": settings})
    content = write_random_file(server.root / "f", 10)
    with socket.create_server(("127.0.0.1", port)), RawFtpClient.login(server, pki) as ftp:
        for verb in ("PASV", "SPAS"):
            reply = ftp.command(verb)
            assert parse_addresses(reply) == [("192.0.2.7", port + 1)]
        data = ftp.connect(("127.0.0.1", port + 1))  # where the router would send it
        ftp.expect("RETR f", 226)
        received = read_to_end(data)
        assert received == content


def test_full_disk_keeps_old_file_and_frees_staged_data(start_endpoint, pki, tmp_path):
    unshare = [require_program("unshare", "util-linux"), "--map-root-user", "--mount"]
    if run_program(*unshare, "true", check=False).returncode:
        pytest.skip("this account may not make a mount namespace")
    launcher = [*unshare, "sh", "-c", 'mount -t tmpfs -o size=1m tmpfs "$0" && exec "$@"', tmp_path]
    server = start_endpoint(ONE_NODE | {"security": {"run_as": "root"}}, root=tmp_path, launcher=launcher)
    with RawFtpClient.login(server, pki) as ftp:
        reply = ftp.upload("STOR f", b"old")
        assert reply.code == 226
        reply = ftp.upload("STOR f", bytes(2 << 20))
        assert reply.code == 552 and "No space left" in reply.text
        downloaded = ftp.download("RETR f")
        assert downloaded == b"old"
        reply = ftp.upload("STOR g", b"x" * 900_000)
        assert reply.code == 226
        downloaded = ftp.download("RETR g")
        assert compute_fingerprint(downloaded) == compute_fingerprint(b"x" * 900_000)


def test_node_memory_is_independent_of_file_size(start_endpoint, pki):
    server = start_endpoint(ONE_NODE)
    [node] = server.node_pids()

    def measure_peak_kib(size):
        with RawFtpClient.login(server, pki) as ftp:
            reply = ftp.upload("STOR f", bytes(size))
            assert reply.code == 226
            downloaded = ftp.download("RETR f")
            assert len(downloaded) == size
            ftp.expect("CKSM CRC32C 0 -1 f", 213)
            ftp.expect("DELE f", 250)
        return int(Path(f"/proc/{node}/status").read_text().partition("VmHWM:")[2].split()[0])

    baseline_kib = measure_peak_kib(16 << 20)
    assert measure_peak_kib(128 << 20) - baseline_kib < 16 << 10
