"""Stage requests that outlive their endpoint or their time limit."""

import os
import sqlite3
from contextlib import closing

from tests.support.processes import wait_until
from tests.support.tape_library import TapeLibrary
from tests.tape.api_client import TapeClient

CONTENT = os.urandom(100_000)


def make_settings(library, root):
    export = {"path": "/", "dsi": "hsm", "options": library.make_options(root), "read": ["*"], "write": ["*"]}
    return {"https": {}, "nodes": {"local": 1}, "export": [export]}


def test_second_endpoint_finishes_request_and_honours_pin_of_killed_endpoint(
    start_endpoint, postgres_url, tmp_path
):
    library = TapeLibrary(tmp_path / "library")
    settings = make_settings(library, tmp_path / "root") | {"cluster": {"database": postgres_url}}
    first, second = start_endpoint(settings), start_endpoint(settings)
    first_client, client = TapeClient(first), TapeClient(second)
    first_client.put_offline_file("file", CONTENT)
    library.block_command("recall")
    request_id = first_client.stage_files("file")

    first.kill()
    library.restore_command("recall")
    [file] = client.wait_for_request(request_id)
    client.post_paths("release/other", "file")
    content = client("GET", "file").body
    client.post_paths(f"release/{request_id}", "file")

    assert (file["state"], content, client.get_locality("file")) == ("COMPLETED", CONTENT, "TAPE")


def test_request_and_running_recall_survive_kill_of_all_processes(shared_tape_endpoint, library):
    server = shared_tape_endpoint
    TapeClient(server).put_offline_file("survivor", CONTENT)
    library.block_command("recall")
    request_id = TapeClient(server).stage_files("survivor")
    wait_until(lambda: "/survivor" in library.list_paths("recall"), "the recall command")

    server.kill()
    server.start()
    library.restore_command("recall")
    client = TapeClient(server)
    [file] = client.wait_for_request(request_id)

    assert (file["state"], client("GET", "survivor").body) == ("COMPLETED", CONTENT)


def test_request_pending_for_over_seven_days_fails_and_its_recall_is_cancelled(client, server, library):
    client.put_offline_file("file", CONTENT)
    library.block_command("recall")
    request_id = client.stage_files("file")
    wait_until(lambda: server.path("file") in library.list_paths("recall"), "the recall command")

    with closing(sqlite3.connect(server.directory / "state/state.sqlite3", timeout=60)) as database, database:
        database.execute("UPDATE tape_requests SET created_time = 0 WHERE id = ?", (request_id,))
    [file] = client.wait_for_request(request_id)

    assert (file["state"], file["error"]) == ("FAILED", "Timed out: the recall took more than 604800 s")
    wait_until(lambda: not os.listdir(server.root.parent / ".gftpd-hsm/recall"), "the cancellation")


def test_request_of_banned_owner_fails_and_its_recall_is_cancelled(client, server, library):
    client.put_offline_file("file", CONTENT)
    library.block_command("recall")
    request_id = client.stage_files("file")
    wait_until(lambda: server.path("file") in library.list_paths("recall"), "the recall command")

    (server.directory / "bans").write_text("alice\n")
    try:
        record = server.wait_for_record("recall", request=request_id)
    finally:
        (server.directory / "bans").write_text("")

    assert record["error"] == "Permission denied: the owner of this request is banned"
    wait_until(lambda: not os.listdir(server.root.parent / ".gftpd-hsm/recall"), "the cancellation")
