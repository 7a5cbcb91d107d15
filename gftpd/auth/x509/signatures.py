"""Verifies the signatures that `cryptography` does not: those of attribute certificates and SHA-1 CRLs."""

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.hazmat.primitives.hashes import HashAlgorithm


def is_signed_by(
    key: CertificatePublicKeyTypes, data: bytes, signature: bytes, digest: HashAlgorithm
) -> bool:
    """Return whether `signature` is a valid RSA PKCS #1 v1.5 or ECDSA signature of `data` by `key`."""
    try:
        if isinstance(key, rsa.RSAPublicKey):
            key.verify(signature, data, padding.PKCS1v15(), digest)
        elif isinstance(key, ec.EllipticCurvePublicKey):
            key.verify(signature, data, ec.ECDSA(digest))
        else:
            return False
    except InvalidSignature:
        return False
    return True
