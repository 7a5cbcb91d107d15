"""The operations that the client needs from each kind of storage, apart from writing a file's data."""

import errno
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import ClassVar, NamedTuple

from gftpd.client.errors import ErrorWithHint, call_or_get_error, make_checksum_error
from gftpd.client.file_task import FileRange, FileTask
from gftpd.client.jobs import map_concurrently
from gftpd.client.storage.sources import compute_buffer_checksum, read_checksum
from gftpd.dsi import Entry, Failure, Source
from gftpd.net.range_reader import read_small_range
from gftpd.runtime.job import Job

RecallPoller = Callable[[], Sequence[bool | OSError]]
"""Returns whether each file of a recall is online, or its error."""


class DirectoryListing(NamedTuple):
    entries: list[Entry]
    """The files and subdirectories."""
    errors: dict[str, OSError]
    """The names that may contain data but cannot be copied, such as dangling links, with the cause."""
    incomplete_error: OSError | None = None
    """Set if the directory has further entries, whose names are unknown."""


class BatchLimits(NamedTuple):
    """How a copy divides its small files among concurrent transfers."""

    concurrency: int = 4
    min_files: int = 32
    """A batch is not made smaller than this, nor than `min_bytes`, only to occupy another transfer."""
    max_files: int = 256
    min_bytes: int = 128 << 20
    max_concurrency: int = 256
    """The limit on the concurrency that the other side of the copy may choose."""


def get_unpipelined_limits(round_trip_seconds: float) -> BatchLimits:
    """Return the limits for a server that takes one request at a time on each connection."""
    return BatchLimits(min(8 + int(round_trip_seconds / 0.0005), 256), 1, 16, 1)


