"""WebDAV exports of a running gftpd, on real stores with and without injected faults."""

import contextlib
import gzip
import os
import random
import re
import shutil
import zlib
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from email.utils import formatdate, parsedate_to_datetime

import pytest
import urllib3
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from dsi_plugins.webdav import http_client
from gftpd.dsi.registry import create_dsi
from tests.support.endpoint import GFTPD, Endpoint
from tests.support.ftp_client import RawFtpClient
from tests.support.http_fault_relay import HttpFaultRelay
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS, run_program
from tests.support.storage_servers import Apache
from tests.support.webdav_servers import Lighttpd, Nginx, RcloneWebDav

LARGE_CONTENT = random.Random(0).randbytes(1_500_007)
SERVER_CLASSES = {"apache": Apache, "nginx": Nginx, "lighttpd": Lighttpd, "rclone": RcloneWebDav}


def send_request(method, url, body=None):
    """Send one request on its own connection, since lighttpd closes idle ones after 5 s."""
    urllib3.request(method, url, body=body, headers={"Connection": "close"}, timeout=DEFAULT_TIMEOUT_SECONDS)


def make_export(path, url, write=("alice",), **options):
    return {"path": path, "dsi": "webdav", "read": ["*"], "write": write, "options": {"url": url, **options}}


@pytest.fixture(scope="module")
def servers():
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(server_class()) for name, server_class in SERVER_CLASSES.items()}


@pytest.fixture(scope="module")
def shared_relays(servers):
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(HttpFaultRelay(server.port)) for name, server in servers.items()}


@pytest.fixture
def relays(shared_relays):
    yield shared_relays
    for relay in shared_relays.values():
        relay.handler = relay.forward_request


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, pki, servers, shared_relays):
    """A gftpd that exports each store as /NAME, and through its relay as /relay-NAME."""
    (servers["apache"].root / "data").mkdir()
    (servers["apache"].root / "data").chmod(0o777)
    exports = [make_export(f"/{name}", server.url) for name, server in servers.items()]
    exports += [make_export(f"/relay-{name}", relay.url) for name, relay in shared_relays.items()]
    exports.append(make_export("/double-slash", f"{servers['apache'].url}//data"))
    exports.append(make_export("/read-only", shared_relays["apache"].url, write=()))
    settings = {"export": exports, "nodes": {"local": 1}}
    with Endpoint(tmp_path_factory.mktemp("gftpd"), pki, settings) as endpoint:
        yield endpoint
    assert endpoint.get_log_records("bug") == []


@pytest.fixture
def ftp(gateway, pki):
    with RawFtpClient.login(gateway, pki) as client:
        yield client


@pytest.fixture
def make_directory(servers):
    """Return a function that creates a directory with `files` on a store, and returns its path."""

    def create_directory(store_name, files=None, parent=""):
        directory = servers[store_name].root / parent / os.urandom(8).hex()
        url = f"{servers[store_name].url}/{directory.relative_to(servers[store_name].root)}"
        send_request("MKCOL", f"{url}/")
        for relative_path, content in (files or {}).items():
            if "/" in relative_path:
                send_request("MKCOL", f"{url}/{os.path.dirname(relative_path)}/")
            send_request("PUT", f"{url}/{relative_path}", body=content)
        return directory

    return create_directory


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and ".DAV" not in path.parts)
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def rename(ftp, source, target):
    ftp.expect(f"RNFR {source}", 350)
    return ftp.command(f"RNTO {target}")


def rewrite_listings(relay, rewrite_body):
    """Apply `rewrite_body` to the response of each PROPFIND with Depth 1."""

    def rewrite_response(request):
        response = relay.forward_request(request)
        return replace(response, headers={}, body=rewrite_body(response.body))

    relay.inject_fault(lambda request: request.headers["Depth"] == "1", rewrite_response)


def run_check(tmp_path, pki, export):
    endpoint = Endpoint(tmp_path / "endpoint", pki, {"export": [export]})
    return run_program(GFTPD, "check", "--config", endpoint.config_file, env=pki.env(None), check=False)


