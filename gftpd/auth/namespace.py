"""Maps client paths to exports, and checks the exports' grants."""

import errno
import posixpath
import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

from gftpd.config.exports import Export
from gftpd.dsi import STAGE_PREFIX, Denied, Failure, Identity, Invalid
from gftpd.wire.control_codec import is_single_line

ANONYMOUS = "anonymous"
MAX_PATH_LENGTH = 4096
is_normalized_path = re.compile(rf"(?=.{{1,{MAX_PATH_LENGTH}}}\Z)(?:/[^/.\r\n\0][^/\r\n\0]*+)++").fullmatch
"""Matches paths that `normalize_path` returns unchanged: no component is empty or starts with a dot."""


class ExportPath(NamedTuple):
    export: Export
    path: str
    """The path within the export."""


def normalize_path(path: str, directory: str = "/") -> str:
    """Return the canonical form of `path`, relative to `directory`. ".." at the root is the root."""
    if is_normalized_path(path):
        return path
    if len(path) > MAX_PATH_LENGTH:
        raise Failure(errno=errno.ENAMETOOLONG)
    if not is_single_line(path):
        raise Invalid("a name cannot hold a line break or NUL")
    path = posixpath.normpath("/" + (path if path.startswith("/") else f"{directory}/{path}").lstrip("/"))
    if f"/{STAGE_PREFIX}" in path.lower():
        raise Denied(f"names that start with {STAGE_PREFIX} are reserved")
    return path


def is_below(path: str, directory: str) -> bool:
    return path != directory and path.startswith(directory.rstrip("/") + "/")


def find_grant(identity: Identity, grants: tuple[str, ...]) -> str | None:
    """Return the item of `grants` that matches `identity`: its account, else a group, else a wildcard."""
    has_account = identity.user not in ("", ANONYMOUS)
    if has_account and identity.user in grants:
        return identity.user
    for group in identity.groups:
        if group in grants:
            return group
    if has_account and "*" in grants:
        return "*"
    return ANONYMOUS if ANONYMOUS in grants else None


class Namespace:
    """All exports. A path must be normalized, and belongs to the export with the longest prefix."""

    def __init__(self, exports: Iterable[Export]) -> None:
        self.exports = ordered = sorted(exports, key=lambda export: -len(export.path))
        self._exports_by_prefix = [(export.path.rstrip("/") + "/", export) for export in ordered]
        self._export_parents = {
            str(parent) for export in ordered for parent in PurePosixPath(export.path).parents
        }

    def find_export_path(self, path: str) -> ExportPath | None:
        """Return the export of `path` and the path within it, without checking grants."""
        for prefix, export in self._exports_by_prefix:
            if path.startswith(prefix):
                return ExportPath(export, path[len(prefix) - 1 :])
            if path == export.path:
                return ExportPath(export, "/")
        return None

    def authorize_read(self, identity: Identity, path: str) -> ExportPath:
        location = self._find_or_raise(identity, path)
        if not find_grant(identity, location.export.read):
            raise Denied("no read grant on this export")
        return location

    def authorize_write(self, identity: Identity, path: str) -> ExportPath:
        location = self.find_export_path(path)
        if not (location and find_grant(identity, location.export.write)):
            raise Denied("no write grant on this export" if location else "outside the exports")
        return location

    def authorize_delete(self, identity: Identity, path: str) -> ExportPath:
        """Require a delete or a write grant. The write-once rules restrict the latter."""
        location = self.find_export_path(path)
        if location and find_grant(identity, location.export.write + location.export.delete):
            return location
        return self.authorize_write(identity, path)

    def authorize_stat(self, identity: Identity, path: str) -> ExportPath:
        """Require any grant: writers need the size and checksum of their destination."""
        location = self._find_or_raise(identity, path)
        if not self._has_grant(identity, location.export):
            raise Denied("no grant on this export")
        return location

    def has_any_grant(self, identity: Identity) -> bool:
        return any(self._has_grant(identity, export) for _, export in self._exports_by_prefix)

    def list_granted_exports(self, identity: Identity) -> list[Export]:
        exports = (export for _, export in self._exports_by_prefix if self._has_grant(identity, export))
        return sorted(exports, key=lambda export: export.path)

    def has_exports_below(self, path: str) -> bool:
        return path in self._export_parents

    def list_child_mount_names(self, identity: Identity, path: str) -> set[str]:
        """Return the names in the directory `path` that lead to exports granted to `identity`."""
        return {
            prefix[len(path.rstrip("/")) + 1 :].partition("/")[0]
            for prefix, export in self._exports_by_prefix
            if is_below(export.path, path) and self._has_grant(identity, export)
        }

    def _find_or_raise(self, identity: Identity, path: str) -> ExportPath:
        if location := self.find_export_path(path):
            return location
        raise Failure(errno=errno.EISDIR if self.list_child_mount_names(identity, path) else errno.ENOENT)

    @staticmethod
    def _has_grant(identity: Identity, export: Export) -> bool:
        return bool(find_grant(identity, export.read + export.write + export.delete))
