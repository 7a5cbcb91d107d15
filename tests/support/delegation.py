"""The client side of GSI delegation: sign the server's request as an RFC 3820 proxy."""

import datetime
import secrets
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

PROXY_CERT_INFO = x509.ObjectIdentifier("1.3.6.1.5.5.7.1.14")
INHERIT_ALL = bytes.fromhex("300c300a06082b06010505071501")  # DER: no path limit, id-ppl-inheritAll


def sign_proxy_request(request, credential):
    """Return a DER proxy certificate for the DER `request`, signed by the PEM file `credential`."""
    pem = Path(credential).read_bytes()
    signer = x509.load_pem_x509_certificate(pem)
    key = serialization.load_pem_private_key(pem, None, unsafe_skip_rsa_key_validation=True)
    serial = secrets.randbelow(2**31) + 1
    proxy_rdn = x509.RelativeDistinguishedName([x509.NameAttribute(x509.NameOID.COMMON_NAME, str(serial))])
    proxy = x509.CertificateBuilder(
        issuer_name=signer.subject,
        subject_name=x509.Name([*signer.subject.rdns, proxy_rdn]),
        public_key=x509.load_der_x509_csr(request).public_key(),
        serial_number=serial,
        not_valid_before=datetime.datetime.now(datetime.UTC) - datetime.timedelta(minutes=5),
        not_valid_after=signer.not_valid_after_utc,
    ).add_extension(x509.UnrecognizedExtension(PROXY_CERT_INFO, INHERIT_ALL), critical=True)
    return proxy.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.DER)
