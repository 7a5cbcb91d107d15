"""Verifies bearer JWTs: WLCG tokens, SciTokens, and OAuth access tokens with either profile's scopes.

PyJWT and urllib3 cost each node 3 MiB, so they are imported only if an issuer is configured.
"""

import time
from collections.abc import Callable, Iterable
from urllib.parse import unquote

import msgspec
from msgspec.structs import replace

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.gridmap import AccountRules
from gftpd.auth.tokens.scopes import (
    ALL_ACTIVITIES,
    Activity,
    Authorization,
    Scope,
    is_within,
    join_scope_path,
)
from gftpd.config.https import Issuer

MAX_TOKEN_LENGTH = 16384

_MAX_TOKEN_ID_LENGTH = 200
_CLOCK_SKEW_SECONDS = 60  # Applies to nbf and iat, but not to exp.
_WLCG_ANY_AUDIENCE = "https://wlcg.cern.ch/jwt/v1/any"
_SCITOKENS_ANY_AUDIENCE = "ANY"
_SCITOKENS_1_VERSIONS = (None, "scitokens:1.0")
_SCITOKENS_2_VERSIONS = ("scitoken:2.0", "scitokens:2.0")

_NO_RULES = AccountRules()
_STAT = frozenset({Activity.STAT})
_READ = _STAT | {Activity.LIST, Activity.DOWNLOAD}
_CREATE = _STAT | {Activity.UPLOAD, Activity.MKDIR, Activity.RENAME}
_MODIFY = _CREATE | {Activity.DELETE, Activity.SET_METADATA}
_ACTIVITIES_BY_SCOPE_NAME = {
    "storage.read": _READ,
    "storage.create": _CREATE,
    "storage.modify": _MODIFY,
    "storage.stage": _STAT | {Activity.STAGE, Activity.POLL},
    "storage.poll": frozenset({Activity.POLL}),
    "read": _READ,
    "write": _MODIFY,
}
_WLCG_CAPABILITY_PREFIXES = ("storage.", "compute.")


class _Claims(msgspec.Struct, rename={"wlcg_version": "wlcg.ver", "groups": "wlcg.groups"}):
    iss: str
    exp: float
    sub: str = ""
    aud: str | list[str] | None = None
    iat: float = 0
    nbf: float = 0
    jti: object = None
    scope: str = ""
    ver: str | None = None
    wlcg_version: str | None = None
    groups: tuple[str, ...] = ()


class TokenVerifier:
    """Verifies the tokens of the configured issuers."""

    def __init__(
        self, issuers: Iterable[Issuer], ca_dir: str, clock: Callable[[], float] = time.time
    ) -> None:
        self._issuers = {issuer.url: issuer for issuer in issuers}
        self._clock = clock
        self._keys = {}
        for url in self._issuers:
            from gftpd.auth.tokens.issuer_keys import IssuerKeys

            self._keys[url] = IssuerKeys(url, ca_dir, clock)

    def verify(self, token: str, rules: AccountRules = _NO_RULES) -> Authorization:
        """Return what `token` authorizes, which may be nothing. Raise AuthenticationError if it is invalid.

        Blocks for up to 10 s if the signing key is not cached.
        """
        key_id, claims = _decode_unverified(token)
        issuer = self._issuers.get(claims.iss)
        if issuer is None:
            raise AuthenticationError(f"the token's issuer {claims.iss[:200]} is not trusted")
        self._keys[issuer.url].check_signature(token, key_id)
        now = self._clock()
        if claims.exp <= now:
            raise AuthenticationError("the token has expired")
        if max(claims.nbf, claims.iat) > now + _CLOCK_SKEW_SECONDS:
            raise AuthenticationError("the token is not valid yet")
        _check_profile_and_audience(issuer, claims)
        return _make_authorization(issuer, claims, rules)

    def revalidate_authorization(self, authorization: Authorization, rules: AccountRules = _NO_RULES) -> None:
        """Raise AuthenticationError if a result of `verify` has expired, or exceeds its issuer's settings."""
        authorization.check_expiry()
        issuer = self._issuers.get(authorization.subject.partition("#")[0])
        if not (issuer and _is_covered_by_issuer(issuer, authorization, rules)):
            raise AuthenticationError(
                "the token's issuer is no longer trusted for its account, groups or paths"
            )


def _is_covered_by_issuer(issuer: Issuer, authorization: Authorization, rules: AccountRules) -> bool:
    """Return True if `issuer` and `rules` still give the account, groups and paths of `authorization`."""
    trusted_groups = _filter_groups(issuer, authorization.asserted_groups)
    accounts = rules.get_token_accounts(authorization.subject, trusted_groups)
    if not accounts and authorization.issuer:
        accounts = (issuer.user,)
    return (
        authorization.user in ("", *accounts)
        and all(group in trusted_groups for group in authorization.groups)
        and all(is_within(scope.path, join_scope_path(issuer.base_path)) for scope in authorization.scopes)
    )


