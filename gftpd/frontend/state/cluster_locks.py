"""The path locks of an endpoint in a cluster. A lock is taken in memory first, and then in the database."""

import secrets
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

from gftpd.dsi import Failure, Unavailable
from gftpd.frontend.reactor_utils import reactor
from gftpd.state.cluster_tables import StoredLock
from gftpd.state.path_locks import PathLocks
from gftpd.state.store import StateStore

_MAX_NEW_LOCKS_PER_TRANSACTION = 200


@dataclass(eq=False)
class _ClusterLock:
    row: StoredLock
    on_resolved: Callable[[], None] | None
    """None once the lock has been granted, or has failed."""
    blocker_ids: set[str] | None = None
    """The earlier locks of any endpoint that conflict with this one. None until the row is stored."""
    error: Failure | None = None
    holder_count: int = 1


class LockResults(NamedTuple):
    blocker_ids: list[set[str]]
    """For each new lock."""
    ended_ids: set[str]
    interrupted_paths: list[str]
    """The paths of new exclusive locks that have an interrupted upload."""


class LockBatch(NamedTuple):
    """The work for one transaction."""

    new_locks: list[_ClusterLock]
    released_ids: set[str]
    awaited_ids: set[str]

    @property
    def needs_durability(self) -> bool:
        """True if a crash of the database could otherwise lose an exclusive lock that is in use."""
        return not all(lock.row.is_shared for lock in self.new_locks)

    def run_in_store(self, store: StateStore) -> LockResults:
        rows = [lock.row for lock in self.new_locks]
        store.cluster.remove_locks(self.released_ids)
        blocker_ids = store.cluster.add_locks(store.endpoint_id, rows) if rows else []
        ended_ids = self.awaited_ids - store.cluster.find_existing_locks(self.awaited_ids)
        paths = [path for row in rows if not row.is_shared for path in row.paths]
        return LockResults(blocker_ids, ended_ids, list(filter(store.has_interrupted_upload, paths)))


