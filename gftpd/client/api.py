"""The public Python API of the client."""

import errno
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Self
from urllib.parse import unquote

from gftpd.client.copy.operation import copy_into_directory, copy_source, require_option_support
from gftpd.client.copy.planner import plan_pairs, reject_directory_destinations
from gftpd.client.copy.scheduler import CopyScheduler
from gftpd.client.credentials import CredentialLoader
from gftpd.client.errors import ErrorWithHint, to_builtin_error, wrap_errors
from gftpd.client.events import Event, Summary
from gftpd.client.file_task import FileRange, FileTask
from gftpd.client.location import Location, PathOrUrl, parse_location
from gftpd.client.open_file import OpenFile, open_file
from gftpd.client.options import CopyOptions
from gftpd.client.recall import recall_files
from gftpd.client.storage.base import CopyStorage
from gftpd.client.storage.local import MemoryStorage
from gftpd.client.storage.registry import StorageRegistry
from gftpd.client.tokens import TokenLoader
from gftpd.client.wildcards import expand_wildcards
from gftpd.dsi import Bytes, Entry, Failure
from gftpd.runtime.job import Job
from gftpd.wire.checksums import parse_algorithm
from gftpd.wire.ranges import clamp_range

_DEFAULT_OPTIONS = CopyOptions()
_MAX_READ_RETRIES = 3
"""How often `Client.read` starts again if the file is replaced during the read."""


