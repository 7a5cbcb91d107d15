"""Prometheus metrics. Label values come from the configuration and from closed sets, never from clients."""

import itertools
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from gftpd.frontend.monitoring.statistics import DURATION_BOUNDS_SECONDS, TransferStatistics
from gftpd.frontend.monitoring.status import Health, Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_TRAFFIC_LABELS = ("export", "direction")


def render_metrics(status: Status, statistics: TransferStatistics) -> bytes:
    registry = CollectorRegistry()
    registry.register(_SnapshotCollector(status, statistics))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


class _SnapshotCollector(Collector):
    def __init__(self, status: Status, statistics: TransferStatistics) -> None:
        self._status, self._statistics = status, statistics

    def collect(self) -> Iterator[Metric]:
        return itertools.chain(
            self._collect_endpoint(),
            self._collect_health(),
            self._collect_traffic(),
            self._collect_outcomes(),
            self._collect_audit(),
            self._collect_space(),
            self._collect_events(),
        )

    def _collect_endpoint(self) -> Iterator[Metric]:
        status = self._status
        build = GaugeMetricFamily("gftpd_build_info", "The running version.", labels=["version"])
        build.add_metric([status.version], 1)
        nodes = GaugeMetricFamily("gftpd_nodes", "Connected data nodes.", labels=["state"])
        for state in ("starting", "ready", "draining"):
            nodes.add_metric([state], sum(node.state == state for node in status.nodes))
        reachable = GaugeMetricFamily(
            "gftpd_export_up", "1 if the export's storage is reachable.", labels=["export"]
        )
        for export in status.exports:
            reachable.add_metric([export.path], export.is_reachable)
        yield from (build, nodes, reachable)
        yield GaugeMetricFamily(
            "gftpd_serving", "1 unless the health is down.", status.health is not Health.DOWN
        )
        yield GaugeMetricFamily("gftpd_problems", "Problems that /healthz lists.", len(status.problems))
        yield GaugeMetricFamily("gftpd_sessions", "Open GridFTP control connections.", status.sessions)
        yield GaugeMetricFamily(
            "gftpd_certificate_expiry_timestamp_seconds",
            "When the host certificate expires.",
            status.certificate_expiry,
        )

    def _collect_health(self) -> Iterator[Metric]:
        status = self._status
        findings = GaugeMetricFamily(
            "gftpd_health_findings",
            "Problems and warnings that /healthz lists.",
            labels=["check", "severity"],
        )
        for check, counts in status.checks.items():
            for severity, count in counts.items():
                findings.add_metric([check, severity.value], count)
        logins = CounterMetricFamily("gftpd_login_failures", "Rejected credentials.", labels=["protocol"])
        for protocol, count in status.login_failure_counts.items():
            logins.add_metric([protocol], count)
        yield from (findings, logins)
        yield GaugeMetricFamily("gftpd_warnings", "Warnings that /healthz lists.", len(status.warnings))
        yield GaugeMetricFamily("gftpd_usable_cas", "CAs whose users can log in.", status.usable_ca_count)
        if status.crl_expiry is not None:
            yield GaugeMetricFamily(
                "gftpd_crl_expiry_timestamp_seconds", "When the first CRL expires.", status.crl_expiry
            )

    def _collect_traffic(self) -> Iterator[Metric]:
        active = GaugeMetricFamily(
            "gftpd_active_transfers", "Transfers that have not ended.", labels=[*_TRAFFIC_LABELS, "state"]
        )
        transferred = CounterMetricFamily(
            "gftpd_moved_bytes", "File bytes, including running transfers.", labels=_TRAFFIC_LABELS
        )
        ended = CounterMetricFamily(
            "gftpd_transfers", "Transfers that ended.", labels=[*_TRAFFIC_LABELS, "result"]
        )
        for export in self._status.exports:
            for direction, traffic in export.traffic.items():
                labels = [export.path, direction.value]
                active.add_metric([*labels, "running"], traffic.running)
                active.add_metric([*labels, "waiting"], traffic.waiting)
                transferred.add_metric(labels, traffic.bytes)
                ended.add_metric([*labels, "ok"], traffic.succeeded)
                ended.add_metric([*labels, "failed"], traffic.failed)
        yield from (active, transferred, ended)

    def _collect_outcomes(self) -> Iterator[Metric]:
        failures = CounterMetricFamily(
            "gftpd_failures", "Failed transfers.", labels=[*_TRAFFIC_LABELS, "cause"]
        )
        durations = HistogramMetricFamily(
            "gftpd_transfer_duration_seconds",
            "Duration of successful transfers, with queueing.",
            labels=_TRAFFIC_LABELS,
        )
        bounds = [*map(str, DURATION_BOUNDS_SECONDS), "+Inf"]
        for (export, direction), counters in self._statistics.counters.items():
            for cause, count in counters.failures.items():
                failures.add_metric([export, direction.value, cause], count)
            if export:
                buckets = list(zip(bounds, itertools.accumulate(counters.duration_buckets), strict=True))
                durations.add_metric([export, direction.value], buckets, counters.seconds)
        yield from (failures, durations)

    def _collect_audit(self) -> Iterator[Metric]:
        operations = CounterMetricFamily(
            "gftpd_namespace_operations",
            "Deletes, renames, new directories and metadata changes.",
            labels=["export", "operation", "result"],
        )
        for labels, count in self._statistics.audit_counts.items():
            operations.add_metric(labels, count)
        yield operations

    def _collect_space(self) -> Iterator[Metric]:
        for name, field_name, description in (
            ("used_bytes", "used_bytes", "The total size of the export's files, if it has been scanned."),
            ("free_bytes", "free_bytes", "The lesser of the remaining quota and the storage's free space."),
            ("quota_bytes", "quota_bytes", "The value of export.quota_bytes."),
            ("scan_timestamp_seconds", "scan_time", "When the export's last scan ended."),
        ):
            gauge = GaugeMetricFamily(f"gftpd_export_{name}", description, labels=["export"])
            for export in self._status.exports:
                if (value := getattr(export.space, field_name)) is not None:
                    gauge.add_metric([export.path], value)
            yield gauge

    def _collect_events(self) -> Iterator[Metric]:
        labels = ["export"]
        pending = GaugeMetricFamily("gftpd_events_pending", "Events in the outbox.", labels=labels)
        limit = GaugeMetricFamily(
            "gftpd_events_pending_limit", "The value of events.max_pending.", labels=labels
        )
        failing = GaugeMetricFamily("gftpd_events_failing", "1 if the last delivery failed.", labels=labels)
        delivered = CounterMetricFamily(
            "gftpd_events_delivered", "Events that were delivered.", labels=labels
        )
        for export in self._status.exports:
            if outbox := export.events:
                pending.add_metric([export.path], outbox.pending)
                limit.add_metric([export.path], outbox.limit)
                failing.add_metric([export.path], outbox.is_failing)
                delivered.add_metric([export.path], outbox.delivered)
        yield from (pending, limit, failing, delivered)
