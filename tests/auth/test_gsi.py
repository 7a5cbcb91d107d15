"""GSI security contexts, against each other and against Globus."""

import base64
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from OpenSSL import SSL

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.gsi import delegation
from gftpd.auth.gsi.context import GsiAcceptor, GsiInitiator
from gftpd.auth.x509 import trust_store as trust_store_module
from gftpd.auth.x509.certificate_authority import (
    CertificateAuthority,
    make_proxy,
    make_self_signed_credential,
)
from gftpd.auth.x509.credentials import Credential
from gftpd.auth.x509.trust_store import TrustStore
from tests.support.globus import run_globus_url_copy
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS


@pytest.fixture(params=[SSL.TLS1_3_VERSION, SSL.TLS1_2_VERSION], ids=["TLS 1.3", "TLS 1.2"])
def tls_version(request, monkeypatch):
    create_base_context = trust_store_module._create_base_context

    def create_limited_context():
        context = create_base_context()
        context.set_max_proto_version(request.param)
        return context

    monkeypatch.setattr(trust_store_module, "_create_base_context", create_limited_context)


@pytest.fixture
def acceptor(trust_store, host_credential, delegation_keys):
    return GsiAcceptor(trust_store, host_credential, delegation_keys)


def log_in(initiator, acceptor):
    token = b""
    while not acceptor.is_established:
        token = acceptor.step(initiator.step(token))
    assert initiator.is_established
    return initiator


def test_delegated_proxy_has_the_clients_identity(tls_version, trust_store, acceptor, alice_proxy):
    log_in(GsiInitiator(trust_store, alice_proxy, "localhost"), acceptor)
    proxy = Credential.from_pem(acceptor.delegated_pem)
    peer = trust_store.verify_chain(proxy.chain)

    assert proxy.chain[1:] == alice_proxy.chain
    assert peer.subject == acceptor.peer.subject == alice_proxy.subject


def test_messages_of_any_size_round_trip_without_delegation(tls_version, trust_store, acceptor, alice_proxy):
    initiator = log_in(GsiInitiator(trust_store, alice_proxy, "localhost", delegate=False), acceptor)
    messages = [random.Random(size).randbytes(size) for size in (0, 1, 16383, 16384, 16385, 300_000)]

    received_by_acceptor = [acceptor.unwrap(initiator.wrap(message)) for message in messages]
    received_by_initiator = [initiator.unwrap(acceptor.wrap(message)) for message in messages]
    concatenated = acceptor.unwrap(initiator.wrap(b"one") + initiator.wrap(b"two"))

    assert acceptor.delegated_pem is None
    assert received_by_acceptor == received_by_initiator == messages
    assert concatenated == b"onetwo"


@pytest.mark.parametrize(
    "corrupt_token",
    [
        lambda token: token[:-1],
        lambda token: token[:-1] + bytes([token[-1] ^ 1]),
        lambda token: token + token,
        lambda _: b"NOOP",
    ],
)
def test_truncated_modified_replayed_or_plaintext_token_is_rejected(
    trust_store, acceptor, alice_proxy, corrupt_token
):
    initiator = log_in(GsiInitiator(trust_store, alice_proxy, "localhost"), acceptor)
    with pytest.raises(AuthenticationError):
        acceptor.unwrap(corrupt_token(initiator.wrap(b"NOOP")))


def test_first_token_that_is_not_tls_is_rejected(acceptor):
    with pytest.raises(AuthenticationError, match="TLS failed"):
        acceptor.step(b"\x60" + bytes(100))


def test_context_is_unusable_after_the_client_is_rejected(trust_store, acceptor, alice_proxy, ca_dir, pki):
    next(ca_dir.glob("*.signing_policy")).unlink()
    with pytest.raises(AuthenticationError, match="signing policy"):
        log_in(GsiInitiator(TrustStore(str(pki.ca_dir)), alice_proxy, "localhost"), acceptor)
    for method in (acceptor.step, acceptor.unwrap):
        with pytest.raises(AuthenticationError, match="security exchange"):
            method(b"")


def test_initiator_rejects_the_wrong_host_before_delegating(trust_store, acceptor, alice_proxy):
    with pytest.raises(AuthenticationError, match=r"not for the host elsewhere\.example"):
        log_in(GsiInitiator(trust_store, alice_proxy, "elsewhere.example"), acceptor)


