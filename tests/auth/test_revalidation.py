"""Open sessions, running transfers and macaroons end when their credential becomes invalid.

Revalidation is periodic, so one scenario covers all causes and the tests share a single wait.
"""

import shutil
import time
from contextlib import ExitStack, suppress

import pytest

from gftpd.auth import revalidation
from gftpd.auth.errors import AuthenticationError
from gftpd.auth.tokens.scopes import Authorization
from tests.support.certificates import write_crl, write_expiring_credential, write_lsc_file
from tests.support.endpoint import Endpoint
from tests.support.ftp_client import RawFtpClient
from tests.support.processes import wait_until
from tests.support.token_issuer import LocalIssuer
from tests.webdav.client import Dav

LIFETIME_SECONDS = 15
EXPECTED_REASONS = {
    "unmapped": "is not mapped",
    "revoked": "is revoked",
    "proxy-expired": "expired at",
    "certificate-expired": "expired at",
    "voms-expired": "expired at",
    "voms-server-removed": "no longer in security.voms_dir",
}
VO_MEMBERS = ("voms-expired", "voms-server-removed")


class ActiveClient:
    """One user's idle session, kept connection and macaroon, and a half-sent upload over each protocol."""

    def __init__(self, server, name, credential, exit_stack):
        self.idle_ftp = exit_stack.enter_context(log_in(server, credential))
        self.uploading_ftp = exit_stack.enter_context(log_in(server, credential))
        self.uploading_ftp.expect("ALLO 4", 200)
        self.data_socket = self.uploading_ftp.connect_passive()
        self.uploading_ftp.send(f"STOR /{name}.ftp")
        self.data_socket.sendall(b"ab")
        self.https = Dav(server, proxy=credential)
        exit_stack.callback(self.https.connection.close)
        self.macaroon = self.https.request_macaroon("", "LIST")
        self.put_socket = exit_stack.enter_context(start_put(self.https, f"/{name}.https"))


def log_in(server, credential):
    ftp = RawFtpClient(server.port)
    ftp.authenticate_gsi(credential, server.pki.ca_dir)
    ftp.log_in_as(":globus-mapping:")
    ftp.expect("DCAU N", 200)
    return ftp


def start_put(client, target):
    return client.send_raw(f"PUT {target} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 4\r\n\r\nab")


def read_until_closed(sock):
    received = b""
    with suppress(ConnectionError):
        while chunk := sock.recv(65536):
            received += chunk
    return received


def make_credential(pki, name, directory):
    path = directory / f"{name}.pem"
    if name in ("proxy-expired", "certificate-expired"):
        return write_expiring_credential(pki, name, path, LIFETIME_SECONDS, is_proxy=name == "proxy-expired")
    if name == "voms-expired":
        return pki.make_voms_proxy(name, path, ["/lsst"], "-vomslife", 1, "-pastac", 3600 - LIFETIME_SECONDS)
    if name == "voms-server-removed":
        return pki.make_voms_proxy(name, path, ["/retired"], vo="retired")
    return pki.make_proxy(name, path)


def write_gridmap(server, names):
    lines = [f'"{server.pki.subject(name)}" alice\n' for name in names if name not in VO_MEMBERS]
    server.settings["security"]["gridmap"].write_text("".join(lines))


@pytest.fixture(scope="module")
def issuer(pki):
    with LocalIssuer(pki) as token_issuer:
        yield token_issuer


@pytest.fixture(scope="module")
def server(tmp_path_factory, pki, issuer):
    endpoint = Endpoint(tmp_path_factory.mktemp("revalidation"), pki)
    ca_dir = shutil.copytree(pki.ca_dir, endpoint.directory / "certificates")
    grants = ["*", "/lsst", "/retired"]
    endpoint.update_config(
        {
            "https": {"issuer": [{"url": issuer.url, "audiences": ["se.example.org"], "user": "alice"}]},
            "nodes": {"local": 1},
            "security": {"ca_dir": ca_dir, "voms_dir": endpoint.directory / "voms"},
            "export": [endpoint.make_export(read=grants, write=grants)],
        }
    )
    with endpoint:
        yield endpoint
        assert not endpoint.get_log_records("bug")


@pytest.fixture(scope="module")
def expiring_token_put(server, issuer):
    token = issuer.issue_token({"scope": "storage.create:/", "exp": time.time() + LIFETIME_SECONDS})
    with start_put(Dav(server, None), f"/token.https?authz={token}") as put_socket:
        yield put_socket


