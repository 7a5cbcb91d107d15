"""Several exports in one namespace: grants, nesting, and reloading on SIGHUP."""

import os
import signal

import pytest

from tests.support.endpoint import Endpoint
from tests.support.files import snapshot_directory, write_random_file
from tests.support.ftp_client import RawFtpClient


@pytest.fixture(scope="module")
def multi_export_endpoint(tmp_path_factory, pki):
    server = Endpoint(tmp_path_factory.mktemp("exports"), pki, {"nodes": {"local": 1}})

    def create_export(path, directory, read, write, **changes):
        write_random_file(server.root / directory / "f", 10)
        return server.make_export(
            path=path, read=read, write=write, options={"root": server.root / directory}, **changes
        )

    exports = [
        create_export("/data", "data", ["*"], ["alice"]),
        create_export("/data/deep/bob", "data/deep/bob", ["bob"], ["bob"]),
        create_export("/drop", "drop", [], ["alice"]),
        create_export("/pub/files", "pub", ["anonymous"], []),
        create_export("/sealed", "sealed", ["alice"], [], require_encryption=True),
    ]
    server.update_config({"export": exports})
    with server:
        yield server


def list_names(ftp, path):
    return sorted(ftp.download(f"NLST {path}").decode().split())


def test_listing_shows_only_granted_exports(multi_export_endpoint, pki):
    with (
        RawFtpClient.login(multi_export_endpoint, pki, "bob") as bob,
        RawFtpClient.login_anonymously(multi_export_endpoint) as anonymous,
    ):
        assert (list_names(bob, "/"), list_names(anonymous, "/")) == (["data", "pub"], ["pub"])
        names = list_names(bob, "/data/deep")
        assert names == ["bob"]
        downloaded = anonymous.download("RETR /pub/files/f")
        assert downloaded == (multi_export_endpoint.root / "pub/f").read_bytes()
        anonymous.expect("CWD /pub", 250)
        for line in ("SIZE /data/f", "MLSC /data", "CKSM MD5 0 -1 /data/f", "DELE files/f", "MKD /new"):
            reply = anonymous.expect(line, 550)
            assert reply.text.startswith("Permission denied")


def test_anonymous_login_without_anonymous_grant_returns_530(endpoint):
    with RawFtpClient(endpoint.port) as ftp:
        ftp.expect("USER anonymous", 331)
        reply = ftp.expect("PASS x", 530)
        assert "no export is open" in reply.text


def test_read_grant_rejects_all_modifications(multi_export_endpoint, pki):
    before = snapshot_directory(multi_export_endpoint.root)
    with RawFtpClient.login(multi_export_endpoint, pki, "bob") as ftp:
        ftp.expect("CWD /data", 250)
        for verb in ("STOR", "APPE", "ESTO A 0"):
            reply = ftp.upload(f"{verb} f", b"x")
            assert reply.code == 550 and "no write grant" in reply.text
        ftp.expect("RNFR f", 350)
        ftp.expect("SITE SYMLINKFROM f", 350)
        verbs = ["RNTO", "DELE", "MKD", "RMD", "MFMT 20200101000000", "SITE CHMOD 0", "SITE CHGRP 0"]
        for verb in (*verbs, "SITE TRNC 0", "SITE RDEL", "SITE SYMLINKTO"):
            reply = ftp.expect(f"{verb} f", 550)
            assert reply.text.startswith("Permission denied")
    assert snapshot_directory(multi_export_endpoint.root) == before


def test_write_grant_allows_size_and_checksum_but_not_download(multi_export_endpoint, pki):
    with RawFtpClient.login(multi_export_endpoint, pki) as ftp:
        ftp.expect("SIZE /drop/f", 213)
        ftp.expect("CKSM MD5 0 -1 /drop/f", 213)
        ftp.expect("RNFR /drop/f", 350)
        ftp.expect("RNTO /data/taken", 553)
        for line in ("CKSM MD5 0 1 /drop/f", "RETR /drop/f", "ERET P 0 1 /drop/f", "NLST /drop"):
            ftp.connect_passive()
            reply = ftp.expect(line, 550)
            assert "no read grant" in reply.text


