"""Reads and writes the proxyCertInfo extension of RFC 3820."""

from collections.abc import Sequence
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat import asn1

from gftpd.auth.errors import AuthenticationError

PROXY_CERT_INFO = x509.ObjectIdentifier("1.3.6.1.5.5.7.1.14")
INHERIT_ALL = "1.3.6.1.5.5.7.21.1"
LIMITED = "1.3.6.1.4.1.3536.1.1.1.9"
_MAX_CACHED_EXTENSIONS = 256


@asn1.sequence
class _ProxyPolicy:
    language: x509.ObjectIdentifier
    policy: bytes | None


@asn1.sequence
class _ProxyCertInfo:
    path_length: int | None
    proxy_policy: _ProxyPolicy


@lru_cache(_MAX_CACHED_EXTENSIONS)
def get_extension_der(certificate: x509.Certificate, oid: x509.ObjectIdentifier) -> bytes | None:
    """Return the DER value of the extension `oid`, or None if `certificate` does not have it."""
    try:
        return next((item.value.public_bytes() for item in certificate.extensions if item.oid == oid), None)
    except (ValueError, x509.DuplicateExtension, x509.UnsupportedGeneralNameType):
        raise AuthenticationError("a certificate has malformed extensions") from None


def get_policy_language(certificate: x509.Certificate) -> str | None:
    """Return the OID that defines which rights a proxy inherits, or None if `certificate` is not a proxy."""
    info = get_extension_der(certificate, PROXY_CERT_INFO)
    if info is None:
        return None
    try:
        return asn1.decode_der(_ProxyCertInfo, info).proxy_policy.language.dotted_string
    except ValueError:
        raise AuthenticationError("a proxy certificate has a malformed policy") from None


def make_proxy_extension(language: str) -> x509.UnrecognizedExtension:
    policy = _ProxyPolicy(language=x509.ObjectIdentifier(language), policy=None)
    info = _ProxyCertInfo(path_length=None, proxy_policy=policy)
    return x509.UnrecognizedExtension(PROXY_CERT_INFO, asn1.encode_der(info))


def find_end_entity(chain: Sequence[x509.Certificate]) -> x509.Certificate:
    """Return the first certificate in `chain` that is not a proxy. Its subject is the chain's identity."""
    for certificate in chain:
        if get_extension_der(certificate, PROXY_CERT_INFO) is None:
            return certificate
    raise AuthenticationError("the proxy chain does not include the end-entity certificate")
