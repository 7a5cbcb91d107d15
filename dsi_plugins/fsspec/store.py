"""The DSI operations on any store but a local directory."""

import copy
import errno
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from dsi_plugins.fsspec.connections import FileSystemConnection, is_file_or_directory
from dsi_plugins.fsspec.errors import make_os_error
from dsi_plugins.fsspec.files import (
    FileSource,
    StagedFile,
    discard_staging_file,
    get_file_size,
    get_staging_location,
)
from dsi_plugins.fsspec.options import FsspecOptions
from dsi_plugins.fsspec.pool import ConnectionPool
from dsi_plugins.fsspec.probe import FileCapabilities, probe_files, probe_safe_rmdir
from dsi_plugins.fsspec.versions import Info, get_mtime
from dsi_plugins.probing import ProbeCache
from gftpd.dsi import (
    DSI,
    STAGE_PREFIX,
    Capability,
    Command,
    Delete,
    Denied,
    DiscardStage,
    Entry,
    Invalid,
    MakeDirectory,
    RemoveDirectory,
    Rename,
    Sink,
    Source,
    Space,
    SymbolicLinkError,
    Unsupported,
    Upload,
    raise_if_lock_lost,
)

_DIRECTORY_MARKER = f"{STAGE_PREFIX}directory"
"""Represents an empty directory on a store whose directories exist only as prefixes of file names."""
_MAX_LINK_COUNT = 40
_FILE_CAPABILITIES = (
    ("rename replaces its target", "uploads and renames are rejected"),
    ("a replaced file has a new version", "uploads and renames are rejected"),
    ("dot files are listed", "new names that start with a dot are rejected"),
)
"""The name of each field of `FileCapabilities`, and the consequence if it is False."""


class _ResolvedPath(NamedTuple):
    path: str
    location: str
    infos: list[Info | None]
    """The metadata of each component that was checked for a link."""


