"""Counts the ended transfers and the audited operations.

It uses plain integers, since it runs for every small file.
"""

import errno
import time
from bisect import bisect_left
from collections import Counter, defaultdict, deque

from gftpd.dsi import Direction
from gftpd.frontend.monitoring.status import FailureRecord
from gftpd.ipc.messages import AuditRecord
from gftpd.runtime.formatting import escape_unprintable

DURATION_BOUNDS_SECONDS = (0.01, 0.1, 1.0, 10.0, 60.0, 600.0, 3600.0)
_MAX_RECENT_FAILURES = 25
_MAX_RECENT_LOGIN_FAILURES = 10
_MAX_TEXT_LENGTH = 1000
_ROUTINE_FAILURES = (("delete", "ENOENT"), ("rmdir", "ENOENT"), ("mkdir", "EEXIST"), ("mkdir", "ENOENT"))
"""Clients such as gfal2 cause these while they prepare a destination."""


class TransferCounters:
    """The transfers of one export in one direction."""

    def __init__(self) -> None:
        self.bytes = 0
        self.failures: Counter[str] = Counter()
        self.duration_buckets = [0] * (len(DURATION_BOUNDS_SECONDS) + 1)
        """The number of successful transfers in each bucket of `DURATION_BOUNDS_SECONDS`."""
        self.seconds = 0.0

    def count_success(self, byte_count: int, seconds: float) -> None:
        self.bytes += byte_count
        self.seconds += seconds
        self.duration_buckets[bisect_left(DURATION_BOUNDS_SECONDS, seconds)] += 1


class TransferStatistics:
    def __init__(self) -> None:
        self.counters: defaultdict[tuple[str, Direction], TransferCounters] = defaultdict(TransferCounters)
        """By export path and direction. The path is empty for a listing, and if access was denied."""
        self.recent_failures: deque[FailureRecord] = deque(maxlen=_MAX_RECENT_FAILURES)
        self.recent_rejections: deque[FailureRecord] = deque(maxlen=_MAX_RECENT_FAILURES)
        """The namespace operations that failed or were refused."""
        self.recent_login_failures: deque[FailureRecord] = deque(maxlen=_MAX_RECENT_LOGIN_FAILURES)
        self.login_failure_counts = {"gridftp": 0, "https": 0}
        self.audit_counts: Counter[tuple[str, str, str]] = Counter()
        """By export path, operation and result."""

    def count_failure(self, export: str, direction: Direction, byte_count: int, code: int) -> None:
        counters = self.counters[export, direction]
        counters.bytes += byte_count
        counters.failures[errno.errorcode.get(code, "EIO")] += 1

    def count_audit_record(self, record: AuditRecord) -> None:
        """Count `record`, and list its failure unless that only says that there was nothing to do."""
        self.audit_counts[record.export, record.operation, record.result] += 1
        if record.error and (record.operation, record.errno) not in _ROUTINE_FAILURES:
            user = record.user or record.subject
            self.recent_rejections.appendleft(
                _create_failure_record(record.operation, record.path, user, record.client, record.error)
            )

    def count_login_failure(self, protocol: str, client: str, cause: str) -> None:
        self.login_failure_counts[protocol] += 1
        self.recent_login_failures.appendleft(_create_failure_record(protocol, "", "", client, cause))

    def record_failure(self, verb: str, path: str, user: str, client: str, cause: str) -> None:
        self.recent_failures.appendleft(_create_failure_record(verb, path, user, client, cause))


def _create_failure_record(*texts: str) -> FailureRecord:
    return FailureRecord(time.time(), *(escape_unprintable(text[:_MAX_TEXT_LENGTH]) for text in texts))
