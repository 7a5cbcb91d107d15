"""The configurations in examples/cluster: three endpoints behind HAProxy, and a short campaign on them."""

import contextlib
import http.client
import socket

import pytest

from tests.cluster.campaign import SETTINGS, Campaign
from tests.cluster.example import BALANCER_SOURCE, SERVER_NAMES, ExampleCluster
from tests.support.admin import get_status
from tests.support.cli import run_operator_command
from tests.support.ftp_client import RawFtpClient, format_host_port, parse_addresses, read_to_end
from tests.support.gfal import run_gfal_tool
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS, wait_until
from tests.webdav.client import Dav

CLIENT_HOST = "127.0.0.77"
FORGED_HEADER = b"PROXY TCP4 192.0.2.66 127.0.0.11 1000 2000\r\n"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, pki, shared_postgres, minio):
    with ExampleCluster(tmp_path_factory.mktemp("cluster"), pki, shared_postgres, minio, SETTINGS) as cluster:
        yield cluster


def connect_from(source_host, host, port):
    return socket.create_connection((host, port), DEFAULT_TIMEOUT_SECONDS, (source_host, 0))


def wait_for_record(cluster, event, **fields):
    def find_records():
        return [record for server in cluster.endpoints for record in server.get_log_records(event, **fields)]

    return wait_until(find_records, f"a {event} record with {fields}")[-1]


def test_https_request_through_haproxy_is_logged_with_real_client(cluster):
    dav = Dav(cluster)
    dav.connection.source_address = (CLIENT_HOST, 0)

    response = dav("DELETE", "disk/absent")

    assert response.status == 404
    assert wait_for_record(cluster, "audit", path="/disk/absent")["client"] == CLIENT_HOST


def test_passive_replies_through_haproxy_name_the_endpoint(cluster, pki):
    with RawFtpClient.login(cluster, pki) as ftp:
        [(host, _)] = parse_addresses(ftp.command("PASV"))
        extended_reply = ftp.command("EPSV")

    assert host in ("127.0.0.11", "127.0.0.12", "127.0.0.13")
    assert f"(|1|{host}|" in extended_reply.text


def test_gfal2_with_epsv_lists_through_haproxy(cluster, pki):
    result = run_gfal_tool("ls", "-D", "GRIDFTP PLUGIN:IPV6=true", cluster.url(), env=pki.env())

    assert sorted(result.stdout.split()) == ["disk", "objects"]


def test_address_rule_applies_to_client_in_proxy_header(cluster, pki, monkeypatch):
    """The balancer is on loopback, so it may name a loopback address in PORT. A remote client may not."""
    sock = connect_from(BALANCER_SOURCE, "127.0.0.11", cluster.port)
    sock.sendall(FORGED_HEADER)
    monkeypatch.setattr(socket, "create_connection", lambda *_, **__: sock)

    with RawFtpClient.login(cluster, pki) as ftp:
        reply = ftp.command(f"PORT {format_host_port(('127.0.0.1', cluster.port))}")
        ftp.command("DELE /disk/absent-over-ftp")

    assert reply.code == 504 and "loopback" in reply.text
    assert wait_for_record(cluster, "audit", path="/disk/absent-over-ftp")["client"] == "192.0.2.66"


def test_forged_header_on_control_connection_is_an_unknown_command(cluster, pki):
    with RawFtpClient(cluster.port, "127.0.0.11") as ftp:
        reply = ftp.command(FORGED_HEADER.rstrip())
        ftp.authenticate_gsi(pki.proxy("alice"), pki.ca_dir)
        ftp.log_in_as(":globus-mapping:")
        ftp.command("DELE /disk/forged")

    assert reply.code >= 500
    assert wait_for_record(cluster, "audit", path="/disk/forged")["client"] == "127.0.0.1"


@pytest.mark.parametrize("host", ["127.0.0.11", "127.0.0.1"], ids=["direct", "through haproxy"])
def test_forged_header_before_tls_is_a_failed_handshake(cluster, host):
    client_host = host.replace("127.0.0.", "127.0.1.")

    with connect_from(client_host, host, cluster.https_port) as sock:
        sock.sendall(FORGED_HEADER)

        assert wait_for_record(cluster, "login", client=client_host)["result"] == "refused"


@pytest.mark.parametrize("port_name", ["port", "https_port"])
def test_balancer_connection_without_header_is_closed(cluster, port_name):
    cluster.endpoints[0].reset_log()

    with connect_from(BALANCER_SOURCE, "127.0.0.11", getattr(cluster, port_name)) as sock:
        sock.sendall(b"USER anonymous\r\n")
        with contextlib.suppress(ConnectionResetError):
            assert read_to_end(sock) == b""

    assert "PROXY protocol header" in cluster.endpoints[0].wait_for_record("network")["error"]


def test_header_in_single_bytes_precedes_tls(cluster):
    dav, sock = Dav(cluster), connect_from(BALANCER_SOURCE, "127.0.0.11", cluster.https_port)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in FORGED_HEADER:
        sock.sendall(bytes([byte]))
    dav.connection = http.client.HTTPConnection("localhost")
    dav.connection.sock = dav.tls.wrap_socket(sock, server_hostname="localhost")

    dav("DELETE", "disk/fragmented")

    assert wait_for_record(cluster, "audit", path="/disk/fragmented")["client"] == "192.0.2.66"


def test_status_lists_every_endpoint(cluster):
    endpoint = cluster.endpoints[0]
    wait_until(
        lambda: [row["health"] for row in get_status(endpoint)["cluster"]] == ["ok"] * len(SERVER_NAMES),
        "three healthy endpoints",
    )

    result = run_operator_command(endpoint, "status")

    assert result.exit_status == 0
    assert all(f"gsiftp://127.0.0.1{number}:{cluster.port}" in result.stdout for number in (1, 2, 3))
    assert result.stdout.count("this endpoint") == 1


def test_copies_survive_killed_and_drained_endpoints(cluster, globus):
    """It is last, since it leaves one endpoint. `python -m tests.cluster.campaign` is the long form."""
    campaign = Campaign(cluster, globus)

    with campaign.run_copy_load(globus_exports=["/objects"], gfal_exports=["/disk"]):
        campaign.kill_endpoint("/objects", range(3))
    with campaign.run_https_load():
        campaign.drain_endpoint(range(3))

    campaign.check_events()
    assert campaign.counts["copies by globus-url-copy"] and campaign.counts["copies by gfal2"]
