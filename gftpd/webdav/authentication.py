"""Authenticates an HTTPS request by its bearer token, else by its client certificate, else as anonymous."""

import hashlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus as Status
from urllib.parse import parse_qs

from cryptography.hazmat.primitives.serialization import Encoding
from OpenSSL import SSL

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.namespace import ANONYMOUS
from gftpd.auth.revalidation import REVALIDATION_INTERVAL_SECONDS, log_access_ended
from gftpd.auth.tokens.scopes import ALL_ACTIVITIES, Activity, Authorization, Scope
from gftpd.dsi import Denied, Identity
from gftpd.ipc.messages import MapIdentity
from gftpd.runtime.job import Job
from gftpd.storage.session import StorageSession
from gftpd.webdav.context import HttpsContext
from gftpd.webdav.exchange import Exchange, HttpError

_ANONYMOUS_AUTHORIZATION = Authorization("", math.inf, ANONYMOUS)
_TOKEN_QUERY_PARAMETERS = ("authz", "access_token")
_READ_ACTIVITIES = (Activity.STAT, Activity.LIST, Activity.DOWNLOAD, Activity.STAGE, Activity.POLL)


@dataclass(frozen=True)
class Principal:
    """The authenticated client of a request."""

    authorization: Authorization
    anonymous_reason: str = ""
    """Why the client certificate was not accepted. Empty for an authenticated client."""
    token_id: str | None = None
    """Identifies the bearer token in the audit log: its `jti`, or else the start of its SHA-256."""
    rejected_subject: str = ""
    """The subject of a valid certificate that is banned or unmapped. Only the logs use it."""

    @cached_property
    def identity(self) -> Identity:
        """The identity that export grants are matched against. A token's issuer counts as a group."""
        authorization = self.authorization
        issuers = (authorization.issuer,) if authorization.issuer else ()
        return Identity(authorization.user, authorization.subject, (*authorization.groups, *issuers))

    @property
    def logged_identity(self) -> Identity:
        return Identity(ANONYMOUS, self.rejected_subject) if self.rejected_subject else self.identity

    @cached_property
    def is_unrestricted(self) -> bool:
        """True if one scope allows everything, as for a certificate, so that no path needs a check."""
        return Scope(ALL_ACTIVITIES, "/") in self.authorization.scopes

    def authorize_activity(self, activity: Activity, path: str) -> None:
        """Raise Denied unless the token's scopes allow `activity` on `path`. Performs no I/O."""
        if not self.authorization.allows_activity(activity, path):
            raise Denied(f"the token does not allow {activity} here")

    def authorize_link(self, path: str, target: str, is_write: bool) -> None:
        """Raise Denied unless the scopes allow on `target` what they allow on `path`, which leads to it."""
        allows = self.authorization.allows_activity
        if any(
            allows(item, path) and not allows(item, target)
            for item in (Activity if is_write else _READ_ACTIVITIES)
        ):
            raise Denied("a symbolic link leads outside the token's scope")
        if is_write and allows(Activity.DOWNLOAD, target) and not allows(Activity.DOWNLOAD, path):
            raise Denied("a move through this symbolic link could make a file readable by the token")


def make_unauthorized_error(reason: object) -> HttpError:
    """Return the 401 error for a missing or invalid credential."""
    return HttpError(Status.UNAUTHORIZED, f"Permission denied: {reason}", {"WWW-Authenticate": "Bearer"})


class RejectedTokenError(HttpError):
    """The 401 error for a token. `principal` is its holder, if the token is authentic."""

    def __init__(self, reason: AuthenticationError, principal: Principal | None) -> None:
        response = make_unauthorized_error(reason)
        super().__init__(response.status, str(response), response.headers)
        self.principal = principal


class _CachedPrincipal:
    def __init__(self, principal: Principal, token: str | None = None) -> None:
        self.principal, self.token = principal, token
        lifetime = min(principal.authorization.expires - time.time(), REVALIDATION_INTERVAL_SECONDS)
        self.deadline = time.monotonic() + lifetime


