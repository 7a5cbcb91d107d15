"""Has a node measure each export: its storage's free space periodically, and its usage if that is unknown."""

import math
from collections.abc import Iterator

from twisted.internet.task import LoopingCall

from gftpd.config.exports import Export
from gftpd.dsi import Failure
from gftpd.frontend.nodes.pool import NodePool
from gftpd.frontend.reactor_utils import AsyncCondition, reactor, run_in_background
from gftpd.frontend.state.usage_tracker import UsageTracker
from gftpd.frontend.state.worker import StateWorker
from gftpd.ipc.messages import CountUsedBytes, GetStorageSpace
from gftpd.runtime.log import log
from gftpd.state.usage import clamp_bytes

_TICK_SECONDS = 1.0
_FREE_SPACE_INTERVAL_SECONDS = 30.0
_STARTUP_TIMEOUT_SECONDS = 1.0
_NEGATIVE_USAGE_SECONDS = 60.0


class SpaceMonitor:
    def __init__(self, worker: StateWorker, pool: NodePool, usage: UsageTracker) -> None:
        self._worker, self._pool, self._usage = worker, pool, usage
        self._exports = pool.config.exports
        self._next_free_space_times: dict[str, float] = {}
        self._next_count_times: dict[str, float] = {}
        self._non_negative_times: dict[str, float] = {}
        self._count_errors: dict[str, str] = {}
        """The last logged error of each export, until a count succeeds."""
        self._running: set[tuple[str, bool]] = set()
        """The export path of each running measurement, and whether it is a count."""
        self._finished = AsyncCondition()

    async def start(self) -> None:
        """Start measuring, and wait briefly, so that a small export is counted before clients change it."""
        await self._usage.synchronize_totals()
        LoopingCall(self._start_measurements).start(_TICK_SECONDS)
        await self._finished.wait_until(lambda: not self._running, _STARTUP_TIMEOUT_SECONDS)

    def find_problems(self) -> Iterator[str]:
        for export in self._pool.config.exports:
            has_attempted_count = export.path in self._next_count_times
            if export.quota_bytes is not None and has_attempted_count and not self._is_known(export):
                yield f"export {export.path}: quota_bytes omits the uncounted files; run gftpd scan"

    def _is_known(self, export: Export) -> bool:
        return self._usage.get_stored_usage(export).is_known(export)

    def _needs_count(self, export: Export, now: float) -> bool:
        """Return True if the usage is unknown, or has been negative for longer than a report's delay."""
        if self._usage.get_stored_usage(export).used_bytes >= 0:
            self._non_negative_times[export.path] = now
        is_wrong = now - self._non_negative_times.setdefault(export.path, now) > _NEGATIVE_USAGE_SECONDS
        return self._usage.stored_usage is not None and (is_wrong or not self._is_known(export))

    def _start_measurements(self) -> None:
        if self._exports != self._pool.config.exports:
            self._exports = self._pool.config.exports
            self._next_free_space_times.clear()
            self._next_count_times.clear()
            return  # the nodes may still be applying the reload
        now = reactor.seconds()
        for export in self._exports if self._pool.ready else ():
            if now >= self._next_free_space_times.get(export.path, now):
                self._next_free_space_times[export.path] = now + _FREE_SPACE_INTERVAL_SECONDS
                run_in_background(self._run_measurement(export, is_count=False))
            if self._needs_count(export, now) and now >= self._next_count_times.get(export.path, now):
                run_in_background(self._run_measurement(export, is_count=True))

    async def _run_measurement(self, export: Export, is_count: bool) -> None:
        if (key := (export.path, is_count)) in self._running:
            return
        self._running.add(key)
        try:
            await (self._count_used_bytes(export) if is_count else self._update_free_bytes(export))
        finally:
            self._running.remove(key)
            self._finished.notify_all()

    async def _update_free_bytes(self, export: Export) -> None:
        try:
            space = (await self._pool.ready[-1].run_request(GetStorageSpace(export.path))).space
        except Failure:  # the export's probe reports it
            return  # without the last value, the space report would show a full export or the whole quota
        if space:
            self._usage.storage_free_bytes[export.path] = clamp_bytes(space.free)
        else:
            self._usage.storage_free_bytes.pop(export.path, None)
        self._usage.broadcast_totals()

    async def _count_used_bytes(self, export: Export) -> None:
        node, start_time = self._pool.ready[-1], reactor.seconds()
        at_start = self._usage.get_stored_usage(export)
        try:
            space = (await node.run_request(CountUsedBytes(export.path))).space
            if space is None:
                self._next_count_times[export.path] = math.inf
                log("usage", export=export.path, error="too many files to count now; run gftpd scan")
                return
            await self._usage.synchronize_totals()
            await self._worker.run(lambda store: store.usage.record_scan(export, at_start, space.used, True))
            await self._usage.synchronize_totals()
            self._count_errors.pop(export.path, None)
        except Failure as error:
            if self._count_errors.get(export.path) != str(error):
                self._count_errors[export.path] = str(error)
                log("usage", export=export.path, error=str(error))
        # An attempt that fails at once, as when the store is down, is cheap to repeat soon.
        delay = _FREE_SPACE_INTERVAL_SECONDS + 100 * (reactor.seconds() - start_time)
        self._next_count_times[export.path] = reactor.seconds() + delay
