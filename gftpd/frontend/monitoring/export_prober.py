"""Checks periodically that every node reaches the storage of every export."""

from twisted.internet.task import LoopingCall

from gftpd.config.exports import Export
from gftpd.dsi import Failure
from gftpd.frontend.nodes.connection import NodeConnection
from gftpd.frontend.nodes.pool import NodePool
from gftpd.frontend.reactor_utils import AsyncCondition, reactor, run_in_background
from gftpd.runtime.log import log

_INTERVAL_SECONDS = 30.0
_MOUNT_INTERVAL_SECONDS = 2.0
"""The interval for an export with a storage id, whose probe is a local system call."""
_RETRY_INTERVAL_SECONDS = 5.0
"""The interval after a failure, since one transient error can make /healthz return 503."""
_TIMEOUT_SECONDS = 15.0


class ExportProber:
    def __init__(self, pool: NodePool) -> None:
        self._pool = pool
        self._running: dict[tuple[str, NodeConnection], float] = {}
        """The start time of each running probe, by export path and node."""
        self._next_times: dict[tuple[str, NodeConnection], float] = {}
        self._errors: dict[tuple[str, NodeConnection], Failure] = {}
        self._finished = AsyncCondition()

    def start(self) -> None:
        LoopingCall(self._start_scheduled_probes).start(_MOUNT_INTERVAL_SECONDS / 2, now=False)

    async def probe_all(self, timeout: float) -> list[Failure]:
        """Probe all exports now, and return the errors that are known after at most `timeout` seconds."""
        self._next_times.clear()
        self._start_scheduled_probes()
        await self._finished.wait_until(lambda: not self._running, timeout)
        return list(self._errors.values())

    def get_problem(self, export: Export) -> str | None:
        errors = (self._errors.get((export.path, node)) for node in self._pool.ready)
        return next((str(error) for error in errors if error), None)

    def is_every_probe_failing(self) -> bool:
        pool = self._pool
        return all(
            (export.path, node) in self._errors for export in pool.config.exports for node in pool.ready
        )

    def _start_scheduled_probes(self) -> None:
        now = reactor.seconds()
        exports = {
            (export.path, node): export for export in self._pool.config.exports for node in self._pool.ready
        }
        self._errors = {key: error for key, error in self._errors.items() if key in exports}
        self._next_times = {key: self._next_times.get(key, now) for key in exports}
        for key, export in exports.items():
            if key not in self._running and now >= self._next_times[key]:
                run_in_background(self._probe_export(key[1], export))
            elif now - self._running.get(key, now) > _TIMEOUT_SECONDS:
                self._record_error(
                    key[1], export, Failure(f"export {export.path}: its storage does not answer")
                )

    async def _probe_export(self, node: NodeConnection, export: Export) -> None:
        key = export.path, node
        self._running[key] = reactor.seconds()
        try:
            await self._pool.probe_export(node, export)
            self._errors.pop(key, None)
        except Failure as error:
            if node.loss_reason is None:
                self._record_error(node, export, error)
        finally:
            interval = _RETRY_INTERVAL_SECONDS if key in self._errors else _INTERVAL_SECONDS
            if self._pool.has_storage_id(node, export):
                interval = _MOUNT_INTERVAL_SECONDS
            self._next_times[key] = reactor.seconds() + interval
            del self._running[key]
            self._finished.notify_all()

    def _record_error(self, node: NodeConnection, export: Export, error: Failure) -> None:
        if not self.get_problem(export):
            log("export", node=node.name, error=str(error))
        self._errors[export.path, node] = error
