"""Fixtures for a client with alice's proxy, and for the servers that it is tested against."""

import pytest

from gftpd.client import Client
from tests.client.stores import BucketStore, DirectoryStore
from tests.support.endpoint import GFTPD
from tests.support.processes import run_program
from tests.support.storage_servers import Apache, MinIO


@pytest.fixture(autouse=True)
def isolated_state_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture(autouse=True)
def isolated_tokens(monkeypatch):
    for variable in ("BEARER_TOKEN", "BEARER_TOKEN_FILE", "XDG_RUNTIME_DIR"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with MinIO(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(scope="session")
def apache():
    with Apache() as server:
        yield server


@pytest.fixture
def bucket(minio, monkeypatch):
    """A new bucket, and the environment that leads the client to it."""
    variables = {"ENDPOINT_URL": minio.url, "ACCESS_KEY_ID": minio.access_key, "DEFAULT_REGION": "us-east-1"}
    for name, value in (variables | {"SECRET_ACCESS_KEY": minio.secret_key}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    return BucketStore(minio)


@pytest.fixture
def create_store(request, tmp_path_factory):
    """A function that returns an empty directory on the named kind of storage."""

    def create(kind):
        if kind == "s3":
            request.getfixturevalue("bucket")
            return BucketStore(request.getfixturevalue("minio"))
        if kind == "local":
            root = tmp_path_factory.mktemp("local")
            return DirectoryStore(root, root.as_uri())
        if kind == "apache":
            server = request.getfixturevalue("apache")
            root = server.create_directory()
            return DirectoryStore(root, f"dav://127.0.0.1:{server.port}/{root.name}")
        fixture_name = {"gsiftp": "https_endpoint", "davs": "https_endpoint"}.get(kind, kind)
        view = request.getfixturevalue(fixture_name).create_subdirectory()
        return DirectoryStore(
            view.root, view.url(scheme="davs", port=view.https_port) if kind == "davs" else view.url()
        )

    return create


@pytest.fixture(scope="session")
def storage_options(pki):
    return {"proxy": str(pki.proxy()), "ca_dir": str(pki.ca_dir)}


@pytest.fixture(scope="session")
def client(storage_options):
    with Client(**storage_options) as client:
        yield client


@pytest.fixture(params=["endpoint", "globus"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def gftpd(pki):
    def run_gftpd(*arguments, prefix=(), **variables):
        return run_program(*prefix, GFTPD, *arguments, env=pki.env(**variables), check=False)

    return run_gftpd
