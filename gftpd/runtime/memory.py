"""Memory settings for long-running processes: garbage collection, and returning memory to the system."""

import ctypes
import gc

TRIM_INTERVAL_SECONDS = 5.0
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def tune_garbage_collector() -> None:
    """Make collections rarer and cheaper. Call it after the imports."""
    gc.freeze()  # modules and classes never become garbage
    gc.set_threshold(5000)


def trim_memory() -> None:
    """Return freed heap memory to the system, which glibc seldom does after a peak in load."""
    if _malloc_trim:
        _malloc_trim(0)