def test_delegated_proxy_must_match_the_client_and_the_requested_key(
    trust_store, delegation_keys, alice_proxy
):
    key, peer = delegation_keys.get_key(alice_proxy.subject), trust_store.verify_chain(alice_proxy.chain)
    valid_response = delegation.sign_delegation_request(key.request, alice_proxy)

    credential = key.accept_proxy(valid_response + valid_response, peer)

    assert credential.subject == alice_proxy.subject
    for invalid_response in (
        valid_response[:-1],
        delegation.sign_delegation_request(key.request, make_self_signed_credential(alice_proxy.subject)),
        delegation.sign_delegation_request(delegation.DelegationKey.generate_key().request, alice_proxy),
    ):
        with pytest.raises(AuthenticationError, match="delegated"):
            key.accept_proxy(invalid_response, peer)


def serve_one_login(listener, acceptor):
    """Serve AUTH and ADAT, then return the first protected command."""
    connection, _ = listener.accept()
    with connection, connection.makefile("rb") as lines:
        connection.sendall(b"220 Ready.\r\n")
        for line in lines:
            verb, argument = line.split()
            if verb == b"AUTH":
                connection.sendall(b"334 ADAT must follow.\r\n")
            elif verb == b"ADAT":
                token = base64.b64encode(acceptor.step(base64.b64decode(argument)))
                connection.sendall(
                    b"235 Done.\r\n" if acceptor.is_established else b"335 ADAT=%s\r\n" % token
                )
            else:
                reply = base64.b64encode(acceptor.wrap(b"530 End of test.\r\n"))
                connection.sendall(b"632 %s\r\n" % reply)
                return acceptor.unwrap(base64.b64decode(argument))
    return None


def test_globus_url_copy_logs_in_with_generated_credentials(tls_version, pki, delegation_keys, tmp_path):
    authority = CertificateAuthority.create_self_signed("/O=Trial/CN=CA")
    authority.install_in_directory(tmp_path / "ca")
    proxy = tmp_path / "proxy"
    proxy.touch(0o600)
    proxy.write_bytes(make_proxy(authority.issue_credential("/O=Trial/CN=carol")).to_pem())
    trust_store = TrustStore(str(tmp_path / "ca"))
    acceptor = GsiAcceptor(
        trust_store, authority.issue_credential("/O=Trial/CN=localhost", ["localhost"]), delegation_keys
    )
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(DEFAULT_TIMEOUT_SECONDS)
        first_command = pool.submit(serve_one_login, listener, acceptor)
        env = pki.env(X509_CERT_DIR=tmp_path / "ca", X509_USER_PROXY=proxy)
        url = f"gsiftp://localhost:{listener.getsockname()[1]}/file"

        result = run_globus_url_copy(url, f"file://{tmp_path}/copy", env=env, check=False)

    assert "End of test" in result.stderr
    assert first_command.result() == b"USER :globus-mapping:\r\n"
    delegated_peer = trust_store.verify_chain(Credential.from_pem(acceptor.delegated_pem).chain)
    assert delegated_peer.subject == "/O=Trial/CN=carol"


@pytest.mark.parametrize("delegate", [True, False])
def test_initiator_logs_in_to_globus(tls_version, shared_globus, trust_store, alice_proxy, delegate):
    initiator = GsiInitiator(trust_store, alice_proxy, "localhost", delegate)
    connection = socket.create_connection(("127.0.0.1", shared_globus.port), DEFAULT_TIMEOUT_SECONDS)
    with connection, connection.makefile("rb") as lines:

        def read_reply():
            return next(line for line in lines if line[3:4] == b" ")

        def send_token(verb, token):
            connection.sendall(b"%s %s\r\n" % (verb, base64.b64encode(token)))
            return read_reply()

        read_reply()
        connection.sendall(b"AUTH GSSAPI\r\n")
        read_reply()
        reply = send_token(b"ADAT", initiator.step(b""))
        while reply.startswith(b"335 ADAT="):
            reply = send_token(b"ADAT", initiator.step(base64.b64decode(reply[9:])))
        assert reply.startswith(b"235")
        reply = send_token(b"ENC", initiator.wrap(b"USER :globus-mapping:\r\n"))
        user_reply = initiator.unwrap(base64.b64decode(reply[4:]))

    assert user_reply.startswith(b"331")
