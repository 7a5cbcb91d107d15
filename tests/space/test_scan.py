"""`gftpd scan`, mostly without a running server."""

import json
import os
import pty
import subprocess
import tempfile
import time
import tracemalloc
import zlib
from contextlib import closing, suppress
from pathlib import Path

import pytest

from gftpd.config.load import parse_endpoint_config
from gftpd.dsi import Locality, StagingState, Upload, create_dsi
from gftpd.dsi.conformance.driver import Driver
from gftpd.state.database import SqliteDatabase
from gftpd.state.scrub_queue import ScrubQueue
from gftpd.state.store import StateStore
from gftpd.state.usage import get_storage_key
from tests.space.helpers import PLUGIN_ENVIRONMENT, flip_byte, make_export, sum_file_sizes, wait_for_usage
from tests.support.cli import run_operator_command
from tests.support.databases import run_transaction
from tests.support.endpoint import GFTPD, Endpoint
from tests.support.processes import run_program, wait_until

CHECKSUM_ATTRIBUTE = "user.gftpd.adler32"


@pytest.fixture
def stopped(tmp_path, pki):
    """An endpoint that has never run, whose export /data has its files in `stopped.root`."""
    endpoint = Endpoint(tmp_path, pki)
    endpoint.update_config(
        {"export": [make_export("/data", endpoint.root, dsi="tests.space.faulty_dsi:FaultyPosix")]}
    )
    return endpoint


def upload_files(endpoint, *names, content=b"content"):
    store = Driver(create_dsi("posix", {"root": str(endpoint.root)}))
    for name in names:
        store.put(f"/{name}", content)


def run_scan(endpoint, *arguments):
    return run_operator_command(endpoint, "scan", "/data", *arguments)


def list_report_lines(result, *statuses):
    return [
        line
        for line in result.stdout.splitlines()
        if line.startswith(tuple(f"{status}: /" for status in statuses))
    ]


def test_dump_has_one_line_of_text_for_each_file(stopped, tmp_path):
    (stopped.root / "a/empty").mkdir(parents=True)
    for name in ("a/plain", "größe & co", "line\nbreak", os.fsdecode(b"latin-\xe9"), ".gftpd-hidden"):
        (stopped.root / name).write_bytes(bytes(10))
    (stopped.root / "link").symlink_to("a/plain")
    (stopped.root / "loop").symlink_to(".")
    (stopped.root / "outside").symlink_to("/etc")
    os.mkfifo(stopped.root / "fifo")

    result = run_scan(stopped, "--dump", tmp_path / "dump")

    expected_names = ["a/plain", "größe & co", "latin-\\xe9", "line\\x0abreak", "link"]
    assert sorted((tmp_path / "dump").read_text().splitlines()) == [
        f"/data/{name}" for name in expected_names
    ]
    assert (result.exit_status, result.stdout.splitlines()[-1]) == (0, "usage: 40 bytes, was unknown")


def test_directory_under_another_export_is_not_counted(stopped, tmp_path):
    (stopped.root / "inner").mkdir()
    upload_files(stopped, "outer", "inner/file")
    stopped.update_config(
        {"export": [make_export("/data", stopped.root), make_export("/data/inner", stopped.root / "inner")]}
    )

    result = run_scan(stopped)

    assert "1 files, 7 bytes" in result.stdout


def test_only_expired_and_unlocked_staging_files_are_removed(stopped):
    expired, recent, locked = (f".gftpd-{digit * 24}" for digit in "012")
    sink = create_dsi("posix", {"root": str(stopped.root)}).recv("/file", Upload(locked))
    for name in (expired, recent, ".gftpd-other"):
        (stopped.root / name).write_bytes(b"partial")
    for name in (expired, locked, ".gftpd-other"):
        os.utime(stopped.root / name, (1e9, 1e9))

    result = run_scan(stopped)
    remaining_names = set(os.listdir(stopped.root))
    sink.abort()

    assert remaining_names == {recent, locked, ".gftpd-other"}
    assert (result.exit_status, "expired staging files removed: 1" in result.stdout) == (0, True)


def test_expired_staging_file_is_removed_without_recent_upload_to_same_path(stopped):
    dsi, upload = create_dsi("posix", {"root": str(stopped.root)}), Upload(f".gftpd-{'0' * 24}")
    expired, recent = (dsi.recv("/file", upload) for _ in range(2))
    for sink in (expired, recent):
        sink.suspend()
    for name in set(os.listdir(stopped.root)) - {recent.stage}:
        os.utime(stopped.root / name, (1e9, 1e9))

    result = run_scan(stopped)

    assert dsi.get_staging_state("/file", upload.stage) is StagingState.INTERRUPTED
    assert [(stopped.root / sink.stage).exists() for sink in (expired, recent)] == [False, True]
    assert "expired staging files removed: 1\n" in result.stdout


def test_scrub_reads_through_send_of_posix_subclass(stopped):
    stopped.update_config(
        {"export": [make_export("/data", stopped.root, dsi="tests.space.faulty_dsi:OfflinePosix")]}
    )
    upload_files(stopped, "file")

    result = run_scan(stopped, "--verify")

    assert (result.exit_status, result.stdout.endswith("offline: 1\n")) == (0, True)


