"""Chain verification: proxies, CRLs, signing policies and host names."""

import contextlib
import shlex
from pathlib import Path

import pytest
from cryptography import x509
from OpenSSL import SSL

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.x509.ca_directory import compute_subject_hash
from gftpd.auth.x509.certificate_authority import (
    CertificateAuthority,
    make_proxy,
    make_self_signed_credential,
)
from gftpd.auth.x509.credentials import Credential
from gftpd.auth.x509.distinguished_names import format_subject
from gftpd.auth.x509.hostnames import matches_hostname
from gftpd.auth.x509.proxies import INHERIT_ALL, LIMITED, get_policy_language
from gftpd.auth.x509.signing_policy import SigningPolicy
from gftpd.auth.x509.trust_store import translate_tls_error
from tests.auth.helpers import load_credential
from tests.support.processes import run_program

IGTF_DIRECTORY = Path("/usr/share/igtf-policy/classic")


def forward_output(sender, receiver):
    with contextlib.suppress(SSL.WantReadError):
        receiver.bio_write(sender.bio_read(1 << 16))


def connect(server_context, client_context):
    """Run an in-memory handshake until the server has finished. Return the server and client connections."""
    server, client = SSL.Connection(server_context), SSL.Connection(client_context)
    server.set_accept_state()
    client.set_connect_state()
    for _ in range(2):
        for side, other in ((client, server), (server, client)):
            forward_output(other, side)
            try:
                side.do_handshake()
            except SSL.WantReadError:
                pass
            except SSL.Error as error:
                raise translate_tls_error(side, error) from None
    return server, client


@pytest.fixture
def authenticate(trust_store, host_credential):
    def authenticate_credential(credential, anchors=()):
        server, _ = connect(
            trust_store.get_context(host_credential, anchors=anchors), trust_store.get_context(credential)
        )
        return trust_store.authenticate_peer(server, anchors=anchors)

    return authenticate_credential


@pytest.fixture
def publish_crl(pki, ca_dir, tmp_path):
    def write_crl_with_openssl(*flags, revoke=None, signer="ca"):
        (tmp_path / "index").write_text("")
        (tmp_path / "ca.cnf").write_text("[ca]\ndefault_ca=x\n[x]\ndatabase=index\ndefault_md=sha256\n")
        ca = ["openssl", "ca", "-config", "ca.cnf", "-cert", pki.cert(signer), "-keyfile", pki.key(signer)]
        if revoke:
            run_program(*ca, "-revoke", pki.cert(revoke), cwd=tmp_path)
        path = next(ca_dir.glob("*.0")).with_suffix(".r0")
        run_program(*ca, "-gencrl", "-crldays", 1, *flags, "-out", path, cwd=tmp_path)
        return path

    return write_crl_with_openssl


@pytest.fixture(scope="module")
def other_ca():
    return CertificateAuthority.create_self_signed("/O=Other/CN=CA")


def test_proxy_and_end_entity_certificate_have_the_same_subject(authenticate, alice_proxy, pki):
    proxy_peer = authenticate(alice_proxy)
    end_entity_peer = authenticate(load_credential(pki.key(), pki.cert()))

    assert proxy_peer.subject == end_entity_peer.subject == pki.subject("alice")
    assert get_policy_language(proxy_peer.chain[0]) == INHERIT_ALL


def test_proxy_below_a_limited_proxy_is_limited(authenticate, pki, tmp_path):
    limited_path = pki.make_proxy(pki.proxy(), tmp_path / "second", "-limited", "-valid", "1:00")
    peer = authenticate(make_proxy(make_proxy(load_credential(limited_path))))

    assert (peer.subject, len(peer.chain)) == (pki.subject("alice"), 6)
    assert get_policy_language(peer.chain[0]) == LIMITED


def test_independent_proxy_is_rejected_anywhere_in_the_chain(authenticate, pki, tmp_path):
    independent = load_credential(pki.make_proxy("alice", tmp_path / "proxy", "-independent"))
    with pytest.raises(AuthenticationError, match="independent"):
        authenticate(make_proxy(independent))


