"""Reports the files of a local tree that are complete, using inotify."""

import errno
import os
import time
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from inotify_simple import INotify, flags

from gftpd.client.errors import ErrorWithHint
from gftpd.runtime.backoff import get_backoff_seconds

_WATCHED_EVENTS = flags.CLOSE_WRITE | flags.MOVED_TO | flags.CREATE | flags.ONLYDIR | flags.MOVE_SELF
_TEMPORARY_SUFFIXES = (".tmp", ".part", ".partial")
_MAX_RETRY_DELAY_SECONDS = 300


def get_retry_deadline(failure_count: int) -> float:
    """Return the monotonic time at which a watch tries a failed file or directory again."""
    return time.monotonic() + get_backoff_seconds(failure_count, 2, _MAX_RETRY_DELAY_SECONDS)


class FileState(Enum):
    CLOSED = auto()
    """An event shows that the file's writer has finished."""
    EXISTING = auto()
    """The file was listed or linked, so no close event may follow."""
    CREATED = auto()
    """A writer has probably opened the file. It may instead be a link whose other name is gone."""


class FoundFile(NamedTuple):
    path: str
    state: FileState
    may_be_copied: bool = False
    """True if it may have existed before the watch began, so that the destination may already have it."""


class _FailedScan(NamedTuple):
    failure_count: int
    retry_deadline: float


class TreeWatcher:
    def __init__(self, root: str, on_error: Callable[[str, OSError], None]) -> None:
        """`on_error` receives each directory below `root` that cannot be read. It is scanned again later."""
        self._root, self._on_error = root, on_error
        self._inotify = INotify()
        self._directories: dict[int, str] = {}
        """By watch descriptor."""
        self._failed_scans: dict[str, _FailedScan] = {}

    def close(self) -> None:
        self._inotify.close()

    def scan_tree(self) -> list[FoundFile]:
        """Watch every directory, and return all files."""
        return list(self._scan_directory(self._root, may_be_copied=True))

    def read_files(self, timeout: float) -> list[FoundFile]:
        """Wait up to `timeout` seconds for events, and return their files and those of any due rescan."""
        files = []
        for event in self._inotify.read(int(timeout * 1000)):
            if event.mask & flags.Q_OVERFLOW:
                files += self.scan_tree()
            elif (directory := self._directories.get(event.wd)) is None:
                continue
            elif event.mask & (flags.IGNORED | flags.MOVE_SELF) and directory == self._root:
                raise ErrorWithHint("the watched directory was moved or removed; start again", errno.ENOENT)
            elif event.mask & flags.IGNORED:
                del self._directories[event.wd]
            elif event.name and not _is_temporary(event.name):
                files += self._get_event_files(os.path.join(directory, event.name), event.mask)
        now = time.monotonic()
        for directory in [path for path, scan in self._failed_scans.items() if scan.retry_deadline <= now]:
            files += self._scan_directory(directory, may_be_copied=True)
        return files

    def _get_event_files(self, path: str, mask: int) -> list[FoundFile]:
        if mask & flags.ISDIR:
            return list(self._scan_directory(path, may_be_copied=False))
        if not mask & flags.CREATE:
            return [FoundFile(path, FileState.CLOSED)]
        try:  # no close event follows the creation of a link
            is_link = os.path.islink(path) or os.stat(path).st_nlink > 1
        except OSError:
            is_link = False
        return [FoundFile(path, FileState.EXISTING if is_link else FileState.CREATED)]

    def _scan_directory(self, root: str, may_be_copied: bool) -> Iterator[FoundFile]:
        """Watch each directory before it is listed, so that no file is missed in between."""
        directories = [root]
        while directories:
            directory = directories.pop()
            failure_count, _ = self._failed_scans.pop(directory, (0, 0.0))
            try:
                self._directories[self._inotify.add_watch(directory, _WATCHED_EVENTS)] = directory
                with os.scandir(directory) as entries:
                    children = sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries)
            except OSError as error:
                if error.errno == errno.ENOSPC:
                    message = "too many directories to watch; raise the sysctl fs.inotify.max_user_watches"
                    raise ErrorWithHint(message, errno.ENOSPC) from None
                if directory == self._root:
                    raise
                if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                    failure_count += 1
                    self._failed_scans[directory] = _FailedScan(
                        failure_count, get_retry_deadline(failure_count)
                    )
                    self._on_error(directory, error)
                continue
            for name, is_dir in children:
                if _is_temporary(name):
                    continue
                if is_dir:
                    directories.append(os.path.join(directory, name))
                else:
                    yield FoundFile(os.path.join(directory, name), FileState.EXISTING, may_be_copied)


def _is_temporary(name: str) -> bool:
    """Return whether `name` is of the kind that a writer renames once the file is complete."""
    return name.startswith(".") or name.endswith(_TEMPORARY_SUFFIXES)
