"""Striped third-party copies."""

import pytest

from tests.interop.routes import BETWEEN_GFTPDS, GET, PUT, use_routes

NEEDS_STRIPES = True
STRIPED_ROUTES = [BETWEEN_GFTPDS, "server-to-striped_globus", "striped_globus-to-server"]


def count_stripes(commands):
    """Return the number of addresses in the SPOR or PORT command."""
    return max(len(line.split()) - 1 for line in commands.splitlines() if line.startswith(("SPOR", "PORT")))


@use_routes(*STRIPED_ROUTES)
@pytest.mark.parametrize(
    "options",
    ["", "-p 3", "-sbs 300000", "-sbs 0", "-dcpriv -p 2", "-verify-checksum -checksum-alg ADLER32"],
)
def test_file_is_copied_over_two_stripes(route, options):
    route.create_source_file()

    commands = route.run_guc("-stripe", *options.split())

    assert count_stripes(commands) == 2
    route.assert_copied()


@use_routes(*STRIPED_ROUTES)
@pytest.mark.parametrize("size", [0, 1])
def test_file_smaller_than_one_block_is_copied_over_two_stripes(route, size):
    route.create_source_file(size=size)

    commands = route.run_guc("-stripe")

    assert count_stripes(commands) == 2
    route.assert_copied()


@use_routes(*STRIPED_ROUTES)
def test_one_session_copies_several_striped_files(route):
    for name in "abc":
        route.create_source_file(name, size=2_500_000)

    commands = route.run_guc("-stripe", "-r", name="")

    assert count_stripes(commands) == 2
    route.assert_copied()


@use_routes(GET, PUT, "server-to-globus", "globus-to-server")
def test_striped_copy_works_with_unstriped_peer(route):
    route.create_source_file()

    route.run_guc("-stripe", "-p", 2)

    route.assert_copied()
