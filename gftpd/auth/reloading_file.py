"""Reloads files that are replaced while the server runs."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Generic, TypeVar

from gftpd.auth.errors import AuthenticationError

T = TypeVar("T")
FileOpener = Callable[[str], int]
FileVersion = tuple[int, int, int, int]

# Timestamps have limited resolution, so a file younger than this may change again with the same timestamps.
_TIMESTAMP_RESOLUTION_NS = 20_000_000


def open_read_only(path: str) -> int:
    return os.open(path, os.O_RDONLY)


def get_file_version(status: os.stat_result) -> FileVersion:
    """Return the inode number, size, mtime and ctime in `status`."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class ReloadingFile(Generic[T]):
    """The parsed contents of one or more files, parsed again when one of them changes.

    While a file is missing or malformed, `get` raises the error of `opener` or `parse`, so that stale
    contents grant no access. With `keep_last_good`, it returns the last valid value if there is one.
    """

    def __init__(
        self,
        paths: Sequence[str],
        parse: Callable[..., T],
        opener: FileOpener = open_read_only,
        *,
        keep_last_good: bool = False,
    ) -> None:
        self._paths = paths
        self._parse = parse
        self._opener = opener
        self._keep_last_good = keep_last_good
        self._lock = threading.Lock()
        self._versions: list[FileVersion] | None = None
        self._content_hash: int | None = None
        self._value: T

    def get(self) -> T:
        """Return the current value. Performs blocking I/O."""
        with self._lock:
            try:
                self._reload_if_changed()
            except (OSError, ValueError, AuthenticationError):
                if self._content_hash is None or not self._keep_last_good:
                    raise
            return self._value

    def _reload_if_changed(self) -> None:
        with ExitStack() as stack:
            descriptors = []
            for path in self._paths:
                descriptors.append(self._opener(path))
                stack.callback(os.close, descriptors[-1])
            statuses = [os.fstat(descriptor) for descriptor in descriptors]
            versions = [get_file_version(status) for status in statuses]
            if versions == self._versions:
                return
            is_version_reliable = all(
                time.time_ns() - status.st_ctime_ns > _TIMESTAMP_RESOLUTION_NS for status in statuses
            )
            contents = tuple(
                os.pread(descriptor, status.st_size, 0)
                for descriptor, status in zip(descriptors, statuses, strict=True)
            )
        if hash(contents) != self._content_hash:
            self._value = self._parse(*contents)
            self._content_hash = hash(contents)
        self._versions = versions if is_version_reliable else None
