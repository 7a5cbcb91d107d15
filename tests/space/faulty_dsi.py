"""POSIX plugins that fail, or change the tree, during a scan."""

import errno
import shutil
from pathlib import Path

from dsi_plugins.posix import Posix
from gftpd.dsi import Offline


class FaultyPosix(Posix):
    def scan_directory(self, path):
        root = Path(self.options.root)
        if path == "/unlistable" and (root / "fail").exists():
            raise OSError(errno.EACCES, "Permission denied")
        if path == "/vanishing":
            shutil.rmtree(root / "vanishing")
        return super().scan_directory(path)

    def open_for_scrub(self, path):
        root = Path(self.options.root)
        if path == "/unreadable":
            raise OSError(errno.EIO, "Input/output error")
        if path == "/m-interrupt" and (root / "fail").exists():
            raise KeyboardInterrupt
        if path == "/deleted":
            (root / "deleted").unlink()
        source = super().open_for_scrub(path)
        if path == "/rewritten":
            (root / "rewritten").write_bytes(b"other content")
        return source


class OfflinePosix(Posix):
    def send(self, path):
        raise Offline
