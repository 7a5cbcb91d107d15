"""The client's commands, run as subprocesses."""

import json
import signal
import socket
import subprocess
import threading
import zlib

import pytest

from gftpd.auth.x509.certificate_authority import make_proxy
from gftpd.auth.x509.credentials import Credential
from gftpd.client import CopyOptions
from tests.support.endpoint import GFTPD, Endpoint
from tests.support.files import snapshot_directory, write_random_file
from tests.support.processes import allocate_port, wait_until


def assert_single_error_line(result, cause, hint):
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert cause in line and hint in line


def test_copy_ls_and_sum_agree_and_escape_control_characters(gftpd, server, local):
    checksum = f"{zlib.adler32(write_random_file(local.root / 'f', 5000)):08x}"
    url = server.url("a\x1b[2J")
    records = [
        json.loads(line) for line in gftpd("copy", "--json", local.root / "f", url).stdout.splitlines()
    ]
    assert [record["checksum"] for record in records if record["event"] == "copied"] == [
        f"adler32:{checksum}"
    ]
    listing = gftpd("ls", "-l", server.url()).stdout
    assert " 5000 " in listing and "[2J" in listing and "\x1b" not in listing
    sum_result = gftpd("sum", url)
    assert sum_result.stdout.split()[0] == checksum


def test_startup_error_names_cause_and_hint(gftpd, endpoint, local, pki, tmp_path):
    expired = tmp_path / "expired"
    expired.write_bytes(make_proxy(Credential.from_pem(pki.proxy().read_bytes()), -1).to_pem())
    url = endpoint.url("f")
    for source, variables, cause, hint in [
        (url, {"X509_USER_PROXY": tmp_path / "none"}, "no proxy", "grid-proxy-init"),
        (url, {"X509_USER_PROXY": expired}, "expired at", "grid-proxy-init"),
        (url, {"X509_USER_PROXY": pki.proxy("mallory")}, "rejected the login", "operator"),
        (url, {"X509_CERT_DIR": tmp_path}, "unknown CA", "X509_CERT_DIR"),
        (endpoint.url("f", host="127.1"), {}, "not for the host", "use the host name"),
        (endpoint.url("f", port=allocate_port()), {}, "Connection refused", "server is running"),
        (url, {}, "No such file", "check the path"),
    ]:
        result = gftpd("copy", source, local.root, **variables)
        assert_single_error_line(result, cause, hint)
    assert snapshot_directory(local.root) == {}


def test_full_disk_is_reported_and_leaves_no_file(gftpd, endpoint, local):
    write_random_file(endpoint.root / "f", 3_000_000)
    script = 'mount -t tmpfs -o size=1m none "$0" && "$@"; status=$?; ls -A "$0"; exit $status'
    prefix = ["unshare", "-rm", "sh", "-c", script, local.root]
    result = gftpd("copy", endpoint.url("f"), local.root, prefix=prefix)
    assert_single_error_line(result, "No space left", "free some space")
    assert result.stdout == ""


@pytest.fixture(scope="module")
def rate_limited_endpoint(tmp_path_factory, pki):
    """A gftpd with the file "f", whose download takes minutes."""
    settings = {"admission": {"bytes_per_second": 200_000}, "nodes": {"local": 1}}
    with Endpoint(tmp_path_factory.mktemp("rate_limited"), pki, settings) as server:
        write_random_file(server.root / "f", 30_000_000)
        yield server


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_exits_130_and_leaves_no_staging_file(rate_limited_endpoint, local, pki, signal_number):
    command = ["env", "--default-signal", GFTPD, "copy", rate_limited_endpoint.url("f"), local.root]
    with subprocess.Popen(command, env=pki.env(), stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: any(local.root.iterdir()), "the download to begin")
        process.send_signal(signal_number)
        assert process.stderr.read() == "gftpd: interrupted; run the same command again to resume\n"
    assert process.returncode == 130
    assert snapshot_directory(local.root) == {}


@pytest.mark.parametrize("name", ["../escaped", "{outside}/escaped"])
def test_listing_with_path_traversal_is_rejected(client, local, tmp_path, name):
    replies = {
        "FEAT": "211-\r\n MLSC\r\n211 End",
        "MLST": "250-\r\n Type=dir; /\r\n250 End",
        "MLSC": f"250-\r\n Type=dir; {name.format(outside=tmp_path)}\r\n250 End",
    }

    def serve_connection():
        with listener.accept()[0] as connection, connection.makefile() as lines:
            connection.sendall(b"220 Hello\r\n")
            for line in lines:
                connection.sendall(f"{replies.get(line[:4], '200 OK')}\r\n".encode())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve_connection, daemon=True).start()
        url = f"ftp://127.0.0.1:{listener.getsockname()[1]}/"
        with pytest.raises(OSError, match="unsafe name"):
            client.copy(url, local.root, CopyOptions(recursive=True, checksum=None))
    exists = (tmp_path / "escaped").exists()
    assert not exists


def test_demo_resumes_after_crash_and_cleans_up(gftpd, local):
    result = gftpd("demo", TMPDIR=local.root)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Killed" in result.stdout and "The checksums agree." in result.stdout
    assert not any(local.root.iterdir())
