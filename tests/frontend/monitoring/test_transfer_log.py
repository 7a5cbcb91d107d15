import shutil

from tests.support.admin import wait_for_problem
from tests.support.curl import request_https_status
from tests.support.endpoint import GFTPD, Endpoint
from tests.support.files import write_random_file
from tests.support.ftp_client import RawFtpClient
from tests.support.globus import Globus, run_globus_url_copy
from tests.support.processes import run_program, wait_until
from tests.support.stream_upload import store_file


def wait_for_entries(path, count):
    wait_until(lambda: path.exists() and path.read_text().count("\n") >= count, f"{count} lines")
    return [dict(field.split("=", 1) for field in line.split()) for line in path.read_text().splitlines()]


def test_lines_match_globus_server(start_endpoint, local, pki, tmp_path):
    write_random_file(local.root / "f", 1_000_000)
    server = start_endpoint({"nodes": {"local": 1}, "transfer_log": tmp_path / "server.log"})
    with Globus(tmp_path / "globus", pki, "-Z", tmp_path / "globus.log") as globus:
        for peer in (server, globus):
            run_globus_url_copy(local.url("f"), peer.url("f"), env=pki.env())
            run_globus_url_copy("-p", 3, peer.url("f"), local.url("g"), env=pki.env())
        logs = [
            sorted(wait_for_entries(tmp_path / name, 2), key=lambda entry: entry["TYPE"])
            for name in ("server.log", "globus.log")
        ]

    for actual, expected in zip(*logs, strict=True):
        # Globus adds it only when sending.
        assert list(actual) == [key for key in expected if key != "retrans"]
        assert (actual["USER"], actual["FILE"]) == ("alice", "/f")
        assert len(actual["DATE"]) == len(expected["DATE"]) and actual["START"] < actual["DATE"]
        for key in actual.keys() - {"DATE", "START", "HOST", "USER", "FILE", "BUFFER"}:
            assert actual[key] == expected[key], key


def test_separators_are_escaped_and_failures_are_not_logged(start_with_exports, pki, tmp_path):
    server = start_with_exports({"transfer_log": tmp_path / "log"}, d={})
    with RawFtpClient.login(server, pki) as ftp:
        ftp.upload("RETR /d/absent", b"")
        ftp.expect("SITE TASKID task 7", 250)
        store_file(ftp, "/d/100% USER=root", b"data")
    server.stop()

    [entry] = wait_for_entries(tmp_path / "log", 1)
    assert (entry["USER"], entry["FILE"], entry["TASKID"]) == ("alice", "/d/100%25%20USER=root", "task%207")


def test_https_upload_is_logged_as_stor(start_with_exports, pki, tmp_path):
    server = start_with_exports({"transfer_log": tmp_path / "log", "https": {}}, d={})

    request_https_status(server, pki, "d/f", body="data")

    assert [(entry["TYPE"], entry["NBYTES"]) for entry in wait_for_entries(tmp_path / "log", 1)] == [
        ("STOR", "4")
    ]


def test_lines_are_queued_while_file_is_unwritable(start_with_exports, pki, tmp_path):
    (tmp_path / "logs").mkdir()
    server = start_with_exports({"transfer_log": tmp_path / "logs/log"}, d={})
    shutil.rmtree(tmp_path / "logs")
    with RawFtpClient.login(server, pki) as ftp:
        reply = store_file(ftp, "/d/f", b"data")
        assert reply.code == 226
    wait_for_problem(server, "transfer_log: ")

    (tmp_path / "logs").mkdir()

    assert [entry["FILE"] for entry in wait_for_entries(tmp_path / "logs/log", 1)] == ["/d/f"]


def test_unwritable_path_stops_startup(tmp_path, pki):
    server = Endpoint(tmp_path, pki, {"transfer_log": tmp_path / "absent/log"})

    result = run_program(GFTPD, "serve", "--config", server.config_file, check=False)

    assert result.returncode == 2 and "transfer_log: " in result.stderr
