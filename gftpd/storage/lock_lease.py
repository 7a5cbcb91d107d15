"""Limits the use of an exclusive path lock to the time for which its endpoint is sure to hold it."""

import threading
import time
from collections.abc import Callable

from gftpd.dsi import Failure, Unavailable
from gftpd.ipc.frontend_client import FrontEndClient
from gftpd.ipc.messages import RenewLock
from gftpd.runtime.job import Job
from gftpd.runtime.thread_pool import spawn


class LockLease:
    """The node keeps its own deadline, so it stops in time even if its front end hangs.

    Each deadline counts from the moment when the node sent its request, so no delay can extend it.
    """

    def __init__(
        self, frontend: FrontEndClient, call: int, job: Job, request_time: float, seconds: float
    ) -> None:
        """`seconds` is the lease in the response to the lock request `call`, sent at `request_time`."""
        self._frontend, self._call, self._job = frontend, call, job
        self._deadline, self._renewal_interval = request_time + seconds, seconds / 4
        self._error: Failure | None = None
        self._released = threading.Event()

    def start_enforcing(self) -> None:
        """Make the job's commits depend on the lease, and renew it until `stop_enforcing`."""
        self._job.check_lock = self.raise_if_lost
        if self._deadline - time.monotonic() < 2 * self._renewal_interval:  # the request waited for the lock
            self._renew_lease(self._job.record_activity_or_raise)
        spawn(self._renew_until_released)

    def stop_enforcing(self) -> None:
        self._job.check_lock = None
        self._released.set()

    def raise_if_lost(self) -> None:
        """Raise `Failure` if a change that starts now could reach the storage after the lock has ended."""
        if self._error is None and time.monotonic() >= self._deadline:
            self._error = Unavailable("this endpoint could not renew its path locks in cluster.database")
        if self._error:
            raise self._error

    def _renew_lease(self, on_wait: Callable[[], None]) -> None:
        request_time = time.monotonic()
        seconds = self._frontend.send_request(RenewLock(self._call), on_wait).lease_seconds
        assert seconds
        self._deadline, self._renewal_interval = request_time + seconds, seconds / 4

    def _renew_until_released(self) -> None:
        try:
            while not self._released.wait(self._renewal_interval):
                self._renew_lease(self.raise_if_lost)
        except Failure as error:
            if not self._released.is_set():
                self._error = self._error or error
