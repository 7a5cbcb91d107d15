"""A session on a node: it runs the requests of one client in order, on the thread that reads them."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from gftpd.auth.x509.trust_store import TrustStore
from gftpd.dsi.cancellation import thread_state
from gftpd.ipc.codec import FrontEndEnvelope, IpcProtocolError, NodeEnvelope
from gftpd.ipc.messages import CallControl, CallResult, OpenSession, Outcome, ToFrontEnd
from gftpd.ipc.rpc_job import RpcJob
from gftpd.node.ipc_connection import IpcConnection
from gftpd.node.job_monitor import JobMonitor
from gftpd.node.queries import run_query
from gftpd.node.transfers import TransferRunner
from gftpd.runtime.thread_pool import spawn, spawn_for_job
from gftpd.storage.context import StorageContext
from gftpd.storage.session import StorageSession

_MAX_BATCHED_RESULTS = 8


class NodeSession:
    def __init__(
        self,
        context: StorageContext,
        client: OpenSession,
        trust_store: TrustStore,
        monitor: JobMonitor,
        busy_sessions: set["NodeSession"],
    ) -> None:
        """The session is in `busy_sessions` while a thread serves it."""
        self._storage = StorageSession(context, client.identity, "gridftp", client.client_host)
        self._monitor, self._busy_sessions = monitor, busy_sessions
        self._connection: IpcConnection
        self._output: list[FrontEndEnvelope] = []
        self._output_lock = threading.Lock()
        self.transfers = TransferRunner(self._storage, trust_store, self._output.append)
        self._queue: deque[NodeEnvelope] | None = None
        """The requests that arrived on the node's own connection. None unless a thread is running them."""
        self._early_controls: dict[int, list[CallControl]] = {}
        """Messages for calls that have not started, since they do not travel with the requests."""
        self.last_started_call = 0
        self._thread_count = 0
        self._is_closed = False
        self._lock = threading.Lock()

    def serve_connection(self, connection: IpcConnection) -> None:
        """Run the requests that arrive on the session's own `connection`, until the front end closes it."""
        self._add_thread()
        try:
            with connection, suppress(OSError, IpcProtocolError):
                while envelopes := connection.receive_envelopes():
                    self._connection = connection
                    self._run_requests(envelopes)
        finally:
            self._remove_thread()

    def enqueue_request(self, connection: IpcConnection, envelope: NodeEnvelope) -> None:
        """Run a request that arrived on the node's `connection` on another thread."""
        with self._lock:
            self._connection = connection
            if self._queue is None:
                spawn(self._run_queued_requests)
                self._queue = deque()
            self._queue.append(envelope)

    def apply_control(self, call: int, message: CallControl) -> None:
        with self._lock:
            if call > self.last_started_call:
                self._early_controls.setdefault(call, []).append(message)
            elif job := self._monitor.jobs.get(call):
                job.apply_control(message)

    def flush_output(self) -> None:
        with self._output_lock:
            if batch := self._output[:]:
                del self._output[: len(batch)]
                self._connection.send_batch(batch)

    def close(self) -> None:
        """Start no further request, and release the session's resources once its threads have ended."""
        self._add_thread()
        self._is_closed = True
        spawn(self._remove_thread)

    def _run_queued_requests(self) -> None:
        while True:
            with self._lock:
                envelopes, self._queue = self._queue, deque() if self._queue else None
            if not envelopes:
                return
            self._add_thread()
            try:
                self._run_requests(envelopes)
            finally:
                self._remove_thread()

    def _run_requests(self, envelopes: Sequence[NodeEnvelope]) -> None:
        """Run `envelopes` in order. Their results share system calls, unless a request has to wait."""
        try:
            for _, call, request in envelopes:
                if self._is_closed:
                    return
                job = self._start_job(call)
                try:
                    handler = self.transfers.handlers.get(type(request))
                    result = handler(request, job) if handler else run_query(self._storage, request, job)
                except BaseException as error:  # a plugin's SystemExit fails only its own job
                    self._end_job(job, job.describe_error(error))
                    continue
                if isinstance(result, CallResult):
                    self._end_job(job, result)
                else:
                    self._finish_in_background(job, result)
        finally:
            self.flush_output()

    def _start_job(self, call: int) -> RpcJob:
        job = thread_state.job = RpcJob(call, self._send)
        job.on_abandon = self._abandon_session
        with self._lock:
            self._monitor.jobs[call], self.last_started_call = job, call
            if self._early_controls:
                for message in self._early_controls.pop(call, ()):
                    job.apply_control(message)
        return job

    def _finish_in_background(self, job: RpcJob, last_step: Callable[[], CallResult]) -> None:
        def run_last_step() -> None:
            try:
                self._end_job(job, last_step())
            except BaseException as error:
                self._end_job(job, job.describe_error(error))
            self.flush_output()
            self._remove_thread()

        job.on_abandon = partial(self._report_abandoned, is_session_lost=False)
        self._add_thread()
        try:
            spawn_for_job(run_last_step)
        except RuntimeError:  # no thread could be started
            run_last_step()

    def _end_job(self, job: RpcJob, outcome: Outcome) -> None:
        job.send = None
        if self._monitor.jobs.pop(job.call, None):
            self._output.append((job.call, outcome))
            if len(self._output) >= _MAX_BATCHED_RESULTS:
                self.flush_output()
        if job.failure and job.bytes_transferred:
            self._monitor.schedule_collection()

    def _abandon_session(self, job: RpcJob) -> None:
        self.transfers.force_close_channel()
        self._report_abandoned(job, is_session_lost=True)

    def _report_abandoned(self, job: RpcJob, is_session_lost: bool) -> None:
        assert job.failure
        job.send = None
        self._is_closed |= is_session_lost
        self._send(job.call, job.describe_error(job.failure, is_session_lost))

    def _send(self, call: int, message: ToFrontEnd) -> None:
        self._output.append((call, message))
        self.flush_output()

    def _add_thread(self) -> None:
        with self._lock:
            self._thread_count += 1
            self._busy_sessions.add(self)

    def _remove_thread(self) -> None:
        with self._lock:
            self._thread_count -= 1
            if self._thread_count:
                return
            self._busy_sessions.discard(self)
        if self._is_closed:
            self.transfers.close_channel()
            self._storage.close()
