"""Commands that must give the same result on gftpd and on the Globus server."""

import pytest

from tests.support.files import compute_fingerprint, snapshot_directory, write_random_file
from tests.support.ftp_client import RawFtpClient
from tests.support.globus import run_globus_url_copy


@pytest.fixture(params=["endpoint", "globus"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def ftp(server, pki):
    with RawFtpClient.login(server, pki, delegate=True) as client:
        client.expect(f"CWD {server.path()}", 250)
        yield client


@pytest.mark.parametrize("option", ["-dcstack tcp", "-fsstack file"])
def test_guc_copies_with_default_driver_stack(server, local, pki, option):
    content = write_random_file(local.root / "f", 1000)

    run_globus_url_copy(*option.split(), local.url("f"), server.url("f"), env=pki.env())
    run_globus_url_copy(*option.split(), server.url("f"), server.url("copy"), env=pki.env())

    assert snapshot_directory(server.root) == {
        "f": compute_fingerprint(content),
        "copy": compute_fingerprint(content),
    }


def test_mlsr_lists_tree_without_descending_into_links(ftp, server):
    for name in ("f", "a/g", "a/b/h"):
        write_random_file(server.root / name, 1)
    (server.root / "a/link").symlink_to("b")

    lines = ftp.download(f"MLSR {server.path()}").decode().splitlines()

    types = {line.partition(" ")[2]: line.partition(";")[0].removeprefix("Type=") for line in lines}
    assert len(lines) == len(types)
    assert types.pop("a/link") in ("dir", "slink")
    assert types == {".": "cdir", "f": "file", "a": "dir", "a/g": "file", "a/b": "dir", "a/b/h": "file"}


@pytest.mark.parametrize(
    ("argument", "expected_names"),
    [("-d *.txt", [".hidden.txt", "a.txt", "bb.txt"]), ("?.*", ["a.txt", "c.dat"])],
)
def test_list_expands_wildcards(ftp, server, argument, expected_names):
    for name in ("a.txt", "bb.txt", ".hidden.txt", "c.dat", "subdirectory/d.txt"):
        write_random_file(server.root / name, 1)

    lines = ftp.download(f"LIST {argument}").decode().splitlines()

    assert sorted({line.split()[-1] for line in lines} - {".."}) == expected_names


def test_nlst_does_not_expand_wildcards(ftp, server):
    write_random_file(server.root / "a.txt", 1)
    ftp.connect_passive()

    reply = ftp.command("NLST *.txt")

    assert reply.code == 550
    assert "No such file or directory" in reply.text


def test_stor_ignores_second_space_before_relative_path(ftp, server):
    reply = ftp.upload("STOR  r1", b"content")

    assert reply.code == 226
    assert snapshot_directory(server.root) == {"r1": compute_fingerprint(b"content")}
