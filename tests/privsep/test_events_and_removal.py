"""Events, write-once and `gftpd remove` under run_as = "$USER"."""

import json
import zlib
from pathlib import Path

import pytest

from tests.privsep.unix_accounts import create_owned_path
from tests.support.admin import get_metric
from tests.support.endpoint import GFTPD
from tests.support.event_receivers import WebhookServer
from tests.support.ftp_client import RawFtpClient
from tests.support.processes import run_program, wait_until
from tests.support.stream_upload import rename_path, store_file


@pytest.fixture
def webhook_server():
    listener = WebhookServer().start()
    yield listener
    listener.stop()


@pytest.fixture
def start_server(make_endpoint, webhook_server):
    def start_endpoint(**changes):
        server = make_endpoint("$USER", {"admin": {}})
        server.update_config(
            {"export": [server.make_export(write=["*"], events={"webhook": webhook_server.url}, **changes)]}
        )
        return server.start()

    return start_endpoint


def run_remove(server, path, **options):
    return run_program(GFTPD, "remove", "--config", server.config_file, "--reason", "bad", path, **options)


def test_private_file_emits_events_with_checksums(start_server, webhook_server, accounts, pki):
    server = start_server()
    create_owned_path(server.root / "home", accounts.alice, 0o700)

    with RawFtpClient.login(server, pki) as ftp:
        reply = store_file(ftp, "/home/.tmp.f", b"one")
        assert reply.code == 226
        reply = rename_path(ftp, "/home/.tmp.f", "/home/f")
        assert reply.code == 250
        reply = ftp.upload("APPE /home/f", b"two")
        assert reply.code == 226

    wait_until(lambda: len(webhook_server.events) == 2, "two events")
    assert [
        (event["payload"]["user"], event["payload"]["checksum-adler"]) for event in webhook_server.events
    ] == [(accounts.alice.pw_name, f"{zlib.adler32(content):08x}") for content in (b"one", b"onetwo")]


def test_denied_change_emits_no_event_despite_identical_content(start_server, webhook_server, accounts, pki):
    server = start_server()
    server.root.chmod(0o1777)
    create_owned_path(server.root / "f", accounts.alice, 0o666, b"same")
    create_owned_path(server.root / ".tmp.f", accounts.bob, 0o644, b"same")

    with RawFtpClient.login(server, pki, "bob") as ftp:
        reply = rename_path(ftp, "/.tmp.f", "/f")
        assert reply.code == 550
        reply = store_file(ftp, "/f", b"same")
        assert reply.code == 550
        reply = store_file(ftp, "/g", b"other")
        assert reply.code == 226

    wait_until(lambda: not get_metric(server, "gftpd_events_pending"), "the outbox to empty")
    assert webhook_server.get_event_paths() == ["/g"]


def test_remove_deletes_private_write_once_file(start_server, accounts, pki):
    server = start_server(write_once=True)
    home = create_owned_path(server.root / "home", accounts.alice, 0o700)

    with RawFtpClient.login(server, pki) as ftp:
        assert [store_file(ftp, "/home/f", b"bad").code, store_file(ftp, "/home/f", b"good").code] == [
            226,
            553,
        ]
        run_remove(server, "/home/f")
        reply = store_file(ftp, "/home/f", b"good")
        assert reply.code == 226

    assert (home / "f").read_bytes() == b"good"
    assert json.loads((server.directory / "state/removals.log").read_text())["path"] == "/home/f"


def test_remove_runs_other_plugins_as_the_service_account(make_endpoint, accounts):
    server = make_endpoint("$USER")
    server.start().kill()  # which leaves a state directory
    server.update_config({"export": [server.make_export(dsi="examples.managed_folder_dsi:ManagedFolder")]})
    for name, owner in (("service", accounts.service), ("alice", accounts.alice)):
        create_owned_path(create_owned_path(server.root / name, owner, 0o755) / "f", owner, 0o644, b"data")
    options = {"check": False, "env": {"PYTHONPATH": str(Path(__file__).parents[2])}}

    result = run_remove(server, "/service/f", **options)
    assert result.returncode == 0
    result = run_remove(server, "/alice/f", **options)
    assert "Permission denied" in result.stderr
    assert (server.directory / "state/removals.log").stat().st_uid == accounts.service.pw_uid
