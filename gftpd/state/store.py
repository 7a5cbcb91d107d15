"""The tables of the state store, in SQL that SQLite and PostgreSQL both accept.

Every method blocks, and runs within a transaction of the database.
"""

import os
import secrets
import time
from collections.abc import Mapping, Sequence
from enum import StrEnum

from gftpd.state.cluster_tables import ClusterTables
from gftpd.state.database import Database, execute_for_ids
from gftpd.state.encoding import encode_record, select_records
from gftpd.state.migrations import check_schema_version, migrate_schema
from gftpd.state.records import FileEvent, UploadRecord, UploadState
from gftpd.state.tape_requests import TapeRequestTable
from gftpd.state.usage import UsageTables

_MAX_PATH_KEY_BYTES = 2000
"""The column `path` has only the start of a longer path, since PostgreSQL limits an index entry."""
_MAX_ROWS_PER_STATEMENT = 100
_IS_ORPHANED = "endpoint <> ? AND endpoint NOT IN (SELECT id FROM endpoints)"
_IS_INTERRUPTED = "is_unfinished AND retention IN ('resumable', 'discard', 'tombstone')"


class Retention(StrEnum):
    """Determines when an upload record expires, and what happens to it then."""

    RUNNING = "running"
    RESUMABLE = "resumable"
    """Its staged data is retained for `staging.expire_after`."""
    DISCARD = "discard"
    """Its staged data is of no use, and has yet to be removed."""
    PUBLISHED = "published"
    TOMBSTONE = "tombstone"
    """It has no data, and only causes the rejection of a late resume."""


def get_retention(record: UploadRecord) -> Retention:
    if record.state is UploadState.RUNNING:
        return Retention.RUNNING
    if record.has_staged_data:
        is_resumable = record.state is UploadState.INTERRUPTED and record.durable_extents
        return Retention.RESUMABLE if is_resumable else Retention.DISCARD
    return Retention.PUBLISHED if record.was_published else Retention.TOMBSTONE


