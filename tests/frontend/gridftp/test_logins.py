"""Rejected logins, reloading of security files, and log records."""

import shutil
import zlib
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from gftpd.auth.x509.certificate_authority import CertificateAuthority, make_proxy
from gftpd.auth.x509.credentials import Credential
from tests.support.ftp_client import RawFtpClient


def try_login(server, pki, credential):
    """Log in with `credential`. Return None on success, or else the logged reason for the rejection."""
    with RawFtpClient(server.port) as ftp:
        reply = ftp.authenticate_gsi(credential, pki.ca_dir)
        if reply.code == 235:
            ftp.expect("USER :globus-mapping:", 331)
            reply = ftp.command("PASS")
    if reply.code == 230:
        return None
    assert reply.code == 530
    server.wait_for_record("login", result="refused", error=reply.text.removeprefix("Login incorrect: "))
    return reply.text


def load_credential(pki, name):
    return Credential.from_pem(pki.cert(name).read_bytes() + pki.key(name).read_bytes())


def test_invalid_credential_returns_530_with_reason(endpoint, pki, tmp_path):
    (tmp_path / "foreign").write_bytes(
        CertificateAuthority.create_self_signed("/CN=elsewhere")
        .issue_credential(pki.subject("alice"))
        .to_pem()
    )
    (tmp_path / "expired").write_bytes(make_proxy(load_credential(pki, "alice"), hours=-0.02).to_pem())
    rejection_reason = try_login(endpoint, pki, tmp_path / "foreign")
    assert "unknown CA" in rejection_reason
    rejection_reason = try_login(endpoint, pki, tmp_path / "expired")
    assert "expired" in rejection_reason
    rejection_reason = try_login(endpoint, pki, pki.proxy("mallory"))
    assert "CN=mallory is not mapped" in rejection_reason


def test_user_with_unmapped_account_returns_530(endpoint, pki):
    with RawFtpClient(endpoint.port) as ftp:
        ftp.authenticate_gsi(pki.proxy("bob"), pki.ca_dir)
        ftp.expect("USER alice", 331)
        reply = ftp.expect("PASS", 530)
        assert "Login incorrect" in reply.text
        reply = ftp.expect("PWD", 530)
        assert "Please log in first" in reply.text


def test_new_gridmap_crl_and_host_certificate_apply_to_next_login(start_endpoint, pki, tmp_path):
    ca_dir, host = shutil.copytree(pki.ca_dir, tmp_path / "certificates"), tmp_path / "host.pem"
    host.write_bytes(load_credential(pki, "localhost").to_pem())
    server = start_endpoint({"security": {"ca_dir": ca_dir, "host_cert": host, "host_key": host}})
    rejection_reason = try_login(server, pki, pki.proxy("bob"))
    assert rejection_reason is None

    server.settings["security"]["gridmap"].write_text(
        f'"{pki.subject("mallory")}" guest\n"{pki.subject("bob")}" bob\n'
    )
    rejection_reason = try_login(server, pki, pki.proxy("mallory"))
    assert rejection_reason is None
    rejection_reason = try_login(server, pki, pki.proxy("alice"))
    assert "not mapped" in rejection_reason

    ca, now = load_credential(pki, "ca"), datetime.now(UTC) - timedelta(minutes=1)
    revoked = x509.RevokedCertificateBuilder(load_credential(pki, "bob").chain[0].serial_number, now).build()
    crl = x509.CertificateRevocationListBuilder(ca.chain[0].subject, now, now + timedelta(1), [], [revoked])
    pem = crl.sign(ca.key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    next(ca_dir.glob("*.0")).with_suffix(".r0").write_bytes(pem)
    rejection_reason = try_login(server, pki, pki.proxy("bob"))
    assert "revoked" in rejection_reason

    pki.issue_certificate("renewed", "subjectAltName=DNS:localhost")
    host.write_bytes(load_credential(pki, "renewed").to_pem())
    with RawFtpClient.login(server, pki, "mallory") as ftp:
        assert ftp.tls.getpeercert()["subject"][-1] == (("commonName", "renewed"),)


@pytest.mark.usefixtures("ftp")
def test_login_is_logged(endpoint, pki):
    endpoint.wait_for_record(
        "login", result="ok", user="alice", subject=pki.subject("alice"), client="127.0.0.1"
    )


def test_each_transfer_is_logged_once(ftp, endpoint):
    ftp.expect("SITE TASKID records", 250)
    ftp.upload("STOR f", b"abc")
    ftp.download("RETR f")
    ftp.expect("RETR g", 425)
    records = endpoint.wait_for_records(3, "transfer", task="records", user="alice")
    assert [(record["verb"], record["path"], record["result"], record["bytes"]) for record in records] == [
        ("STOR", endpoint.path("f"), "ok", 3),
        ("RETR", endpoint.path("f"), "ok", 3),
        ("RETR", endpoint.path("g"), "failed", 0),
    ]
    assert records[0]["adler32"] == f"{zlib.adler32(b'abc'):08x}"
