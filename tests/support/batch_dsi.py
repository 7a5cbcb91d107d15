"""A POSIX plugin that logs its batches of small files, so that a test can prove that they ran.

It overrides neither `send` nor `recv`, which would switch batches off.
"""

import json
import time
from collections import Counter
from pathlib import Path

from dsi_plugins.posix import Posix
from dsi_plugins.posix.plugin import PosixOptions
from tests.faults.blocking_dsi import Barrier


class BatchLog:
    """The batches of the exports that have its `get_export_settings`. They need `PLUGIN_ENV`."""

    def __init__(self, path):
        self.path = Path(path)
        self.hung_barrier = Barrier(path, "hung")
        """Blocks a batch after its reads, or between its flushes and its renames."""
        self.cancellable_barrier = Barrier(path, "cancellable")
        """Blocks a batch before its renames, until the barrier opens or the batch is cancelled."""

    def get_export_settings(self, root):
        return {"dsi": f"{__name__}:BatchLoggingPosix", "options": {"root": root, "batch_log": self.path}}

    def append_batch(self, method, paths):
        if paths:
            with self.path.open("a") as log_file:
                log_file.write(json.dumps([method, paths]) + "\n")

    def read_batches(self, method, directory_name=None):
        """Return the file names of each "read" or "store" batch, optionally only those in one directory."""
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        return [
            [path.rpartition("/")[2] for path in paths]
            for logged_method, paths in map(json.loads, lines)
            if logged_method == method and directory_name in (None, *paths[0].split("/"))
        ]

    def count_files(self):
        """Return how many files were read or stored, in batches of one file and of several."""
        counts = Counter()
        for method, verb in (("read", "read"), ("store", "stored")):
            for names in self.read_batches(method):
                counts[f"files {verb} in a batch of {'several' if names[1:] else 'one'}"] += len(names)
        return counts


class BatchLoggingOptions(PosixOptions, frozen=True):
    batch_log: str = ""


class BatchLoggingPosix(Posix):
    options_type = BatchLoggingOptions

    def __init__(self, options):
        super().__init__(options)
        self._log = BatchLog(options.batch_log)

    def read_small_files(self, paths, max_bytes, byte_range):
        files = super().read_small_files(paths, max_bytes, byte_range)
        self._log.hung_barrier.wait_until_open()
        self._log.append_batch("read", paths[: len(files)])
        return files

    def store_small_files(self, uploads, replace, check_cancelled):
        def wait_and_check():
            self._log.hung_barrier.wait_until_open()
            while self._log.cancellable_barrier.register_waiter():
                check_cancelled()
                time.sleep(0.01)
            check_cancelled()

        stored = super().store_small_files(uploads, replace, wait_and_check)
        self._log.append_batch("store", [upload.path for upload in uploads[: len(stored)]])
        return stored