class FsspecStore(DSI):
    needs_read_lock = True  # opening a file takes several requests, and a rename may be a copy
    reports_space_changes = True

    def __init__(self, options: FsspecOptions) -> None:
        super().__init__(options)
        self._pool = ConnectionPool(options)
        self._file_probe = ProbeCache[FileCapabilities]()
        self._rmdir_probe = ProbeCache[bool]()
        self._follows_links = True

    def close(self) -> None:
        self._pool.close()

    def without_link_following(self) -> DSI:
        view = copy.copy(self)
        view._follows_links = False
        return view

    def probe(self, writable: bool) -> Sequence[Capability]:
        with self._pool.acquire() as connection:
            if reason := self._get_read_only_reason(connection):
                return [Capability("writes", False if writable else None, reason)]
            results: Sequence[bool | None] = [None] * len(_FILE_CAPABILITIES)
            has_safe_rmdir = None
            if writable:
                with suppress(PermissionError):  # the account may be able to write only in subdirectories
                    results = self._file_probe.get_result(partial(probe_files, connection, connection.root))
                    has_safe_rmdir = self._has_safe_rmdir(connection, connection.root)
            rows = [*zip(_FILE_CAPABILITIES, results, strict=True)]
            rows.append((("rmdir is not recursive", "removing a directory is rejected"), has_safe_rmdir))
            if connection.is_posix:
                rows.append((("fsync", "uploads are rejected"), _can_sync(connection) if writable else None))
        return [
            Capability(name, result, detail if result is False else "") for (name, detail), result in rows
        ]

    def stat(self, path: str) -> Entry:
        with self._pool.acquire() as connection:
            location, info = self._locate_file(connection, path)
            return _make_entry(connection, posixpath.basename(path), info or connection.get_info(location))

    def listdir(self, path: str) -> Iterator[Entry]:
        entries = []
        with self._pool.acquire() as connection:
            for info in connection.list_directory(self._resolve_location(connection, path)):
                name = connection.get_name(info)
                if not is_file_or_directory(info):
                    entries += _describe_link(connection, posixpath.join(path, name))
                elif name != _DIRECTORY_MARKER:
                    entries.append(_make_entry(connection, name, info))
        return iter(entries)

    def send(self, path: str) -> Source:
        return FileSource(self._pool, lambda connection: self._locate_file(connection, path))

    def recv(self, path: str, upload: Upload) -> Sink:
        def locate_destination(connection: FileSystemConnection) -> tuple[str, Info | None]:
            self._require_writable(connection)
            if not (upload.replace or connection.is_posix):
                raise Unsupported("this storage cannot publish a file without replacing")
            location, info = self._locate_file(connection, path)
            self._require_publishable(connection, location)
            return location, info

        return StagedFile(self._pool, locate_destination, upload)

    def command(self, command: Command) -> Space | None:
        with self._pool.acquire() as connection:
            self._require_writable(connection)
            location = self._resolve_location(
                connection, command.path, follow_last=isinstance(command, DiscardStage)
            )
            freed_bytes = 0
            match command:
                case MakeDirectory():
                    if not connection.is_posix:
                        self._require_listable(connection, location)
                    _make_directory(connection, location)
                case RemoveDirectory():
                    self._remove_directory(connection, location)
                case Delete():
                    if (info := connection.get_info(location))["type"] == "directory":
                        raise make_os_error(errno.EISDIR)
                    raise_if_lock_lost()
                    connection.delete_file(location)
                    freed_bytes = get_file_size(info)
                case Rename():
                    target = self._resolve_location(connection, command.target, follow_last=False)
                    if not connection.is_posix:
                        self._require_publishable(connection, target)
                    freed_bytes = _rename(connection, location, target, command.replace)
                case DiscardStage():
                    discard_staging_file(connection, get_staging_location(location, command.stage))
                    return None
                case _:
                    return super().command(command)
            connection.sync_directory(posixpath.dirname(location))
        return Space.from_freed_bytes(freed_bytes) if freed_bytes else None

    def _resolve_location(self, connection: FileSystemConnection, path: str, follow_last: bool = True) -> str:
        return self._resolve_path(connection, path, follow_last).location

    def _locate_file(self, connection: FileSystemConnection, path: str) -> tuple[str, Info | None]:
        """Return the location of `path` and its metadata, which the check for links has usually fetched."""
        _, location, infos = self._resolve_path(connection, path, follow_last=True)
        return location, infos[-1] if infos else connection.find_info(location)

    def _resolve_path(self, connection: FileSystemConnection, path: str, follow_last: bool) -> _ResolvedPath:
        return (_follow_links if self._follows_links else _check_links)(connection, path, follow_last)

    def _get_read_only_reason(self, connection: FileSystemConnection) -> str | None:
        if connection.read_only_reason or connection.is_posix or self.options.atomic_rename:
            return connection.read_only_reason
        return "this storage is read-only unless the option atomic_rename is set"

    def _require_writable(self, connection: FileSystemConnection) -> None:
        if reason := self._get_read_only_reason(connection):
            raise Unsupported(reason)

    def _get_file_capabilities(self, connection: FileSystemConnection, location: str) -> FileCapabilities:
        """Return the probe's result. It runs next to `location`, because the root may not be writable."""
        return self._file_probe.get_result(partial(probe_files, connection, posixpath.dirname(location)))

    def _require_publishable(self, connection: FileSystemConnection, location: str) -> None:
        capabilities = self._get_file_capabilities(connection, location)
        if not capabilities.can_replace:
            raise Unsupported("a rename on this storage does not replace its target")
        if not capabilities.has_versions:
            raise Unsupported("this storage reports no ETag or time that changes when a file is replaced")
        if not connection.is_posix:
            self._require_listable(connection, location)

    def _require_listable(self, connection: FileSystemConnection, location: str) -> None:
        is_dot_file = posixpath.basename(location).startswith(".")
        if is_dot_file and not self._get_file_capabilities(connection, location).lists_dot_files:
            raise Unsupported("this storage does not list names that start with a dot")

    def _has_safe_rmdir(self, connection: FileSystemConnection, directory: str) -> bool:
        return self._rmdir_probe.get_result(partial(probe_safe_rmdir, connection, directory))

    def _remove_directory(self, connection: FileSystemConnection, location: str) -> None:
        """Remove an empty directory. The listing may be incomplete, so only the store's rmdir decides."""
        children = connection.list_directory(location)
        if not all(connection.get_name(info).startswith(STAGE_PREFIX) for info in children):
            raise make_os_error(errno.ENOTEMPTY)
        if not (connection.is_posix or self._has_safe_rmdir(connection, posixpath.dirname(location))):
            raise Unsupported(
                "rmdir on this storage is recursive, and could delete files that it does not list"
            )
        for info in children:
            raise_if_lock_lost()
            connection.delete_file(info["name"])
        if connection.find_info(location):
            raise_if_lock_lost()
            connection.remove_directory(location)
            if not connection.is_posix and connection.find_info(location):  # some rmdirs do nothing
                raise make_os_error(errno.ENOTEMPTY)


