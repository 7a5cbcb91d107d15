"""Serves one front end: it dispatches the messages of the node's IPC connection, and runs its timers."""

import errno
import socket
import threading
import time
from collections.abc import Callable
from functools import partial

from gftpd.auth.x509.credentials import Credential
from gftpd.auth.x509.trust_store import TrustStore
from gftpd.dsi import Failure
from gftpd.dsi.agents import has_stub_factory
from gftpd.ipc import messages
from gftpd.ipc.codec import HEARTBEAT_INTERVAL_SECONDS, NodeEnvelope
from gftpd.ipc.errors import get_errno, to_failure
from gftpd.ipc.frontend_client import FrontEndClient
from gftpd.ipc.messages import CallError, CallResult
from gftpd.node.ipc_connection import IpcConnection, TlsIpcConnection
from gftpd.node.job_monitor import JobMonitor
from gftpd.node.session import NodeSession
from gftpd.runtime.log import log_bug
from gftpd.runtime.plugin_log import capture_plugin_log
from gftpd.runtime.thread_pool import spawn
from gftpd.state.lock_table import LockTable
from gftpd.storage.context import StorageContext
from gftpd.storage.space import count_used_bytes, find_storage_space
from gftpd.webdav.context import HttpsContext
from gftpd.webdav.server import HttpsServer
from gftpd.webdav.transfer_reporter import TransferReporter

_TICK_SECONDS = 0.1
_SHUTDOWN_TIMEOUT_SECONDS = 3.0
_IDLE_CHANNEL_SECONDS = 2.0
"""How long a draining node waits for the next file of a session that has a data channel."""


