"""The cache directory: the names of its entries, and their eviction."""

import fcntl
import hashlib
import os
import re
import tempfile
import threading
from contextlib import suppress

from dsi_plugins.cache.entry import CacheEntry, remove_entry_files
from gftpd.dsi import Capability

_ENTRY_NAME_PATTERN = re.compile(r"[0-9a-f]{64}\.piece.*")
_MIN_FILE_BYTES = 4096
_STAT_BLOCK_BYTES = 512
_EVICTIONS_PER_TURNOVER = 16


class CacheDirectory:
    """An LRU cache in a directory that the nodes of a host share."""

    has_remote_writers = False
    """True if another host could rename a file without removing its entry here."""

    def __init__(self, directory: str, max_bytes: int, storage_name: str) -> None:
        """`storage_name` identifies the cached storage, so that no other storage's entry is ever used."""
        self._directory, self._max_bytes, self._storage_name = directory, max_bytes, storage_name
        self._bytes_since_eviction = max_bytes  # so the first reservation triggers an eviction
        self._is_full = False
        self._lock = threading.Lock()

    def open_entry(self, path: str, version: str, size: int) -> CacheEntry | None:
        """Return the entry for `version` of `path`, or None if the directory is unusable."""
        try:
            entry = CacheEntry(self._get_index_path(path), version, size)
        except (OSError, OverflowError):
            return None
        if entry.is_new:
            self.reserve_space(2 * _MIN_FILE_BYTES)
        return entry

    def remove_entry(self, path: str) -> None:
        remove_entry_files(self._get_index_path(path))

    def reserve_space(self, byte_count: int) -> bool:
        """Account for a write of `byte_count` bytes. Return False if open entries fill the cache."""
        with self._lock:
            self._bytes_since_eviction += byte_count
            if self._bytes_since_eviction > self._max_bytes // _EVICTIONS_PER_TURNOVER:
                self._bytes_since_eviction, self._is_full = 0, True
                with suppress(OSError):
                    self._is_full = not self._evict_entries(self._max_bytes - byte_count)
            return not self._is_full

    def recheck_space(self) -> None:
        """Make the next reservation evict if the cache is full, since an entry has been closed."""
        if self._is_full:
            self._bytes_since_eviction = self._max_bytes

    def probe_directory(self) -> Capability:
        name = "writable cache directory"
        try:
            os.makedirs(self._directory, mode=0o700, exist_ok=True)
            tempfile.TemporaryFile(dir=self._directory).close()
        except OSError as error:
            return Capability(name, False, f"{error.strerror}: every download reads the store")
        return Capability(name, True)

    def _get_index_path(self, path: str) -> str:
        digest = hashlib.sha256(ascii((self._storage_name, path)).encode()).hexdigest()
        return os.path.join(self._directory, f"{digest}.piece")

    def _evict_entries(self, target_bytes: int) -> bool:
        """Remove closed files, least recently used first. Return whether usage is within `target_bytes`."""
        entries = []
        with os.scandir(self._directory) as files:
            for file in files:
                if _ENTRY_NAME_PATTERN.fullmatch(file.name):
                    with suppress(FileNotFoundError):
                        status = file.stat(follow_symlinks=False)
                        allocated_bytes = max(status.st_blocks * _STAT_BLOCK_BYTES, _MIN_FILE_BYTES)
                        entries.append((status.st_mtime_ns, allocated_bytes, file.path))
        used_bytes = sum(allocated_bytes for _, allocated_bytes, _ in entries)
        for _, allocated_bytes, file_path in sorted(entries):
            if used_bytes <= target_bytes:
                break
            if _remove_unless_open(file_path):
                used_bytes -= allocated_bytes
        return used_bytes <= target_bytes


def _remove_unless_open(file_path: str) -> bool:
    """Return whether the file is gone. Unlinking an open one would hide its space without freeing it."""
    try:
        fd = os.open(file_path, os.O_RDWR | os.O_NOFOLLOW)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.unlink(file_path)
        finally:
            os.close(fd)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True
