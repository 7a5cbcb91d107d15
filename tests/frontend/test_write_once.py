import contextlib
import json
import os
import time

import pytest

from tests.faults.blocking_dsi import Barrier
from tests.support.curl import request_https_status
from tests.support.endpoint import GFTPD, Endpoint
from tests.support.files import snapshot_directory, write_random_file
from tests.support.ftp_client import RawFtpClient
from tests.support.globus import run_globus_url_copy
from tests.support.processes import run_program
from tests.support.stream_upload import StreamUpload, rename_path, store_file


@pytest.fixture(scope="module")
def server(tmp_path_factory, pki):
    endpoint = Endpoint(tmp_path_factory.mktemp("gftpd"), pki)
    endpoint.update_config({"https": {}, "export": [endpoint.make_export(write_once=True)]})
    with endpoint:
        yield endpoint


@pytest.fixture
def raw(server):
    view = server.create_subdirectory()
    (view.root / "night").mkdir()
    (view.root / "night/f").write_bytes(b"exposure")
    (view.root / "night/.tmp.other").write_bytes(b"other")
    return view


@pytest.fixture
def ftp(raw, pki):
    with RawFtpClient.login(raw, pki) as client:
        client.expect(f"CWD {raw.path('night')}", 250)
        yield client


def get_file_state(path):
    status = path.stat()
    return path.read_bytes(), status.st_ino, status.st_mode, status.st_gid, status.st_mtime_ns


@pytest.mark.parametrize(
    "lines",
    [
        ["DELE f"],
        ["RNFR f", "RNTO g"],
        ["RNFR f", "RNTO .tmp.f"],
        ["RNFR .tmp.other", "RNTO f"],
        ["RNFR ../night", "RNTO ../day"],
        ["RNFR ../night", "RNTO ../.tmp.night"],
        ["SITE RDEL ../night"],
        ["SITE TRNC 0 f"],
        ["SITE CHMOD 0666 f"],
        ["SITE CHMOD 0000 ../night"],
        ["SITE CHGRP 1 f"],
        ["MFMT 20200101000000 f"],
        ["SITE UTIME 20200101000000 f"],
        ["SITE SYMLINKFROM f", "SITE SYMLINKTO .tmp.link"],
    ],
    ids=" ".join,
)
def test_command_cannot_change_published_file(raw, ftp, lines):
    before = get_file_state(raw.root / "night/f")

    reply = [ftp.command(line) for line in lines][-1]

    assert reply.code in (550, 553) and "write-once" in reply.text
    assert get_file_state(raw.root / "night/f") == before


@pytest.mark.parametrize(
    "lines", [["STOR f"], ["APPE f"], ["ESTO A 2 f"], ["REST 8", "STOR f"]], ids=" ".join
)
def test_upload_cannot_change_published_file(raw, ftp, lines):
    before = snapshot_directory(raw.root)
    for line in lines[:-1]:
        ftp.expect(line, 350)

    reply = ftp.upload(lines[-1], b"forged")

    assert reply.code in (550, 553) and "write-once" in reply.text
    assert snapshot_directory(raw.root) == before


def test_link_with_provisional_name_cannot_be_replaced(raw, ftp):
    (raw.root / "night/.tmp.link").symlink_to("f")

    reply = store_file(ftp, ".tmp.link", b"forged")
    assert reply.code == 553
    assert (raw.root / "night/f").read_bytes() == b"exposure"


def test_empty_file_can_be_filled_only_once_through_linked_directory(raw, ftp):
    (raw.root / "tonight").symlink_to("night")
    (raw.root / "night/g").touch()

    uploads = [("../tonight/g", b"exposure"), ("g", b"forged"), ("../tonight/g", b"forged")]
    upload_codes = [store_file(ftp, path, content).code for path, content in uploads]
    delete_reply = ftp.command("DELE ../tonight/g")

    assert (upload_codes, delete_reply.code) == ([226, 553, 553], 550)
    assert (raw.root / "night/g").read_bytes() == b"exposure"