class ClusterPathLocks(PathLocks):
    """`on_granted` is also called if the database fails, so its caller must use `get_lease_seconds`."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called when there is work for `take_batch`."""
        super().__init__()
        self.lease_deadline = 0.0
        """The time until which nodes may start changes under this endpoint's locks."""
        self._on_change = on_change
        self._locks: dict[Hashable, _ClusterLock] = {}
        self._reentrant_keys: dict[tuple[str, ...], set[Hashable]] = {}
        """By paths."""
        self._unstored: dict[_ClusterLock, None] = {}
        self._blocked: dict[_ClusterLock, None] = {}
        self._released_ids: set[str] = set()

    @property
    def has_changes(self) -> bool:
        return bool(self._unstored or self._released_ids)

    @property
    def has_new_requests(self) -> bool:
        return bool(self._unstored)

    @property
    def has_blocked_locks(self) -> bool:
        return bool(self._blocked)

    @property
    def has_exclusive_locks(self) -> bool:
        return any(map(self.is_held_exclusively, self._locks))

    def request_lock(
        self,
        key: Hashable,
        paths: tuple[str, ...],
        is_shared: bool,
        on_granted: Callable[[], None],
        is_reentrant: bool = False,
    ) -> None:
        lock = _ClusterLock(StoredLock(secrets.token_hex(12), paths, is_shared), on_granted)
        queue_lock = partial(self._queue_lock, key, lock, is_reentrant)
        super().request_lock(key, paths, is_shared, queue_lock, is_reentrant)

    def release_lock(self, key: Hashable) -> None:
        if lock := self._locks.pop(key, None):
            lock.holder_count -= 1
            if reentrant_keys := self._reentrant_keys.get(lock.row.paths):
                reentrant_keys.discard(key)
                if not reentrant_keys:
                    del self._reentrant_keys[lock.row.paths]
            if not lock.holder_count:
                lock.on_resolved = None
                self._blocked.pop(lock, None)
                if lock in self._unstored:
                    del self._unstored[lock]
                elif lock.blocker_ids is not None or not lock.error:
                    self._released_ids.add(lock.row.id)
        super().release_lock(key)
        self._on_change()

    def get_lease_seconds(self, key: Hashable) -> float:
        lock, seconds = self._locks.get(key), self.lease_deadline - reactor.seconds()
        if lock and lock.row.is_shared:
            return 0.0 if lock.error else max(seconds, 0.0)
        if lock and lock.error:
            raise lock.error
        if lock is None or seconds <= 0:
            raise Unavailable("this endpoint could not renew its path locks in cluster.database")
        return float(seconds)

    def is_held_exclusively(self, key: Hashable) -> bool:
        lock = self._locks.get(key)
        return bool(lock and not (lock.row.is_shared or lock.on_resolved or lock.error))

    def list_lock_ids(self) -> set[str]:
        """Return the row ids of all locks that have not been released."""
        return {lock.row.id for lock in self._locks.values()}

    def take_batch(self) -> LockBatch:
        """Return the next work. Pass it to `finish_batch` or `fail_batch` before taking more."""
        new_locks = list(islice(self._unstored, _MAX_NEW_LOCKS_PER_TRANSACTION))
        for lock in new_locks:
            del self._unstored[lock]
        awaited_ids = {blocker_id for lock in self._blocked for blocker_id in lock.blocker_ids or ()}
        return LockBatch(new_locks, set(self._released_ids), awaited_ids)

    def finish_batch(self, batch: LockBatch, results: LockResults) -> None:
        self._released_ids -= batch.released_ids
        for lock, blocker_ids in zip(batch.new_locks, results.blocker_ids, strict=True):
            lock.blocker_ids = blocker_ids
            if lock.holder_count:
                self._blocked[lock] = None
        for lock in list(self._blocked):
            assert lock.blocker_ids is not None
            lock.blocker_ids -= results.ended_ids
            if not lock.blocker_ids:
                self._resolve_lock(lock, None)

    def fail_batch(self, batch: LockBatch, error: Failure) -> None:
        """Fail the requests that wait, after a transaction that may or may not have been committed."""
        for lock in batch.new_locks:
            lock.blocker_ids = set()  # so that its row is deleted
        self.fail_requests(error, *batch.new_locks)

    def fail_requests(self, error: Failure, *other_locks: _ClusterLock) -> None:
        """Fail the requests that wait. The granted locks remain, until their lease ends."""
        unstored, self._unstored = self._unstored, {}
        for lock in (*other_locks, *self._blocked, *unstored):
            self._resolve_lock(lock, error)

    def fail_stored_locks(self, error: Failure) -> None:
        """End the locks whose rows another endpoint may have deleted."""
        for lock in list(self._locks.values()):
            if lock.blocker_ids is not None:
                self._resolve_lock(lock, error)

    def _queue_lock(self, key: Hashable, lock: _ClusterLock, is_reentrant: bool) -> None:
        """Queue `lock`, which is now held in memory, for the database."""
        reentrant_locks = (self._locks[other] for other in self._reentrant_keys.get(lock.row.paths, ()))
        outer_lock = next((other for other in reentrant_locks if not other.on_resolved), None)
        if is_reentrant:
            self._reentrant_keys.setdefault(lock.row.paths, set()).add(key)
        if outer_lock:  # a row of its own could wait for a writer that waits for `outer_lock`
            outer_lock.holder_count += 1
            self._locks[key] = outer_lock
            self._resolve_lock(lock, None)
        else:
            self._locks[key], self._unstored[lock] = lock, None
            self._on_change()

    def _resolve_lock(self, lock: _ClusterLock, error: Failure | None) -> None:
        self._blocked.pop(lock, None)
        on_resolved, lock.on_resolved, lock.error = lock.on_resolved, None, lock.error or error
        if on_resolved:
            on_resolved()
