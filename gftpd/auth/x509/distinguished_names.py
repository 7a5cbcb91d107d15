"""Distinguished names in the slash format of grid middleware: /DC=org/DC=example/CN=alice."""

import re
from functools import lru_cache
from typing import Literal

from cryptography import x509
from cryptography.x509 import NameOID

_OIDS_BY_LABEL = {
    "C": NameOID.COUNTRY_NAME,
    "ST": NameOID.STATE_OR_PROVINCE_NAME,
    "L": NameOID.LOCALITY_NAME,
    "O": NameOID.ORGANIZATION_NAME,
    "OU": NameOID.ORGANIZATIONAL_UNIT_NAME,
    "CN": NameOID.COMMON_NAME,
    "DC": NameOID.DOMAIN_COMPONENT,
    "UID": NameOID.USER_ID,
    "GN": NameOID.GIVEN_NAME,
    "SN": NameOID.SURNAME,
    "emailAddress": NameOID.EMAIL_ADDRESS,
    "serialNumber": NameOID.SERIAL_NUMBER,
    "street": NameOID.STREET_ADDRESS,
    "postalCode": NameOID.POSTAL_CODE,
    "title": NameOID.TITLE,
    "initials": NameOID.INITIALS,
    "pseudonym": NameOID.PSEUDONYM,
    "dnQualifier": NameOID.DN_QUALIFIER,
    "businessCategory": NameOID.BUSINESS_CATEGORY,
    "unstructuredName": NameOID.UNSTRUCTURED_NAME,
    "description": x509.ObjectIdentifier("2.5.4.13"),
    "name": x509.ObjectIdentifier("2.5.4.41"),
    "organizationIdentifier": x509.ObjectIdentifier("2.5.4.97"),
}
_LABELS_BY_OID = {oid: label for label, oid in _OIDS_BY_LABEL.items()}
# The backslash is escaped too, or a name could imitate another by containing escape sequences.
_NEEDS_ESCAPE = re.compile(rb"[^ -~]|\\")
_ESCAPE = re.compile(rb"\\(?:x([0-9a-fA-F]{2})|(.))")
_EMAIL_ALIAS = re.compile(rb"/(?:e|email)=")
_MAX_CACHED_NAMES = 256


def format_subject(certificate: x509.Certificate) -> str:
    r"""Return the subject in certificate order, in printable ASCII. Other bytes are written as \xNN."""
    return _format_name(certificate, "subject")


def format_issuer(certificate: x509.Certificate) -> str:
    """Return the issuer in the format of `format_subject`."""
    return _format_name(certificate, "issuer")


def get_name_der(certificate: x509.Certificate, field: Literal["subject", "issuer"]) -> bytes:
    """Return the DER encoding of a name, including one that `cryptography` cannot decode."""
    from asn1crypto.x509 import TbsCertificate  # Slow to import, and most clients never need it.

    return bytes(TbsCertificate.load(certificate.tbs_certificate_bytes)[field].dump())


@lru_cache(_MAX_CACHED_NAMES)  # each login and data connection presents the same certificates again
def _format_name(certificate: x509.Certificate, field: Literal["subject", "issuer"]) -> str:
    try:
        rdns = [
            [_format_attribute(attribute.oid, attribute.value) for attribute in rdn]
            for rdn in getattr(certificate, field).rdns
        ]
    except ValueError:
        # `cryptography` rejects a T61String that is not UTF-8. Globus shows the stored bytes.
        from asn1crypto import parser
        from asn1crypto.x509 import Name

        rdns = [
            [
                _format_attribute(
                    x509.ObjectIdentifier(item["type"].dotted), parser.parse(item["value"].dump())[4]
                )
                for item in rdn
            ]
            for rdn in Name.load(get_name_der(certificate, field)).chosen
        ]
    return "".join("/" + "+".join(rdn) for rdn in rdns)


def _format_attribute(oid: x509.ObjectIdentifier, value: str | bytes) -> str:
    value_bytes = value.encode() if isinstance(value, str) else value
    escaped = _NEEDS_ESCAPE.sub(lambda match: b"\\x%02X" % match[0][0], value_bytes)
    return f"{_LABELS_BY_OID.get(oid, oid.dotted_string)}={escaped.decode()}"


def parse_name(subject: str) -> x509.Name:
    """Parse a slash-format `subject` without escapes. A value may contain a slash: CN=host/example.org."""
    prefix, *fields = re.split(f"/({'|'.join(_OIDS_BY_LABEL)})=", subject)
    if prefix or not fields:
        raise ValueError(f"{subject!r} is not a subject of the form /O=Example/CN=alice")
    pairs = zip(fields[::2], fields[1::2], strict=True)
    return x509.Name([x509.NameAttribute(_OIDS_BY_LABEL[label], value) for label, value in pairs])


def canonicalize_subject(subject: str) -> bytes:
    """Return a comparison key for `subject` that ignores case, escapes and attribute aliases."""
    unescaped = _ESCAPE.sub(
        lambda match: match[2] or bytes([int(match[1], 16)]), subject.encode(errors="surrogateescape")
    )
    return _EMAIL_ALIAS.sub(b"/emailaddress=", unescaped.lower()).replace(b"/userid=", b"/uid=")


def is_same_subject(first: str, second: str) -> bool:
    return first == second or canonicalize_subject(first) == canonicalize_subject(second)
