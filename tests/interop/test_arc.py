"""The data tools of NorduGrid ARC."""

import os

import pytest

from tests.interop.routes import BETWEEN_GFTPDS, GET, PUT, use_routes
from tests.support.files import write_random_file
from tests.support.processes import require_program, run_program


@pytest.fixture
def run_arc(pki, tmp_path):
    def run_tool(tool, *arguments):
        return run_program(
            require_program(f"arc{tool}", "nordugrid-arc-client"), *arguments, env=pki.env(HOME=tmp_path)
        )

    return run_tool


@use_routes(GET, PUT, BETWEEN_GFTPDS)
def test_arccp_creates_parent_directories(run_arc, route):
    route.create_source_file("a/b/file")

    run_arc("cp", *route.get_urls("a/b/file"))

    route.assert_copied()


def test_arcls_long_shows_types_and_sizes(run_arc, server):
    write_random_file(server.root / "data", 1234)
    (server.root / "directory").mkdir()

    rows = [line.split() for line in run_arc("ls", "--long", server.url()).stdout.splitlines()]

    entries = {row[0]: row[1:3] for row in rows}
    assert entries["data"] == ["file", "1234"]
    assert entries["directory"][0] == "dir"


def test_arcmkdir_creates_directory_and_arcrm_deletes_file(run_arc, server):
    write_random_file(server.root / "file", 1)

    run_arc("mkdir", server.url("directory"))
    run_arc("rm", server.url("file"))

    assert os.listdir(server.root) == ["directory"]
    assert (server.root / "directory").is_dir()
