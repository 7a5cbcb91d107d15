"""Formats a status as plain-text tables, for both the HTML page and the terminal."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from gftpd.dsi import Direction
from gftpd.frontend.monitoring.status import (
    ClusterEndpoint,
    ExportStatus,
    FailureRecord,
    Status,
    TransferStatus,
)
from gftpd.runtime.formatting import format_duration, format_size


class Meter(NamedTuple):
    """A cell that the HTML page also shows as a bar."""

    text: str
    fraction: float

    def __str__(self) -> str:
        return self.text


Cell = str | Meter


class Table(NamedTuple):
    title: str
    columns: tuple[str, ...]
    rows: Sequence[tuple[Cell, ...]]


def format_summary(status: Status) -> str:
    parts = [f"gftpd {status.version}", f"up {format_duration(status.time - status.started)}"]
    parts.append(f"GridFTP sessions: {status.sessions}")
    parts.append(f"failed logins: {sum(status.login_failure_counts.values())}")
    if status.omitted_transfer_count:
        parts.append(f"{status.omitted_transfer_count} more transfers are not listed")
    return " · ".join(parts)


def format_current_rates(status: Status) -> tuple[str, str]:
    last = status.throughput[-1] if status.throughput else None
    return (
        f"sending {format_size(last.sent if last else 0)}/s",
        f"receiving {format_size(last.received if last else 0)}/s",
    )


def build_tables(status: Status) -> list[Table]:
    transfer_columns = ("Id", "Verb", "Path", "User", "Client", "Peer", "Progress", "Age", "Rate limit")
    failure_columns = ("Time (UTC)", "Verb", "Path", "User", "Client", "Cause")
    return [
        Table(
            "Exports",
            ("Path", "Storage", "Priority", "Running", "Waiting", "Sent", "Received", "Failed", "Events"),
            [_format_export_row(export) for export in status.exports],
        ),
        Table(
            "Space",
            ("Path", "Used", "Free", "Quota", "Last scan (UTC)"),
            [_format_space_row(export) for export in status.exports],
        ),
        Table(
            "Running",
            transfer_columns,
            [_format_transfer_row(transfer) for transfer in status.transfers if not transfer.is_waiting],
        ),
        Table(
            "Waiting",
            transfer_columns,
            [_format_transfer_row(transfer) for transfer in status.transfers if transfer.is_waiting],
        ),
        Table("Failed transfers", failure_columns, [_format_failure_row(item) for item in status.failures]),
        Table(
            "Rejected operations", failure_columns, [_format_failure_row(item) for item in status.rejections]
        ),
        Table(
            "Failed logins",
            ("Time (UTC)", "Protocol", "Client", "Cause"),
            [(_format_time(item.time), item.verb, item.client, item.cause) for item in status.login_failures],
        ),
        Table(
            "Nodes",
            ("Name", "State", "Operations", "Channels"),
            [(node.name, node.state, str(node.operations), str(node.channels)) for node in status.nodes],
        ),
        *([_build_cluster_table(status.cluster)] if status.cluster else []),
    ]


def _build_cluster_table(endpoints: list[ClusterEndpoint]) -> Table:
    rows: list[tuple[str, ...]] = [
        (
            endpoint.host + " (this endpoint)" * endpoint.is_self,
            " ".join(endpoint.urls),
            endpoint.version,
            endpoint.health,
            str(endpoint.transfers),
            f"{endpoint.heartbeat_age:.0f} s ago",
        )
        for endpoint in endpoints
    ]
    return Table("Cluster", ("Host", "URLs", "Version", "Health", "Transfers", "Heartbeat"), rows)


def _format_export_row(export: ExportStatus) -> tuple[str, ...]:
    directions = sent, received = export.traffic[Direction.SEND], export.traffic[Direction.RECEIVE]
    notes = [", write-once" * export.write_once, ", unreachable" * (not export.is_reachable)]
    return (
        export.path,
        export.dsi + "".join(notes),
        str(export.priority),
        str(sum(traffic.running for traffic in directions)),
        str(sum(traffic.waiting for traffic in directions)),
        *(f"{format_size(traffic.bytes)} ({traffic.succeeded} ok)" for traffic in (sent, received)),
        str(sum(traffic.failed for traffic in directions)),
        f"{export.events.delivered} sent, {export.events.pending} pending" if export.events else "",
    )


def _format_space_row(export: ExportStatus) -> tuple[Cell, ...]:
    space = export.space
    used: Cell = "unknown: run gftpd scan"
    if space.used_bytes is not None:
        total_bytes = None if space.free_bytes is None else space.used_bytes + space.free_bytes
        used = _format_fraction(space.used_bytes, total_bytes)
    return (
        export.path,
        used,
        "unknown" if space.free_bytes is None else format_size(space.free_bytes),
        "" if space.quota_bytes is None else format_size(space.quota_bytes),
        "" if space.scan_time is None else _format_time(space.scan_time),
    )


def _format_transfer_row(transfer: TransferStatus) -> tuple[Cell, ...]:
    rate_limit = transfer.rate_limit
    return (
        transfer.id,
        transfer.verb,
        transfer.path,
        f"{transfer.user} ({transfer.subject})"
        if transfer.user and transfer.subject
        else transfer.user or transfer.subject,
        transfer.client,
        transfer.peer or "",
        _format_fraction(transfer.bytes, transfer.expected_bytes),
        format_duration(transfer.seconds),
        "" if rate_limit is None else f"{format_size(rate_limit)}/s" if rate_limit else "suspended",
    )


def _format_failure_row(failure: FailureRecord) -> tuple[Cell, ...]:
    return _format_time(failure.time), failure.verb, failure.path, failure.user, failure.client, failure.cause


def _format_fraction(byte_count: int, total_bytes: int | None) -> Cell:
    if not total_bytes:
        return format_size(byte_count)
    percent = min(100 * byte_count // total_bytes, 100)
    return Meter(f"{format_size(byte_count)} of {format_size(total_bytes)} ({percent}%)", percent / 100)


def _format_time(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M:%S}"
