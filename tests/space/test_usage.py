"""The usage that an endpoint reports while files come and go."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from xml.etree.ElementTree import fromstring

import pytest

from gftpd.config.exports import Export
from gftpd.webdav.space_report import get_share_name
from tests.space.helpers import (
    get_space,
    make_export,
    parse_site_usage,
    run_mixed_load,
    sum_file_sizes,
    wait_for_usage,
)
from tests.support.admin import get_metric, wait_for_problem
from tests.support.cli import run_operator_command
from tests.support.ftp_client import RawFtpClient
from tests.support.gfal import run_gfal_tool
from tests.support.mode_e_upload import ModeEUpload
from tests.support.processes import wait_until
from tests.support.stream_upload import rename_path, store_file
from tests.webdav.client import Dav

REPORT_PATH = ".well-known/wlcg-srr.json"


@pytest.mark.parametrize("name", ["posix", "example", "fsspec", "cache", "hsm", "s3", "webdav"])
def test_upload_overwrite_rename_and_delete_change_usage(server, ftp, dav, name):
    initial_bytes = get_space(server, f"/{name}")["used_bytes"]

    codes = [
        store_file(ftp, f"/{name}/a", bytes(1)).code,
        dav("PUT", f"{name}/a", bytes(20)).status,
        dav("PUT", f"{name}/b", bytes(300)).status,
        store_file(ftp, f"/{name}/b", bytes(4000)).code,
        dav("PUT", f"{name}/c", bytes(50_000)).status,
        rename_path(ftp, f"/{name}/b", f"/{name}/c").code,
        dav("PUT", f"{name}/d", bytes(600_000)).status,
        dav("DELETE", f"{name}/d").status,
    ]

    assert codes == [226, 201, 201, 226, 201, 250, 201, 204]
    wait_for_usage(server, f"/{name}", initial_bytes + 4020)


def test_duplicate_upload_and_operator_removal_leave_no_usage(server, dav):
    statuses = [dav("PUT", f"once/{name}", bytes(100)).status for name in ("kept", "removed", "removed")]

    result = run_operator_command(server, "remove", "/once/removed", "--reason", "test")

    assert (statuses, result.exit_status, result.stderr) == ([201] * 3, 0, "")
    wait_for_usage(server, "/once", 100)


def test_two_estos_that_extend_one_file_count_its_growth_once(server, pki):
    initial_bytes = get_space(server, "/posix")["used_bytes"]
    with RawFtpClient.login(server, pki) as first, RawFtpClient.login(server, pki, "bob") as second:
        uploads = [
            ModeEUpload(first, "ESTO A 0 /posix/parts"),
            ModeEUpload(second, "ESTO A 100 /posix/parts"),
        ]
        start_codes = [upload.ftp.read_reply().code for upload in uploads]

        final_codes = [upload.send(bytes(100)).finish_upload().code for upload in uploads]

    assert (start_codes, final_codes) == ([150, 150], [226, 226])
    wait_for_usage(server, "/posix", initial_bytes + 200)


def test_usage_equals_du_after_concurrent_mixed_load(server, pki):
    with ThreadPoolExecutor(6) as pool:
        success_counts = list(pool.map(lambda seed: run_mixed_load(server, pki, seed, 120), range(6)))

    assert sum(success_counts) > 300
    wait_for_usage(server, "/load", sum_file_sizes(server.root / "load"))


def test_usage_equals_du_after_kill_and_scan_and_survives_restart(start_endpoint, pki, tmp_path):
    def run_until_killed(seed):
        with suppress(Exception):
            run_mixed_load(server, pki, seed, 10**6)

    settings = {"https": {}, "admin": {}, "nodes": {"local": 1}, "export": [make_export("/load", tmp_path)]}
    server = start_endpoint(settings)
    with ThreadPoolExecutor(3) as pool:
        pool.map(run_until_killed, range(3))
        server.wait_for_records(60, "transfer")
        server.kill()
    (tmp_path / "written-without-gftpd").write_bytes(bytes(100_000))

    result = run_operator_command(server, "scan", "/load")
    server.start()
    scanned_usage, scanned_size = get_space(server, "/load")["used_bytes"], sum_file_sizes(tmp_path)
    with closing((dav := Dav(server)).connection):
        dav("PUT", "load/last", bytes(7))
    server.restart()

    assert result.exit_status == 0
    assert scanned_usage == scanned_size
    assert get_space(server, "/load")["used_bytes"] == scanned_size + 7


def test_files_from_before_first_start_appear_in_every_report(server, ftp, dav):
    used_bytes, free_bytes, total_bytes = parse_site_usage(ftp.expect("SITE USAGE /existing/directory", 250))
    properties = fromstring(dav("PROPFIND", "existing", Depth=0).body)
    shares = json.loads(dav("GET", REPORT_PATH).body)["storageservice"]["storageshares"]

    assert (used_bytes, total_bytes) == (1234, 1234 + free_bytes)
    assert properties.findtext(".//{DAV:}quota-used-bytes") == "1234"
    assert [share["usedsize"] for share in shares if share["name"] == "existing"] == [1234]
    assert get_metric(server, "gftpd_export_used_bytes", export="/existing") == 1234


def test_store_without_capacity_reports_usage_only(ftp, dav):
    usage = parse_site_usage(ftp.expect("SITE USAGE /s3", 250))
    properties = fromstring(dav("PROPFIND", "s3", Depth=0).body)

    assert usage[1:] == (-1, -1)
    assert properties.find(".//{DAV:}quota-used-bytes") is not None
    assert properties.find(".//{DAV:}quota-available-bytes") is None


def test_gfal_reads_report_with_quota_as_total_size(server, pki):
    result = run_gfal_tool("cat", server.https_url(REPORT_PATH), env=pki.env("alice"))

    service = json.loads(result.stdout)["storageservice"]
    [share] = [share for share in service["storageshares"] if share["name"] == "quota"]
    assert (share["totalsize"], share["path"], share["vos"]) == (1_000_000, ["/quota"], ["lsst"])
    assert "quota" in service["storageendpoints"][0]["assignedshares"]


def test_report_limits_total_size_to_storage_if_quota_is_larger(server, dav):
    shares = json.loads(dav("GET", REPORT_PATH).body)["storageservice"]["storageshares"]

    [share] = [share for share in shares if share["name"] == "huge-quota"]
    assert 0 < share["totalsize"] <= shutil.disk_usage(server.root).total


def test_exports_with_same_name_get_their_paths_as_share_names():
    exports = [Export(path) for path in ("/a/b", "/a-b", "/", "/root", "/lsst/raw")]

    names = [get_share_name(export, exports) for export in exports]

    assert names == ["/a/b", "/a-b", "/", "/root", "lsst-raw"]


def test_report_has_only_exports_that_client_may_use(server, dav):
    def list_share_names(client):
        with closing(client.connection):
            response = client("GET", REPORT_PATH)
        if response.status != 200:
            return response.status
        return {share["name"] for share in json.loads(response.body)["storageservice"]["storageshares"]}

    token = dav.request_macaroon("posix", "LIST")

    assert list_share_names(Dav(server)) - list_share_names(Dav(server, "bob")) == {"quota"}
    assert list_share_names(Dav(server, token=token)) == {"posix"}
    assert list_share_names(Dav(server, None)) == 401
    assert dav("PUT", REPORT_PATH, b"{}").status == 405


def test_export_that_cannot_be_counted_reports_no_usage_until_scanned(server, ftp):
    wait_for_problem(server, "run gftpd scan")
    unknown_reply = ftp.command("SITE USAGE /uncounted")
    (server.root / "uncounted/fail").unlink()

    run_operator_command(server, "scan", "/uncounted")
    wait_until(lambda: ftp.command("SITE USAGE /uncounted").code == 250, "the usage to be known")

    assert (unknown_reply.code, "gftpd scan" in unknown_reply.text) == (451, True)
    assert parse_site_usage(ftp.command("SITE USAGE /uncounted")) == (50, 950, 1000)
