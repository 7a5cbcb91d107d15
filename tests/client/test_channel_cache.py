"""Consecutive small transfers share a data connection, and survive its loss."""

import errno
import multiprocessing
import os
import socket

import psutil
import pytest

from gftpd.client import Client, channel_cache, channels
from gftpd.net.channel_security import DataChannelSecurity
from gftpd.wire.addresses import Address
from tests.faults.crashes import kill_nodes, wait_for_nodes
from tests.support.files import compute_fingerprint, snapshot_directory, write_random_file
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS, allocate_port, is_port_open, wait_until

UNCACHED_COUNT = channels._MAX_UNCACHED_DOWNLOADS
CONTENTS = {f"f{size}": os.urandom(size) for size in (*range(1, 20), 70_000, 900_000)}


@pytest.fixture(autouse=True)
def long_timeouts(monkeypatch):
    monkeypatch.setattr(channel_cache, "_IDLE_TIMEOUT_SECONDS", DEFAULT_TIMEOUT_SECONDS)
    monkeypatch.setattr(channels, "_INBOUND_TIMEOUT_SECONDS", DEFAULT_TIMEOUT_SECONDS)


@pytest.fixture
def client(storage_options):
    with Client(**storage_options) as client:
        yield client


@pytest.fixture
def handshakes(monkeypatch):
    """Record for each data connection whether the server opened it."""

    def record_direction(security, connection, accepted, real=DataChannelSecurity.secure_connection):
        directions.append(accepted)
        real(security, connection, accepted)

    directions = []
    monkeypatch.setattr(DataChannelSecurity, "secure_connection", record_direction)
    return directions


def read_repeatedly(client, server):
    content = write_random_file(server.root / "f", 100)
    chunks = [client.read(server.url("f"), start, 7) for start in range(2 * UNCACHED_COUNT)]
    assert chunks == [content[start : start + 7] for start in range(2 * UNCACHED_COUNT)]


@pytest.mark.parametrize("encrypt", [False, True])
def test_consecutive_writes_and_reads_reuse_one_connection(storage_options, server, handshakes, encrypt):
    with Client(**storage_options, encrypt=encrypt) as client:
        for name, content in CONTENTS.items():
            client.write(server.url(name), content)
        assert handshakes == [False]
        contents = {name: client.read(server.url(name)) for name in CONTENTS}
    assert contents == CONTENTS
    assert handshakes == [False] * (1 + UNCACHED_COUNT) + [True]
    assert snapshot_directory(server.root) == {
        name: compute_fingerprint(content) for name, content in CONTENTS.items()
    }


def test_transfer_types_can_alternate(client, server, local):
    read_repeatedly(client, server)
    for name in ("f1", "f70000"):
        client.write(server.url(name), CONTENTS[name])
        client.copy(server.url(name), server.url("copy"))
        data = client.read(server.url("copy"))
        assert data == CONTENTS[name]
        client.copy(server.url("copy"), local.url("copy"))
        assert (local.root / "copy").read_bytes() == CONTENTS[name]


def test_idle_timeout_closes_listening_port(client, endpoint, handshakes, monkeypatch):
    port = allocate_port()
    monkeypatch.setenv("GLOBUS_TCP_PORT_RANGE", f"{port},{port}")
    monkeypatch.setattr(channel_cache, "_IDLE_TIMEOUT_SECONDS", 0.05)
    read_repeatedly(client, endpoint)
    assert True in handshakes
    wait_until(lambda: not is_port_open(port), "the port to close")


def test_port_exhaustion_does_not_force_passive_mode(client, endpoint, handshakes, monkeypatch):
    port = allocate_port()
    monkeypatch.setenv("GLOBUS_TCP_PORT_RANGE", f"{port},{port}")
    with socket.create_server(("127.0.0.1", port)):
        read_repeatedly(client, endpoint)
    read_repeatedly(client, endpoint)
    assert handshakes == [False] * 2 * UNCACHED_COUNT + [True]


@pytest.mark.parametrize("is_detected_when_idle", [True, False], ids=["beforehand", "in use"])
def test_lost_cached_connection_is_replaced(client, start_endpoint, monkeypatch, is_detected_when_idle):
    def restart_nodes():
        kill_nodes(server)
        wait_for_nodes(server)

    server = start_endpoint({"nodes": {"local": 1}})
    if not is_detected_when_idle:
        monkeypatch.setattr(channel_cache, "_is_reusable", lambda _: True)
    read_repeatedly(client, server)
    restart_nodes()
    read_repeatedly(client, server)
    client.write(server.url("f"), b"old")
    restart_nodes()
    client.write(server.url("f"), b"new")
    assert (server.root / "f").read_bytes() == b"new"


def test_reads_fall_back_to_passive_mode(client, endpoint, handshakes, monkeypatch):
    def request_unreachable_address(session, _addresses, streams, real=channels.request_active_mode):
        requests.append(session)
        real(session, [Address("127.0.0.1", allocate_port())], streams)

    requests = []
    monkeypatch.setattr(channels, "request_active_mode", request_unreachable_address)
    read_repeatedly(client, endpoint)
    assert (len(requests), handshakes) == (1, [False] * 2 * UNCACHED_COUNT)


def test_passive_client_never_listens(storage_options, endpoint, handshakes):
    with Client(**storage_options, passive=True) as client:
        read_repeatedly(client, endpoint)
    assert handshakes == [False] * 2 * UNCACHED_COUNT


@pytest.mark.parametrize("new_size", [10, 100, 200])
def test_replaced_file_raises_estale(client, server, new_size):
    read_repeatedly(client, server)
    file = client.open(server.url("f"))
    write_random_file(server.root / "new", new_size)
    (server.root / "new").replace(server.root / "f")
    with pytest.raises(OSError) as raised:
        file.read(0, 100)
    assert raised.value.errno == errno.ESTALE


def test_forked_process_does_not_use_parent_connection(client, endpoint, handshakes):
    read_repeatedly(client, endpoint)
    child = multiprocessing.get_context("fork").Process(target=read_repeatedly, args=(client, endpoint))
    child.start()
    child.join(30)
    read_repeatedly(client, endpoint)
    assert (child.exitcode, handshakes.count(True)) == (0, 1)


def test_close_releases_listening_ports(client, endpoint):
    def get_listening_addresses():
        return {
            connection.laddr
            for connection in psutil.Process().net_connections()
            if connection.status == psutil.CONN_LISTEN
        }

    before = get_listening_addresses()
    read_repeatedly(client, endpoint)
    client_addresses = get_listening_addresses() - before
    client.close()
    assert len(client_addresses) == 1 and not client_addresses & get_listening_addresses()