class StateStore:
    def __init__(self, database: Database, endpoint_id: str = "") -> None:
        self.endpoint_id = endpoint_id
        """Identifies one run of a front end in a cluster."""
        self.cluster = ClusterTables(database)
        self._database, self._execute = database, database.execute
        self.tape = TapeRequestTable(database)
        self.usage = UsageTables(database)

    def migrate_schema(self) -> None:
        """Create or update the tables."""
        migrate_schema(self._database)

    def check_schema_version(self) -> None:
        check_schema_version(self._database)

    def mark_segment_imported(self, digest: str) -> bool:
        """Record the `digest` of a journal segment. Return False if it was already recorded."""
        if self._execute("SELECT 1 FROM imported_segments WHERE digest = ?", (digest,)):
            return False
        self._execute("INSERT INTO imported_segments VALUES (?)", (digest,))
        return True

    def write_test_row(self) -> None:
        key = -secrets.randbits(30)  # endpoints that used the same key would wait for each other
        self._execute("INSERT INTO migrations VALUES (?)", (key,))
        self._execute("DELETE FROM migrations WHERE version = ?", (key,))

    def find_uploads(self, path: str) -> list[UploadRecord]:
        records = self._select_uploads("path = ? ORDER BY modified_time", _get_path_key(path))
        return [record for record in records if record.path == path]

    def lock_upload(self, record_id: str) -> UploadRecord | None:
        """Return a record, which no other endpoint can change until the transaction ends."""
        return next(iter(self._select_uploads(f"id = ?{self._database.row_lock_clause}", record_id)), None)

    def lock_unchanged_upload(self, record_id: str, modified_time: float) -> bool:
        """Lock a record as `lock_upload` does. Return False unless it still has `modified_time`."""
        statement = (
            f"SELECT 1 FROM uploads WHERE id = ? AND modified_time = ?{self._database.row_lock_clause}"
        )
        return bool(self._execute(statement, (record_id, modified_time)))

    def has_interrupted_upload(self, path: str) -> bool:
        statement = f"SELECT 1 FROM uploads WHERE path = ? AND {_IS_INTERRUPTED} LIMIT 1"
        return bool(self._execute(statement, (_get_path_key(path),)))

    def find_unfinished_uploads_below(self, directory: str) -> list[UploadRecord]:
        prefix = directory.rstrip("/")
        bounds = _get_path_key(prefix + "/"), _get_path_key(prefix + "0")
        records = self._select_uploads("path >= ? AND path <= ? AND is_unfinished", *bounds)
        return [record for record in records if record.path.startswith(prefix + "/")]

    def find_old_uploads(
        self, retention: Retention, modified_before: float, limit: int
    ) -> list[UploadRecord]:
        """Return up to `limit` records of one retention class, oldest first."""
        condition = "retention = ? AND modified_time < ? ORDER BY modified_time LIMIT ?"
        return self._select_uploads(condition, retention.value, modified_before, limit)

    def list_unfinished_paths(self) -> set[str]:
        return self._select_paths("is_unfinished")

    def list_interrupted_paths(self, modified_after: float) -> set[str]:
        return self._select_paths(f"{_IS_INTERRUPTED} AND modified_time > ?", modified_after)

    def has_unfinished_upload(self, record_id: str) -> bool:
        return bool(self._execute("SELECT 1 FROM uploads WHERE id = ? AND is_unfinished", (record_id,)))

    def count_uploads(self) -> int:
        return int(self._execute("SELECT COUNT(*) FROM uploads")[0][0])

    def save_upload(self, record: UploadRecord) -> None:
        """Insert or replace `record`. One that has neither staged data nor a further use is deleted."""
        if not (record.is_unfinished or record.has_staged_data or record.marker_history):
            self.delete_upload(record.id)
            return
        retention, path = get_retention(record).value, _get_path_key(record.path)
        self._execute(
            "INSERT INTO uploads VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET"
            " retention = excluded.retention, is_unfinished = excluded.is_unfinished,"
            " modified_time = excluded.modified_time, record = excluded.record",
            (record.id, path, retention, record.is_unfinished, record.modified_time, encode_record(record)),
        )

    def delete_upload(self, record_id: str) -> None:
        self._execute("DELETE FROM uploads WHERE id = ?", (record_id,))

    def load_events(self) -> dict[str, FileEvent]:
        """Take over the events of endpoints that have left. Return this endpoint's by key, oldest first."""
        self._execute(f"UPDATE events SET endpoint = ? WHERE {_IS_ORPHANED}", (self.endpoint_id,) * 2)
        condition = "endpoint = ? ORDER BY created_time, id"
        return select_records(self._database, "events", FileEvent, condition, self.endpoint_id)

    def has_orphaned_events(self) -> bool:
        return bool(self._execute(f"SELECT 1 FROM events WHERE {_IS_ORPHANED} LIMIT 1", (self.endpoint_id,)))

    def save_events(self, events: Mapping[str, FileEvent]) -> None:
        """Insert or update `events`, by key. Rows share statements, each of which costs thread switches."""
        rows = [(key, time.time(), encode_record(event), self.endpoint_id) for key, event in events.items()]
        for start in range(0, len(rows), _MAX_ROWS_PER_STATEMENT):
            chunk = rows[start : start + _MAX_ROWS_PER_STATEMENT]
            self._execute(
                "INSERT INTO events (id, created_time, record, endpoint)"
                f" VALUES {', '.join(['(?, ?, ?, ?)'] * len(chunk))}"
                " ON CONFLICT (id) DO UPDATE SET record = excluded.record",
                [value for row in chunk for value in row],
            )

    def delete_events(self, keys: Sequence[str]) -> None:
        execute_for_ids(self._database, "DELETE FROM events", keys)

    def load_storage_ids(self) -> dict[str, str]:
        return select_records(self._database, "storage_ids", str, "TRUE")

    def save_storage_id(self, key: str, storage_id: str) -> None:
        self._execute(
            "INSERT INTO storage_ids VALUES (?, ?) ON CONFLICT DO NOTHING", (key, encode_record(storage_id))
        )

    def _select_paths(self, condition: str, *parameters: object) -> set[str]:
        keys = {key for (key,) in self._execute(f"SELECT path FROM uploads WHERE {condition}", parameters)}
        paths = {os.fsdecode(key) for key in keys if len(key) < _MAX_PATH_KEY_BYTES}
        for key in (key for key in keys if len(key) >= _MAX_PATH_KEY_BYTES):
            records = self._select_uploads(f"path = ? AND {condition}", key, *parameters)
            paths.update(record.path for record in records)
        return paths

    def _select_uploads(self, condition: str, *parameters: object) -> list[UploadRecord]:
        return list(select_records(self._database, "uploads", UploadRecord, condition, *parameters).values())


def _get_path_key(path: str) -> bytes:
    return os.fsencode(path)[:_MAX_PATH_KEY_BYTES]
