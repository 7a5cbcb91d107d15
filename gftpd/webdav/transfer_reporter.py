"""Registers HTTPS jobs with the node's job monitor, and reports their transfers to the front end."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import groupby
from operator import itemgetter

from gftpd.dsi.cancellation import thread_state
from gftpd.ipc.codec import FrontEndEnvelope
from gftpd.ipc.frontend_client import FrontEndClient
from gftpd.ipc.messages import (
    BeginTransfer,
    CallResult,
    LoginFailed,
    Outcome,
    SmallTransfersEnded,
    TransferEnded,
    TransferInfo,
    TransferredFile,
)
from gftpd.ipc.rpc_job import RpcJob
from gftpd.runtime.formatting import escape_unprintable

DescribeTransfer = Callable[[], TransferInfo]
"""Called only when the front end needs the description, which for a short transfer is after its response."""
RunningTransfer = tuple[DescribeTransfer, float, Callable[[], None]]
"""A transfer with its monotonic start time and its check for a disconnect."""


class NotATransferError(Exception):
    """Raised by work that leaves its path to another handler, so that nothing is logged or counted."""


class TransferReporter:
    """A short transfer costs no IPC of its own: its report shares a periodic batch."""

    def __init__(
        self,
        frontend: FrontEndClient,
        monitored_jobs: dict[int, RpcJob],
        send_batch: Callable[[Sequence[FrontEndEnvelope]], None],
    ) -> None:
        self.needs_admission = False
        self._frontend, self._monitored_jobs, self._send_batch = frontend, monitored_jobs, send_batch
        self._transfers: dict[RpcJob, RunningTransfer] = {}
        self._small_transfers: list[tuple[TransferInfo, TransferredFile]] = []
        self._reports: deque[FrontEndEnvelope] = deque()
        self._lock = threading.Lock()

    def create_job(self, on_abandon: Callable[[RpcJob], None]) -> RpcJob:
        """Return a job. `on_abandon` answers the client if the job's thread blocks in a plugin."""
        job = RpcJob(self._frontend.allocate_call(), None)
        job.on_abandon = on_abandon
        return job

    def start_job(self, job: RpcJob) -> None:
        """Make `job` that of the calling thread, and monitor it until `end_job`."""
        thread_state.job = self._monitored_jobs[job.call] = job

    def start_small_transfer(self, job: RpcJob, transfer: RunningTransfer) -> None:
        """Monitor `job`, which the calling thread reuses, until `end_small_transfer`."""
        job.activity_count += 1
        self._monitored_jobs[job.call], self._transfers[job] = job, transfer

    def end_small_transfer(self, job: RpcJob, info: TransferInfo, file: TransferredFile) -> None:
        """Report the success of `job`, whose transfer differs from `info` only by its `file`."""
        self._monitored_jobs.pop(job.call, None)
        with self._lock:
            if not job.send:
                if self._transfers.pop(job, None):
                    self._small_transfers.append((info, file))
                return
        self.report_end(job, CallResult(file[1], file[2]))

    def end_job(self, job: RpcJob) -> None:
        self._monitored_jobs.pop(job.call, None)

    def run_transfer(
        self,
        job: RpcJob,
        describe: DescribeTransfer,
        work: Callable[[], str | None],
        check_client: Callable[[], None],
    ) -> None:
        """Wait for admission, call `work`, and report the outcome. `work` may return an Adler-32."""
        job.bytes_transferred = job.reported_bytes = 0
        job.bytes_per_second = None  # the COPY of a directory uses one job for all its files
        self._transfers[job] = describe, time.monotonic(), check_client
        try:
            if self.needs_admission and (info := describe()).export_path:
                self._wait_for_admission(job, info, check_client)
            adler32 = work()
        except NotATransferError:
            self.report_end(job, None)
            raise
        except BaseException as error:
            self.report_end(job, job.describe_error(error))
            raise job.record_failure(error) from None
        self.report_end(job, CallResult(job.bytes_transferred, adler32))

    def report_login_failure(self, client_host: str, reason: object, used_cas: dict[str, bool]) -> None:
        with self._lock:
            self._reports.append((0, LoginFailed(client_host, escape_unprintable(str(reason)), used_cas)))

    def send_reports(self) -> None:
        """Register the transfers that are still running, and send the reports of those that have ended."""
        for job, (_, _, check_client) in list(self._transfers.items()):
            if job.cancellation and not job.failure:  # a plugin may be waiting, so nothing reads the socket
                _cancel_if_disconnected(job, check_client)
            if job.failure and job.call not in self._monitored_jobs:  # it was abandoned
                self.report_end(job, job.describe_error(job.failure))
        with self._lock:
            unregistered = [
                (job, describe()) for job, (describe, _, _) in list(self._transfers.items()) if not job.send
            ]
            if not self.needs_admission:
                self._reports += ((job.call, BeginTransfer(info, False)) for job, info in unregistered)
            self._flush_reports()
            if not self.needs_admission:
                for job, _ in unregistered:
                    job.send = self._frontend.send

    def has_running_requests(self) -> bool:
        return any(call < 0 for call in list(self._monitored_jobs))

    def _wait_for_admission(self, job: RpcJob, info: TransferInfo, check_client: Callable[[], None]) -> None:
        def on_wait() -> None:
            job.record_activity_or_raise()
            check_client()

        job.send = self._frontend.send
        self._frontend.send_request(BeginTransfer(info, True), on_wait, call=job.call)

    def report_end(self, job: RpcJob, outcome: Outcome | None) -> None:
        """Report the `outcome` of a running transfer. With None, it is neither logged nor counted."""
        with self._lock:
            if (transfer := self._transfers.pop(job, None)) and (outcome or job.send):
                describe, start_time, _ = transfer
                call = job.call if job.send else 0
                self._reports.append(
                    (call, TransferEnded(describe(), time.monotonic() - start_time, outcome))
                )
                if job.send:  # it holds a slot
                    job.send = None
                    self._flush_reports()

    def _flush_reports(self) -> None:
        for info, transfers in groupby(self._small_transfers, itemgetter(0)):
            self._reports.append((0, SmallTransfersEnded(info, list(map(itemgetter(1), transfers)))))
        self._small_transfers.clear()
        if self._reports:
            reports, self._reports = list(self._reports), deque()
            self._send_batch(reports)


def _cancel_if_disconnected(job: RpcJob, check_client: Callable[[], None]) -> None:
    try:
        check_client()
    except OSError as error:
        job.record_failure(error)
    except ValueError:
        pass  # the request has just ended, and its socket is closed