def test_delegation_beyond_the_path_length_is_rejected(authenticate, pki, tmp_path):
    deepest_proxy = make_proxy(
        load_credential(pki.make_proxy("alice", tmp_path / "proxy", "-path-length", 1))
    )

    peer = authenticate(deepest_proxy)

    assert peer.subject == pki.subject("alice")
    with pytest.raises(AuthenticationError, match="path length limit"):
        authenticate(make_proxy(deepest_proxy))


def test_certificate_signed_by_a_user_is_rejected(authenticate, pki):
    user = load_credential(pki.key(), pki.cert())
    forged = CertificateAuthority(user).issue_credential(pki.subject("bob"))
    with pytest.raises(AuthenticationError, match="the certificate of"):
        authenticate(Credential(forged.chain + user.chain, forged.key))


def test_expired_proxy_is_rejected(authenticate, alice_proxy):
    with pytest.raises(AuthenticationError, match=r"CN=alice/.* expired at 20"):
        authenticate(make_proxy(alice_proxy, hours=-1))


def test_ca_is_trusted_from_installation_until_it_is_overwritten(authenticate, other_ca, ca_dir):
    carol = other_ca.issue_credential("/O=Other/CN=carol")
    with pytest.raises(AuthenticationError, match="unknown CA, /O=Other/CN=CA"):
        authenticate(carol)
    other_ca.install_in_directory(ca_dir)
    peers = [authenticate(carol) for _ in range(2)]  # The second call uses a cached context.
    assert {peer.subject for peer in peers} == {"/O=Other/CN=carol"}
    (ca_dir / f"{compute_subject_hash(other_ca.credential.chain[0])}.0").write_text("")
    with pytest.raises(AuthenticationError, match="unknown CA"):
        authenticate(carol)


@pytest.mark.parametrize("digest", ["sha256", "sha1"])
def test_revocation_applies_immediately_and_only_to_its_certificate(
    authenticate, alice_proxy, pki, publish_crl, digest
):
    publish_crl("-md", digest)
    authenticate(alice_proxy)
    publish_crl("-md", digest, revoke="alice")
    with pytest.raises(AuthenticationError, match="CN=alice is revoked"):
        authenticate(alice_proxy)
    other_peer = authenticate(load_credential(pki.proxy("bob")))

    assert other_peer.subject == pki.subject("bob")


def test_expired_forged_or_corrupt_crl_rejects_all_users(authenticate, alice_proxy, publish_crl):
    publish_crl("-crl_lastupdate", "20200101000000Z", "-crl_nextupdate", "20200102000000Z")
    with pytest.raises(AuthenticationError, match=r"revocation list .* has expired"):
        authenticate(alice_proxy)
    path = publish_crl(signer="bob")
    with pytest.raises(AuthenticationError, match=r"revocation list .* invalid signature"):
        authenticate(alice_proxy)
    path.write_text("<html>")
    with pytest.raises(AuthenticationError, match=r"revocation list .* cannot be read"):
        authenticate(alice_proxy)


def test_modified_or_missing_signing_policy_applies_immediately(authenticate, alice_proxy, ca_dir):
    authenticate(alice_proxy)
    (policy,) = ca_dir.glob("*.signing_policy")
    policy.write_text(policy.read_text().replace("example/*", "another/*"))
    with pytest.raises(AuthenticationError, match="outside the signing policy"):
        authenticate(alice_proxy)
    policy.unlink()
    with pytest.raises(AuthenticationError, match="no signing policy"):
        authenticate(alice_proxy)


def test_anchors_need_no_policy_and_apply_only_to_their_context(authenticate, other_ca):
    node, carol = make_self_signed_credential("/CN=node"), other_ca.issue_credential("/CN=carol")

    peers = authenticate(node, node.chain), authenticate(carol, other_ca.credential.chain)

    assert [peer.subject for peer in peers] == ["/CN=node", "/CN=carol"]
    for untrusted_credential, anchors in [
        (node, ()),
        (carol, ()),
        (make_self_signed_credential("/CN=node"), node.chain),
    ]:
        with pytest.raises(AuthenticationError):
            authenticate(untrusted_credential, anchors)


