"""The interface of the state store's database, and its default, SQLite. Every method blocks."""

import errno
import os
import sqlite3
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from gftpd.dsi import Failure

_FILE_NAME = "state.sqlite3"
_MAX_IDS_PER_STATEMENT = 500


class StateStoreError(Failure):
    """The database could not be read or written. A later attempt may succeed."""

    default_errno = errno.EAGAIN


class UnknownFormatError(StateStoreError):
    """A later release wrote the stored state."""


class DeadlockError(StateStoreError):
    """The transaction was rolled back in favour of another endpoint's, and can be repeated at once."""


class Database(Protocol):
    name: str
    """The setting that locates the database, for error messages."""
    row_lock_clause: str
    """Ends a SELECT whose rows no other transaction may change until this one ends."""

    def begin_transaction(self, is_durable: bool) -> AbstractContextManager[None]:
        """Commit at the end of the block, or roll back and raise `StateStoreError`."""

    def execute(self, statement: str, parameters: Sequence[object] = ()) -> list[Any]:
        """Run one statement with `?` placeholders within a transaction, and return its rows."""

    def lock_keys(self, is_exclusive_by_key: Mapping[int, bool]) -> None:
        """Wait for an exclusive or shared lock on each key, and hold it until the transaction ends."""

    def check_integrity(self) -> None:
        """Within a transaction, fail if the database is known to be damaged."""

    def close(self) -> None:
        """Close the connection. The next transaction opens a new one."""


def execute_for_ids(database: Database, statement: str, ids: Collection[str]) -> list[Any]:
    """Run `statement` for the rows whose column `id` is in `ids`, and return the resulting rows."""
    rows, sorted_ids = [], sorted(ids)
    for start in range(0, len(sorted_ids), _MAX_IDS_PER_STATEMENT):
        chunk = sorted_ids[start : start + _MAX_IDS_PER_STATEMENT]
        rows += database.execute(f"{statement} WHERE id IN ({make_placeholders(chunk)})", chunk)
    return rows


def make_placeholders(parameters: Sequence[object]) -> str:
    return ", ".join("?" * len(parameters))


class SqliteDatabase:
    """One connection, for one thread at a time. It is opened on first use, and again after an error.

    A transaction excludes all others, so it needs no further lock.
    """

    name = "state_dir"
    row_lock_clause = ""

    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / _FILE_NAME
        self._connection: sqlite3.Connection | None = None
        self._may_be_corrupt = False
        self._is_durable: bool | None = None
        """The mode of the connection's last transaction."""

    @contextmanager
    def begin_transaction(self, is_durable: bool) -> Iterator[None]:
        """Commit at the end of the block. The commit survives a power failure only if `is_durable`."""
        try:
            connection = self._connection = self._connection or self._connect()
            if is_durable != self._is_durable:
                connection.execute(f"PRAGMA synchronous = {'FULL' if is_durable else 'NORMAL'}")
                self._is_durable = is_durable
            connection.execute("BEGIN IMMEDIATE")
            yield
            connection.execute("COMMIT")
        except (sqlite3.Error, OSError) as error:
            self.close()
            if isinstance(error, StateStoreError):
                raise
            self._may_be_corrupt |= type(error) is sqlite3.DatabaseError
            cause = error.strerror if isinstance(error, OSError) else error
            raise StateStoreError(f"the state store in state_dir failed: {cause}") from None
        except BaseException:
            self.close()
            raise

    def execute(self, statement: str, parameters: Sequence[object] = ()) -> list[Any]:
        """Run one statement within a transaction, and return its rows."""
        assert self._connection
        return self._connection.execute(statement, parameters).fetchall()

    def lock_keys(self, is_exclusive_by_key: Mapping[int, bool]) -> None:
        pass

    def check_integrity(self) -> None:
        """Within a transaction, fail if corruption was reported earlier and a page is still damaged."""
        if self._may_be_corrupt:
            if self.execute("PRAGMA quick_check(1)") != [("ok",)]:
                raise sqlite3.DatabaseError("database disk image is malformed")
            self._may_be_corrupt = False

    def close(self) -> None:
        """Close the connection, which rolls back an open transaction."""
        connection, self._connection, self._is_durable = self._connection, None, None
        if connection:
            with suppress(sqlite3.Error):
                connection.close()

    def _connect(self) -> sqlite3.Connection:
        os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600))  # SQLite would create it with 0644
        connection = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        try:
            connection.execute("PRAGMA journal_mode = WAL")
        except sqlite3.Error:
            connection.close()
            raise
        return connection
