"""A hashed CA directory: the CRLs and the signing policy of each CA."""

import os
import re
import warnings
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from itertools import count, takewhile
from typing import TypeVar, cast

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.types import CertificateIssuerPublicKeyTypes
from cryptography.hazmat.primitives.hashes import SHA1
from OpenSSL import crypto

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.reloading_file import FileVersion, ReloadingFile, get_file_version
from gftpd.auth.x509.distinguished_names import format_subject
from gftpd.auth.x509.signatures import is_signed_by
from gftpd.auth.x509.signing_policy import SigningPolicy

T = TypeVar("T")

_MAX_CACHED_FILES = 1024
_is_certificate_name = re.compile(r"[0-9a-f]{8}\.[0-9]+").fullmatch

# Some public roots have the serial number 0, and the warning would be a line of the log that is not JSON.
warnings.filterwarnings("ignore", "Parsed a serial number", module=__name__)


@dataclass
class CaState:
    name: str
    is_used: bool
    """True if a certificate of this CA has been presented to the endpoint."""
    error: str | None = None
    """Why the certificates of this CA are rejected."""
    has_crl_error: bool = False
    crl_expiry: float | None = None


@lru_cache(_MAX_CACHED_FILES)
def compute_subject_hash(certificate: x509.Certificate) -> str:
    """Return OpenSSL's hash of the subject, which is the stem of a CA's file names."""
    return f"{crypto.X509.from_cryptography(certificate).subject_name_hash():08x}"


def _parse_ca(contents: bytes) -> tuple[str, x509.Certificate]:
    certificate = x509.load_pem_x509_certificate(contents)
    return compute_subject_hash(certificate), certificate


class _RevocationList:
    """A parsed CRL file, in PEM or DER."""

    def __init__(self, contents: bytes) -> None:
        load_crl = x509.load_pem_x509_crl if b"-----BEGIN" in contents else x509.load_der_x509_crl
        self._crl = load_crl(contents)
        self.next_update = self._crl.next_update_utc
        self._signature_results: dict[x509.Certificate, bool] = {}

    @cached_property
    def serial_numbers(self) -> frozenset[int]:
        """Built on first use, since the health check loads the CRLs of unused CAs too."""
        return frozenset(entry.serial_number for entry in self._crl)

    @property
    def is_expired(self) -> bool:
        return self.next_update is not None and self.next_update < datetime.now(UTC)

    def is_issued_by(self, ca: x509.Certificate) -> bool:
        """Return whether the key of `ca` signed this CRL. Two CAs may share a subject."""
        if ca not in self._signature_results:
            crl, key = self._crl, cast(CertificateIssuerPublicKeyTypes, ca.public_key())
            # `cryptography` rejects every SHA-1 signature, which would lock out all users of an old CA.
            self._signature_results[ca] = crl.is_signature_valid(key) or is_signed_by(
                key, crl.tbs_certlist_bytes, crl.signature, SHA1()
            )
        return self._signature_results[ca]