@pytest.mark.parametrize("store_name", SERVER_CLASSES)
def test_upload_overwrite_rename_list_and_delete_succeed(ftp, make_directory, store_name):
    directory = make_directory(store_name)
    path = f"/{store_name}/{directory.name}"

    upload_reply = ftp.upload(f"STOR {path}/a", b"old")
    overwrite_reply = ftp.upload(f"STOR {path}/a", LARGE_CONTENT)
    rename_reply = rename(ftp, f"{path}/a", f"{path}/b")
    listing = ftp.download(f"NLST {path}")
    downloaded = ftp.download(f"RETR {path}/b")
    stored_files = read_files(directory)
    delete_reply = ftp.command(f"DELE {path}/b")

    assert [reply.code for reply in (upload_reply, overwrite_reply)] == [226, 226]
    assert [reply.code for reply in (rename_reply, delete_reply)] == [250, 250]
    assert [os.path.basename(line) for line in listing.split()] == [b"b"]
    assert downloaded == LARGE_CONTENT
    assert stored_files == {"b": LARGE_CONTENT}
    assert read_files(directory) == {}


def test_rmd_on_nginx_keeps_unlisted_dot_file(ftp, make_directory):
    directory = make_directory("nginx", {".zarray": b"metadata"})

    reply = ftp.command(f"RMD /nginx/{directory.name}")

    assert reply.code >= 500
    assert "omits names with a leading dot" in reply.text
    assert read_files(directory) == {".zarray": b"metadata"}


@pytest.mark.parametrize(
    ("store_name", "name", "expected_cause"),
    [("nginx", ".zarray", "a leading dot"), ("lighttpd", "a\tb", "a control character")],
)
def test_upload_of_unlisted_or_altered_name_is_rejected(
    ftp, make_directory, store_name, name, expected_cause
):
    directory = make_directory(store_name, {"a_b": b"kept"})

    reply = ftp.upload(f"STOR /{store_name}/{directory.name}/{name}", b"data")

    assert reply.code >= 500
    assert expected_cause in reply.text
    assert read_files(directory) == {"a_b": b"kept"}


def test_rmd_with_double_slash_in_url_keeps_tree(ftp, make_directory):
    directory = make_directory("apache", {"night1/image": b"pixels"}, parent="data")

    reply = ftp.command(f"RMD /double-slash/{directory.name}")

    assert reply.code == 550
    assert "not empty" in reply.text
    assert read_files(directory) == {"night1/image": b"pixels"}


@pytest.mark.parametrize(
    ("pattern", "replacement", "expected_cause"),
    [
        (rb"<D:href>[^<]*/image<", b"<D:href>image<", "href that does not match"),
        (rb"/image<", b"/a%2Fb<", "href that does not match"),
        (rb"200 OK", b"403 Forbidden", "without properties"),
        (rb"(?s)<D:response.*</D:response>", b"", "listing is incomplete"),
    ],
    ids=["relative-href", "slash-in-name", "forbidden-entry", "no-entries"],
)
def test_rmd_after_unusable_listing_keeps_files(
    ftp, make_directory, relays, pattern, replacement, expected_cause
):
    directory = make_directory("apache", {"image": b"pixels"})
    rewrite_listings(relays["apache"], lambda body: re.sub(pattern, replacement, body))

    reply = ftp.command(f"RMD /relay-apache/{directory.name}")

    assert reply.code >= 400
    assert expected_cause in reply.text
    assert read_files(directory) == {"image": b"pixels"}


def test_listing_with_mtime_in_year_50000_succeeds(ftp, make_directory, relays):
    directory = make_directory("apache", {"image": b"pixels"})
    rewrite_listings(relays["apache"], lambda body: re.sub(rb" \d{4} (\d\d:)", rb" 50000 \1", body))

    listing = ftp.download(f"NLST /relay-apache/{directory.name}")

    assert [os.path.basename(line) for line in listing.split()] == [b"image"]


def test_rename_onto_directory_on_lighttpd_is_rejected(ftp, make_directory):
    files = {"file": b"data", "directory/other": b"other"}
    directory = make_directory("lighttpd", files)

    reply = rename(ftp, f"/lighttpd/{directory.name}/file", f"/lighttpd/{directory.name}/directory")

    assert reply.code >= 500
    assert "Is a directory" in reply.text
    assert read_files(directory) == files