class CopyStorage(ABC):
    protocol: ClassVar[str]
    stat_thread_count: ClassVar[int] = 16

    @abstractmethod
    def stat(self, path: str, job: Job) -> Entry:
        """Return the entry of a file or directory, following symbolic links."""

    @abstractmethod
    def listdir(self, path: str, job: Job) -> DirectoryListing:
        """List the directory `path`. Devices, pipes and sockets are omitted."""

    @abstractmethod
    def open_source(self, file_range: FileRange) -> AbstractContextManager[Source]:
        """Open the file of `file_range`. Raise `Changed` if it no longer has that version."""

    @abstractmethod
    def make_directory(self, path: str, job: Job) -> None:
        """Create a directory. Raise EEXIST if `path` exists."""

    @abstractmethod
    def remove_directory(self, path: str, job: Job) -> None:
        """Remove an empty directory."""

    @abstractmethod
    def remove_file(self, path: str, job: Job) -> None:
        """Remove a file or a symbolic link."""

    @abstractmethod
    def remove_tree(self, path: str, job: Job) -> None:
        """Remove a file, a symbolic link, or a directory with its contents. No link is followed."""

    @abstractmethod
    def rename(self, path: str, target: str, job: Job) -> None:
        """Rename a file or directory. A file replaces a file at `target`."""

    @abstractmethod
    def discard(self, tasks: Sequence[FileTask], job: Job) -> None:
        """Remove the staged data of `tasks`, if it exists."""

    def close(self) -> None:
        """Close the idle connections."""

    def get_batch_limits(self, job: Job) -> BatchLimits:
        return BatchLimits()

    def get_connection_count(self, tasks: Sequence[FileTask]) -> int:
        """Return how many connections the batch `tasks` uses at once if this storage is its destination."""
        return 1

    def send_ping(self, path: str, job: Job) -> None:
        """Send a cheap request for the directory `path`, which opens a connection or keeps one open."""

    def get_checksums(self, file_ranges: Sequence[FileRange], algorithm: str, job: Job) -> list[str]:
        """Return one hexadecimal checksum for each of `file_ranges`."""
        return [self._read_checksum(file_range, algorithm, job) for file_range in file_ranges]

    def get_staged_checksums(self, tasks: Sequence[FileTask], algorithm: str, job: Job) -> list[str]:
        """Return the checksum of the file at each task's temporary path."""
        return self.get_checksums(
            [FileRange(self.get_temporary_path(task, job)) for task in tasks], algorithm, job
        )

    def get_source_checksum(
        self, source: Source, file_range: FileRange, algorithm: str, read_value: str | None, job: Job
    ) -> str:
        """Return the checksum of the stored bytes of `source`. `read_value` is that of the bytes read."""
        return read_value or self._read_checksum(file_range, algorithm, job)

    def _read_checksum(self, file_range: FileRange, algorithm: str, job: Job) -> str:
        """Open the file and read it. An open source may return cached bytes, which would verify nothing."""
        with self.open_source(file_range) as source:
            return read_checksum(source, file_range.window, algorithm, job)

    def load_contents(self, tasks: Sequence[FileTask], algorithm: str | None, job: Job) -> None:
        """Read the whole source of each task into `FileTask.content`, and record its checksum."""
        for task in tasks:
            job.raise_if_failed()
            file_range = task.source_range
            with self.open_source(file_range) as source:
                content = read_small_range(source, *task.window)
                source.verify()
                if algorithm:
                    value = compute_buffer_checksum(content, algorithm)
                    expected = self.get_source_checksum(source, file_range, algorithm, value, job)
                    if value != expected:
                        raise make_checksum_error(algorithm, expected, value)
                    task.source_checksums[algorithm] = value
            task.content = content

    def get_entry_md5(self, entry: Entry) -> str | None:
        """Return a value of `entry` that is usually its file's MD5, if there is one."""
        return None

    def can_checksum(self, job: Job) -> bool:
        """Return whether `get_checksums` is supported."""
        return True

    def can_set_times(self, job: Job) -> bool:
        return False

    def set_times(self, tasks: Sequence[FileTask], job: Job) -> None:
        """Give each published destination its source's modification time. It requires `can_set_times`."""
        raise ErrorWithHint("this storage cannot set modification times", errno.ENOTSUP)

    def start_recall(self, paths: Sequence[str], job: Job) -> RecallPoller:
        """Ask for the existing, non-empty files `paths` to be brought online."""
        return lambda: [True] * len(paths)

    def has_server_side_staging(self, job: Job) -> bool:
        """Return whether the storage stages, verifies and publishes uploads itself."""
        return False

    def creates_parent_directories(self, job: Job) -> bool:
        """Return whether an upload succeeds in a directory that does not exist."""
        return False

    def get_temporary_path(self, task: FileTask, job: Job) -> str:
        """Return the path to which the data of `task` is transferred."""
        return task.destination.path if self.has_server_side_staging(job) else task.staging_path

    def publish_files(self, tasks: Sequence[FileTask], job: Job) -> Iterator[FileTask]:
        """Rename each staging file to its destination, and yield the tasks for which that succeeded."""
        for task in tasks:
            if not self.has_server_side_staging(job):
                job.raise_if_failed()
                self._publish_file(task, job)
            yield task

    def _publish_file(self, task: FileTask, job: Job) -> None:
        self.rename(task.staging_path, task.destination.path, job)

    def stat_all(self, paths: Sequence[str], job: Job) -> list[Entry | OSError]:
        """Return the entry or the error of each of `paths`."""
        return map_concurrently(
            lambda path: call_or_get_error(self.stat, path, job), paths, self.stat_thread_count
        )

    def find_entry(self, path: str, job: Job) -> Entry | None:
        """Return the entry of `path`, or None if it does not exist."""
        try:
            return self.stat(path, job)
        except OSError as error:
            if error.errno != errno.ENOENT:
                raise
            return None

    def make_directories(self, paths: Sequence[str], job: Job) -> None:
        """Create the directories `paths` in order. Existing directories are accepted."""
        for path in paths:
            try:
                self.make_directory(path, job)
            except OSError as error:
                if error.errno != errno.EEXIST or not self.stat(path, job).is_dir:
                    raise

    def make_directory_and_parents(self, path: str, job: Job) -> None:
        missing_paths: list[str] = []
        path = path.rstrip("/")
        while path.strip("/") and (entry := self.find_entry(path, job)) is None:
            missing_paths.append(path)
            path = posixpath.dirname(path)
        if path.strip("/") and entry and not entry.is_dir:
            raise Failure(errno=errno.ENOTDIR)
        self.make_directories(missing_paths[::-1], job)


def normalize_path(path: str) -> str:
    """Return `path` as a DSI takes it: absolute, and without empty, "." or ".." components."""
    return posixpath.normpath("/" + path.lstrip("/"))
