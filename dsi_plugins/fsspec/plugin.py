"""The DSI class, which selects a backend for the export's URL and adds the cache."""

from typing import Self

from dsi_plugins.cache.directory import CacheDirectory
from dsi_plugins.cache.plugin import CacheLayer
from dsi_plugins.fsspec.options import FsspecOptions, get_protocol
from dsi_plugins.fsspec.store import FsspecStore
from dsi_plugins.posix.plugin import Posix, PosixOptions
from gftpd.dsi import (
    DSI,
    Command,
    Delete,
    DiscardStage,
    ForwardingDSI,
    Identity,
    MakeDirectory,
    RemoveDirectory,
    Rename,
    Space,
)


class Fsspec(ForwardingDSI[FsspecOptions]):
    """Any file system that fsspec has a URL for."""

    patch = DSI.patch
    trev = DSI.trev  # no backend uses events, so the core need not create them

    def __init__(self, options: FsspecOptions) -> None:
        root = options.local_root
        backend: DSI = Posix(PosixOptions(root)) if root else FsspecStore(options)
        if directory := options.cache_directory:
            # fsspec's own caches are keyed by name only, expose partial files, and have no size limit.
            storage_name = repr((options.url, options.storage_options))
            backend = CacheLayer(
                options, backend, CacheDirectory(directory, options.cache_size, storage_name)
            )
        super().__init__(options, backend)

    @classmethod
    def is_process_local(cls, options: FsspecOptions) -> bool:
        return get_protocol(options.components[-1]) == "memory"

    def init(self, identity: Identity) -> Self:
        """Start no session on the backend, so that every client acts as the server's account."""
        return self

    def destroy(self) -> None:
        pass

    def command(self, command: Command) -> Space | None:
        if isinstance(command, MakeDirectory | RemoveDirectory | Delete | Rename | DiscardStage):
            return self.inner.command(command)
        return DSI.command(self, command)