def test_user_certificate_is_accepted_as_server_only_with_any_purpose(trust_store, alice_proxy, pki):
    with pytest.raises(AuthenticationError, match="purpose"):
        connect(trust_store.get_context(alice_proxy), trust_store.get_context(alice_proxy))
    context = trust_store.get_context(alice_proxy, any_purpose=True)

    peer = trust_store.authenticate_peer(connect(context, context)[1])

    assert peer.subject == pki.subject("alice")


def test_client_without_certificate_has_no_identity(trust_store, host_credential):
    with pytest.raises(AuthenticationError, match="did not return a certificate"):
        connect(trust_store.get_context(host_credential), SSL.Context(SSL.TLS_METHOD))
    server, _ = connect(
        trust_store.get_context(host_credential, require_peer=False), SSL.Context(SSL.TLS_METHOD)
    )
    with pytest.raises(AuthenticationError, match="no certificate"):
        trust_store.authenticate_peer(server)


@pytest.mark.parametrize("require_peer", [True, False])
def test_tls13_server_sends_no_session_ticket(trust_store, host_credential, alice_proxy, require_peer):
    server, _ = connect(
        trust_store.get_context(host_credential, require_peer=require_peer),
        trust_store.get_context(alice_proxy),
    )
    assert server.get_cipher_name() == "TLS_AES_128_GCM_SHA256"
    with pytest.raises(SSL.WantReadError):
        server.bio_read(1)


def test_failed_chain_verification_does_not_affect_open_connections(
    trust_store, host_credential, alice_proxy, pki
):
    server, _ = connect(trust_store.get_context(host_credential), trust_store.get_context(alice_proxy))
    forged = make_proxy(Credential(alice_proxy.chain, host_credential.key))
    with pytest.raises(AuthenticationError, match="invalid signature"):
        trust_store.verify_chain(forged.chain)
    with pytest.raises(SSL.WantReadError):  # Not a stale error from OpenSSL's queue.
        server.recv(1)


def test_equal_credentials_share_a_context(trust_store, alice_proxy):
    first_context = trust_store.get_context(alice_proxy)
    second_context = trust_store.get_context(Credential.from_pem(alice_proxy.to_pem()))

    assert first_context is second_context


def test_hostname_matches_alternative_names_or_else_common_name(other_ca):
    with_alternative_names = other_ca.issue_credential(
        "/CN=cn.example.net", ["a.example.net", "*.example.org", "*.com", "::1"]
    )
    with_common_name = make_self_signed_credential("/O=Grid/CN=host/h.example.org")
    expected_hosts = ["A.example.net.", "x.example.org", "::1"]
    other_hosts = ["cn.example.net", "example.org", "x.y.example.org", "example.com", "127.0.0.1"]

    def filter_hosts(credential, hostnames):
        return [hostname for hostname in hostnames if matches_hostname(credential.chain[0], hostname)]

    alternative_name_hosts = filter_hosts(with_alternative_names, expected_hosts + other_hosts)
    common_name_hosts = filter_hosts(with_common_name, ["h.example.org", "g.example.org"])

    assert alternative_name_hosts == expected_hosts
    assert common_name_hosts == ["h.example.org"]


@pytest.mark.filterwarnings("ignore:Parsed a serial number")
@pytest.mark.skipif(not IGTF_DIRECTORY.is_dir(), reason="requires the package igtf-policy-classic")
def test_each_igtf_policy_allows_only_its_own_namespace():
    paths = sorted(IGTF_DIRECTORY.glob("*.pem"))
    assert paths
    for path in paths:
        ca_name = format_subject(x509.load_pem_x509_certificate(path.read_bytes()))
        contents = path.with_suffix(".signing_policy").read_bytes()
        policy = SigningPolicy(contents)
        globs = shlex.split(shlex.split(contents.decode(), comments=True)[-1])
        assert all(policy.can_sign(ca_name, glob.replace("*", "CN=x")) for glob in globs), path
        assert not policy.can_sign(ca_name, "/DC=org/DC=example/CN=alice"), path
