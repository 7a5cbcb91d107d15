"""Moves the state that an endpoint wrote to `state_dir` before it joined a cluster. Every function blocks."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from gftpd.state.database import Database, SqliteDatabase
from gftpd.state.journal_import import import_new_segments, remove_journals
from gftpd.state.store import StateStore

_LOCAL_TABLES = ("migrations", "compatible_versions", "imported_segments", "storage_ids")
"""These describe the SQLite file or its host. Every other table is moved."""


def count_movable_rows(state_dir: Path) -> int:
    with _open_local_database(state_dir) as source:
        return sum(source.execute(f"SELECT COUNT(*) FROM {table}")[0][0] for table in _list_tables(source))


def move_rows(state_dir: Path, destination: Database) -> dict[str, int]:
    """Move the rows in `state_dir` to `destination`, and return their number by table.

    They are deleted only once the copies are durable, and a row whose key `destination` has is not copied.
    A run that fails can therefore be repeated.
    """
    with destination.begin_transaction(is_durable=True):
        StateStore(destination).migrate_schema()
    with _open_local_database(state_dir) as source:
        tables = _list_tables(source)
        with destination.begin_transaction(is_durable=True):
            row_counts = {table: _copy_table(source, destination, table) for table in tables}
        for table in tables:
            source.execute(f"DELETE FROM {table}")
    return row_counts


@contextmanager
def _open_local_database(state_dir: Path) -> Iterator[SqliteDatabase]:
    """Yield the SQLite database within a transaction, with the current schema and the journals imported."""
    with closing(SqliteDatabase(state_dir)) as database:
        with database.begin_transaction(is_durable=True):
            store = StateStore(database)
            store.migrate_schema()
            import_new_segments(state_dir, store)
        remove_journals(state_dir)
        with database.begin_transaction(is_durable=True):
            yield database


def _list_tables(source: SqliteDatabase) -> list[str]:
    rows = source.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'")
    return [name for (name,) in rows if name not in _LOCAL_TABLES]


def _copy_table(source: SqliteDatabase, destination: Database, table: str) -> int:
    columns = source.execute("SELECT name, type = 'BOOLEAN' FROM pragma_table_info(?)", (table,))
    names, placeholders = ", ".join(name for name, _ in columns), ", ".join("?" * len(columns))
    statement = f"INSERT INTO {table} ({names}) VALUES ({placeholders}) ON CONFLICT DO NOTHING"
    rows = source.execute(f"SELECT {names} FROM {table}")
    for row in rows:
        values = [  # SQLite stores a boolean as an integer
            bool(value) if is_boolean and value is not None else value
            for value, (_, is_boolean) in zip(row, columns, strict=True)
        ]
        destination.execute(statement, values)
    return len(rows)
