"""Fixtures for every test. Shared servers start on first use, once for each pytest worker."""

import contextlib

import pytest

from tests.support.bug_records import pop_unexpected_bug_records
from tests.support.databases import database, postgres_url, shared_postgres
from tests.support.endpoint import Endpoint
from tests.support.globus import Globus
from tests.support.pki import Pki
from tests.support.server_base import LocalDirectory
from tests.support.slow_tests import is_slow_test
from tests.support.xrootd import XRootD

__all__ = ["database", "postgres_url", "shared_postgres"]


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests of tests/support/slow_tests.py")


def pytest_collection_modifyitems(config, items):
    for item in () if config.getoption("--slow") else items:
        if is_slow_test(item.nodeid):
            item.add_marker(pytest.mark.skip("runs only with --slow"))


collect_ignore = ["rucio_flow"]  # tests/rucio_flow/run gives it a virtual environment of its own


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    """Fail a test if a gftpd process logged a `bug` record, unless `Endpoint.expect_bug` declared it.

    The log is written asynchronously, so a shared server's record may fail the next test instead.
    """
    try:
        result = yield
    finally:
        records = pop_unexpected_bug_records()
    if records:
        reports = [f"bug record in {record['log']}:\n{record.get('traceback', record)}" for record in records]
        pytest.fail("\n".join(reports), pytrace=False)
    return result


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    return Pki(tmp_path_factory.mktemp("pki"))


@pytest.fixture
def local(tmp_path):
    """An empty directory with file:// URLs."""
    return LocalDirectory(tmp_path / "local")


@pytest.fixture(scope="session")
def shared_endpoint(tmp_path_factory, pki):
    with Endpoint(tmp_path_factory.mktemp("gftpd"), pki) as server:
        yield server


@pytest.fixture
def endpoint(shared_endpoint):
    """An empty directory on a gftpd that other tests use too: do not stop or reconfigure it."""
    view = shared_endpoint.create_subdirectory()
    yield view
    print(view.read_log())  # pytest shows it if the test failed


@pytest.fixture(scope="session")
def shared_https_endpoint(tmp_path_factory, pki):
    with Endpoint(tmp_path_factory.mktemp("https"), pki, {"https": {"marker_interval": 0.05}}) as server:
        yield server


@pytest.fixture
def https_endpoint(shared_https_endpoint):
    """Like `endpoint`, on a gftpd with HTTPS enabled."""
    view = shared_https_endpoint.create_subdirectory()
    yield view
    print(view.read_log())


@pytest.fixture
def start_endpoint(tmp_path_factory, pki):
    """A function that starts a gftpd for this test. It takes the arguments of `Endpoint` after `pki`."""
    with contextlib.ExitStack() as stack:

        def start(settings=None, **options):
            server = stack.enter_context(Endpoint(tmp_path_factory.mktemp("gftpd"), pki, settings, **options))
            stack.callback(lambda: print(server.read_log()))
            return server

        yield start


@pytest.fixture(scope="session")
def shared_globus(tmp_path_factory, pki):
    with Globus(tmp_path_factory.mktemp("globus"), pki) as server:
        yield server


@pytest.fixture
def globus(shared_globus):
    """An empty directory on a Globus server."""
    return shared_globus.create_subdirectory()


@pytest.fixture(scope="session")
def shared_striped_globus(tmp_path_factory, pki):
    with Globus(tmp_path_factory.mktemp("globus"), pki, stripes=2) as server:
        yield server


@pytest.fixture
def striped_globus(shared_striped_globus):
    """An empty directory on a Globus server with two data nodes."""
    return shared_striped_globus.create_subdirectory()


@pytest.fixture(scope="session")
def shared_xrootd(pki):
    with XRootD(pki) as server:
        yield server


@pytest.fixture
def xrootd(shared_xrootd):
    """An empty directory on an XRootD server."""
    return shared_xrootd.create_subdirectory()
