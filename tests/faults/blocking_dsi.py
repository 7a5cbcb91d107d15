"""A POSIX plugin that blocks at barriers, so that a test can inject a fault at a known step."""

import shutil
import time
from contextlib import contextmanager
from pathlib import Path

from dsi_plugins.posix import Posix
from gftpd.dsi import Delete, Rename
from tests.support.processes import wait_until

BLOCKING_DSI = f"{__name__}:BlockingPosix"
PLUGIN_ENV = {"PYTHONPATH": str(Path(__file__).parents[2])}
"""Lets an endpoint import the plugins in `tests`."""


class Barrier:
    """A barrier that is shared between processes through files beside the export's `root`.

    | `name` | While closed, it blocks |
    |---|---|
    | data | Every read and write at or beyond an offset |
    | stat | Every stat of a file named `blocked` |
    | before-change, after-change | The first publish, delete or rename |
    | before-publish | The first publish |
    | before-Delete, before-SetTime and so on | The first command of that class |
    """

    def __init__(self, root, name):
        self._offset_link = Path(f"{root}.{name}")
        self._waiter_flag = Path(f"{root}.{name}.waiter")

    def close(self, offset=0):
        self._waiter_flag.unlink(missing_ok=True)
        self._offset_link.symlink_to(str(offset))  # a link and its content appear atomically
        return self

    def open(self):
        self._offset_link.unlink(missing_ok=True)

    def has_waiter(self):
        return self._waiter_flag.exists()

    def wait_for_waiter(self):
        wait_until(self.has_waiter, f"the plugin to reach {self._offset_link.name}")

    def register_waiter(self, offset=0):
        """Return True if the barrier is closed for `offset`, and then record that a call has reached it."""
        try:
            if is_closed := offset >= int(self._offset_link.readlink().name):
                self._waiter_flag.touch()
        except FileNotFoundError:
            return False
        return is_closed

    def wait_until_open(self, offset=0):
        while self.register_waiter(offset):
            time.sleep(0.01)

    def wait_if_first(self):
        """Wait until the barrier opens, unless another call has reached it since it was closed."""
        if not self.has_waiter():
            self.wait_until_open()


def deny_delete_after_copy(root):
    """Make each rename copy the file and then fail, like a bucket that allows no delete."""
    Path(f"{root}.deny-delete").touch()


class BlockingPosix(Posix):
    """Only the last 4 MiB of a file pass the data barrier in a download. The rest may use sendfile."""

    def stat(self, path):
        if path.endswith("/blocked"):
            Barrier(self.options.root, "stat").wait_until_open()
        return super().stat(path)

    def send(self, path):
        source = super().send(path)
        source.piece_size = 1 << 20
        source.read = self._add_data_barrier(source.read)
        return source

    def recv(self, path, upload):
        sink = super().recv(path, upload)
        sink.write = self._add_data_barrier(sink.write)
        sink.publish = self._pass_change_barriers("publish")(sink.publish)
        return sink

    def command(self, command):
        root = self.options.root
        if not isinstance(command, Rename | Delete):
            Barrier(root, f"before-{type(command).__name__}").wait_if_first()
            return super().command(command)
        if isinstance(command, Rename) and Path(f"{root}.deny-delete").exists():
            shutil.copy(root + command.path, root + command.target)
            raise PermissionError
        with self._pass_change_barriers(type(command).__name__):
            return super().command(command)

    def run_conditional_command(self, command, *versions):
        with self._pass_change_barriers(type(command).__name__):
            return super().run_conditional_command(command, *versions)

    def _add_data_barrier(self, method):
        barrier = Barrier(self.options.root, "data")

        def wait_and_call(offset, argument):
            barrier.wait_until_open(offset)
            return method(offset, argument)

        return wait_and_call

    @contextmanager
    def _pass_change_barriers(self, call_name):
        root = self.options.root
        Barrier(root, f"before-{call_name}").wait_if_first()
        Barrier(root, "before-change").wait_if_first()
        yield
        Barrier(root, "after-change").wait_if_first()
