import contextlib
import os

import pytest

from tests.faults.crashes import wait_for_nodes
from tests.support.endpoint import Endpoint
from tests.support.ftp_client import RawFtpClient

FREQUENT_MARKERS = {"gridftp": {"marker_interval": 0.05}}


@pytest.fixture(scope="session")
def shared_frequent_marker_endpoint(tmp_path_factory, pki):
    with Endpoint(tmp_path_factory.mktemp("gftpd"), pki, FREQUENT_MARKERS) as server:
        yield server


@pytest.fixture
def server(shared_frequent_marker_endpoint):
    """An empty directory on a shared endpoint that sends frequent restart markers. Tests may crash it."""
    view = shared_frequent_marker_endpoint.create_subdirectory()
    wait_for_nodes(view)
    yield view
    shared_frequent_marker_endpoint.process = view.process
    print(view.read_log())


@pytest.fixture
def login(pki):
    with contextlib.ExitStack() as stack:
        yield lambda server, user="alice": stack.enter_context(RawFtpClient.login(server, pki, user))


@pytest.fixture
def needs_root():
    if os.geteuid() != 0:
        pytest.skip("only root can mount file systems and make namespaces")
