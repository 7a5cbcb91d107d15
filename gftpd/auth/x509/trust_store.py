"""TLS contexts for grid credentials, and the proxy, CRL and signing policy checks that OpenSSL omits."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from weakref import WeakKeyDictionary

from cryptography import x509
from OpenSSL import SSL, crypto

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.tokens.scopes import CertificateId
from gftpd.auth.x509.ca_directory import CaDirectory, CaState, compute_subject_hash
from gftpd.auth.x509.credentials import Credential, get_chain_expiry
from gftpd.auth.x509.distinguished_names import format_subject
from gftpd.auth.x509.hostnames import matches_hostname
from gftpd.auth.x509.proxies import INHERIT_ALL, LIMITED, find_end_entity, get_policy_language
from gftpd.auth.x509.verification_errors import (
    WEAK_CRYPTOGRAPHY_CODES,
    make_verification_error,
    wrap_parse_errors,
)

_SSL_MODE_ENABLE_PARTIAL_WRITE = 0x1  # pyOpenSSL sets this mode, but has no name for it.
_MAX_CACHED_CONTEXTS = 64
_MAX_CHAIN_DEPTH = 32
_TLS13_CIPHERS = b"TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256"
_TLS12_CIPHERS = b"ECDHE+AES128+AESGCM:ECDHE+AESGCM:ECDHE+CHACHA20:RSA+AESGCM"

# The rejected certificate and the error code, which OpenSSL passes only to the verify callback.
_verification_failures: WeakKeyDictionary[SSL.Connection, tuple[crypto.X509, int]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Peer:
    """The verified identity at the other end of a TLS connection."""

    subject: str
    chain: tuple[x509.Certificate, ...]
    """From the leaf to the trusted root."""

    @classmethod
    def from_chain(cls, chain: Sequence[x509.Certificate]) -> "Peer":
        """Return the peer of a verified `chain`. Reject proxies that do not inherit their issuer's rights."""
        end_entity = find_end_entity(chain)
        subject = format_subject(end_entity)
        languages = {get_policy_language(proxy) for proxy in chain[: chain.index(end_entity)]}
        if not languages <= {INHERIT_ALL, LIMITED}:
            raise AuthenticationError(
                f"an independent or restricted proxy does not inherit the rights of {subject}"
            )
        return cls(subject, tuple(chain))

    @property
    def expires(self) -> float:
        return get_chain_expiry(self.chain)

    @property
    def issuer_pairs(self) -> list[tuple[x509.Certificate, x509.Certificate]]:
        """Each certificate that a CA issued, with that CA."""
        return list(pairwise(self.chain[self.chain.index(find_end_entity(self.chain)) :]))

    @property
    def certificate_ids(self) -> tuple[CertificateId, ...]:
        """The certificates of the chain that a CRL can revoke."""
        return tuple(
            CertificateId(compute_subject_hash(ca), f"{certificate.serial_number:x}", ca == self.chain[-1])
            for certificate, ca in self.issuer_pairs
        )


