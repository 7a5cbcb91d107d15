"""GSI delegation: the server sends a certificate request for its key, and the client signs a proxy for it."""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.x509.certificate_authority import generate_rsa_key, sign_proxy
from gftpd.auth.x509.credentials import Credential, PrivateKey
from gftpd.auth.x509.distinguished_names import parse_name
from gftpd.auth.x509.proxies import get_policy_language
from gftpd.auth.x509.trust_store import Peer

KEY_LIFETIME_SECONDS = 3600
SPARE_KEY_COUNT = 8

_MAX_ASSIGNED_KEYS = 4096
_REFILL_DELAY_SECONDS = 0.25
"""The delay before each spare key is generated, so that it does not slow the login that used one."""
_RESERVE_INTERVAL_SECONDS = 15.0
"""The interval between keys while one is left, so that a start does not cause a burst of CPU use."""


@dataclass(frozen=True)
class DelegationKey:
    """A private key and its certificate request (PKCS #10, DER)."""

    key: PrivateKey
    request: bytes

    @classmethod
    def generate_key(cls) -> "DelegationKey":
        key = generate_rsa_key()
        builder = x509.CertificateSigningRequestBuilder().subject_name(parse_name("/CN=proxy"))
        return cls(key, builder.sign(key, hashes.SHA256()).public_bytes(Encoding.DER))

    def accept_proxy(self, response: bytes, client: Peer) -> Credential:
        """Return the delegated credential, given the `response` of `client` to `request`."""
        from asn1crypto import parser  # Slow to import, and the client commands never need it.

        try:
            # Some clients append their chain, which the handshake has already provided.
            proxy = x509.load_der_x509_certificate(response[: parser.peek(response)])
            proxy.verify_directly_issued_by(client.chain[0])
            has_requested_key = proxy.public_key() == self.key.public_key()
        except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion):
            raise AuthenticationError(
                "the delegated data is not a certificate signed by the client"
            ) from None
        if not has_requested_key or get_policy_language(proxy) is None:
            raise AuthenticationError("the delegated certificate is not a proxy for the requested key")
        chain_without_root = client.chain[:-1] or client.chain
        return Credential((proxy, *chain_without_root), self.key)


def sign_delegation_request(request: bytes, credential: Credential) -> bytes:
    """Return a DER proxy certificate for the key in the DER `request`, signed by `credential`."""
    try:
        key = x509.load_der_x509_csr(request).public_key()
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise AuthenticationError("the server's delegation request is malformed") from None
    return sign_proxy(credential, key).public_bytes(Encoding.DER)


class DelegationKeys:
    """Assigns each subject its own delegation key, because plugins receive the key with the proxy.

    Generating an RSA key takes longer than the rest of a login. So a subject reuses its key for
    `KEY_LIFETIME_SECONDS`, and a background thread keeps spare keys ready for new subjects.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._assigned_keys: OrderedDict[str, tuple[DelegationKey, float]] = OrderedDict()
        """The key and its expiry time by subject, the oldest first."""
        self._spare_keys = deque([DelegationKey.generate_key()])
        self._refill_thread: threading.Thread | None = None
        self._start_refill()

    @property
    def spare_key_count(self) -> int:
        return len(self._spare_keys)

    def get_key(self, subject: str) -> DelegationKey:
        """Return the key of `subject`. Blocks to generate one if a burst of new subjects used all spares."""
        with self._lock:
            self._evict_keys()
            if subject in self._assigned_keys:
                return self._assigned_keys[subject][0]
            spare_key = self._spare_keys.popleft() if self._spare_keys else None
            self._start_refill()
        key = spare_key or DelegationKey.generate_key()
        with self._lock:
            return self._assigned_keys.setdefault(subject, (key, self._clock() + KEY_LIFETIME_SECONDS))[0]

    def _evict_keys(self) -> None:
        keys, now = self._assigned_keys, self._clock()
        while keys and (len(keys) > _MAX_ASSIGNED_KEYS or next(iter(keys.values()))[1] <= now):
            keys.popitem(last=False)

    def _start_refill(self) -> None:
        if not (self._refill_thread and self._refill_thread.is_alive()):
            self._refill_thread = threading.Thread(target=self._refill_spare_keys, name="delegation-keys")
            self._refill_thread.start()

    def _refill_spare_keys(self) -> None:
        main_thread, last_key_time = threading.main_thread(), time.monotonic()
        while len(self._spare_keys) < SPARE_KEY_COUNT:
            main_thread.join(_REFILL_DELAY_SECONDS)  # A sleep that ends when the interpreter exits.
            if not main_thread.is_alive():
                return
            if not self._spare_keys or time.monotonic() - last_key_time >= _RESERVE_INTERVAL_SECONDS:
                self._spare_keys.append(DelegationKey.generate_key())
                last_key_time = time.monotonic()
