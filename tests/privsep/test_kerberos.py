"""Kerberos login, with a real KDC, and a client that uses MIT's GSSAPI library."""

import base64
import os
import time

import pytest

from gftpd.auth.kerberos import KerberosAcceptor, Keytab
from tests.privsep.kdc import REALM, KerberosRealm
from tests.privsep.kerberos_client import KerberosFtpClient
from tests.privsep.unix_accounts import create_owned_path
from tests.support.curl import build_curl_command
from tests.support.endpoint import GFTPD, Endpoint
from tests.support.ftp_client import RawFtpClient
from tests.support.processes import run_program


@pytest.fixture(scope="module")
def realm(tmp_path_factory):
    realm = KerberosRealm(tmp_path_factory.mktemp("kdc"))
    realm.keytab = realm.create_keytab("ftp/localhost", realm.directory / "ftp.keytab")
    with realm.run_kdc():
        yield realm


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory, realm, pki):
    directory = tmp_path_factory.mktemp("gftpd")
    settings = {"security": {"keytab": realm.keytab}, "nodes": {"local": 1}}
    server = Endpoint(directory, pki, settings, env=realm.environment | {"KRB5RCACHEDIR": directory})
    server.update_config(
        {"export": [server.make_export(), server.make_export(path="/private", require_encryption=True)]}
    )
    with server.settings["security"]["gridmap"].open("a") as gridmap:
        gridmap.write(f'"alice@{REALM}" alice,bob\n')
    with server:
        yield server


@pytest.fixture
def server(shared_server):
    return shared_server.create_subdirectory()


@pytest.fixture
def use_ticket(realm, monkeypatch):
    """Return a function that gives this process and its children a user's ticket."""

    def set_ticket_environment(user):
        for name, value in realm.obtain_ticket(user).items():
            monkeypatch.setenv(name, value)

    return set_ticket_environment


def test_acceptor_reports_the_ticket_expiry_for_revalidation(
    server, realm, use_ticket, monkeypatch, tmp_path
):
    use_ticket("alice")
    monkeypatch.setenv("KRB5RCACHEDIR", str(tmp_path))
    acceptor = KerberosAcceptor(Keytab(realm.keytab.read_bytes()))

    with KerberosFtpClient(server.port) as ftp:
        acceptor.step(ftp.create_initial_token())

    # The KDC's default ticket lifetime is one day, and the library adds up to 300 s for clock skew.
    assert acceptor.expires == pytest.approx(time.time() + 86400, abs=400)


def test_principal_uploads_lists_and_downloads(server, use_ticket):
    use_ticket("alice")
    content = os.urandom(1 << 20)

    with KerberosFtpClient(server.port).authenticate_ticket() as ftp:
        ftp.log_in_as("anonymous")
        reply = ftp.upload(f"STOR {server.path('f')}", content)
        assert reply.code == 226
        downloaded = ftp.download(f"RETR {server.path('f')}")
        assert downloaded == content
        reply = ftp.expect(f"MLST {server.path('f')}", 250)
        assert f"Size={len(content)};" in reply.text

    assert (server.root / "f").read_bytes() == content
    assert server.wait_for_record("login", result="ok", user="alice")["subject"] == f"alice@{REALM}"


@pytest.mark.parametrize("level", ["clear", "private"])
def test_curl_ticket_is_accepted_and_its_failed_upload_stores_nothing(server, use_ticket, local, level):
    """curl cannot decode a token that ends in CRLF. With a workaround, it would upload the file as base64."""
    use_ticket("alice")
    (local.root / "f").write_bytes(b"content")
    curl = *build_curl_command(), "-v", "--max-time", 5, "--noproxy", "*", "--krb", level

    result = run_program(*curl, "-T", local.root / "f", server.url("f", scheme="ftp"), check=False)

    assert "< 235 ADAT=" in result.stderr
    assert (result.returncode, list(server.root.iterdir())) == (8, [])


def test_certificate_login_works_with_a_keytab(server, pki):
    with RawFtpClient.login(server, pki) as ftp:
        reply = ftp.upload(f"STOR {server.path('f')}", b"by GSI")
        assert reply.code == 226


@pytest.mark.parametrize(("requested_user", "code"), [("bob", 230), ("root", 530)])
def test_principal_may_request_only_its_mapped_accounts(server, use_ticket, requested_user, code):
    use_ticket("alice")
    with KerberosFtpClient(server.port).authenticate_ticket() as ftp:
        ftp.expect(f"USER {requested_user}", 331)
        ftp.expect("PASS x", code)


