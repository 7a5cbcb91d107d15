"""One namespace over two back ends: `bulk` takes the uploads that match a pattern or a size, `main` the rest.

A file in `main` hides one of the same path in `bulk`. Each change orders its steps by that rule, so a crash
between them leaves the old file or the new one. gftpd's path locks keep other requests out meanwhile.
"""

import copy
import errno
import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Self, TypeVar

from msgspec.structs import replace as replace_fields

from gftpd.dsi import (
    DSI,
    Capability,
    Command,
    Delete,
    DiscardStage,
    DSIConfig,
    Entry,
    ForwardingSink,
    Identity,
    Locality,
    MakeDirectory,
    MakeLink,
    Options,
    RemoveDirectory,
    Rename,
    Sink,
    Source,
    Space,
    TransferEvent,
    Unsupported,
    Upload,
    map_paths,
)

Result = TypeVar("Result")


class Settings(Options, frozen=True):
    main: DSIConfig
    bulk: DSIConfig
    bulk_patterns: tuple[str, ...] = ()
    bulk_min_bytes: int | None = None


class RoutedSink(ForwardingSink):
    """Removes the path's previous file from the other back end, after the commit."""

    def __init__(self, inner: Sink, path: str, route_name: str, other: DSI) -> None:
        super().__init__(inner)
        self._path, self._route_name, self._other = path, route_name, other

    @property
    def token(self) -> str | None:  # type: ignore[override]
        return self.inner.token and f"{self._route_name}:{self.inner.token}"

    def commit(self, size: int, adler32: str | None, replace: bool) -> None:
        _check_target(self._other, self._path, replace)
        super().commit(size, adler32, replace)
        _delete_if_present(self._other, self._path)


