"""Rucio's retries on a write-once export, after the first attempt has published the file."""

import pytest

from tests.rucio_flow.helpers import get_local_path, get_replica_path, has_same_bytes, wait_for_results
from tests.support.gfal import run_gfal_tool

MAX_ATTEMPT_COUNT = 4
"""The conveyor's limit for one request."""


@pytest.fixture
def enable_strict_copy(rucio):
    yield lambda: rucio.client.add_rse_attribute("ARCHIVE_RAW", "strict_copy", True)
    rucio.client.add_rse_attribute("ARCHIVE_RAW", "strict_copy", False)


def get_file_version(path):
    status = path.stat()
    return status.st_ino, status.st_mtime_ns


def write_other_content(file, path):
    """Write the bytes of `file` to `path`, with the last one changed."""
    content = file.path.read_bytes()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    return path.read_bytes()


def test_upload_repeated_after_client_crash_makes_replica_available(rucio, upload, exposure, summit):
    upload(exposure, check=False, CRASH_AFTER_RENAME=1)
    assert rucio.get_replica_states(exposure.name) == {"SUMMIT_RAW": "COPYING"}
    version = get_file_version(get_local_path(summit, exposure))

    upload(exposure)

    assert rucio.get_replica_states(exposure.name) == {"SUMMIT_RAW": "AVAILABLE"}
    assert has_same_bytes(summit, exposure)
    assert get_file_version(get_local_path(summit, exposure)) == version


def test_upload_replaces_temporary_file_of_earlier_attempt(rucio, upload, exposure, summit):
    temporary_path = get_local_path(summit, exposure).with_name(f"{exposure.name}.rucio.upload")
    write_other_content(exposure, temporary_path)

    upload(exposure)

    assert rucio.get_replica_states(exposure.name) == {"SUMMIT_RAW": "AVAILABLE"}
    assert has_same_bytes(summit, exposure)
    assert not temporary_path.exists()


def test_upload_onto_other_content_fails_and_keeps_it(rucio, upload, exposure, summit):
    other_content = write_other_content(exposure, get_local_path(summit, exposure))

    result = upload(exposure, check=False)

    assert result.returncode == 1
    assert "write-once" in summit.wait_for_record("transfer", path=get_replica_path(exposure))["error"]
    assert rucio.get_replica_states(exposure.name) == {"SUMMIT_RAW": "COPYING"}
    assert get_local_path(summit, exposure).read_bytes() == other_content


def test_transfer_repeated_after_lost_job_succeeds_only_with_strict_copy(
    rucio, upload, exposure, archive, fake_fts, broker, enable_strict_copy
):
    upload(exposure)
    rule_id = rucio.add_rule(exposure.name, "ARCHIVE_RAW")
    rucio.submit_transfers()
    version = get_file_version(get_local_path(archive, exposure))
    fake_fts.jobs.clear()
    rucio.finish_transfers()

    for _ in range(MAX_ATTEMPT_COUNT - 1):
        rucio.run_conveyor()
    stuck_rule = rucio.client.get_replication_rule(rule_id)
    enable_strict_copy()
    rucio.repair_rule(rule_id)
    rucio.run_conveyor()

    assert stuck_rule["state"] == "STUCK"
    assert "403" in stuck_rule["error"]
    assert rucio.get_rule_state(rule_id) == "OK"
    assert has_same_bytes(archive, exposure)
    assert get_file_version(get_local_path(archive, exposure)) == version
    assert sum(event["payload"]["name"].endswith(exposure.name) for event in broker.read("raw")) == 1


def test_strict_copy_onto_other_content_fails_and_keeps_it(
    rucio, upload, exposure, archive, enable_strict_copy
):
    upload(exposure)
    other_content = write_other_content(exposure, get_local_path(archive, exposure))
    enable_strict_copy()
    rule_id = rucio.add_rule(exposure.name, "ARCHIVE_RAW")

    for _ in range(MAX_ATTEMPT_COUNT):
        rucio.run_conveyor()
    rule = rucio.client.get_replication_rule(rule_id)
    rucio.expire_rules(exposure.name, "ARCHIVE_RAW", purge_replicas=False)

    assert rule["state"] == "STUCK"
    assert "write-once" in rule["error"]
    assert get_local_path(archive, exposure).read_bytes() == other_content


def test_strict_copy_of_replaced_source_is_accepted_by_rucio_but_not_ingested(
    rucio, upload, metrics_zip, summit, consumer, pki, tmp_path, enable_strict_copy
):
    upload(metrics_zip, "SUMMIT_PRODUCTS", "pipeline")
    write_other_content(metrics_zip, tmp_path / "other")
    url = summit.https_url(get_replica_path(metrics_zip, "products")[1:])
    run_gfal_tool("copy", "--force", f"file://{tmp_path}/other", url, env=pki.env("pipeline"))
    rucio.client.add_distance("SUMMIT_PRODUCTS", "ARCHIVE_RAW", {"distance": 1})
    rule_id = rucio.add_rule(metrics_zip.name, "ARCHIVE_RAW")

    rucio.run_conveyor()
    state_with_checksum = rucio.get_rule_state(rule_id)
    enable_strict_copy()
    rucio.run_conveyor()
    [result] = wait_for_results(consumer, metrics_zip.name)

    assert state_with_checksum == "REPLICATING"
    assert rucio.get_rule_state(rule_id) == "OK"
    assert result.startswith("skipped ")
    assert "but Rucio has" in result
