"""curl and lftp, which do not support GSI, with an export that allows anonymous access."""

import os

import pytest

from tests.interop import AGAINST_GLOBUS
from tests.interop.routes import FILE_BYTES
from tests.support.curl import build_curl_command
from tests.support.endpoint import Endpoint
from tests.support.files import compute_fingerprint, snapshot_directory, write_random_file
from tests.support.processes import require_program, run_program

pytestmark = pytest.mark.skipif(AGAINST_GLOBUS, reason="Globus corrupts line endings for these clients")

use_each_connection_command = pytest.mark.parametrize(
    "options",
    [[], ["--disable-epsv"], ["--ftp-port", "127.0.0.1"], ["--ftp-port", "127.0.0.1", "--disable-eprt"]],
    ids=["EPSV", "PASV", "EPRT", "PORT"],
)


@pytest.fixture(scope="module")
def anonymous_server(tmp_path_factory, pki):
    server = Endpoint(tmp_path_factory.mktemp("gftpd"), pki)
    server.update_config({"export": [server.make_export(read=["anonymous"], write=["anonymous"])]})
    with server:
        yield server


@pytest.fixture
def server(anonymous_server):
    return anonymous_server.create_subdirectory()


@pytest.fixture
def curl(server, pki):
    def run_curl(name, *options):
        command = build_curl_command("--silent", "--verbose")
        return run_program(*command, *options, server.url(name, scheme="ftp"), env=pki.env(None)).stdout

    return run_curl


@pytest.fixture
def lftp(server, local, pki, tmp_path):
    def run_script(script):
        settings = "debug 5; set cmd:fail-exit yes; set net:max-retries 1"
        start = f"open ftp://127.0.0.1:{server.port}; cd {server.path()}; lcd {local.root}"
        env = pki.env(None, LFTP_HOME=tmp_path)
        return run_program(
            require_program("lftp", "lftp"), "--norc", "-c", f"{settings}; {start}; {script}", env=env
        ).stdout

    return run_script


@use_each_connection_command
def test_curl_uploads_and_downloads(curl, server, local, options):
    expected = compute_fingerprint(write_random_file(local.root / "file", FILE_BYTES))

    curl("new/file", *options, "--ftp-create-dirs", "--upload-file", local.root / "file")
    curl("new/file", *options, "--output", local.root / "downloaded")

    assert snapshot_directory(server.root) == {"new/file": expected}
    assert snapshot_directory(local.root)["downloaded"] == expected


def test_curl_downloads_range(curl, server, local):
    content = write_random_file(server.root / "file", FILE_BYTES)

    curl("file", "--range", "1000-1999", "--output", local.root / "part")

    assert (local.root / "part").read_bytes() == content[1000:2000]


def test_curl_resumes_download(curl, server, local):
    content = write_random_file(server.root / "file", FILE_BYTES)
    (local.root / "file").write_bytes(content[:12345])

    curl("file", "--continue-at", "-", "--output", local.root / "file")

    assert snapshot_directory(local.root) == snapshot_directory(server.root)


def test_curl_appends(curl, server, local):
    head, tail = write_random_file(server.root / "file", 100), write_random_file(local.root / "tail", 50)

    curl("file", "--append", "--upload-file", local.root / "tail")

    assert (server.root / "file").read_bytes() == head + tail


def test_curl_reads_size_and_time(curl, server):
    write_random_file(server.root / "file", 1234)
    os.utime(server.root / "file", (1e9, 1e9))

    headers = curl("file", "--head").splitlines()

    assert "Content-Length: 1234" in headers
    assert "Last-Modified: Sun, 09 Sep 2001 01:46:40 GMT" in headers


def test_curl_lists_names(curl, server):
    for name in ("one", "two words"):
        write_random_file(server.root / name, 1)

    listing = curl("", "--list-only")

    assert set(listing.splitlines()) == {"one", "two words"}


@pytest.mark.parametrize("use_mlsd", ["yes", "no"])
def test_lftp_mirrors_tree_in_both_directions(lftp, server, local, use_mlsd):
    for name, size in {"empty": 0, "two words": 10, "sub/large": FILE_BYTES}.items():
        write_random_file(local.root / "tree" / name, size)

    lftp(f"set ftp:use-mlsd {use_mlsd}; mirror --reverse tree tree; mirror tree downloaded")

    assert snapshot_directory(server.root / "tree") == snapshot_directory(local.root / "tree")
    assert snapshot_directory(local.root / "downloaded") == snapshot_directory(local.root / "tree")


def test_lftp_downloads_in_parallel_segments(lftp, server, local):
    write_random_file(server.root / "file", FILE_BYTES)

    lftp("pget -n 3 file")

    assert snapshot_directory(local.root) == snapshot_directory(server.root)


def test_lftp_creates_renames_and_removes_entries(lftp, server):
    content = write_random_file(server.root / "old", 10)
    write_random_file(server.root / "tree/sub/file", 10)

    lftp("mkdir directory; mv old directory/new; rm -r tree")

    assert os.listdir(server.root) == ["directory"]
    assert snapshot_directory(server.root) == {"directory/new": compute_fingerprint(content)}
