"""Interrupted uploads and changes in place, beside other operations and other endpoints."""

import contextlib
import os

import pytest

from tests.concurrency.helpers import interrupt_upload, read_files, send_request
from tests.support.curl import build_curl_command
from tests.support.files import compute_fingerprint, write_random_file
from tests.support.ftp_client import RawFtpClient, read_to_end
from tests.support.mode_e_upload import ModeEUpload
from tests.support.processes import run_program, wait_until

MIB = 1 << 20


def test_curl_resume_at_other_endpoint_returns_554(endpoint_pair, tmp_path):
    first, second = endpoint_pair
    old_content, new_content = (
        write_random_file(first.root / "f", 1000),
        write_random_file(tmp_path / "new", 2 * MIB),
    )
    with RawFtpClient.login_anonymously(first) as ftp:
        upload = ModeEUpload(ftp, f"STOR {first.path('f')}", len(new_content))
        upload.send(new_content, (0, MIB)).wait_for_marker((0, MIB)).disconnect_data()
    url = second.url("f", scheme="ftp", host="127.0.0.1")

    result = run_program(*build_curl_command("-sSv", "-C", "-", "-T", tmp_path / "new", url), check=False)

    assert compute_fingerprint((first.root / "f").read_bytes()) == compute_fingerprint(old_content)
    assert result.returncode != 0
    assert "554 Cannot resume" in result.stderr


@pytest.mark.parametrize("commands", [["REST 1000", "STOR"], ["ESTO A 1000"]], ids=["REST", "ESTO"])
def test_resume_at_other_endpoint_returns_554(endpoint_pair, pki, commands):
    first, second = endpoint_pair
    old_content, new_content = write_random_file(first.root / "f", 1000), os.urandom(2 * MIB)
    interrupt_upload(first, "f", new_content, MIB)

    with RawFtpClient.login(second, pki) as ftp:
        for command in commands[:-1]:
            ftp.expect(command, 350)
        reply = ftp.upload(f"{commands[-1]} {second.path('f')}", new_content[1000:])

    assert reply.code == 554
    assert "interrupted" in reply.text
    assert compute_fingerprint((first.root / "f").read_bytes()) == compute_fingerprint(old_content)


def test_rejected_directory_rename_keeps_interrupted_upload(endpoint_pair, pki):
    endpoint, _ = endpoint_pair
    (endpoint.root / "directory").mkdir()
    write_random_file(endpoint.root / "occupied/f", 1)
    content = os.urandom(2 * MIB)
    interrupt_upload(endpoint, "directory/f", content, MIB, user="bob")

    with RawFtpClient.login(endpoint, pki) as ftp:
        ftp.expect(f"RNFR {endpoint.path('directory')}", 350)
        rename_reply = ftp.command(f"RNTO {endpoint.path('occupied')}")
    with RawFtpClient.login(endpoint, pki, "bob") as ftp:
        upload = ModeEUpload(ftp, f"STOR {endpoint.path('directory/f')}", len(content), [(0, MIB)])
        resume_reply = upload.send(content, (MIB, 2 * MIB)).finish_upload()

    assert rename_reply.code == 550
    assert "not empty" in rename_reply.text
    assert resume_reply.code == 226
    assert compute_fingerprint((endpoint.root / "directory/f").read_bytes()) == compute_fingerprint(content)


@pytest.mark.parametrize("renaming_index", [0, 1], ids=["same endpoint", "other endpoint"])
def test_stor_without_record_fails_if_its_directory_is_renamed(endpoint_pair, pki, renaming_index):
    endpoint, directory = endpoint_pair[0], endpoint_pair[0].root / "directory"
    directory.mkdir()

    with RawFtpClient.login(endpoint, pki) as ftp:
        upload = ModeEUpload(ftp, f"STOR {endpoint.path('directory/f')}", 7)
        wait_until(lambda: os.listdir(directory), "the staging file existed")
        move = send_request(
            endpoint_pair[renaming_index], "MOVE", "directory", Destination=endpoint.path("new")
        )
        directory.mkdir(exist_ok=True)
        reply = upload.send(b"content").finish_upload()

    assert (move.status, reply.code) == (201, 550)
    assert "renamed during the upload" in reply.text
    assert read_files(endpoint.root) == {}


def test_download_returns_451_after_esto_and_mfmt(endpoint_pair, pki):
    first, second = endpoint_pair
    write_random_file(first.root / "f", 40 * MIB)  # more than the socket buffers hold
    set_time_command = f"MFMT 20200101000000 {first.path('f')}"

    with RawFtpClient.login(first, pki) as reader, RawFtpClient.login(second, pki) as writer:
        writer.expect(set_time_command, 213)
        data_socket = reader.connect_passive()
        reader.send(f"RETR {first.path('f')}")
        data_socket.recv(1)
        esto_reply = writer.upload(f"ESTO A {40 * MIB - 7} {first.path('f')}", b"changed")
        writer.expect(set_time_command, 213)
        with contextlib.suppress(ConnectionError):
            read_to_end(data_socket)
        download_reply = reader.read_final_reply()

    assert (esto_reply.code, download_reply.code) == (226, 451)
    assert "Source changed" in download_reply.text


def test_esto_returns_451_if_its_file_is_replaced(endpoint_pair, pki):
    first, second = endpoint_pair

    with RawFtpClient.login(first, pki) as ftp:
        upload = ModeEUpload(ftp, f"ESTO A 0 {first.path('f')}")
        wait_until((first.root / "f").exists, "ESTO had opened the file")
        put = send_request(second, "PUT", "f", b"other")
        reply = upload.send(b"in place").finish_upload()

    assert (put.status, reply.code) == (201, 451)
    assert "replaced or deleted" in reply.text
    assert read_files(first.root) == {"f": b"other"}


def test_if_match_put_returns_412_after_esto_and_mfmt(endpoint_pair, pki):
    first, second = endpoint_pair
    (first.root / "f").write_bytes(b"initial")
    set_time_command = f"MFMT 20200101000000 {first.path('f')}"

    with RawFtpClient.login(first, pki) as ftp:
        ftp.expect(set_time_command, 213)
        etag = send_request(second, "HEAD", "f").headers["ETag"]
        esto_reply = ftp.upload(f"ESTO A 0 {first.path('f')}", b"changed")
        ftp.expect(set_time_command, 213)
    put = send_request(second, "PUT", "f", b"other", If_Match=etag)

    assert (esto_reply.code, put.status) == (226, 412)
    assert read_files(first.root) == {"f": b"changed"}
