"""A running operation: its progress, its rate limit, and the first cause of its failure."""

import errno
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

from gftpd.dsi import Cancellation, Failure
from gftpd.ipc.errors import to_failure
from gftpd.runtime.thread_pool import submit

POLL_SECONDS = 0.2
"""The interval at which a blocking wait checks whether its job has failed."""
_BURST_SECONDS = 0.05


class Job:
    """A running operation. Its defaults are class attributes, since one is created for every request."""

    bytes_transferred = 0
    activity_count = 0
    """Incremented on any activity. The job monitor uses it to detect a blocked job."""
    failure: Failure | None = None
    bytes_per_second: float | None = None
    """The rate limit. While it is 0, `add_progress` blocks."""
    expected_bytes: int | None = None
    """The final `bytes_transferred`, for the status page. Set once the file is open, unless it is small."""
    get_peer_host: Callable[[], str | None] | None = None
    on_progress: Callable[[], None] | None = None
    """Called by `add_progress`, on the thread that transferred the bytes."""
    drain_seconds = 0.0
    """How long `add_progress` accepts already received blocks after the peer has disconnected."""
    cancellation: Cancellation | None = None
    """None until a plugin asks for the signal."""
    is_failure_audited = False
    """True once an `audit` record names a failed step, so that the request needs no further one."""
    check_lock: Callable[[], None] | None = None
    """Set while the job holds an exclusive path lock in a cluster. It raises if the lock may have ended."""
    _drain_deadline = 0.0
    _rate_limit_deadline = 0.0

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._workers: list[Future[None]] = []

    def add_progress(self, byte_count: int) -> None:
        """Count `byte_count` bytes and apply the rate limit. Raise if the job has failed."""
        with self._lock:
            self.bytes_transferred += byte_count
        if self.failure:
            if time.monotonic() < self._drain_deadline:
                return
            raise self.failure
        self.activity_count += 1
        if self.bytes_per_second is not None and byte_count:
            self._apply_rate_limit(byte_count)
        if self.on_progress:
            self.on_progress()

    def record_activity(self) -> None:
        """Record that the job is not blocked, even if it has failed."""
        self.activity_count += 1

    def record_activity_or_raise(self) -> None:
        self.activity_count += 1
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        if self.failure:
            raise self.failure

    def check_commit_allowed(self) -> None:
        """Raise if the job has failed or has lost its path lock. Call it directly before each change."""
        if self.failure:
            raise self.failure
        if self.check_lock:
            try:
                self.check_lock()
            except Failure as error:
                raise self.record_failure(error) from None

    def record_failure(self, error: BaseException) -> Failure:
        """Record `error` as the job's failure unless it has one, and return the recorded failure."""
        with self._lock:
            if not self.failure:
                failure = to_failure(error)
                if failure.errno in (errno.ECANCELED, errno.ECONNABORTED):
                    self._drain_deadline = time.monotonic() + self.drain_seconds
                self.failure = failure
                if self.cancellation:
                    self.cancellation.cancel(failure)
            return self.failure

    def get_cancellation(self) -> Cancellation:
        """Return the signal that is set when the job fails."""
        with self._lock:
            if self.cancellation is None:
                self.cancellation = Cancellation()
                if self.failure:
                    self.cancellation.cancel(self.failure)
            return self.cancellation

    def notify_before_wait(self) -> None:
        """Do nothing. A subclass sends the preliminary reply here, which the peer may be waiting for."""

    def start_worker(self, function: Callable[[], None]) -> None:
        """Run `function` in a worker thread. An exception in it fails the job."""

        def run_and_record_error() -> None:
            try:
                function()
            except BaseException as error:
                self.record_failure(error)

        self._workers.append(submit(run_and_record_error))

    def run_and_join_workers(self, function: Callable[[], None]) -> None:
        """Run `function`, wait for all threads from `start_worker`, and raise if the job has failed."""
        try:
            function()
        except BaseException as error:
            self.record_failure(error)
        while self._workers:
            wait([self._workers.pop()])
        self.raise_if_failed()

    def _apply_rate_limit(self, byte_count: int) -> None:
        while (rate := self.bytes_per_second) == 0:
            self.notify_before_wait()
            time.sleep(_BURST_SECONDS)
            self.record_activity_or_raise()
        if rate is None:
            return
        with self._lock:
            start = max(self._rate_limit_deadline, time.monotonic() - _BURST_SECONDS)
            self._rate_limit_deadline = deadline = start + byte_count / rate
        while (delay := deadline - time.monotonic()) > 0:
            time.sleep(min(delay, _BURST_SECONDS))
            self.record_activity_or_raise()
            if self.bytes_per_second != rate:  # the delay was computed for the previous rate
                self._rate_limit_deadline = 0.0
                return
