"""A node's part of space accounting: it accumulates changes, reports them, and reserves quota for uploads."""

import errno
import random
import threading
import time
from collections import Counter, deque
from collections.abc import Callable

from gftpd.config.exports import Export
from gftpd.dsi import Failure
from gftpd.ipc.frontend_client import FrontEndClient
from gftpd.ipc.messages import ExportTotals, SynchronizeUsage, UsageReport, UsageTotals
from gftpd.runtime.job import POLL_SECONDS, Job
from gftpd.state.usage import UsageChange, clamp_bytes

_SYNCHRONIZE_TIMEOUT_SECONDS = 10.0
_RESERVATION_ATTEMPTS = 3
_MAX_RETRY_DELAY_SECONDS = 0.05
_NO_TOTALS = ExportTotals()


class UsageCounter:
    """Thread-safe. The usage that it knows is the front end's totals plus its own later changes."""

    def __init__(self, frontend: FrontEndClient) -> None:
        self.changes: deque[tuple[str, int]] = deque()
        """Operations append their export's path and their change in bytes, which needs no lock."""
        self._frontend = frontend
        self._lock, self._synchronize_lock = threading.Lock(), threading.Lock()
        self._totals = UsageTotals(0, 1, {})
        self._unreported: dict[str, UsageChange] = {}
        self._unacknowledged: deque[UsageReport] = deque()
        self._last_report = UsageReport(0, {}, {})
        self._reserved_bytes = Counter[str]()
        self._allowances: dict[str, int] = {}
        """How much more may be reserved without a request, until the next totals arrive."""

    def send_report(self) -> None:
        """Send the changes and the reservations to the front end, unless it already has them."""
        with self._lock:
            self._collect_changes()
            reservations = {path: clamp_bytes(size) for path, size in self._reserved_bytes.items() if size}
            if self._unreported or reservations != self._last_report.reservations:
                self._last_report = UsageReport(self._last_report.number + 1, self._unreported, reservations)
                self._unreported = {}
                self._unacknowledged.append(self._last_report)
                self._frontend.send(0, self._last_report)

    def apply_totals(self, totals: UsageTotals) -> None:
        with self._lock:
            self._totals, self._allowances = totals, {}
            while self._unacknowledged and self._unacknowledged[0].number <= totals.report_number:
                self._unacknowledged.popleft()

    def get_totals(self, export: Export) -> ExportTotals:
        return self._totals.exports.get(export.path, _NO_TOTALS)

    def find_used_bytes(self, export: Export) -> int | None:
        """Return the usage of `export`, or None if it has not been scanned."""
        with self._lock:
            return self._get_used_bytes(export) if self.get_totals(export).is_known else None

    def try_reserve(self, export: Export, byte_count: int) -> bool:
        """Reserve `byte_count` bytes if that is safe without knowing what the other nodes have just done."""
        assert export.quota_bytes is not None
        with self._lock:
            if (allowance := self._allowances.get(export.path)) is None:
                headroom = (
                    export.quota_bytes - self._get_used_bytes(export) - self._get_reserved_bytes(export)
                )
                allowance = min(headroom // 4, export.quota_bytes // 100) // self._totals.node_count
            if byte_count > allowance:
                return False
            self._allowances[export.path] = allowance - byte_count
            self._reserved_bytes[export.path] += byte_count
            return True

    def reserve_or_raise(self, export: Export, byte_count: int, file_size: int, job: Job) -> None:
        """Reserve `byte_count` bytes of an upload of `file_size` bytes, with the totals of all nodes."""
        while not self._synchronize_lock.acquire(timeout=POLL_SECONDS):
            job.record_activity_or_raise()
        try:
            self._reserve_with_retries(export, byte_count, file_size, job)
        finally:
            self._synchronize_lock.release()

    def adjust_reservation(self, export: Export, byte_count: int) -> None:
        with self._lock:
            self._reserved_bytes[export.path] += byte_count

    def _reserve_with_retries(self, export: Export, byte_count: int, file_size: int, job: Job) -> None:
        """Announce the reservation, and then check it. Two nodes that reject each other's try again."""
        assert export.quota_bytes is not None
        for attempt in range(_RESERVATION_ATTEMPTS):
            time.sleep(attempt and random.uniform(0, _MAX_RETRY_DELAY_SECONDS))
            self.adjust_reservation(export, byte_count)
            try:
                self._frontend.send_request(
                    SynchronizeUsage(), job.record_activity_or_raise, _SYNCHRONIZE_TIMEOUT_SECONDS
                )
            except BaseException:
                self.adjust_reservation(export, -byte_count)
                raise
            with self._lock:
                used_bytes, reserved_bytes = self._get_used_bytes(export), self._get_reserved_bytes(export)
                excess_bytes = used_bytes + reserved_bytes - export.quota_bytes
                if excess_bytes <= 0:
                    return
                self._reserved_bytes[export.path] -= byte_count
            if excess_bytes > self.get_totals(export).reserved_bytes:
                break
        # gfal2 derives an errno from any word of the message, so it names no path.
        raise Failure(
            f"upload of {file_size} bytes exceeds export.quota_bytes ({used_bytes} of {export.quota_bytes}"
            f" used, {reserved_bytes - byte_count} reserved for running uploads)",
            errno.EDQUOT,
        )

    def _collect_changes(self) -> None:
        changes, unreported = self.changes, self._unreported
        added, removed = Counter[str](), Counter[str]()
        for _ in range(len(changes)):
            path, byte_count = changes.popleft()
            if byte_count > 0:
                added[path] += byte_count
            elif byte_count:
                removed[path] -= byte_count
        for path in added.keys() | removed.keys():
            unreported[path] = unreported.get(path, UsageChange()).add_change(
                UsageChange(added[path], removed[path])
            )

    def _get_used_bytes(self, export: Export) -> int:
        self._collect_changes()
        batches = self._unreported, *(report.changes for report in self._unacknowledged)
        net_bytes = sum(batch[export.path].net_bytes for batch in batches if export.path in batch)
        return max(self.get_totals(export).used_bytes + net_bytes, 0)

    def _get_reserved_bytes(self, export: Export) -> int:
        return self.get_totals(export).reserved_bytes + self._reserved_bytes[export.path]


class QuotaReservation:
    """The quota that one upload holds: the size of its file, less that of the file that it replaces."""

    def __init__(
        self, counter: UsageCounter, export: Export, job: Job, old_size: int | Callable[[], int]
    ) -> None:
        """A function for `old_size` may cost a request to the store, so it is called only near the quota."""
        self._counter, self._export, self._job = counter, export, job
        self._old_size = self._initial_old_size = old_size
        self._lock = threading.Lock()
        self._reserved_bytes = 0
        self._is_released = False

    def extend_to(self, file_size: int) -> None:
        """Reserve the quota for a file of `file_size` bytes, or raise EDQUOT."""
        counter, export = self._counter, self._export
        with self._lock:
            byte_count = (
                file_size - (0 if callable(self._old_size) else self._old_size) - self._reserved_bytes
            )
            if byte_count <= 0 or not file_size or self._is_released:
                return
            if not counter.try_reserve(export, byte_count):
                if callable(self._old_size):
                    self._old_size = self._old_size()
                    byte_count -= self._old_size
                if byte_count <= 0:
                    return
                counter.reserve_or_raise(export, byte_count, file_size, self._job)
            self._reserved_bytes += byte_count

    def confirm_size(self, file_size: int) -> None:
        """As `extend_to`, but look up the old size again, since that file may have been renamed."""
        with self._lock:
            if self._old_size:
                self._old_size = self._initial_old_size
        self.extend_to(file_size)

    def release(self) -> None:
        with self._lock:
            self._counter.adjust_reservation(self._export, -self._reserved_bytes)
            self._reserved_bytes, self._is_released = 0, True
