"""The stage requests of the Tape REST API, and their pins. A pin is the row of a completed file.

Every update of a file is conditional on its state, so endpoints that share the database may check one
request at the same time.
"""

import hashlib
import os
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import asdict, astuple

from gftpd.dsi import Identity
from gftpd.runtime.serialization import pack_with_surrogates, unpack_with_surrogates
from gftpd.state.database import Database
from gftpd.state.tape_records import FileState, RequestedFile, StageRequest

TAPE_MIGRATION = (
    "CREATE TABLE tape_requests (id TEXT PRIMARY KEY, owner BYTEA NOT NULL, identity BYTEA NOT NULL,"
    " export_path BYTEA NOT NULL, stored_bytes BIGINT NOT NULL, created_time DOUBLE PRECISION NOT NULL,"
    " check_time DOUBLE PRECISION, expiry_time DOUBLE PRECISION)",
    "CREATE INDEX tape_requests_by_owner ON tape_requests (owner, stored_bytes)",
    "CREATE INDEX tape_requests_by_check_time ON tape_requests (export_path, check_time)",
    "CREATE INDEX tape_requests_by_expiry_time ON tape_requests (expiry_time)",
    "CREATE TABLE tape_files (request_id TEXT NOT NULL, file_index INTEGER NOT NULL,"
    " requested_path BYTEA NOT NULL, path BYTEA NOT NULL, path_hash BIGINT NOT NULL, state TEXT NOT NULL,"
    " pin_seconds DOUBLE PRECISION NOT NULL, error BYTEA NOT NULL, finished_time DOUBLE PRECISION,"
    " pin_expiry_time DOUBLE PRECISION NOT NULL, PRIMARY KEY (request_id, file_index))",
    "CREATE INDEX tape_files_by_path ON tape_files (path_hash)",
)
"""`check_time` is null once no file is pending, and `expiry_time` until then.

Paths are indexed by a hash, because PostgreSQL limits an index entry to less than the longest path.
"""

MAX_STORED_BYTES_PER_OWNER = 512 << 20
RETENTION_SECONDS = 86_400
"""How long a request can still be polled after its last file has finished."""
_REQUEST_OVERHEAD_BYTES, _FILE_OVERHEAD_BYTES = 4096, 128
_MIN_CHECK_INTERVAL_SECONDS, _MAX_CHECK_INTERVAL_SECONDS = 0.2, 60.0
_CHECK_INTERVAL_PER_AGE = 0.1
_ROWS_PER_STATEMENT = 90  # older SQLite releases allow 999 parameters
_IS_PENDING = "state IN ('SUBMITTED', 'STARTED')"
_IS_ACTIVE = f"({_IS_PENDING} OR pin_expiry_time > ?)"
"""The file is pending, or pinned at the time in the parameter."""
_END_FILES_LOCK_KEY = -2
_CANCELLED_MESSAGE = b"the request for this file was cancelled"


class _StoredOwner(Identity, frozen=True):
    """The content of the `identity` column."""

    token_groups: tuple[str, ...] = ()


