"""HTTP syntax, framing and limits."""

import socket

import pytest

from gftpd.webdav.framing import format_headers
from tests.support.files import compute_fingerprint, snapshot_directory, write_random_file
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS
from tests.webdav.client import Dav, read_status

ENTITY_EXPANSION = '<!DOCTYPE a [<!ENTITY b "c"><!ENTITY d "&b;&b;">]><propfind xmlns="DAV:">&d;</propfind>'
PUT = "PUT {path} HTTP/1.1\r\nHost: h\r\n"
CHUNKED_PUT = f"{PUT}Transfer-Encoding: chunked\r\n\r\n"
MALFORMED_REQUESTS = [
    ("nonsense\r\n\r\n", 400, "malformed"),
    ("\r\n\r\n", 400, "version"),
    ("GET /\r\n\r\n", 400, "version"),
    ("GET / HTTP/1.1\nHost: h\n\n", 400, "malformed"),
    ("GET / HTTP/1.1\r\nHost: h\r\n\n", 400, "malformed"),
    ("GET / HTTP/1.1\r\n\r\n", 400, "one Host"),
    ("GET / HTTP/1.1\r\nHost: a\r\nHost: b\r\n\r\n", 400, "one Host"),
    ("GET / HTTP/1.1\r\nHost: h\r\nX: " + "x" * 100_000 + "\r\n\r\n", 431, "exceed 65536 bytes"),
    ("GET f HTTP/1.1\r\nHost: h\r\n\r\n", 400, "malformed"),
    ("LOCK / HTTP/1.1\r\nHost: h\r\n\r\n", 405, "not supported"),
    (f"{PUT}Content-Length: -1\r\n\r\n", 400, "malformed"),
    (f"{PUT}Content-Length : 1\r\n\r\nx", 400, "malformed"),
    (f"{PUT}Content-Length: 1\r\nContent-Length: 2\r\n\r\nxx", 400, "malformed"),
    (f"{PUT}X: a\r\n Content-Length: 1\r\n\r\nx", 400, "malformed"),
    (f"{PUT}X: a\nContent-Length: 1\r\n\r\nx", 400, "malformed"),
    (f"{PUT}X: a\rContent-Length: 1\r\n\r\nx", 400, "malformed"),
    (f"{PUT}Content-Length: 99999999999999999999\r\n\r\n", 400, "malformed"),
    (f"{PUT}Content-Length: 9223372036854775807\r\n\r\n", 413, "too large"),
    (f"{PUT}Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", 400, "malformed"),
    (f"{PUT}Transfer-Encoding: gzip, chunked\r\n\r\n", 501, "only supported"),
    ("PUT {path} HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400, "requires HTTP/1.1"),
    (f"{CHUNKED_PUT}xyz\r\n", 400, "chunked encoding"),
    (f"{CHUNKED_PUT}1\nx\r\n0\r\n\r\n", 400, "chunked encoding"),
    (f"{CHUNKED_PUT}1\r\nxy\r\n0\r\n\r\n", 400, "chunked encoding"),
    (f"{CHUNKED_PUT}0\r\nGET / HTTP/1.1\r\n\r\n", 400, "trailers"),
    (f"{CHUNKED_PUT}1\r\nx\r\n0\r\nDigest: adler32=00000001\r\n\r\n", 501, "checksum in a trailer"),
    (f"{PUT}Content-Range: bytes 0-0/9\r\nContent-Length: 1\r\n\r\nx", 400, "Content-Range"),
    (f"{PUT}Digest: md5=?\r\nContent-Length: 1\r\n\r\nx", 400, "digest is malformed"),
    ("PUT {path}%0d%0aX HTTP/1.1\r\nHost: h\r\n\r\n", 400, "line break"),
    ("PUT {path}/.gftpd-x HTTP/1.1\r\nHost: h\r\n\r\n", 403, "reserved"),
    ("PUT {path}" + "x" * 5000 + " HTTP/1.1\r\nHost: h\r\n\r\n", 414, "too long"),
]


@pytest.mark.parametrize(("text", "status", "cause"), MALFORMED_REQUESTS, ids=range(len(MALFORMED_REQUESTS)))
def test_malformed_request_is_rejected_and_stores_nothing(dav, https_endpoint, text, status, cause):
    response = dav.send_raw(text.format(path=https_endpoint.path("f"))).recv(65536).decode()

    assert response.startswith(f"HTTP/1.1 {status} ")
    assert cause in response.partition("\r\n\r\n")[2]
    assert not snapshot_directory(https_endpoint.root)


@pytest.mark.parametrize(
    ("body", "depth", "status", "cause"),
    [
        (ENTITY_EXPANSION, 0, 400, b"without a DTD"),
        ("<a>", 0, 400, b"well-formed"),
        ("<a>" * 9000 + "</a>" * 9000, 0, 400, b"DAV:propfind"),
        (" " * 70_000, 0, 413, b"65536 bytes"),
        (f'<propfind xmlns="DAV:"><prop>{"<a/>" * 100}</prop></propfind>', 1, 400, b"64 properties"),
        ("", "infinity", 403, b"Depth"),
        ("", 2, 400, b"Depth"),
    ],
    ids=range(7),
)
def test_propfind_beyond_limits_is_rejected(dav, body, depth, status, cause):
    response = dav("PROPFIND", "", body, Depth=depth)

    assert response.status == status
    assert cause in response.body


@pytest.mark.parametrize("prefix", ["../../", "%2e%2e/%2E%2e/", "..%2f..%2F", "link/"])
def test_path_traversal_does_not_leave_export(dav, https_endpoint, prefix):
    (https_endpoint.root / "link").symlink_to(https_endpoint.directory)

    response = dav("GET", f"{prefix}gftpd.toml")

    assert response.status in (403, 404)


def test_missing_handshake_or_headers_time_out(start_endpoint):
    server = start_endpoint({"https": {"header_timeout": 2}, "nodes": {"local": 1}})
    with socket.create_connection(("127.0.0.1", server.https_port), DEFAULT_TIMEOUT_SECONDS) as silent_socket:
        status = read_status(Dav(server).send_raw("GET / HTTP/1.1\r\nHost: h\r\n"))

        assert status == 408
        assert silent_socket.recv(1) == b""


def test_rejected_body_is_not_parsed_as_request(dav, https_endpoint):
    write_random_file(https_endpoint.root / "f", 1)
    body = f"DELETE {https_endpoint.path('f')} HTTP/1.1\r\nHost: h\r\n\r\n"

    sock = dav.send_raw(f"{PUT.format(path=https_endpoint.path())}Content-Length: {len(body)}\r\n\r\n{body}")

    assert sock.makefile("rb").read().count(b"HTTP/1.1 ") == 1
    assert (https_endpoint.root / "f").exists()


def test_304_response_has_no_body(dav, https_endpoint):
    write_random_file(https_endpoint.root / "f", 1)

    sock = dav.send_raw(f"GET {https_endpoint.path('f')} HTTP/1.0\r\nIf-None-Match: *\r\n\r\n")

    head, _, body = sock.makefile("rb").read().partition(b"\r\n\r\n")
    assert (head.split()[1], body) == (b"304", b"")


@pytest.mark.parametrize("write_size", [1, 10_000])
@pytest.mark.parametrize(
    "put",
    [
        f"{PUT}Content-Length: 3\r\n\r\nabc",
        f"{PUT}Connection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: 3\r\n\r\nabc\r\n",
        f"{CHUNKED_PUT}1;name=value\r\na\r\n02\r\nbc\r\n0\r\nX-Trailer: 1\r\n\r\n",
    ],
    ids=range(3),
)
def test_pipelined_requests_get_responses_in_order(dav, https_endpoint, put, write_size):
    data = (put + "GET {path} HTTP/1.0\r\n\r\n").format(path=https_endpoint.path("f")).encode()
    sock = dav.send_raw(b"")

    for offset in range(0, len(data), write_size):
        sock.sendall(data[offset : offset + write_size])

    output = sock.makefile("rb").read()
    assert output.startswith(b"HTTP/1.1 201")
    assert output.endswith(b"\r\n\r\nabc")


def test_request_line_may_have_absolute_url(dav, https_endpoint):
    content = write_random_file(https_endpoint.root / "f", 10)
    source, destination = https_endpoint.https_url("f"), https_endpoint.https_url("g")

    sock = dav.send_raw(f"MOVE {source}?a=b HTTP/1.1\r\nHost: ignored\r\nDestination: {destination}\r\n\r\n")

    assert read_status(sock) == 201
    assert snapshot_directory(https_endpoint.root) == {"g": compute_fingerprint(content)}


def test_http_1_0_listing_is_not_chunked(dav, https_endpoint):
    for index in range(450):
        write_random_file(https_endpoint.root / f"f{index}", 1)

    output = dav.send_raw(f"GET {https_endpoint.path()} HTTP/1.0\r\n\r\n").makefile("rb").read()
    chunked_page = dav("GET").body

    assert output.partition(b"\r\n\r\n")[2] == chunked_page
    assert chunked_page.count(b">f") == 450


@pytest.mark.parametrize("value", ["a\r\nSet-Cookie: b", "a\nb", "a\0", "\u010a"])
def test_header_value_cannot_inject_another_header(value):
    with pytest.raises(ValueError, match="control character"):
        format_headers({"Digest": value})