class TrustStore:
    """Trusts the CAs in `ca_dir` and, in addition, the `anchors` of a call. Its methods perform file I/O."""

    def __init__(self, ca_dir: str) -> None:
        self.ca_dir = ca_dir
        self._directory = CaDirectory(ca_dir)
        self._get_cached_context = lru_cache(_MAX_CACHED_CONTEXTS)(self._create_context)

    def get_context(
        self,
        credential: Credential,
        *,
        anchors: Sequence[x509.Certificate] = (),
        any_purpose: bool = False,
        require_peer: bool = True,
    ) -> SSL.Context:
        """Return a cached client or server context that presents `credential`. Do not modify it.

        Call `authenticate_peer` after the handshake. `any_purpose` ignores extended key usage, because
        a user certificate also acts as the server on a data channel.
        """
        version = self._directory.get_version()
        return self._get_cached_context(version, credential, tuple(anchors), any_purpose, require_peer)

    def _create_context(
        self,
        _version: Hashable,  # In the cache key, because a context caches the CAs that it reads.
        credential: Credential,
        anchors: tuple[x509.Certificate, ...],
        any_purpose: bool,
        require_peer: bool,
    ) -> SSL.Context:
        context = _create_base_context()
        try:
            context.use_certificate(credential.chain[0])
            for certificate in credential.chain[1:]:
                context.add_extra_chain_cert(certificate)
            context.use_privatekey(credential.key)
        except SSL.Error as error:
            key_bits, reason = credential.key.key_size, _get_error_reason(error)
            raise AuthenticationError(
                f"the credential, with a {key_bits}-bit key, is unusable: {reason}"
            ) from None
        store = context.get_cert_store()
        assert store is not None
        self._configure_store(store)
        for anchor in anchors:
            store.add_cert(crypto.X509.from_cryptography(anchor))
        mode = SSL.VERIFY_PEER | (SSL.VERIFY_FAIL_IF_NO_PEER_CERT if require_peer else 0)
        context.set_verify(mode, partial(_verify_certificate, any_purpose, require_peer))
        return context

    def _configure_store(self, store: crypto.X509Store) -> None:
        store.set_flags(crypto.X509StoreFlags.ALLOW_PROXY_CERTS)
        store.load_locations(None, self._directory.path)

    def authenticate_peer(
        self, connection: SSL.Connection, *, anchors: Sequence[x509.Certificate] = ()
    ) -> Peer:
        """Return the peer of a completed handshake, after the proxy, CRL and signing policy checks."""
        if failure := _verification_failures.get(connection):
            raise make_verification_error(*failure)
        with wrap_parse_errors():
            chain = connection.get_verified_chain(as_cryptography=True)
            if not chain:
                raise AuthenticationError("the peer presented no certificate")
            return self._check_verified_chain(chain, anchors)

    def verify_chain(self, chain: Sequence[x509.Certificate]) -> Peer:
        """Verify a `chain` that did not come from a handshake, with the checks of `authenticate_peer`."""
        store = crypto.X509Store()
        self._configure_store(store)
        with wrap_parse_errors():
            leaf, *intermediates = map(crypto.X509.from_cryptography, chain)
            try:
                verified = crypto.X509StoreContext(store, leaf, intermediates).get_verified_chain()
            except crypto.X509StoreContextError as error:
                raise make_verification_error(error.certificate, error.errors[0]) from None
            return self._check_verified_chain([certificate.to_cryptography() for certificate in verified], ())

    def check_https_server(self, connection: SSL.Connection, hostname: str) -> None:
        """Check the CRLs and the host name of an HTTPS server, after a handshake that verified its chain.

        A signing policy applies if the CA has one, unless the system's CAs also verify the chain: a grid
        distribution restricts a public root to its grid subjects, but the root's web certificates are valid.
        """
        with wrap_parse_errors():
            peer = Peer.from_chain(connection.get_verified_chain(as_cryptography=True) or ())
            for certificate, ca in peer.issuer_pairs:
                self._directory.check_revocation(certificate, ca)
                if self._directory.has_signing_policy(ca):
                    try:
                        self._directory.check_signing_policy(certificate, ca)
                    except AuthenticationError:
                        if not _is_trusted_by_system(peer.chain):
                            raise
            if not matches_hostname(peer.chain[0], hostname):
                raise AuthenticationError("its certificate is for another host")

    def check_leaf_revocation(self, leaf_der: bytes) -> None:
        """Apply the CRLs to an already verified certificate, if `ca_dir` contains the CAs of its chain."""
        store = crypto.X509Store()
        self._configure_store(store)
        with wrap_parse_errors():
            leaf = crypto.X509.from_cryptography(x509.load_der_x509_certificate(leaf_der))
            try:
                chain = crypto.X509StoreContext(store, leaf).get_verified_chain()
            except crypto.X509StoreContextError:
                return
            for certificate, ca in pairwise(item.to_cryptography() for item in chain):
                self._directory.check_revocation(certificate, ca)

    def check_certificate_ids(self, certificate_ids: Iterable[CertificateId]) -> None:
        """Raise AuthenticationError if a certificate is revoked, or its root CA has been removed."""
        for certificate_id in certificate_ids:
            ca_hash = certificate_id.issuer_hash
            if certificate_id.is_issuer_root and not self._directory.has_ca(ca_hash):
                raise AuthenticationError(f"the CA {ca_hash} is no longer in security.ca_dir")
            self._directory.check_serial_number(ca_hash, int(certificate_id.serial_number, 16))

    def get_used_cas(self) -> dict[str, bool]:
        return self._directory.get_used_cas()

    def add_used_cas(self, used_cas: dict[str, bool]) -> None:
        self._directory.add_used_cas(used_cas)

    def inspect_cas(self) -> list[CaState]:
        return self._directory.inspect_cas()

    def _check_verified_chain(
        self, chain: Sequence[x509.Certificate], anchors: Sequence[x509.Certificate]
    ) -> Peer:
        peer = Peer.from_chain(chain)
        for certificate, ca in peer.issuer_pairs:
            self._directory.check_revocation(certificate, ca)
            if chain[-1] not in anchors:
                self._directory.check_signing_policy(certificate, ca)
        return peer


