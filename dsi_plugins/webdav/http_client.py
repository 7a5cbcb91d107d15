"""An HTTP client for the store, with a connection pool, timeouts, retries, redirects and pipelining."""

import random
import re
import ssl
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, urljoin, urlsplit

from dsi_plugins.http_connection import Body, ErrorTranslator, Headers, HttpConnection, Response
from dsi_plugins.webdav.credentials import create_tls_context, get_authorization_headers
from dsi_plugins.webdav.errors import make_connection_error, make_status_error
from dsi_plugins.webdav.options import WebDAVOptions
from gftpd.dsi import Failure, Invalid, Unavailable, raise_if_lock_lost

MAX_TLS_POOL_AGE_SECONDS = 30
_XROOTD_CLOSE_SECONDS = 0.2
_XROOTD_CHECKSUM_DELAY_SECONDS = 0.02
_MAX_REDIRECTS = 8
_REDIRECT_STATUSES = (301, 302, 307, 308)
_THROTTLING_STATUSES = (429, 503)
"""The store did not execute the request, so any method can be retried."""
_NON_RETRYABLE_METHODS = ("MOVE", "MKCOL", "DELETE")
_MAX_SHORT_BODY_BYTES = 16 << 10
_XROOTD_UNSAFE_PATH_PATTERN = re.compile(rb"[?\x00-\x1f]|\xed[\xa0-\xbf]|[^/]{255}")
"""XRootD truncates a name at "?", even if encoded. It lists the other matches truncated or as invalid XML."""
_URL_PATTERN = re.compile(r"((?i:https?)://(?:[^/?#@]*@)?([^/?#]*))([^#]*)")
"""Groups: the origin, the host and port, and the request target."""


class Request(NamedTuple):
    method: str
    url: str
    headers: Headers
    body: Body = None


