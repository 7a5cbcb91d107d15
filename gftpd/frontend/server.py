"""The front end's lifecycle: start, reload on SIGHUP, and drain on SIGTERM."""

import errno
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace
from twisted.internet import defer
from twisted.internet.defer import Deferred, DeferredLock
from twisted.internet.task import LoopingCall
from twisted.logger import LogEvent, LogLevel, formatEvent, globalLogBeginner

from gftpd.config.endpoint import Config
from gftpd.config.load import ConfigError, check_node_count, parse_endpoint_config
from gftpd.dsi import Failure
from gftpd.frontend.context import EndpointContext
from gftpd.frontend.drain import DrainController
from gftpd.frontend.event_loop import install_event_loop
from gftpd.frontend.gridftp.server import GridFTPFactory
from gftpd.frontend.https.controller import HttpsController
from gftpd.frontend.monitoring.admin_server import AdminHttpFactory
from gftpd.frontend.monitoring.export_prober import ExportProber
from gftpd.frontend.monitoring.status_collector import StatusCollector
from gftpd.frontend.monitoring.systemd import notify_reloading, notify_service_manager
from gftpd.frontend.node_requests import NodeRequestHandler
from gftpd.frontend.nodes.launcher import Launcher
from gftpd.frontend.nodes.privileged_launcher import PrivilegedLauncher
from gftpd.frontend.nodes.remote_listener import NodeListener
from gftpd.frontend.operator_socket import OperatorSocket
from gftpd.frontend.reactor_utils import AsyncCondition, reactor, run_in_background, run_in_thread
from gftpd.frontend.tcp_listener import TcpListener
from gftpd.ipc.codec import HEARTBEAT_INTERVAL_SECONDS
from gftpd.runtime.log import log, log_bug
from gftpd.runtime.memory import TRIM_INTERVAL_SECONDS, trim_memory
from gftpd.state.database import UnknownFormatError
from gftpd.wire.addresses import parse_host_and_port

_STEP_TIMEOUT_SECONDS = 5.0
"""How long startup and shutdown wait for each step that they can continue without."""
_CONFIG_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.EINVAL)


