"""Runs the health checks that block, each on its own schedule, and keeps their latest findings."""

import errno
from collections.abc import Awaitable, Callable, Hashable, Iterator
from functools import partial

from twisted.internet.task import LoopingCall

from gftpd.config.exports import Export
from gftpd.dsi import Failure
from gftpd.frontend.context import EndpointContext
from gftpd.frontend.monitoring.findings import Finding, Severity
from gftpd.frontend.monitoring.security_checks import check_issuer, check_security
from gftpd.frontend.nodes.connection import NodeConnection
from gftpd.frontend.reactor_utils import reactor, run_in_background, run_in_thread
from gftpd.ipc.messages import CheckWritable

_TICK_SECONDS = 1.0
_LOCAL_INTERVAL_SECONDS = 2.0
_ISSUER_INTERVAL_SECONDS = 60.0
_STORE_INTERVAL_SECONDS = 300.0
"""The interval of the write check on a remote store, which may charge for each request."""
_RETRY_INTERVAL_SECONDS = 10.0
_SECURITY_TIMEOUT_SECONDS = 30.0

_Check = Callable[[], Awaitable[Finding | None]]


class HealthMonitor:
    def __init__(self, endpoint: EndpointContext) -> None:
        self._endpoint = endpoint
        self._next_times: dict[Hashable, float] = {}
        self._running: set[Hashable] = set()
        self._findings: dict[Hashable, Finding | None] = {}
        self._config = endpoint.config

    def start(self) -> None:
        """Check the security files now, since the first /healthz must not be a false `ok`."""
        self.security = check_security(self._endpoint.identity_mapper, self._endpoint.config)
        self._security_time = reactor.seconds()
        LoopingCall(self._start_scheduled_checks).start(_TICK_SECONDS)

    def list_findings(self) -> Iterator[Finding]:
        yield from self.security.findings
        if reactor.seconds() - self._security_time > _SECURITY_TIMEOUT_SECONDS:
            message = f"reading the files of [security] has not succeeded for {_SECURITY_TIMEOUT_SECONDS:g} s"
            yield Finding(Severity.OUTAGE, "security", message)
        yield from dict.fromkeys(filter(None, self._findings.values()))

    def _list_checks(self) -> Iterator[tuple[Hashable, float, _Check]]:
        """Yield the key, the interval and the function of each check that the configuration needs."""
        config, pool = self._endpoint.config, self._endpoint.pool
        yield "security", _LOCAL_INTERVAL_SECONDS, self._check_security
        for issuer in config.https.issuers if config.https else ():
            check = partial(run_in_thread, check_issuer, issuer.url, config.security.ca_dir)
            yield issuer.url, _ISSUER_INTERVAL_SECONDS, check
        for host, node in {node.data_host: node for node in pool.ready}.items():
            for export in config.exports:
                if export.write:
                    is_local = pool.has_storage_id(node, export)
                    interval = _LOCAL_INTERVAL_SECONDS if is_local else _STORE_INTERVAL_SECONDS
                    yield (host, export.path), interval, partial(_check_writable, node, export)

    def _start_scheduled_checks(self) -> None:
        checks, now = list(self._list_checks()), reactor.seconds()
        if self._config is not self._endpoint.config:  # a reload repeats every check
            self._config, self._next_times = self._endpoint.config, {}
        self._findings = {key: self._findings.get(key) for key, _, _ in checks}
        for key, interval, check in checks:
            if key not in self._running and now >= self._next_times.get(key, now):
                run_in_background(self._run_check(key, interval, check))

    async def _run_check(self, key: Hashable, interval: float, check: _Check) -> None:
        next_times, finding = self._next_times, None
        self._running.add(key)
        try:
            finding = self._findings[key] = await check()
        finally:
            self._running.remove(key)
            next_times[key] = reactor.seconds() + (
                min(interval, _RETRY_INTERVAL_SECONDS) if finding else interval
            )

    async def _check_security(self) -> None:
        self.security = await run_in_thread(
            check_security, self._endpoint.identity_mapper, self._endpoint.config
        )
        self._security_time = reactor.seconds()


async def _check_writable(node: NodeConnection, export: Export) -> Finding | None:
    try:
        await node.run_request(CheckWritable(export.path))
    except Failure as error:
        if error.errno != errno.EAGAIN:  # the node was lost, or could not start a thread
            return Finding(Severity.PROBLEM, "export_write", str(error))
    return None
