"""The stage request tables, on SQLite and PostgreSQL."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gftpd.dsi import Identity
from gftpd.state import tape_requests
from gftpd.state.postgres import PostgresDatabase
from gftpd.state.store import StateStore
from gftpd.state.tape_records import FileState, RequestedFile, StageRequest
from tests.support.databases import run_transaction
from tests.support.postgres import run_sql
from tests.support.processes import wait_until

ALICE, BOB = Identity("alice", "/CN=alice", ("/vo",)), Identity("bob", "/CN=bob")

postgres_only = pytest.mark.parametrize("database", ["postgresql"], indirect=True)


class TransactionalTable:
    """Runs each method of `TapeRequestTable` in a transaction of its own."""

    def __init__(self, database):
        self._database = database

    def __getattr__(self, name):
        return lambda *arguments: run_transaction(
            self._database, lambda store: getattr(store.tape, name)(*arguments)
        )

    def add_files(self, request_id, *paths, owner=ALICE, export_path="/", pin_seconds=3600):
        files = tuple(RequestedFile(path, path, pin_seconds=pin_seconds) for path in paths)
        return self.add_request(StageRequest(request_id, owner, time.time(), files), export_path)

    def get_states(self, request_id):
        return [file.state for file in self.find_request(request_id).files]


@pytest.fixture
def table(database):
    return TransactionalTable(database)


@pytest.fixture
def run_overlapping(database, postgres_url):
    """A function that starts `second(table)` before the transaction of `first(table)` has committed."""
    lock_wait_query = (
        "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()"
    )

    def run_transactions(first, second):
        with contextlib.closing(PostgresDatabase(postgres_url, 60)) as other, ThreadPoolExecutor() as pool:
            with database.begin_transaction(is_durable=False):
                first_result = first(StateStore(database).tape)
                future = pool.submit(run_transaction, other, lambda store: second(store.tape))
                wait_until(lambda: future.done() or run_sql(postgres_url, lock_wait_query), "a lock wait")
            return first_result, future.result()

    return run_transactions


@pytest.fixture
def advance_clock(monkeypatch):
    def advance(seconds):
        now = time.time() + seconds
        monkeypatch.setattr(tape_requests, "time", type("Clock", (), {"time": staticmethod(lambda: now)}))

    return advance


def test_request_with_unusual_paths_reads_back_whole(table):
    paths = ["/\udcff", "/" + "".join(map(str, range(1200))), *(f"/{index}" for index in range(200))]
    files = (
        *(RequestedFile(path, path) for path in paths),
        RequestedFile("/\0", "", FileState.FAILED, 0, "\0", 1.5),
    )
    request = StageRequest("id", ALICE, 1.25, files)

    table.add_request(request, "/")

    assert table.find_request("id") == request
    assert table.find_request("other") is None


def test_check_takes_new_request_of_its_export_and_is_not_due_again_at_once(table, advance_clock):
    table.add_files("first", "/a")
    table.add_files("other-export", "/x/a", export_path="/x")
    advance_clock(0)

    checks = [table.start_check("/"), table.start_check("/")]
    advance_clock(1)
    table.add_files("new", "/b")
    checks += [table.start_check("/"), table.start_check("/")]

    assert [check and check.id for check in checks] == ["first", None, "new", "first"]
    assert table.get_check_times().keys() == {"/", "/x"}


def test_outcome_of_second_endpoint_does_not_replace_first_outcome(table):
    table.add_files("id", "/a", "/b")
    check = table.start_check("/")

    table.finish_check(check, {"/a": "", "/b": "torn tape"})
    table.finish_check(check, {"/a": "late error", "/b": ""})

    assert [(file.state, file.error) for file in table.find_request("id").files] == [
        (FileState.COMPLETED, ""),
        (FileState.FAILED, "torn tape"),
    ]
    assert table.get_check_times() == {}


def test_path_is_unused_only_after_every_owner_has_released_it(table):
    table.add_files("alices", "/a")
    table.add_files("bobs", "/a", owner=BOB)
    for _ in range(2):
        table.finish_check(table.start_check("/"), {"/a": ""})

    changes = [table.end_files(ALICE, "bobs", ["/a"]), table.end_files(ALICE, None, ["/a"])]
    unused_with_bobs_pin = table.find_unused_paths(["/a"])
    table.end_files(BOB, "bobs", ["/a"])

    assert (changes, unused_with_bobs_pin, table.find_unused_paths(["/a"])) == ([[], ["/a"]], [], ["/a"])


def test_file_cancelled_during_check_stays_cancelled_and_is_returned_for_release(table):
    table.add_files("id", "/a", "/b")
    check = table.start_check("/")

    table.end_files(ALICE, "id", ["/a"])
    cancelled_paths = table.finish_check(check, {"/a": ""})

    assert (cancelled_paths, table.get_states("id")) == (["/a"], [FileState.CANCELLED, FileState.STARTED])


@pytest.mark.parametrize("is_stored_first", [True, False])
def test_file_released_during_check_of_other_request_is_recalled_again(table, is_stored_first):
    table.add_files("id", "/a")
    check = table.start_check("/")
    steps = [lambda: table.finish_check(check, {"/a": ""}), lambda: table.restart_files(["/a"])]

    for step in steps if is_stored_first else reversed(steps):
        step()

    assert [file.path for file in table.start_check("/").files] == ["/a"]


def test_request_expires_after_retention_unless_pending_or_pinned(table, advance_clock):
    for request_id, pin_seconds in (("finished", 1), ("pinned", 10 * tape_requests.RETENTION_SECONDS)):
        table.add_files(request_id, f"/{request_id}", pin_seconds=pin_seconds)
        table.finish_check(table.start_check("/"), {f"/{request_id}": ""})
    table.add_files("pending", "/pending")

    early_count = table.delete_expired_requests(10)
    advance_clock(tape_requests.RETENTION_SECONDS + 60)
    table.delete_expired_requests(10)

    assert early_count == 0
    assert [name for name in ("finished", "pinned", "pending") if table.find_request(name)] == [
        "pinned",
        "pending",
    ]


def test_size_limit_rejects_only_that_owner_until_a_delete(table, monkeypatch):
    monkeypatch.setattr(tape_requests, "MAX_STORED_BYTES_PER_OWNER", 6000)

    results = [table.add_files("1", "/a"), table.add_files("2", "/a"), table.add_files("3", "/a", owner=BOB)]
    table.delete_request("1")

    assert [*results, table.add_files("4", "/a")] == [True, False, True, True]


@postgres_only
def test_concurrent_checks_take_different_requests(table, run_overlapping, advance_clock):
    table.add_files("first", "/a")
    table.add_files("second", "/b")
    advance_clock(0)

    checks = run_overlapping(*[lambda tape: tape.start_check("/")] * 2)

    assert {check.id for check in checks} == {"first", "second"}


@postgres_only
def test_concurrent_releases_of_last_two_pins_find_the_path_unused(table, run_overlapping):
    table.add_files("alices", "/a")
    table.add_files("bobs", "/a", owner=BOB)

    unused_paths = run_overlapping(
        lambda tape: tape.find_unused_paths(tape.end_files(ALICE, None, ["/a"])),
        lambda tape: tape.find_unused_paths(tape.end_files(BOB, None, ["/a"])),
    )

    assert unused_paths == ([], ["/a"])
