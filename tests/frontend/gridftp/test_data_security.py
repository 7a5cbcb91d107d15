"""Data channel authentication, and the protection of commands after a GSI login."""

import base64
import contextlib
import ssl

import pytest

from tests.support.files import write_random_file
from tests.support.ftp_client import RawFtpClient, read_to_end


def start_tls_client(data, credential):
    """Return `data` wrapped as the TLS client of a data connection under PROT P."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.load_cert_chain(credential)
    return context.wrap_socket(data)


def format_dcsc_command(credential):
    return b"DCSC P " + base64.b64encode(credential.read_bytes())


@pytest.mark.parametrize("method", ["DCAU A", "DCAU S", "DCSC"])
def test_download_ignores_other_identities_and_serves_expected_one(endpoint, pki, method):
    content = write_random_file(endpoint.root / "f", 1000)
    authorized_user, other_user = ("alice", "bob") if method == "DCAU A" else ("bob", "alice")
    with RawFtpClient.login(endpoint, pki, delegate=True) as ftp:
        ftp.expect(f"DCAU S {pki.subject('bob')}" if method == "DCAU S" else "DCAU A", 200)
        ftp.expect(format_dcsc_command(pki.proxy("bob")) if method == "DCSC" else "DCSC D", 250)
        ftp.expect("PROT P", 200)
        address = ftp.request_passive_address()
        ftp.send(f"RETR {endpoint.path('f')}")
        ftp.connect(address)
        with (
            contextlib.suppress(OSError),
            start_tls_client(ftp.connect(address), pki.proxy(other_user)) as data,
        ):
            assert data.recv(1) == b""
        with start_tls_client(ftp.connect(address), pki.proxy(authorized_user)) as data:
            received = read_to_end(data)
            assert received == content
        reply = ftp.read_final_reply()
        assert reply.code == 226


def test_unavailable_data_protection_returns_425(ftp, endpoint):
    write_random_file(endpoint.root / "f", 1)
    for setting, cause in [("PROT P", "need DCAU"), ("DCAU A", "nothing was delegated")]:
        ftp.expect(setting, 200)
        ftp.connect_passive()
        reply = ftp.expect("RETR f", 425)
        assert cause in reply.text


def test_log_contains_no_key_or_password(ftp, endpoint, pki):
    key = pki.key("bob").read_bytes()
    mismatched_pem = base64.b64encode(pki.cert("alice").read_bytes() + key)
    ftp.expect(b"DCSC P " + mismatched_pem, 250)
    ftp.expect("DCAU A", 200)
    reply = ftp.upload("STOR f", b"")
    assert "does not match" in reply.text
    with RawFtpClient(endpoint.port) as other:
        other.expect("USER alice", 331)
        reply = other.expect("PASS hunter2", 530)
        assert "password login is not supported" in reply.text
    endpoint.wait_for_record("login", result="refused")
    for secret in (b"hunter2", b"PRIVATE KEY", key.splitlines()[9], mismatched_pem[-200:-150]):
        assert secret.decode() not in endpoint.read_log()


def test_plain_or_corrupted_command_after_gsi_login_is_rejected(ftp, endpoint):
    write_random_file(endpoint.root / "f", 1)
    ftp.socket.sendall(b"DELE f\r\n")
    reply = ftp.read_reply()
    assert reply.code == 533
    token = bytearray(base64.b64decode(ftp.encode("DELE f")[4:]))
    token[-1] ^= 1
    ftp.socket.sendall(b"ENC " + base64.b64encode(token) + b"\r\n")
    reply = ftp.read_reply()
    assert reply.code == 535
    assert (endpoint.root / "f").exists()


def test_plain_commands_after_last_adat_return_533(endpoint, pki):
    write_random_file(endpoint.root / "f", 1)

    class InjectingFtpClient(RawFtpClient):
        token_count = 0

        def send(self, *lines):
            self.token_count += lines[0][:4] == b"ADAT"
            injected_commands = ["USER :globus-mapping:", "PASS x", f"DELE {endpoint.path('f')}"]
            super().send(*lines, *(injected_commands if self.token_count == 3 else []))

    with InjectingFtpClient(endpoint.port) as ftp:
        reply = ftp.authenticate_gsi(pki.proxy(), pki.ca_dir)
        assert reply.code == 235
        reply_codes = [ftp.read_reply().code for _ in range(3)]
        assert reply_codes == [533] * 3
    assert (endpoint.root / "f").exists()