class NodeService:
    def __init__(
        self,
        connection: IpcConnection,
        trust_store: TrustStore,
        state_dir: str,
        https_listen: str | None = None,
        get_credential: Callable[[], Credential] | None = None,
    ) -> None:
        capture_plugin_log()
        self.has_served = False
        self._connection, self._trust_store = connection, trust_store
        self._frontend = FrontEndClient(connection.send)
        self._storage = StorageContext(self._frontend, state_dir, isinstance(connection, TlsIpcConnection))
        self._monitor = JobMonitor()
        self._reporter = TransferReporter(self._frontend, self._monitor.jobs, connection.send_batch)
        self._https_context = HttpsContext(self._storage, self._reporter, trust_store)
        self._https = HttpsServer(self._https_context, https_listen, get_credential)
        self._sessions: dict[int, NodeSession] = {}
        self._busy_sessions: set[NodeSession] = set()
        self._last_started_call = 0
        self._stopped = threading.Event()

    def serve_front_end(self, stop_requested: threading.Event) -> None:
        """Serve until the connection ends. Once `stop_requested` is set, end it when the node is idle."""
        spawn(self._run_timer_loop, stop_requested)
        try:
            while envelopes := self._connection.receive_envelopes():
                for envelope in envelopes:
                    self._dispatch_message(envelope)
        finally:
            self._stopped.set()
            self._storage.audit_log.stop_reporting()
            self._https.close()
            self._connection.shut_down_socket()
            self._shut_down()

    def _dispatch_message(self, envelope: NodeEnvelope) -> None:
        session_number, call, message = envelope
        match message:
            case messages.FrontEndResponse():
                self._frontend.deliver_response(call, message)
            case messages.UpdateInterruptedPaths(added, removed):
                self._frontend.interrupted_paths.update(added)
                self._frontend.interrupted_paths.difference_update(removed)
            case messages.UsageTotals():
                self._storage.usage.apply_totals(message)
            case messages.AttachLockTable() if descriptor := self._connection.take_passed_descriptor():
                self._frontend.lock_table = LockTable(descriptor)
            case messages.SetFullOutboxes(export_paths):
                self._frontend.full_outboxes = export_paths
            case messages.SetTokenRules():
                self._https_context.token_rules = message
            case messages.OpenSession():
                self.has_served = True
                self._sessions[session_number] = NodeSession(
                    self._storage, message, self._trust_store, self._monitor, self._busy_sessions
                )
            case _ if session_number:
                self._dispatch_to_session(self._sessions[session_number], envelope)
            case _ if isinstance(message, messages.CallControl):
                if job := self._monitor.jobs.get(call):
                    job.apply_control(message)
            case _ if isinstance(message, messages.AdminRequest):
                self._start_thread(call, partial(self._handle_admin_request, call, message))

    def _dispatch_to_session(self, session: NodeSession, envelope: NodeEnvelope) -> None:
        session_number, call, message = envelope
        if isinstance(message, messages.CallControl):
            session.apply_control(call, message)
        elif isinstance(message, messages.AttachSocket):
            # Without a descriptor or a thread, the socket closes, and the front end fails its calls.
            if (descriptor := self._connection.take_passed_descriptor()) is not None:
                connection = IpcConnection(socket.socket(fileno=descriptor))
                self._start_thread(0, partial(session.serve_connection, connection))
        elif isinstance(message, messages.CloseSession):
            self._sessions.pop(session_number).close()
        else:
            try:
                session.enqueue_request(self._connection, envelope)
            except RuntimeError as error:
                self._connection.send(call, CallError(errno.EAGAIN, str(error)))

    def _start_thread(self, call: int, function: Callable[[], None]) -> None:
        try:
            spawn(function)
        except RuntimeError as error:
            self._connection.send(call, CallError(errno.EAGAIN, str(error)))

    def _handle_admin_request(self, call: int, request: messages.AdminRequest) -> None:
        outcome: messages.Outcome
        try:
            outcome = self._run_admin_request(request)
        except BaseException as error:
            failure = to_failure(error)
            outcome = CallError(get_errno(failure), str(failure))
        self._connection.send(call, outcome)

    def _run_admin_request(self, request: messages.AdminRequest) -> CallResult:
        backends = self._storage.backends
        match request:
            case messages.StartHttps():
                self._https.open(request)
            case messages.WaitForHttpsDrain():
                self._https.wait_until_drained()
            case messages.ProbeExport(path):
                return CallResult(text=backends.probe_export(path) or "")
            case messages.CheckWritable(path):
                if backend := backends.by_path.get(path):
                    backend.check_writable(path, has_stub_factory())
            case messages.CollectUsage():
                self._storage.usage.send_report()
            case messages.GetStorageSpace(path):
                return CallResult(space=find_storage_space(backends, path))
            case messages.CountUsedBytes(path):
                return CallResult(space=count_used_bytes(backends, path))
            case messages.GetExportFingerprints():
                return CallResult(lines=tuple(backends.list_fingerprints()))
            case messages.Configure():
                self._apply_config(request)
        return CallResult()

    def _apply_config(self, request: messages.Configure) -> None:
        if request.per_user != has_stub_factory():
            raise Failure(
                'security.run_as: "$USER" must be set on the front end and on every node, or on none'
            )
        self._storage.backends.replace_exports(
            request.exports, request.storage_ids, request.is_dry_run, request.has_other_hosts
        )
        if not request.is_dry_run:
            self._storage.apply_limits(request.limits, request.staging)
            self._storage.configure_fireflies(request.scitags)
            self._storage.backends.start_background_tasks()

    def _run_timer_loop(self, stop_requested: threading.Event) -> None:
        heartbeat_time = busy_time = 0.0
        exit_deadline: float | None = None
        while not self._stopped.wait(_TICK_SECONDS):
            now = time.monotonic()
            self._run_periodic_tasks()
            if now >= heartbeat_time:
                heartbeat_time = now + HEARTBEAT_INTERVAL_SECONDS
                self._connection.send(0, messages.Heartbeat())
            if self._monitor.jobs or exit_deadline is None or self._has_new_requests():
                busy_time = now
            if exit_deadline is None and stop_requested.is_set():
                exit_deadline = now + self._storage.limits.shutdown_grace
                self._https.close()
                self._connection.send(0, messages.Draining())
            elif exit_deadline is not None and (now > exit_deadline or self._is_idle(now - busy_time)):
                self._run_periodic_tasks()
                self._connection.shut_down_socket()

    def _run_periodic_tasks(self) -> None:
        try:
            self._monitor.check_jobs(self._storage.limits.stall_timeout)
            self._reporter.send_reports()
            self._storage.usage.send_report()
            self._storage.audit_log.send_reports()
            for session in list(self._busy_sessions):
                session.flush_output()
        except Exception as error:  # the heartbeat must continue
            log_bug(error)

    def _has_new_requests(self) -> bool:
        """Return True if a session has started a request since the previous call."""
        last_call = max((session.last_started_call for session in list(self._sessions.values())), default=0)
        previous_call, self._last_started_call = self._last_started_call, last_call
        return last_call > previous_call

    def _is_idle(self, idle_seconds: float) -> bool:
        has_channels = any(session.transfers.channel for session in list(self._sessions.values()))
        return not self._monitor.jobs and (idle_seconds > _IDLE_CHANNEL_SECONDS or not has_channels)

    def _shut_down(self) -> None:
        for session in self._sessions.values():
            session.close()
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
        while self._monitor.jobs and time.monotonic() < deadline:
            self._monitor.fail_all(Failure("the front end is gone", errno.ECANCELED))
            time.sleep(0.01)
        self._storage.backends.replace_exports((), {})
