"""GET, HEAD and PUT."""

import base64
import email
import hashlib
import os
import zlib

import pytest

from tests.support.files import compute_fingerprint, snapshot_directory, write_random_file
from tests.support.processes import wait_until
from tests.webdav.client import read_status


def encode_base64(data):
    return base64.b64encode(data).decode()


@pytest.mark.parametrize("size", [0, 1, 70_000, 9_000_001])
def test_put_then_get_returns_content_and_checksum_on_one_connection(dav, https_endpoint, size):
    content = os.urandom(size)

    put_response = dav("PUT", "new/parents/f", content)
    first_socket = dav.connection.sock
    get_response = dav("GET", "new/parents/f", Want_Digest="ADLER32")
    head_response = dav("HEAD", "new/parents/f")

    assert put_response.status == 201
    assert compute_fingerprint(get_response.body) == compute_fingerprint(content)
    assert get_response.headers["Digest"] == f"adler32={zlib.adler32(content):08x}"
    assert head_response.headers["Content-Length"] == str(size)
    assert dav.connection.sock is first_socket
    assert snapshot_directory(https_endpoint.root) == {"new/parents/f": compute_fingerprint(content)}
    for verb in ("PUT", "GET"):
        https_endpoint.wait_for_record("transfer", verb=verb, result="ok", user="alice", bytes=size)


def test_chunked_put_stores_all_chunks(dav, https_endpoint):
    chunks = [os.urandom(size) for size in (1, 100_000, 17)]

    response = dav("PUT", "f", iter(chunks))

    assert response.status == 201
    assert snapshot_directory(https_endpoint.root) == {"f": compute_fingerprint(b"".join(chunks))}


def test_100_continue_is_sent_only_for_acceptable_put(dav, https_endpoint):
    (https_endpoint.root / "directory").mkdir()
    head = "PUT {} HTTP/1.1\r\nHost: h\r\nContent-Length: 3\r\nExpect: 100-continue\r\n\r\n"

    directory_status = read_status(dav.send_raw(head.format(https_endpoint.path("directory"))))
    sock = dav.send_raw(head.format(https_endpoint.path("f")))
    interim_status = read_status(sock)
    sock.sendall(b"abc")
    final_status = read_status(sock)

    assert (directory_status, interim_status, final_status) == (409, 100, 201)


@pytest.mark.parametrize(
    "framing", ["Content-Length: 9\r\n\r\nnew", "Transfer-Encoding: chunked\r\n\r\n3\r\nnew\r\n"]
)
def test_truncated_put_keeps_old_file_and_removes_staging_file(dav, https_endpoint, framing):
    old_content = write_random_file(https_endpoint.root / "f", 10)
    sock = dav.send_raw(f"PUT {https_endpoint.path('f')} HTTP/1.1\r\nHost: h\r\n{framing}")
    wait_until(lambda: len(os.listdir(https_endpoint.root)) == 2, "the staging file")

    concurrent_download = dav("GET", "f")
    sock.close()

    https_endpoint.wait_for_record("transfer", verb="PUT", result="failed", path=https_endpoint.path("f"))
    assert concurrent_download.body == old_content
    assert snapshot_directory(https_endpoint.root) == {"f": compute_fingerprint(old_content)}


@pytest.mark.parametrize(
    ("header", "format_value"),
    [
        ("Digest", lambda data: f"adler32={zlib.adler32(data):08x}"),
        ("Digest", lambda data: f"unknown=1, SHA-256={encode_base64(hashlib.sha256(data).digest())}"),
        ("Repr-Digest", lambda data: f"adler=:{encode_base64(zlib.adler32(data).to_bytes(4))}:"),
        ("Content-MD5", lambda data: hashlib.md5(data).hexdigest()),
        ("Content-MD5", lambda data: encode_base64(hashlib.md5(data).digest())),
        ("OC-Checksum", lambda data: f"SHA1:{hashlib.sha1(data).hexdigest()}"),
    ],
)
def test_put_is_published_only_if_digest_matches(dav, https_endpoint, header, format_value):
    accepted = dav("PUT", "f", b"right", **{header: format_value(b"right")})
    rejected = dav("PUT", "f", b"wrong", **{header: format_value(b"other")})

    assert (accepted.status, rejected.status) == (201, 412)
    assert b"Checksum mismatch" in rejected.body
    assert snapshot_directory(https_endpoint.root) == {"f": compute_fingerprint(b"right")}


