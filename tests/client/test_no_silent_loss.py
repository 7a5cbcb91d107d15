"""A failed write keeps the old file, and a file that is not copied is reported."""

import contextlib
import errno
import hashlib
import os
import socket
import threading
import zlib

import fsspec
import pytest

from gftpd.client import Copied, CopyOptions
from tests.client.corruption import corrupt_sent_data
from tests.support.files import compute_fingerprint, snapshot_directory, write_random_file

LARGE_SIZE = 33 << 20
ORIGINAL, SAME_ADLER32 = b"marker-bbb-marker", b"marker-ada-marker"


@pytest.mark.parametrize("striped", [False, True])
@pytest.mark.parametrize("size", [20_000, LARGE_SIZE])
def test_corruption_that_keeps_adler32_leaves_old_file(client, server, local, monkeypatch, size, striped):
    assert zlib.adler32(ORIGINAL) == zlib.adler32(SAME_ADLER32)
    (local.root / "f").write_bytes(bytes(size) + ORIGINAL.ljust(100))
    old_content = write_random_file(server.root / "f", 10)
    corrupt_sent_data(monkeypatch, ORIGINAL, SAME_ADLER32)

    with pytest.raises(OSError) as raised:
        client.copy(
            local.url("f"), server.url("f"), CopyOptions(checksum="sha256", retries=0, striped=striped)
        )

    assert raised.value.errno == errno.EBADMSG
    assert snapshot_directory(server.root) == {"f": compute_fingerprint(old_content)}


@pytest.mark.parametrize("options", [{"streams": 4}, {"striped": True}], ids=["parallel", "striped"])
def test_large_upload_and_third_party_copy_with_sha256(client, endpoint, local, options):
    content, events = write_random_file(local.root / "a", LARGE_SIZE), []
    copy_options = CopyOptions(checksum="sha256", retries=0, **options)

    client.copy(local.url("a"), endpoint.url("b"), copy_options, events.append)
    client.copy(endpoint.url("b"), endpoint.url("c"), copy_options, events.append)

    assert snapshot_directory(endpoint.root) == dict.fromkeys("bc", compute_fingerprint(content))
    expected_checksum = f"sha256:{hashlib.sha256(content).hexdigest()}"
    assert [event.checksum for event in events if isinstance(event, Copied)] == [expected_checksum] * 2


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("mode", ["wb", "w"])
@pytest.mark.parametrize("opener", ["fsspec.open", "fs.open"])
def test_exception_in_with_block_leaves_old_file(endpoint, storage_options, opener, mode, compression):
    old_content = write_random_file(endpoint.root / "f", 10)
    fs, path = fsspec.url_to_fs(endpoint.url("f"), **storage_options)
    if opener == "fs.open":
        context = fs.open(path, mode, compression=compression)
    else:
        context = fsspec.open(endpoint.url("f"), mode, compression=compression, **storage_options)

    with pytest.raises(ZeroDivisionError), context as file:
        file.write(b"half" if mode == "wb" else "half")
        raise ZeroDivisionError

    assert snapshot_directory(endpoint.root) == {"f": compute_fingerprint(old_content)}


def test_file_written_inside_exception_handler_is_published(endpoint, storage_options):
    try:
        raise ZeroDivisionError
    except ZeroDivisionError:
        with fsspec.open(endpoint.url("f"), "w", **storage_options) as file:
            file.write("report")

    assert (endpoint.root / "f").read_text() == "report"


def test_close_inside_exception_handler_raises_instead_of_discarding_silently(endpoint, storage_options):
    file = fsspec.open(endpoint.url("f"), "wb", **storage_options).open()

    with pytest.raises(ZeroDivisionError, match="was not published"):
        try:
            raise ZeroDivisionError
        except ZeroDivisionError:
            file.close()

    assert snapshot_directory(endpoint.root) == {}


