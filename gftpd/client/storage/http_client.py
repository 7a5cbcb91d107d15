"""The WebDAV plugin's HTTP client, with the user's credentials and with error messages for the user."""

import errno
import os
import ssl
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from dsi_plugins.http_connection import (
    ConnectError,
    ErrorTranslator,
    Headers,
    HttpConnection,
    MalformedResponseError,
    Response,
)
from dsi_plugins.webdav.credentials import get_authorization_headers
from dsi_plugins.webdav.dav_client import DavClient
from dsi_plugins.webdav.errors import make_status_error
from dsi_plugins.webdav.http_client import HttpClient, Request
from dsi_plugins.webdav.options import WebDAVOptions
from dsi_plugins.webdav.properties import METADATA_QUERY, Resource, normalize_etag, parse_http_date
from dsi_plugins.webdav.tls_context import CrlCheckingContext, RevocationError
from gftpd.client.credentials import PROXY_HINT, CredentialLoader
from gftpd.client.errors import ErrorWithHint, LoginError, call_or_get_error, is_transient
from gftpd.client.jobs import map_concurrently
from gftpd.client.location import ServerAddress
from gftpd.client.tokens import TOKEN_HINT, BearerToken, TokenLoader
from gftpd.dsi import Failure, Unavailable
from gftpd.runtime.job import Job
from gftpd.wire.control_codec import Reply
from gftpd.wire.reply_parser import parse_errno

_MAX_POOL_AGE_SECONDS = 3600


class _UntrustedServerError(LoginError):
    pass