@pytest.mark.parametrize(
    ("adler32_input", "md5_input", "status"), [(b"a", b"a", 201), (b"b", b"a", 412), (b"a", b"b", 412)]
)
def test_put_verifies_every_digest(dav, adler32_input, md5_input, status):
    digests = f"adler32={zlib.adler32(adler32_input):08x},md5={hashlib.md5(md5_input).hexdigest()}"

    response = dav("PUT", "f", b"a", Digest=digests)

    assert response.status == status
    assert (b"Checksum mismatch" in response.body) == (status == 412)


def test_digest_with_highest_weight_is_returned(dav, https_endpoint):
    content = write_random_file(https_endpoint.root / "f", 1000)
    md5, sha256 = (encode_base64(hashlib.new(name, content).digest()) for name in ("md5", "sha256"))

    digest_response = dav("HEAD", "f", Want_Digest="adler32;q=0.3, x, MD5")
    repr_digest_response = dav("HEAD", "f", Want_Repr_Digest="md5=0, sha-256=3")
    put_response = dav("PUT", "g", content, Want_Digest="md5")
    unknown_algorithm_response = dav("HEAD", "f", Want_Digest="x")

    assert digest_response.headers["Digest"] == put_response.headers["Digest"] == f"md5={md5}"
    assert repr_digest_response.headers["Repr-Digest"] == f"sha-256=:{sha256}:"
    assert "Digest" not in unknown_algorithm_response.headers


@pytest.mark.parametrize(
    ("ranges", "start", "end"),
    [("2-4", 2, 5), ("90-", 90, 100), ("-7", 93, 100), ("99-500", 99, 100), ("-500", 0, 100)],
)
def test_range_returns_requested_bytes(dav, https_endpoint, ranges, start, end):
    content = write_random_file(https_endpoint.root / "f", 100)

    response = dav("GET", "f", Range=f"bytes={ranges}")

    assert (response.status, response.body) == (206, content[start:end])
    assert response.headers["Content-Range"] == f"bytes {start}-{end - 1}/100"


@pytest.mark.parametrize("length", [10, 400_000])
def test_multiple_ranges_are_returned_in_request_order(dav, https_endpoint, length):
    content, starts = write_random_file(https_endpoint.root / "f", 1_000_000), (500_000, 3)

    response = dav("GET", "f", Range="bytes=" + ",".join(f"{start}-{start + length - 1}" for start in starts))

    expected_parts = [compute_fingerprint(content[start : start + length]) for start in starts]
    assert [compute_fingerprint(part) for part in parse_multipart(response)] == expected_parts


@pytest.mark.parametrize(
    ("ranges", "cause"),
    [
        ("100000-", b"no range"),
        ("-0", b"no range"),
        ("0-0," * 5000 + "1-1", b"at most 4096"),
        ("0-," * 50 + "0-", b"twice the file size"),
    ],
    ids=range(4),
)
def test_unsatisfiable_or_excessive_ranges_return_416(dav, https_endpoint, ranges, cause):
    write_random_file(https_endpoint.root / "f", 100_000)

    response = dav("GET", "f", Range=f"bytes={ranges}")

    assert response.status == 416
    assert cause in response.body


@pytest.mark.parametrize("ranges", ["5-2", "x", "-", "1--2"])
def test_malformed_range_is_ignored(dav, https_endpoint, ranges):
    content = write_random_file(https_endpoint.root / "f", 100)

    response = dav("GET", "f", Range=f"bytes={ranges}")

    assert (response.status, response.body) == (200, content)


@pytest.mark.parametrize(
    ("method", "headers", "status"),
    [
        ("GET", {"If-None-Match": "{ETag}"}, 304),
        ("GET", {"If-Modified-Since": "{Last-Modified}"}, 304),
        ("GET", {"Range": "bytes=0-1", "If-Range": "{ETag}"}, 206),
        ("GET", {"If-Unmodified-Since": "Mon, 01 Jan 2001 00:00:00 GMT"}, 412),
        ("PUT", {"If-None-Match": "*"}, 412),
    ],
)
def test_condition_is_evaluated_against_current_version(dav, https_endpoint, method, headers, status):
    write_random_file(https_endpoint.root / "f", 10)
    validators = dav("HEAD", "f").headers

    response = dav(method, "f", **{name: value.format_map(validators) for name, value in headers.items()})

    assert response.status == status


