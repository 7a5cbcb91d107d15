"""Fixtures that run a test of the state store on SQLite and on PostgreSQL."""

import contextlib

import pytest

from gftpd.state.database import SqliteDatabase
from gftpd.state.postgres import PostgresDatabase
from gftpd.state.store import StateStore
from tests.support.postgres import Postgres

sqlite_only = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


@pytest.fixture(scope="session")
def shared_postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(shared_postgres):
    """The URL of an empty database on a server that other tests use too: restart it if you stop it."""
    return shared_postgres.create_database()


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    """An empty database with the current schema."""
    if request.param == "sqlite":
        database = SqliteDatabase(tmp_path)
    else:
        database = PostgresDatabase(request.getfixturevalue("postgres_url"), timeout=60)
    with contextlib.closing(database):
        run_transaction(database, StateStore.migrate_schema)
        yield database


def run_transaction(database, function, *arguments):
    """Return `function(store, *arguments)`, called within a transaction."""
    with database.begin_transaction(is_durable=False):
        return function(StateStore(database), *arguments)
