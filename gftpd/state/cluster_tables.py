"""The tables that only a cluster uses: its endpoints, their path locks, and shared secrets.

A path lock is a row, not a lock of the database, so it survives a restart of the database. It ends when
its holder deletes it, or when its endpoint is no longer in the table `endpoints`.
"""

import os
import zlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec import Struct

from gftpd.state.database import Database, execute_for_ids, make_placeholders
from gftpd.state.encoding import decode_record, encode_record
from gftpd.state.path_locks import list_ancestors

_MAX_LOCK_PATH_BYTES = 1024
"""A longer path locks its parent instead, since PostgreSQL limits the size of an index entry."""
_ADVISORY_KEY_COUNT = 1024
"""Paths share this many advisory locks, which bounds their use of the database's lock table."""


class EndpointRecord(Struct, frozen=True):
    """What an endpoint tells the others. It is stored by field name, since releases may differ."""

    lease_timeout: float
    host: str = ""
    version: str = ""
    urls: tuple[str, ...] = ()
    health: str = "down"
    transfers: int = 0


class EndpointRow(NamedTuple):
    heartbeat: int
    record: EndpointRecord | None
    """None if it is damaged."""


class StoredLock(NamedTuple):
    id: str
    paths: tuple[str, ...]
    is_shared: bool


class ClusterTables:
    def __init__(self, database: Database) -> None:
        self._database, self._execute = database, database.execute

    def has_endpoint(self, endpoint_id: str) -> bool:
        return bool(self._execute("SELECT 1 FROM endpoints WHERE id = ?", (endpoint_id,)))

    def lock_endpoint(self, endpoint_id: str) -> bool:
        """Prevent the endpoint's removal until the transaction ends. Return False if it is not listed."""
        statement = f"SELECT 1 FROM endpoints WHERE id = ?{self._database.row_lock_clause}"
        return bool(self._execute(statement, (endpoint_id,)))

    def save_endpoint(self, endpoint_id: str, heartbeat: int, record: EndpointRecord) -> None:
        self._execute(
            "INSERT INTO endpoints VALUES (?, ?, ?)"
            " ON CONFLICT (id) DO UPDATE SET heartbeat = excluded.heartbeat, record = excluded.record",
            (endpoint_id, heartbeat, encode_record(record)),
        )

    def load_endpoints(self) -> dict[str, EndpointRow]:
        rows = self._execute("SELECT id, heartbeat, record FROM endpoints")
        return {
            key: EndpointRow(heartbeat, decode_record(blob, EndpointRecord)) for key, heartbeat, blob in rows
        }

    def remove_endpoint(self, endpoint_id: str, last_heartbeat: int) -> None:
        """Remove the endpoint, unless it has saved a heartbeat after `last_heartbeat`."""
        self._execute("DELETE FROM endpoints WHERE id = ? AND heartbeat <= ?", (endpoint_id, last_heartbeat))

    def remove_orphaned_locks(self) -> None:
        self._execute("DELETE FROM path_locks WHERE endpoint NOT IN (SELECT id FROM endpoints)")

    def remove_released_locks(self, endpoint_id: str, held_ids: set[str]) -> None:
        """Remove the endpoint's locks other than `held_ids`.

        A release is not durable, so a crash of the database can restore its row.
        """
        rows = self._execute("SELECT id FROM path_locks WHERE endpoint = ?", (endpoint_id,))
        self.remove_locks({lock_id for (lock_id,) in rows} - held_ids)

    def add_locks(self, endpoint_id: str, locks: Sequence[StoredLock]) -> list[set[str]]:
        """Store `locks`. Return for each the ids of the earlier locks that it must wait for.

        The conflict rules are those of `PathLocks`. Advisory locks order the transactions whose path locks
        could conflict, so that the later one sees the rows of the earlier one.
        """
        locks = [lock._replace(paths=tuple({_shorten_path(path) for path in lock.paths})) for lock in locks]
        is_exclusive_by_key: dict[int, bool] = {}
        for lock in locks:
            for path in lock.paths:
                for ancestor in list_ancestors(path):
                    key = zlib.crc32(os.fsencode(ancestor)) % _ADVISORY_KEY_COUNT
                    is_exclusive = ancestor == path and not lock.is_shared
                    is_exclusive_by_key[key] = is_exclusive or is_exclusive_by_key.get(key, False)
        self._database.lock_keys(is_exclusive_by_key)
        return [self._add_lock(endpoint_id, lock) for lock in locks]

    def find_existing_locks(self, lock_ids: Collection[str]) -> set[str]:
        return {key for (key,) in execute_for_ids(self._database, "SELECT id FROM path_locks", lock_ids)}

    def remove_locks(self, lock_ids: Collection[str]) -> None:
        execute_for_ids(self._database, "DELETE FROM path_locks", lock_ids)

    def share_secret(self, name: str, proposed_secret: bytes) -> bytes:
        """Return the stored secret `name`. The first endpoint to call this stores its `proposed_secret`."""
        self._execute("INSERT INTO secrets VALUES (?, ?) ON CONFLICT DO NOTHING", (name, proposed_secret))
        return bytes(self._execute("SELECT secret FROM secrets WHERE id = ?", (name,))[0][0])

    def _add_lock(self, endpoint_id: str, lock: StoredLock) -> set[str]:
        blocker_ids: set[str] = set()
        for path in lock.paths:
            key, parameters = os.fsencode(path), [os.fsencode(name) for name in list_ancestors(path)]
            condition = f"(NOT is_shared AND path IN ({make_placeholders(parameters)}))"
            if not lock.is_shared:
                condition += " OR path = ? OR (path > ? AND path < ?)"
                parameters += key, key + b"/", key + b"0"
            rows = self._execute(f"SELECT id FROM path_locks WHERE {condition}", parameters)
            blocker_ids.update(blocker_id for (blocker_id,) in rows)
            self._execute(
                "INSERT INTO path_locks VALUES (?, ?, ?, ?)", (lock.id, key, lock.is_shared, endpoint_id)
            )
        return blocker_ids - {lock.id}


def _shorten_path(path: str) -> str:
    """Return `path`, or its nearest ancestor that can be stored. The root is returned as ""."""
    encoded = os.fsencode(path.rstrip("/"))
    if len(encoded) > _MAX_LOCK_PATH_BYTES:
        encoded = encoded[: _MAX_LOCK_PATH_BYTES + 1].rpartition(b"/")[0]
    return os.fsdecode(encoded)