def test_rename_whose_source_is_renamed_concurrently_keeps_target(ftp, make_directory, relays):
    directory = make_directory("rclone", {"source": b"source data", "target": b"target"})
    relay = relays["rclone"]

    def rename_source_first(request):
        destination = f"{relay.url}/{directory.name}/winner"
        relay.forward_request(
            replace(request, headers={"Host": request.headers["Host"], "Destination": destination})
        )
        return relay.forward_request(request)

    relay.inject_fault(
        # A MOVE with Overwrite: F cannot delete an existing target, so it is left alone.
        lambda request: (
            request.method == "MOVE"
            and request.target.endswith("/source")
            and (request.headers["Overwrite"] == "T" or not (directory / "target").exists())
        ),
        rename_source_first,
        times=1,
    )

    reply = rename(ftp, f"/relay-rclone/{directory.name}/source", f"/relay-rclone/{directory.name}/target")

    assert reply.code >= 400
    assert read_files(directory) == {"winner": b"source data", "target": b"target"}


def pad_beyond_hash_limit(content):
    """Return content that is too large for its hash to be part of its version."""
    return content.ljust(300_000)


def test_rename_onto_file_with_same_size_and_mtime_changes_mtime(ftp, make_directory):
    old_content, new_content = map(pad_beyond_hash_limit, (b"old", b"new"))
    directory = make_directory("nginx", {"source": new_content, "target": old_content})
    for name in ("source", "target"):
        os.utime(directory / name, (1e9, 1e9))

    reply = rename(ftp, f"/nginx/{directory.name}/source", f"/nginx/{directory.name}/target")

    assert reply.code == 250
    assert read_files(directory) == {"target": new_content}
    assert (directory / "target").stat().st_mtime > 1e9


def test_same_size_overwrites_get_distinct_mtimes_if_store_clock_is_behind(ftp, make_directory, relays):
    directory = make_directory("nginx")
    relay = relays["nginx"]

    def subtract_hour(text):
        return formatdate(parsedate_to_datetime(text).timestamp() - 3600, usegmt=True)

    def respond_with_slow_clock(request):
        response = relay.forward_request(request)
        body = re.sub(r"\w{3}, [\w :]+ GMT", lambda match: subtract_hour(match[0]), response.body.decode())
        return replace(
            response, headers={"Date": subtract_hour(response.headers["Date"])}, body=body.encode()
        )

    relay.inject_fault(lambda request: request.method == "PROPFIND", respond_with_slow_clock)

    mtimes = set()
    for content in (b"one", b"two", b"six"):
        ftp.upload(f"STOR /relay-nginx/{directory.name}/file", pad_beyond_hash_limit(content))
        mtimes.add(int((directory / "file").stat().st_mtime))

    assert read_files(directory) == {"file": pad_beyond_hash_limit(b"six")}
    assert len(mtimes) == 3


@pytest.mark.parametrize("content", [b"small file", LARGE_CONTENT], ids=["small", "large"])
def test_byte_flipped_between_node_and_store_fails_upload(ftp, make_directory, relays, content):
    directory = make_directory("apache", {"file": b"old"})
    relay = relays["apache"]
    relay.inject_fault(
        lambda request: request.body == content,
        lambda request: relay.forward_request(replace(request, body=bytes([content[0] ^ 1]) + content[1:])),
    )

    reply = ftp.upload(f"STOR /relay-apache/{directory.name}/file", content)

    assert reply.code >= 400
    assert f"expected {zlib.adler32(content):08x}" in reply.text
    assert read_files(directory) == {"file": b"old"}


def test_gzip_file_with_content_encoding_is_downloaded_as_stored(ftp, make_directory):
    compressed = gzip.compress(LARGE_CONTENT)
    directory = make_directory("apache")
    (directory / "image.gz").write_bytes(compressed)

    downloaded = ftp.download(f"RETR /apache/{directory.name}/image.gz")

    assert downloaded == compressed


def test_checksum_on_read_only_export_writes_nothing(ftp, make_directory, relays):
    directory = make_directory("apache", {"file": LARGE_CONTENT})
    relays["apache"].requests.clear()

    reply = ftp.command(f"CKSM ADLER32 0 -1 /read-only/{directory.name}/file")

    assert reply.text.strip() == f"{zlib.adler32(LARGE_CONTENT):08x}"
    assert set(relays["apache"].pop_request_methods()) <= {"OPTIONS", "PROPFIND", "HEAD", "GET"}


def test_rmd_removes_lock_directory_of_earlier_release(ftp, make_directory):
    directory = make_directory("lighttpd")
    (directory / f".gftpd-claim-{'0' * 64}" / ".gftpd-holder").mkdir(parents=True)

    reply = ftp.command(f"RMD /lighttpd/{directory.name}")

    assert reply.code == 250
    assert not directory.exists()