@pytest.mark.parametrize("name", ["g.rucio.upload", ".tmp.1234.g", "g.1a2b3c4d.partial"])
def test_provisional_file_is_replaceable_until_renamed(raw, ftp, name):
    reply_codes = [store_file(ftp, name, content).code for content in (b"first", b"second")]
    assert reply_codes == [226, 226]
    reply = rename_path(ftp, name, "g")
    assert reply.code == 250

    reply = ftp.command("DELE g")
    assert reply.code == 550
    assert (raw.root / "night/g").read_bytes() == b"second"


def test_empty_file_can_be_filled_once(raw, ftp):
    reply_codes = [store_file(ftp, "g", content).code for content in (b"", b"", b"real", b"", b"again")]
    assert reply_codes == [
        *[226] * 3,
        *[553] * 2,
    ]
    assert (raw.root / "night/g").read_bytes() == b"real"


def test_provisional_files_and_empty_directories_can_be_removed(raw, ftp):
    (raw.root / "night/empty").touch()
    ftp.expect("MKD sub", 257)

    for line in ("DELE empty", "DELE .tmp.other", "RMD sub"):
        ftp.expect(line, 250)
    assert os.listdir(raw.root / "night") == ["f"]


@pytest.mark.parametrize("over_empty_file", [False, True])
def test_exactly_one_concurrent_upload_succeeds(raw, pki, over_empty_file):
    if over_empty_file:
        (raw.root / "g").touch()
    uploads = [StreamUpload(raw, pki, "g", b"from %d" % index).wait_until_started() for index in range(6)]

    for upload in uploads:
        upload.send_all()
    codes = [upload.read_final_reply().code for upload in uploads]

    assert sorted(codes) == [226, *[553] * 5]
    assert (raw.root / "g").read_bytes() == uploads[codes.index(226)].content
    assert sorted(os.listdir(raw.root)) == ["g", "night"]


@pytest.mark.parametrize(
    "lines", [["DELE /d/g"], ["RNFR /.tmp.concurrent", "RNTO /d/g"], ["RNFR /d/g", "RNTO /h"]]
)
def test_command_on_empty_file_cannot_affect_concurrent_upload(start_blocking_endpoint, pki, lines):
    server = start_blocking_endpoint(write_once=True)
    (server.root / "d").mkdir()
    (server.root / "d/g").touch()
    (server.root / ".tmp.concurrent").write_bytes(b"concurrent")
    upload = StreamUpload(server, pki, "d/g", b"exposure").wait_until_started()
    with RawFtpClient.login(server, pki) as other:
        with block_before_change(server, lambda: other.send(*lines)):
            upload.send_all()
        assert [other.read_final_reply().code for _ in lines][-1] == 250

    results = (upload.read_final_reply().code, (server.root / "d/g").read_bytes())
    assert results in [
        (226, b"exposure"),
        (553, b"concurrent"),
    ]


def test_recursive_delete_cannot_remove_concurrently_published_file(start_blocking_endpoint, pki):
    server = start_blocking_endpoint(write_once=True)
    (server.root / "d").mkdir()
    (server.root / "d/g").touch()
    (server.root / ".tmp.g").write_bytes(b"exposure")
    with RawFtpClient.login(server, pki) as remover, RawFtpClient.login(server, pki) as writer:
        writer.expect("RNFR /.tmp.g", 350)
        with block_before_change(server, lambda: remover.send("SITE RDEL /d")):
            writer.send("RNTO /d/g")

        codes = remover.read_final_reply().code, writer.read_final_reply().code

    # Either the directory is removed first, or the file is published first and keeps it from being removed.
    path = {(250, 550): ".tmp.g", (550, 250): "d/g"}[codes]
    assert (server.root / path).read_bytes() == b"exposure"


@contextlib.contextmanager
def block_before_change(server, send_command):
    barrier = Barrier(server.root, "before-change").close()
    send_command()
    barrier.wait_for_waiter()
    yield
    time.sleep(0.3)  # lets a faulty server run the concurrent operation; a correct one passes regardless
    barrier.open()