class Client:
    """A GridFTP, WebDAV and S3 client that reuses its connections until it is closed.

    It is thread-safe. Failures raise the built-in `OSError` subclass for their errno, with the cause and a
    hint in `strerror`. Invalid arguments raise `ValueError`.
    """

    def __init__(
        self,
        *,
        proxy: str | os.PathLike[str] | None = None,
        ca_dir: str | os.PathLike[str] | None = None,
        token: str | None = None,
        encrypt: bool = False,
        passive: bool = False,
        timeout: float = 300,
    ) -> None:
        if not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout}")
        self._storages = StorageRegistry(
            CredentialLoader(proxy, ca_dir), TokenLoader(token), timeout, encrypt, passive
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._storages.close()

    def copy(
        self,
        source: PathOrUrl | list[PathOrUrl],
        destination: PathOrUrl,
        options: CopyOptions = _DEFAULT_OPTIONS,
        on_event: Callable[[Event], None] = lambda _: None,
    ) -> Summary:
        """Copy a file, or a tree if `options.recursive`. Each source of a list goes into `destination`.

        A failed file does not stop the others: the first error is raised at the end. `on_event` runs on the
        calling thread.
        """
        destination = parse_location(destination)
        if isinstance(source, list):
            sources = [parse_location(element) for element in source]
            return copy_into_directory(self._get_storage, sources, destination, options, on_event)
        return copy_source(self._get_storage, parse_location(source), destination, options, on_event)

    def watch(
        self,
        directory: PathOrUrl,
        destination: PathOrUrl,
        options: CopyOptions = _DEFAULT_OPTIONS,
        on_event: Callable[[Event], None] = lambda _: None,
    ) -> None:
        """Send the missing files of a local tree, and then each file as it is completed.

        It runs until `on_event` raises, which it is given the chance to do at least once a second.
        """
        from gftpd.client.copy.watch import watch_directory

        directory, destination = parse_location(directory), parse_location(destination)
        watch_directory(directory, self._get_storage(destination), destination, options, on_event)

    def glob(self, pattern: PathOrUrl) -> list[Location]:
        """Return the sorted matches of `*`, `?` and `[...]`. Raise FileNotFoundError if there are none.

        A pattern without a wildcard, or that is the name of a file, is returned as it is.
        """
        location = parse_location(pattern)
        storage = self._get_storage(location)
        with wrap_errors(unquote(str(location)) if location.server else location):
            return expand_wildcards(storage, pattern)

    def copy_files(
        self, pairs: Iterable[tuple[PathOrUrl, PathOrUrl]], on_event: Callable[[Event], None] = lambda _: None
    ) -> Summary:
        """Copy each (source, destination) pair, with the error handling of `copy`.

        A source directory is created at its destination, without its contents. All sources must be on one
        host, and all destinations on one host.
        """
        start_time, job = time.monotonic(), Job()
        location_pairs = [
            (parse_location(source), parse_location(destination)) for source, destination in pairs
        ]
        if not location_pairs:
            return Summary(0, 0, 0, 0.0)
        if len({(source.server, destination.server) for source, destination in location_pairs}) > 1:
            raise ValueError("all sources must be on one host, and all destinations on one host")
        source, destination = location_pairs[0]
        source_storage, destination_storage = self._get_storage(source), self._get_storage(destination)
        require_option_support(source, source_storage, destination, destination_storage, _DEFAULT_OPTIONS)
        scheduler = CopyScheduler(source_storage, destination_storage, _DEFAULT_OPTIONS, job)
        return scheduler.run(
            plan_pairs(source_storage, destination_storage, location_pairs, scheduler.report_failure, job),
            on_event,
            start_time,
        )

    def stat(self, where: PathOrUrl) -> Entry:
        with self._open_storage(where) as (storage, path):
            return storage.stat(path, Job())

    def listdir(self, where: PathOrUrl, on_error: Callable[[OSError], None] | None = None) -> list[Entry]:
        """Return the entries of a directory, sorted by name.

        An incomplete listing raises, unless `on_error` is given: then that receives the error.
        """
        with self._open_storage(where) as (storage, path):
            if not storage.stat(path, Job()).is_dir:
                raise Failure(errno=errno.ENOTDIR)
            listing = storage.listdir(path, Job())
            if listing.incomplete_error:
                if on_error is None:
                    raise listing.incomplete_error
                on_error(to_builtin_error(listing.incomplete_error, parse_location(where)))
        return sorted(listing.entries, key=lambda entry: entry.name)

    def checksum(
        self, where: PathOrUrl, algorithm: str = "adler32", offset: int = 0, length: int | None = None
    ) -> str:
        """Return the checksum of a file or of a byte range, in lower-case hexadecimal."""
        algorithm = parse_algorithm(algorithm)
        _validate_range(offset, length)
        with self._open_storage(where) as (storage, path):
            is_whole = not offset and length is None
            window = None if is_whole else clamp_range(storage.stat(path, Job()).size, offset, length)
            return storage.get_checksums([FileRange(path, window)], algorithm, Job())[0]

    def read(self, url: PathOrUrl, offset: int = 0, length: int | None = None) -> bytes:
        """Return a byte range of a remote file, truncated at the end of the file."""
        _validate_range(offset, length)

        def read_once() -> bytes:
            with closing(self.open(url, block_size=0)) as file:
                return file.read(*clamp_range(file.entry.size, offset, length))

        for _ in range(_MAX_READ_RETRIES):
            try:
                return read_once()
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
        return read_once()

    def open(self, url: PathOrUrl, block_size: int = 4 << 20) -> OpenFile:
        """Open one version of a file for reading. Close it to end any running transfer."""
        with self._open_storage(url) as (storage, _):
            return open_file(storage, parse_location(url), block_size)

    def write(self, url: PathOrUrl, data: Bytes) -> None:
        """Upload `data` to `url` as a verified copy."""
        source, job = MemoryStorage(data), Job()
        with self._open_storage(url) as (storage, _):
            task = FileTask(Location(None, "(memory)"), parse_location(url), source.entry)
            scheduler = CopyScheduler(source, storage, _DEFAULT_OPTIONS, job)
            tasks = reject_directory_destinations(storage, [task], scheduler.report_failure, job)
        scheduler.run(tasks, lambda _: None, time.monotonic())

    def mkdir(self, url: PathOrUrl, parents: bool = False) -> None:
        """Create a directory. With `parents`, create its ancestors too, and accept an existing one."""
        with self._open_storage(url) as (storage, path):
            (storage.make_directory_and_parents if parents else storage.make_directory)(path, Job())

    def rmdir(self, url: PathOrUrl) -> None:
        with self._open_storage(url) as (storage, path):
            storage.remove_directory(_get_removable_path(path), Job())

    def remove(self, url: PathOrUrl, recursive: bool = False) -> None:
        """Remove a file or a link. With `recursive`, also remove a tree, without following any link."""
        with self._open_storage(url) as (storage, path):
            if recursive:
                _remove_tree(storage, _get_removable_path(path))
            else:
                storage.remove_file(path, Job())

    def rename(self, url: PathOrUrl, new_url: PathOrUrl) -> None:
        target = parse_location(new_url)
        if target.server != parse_location(url).server:
            raise ValueError("a file can be renamed only within one server; copy it, and then remove it")
        with self._open_storage(url) as (storage, path):
            storage.rename(path, target.path, Job())

    def stage(
        self, urls: Iterable[PathOrUrl], wait_seconds: float | None = None
    ) -> Iterator[tuple[Location, bool | OSError]]:
        """Start recalling files from tape. Yield each with True once it is online, or with its error.

        After `wait_seconds`, the remaining files are yielded with False, and their recall continues.
        """
        return recall_files(self._get_storage, [parse_location(url) for url in urls], wait_seconds)

    def _get_storage(self, location: Location) -> CopyStorage:
        with wrap_errors(location):
            return self._storages.get_storage(location.server)

    @contextmanager
    def _open_storage(self, where: PathOrUrl) -> Iterator[tuple[CopyStorage, str]]:
        location = parse_location(where)
        storage = self._get_storage(location)
        with wrap_errors(location):
            yield storage, location.path


def _get_removable_path(path: str) -> str:
    """Return `path` without a trailing slash, with which it would name the target of a link."""
    path = path.rstrip("/")
    if path.rpartition("/")[2] in ("", ".", "..") or path == "~":
        raise ErrorWithHint('the root, "." and ".." cannot be removed; name the entries, or use a wildcard')
    return path


def _remove_tree(storage: CopyStorage, path: str) -> None:
    """Remove `path`. Raise ENOENT only if it does not exist, since `rm -f` ignores that error."""
    try:
        storage.remove_tree(path, Job())
    except OSError as error:
        if error.errno == errno.ENOENT and storage.find_entry(path, Job()):
            message = "an entry disappeared during the removal; run the same command again"
            raise ErrorWithHint(message, errno.ENOTEMPTY) from None
        raise


def _validate_range(offset: int, length: int | None) -> None:
    if offset < 0 or (length or 0) < 0:
        raise ValueError(f"offset ({offset}) and length ({length}) must not be negative")
