"""The fsspec file system for gsiftp:// URLs."""

import errno
import os
import posixpath
import re
from datetime import UTC, datetime
from glob import has_magic
from typing import Any
from urllib.parse import quote

from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem
from fsspec.utils import isfilelike, stringify_path

from gftpd.client.api import Client
from gftpd.client.fsspec_copy import (
    copy_file,
    copy_path_pairs,
    copy_unexpanded_directories,
    expand_path_pairs,
    get_local_location,
)
from gftpd.client.fsspec_files import GridFTPReader, GridFTPWriter
from gftpd.client.location import Location, ServerAddress
from gftpd.client.remote_file import RemoteFile
from gftpd.dsi import Entry

_AUTHORITY_PATTERN = re.compile("gsiftp://([^/]*)")


class GridFTPFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """The files of one server. The keyword options are those of `Client`.

    As elsewhere in fsspec, percent escapes in the path of a URL are not decoded.
    """

    protocol = "gsiftp"
    root_marker = "/"

    def __init__(
        self,
        host: str,
        port: int = 2811,
        username: str | None = None,
        *,
        proxy: str | None = None,
        ca_dir: str | None = None,
        encrypt: bool = False,
        passive: bool = False,
        timeout: float = 300,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._server = ServerAddress("gsiftp", host, port, username)
        self._strip_protocol = self._strip_own_protocol  # type: ignore[method-assign]
        self.client = Client(proxy=proxy, ca_dir=ca_dir, encrypt=encrypt, passive=passive, timeout=timeout)

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(element) for element in path]
        path = stringify_path(path)
        return "/" + path[match.end() if (match := _AUTHORITY_PATTERN.match(path)) else 0 :].strip("/")

    def _strip_own_protocol(self, path: Any) -> Any:
        """Return the path of a URL. Raise ValueError if the URL names another server.

        The class method cannot check that, and would apply the path to this server.
        """
        host, port = self._server.host.lower(), self._server.port
        for url in path if isinstance(path, list) else [path]:
            url_options = self._get_kwargs_from_urls(stringify_path(url))
            if (url_options.get("host", host), url_options.get("port", port)) != (host, port):
                raise ValueError(f"the URL is not on {self._server}; copy between servers with Client.copy")
        return type(self)._strip_protocol(path)

    @staticmethod
    def _get_kwargs_from_urls(path: str) -> dict[str, Any]:
        if not ((match := _AUTHORITY_PATTERN.match(path)) and match[1]):
            return {}
        server = ServerAddress.parse("gsiftp", match[1])
        port = server.port if re.search(":[0-9]+$", match[1]) else None  # keep the port option
        url_options = {"host": server.host, "port": port, "username": server.user}
        return {key: value for key, value in url_options.items() if value}

    def unstrip_protocol(self, name: str) -> str:
        account = f"{quote(self._server.user, safe='')}@" if self._server.user else ""
        return f"gsiftp://{account}{self._server}{self._strip_protocol(name)}"

    def get_location(self, path: str) -> Location:
        return Location(self._server, self._strip_protocol(path))

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        return _make_info(self._strip_protocol(path), self.client.stat(self.get_location(path)))

    def ls(self, path: str, detail: bool = True, **kwargs: Any) -> list[Any]:
        location = self.get_location(path)
        try:
            entries = self.client.listdir(location)
            infos = [_make_info(posixpath.join(location.path, entry.name), entry) for entry in entries]
        except NotADirectoryError:
            infos = [self.info(path)]
        return infos if detail else [entry["name"] for entry in infos]

    def exists(self, path: str, **kwargs: Any) -> bool:
        return self._get_type(path) is not None

    def isdir(self, path: str) -> bool:
        return self._get_type(path) == "directory"

    def isfile(self, path: str) -> bool:
        return self._get_type(path) == "file"

    def _get_type(self, path: str) -> str | None:
        """Return "file", "directory", or None if `path` is missing.

        Unlike fsspec's defaults, it propagates other errors, such as a rejected login.
        """
        try:
            return str(self.info(path)["type"])
        except (FileNotFoundError, NotADirectoryError):
            return None

    def walk(
        self,
        path: str,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Walk a tree, and by default raise every listing error but ENOENT.

        fsspec's default ignores them, so a recursive `get` would silently skip files.
        """
        return super().walk(path, maxdepth, topdown, on_error or _raise_unless_missing, **kwargs)

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(self.info(path)["mtime"], UTC)

    def checksum(self, path: str) -> int:
        return int(self.client.checksum(self.get_location(path)), 16)

    def mkdir(self, path: str, create_parents: bool = True, **kwargs: Any) -> None:
        if create_parents:
            self.makedirs(self._parent(path), exist_ok=True)
        self.client.mkdir(self.get_location(path))

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        if exist_ok:
            self.client.mkdir(self.get_location(path), parents=True)
        else:
            self.mkdir(path)

    def rmdir(self, path: str) -> None:
        self.client.rmdir(self.get_location(path))

    def rm_file(self, path: str) -> None:
        self.client.remove(self.get_location(path))

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        for expanded_path in self.expand_path(path):
            self._remove(expanded_path, (maxdepth or -1) if recursive else None)

    def _remove(self, path: str, depth: int | None) -> None:
        """Delete `path`, and its contents to `depth` levels (all if negative, none if None).

        DELE is tried first, because a listing shows a link to a directory as a directory.
        """
        try:
            self.rm_file(path)
        except OSError:
            if depth is None or not self.isdir(path):
                raise
            for child in self.ls(path, detail=False) if depth else ():
                self._remove(child, depth - 1)
            if depth < 0 or not self.ls(path):
                self.rmdir(path)

    def mv(
        self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any
    ) -> None:
        """Move by renaming. fsspec's default copies and deletes, which loses a file moved onto itself."""
        if maxdepth is not None:
            raise ValueError("maxdepth is not supported, because a directory is renamed as a whole")
        if isinstance(path2, list):
            moves = list(zip(path1, path2, strict=True))
        else:
            moves = self._plan_moves(path1, stringify_path(path2), recursive)
        if len({self._strip_protocol(target) for _, target in moves}) < len(moves):
            raise ValueError("two of the files would get the same name")
        for source, target in moves:
            self.makedirs(self._parent(target), exist_ok=True)
            self.client.rename(self.get_location(source), self.get_location(target))

    def _plan_moves(self, source_pattern: Any, target: str, recursive: bool) -> list[tuple[str, str]]:
        if isinstance(source_pattern, list) or (
            has_magic(source_pattern := stringify_path(source_pattern)) and not self.exists(source_pattern)
        ):
            sources = [
                source for source in self.expand_path(source_pattern) if recursive or not self.isdir(source)
            ]
        elif source_pattern.endswith("/"):  # in fsspec, this means the directory's contents
            sources = self.ls(source_pattern, detail=False)
        elif self.get_location(source_pattern) != self.get_location(target) and (
            target.endswith("/") or self.isdir(target)
        ):
            sources = [self._strip_protocol(source_pattern)]
        else:
            return [(source_pattern, target)]
        return [
            (source, self.get_location(target).join_name(posixpath.basename(source)).path)
            for source in sources
        ]

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **kwargs: Any) -> bytes:
        if min(start or 0, end or 0) < 0:
            start, end, _ = slice(start, end).indices(self.size(path))
        return self.client.read(
            self.get_location(path), start or 0, None if end is None else max(end - (start or 0), 0)
        )

    def pipe_file(self, path: str, value: bytes, mode: str = "overwrite", **kwargs: Any) -> None:
        if self._intrans:
            with self.open(path, "xb" if mode == "create" else "wb") as file:
                file.write(value)
        else:
            self._check_create_mode(path, mode)
            self.makedirs(self._parent(path), exist_ok=True)
            self.client.write(self.get_location(path), value)

    def cp_file(self, path1: str, path2: str, **kwargs: Any) -> None:
        self.client.copy_files([(self.get_location(path1), self.get_location(path2))])

    def get_file(
        self,
        rpath: str,
        lpath: Any = None,
        callback: Any = DEFAULT_CALLBACK,
        outfile: Any = None,
        **kwargs: Any,
    ) -> None:
        if outfile or isfilelike(lpath):
            super().get_file(rpath, lpath, callback, outfile, **kwargs)
        else:
            copy_file(self.client, self.get_location(rpath), get_local_location(lpath), callback)

    def put_file(
        self, lpath: str, rpath: str, callback: Any = DEFAULT_CALLBACK, mode: str = "overwrite", **kwargs: Any
    ) -> None:
        if not os.path.isdir(lpath):
            self._check_create_mode(rpath, mode)
        copy_file(self.client, get_local_location(lpath), self.get_location(rpath), callback)

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        if kwargs or (isinstance(lpath, list) and any(map(isfilelike, lpath))):  # needs `get_file`
            super().get(rpath, lpath, recursive, callback, maxdepth, **kwargs)
        else:
            pairs = expand_path_pairs(
                AbstractFileSystem.get, self, rpath, lpath, recursive, maxdepth=maxdepth
            )
            copy_path_pairs(self.client, pairs, self.get_location, get_local_location, callback)

    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        if kwargs:
            super().put(lpath, rpath, recursive, callback, maxdepth, **kwargs)
        else:
            pairs = expand_path_pairs(
                AbstractFileSystem.put, self, lpath, rpath, recursive, maxdepth=maxdepth
            )
            copy_path_pairs(self.client, pairs, get_local_location, self.get_location, callback)
            if recursive and maxdepth is None:
                copy_unexpanded_directories(self.client, pairs, self.get_location)

    def _check_create_mode(self, path: str, mode: str) -> None:
        if mode == "create" and self.exists(path):
            raise _make_os_error(errno.EEXIST, path)

    def _open(self, path: str, mode: str = "rb", **kwargs: Any) -> AbstractBufferedFile:
        if mode == "rb":
            size = kwargs.get("block_size")
            size = AbstractBufferedFile.DEFAULT_BLOCK_SIZE if size in (None, "default") else size
            file = self.client.open(self.get_location(path), size)
            assert isinstance(file, RemoteFile)
            return GridFTPReader(self, path, file, _make_info(path, file.entry), **kwargs)
        if mode not in ("wb", "xb"):
            raise NotImplementedError(f"mode {mode!r} is not supported; use rb, wb or xb")
        if mode == "xb" and self.exists(path):
            raise _make_os_error(errno.EEXIST, path)
        return GridFTPWriter(self, path, mode, **kwargs)


def _make_os_error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _make_info(path: str, entry: Entry) -> dict[str, Any]:
    entry_type = "directory" if entry.is_dir else "file"
    return {
        "name": path,
        "type": entry_type,
        "size": entry.size,
        "mtime": entry.mtime,
        "version": entry.version,
    }