def _decode_unverified(token: str) -> tuple[str | None, _Claims]:
    """Return the key ID and the claims of `token`, without checking its signature."""
    import jwt

    if len(token) > MAX_TOKEN_LENGTH:
        raise AuthenticationError(f"the token is longer than {MAX_TOKEN_LENGTH} characters")
    try:
        decoded = jwt.PyJWS().decode_complete(token, options={"verify_signature": False})
        return decoded["header"].get("kid"), msgspec.json.decode(decoded["payload"], type=_Claims)
    except msgspec.ValidationError as error:
        raise AuthenticationError(f"the token's claims are malformed: {error}") from None
    except (jwt.PyJWTError, msgspec.DecodeError, ValueError, RecursionError):
        raise AuthenticationError("the token is not a JWT") from None


def _check_profile_and_audience(issuer: Issuer, claims: _Claims) -> None:
    if claims.wlcg_version is not None:
        if claims.wlcg_version.partition(".")[0] != "1":
            raise AuthenticationError(f"the token's wlcg.ver {claims.wlcg_version[:20]!r} is not supported")
        wildcards = [_WLCG_ANY_AUDIENCE]
    elif claims.ver in _SCITOKENS_2_VERSIONS:
        wildcards = [_SCITOKENS_ANY_AUDIENCE]
    elif claims.ver in _SCITOKENS_1_VERSIONS:
        if claims.aud is None:  # SciTokens 1.0 makes the claim optional.
            return
        wildcards = [_SCITOKENS_ANY_AUDIENCE, _WLCG_ANY_AUDIENCE]
    else:
        raise AuthenticationError(f"the token's ver {str(claims.ver)[:20]!r} is not supported")
    audiences = {claims.aud} if isinstance(claims.aud, str) else set(claims.aud or ())
    if audiences.isdisjoint([*wildcards, *issuer.audiences]):
        raise AuthenticationError("the token's audience is not in https.issuer.audiences")


def _make_authorization(issuer: Issuer, claims: _Claims, rules: AccountRules) -> Authorization:
    subject, scope_items = f"{claims.iss}#{claims.sub}", claims.scope.split()
    # The WLCG profile tells servers to ignore the groups of a token with WLCG capabilities.
    has_wlcg_capability = any(item.startswith(_WLCG_CAPABILITY_PREFIXES) for item in scope_items)
    trusted_groups = _filter_groups(issuer, claims.groups)
    groups = () if has_wlcg_capability else trusted_groups
    token_groups = tuple(group for group in claims.groups if group not in groups)
    account = next(iter(rules.get_token_accounts(subject, trusted_groups)), "")
    token_id = claims.jti[:_MAX_TOKEN_ID_LENGTH] if isinstance(claims.jti, str) else ""
    authorization = Authorization(
        subject, claims.exp, account, groups, token_groups=token_groups, token_id=token_id
    )
    if scopes := tuple(filter(None, (_parse_scope(issuer, item) for item in scope_items))):
        return replace(authorization, user=account or issuer.user, issuer=issuer.url, scopes=scopes)

    # Every user of the issuer can obtain a token without scopes, so it has the grants of its groups only.
    # A capability for another service, such as condor:/READ, restricts the token to that service.
    if groups and not any(":/" in item and not item.startswith("wlcg.") for item in scope_items):
        scopes = (Scope(ALL_ACTIVITIES, join_scope_path(issuer.base_path)),)
    return replace(authorization, scopes=scopes)


def _filter_groups(issuer: Issuer, groups: Iterable[str]) -> tuple[str, ...]:
    """Return those `groups` that `issuer` is trusted to assert."""
    return tuple(group for group in groups if any(is_within(group, parent) for parent in issuer.groups))


def _parse_scope(issuer: Issuer, scope_item: str) -> Scope | None:
    """Parse NAME[:PATH], or return None if it is not a storage scope. PATH defaults to the base path."""
    name, separator, quoted_path = scope_item.partition(":")
    if name not in _ACTIVITIES_BY_SCOPE_NAME:
        return None
    relative_path = unquote(quoted_path, errors="surrogateescape") if separator else "/"
    try:
        path = join_scope_path(issuer.base_path, relative_path)
    except ValueError as error:
        raise AuthenticationError(f"the token has an invalid {name} scope: {error}") from None
    return Scope(_ACTIVITIES_BY_SCOPE_NAME[name], path, directory_only=quoted_path.endswith("/"))