class FrontEndServer:
    def __init__(self, config: Config, config_path: str, launcher: Launcher | PrivilegedLauncher) -> None:
        self._config_path, self._launcher = config_path, launcher
        self._endpoint = EndpointContext(config, launcher)
        self._gridftp = GridFTPFactory(self._endpoint)
        self._https = HttpsController(self._endpoint)
        self._export_prober = ExportProber(self._endpoint.pool)
        request_handler, pool = NodeRequestHandler(self._endpoint), self._endpoint.pool
        pool.on_connected, pool.on_lost = request_handler.add_node, request_handler.remove_node
        self._drain = DrainController(self._endpoint.tracker, self._gridftp, self._https)
        count_sessions = self._gridftp.sessions.__len__
        self._status_collector = StatusCollector(
            self._endpoint, self._export_prober, self._drain, count_sessions
        )
        self._operator_socket = OperatorSocket(
            self._endpoint.tracker, self._drain, self._endpoint.usage, count_sessions
        )
        self._node_listener: TcpListener | None = None
        self._reload_lock = DeferredLock()
        self._stop_signal_count = 0
        self._signalled = AsyncCondition()

    def run(self, on_ready: Callable[[list[str]], None]) -> None:
        """Serve until SIGTERM or SIGINT. Call `on_ready` with the URLs once they are served."""
        globalLogBeginner.beginLoggingTo([_log_twisted], redirectStandardIO=False)  # type: ignore[list-item]
        failures: list[BaseException] = []

        async def serve_until_stopped() -> None:
            try:
                async with self._reload_lock:
                    on_ready(await self._start())
                    notify_service_manager("READY=1")
                signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGHUP})  # `main` has deferred it
                await self._signalled.wait_until(lambda: self._stop_signal_count)
                await self._drain_transfers()
            except Exception as error:
                failures.append(error)
            await self._endpoint.pool.stop()
            reactor.stop()

        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: reactor.callFromThread(self._request_stop))
        signal.signal(
            signal.SIGHUP, lambda *_: reactor.callFromThread(run_in_background, self._reload_config())
        )
        reactor.callWhenRunning(run_in_background, serve_until_stopped())
        install_event_loop()
        reactor.run(installSignalHandlers=False)
        if failures:
            raise failures[0]

    async def _start(self) -> list[str]:
        endpoint = self._endpoint
        https_urls = self._https.reserve_listener()
        LoopingCall(endpoint.pool.check_heartbeats).start(HEARTBEAT_INTERVAL_SECONDS)
        LoopingCall(run_in_thread, trim_memory).start(TRIM_INTERVAL_SECONDS, now=False)
        try:
            await Deferred.fromCoroutine(endpoint.load_state()).addTimeout(_STEP_TIMEOUT_SECONDS, reactor)
        except UnknownFormatError as error:
            if not endpoint.cluster:  # an operator can repair a shared database while downloads go on
                raise ConfigError(f"state_dir: {error}") from None
        except (Failure, defer.TimeoutError):
            pass  # only the operations that need the state store fail
        try:
            await endpoint.pool.start()
        except Failure as error:
            raise ConfigError(str(error)) from None
        await self._probe_exports()
        endpoint.usage.start()
        await endpoint.space_monitor.start()
        urls = self._open_listeners(https_urls)
        endpoint.outbox.start_delivery(_get_base_url(urls[0]))
        if endpoint.cluster:
            endpoint.cluster.describe_endpoint = partial(self._status_collector.describe_endpoint, urls)
        self._export_prober.start()
        endpoint.tape_scheduler.start()
        run_in_background(self._maintain_state_store())
        return urls

    async def _probe_exports(self) -> None:
        """Raise `ConfigError` for a misconfigured export. A store that is down does not prevent startup."""
        for error in await self._export_prober.probe_all(_STEP_TIMEOUT_SECONDS):
            if error.errno in _CONFIG_ERRNOS:
                raise ConfigError(f"{error}; check its options")

    def _open_listeners(self, https_urls: list[str]) -> list[str]:
        """Open the front end's ports and the operator socket. Return all URLs, the data protocols first."""
        endpoint, config = self._endpoint, self._endpoint.config
        urls, ports = list(https_urls), self._operator_socket.ports
        if config.nodes.listen:
            node_factory = NodeListener(endpoint.pool, endpoint.identity_mapper).factory
            self._node_listener = TcpListener("nodes.listen", config.nodes.listen, node_factory)
            ports.append(self._node_listener.address.port)
        if config.gridftp.enabled:
            self._drain.gridftp_listener = TcpListener("gridftp.listen", config.gridftp.listen, self._gridftp)
            urls.insert(0, f"gsiftp://{self._drain.gridftp_listener.address}")
        self._gridftp.start_timers()
        if config.admin:
            admin_factory = AdminHttpFactory(self._status_collector, endpoint.tracker.statistics)
            urls.append(f"http://{TcpListener('admin.listen', config.admin.listen, admin_factory).address}")
        if config.admin or endpoint.cluster:  # a heartbeat includes the endpoint's health
            self._status_collector.start()
        ports += (int(url.rpartition(":")[2]) for url in urls)
        self._operator_socket.start_listening(config.state_dir)
        return urls

    async def _maintain_state_store(self) -> None:
        """Expire upload records periodically, and when an endpoint has left the cluster.

        After a failure, check every second whether it has ended.
        """
        endpoint, cluster, next_expiry_time = self._endpoint, self._endpoint.cluster, 0.0
        while not self._stop_signal_count:
            is_expiry_due = reactor.seconds() >= next_expiry_time
            if cluster and cluster.has_lost_endpoint:
                is_expiry_due, cluster.has_lost_endpoint = True, False
            if is_expiry_due or endpoint.list_state_problems():
                with suppress(Failure):
                    await endpoint.load_state()
                    await endpoint.upload_expiry.expire_records()
                next_expiry_time = reactor.seconds() + min(endpoint.config.staging.expire_after / 4, 60)
            elif cluster:
                with suppress(Failure):
                    await endpoint.uploads.load_recent_interrupted_paths()
            await self._signalled.wait_until(
                lambda: self._stop_signal_count, min(endpoint.config.staging.expire_after / 4, 1)
            )

    async def _reload_config(self) -> None:
        async with self._reload_lock:
            if self._stop_signal_count:
                return
            notify_reloading()
            try:
                self._status_collector.reload_error = await self._apply_config_file()
            finally:
                notify_service_manager("STOPPING=1" if self._stop_signal_count else "READY=1")

    async def _apply_config_file(self) -> str | None:
        """Read and apply the configuration file. Return the error message if it is rejected."""
        try:
            requested = await run_in_thread(self._read_config)
            config = _merge_reloadable_settings(self._endpoint.config, requested)
            await run_in_thread(check_node_count, config)  # a reload does not change the nodes
            await self._endpoint.apply_config(config)
        except (ConfigError, OSError) as error:
            log("reload", result="refused", error=str(error))
            return str(error)
        unapplied = [
            key for key in Config.__struct_fields__ if getattr(config, key) != getattr(requested, key)
        ]
        log("reload", result="ok", needs_restart=unapplied or None)
        run_in_background(self._export_prober.probe_all(0))
        return None

    def _read_config(self) -> Config:
        with os.fdopen(self._launcher.open(self._config_path), "rb") as file:
            return parse_endpoint_config(file.read())

    def _request_stop(self) -> None:
        self._stop_signal_count += 1
        self._signalled.notify_all()

    async def _drain_transfers(self) -> None:
        """Wait for the running transfers, until `limits.shutdown_grace` ends or a second signal arrives."""
        transfers = self._endpoint.tracker.transfers
        log("shutdown", transfers=len(transfers))
        notify_service_manager("STOPPING=1")
        drain = self._drain
        drain.is_shutting_down = True
        if self._node_listener:
            await self._node_listener.close()
        poll_timer = LoopingCall(self._signalled.notify_all)
        poll_timer.start(0.02)
        await self._signalled.wait_until(lambda: not drain.is_in_delay or self._stop_signal_count > 1)
        run_in_background(drain.start_drain(0))
        await self._signalled.wait_until(lambda: not drain.is_listening, _STEP_TIMEOUT_SECONDS)
        self._gridftp.start_shutdown()
        await self._signalled.wait_until(
            lambda: drain.is_drained or self._stop_signal_count > 1,
            self._endpoint.config.limits.shutdown_grace,
        )
        for transfer in list(transfers):
            transfer.cancel(Failure("the server is shutting down", errno.ECANCELED))
        await self._signalled.wait_until(lambda: drain.is_drained, _STEP_TIMEOUT_SECONDS)
        self._endpoint.tape_scheduler.stop()
        self._endpoint.tracker.record_postponed_files()
        await self._endpoint.tracker.transfer_log.flush(_STEP_TIMEOUT_SECONDS)
        await self._endpoint.usage.close()
        await self._endpoint.state_worker.close(_STEP_TIMEOUT_SECONDS)
        if self._endpoint.cluster:
            await self._endpoint.cluster.leave_cluster(_STEP_TIMEOUT_SECONDS)


