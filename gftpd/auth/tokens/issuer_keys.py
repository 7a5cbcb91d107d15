"""The signing keys of one token issuer, found by OpenID discovery and cached."""

import json
import ssl
import threading
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import jwt
import urllib3

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.x509.trust_store import TrustStore

# The WLCG profile recommends the refresh interval and the maximum age.
REFRESH_INTERVAL_SECONDS = 6 * 3600
MAX_KEY_AGE_SECONDS = 2 * 86400
MIN_FETCH_INTERVAL_SECONDS = 60  # Tokens with invented key IDs must not flood the issuer with requests.
FETCH_TIMEOUT_SECONDS = 10
MAX_DOCUMENT_BYTES = 1 << 20

_ALGORITHMS = ("RS256", "ES256")
_DISCOVERY_PATH = "/.well-known/openid-configuration"


class IssuerKeys:
    """One issuer's keys. A background thread fetches them, so a request waits only for an uncached key."""

    def __init__(self, url: str, ca_dir: str, clock: Callable[[], float]) -> None:
        """Create the cache for `url`, whose certificate may be from the system's CAs or from `ca_dir`."""
        self._url = url
        self._http = urllib3.PoolManager(ssl_context=_create_tls_context(ca_dir))
        self._clock = clock
        self._lock = threading.Lock()
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._last_success_time = self._last_attempt_time = float("-inf")
        self._refresh_finished = threading.Event()
        self._refresh_finished.set()
        self._last_error = ""

    def check_signature(self, token: str, key_id: str | None) -> None:
        """Raise AuthenticationError unless the key `key_id`, or the issuer's only key, signed `token`."""
        key = self._get_key(key_id)
        try:
            # The published key determines the algorithm; the token's header is not trusted.
            jwt.PyJWS().decode(token, key, algorithms=[key.algorithm_name])
        except jwt.InvalidAlgorithmError:
            raise AuthenticationError("the token's algorithm does not match its key") from None
        except (jwt.PyJWTError, TypeError):
            raise AuthenticationError("the token has an invalid signature") from None

    def find_fetch_error(self) -> str:
        """Fetch the keys now, on this thread. Return the error, or an empty string if there is none."""
        self._refresh_keys()
        return self._last_error or ("" if self._keys else f"it publishes no {' or '.join(_ALGORITHMS)} key")

    def _get_key(self, key_id: str | None) -> jwt.PyJWK:
        key = self._get_cached_key(key_id)
        if key is None or self._clock() - self._last_success_time > REFRESH_INTERVAL_SECONDS:
            self._start_refresh()
        if key is not None:
            return key
        is_finished = self._refresh_finished.wait(FETCH_TIMEOUT_SECONDS)
        error = self._last_error if is_finished else f"timed out after {FETCH_TIMEOUT_SECONDS:g} s"
        if key := self._get_cached_key(key_id):
            return key
        if error:
            raise AuthenticationError(f"cannot fetch the keys of {self._url}: {error}")
        if key_id is None:
            raise AuthenticationError(f"the token has no kid, and {self._url} has {len(self._keys)} keys")
        raise AuthenticationError(f"the token is signed with a key that {self._url} does not publish")

    def _get_cached_key(self, key_id: str | None) -> jwt.PyJWK | None:
        keys = self._keys
        if self._clock() - self._last_success_time >= MAX_KEY_AGE_SECONDS:
            return None
        return next(iter(keys.values())) if key_id is None and len(keys) == 1 else keys.get(key_id)

    def _start_refresh(self) -> None:
        with self._lock:
            now = self._clock()
            if (
                self._refresh_finished.is_set()
                and now - self._last_attempt_time >= MIN_FETCH_INTERVAL_SECONDS
            ):
                self._last_attempt_time = now
                self._refresh_finished.clear()
                threading.Thread(target=self._refresh_keys, name="issuer-keys", daemon=True).start()

    def _refresh_keys(self) -> None:
        try:
            keys = jwt.PyJWKSet.from_dict(self._fetch_json(self._discover_jwks_uri())).keys
            self._keys = {key.key_id: key for key in keys if key.algorithm_name in _ALGORITHMS}
            self._last_success_time, self._last_error = self._clock(), ""
        except (OSError, ValueError, urllib3.exceptions.HTTPError, jwt.PyJWTError) as error:
            self._last_error = str(error)
        finally:
            self._refresh_finished.set()

    def _discover_jwks_uri(self) -> str:
        base_url = self._url.rstrip("/")
        try:
            metadata = self._fetch_json(base_url + _DISCOVERY_PATH)
        except ValueError:
            _, host, path, _, _ = urlsplit(base_url)
            if not path:
                raise
            metadata = self._fetch_json(f"https://{host}{_DISCOVERY_PATH}{path}")  # The form of RFC 8414.
        if str(metadata.get("issuer")).rstrip("/") != base_url:
            raise ValueError("its metadata names another issuer")
        jwks_uri = str(metadata.get("jwks_uri"))
        if not jwks_uri.startswith("https://"):
            raise ValueError("its metadata has no HTTPS jwks_uri")
        return jwks_uri

    def _fetch_json(self, url: str) -> dict[str, Any]:
        deadline = time.monotonic() + FETCH_TIMEOUT_SECONDS
        # `retries=False` also disables redirects, which could lead to plain HTTP.
        with self._http.request(
            "GET", url, timeout=FETCH_TIMEOUT_SECONDS, retries=False, preload_content=False
        ) as response:
            if response.status != 200:
                raise ValueError(f"{url} returned status {response.status}")
            body = b""
            while chunk := response.read1(65536):
                body += chunk
                if len(body) > MAX_DOCUMENT_BYTES:
                    raise ValueError(f"{url} is larger than {MAX_DOCUMENT_BYTES} bytes")
                if time.monotonic() > deadline:
                    raise ValueError(f"{url} timed out after {FETCH_TIMEOUT_SECONDS:g} s")
        try:
            document = json.loads(body)
        except (ValueError, RecursionError):
            document = None
        if not isinstance(document, dict):
            raise ValueError(f"{url} is not a JSON object")
        return document


def _create_tls_context(ca_dir: str) -> ssl.SSLContext:
    """Return a client context that trusts the system's CAs and `ca_dir`, and enforces its CRLs."""
    trust_store = TrustStore(ca_dir)

    class CrlCheckingSocket(ssl.SSLSocket):
        # OpenSSL's own CRL check would reject every CA that has no CRL file.
        def do_handshake(self, block: bool = False) -> None:
            super().do_handshake(block)
            try:
                trust_store.check_leaf_revocation(self.getpeercert(binary_form=True) or b"")
            except AuthenticationError as error:
                raise ssl.SSLCertVerificationError(str(error)) from None

    context = ssl.create_default_context()
    context.load_verify_locations(capath=ca_dir)
    context.sslsocket_class = CrlCheckingSocket
    return context
