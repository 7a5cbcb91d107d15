"""Exponential backoff between retries."""

_MAX_EXPONENT = 64
"""Keeps the power within the range of a float for any `failure_count`."""


def get_backoff_seconds(failure_count: int, initial_seconds: float = 0.25, max_seconds: float = 30) -> float:
    """Return the delay after `failure_count` consecutive failures.

    It is `initial_seconds` after the first, and doubles with each further one up to `max_seconds`.
    """
    exponent = min(max(failure_count - 1, 0), _MAX_EXPONENT)
    return min(initial_seconds * 2.0**exponent, max_seconds)