@pytest.mark.parametrize("name", ["Icon\r", ".gftpd-notes"])
def test_local_name_that_cannot_be_sent_exits_1_and_copies_the_rest(gftpd, endpoint, local, name):
    content = write_random_file(local.root / "f", 10)
    write_random_file(local.root / name, 10)
    write_random_file(local.root / f".gftpd-{'0' * 24}", 10)

    result = gftpd("copy", "-r", local.root, endpoint.url())

    assert result.returncode == 1
    assert result.stderr.count("rename it") == 1
    assert snapshot_directory(endpoint.root) == {"f": compute_fingerprint(content)}


def test_name_with_carriage_return_on_globus_exits_1(gftpd, globus, local):
    content = write_random_file(globus.root / "f", 10)
    for name in ("Icon", "Icon\r"):
        write_random_file(globus.root / name, 10)

    result = gftpd("copy", "-r", globus.url(), local.root)

    assert result.returncode == 1
    assert "Icon" in result.stderr
    assert (local.root / "f").read_bytes() == content


def test_name_with_carriage_return_on_gftpd_exits_1(gftpd, endpoint, local):
    content = write_random_file(endpoint.root / "f", 10)
    write_random_file(endpoint.root / "Icon\r", 10)

    result = gftpd("copy", "-r", endpoint.url(), local.root)

    assert result.returncode == 1
    assert "Icon\N{SYMBOL FOR CARRIAGE RETURN}" in result.stderr
    assert snapshot_directory(local.root) == {"f": compute_fingerprint(content)}


@contextlib.contextmanager
def serve_listing(mlsc_reply):
    """Yield the URL of an FTP server that answers MLSC of its root with `mlsc_reply`."""
    replies = {"FEAT": "211-\r\n MLSC\r\n211 End", "MLST": "250-\r\n Type=dir; /\r\n250 End"}

    def serve_connection():
        with listener.accept()[0] as connection, connection.makefile() as lines:
            connection.sendall(b"220 Hello\r\n")
            for line in lines:
                reply = mlsc_reply if line == "MLSC /\n" else replies.get(line[:4], "200 OK")
                connection.sendall(f"{reply}\r\n".encode())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve_connection, daemon=True).start()
        yield f"ftp://127.0.0.1:{listener.getsockname()[1]}/"


@pytest.mark.parametrize(
    ("mlsc_reply", "expected_message"),
    [
        ("250-Listing\r\n Type=dir; d\r\n Type=dir; d\r\n250 End", "the name 'd' twice"),
        ("250-Listing\r\n Type=dir; d\r\n Type=OS.unix=slink:/x; link\r\n250 End", "does not follow"),
    ],
)
def test_incomplete_listing_exits_1_and_copies_the_rest(gftpd, local, mlsc_reply, expected_message):
    with serve_listing(mlsc_reply) as url:
        result = gftpd("copy", "-r", "--no-verify", "--timeout", "20", url, local.root)

    assert result.returncode == 1
    assert expected_message in result.stderr
    assert os.listdir(local.root) == ["d"]


def test_ls_of_incomplete_listing_prints_entries_and_exits_1(gftpd):
    with serve_listing("250-Listing\r\n Type=dir; d\r\n Type=dir; d\r\n250 End") as url:
        result = gftpd("ls", "--timeout", "20", url)

    assert (result.returncode, result.stdout) == (1, "d/\n")
    assert "the name 'd' twice" in result.stderr


def test_recursive_put_copies_contents_of_linked_directory(endpoint, local, storage_options):
    content = write_random_file(local.root / "elsewhere/f", 10)
    (local.root / "tree").mkdir()
    (local.root / "tree/link").symlink_to("../elsewhere")
    fs, path = fsspec.url_to_fs(endpoint.url("tree"), **storage_options)

    fs.put(str(local.root / "tree"), path, recursive=True)

    assert snapshot_directory(endpoint.root) == {"tree/link/f": compute_fingerprint(content)}