class UserHttpClient(HttpClient):
    max_idle_connections = 256

    def __init__(
        self, server: ServerAddress, credentials: CredentialLoader, tokens: TokenLoader, timeout: float
    ) -> None:
        self.server, self._credentials, self._tokens = server, credentials, tokens
        self.has_proxy = False
        """Whether the connections present an X.509 credential."""
        self.can_interleave = True
        """False once `send_interleaved` has stopped early, as it always would on a redirector."""
        self._proxy_version: list[int] = []
        self._proxy_check_age = 0.0
        self._needs_system_cas = False
        username, password = (server.user, server.password or "") if server.user else (None, None)
        url = f"{'https' if server.uses_tls else 'http'}://{server.ascii_authority}"
        super().__init__(WebDAVOptions(url, username, password, timeout=timeout, attempts=2))

    @property
    def is_gftpd(self) -> bool:
        return self.get_server_name().startswith("gftpd/")

    def load_token(self) -> BearerToken | None:
        """Return the token for this server. None goes to a plain HTTP server, or beside a password."""
        return self._tokens.load_token() if self.server.uses_tls and not self.server.user else None

    def send_interleaved(
        self, requests: Iterable[Request], connection_count: int, max_body_bytes: int, job: Job
    ) -> Iterator[tuple[int, bytes]]:
        """Keep one request in flight on each of `connection_count` connections, without further threads.

        Yield the index and the response body of each request that succeeds. After any other outcome, or once
        `job` has failed, no further request is sent. The caller repeats the remaining ones with `open`, which
        redirects, retries and reports errors, so a repeated request must be harmless.
        """
        pool, origin = self._get_pool(), self._origin
        common_headers = {"Host": self.server.ascii_authority, "User-Agent": "gftpd"}
        common_headers |= self._get_credential_headers(origin)
        unsent, in_flight = deque(enumerate(requests)), deque[tuple[int, Request, HttpConnection]]()
        idle_connections = self._acquire_connections(pool, connection_count)
        try:
            while unsent or in_flight:
                while unsent and idle_connections:
                    (index, request), connection = unsent.popleft(), idle_connections.pop()
                    in_flight.append((index, request, connection))
                    method, url, headers, body = request
                    connection.send_request(method, url[len(origin) :], {**common_headers, **headers}, body)
                    connection.flush()
                index, request, connection = in_flight[0]
                content = _read_successful_body(connection, request, max_body_bytes)
                in_flight.popleft()
                if connection.is_send_broken:
                    self.can_interleave = False
                    unsent.clear()
                else:
                    idle_connections.append(connection)
                if call_or_get_error(job.raise_if_failed):
                    unsent.clear()  # those in flight must end before the caller removes their files
                if content is not None:
                    yield index, content
        finally:
            pool.setdefault(origin, []).extend(idle_connections)
            for *_, connection in in_flight:
                connection.close()

    def _acquire_connections(self, pool: dict[str, list[HttpConnection]], count: int) -> list[HttpConnection]:
        """Return `count` connections. New ones are opened concurrently, since each handshake waits."""
        if count - len(pool.get(self._origin, ())) > 1:
            return map_concurrently(lambda _: self._acquire_connection(pool, self._origin), range(count))
        return [self._acquire_connection(pool, self._origin) for _ in range(count)]

    def _get_credential_headers(self, origin: str) -> Headers:
        if token := self.load_token():
            return {"Authorization": f"Bearer {token.value}"} if origin.startswith("https://") else {}
        return get_authorization_headers(self.options) if origin == self.options.url else {}

    def _acquire_connection(self, pool: dict[str, list[HttpConnection]], origin: str) -> HttpConnection:
        """Load the system's CAs only if the grid's do not suffice, since that takes longer than a login."""
        had_system_cas = self._needs_system_cas
        try:
            return super()._acquire_connection(pool, origin)
        except _UntrustedServerError:
            if had_system_cas:
                raise
        self._tls_context.load_default_certs()
        self._needs_system_cas = True
        return super()._acquire_connection(pool, origin)

    def _create_tls_context(self) -> ssl.SSLContext:
        context = CrlCheckingContext(ssl.PROTOCOL_TLS_CLIENT)
        if os.path.isdir(ca_dir := self._credentials.ca_dir):
            context.ca_path = ca_dir
            context.load_verify_locations(capath=ca_dir)
        if self._needs_system_cas:
            context.load_default_certs()
        self._proxy_version, self._proxy_check_age = self._get_proxy_version(), 0.0
        self.has_proxy = self.server.uses_tls and self._load_proxy(context)
        return context

    def _load_proxy(self, context: ssl.SSLContext) -> bool:
        """Load the X.509 credential, unless there is none, or it is unusable and a token can replace it."""
        if not self._proxy_version:
            return False
        try:
            if self.load_token():
                self._credentials.load_credential()
            certificate_path, *key_paths = self._credentials.find_credential_files()
            context.load_cert_chain(certificate_path, key_paths[0] if key_paths else None, password="")
        except OSError:
            return False  # the server's rejection, if there is one, is reported with the credential's fault
        return True

    def _get_proxy_version(self) -> list[int]:
        try:
            return [path.stat().st_mtime_ns for path in self._credentials.find_credential_files()]
        except OSError:
            return []

    def _is_pool_expired(self, age_seconds: float) -> bool:
        """Return True once the proxy has been renewed, which is checked every second."""
        if age_seconds < self._proxy_check_age + 1:
            return False
        self._proxy_check_age = age_seconds
        return age_seconds > _MAX_POOL_AGE_SECONDS or self._get_proxy_version() != self._proxy_version

    def _make_status_error(self, response: Response, body: bytes) -> OSError:
        error, status = make_status_error(response.status, body), response.status
        is_gftpd = response.headers.get("server", "").startswith("gftpd/")
        text = " ".join(body.decode(errors="replace").split()) if is_gftpd else ""
        if token := self.load_token():
            text = text.replace(token.value, "(the token)")
        text = text[:300].rstrip(".")
        origin = f"HTTP {status} from {self.server}"
        if status in (401, 403) and (login_error := self._diagnose_rejection(status, text or origin)):
            return login_error
        error_number = error.errno or errno.EIO
        if text and (parsed_errno := parse_errno(Reply(550, text))) != errno.EIO:
            error_number = parsed_errno
        if error_number == errno.ENOENT:
            return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        error_class = type(error) if isinstance(error, Failure) else Failure
        default_text = "the server failed" if status >= 500 else os.strerror(error_number)
        return error_class(f"{text or default_text} ({origin})", error_number)

    def _diagnose_rejection(self, status: int, cause: str) -> LoginError | None:
        """Return the error if the credential is at fault, and None if only this request is forbidden."""
        if token := self.load_token():
            if (expiry_time := token.get_expiry_time()) is not None and 0 <= expiry_time < time.time():
                expiry_text = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(expiry_time))
                return LoginError(f"the token from {token.origin} expired at {expiry_text} UTC; {TOKEN_HINT}")
            subject, hint = f"the token from {token.origin}", "check its issuer and audience, or remove it"
        elif self.server.user:
            subject, hint = f"the user {self.server.user}", "check the password"
        elif self._proxy_version and self.server.uses_tls:
            if proxy_error := _find_proxy_error(self._credentials):
                return proxy_error
            subject, hint = "the proxy", "ask its operator to admit your certificate"
        else:
            hint = f"set BEARER_TOKEN_FILE, or for a proxy {PROXY_HINT}"
            return LoginError(
                f"{self.server} requires a credential ({cause}); {hint if self.uses_tls else 'use davs://'}"
            )
        return LoginError(f"{self.server} rejected {subject} ({cause}); {hint}") if status == 401 else None

    def _get_error_translator(self) -> ErrorTranslator:
        credentials = self._credentials
        return partial(_make_network_error, self.server, self.options.timeout, credentials, self.has_proxy)


