"""A later RETR or STOR on a MODE E channel gets the same checks as the first, despite `TransferTemplate`."""

import pytest

from tests.support.endpoint import Endpoint
from tests.support.files import write_random_file
from tests.support.ftp_client import RawFtpClient
from tests.support.mode_e_blocks import assemble_blocks, encode_block, encode_last_block, read_blocks


@pytest.fixture(scope="module")
def server(tmp_path_factory, pki):
    server = Endpoint(tmp_path_factory.mktemp("reuse"), pki, {"nodes": {"local": 1}})
    settings = {
        "data": {},
        "data2": {},
        "data3": {"read": ["bob"], "write": ["bob"]},
        "data4": {"require_encryption": True},
    }
    for name in settings:
        write_random_file(server.root / name / "f", 100)
    exports = [
        server.make_export(path=f"/{name}", options={"root": server.root / name}, **changes)
        for name, changes in settings.items()
    ]
    server.update_config({"export": exports})
    with server:
        yield server


@pytest.fixture
def ftp(server, pki):
    with RawFtpClient.login(server, pki) as client:
        yield client


def transfer_twice(ftp, verb, path):
    """Open a MODE E channel, transfer `path` twice, and return the data connection."""
    ftp.expect("MODE E", 200)
    if verb == "STOR":
        connection = ftp.connect_passive()
        for _ in range(2):
            connection.sendall(encode_block(b"first") + encode_last_block(1))
            ftp.expect(f"STOR {path}", 226)
        return connection
    listener = ftp.listen_active()
    ftp.expect(f"RETR {path}", 226)
    connection = ftp.accept_connection(listener)
    ftp.expect(f"RETR {path}", 226)
    for _ in range(2):
        read_blocks(connection)
    return connection


@pytest.mark.parametrize("verb", ["RETR", "STOR"])
@pytest.mark.parametrize(
    ("commands", "path", "expected_code", "expected_text"),
    [
        ([], "/data3/f", 550, "grant on this export"),
        ([], "/data/../data3/f", 550, "grant on this export"),
        ([], "/data4/f", 550, "requires encrypted data"),
        ([], "/data/.gftpd-f", 550, "reserved"),
        (["PROT P"], "/data/f", 425, "need DCAU"),
        (["DCAU A"], "/data/f", 425, "send DCAU N or DCSC"),
        (["REST 0-5000"], "/data/f", 554, "Cannot resume"),
    ],
)
def test_next_transfer_is_checked_again(ftp, server, verb, commands, path, expected_code, expected_text):
    transfer_twice(ftp, verb, "/data/f")
    for command in commands:
        ftp.expect(command, 200, 350)

    reply = ftp.command(f"{verb} {path}")

    assert reply.code == expected_code
    assert expected_text in reply.text


def test_next_retr_reads_from_other_export(ftp, server):
    connection = transfer_twice(ftp, "RETR", "/data/f")

    ftp.expect("RETR /data2/f", 226)

    assert assemble_blocks(read_blocks(connection)) == (server.root / "data2/f").read_bytes()


def test_next_stor_writes_to_other_export(ftp, server):
    connection = transfer_twice(ftp, "STOR", "/data/upload")

    connection.sendall(encode_block(b"second") + encode_last_block(1))
    ftp.expect("STOR /data2/upload", 226)

    assert (server.root / "data/upload").read_bytes() == b"first"
    assert (server.root / "data2/upload").read_bytes() == b"second"


def test_rest_applies_to_one_retr_only(ftp, server):
    content = write_random_file(server.root / "data/restarted", 100)
    connection = transfer_twice(ftp, "RETR", "/data/restarted")

    ftp.expect("REST 0-60", 350)
    for _ in range(2):
        ftp.expect("RETR /data/restarted", 226)

    assert assemble_blocks(read_blocks(connection)) == bytes(60) + content[60:]
    assert assemble_blocks(read_blocks(connection)) == content


def test_reload_that_removes_grants_rejects_next_transfers(start_endpoint, pki):
    server = start_endpoint({"nodes": {"local": 1}})
    with RawFtpClient.login(server, pki) as writer, RawFtpClient.login(server, pki) as reader:
        transfer_twice(writer, "STOR", "/f")
        transfer_twice(reader, "RETR", "/f")
        server.reload({"export": [server.make_export(read=["bob"], write=["bob"])]})
        server.wait_for_record("reload", result="ok")

        replies = writer.command("STOR /f"), reader.command("RETR /f")

    assert [reply.code for reply in replies] == [550, 550]
    assert "no write grant" in replies[0].text
    assert "no read grant" in replies[1].text
