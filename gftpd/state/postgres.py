"""The PostgreSQL database that the endpoints of a cluster share. Every method blocks."""

import errno
import functools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from gftpd.state.database import DeadlockError, StateStoreError

_CONNECT_ERROR_PREFIX = re.compile(r"^connection (failed|is bad): (connection to server .*? failed: )?")


class PostgresDatabase:
    """One connection, for one thread at a time. It is opened on first use, and again after an error.

    Transactions run concurrently, at the isolation level READ COMMITTED.
    """

    name = "cluster.database"
    row_lock_clause = " FOR UPDATE"

    def __init__(self, url: str, timeout: float) -> None:
        """Raise ValueError for a malformed `url`. `timeout` limits each wait for a silent peer."""
        seconds = math.ceil(timeout)
        self._timeout_ms = seconds * 1000
        self._parameters: dict[str, Any] = {
            "application_name": "gftpd",
            "connect_timeout": seconds,
            "keepalives_idle": seconds,
            "keepalives_interval": 1,
            "tcp_user_timeout": self._timeout_ms,
            **_parse_url(url),
            "client_encoding": "UTF8",
        }
        self._connection: psycopg.Connection[Any] | None = None
        self._cursor: psycopg.Cursor[Any] | None = None

    @contextmanager
    def begin_transaction(self, is_durable: bool) -> Iterator[None]:
        """Commit at the end of the block. The commit survives a crash of the server only if `is_durable`."""
        try:
            self._send_begin(is_durable)
            yield
            self.execute("COMMIT")
        except psycopg.Error as error:
            self.close()
            cause = error.diag.message_primary or str(error).partition("\n")[0]
            cause = " ".join(_CONNECT_ERROR_PREFIX.sub("", cause).split())
            # gfal2 would take this text for ENOENT.
            cause = cause.replace(os.strerror(errno.ENOENT), "its socket is missing")
            is_deadlock = isinstance(error, psycopg.errors.DeadlockDetected)
            error_type = DeadlockError if is_deadlock else StateStoreError
            raise error_type(f"the state store in {self.name} failed: {cause}") from None
        except BaseException:
            self.close()
            raise

    def execute(self, statement: str, parameters: Sequence[object] = ()) -> list[Any]:
        """Run one statement within a transaction, and return its rows."""
        cursor = self._cursor
        assert cursor
        cursor.execute(_convert_placeholders(statement), parameters)
        return cursor.fetchall() if cursor.rownumber is not None else []

    def lock_keys(self, is_exclusive_by_key: Mapping[int, bool]) -> None:
        """Take advisory locks until the transaction ends. Their fixed order prevents a deadlock."""
        keys = sorted(is_exclusive_by_key)
        self.execute(
            "SELECT CASE WHEN is_exclusive THEN pg_advisory_xact_lock(key)"
            " ELSE pg_advisory_xact_lock_shared(key) END"
            " FROM unnest(?::BIGINT[], ?::BOOLEAN[]) AS locks (key, is_exclusive)",
            (keys, [is_exclusive_by_key[key] for key in keys]),
        )

    def check_integrity(self) -> None:
        """Do nothing, since the server reports damage in each statement that meets it."""

    def close(self) -> None:
        """Close the connection, which rolls back an open transaction."""
        connection, self._connection, self._cursor = self._connection, None, None
        if connection:
            connection.close()

    def _send_begin(self, is_durable: bool) -> None:
        statement = b"BEGIN ISOLATION LEVEL READ COMMITTED"
        if not is_durable:
            statement += b"; SET LOCAL synchronous_commit = off"
        if self._cursor:
            try:
                self._cursor.execute(statement, prepare=False)
                return
            except psycopg.OperationalError:  # the server has restarted since the last transaction
                self.close()
        self._connection = psycopg.connect(autocommit=True, **self._parameters)
        self._cursor = self._connection.cursor()
        # The first setting ends the row locks of an endpoint that hangs in a transaction.
        self.execute(
            "SELECT set_config('idle_in_transaction_session_timeout', ?, false), set_config("
            "'synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), false)",
            (str(self._timeout_ms),),
        )
        self._cursor.execute(statement, prepare=False)


def _parse_url(url: str) -> dict[str, Any]:
    """Return the connection parameters in `url`. Unlike libpq's errors, none quotes the password."""
    scheme, _, remainder = url.partition("://")
    authority, _, path = remainder.partition("/")
    if scheme not in ("postgresql", "postgres"):
        raise ValueError("expected a URL such as postgresql://USER:PASSWORD@HOST/DATABASE")
    try:
        # libpq would take part of such a password for the user, host or port, which its errors quote.
        if "@" not in path and not re.search(r"(@|\?.*=).*@", authority):
            parameters = conninfo_to_dict(url)
            if re.fullmatch(r"[\d,]*", str(parameters.get("port", ""))):
                return parameters
    except (psycopg.Error, UnicodeError):
        pass
    raise ValueError(
        "the URL is malformed or has an unknown parameter; percent-encode @, /, ? and % in a password"
    )


@functools.lru_cache(maxsize=512)
def _convert_placeholders(statement: str) -> bytes:
    return statement.replace("%", "%%").replace("?", "%s").encode()
