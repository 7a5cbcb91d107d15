"""Implements the DSI operations with WebDAV requests."""

import copy
import errno
import secrets
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import lru_cache
from posixpath import basename, dirname

from msgspec.structs import replace as replace_fields

from dsi_plugins.webdav.commit import get_resource, move_to_target
from dsi_plugins.webdav.dav_client import DavClient, make_temporary_path
from dsi_plugins.webdav.http_client import HttpClient
from dsi_plugins.webdav.options import WebDAVOptions
from dsi_plugins.webdav.probe import StoreProbe
from dsi_plugins.webdav.probe_only import ProbeOnlySession
from dsi_plugins.webdav.sink import FileSink, get_staging_path
from dsi_plugins.webdav.source import FileSource, format_hashed_version
from gftpd.dsi import (
    DSI,
    STAGE_PREFIX,
    Capability,
    Command,
    Delete,
    Denied,
    DiscardStage,
    Entry,
    Identity,
    Invalid,
    MakeDirectory,
    RemoveDirectory,
    Rename,
    Sink,
    Source,
    Space,
    Unsupported,
    Upload,
)

_MAX_CACHED_PROXY_CLIENTS = 64


class WebDAV(DSI):
    """Files on a WebDAV server."""

    options_type = WebDAVOptions
    needs_read_lock = True  # an overwriting MOVE deletes its target first
    reports_space_changes = True

    def __init__(self, options: WebDAVOptions, dav: DavClient | None = None) -> None:
        """gftpd's client passes a `dav` that has the user's credentials."""
        super().__init__(options)
        self._dav = dav or DavClient(HttpClient(options))
        self._probe = StoreProbe()
        # A connection is authenticated by one proxy. An evicted client closes its connections.
        self._get_proxy_client = lru_cache(_MAX_CACHED_PROXY_CLIENTS)(
            lambda proxy: DavClient(HttpClient(options, proxy))
        )

    def init(self, identity: Identity) -> DSI:
        if not self.options.delegated:
            return self
        if identity.credential is None:
            return ProbeOnlySession(self._dav)
        session = copy.copy(self)
        session._dav = self._get_proxy_client(identity.credential)
        return session

    def close(self) -> None:
        self._dav.http.close()
        self._get_proxy_client.cache_clear()

    def probe(self, writable: bool) -> list[Capability]:
        next(self.listdir("/"), None)  # Raises if the store's hrefs do not match the url option.
        if not writable:
            return [Capability("complete listings", None, "the test needs write access")]
        return list(self._probe.list_capabilities(self._dav))

    def check_writable(self) -> None:
        path = get_staging_path("/write-check", STAGE_PREFIX + secrets.token_hex(12))
        self._dav.put(path, b"")
        self._dav.delete_if_exists(path)

    def stat(self, path: str) -> Entry:
        resource = get_resource(self._dav, path)
        entry = resource.to_entry(basename(path))
        if resource.needs_content_hash:
            # A file that cannot be read, or that another client has just changed, has no known version.
            with suppress(OSError), closing(self._dav.read_file(path)) as chunks:
                if len(content := next(chunks, b"")) == resource.size:
                    return replace_fields(entry, version=format_hashed_version(resource, content))
        return entry

    def listdir(self, path: str) -> Iterator[Entry]:
        try:
            yield from self._dav.list_directory(path)
        except (FileNotFoundError, Invalid, Denied):  # The responses of stores to "file/".
            self._dav.require_directory(path)
            raise

    def send(self, path: str) -> Source:
        return FileSource(self._dav, path, self._probe.has_precise_etags)

    def recv(self, path: str, upload: Upload) -> Sink:
        return FileSink(self._dav, self._probe, path, upload)

    def command(self, command: Command) -> Space | None:
        match command:
            case MakeDirectory(path):
                self._make_directory(path)
            case RemoveDirectory(path):
                self._remove_directory(path)
            case Delete(path):
                if (resource := get_resource(self._dav, path)).is_dir:
                    raise IsADirectoryError(errno.EISDIR, path)
                self._dav.delete_resource(path)
                return Space.from_freed_bytes(resource.size)
            case Rename(path, target, replace):
                return Space.from_freed_bytes(self._rename(path, target, replace))
            case DiscardStage(path, staging_name):
                self._dav.delete_if_exists(get_staging_path(path, staging_name))
            case _:
                return super().command(command)
        return None

    def _make_directory(self, path: str) -> None:
        if self._dav.find_resource(path) is None:  # XRootD and rclone accept MKCOL of an existing directory.
            self._probe.require_storable_path(self._dav, dirname(path), path)
            try:
                return self._dav.make_collection(path)
            except (Unsupported, Denied):  # Apache's responses if another client has just created it.
                if self._dav.find_resource(path) is None:
                    raise
        raise FileExistsError(errno.EEXIST, path)

    def _remove_directory(self, path: str) -> None:
        """Remove `path` if it is empty. DELETE is recursive, so only a complete listing can justify it."""
        if path == "/":
            raise Denied("the root of an export cannot be removed")
        self._dav.require_directory(path)
        self._require_empty(path)
        if description := self._probe.find_unlisted_name_class(self._dav, dirname(path)):
            raise Unsupported(
                f"cannot verify that the directory is empty: the store omits names with {description}"
            )
        # The store's other clients could add a file before the DELETE, but not under a temporary name.
        temporary_path = make_temporary_path(path)
        self._dav.move_resource(path + "/", temporary_path + "/", overwrite=False)
        try:
            self._require_empty(temporary_path)
        except OSError:
            self._dav.move_resource(temporary_path + "/", path + "/", overwrite=False)
            raise
        self._dav.delete_tree(temporary_path)

    def _require_empty(self, path: str) -> None:
        if any(not entry.name.startswith(STAGE_PREFIX) for entry in self._dav.list_directory(path)):
            raise OSError(errno.ENOTEMPTY, path)

    def _rename(self, path: str, target: str, replace: bool) -> int:
        """Rename `path`, and return the size of the file that it has replaced, or 0."""
        is_dir = get_resource(self._dav, path).is_dir
        if path == target and replace:
            return 0
        if target.startswith(path.rstrip("/") + "/"):
            raise (
                Invalid("a directory cannot be moved into itself") if is_dir else OSError(errno.ENOTDIR, path)
            )
        self._dav.require_directory(dirname(target))
        self._probe.require_storable_path(self._dav, dirname(target), target)
        capabilities = self._probe.get_write_capabilities(self._dav, dirname(target))
        return move_to_target(self._dav, capabilities, path + "/" * is_dir, target, replace)
