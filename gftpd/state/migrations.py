"""The schema of the state store, in SQL that SQLite and PostgreSQL both accept."""

from gftpd.state.database import Database, UnknownFormatError
from gftpd.state.tape_requests import TAPE_MIGRATION

MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        "CREATE TABLE uploads (id TEXT PRIMARY KEY, path BYTEA NOT NULL, retention TEXT NOT NULL,"
        " is_unfinished BOOLEAN NOT NULL, modified_time DOUBLE PRECISION NOT NULL, record BYTEA NOT NULL)",
        "CREATE INDEX uploads_by_path ON uploads (path)",
        "CREATE INDEX uploads_by_retention ON uploads (retention, modified_time)",
        "CREATE TABLE events (id TEXT PRIMARY KEY, created_time DOUBLE PRECISION NOT NULL,"
        " record BYTEA NOT NULL)",
        "CREATE TABLE storage_ids (id TEXT PRIMARY KEY, record BYTEA NOT NULL)",
        "CREATE TABLE imported_segments (digest TEXT PRIMARY KEY)",
    ),
    (
        "ALTER TABLE events ADD COLUMN endpoint TEXT NOT NULL DEFAULT ''",
        "CREATE TABLE endpoints (id TEXT PRIMARY KEY, heartbeat BIGINT NOT NULL, record BYTEA NOT NULL)",
        "CREATE TABLE path_locks (id TEXT NOT NULL, path BYTEA NOT NULL, is_shared BOOLEAN NOT NULL,"
        " endpoint TEXT NOT NULL, PRIMARY KEY (id, path))",
        "CREATE INDEX path_locks_by_path ON path_locks (path)",
        "CREATE TABLE secrets (id TEXT PRIMARY KEY, secret BYTEA NOT NULL)",
    ),
    (
        "CREATE TABLE export_usage (path TEXT PRIMARY KEY, used_bytes BIGINT NOT NULL,"
        " added_bytes BIGINT NOT NULL, removed_bytes BIGINT NOT NULL, scan_time DOUBLE PRECISION NOT NULL,"
        " storage_key TEXT NOT NULL)",
        "CREATE TABLE usage_sources (id TEXT PRIMARY KEY, batch_number BIGINT NOT NULL,"
        " modified_time DOUBLE PRECISION NOT NULL, reservations TEXT NOT NULL)",
    ),
    TAPE_MIGRATION,
)
"""The statements that lead from each schema version to the next.

A migration that earlier releases can work with inserts their versions into `compatible_versions`, which
allows a rolling upgrade. Any other must empty that table.
"""
_MIGRATION_LOCK_KEY = -1


def migrate_schema(database: Database) -> None:
    """Create or update the tables, within a transaction. Endpoints that start together take turns."""
    database.lock_keys({_MIGRATION_LOCK_KEY: True})
    for table in ("migrations", "compatible_versions"):
        database.execute(f"CREATE TABLE IF NOT EXISTS {table} (version INTEGER PRIMARY KEY)")
    version = check_schema_version(database)
    for new_version, statements in enumerate(MIGRATIONS[version:], version + 1):
        for statement in statements:
            database.execute(statement)
        database.execute("INSERT INTO migrations VALUES (?)", (new_version,))


def check_schema_version(database: Database) -> int:
    """Return the stored schema version. Raise `UnknownFormatError` if this release cannot work with it."""
    version = int(database.execute("SELECT COALESCE(MAX(version), 0) FROM migrations")[0][0])
    if version > len(MIGRATIONS) and not database.execute(
        "SELECT 1 FROM compatible_versions WHERE version = ?", (len(MIGRATIONS),)
    ):
        raise UnknownFormatError(
            f"the state store in {database.name} has schema version {version}, and this release of gftpd"
            f" supports up to {len(MIGRATIONS)}"
        )
    return version