@lru_cache(_MAX_CACHED_CONTEXTS)
def _is_trusted_by_system(chain: tuple[x509.Certificate, ...]) -> bool:
    """Return whether the operating system's CAs verify `chain`."""
    context = SSL.Context(SSL.TLS_CLIENT_METHOD)
    context.set_default_verify_paths()
    store = context.get_cert_store()
    assert store is not None
    leaf, *intermediates = map(crypto.X509.from_cryptography, chain)
    try:
        crypto.X509StoreContext(store, leaf, intermediates).verify_certificate()
    except crypto.X509StoreContextError:
        return False
    return True


def _create_base_context() -> SSL.Context:
    """Return a context with the protocol settings, but no credential or trusted CA."""
    context = SSL.Context(SSL.TLS_METHOD)
    context.set_min_proto_version(SSL.TLS1_2_VERSION)
    # Globus mistakes a session ticket for data, and a resumed session has no chain to check.
    # Under TLS 1.3 these two settings stop tickets only with the OpenSSL of cryptography 51 or later.
    context.set_options(SSL.OP_NO_TICKET | SSL.OP_NO_RENEGOTIATION | SSL.OP_CIPHER_SERVER_PREFERENCE)
    context.set_session_cache_mode(SSL.SESS_CACHE_OFF)
    context.set_mode(SSL.MODE_RELEASE_BUFFERS)  # Most connections are idle most of the time.
    context.clear_mode(_SSL_MODE_ENABLE_PARTIAL_WRITE)  # Lets one call write many records.
    context.set_tls13_ciphersuites(_TLS13_CIPHERS)
    context.set_cipher_list(_TLS12_CIPHERS)
    context.set_verify_depth(_MAX_CHAIN_DEPTH)
    return context


def _verify_certificate(
    any_purpose: bool,
    require_peer: bool,
    connection: SSL.Connection,
    certificate: crypto.X509,
    code: int,
    _depth: int,
    is_valid: int,
) -> bool:
    """OpenSSL's verify callback: record the error `code`, and return whether the handshake continues."""
    if is_valid or (any_purpose and code == SSL.X509VerificationCodes.ERR_INVALID_PURPOSE):
        return True
    _verification_failures[connection] = certificate, code
    # No TLS alert describes these errors. An HTTPS client completes the handshake as anonymous, so that
    # a 401 response can name the error; `authenticate_peer` rejects the chain.
    return not require_peer and code in WEAK_CRYPTOGRAPHY_CODES


def _get_error_reason(error: SSL.Error) -> str:
    match error.args:
        case [[(_, _, reason), *_]]:
            return str(reason)
    return "the peer closed the connection"


def translate_tls_error(connection: SSL.Connection, error: SSL.Error) -> AuthenticationError:
    """Return the cause of a TLS `error`: the verification failure on `connection`, if there was one."""
    if failure := _verification_failures.get(connection):
        return make_verification_error(*failure)
    return AuthenticationError(f"TLS failed: {_get_error_reason(error)}")


def check_hostname(peer: Peer, hostname: str) -> None:
    """Raise AuthenticationError unless the certificate of `peer` is valid for `hostname`."""
    if not matches_hostname(find_end_entity(peer.chain), hostname):
        raise AuthenticationError(f"the certificate of {peer.subject} is not for the host {hostname}")
