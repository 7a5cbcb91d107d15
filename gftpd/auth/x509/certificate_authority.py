"""Creates certificates: the private CA of `gftpd serve DIR`, proxies, and self-signed credentials."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes

from gftpd.auth.x509.ca_directory import compute_subject_hash
from gftpd.auth.x509.credentials import Credential
from gftpd.auth.x509.distinguished_names import get_name_der, parse_name
from gftpd.auth.x509.proxies import INHERIT_ALL, LIMITED, get_policy_language, make_proxy_extension

_CLOCK_SKEW = timedelta(minutes=5)
_ROOT_LIFETIME = timedelta(days=3650)


def generate_rsa_key() -> rsa.RSAPrivateKey:
    return rsa.generate_private_key(public_exponent=65537, key_size=2048)


@dataclass(frozen=True)
class CertificateAuthority:
    """A self-signed CA and its private key."""

    credential: Credential

    @classmethod
    def create_self_signed(cls, subject: str) -> "CertificateAuthority":
        key, name = generate_rsa_key(), parse_name(subject)
        builder = _create_builder(
            name, name, key.public_key(), datetime.now(UTC) + _ROOT_LIFETIME, is_ca=True
        )
        builder = builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        return cls(Credential((builder.sign(key, hashes.SHA256()),), key))

    def issue_credential(self, subject: str, hosts: Sequence[str] = (), days: float = 365) -> Credential:
        """Return a user credential or, if `hosts` lists DNS names and IP addresses, a host credential."""
        key, ca = generate_rsa_key(), self.credential
        builder = _create_builder(
            parse_name(subject), ca.chain[0].subject, key.public_key(), datetime.now(UTC) + timedelta(days)
        )
        builder = builder.add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca.key.public_key()), False
        )
        if hosts:
            builder = builder.add_extension(
                x509.SubjectAlternativeName(map(_make_alternative_name, hosts)), False
            )
        return Credential((builder.sign(ca.key, hashes.SHA256()),), key)

    def install_in_directory(self, ca_dir: Path) -> None:
        """Write this CA into the hashed directory `ca_dir`, with a signing policy that allows any subject."""
        certificate = self.credential.chain[0]
        ca_hash = compute_subject_hash(certificate)
        ca_dir.mkdir(parents=True, exist_ok=True)
        (ca_dir / f"{ca_hash}.0").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
        (ca_dir / f"{ca_hash}.signing_policy").write_text(
            f"access_id_CA X509 '{self.credential.subject}'\n"
            "pos_rights globus CA:sign\n"
            "cond_subjects globus '\"/*\"'\n"
        )


def sign_proxy(issuer: Credential, key: CertificatePublicKeyTypes, hours: float = 12) -> x509.Certificate:
    """Return an RFC 3820 proxy for `key`. It expires no later than `issuer`, and is limited if that is."""
    parent = issuer.chain[0]
    common_name = x509.NameAttribute(x509.NameOID.COMMON_NAME, str(secrets.randbits(31)))
    not_after = min(datetime.now(UTC) + timedelta(hours=hours), parent.not_valid_after_utc)
    language = LIMITED if get_policy_language(parent) == LIMITED else INHERIT_ALL

    def sign_with_issuer_name(issuer_name: x509.Name) -> x509.Certificate:
        subject = x509.Name([*issuer_name.rdns, x509.RelativeDistinguishedName([common_name])])
        builder = _create_builder(subject, issuer_name, key, not_after).add_extension(
            make_proxy_extension(language), True
        )
        return builder.sign(issuer.key, hashes.SHA256())

    try:
        parent_name = parent.subject
    except ValueError:  # `cryptography` can neither decode nor encode a T61String that is not UTF-8.
        return _insert_issuer_name(sign_with_issuer_name(x509.Name([])), issuer)
    return sign_with_issuer_name(parent_name)


def _insert_issuer_name(proxy: x509.Certificate, issuer: Credential) -> x509.Certificate:
    """Return `proxy` with the DER subject of `issuer` as its issuer and subject prefix, signed again."""
    from asn1crypto import x509 as asn1_x509  # Slow to import, and rarely needed.

    certificate = asn1_x509.Certificate.load(proxy.public_bytes(serialization.Encoding.DER))
    fields = certificate["tbs_certificate"]
    issuer_name = asn1_x509.Name.load(get_name_der(issuer.chain[0], "subject"))
    subject_rdns = asn1_x509.RDNSequence(
        contents=issuer_name.chosen.contents + fields["subject"].chosen.contents
    )
    fields["issuer"], fields["subject"] = issuer_name, asn1_x509.Name.load(subject_rdns.dump())
    if isinstance(issuer.key, rsa.RSAPrivateKey):
        certificate["signature_value"] = issuer.key.sign(fields.dump(), padding.PKCS1v15(), hashes.SHA256())
    else:
        certificate["signature_value"] = issuer.key.sign(fields.dump(), ec.ECDSA(hashes.SHA256()))
    return x509.load_der_x509_certificate(certificate.dump())


def make_proxy(credential: Credential, hours: float = 12) -> Credential:
    """Return a proxy of `credential` with a new key."""
    key = generate_rsa_key()
    return Credential((sign_proxy(credential, key.public_key(), hours), *credential.chain), key)


def make_self_signed_credential(subject: str) -> Credential:
    """Return a self-signed credential, which a peer trusts only if it is given as an anchor."""
    key, name = ec.generate_private_key(ec.SECP256R1()), parse_name(subject)
    builder = _create_builder(name, name, key.public_key(), datetime.now(UTC) + _ROOT_LIFETIME)
    return Credential((builder.sign(key, hashes.SHA256()),), key)


def _make_alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _create_builder(
    subject: x509.Name,
    issuer: x509.Name,
    key: CertificatePublicKeyTypes,
    not_after: datetime,
    is_ca: bool = False,
) -> x509.CertificateBuilder:
    key_usage = x509.KeyUsage(
        digital_signature=True,
        key_encipherment=not is_ca,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(min(datetime.now(UTC), not_after) - _CLOCK_SKEW)
        .not_valid_after(not_after)
        .add_extension(x509.BasicConstraints(ca=is_ca, path_length=None), True)
        .add_extension(key_usage, True)
    )