def test_check_reports_incomplete_listings_on_nginx_and_leaves_no_files(
    tmp_path, pki, servers, make_directory
):
    directory = make_directory("nginx")

    result = run_check(tmp_path, pki, make_export("/", f"{servers['nginx'].url}/{directory.name}"))

    assert result.returncode == 0
    assert re.search(r"complete listings +no +directory removal is rejected", result.stdout)
    assert re.search(r"names with a backslash +yes", result.stdout)
    assert list(directory.iterdir()) == []


def test_check_of_read_only_export_writes_nothing(tmp_path, pki, relays):
    relays["nginx"].requests.clear()

    result = run_check(tmp_path, pki, make_export("/", relays["nginx"].url, write=()))

    assert re.search(r"complete listings +not tested", result.stdout)
    assert set(relays["nginx"].pop_request_methods()) <= {"OPTIONS", "PROPFIND"}


@pytest.fixture(scope="module")
def tls_nginx(pki):
    with Nginx(pki.host_cert, pki.host_key) as server:
        yield server


def make_crl(pki, revoked_name, lifetime=timedelta(days=1), signer_name="ca"):
    """Return a PEM CRL in the name of the test CA that revokes the certificate of `revoked_name`."""
    issue_time = datetime.now(UTC) - timedelta(hours=1)
    certificate = x509.load_pem_x509_certificate(pki.cert(revoked_name).read_bytes())
    entry = x509.RevokedCertificateBuilder(certificate.serial_number, issue_time).build()
    builder = x509.CertificateRevocationListBuilder().issuer_name(certificate.issuer)
    builder = (
        builder.last_update(issue_time).next_update(issue_time + lifetime).add_revoked_certificate(entry)
    )
    key = serialization.load_pem_private_key(pki.key(signer_name).read_bytes(), None)
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def write_ca_directory(tmp_path, pki, crl):
    ca_directory = shutil.copytree(pki.ca_dir, tmp_path / "ca", dirs_exist_ok=True)
    next(ca_directory.glob("*.0")).with_suffix(".r0").write_bytes(crl)
    return ca_directory


def write_ca_file(tmp_path, pki, crl):
    (tmp_path / "ca.pem").write_bytes(pki.ca_cert.read_bytes() + crl)
    return tmp_path / "ca.pem"


@pytest.mark.parametrize("write_ca", [write_ca_directory, write_ca_file])
def test_check_rejects_store_with_revoked_certificate(tmp_path, pki, tls_nginx, write_ca):
    ca_path = write_ca(tmp_path, pki, make_crl(pki, "localhost"))

    result = run_check(tmp_path, pki, make_export("/", tls_nginx.url, ca=ca_path))

    assert result.returncode != 0
    assert "certificate is revoked" in result.stderr


@pytest.mark.parametrize(
    ("make_unusable_crl", "expected_cause"),
    [
        (lambda pki: make_crl(pki, "bob", lifetime=timedelta(minutes=1)), "has expired"),
        (lambda pki: make_crl(pki, "bob", signer_name="alice"), "invalid signature"),
        (lambda pki: make_crl(pki, "bob")[:200], "cannot be read"),
    ],
    ids=["expired", "wrong-signer", "truncated"],
)
def test_unusable_crl_rejects_store(tmp_path, pki, tls_nginx, make_unusable_crl, expected_cause):
    ca_path = write_ca_directory(tmp_path, pki, make_unusable_crl(pki))
    dsi = create_dsi("webdav", {"url": tls_nginx.url, "ca": str(ca_path)})

    with contextlib.closing(dsi), pytest.raises(OSError, match=expected_cause):
        dsi.stat("/")


def test_new_crl_takes_effect_on_open_connection_pool(tmp_path, pki, tls_nginx, monkeypatch):
    ca_path = write_ca_directory(tmp_path, pki, make_crl(pki, "bob"))
    dsi = create_dsi("webdav", {"url": tls_nginx.url, "ca": str(ca_path)})
    dsi.stat("/")
    write_ca_directory(tmp_path, pki, make_crl(pki, "localhost"))
    monkeypatch.setattr(http_client, "MAX_TLS_POOL_AGE_SECONDS", 0)

    with contextlib.closing(dsi), pytest.raises(OSError, match="certificate is revoked"):
        dsi.stat("/")