class CaDirectory:
    """A hashed CA directory. It parses each file once per version, and all methods perform blocking I/O."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._get_crl_file = lru_cache(_MAX_CACHED_FILES)(lambda path: ReloadingFile([path], _RevocationList))
        self._get_policy_file = lru_cache(_MAX_CACHED_FILES)(
            lambda path: ReloadingFile([path], SigningPolicy)
        )
        self._get_certificate_file = lru_cache(_MAX_CACHED_FILES)(
            lambda path: ReloadingFile([path], _parse_ca)
        )
        self._ca_names: dict[str, str] = {}
        """The subject of each CA that has been used or inspected, by subject hash."""
        self._used_cas: dict[str, bool] = {}
        """By the subject hash of each used CA, whether a login has needed its signing policy."""
        self._watched_ca_hashes: set[str] = set()
        self._watched_paths = frozenset([path])

    def get_version(self) -> Hashable:
        """Return a value that changes when a file is added or removed, or a used CA is rewritten in place."""
        return tuple(map(_get_version_if_present, self._watched_paths))

    def has_ca(self, ca_hash: str) -> bool:
        return os.path.exists(os.path.join(self.path, f"{ca_hash}.0"))

    def has_signing_policy(self, ca: x509.Certificate) -> bool:
        return os.path.lexists(self._get_policy_path(ca))

    def check_revocation(self, certificate: x509.Certificate, ca: x509.Certificate) -> None:
        """Raise AuthenticationError if `ca` has CRLs that list `certificate`, or none that is usable."""
        ca_hash = compute_subject_hash(ca)
        if ca_hash not in self._watched_ca_hashes:
            self._watched_paths |= set(self._list_numbered_files(ca_hash, ""))
            self._ca_names[ca_hash] = format_subject(ca)
            self._watched_ca_hashes.add(ca_hash)
            self._used_cas.setdefault(ca_hash, False)
        crls = self._load_own_crls(ca_hash, ca)
        if any(certificate.serial_number in crl.serial_numbers for crl in crls):
            raise AuthenticationError(f"the certificate of {format_subject(certificate)} is revoked")
        self._check_crl_expiry(ca_hash, crls)

    def check_serial_number(self, ca_hash: str, serial_number: int) -> None:
        """Repeat `check_revocation` for a certificate that passed it earlier and is no longer available.

        The signatures of the CRLs are not verified, because this check can only withdraw access.
        """
        crls = self._load_crls(ca_hash)
        if any(serial_number in crl.serial_numbers for crl in crls):
            raise AuthenticationError(f"the certificate with serial number {serial_number:X} is revoked")
        self._check_crl_expiry(ca_hash, crls)

    def check_signing_policy(self, certificate: x509.Certificate, ca: x509.Certificate) -> None:
        """Raise AuthenticationError unless the signing policy of `ca` covers the subject of `certificate`."""
        subject, ca_name = format_subject(certificate), format_subject(ca)
        self._used_cas[compute_subject_hash(ca)] = True
        policy = _load_file(self._get_policy_file(self._get_policy_path(ca)), "signing policy", ca_name)
        if not policy.can_sign(ca_name, subject):
            raise AuthenticationError(f"{subject} is outside the signing policy of {ca_name}")

    def get_used_cas(self) -> dict[str, bool]:
        return self._used_cas.copy()

    def add_used_cas(self, used_cas: dict[str, bool]) -> None:
        """Add the result of `get_used_cas` in another process. It performs no I/O."""
        for ca_hash, needs_policy in used_cas.items():
            self._used_cas[ca_hash] = needs_policy or self._used_cas.get(ca_hash, False)

    def inspect_cas(self) -> list[CaState]:
        """Return the state of each CA certificate that OpenSSL can find in the directory."""
        try:
            names = sorted(filter(_is_certificate_name, os.listdir(self.path)))
        except OSError:
            return []
        states = []
        for name in names:
            with suppress(OSError, ValueError, x509.InvalidVersion, UnsupportedAlgorithm, crypto.Error):
                ca_hash, ca = self._get_certificate_file(os.path.join(self.path, name)).get()
                if name.startswith(ca_hash):  # a distribution also has links with OpenSSL 0.9's hashes
                    states.append(self._inspect_ca(ca_hash, ca))
        return states

    def _inspect_ca(self, ca_hash: str, ca: x509.Certificate) -> CaState:
        state = CaState(format_subject(ca), ca_hash in self._used_cas)
        self._ca_names[ca_hash] = state.name
        if ca.not_valid_after_utc < datetime.now(UTC):
            state.error = f"the certificate of {state.name} has expired"
            return state
        try:
            crls = self._load_own_crls(ca_hash, ca)
            if next_updates := [crl.next_update.timestamp() for crl in crls if crl.next_update]:
                state.crl_expiry = max(next_updates)
            self._check_crl_expiry(ca_hash, crls)
        except AuthenticationError as error:
            state.error, state.has_crl_error = str(error), True
            return state
        try:
            _load_file(self._get_policy_file(self._get_policy_path(ca)), "signing policy", state.name)
        except AuthenticationError as error:
            # The CA of a web server needs no policy, so its use does not show that users are affected.
            state.error, state.is_used = str(error), self._used_cas.get(ca_hash, False)
        return state

    def _load_own_crls(self, ca_hash: str, ca: x509.Certificate) -> list[_RevocationList]:
        all_crls = self._load_crls(ca_hash)
        crls = [crl for crl in all_crls if crl.is_issued_by(ca)]
        if all_crls and not crls:
            raise AuthenticationError(f"the revocation list of {format_subject(ca)} has an invalid signature")
        return crls

    def _check_crl_expiry(self, ca_hash: str, crls: list[_RevocationList]) -> None:
        if crls and all(crl.is_expired for crl in crls):
            raise AuthenticationError(f"the revocation list of {self._get_ca_name(ca_hash)} has expired")

    def _load_crls(self, ca_hash: str) -> list[_RevocationList]:
        return [
            _load_file(self._get_crl_file(path), "revocation list", self._get_ca_name(ca_hash))
            for path in self._list_numbered_files(ca_hash, "r")
        ]

    def _get_ca_name(self, ca_hash: str) -> str:
        return self._ca_names.get(ca_hash, f"CA {ca_hash}")

    def _get_policy_path(self, ca: x509.Certificate) -> str:
        return os.path.join(self.path, f"{compute_subject_hash(ca)}.signing_policy")

    def _list_numbered_files(self, ca_hash: str, prefix: str) -> Iterator[str]:
        """Yield the paths HASH.<prefix>0, HASH.<prefix>1 and so on, up to the first that does not exist."""
        stem = os.path.join(self.path, ca_hash)
        return takewhile(os.path.exists, (f"{stem}.{prefix}{index}" for index in count()))


def _load_file(file: ReloadingFile[T], file_type: str, ca_name: str) -> T:
    try:
        return file.get()
    except FileNotFoundError:
        raise AuthenticationError(f"there is no {file_type} for {ca_name}") from None
    except (OSError, ValueError):
        raise AuthenticationError(f"the {file_type} of {ca_name} cannot be read") from None


def _get_version_if_present(path: str) -> FileVersion | None:
    try:
        return get_file_version(os.stat(path))
    except OSError:
        return None