def test_require_encryption_rejects_plain_transfer(multi_export_endpoint, pki):
    with RawFtpClient.login(multi_export_endpoint, pki) as ftp:
        ftp.connect_passive()
        reply = ftp.expect("RETR /sealed/f", 550)
        assert "requires encrypted data" in reply.text


def test_nested_export_is_inaccessible_through_parent_export(multi_export_endpoint, pki):
    with RawFtpClient.login(multi_export_endpoint, pki) as ftp:
        ftp.expect("CWD /data", 250)
        reply = ftp.expect("SIZE deep/bob/f", 550)
        assert "no grant on this export" in reply.text
        ftp.expect("SITE RDEL deep", 550)
        ftp.expect("RNFR deep", 350)
        ftp.expect("RNTO moved", 550)
        for target in ("deep", "deep/bob/f", "."):
            ftp.expect(f"SITE SYMLINKFROM {target}", 350)
            ftp.expect("SITE SYMLINKTO link", 550, 553)
    assert (multi_export_endpoint.root / "data/deep/bob/f").exists()


def test_renamed_link_does_not_resolve_into_nested_export(multi_export_endpoint, pki):
    with RawFtpClient.login(multi_export_endpoint, pki) as ftp:
        ftp.send("CWD /data", "MKD a", "MKD a/b", "SITE SYMLINKFROM ../deep/bob/f", "SITE SYMLINKTO a/b/link")
        ftp.send("MKD a/deep", "MKD a/deep/bob")
        reply_codes = [ftp.read_reply().code for _ in range(7)]
        assert reply_codes == [250, 257, 257, 350, 250, 257, 257]
        ftp.upload("STOR a/deep/bob/f", b"alice's own")
        ftp.expect("RNFR a/b", 350)
        ftp.expect("RNTO b", 250)
        downloaded = ftp.download("RETR b/link")
        assert downloaded == b"alice's own"


def test_link_out_of_export_is_not_followed(multi_export_endpoint, pki):
    os.symlink(multi_export_endpoint.root / "drop", multi_export_endpoint.root / "data/out")
    with RawFtpClient.login(multi_export_endpoint, pki) as ftp:
        ftp.expect("SIZE /data/out/f", 550)
        ftp.expect("SIZE /data/../../data/out/../../root/drop/f", 550)
        reply = ftp.upload("STOR /data/out/new", b"x")
        assert reply.code == 550
    assert os.listdir(multi_export_endpoint.root / "drop") == ["f"]


def test_reload_replaces_exports_and_running_upload_completes(start_endpoint, pki, tmp_path):
    server, content = start_endpoint(), write_random_file(tmp_path / "f", 10)
    with RawFtpClient.login(server, pki) as running, RawFtpClient.login(server, pki) as other:
        data = running.connect_passive()
        running.send("STOR /upload")
        reply = running.read_reply()
        assert reply.code == 150
        data.sendall(b"before ")
        server.reload({"export": [server.make_export(path="/new", write=[], options={"root": tmp_path})]})
        server.wait_for_record("reload", result="ok")
        downloaded = other.download("RETR /new/f")
        assert downloaded == content
        reply = other.upload("STOR /other", b"x")
        assert reply.code == 550
        assert "outside the exports" in reply.text
        data.sendall(b"after")
        data.close()
        reply = running.read_final_reply()
        assert reply.code == 226
        assert (server.root / "upload").read_bytes() == b"before after"
        reply = running.expect("SIZE /upload", 550)
        assert "No such file" in reply.text


def test_invalid_reload_keeps_configuration_and_logs_cause(start_endpoint, pki):
    server = start_endpoint({"nodes": {"local": 1}})
    content, valid_config = write_random_file(server.root / "f", 10), server.config_file.read_text()
    invalid_configs = {
        "not valid TOML": valid_config + "[",
        "`wirte`": valid_config.replace("write", "wirte"),
        "export[0].dsi": valid_config.replace('"posix"', '"nothing"'),
        "No such file": valid_config.replace(str(server.root), str(server.root / "missing")),
    }
    for count, (cause, text) in enumerate(invalid_configs.items(), start=1):
        server.config_file.write_text(text)
        os.kill(server.pid, signal.SIGHUP)
        assert cause in server.wait_for_records(count, "reload", result="refused")[-1]["error"]
        with RawFtpClient.login(server, pki) as ftp:
            downloaded = ftp.download("RETR f")
            assert downloaded == content
