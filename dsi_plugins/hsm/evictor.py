"""Keeps space free in the buffer: it scans the files, evicts by watermarks, and admits recalls."""

import errno
import heapq
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from dsi_plugins.hsm import records
from dsi_plugins.hsm.buffer import DiskBuffer
from dsi_plugins.hsm.records import FileState
from dsi_plugins.hsm.site_command import logger
from gftpd.dsi import STAGE_PREFIX, Cancellation, Failure, Locality

RESERVE_BYTES = 1 << 20
"""The size of a file that is deleted when the disk is full, since stubs and records need a few blocks."""
_MAX_CANDIDATE_COUNT = 20_000
_SCAN_INTERVAL_FACTOR = 10
"""The minimum interval between two scans, as a multiple of the time that the first one took."""


class Evictor:
    def __init__(self, buffer: DiskBuffer, stop_signal: Cancellation) -> None:
        self._buffer, self._options, self._stop_signal = buffer, buffer.options, stop_signal
        self._candidates: list[tuple[int, str]] = []
        """The access time and the path of evictable files, with the least recently used one last."""
        self._periodic_scan_time = self._earliest_scan_time = 0.0
        self._is_evicting = False
        """True from the high watermark down to the low one."""
        self._reserved_bytes: dict[str, int] = {}
        self._missing_bytes: dict[str, int] = {}
        """The sizes of the recalls that wait for space."""
        self._lock = threading.Lock()

    def maintain_buffer(self) -> None:
        """Scan the buffer if that is due, and evict files if space is short. One thread calls it."""
        capacity_bytes, free_bytes = self._get_space()
        self._update_reserve(free_bytes)
        with self._lock:
            free_bytes -= sum(self._reserved_bytes.values())
            missing_bytes = sum(self._missing_bytes.values())
        used_bytes = capacity_bytes - free_bytes
        watermark = self._options.low_watermark if self._is_evicting else self._options.high_watermark
        self._is_evicting = used_bytes > watermark * capacity_bytes
        excess_bytes = used_bytes - self._options.low_watermark * capacity_bytes if self._is_evicting else 0
        if missing_bytes:
            excess_bytes = max(excess_bytes, missing_bytes + RESERVE_BYTES - free_bytes)
        now = time.monotonic()
        if now >= self._earliest_scan_time and (
            self._buffer.take_scan_request()
            or now >= self._periodic_scan_time
            or (excess_bytes > 0 and not self._candidates)
        ):
            self._scan_buffer()
        while excess_bytes > 0 and self._candidates:
            self._stop_signal.raise_if_cancelled()
            excess_bytes -= self._evict_candidate(*self._candidates.pop())

    def check_capacity(self, size: int) -> None:
        """Raise ENOSPC if a file of `size` bytes would not fit into the empty buffer."""
        if size > (capacity_bytes := self._get_space()[0]):
            raise Failure(f"the file has {size} bytes, and the disk buffer {capacity_bytes}", errno.ENOSPC)

    def reserve_space(self, sizes: dict[str, int], is_abandoned: Callable[[], bool]) -> list[str]:
        """Wait until at least one of `sizes` fits, and return the keys of those that were reserved.

        Raise ENOSPC after `space_timeout`.
        """
        deadline, keys = time.monotonic() + self._options.space_timeout, list[str]()
        try:
            while not is_abandoned():
                free_bytes = self._get_space()[1] - RESERVE_BYTES
                with self._lock:
                    free_bytes -= sum(self._reserved_bytes.values())
                    for key, size in sizes.items():
                        if size <= free_bytes:
                            free_bytes -= size
                            self._reserved_bytes[key] = size
                            keys.append(key)
                    if keys:
                        break
                    self._missing_bytes.update(sizes)
                if time.monotonic() > deadline:
                    raise Failure(
                        "the disk buffer was full of pinned or unarchived files for"
                        f" {self._options.space_timeout:g} s (space_timeout)",
                        errno.ENOSPC,
                    )
                self._stop_signal.wait(self._options.poll_interval)
                self._stop_signal.raise_if_cancelled()
        finally:
            with self._lock:
                for key in sizes:
                    self._missing_bytes.pop(key, None)
        return keys

    def release_space(self, key: str) -> None:
        with self._lock:
            self._reserved_bytes.pop(key, None)

    def _get_space(self) -> tuple[int, int]:
        """Return the capacity and the free bytes of the buffer's file system."""
        root_fd = self._buffer.state.root.open_path("/", os.O_PATH)
        try:
            usage = os.statvfs(root_fd)
        finally:
            os.close(root_fd)
        return usage.f_blocks * usage.f_frsize, usage.f_bavail * usage.f_frsize

    def _update_reserve(self, free_bytes: int) -> None:
        reserve_path = self._buffer.state.get_path("reserve")
        with suppress(OSError):
            if free_bytes < RESERVE_BYTES // 2:
                os.unlink(reserve_path)
            elif free_bytes > 3 * RESERVE_BYTES:
                with open(reserve_path, "ab") as reserve:
                    if reserve.tell() < RESERVE_BYTES:
                        os.posix_fallocate(reserve.fileno(), 0, RESERVE_BYTES)

    def _evict_candidate(self, access_time_ns: int, path: str) -> int:
        """Evict `path`, unless it was read since the scan. Return the number of bytes that this frees."""
        try:
            with self._buffer.lock_file(path) as file:
                if file.status.st_atime_ns == access_time_ns and self._buffer.evict_file(file):
                    return file.status.st_blocks * 512
        except OSError as error:
            if error.errno not in records.MISSING_FILE_ERRNOS:
                logger.error("cannot evict %s: %s", path, error)
        return 0

    def _scan_buffer(self) -> None:
        start_time = time.monotonic()
        self._candidates = heapq.nsmallest(_MAX_CANDIDATE_COUNT, self._scan_files())[::-1]
        self._earliest_scan_time = start_time + (time.monotonic() - start_time) * _SCAN_INTERVAL_FACTOR
        self._periodic_scan_time = start_time + self._options.scan_interval

    def _scan_files(self) -> Iterator[tuple[int, str]]:
        """Queue every file that is not archived, and yield the access time and path of each evictable one."""
        root_path = self._buffer.state.root_path.rstrip("/")
        for entry in _walk_files(root_path or "/"):
            self._stop_signal.raise_if_cancelled()
            path = entry.path.removeprefix(root_path)
            try:
                file = FileState(entry.path, entry.stat(follow_symlinks=False))
                if file.locality is Locality.DISK:
                    self._buffer.request_archive(path)
                elif file.locality is Locality.DISK_AND_TAPE and not records.is_pinned(entry.path):
                    yield file.status.st_atime_ns, path
            except OSError as error:
                _log_scan_error(path, error)


def _walk_files(root_path: str) -> Iterator[os.DirEntry[str]]:
    """Yield the published regular files below `root_path`, without following symbolic links."""
    directories = [root_path]
    while directories:
        directory = directories.pop()
        try:
            with os.scandir(directory) as entries:
                for entry in entries:
                    if entry.name.startswith(STAGE_PREFIX):
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        directories.append(entry.path)
                    elif entry.is_file(follow_symlinks=False):
                        yield entry
        except OSError as error:
            _log_scan_error(directory, error)


def _log_scan_error(path: str, error: OSError) -> None:
    if error.errno not in records.MISSING_FILE_ERRNOS:
        logger.error("cannot scan %s: %s", path, error)
