"""Issues and verifies the tokens that clients obtain with a macaroon request.

Clients treat them as opaque, so they are not libmacaroons tokens, but an `Authorization` with its HMAC.
"""

import hmac
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

import msgspec

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.tokens.scopes import (
    ALL_ACTIVITIES,
    Activity,
    Authorization,
    Scope,
    join_scope_path,
    restrict_scopes,
)
from gftpd.runtime.serialization import pack_with_surrogates, unpack_with_surrogates

MIN_SECRET_BYTES = 32
MAX_CAVEATS = 32
MAX_VALIDITY = timedelta(hours=24)

_TOKEN_PREFIX = "gftpd1."
_ACTIVITIES_BY_CAVEAT_NAME: dict[str, set[Activity]] = {
    "READ_METADATA": set(),
    "LIST": {Activity.LIST},
    "DOWNLOAD": {Activity.DOWNLOAD},
    "UPLOAD": {Activity.UPLOAD, Activity.MKDIR},
    "MANAGE": {Activity.RENAME, Activity.MKDIR},
    "DELETE": {Activity.DELETE},
    "UPDATE_METADATA": {Activity.SET_METADATA},
    "STAGE": {Activity.STAGE, Activity.POLL},
}


class _MacaroonRequest(msgspec.Struct):
    caveats: list[str] = []
    validity: timedelta = timedelta(hours=1)


def is_macaroon(token: str) -> bool:
    return token.startswith(_TOKEN_PREFIX)


class MacaroonIssuer:
    """Issues and verifies macaroons. All instances with the same `secret` accept each other's."""

    def __init__(self, secret: bytes, clock: Callable[[], float] = time.time) -> None:
        if len(secret) < MIN_SECRET_BYTES:
            raise ValueError(f"the macaroon secret must have at least {MIN_SECRET_BYTES} bytes")
        self._secret = secret
        self._clock = clock

    def issue_macaroon(self, authorization: Authorization, path: str, body: bytes) -> bytes:
        """Return the JSON response to the request `body` for `path`. Raise ValueError if it is invalid."""
        request = _parse_request(body)
        now = self._clock()
        expires = min(authorization.expires, now + min(request.validity, MAX_VALIDITY).total_seconds())
        scopes = restrict_scopes(authorization.scopes, Scope(ALL_ACTIVITIES, path))
        for caveat in request.caveats:
            match caveat.partition(":"):
                case "activity", _, names:
                    scopes = restrict_scopes(scopes, Scope(_parse_activities(names), "/"))
                case "path", _, caveat_path:
                    scopes = restrict_scopes(scopes, Scope(ALL_ACTIVITIES, join_scope_path(caveat_path)))
                case "before", _, timestamp:
                    expires = min(expires, _parse_timestamp(timestamp))
                case caveat_name, _, _:
                    # Ignoring it would grant more than the client requested.
                    raise ValueError(f"the caveat {caveat_name[:40]!r} is not supported")
        if expires <= now:
            raise ValueError("the macaroon would already have expired")
        token = self._encode_token(msgspec.structs.replace(authorization, scopes=scopes, expires=expires))
        return msgspec.json.encode({"macaroon": token, "expires_in": round(expires - now)})

    def verify(self, token: str) -> Authorization:
        """Return the authorization in `token`, after checking its signature and expiry."""
        signed_text, _, signature = token.rpartition(".")
        if not token.isascii() or not hmac.compare_digest(signature, self._compute_signature(signed_text)):
            raise AuthenticationError("the macaroon was not issued by this endpoint")
        packed = urlsafe_b64decode(signed_text.removeprefix(_TOKEN_PREFIX) + "==")
        authorization: Authorization = unpack_with_surrogates(packed, Authorization)
        if authorization.expires <= self._clock():
            raise AuthenticationError("the macaroon has expired")
        return authorization

    def _encode_token(self, authorization: Authorization) -> str:
        signed_text = _TOKEN_PREFIX + _encode_base64url(pack_with_surrogates(authorization))
        return f"{signed_text}.{self._compute_signature(signed_text)}"

    def _compute_signature(self, text: str) -> str:
        return _encode_base64url(hmac.digest(self._secret, text.encode(), "sha256"))


def _encode_base64url(data: bytes) -> str:
    return urlsafe_b64encode(data).decode().rstrip("=")


def _parse_request(body: bytes) -> _MacaroonRequest:
    try:
        request = msgspec.json.decode(body.strip() or b"{}", type=_MacaroonRequest)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"the macaroon request is malformed: {error}") from None
    if len(request.caveats) > MAX_CAVEATS:
        raise ValueError(f"a macaroon request may have at most {MAX_CAVEATS} caveats")
    return request


def _parse_activities(names: str) -> frozenset[Activity]:
    try:
        return frozenset({Activity.STAT}).union(
            *(_ACTIVITIES_BY_CAVEAT_NAME[name.strip()] for name in names.split(","))
        )
    except KeyError:
        raise ValueError(f"an activity must be one of {', '.join(_ACTIVITIES_BY_CAVEAT_NAME)}") from None


def _parse_timestamp(text: str) -> float:
    try:
        timestamp = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("the caveat 'before' requires an ISO 8601 time") from None
    return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp()
