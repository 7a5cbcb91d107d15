import pytest

from tests.faults.blocking_dsi import PLUGIN_ENV
from tests.support.endpoint import Endpoint
from tests.support.moto import Moto
from tests.support.tape_library import TapeLibrary
from tests.support.token_issuer import LocalIssuer
from tests.tape.api_client import TapeClient

OPERATIONS = ("archive", "recall", "remove")


@pytest.fixture(scope="package")
def moto(tmp_path_factory):
    with Moto(tmp_path_factory.mktemp("moto")) as server:
        yield server


@pytest.fixture(scope="package")
def tape_issuer(pki):
    with LocalIssuer(pki) as issuer:
        yield issuer


@pytest.fixture(scope="package")
def shared_library(tmp_path_factory):
    return TapeLibrary(tmp_path_factory.mktemp("library"))


@pytest.fixture(scope="package")
def shared_tape_endpoint(tmp_path_factory, pki, tape_issuer, shared_library):
    """Serves `hsm` at /, a faulty plugin at /faulty, and POSIX at /disk and, only for bob, at /private."""
    server = Endpoint(tmp_path_factory.mktemp("tape"), pki, env=PLUGIN_ENV)
    disk_root, grants = tmp_path_factory.mktemp("disk"), ["alice", "bob", tape_issuer.url]
    exports = [
        server.make_export(
            dsi="hsm", options=shared_library.make_options(server.root), read=grants, write=grants
        ),
        server.make_export(path="/disk", options={"root": disk_root}, read=["anonymous"]),
        server.make_export(
            path="/faulty", dsi="tests.tape.faulty_dsi:FaultyTape", options={"root": disk_root}
        ),
        server.make_export(path="/private", options={"root": disk_root}, read=["bob"], write=["bob"]),
    ]
    issuer = {"url": tape_issuer.url, "audiences": ["se.example.org"]}
    server.update_config({"https": {"issuer": [issuer], "marker_interval": 0.05}, "export": exports})
    (server.directory / "bans").touch()
    server.update_config({"security": {"ban_file": server.directory / "bans"}})
    (disk_root / "file").write_bytes(b"on disk")
    with server:
        yield server


@pytest.fixture
def library(shared_library):
    yield shared_library
    for operation in OPERATIONS:
        shared_library.restore_command(operation)


@pytest.fixture
def server(shared_tape_endpoint):
    view = shared_tape_endpoint.create_subdirectory()
    yield view
    print(view.read_log())


@pytest.fixture
def client(server):
    tape_client = TapeClient(server)
    yield tape_client
    tape_client.connection.close()