def test_second_globus_url_copy_fails_with_cause(raw, local, pki):
    content = write_random_file(local.root / "a", 3_000_000)
    run_globus_url_copy("-p", 3, local.url("a"), raw.url("a"), env=pki.env())
    write_random_file(local.root / "a", 1000)

    second_result = run_globus_url_copy("-p", 3, local.url("a"), raw.url("a"), env=pki.env(), check=False)

    assert second_result.returncode != 0 and "write-once" in second_result.stderr
    assert (raw.root / "a").read_bytes() == content


def test_https_method_cannot_change_published_file(raw, pki):
    def build_destination_options(name):
        return "-H", f"Destination: {raw.https_url(name)}", "-H", "Overwrite: T"

    before = get_file_state(raw.root / "night/f")

    statuses = [
        request_https_status(raw, pki, "night/f", body="forged"),
        request_https_status(raw, pki, "night/f", body=""),
        request_https_status(raw, pki, "night/f", "-X", "DELETE"),
        request_https_status(raw, pki, "night/f", "-X", "MOVE", *build_destination_options("g")),
        request_https_status(raw, pki, "night", "-X", "MOVE", *build_destination_options("day")),
        request_https_status(
            raw, pki, "night/.tmp.other", "-X", "MOVE", *build_destination_options("night/f")
        ),
        request_https_status(
            raw, pki, "night/.tmp.other", "-X", "COPY", *build_destination_options("night/f")
        ),
        request_https_status(raw, pki, "night/.tmp.other", "-X", "MOVE", *build_destination_options("night")),
        request_https_status(raw, pki, "night", "-X", "DELETE"),
    ]

    assert set(statuses) <= {403, 409, 412}, statuses
    assert get_file_state(raw.root / "night/f") == before


def test_both_butler_write_sequences_work_over_https(raw, pki):
    destination = f"Destination: {raw.https_url('b')}"

    statuses = [
        request_https_status(raw, pki, name, body=body) for name in ("a", ".tmp.1.b") for body in ("", "data")
    ]
    statuses.append(
        request_https_status(raw, pki, ".tmp.1.b", "-X", "MOVE", "-H", destination, "-H", "Overwrite: T")
    )

    assert set(statuses) <= {200, 201, 204}, statuses
    assert (raw.root / "a").read_bytes() == (raw.root / "b").read_bytes() == b"data"


def run_remove(server, path, reason="bad readout"):
    return run_program(GFTPD, "remove", "--config", server.config_file, "--reason", reason, path, check=False)


def test_remove_command_logs_removal_and_allows_new_upload(raw, ftp):
    result = run_remove(raw, raw.path("night/f"))

    assert result.returncode == 0, result.stderr
    record = json.loads((raw.directory / "state/removals.log").read_text().splitlines()[-1])
    assert (record["path"], record["reason"], record["bytes"]) == (raw.path("night/f"), "bad readout", 8)
    assert record["operator"]
    reply = store_file(ftp, "f", b"good")
    assert reply.code == 226


@pytest.mark.parametrize(
    ("name", "reason", "message"),
    [("night", "x", "Is a directory"), ("absent", "x", "No such file"), ("night/f", " ", "--reason")],
)
def test_invalid_remove_command_removes_nothing(raw, name, reason, message):
    before = snapshot_directory(raw.root)

    result = run_remove(raw, raw.path(name), reason)

    assert result.returncode != 0 and message in result.stderr
    assert snapshot_directory(raw.root) == before


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_remove_command_rejects_linked_log_file(tmp_path, pki, link):
    server = Endpoint(tmp_path, pki)
    (server.root / "f").write_bytes(b"exposure")
    (tmp_path / "state").mkdir(exist_ok=True)
    link(server.root / "f", tmp_path / "state/removals.log")

    result = run_remove(server, "/f")
    assert result.returncode != 0
    assert (server.root / "f").read_bytes() == b"exposure"


def test_remove_command_fails_if_log_is_unwritable(tmp_path, pki):
    server = Endpoint(tmp_path, pki)
    (server.root / "f").write_bytes(b"exposure")
    (tmp_path / "state/removals.log").mkdir(parents=True)

    result = run_remove(server, "/f")
    assert result.returncode == 2
    assert (server.root / "f").exists()
