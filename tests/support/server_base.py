"""Base classes of the test servers: a local directory that is accessed by URL."""

import contextlib
import copy
import os
import tempfile
from pathlib import Path
from urllib.parse import quote


def get_url_host(address):
    """Return localhost for 127.0.0.1, because grid clients match the host certificate by name."""
    return "localhost" if address == "127.0.0.1" else address


class ServerDirectory:
    """The directory `root`, which the server on `port` exports as `prefix`."""

    scheme = "gsiftp"

    def __init__(self, root, port, prefix="", host="localhost"):
        self.root = Path(root)
        self.root.mkdir(parents=True, exist_ok=True)
        self.host, self.port = host, port
        self.prefix = prefix

    def path(self, name=""):
        """Return the server's path of `root / name`."""
        return f"{self.prefix}/{name}"

    def url(self, name="", *, scheme=None, host=None, port=None):
        """Return the URL of `root / name`."""
        authority = f"{host or self.host}:{port or self.port}"
        return f"{scheme or self.scheme}://{authority}{quote(os.fsencode(self.path(name)))}"

    def create_subdirectory(self):
        """Return a view of this server that is rooted at a new empty directory."""
        view = copy.copy(self)
        view.root = Path(tempfile.mkdtemp(prefix="t", dir=self.root))
        view.root.chmod(0o777)  # some servers run under another account
        view.prefix = self.path(view.root.name)
        return view


class PeerServer(ServerDirectory):
    """Another implementation's server, as a context manager."""

    def _start(self, stack):
        """Start the server, register its shutdown on `stack`, and return its main process once ready."""
        raise NotImplementedError

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.process = self._start(stack)
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._exit_stack.close()

    @property
    def pid(self):
        return self.process.pid


class LocalDirectory(ServerDirectory):
    """A local directory with the same interface, so that tests treat all copy directions alike."""

    def __init__(self, root):
        super().__init__(root, port=None, prefix=str(root))

    def url(self, name=""):
        return f"file://{quote(os.fsencode(self.path(name)))}"
