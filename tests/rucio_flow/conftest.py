"""The deployment that all tests of the flow share. `run` starts them, in Rucio's virtual environment."""

import contextlib
import json
import sys
import uuid
from pathlib import Path

import pytest

from tests.examples.two_sites import EXAMPLES, load_site_settings
from tests.rucio_flow.fake_fts import FakeFts
from tests.rucio_flow.helpers import QUOTA_BYTES
from tests.rucio_flow.repositories import create_repository, export_exposure, export_metrics_zip
from tests.rucio_flow.rucio_server import SCOPE, RucioServer
from tests.support.bug_records import pop_unexpected_bug_records
from tests.support.endpoint import Endpoint
from tests.support.event_receivers import KafkaBroker
from tests.support.pki import Pki
from tests.support.postgres import Postgres
from tests.support.processes import Process, allocate_port, run_program

ACCOUNTS = ("camera", "pipeline", "transfer", "reaper", "butler")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(
        "FTS was a stand-in that ran real gfal2 copies. Kafka was librdkafka's mock cluster."
    )


@pytest.fixture(autouse=True)
def check_bug_records():
    yield
    assert pop_unexpected_bug_records() == []


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    pki = Pki(tmp_path_factory.mktemp("pki"))
    for account in ACCOUNTS:
        pki.issue_certificate(account)
        pki.make_proxy(account, pki.proxy(account))
    return pki


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    """The archive's broker."""
    with start_broker(tmp_path_factory.mktemp("broker")) as broker:
        yield broker


@contextlib.contextmanager
def start_broker(directory):
    broker = KafkaBroker(directory)
    try:
        yield broker
    finally:
        broker.process.kill()


def create_site(name, directory, pki, broker):
    """Return the example's endpoint, with a small quota and a `rucio` directory on each export."""
    settings = load_site_settings(
        name, directory, broker, {pki.subject(account): account for account in ACCOUNTS}
    )
    port = allocate_port()
    settings["https"] = {"listen": f"127.0.0.1:{port}"}
    for export in settings["export"]:
        export["events"]["base_url"] = f"davs://localhost:{port}"
        export["quota_bytes"] = QUOTA_BYTES
        (export["options"]["root"] / "rucio").mkdir()
    return Endpoint(directory, pki, settings)


@pytest.fixture(scope="session")
def summit(tmp_path_factory, pki):
    directory = tmp_path_factory.mktemp("summit")
    with start_broker(directory) as broker, create_site("summit", directory, pki, broker) as site:
        yield site


@pytest.fixture(scope="session")
def archive(tmp_path_factory, pki, broker):
    with create_site("archive", tmp_path_factory.mktemp("archive"), pki, broker) as site:
        yield site


@pytest.fixture(scope="session")
def fake_fts(pki):
    with FakeFts(pki.env("transfer")) as fake_fts:
        yield fake_fts


@pytest.fixture(scope="session")
def rucio(tmp_path_factory, summit, archive, fake_fts):
    """The server, with the RSEs SUMMIT_RAW, SUMMIT_PRODUCTS, ARCHIVE_RAW and ARCHIVE_PRODUCTS."""
    with (
        Postgres() as postgres,
        RucioServer(tmp_path_factory.mktemp("rucio"), postgres.create_database()) as server,
    ):
        for export in ("raw", "products"):
            source, destination = f"SUMMIT_{export.upper()}", f"ARCHIVE_{export.upper()}"
            server.add_rse(source, summit.https_port, f"/{export}/rucio/", fake_fts.url)
            server.add_rse(destination, archive.https_port, f"/{export}/rucio/", fake_fts.url)
            server.client.add_distance(source, destination, {"distance": 1})
        yield server


@pytest.fixture(scope="session")
def summit_butler(tmp_path_factory):
    with create_repository(tmp_path_factory.mktemp("summit_butler")) as butler:
        yield butler


@pytest.fixture
def exposure(summit_butler, tmp_path):
    return export_exposure(summit_butler, f"exposure_{uuid.uuid4().hex[:8]}", tmp_path)


@pytest.fixture
def metrics_zip(summit_butler, tmp_path):
    return export_metrics_zip(summit_butler, f"metrics_{uuid.uuid4().hex[:8]}", tmp_path)


@pytest.fixture(scope="session")
def upload(rucio, pki):
    def run_upload(file, rse="SUMMIT_RAW", account="camera", check=True, **variables):
        command = [sys.executable, Path(__file__).with_name("run_upload.py"), EXAMPLES / "upload.py"]
        env = pki.env(account, RUCIO_CONFIG=rucio.client_config, **variables)
        return run_program(*command, rse, SCOPE, file.path, *file.upload_arguments, env=env, check=check)

    return run_upload


@pytest.fixture(scope="session")
def archive_repository(tmp_path_factory, pki, archive):
    """The repository's directory. From now on the Butler reads the archive with an identity of its own."""
    directory, proxy = tmp_path_factory.mktemp("archive_butler"), str(pki.proxy("butler"))
    settings = {"base_url": f"davs://localhost:{archive.https_port}/", "trusted_authorities": str(pki.ca_dir)}
    webdav_config = directory / "webdav.yaml"
    webdav_config.write_text(json.dumps([settings | {"user_cert": proxy, "user_key": proxy}]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LSST_RESOURCES_WEBDAV_CONFIG", str(webdav_config))
        create_repository(directory).close()
        yield directory


@pytest.fixture(scope="session")
def consumer(archive_repository, broker, rucio, pki):
    """The process of ingest.py."""
    for topic in ("raw", "products"):  # the mock cluster is slow to assign a topic that is created later
        broker.write(topic, "[]")
    command = [sys.executable, EXAMPLES / "ingest.py", broker.address, archive_repository, "raw", "products"]
    env = pki.env(None, RUCIO_CONFIG=rucio.client_config)
    process = Process(command, archive_repository / "ingest.log", env=env)
    yield process
    process.kill()