class HttpClient:
    """gftpd's client derives from this class, to supply the user's credentials and its own error messages."""

    max_idle_connections = 32
    """For each origin."""
    _idle_connections: dict[str, list[HttpConnection]]

    def __init__(self, options: WebDAVOptions, proxy: bytes | None = None) -> None:
        self.options = options
        self._base_url = options.url.rstrip("/")
        self._origin = _split_url(self._base_url)[0]
        self._server_header: str | None = None
        self._kept_alive_errors: set[tuple[str, int]] = set()
        self._proxy = proxy
        self.uses_tls = urlsplit(options.url).scheme == "https"
        self.min_connect_seconds = float("inf")
        """The shortest TCP handshake so far, which is about the round-trip time."""
        self._create_pool()

    def close(self) -> None:
        idle_connections, self._idle_connections = self._idle_connections, {}
        for connections in list(idle_connections.values()):
            for connection in connections:
                connection.close()

    def get_url(self, path: str) -> str:
        if _XROOTD_UNSAFE_PATH_PATTERN.search(path.encode(errors="surrogatepass")) and self.is_xrootd:
            raise Invalid(
                "XRootD accepts only UTF-8 names under 255 bytes, without '?' or control characters"
            )
        return self._base_url + quote(path, errors="surrogateescape")

    def get_server_name(self) -> str:
        """Return the Server header of the store, in lower case."""
        if self._server_header is None:
            try:
                self.send_request("OPTIONS", self.get_url("/"))
            except OSError:
                if self._server_header is None:
                    raise
        return str(self._server_header).lower()

    @property
    def is_xrootd(self) -> bool:
        return self.get_server_name().startswith("xrootd")

    def send_request(
        self,
        method: str,
        url: str,
        headers: Headers | None = None,
        body: Body = None,
        follow_redirects: bool = True,
    ) -> Response:
        """Send a request and return its response, with the body discarded."""
        with self.open(method, url, headers, body, follow_redirects) as response:
            _read_short_body(response)
            return response

    @contextmanager
    def open(
        self,
        method: str,
        url: str,
        headers: Headers | None = None,
        body: Body = None,
        follow_redirects: bool = True,
    ) -> Iterator[Response]:
        """Yield a successful response, or a redirect unless `follow_redirects`."""
        for _ in range(_MAX_REDIRECTS):
            pool = self._get_pool()
            response = self._send_with_retries(pool, Request(method, url, headers or {}, body))
            # After rejecting a write, XRootD announces keep-alive but closes the connection.
            is_reusable = response.status < 400 or response.status == 412 or method == "PROPFIND"
            try:
                if response.status < 300 or (response.status in _REDIRECT_STATUSES and not follow_redirects):
                    yield response
                    return
                error_body = _read_short_body(response)
                if response.status >= 400 and self.is_xrootd:
                    self._wait_for_xrootd_close(response.connection, (method, response.status))
            finally:
                if headers and "Want-Digest" in headers and self.is_xrootd:
                    # XRootD 5.5 responds from the thread of a checksum job. A request that arrives before
                    # that thread has finished gets HTTP 500, or hangs or crashes the server.
                    time.sleep(_XROOTD_CHECKSUM_DELAY_SECONDS)
                    is_reusable = False
                self._release_connection(pool, response, is_reusable)
            if response.status not in _REDIRECT_STATUSES:
                raise self._make_status_error(response, error_body)
            if not isinstance(body, bytes | None):
                raise Failure("the WebDAV store redirected a streamed upload, which cannot be sent again")
            url = get_redirect_url(url, response)
        raise Failure(f"the WebDAV store sent too many redirects (limit {_MAX_REDIRECTS})")

    def send_pipelined(self, requests: Iterable[Request]) -> Iterator[Response]:
        """Send all `requests` on one connection, then yield each response until one has an error status.

        Nothing is retried or redirected. The store must keep receiving while its responses are unread.
        """
        pool, sent_requests = self._get_pool(), []
        credential_headers = self._get_credential_headers(self._origin)
        connection = self._acquire_connection(pool, self._origin)
        response: Response | None = None
        try:
            for request in requests:
                sent_requests.append((request.method, request.url))
                _send_request(connection, request, credential_headers)
            for method, url in sent_requests:
                if response and not response.is_connection_reusable:
                    raise connection.make_error(ConnectionResetError())
                response = connection.read_response(method, url)
                if response.status >= 300:
                    raise self._make_status_error(response, _read_short_body(response))
                yield response
                _read_short_body(response)
        except BaseException:
            connection.close()
            raise
        if response is None:
            pool.setdefault(self._origin, []).append(connection)
        else:
            self._release_connection(pool, response)

    def _create_tls_context(self) -> ssl.SSLContext:
        return create_tls_context(self.options, self._proxy)

    def _get_credential_headers(self, origin: str) -> Headers:
        return get_authorization_headers(self.options) if origin == self._origin else {}

    def _make_status_error(self, response: Response, body: bytes) -> OSError:
        return make_status_error(response.status, body)

    def _get_error_translator(self) -> ErrorTranslator:
        return make_connection_error

    def _is_pool_expired(self, age_seconds: float) -> bool:
        """Return True when new connections are due, so that a new CRL or a renewed `cert` takes effect."""
        return age_seconds > MAX_TLS_POOL_AGE_SECONDS

    def _create_pool(self) -> None:
        self._tls_context = self._create_tls_context()
        self._idle_connections = {}
        self._pool_created_time = time.monotonic()

    def _get_pool(self) -> dict[str, list[HttpConnection]]:
        """Return the idle connections by origin. Those of a replaced pool close when it is unreferenced."""
        if self.uses_tls and self._is_pool_expired(time.monotonic() - self._pool_created_time):
            self._create_pool()
        return self._idle_connections

    def _wait_for_xrootd_close(self, connection: HttpConnection, error_kind: tuple[str, int]) -> None:
        """Let XRootD close `connection` first, unless it has kept one open after this `error_kind`.

        XRootD 5.5 closes a connection after most errors. If a request or our own close arrives meanwhile,
        two of its threads close the descriptor, and the server can hang or crash.
        """
        if error_kind not in self._kept_alive_errors and not connection.wait_for_peer_close(
            _XROOTD_CLOSE_SECONDS
        ):
            self._kept_alive_errors.add(error_kind)

    def _acquire_connection(self, pool: dict[str, list[HttpConnection]], origin: str) -> HttpConnection:
        with suppress(LookupError):
            while not (connection := pool[origin].pop()).is_idle():
                connection.close()
            return connection
        url = urlsplit(origin)
        is_secure = url.scheme == "https"
        connection = HttpConnection(
            (str(url.hostname), url.port or (443 if is_secure else 80)),
            self._tls_context if is_secure else None,
            self.options.timeout,
            self._get_error_translator(),
        )
        self.min_connect_seconds = min(self.min_connect_seconds, connection.connect_seconds)
        return connection

    def _release_connection(
        self, pool: dict[str, list[HttpConnection]], response: Response, is_reusable: bool = True
    ) -> None:
        connections = pool.setdefault(_split_url(response.url)[0], [])
        if is_reusable and response.is_connection_reusable and len(connections) < self.max_idle_connections:
            connections.append(response.connection)
        else:
            response.connection.close()

    def _send_with_retries(self, pool: dict[str, list[HttpConnection]], request: Request) -> Response:
        retry_count = self.options.attempts - 1 if isinstance(request.body, bytes | None) else 0
        for retry_index in range(retry_count):
            try:
                response = self._send_once(pool, request)
            except Unavailable:
                if request.method in _NON_RETRYABLE_METHODS:
                    raise
            else:
                if response.status not in _THROTTLING_STATUSES:
                    return response
                self._release_connection(pool, response)
            time.sleep(random.uniform(0, min(0.25 * 2**retry_index, 10)))
        return self._send_once(pool, request)

    def _send_once(self, pool: dict[str, list[HttpConnection]], request: Request) -> Response:
        if request.method in _NON_RETRYABLE_METHODS:
            raise_if_lock_lost()
        origin = _split_url(request.url)[0]
        credential_headers = self._get_credential_headers(origin)
        connection = self._acquire_connection(pool, origin)
        try:
            _send_request(connection, request, credential_headers)
            response = connection.read_response(request.method, request.url)
        except BaseException:
            connection.close()
            raise
        if self._server_header is None:
            self._server_header = response.headers.get("server", "")
        return response


