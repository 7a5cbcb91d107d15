from types import SimpleNamespace

import pytest

from tests.space.helpers import PLUGIN_ENVIRONMENT, get_space, make_export
from tests.support.endpoint import Endpoint
from tests.support.ftp_client import RawFtpClient
from tests.support.processes import wait_until
from tests.support.storage_servers import Apache, MinIO
from tests.support.tape_library import TapeLibrary
from tests.webdav.client import Dav


@pytest.fixture(scope="package")
def stores(tmp_path_factory):
    with MinIO(tmp_path_factory.mktemp("minio")) as minio, Apache() as apache:
        yield SimpleNamespace(minio=minio, bucket_options=minio.create_bucket(), apache=apache)


@pytest.fixture(scope="package")
def server(tmp_path_factory, pki, stores):
    """An endpoint with two nodes. The export /NAME has its files in `server.root / NAME`."""
    server = Endpoint(
        tmp_path_factory.mktemp("space"), pki, {"https": {}, "admin": {}}, env=PLUGIN_ENVIRONMENT
    )
    root, library = server.root, TapeLibrary(tmp_path_factory.mktemp("tape"))
    exports = [make_export(f"/{name}", root / name) for name in ("posix", "load", "existing", "scan")]
    (root / "existing/directory").mkdir()
    (root / "existing/directory/file").write_bytes(bytes(1234))
    for name in ("hsm", "fsspec"):
        (root / name).mkdir()
    cache_options = {"directory": server.directory / "cache", "backend": {"dsi": "posix"}}
    cache_options["backend"]["options"] = make_export("/", root / "cache")["options"]
    exports += [
        make_export(
            "/quota",
            root / "quota",
            quota_bytes=1_000_000,
            read=["alice", "/lsst/Role=reader"],
            write=["alice"],
        ),
        make_export("/once", root / "once", write_once=True),
        make_export("/huge-quota", root / "huge-quota", quota_bytes=1 << 60),
        make_export("/example", root / "example", dsi="examples.managed_folder_dsi:ManagedFolder"),
        make_export("/fsspec", dsi="fsspec", options={"url": f"file://{root}/fsspec"}),
        make_export("/cache", dsi="cache", options=cache_options),
        make_export("/hsm", dsi="hsm", options=library.make_options(root / "hsm")),
        make_export("/s3", dsi="s3", options=stores.bucket_options),
        make_export("/webdav", dsi="webdav", options={"url": stores.apache.url}),
    ]
    uncounted_export = make_export(
        "/uncounted", root / "uncounted", dsi="tests.space.faulty_dsi:FaultyPosix", quota_bytes=1000
    )
    (root / "uncounted/unlistable").mkdir()
    (root / "uncounted/unlistable/file").write_bytes(bytes(50))
    (root / "uncounted/fail").touch()
    server.tape_library = library
    server.update_config({"export": [*exports, uncounted_export]})
    with server:
        wait_until(
            lambda: all(get_space(server, export["path"])["scan_time"] for export in exports), "the counts"
        )
        yield server


@pytest.fixture
def ftp(server, pki):
    with RawFtpClient.login(server, pki) as client:
        client.expect("TYPE I", 200)
        yield client


@pytest.fixture
def dav(server):
    client = Dav(server)
    yield client
    client.connection.close()
