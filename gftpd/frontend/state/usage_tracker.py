"""Sums the nodes' usage reports, adds them to the state store, and sends the totals to the nodes."""

import secrets
from collections import Counter
from contextlib import suppress
from functools import partial

from twisted.internet.defer import Deferred, gatherResults

from gftpd.config.exports import Export
from gftpd.dsi import Failure
from gftpd.frontend.monitoring.status import ExportSpace
from gftpd.frontend.nodes.connection import NodeConnection
from gftpd.frontend.nodes.pool import NodePool
from gftpd.frontend.reactor_utils import AsyncCondition, reactor, run_in_background
from gftpd.frontend.state.worker import StateWorker
from gftpd.ipc.messages import CollectUsage, ExportTotals, UsageReport, UsageTotals
from gftpd.state.store import StateStore
from gftpd.state.usage import SOURCE_TIMEOUT_SECONDS, ExportUsage, UsageChange, clamp_bytes, get_free_bytes

_POLL_SECONDS = 1.0
"""The interval for reading what scans and other endpoints have stored."""
_MIN_STORE_INTERVAL_SECONDS = 0.2
_BROADCAST_DELAY_SECONDS = 0.02
_STEP_TIMEOUT_SECONDS = 1.0
"""How long `synchronize_totals` waits for a node or the state store before it continues without it."""
_NO_REPORT = UsageReport(0, {}, {})