@pytest.mark.parametrize("keeps_mtime", [True, False])
def test_flipped_byte_is_reported_and_checksum_is_kept(stopped, keeps_mtime):
    upload_files(stopped, "intact", "damaged\x1b[2J")
    (stopped.root / "foreign").write_bytes(b"no checksum")
    damaged = stopped.root / "damaged\x1b[2J"
    flip_byte(damaged, 3, keeps_mtime)
    attribute = os.getxattr(damaged, CHECKSUM_ATTRIBUTE)

    results = [run_scan(stopped, "--verify") for _ in range(2)]

    for result in results:
        assert result.exit_status == 1
        assert list_report_lines(result, "mismatch") == [
            f"mismatch: /data/damaged\\x1b[2J: stored adler32 {zlib.adler32(b'content'):08x},"
            f" computed {zlib.adler32(b'conuent'):08x}"
        ]
        assert "verified: 1, mismatch: 1, unreadable: 0, changed: 0, without checksum: 1" in result.stdout
    assert os.getxattr(damaged, CHECKSUM_ATTRIBUTE) == attribute
    assert os.listxattr(stopped.root / "foreign") == []


def test_changing_tree_is_reported_and_exit_status_is_0(stopped, tmp_path):
    (stopped.root / "vanishing").mkdir()
    upload_files(stopped, "deleted", "rewritten", "stable")

    result = run_scan(stopped, "--verify", "--dump", tmp_path / "dump")

    changed_paths = [line.split(": ")[1] for line in list_report_lines(result, "changed")]
    assert changed_paths == ["/data/vanishing/", "/data/deleted", "/data/rewritten"]
    assert (result.exit_status, "verified: 1," in result.stdout, (tmp_path / "dump").exists()) == (
        0,
        True,
        True,
    )


def test_unreadable_entries_are_reported_and_lower_neither_usage_nor_dump(stopped, tmp_path):
    (stopped.root / "unlistable").mkdir()
    upload_files(stopped, "unlistable/file", "unreadable", "z-last")
    run_scan(stopped)
    (stopped.root / "fail").touch()

    result = run_scan(stopped, "--verify", "--dump", tmp_path / "dump")

    unreadable_paths = [line.split(": ")[1] for line in list_report_lines(result, "unreadable")]
    assert (result.exit_status, unreadable_paths) == (1, ["/data/unlistable/", "/data/unreadable"])
    assert "usage: 21 bytes, was 21" in result.stdout
    assert "verified: 1," in result.stdout
    assert [path.name for path in tmp_path.glob("dump*")] == ["dump.incomplete"]


@pytest.mark.parametrize(("arguments", "expected_count"), [((), 2), (("--restart",), 4)])
def test_interrupted_scrub_resumes_and_repeats_earlier_mismatch(stopped, arguments, expected_count):
    upload_files(stopped, "a", "b-damaged", "c", "m-interrupt", "z")
    flip_byte(stopped.root / "b-damaged", 0)
    (stopped.root / "fail").touch()
    interrupted = run_scan(stopped, "--verify")
    (stopped.root / "fail").unlink()

    result = run_scan(stopped, "--verify", *arguments)

    assert (interrupted.exit_status, result.exit_status) == (130, 1)
    assert f"verified: {expected_count}, mismatch: 1," in result.stdout


def test_rate_limits_scrub(stopped):
    upload_files(stopped, "a", "b", content=bytes(300_000))
    start_time = time.monotonic()

    result = run_scan(stopped, "--verify", "--rate", "1")

    assert (result.exit_status, time.monotonic() - start_time > 0.5) == (0, True)


def test_second_scrub_of_one_export_is_rejected(stopped):
    run_scan(stopped)
    config = parse_endpoint_config(stopped.config_file.read_bytes())

    with closing(ScrubQueue(config.state_dir, config.exports[0])):
        result = run_scan(stopped, "--verify")

    assert (result.exit_status, "another scan is verifying" in result.stderr) == (2, True)


def test_missing_root_changes_neither_usage_nor_dump(stopped, tmp_path):
    upload_files(stopped, "file")
    run_scan(stopped, "--dump", tmp_path / "dump")
    stopped.root.rename(tmp_path / "moved")

    failed = run_scan(stopped, "--dump", tmp_path / "dump")
    (tmp_path / "moved").rename(stopped.root)

    assert (failed.exit_status, failed.stderr.startswith("gftpd: export /data: ")) == (1, True)
    assert ((tmp_path / "dump").read_text(), list(tmp_path.glob(".gftpd-*"))) == ("/data/file\n", [])
    assert "was 7" in run_scan(stopped).stdout


def test_root_on_other_storage_than_recorded_is_not_scanned(stopped):
    upload_files(stopped, "file")
    run_scan(stopped)
    config = parse_endpoint_config(stopped.config_file.read_bytes())
    with closing(SqliteDatabase(Path(config.state_dir))) as database:
        run_transaction(database, StateStore.save_storage_id, get_storage_key(config.exports[0]), "/other")

    result = run_scan(stopped)

    assert (result.exit_status, result.stdout, "is not mounted" in result.stderr) == (1, "", True)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
