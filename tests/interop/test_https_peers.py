"""The HTTPS server with real clients, and third-party copies with XRootD and another gftpd."""

import errno
import json
import os
import sys
import zipfile
import zlib
from functools import partial
from pathlib import Path

import pytest

from tests.support.curl import build_https_curl_command
from tests.support.endpoint import Endpoint
from tests.support.files import compute_fingerprint, snapshot_directory, write_random_file
from tests.support.gfal import run_gfal_tool
from tests.support.globus import build_guc_command
from tests.support.processes import require_program, run_program
from tests.support.storage_servers import MinIO

FILE_BYTES = 20_000_003  # more than one range of a pull


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with MinIO(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(scope="module")
def second_endpoint(tmp_path_factory, pki, minio):
    """Another gftpd, with a bucket at /s3."""
    server = Endpoint(tmp_path_factory.mktemp("https"), pki, {"https": {}, "nodes": {"local": 1}})
    server.bucket = minio.create_bucket()
    bucket = {"path": "/s3", "dsi": "s3", "read": ["*"], "write": ["*"], "options": server.bucket}
    server.update_config({"export": [server.make_export(), bucket]})
    with server:
        yield server


def get_https_url(server, name):
    return server.https_url(name) if isinstance(server, Endpoint) else server.url(name)


def run_third_party_copy(pki, mode, source, destination, *flags):
    run_gfal_tool(
        "copy", "--copy-mode", mode, "-K", "ADLER32", "-p", *flags, source, destination, env=pki.env()
    )


@pytest.mark.parametrize("mode", ["pull", "push"])
@pytest.mark.parametrize(
    "fixture_names", ["https_endpoint-xrootd", "xrootd-https_endpoint", "https_endpoint-second_endpoint"]
)
def test_gfal_third_party_copy_works_with_only_a_proxy(request, pki, fixture_names, mode):
    source, destination = (
        request.getfixturevalue(name).create_subdirectory() for name in fixture_names.split("-")
    )
    expected = {}

    for name, size in {"a b": FILE_BYTES, "empty": 0}.items():
        # XRootD fails on ranges of an empty file.
        stream_count = 3 if size or fixture_names != "https_endpoint-xrootd" else 1
        expected[name] = compute_fingerprint(write_random_file(source.root / name, size))
        (source.root / name).chmod(0o666)  # XRootD stores its checksum in an extended attribute
        run_third_party_copy(
            pki,
            mode,
            get_https_url(source, name),
            get_https_url(destination, f"new/{name}"),
            "-n",
            stream_count,
        )

    assert snapshot_directory(destination.root / "new") == expected


@pytest.mark.parametrize("mode", ["pull", "push"])
def test_third_party_copy_from_xrootd_to_s3_to_posix(
    pki, xrootd, second_endpoint, https_endpoint, minio, mode
):
    content, key = write_random_file(xrootd.root / "f", 2 * FILE_BYTES), f"{mode}/f"
    (xrootd.root / "f").chmod(0o666)

    run_third_party_copy(pki, mode, xrootd.url("f"), second_endpoint.https_url(f"s3/{key}"), "-n", 2)
    stored = minio.client.get_object(Bucket=second_endpoint.bucket["bucket"], Key=key)["Body"].read()
    run_third_party_copy(pki, mode, second_endpoint.https_url(f"s3/{key}"), https_endpoint.https_url("f"))

    assert compute_fingerprint(stored) == compute_fingerprint(content)
    assert snapshot_directory(https_endpoint.root) == {"f": compute_fingerprint(content)}


def test_gfal_namespace_commands_work_and_report_errno(pki, https_endpoint, local):
    def get_url(name):
        return https_endpoint.https_url(name).replace("https", "davs", 1)

    def run_gfal(tool, *arguments, user="alice", check=True):
        return run_gfal_tool(tool, *arguments, env=pki.env(user), check=check)

    content = write_random_file(local.root / "f", 100_000)

    run_gfal("mkdir", "-p", get_url("a/b"))
    run_gfal("copy", "-K", "MD5", local.url("f"), get_url("a/b/f"))
    run_gfal("rename", get_url("a/b/f"), get_url("a/g h"))
    listing = run_gfal("ls", get_url("a")).stdout
    stat_output = run_gfal("stat", get_url("a/g h")).stdout
    sum_output = run_gfal("sum", get_url("a/g h"), "ADLER32").stdout
    run_gfal("copy", get_url("a/g h"), local.url("downloaded"))
    failures = [
        run_gfal("stat", get_url("absent"), check=False),
        run_gfal("mkdir", get_url("a"), check=False),
        run_gfal("stat", get_url("a"), user="mallory", check=False),
    ]
    run_gfal("rm", get_url("a/g h"))
    run_gfal("rm", "-r", get_url("a"))

    assert sorted(listing.splitlines()) == ["b", "g h"]
    assert "Size: 100000" in stat_output
    assert sum_output.split()[1] == f"{zlib.adler32(content):08x}"
    assert (local.root / "downloaded").read_bytes() == content
    assert [result.returncode for result in failures] == [errno.ENOENT, errno.EEXIST, errno.EACCES]
    assert not os.listdir(https_endpoint.root)


def run_curl(pki, *arguments, token=None):
    command = build_https_curl_command(pki, "-fL", "-H", "X-No-Delegate: true", *arguments, token=token)
    return run_program(*command, env=pki.env()).stdout


def test_file_and_checksum_are_shared_by_gridftp_and_https(pki, https_endpoint, local):
    content = write_random_file(local.root / "f", 3_000_000)
    adler32 = f"{zlib.adler32(content):08x}"

    run_program(*build_guc_command("-p", 2, local.url("f"), https_endpoint.url("by-gridftp")), env=pki.env())
    flags = ["-D", "-", "-H", "Want-Digest: adler32", "-o", local.root / "a"]
    headers = run_curl(pki, *flags, https_endpoint.https_url("by-gridftp"))
    run_curl(pki, "-T", local.root / "f", https_endpoint.https_url("by-https"))
    run_program(*build_guc_command(https_endpoint.url("by-https"), local.url("b")), env=pki.env())
    sum_output = run_gfal_tool("sum", https_endpoint.url("by-https"), "ADLER32", env=pki.env()).stdout

    assert f"adler32={adler32}" in headers
    assert sum_output.split()[1] == adler32
    assert snapshot_directory(local.root) == dict.fromkeys("fab", compute_fingerprint(content))


@pytest.mark.parametrize("uses_token", [False, True])
def test_wlcg_smoke_test_sequence_passes(pki, https_endpoint, xrootd, local, uses_token):
    def request_macaroon(url):
        request = json.dumps({"caveats": ["activity:DOWNLOAD,UPLOAD,DELETE,LIST"], "validity": "PT30M"})
        response = run_curl(pki, "-H", "Content-Type: application/macaroon-request", "-d", request, url)
        return json.loads(response)["macaroon"]

    content, gftpd_url, xrootd_url = (
        write_random_file(local.root / "f", 1_000_000),
        https_endpoint.https_url("f"),
        xrootd.url("f"),
    )
    token = request_macaroon(gftpd_url) if uses_token else None
    copy = ["-X", "COPY", "-H", f"TransferHeaderAuthorization: bearer {request_macaroon(xrootd_url)}"]
    copy += [] if uses_token else ["-H", "Credential: none"]
    run_curl(pki, "-T", local.root / "f", gftpd_url, token=token)
    for flags in (["-I"], ["-D", "-", "-o", local.root / "downloaded"]):
        for algorithms in ("adler32", "adler32,md5"):
            headers = run_curl(pki, *flags, "-H", f"Want-Digest: {algorithms}", gftpd_url, token=token)
            assert f"Digest: adler32={zlib.adler32(content):08x}" in headers
    for header in (f"Destination: {xrootd_url}", f"Source: {xrootd_url}"):
        copy_output = run_curl(pki, *copy, "-H", header, gftpd_url, token=token)
        assert copy_output.splitlines()[-1].startswith("success")
        assert (
            snapshot_directory(https_endpoint.root)
            == snapshot_directory(xrootd.root)
            == {"f": compute_fingerprint(content)}
        )
        run_curl(pki, "-X", "DELETE", gftpd_url, token=token)
    assert (local.root / "downloaded").read_bytes() == content
    assert not os.listdir(https_endpoint.root)


def test_davix_tools_work(pki, https_endpoint, local):
    def run_davix(tool, *arguments, check=True):
        program = require_program(f"davix-{tool}", "davix")
        return run_program(
            program, "--capath", pki.ca_dir, "-E", pki.proxy(), *arguments, env=pki.env(), check=check
        ).stdout

    content = write_random_file(local.root / "f", 100_000)

    run_davix("mkdir", https_endpoint.https_url("d"))
    run_davix("put", local.root / "f", https_endpoint.https_url("d/f"))
    # davix-mv never exits with 0.
    run_davix("mv", https_endpoint.https_url("d/f"), https_endpoint.https_url("d/a b"), check=False)
    listing = run_davix("ls", https_endpoint.https_url("d"))
    run_davix("get", https_endpoint.https_url("d/a b"), local.root / "downloaded")
    run_davix("rm", https_endpoint.https_url("d/a b"))

    assert listing == "a b\n"
    assert (local.root / "downloaded").read_bytes() == content
    assert not snapshot_directory(https_endpoint.root)


def run_rclone(server, *arguments):
    pki = server.pki
    flags = ["--config", "", "--webdav-url", server.https_url(), "--ca-cert", pki.ca_cert]
    flags += ["--client-cert", pki.proxy(), "--client-key", pki.proxy(), "--retries", 1]
    return run_program(require_program("rclone", "rclone"), *flags, *arguments, env=pki.env()).stdout


def test_rclone_with_owncloud_vendor_keeps_times_and_compares_checksums(https_endpoint, local):
    rclone = partial(run_rclone, https_endpoint, "--webdav-vendor", "owncloud")
    source, stored = local.root / "f", https_endpoint.root / "f"

    def sync_file(content, mtime, *flags):
        source.write_bytes(content)
        os.utime(source, (mtime, mtime))
        rclone("sync", *flags, local.root, ":webdav:")
        return stored.read_bytes(), stored.stat().st_mtime

    after_upload = sync_file(b"first", 1_000_000)
    after_same_size_edit = sync_file(b"other", 2_000_000)
    inode = stored.stat().st_ino
    after_touch = sync_file(b"other", 3_000_000)
    inode_after_touch = stored.stat().st_ino
    after_same_time_edit = sync_file(b"third", 3_000_000, "--checksum")

    assert after_upload == (b"first", 1_000_000)
    assert after_same_size_edit == (b"other", 2_000_000)
    assert after_touch == (b"other", 3_000_000)
    assert inode_after_touch == inode
    assert after_same_time_edit == (b"third", 3_000_000)


def test_rclone_syncs_copies_and_moves_tree(https_endpoint, local):
    rclone = partial(run_rclone, https_endpoint)
    for name, size in {"a b": 5, "deep/é&%": 300_000, "empty": 0}.items():
        write_random_file(local.root / "tree" / name, size)

    rclone("sync", local.root / "tree", ":webdav:first")
    rclone("copy", ":webdav:first", ":webdav:second")
    rclone("move", ":webdav:second", ":webdav:third")
    rclone("purge", ":webdav:first")
    rclone("copy", ":webdav:third", local.root / "downloaded")
    usage = json.loads(rclone("about", "--json", ":webdav:"))

    assert snapshot_directory(local.root / "downloaded") == snapshot_directory(local.root / "tree")
    assert os.listdir(https_endpoint.root) == ["third"]
    assert usage["free"] > 0


def test_litmus_passes(start_endpoint, tmp_path):
    public_export = {
        "path": "/",
        "read": ["anonymous"],
        "write": ["anonymous"],
        "options": {"root": tmp_path / "r"},
    }
    server = start_endpoint({"https": {}, "export": [public_export]}, root=tmp_path / "r")
    env = server.pki.env(None, TESTS="basic copymove http")

    output = run_program(
        require_program("litmus", "litmus"), "-k", server.https_url(), env=env, cwd=tmp_path, check=False
    ).stdout

    assert output.count(" 0 failed") == 3, output


@pytest.mark.parametrize("program", ["rucio", "rucio_write_once", "lsst-https", "lsst-davs"])
def test_rucio_and_lsst_resources_clients_work(pki, https_endpoint, start_endpoint, local, program):
    if program == "rucio_write_once":
        https_endpoint = start_endpoint(
            {
                "https": {},
                "export": [
                    https_endpoint.make_export(write_once=True, options={"root": https_endpoint.root})
                ],
            },
            root=https_endpoint.root,
        )
    content = write_random_file(local.root / "f", 1_500_000)
    with zipfile.ZipFile(https_endpoint.root / "bundle.zip", "w") as bundle:
        bundle.writestr("padding", os.urandom(3_000_000))
        bundle.writestr("member", content)
    script = Path(__file__).with_name("https_clients.py")

    run_program(
        sys.executable,
        "-P",
        script,
        program,
        https_endpoint.https_url(),
        cwd=local.root,
        env=pki.env(CA_FILE=pki.ca_cert),
    )

    assert snapshot_directory(https_endpoint.root / "new") == {"deep/final": compute_fingerprint(content)}
    assert (local.root / "downloaded").read_bytes() == content
