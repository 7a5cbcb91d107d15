"""Limits how many threads copy data into the page cache at once."""

import os
import threading
import time
from queue import Empty, SimpleQueue

_WAIT_SECONDS = 0.002
_MAX_WAIT_COUNT = 10
_IDLE_CPU_SECONDS = _WAIT_SECONDS / 4
_SHRINK_INTERVAL_SECONDS = 0.1


class WriteLimiter:
    """A semaphore with one permit for each core, and more while its holders block in the file system.

    Among hundreds of runnable threads, one that is preempted while it holds the interpreter lock waits
    behind all the others, and a short request of another session then takes a second.
    """

    def __init__(self, permit_count: int = len(os.sched_getaffinity(0))) -> None:
        self._permits: SimpleQueue[None] = SimpleQueue()
        self._first_waiter_lock, self._resize_lock = threading.Lock(), threading.Lock()
        self._extra_permit_count = 0
        self._next_shrink_time = 0.0
        for _ in range(permit_count):
            self._permits.put(None)

    def __enter__(self) -> None:
        with self._first_waiter_lock:
            if not self._wait_for_permit():
                with self._resize_lock:
                    self._extra_permit_count += 1

    def __exit__(self, *_: object) -> None:
        if self._extra_permit_count and (now := time.monotonic()) > self._next_shrink_time:
            with self._resize_lock:
                if self._extra_permit_count:
                    self._extra_permit_count -= 1
                    self._next_shrink_time = now + _SHRINK_INTERVAL_SECONDS
                    return
        self._permits.put(None)

    def _wait_for_permit(self) -> bool:
        """Take a permit. Return False if none is released while the process is idle, or within 20 ms."""
        for _ in range(_MAX_WAIT_COUNT):
            cpu_seconds = time.process_time()
            try:
                self._permits.get(timeout=_WAIT_SECONDS)
            except Empty:
                if time.process_time() - cpu_seconds < _IDLE_CPU_SECONDS:
                    break
            else:
                return True
        return False
