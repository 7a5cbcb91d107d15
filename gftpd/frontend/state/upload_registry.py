"""The upload records of the endpoint, and which node is running each."""

import errno
import time
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import NamedTuple

from gftpd.auth.namespace import is_below
from gftpd.dsi import Failure, Identity
from gftpd.frontend.nodes.connection import NodeConnection
from gftpd.frontend.nodes.pool import NodePool
from gftpd.frontend.state.worker import StateWorker
from gftpd.ipc.messages import SaveUpload, UpdateInterruptedPaths
from gftpd.state.records import UploadRecord, UploadState
from gftpd.state.store import StateStore

_MAX_INVALIDATED_RECORDS_PER_PATH = 16
_RECENT_SECONDS = 30.0
"""How far `load_recent_interrupted_paths` looks back, to allow for differences between clocks."""


class _RunningUpload(NamedTuple):
    node: NodeConnection
    path: str
    modified_time: float
    """The `modified_time` of the last record from `node`. It identifies the upload's session."""


class UploadRegistry:
    """A record is running only while the node that saved it as RUNNING is connected, or, for a record of
    another endpoint, while that endpoint is in the cluster.

    The methods that take a `StateStore` run on the worker thread.
    """

    def __init__(self, worker: StateWorker, pool: NodePool) -> None:
        self._worker, self._pool = worker, pool
        self._running: dict[str, _RunningUpload] = {}
        """By record id."""
        self._ids_to_invalidate: set[str] = set()
        """The running uploads that are invalidated if they end as interrupted."""
        self._interrupted_paths: set[str] = set()
        """A superset of the paths with an interrupted upload. An extra path only costs a request."""

    async def load_interrupted_paths(self) -> None:
        """Load all paths with an unfinished upload, and drop those that other endpoints have finished."""
        known_paths = set(self._interrupted_paths)
        paths = await self._worker.run(StateStore.list_unfinished_paths)
        self._remove_interrupted_paths(known_paths - paths)
        self.add_interrupted_paths(paths)

    async def load_recent_interrupted_paths(self) -> None:
        """Load the paths whose uploads other endpoints have just recorded as interrupted."""
        since = time.time() - _RECENT_SECONDS
        self.add_interrupted_paths(await self._worker.run(lambda store: store.list_interrupted_paths(since)))

    def send_interrupted_paths(self, node: NodeConnection) -> None:
        node.send(UpdateInterruptedPaths(added=tuple(self._interrupted_paths)))

    def release_uploads(self, node: NodeConnection) -> None:
        """Treat the uploads of `node`, which is lost, as interrupted."""
        lost = {record_id: upload.path for record_id, upload in self._running.items() if upload.node is node}
        for record_id in lost:
            del self._running[record_id]
        self._ids_to_invalidate.difference_update(lost)
        self.add_interrupted_paths(lost.values())

    def update_state(self, store: StateStore, records: list[UploadRecord]) -> list[UploadRecord]:
        """Mark those of `records` as interrupted that are stored as running but have no node."""
        has_endpoint = cache(store.cluster.has_endpoint)
        for record in records:
            is_own = record.endpoint == store.endpoint_id
            if record.state is UploadState.RUNNING and not (
                record.id in self._running if is_own else has_endpoint(record.endpoint)
            ):
                record.state = UploadState.INTERRUPTED
        return records

    async def find_records(self, path: str, is_directory: bool) -> list[UploadRecord]:
        find = StateStore.find_unfinished_uploads_below if is_directory else StateStore.find_uploads
        if is_directory and not (self._worker.endpoint_id or self._may_have_uploads_below(path)):
            return []
        return await self._worker.run(lambda store: self.update_state(store, find(store, path)))

    async def save_record(
        self, node: NodeConnection, request: SaveUpload, is_postponed: bool = False
    ) -> None:
        """Save the record of `request`. Raise EBUSY if another session is running or has changed it."""
        record, expected_time = request.record, request.expected_modified_time
        record.endpoint, running = self._worker.endpoint_id, self._running.get(record.id)
        if running and (running.node is not node or expected_time not in (None, running.modified_time)):
            raise _make_busy_error()
        is_running = record.state is UploadState.RUNNING
        if is_running:
            self._running[record.id] = running = _RunningUpload(node, record.path, record.modified_time)
            if record.durable_extents:  # so that the nodes report a delete that precedes its interruption
                self.add_interrupted_paths([record.path])
        elif record.id in self._ids_to_invalidate:
            self._ids_to_invalidate.remove(record.id)
            if record.state is UploadState.INTERRUPTED:
                record.mark_invalidated()
        is_rejected = False
        try:
            is_rejected, has_predecessor = await self._worker.run(
                partial(_save_and_find_predecessor, request), request.is_durable, is_postponed
            )
        except Failure:
            if not is_running:  # the stored record may still be RUNNING, which now means interrupted
                self.add_interrupted_paths([record.path])
            raise
        finally:
            if running and (is_rejected or not is_running) and self._running.get(record.id) is running:
                del self._running[record.id]
                self._ids_to_invalidate.discard(record.id)
        if is_rejected:
            raise _make_busy_error()
        if record.state is UploadState.INTERRUPTED or has_predecessor:
            self.add_interrupted_paths([record.path])
        elif not is_running and record.path in self._interrupted_paths:
            await self.change_records([record.path], lambda _: None)

    def invalidate_on_exit(self, path: str) -> None:
        """Invalidate the running uploads of `path` once they end. Call it if they have no client."""
        self._ids_to_invalidate.update(key for key, upload in self._running.items() if upload.path == path)

    async def invalidate_records(self, path: str, owner: Identity | None) -> list[UploadRecord]:
        """Invalidate the records of `path`, or only those of `owner`, and return them."""
        records: list[UploadRecord] = []

        def invalidate_in_store(store: StateStore) -> None:
            found = self.update_state(store, store.find_uploads(path))
            records[:] = [record for record in found if owner is None or record.is_owned_by(owner)]
            for record in records:
                _invalidate_record(store, record)

        await self.change_records([path], invalidate_in_store)
        return records

    async def invalidate_records_below(self, directory: str, new_directory: str | None) -> None:
        def invalidate_in_store(store: StateStore) -> None:
            for record in self.update_state(store, store.find_unfinished_uploads_below(directory)):
                if new_directory:
                    record.moved_path = new_directory + record.path.removeprefix(directory)
                _invalidate_record(store, record)

        await self.change_records(
            [path for path in self._interrupted_paths if is_below(path, directory)], invalidate_in_store
        )

    async def change_records(self, paths: list[str], change: Callable[[StateStore], object]) -> None:
        """Run `change`, and tell the nodes which of `paths` then have no unfinished upload."""

        def change_and_list_finished(store: StateStore) -> list[str]:
            change(store)
            return [
                path for path in paths if not any(record.is_unfinished for record in store.find_uploads(path))
            ]

        self._remove_interrupted_paths(await self._worker.run(change_and_list_finished))

    def _may_have_uploads_below(self, directory: str) -> bool:
        running_paths = (upload.path for upload in self._running.values())
        return any(
            is_below(path, directory) for paths in (running_paths, self._interrupted_paths) for path in paths
        )

    def add_interrupted_paths(self, paths: Iterable[str]) -> None:
        if added := set(paths) - self._interrupted_paths:
            self._interrupted_paths |= added
            self._pool.broadcast_message(UpdateInterruptedPaths(added=tuple(added)))

    def _remove_interrupted_paths(self, paths: Iterable[str]) -> None:
        if removed := self._interrupted_paths.intersection(paths):
            self._interrupted_paths -= removed
            self._pool.broadcast_message(UpdateInterruptedPaths(removed=tuple(removed)))


