"""From the summit's Butler to the archive's: upload, replication, event, ingest and deletion."""

import json

import pytest
from lsst.daf.butler import Butler

from tests.rucio_flow.helpers import get_local_path, get_replica_path, has_same_bytes, wait_for_results
from tests.rucio_flow.rucio_server import SCOPE
from tests.support.gfal import run_gfal_tool


@pytest.fixture
def archive_butler(archive_repository):
    with Butler.from_config(archive_repository) as butler:
        yield butler


def test_uploaded_exposure_is_replicated_and_ingested(
    consumer, rucio, upload, exposure, summit, archive, summit_butler, archive_butler
):
    [ref], path = exposure.refs, get_replica_path(exposure)

    upload(exposure)
    rule_id = rucio.add_rule(exposure.name, "ARCHIVE_RAW")
    rucio.run_conveyor()
    results = wait_for_results(consumer, exposure.name)

    url = f"davs://localhost:{archive.https_port}{path}"
    assert rucio.get_rule_state(rule_id) == "OK"
    assert has_same_bytes(summit, exposure)
    assert has_same_bytes(archive, exposure)
    assert archive.wait_for_record("transfer", path=path, user="transfer")["verb"] == "COPY"
    assert results == [f"ingested {url}"]
    assert archive_butler.get_dataset(ref.id) == ref
    assert str(archive_butler.getURI(ref)) == url
    assert archive_butler.get(ref)["pixels"].tobytes() == summit_butler.get(ref)["pixels"].tobytes()
    assert archive.wait_for_record("transfer", path=path, user="butler")["result"] == "ok"


def test_uploaded_zip_is_replicated_and_each_member_is_ingested(
    consumer, rucio, upload, metrics_zip, archive, summit_butler, archive_butler
):
    upload(metrics_zip, "SUMMIT_PRODUCTS", "pipeline")
    rule_id = rucio.add_rule(metrics_zip.name, "ARCHIVE_PRODUCTS")
    rucio.run_conveyor()
    results = wait_for_results(consumer, metrics_zip.name)

    url = f"davs://localhost:{archive.https_port}{get_replica_path(metrics_zip, 'products')}"
    assert rucio.get_rule_state(rule_id) == "OK"
    assert has_same_bytes(archive, metrics_zip, "products")
    assert results == [f"ingested {url}"]
    assert set(archive_butler.query_datasets("metrics", metrics_zip.refs[0].run)) == set(metrics_zip.refs)
    for ref in metrics_zip.refs:
        assert str(archive_butler.getURI(ref)).startswith(f"{url}#zip-path=")
        assert archive_butler.get(ref) == summit_butler.get(ref)


@pytest.mark.parametrize(
    ("fixture_name", "export", "account", "dataset_type"),
    [("exposure", "raw", "camera", "raw"), ("metrics_zip", "products", "pipeline", "metrics")],
    ids=["exposure", "zip"],
)
def test_repeated_event_adds_no_dataset(
    request, consumer, rucio, upload, broker, archive_butler, fixture_name, export, account, dataset_type
):
    file = request.getfixturevalue(fixture_name)
    upload(file, f"SUMMIT_{export.upper()}", account)
    rucio.add_rule(file.name, f"ARCHIVE_{export.upper()}")
    rucio.run_conveyor()
    wait_for_results(consumer, file.name)
    [event] = [event for event in broker.read(export) if event["payload"]["name"].endswith(file.name)]

    broker.write(export, json.dumps(event))
    results = wait_for_results(consumer, file.name, count=2)

    assert results == [f"ingested {event['payload']['dst-url']}"] * 2
    assert sorted(archive_butler.query_datasets(dataset_type, file.refs[0].run)) == sorted(file.refs)


def test_consumer_skips_malformed_message_and_files_unknown_to_rucio(consumer, broker, archive, pki):
    broker.write("products", "not JSON")
    for path in ("notes.txt", f"rucio/{SCOPE}/unregistered"):
        run_gfal_tool(
            "copy", "-p", f"file://{__file__}", archive.https_url(f"products/{path}"), env=pki.env("pipeline")
        )

    results = [
        wait_for_results(consumer, text)[0] for text in ("JSONDecodeError", "notes.txt", "unregistered")
    ]

    assert results[0].startswith("skipped a message that is not a file event")
    assert results[1].endswith("not a Rucio path")
    assert results[2].endswith("not in Rucio's catalogue")


def test_reaper_deletes_raw_replica_only_with_delete_grant(rucio, upload, exposure, summit, archive, pki):
    upload(exposure)
    rucio.add_rule(exposure.name, "ARCHIVE_RAW")
    rucio.run_conveyor()
    rucio.expire_rules(exposure.name, "SUMMIT_RAW", purge_replicas=True)

    rucio.run_reaper("SUMMIT_RAW", pki.env("camera"))
    states_without_grant = rucio.get_replica_states(exposure.name)
    is_intact_without_grant = has_same_bytes(summit, exposure)
    rucio.run_reaper("SUMMIT_RAW", pki.env("reaper"))

    assert states_without_grant == {"SUMMIT_RAW": "BEING_DELETED", "ARCHIVE_RAW": "AVAILABLE"}
    assert is_intact_without_grant
    assert rucio.get_replica_states(exposure.name) == {"ARCHIVE_RAW": "AVAILABLE"}
    assert not get_local_path(summit, exposure).exists()
    assert has_same_bytes(archive, exposure)
    fields = {"operation": "delete", "path": get_replica_path(exposure)}
    assert summit.wait_for_record("audit", user="camera", **fields)["result"] == "refused"
    assert summit.wait_for_record("audit", user="reaper", result="ok", **fields)["grant"] == "reaper"


def test_reaper_deletes_product_with_write_grant(rucio, upload, metrics_zip, summit, pki):
    upload(metrics_zip, "SUMMIT_PRODUCTS", "pipeline")
    rucio.expire_rules(metrics_zip.name, "SUMMIT_PRODUCTS", purge_replicas=True)

    rucio.run_reaper("SUMMIT_PRODUCTS", pki.env("reaper"))

    path = get_replica_path(metrics_zip, "products")
    assert not get_local_path(summit, metrics_zip, "products").exists()
    assert summit.wait_for_record("audit", operation="delete", path=path, user="reaper")["result"] == "ok"
