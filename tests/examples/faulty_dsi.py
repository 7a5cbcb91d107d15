"""A plugin that injects the fault that a file's name selects, and writes its transfer events to a file."""

import os
import threading
from pathlib import Path

import msgspec

from examples.folder_dsi import Folder, Reader, Writer


def inject_fault(name, method_name):
    if name == f"raises-in-{method_name}":
        raise RuntimeError("a bug in the plugin")
    if name == f"blocks-in-{method_name}":
        threading.Event().wait()


class FaultyReader(Reader):
    def read(self, offset, length):
        name = os.path.basename(self.file.name)
        inject_fault(name, "read")
        return super().read(offset, length - (name == "reads-short"))


class FaultyWriter(Writer):
    def write(self, offset, data):
        inject_fault(self.path.name, "write")
        super().write(offset, data)

    def commit(self, size, adler32, replace):
        inject_fault(self.path.name, "commit")
        super().commit(size, adler32, replace)


class FaultyDSI(Folder):
    def send(self, path):
        inject_fault(path[1:], "send")
        return FaultyReader(Path(self.options.root + path))

    def recv(self, path, upload):
        inject_fault(path[1:], "recv")
        return FaultyWriter(Path(self.options.root + path), upload)

    def trev(self, event):
        with open(f"{self.options.root}.events", "ab") as events:
            events.write(msgspec.json.encode(event) + b"\n")
