"""Runs a plugin's capability probe once for all threads."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class ProbeCache(Generic[T]):
    """Holds the first successful result of a probe. A probe that raises is run again by the next caller."""

    def __init__(self) -> None:
        self._result: T | None = None
        self._lock = threading.Lock()

    def get_result(self, run_probe: Callable[[], T]) -> T:
        if self._result is None:
            with self._lock:
                if self._result is None:
                    self._result = run_probe()
        return self._result
