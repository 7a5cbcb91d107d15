"""The files that a scrub has yet to verify, in an SQLite file from which an interrupted scrub resumes."""

import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from gftpd.config.exports import Export
from gftpd.state.usage import get_storage_key

_COMMIT_INTERVAL_SECONDS = 1.0
_PAGE_SIZE = 1000
_SCHEMA = """
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA temp_store = FILE;
    BEGIN EXCLUSIVE;
    CREATE TABLE IF NOT EXISTS progress (id INTEGER PRIMARY KEY, last_path BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS failures (path BLOB PRIMARY KEY) WITHOUT ROWID;
    CREATE TEMP TABLE files (path BLOB PRIMARY KEY, size INTEGER NOT NULL) WITHOUT ROWID;
    REPLACE INTO progress SELECT 0, COALESCE(MAX(last_path), x'') FROM progress;
    COMMIT;
"""
_IS_PENDING = "(path > :resume_path OR path IN failures)"


class ScrubQueue:
    """Files are verified in the order of their paths, so the last path and the failures are all the state.

    A resumed scrub verifies the failures again, so that its exit status covers the whole export. The file
    is locked until `close`. Every method raises `sqlite3.Error`.
    """

    def __init__(self, state_dir: str, export: Export) -> None:
        path = Path(state_dir, f"scrub-{get_storage_key(export, export.path)[:16]}.sqlite3")
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
        self._connection = sqlite3.connect(path, timeout=0)
        self._connection.executescript(_SCHEMA)
        [(self._resume_path,)] = self._connection.execute("SELECT last_path FROM progress")
        self._commit_time = time.monotonic()

    @property
    def resume_path(self) -> str:
        """The last path that an interrupted scrub verified, or ""."""
        return os.fsdecode(self._resume_path)

    def add_files(self, prefix: str, files: Iterable[tuple[str, int]]) -> None:
        rows = ((os.fsencode(prefix + name), size) for name, size in files)
        self._connection.executemany("REPLACE INTO files VALUES (?, ?)", rows)

    def get_pending_bytes(self) -> int:
        query = f"SELECT TOTAL(size) FROM files WHERE {_IS_PENDING}"
        return int(self._connection.execute(query, {"resume_path": self._resume_path}).fetchone()[0])

    def iterate_pending_files(self) -> Iterator[tuple[str, int]]:
        """Yield the path and size of each file to verify."""
        query = (
            f"SELECT * FROM files WHERE path > :last_path AND {_IS_PENDING} ORDER BY path LIMIT {_PAGE_SIZE}"
        )
        parameters = {"last_path": b"", "resume_path": self._resume_path}
        while rows := self._connection.execute(query, parameters).fetchall():
            yield from ((os.fsdecode(path), size) for path, size in rows)
            parameters["last_path"] = rows[-1][0]

    def record_result(self, path: str, has_failed: bool) -> None:
        parameters = (os.fsencode(path),)
        statement = (
            "REPLACE INTO failures VALUES (?)" if has_failed else "DELETE FROM failures WHERE path = ?"
        )
        self._connection.execute(statement, parameters)
        self._connection.execute("UPDATE progress SET last_path = MAX(last_path, ?)", parameters)
        if time.monotonic() - self._commit_time > _COMMIT_INTERVAL_SECONDS:
            self._connection.commit()
            self._commit_time = time.monotonic()

    def reset_progress(self) -> None:
        """Make the next scrub start from the first file."""
        self._connection.execute("DELETE FROM failures")
        self._connection.execute("UPDATE progress SET last_path = x''")
        self._connection.commit()
        self._resume_path = b""

    def close(self) -> None:
        try:
            self._connection.commit()
        finally:
            self._connection.close()
