"""One operation on one export: its resource limit, its path locks and its transfer events."""

import errno
import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple, TypeVar

from gftpd.config.exports import Export
from gftpd.dsi import DSI, Denied, Direction, Entry, LockingDSI, Phase, Source, TransferEvent, Unavailable
from gftpd.ipc.errors import get_errno
from gftpd.ipc.messages import LockPaths, UnlockPaths
from gftpd.runtime.job import Job
from gftpd.storage.backends import run_cleanup
from gftpd.storage.context import StorageContext
from gftpd.storage.lock_lease import LockLease
from gftpd.storage.usage import QuotaReservation

T = TypeVar("T")

_PROGRESS_INTERVAL_SECONDS = 1.0
_transfer_ids = itertools.count(1)


@cache
def _is_locking_dsi(dsi_type: type) -> bool:
    """Cached, since a subclass test of an abstract class is slow."""
    return issubclass(dsi_type, LockingDSI)


class ExportSession(NamedTuple):
    """An export as one identity uses it."""

    export: Export
    dsi: DSI
    operations: set[object]
    """The running operations of all identities."""


class ExportOperation:
    """Counts against `export.max_operations` until `close`."""

    reservation: QuotaReservation | None = None
    """The quota that an upload holds until `close`."""
    is_preparing_commit = False
    """True from the request for a commit's path lock until the commit reaches the sink."""
    _lock_call = 0
    _lease: LockLease | None = None
    _transfer: tuple[int, Direction] | None = None

    def __init__(
        self, context: StorageContext, session: ExportSession, full_path: str, path: str, job: Job
    ) -> None:
        """`full_path` is in the endpoint's namespace, and `path` within the export."""
        self.context, self.full_path, self.path, self.job = context, full_path, path, job
        self.export, self.dsi, self._operations = session
        if len(self._operations) >= self.export.max_operations:
            raise Unavailable(
                f"too many operations are waiting for this export's storage"
                f" (export.max_operations is {self.export.max_operations})"
            )
        self._operations.add(self)

    def close(self, is_success: bool = True) -> None:
        self._operations.discard(self)
        if self._lock_call:
            self.unlock_paths()
        if self.reservation:
            self.reservation.release()
        if self._transfer:
            self.job.on_progress = None
            run_cleanup(lambda: self._send_event(Phase.FINISHED if is_success else Phase.ABORTED))

    @property
    def locking_dsi(self) -> LockingDSI | None:
        return self.dsi if _is_locking_dsi(type(self.dsi)) else None  # type: ignore[return-value]

    def to_full_path(self, path: str) -> str:
        """Convert a path within the export to one in the endpoint's namespace."""
        return self.export.path if path == "/" else self.export.path.rstrip("/") + path

    def find_entry(self, path: str) -> Entry | None:
        """Return the entry of `path` within the export, or None if there is none."""
        try:
            return self.dsi.stat(path)
        except OSError as error:
            if get_errno(error) in (errno.ENOENT, errno.ENOTDIR):
                return None
            raise

    def get_file_size(self, path: str) -> int:
        """Return the bytes that `path` adds to the usage: 0 unless it is a regular file."""
        try:
            entry = self.dsi.stat(path)
        except OSError:
            return 0
        return 0 if entry.is_dir or entry.link else entry.size

    def reserve_quota(self, file_size: int, old_size: int | Callable[[], int]) -> None:
        """Hold the quota for a file of `file_size` bytes that replaces `old_size` bytes, or raise EDQUOT."""
        self.reservation = QuotaReservation(self.context.usage, self.export, self.job, old_size)
        self.reservation.extend_to(file_size)

    def record_usage_change(self, byte_count: int) -> None:
        self.context.usage.changes.append((self.export.path, byte_count))

    def lock_paths(self, *full_paths: str, is_shared: bool = False) -> bool:
        """Take path locks from the state store. They are held until `unlock_paths` or `close`.

        Return False for a shared lock that only this endpoint respects, since its cluster's database failed.
        """
        frontend, job = self.context.frontend, self.job
        request = frontend.start_request(LockPaths(full_paths, is_shared))
        self._lock_call, timeout = request.call, self.context.limits.stall_timeout
        lease_seconds = request.wait_for_response(job.record_activity_or_raise, timeout).lease_seconds
        if lease_seconds is not None and not is_shared:
            self._lease = LockLease(frontend, request.call, job, request.start_time, lease_seconds)
            self._lease.start_enforcing()
        return lease_seconds != 0

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Lock the operation's path for the block. After an error, the lock lasts until `close`."""
        self.lock_paths(self.full_path)
        yield
        self.unlock_paths()

    def adopt_lock(self, call: int) -> None:
        """Hold the lock that the request `call` has taken until `unlock_paths` or `close`."""
        self._lock_call = call

    def unlock_paths(self) -> None:
        call, self._lock_call = self._lock_call, 0
        if self._lease:
            self._lease.stop_enforcing()
            self._lease = None
        if call:
            self.context.frontend.send(call, UnlockPaths())

    def stat(self) -> Entry:
        if self.dsi.needs_read_lock and self.export.write:
            return self._read_between_writes(self.dsi.stat, lambda _entry: None)
        return self.dsi.stat(self.path)

    def open_source(self) -> Source:
        if not (self.dsi.needs_read_lock and self.export.write):
            return self.dsi.send(self.path)
        source = self._read_between_writes(self.dsi.send, lambda source: run_cleanup(source.close))
        self.unlock_paths()
        return source

    def start_transfer(self, direction: Direction, is_encrypted: bool) -> None:
        """Send the plugin STARTED now, PROGRESS as blocks pass, and FINISHED or ABORTED from `close`."""
        if self.export.require_encryption and not is_encrypted:
            raise Denied("this export requires encrypted data (PROT P, as with -dcpriv)")
        if type(self.dsi).trev is not DSI.trev:
            self._transfer = next(_transfer_ids), direction
            self._next_progress_time = time.monotonic() + _PROGRESS_INTERVAL_SECONDS
            self.job.on_progress = self._send_progress
            self._send_event(Phase.STARTED)

    def _read_between_writes(self, read: Callable[[str], T], discard: Callable[[T], None]) -> T:
        """Return the result of a call of `read` that overlapped no exclusive lock of the path.

        The first attempt takes no lock, if the lock table can validate it. `discard` gets an invalid result.
        """
        table = self.context.frontend.lock_table
        if table and (generation := table.get_generation(self.full_path)) is not None:
            try:
                result = read(self.path)
            except OSError:
                if table.get_generation(self.full_path) == generation:
                    raise
            else:
                if table.get_generation(self.full_path) == generation:
                    return result
                discard(result)
            self.job.record_activity_or_raise()
        return self._read_under_lock(read)

    def _read_under_lock(self, read: Callable[[str], T]) -> T:
        is_lock_complete = self.lock_paths(self.full_path, is_shared=True)
        try:
            return read(self.path)
        except OSError as error:
            if is_lock_complete or get_errno(error) != errno.ENOENT:
                raise
            raise Unavailable(
                "the file is absent, but another endpoint may be replacing it (cluster.database failed)"
            ) from None

    def _send_progress(self) -> None:
        if (now := time.monotonic()) > self._next_progress_time:
            self._next_progress_time = now + _PROGRESS_INTERVAL_SECONDS
            self._send_event(Phase.PROGRESS)

    def _send_event(self, phase: Phase) -> None:
        assert self._transfer
        self.dsi.trev(TransferEvent(phase, *self._transfer, self.path, self.job.bytes_transferred))
