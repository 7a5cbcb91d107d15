"""An endpoint with state of its own joins a cluster."""

import contextlib
import sqlite3

import pytest

from gftpd.config.cluster import ClusterSection
from gftpd.config.endpoint import Config
from gftpd.config.exports import Export
from gftpd.state.connect import check_cluster_database
from gftpd.state.database import SqliteDatabase, StateStoreError
from gftpd.state.local_state import count_movable_rows, move_rows
from gftpd.state.postgres import PostgresDatabase
from gftpd.state.store import StateStore
from tests.support.cli import run_operator_command
from tests.support.databases import run_transaction
from tests.support.endpoint import GFTPD, Endpoint
from tests.support.event_receivers import WebhookServer
from tests.support.ftp_client import RawFtpClient
from tests.support.mode_e_upload import ModeEUpload
from tests.support.postgres import PASSWORD, run_sql
from tests.support.processes import run_program
from tests.webdav.client import Dav

CONTENT = bytes(range(200))
EXPORTS = (Export(path="/"),)


@pytest.fixture
def webhook():
    webhook = WebhookServer()
    yield webhook
    webhook.stop()


def test_upload_event_and_macaroon_survive_move_state(tmp_path, pki, postgres_url, webhook, monkeypatch):
    endpoint = Endpoint(
        tmp_path, pki, {"https": {}, "nodes": {"local": 1}, "gridftp": {"marker_interval": 0.05}}
    )
    endpoint.update_config({"export": [endpoint.make_export(events={"webhook": webhook.url})]})
    with endpoint, RawFtpClient.login(endpoint, pki) as ftp:
        Dav(endpoint)("PUT", "published", b"data")
        macaroon = Dav(endpoint).request_macaroon("published", "DOWNLOAD")
        ModeEUpload(ftp, "STOR /partial", 200).send(CONTENT, (0, 100)).wait_for_marker((0, 100))
        endpoint.update_config({"cluster": {"database": postgres_url}})
        result_while_running = run_operator_command(endpoint, "move-state")
    result_of_early_start = run_program(GFTPD, "serve", "--config", endpoint.config_file, check=False)
    # This process would keep the lock.
    monkeypatch.setattr("gftpd.cli.move_state.lock_state_dir", lambda _: None)
    endpoint.update_config({"cluster": {"database": postgres_url.replace(PASSWORD, "wrong-s3cret")}})
    result_with_wrong_password = run_operator_command(endpoint, "move-state")
    endpoint.update_config({"cluster": {"database": postgres_url}})

    result = run_operator_command(endpoint, "move-state")

    assert result.exit_status == 0 and "uploads: 1, events: 1" in result.stdout
    assert result_while_running.exit_status == 2 and "another gftpd" in result_while_running.stderr
    assert result_of_early_start.returncode == 2 and "gftpd move-state" in result_of_early_start.stderr
    assert result_with_wrong_password.exit_status == 1 and "s3cret" not in result_with_wrong_password.stderr
    webhook.start()
    with endpoint, RawFtpClient.login(endpoint, pki) as ftp:
        reply = ModeEUpload(ftp, "STOR /partial", 200, [(0, 100)]).send(CONTENT, (100, 200)).finish_upload()
        assert reply.code == 226 and (endpoint.root / "partial").read_bytes() == CONTENT
        assert Dav(endpoint, token=macaroon)("GET", "published").body == b"data"
        assert webhook.wait_for_event("/published")["payload"]["bytes"] == 4


@pytest.mark.parametrize("password", [PASSWORD, "wrong-s3cret"])
def test_database_check_tests_the_password_and_creates_no_table(postgres_url, password):
    config = Config(
        cluster=ClusterSection(database=postgres_url.replace(PASSWORD, password)), exports=EXPORTS
    )
    expectation = pytest.raises(StateStoreError, match="password authentication failed")

    with contextlib.nullcontext() if password == PASSWORD else expectation:
        check_cluster_database(config)

    assert run_sql(postgres_url, "SELECT to_regclass('migrations')") == [(None,)]


def test_every_table_of_the_schema_is_moved(tmp_path, postgres_url):
    values = {"TEXT": "text", "BYTEA": b"\0\xff", "BOOLEAN": True, "DOUBLE PRECISION": 0.1}
    with contextlib.closing(SqliteDatabase(tmp_path)) as source:
        run_transaction(source, StateStore.migrate_schema)
    expected_rows = {}
    with contextlib.closing(sqlite3.connect(tmp_path / "state.sqlite3")) as connection, connection:
        tables = {
            name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        }
        for table in tables - {"migrations", "compatible_versions", "imported_segments", "storage_ids"}:
            types = connection.execute("SELECT type FROM pragma_table_info(?)", [table]).fetchall()
            expected_rows[table] = row = tuple(values.get(name, 1) for (name,) in types)
            connection.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)

    with contextlib.closing(PostgresDatabase(postgres_url, timeout=60)) as destination:
        row_counts = move_rows(tmp_path, destination)

    assert row_counts == dict.fromkeys(expected_rows, 1) and "export_usage" in row_counts
    assert {
        table: run_sql(postgres_url, f"SELECT * FROM {table}")[0] for table in row_counts
    } == expected_rows
    assert count_movable_rows(tmp_path) == 0
