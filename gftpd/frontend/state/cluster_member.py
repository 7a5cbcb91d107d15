"""An endpoint's membership of a cluster: its lease, its view of the other endpoints, and its path locks.

An endpoint renews its lease by saving a heartbeat. It uses its locks for half of `cluster.lease_timeout`
after that. The others remove it once they have watched the same heartbeat for the whole timeout, which
leaves the second half for requests that are on their way to the storage. No two clocks are compared.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from gftpd.config.cluster import ClusterSection
from gftpd.dsi import Failure, Unavailable
from gftpd.frontend.reactor_utils import AsyncCondition, reactor, run_in_background, sleep
from gftpd.frontend.state.cluster_locks import ClusterPathLocks, LockBatch, LockResults
from gftpd.frontend.state.worker import StateWorker
from gftpd.ipc.errors import to_failure
from gftpd.runtime.log import log
from gftpd.state.cluster_tables import EndpointRecord, EndpointRow
from gftpd.state.connect import create_cluster_database
from gftpd.state.database import UnknownFormatError
from gftpd.state.store import StateStore

_MAX_HEARTBEAT_INTERVAL_SECONDS = 1.0
_MIN_LOCK_POLL_SECONDS, _MAX_LOCK_POLL_SECONDS = 0.002, 0.05


class ObservedEndpoint(NamedTuple):
    heartbeat: int
    record: EndpointRecord
    first_seen_time: float
    """When this endpoint first read `heartbeat`."""


class _Heartbeat(NamedTuple):
    number: int
    record: EndpointRecord
    expired_endpoints: dict[str, ObservedEndpoint]
    lock_ids: set[str]


class ClusterMember:
    """It has its own database connection, so that other operations cannot delay a heartbeat."""

    def __init__(
        self,
        settings: ClusterSection,
        main_worker: StateWorker,
        add_interrupted_paths: Callable[[Iterable[str]], None],
    ) -> None:
        self.lease_timeout = settings.lease_timeout
        self.endpoints: dict[str, ObservedEndpoint] = {}
        """By id, as of the last heartbeat."""
        self.has_lost_endpoint = False
        """Set when an endpoint has left. Whoever takes over its work clears it."""
        self.describe_endpoint: Callable[[], EndpointRecord] = lambda: EndpointRecord(self.lease_timeout)
        self._changed = AsyncCondition()
        self.locks = ClusterPathLocks(self._changed.notify_all)
        self._main_worker, self._add_interrupted_paths = main_worker, add_interrupted_paths
        self._id, timeout = main_worker.endpoint_id, self.lease_timeout / 4
        self.worker = StateWorker(
            create_cluster_database(settings, timeout),
            lambda: timeout,
            "a quarter of cluster.lease_timeout",
            endpoint_id=self._id,
        )
        self._heartbeat_interval = min(self.lease_timeout / 8, _MAX_HEARTBEAT_INTERVAL_SECONDS)
        self._heartbeat_number, self._next_heartbeat_time = 0, 0.0
        self._was_unlisted = self._is_leaving = self._has_tried_to_join = False
        self._error: Failure | None = None

    async def join_cluster(self) -> None:
        """Start the heartbeats unless they are running, and wait for the outcome of the first."""
        if not self._heartbeat_number:
            run_in_background(self._synchronize_until_leaving())
        await self._changed.wait_until(lambda: self._has_tried_to_join)

    async def leave_cluster(self, timeout: float) -> None:
        """Let the others take over at once. If a change may still be running, the lease expires instead."""
        self._is_leaving, self.locks.lease_deadline = True, 0.0
        self._changed.notify_all()
        if not self.locks.has_exclusive_locks:
            number = self._heartbeat_number
            self.worker.run_without_waiting(lambda store: store.cluster.remove_endpoint(self._id, number))
        await self.worker.close(timeout)

    async def _synchronize_until_leaving(self) -> None:
        poll_seconds = _MIN_LOCK_POLL_SECONDS
        while not self._is_leaving:
            await self._synchronize_locks()
            self._has_tried_to_join = True
            self._changed.notify_all()
            if self._error:
                await self._reject_requests_until_retry(self._error)
                continue
            timeout = self._next_heartbeat_time - reactor.seconds()
            if self.locks.has_blocked_locks:
                timeout, poll_seconds = poll_seconds, min(poll_seconds * 1.5, _MAX_LOCK_POLL_SECONDS)
            if await self._changed.wait_until(lambda: self.locks.has_changes or self._is_leaving, timeout):
                poll_seconds = _MIN_LOCK_POLL_SECONDS
                await sleep(0)  # the caller that made the change finishes first

    async def _reject_requests_until_retry(self, error: Failure) -> None:
        """Fail new lock requests at once, until the next heartbeat is due and the connection is free."""
        retry_time = reactor.seconds() + self._heartbeat_interval
        while not self._is_leaving and (reactor.seconds() < retry_time or self.worker.is_busy):
            self.locks.fail_requests(error)
            await self._changed.wait_until(lambda: self.locks.has_new_requests, _MAX_LOCK_POLL_SECONDS)

    async def _synchronize_locks(self) -> None:
        """Run one transaction for the changes to the locks, and for the heartbeat if it is due."""
        start_time, batch = reactor.seconds(), self.locks.take_batch()
        is_due = self._error or start_time >= self._next_heartbeat_time
        try:
            heartbeat = self._create_heartbeat(start_time) if is_due else None
            rows, lock_results = await self.worker.run(
                partial(self._run_transaction, heartbeat, batch), bool(heartbeat) or batch.needs_durability
            )
        except Exception as exception:  # even after a bug, requests must fail instead of waiting
            self._error = error = to_failure(exception)
            if isinstance(error, UnknownFormatError):
                self._main_worker.check_schema_again()
            self.locks.fail_batch(batch, error)
            return
        if self._was_unlisted:
            self._handle_rejoin()
        if heartbeat and not self._is_leaving:
            self._update_endpoints(rows, heartbeat)
            self.locks.lease_deadline = start_time + self.lease_timeout / 2
            self._next_heartbeat_time = start_time + self._heartbeat_interval
        self._add_interrupted_paths(lock_results.interrupted_paths)
        self.locks.finish_batch(batch, lock_results)
        self._error = None
        self.worker.clear_problem()

    def _create_heartbeat(self, now: float) -> _Heartbeat:
        self._heartbeat_number += 1
        expired_endpoints = {
            endpoint_id: endpoint
            for endpoint_id, endpoint in self.endpoints.items()
            if now - endpoint.first_seen_time > endpoint.record.lease_timeout and self._has_watched(now)
        }
        return _Heartbeat(
            self._heartbeat_number, self.describe_endpoint(), expired_endpoints, self.locks.list_lock_ids()
        )

    def _has_watched(self, now: float) -> bool:
        """Return False after an outage of the database, during which no endpoint could renew its lease."""
        return not self._error and now < self.locks.lease_deadline

    def _run_transaction(
        self, heartbeat: _Heartbeat | None, batch: LockBatch, store: StateStore
    ) -> tuple[dict[str, EndpointRow], LockResults]:
        """It runs on the worker thread."""
        tables, rows = store.cluster, {}
        if heartbeat:
            store.check_schema_version()
            # The flag is set before the commit, whose outcome may never be known.
            self._was_unlisted |= not tables.lock_endpoint(self._id)
            for endpoint_id, endpoint in heartbeat.expired_endpoints.items():
                tables.remove_endpoint(endpoint_id, endpoint.heartbeat)
            tables.remove_orphaned_locks()
            tables.remove_released_locks(self._id, heartbeat.lock_ids)
            tables.save_endpoint(self._id, heartbeat.number, heartbeat.record)
            rows = tables.load_endpoints()
        return rows, batch.run_in_store(store)

    def _handle_rejoin(self) -> None:
        self._was_unlisted = False
        message = (
            "the other endpoints removed this one, because it did not renew its lease in cluster.database"
        )
        self.locks.fail_stored_locks(Unavailable(message))
        log("cluster", state="joined", error=message if self.endpoints else None)

    def _update_endpoints(self, rows: dict[str, EndpointRow], heartbeat: _Heartbeat) -> None:
        now, previous = reactor.seconds(), self.endpoints
        has_watched, self.endpoints = self._has_watched(now), {}
        for endpoint_id, (number, record) in rows.items():
            known = previous.get(endpoint_id)
            if not (known and known.heartbeat == number and has_watched):
                known = ObservedEndpoint(number, record or EndpointRecord(self.lease_timeout), now)
            self.endpoints[endpoint_id] = known
        for endpoint_id in previous.keys() - rows.keys():
            self.has_lost_endpoint = True
            error = "its lease expired" if endpoint_id in heartbeat.expired_endpoints else None
            record = previous[endpoint_id].record
            log("cluster", state="gone", endpoint=" ".join((record.host, *record.urls[:1])), error=error)
