"""The state store and the journal import, without a server."""

import shutil
from pathlib import Path

import msgpack
import pytest

from gftpd.dsi import Identity
from gftpd.state import encoding, journal_import
from gftpd.state.database import StateStoreError
from gftpd.state.records import FileEvent, UploadRecord, UploadState
from gftpd.state.store import Retention, StateStore
from tests.support.databases import run_transaction, sqlite_only

DATA_DIRECTORY = Path(__file__).with_name("data")
ALICE = Identity("alice", "/CN=alice")


@pytest.fixture
def log_errors(monkeypatch):
    errors = []
    for module in (encoding, journal_import):
        monkeypatch.setattr(module, "log", lambda _event, error, **_fields: errors.append(error))
    return errors


def test_record_with_non_utf8_path_survives_reopening(database):
    record = UploadRecord("id", "/caf\udce9", ALICE, 10, durable_extents=((0, 4, 123),))
    run_transaction(database, StateStore.save_upload, record)
    database.close()

    records = run_transaction(database, StateStore.find_uploads, record.path)

    assert records == [record]


def test_uploads_below_directory_exclude_siblings_and_finished_uploads(database):
    for path in ("/d/f", "/d/sub/f", "/d", "/d.f", "/d0", "/dd/f"):
        run_transaction(database, StateStore.save_upload, UploadRecord(path, path, ALICE))
    finished = UploadRecord("finished", "/d/g", ALICE, state=UploadState.INVALIDATED)
    run_transaction(database, StateStore.save_upload, finished)

    records = run_transaction(database, StateStore.find_unfinished_uploads_below, "/d")

    assert sorted(record.path for record in records) == ["/d/f", "/d/sub/f"]


@sqlite_only
def test_damaged_row_loses_only_its_own_record(database, tmp_path, log_errors):
    events = {key: FileEvent(f"event-{key}", "/", f"/{key}", ALICE, 1.0, 4, "0400019b") for key in "abc"}
    run_transaction(database, StateStore.save_events, events)
    database.close()
    path = tmp_path / "state.sqlite3"
    path.write_bytes(path.read_bytes().replace(b"event-b", b"event-x"))

    first, second = (run_transaction(database, StateStore.load_events) for _ in range(2))

    assert first == second == {key: events[key] for key in "ac"}
    assert log_errors == ["deleting the damaged record b from the table events"]


@sqlite_only
def test_damaged_page_fails_only_its_table_and_the_integrity_check(database, tmp_path):
    run_transaction(database, StateStore.save_upload, UploadRecord("id", "/f", ALICE))
    [(page_number, page_size)] = run_transaction(
        database,
        lambda _: database.execute(
            "SELECT rootpage, page_size FROM sqlite_master, pragma_page_size WHERE name = 'uploads'"
        ),
    )
    database.close()
    with (tmp_path / "state.sqlite3").open("r+b") as file:
        file.seek((page_number - 1) * page_size)
        file.write(b"\xff" * page_size)

    with pytest.raises(StateStoreError, match="malformed"):
        run_transaction(database, StateStore.find_uploads, "/f")
    with pytest.raises(StateStoreError, match="malformed"):
        run_transaction(database, lambda _: database.check_integrity())
    assert run_transaction(database, StateStore.load_events) == {}


def import_and_load(database, state_dir):
    """Return the imported uploads and events by key, and leave the store empty."""

    def import_and_clear(state_store):
        journal_import.import_new_segments(state_dir, state_store)
        records = state_store.load_events()
        for retention in Retention:
            records |= {record.id: record for record in state_store.find_old_uploads(retention, 1e99, 100)}
        for table in ("uploads", "events", "imported_segments"):
            database.execute(f"DELETE FROM {table}")
        return records

    return run_transaction(database, import_and_clear)


@pytest.mark.parametrize("tail", [b"", b"\x92\xa5tor", bytes(100)], ids=["complete", "truncated", "zeros"])
def test_journal_import_keeps_all_states_despite_torn_tail(database, tmp_path, log_errors, tail):
    (tmp_path / "stages").mkdir()
    (tmp_path / "stages/1").write_bytes((DATA_DIRECTORY / "journal-format-1").read_bytes() + tail)

    records = {record.path: record for record in import_and_load(database, tmp_path).values()}

    assert records["/idle"].state is UploadState.INTERRUPTED
    assert [extent[:2] for extent in records["/running"].durable_extents] == [(0, 2), (4, 7)]
    assert records["/void"].state is UploadState.INVALIDATED
    assert bool(log_errors) == bool(tail)


@sqlite_only
@pytest.mark.parametrize("journal", ["stages", "outbox"])
def test_damaged_journal_byte_affects_only_its_own_record(database, tmp_path, log_errors, journal):
    shutil.copytree(DATA_DIRECTORY / "release-67a7322/state" / journal, tmp_path / journal)
    segment = tmp_path / journal / "1"
    content, expected = segment.read_bytes(), import_and_load(database, tmp_path)
    unpacker = msgpack.Unpacker()
    unpacker.feed(content)
    unpacker.skip()  # the header
    start, last_entry_spans = unpacker.tell(), {}
    for key, _ in unpacker:
        last_entry_spans[key] = range(start, start := unpacker.tell())
    assert len(expected) >= 2

    for key, span in last_entry_spans.items():
        for offset in span:
            segment.write_bytes(content[:offset] + bytes([content[offset] ^ 0xFF]) + content[offset + 1 :])
            records = import_and_load(database, tmp_path)
            assert all(records.get(other) == expected[other] for other in expected.keys() - {key}), offset

    assert any("skipping a damaged record" in error for error in log_errors)