class Router(DSI[Settings]):
    """Routes uploads by path or size. `main` holds every directory, and `bulk` those that it needs."""

    needs_read_lock = True

    def __init__(self, options: Settings) -> None:
        super().__init__(options)
        self._main, self._bulk = options.main.create_dsi(), options.bulk.create_dsi()

    @classmethod
    def is_process_local(cls, options: Settings) -> bool:
        return options.main.is_process_local() or options.bulk.is_process_local()

    def init(self, identity: Identity) -> Self:
        return self._map_backends(lambda backend: backend.init(identity))

    def without_link_following(self) -> Self:
        return self._map_backends(lambda backend: backend.without_link_following())

    def destroy(self) -> None:
        self._call_both(lambda backend: backend.destroy())

    def close(self) -> None:
        self._call_both(lambda backend: backend.close())

    def start_background_tasks(self) -> None:
        self._call_both(lambda backend: backend.start_background_tasks())

    def set_remote_writers(self, has_remote_writers: bool) -> None:
        self._call_both(lambda backend: backend.set_remote_writers(has_remote_writers))

    def trev(self, event: TransferEvent) -> None:
        self._call_both(lambda backend: backend.trev(event))

    def probe(self, writable: bool) -> Sequence[Capability]:
        return [Capability("atomic no-replace", False, "gftpd's path lock covers both back ends")]

    def get_storage_id(self) -> str:
        return "\n".join(self._call_both(lambda backend: backend.get_storage_id() or ""))

    def pin_storage_id(self, storage_id: str) -> None:
        for backend, backend_id in zip((self._main, self._bulk), storage_id.split("\n"), strict=True):
            if backend_id:
                backend.pin_storage_id(backend_id)

    def stat(self, path: str) -> Entry:
        return _find_entry(self._main, path) or self._bulk.stat(path)

    def listdir(self, path: str) -> Iterator[Entry]:
        main_names = set()
        for entry in self._main.listdir(path):
            main_names.add(entry.name)
            yield entry
        with suppress(FileNotFoundError):
            yield from (entry for entry in self._bulk.listdir(path) if entry.name not in main_names)

    def list_special_names(self, path: str) -> Sequence[str]:
        return self._main.list_special_names(path)

    def send(self, path: str) -> Source:
        return self._find_backend(path).send(path)

    def recv(self, path: str, upload: Upload) -> Sink:
        route_name, _, token = (upload.token or self._select_route(path, upload.size)).partition(":")
        backend, other = (self._bulk, self._main) if route_name == "bulk" else (self._main, self._bulk)
        _check_target(other, path, may_replace=True)
        self._create_parents(backend, path)
        sink = backend.recv(path, replace_fields(upload, token=token or None))
        return RoutedSink(sink, path, route_name, other)

    def command(self, command: Command) -> Space | None:
        match command:
            case MakeDirectory(path):
                _check_target(self._bulk, path, may_replace=False)
                self._main.command(command)
            case RemoveDirectory() | Delete():
                self._remove_path(command)
            case Rename():
                self._rename_file(command)
            case DiscardStage(token=token):
                route_name, _, token = (token or "").partition(":")
                for name, backend in (("main", self._main), ("bulk", self._bulk)):
                    if route_name in ("", name):
                        backend.command(replace_fields(command, token=token or None))
            case MakeLink():
                raise Unsupported("a link cannot follow its target to the other back end")
            case _:
                return self._find_backend(command.path).command(command)
        return None

    def get_localities(self, paths: Sequence[str]) -> Sequence[Locality | OSError]:
        return self._route_batch(paths, lambda backend, batch: backend.get_localities(batch))

    def recall_files(self, paths: Sequence[str], pin_seconds: float) -> Sequence[bool | OSError]:
        return self._route_batch(paths, lambda backend, batch: backend.recall_files(batch, pin_seconds))

    def release_files(self, paths: Sequence[str]) -> Sequence[OSError | None]:
        return self._route_batch(paths, lambda backend, batch: backend.release_files(batch))

    def cancel_recalls(self, paths: Sequence[str]) -> Sequence[OSError | None]:
        return self._route_batch(paths, lambda backend, batch: backend.cancel_recalls(batch))

    def _select_route(self, path: str, size: int | None) -> str:
        min_bytes = self.options.bulk_min_bytes
        is_large = min_bytes is not None and size is not None and size >= min_bytes
        is_matched = any(fnmatchcase(path, pattern) for pattern in self.options.bulk_patterns)
        return "bulk" if is_large or is_matched else "main"

    def _find_backend(self, path: str) -> DSI:
        return self._main if _find_entry(self._main, path) else self._bulk

    def _remove_path(self, command: RemoveDirectory | Delete) -> None:
        """Run `command` on `bulk` first, which may hold a hidden file or the directory's only files."""
        if _find_entry(self._bulk, command.path):
            self._bulk.command(command)
            if not _find_entry(self._main, command.path):
                return
        self._main.command(command)

    def _rename_file(self, command: Rename) -> None:
        """Rename a file within its back end, whatever the rules would select for the new path."""
        if self.stat(command.path).is_dir:
            raise Unsupported("a directory cannot be renamed in two back ends atomically")
        backend = self._find_backend(command.path)
        other = self._bulk if backend is self._main else self._main
        _check_target(other, command.target, command.replace)
        if backend is self._bulk and _find_entry(other, command.target):
            raise Unsupported(
                "a file in the bulk back end cannot replace one in the main back end atomically"
            )
        self._create_parents(backend, command.target)
        _delete_if_present(other, command.path)  # a hidden file would reappear
        backend.command(command)
        _delete_if_present(other, command.target)

    def _create_parents(self, backend: DSI, path: str) -> None:
        parent = posixpath.dirname(path)
        if backend is self._bulk and not _find_entry(backend, parent):
            if not self._main.stat(parent).is_dir:
                raise NotADirectoryError(errno.ENOTDIR, parent)
            self._create_parents(backend, parent)
            with suppress(FileExistsError):
                backend.command(MakeDirectory(parent))

    def _route_batch(
        self, paths: Sequence[str], call: Callable[[DSI, list[str]], Sequence[Result | OSError]]
    ) -> list[Result | OSError]:
        """Make one call for each back end, and return the results in the order of `paths`."""
        backends = dict(zip(paths, map_paths(self._find_backend, paths), strict=True))
        results: dict[str, Result | OSError] = {}
        for backend in (self._main, self._bulk):
            if batch := [path for path in backends if backends[path] is backend]:
                results.update(zip(batch, call(backend, batch), strict=True))
        errors = {path: error for path, error in backends.items() if isinstance(error, OSError)}
        return [errors[path] if path in errors else results[path] for path in paths]

    def _call_both(self, function: Callable[[DSI], Result]) -> tuple[Result, Result]:
        return function(self._main), function(self._bulk)

    def _map_backends(self, function: Callable[[DSI], DSI]) -> Self:
        view = copy.copy(self)
        view._main, view._bulk = self._call_both(function)
        return view


def _find_entry(backend: DSI, path: str) -> Entry | None:
    try:
        return backend.stat(path)
    except FileNotFoundError:
        return None


def _check_target(backend: DSI, path: str, may_replace: bool) -> None:
    """Raise if `backend` has an entry at `path` that a new file must not replace."""
    entry = _find_entry(backend, path)
    if entry and not may_replace:
        raise FileExistsError(errno.EEXIST, path)
    if entry and entry.is_dir:
        raise IsADirectoryError(errno.EISDIR, path)


def _delete_if_present(backend: DSI, path: str) -> None:
    with suppress(FileNotFoundError):
        backend.command(Delete(path))
