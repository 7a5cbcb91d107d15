"""globus-url-copy with servers that listen on ::1."""

import pytest

from tests.support.globus import Globus


@pytest.fixture(scope="module")
def ipv6_server(start_server):
    return start_server(host="[::1]")


@pytest.fixture(scope="module")
def ipv6_globus(tmp_path_factory, pki):
    with Globus(tmp_path_factory.mktemp("globus"), pki, host="[::1]") as server:
        yield server


@pytest.fixture
def server(ipv6_server):
    return ipv6_server.create_subdirectory()


@pytest.fixture
def second_server(ipv6_server):
    return ipv6_server.create_subdirectory()


@pytest.fixture
def globus(ipv6_globus):
    return ipv6_globus.create_subdirectory()


@pytest.mark.parametrize("options", ["", "-p 4"])
def test_file_is_copied_over_ipv6(route, pki, options):
    route.create_source_file()

    # The client can match a certificate to a host name only, so -subject names it.
    commands = route.run_guc("-ipv6", "-subject", pki.subject("localhost"), *options.split())

    assert "EPSV" in commands or "EPRT |2|" in commands
    route.assert_copied()
