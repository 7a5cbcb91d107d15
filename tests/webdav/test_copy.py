"""Third-party copies with a remote server that misbehaves on purpose."""

import hashlib
import os
import socket
import threading
import zlib
from base64 import b64encode

import pytest

from tests.support.files import compute_fingerprint, snapshot_directory, write_random_file
from tests.support.http_fault_relay import HttpFaultRelay, RelayedResponse
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS, allocate_port, wait_until
from tests.support.storage_servers import Apache
from tests.webdav.client import Dav
from tests.webdav.remote_server import RemoteServer, make_adler32_header, make_etag_header

SUCCESS = "success: Created"
THREE_RANGES_BYTES = 35_000_000


def encode_hash(algorithm, content):
    return b64encode(hashlib.new(algorithm, content).digest()).decode()


def test_pull_sends_only_transfer_headers_and_reuses_its_connection(dav, https_endpoint, remote):
    headers = {
        "Authorization": f"Bearer {dav.request_macaroon('', 'UPLOAD')}",
        "TransferHeaderX_Key": "remote-key",
    }

    responses = [dav("COPY", path, Source=f"{remote.url}?sig=secret", **headers) for path in ("a", "sub/b")]

    assert [response.copy_result for response in responses] == [SUCCESS] * 2
    assert b"Stripe Bytes Transferred: 300000\n" in responses[0].body
    assert snapshot_directory(https_endpoint.root) == dict.fromkeys(
        ("a", "sub/b"), compute_fingerprint(remote.content)
    )
    assert remote.get_header_values("X-Key") == ["remote-key"] * 2
    assert remote.get_header_values("Authorization") == [None] * 2
    assert len({request.client_address for request in remote.requests}) == 1
    https_endpoint.wait_for_records(2, "transfer", verb="COPY", result="ok", remote=remote.url)
    assert "secret" not in https_endpoint.read_log()


def test_pull_with_three_streams_fetches_three_ranges(dav, https_endpoint, remote):
    remote.content = os.urandom(THREE_RANGES_BYTES)

    response = dav("COPY", "f", Source=remote.url, X_Number_Of_Streams=3)

    assert response.copy_result == SUCCESS
    assert snapshot_directory(https_endpoint.root) == {"f": compute_fingerprint(remote.content)}
    assert len(set(remote.get_header_values("Range"))) == 3


@pytest.mark.parametrize("make_headers", [make_adler32_header, make_etag_header])
def test_pull_resumes_after_lost_connection(dav, https_endpoint, remote, make_headers):
    remote.make_headers, remote.interruptions = make_headers, [lambda: None] * 2

    response = dav("COPY", "f", Source=remote.url)

    assert response.copy_result == SUCCESS
    assert snapshot_directory(https_endpoint.root) == {"f": compute_fingerprint(remote.content)}
    assert remote.get_header_values("Range")[:3] == [None, "bytes=150000-299999", "bytes=225000-299999"]


@pytest.mark.parametrize(
    ("make_headers", "cause"),
    [
        (make_adler32_header, "Checksum mismatch"),
        (make_etag_header, "Source changed"),
        (lambda _: {}, "connection lost"),
    ],
)
def test_pull_never_mixes_two_versions(dav, https_endpoint, remote, make_headers, cause):
    old_content = write_random_file(https_endpoint.root / "f", 5)
    remote.make_headers = make_headers
    remote.interruptions = [lambda: setattr(remote, "content", os.urandom(300_000))]

    response = dav("COPY", "f", Source=remote.url)

    record = https_endpoint.wait_for_record("transfer", result="failed", path=https_endpoint.path("f"))
    assert cause in response.copy_result
    assert cause in record["error"]
    assert snapshot_directory(https_endpoint.root) == {"f": compute_fingerprint(old_content)}


def test_pull_without_checksum_fails_if_source_version_changes(dav, https_endpoint, remote):
    remote.make_headers = lambda _: {"ETag": '"old"' if len(remote.requests) == 1 else '"new"'}

    response = dav("COPY", "f", Source=remote.url)

    assert "Source changed" in response.copy_result
    assert not snapshot_directory(https_endpoint.root)


def test_pull_of_directory_fails(dav, https_endpoint):
    token = f"Bearer {dav.request_macaroon('', 'LIST,DOWNLOAD')}"

    response = dav("COPY", "f", Source=https_endpoint.https_url(), TransferHeaderAuthorization=token)

    assert "status 400" in response.copy_result
    assert not snapshot_directory(https_endpoint.root)


@pytest.mark.parametrize(
    ("make_headers", "headers", "cause"),
    [
        (make_adler32_header, {"Repr-Digest": "adler=:AAAAAQ==:"}, "Checksum mismatch"),
        (make_etag_header, {"Repr-Digest": "adler=:AAAAAQ==:"}, "Checksum mismatch"),
        (make_etag_header, {"Digest": f"adler32={zlib.adler32(b'a'):08x},md5={'0' * 32}"}, "expected md5"),
        (make_etag_header, {"RequireChecksumVerification": "true"}, "no checksum"),
        (lambda _: {"Digest": f"md5={'0' * 32}"}, make_adler32_header(b"a"), "expected md5"),
    ],
)
def test_pull_enforces_client_checksum_headers(dav, https_endpoint, remote, make_headers, headers, cause):
    remote.content, remote.make_headers = b"a", make_headers

    response = dav("COPY", "f", Source=remote.url, **headers)

    assert cause in response.copy_result
    assert not snapshot_directory(https_endpoint.root)


