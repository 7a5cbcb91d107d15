"""Every firefly goes to a loopback socket of the test."""

import json
import re
import socket
from datetime import datetime

import pytest

from gftpd.config.endpoint import Config
from gftpd.config.load import ConfigError, parse_config
from gftpd.config.scitags import SciTagsSection
from gftpd.net import fireflies
from gftpd.net.connection import Connection
from gftpd.wire.addresses import Address
from tests.support.endpoint import Endpoint
from tests.support.ftp_client import RawFtpClient
from tests.support.globus import run_globus_url_copy
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS
from tests.webdav.client import Dav

CONTENT = bytes(100_000)
EXPORT_SCITAG, CLIENT_SCITAG = 2 << 6 | 3, 5 << 6 | 9


@pytest.fixture(scope="module")
def collector():
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(("127.0.0.1", 0))
        sock.settimeout(DEFAULT_TIMEOUT_SECONDS)
        yield sock


@pytest.fixture(scope="module")
def server(tmp_path_factory, pki, collector):
    """The export /tagged has a `scitag`, and the export / has none."""
    scitags = {"collector": f"127.0.0.1:{collector.getsockname()[1]}", "send_to_peer": False}
    settings = {"nodes": {"local": 1}, "https": {}, "scitags": scitags}
    endpoint = Endpoint(tmp_path_factory.mktemp("fireflies"), pki, settings)
    endpoint.update_config(
        {"export": [endpoint.make_export(), endpoint.make_export(path="/tagged", scitag=EXPORT_SCITAG)]}
    )
    (endpoint.root / "f").write_bytes(CONTENT)
    with endpoint:
        yield endpoint


def receive_fireflies(collector, count):
    datagrams = [collector.recv(1500).decode() for _ in range(count)]
    matches = [re.fullmatch(r"<134>1 (\S+) \S+ gftpd - firefly-json - (.*)", text) for text in datagrams]
    assert all(datetime.fromisoformat(match[1]).tzinfo for match in matches)
    return [json.loads(match[2]) for match in matches]


def summarize_firefly(firefly):
    context = firefly["context"]
    return firefly["flow-lifecycle"]["state"], context["experiment-id"], context["activity-id"]


def test_https_requests_with_one_tag_are_one_flow_from_the_sender(server, collector):
    client = Dav(server)

    statuses = [client("GET", "f", SciTag=value).status for value in ("64", "65536", "x", "\xb2", "9" * 5000)]
    statuses += [client("GET", "f", SciTag=CLIENT_SCITAG).status for _ in range(2)]
    statuses.append(client("PUT", "tagged/put", CONTENT).status)
    client_port = client.connection.sock.getsockname()[1]
    client.connection.close()
    received = receive_fireflies(collector, 4)

    assert statuses == [200] * 7 + [201]
    assert list(map(summarize_firefly, received)) == [
        ("start", 5, 9),
        ("end", 5, 9),
        ("start", 2, 3),
        ("end", 2, 3),
    ]
    addresses = {"afi": "ipv4", "protocol": "tcp", "src-ip": "127.0.0.1", "dst-ip": "127.0.0.1"}
    assert received[1]["flow-id"] == addresses | {"src-port": server.https_port, "dst-port": client_port}
    assert received[3]["flow-id"] == addresses | {"src-port": client_port, "dst-port": server.https_port}
    assert received[1]["usage"]["sent"] // len(CONTENT) == 2
    assert received[1]["flow-lifecycle"]["start-time"] < received[1]["flow-lifecycle"]["end-time"]


def test_gridftp_copy_marks_each_stream_at_both_ends(server, collector, pki):
    run_globus_url_copy("-p", 2, server.url("tagged/f"), server.url("tagged/copy"), env=pki.env())
    received = receive_fireflies(collector, 8)

    assert sorted(map(summarize_firefly, received)) == [("end", 2, 3)] * 4 + [("start", 2, 3)] * 4
    assert len({json.dumps(firefly["flow-id"]) for firefly in received}) == 2


def test_untagged_transfer_sends_no_firefly(server, collector, pki):
    with RawFtpClient.login(server, pki) as ftp:
        ftp.download("RETR /f")
        ftp.download("RETR /tagged/f")
    start, end = receive_fireflies(collector, 2)

    assert summarize_firefly(start) == ("start", 2, 3)
    assert end["usage"]["sent"] // len(CONTENT) == 1


def test_third_party_copy_marks_its_connection_to_the_remote_server(server, collector):
    client = Dav(server)
    authorization = f"Bearer {client.request_macaroon('f', 'DOWNLOAD')}"

    response = client(
        "COPY",
        "pulled",
        Source=server.https_url("f"),
        TransferHeaderAuthorization=authorization,
        SciTag=CLIENT_SCITAG,
    )
    [start] = receive_fireflies(collector, 1)

    assert response.copy_result == "success: Created"
    assert summarize_firefly(start) == ("start", 5, 9)
    assert start["flow-id"]["src-port"] == server.https_port
    assert start["flow-id"]["dst-port"] != client.connection.sock.getsockname()[1]


def test_default_destination_is_the_peer(monkeypatch):
    with (
        socket.socket(type=socket.SOCK_DGRAM) as peer_socket,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        peer_socket.bind(("127.0.0.1", 0))
        peer_socket.settimeout(DEFAULT_TIMEOUT_SECONDS)
        monkeypatch.setattr(fireflies, "PEER_PORT", peer_socket.getsockname()[1])
        connection = Connection.connect(Address(*listener.getsockname()), DEFAULT_TIMEOUT_SECONDS)

        fireflies.mark_flow(
            connection, fireflies.FlowLabel(fireflies.FireflySender(SciTagsSection()), 65, True)
        )
        connection.close()
        connection.close()

        assert list(map(summarize_firefly, receive_fireflies(peer_socket, 2))) == [
            ("start", 1, 1),
            ("end", 1, 1),
        ]


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("scitag = 64", "export.0..scitag"),
        ("[scitags]\nsend_to_peer = false", "scitags.send_to_peer"),
        ('[scitags]\ncollector = "host"', "scitags.collector"),
    ],
)
def test_invalid_setting_is_rejected_with_its_key(text, key):
    with pytest.raises(ConfigError, match=key):
        parse_config(f'[[export]]\npath = "/"\n{text}\n'.encode(), Config)