class UsageTracker:
    """It keeps counting in memory while the state store is unavailable."""

    def __init__(self, worker: StateWorker, pool: NodePool) -> None:
        self.stored_usage: dict[str, ExportUsage] | None = None
        """By export path. None until it has been loaded."""
        self.storage_free_bytes: dict[str, int] = {}
        """By export path, for the storage that reports it."""
        self._worker, self._pool = worker, pool
        self._source = secrets.token_hex(16)
        self._reports: dict[NodeConnection, UsageReport] = {}
        self._sent_totals: dict[NodeConnection, UsageTotals] = {}
        self._pending: dict[str, UsageChange] = {}
        self._batch: dict[str, UsageChange] = {}
        """The changes that are being stored. After a failure, they are stored again with the same number."""
        self._batch_number = 0
        self._stored_reservations: dict[str, int] = {}
        self._next_heartbeat_time = 0.0
        self._other_reservations: list[dict[str, int]] = []
        """Those of each other endpoint."""
        self._requested_count = self._finished_count = 0
        self._changed = AsyncCondition()
        self._is_broadcast_scheduled = self._is_closed = False

    def start(self) -> None:
        run_in_background(self._store_periodically())

    async def close(self) -> None:
        """Store the last changes of the nodes, and end this endpoint's reservations."""
        await self.synchronize_totals()
        self._is_closed = True
        self._worker.run_without_waiting(lambda store: store.usage.remove_source(self._source))

    def add_report(self, node: NodeConnection, report: UsageReport) -> None:
        self._reports[node] = report
        for path, change in report.changes.items():
            self._pending[path] = self._pending.get(path, UsageChange()).add_change(change)
        self._changed.notify_all()
        if not self._is_broadcast_scheduled:
            self._is_broadcast_scheduled = True
            reactor.callLater(_BROADCAST_DELAY_SECONDS, self.broadcast_totals)

    def remove_node(self, node: NodeConnection) -> None:
        self._reports.pop(node, None)
        self._sent_totals.pop(node, None)

    async def synchronize_totals(self) -> None:
        """Collect every node's report, exchange changes with the state store, and broadcast the totals."""
        nodes = [node for node in self._pool.connected if node in self._pool.ready or node.is_draining]
        await gatherResults([Deferred.fromCoroutine(_collect_report(node)) for node in nodes])
        self._requested_count = request_number = self._requested_count + 1
        self._changed.notify_all()
        if not self._worker.problem:
            await self._changed.wait_until(
                lambda: self._finished_count >= request_number, _STEP_TIMEOUT_SECONDS
            )
        self.broadcast_totals()

    def get_stored_usage(self, export: Export) -> ExportUsage:
        return (self.stored_usage or {}).get(export.path, ExportUsage())

    def get_space(self, export: Export) -> ExportSpace:
        usage = self.get_stored_usage(export)
        used_bytes = max(self._get_used_bytes(export), 0)
        free_bytes = get_free_bytes(export, used_bytes, self.storage_free_bytes.get(export.path))
        if usage.is_known(export):
            return ExportSpace(used_bytes, free_bytes, export.quota_bytes, usage.scan_time)
        return ExportSpace(None, free_bytes, export.quota_bytes, None)

    def broadcast_totals(self) -> None:
        """Send each node its totals, unless they are unchanged."""
        self._is_broadcast_scheduled = False
        reserved_bytes = Counter(self._sum_reservations())
        for reservations in self._other_reservations:
            reserved_bytes.update(reservations)
        node_count = len(self._pool.connected) * (1 + len(self._other_reservations))
        exports = [
            (export.path, self._get_used_bytes(export), self.get_stored_usage(export).is_known(export))
            for export in self._pool.config.exports
        ]
        for node in self._pool.connected:
            report = self._reports.get(node, _NO_REPORT)
            export_totals = {
                path: ExportTotals(
                    used_bytes,
                    max(clamp_bytes(reserved_bytes[path] - report.reservations.get(path, 0)), 0),
                    self.storage_free_bytes.get(path),
                    is_known,
                )
                for path, used_bytes, is_known in exports
            }
            totals = UsageTotals(report.number, node_count, export_totals)
            if totals != self._sent_totals.get(node):
                self._sent_totals[node] = totals
                node.send(totals)

    def _get_used_bytes(self, export: Export) -> int:
        unstored = (batch.get(export.path, UsageChange()) for batch in (self._batch, self._pending))
        return clamp_bytes(
            self.get_stored_usage(export).used_bytes + sum(change.net_bytes for change in unstored)
        )

    def _sum_reservations(self) -> dict[str, int]:
        reserved_bytes = Counter[str]()
        for report in self._reports.values():
            reserved_bytes.update(report.reservations)
        return dict(reserved_bytes)

    async def _store_periodically(self) -> None:
        def is_requested() -> bool:
            return self._finished_count < self._requested_count

        def has_changes() -> bool:
            return bool(self._pending) or self._sum_reservations() != self._stored_reservations

        while not self._is_closed:
            request_number = self._requested_count
            with suppress(Failure):  # the worker reports it
                await self._exchange_changes()
            self._finished_count = request_number
            self.broadcast_totals()
            self._changed.notify_all()
            await self._changed.wait_until(is_requested, _MIN_STORE_INTERVAL_SECONDS)
            await self._changed.wait_until(
                lambda: is_requested() or (has_changes() and not self._worker.problem),
                _POLL_SECONDS - _MIN_STORE_INTERVAL_SECONDS,
            )

    async def _exchange_changes(self) -> None:
        """Store one batch of changes, if there is anything to store, and load the usage."""
        if not self._batch:
            self._batch, self._pending = self._pending, {}
            self._batch_number += 1
        reservations, now = self._sum_reservations(), reactor.seconds()
        is_due = self._batch or reservations != self._stored_reservations or now >= self._next_heartbeat_time
        batch = (self._batch_number, self._batch, reservations) if is_due else None
        self.stored_usage, self._other_reservations = await self._worker.run(
            partial(self._store_and_load, batch)
        )
        self._batch, self._stored_reservations = {}, reservations
        if is_due:
            self._next_heartbeat_time = now + SOURCE_TIMEOUT_SECONDS / 3

    def _store_and_load(
        self, batch: tuple[int, dict[str, UsageChange], dict[str, int]] | None, store: StateStore
    ) -> tuple[dict[str, ExportUsage], list[dict[str, int]]]:
        if batch:
            store.usage.add_batch(self._source, *batch)
        # In this order, an upload that ends on another endpoint meanwhile is counted twice, not omitted.
        reservations = store.usage.load_reservations(self._source)
        return store.usage.load_usage(), reservations


async def _collect_report(node: NodeConnection) -> None:
    with suppress(Failure):
        await node.run_request(CollectUsage(), _STEP_TIMEOUT_SECONDS)