@pytest.mark.parametrize("stream_count", [1, 2])
@pytest.mark.parametrize(
    ("name", "template", "algorithm"),
    [
        ("Content-MD5", "{}", "md5"),
        ("Content-Digest", "sha-256=:{}:", "sha256"),
        ("Repr-Digest", "sha-512=:{}:", "sha512"),
        ("x-goog-hash", "md5={}", "md5"),
        ("x-amz-checksum-sha256", "{}", "sha256"),
    ],
)
def test_pull_verifies_every_source_checksum(
    dav, https_endpoint, remote, name, template, algorithm, stream_count
):
    results = []
    for path, hashed_content in (("valid", remote.content), ("corrupt", b"other")):
        headers = {name: template.format(encode_hash(algorithm, hashed_content))}
        remote.make_headers = lambda content, headers=headers: make_adler32_header(content) | headers
        results.append(dav("COPY", path, Source=remote.url, X_Number_Of_Streams=stream_count).copy_result)

    assert results[0] == SUCCESS
    assert f"Checksum mismatch: expected {algorithm}" in results[1]
    assert snapshot_directory(https_endpoint.root) == {"valid": compute_fingerprint(remote.content)}


@pytest.mark.parametrize("direction", ["Source", "Destination"])
def test_copy_gets_digest_from_server_that_ignores_want_digest_beside_want_repr_digest(
    dav, https_endpoint, remote, direction
):
    def make_dcache_headers(_content):
        headers = remote.requests[-1].headers
        is_requested = "Want-Digest" in headers and "Want-Repr-Digest" not in headers
        return make_adler32_header(b"other") if is_requested else {}

    content = write_random_file(https_endpoint.root / "f", 10)
    remote.make_headers = make_dcache_headers

    response = dav("COPY", "f", **{direction: remote.url})

    assert "Checksum mismatch" in response.copy_result
    assert snapshot_directory(https_endpoint.root) == {"f": compute_fingerprint(content)}


def test_client_disconnect_cancels_copy(dav, https_endpoint, remote):
    release_event = threading.Event()
    remote.interruptions = [lambda: release_event.wait(DEFAULT_TIMEOUT_SECONDS)]
    response = dav.start_request("COPY", "f", Source=remote.url)
    assert b"Stripe Bytes Transferred: 150000\n" in iter(response.readline, b"")

    dav.connection.sock.shutdown(socket.SHUT_RDWR)

    record = https_endpoint.wait_for_record("transfer", result="failed", path=https_endpoint.path("f"))
    assert "disconnected" in record["error"]
    wait_until(lambda: not os.listdir(https_endpoint.root), "removal of the staging file")
    release_event.set()


@pytest.mark.parametrize("location", ["http://localhost:{port}/g", "/g?X-Amz-Signature=1", "/g?sv=1&sig=2"])
def test_redirect_to_other_plain_server_or_presigned_url_drops_credentials(
    dav, https_endpoint, remote, location
):
    redirect = 307, {"Location": location.format(port=remote.server_port)}
    remote.intercept = lambda request: request.target == "/f" and redirect

    response = dav("COPY", "f", Source=remote.url, TransferHeaderAuthorization="x")

    assert response.copy_result == SUCCESS
    assert remote.get_header_values("Authorization") == ["x", None]
    assert snapshot_directory(https_endpoint.root) == {"f": compute_fingerprint(remote.content)}


def test_redirect_loop_fails(dav, remote):
    remote.intercept = lambda _: (307, {"Location": "/f"})

    response = dav("COPY", "f", Source=remote.url)

    assert "redirects more than 8 times" in response.copy_result


def test_ranged_pull_follows_one_redirect_and_closes_its_connections(dav, https_endpoint, remote):
    with RemoteServer() as pool:
        pool.content = os.urandom(THREE_RANGES_BYTES)
        remote.intercept = lambda _: (302, {"Location": f"{pool.url}?mover={len(remote.requests)}"})

        response = dav("COPY", "f", Source=remote.url, X_Number_Of_Streams=2)

        assert response.copy_result == SUCCESS
        assert [request.target for request in pool.requests] == ["/f?mover=1"] * 3
        assert snapshot_directory(https_endpoint.root) == {"f": compute_fingerprint(pool.content)}
        wait_until(lambda: not pool.open_connections, "closing of the pool's connections")


def test_pull_requests_new_redirect_when_previous_one_has_expired(dav, https_endpoint, remote):
    with RemoteServer() as pool:
        pool.interruptions = [lambda: None]
        pool.intercept = lambda request: len(pool.requests) == 2 and (403, {})
        remote.intercept = lambda _: (302, {"Location": pool.url})

        response = dav("COPY", "f", Source=remote.url)

    assert response.copy_result == SUCCESS
    assert snapshot_directory(https_endpoint.root) == {"f": compute_fingerprint(pool.content)}


