"""Messages for the errors of OpenSSL's certificate verification."""

from collections.abc import Iterator
from contextlib import contextmanager

from cryptography import x509
from OpenSSL import SSL, crypto

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.x509.distinguished_names import format_issuer, format_subject

# pyOpenSSL has no names for these codes.
_ERR_EE_KEY_TOO_SMALL = 66
_ERR_CA_KEY_TOO_SMALL = 67
_ERR_CA_MD_TOO_WEAK = 68
WEAK_CRYPTOGRAPHY_CODES = (_ERR_EE_KEY_TOO_SMALL, _ERR_CA_KEY_TOO_SMALL, _ERR_CA_MD_TOO_WEAK)

_PARSE_ERRORS = (ValueError, TypeError, x509.InvalidVersion, crypto.Error)
_MALFORMED_MESSAGE = "a certificate is malformed"
_KEY_TOO_SMALL = "has a {key_bits}-bit key, which is too small; RSA keys need at least 2048 bits"
_UNKNOWN_CA = "comes from an unknown CA, {issuer}"  # The client matches "unknown CA" to print a hint.

_Code = SSL.X509VerificationCodes
_MESSAGES_BY_CODE = {
    _Code.ERR_UNABLE_TO_GET_ISSUER_CERT: _UNKNOWN_CA,
    _Code.ERR_UNABLE_TO_GET_ISSUER_CERT_LOCALLY: _UNKNOWN_CA,
    _Code.ERR_UNABLE_TO_VERIFY_LEAF_SIGNATURE: _UNKNOWN_CA,
    _Code.ERR_DEPTH_ZERO_SELF_SIGNED_CERT: _UNKNOWN_CA,
    _Code.ERR_SELF_SIGNED_CERT_IN_CHAIN: _UNKNOWN_CA,
    _Code.ERR_CERT_HAS_EXPIRED: "expired at {not_after:%Y-%m-%d %H:%M:%S} UTC",
    _Code.ERR_CERT_NOT_YET_VALID: "is not valid until {not_before:%Y-%m-%d %H:%M:%S} UTC",
    _Code.ERR_CERT_SIGNATURE_FAILURE: "has an invalid signature",
    _Code.ERR_INVALID_PURPOSE: "has a key usage that does not allow this purpose",
    _Code.ERR_INVALID_CA: "is not a CA, and the certificate that it signed is not an RFC 3820 proxy",
    _Code.ERR_PROXY_PATH_LENGTH_EXCEEDED: "is delegated beyond its proxy path length limit",
    _Code.ERR_CERT_CHAIN_TOO_LONG: "is in a chain that exceeds the maximum depth",
    _Code.ERR_UNHANDLED_CRITICAL_EXTENSION: "has an unsupported critical extension",
    _ERR_EE_KEY_TOO_SMALL: _KEY_TOO_SMALL,
    _ERR_CA_KEY_TOO_SMALL: _KEY_TOO_SMALL,
    _ERR_CA_MD_TOO_WEAK: "is signed with a weak digest such as SHA-1; SHA-256 or stronger is required",
}


def make_verification_error(rejected_certificate: crypto.X509, code: int) -> AuthenticationError:
    """Return the error that describes the X509_V_ERR `code` for `rejected_certificate`."""
    try:
        certificate = rejected_certificate.to_cryptography()
        subject, issuer = format_subject(certificate), format_issuer(certificate)
        key_bits = rejected_certificate.get_pubkey().bits()
    except _PARSE_ERRORS:
        return AuthenticationError(_MALFORMED_MESSAGE)
    message = _MESSAGES_BY_CODE.get(code, "fails verification with OpenSSL error {code}").format(
        issuer=issuer,
        not_before=certificate.not_valid_before_utc,
        not_after=certificate.not_valid_after_utc,
        code=code,
        key_bits=key_bits,
    )
    return AuthenticationError(f"the certificate of {subject} {message}")


@contextmanager
def wrap_parse_errors() -> Iterator[None]:
    """Convert a certificate parse error to AuthenticationError.

    OpenSSL and `cryptography` each accept some certificates that the other cannot parse.
    """
    try:
        yield
    except _PARSE_ERRORS:
        raise AuthenticationError(_MALFORMED_MESSAGE) from None