def _check_links(connection: FileSystemConnection, path: str, follow_last: bool) -> _ResolvedPath:
    """Find the store's name for `path`. Raise `SymbolicLinkError` for a link within the export.

    The last component is not examined unless `follow_last`.
    """
    if connection.unsafe_characters.search(path):
        raise Invalid("the name contains a character that this storage cannot represent")
    names = [name for name in path.split("/") if name]
    locations = list(accumulate(names, connection.join_location, initial=connection.root))
    checked_locations = locations[1 : None if follow_last else -1] if connection.has_links else []
    infos = []
    for count, info in enumerate(connection.find_infos(checked_locations), 1):
        if info and not is_file_or_directory(info):
            parent, link = locations[count - 1 : count + 1]
            target = posixpath.normpath(posixpath.join(parent, connection.read_link(link)))
            root = connection.root.rstrip("/")
            if not f"{target}/".startswith(f"{root}/") or f"/{STAGE_PREFIX}" in target[len(root) :].lower():
                raise Denied("a link leads outside the export, or to a reserved name")
            resolved_names = filter(None, [*target[len(root) :].split("/"), *names[count:]])
            raise SymbolicLinkError(path, "/" + "/".join(resolved_names), count == len(names))
        infos.append(info)
    return _ResolvedPath(path, locations[-1], infos)


def _follow_links(connection: FileSystemConnection, path: str, follow_last: bool) -> _ResolvedPath:
    for _ in range(_MAX_LINK_COUNT):
        try:
            return _check_links(connection, path, follow_last)
        except SymbolicLinkError as link:
            path = link.resolved_path
    raise make_os_error(errno.ELOOP)


def _describe_link(connection: FileSystemConnection, path: str) -> list[Entry]:
    """Return the entry of a link within the export, or nothing for any other link or special file."""
    try:
        target_path, location, _ = _follow_links(connection, path, follow_last=True)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.ELOOP, errno.EINVAL):
            return []
        raise
    info = connection.find_info(location)
    return [_make_entry(connection, posixpath.basename(path), info, target_path)] if info else []


def _make_entry(connection: FileSystemConnection, name: str, info: Info, link: str | None = None) -> Entry:
    mode, uid, gid = (info[key] if isinstance(info.get(key), int) else None for key in ("mode", "uid", "gid"))
    connection.get_stable_time(info["name"], info)  # so that a later download need not read twice
    return Entry(
        name,
        is_dir=info["type"] == "directory",
        size=info["size"] or 0,
        mtime=get_mtime(info),
        version=connection.get_version(info),
        mode=mode and mode & 0o7777,
        uid=uid,
        gid=gid,
        link=link,
    )


def _can_sync(connection: FileSystemConnection) -> bool:
    with suppress(OSError), connection.track_errors():
        connection.sync_directory(connection.root)
        return True
    return False


def _make_directory(connection: FileSystemConnection, location: str) -> None:
    if connection.find_info(location):
        raise make_os_error(errno.EEXIST)
    connection.make_directory(location)
    if not (connection.is_posix or connection.find_info(location)):
        connection.fs.pipe_file(connection.join_location(location, _DIRECTORY_MARKER), b"")


def _rename(connection: FileSystemConnection, location: str, target: str, replace: bool) -> int:
    """Rename `location`, and return the size of the file that it has replaced, or 0."""
    info, target_info = connection.get_info(location), connection.find_info(target)
    is_directory = info["type"] == "directory"
    if not all(map(is_file_or_directory, filter(None, (info, target_info)))):
        raise Denied("this storage cannot rename or replace a link or special file")
    if target_info and not replace:
        raise make_os_error(errno.EEXIST)
    if location == target:
        return 0
    if is_directory:
        _require_movable(connection, location, target)
        if not replace:
            _make_directory(connection, target)  # reserves the name; the rename replaces only this directory
    elif target_info:
        if target_info["type"] == "directory":
            raise make_os_error(errno.EISDIR)
        connection.ensure_new_version(location, target_info)
    raise_if_lock_lost()
    connection.rename(location, target, replace or is_directory)
    connection.sync_directory(posixpath.dirname(target))
    return get_file_size(target_info)


def _require_movable(connection: FileSystemConnection, directory: str, target: str) -> None:
    if not connection.is_posix:
        raise Unsupported("this storage cannot rename a directory atomically")
    if target.startswith(f"{directory}/"):
        raise make_os_error(errno.EINVAL)
    for info in connection.list_directory(directory):
        if not is_file_or_directory(info):  # it could move into a path that another call has just checked
            raise Unsupported("this storage cannot rename a directory that contains a link")
        if info["type"] == "directory":
            _require_movable(connection, info["name"], target)
