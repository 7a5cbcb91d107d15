import pytest

from tests.support.storage_servers import MinIO


@pytest.fixture(scope="package")
def minio(tmp_path_factory):
    with MinIO(tmp_path_factory.mktemp("minio")) as server:
        yield server