def _get_base_url(url: str) -> str:
    """Return the default prefix of the URLs in events: `url`, with the host name for a wildcard address."""
    scheme, _, authority = url.partition("://")
    address = parse_host_and_port(authority)
    if address.host in ("0.0.0.0", "::"):
        authority = f"{socket.gethostname()}:{address.port}"
    return f"{'davs' if scheme == 'https' else scheme}://{authority}"


def _merge_reloadable_settings(running: Config, requested: Config) -> Config:
    """Return `running` with the settings of `requested` that need no new socket, process or privilege."""
    https = running.https
    if https and requested.https:
        https = replace(requested.https, listen=https.listen)
    return replace(
        running,
        https=https,
        exports=requested.exports,
        limits=requested.limits,
        admission=requested.admission,
        transfer_log=requested.transfer_log,
        staging=requested.staging,
        scitags=requested.scitags,
        cluster=replace(running.cluster, load_balancers=requested.cluster.load_balancers),
        gridftp=replace(
            requested.gridftp,
            enabled=running.gridftp.enabled,
            listen=running.gridftp.listen,
            data_ports=running.gridftp.data_ports,
        ),
        nodes=replace(running.nodes, subjects=requested.nodes.subjects or running.nodes.subjects),
    )


def _log_twisted(event: LogEvent) -> None:
    if failure := event.get("log_failure"):
        log_bug(failure.value)
    elif event["log_level"] >= LogLevel.warn:
        log("network", error=formatEvent(event))
