"""Checks the store's certificate chain against the CRLs in the `ca` option.

OpenSSL's own check requires a CRL for every CA, which would reject public CAs that have none in `ca`.
"""

import os
import re
import ssl
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

from cryptography import x509
from OpenSSL.crypto import X509

from dsi_plugins.webdav.tls_context import RevocationError

_PEM_CRL_PATTERN = re.compile(rb"-----BEGIN X509 CRL-----[^-]*(?:-----END X509 CRL-----)?")


def check_chain(connection: ssl.SSLSocket, ca_path: str) -> None:
    """Raise RevocationError if a certificate of the peer is revoked, or its issuer's CRL is unusable."""
    for certificate, issuer in pairwise(_get_verified_chain(connection)):
        _check_revocation(certificate, issuer, ca_path)


def _get_verified_chain(connection: ssl.SSLSocket) -> list[x509.Certificate]:
    # SSLSocket has a public method for this only from Python 3.13.
    chain = connection._sslobj.get_verified_chain()  # type: ignore[attr-defined]
    return [x509.load_pem_x509_certificate(certificate.public_bytes().encode()) for certificate in chain]


def _check_revocation(certificate: x509.Certificate, issuer: x509.Certificate, ca_path: str) -> None:
    """Raise RevocationError if the newest CRL of `issuer` lists `certificate`, or is unusable."""
    try:
        crls = [crl for crl in _load_crls(issuer, ca_path) if crl.issuer == issuer.subject]
    except (OSError, ValueError):
        raise RevocationError("a CRL in the export's ca option cannot be read") from None
    if not crls:
        return
    signed_crls = [crl for crl in crls if crl.is_signature_valid(issuer.public_key())]  # type: ignore[arg-type]
    if not signed_crls:
        raise RevocationError("the CRL for the WebDAV store's certificate has an invalid signature")
    newest_crl = max(signed_crls, key=lambda crl: crl.last_update_utc)
    if newest_crl.get_revoked_certificate_by_serial_number(certificate.serial_number) is not None:
        raise RevocationError("the WebDAV store's certificate is revoked")
    if newest_crl.next_update_utc is not None and newest_crl.next_update_utc < datetime.now(UTC):
        raise RevocationError("the CRL for the WebDAV store's certificate has expired")


def _load_crls(issuer: x509.Certificate, ca_path: str) -> list[x509.CertificateRevocationList]:
    """Return the CRLs in the file `ca_path`, or those under the hash of `issuer` in that directory."""
    if os.path.isdir(ca_path):
        subject_hash = X509.from_cryptography(issuer).subject_name_hash()
        paths = Path(ca_path).glob(f"{subject_hash:08x}.r[0-9]")
        return [x509.load_pem_x509_crl(path.read_bytes()) for path in paths]
    return [x509.load_pem_x509_crl(block) for block in _PEM_CRL_PATTERN.findall(Path(ca_path).read_bytes())]
