"""What a credential authorizes. A scope can only restrict the grants of the exports.

Paths are absolute and normalized: "/" or "/a/b".
"""

import time
from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct

from gftpd.auth.errors import AuthenticationError


class Activity(StrEnum):
    """A type of operation that a scope can allow. The values are stored in macaroons."""

    STAT = "stat"  # Includes checksums.
    LIST = "list"
    DOWNLOAD = "download"
    UPLOAD = "upload"  # Replacing a file also requires DELETE.
    MKDIR = "mkdir"
    RENAME = "rename"  # Required on the source and on the destination.
    DELETE = "delete"
    SET_METADATA = "set_metadata"
    STAGE = "stage"  # Includes release and cancel.
    POLL = "poll"  # The progress of a stage request, and a file's locality.


ALL_ACTIVITIES = frozenset(Activity)
# Clients stat and create the parent directories of the file that their token covers.
_ANCESTOR_ACTIVITIES = frozenset({Activity.STAT, Activity.MKDIR})
_DIRECTORY_ACTIVITIES = _ANCESTOR_ACTIVITIES | {Activity.LIST}


class Scope(Struct, frozen=True):
    """A set of activities that are allowed on a path and its descendants."""

    activities: frozenset[Activity]
    path: str
    directory_only: bool = False
    """Whether `path` itself may be used only as a directory."""

    def allows_activity(self, activity: Activity, path: str) -> bool:
        if activity not in self.activities:
            return False
        if path == self.path and self.directory_only:
            return activity in _DIRECTORY_ACTIVITIES
        return is_within(path, self.path) or (activity in _ANCESTOR_ACTIVITIES and is_within(self.path, path))

    def get_intersection(self, other: "Scope") -> "Scope | None":
        """Return the deeper path with the common activities, or None if the scopes do not overlap."""
        outer, inner = sorted((self, other), key=lambda scope: (len(scope.path), scope.directory_only))
        activities = self.activities & other.activities
        if not activities or not is_within(inner.path, outer.path):
            return None
        return Scope(activities, inner.path, inner.directory_only)


class CertificateId(Struct, frozen=True, array_like=True):
    """Identifies a certificate in its issuer's CRL. It is stored in macaroons, by position."""

    issuer_hash: str
    serial_number: str
    """Hexadecimal, because a serial number has up to 160 bits."""
    is_issuer_root: bool


class Authorization(Struct, frozen=True):
    """An authenticated identity with its scopes and expiry. Macaroons store its fields by name."""

    subject: str
    expires: float
    """Unix time."""
    user: str = ""
    groups: tuple[str, ...] = ()
    issuer: str = ""
    """The token issuer whose grants apply, if any."""
    scopes: tuple[Scope, ...] = (Scope(ALL_ACTIVITIES, "/"),)
    certificates: tuple[CertificateId, ...] = ()
    """The certificates whose revocation ends this authorization."""
    voms_servers: tuple[str, ...] = ()
    """The servers that signed `groups`, each as VO/HOST."""
    token_groups: tuple[str, ...] = ()
    """The token's groups that are not in `groups`. No grant matches them, but bans do."""
    token_id: str = ""
    """The `jti` claim of the token."""

    @property
    def asserted_groups(self) -> tuple[str, ...]:
        return self.groups + self.token_groups

    @property
    def is_from_jwt(self) -> bool:
        """Whether `subject` is ISSUER#SUB, and not a certificate subject or a Kerberos principal."""
        return self.subject.startswith("https://")

    def check_expiry(self) -> None:
        if self.expires <= time.time():
            expiry_time = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(self.expires))
            raise AuthenticationError(f"the credential of {self.subject} expired at {expiry_time} UTC")

    def allows_activity(self, activity: Activity, path: str) -> bool:
        return any(scope.allows_activity(activity, path) for scope in self.scopes)

    def allows_within(self, activity: Activity, root_path: str) -> bool:
        """Return whether `activity` is allowed on `root_path` or on any of its descendants."""
        return bool(restrict_scopes(self.scopes, Scope(frozenset({activity}), root_path)))


def is_within(path: str, root_path: str) -> bool:
    """Return whether `path` is `root_path` or a descendant. /foo/bargain is not within /foo/bar."""
    return path == root_path or path.startswith(root_path.rstrip("/") + "/")


def join_scope_path(*parts: str) -> str:
    """Concatenate absolute paths. Raise ValueError for a relative path or a . or .. component."""
    components = [name for part in parts for name in part.split("/") if name]
    if not all(part.startswith("/") for part in parts) or {".", ".."} & set(components):
        raise ValueError("a path must be absolute, without . or ..")
    return "/" + "/".join(components)


def restrict_scopes(scopes: Iterable[Scope], limit: Scope) -> tuple[Scope, ...]:
    """Return the non-empty intersections of `scopes` with `limit`."""
    return tuple(intersection for scope in scopes if (intersection := scope.get_intersection(limit)))