@pytest.fixture(scope="module")
def clients(server, pki, expiring_token_put):
    """An `ActiveClient` for each cause, after its credential was invalidated, and one that stays valid."""
    names, security = [*EXPECTED_REASONS, "valid"], server.settings["security"]
    write_gridmap(server, names)
    write_lsc_file(pki, security["voms_dir"])
    retired_lsc_file = write_lsc_file(pki, security["voms_dir"], "retired")
    with ExitStack() as exit_stack:
        active_clients = {}
        for name in names:
            pki.issue_certificate(name)
            credential = make_credential(pki, name, server.directory)
            active_clients[name] = ActiveClient(server, name, credential, exit_stack)
        write_gridmap(server, [name for name in names if name != "unmapped"])
        write_crl(pki, security["ca_dir"], ["revoked"])
        retired_lsc_file.unlink()
        yield active_clients


@pytest.mark.parametrize(("name", "expected_reason"), EXPECTED_REASONS.items())
def test_idle_gridftp_session_is_closed_with_the_reason(server, clients, name, expected_reason):
    reply = clients[name].idle_ftp.read_reply()

    assert reply.code == 421
    assert expected_reason in reply.text
    record = server.wait_for_record("login", result="revoked", subject=server.pki.subject(name))
    assert expected_reason in record["error"]


@pytest.mark.parametrize(("name", "expected_reason"), EXPECTED_REASONS.items())
def test_running_gridftp_upload_is_aborted(server, clients, name, expected_reason):
    reply = clients[name].uploading_ftp.read_final_reply()
    read_until_closed(clients[name].data_socket)

    assert expected_reason in reply.text
    assert not (server.root / f"{name}.ftp").exists()


@pytest.mark.parametrize("name", EXPECTED_REASONS)
def test_running_https_upload_is_aborted(server, clients, name):
    response = read_until_closed(clients[name].put_socket)

    assert response == b""
    assert not (server.root / f"{name}.https").exists()


def test_running_https_upload_is_aborted_when_its_token_expires(server, issuer, expiring_token_put):
    response = read_until_closed(expiring_token_put)

    assert response == b""
    assert "expired at" in server.wait_for_record("login", subject=f"{issuer.url}#u1")["error"]


@pytest.mark.parametrize("name", EXPECTED_REASONS)
def test_kept_https_connection_gets_401(clients, name):
    client = clients[name].https
    original_socket = client.connection.sock

    wait_until(lambda: client("HEAD").status == 401, "the connection's certificate to be rejected")

    assert client.connection.sock is original_socket


@pytest.mark.parametrize("name", ["revoked", "unmapped", "voms-server-removed"])
def test_macaroon_of_invalid_credential_gets_401(server, clients, name):
    response = Dav(server, token=clients[name].macaroon)("GET")

    assert response.status == 401
    assert EXPECTED_REASONS[name] in response.body.decode()


def test_valid_user_is_unaffected(server, clients):
    client = clients["valid"]
    server.wait_for_records(3, "login", result="revoked", subject=server.pki.subject("revoked"))

    client.data_socket.sendall(b"cd")
    client.data_socket.close()
    client.put_socket.sendall(b"cd")
    ftp_codes = client.uploading_ftp.read_final_reply().code, client.idle_ftp.command("NOOP").code
    put_response = client.put_socket.recv(65536)
    macaroon_response = Dav(server, token=client.macaroon)("HEAD")

    assert ftp_codes == (226, 200)
    assert put_response.startswith(b"HTTP/1.1 201")
    assert macaroon_response.status == 200
    assert (server.root / "valid.ftp").read_bytes() == (server.root / "valid.https").read_bytes() == b"abcd"


def test_single_failed_check_does_not_end_a_session(monkeypatch):
    monkeypatch.setattr(revalidation, "_CONFIRMATION_DELAY_SECONDS", 0)
    transient, permanent = Authorization("/CN=transient", 0), Authorization("/CN=permanent", 0)
    pending_failures = [transient, permanent, permanent]

    def fake_revalidate(authorization):
        if authorization in pending_failures:
            pending_failures.remove(authorization)
            raise AuthenticationError("not mapped")

    reasons = revalidation.find_invalid_authorizations([transient, permanent], fake_revalidate)

    assert reasons == {permanent: "not mapped"}
