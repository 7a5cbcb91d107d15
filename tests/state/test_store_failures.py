"""A full, hung or damaged state store fails only the operations that need it, and recovers."""

import os
import sqlite3
from contextlib import closing, contextmanager

import pytest

from tests.faults.conftest import FREQUENT_MARKERS
from tests.faults.small_tmpfs import SmallTmpfs
from tests.support.admin import get_metric, get_page, wait_for_problem, wait_for_queue
from tests.support.curl import request_https_status
from tests.support.endpoint import GFTPD, Endpoint
from tests.support.mode_e_upload import ModeEUpload
from tests.support.processes import run_program, wait_until
from tests.support.stream_upload import StreamUpload, rename_path, store_file


@pytest.fixture
def server(tmp_path, pki, stopped_webhook):
    """An endpoint that is not started yet. Only its export /events has events."""
    server = Endpoint(tmp_path, pki, FREQUENT_MARKERS | {"nodes": {"local": 1}, "admin": {}, "https": {}})
    server.events_root, server.database = tmp_path / "events", tmp_path / "state/state.sqlite3"
    server.events_root.mkdir()
    events_export = server.make_export(
        path="/events", options={"root": server.events_root}, events={"webhook": stopped_webhook.url}
    )
    server.update_config({"export": [server.make_export(), events_export]})
    yield server
    if server.process:
        server.kill()
        print(server.read_log())


@pytest.fixture
def state_disk(needs_root, server):
    with SmallTmpfs(server.database.parent, 4 << 20) as disk:
        yield disk


@contextmanager
def start_with_hung_store(server):
    """The database is a FIFO, so opening it blocks until it has a reader."""
    server.database.parent.mkdir()
    os.mkfifo(server.database)
    server.start()
    yield
    fifo_path = server.database.rename(server.database.with_name("fifo"))
    with open(os.open(fifo_path, os.O_RDONLY | os.O_NONBLOCK)):
        wait_until_healthy(server)


def wait_until_healthy(server):
    wait_until(lambda: get_page(server, "/healthz").data == b"ok\n", "/healthz to be ok")


def assert_only_dependent_operations_fail(server, ftp, cause):
    failed_reply = store_file(ftp, "/events/f", b"rejected")
    replies = [
        store_file(ftp, "/a", b"data"),
        rename_path(ftp, "/a", "/b"),
        ftp.command("MKD /d"),
        ftp.command("RMD /d"),
    ]
    http_statuses = [
        request_https_status(server, server.pki, name, body="data") for name in ("c", "events/g")
    ]

    assert failed_reply.code == 451 and cause in failed_reply.text
    assert os.listdir(server.events_root) == []
    assert [reply.code for reply in replies] == [226, 250, 257, 250]
    assert http_statuses == [201, 503]
    assert ftp.download("RETR /b") == b"data"
    wait_for_problem(server, cause)


def assert_recovered(server, ftp, webhook):
    wait_until_healthy(server)

    reply = store_file(ftp, "/events/recovered", b"data")

    assert reply.code == 226
    webhook.wait_for_event("/events/recovered")
    assert webhook.get_event_paths() == ["/events/recovered"]
    assert not server.get_log_records("bug")


def test_full_store_fails_only_dependent_operations(server, state_disk, webhook, login):
    server.start()
    ModeEUpload(login(server), "STOR /resumed", 8).send(b"old ").wait_for_marker((0, 4)).disconnect_data()

    def resume_upload():
        return (
            ModeEUpload(login(server), "STOR /resumed", 8, [(0, 4)]).send(b"old text", (4, 8)).finish_upload()
        )

    state_disk.fill_space()

    assert_only_dependent_operations_fail(server, login(server), "the state store in state_dir failed")
    failed_resume = resume_upload()
    assert failed_resume.code == 451 and "state store" in failed_resume.text
    unrecorded = ModeEUpload(login(server), "STOR /unrecorded", 8).send(b"new ")
    reply_codes = (unrecorded.disconnect_data().code, unrecorded.acknowledged_ranges)
    assert reply_codes == (426, [])

    state_disk.free_space()

    assert_recovered(server, login(server), webhook)
    reply = resume_upload()
    assert reply.code == 226
    assert (server.root / "resumed").read_bytes() == b"old text"


def test_hung_store_times_out_and_fails_only_dependent_operations(server, webhook, login):
    server.update_config({"limits": {"stall_timeout": 0.5}})

    with start_with_hung_store(server):
        server.reload({"limits": None})
        server.wait_for_record("reload", result="ok")
        assert_only_dependent_operations_fail(server, login(server), "timed out after 0.5 s")

    assert_recovered(server, login(server), webhook)


def test_upload_that_waits_for_hung_store_delays_no_other_session_and_can_be_aborted(
    server, webhook, login, pki
):
    with start_with_hung_store(server):
        upload = StreamUpload(server, pki, "events/f", b"data").wait_until_started()
        upload.send_all()
        wait_until(lambda: get_metric(server, "gftpd_events_pending") == 1, "the pending event")
        wait_for_queue(server, ["/events/f"], [])

        other_reply = store_file(login(server, "bob"), "/other", b"data")
        upload.ftp.send("ABOR")
        abort_codes = [upload.ftp.read_final_reply().code for _ in range(2)]

        assert (other_reply.code, abort_codes) == (226, [426, 226])
        wait_for_problem(server, "the state store in state_dir has not")

    assert_recovered(server, upload.ftp, webhook)
    assert not (server.events_root / "f").exists()
    upload.ftp.close()


def test_damaged_store_fails_only_dependent_operations_until_it_is_removed(server, webhook, login):
    server.database.parent.mkdir()
    server.database.write_bytes(b"damaged header" * 1000)
    server.start()

    assert_only_dependent_operations_fail(server, login(server), "file is not a database")

    server.database.unlink()

    assert_recovered(server, login(server), webhook)


def test_newer_schema_stops_startup_and_is_not_modified(server):
    server.database.parent.mkdir()
    with closing(sqlite3.connect(server.database)) as connection:
        connection.executescript(
            "PRAGMA journal_mode = WAL; CREATE TABLE migrations (version); INSERT INTO migrations VALUES (99)"
        )
    content = server.database.read_bytes()

    result = run_program(GFTPD, "serve", "--config", server.config_file, check=False)

    assert result.returncode == 2
    assert "state_dir: the state store in state_dir has schema version 99" in result.stderr
    assert server.database.read_bytes() == content
