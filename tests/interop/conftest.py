import contextlib

import pytest

from tests.interop import AGAINST_GLOBUS
from tests.interop.routes import ROUTES, Route
from tests.support.endpoint import Endpoint
from tests.support.globus import Globus


@pytest.fixture(scope="session")
def start_server(tmp_path_factory, pki):
    """Start a server under test, which then runs to the end of the session."""

    with contextlib.ExitStack() as stack:

        def start(host="127.0.0.1"):
            directory = tmp_path_factory.mktemp("server")
            if AGAINST_GLOBUS:
                return stack.enter_context(Globus(directory, pki, host=host))
            return stack.enter_context(Endpoint(directory, pki, {"gridftp": {"listen": f"{host}:0"}}))

        yield start


def get_globus_substitute(request):
    """Return a directory on the Globus server that replaces gftpd. NEEDS_STRIPES selects a striped one."""
    is_striped = getattr(request.module, "NEEDS_STRIPES", False)
    return request.getfixturevalue(
        "shared_striped_globus" if is_striped else "shared_globus"
    ).create_subdirectory()


@pytest.fixture
def server(request):
    """An empty directory on the server under test."""
    return get_globus_substitute(request) if AGAINST_GLOBUS else request.getfixturevalue("endpoint")


@pytest.fixture(scope="session")
def shared_second_server(start_server):
    return start_server()


@pytest.fixture
def second_server(request):
    return (
        get_globus_substitute(request)
        if AGAINST_GLOBUS
        else request.getfixturevalue("shared_second_server").create_subdirectory()
    )


@pytest.fixture(params=ROUTES)
def route(request, pki):
    """A source and a destination. A test runs once for each route, unless it has `use_routes`."""
    source, destination = (request.getfixturevalue(name) for name in request.param.split("-to-"))
    return Route(source, destination, pki.env())
