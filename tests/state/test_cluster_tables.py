"""What several endpoints do in one database, without a server."""

import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gftpd.dsi import Identity
from gftpd.state.cluster_tables import EndpointRecord, StoredLock
from gftpd.state.database import UnknownFormatError
from gftpd.state.migrations import MIGRATIONS
from gftpd.state.path_locks import PathLocks
from gftpd.state.postgres import PostgresDatabase
from gftpd.state.records import FileEvent, UploadRecord, UploadState
from gftpd.state.store import StateStore
from tests.support.databases import run_transaction
from tests.support.postgres import run_sql

ALICE = Identity("alice", "/CN=alice")
LONG_DIRECTORY = "".join(f"/{random.Random(index).randbytes(100).hex()}" for index in range(19))
"""It cannot be compressed to the size limit of an entry in a PostgreSQL index."""


def add_lock(database, lock_id, *paths, is_shared=False, endpoint_id="a"):
    lock = StoredLock(lock_id, paths, is_shared)
    return run_transaction(database, lambda store: store.cluster.add_locks(endpoint_id, [lock]))[0]


def run_concurrently(url, function, count):
    """Call `function(database, index)` on `count` connections at the same time."""
    barrier = threading.Barrier(count)

    def run(index):
        with contextlib.closing(PostgresDatabase(url, timeout=60)) as database:
            run_transaction(database, lambda _: None)
            barrier.wait()
            return function(database, index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def test_stored_locks_conflict_exactly_as_locks_in_memory(database):
    generator, paths = random.Random(1), ["/d", "/d/f", "/d/f/g", "/d/g", "/d.f", "/d0", "/caf\udce9"]
    for _ in range(60):
        requests = [
            (tuple(generator.sample(paths, generator.choice([1, 1, 2]))), generator.random() < 0.4)
            for _ in range(2)
        ]
        memory_locks, granted_keys = PathLocks(), []
        for key, (lock_paths, is_shared) in enumerate(requests):
            memory_locks.request_lock(key, lock_paths, is_shared, lambda: granted_keys.append(True))  # noqa: B023
            blocker_ids = add_lock(database, str(key), *lock_paths, is_shared=is_shared)
        run_transaction(database, lambda store: store.cluster.remove_locks(["0", "1"]))

        assert blocker_ids == (set() if len(granted_keys) == 2 else {"0"}), requests


def test_locks_on_long_path_conflict(database):
    add_lock(database, "reader", f"{LONG_DIRECTORY}/file", is_shared=True)

    blocker_ids = add_lock(database, "writer", LONG_DIRECTORY)

    assert blocker_ids == {"reader"}


def test_uploads_with_long_common_prefix_stay_distinct(database):
    paths = [f"{LONG_DIRECTORY}/a/file", f"{LONG_DIRECTORY}/b/file"]
    records = [UploadRecord(path[-6:], path, ALICE, state=UploadState.INTERRUPTED) for path in paths]
    for record in records:
        run_transaction(database, StateStore.save_upload, record)

    by_path = run_transaction(database, StateStore.find_uploads, paths[0])
    by_directory = run_transaction(database, StateStore.find_unfinished_uploads_below, f"{LONG_DIRECTORY}/b")

    assert (by_path, by_directory) == ([records[0]], [records[1]])
    assert run_transaction(database, StateStore.list_interrupted_paths, 0) == set(paths)


@pytest.mark.parametrize(("watched_heartbeat", "expected_ids"), [(7, set()), (6, {"lock"})])
def test_locks_and_events_pass_on_only_if_endpoint_saved_no_later_heartbeat(
    database, watched_heartbeat, expected_ids
):
    owner, other = StateStore(database, "a"), StateStore(database, "b")
    with database.begin_transaction(is_durable=False):
        owner.cluster.save_endpoint("a", 7, EndpointRecord(20))
        owner.cluster.add_locks("a", [StoredLock("lock", ("/f",), False)])
        owner.save_events({"event": FileEvent("id", "/", "/f", ALICE, 1.0, 4, "0400019b")})

        other.cluster.remove_endpoint("a", watched_heartbeat)
        other.cluster.remove_orphaned_locks()

        assert other.cluster.find_existing_locks(["lock"]) == expected_ids
        assert list(other.load_events()) == ([] if expected_ids else ["event"])


def test_concurrent_requests_for_one_path_form_a_queue(postgres_url):
    run_concurrently(
        postgres_url, lambda database, _: run_transaction(database, StateStore.migrate_schema), 6
    )

    def lock_repeatedly(database, index):
        return [len(add_lock(database, f"{index}-{number}", "/d/f")) for number in range(10)]

    blocker_counts = run_concurrently(postgres_url, lock_repeatedly, 6)

    assert sorted(count for counts in blocker_counts for count in counts) == list(range(60))
    assert run_sql(postgres_url, "SELECT COUNT(*) FROM migrations") == [(len(MIGRATIONS),)]


def test_newer_schema_is_usable_only_if_it_lists_this_version(database):
    run_transaction(database, lambda _: database.execute("INSERT INTO migrations VALUES (99)"))
    with pytest.raises(UnknownFormatError, match="schema version 99"):
        run_transaction(database, StateStore.migrate_schema)

    run_transaction(
        database, lambda _: database.execute("INSERT INTO compatible_versions VALUES (?)", [len(MIGRATIONS)])
    )
    run_transaction(database, StateStore.migrate_schema)

    assert run_transaction(database, StateStore.count_uploads) == 0


@pytest.mark.parametrize(
    "url",
    [
        "mysql://user:s3cret@127.0.0.1/db",
        "password=s3cret host=127.0.0.1",
        "postgresql://user:a@s3cret@127.0.0.1/db",
        "postgresql://user:s3cret/x@127.0.0.1/db",
        "postgresql://user:s3cret%zz@127.0.0.1/db",
        "postgresql://user:s3cret/db",
        "postgresql://127.0.0.1/db?pasword=s3cret",
        "postgresql://127.0.0.1?password=a@s3cret",
    ],
)
def test_malformed_url_is_rejected_without_its_password(url):
    with pytest.raises(ValueError, match="URL") as raised:
        PostgresDatabase(url, timeout=1)

    assert "s3cret" not in str(raised.value) and raised.value.__context__ is None
