"""The directory, credentials and servers that the cases of one run share."""

import contextlib
import shutil
import tempfile
from pathlib import Path

from tests.support.pki import Pki


class BenchmarkEnvironment(contextlib.ExitStack):
    """A context manager for a temporary directory under `parent`, and for the servers started in it."""

    def __init__(self, parent):
        super().__init__()
        self.directory = Path(
            self.enter_context(tempfile.TemporaryDirectory(prefix="gftpd-bench-", dir=parent))
        )
        self.directory.chmod(0o755)  # some peers run under another account
        self.pki = Pki(self.directory / "pki")
        self._servers = {}

    def get_server(self, name, factory):
        """Return the server `name`, starting it on first use by entering `factory(directory, pki)`."""
        if name not in self._servers:
            self._servers[name] = self.enter_context(factory(self.directory / name, self.pki))
        return self._servers[name]


@contextlib.contextmanager
def create_scratch_directory(server):
    """Yield a new directory on `server`, and remove it afterwards."""
    directory = server.create_subdirectory()
    try:
        yield directory
    finally:
        shutil.rmtree(directory.root, ignore_errors=True)
