"""Expires upload records, and removes the staged data that no client can resume from."""

import math
import time
from contextlib import closing, suppress

from twisted.internet.defer import Deferred, gatherResults

from gftpd.dsi import DiscardStage, Failure
from gftpd.frontend.client_session import ClientSession
from gftpd.frontend.nodes.pool import NodePool
from gftpd.frontend.reactor_utils import AsyncCondition, run_in_background
from gftpd.frontend.state.upload_registry import UploadRegistry
from gftpd.frontend.state.worker import StateWorker
from gftpd.ipc.errors import describe_failure
from gftpd.ipc.messages import RunCommand
from gftpd.runtime.log import log
from gftpd.state.records import UploadRecord, UploadState
from gftpd.state.store import Retention, StateStore

MAX_RECORDS = 100_000
_PUBLISHED_RETENTION_SECONDS = 3600
_TOMBSTONE_EXPIRY_PERIODS = 30
"""A record outlives its data by this many periods of `staging.expire_after`, to reject a late resume."""
_PAGE_SIZE = 500
_CONCURRENT_DISCARDS = 16


class UploadExpiry:
    def __init__(self, worker: StateWorker, registry: UploadRegistry, pool: NodePool) -> None:
        self._worker, self._registry, self._pool = worker, registry, pool
        self._requested_count = self._finished_count = 0
        self._is_discarding = False
        self._finished = AsyncCondition()
        self._failed_ids: set[str] = set()
        """The records whose data could not be removed. Only `expire_records` tries them again."""

    async def expire_records(self) -> None:
        """Apply the retention periods to all records. Raise `Failure` if the state store fails."""
        expire_after, now = self._pool.config.staging.expire_after, time.time()
        await self._worker.run(self._mark_lost_uploads)
        excess_count = await self._worker.run(StateStore.count_uploads) - MAX_RECORDS
        for retention, seconds in (
            (Retention.PUBLISHED, min(expire_after, _PUBLISHED_RETENTION_SECONDS)),
            (Retention.TOMBSTONE, expire_after * _TOMBSTONE_EXPIRY_PERIODS),
            (Retention.RESUMABLE, expire_after),
        ):
            excess_count -= await self._expire_oldest(retention, now - seconds, math.inf)
            excess_count -= await self._expire_oldest(retention, now, excess_count)
        self._failed_ids.clear()
        self.discard_soon()

    def discard_soon(self, has_lost_node: bool = False) -> None:
        """Start removing all staged data from which no upload can resume."""
        if has_lost_node:
            self._worker.run_without_waiting(self._mark_lost_uploads)
        self._requested_count += 1
        if not self._is_discarding:
            self._is_discarding = True
            run_in_background(self._discard_until_done())

    async def discard_and_wait(self) -> None:
        """Call `discard_soon`, and wait up to `limits.stall_timeout` for the removal."""
        self.discard_soon()
        request_number, timeout = self._requested_count, self._pool.config.limits.stall_timeout
        await self._finished.wait_until(lambda: self._finished_count >= request_number, timeout)

    def _mark_lost_uploads(self, store: StateStore) -> None:
        records = store.find_old_uploads(Retention.RUNNING, math.inf, MAX_RECORDS)
        for record in self._registry.update_state(store, records):
            is_lost = record.state is not UploadState.RUNNING
            if is_lost and store.lock_unchanged_upload(record.id, record.modified_time):
                store.save_upload(record)

    async def _expire_oldest(self, retention: Retention, modified_before: float, max_count: float) -> int:
        """Expire up to `max_count` records of one retention class, and return their number."""
        count = 0
        while count < max_count:
            limit = int(min(_PAGE_SIZE, max_count - count))
            paths = await self._worker.run(
                lambda store, limit=limit: _expire_page(store, retention, modified_before, limit)  # type: ignore[misc]
            )
            if not paths:
                break
            await self._registry.change_records(paths, lambda _: None)
            count += len(paths)
        return count

    async def _discard_until_done(self) -> None:
        try:
            while self._finished_count < self._requested_count:
                request_number = self._requested_count
                with suppress(Failure):  # the worker reports it, and the next expiry run tries again
                    await self._discard_unresumable_data()
                self._finished_count = request_number
                self._finished.notify_all()
        finally:
            self._is_discarding = False

    async def _discard_unresumable_data(self) -> None:
        while True:
            skipped_count = len(self._failed_ids)
            records = await self._worker.run(
                lambda store, limit=skipped_count + _CONCURRENT_DISCARDS: store.find_old_uploads(  # type: ignore[misc]
                    Retention.DISCARD, math.inf, limit
                )
            )
            records = [record for record in records if record.id not in self._failed_ids][
                :_CONCURRENT_DISCARDS
            ]
            if not records:
                return
            await gatherResults([Deferred.fromCoroutine(self._discard_data(record)) for record in records])

    async def _discard_data(self, record: UploadRecord) -> None:
        command = DiscardStage(
            record.moved_path or record.path, record.stage or record.id, record.resume_token
        )
        try:
            with closing(ClientSession(self._pool, record.owner)) as client:
                await client.run_query(RunCommand(command))
        except Failure as error:
            log(
                "stage",
                path=record.path,
                error=f"cannot remove staged data: {describe_failure(error).message}",
            )
            retry_seconds = _TOMBSTONE_EXPIRY_PERIODS * self._pool.config.staging.expire_after
            if time.time() - record.modified_time < retry_seconds:
                self._failed_ids.add(record.id)
                return
        try:
            await self._worker.run(lambda store: _clear_staged_data_flag(store, record))
        except Failure:
            self._failed_ids.add(record.id)


def _expire_page(store: StateStore, retention: Retention, modified_before: float, limit: int) -> list[str]:
    """Expire up to `limit` records, and return their paths."""
    records = store.find_old_uploads(retention, modified_before, limit)
    for record in records:
        if not store.lock_unchanged_upload(record.id, record.modified_time):
            continue
        if retention is Retention.RESUMABLE:
            record.clear_extents()
            record.modified_time = time.time()
            store.save_upload(record)
        else:
            store.delete_upload(record.id)
    return [record.path for record in records]


def _clear_staged_data_flag(store: StateStore, discarded: UploadRecord) -> None:
    if record := store.lock_upload(discarded.id):
        record.has_staged_data, record.resume_token = False, None
        store.save_upload(record)
