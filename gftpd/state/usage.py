"""The usage of each export. Every front end adds its changes to it, and a scan corrects it.

A front end is a source. Its batches of changes are numbered, so one that it repeats after a timeout or a
lost connection is added once.
"""

import hashlib
import json
import time
from collections.abc import Mapping
from typing import NamedTuple

from gftpd.config.exports import Export
from gftpd.state.database import Database

MAX_BYTES = 1 << 61
"""The limit of every stored number. A few sparse files could otherwise overflow a BIGINT."""
UNKNOWN_FREE_BYTES = -1
SOURCE_TIMEOUT_SECONDS = 30.0
"""How long after its last batch a source counts as running, and its reservations apply."""
_SOURCE_RETENTION_SECONDS = 30 * 86_400


class UsageChange(NamedTuple):
    added_bytes: int = 0
    removed_bytes: int = 0

    def add_change(self, other: "UsageChange") -> "UsageChange":
        return UsageChange(
            min(self.added_bytes + other.added_bytes, MAX_BYTES),
            min(self.removed_bytes + other.removed_bytes, MAX_BYTES),
        )

    @property
    def net_bytes(self) -> int:
        return self.added_bytes - self.removed_bytes


class ExportUsage(NamedTuple):
    used_bytes: int = 0
    """Negative if more was deleted than counted, as when a file was written without gftpd."""
    added_bytes: int = 0
    """With `removed_bytes`, the sum of all changes modulo `MAX_BYTES`. A scan uses their differences."""
    removed_bytes: int = 0
    scan_time: float = 0.0
    storage_key: str = ""
    """The result of `get_storage_key` at the last scan, or "" if there was none."""

    def is_known(self, export: Export) -> bool:
        return self.storage_key == get_storage_key(export)


def get_storage_key(export: Export, host: str | None = None) -> str:
    """Return a hash of the settings that select the storage of `export`, which may hold secrets."""
    settings = json.dumps([host, export.dsi, export.options], sort_keys=True, default=str)
    return hashlib.sha256(settings.encode()).hexdigest()


def get_free_bytes(export: Export, used_bytes: int, storage_free_bytes: int | None) -> int | None:
    """Return the lesser of the remaining quota and `storage_free_bytes`, or None if there is neither."""
    if export.quota_bytes is None:
        return storage_free_bytes
    remaining_bytes = max(export.quota_bytes - used_bytes, 0)
    return remaining_bytes if storage_free_bytes is None else min(remaining_bytes, storage_free_bytes)


def clamp_bytes(byte_count: int) -> int:
    return max(-MAX_BYTES, min(byte_count, MAX_BYTES))


class UsageTables:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute

    def load_usage(self) -> dict[str, ExportUsage]:
        """Return the usage by export path."""
        return {row[0]: ExportUsage(*row[1:]) for row in self._execute("SELECT * FROM export_usage")}

    def load_reservations(self, excluded_source: str = "") -> list[dict[str, int]]:
        """Return the reserved bytes, by export path, of each other source that is running."""
        rows = self._execute(
            "SELECT reservations FROM usage_sources WHERE id <> ? AND modified_time > ?",
            (excluded_source, time.time() - SOURCE_TIMEOUT_SECONDS),
        )
        return [json.loads(text) for (text,) in rows]

    def add_batch(
        self, source: str, number: int, changes: Mapping[str, UsageChange], reservations: Mapping[str, int]
    ) -> None:
        """Add `changes` unless batch `number` was added before, and replace the source's `reservations`."""
        # The row locks make this batch wait for an earlier attempt of it, and see earlier reservations.
        for path in sorted({*changes, *reservations}):
            self._lock_usage(path)
        rows = self._execute("SELECT batch_number FROM usage_sources WHERE id = ?", (source,))
        if not rows:
            expiry_time = time.time() - _SOURCE_RETENTION_SECONDS
            self._execute("DELETE FROM usage_sources WHERE modified_time < ?", (expiry_time,))
        if not rows or rows[0][0] < number:
            for path, change in changes.items():
                self.add_change(path, change)
        self._execute(
            "INSERT INTO usage_sources VALUES (?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET"
            " batch_number = excluded.batch_number, modified_time = excluded.modified_time,"
            " reservations = excluded.reservations",
            (source, number, time.time(), json.dumps(reservations)),
        )

    def remove_source(self, source: str) -> None:
        self._execute("DELETE FROM usage_sources WHERE id = ?", (source,))

    def add_change(self, export_path: str, change: UsageChange) -> None:
        usage = self._lock_usage(export_path)
        self._execute(
            "UPDATE export_usage SET used_bytes = ?, added_bytes = ?, removed_bytes = ? WHERE path = ?",
            (
                clamp_bytes(usage.used_bytes + change.net_bytes),
                (usage.added_bytes + change.added_bytes) % MAX_BYTES,
                (usage.removed_bytes + change.removed_bytes) % MAX_BYTES,
                export_path,
            ),
        )

    def record_scan(
        self, export: Export, at_start: ExportUsage, scanned_bytes: int, is_complete: bool
    ) -> int:
        """Correct the usage with a scan that began at the usage `at_start`. Return the new used bytes.

        The scan may have seen or missed each concurrent change, so it gives a range for the usage. A count
        within that range is kept, and a scan therefore never makes an exact count inexact. A scan that is
        not complete gives only a lower bound.
        """
        usage = self._lock_usage(export.path)
        added_bytes = (usage.added_bytes - at_start.added_bytes) % MAX_BYTES
        removed_bytes = (usage.removed_bytes - at_start.removed_bytes) % MAX_BYTES
        if usage.is_known(export):
            used_bytes = usage.used_bytes
        elif usage.storage_key:  # the count is that of other storage
            used_bytes = scanned_bytes
        else:  # the count omits the files that existed at first, so it is a lower bound
            used_bytes = max(usage.used_bytes, scanned_bytes)
        used_bytes = max(used_bytes, scanned_bytes - removed_bytes, 0)
        used_bytes = clamp_bytes(min(used_bytes, scanned_bytes + added_bytes) if is_complete else used_bytes)
        self._execute(
            "UPDATE export_usage SET used_bytes = ?, scan_time = ?, storage_key = ? WHERE path = ?",
            (used_bytes, time.time(), get_storage_key(export), export.path),
        )
        return used_bytes

    def _lock_usage(self, export_path: str) -> ExportUsage:
        """Create or lock the export's row until the transaction ends, and return it."""
        self._execute(
            "INSERT INTO export_usage VALUES (?, 0, 0, 0, 0, '')"
            " ON CONFLICT (path) DO UPDATE SET used_bytes = export_usage.used_bytes",
            (export_path,),
        )
        [row] = self._execute("SELECT * FROM export_usage WHERE path = ?", (export_path,))
        return ExportUsage(*row[1:])