class ConnectionAuthenticator:
    """Authenticates the requests of one connection.

    Clients alternate between their certificate and tokens, so it caches one principal of each type.
    """

    def __init__(self, context: HttpsContext, client_host: str, disconnect: Callable[[], None]) -> None:
        """`disconnect` is called from another thread when a running request's credential becomes invalid."""
        self._context, self._client_host, self._disconnect = context, client_host, disconnect
        self._certificate_cache: _CachedPrincipal | None = None
        self._token_cache: _CachedPrincipal | None = None
        self._storage: StorageSession | None = None
        self._job: Job | None = None
        self.revalidation_time = 0.0
        """The monotonic time until which the last request's credential needs no further check."""

    def begin_request(self, exchange: Exchange, query: str, job: Job) -> Principal:
        """Authenticate a request, and revalidate it until `end_request`. Raise HttpError for a bad token."""
        if token := _extract_token(exchange, query):
            cache = self._token_cache
            if cache is None or cache.token != token or time.monotonic() >= cache.deadline:
                cache = self._token_cache = _CachedPrincipal(self._verify_token(token), token)
        else:
            cache = self._certificate_cache
            if cache is None or time.monotonic() >= cache.deadline:
                assert exchange.connection.tls
                principal = self._authenticate_certificate(exchange.connection.tls, job)
                if principal.anonymous_reason and exchange.connection.tls.get_peer_certificate():
                    self._report_login_failure(principal.anonymous_reason)
                cache = self._certificate_cache = _CachedPrincipal(principal)
        self.revalidation_time = cache.deadline
        if not cache.principal.anonymous_reason:
            self._job = job
            self._context.revalidator.running_requests[self._abort_request] = cache.principal.authorization
        return cache.principal

    def end_request(self) -> None:
        self._context.revalidator.running_requests.pop(self._abort_request, None)
        self._job = None

    def get_storage_session(self, principal: Principal) -> StorageSession:
        """Return the connection's storage session, replacing one that belongs to another identity."""
        if not (self._storage and self._storage.identity == principal.identity):
            self.close()
            self._storage = StorageSession(
                self._context.storage, principal.identity, "https", self._client_host
            )
            self._storage.requester.identity = principal.logged_identity
        self._storage.authorize_link = principal.authorize_link
        self._storage.requester.token_id = principal.token_id
        return self._storage

    def close(self) -> None:
        if self._storage:
            self._storage.close()

    def _abort_request(self, authorization: Authorization, reason: str) -> None:
        if job := self._job:
            self.end_request()
            log_access_ended(authorization, self._client_host, reason)
            job.record_failure(Denied(reason))
            self._disconnect()

    def _report_login_failure(self, reason: object) -> None:
        context = self._context
        context.reporter.report_login_failure(self._client_host, reason, context.trust.get_used_cas())

    def _verify_token(self, token: str) -> Principal:
        principal = None
        try:
            authorization = self._context.verify_token(token)
            token_id = authorization.token_id or f"sha256:{hashlib.sha256(token.encode()).hexdigest()[:16]}"
            principal = Principal(authorization, token_id=token_id)
            self._context.revalidate_authorization(authorization)
        except AuthenticationError as error:
            self._report_login_failure(error)
            raise RejectedTokenError(error, principal) from None
        return principal

    def _authenticate_certificate(self, tls: SSL.Connection, job: Job) -> Principal:
        """Return the certificate's principal, or an anonymous one if the certificate is not accepted."""
        try:
            if (previous := self._certificate_cache) and self._is_still_valid(previous.principal):
                return previous.principal
            peer = self._context.trust.authenticate_peer(tls)
            if peer.expires <= time.time():
                raise AuthenticationError(f"the certificate of {peer.subject} has expired")
        except AuthenticationError as error:
            return Principal(_ANONYMOUS_AUTHORIZATION, str(error))
        der_chain = tuple(certificate.public_bytes(Encoding.DER) for certificate in peer.chain)
        response = self._context.storage.frontend.send_request(
            MapIdentity(der_chain), job.record_activity_or_raise
        )
        if response.authorization is None:
            return Principal(_ANONYMOUS_AUTHORIZATION, response.message, rejected_subject=peer.subject)
        return Principal(response.authorization)

    def _is_still_valid(self, principal: Principal) -> bool:
        """Revalidate `principal`, which is cheaper than mapping its certificate again."""
        if not principal.authorization.user or principal.anonymous_reason:
            return False  # It may have been added to the grid-mapfile.
        try:
            self._context.revalidate_authorization(principal.authorization)
        except AuthenticationError:
            return False
        return True


def _extract_token(exchange: Exchange, query: str) -> str | None:
    """Return the bearer token in the Authorization header or in the query string, if there is one."""
    if header := exchange.headers.get("authorization"):
        scheme, _, token = header.partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            raise make_unauthorized_error("the Authorization header must have the form Bearer TOKEN")
        return token
    if query:
        parameters = parse_qs(query)
        for name in _TOKEN_QUERY_PARAMETERS:
            if name in parameters:
                return parameters[name][0].rpartition(" ")[2]  # XRootD clients send "Bearer TOKEN".
    return None
