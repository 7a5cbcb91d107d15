"""The process's pool of large transfer buffers, limited by `limits.buffer_bytes`.

Buffers are reused because writing to a new page costs about eight times as much as to a mapped one.
"""

import mmap
import threading
import time
import weakref
from contextlib import suppress

from gftpd.runtime.thread_pool import spawn

DEFAULT_BUDGET_BYTES = 256 << 20
_OPTIONAL_BUDGET_FRACTION = 0.75
_IDLE_TIMEOUT_SECONDS = 0.5


class BufferPool:
    """Allocates at most `budget_bytes`, and never blocks, so no transfer waits for another's memory.

    A buffer counts against the budget until it is unmapped, so also while a plugin has a view of it.
    """

    def __init__(self, budget_bytes: int = DEFAULT_BUDGET_BYTES) -> None:
        self.budget_bytes = budget_bytes
        self._mapped_buffers: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        self._idle_buffers: list[tuple[float, mmap.mmap]] = []
        """Each released buffer, with the deadline at which it is unmapped."""
        self._is_expiry_running = False
        self._lock = threading.Lock()

    def try_acquire(self, size: int, *, is_optional: bool = False) -> mmap.mmap | None:
        """Return a buffer of `size` bytes with arbitrary content, or None if the budget is exhausted.

        A buffer that only adds speed `is_optional`. It cannot use the last quarter of the budget.
        """
        limit_bytes = self.budget_bytes * (_OPTIONAL_BUDGET_FRACTION if is_optional else 1)
        with self._lock:
            buffer = self._pop_idle_buffer()
            extra_bytes = size - (0 if buffer is None else len(buffer))
            while sum(map(len, self._mapped_buffers)) + extra_bytes > limit_bytes:
                if not self._idle_buffers:
                    return None
                del self._idle_buffers[0]
            if buffer is None:
                buffer = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
                self._mapped_buffers.add(buffer)
            else:
                buffer.resize(size)
            return buffer

    def release(self, buffer: mmap.mmap) -> None:
        """Offer `buffer` for reuse. It is not reused while a memoryview of it exists."""
        with self._lock:
            self._idle_buffers.append((time.monotonic() + _IDLE_TIMEOUT_SECONDS, buffer))
            if not self._is_expiry_running:
                spawn(self._expire_idle_buffers)
                self._is_expiry_running = True

    def _pop_idle_buffer(self) -> mmap.mmap | None:
        """Remove and return the most recently released buffer that has no memoryview."""
        for index in reversed(range(len(self._idle_buffers))):
            buffer = self._idle_buffers[index][1]
            with suppress(BufferError):  # resize() raises it if a memoryview exists
                buffer.resize(len(buffer))
                del self._idle_buffers[index]
                return buffer
        return None

    def _expire_idle_buffers(self) -> None:
        while True:
            time.sleep(_IDLE_TIMEOUT_SECONDS)
            with self._lock:
                self._idle_buffers = [entry for entry in self._idle_buffers if entry[0] > time.monotonic()]
                if not self._idle_buffers:
                    self._is_expiry_running = False
                    return


buffer_pool = BufferPool()
