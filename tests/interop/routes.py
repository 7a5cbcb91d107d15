"""The routes of a copy, each named after the fixtures of its source and its destination."""

import re
from dataclasses import dataclass

import pytest

from tests.support.files import snapshot_directory, write_random_file
from tests.support.globus import run_globus_url_copy
from tests.support.server_base import ServerDirectory

GET = "server-to-local"
PUT = "local-to-server"
BETWEEN_GFTPDS = "server-to-second_server"
THIRD_PARTY = [BETWEEN_GFTPDS, "server-to-globus", "globus-to-server"]
ROUTES = [GET, PUT, *THIRD_PARTY]

# More than one block for every sender, and a multiple of no block size.
FILE_BYTES = 9 * 2**20 + 12345


def use_routes(*routes):
    """Run a test on these routes only."""
    return pytest.mark.parametrize("route", routes, indirect=True)


@dataclass
class Route:
    source: ServerDirectory
    destination: ServerDirectory
    env: dict

    def create_source_file(self, name="file", size=FILE_BYTES):
        return write_random_file(self.source.root / name, size)

    def get_urls(self, name="file"):
        return self.source.url(name), self.destination.url(name)

    def run_guc(self, *options, name="file"):
        """Copy with globus-url-copy, and return the commands that it sent, one per line."""
        transcript = run_globus_url_copy(*options, *self.get_urls(name), env=self.env).stderr
        return "\n".join(re.findall(r"debug: sending command.*\n(.*)", transcript))

    def assert_copied(self):
        """Assert that the destination has exactly the files of the source."""
        expected = snapshot_directory(self.source.root)
        assert expected
        assert snapshot_directory(self.destination.root) == expected
