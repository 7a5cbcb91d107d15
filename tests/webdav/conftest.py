import pytest

from tests.webdav.client import Dav
from tests.webdav.remote_server import RemoteServer


@pytest.fixture
def dav(https_endpoint):
    client = Dav(https_endpoint)
    yield client
    client.connection.close()


@pytest.fixture
def remote():
    with RemoteServer() as server:
        yield server
