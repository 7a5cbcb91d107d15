"""Collects the status and the health of the endpoint for the admin pages."""

import socket
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator

from twisted.internet.task import LoopingCall

from gftpd import __version__
from gftpd.dsi import Direction
from gftpd.frontend.context import EndpointContext
from gftpd.frontend.drain import DrainController
from gftpd.frontend.monitoring.export_prober import ExportProber
from gftpd.frontend.monitoring.findings import Finding, Severity
from gftpd.frontend.monitoring.health_monitor import HealthMonitor
from gftpd.frontend.monitoring.status import (
    ClusterEndpoint,
    ExportStatus,
    Health,
    NodeStatus,
    OutboxStatus,
    Status,
    ThroughputSample,
    Traffic,
    TransferStatus,
)
from gftpd.frontend.nodes.connection import NodeConnection
from gftpd.frontend.reactor_utils import reactor
from gftpd.frontend.transfer import Transfer
from gftpd.runtime.formatting import escape_unprintable
from gftpd.state.cluster_tables import EndpointRecord

_SAMPLE_SECONDS = 2.0
_MAX_SAMPLES = 300
_MAX_LISTED_TRANSFERS = 100
_PORT_PROBLEM_SECONDS = 300.0
_SEVERITIES = list(Severity)


class StatusCollector:
    def __init__(
        self,
        endpoint: EndpointContext,
        export_prober: ExportProber,
        drain: DrainController,
        count_sessions: Callable[[], int],
    ) -> None:
        self._export_prober, self._drain = export_prober, drain
        self.reload_error: str | None = None
        self._endpoint, self._count_sessions = endpoint, count_sessions
        self._start_time = self._sample_time = time.time()
        self._totals = dict.fromkeys(Direction, 0)
        self._samples: deque[ThroughputSample] = deque(maxlen=_MAX_SAMPLES)
        self._health_monitor = HealthMonitor(endpoint)

    def start(self) -> None:
        LoopingCall(self._sample_throughput).start(_SAMPLE_SECONDS, now=False)
        self._health_monitor.start()

    def get_status(self) -> Status:
        endpoint, now = self._endpoint, time.time()
        endpoint.tracker.record_postponed_files()
        transfers = sorted(endpoint.tracker.transfers, key=lambda transfer: transfer.info.start_time)
        listed = [transfer for transfer in transfers if not transfer.is_waiting][:_MAX_LISTED_TRANSFERS]
        listed += [transfer for transfer in transfers if transfer.is_waiting][:_MAX_LISTED_TRANSFERS]
        findings = [
            Finding(severity, check, escape_unprintable(message))
            for severity, check, message in sorted(
                self._list_findings(), key=lambda item: _SEVERITIES.index(item.severity)
            )
        ]
        problems = [finding.message for finding in findings if finding.severity is not Severity.WARNING]
        security, statistics = self._health_monitor.security, endpoint.tracker.statistics
        return Status(
            host=socket.gethostname(),
            version=__version__,
            time=now,
            started=self._start_time,
            health=_get_health(findings),
            problems=problems,
            warnings=[finding.message for finding in findings if finding.severity is Severity.WARNING],
            checks={
                check: Counter(finding.severity for finding in findings if finding.check == check)
                for check in dict.fromkeys(finding.check for finding in findings)
            },
            sessions=self._count_sessions(),
            certificate_expiry=security.certificate_expiry,
            crl_expiry=security.crl_expiry,
            usable_ca_count=security.usable_ca_count,
            nodes=[
                self._describe_node(node)
                for node in sorted(endpoint.pool.connected, key=lambda node: node.name)
            ],
            exports=self._describe_exports(),
            transfers=[_describe_transfer(transfer, now) for transfer in listed],
            omitted_transfer_count=len(transfers) - len(listed),
            failures=list(statistics.recent_failures),
            rejections=list(statistics.recent_rejections),
            login_failures=list(statistics.recent_login_failures),
            login_failure_counts=statistics.login_failure_counts,
            throughput=list(self._samples),
            cluster=self._describe_cluster(),
        )

    def describe_endpoint(self, urls: list[str]) -> EndpointRecord:
        """Return what the other endpoints of the cluster show of this one."""
        return EndpointRecord(
            self._endpoint.config.cluster.lease_timeout,
            socket.gethostname(),
            __version__,
            tuple(urls),
            _get_health(self._list_findings()).value,
            len(self._endpoint.tracker.transfers),
        )

    def _describe_cluster(self) -> list[ClusterEndpoint]:
        cluster, own_id = self._endpoint.cluster, self._endpoint.state_worker.endpoint_id
        endpoints = [
            ClusterEndpoint(
                record.host,
                record.urls,
                record.version,
                record.health,
                record.transfers,
                reactor.seconds() - first_seen_time,
                endpoint_id == own_id,
            )
            for endpoint_id, (_, record, first_seen_time) in (cluster.endpoints.items() if cluster else ())
        ]
        return sorted(endpoints, key=lambda endpoint: (endpoint.host, endpoint.urls))

    def _list_findings(self) -> Iterator[Finding]:
        for check, message in self._find_outages():
            yield Finding(Severity.OUTAGE, check, message)
        for check, message in self._find_degradations():
            yield Finding(Severity.PROBLEM, check, message)
        yield from self._health_monitor.list_findings()

    def _find_outages(self) -> Iterator[tuple[str, str]]:
        """Yield the check and the message of each outage."""
        for message in self._drain.list_outages():
            yield "drain", message
        if not self._endpoint.pool.ready:
            yield "nodes", "no data node is ready"
        elif self._export_prober.is_every_probe_failing():
            yield "export", "no export's storage is reachable"

    def _find_degradations(self) -> Iterator[tuple[str, str]]:
        endpoint, pool = self._endpoint, self._endpoint.pool
        local_count = sum(node.data_host is None for node in pool.ready)
        if local_count < endpoint.config.nodes.local:
            cause = f": {pool.start_error}" if pool.start_error else ""
            yield "nodes", f"{local_count} of {endpoint.config.nodes.local} local nodes are ready{cause}"
        if pool.port_failure_time and reactor.seconds() - pool.port_failure_time < _PORT_PROBLEM_SECONDS:
            yield "port", "gridftp.data_ports: no data port was free for the last passive channel"
        if self.reload_error:
            yield "reload", f"the last reload was refused: {self.reload_error}"
        if error := endpoint.tracker.transfer_log.error:
            yield "transfer_log", f"transfer_log: {error}"
        yield from (("usage", problem) for problem in endpoint.space_monitor.find_problems())
        for message in endpoint.list_state_problems():
            yield "state_store", message
        for export in endpoint.config.exports:
            if problem := self._export_prober.get_problem(export):
                yield "export", problem
            queue = endpoint.outbox.queues[export.path]
            if queue.error:
                yield "events", f"export {export.path}: events are not being delivered: {queue.error}"
            if export.events and queue.pending_count >= export.events.max_pending:
                yield "events", f"export {export.path}: its outbox is full, so uploads are refused"

    def _describe_node(self, node: NodeConnection) -> NodeStatus:
        unready = "draining" if node.is_draining else "starting"
        state = "ready" if node in self._endpoint.pool.ready else unready
        return NodeStatus(node.name, state, len(node.calls), node.channel_count)

    def _describe_exports(self) -> list[ExportStatus]:
        endpoint, traffic, statuses = self._endpoint, self._sum_traffic(), []
        for export in endpoint.config.exports:
            queue, events = endpoint.outbox.queues[export.path], export.events
            statuses.append(
                ExportStatus(
                    export.path,
                    export.dsi,
                    export.write_once,
                    export.priority,
                    not self._export_prober.get_problem(export),
                    {direction: traffic.get((export.path, direction), Traffic()) for direction in Direction},
                    OutboxStatus(
                        queue.pending_count, events.max_pending, queue.delivered_count, bool(queue.error)
                    )
                    if events
                    else None,
                    endpoint.usage.get_space(export),
                )
            )
        return statuses

    def _sum_traffic(self) -> dict[tuple[str, Direction], Traffic]:
        tracker = self._endpoint.tracker
        traffic = {
            key: Traffic(
                succeeded=sum(counters.duration_buckets),
                failed=counters.failures.total(),
                bytes=counters.bytes,
            )
            for key, counters in tracker.statistics.counters.items()
        }
        for transfer in tracker.transfers:
            if transfer.export:
                counters = traffic.setdefault((transfer.export.path, transfer.info.direction), Traffic())
                counters.bytes += transfer.bytes_transferred
                counters.waiting += transfer.is_waiting
                counters.running += not transfer.is_waiting
        return traffic

    def _sample_throughput(self) -> None:
        now, totals = time.time(), dict.fromkeys(Direction, 0)
        for (_, direction), traffic in self._sum_traffic().items():
            totals[direction] += traffic.bytes
        seconds = max(now - self._sample_time, _SAMPLE_SECONDS / 2)
        rates = {
            direction: (totals[direction] - self._totals[direction]) / seconds for direction in Direction
        }
        self._samples.append(ThroughputSample(now, rates[Direction.SEND], rates[Direction.RECEIVE]))
        self._sample_time, self._totals = now, totals


def _get_health(findings: Iterable[Finding]) -> Health:
    severities = {finding.severity for finding in findings}
    if Severity.OUTAGE in severities:
        return Health.DOWN
    return Health.DEGRADED if Severity.PROBLEM in severities else Health.OK


def _describe_transfer(transfer: Transfer, now: float) -> TransferStatus:
    identity = transfer.info.identity
    return TransferStatus(
        transfer.id,
        transfer.info.verb,
        escape_unprintable(transfer.info.path),
        escape_unprintable(identity.user),
        escape_unprintable(identity.subject),
        transfer.info.client_host,
        escape_unprintable(transfer.info.remote or transfer.info.data_peer or transfer.peer_host or "")
        or None,
        transfer.bytes_transferred,
        transfer.expected_bytes,
        now - transfer.info.start_time,
        transfer.rate_limit,
        transfer.is_waiting,
    )