def get_redirect_url(url: str, response: Response) -> str:
    """Return the Location of `response`, or `url` if it is not a redirect."""
    if response.status not in _REDIRECT_STATUSES:
        return url
    with suppress(KeyError, ValueError):
        location = urljoin(url, quote(response.headers["location"], "%/:=&?~#+!$,;'@()*[]", "latin-1"))
        parts = urlsplit(location)
        is_valid = parts.hostname and parts.hostname.encode("idna") and parts.port != 0
        if is_valid and parts.scheme in ("https", urlsplit(url).scheme):
            return location
    raise Failure("the WebDAV store redirects from https to http, or without a valid Location")


@lru_cache(64)  # each request needs it three times
def _split_url(url: str) -> tuple[str, str, str]:
    match = _URL_PATTERN.match(url)
    assert match, "the options and get_redirect_url accept only HTTP URLs"
    return match[1], match[2], match[3] if match[3].startswith("/") else f"/{match[3]}"


def _send_request(connection: HttpConnection, request: Request, credential_headers: Headers) -> None:
    _, host, target = _split_url(request.url)
    headers = {
        "Host": host,
        "User-Agent": "gftpd",
        "Accept-Encoding": "identity",
        **request.headers,
        **credential_headers,
    }
    connection.send_request(request.method, target, headers, request.body)


def _read_short_body(response: Response) -> bytes:
    try:
        return response.read(_MAX_SHORT_BODY_BYTES)
    except OSError:
        return b""  # The status code still identifies the error.