def test_etag_no_longer_matches_after_overwrite(dav, https_endpoint):
    write_random_file(https_endpoint.root / "f", 10)
    etag = dav("HEAD", "f").headers["ETag"]

    overwrite = dav("PUT", "f", b"second", If_Match=etag)
    statuses = [dav(method, "f", If_Match=etag).status for method in ("GET", "PUT", "DELETE")]
    range_response = dav("GET", "f", Range="bytes=0-1", If_Range=etag)

    assert overwrite.status == 201
    assert statuses == [412] * 3
    assert range_response.body == b"second"


@pytest.mark.parametrize("is_new", [True, False])
def test_condition_is_checked_again_after_body_arrives(dav, https_endpoint, is_new):
    if not is_new:
        write_random_file(https_endpoint.root / "f", 10)
        etag = dav("HEAD", "f").headers["ETag"]
    condition = "If-None-Match: *" if is_new else f"If-Match: {etag}"
    fields = f"Host: h\r\nContent-Length: 4\r\nExpect: 100-continue\r\n{condition}"
    slow = dav.send_raw(f"PUT {https_endpoint.path('f')} HTTP/1.1\r\n{fields}\r\n\r\n")
    assert read_status(slow) == 100

    quick_status = dav("PUT", "f", b"quick", **dict([condition.split(": ")])).status
    slow.sendall(b"slow")
    slow_status = read_status(slow)

    assert (quick_status, slow_status) == (201, 412)
    assert snapshot_directory(https_endpoint.root) == {"f": compute_fingerprint(b"quick")}


def test_get_is_truncated_if_file_changes(dav, https_endpoint):
    write_random_file(https_endpoint.root / "f", 40 << 20)
    response = dav.start_request("GET", "f")

    with (https_endpoint.root / "f").open("ab") as file:
        file.write(b"more")

    with pytest.raises(Exception, match=r"IncompleteRead|reset|EOF"):
        response.read()
    record = https_endpoint.wait_for_record("transfer", result="failed", path=https_endpoint.path("f"))
    assert "Source changed" in record["error"]


def test_stored_html_is_served_as_sandboxed_binary(dav, https_endpoint):
    (https_endpoint.root / "status.html").write_text("<script>alert(1)</script>")

    headers = dav("GET", "status.html").headers

    assert headers["Content-Type"] == "application/octet-stream"
    assert headers["X-Content-Type-Options"] == "nosniff"
    assert headers["Content-Security-Policy"].startswith("sandbox")


def test_get_with_1024_ranges_returns_206(dav, https_endpoint):
    content, starts = write_random_file(https_endpoint.root / "f", 102_400), range(0, 102_400, 100)

    response = dav("GET", "f", Range="bytes=" + ",".join(f"{start}-{start + 9}" for start in starts))

    assert response.status == 206
    assert parse_multipart(response) == [content[start : start + 10] for start in starts]


@pytest.mark.parametrize(
    ("headers", "status", "result"),
    [
        ({"If-Match": '"other"'}, 412, "failed"),
        ({"Range": "bytes=10-"}, 416, "failed"),
        ({"If-None-Match": "*"}, 304, "ok"),
    ],
)
def test_get_with_412_or_416_is_logged_as_failure(dav, https_endpoint, headers, status, result):
    write_random_file(https_endpoint.root / "f", 10)

    response = dav("GET", "f", **headers)

    record = https_endpoint.wait_for_record("transfer", path=https_endpoint.path("f"))
    assert (response.status, record["result"]) == (status, result)
    assert result == "ok" or f"status {status}" in record["error"]


def test_put_returns_etag_of_stored_file(dav):
    put_response = dav("PUT", "f", b"content")
    head_response = dav("HEAD", "f")

    assert put_response.headers["ETag"] == head_response.headers["ETag"]


def parse_multipart(response):
    message = email.message_from_bytes(
        f"Content-Type: {response.headers['Content-Type']}\n\n".encode() + response.body
    )
    return [part.get_payload(decode=True) for part in message.get_payload()]