def _save_and_find_predecessor(request: SaveUpload, store: StateStore) -> tuple[bool, bool]:
    """Return whether `request` is rejected, and whether it starts an upload beside an interrupted one.

    The node must invalidate that one next, and another endpoint may have only just recorded it.
    """
    record = request.record
    is_new = record.state is UploadState.RUNNING and not record.durable_extents
    is_rejected = not _save_if_unchanged(store, request)
    return is_rejected, bool(store.endpoint_id) and is_new and store.has_interrupted_upload(record.path)


def _save_if_unchanged(store: StateStore, request: SaveUpload) -> bool:
    """Return False if the stored record is not the expected one, or another endpoint has resumed it."""
    record, expected_time = request.record, request.expected_modified_time
    if expected_time is not None:
        if not store.lock_unchanged_upload(record.id, expected_time):
            return False
    elif (
        store.endpoint_id and (stored := store.lock_upload(record.id)) and stored.endpoint != record.endpoint
    ):
        return False
    store.save_upload(record)
    if record.state is UploadState.INVALIDATED and record.marker_history:
        _limit_invalidated_records(store, record.path)
    return True


def _invalidate_record(store: StateStore, record: UploadRecord) -> None:
    is_valid = record.state in (UploadState.INTERRUPTED, UploadState.PUBLISHED)
    if is_valid and store.lock_unchanged_upload(record.id, record.modified_time):
        record.mark_invalidated()
        record.modified_time = time.time()
        store.save_upload(record)
        _limit_invalidated_records(store, record.path)


def _limit_invalidated_records(store: StateStore, path: str) -> None:
    records = [record for record in store.find_uploads(path) if record.state is UploadState.INVALIDATED]
    for record in records[:-_MAX_INVALIDATED_RECORDS_PER_PATH]:
        if not record.has_staged_data:
            store.delete_upload(record.id)


def _make_busy_error() -> Failure:
    return Failure("another session is resuming that upload", errno.EBUSY)