class UserDavClient(DavClient):
    """Also describes the files of an HTTP server without WebDAV, by HEAD."""

    http: UserHttpClient

    def find_resource(self, path: str, query: bytes = METADATA_QUERY) -> Resource | None:
        try:
            return super().find_resource(path, query)
        except OSError as error:
            if self.http.server.scheme.startswith("dav") or is_transient(error):
                raise
            try:
                return self._describe_by_head(path)
            except FileNotFoundError:
                return None
            except OSError:
                if error.errno == errno.ENOTSUP:  # that only shows the lack of WebDAV
                    raise
                raise error from None

    def build_move_request(self, url: str, target: str) -> Request:
        """Return the request that moves the file at `url` to the path `target`, replacing a file there."""
        return Request("MOVE", url, {"Destination": self._get_destination_header(target), "Overwrite": "T"})

    def _describe_by_head(self, path: str) -> Resource:
        response = self.http.send_request("HEAD", self.http.get_url(path))
        headers, is_dir = response.headers, response.url.endswith("/")
        if not (is_dir or "content-length" in headers):
            raise Failure("the server reports no size")
        mtime = parse_http_date(headers.get("last-modified", ""))
        size, etag = int(headers.get("content-length", 0)), normalize_etag(headers.get("etag", ""))
        return Resource(response.url, is_dir, 0 if is_dir else size, mtime, etag, None, time.time() - mtime)


def _read_successful_body(connection: HttpConnection, request: Request, max_bytes: int) -> bytes | None:
    """Return the next response's body, or None if it fails. Close `connection` unless it is reusable."""
    result = None
    with suppress(Unavailable):
        response = connection.read_response(request.method, request.url)
        if response.status in (200, 201, 204):
            content = response.read(max_bytes + 1)
            if response.is_connection_reusable:
                return content
            result = None if response.read(1) else content  # the read raises if the body was truncated
    connection.close()
    return result


def _find_proxy_error(credentials: CredentialLoader) -> LoginError | None:
    try:
        credentials.load_credential()
    except LoginError as error:
        return error
    return None


def _make_network_error(
    server: ServerAddress, timeout: float, credentials: CredentialLoader, has_proxy: bool, cause: OSError
) -> OSError:
    if isinstance(cause, ConnectError):
        hint = "check the host and the port, and that the server is running"
        return LoginError(f"cannot connect to {server}: {cause.strerror}; {hint}", errno.ECONNREFUSED)
    if isinstance(cause, TimeoutError):
        hint = "try again later, or raise --timeout"
        return LoginError(f"{server} did not respond for {timeout:g} s; {hint}", errno.ETIMEDOUT)
    if isinstance(cause, MalformedResponseError):
        return ErrorWithHint(
            f"{server} sent a malformed response; check the scheme and the port", errno.EPROTO
        )
    if isinstance(cause, RevocationError):
        reason = cause.args[0].replace("the WebDAV store's", "its")
        reason = reason.replace("the export's ca option", credentials.ca_dir)
        return LoginError(f"cannot trust {server}: {reason}; run fetch-crl, or tell the server's operator")
    if isinstance(cause, ssl.SSLCertVerificationError):
        hint = f"add its CA to {credentials.ca_dir}, or set X509_CERT_DIR"
        if "mismatch" in cause.verify_message:
            hint = "use the host name that is in its certificate"
        return _UntrustedServerError(f"cannot trust {server}: {cause.verify_message.rstrip('.')}; {hint}")
    if has_proxy and (proxy_error := _find_proxy_error(credentials)):
        return proxy_error
    if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError):
        reason = str(cause.reason).lower().replace("_", " ")
        if "record mac" not in reason:  # corruption in transit, which a retry may avoid
            return LoginError(f"TLS with {server} failed: {reason}; check the port and your certificate")
    return Unavailable(f"the connection to {server} was lost", errno.ECONNABORTED)
