"""The DSI classes. Every download opens the file in the store, which checks access and gives the version."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

from msgspec import Meta

from dsi_plugins.cache.directory import CacheDirectory
from dsi_plugins.cache.source import CachedSource
from gftpd.dsi import (
    DSI,
    Capability,
    Command,
    Delete,
    DSIConfig,
    ForwardingDSI,
    Options,
    Rename,
    SetTime,
    Source,
    Space,
)

DEFAULT_MAX_BYTES = 10 << 30


class CacheOptions(Options, frozen=True):
    directory: str
    backend: DSIConfig
    max_bytes: Annotated[int, Meta(ge=1 << 20)] = DEFAULT_MAX_BYTES

    def __post_init__(self) -> None:
        if not os.path.isabs(self.directory):
            raise ValueError(f"directory: expected an absolute path, got {self.directory!r}")


class CacheLayer(ForwardingDSI[Any]):
    """Caches the files of `inner` in `directory`."""

    def __init__(self, options: Options, inner: DSI, directory: CacheDirectory) -> None:
        super().__init__(options, inner)
        self._directory = directory

    def set_remote_writers(self, has_remote_writers: bool) -> None:
        self._directory.has_remote_writers = has_remote_writers
        self.inner.set_remote_writers(has_remote_writers)

    def probe(self, writable: bool) -> Sequence[Capability]:
        return [*self.inner.probe(writable), self._directory.probe_directory()]

    def send(self, path: str) -> Source:
        open_time = time.monotonic()
        source = self.inner.send(path)
        if source.is_offline or not (source.size and source.version):
            return source
        if source.has_weak_version and self._directory.has_remote_writers:
            return source
        entry = self._directory.open_entry(path, source.version, source.size)
        if entry is None:
            return source
        return CachedSource(source, self._directory, entry, may_fill=open_time >= source.stable_time)

    def open_for_scrub(self, path: str) -> Source:
        return self.inner.open_for_scrub(path)

    def command(self, command: Command) -> Space | None:
        """Run `command`, and remove the entries of its paths if a version could recur there.

        A version that consists of a size and a time recurs if a file is renamed or gets an earlier time.
        """
        try:
            result = self.inner.command(command)
        finally:
            if isinstance(command, Delete | Rename | SetTime):
                self._directory.remove_entry(command.path)
            if isinstance(command, Rename):
                self._directory.remove_entry(command.target)
        if isinstance(command, Rename):
            self._remove_entries_below(command.target)
        return result

    def _remove_entries_below(self, path: str) -> None:
        """Remove the entries at the paths of all files in the tree `path`, if that is a directory."""
        directories = [path]
        while directories:
            directory = directories.pop()
            with suppress(OSError):  # ENOTDIR for a file; no error can undo the rename
                for name, size in self.inner.scan_directory(directory):
                    if size is None:
                        directories.append(f"{directory}/{name}")
                    else:
                        self._directory.remove_entry(f"{directory}/{name}")


class Cache(CacheLayer):
    """A read cache on local disk, in front of another DSI."""

    options_type = CacheOptions

    def __init__(self, options: CacheOptions) -> None:
        directory = CacheDirectory(options.directory, options.max_bytes, repr(options.backend))
        super().__init__(options, options.backend.create_dsi(), directory)
