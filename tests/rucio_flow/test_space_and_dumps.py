"""What Rucio reads from a site: the usage of an export, and the dump for the auditor."""

import sys
from datetime import UTC, datetime

import pytest

from tests.examples.two_sites import EXAMPLES
from tests.rucio_flow.helpers import QUOTA_BYTES, get_local_path
from tests.rucio_flow.rucio_server import SCOPE
from tests.support.endpoint import GFTPD
from tests.support.processes import run_program, wait_until


def measure_used_bytes(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


@pytest.fixture
def wait_for_reported_usage(rucio, summit, pki):
    """Run report_space.py until Rucio's usage of SUMMIT_PRODUCTS is that of the directory."""

    def report_usage():
        command = [
            sys.executable,
            EXAMPLES / "report_space.py",
            "SUMMIT_PRODUCTS",
            summit.https_url(),
            "products",
        ]
        run_program(*command, env=pki.env("reaper", RUCIO_CONFIG=rucio.client_config))
        [usage] = rucio.client.get_rse_usage("SUMMIT_PRODUCTS", {"source": "storage"})
        return usage if usage["used"] == measure_used_bytes(summit.root / "products") else None

    return lambda: wait_until(report_usage, "the usage to equal the size of the files")


def test_reported_usage_makes_reaper_free_space(
    rucio, upload, exposure, summit, pki, wait_for_reported_usage
):
    upload(exposure, "SUMMIT_PRODUCTS", "pipeline")
    rucio.expire_rules(exposure.name, "SUMMIT_PRODUCTS", purge_replicas=False)
    usage_before = wait_for_reported_usage()
    rucio.client.set_rse_limits("SUMMIT_PRODUCTS", "MinFreeSpace", usage_before["free"])
    rucio.run_reaper("SUMMIT_PRODUCTS", pki.env("reaper"))
    assert get_local_path(summit, exposure, "products").exists()

    rucio.client.set_rse_limits("SUMMIT_PRODUCTS", "MinFreeSpace", usage_before["free"] + 1)
    rucio.run_reaper("SUMMIT_PRODUCTS", pki.env("reaper"))
    usage_after = wait_for_reported_usage()

    assert usage_before["total"] == QUOTA_BYTES
    assert usage_after["free"] - usage_before["free"] == exposure.path.stat().st_size


def test_webdav_protocol_reads_usage_only_with_token(rucio, upload, exposure, summit, pki, monkeypatch):
    import gfal2
    from rucio.rse import rsemanager

    upload(exposure, "SUMMIT_PRODUCTS", "pipeline")
    for name in ("X509_USER_PROXY", "X509_CERT_DIR"):
        monkeypatch.setenv(name, pki.env("reaper")[name])
    token = gfal2.creat_context().token_retrieve(summit.https_url("products"), "", 10, False)
    settings = rsemanager.get_rse_info("SUMMIT_PRODUCTS")
    settings["protocols"][0] |= {"scheme": "https", "impl": "rucio.rse.protocols.webdav.Default"}
    free_bytes = QUOTA_BYTES - measure_used_bytes(summit.root / "products")

    def read_current_usage():
        _, usage = rsemanager.get_space_usage(settings, auth_token=token)
        return usage if int(usage["unusedsize"]) == free_bytes else None

    has_usage_without_token, _ = rsemanager.get_space_usage(settings)
    usage = wait_until(read_current_usage, f"{free_bytes} free bytes")

    assert not has_usage_without_token
    assert usage["totalsize"] == QUOTA_BYTES


def test_auditor_finds_lost_and_dark_file_in_dump(
    rucio, upload, exposure, metrics_zip, archive, pki, tmp_path, monkeypatch
):
    for file in (exposure, metrics_zip):
        upload(file, "ARCHIVE_PRODUCTS", "pipeline")
    path = get_local_path(archive, exposure, "products")
    path.rename(path.with_name("dark"))
    dump_path = archive.root / f"products/dumps/dump_{datetime.now(UTC):%Y%m%d}"
    dump_path.parent.mkdir()
    for name in ("X509_USER_PROXY", "X509_CERT_DIR"):
        monkeypatch.setenv(name, pki.env("reaper")[name])

    run_program(GFTPD, "scan", "--config", archive.config_file, "/products", "--dump", dump_path)
    results = rucio.find_inconsistencies("ARCHIVE_PRODUCTS", tmp_path / "cache")

    assert {path for status, path in results if status == "LOST"} == {f"{SCOPE}/{exposure.name}"}
    assert ("DARK", f"{SCOPE}/dark") in results
    assert ("DARK", f"{SCOPE}/{metrics_zip.name}") not in results
