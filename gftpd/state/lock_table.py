"""Shows the local nodes which paths are locked exclusively, so that a reader needs no request for a lock.

It is a sequence lock in shared memory. Paths are hashed to counters, which only the front end writes.
"""

import mmap
import os
import zlib
from collections.abc import Iterable
from typing import Self

_COUNTER_COUNT = 4096
_TABLE_BYTES = 8 * _COUNTER_COUNT
_GRANT_UNIT = 1 << 24
"""A counter has the number of current locks in the bits below this, and that of all grants above."""
_COUNTER_LIMIT = 1 << 64


class LockTable:
    def __init__(self, descriptor: int) -> None:
        """Map the table that `descriptor` refers to. The descriptor stays open."""
        self.descriptor = descriptor
        self._counters = memoryview(mmap.mmap(descriptor, _TABLE_BYTES)).cast("Q")

    @classmethod
    def create_table(cls) -> Self:
        descriptor = os.memfd_create("gftpd-path-locks")
        os.ftruncate(descriptor, _TABLE_BYTES)
        return cls(descriptor)

    def add_lock(self, paths: Iterable[str]) -> None:
        """Record an exclusive lock. Call it before the lock's holder is told."""
        for index in map(_get_index, paths):
            self._counters[index] = (self._counters[index] + _GRANT_UNIT + 1) % _COUNTER_LIMIT

    def remove_lock(self, paths: Iterable[str]) -> None:
        for index in map(_get_index, paths):
            self._counters[index] -= 1

    def get_generation(self, path: str) -> int | None:
        """Return None if `path` or a parent may be locked, and otherwise a number that each lock changes.

        If two calls return the same number, no exclusive lock covered `path` between them.
        """
        total = self._counters[_get_index(path)]
        while path:
            path = path.rpartition("/")[0]
            total += self._counters[_get_index(path)]
        return None if total % _GRANT_UNIT else total


def _get_index(path: str) -> int:
    return zlib.crc32(path.encode("utf-8", "surrogatepass")) % _COUNTER_COUNT
