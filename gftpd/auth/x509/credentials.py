"""A certificate chain with its private key."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.reloading_file import FileOpener, ReloadingFile, open_read_only
from gftpd.auth.x509.distinguished_names import format_subject
from gftpd.auth.x509.proxies import find_end_entity

PrivateKey = rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey


def get_chain_expiry(chain: Sequence[x509.Certificate]) -> float:
    """Return the earliest expiry of the certificates in `chain`, in Unix time."""
    return min(certificate.not_valid_after_utc for certificate in chain).timestamp()


@dataclass(frozen=True)
class Credential:
    """A certificate chain, leaf first, and the leaf's private key."""

    chain: tuple[x509.Certificate, ...]
    key: PrivateKey = field(repr=False, compare=False)  # The leaf determines it.

    @property
    def subject(self) -> str:
        """The subject of the end-entity certificate."""
        return format_subject(find_end_entity(self.chain))

    @property
    def expires(self) -> float:
        return get_chain_expiry(self.chain)

    def to_pem(self) -> bytes:
        """Serialize in the layout of a proxy file: the leaf, the key, then the rest of the chain."""
        pem = serialization.Encoding.PEM
        leaf, *issuers = (certificate.public_bytes(pem) for certificate in self.chain)
        key = self.key.private_bytes(
            pem, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        )
        return b"".join([leaf, key, *issuers])

    @classmethod
    def from_pem(cls, pem: bytes) -> "Credential":
        """Parse a private key and certificates. The leaf is the certificate that matches the key."""
        key = _load_key(pem)
        try:
            certificates = x509.load_pem_x509_certificates(pem)
            leaf = next((item for item in certificates if item.public_key() == key.public_key()), None)
        except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
            raise AuthenticationError("the credential contains no readable PEM certificate") from None
        if leaf is None:
            raise AuthenticationError("the private key does not match the certificate")
        return cls((leaf, *(item for item in certificates if item != leaf)), key)


def _load_key(pem: bytes) -> PrivateKey:
    try:
        # Validation tests the primes, which takes longer than the rest of a login.
        key = serialization.load_pem_private_key(pem, None, unsafe_skip_rsa_key_validation=True)
    except TypeError:
        raise AuthenticationError("the private key is encrypted") from None
    except (ValueError, UnsupportedAlgorithm):
        raise AuthenticationError("the credential contains no readable PEM private key") from None
    if not isinstance(key, PrivateKey):
        raise AuthenticationError("the private key is neither RSA nor ECDSA")
    return key


def watch_credential(
    cert_path: str, key_path: str, opener: FileOpener = open_read_only
) -> ReloadingFile[Credential]:
    """Return the credential in `cert_path` and `key_path`, reloaded when they change.

    A renewal replaces the files one at a time, so the old pair stays in use until the new pair matches.
    """
    return ReloadingFile(
        [cert_path, key_path],
        lambda cert, key: Credential.from_pem(cert + b"\n" + key),
        opener,
        keep_last_good=True,
    )
