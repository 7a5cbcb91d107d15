"""The state of commit 67a7322, which `write_release_fixture.py` captured, is imported once."""

import shutil
import zlib
from pathlib import Path

import pytest

from tests.state.write_release_fixture import CONTENT, EVENT_PATHS
from tests.support.admin import get_metric
from tests.support.endpoint import GFTPD, Endpoint
from tests.support.mode_e_upload import ModeEUpload, get_missing_ranges
from tests.support.processes import run_program, wait_until

RELEASE_DIRECTORY = Path(__file__).parent / "data/release-67a7322"
ADLER32 = f"{zlib.adler32(CONTENT):08x}"


@pytest.fixture
def server(tmp_path, pki, webhook):
    """An endpoint on the captured state, which is not started yet."""
    shutil.copytree(RELEASE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    server = Endpoint(tmp_path, pki, {"nodes": {"local": 1}, "admin": {}, "staging": {"expire_after": 1e9}})
    server.update_config({"export": [server.make_export(events={"webhook": webhook.url})]})
    return server


def wait_for_empty_outbox(server):
    wait_until(lambda: get_metric(server, "gftpd_events_pending") == 0, "an empty outbox")


def test_uploads_resume_and_events_are_delivered_once_after_upgrade(server, webhook, login):
    def resume_upload(path, ranges, user="alice"):
        upload = ModeEUpload(login(server, user), f"STOR {path}", len(CONTENT), ranges)
        return upload.send(CONTENT, *get_missing_ranges(ranges, len(CONTENT))).finish_upload().code

    with server:
        wait_for_empty_outbox(server)
        assert not {"stages", "outbox"} & {path.name for path in (server.directory / "state").iterdir()}
        server.stop()
        # A crash between the import and the removal would leave the journals.
        shutil.copytree(RELEASE_DIRECTORY / "state", server.directory / "state", dirs_exist_ok=True)
        server.start()

        rejected_codes = [
            resume_upload("/interrupted", [(0, 8)], user="bob"),
            resume_upload("/interrupted", [(0, 9)]),
            login(server).upload("APPE /interrupted", b"tail").code,
        ]
        resumed_codes = [
            resume_upload("/interrupted", [(0, 8)]),
            resume_upload("/running", [(0, 4), (10, 15)]),
        ]
        checksum = login(server).expect("CKSM ADLER32 0 -1 /running", 213).text
        wait_for_empty_outbox(server)

    expected_paths = [*EVENT_PATHS, "/interrupted", "/running"]
    assert (rejected_codes, resumed_codes, checksum) == ([554, 554, 554], [226, 226], ADLER32)
    files = {f"/{path.name}": path.read_bytes() for path in server.root.iterdir()}
    assert files == dict.fromkeys(expected_paths, CONTENT)
    assert webhook.get_event_paths() == expected_paths
    assert {event["payload"]["checksum-adler"] for event in webhook.events} == {ADLER32}
    assert webhook.events[0]["id"] == "b6031378-78c2-5884-be73-92eecefc5efb"


def test_journals_written_after_downgrade_are_imported_into_existing_database(server, webhook):
    state_directory = server.directory / "state"
    shutil.rmtree(state_directory / "outbox")
    with server:
        server.stop()
        shutil.copytree(RELEASE_DIRECTORY / "state/outbox", state_directory / "outbox")

        server.start()
        wait_for_empty_outbox(server)

    assert webhook.get_event_paths() == list(EVENT_PATHS)


def test_journal_of_unknown_format_stops_startup_and_is_not_modified(server):
    segment = server.directory / "state/stages/1"
    content = segment.read_bytes().replace(b"\xa6format\x01", b"\xa6format\x02", 1)
    segment.write_bytes(content)

    result = run_program(GFTPD, "serve", "--config", server.config_file, check=False)

    assert result.returncode == 2
    assert "state_dir: the journal stages/1 has format 2" in result.stderr
    assert segment.read_bytes() == content
