"""Path locks, for storage that cannot make a check and a change one atomic step."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from gftpd.state.lock_table import LockTable


class _LockRequest(NamedTuple):
    paths: tuple[str, ...]
    paths_and_ancestors: set[str]
    is_shared: bool
    on_granted: Callable[[], None]
    is_reentrant: bool


class _LockedPaths:
    """The paths of a set of lock requests, indexed so that a conflict check is linear in the path depth."""

    def __init__(self) -> None:
        self._exclusive: dict[str, int] = {}
        self._subtrees: dict[str, int] = {}
        """The number of locks of either kind on each path or below it."""

    def add(self, request: _LockRequest, count: int = 1) -> None:
        if not request.is_shared:
            _add_counts(self._exclusive, request.paths, count)
        _add_counts(self._subtrees, request.paths_and_ancestors, count)

    def has_conflict(self, request: _LockRequest) -> bool:
        return not (
            self._exclusive.keys().isdisjoint(request.paths_and_ancestors)
            and (request.is_shared or self._subtrees.keys().isdisjoint(request.paths))
        )


class PathLocks:
    """Grants locks in the order of their requests, for one thread.

    An exclusive lock covers a path and everything below it. A shared lock covers one path. All paths of a
    request are granted together, so crossed renames cannot deadlock.
    """

    def __init__(self, table: LockTable | None = None) -> None:
        """`table` is kept current with the exclusive locks."""
        self.table = table
        self._granted: dict[Hashable, _LockRequest] = {}
        self._waiting: dict[Hashable, _LockRequest] = {}
        self._granted_paths, self._waiting_paths = _LockedPaths(), _LockedPaths()
        self._reentrant_paths: dict[str, int] = {}

    @property
    def has_waiters(self) -> bool:
        return bool(self._waiting)

    def request_lock(
        self,
        key: Hashable,
        paths: tuple[str, ...],
        is_shared: bool,
        on_granted: Callable[[], None],
        is_reentrant: bool = False,
    ) -> None:
        """Call `on_granted` once the lock is held, which may be before this returns.

        While a shared lock with `is_reentrant` is held, shared requests for its paths skip the queue. Its
        holder waits for such requests, which would otherwise deadlock behind a writer that waits for it.
        """
        request = _LockRequest(paths, _collect_ancestors(paths), is_shared, on_granted, is_reentrant)
        if self._grant_or_queue(key, request):
            on_granted()

    def release_lock(self, key: Hashable) -> None:
        """Release the lock `key`, or withdraw its request. An unknown key is ignored."""
        if request := self._granted.pop(key, None):
            self._granted_paths.add(request, -1)
            self._count_reentrant_paths(request, -1)
            if self.table and not request.is_shared:
                self.table.remove_lock(request.paths)
            if not self._waiting:
                return
        elif not self._waiting.pop(key, None):
            return
        waiting, self._waiting, self._waiting_paths = self._waiting, {}, _LockedPaths()
        granted = [request for key, request in waiting.items() if self._grant_or_queue(key, request)]
        for request in granted:
            request.on_granted()

    def get_lease_seconds(self, key: Hashable) -> float | None:
        """Return for how long other endpoints respect the granted lock `key`, or None without a cluster.

        If they do not, return 0 for a shared lock, and raise `Failure` for an exclusive one.
        """
        return None

    def list_keys(self) -> list[Hashable]:
        return [*self._waiting, *self._granted]

    def _grant_or_queue(self, key: Hashable, request: _LockRequest) -> bool:
        skips_queue = request.is_shared and all(path in self._reentrant_paths for path in request.paths)
        if self._granted_paths.has_conflict(request) or (
            not skips_queue and self._waiting_paths.has_conflict(request)
        ):
            self._waiting[key] = request
            self._waiting_paths.add(request)
            return False
        self._granted[key] = request
        self._granted_paths.add(request)
        self._count_reentrant_paths(request, 1)
        if self.table and not request.is_shared:
            self.table.add_lock(request.paths)
        return True

    def _count_reentrant_paths(self, request: _LockRequest, count: int) -> None:
        if request.is_reentrant:
            _add_counts(self._reentrant_paths, request.paths, count)


def list_ancestors(path: str) -> Iterator[str]:
    """Yield `path` and each of its parents. The root is yielded as "" unless it is `path` itself."""
    yield path
    while path:
        path = path.rpartition("/")[0]
        yield path


def _collect_ancestors(paths: tuple[str, ...]) -> set[str]:
    """Return the union of `list_ancestors` for `paths`, visiting each shared parent once."""
    ancestors = set()
    for path in paths:
        while path not in ancestors:
            ancestors.add(path)
            path = path.rpartition("/")[0]
    return ancestors


def _add_counts(counts: dict[str, int], keys: Iterable[str], count: int) -> None:
    for key in keys:
        if total := counts.pop(key, 0) + count:
            counts[key] = total