@pytest.mark.parametrize("user", ["mallory", "ALICE", "alice/admin"])
def test_unmapped_principal_is_rejected(server, use_ticket, user):
    use_ticket(user)
    with KerberosFtpClient(server.port).authenticate_ticket() as ftp:
        ftp.expect("USER anonymous", 331)
        reply = ftp.expect("PASS x", 530)
        assert f"{user}@{REALM} is not mapped" in reply.text


def test_data_protection_and_encrypted_exports_are_rejected(server, use_ticket):
    use_ticket("alice")
    (server.root / "f").write_bytes(b"secret")
    with KerberosFtpClient(server.port).authenticate_ticket() as ftp:
        ftp.log_in_as("alice")
        with ftp.connect_passive():
            reply = ftp.command(f"RETR /private{server.path('f')}")
            assert reply.code >= 500
        reply = ftp.upload(f"STOR /private{server.path('g')}", b"clear")
        assert reply.code >= 500
        reply = ftp.expect("PROT P", 536)
        assert "Kerberos" in reply.text
        reply = ftp.expect("DCAU A", 504)
        assert "Kerberos" in reply.text
        downloaded = ftp.download(f"RETR {server.path('f')}")
        assert downloaded == b"secret"


def test_replayed_ticket_is_rejected(server, use_ticket):
    use_ticket("alice")
    with KerberosFtpClient(server.port) as first, KerberosFtpClient(server.port) as second:
        token = first.create_initial_token()
        reply = first.send_token(token)
        assert reply.code == 235
        reply = second.send_token(token)
        assert "replay" in reply.text


@pytest.mark.parametrize("corruption", ["replayed", "altered"])
def test_corrupted_command_ends_the_session(server, use_ticket, corruption):
    use_ticket("alice")
    with KerberosFtpClient(server.port).authenticate_ticket() as ftp:
        ftp.socket.sendall(line := ftp.encode("NOOP"))
        ftp.read_reply()
        if corruption == "altered":
            token = bytearray(base64.b64decode(ftp.encode("NOOP")[4:]))
            token[-1] ^= 1
            line = b"ENC " + base64.b64encode(token) + b"\r\n"
        ftp.socket.sendall(line)
        assert ftp.read_reply().code == 535


@pytest.mark.parametrize("token", [b"\x60", b"\x60\x84\xff\xff\xff\xff", b"\x60" + bytes(range(256)) * 40])
def test_malformed_token_is_rejected(server, token):
    with KerberosFtpClient(server.port) as ftp:
        reply = ftp.send_token(token)
        assert reply.text.startswith("Login incorrect: Kerberos: ")


def test_login_without_keytab_names_the_cause(endpoint, use_ticket):
    use_ticket("alice")
    with KerberosFtpClient(endpoint.port) as ftp:
        reply = ftp.send_token(ftp.create_initial_token())
        assert "no Kerberos keytab" in reply.text


def test_outdated_root_only_keytab_is_logged_and_reloaded(
    make_endpoint, accounts, realm, use_ticket, monkeypatch
):
    monkeypatch.setattr(KerberosFtpClient, "service", "host")
    server = make_endpoint("$USER", env={"KRB5_CONFIG": "/dev/null", "KRB5RCACHETYPE": "none"})
    keytab = realm.create_keytab("host/localhost", server.directory / "secrets" / "keytab")
    valid_keytab = realm.create_keytab("host/localhost", server.directory / "secrets" / "valid_keytab")
    server.update_config({"security": {"keytab": keytab}})
    server.settings["security"]["gridmap"].write_text(f'"alice@{REALM}" {accounts.alice.pw_name}\n')
    create_owned_path(server.root / "f", accounts.alice, 0o600, b"hers")
    use_ticket("alice")

    with KerberosFtpClient(server.start().port) as ftp:
        reply = ftp.send_token(ftp.create_initial_token())
        assert reply.code == 530
    assert "not found in keytab" in server.wait_for_record("login", result="refused")["error"]

    valid_keytab.replace(keytab)
    with KerberosFtpClient(server.port).authenticate_ticket() as ftp:
        ftp.log_in_as("anonymous")
        downloaded = ftp.download("RETR /f")
        assert downloaded == b"hers"


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [(None, "No such file"), (b"", "not a keytab"), (b"text", "not a keytab")],
)
def test_check_names_an_invalid_keytab(tmp_path, pki, content, expected_message):
    if content is not None:
        (tmp_path / "keytab").write_bytes(content)
    server = Endpoint(tmp_path, pki, {"security": {"keytab": tmp_path / "keytab"}})

    result = run_program(GFTPD, "check", "--config", server.config_file, check=False)

    assert result.returncode == 2
    assert "security.keytab" in result.stderr and expected_message in result.stderr
