"""Verification of VOMS attributes made by voms-proxy-fake."""

import math
import random

import pytest
from asn1crypto import cms, core
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.x509.certificate_authority import make_proxy
from gftpd.auth.x509.credentials import Credential
from gftpd.auth.x509.proxies import get_extension_der
from gftpd.auth.x509.trust_store import Peer
from gftpd.auth.x509.voms import VomsVerifier

VOMS_OID = x509.ObjectIdentifier("1.3.6.1.4.1.8005.100.100.5")
FQANS = ("/lsst/prod/Role=writer/Capability=NULL", "/lsst/Role=NULL/Capability=NULL")


@pytest.fixture(scope="module")
def make_voms_proxy(pki, tmp_path_factory):
    def make_proxy_with_flags(*flags, fqans=FQANS, **options):
        path = pki.make_voms_proxy(
            "alice", tmp_path_factory.mktemp("voms") / "proxy", fqans, *flags, **options
        )
        return Credential.from_pem(path.read_bytes())

    return make_proxy_with_flags


@pytest.fixture(scope="module")
def voms_proxy(make_voms_proxy):
    return make_voms_proxy()


@pytest.fixture
def verifier(trust_store, pki, tmp_path):
    (tmp_path / "lsst").mkdir()
    lines = ["/CN=old", "/CN=old CA", "------ NEXT CHAIN ------", pki.subject("localhost"), pki.subject("ca")]
    (tmp_path / "lsst/voms.example.org.lsc").write_text("\r\n".join(lines))
    return VomsVerifier(trust_store, str(tmp_path))


def make_peer_with_attributes(proxy, attributes):
    """Return a peer whose leaf is a new proxy with the DER `attributes`."""
    leaf = proxy.chain[0]
    extensions = [extension for extension in leaf.extensions if extension.oid != VOMS_OID]
    start, end = leaf.not_valid_before_utc, leaf.not_valid_after_utc
    builder = x509.CertificateBuilder(
        leaf.subject, leaf.subject, leaf.public_key(), 1, start, end, extensions
    )
    builder = builder.add_extension(x509.UnrecognizedExtension(VOMS_OID, attributes), False)
    return Peer(proxy.subject, (builder.sign(proxy.key, hashes.SHA256()), *proxy.chain))


def test_fqans_are_normalized_and_survive_delegation(verifier, trust_store, voms_proxy):
    for credential in (voms_proxy, make_proxy(voms_proxy)):
        attributes = verifier.verify_attributes(trust_store.verify_chain(credential.chain))

        assert attributes.groups == ("/lsst/prod/Role=writer", "/lsst", "/lsst/prod")


def test_proxy_without_usable_attributes_has_no_groups(verifier, trust_store, alice_proxy, make_voms_proxy):
    for credential in (
        alice_proxy,
        make_voms_proxy(vo="other", fqans=["/lsst"]),
        make_voms_proxy(uri="unconfigured.example.org:1"),
        make_voms_proxy("-pastac", "5:00", "-vomslife", 1),
    ):
        attributes = verifier.verify_attributes(trust_store.verify_chain(credential.chain))

        assert (attributes.groups, attributes.expires) == ((), math.inf)


@pytest.mark.parametrize(
    ("flags", "options", "expected_message"),
    [
        ([], {"signer": "bob"}, "CN=bob is not in lsst/voms.example.org.lsc"),
        ([], {"key": "bob"}, "invalid signature"),
        ([], {"uri": "../lsst/voms.example.org:1"}, "malformed"),
        ([], {"fqans": ["/lsstx"]}, "another VO"),
    ],
)
def test_forged_attributes_are_rejected_with_their_cause(
    verifier, trust_store, make_voms_proxy, flags, options, expected_message
):
    peer = trust_store.verify_chain(make_voms_proxy(*flags, **options).chain)
    with pytest.raises(AuthenticationError, match=expected_message):
        verifier.verify_attributes(peer)


def test_signer_from_untrusted_ca_is_rejected(verifier, trust_store, voms_proxy, ca_dir):
    peer = trust_store.verify_chain(voms_proxy.chain)
    next(ca_dir.glob("*.0")).unlink()
    with pytest.raises(AuthenticationError, match="unknown CA"):
        verifier.verify_attributes(peer)


def test_attributes_copied_to_another_users_proxy_are_rejected(verifier, pki, voms_proxy):
    bob = Credential.from_pem(pki.proxy("bob").read_bytes())
    with pytest.raises(AuthenticationError, match="another certificate"):
        verifier.verify_attributes(
            make_peer_with_attributes(bob, get_extension_der(voms_proxy.chain[0], VOMS_OID))
        )


def test_attributes_with_critical_extension_are_rejected(verifier, voms_proxy, alice_proxy, host_credential):
    attribute_certificate = cms.AttributeCertificateV2.load(
        core.load(get_extension_der(voms_proxy.chain[0], VOMS_OID))[0].contents
    )
    attribute_certificate["ac_info"]["extensions"][0]["critical"] = True
    attribute_certificate["signature"] = host_credential.key.sign(
        attribute_certificate["ac_info"].dump(), padding.PKCS1v15(), hashes.SHA256()
    )
    attributes = core.Sequence(contents=core.Sequence(contents=attribute_certificate.dump()).dump()).dump()
    with pytest.raises(AuthenticationError, match="critical extension"):
        verifier.verify_attributes(make_peer_with_attributes(alice_proxy, attributes))


def test_corrupted_attributes_never_yield_other_groups(verifier, voms_proxy, alice_proxy):
    original, generator = get_extension_der(voms_proxy.chain[0], VOMS_OID), random.Random(1)
    valid_groups = verifier.verify_attributes(make_peer_with_attributes(alice_proxy, original)).groups
    for _ in range(200):
        corrupted = bytearray(original)
        corrupted[generator.randrange(len(corrupted))] ^= 1 << generator.randrange(8)
        try:
            attributes = verifier.verify_attributes(make_peer_with_attributes(alice_proxy, bytes(corrupted)))
        except AuthenticationError:
            continue

        assert attributes.groups in ((), valid_groups)
