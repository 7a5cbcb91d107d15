"""VOMS attributes: the groups and roles that a VO's server has signed into a proxy."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from asn1crypto import cms, core
from cryptography import x509
from cryptography.hazmat.primitives import hashes

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.tokens.scopes import CertificateId, is_within
from gftpd.auth.x509.distinguished_names import format_issuer, format_subject, get_name_der, is_same_subject
from gftpd.auth.x509.proxies import find_end_entity, get_extension_der
from gftpd.auth.x509.signatures import is_signed_by
from gftpd.auth.x509.trust_store import Peer, TrustStore

_VOMS_EXTENSION_OID = x509.ObjectIdentifier("1.3.6.1.4.1.8005.100.100.5")
_FQAN_ATTRIBUTE_OID = "1.3.6.1.4.1.8005.100.100.4"
_SIGNER_CHAIN_OID = "1.3.6.1.4.1.8005.100.100.10"
_POLICY_AUTHORITY = re.compile(r"(\w[\w.-]{0,200})://(\w[\w.-]{0,200}):\d+", re.ASCII)  # VO://HOST:PORT
_DIGESTS_BY_NAME = {"sha256": hashes.SHA256(), "sha384": hashes.SHA384(), "sha512": hashes.SHA512()}
_CLOCK_SKEW = timedelta(minutes=5)


class _AttributeCertificateSequence(core.SequenceOf):  # type: ignore[misc]
    _child_spec = cms.AttributeCertificateV2


@dataclass(frozen=True)
class _AttributeCertificate:
    """A parsed attribute certificate that has not been verified."""

    vo: str
    host: str
    fqans: list[str]
    holder_name: bytes
    holder_serial: int
    not_before: datetime
    not_after: datetime
    signer_chain: list[x509.Certificate]
    has_critical_extension: bool
    signed_data: bytes
    hash_name: str
    signature: bytes


@dataclass
class VomsAttributes:
    """The verified VOMS attributes of a proxy."""

    groups: tuple[str, ...] = ()
    """The FQANs, the primary one first, followed by the groups that their roles imply."""
    expires: float = math.inf
    servers: tuple[str, ...] = ()
    """The signing servers, each as VO/HOST."""
    signer_certificate_ids: tuple[CertificateId, ...] = ()
    ignored_reasons: tuple[str, ...] = ()


class VomsVerifier:
    """Verifies VOMS attributes against the servers in `voms_dir`, each described by a file VO/HOST.lsc."""

    def __init__(self, trust_store: TrustStore, voms_dir: str) -> None:
        self._trust_store = trust_store
        self._directory = Path(voms_dir)

    def verify_attributes(self, peer: Peer) -> VomsAttributes:
        """Return the attributes in the proxy of `peer`. Raise AuthenticationError if they are forged.

        Attributes that are outside their validity period or from an unconfigured server are ignored,
        since the proxy is valid without them.
        """
        attributes = VomsAttributes()
        fqans: list[str] = []
        for attribute_certificate in _extract_attribute_certificates(peer.chain):
            vo = attribute_certificate.vo
            server = f"{vo}/{attribute_certificate.host}"
            if reason := self._find_reason_to_ignore(attribute_certificate, server):
                attributes.ignored_reasons += (f"VOMS attributes of {vo} are ignored: {reason}",)
                continue
            try:
                signer = self._verify_signer(attribute_certificate, server)
                _check_signature(attribute_certificate)
                _check_holder_and_fqans(attribute_certificate, find_end_entity(peer.chain))
            except AuthenticationError as error:
                raise AuthenticationError(f"VOMS attributes of {vo} are invalid: {error}") from None
            fqans += map(shorten_fqan, attribute_certificate.fqans)
            attributes.expires = min(attributes.expires, attribute_certificate.not_after.timestamp())
            attributes.servers += (server,)
            attributes.signer_certificate_ids += signer.certificate_ids
        attributes.groups = tuple(dict.fromkeys((*fqans, *(fqan.partition("/Role=")[0] for fqan in fqans))))
        return attributes

    def check_servers(self, servers: Iterable[str]) -> None:
        """Raise AuthenticationError if the .lsc file of a server, given as VO/HOST, has been removed."""
        for server in servers:
            if not self._has_lsc_file(server):
                raise AuthenticationError(f"{server}.lsc is no longer in security.voms_dir")

    def _has_lsc_file(self, server: str) -> bool:
        return os.path.exists(self._directory / f"{server}.lsc")

    def _find_reason_to_ignore(self, attribute_certificate: _AttributeCertificate, server: str) -> str | None:
        now = datetime.now(UTC)
        if now > attribute_certificate.not_after:
            return f"they expired at {attribute_certificate.not_after:%Y-%m-%d %H:%M:%S} UTC"
        if now + _CLOCK_SKEW < attribute_certificate.not_before:
            return f"they are not valid until {attribute_certificate.not_before:%Y-%m-%d %H:%M:%S} UTC"
        if not self._has_lsc_file(server):
            return f"{server}.lsc is not in security.voms_dir"
        return None

    def _verify_signer(self, attribute_certificate: _AttributeCertificate, server: str) -> Peer:
        try:
            text = (self._directory / f"{server}.lsc").read_text("utf-8-sig")
        except (OSError, ValueError):
            raise AuthenticationError(f"{server}.lsc cannot be read") from None
        signer = self._trust_store.verify_chain(attribute_certificate.signer_chain)
        subject, issuer = format_subject(signer.chain[0]), format_issuer(signer.chain[0])
        if not any(
            is_same_subject(subject, listed_subject) and is_same_subject(issuer, listed_issuer)
            for listed_subject, listed_issuer in _parse_lsc_signers(text)
        ):
            raise AuthenticationError(f"their signer {subject} is not in {server}.lsc")
        return signer


def shorten_fqan(fqan: str) -> str:
    """Return `fqan` without /Role=NULL and /Capability=NULL."""
    return re.sub(r"/(Role|Capability)=NULL(?=/|$)", "", fqan)


def _parse_lsc_signers(lsc_text: str) -> Iterator[tuple[str, str]]:
    """Yield the subject and issuer of each chain in an .lsc file. A line of dashes separates chains."""
    for chain in re.split(r"(?m)^\s*-.*$", lsc_text):
        names = [line for line in map(str.strip, chain.splitlines()) if line.startswith("/")]
        if len(names) >= 2:
            yield names[0], names[1]


def _extract_attribute_certificates(chain: Sequence[x509.Certificate]) -> list[_AttributeCertificate]:
    """Return the attribute certificates of the first proxy in `chain` that has any."""
    for proxy in chain[: chain.index(find_end_entity(chain))]:
        if extension := get_extension_der(proxy, _VOMS_EXTENSION_OID):
            try:
                return [
                    _parse_attribute_certificate(item)
                    for item in _AttributeCertificateSequence.load(_unwrap_sequence(extension))
                ]
            except (ValueError, TypeError, LookupError, AttributeError, x509.InvalidVersion):
                raise AuthenticationError("the proxy's VOMS attributes are malformed") from None
    return []


def _unwrap_sequence(der: bytes) -> bytes:
    """Return the contents of a DER SEQUENCE. VOMS wraps each of its lists in one."""
    return bytes(core.Sequence.load(der).contents)


def _parse_attribute_certificate(certificate: cms.AttributeCertificateV2) -> _AttributeCertificate:
    info = certificate["ac_info"]
    signed_data = info.dump()
    attributes = {attribute["type"].dotted: attribute["values"] for attribute in info["attributes"]}
    syntax = cms.IetfAttrSyntax.load(attributes[_FQAN_ATTRIBUTE_OID][0].dump())
    # `.native` would normalize it as a URL. The pattern admits only safe file names.
    authority = _POLICY_AUTHORITY.fullmatch(syntax["policy_authority"][0].chosen.contents.decode())
    extensions = {extension["extn_id"].dotted: extension for extension in info["extensions"]}
    chain = core.SequenceOf.load(
        _unwrap_sequence(extensions[_SIGNER_CHAIN_OID]["extn_value"].contents), spec=core.Any
    )
    holder, validity = info["holder"]["base_certificate_id"], info["att_cert_validity_period"]
    if authority is None or not len(chain):
        raise ValueError("the policy authority or the signer chain is missing")
    return _AttributeCertificate(
        vo=authority[1],
        host=authority[2],
        fqans=[value.native.decode() for value in syntax["values"]],
        holder_name=holder["issuer"][0].chosen.chosen.dump(),
        holder_serial=holder["serial"].native,
        not_before=validity["not_before_time"].native.astimezone(UTC),
        not_after=validity["not_after_time"].native.astimezone(UTC),
        signer_chain=[x509.load_der_x509_certificate(signer.dump()) for signer in chain],
        has_critical_extension=any(extension["critical"].native for extension in info["extensions"]),
        signed_data=signed_data,
        hash_name=certificate["signature_algorithm"].hash_algo,
        signature=certificate["signature"].native,
    )


def _check_signature(attribute_certificate: _AttributeCertificate) -> None:
    digest = _DIGESTS_BY_NAME.get(attribute_certificate.hash_name)
    if digest is None:
        raise AuthenticationError(f"they are signed with {attribute_certificate.hash_name}, not with SHA-2")
    if not is_signed_by(
        attribute_certificate.signer_chain[0].public_key(),
        attribute_certificate.signed_data,
        attribute_certificate.signature,
        digest,
    ):
        raise AuthenticationError("they have an invalid signature")


def _check_holder_and_fqans(attribute_certificate: _AttributeCertificate, user: x509.Certificate) -> None:
    # RFC 5755 names the holder by its issuer; some VOMS software writes its subject instead.
    names = get_name_der(user, "issuer"), get_name_der(user, "subject")
    if (
        attribute_certificate.holder_serial != user.serial_number
        or attribute_certificate.holder_name not in names
    ):
        raise AuthenticationError("they were issued for another certificate")
    if attribute_certificate.has_critical_extension:
        raise AuthenticationError("they have an unsupported critical extension, such as a target restriction")
    if not all(is_within(fqan, f"/{attribute_certificate.vo}") for fqan in attribute_certificate.fqans):
        raise AuthenticationError("they name a group of another VO")
