"""Certificates, CRLs and VOMS settings that `Pki` does not provide, made without the code under test."""

from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from tests.support.delegation import INHERIT_ALL, PROXY_CERT_INFO

PEM = serialization.Encoding.PEM


def load_certificate(path):
    return x509.load_pem_x509_certificate(path.read_bytes())


def load_key(path):
    return serialization.load_pem_private_key(path.read_bytes(), None, unsafe_skip_rsa_key_validation=True)


def write_crl(pki, ca_dir, revoked_names=(), lifetime=timedelta(days=1)):
    """Write a CRL of the CA of `pki` into `ca_dir`, revoking the certificates of `revoked_names`."""
    next_update = datetime.now(UTC) + lifetime
    last_update = next_update - timedelta(days=2)
    entries = [
        x509.RevokedCertificateBuilder(load_certificate(pki.cert(name)).serial_number, last_update).build()
        for name in revoked_names
    ]
    ca_name = load_certificate(pki.ca_cert).subject
    builder = x509.CertificateRevocationListBuilder(ca_name, last_update, next_update, [], entries)
    crl = builder.sign(load_key(pki.ca_key), hashes.SHA256())
    next(ca_dir.glob("*.0")).with_suffix(".r0").write_bytes(crl.public_bytes(PEM))


def write_lsc_file(pki, voms_dir, vo="lsst"):
    """Make `voms_dir` trust the attributes of `Pki.make_voms_proxy` for `vo`, and return the .lsc path."""
    path = voms_dir / vo / "voms.example.org.lsc"
    path.parent.mkdir(parents=True)
    path.write_text(f"{pki.subject('localhost')}\n{pki.subject('ca')}\n")
    return path


def write_expiring_credential(pki, user, path, lifetime_seconds, *, is_proxy):
    """Write a proxy or a renewed certificate of `user`, with its key, that expires in `lifetime_seconds`."""
    user_certificate, now = load_certificate(pki.cert(user)), datetime.now(UTC)
    signer = user if is_proxy else "ca"
    proxy_rdns = x509.Name.from_rfc4514_string("CN=1").rdns if is_proxy else []
    builder = x509.CertificateBuilder(
        issuer_name=load_certificate(pki.cert(signer)).subject,
        subject_name=x509.Name([*user_certificate.subject.rdns, *proxy_rdns]),
        public_key=user_certificate.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(minutes=5),
        not_valid_after=now + timedelta(seconds=lifetime_seconds),
    )
    if is_proxy:
        builder = builder.add_extension(
            x509.UnrecognizedExtension(PROXY_CERT_INFO, INHERIT_ALL), critical=True
        )
    certificate = builder.sign(load_key(pki.key(signer)), hashes.SHA256())
    chain = pki.cert(user).read_bytes() if is_proxy else b""
    path.write_bytes(certificate.public_bytes(PEM) + pki.key(user).read_bytes() + chain)
    return path