class TapeRequestTable:
    def __init__(self, database: Database) -> None:
        self._database, self._execute = database, database.execute

    def add_request(self, request: StageRequest, export_path: str) -> bool:
        """Store `request`, to be checked first. Return False if its owner has too many stored."""
        owner = _encode_owner(request.owner)
        stored_bytes = _REQUEST_OVERHEAD_BYTES + sum(
            _FILE_OVERHEAD_BYTES + len(file.requested_path) + len(file.path) for file in request.files
        )
        statement = "SELECT COALESCE(SUM(stored_bytes), 0) FROM tape_requests WHERE owner = ?"
        if int(self._execute(statement, (owner,))[0][0]) + stored_bytes > MAX_STORED_BYTES_PER_OWNER:
            return False
        identity = pack_with_surrogates(
            _StoredOwner(**asdict(request.owner), token_groups=request.token_groups)
        )
        self._execute(
            "INSERT INTO tape_requests VALUES (?, ?, ?, ?, ?, ?, 0, NULL)",
            (request.id, owner, identity, os.fsencode(export_path), stored_bytes, request.created_time),
        )
        rows = [_encode_file(request.id, index, file) for index, file in enumerate(request.files)]
        for chunk in _split_rows(rows):
            values = ", ".join(["(?, ?, ?, ?, ?, ?, ?, ?, ?, 0)"] * len(chunk))
            self._execute(
                f"INSERT INTO tape_files VALUES {values}", [value for row in chunk for value in row]
            )
        return True

    def find_request(self, request_id: str, condition: str = "TRUE") -> StageRequest | None:
        """Return the request with those of its files that match the SQL `condition`."""
        statement = "SELECT identity, created_time FROM tape_requests WHERE id = ?"
        for identity, created_time in self._execute(statement, (request_id,)):
            rows = self._execute(
                "SELECT requested_path, path, state, pin_seconds, error, finished_time FROM tape_files"
                f" WHERE request_id = ? AND {condition} ORDER BY file_index",
                (request_id,),
            )
            files = tuple(_decode_file(*row) for row in rows)
            *owner_fields, token_groups = astuple(unpack_with_surrogates(identity, _StoredOwner))
            return StageRequest(request_id, Identity(*owner_fields), created_time, files, token_groups)
        return None

    def get_check_times(self) -> dict[str, float]:
        """Return the time of the next check for each export that has unfinished requests."""
        rows = self._execute(
            "SELECT export_path, MIN(check_time) FROM tape_requests WHERE expiry_time IS NULL"
            " GROUP BY export_path"
        )
        return {os.fsdecode(export_path): check_time for export_path, check_time in rows}

    def start_check(self, export_path: str) -> StageRequest | None:
        """Return the export's most overdue request with its pending files, and schedule its next check."""
        now = time.time()
        for request_id, created_time in self._execute(
            "SELECT id, created_time FROM tape_requests WHERE export_path = ? AND check_time <= ?"
            f" ORDER BY check_time LIMIT 1{self._database.row_lock_clause}",
            (os.fsencode(export_path), now),
        ):
            interval = max((now - created_time) * _CHECK_INTERVAL_PER_AGE, _MIN_CHECK_INTERVAL_SECONDS)
            self._set_check_time(request_id, now + min(interval, _MAX_CHECK_INTERVAL_SECONDS))
            self._execute(
                "UPDATE tape_files SET state = 'STARTED' WHERE request_id = ? AND state = 'SUBMITTED'",
                (request_id,),
            )
            return self.find_request(request_id, _IS_PENDING)
        return None

    def finish_check(self, request: StageRequest, errors: Mapping[str, str]) -> list[str]:
        """Store the outcome of each path in `errors`, where "" means online.

        Return the paths that were cancelled during the check, which may have started their recall again.
        """
        now = time.time()
        # No other endpoint may restart a file between the last count and the end of the request.
        self._execute(
            f"SELECT 1 FROM tape_requests WHERE id = ?{self._database.row_lock_clause}", (request.id,)
        )
        pending_count = self._count_pending_files(request.id)
        cancelled_paths = []
        if pending_count < len(request.files):
            cancelled_paths = self.find_unused_paths([file.path for file in request.files])
        for path, error in errors.items():
            outcome = "'FAILED'" if error else "'COMPLETED', pin_expiry_time = pin_seconds + ?"
            self._execute(
                f"UPDATE tape_files SET error = ?, finished_time = ?, state = {outcome}"
                " WHERE path_hash = ? AND path = ? AND request_id = ? AND state = 'STARTED'",
                (os.fsencode(error), now, *([] if error else [now]), *_encode_path_key(path), request.id),
            )
        if not (self._count_pending_files(request.id) if errors else pending_count):
            statement = "SELECT COALESCE(MAX(pin_expiry_time), 0) FROM tape_files WHERE request_id = ?"
            expiry_time = max(self._execute(statement, (request.id,))[0][0], now + RETENTION_SECONDS)
            self._execute(
                "UPDATE tape_requests SET check_time = NULL, expiry_time = ? WHERE id = ? AND check_time > 0",
                (expiry_time, request.id),
            )
        return cancelled_paths

    def end_files(self, owner: Identity, request_id: str | None, paths: Iterable[str]) -> list[str]:
        """Cancel or unpin `paths` in one request of `owner`, or with None in all. Return those changed."""
        # Two endpoints that end the last two pins of a path would otherwise each see the other's as active.
        self._database.lock_keys({_END_FILES_LOCK_KEY: True})
        now, changed_paths = time.time(), []
        for path in paths:
            rows = self._execute(
                "SELECT request_id, file_index FROM tape_files JOIN tape_requests ON id = request_id"
                f" WHERE path_hash = ? AND path = ? AND owner = ? AND {_IS_ACTIVE}",
                (*_encode_path_key(path), _encode_owner(owner), now),
            )
            if keys := [row for row in rows if request_id in (None, row[0])]:
                changed_paths.append(path)
            for key in keys:
                self._execute(
                    "UPDATE tape_files SET state = 'CANCELLED', error = ?, finished_time = ?"
                    f" WHERE request_id = ? AND file_index = ? AND {_IS_PENDING}",
                    (_CANCELLED_MESSAGE, now, *key),
                )
                self._execute(
                    "UPDATE tape_files SET pin_expiry_time = 0 WHERE request_id = ? AND file_index = ?", key
                )
        return changed_paths

    def find_unused_paths(self, paths: Iterable[str]) -> list[str]:
        """Return those `paths` that no request waits for or pins."""
        return [path for path in dict.fromkeys(paths) if not self._find_active_files(path)]

    def restart_files(self, paths: Iterable[str]) -> bool:
        """Make the requests that wait for or pin `paths` recall them again. Return True if there are any."""
        keys = [key for path in paths for key in self._find_active_files(path)]
        for key in keys:
            self._set_check_time(key[0], 0)  # the request's row is locked first, as in a check
            self._execute(
                "UPDATE tape_files SET state = 'SUBMITTED', finished_time = NULL, pin_expiry_time = 0"
                " WHERE request_id = ? AND file_index = ? AND state IN ('STARTED', 'COMPLETED')",
                key,
            )
        return bool(keys)

    def delete_request(self, request_id: str) -> None:
        self._execute("DELETE FROM tape_files WHERE request_id = ?", (request_id,))
        self._execute("DELETE FROM tape_requests WHERE id = ?", (request_id,))

    def delete_expired_requests(self, max_count: int) -> int:
        statement = "SELECT id FROM tape_requests WHERE expiry_time < ? ORDER BY expiry_time LIMIT ?"
        rows = self._execute(statement, (time.time(), max_count))
        for (request_id,) in rows:
            self.delete_request(request_id)
        return len(rows)

    def _set_check_time(self, request_id: str, check_time: float) -> None:
        statement = "UPDATE tape_requests SET check_time = ?, expiry_time = NULL WHERE id = ?"
        self._execute(statement, (check_time, request_id))

    def _count_pending_files(self, request_id: str) -> int:
        statement = f"SELECT COUNT(*) FROM tape_files WHERE request_id = ? AND {_IS_PENDING}"
        return int(self._execute(statement, (request_id,))[0][0])

    def _find_active_files(self, path: str) -> list[Any]:
        """Return the request id and the index of each row that waits for or pins `path`."""
        return self._execute(
            "SELECT request_id, file_index FROM tape_files"
            f" WHERE path_hash = ? AND path = ? AND {_IS_ACTIVE}",
            (*_encode_path_key(path), time.time()),
        )