@pytest.mark.parametrize(
    ("security", "expected_text"),
    [
        ({"run_as": "nobody"}, "unreadable: /data/private/: Permission denied"),
        ({"run_as": "$USER", "service_account": "nobody"}, "verified: 1,"),
    ],
)
def test_scan_by_root_leaves_state_to_service_account(pki, security, expected_text):
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        endpoint = Endpoint(directory, pki, {"security": security})
        endpoint.update_config({"export": [make_export("/data", endpoint.root)]})
        (endpoint.root / "private").mkdir(0o700)
        upload_files(endpoint, "private/file")

        result = run_program(
            GFTPD, "scan", "--config", endpoint.config_file, "/data", "--verify", check=False
        )

        assert expected_text in result.stdout, result.stderr
        assert {path.owner() for path in Path(directory, "state").iterdir()} == {"nobody"}


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["/other"], "export: expected one of /data, got '/other'"),
        (["/data", "--dump", "/missing/dump"], "--dump: "),
        (["/data", "--dump", "/"], "--dump: / is not a regular file"),
        (["/data", "--rate", "5"], "--rate: requires --verify"),
        (["/data", "--verify", "--rate", "nan"], "expected megabytes per second"),
    ],
)
def test_invalid_argument_exits_2_and_names_it(stopped, arguments, expected_message):
    result = run_operator_command(stopped, "scan", *arguments)

    assert (result.exit_status, expected_message in result.stderr) == (2, True)


def test_memory_does_not_grow_with_file_count(stopped, tmp_path):
    peak_bytes = []
    for file_count in (2500, 2500, 10_000):
        for index in range(file_count):
            with suppress(FileExistsError):
                os.mknod(stopped.root / f"{index:0100}")
        tracemalloc.start()
        run_scan(stopped, "--dump", tmp_path / "dump")
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    assert peak_bytes[2] < peak_bytes[1] + 300_000


def test_terminal_shows_progress_bar(stopped):
    upload_files(stopped, "file")
    controller_fd, terminal_fd = pty.openpty()
    command = [GFTPD, "scan", "--config", stopped.config_file, "/data", "--verify"]
    environment = os.environ | PLUGIN_ENVIRONMENT | {"TERM": "xterm"}

    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal_fd, env=environment, text=True)
    terminal_output = os.read(controller_fd, 1 << 16).decode(errors="replace")
    os.close(controller_fd)
    os.close(terminal_fd)

    assert "listing 1 files" in terminal_output
    assert "verifying" in terminal_output
    assert (result.returncode, "verified: 1," in result.stdout) == (0, True)


def test_scan_corrects_running_server(server, dav):
    dav("PUT", "scan/uploaded", bytes(100))
    wait_for_usage(server, "/scan", 100)
    (server.root / "scan/copied").write_bytes(bytes(2000))

    result = run_operator_command(server, "scan", "/scan/")

    assert result.exit_status == 0
    wait_for_usage(server, "/scan", sum_file_sizes(server.root / "scan"))


def test_scrub_reads_store_behind_cache(server, dav):
    dav("PUT", "cache/scrubbed", bytes(1000))
    dav("GET", "cache/scrubbed")
    flip_byte(server.root / "cache/scrubbed", 5)

    result = run_operator_command(server, "scan", "/cache", "--verify")

    assert (result.exit_status, len(list_report_lines(result, "mismatch"))) == (1, 1)


def test_scrub_of_s3_finds_object_that_differs_from_its_tag(server, stores, dav):
    for name in ("intact", "damaged"):
        dav("PUT", f"s3/{name}", bytes(300_000))
    location = {"Bucket": stores.bucket_options["bucket"], "Key": "damaged"}
    [tag] = stores.minio.client.get_object_tagging(**location)["TagSet"]
    tag["Value"] = "00000000" + tag["Value"][8:]
    stores.minio.client.put_object_tagging(**location, Tagging={"TagSet": [tag]})

    result = run_operator_command(server, "scan", "/s3", "--verify")

    assert (result.exit_status, "verified: 1, mismatch: 1," in result.stdout) == (1, True)
    assert stores.minio.client.get_object_tagging(**location)["TagSet"] == [tag]


def test_scrub_counts_offline_file_without_recall(server, dav):
    dav("PUT", "hsm/archived", bytes(1000))
    [options] = [export["options"] for export in server.settings["export"] if export["path"] == "/hsm"]
    with closing(create_dsi("hsm", json.loads(json.dumps(options, default=os.fspath)))) as dsi:
        dsi.start_background_tasks()
        wait_until(lambda: dsi.get_localities(["/archived"]) == [Locality.DISK_AND_TAPE], "the archive")
        dsi.release_files(["/archived"])

        result = run_operator_command(server, "scan", "/hsm", "--verify")

        assert dsi.get_localities(["/archived"]) == [Locality.TAPE]
    assert (result.exit_status, result.stdout.endswith("offline: 1\n")) == (0, True)
    assert server.tape_library.list_requests("recall") == []
