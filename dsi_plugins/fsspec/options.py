"""The export's options, and the parsing of its chained URL."""

from typing import Any

import fsspec
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.implementations.local import LocalFileSystem

from dsi_plugins.cache.plugin import DEFAULT_MAX_BYTES
from gftpd.dsi import Options

_CACHE_PROTOCOLS = {"blockcache", "cached", "filecache", "simplecache"}


def get_protocol(component: str) -> str:
    """Return the protocol of one component of a chained URL: a URL, a bare protocol or a local path."""
    protocol, separator, _ = component.partition("://")
    return protocol if separator or component.isalnum() else "file"


def _is_archive(protocol: str) -> bool:
    try:
        return issubclass(fsspec.get_filesystem_class(protocol), AbstractArchiveFileSystem)
    except ImportError as error:  # fsspec's message names the package
        raise ValueError(f"cannot load {protocol}: {error}") from error
    except ValueError as error:
        raise ValueError(f"fsspec knows no protocol {protocol!r}") from error


class FsspecOptions(Options, frozen=True):
    url: str
    storage_options: dict[str, dict[str, Any]] = {}  # noqa: RUF012  (msgspec copies it)
    known_hosts: str = "~/.ssh/known_hosts"
    atomic_rename: bool = False
    cache_size: int = DEFAULT_MAX_BYTES

    def __post_init__(self) -> None:
        are_archives = [_is_archive(get_protocol(component)) for component in self.components]
        if all(are_archives):
            raise ValueError("url names no store behind its caches and archives")
        if not all(are_archives[:-1]):  # other layers would hide the store's links and versions
            raise ValueError("only caches and archives can be chained in front of a store")
        if self.cache_protocols and self.cache_directory is None:
            raise ValueError(f"storage_options.{self.cache_protocols[0]}.cache_storage must name a directory")
        if unused := self.storage_options.keys() - {
            *self.cache_protocols,
            *map(get_protocol, self.components),
        }:
            raise ValueError(f"storage_options.{min(unused)} is for a protocol that url does not use")

    @property
    def components(self) -> list[str]:
        """The URL's components without its caches, which `CacheLayer` replaces."""
        return [
            component for component in self.url.split("::") if get_protocol(component) not in _CACHE_PROTOCOLS
        ]

    @property
    def local_root(self) -> str | None:
        """The absolute path of the export if it is a local directory, and otherwise None."""
        component, *others = self.components
        if others or get_protocol(component) not in ("file", "local"):
            return None
        return str(LocalFileSystem._strip_protocol(component))

    @property
    def cache_protocols(self) -> list[str]:
        return [
            protocol for protocol in map(get_protocol, self.url.split("::")) if protocol in _CACHE_PROTOCOLS
        ]

    @property
    def cache_directory(self) -> str | None:
        directory = (
            self.storage_options.get(self.cache_protocols[0], {}).get("cache_storage")
            if self.cache_protocols
            else None
        )
        return directory if isinstance(directory, str) else None
