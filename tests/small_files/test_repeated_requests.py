"""GET and PUT requests that repeat the head of the previous request on their connection."""

import json
import socket
import time

import pytest

from tests.support.admin import get_status
from tests.support.cli import run_operator_command
from tests.support.processes import wait_until


def describe_response(response):
    return response.status, [item for item in response.headers.items() if item[0] != "Date"], response.body


@pytest.mark.parametrize(
    ("name", "byte_range", "is_repeated"),
    [
        ("file", None, True),
        ("empty", None, True),
        ("file", "2-5", True),
        ("file", "0-9", True),
        ("file", "5-10", False),
        ("file", "10-11", False),
        ("file", "5-4", False),
        ("file", f"{10**18 - 2}-{10**18 - 1}", False),
        ("empty", "0-0", False),
        ("large", None, False),
        ("link", None, False),
        ("missing", None, False),
        ("directory", None, False),
        ("file/below", None, False),
    ],
)
def test_repeated_get_has_the_response_of_a_first_request(directory, name, byte_range, is_repeated):
    for file_name, content in {"file": b"0123456789", "empty": b"", "large": bytes(300_000)}.items():
        directory.write_file(file_name, content)
    (directory.root / "link").symlink_to("file")
    (directory.root / "directory").mkdir()
    headers = {"Range": f"bytes={byte_range}"} if byte_range else {}
    dav = directory.open_dav()
    first_response = dav("GET", name, User_Agent="other", **headers)
    dav("GET", "file", **dict.fromkeys(headers, "bytes=0-0"))

    response = dav("GET", name, **headers)

    assert describe_response(response) == describe_response(first_response)
    assert directory.read_batches("read") == [[name]] * is_repeated


def test_repeated_put_returns_etag_and_stores_checksum(directory):
    dav = directory.open_dav()
    first_response = dav("PUT", "first", b"first")

    response = dav("PUT", "file", b"Wikipedia")
    head = dav("HEAD", "file", Want_Digest="adler32")

    assert (response.status, response.headers.keys()) == (201, first_response.headers.keys())
    assert (head.headers["ETag"], head.headers["Digest"]) == (response.headers["ETag"], "adler32=11e60398")
    assert directory.read_batches("store") == [["file"]]


@pytest.mark.parametrize("headers", [{"If_None_Match": "*"}, {"Digest": "adler32=00620062"}])
def test_repeated_put_with_condition_or_digest_is_checked_each_time(directory, headers):
    dav = directory.open_dav()

    statuses = [dav("PUT", "file", content, **headers).status for content in (b"a", b"b")]

    assert statuses == [201, 412]
    assert directory.read_files() == {"file": b"a"}


def test_repeated_put_does_not_replace_write_once_file(create_directory):
    directory = create_directory("once")
    dav = directory.open_dav()

    statuses = [dav("PUT", name, content).status for name, content in (("a", b"1"), ("b", b"2"), ("b", b"3"))]

    assert statuses == [201, 201, 409]
    assert directory.read_batches("store") == [["b"]]
    assert directory.read_files() == {"a": b"1", "b": b"2"}


@pytest.mark.parametrize("name", ["outside", "scope/link", "scope/../outside"])
@pytest.mark.parametrize(("method", "body"), [("GET", None), ("PUT", b"new")])
def test_repeated_request_outside_token_scope_gets_403(directory, method, body, name):
    (directory.root / "scope").mkdir()
    (directory.root / "scope/link").symlink_to("../outside")
    for file_name in ("scope/file", "outside"):
        directory.write_file(file_name, b"old")
    token = directory.open_dav().request_macaroon("scope", "DOWNLOAD,UPLOAD,DELETE,LIST")
    dav = directory.open_dav(token=token)

    statuses = [dav(method, path, body).status for path in ("scope/file", "scope/file", name)]

    assert statuses == [201 if body else 200] * 2 + [403]
    assert directory.read_batches("store" if body else "read") == [["file"]]
    assert directory.read_files() == {"outside": b"old"}


def test_repeated_put_with_token_that_cannot_delete_does_not_overwrite(directory):
    dav = directory.open_dav(token=directory.open_dav().request_macaroon("", "UPLOAD"))

    statuses = [dav("PUT", "file", content).status for content in (b"old", b"new")]

    assert statuses == [201, 403]
    assert directory.read_files() == {"file": b"old"}


def test_repeated_get_after_token_expiry_gets_401(directory):
    directory.write_file("file", b"data")
    body = json.dumps({"caveats": ["activity:DOWNLOAD,LIST"], "validity": "PT2S"})
    response = directory.open_dav()("POST", "", body, Content_Type="application/macaroon-request")
    expiry_time = time.monotonic() + 2
    dav = directory.open_dav(token=json.loads(response.body)["macaroon"])
    statuses = [dav("GET", "file").status for _ in range(2)]

    time.sleep(max(expiry_time - time.monotonic(), 0))
    statuses.append(dav("GET", "file").status)

    assert statuses == [200, 200, 401]
    assert directory.read_batches("read") == [["file"]]


def test_cancel_of_hung_repeated_put_sends_error_and_publishes_nothing_later(directory, batch_log):
    dav, path = directory.open_dav(), directory.path("file")
    dav("PUT", "first", b"first")
    batch_log.hung_barrier.close()
    dav.connection.request("PUT", path, b"data")
    batch_log.hung_barrier.wait_for_waiter()

    wait_until(lambda: run_operator_command(directory.server, "cancel", "--path", path).stdout, "the PUT")
    response = dav.connection.getresponse()
    batch_log.hung_barrier.open()
    wait_until(lambda: not list(directory.root.glob(".*")), "the staging file to be removed")
    records = directory.wait_for_transfers(1, path=path)

    assert response.status >= 400 and b"the operator cancelled" in response.read()
    assert directory.read_files() == {"first": b"first"}
    assert [record["result"] for record in records] == ["failed"]


def test_cancel_of_repeated_get_whose_client_does_not_read_closes_the_connection(directory):
    path, request_count, size = directory.write_file("file", bytes(250_000)), 40, 250_000
    request = f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n"

    def get_blocked_transfers():
        return [item for item in get_status(directory.server)["transfers"] if item["seconds"] >= 0.3]

    with directory.open_dav().send_raw(request * request_count) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
        wait_until(get_blocked_transfers, "a response to block")
        run_operator_command(directory.server, "cancel", "--path", path)
        directory.wait_for_transfers(1, result="failed")
        byte_count = sum(map(len, iter(lambda: sock.recv(1 << 16), b"")))
    complete_count = len(directory.wait_for_transfers(0, result="ok"))

    assert directory.read_batches("read")
    assert byte_count // size == complete_count < request_count