def test_push_replaces_remote_file_unless_overwrite_is_false(dav, https_endpoint, remote):
    content = write_random_file(https_endpoint.root / "f", 5_000_000)

    rejected = dav("COPY", "f", Destination=remote.url, Overwrite="F")
    accepted = dav("COPY", "f", Destination=remote.url)

    assert "File exists" in rejected.copy_result
    assert accepted.copy_result == SUCCESS
    assert remote.content == content


def test_push_keeps_concurrent_upload_on_server_that_ignores_if_match(dav, https_endpoint, remote):
    write_random_file(https_endpoint.root / "f", 1000)
    remote.transform_upload = lambda _: b"another client's upload"

    response = dav("COPY", "f", Destination=remote.url)

    assert "Checksum mismatch" in response.copy_result
    assert remote.content == b"another client's upload"
    assert "was not deleted" in response.copy_result


@pytest.mark.parametrize("has_concurrent_upload", [True, False])
def test_push_to_gftpd_deletes_only_its_own_version(dav, https_endpoint, has_concurrent_upload):
    client = Dav(https_endpoint)
    write_random_file(https_endpoint.root / "source", 1000)

    def forward_to_gftpd(request):
        if request.method == "HEAD":
            if has_concurrent_upload:
                client("PUT", "target", b"concurrent")
            return RelayedResponse(200, make_adler32_header(b"concurrent"))
        headers = {"If-Match": request.headers["If-Match"]} if "If-Match" in request.headers else {}
        response = client(request.method, "target", request.body, **headers)
        return RelayedResponse(response.status, dict(response.headers), response.body)

    with HttpFaultRelay(None) as relay:
        relay.handler = forward_to_gftpd
        response = dav("COPY", "source", Destination=f"{relay.url}/target")

    assert "Checksum mismatch" in response.copy_result
    assert snapshot_directory(https_endpoint.root).get("target") == (
        compute_fingerprint(b"concurrent") if has_concurrent_upload else None
    )


def test_push_creates_missing_directories_on_apache(dav, https_endpoint):
    content = write_random_file(https_endpoint.root / "f", 300_000)
    with Apache() as apache:
        response = dav("COPY", "f", Destination=f"{apache.url}/a/b/f")

        assert response.copy_result == SUCCESS
        assert snapshot_directory(apache.root) == {"a/b/f": compute_fingerprint(content)}


def test_push_names_missing_parent_that_it_cannot_create(dav, https_endpoint, remote):
    write_random_file(https_endpoint.root / "f", 0)
    remote.intercept = lambda request: ({"PUT": 409, "MKCOL": 403, "HEAD": 404}[request.method], {})

    response = dav("COPY", "f", Destination=f"{remote.url}/child")

    assert "parent directory is missing, and MKCOL got status 403" in response.copy_result


def test_copy_accepts_repeated_headers(dav, https_endpoint, remote):
    repeated_headers = "Credential: none\r\nOverwrite: T\r\nX-Number-Of-Streams: 1\r\n" * 2

    sock = dav.send_raw(
        f"COPY {https_endpoint.path('f')} HTTP/1.0\r\nSource: {remote.url}\r\n{repeated_headers}\r\n"
    )

    assert sock.makefile("rb").read().endswith(b"success: Created\n")
    assert snapshot_directory(https_endpoint.root) == {"f": compute_fingerprint(remote.content)}


def test_copy_does_not_present_host_certificate(dav, https_endpoint):
    write_random_file(https_endpoint.root / "f", 1)

    response = dav("COPY", "sub/g", Source=https_endpoint.https_url("f"))

    record = https_endpoint.wait_for_record("request", path=https_endpoint.path("f"))
    assert "status 401" in response.copy_result
    assert "presented no certificate" in record["error"]
    assert os.listdir(https_endpoint.root) == ["f"]


@pytest.mark.parametrize(
    ("path", "headers", "status", "cause"),
    [
        ("f", {"Source": "{url}", "Destination": "{url}"}, 400, b"either a Source or a Destination"),
        ("f", {"Source": "file:///etc/hosts"}, 400, b"https or http URL"),
        ("f", {"Source": "{url}", "Credential": "oidc"}, 400, b"not delegated"),
        ("existing", {"Source": "{url}", "Overwrite": "F"}, 412, b"File exists"),
        ("existing", {"Source": "{url}", "If-Match": '"other"'}, 412, b"If-Match"),
        ("missing", {"Destination": "{url}"}, 404, b"No such file"),
    ],
)
def test_invalid_copy_is_rejected_before_connecting(
    dav, https_endpoint, remote, path, headers, status, cause
):
    write_random_file(https_endpoint.root / "existing", 1)

    response = dav("COPY", path, **{name: value.format(url=remote.url) for name, value in headers.items()})

    assert response.status == status
    assert cause in response.body
    assert not remote.requests


def test_pull_from_closed_port_reports_connection_refused(dav):
    response = dav("COPY", "f", Source=f"http://127.0.0.1:{allocate_port()}/")

    assert "Connection refused" in response.copy_result
