"""Watches the running jobs of a node: it reports their progress, and abandons those that are blocked."""

import errno
import gc
import time

from gftpd.ipc.messages import ProgressReport
from gftpd.ipc.rpc_job import RpcJob
from gftpd.net.connection import StallTimeoutError

_PROGRESS_INTERVAL_SECONDS = 0.5
_STALL_MARGIN_SECONDS = 1.0
"""Lets the timeout of a silent peer expire first, so that the storage is not reported as the cause."""
_CLEANUP_TIMEOUT_SECONDS = 10.0
"""How long a failed job may be inactive before its client gets the error regardless."""
_CANCEL_TIMEOUT_SECONDS = 2.0
"""The same for a cancelled job, whose client waits for the reply to ABOR."""
_COLLECT_DELAY_SECONDS = 2.0


class JobMonitor:
    def __init__(self) -> None:
        self.jobs: dict[int, RpcJob] = {}
        """By call number. Whoever removes a job from it reports that job's outcome."""
        self._collect_time: float | None = None

    def fail_all(self, error: BaseException) -> None:
        for job in list(self.jobs.values()):
            job.record_failure(error)

    def schedule_collection(self) -> None:
        """Run the garbage collector soon. A failed job and its traceback form a cycle that holds buffers."""
        self._collect_time = self._collect_time or time.monotonic() + _COLLECT_DELAY_SECONDS

    def check_jobs(self, stall_timeout: float) -> None:
        now = time.monotonic()
        if self._collect_time and now >= self._collect_time:
            self._collect_time = None
            gc.collect()
        for job in list(self.jobs.values()):
            if job.activity_count != job.checked_activity_count:
                job.checked_activity_count, job.last_activity_time = job.activity_count, now
            job.reported_time = job.reported_time or now
            if job.send and now - job.reported_time >= _PROGRESS_INTERVAL_SECONDS:
                _report_progress(job, now)
            if on_tick := job.on_tick:
                on_tick()
            if now - job.last_activity_time > _get_inactivity_timeout(job, stall_timeout):
                self._abandon_job(job, stall_timeout)

    def _abandon_job(self, job: RpcJob, stall_timeout: float) -> None:
        """Report the failure of a job whose thread is blocked in a plugin, and cannot be stopped."""
        if self.jobs.pop(job.call, None):
            job.record_failure(StallTimeoutError(f"the storage did not answer in {stall_timeout:g} s"))
            if job.on_abandon:
                job.on_abandon(job)


def _report_progress(job: RpcJob, now: float) -> None:
    progress = job.bytes_transferred, job.expected_bytes
    if progress != (job.reported_bytes, job.reported_expected_bytes):
        (job.reported_bytes, job.reported_expected_bytes), job.reported_time = progress, now
        job.send_report(ProgressReport(*progress, job.get_peer_host() if job.get_peer_host else None))


def _get_inactivity_timeout(job: RpcJob, stall_timeout: float) -> float:
    if not job.failure:
        return stall_timeout + _STALL_MARGIN_SECONDS
    return _CANCEL_TIMEOUT_SECONDS if job.failure.errno == errno.ECANCELED else _CLEANUP_TIMEOUT_SECONDS
