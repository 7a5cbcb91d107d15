"""Child jobs, and calls that run on worker threads."""

import errno
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import TypeVar

from gftpd.dsi import Failure
from gftpd.runtime.job import POLL_SECONDS, Job
from gftpd.runtime.thread_pool import submit

T = TypeVar("T")
R = TypeVar("R")


class ChildJob(Job):
    """A job that adds its progress to its parent and fails with it, but can also fail independently."""

    def __init__(self, parent: Job) -> None:
        super().__init__()
        self._parent = parent

    def add_progress(self, count: int) -> None:
        super().add_progress(count)
        self._parent.add_progress(count)

    def raise_if_failed(self) -> None:
        self._parent.raise_if_failed()
        super().raise_if_failed()


def make_cancellation_error() -> Failure:
    return Failure("interrupted", errno.ECANCELED)


def run_interruptibly(job: Job, function: Callable[[], R]) -> R:
    """Return the result of `function`. If `job` fails first, raise and leave the call running."""
    future = submit(function)
    while not wait([future], POLL_SECONDS).done:
        job.raise_if_failed()
    return future.result()


def map_concurrently(function: Callable[[T], R], items: Sequence[T], thread_count: int = 16) -> list[R]:
    """Return the result for each of `items`. After an error or Ctrl-C, no further call starts."""
    results: dict[int, R] = {}
    remaining_indexes = list(reversed(range(len(items))))

    def call_for_remaining_items() -> None:
        try:
            while remaining_indexes:
                try:
                    index = remaining_indexes.pop()
                except IndexError:
                    return
                results[index] = function(items[index])
        finally:
            remaining_indexes.clear()

    futures = [submit(call_for_remaining_items) for _ in range(min(thread_count, len(items)))]
    try:
        for future in futures:
            future.result()
    finally:
        remaining_indexes.clear()
    return [results[index] for index in range(len(items))]
