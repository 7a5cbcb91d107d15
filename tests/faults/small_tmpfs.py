"""A small file system in memory that a test may fill. It needs root."""

import contextlib
import os

from tests.support.processes import run_program


class SmallTmpfs:
    """For a `with` block. `root` is a directory on it."""

    def __init__(self, mount_point, size):
        self.mount_point, self._size = mount_point, size
        self.root, self._filler_path = mount_point / "root", mount_point / "filler"

    def __enter__(self):
        self.mount_point.mkdir(parents=True)
        run_program("mount", "-t", "tmpfs", "-o", f"size={self._size}", "gftpd-test", self.mount_point)
        return self

    def __exit__(self, *_):
        run_program("umount", "--lazy", self.mount_point)

    def fill_space(self):
        """Allocate all free space, even while other processes write."""
        with self._filler_path.open("ab", buffering=0) as filler:
            while free_bytes := (usage := os.statvfs(self.mount_point)).f_bavail * usage.f_frsize:
                with contextlib.suppress(OSError):
                    os.posix_fallocate(filler.fileno(), self._filler_path.stat().st_size, -(-free_bytes // 2))

    def free_space(self):
        self._filler_path.unlink(missing_ok=True)
