"""Under DCAU N, another host connects to the passive port of a stream mode upload before the sender."""

import contextlib
import socket

import pytest

from tests.concurrency.helpers import read_files
from tests.support.ftp_client import RawFtpClient

HTTP_REQUEST = b"GET / HTTP/1.0\r\n\r\n"


def upload_from_other_host(endpoint, data, announced_size, transfer_type="I"):
    """Send STOR from 127.0.0.1 and `data` from 127.0.0.2, and return the final reply."""
    with RawFtpClient.login(endpoint, endpoint.pki) as ftp:
        ftp.expect(f"TYPE {transfer_type}", 200)
        if announced_size is not None:
            ftp.expect(f"ALLO {announced_size}", 200)
        address = ftp.request_passive_address()
        ftp.send(f"STOR {endpoint.path('f')}")
        with (
            socket.create_connection(address, source_address=("127.0.0.2", 0)) as data_socket,
            contextlib.suppress(ConnectionError),
        ):
            data_socket.sendall(data)
        return ftp.read_final_reply()


@pytest.mark.parametrize(
    ("announced_size", "cause"),
    [(None, "needs ALLO"), (0, "after ALLO 0"), (5, "after ALLO 5"), (1000, "18 of 1000")],
)
@pytest.mark.parametrize("transfer_type", "IA")
def test_stray_data_from_other_host_returns_426(endpoint_pair, announced_size, cause, transfer_type):
    endpoint, _ = endpoint_pair
    (endpoint.root / "f").write_bytes(b"initial")

    reply = upload_from_other_host(endpoint, HTTP_REQUEST, announced_size, transfer_type)

    assert reply.code == 426
    assert cause in reply.text
    assert read_files(endpoint.root) == {"f": b"initial"}


@pytest.mark.parametrize(("content", "announced_size"), [(b"content", 7), (b"", 0), (b"", None)])
def test_announced_or_empty_file_from_other_host_is_stored(endpoint_pair, content, announced_size):
    endpoint, _ = endpoint_pair

    reply = upload_from_other_host(endpoint, content, announced_size)

    assert reply.code == 226
    assert read_files(endpoint.root) == {"f": content}


@pytest.mark.parametrize(("size_difference", "code"), [(-1, 426), (0, 226), (50_000, 226), (50_001, 426)])
def test_ascii_data_from_other_host_may_announce_stored_or_sent_size(endpoint_pair, size_difference, code):
    endpoint, _ = endpoint_pair
    (endpoint.root / "f").write_bytes(b"initial")
    text = b"line\n" * 50_000

    reply = upload_from_other_host(endpoint, text.replace(b"\n", b"\r\n"), len(text) + size_difference, "A")

    assert reply.code == code
    assert read_files(endpoint.root)["f"] == (text if code == 226 else b"initial")