def _encode_owner(identity: Identity) -> bytes:
    return hashlib.sha256(os.fsencode(identity.subject)).digest()


def _encode_path_key(path: str) -> tuple[int, bytes]:
    encoded_path = os.fsencode(path)
    return zlib.crc32(encoded_path), encoded_path


def _encode_file(request_id: str, index: int, file: RequestedFile) -> tuple[object, ...]:
    path_hash, path = _encode_path_key(file.path)
    requested_path, error = os.fsencode(file.requested_path), os.fsencode(file.error)
    key = request_id, index
    return (
        *key,
        requested_path,
        path,
        path_hash,
        file.state.value,
        file.pin_seconds,
        error,
        file.finished_time,
    )


def _decode_file(
    requested_path: bytes,
    path: bytes,
    state: str,
    pin_seconds: float,
    error: bytes,
    finished_time: float | None,
) -> RequestedFile:
    decode = os.fsdecode
    return RequestedFile(
        decode(requested_path), decode(path), FileState(state), pin_seconds, decode(error), finished_time
    )


def _split_rows(rows: Sequence[tuple[object, ...]]) -> Iterator[Sequence[tuple[object, ...]]]:
    return (rows[start : start + _ROWS_PER_STATEMENT] for start in range(0, len(rows), _ROWS_PER_STATEMENT))
