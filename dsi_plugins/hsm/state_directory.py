"""The directory in the buffer through which all plugin instances, on all hosts, coordinate."""

import os
import secrets
from contextlib import suppress

from dsi_plugins.posix import locks
from dsi_plugins.posix.path_resolution import READ_DIRECTORY, ExportRoot, get_export_root
from gftpd.dsi import STAGE_PREFIX

STATE_DIRECTORY_NAME = f"{STAGE_PREFIX}hsm"
_SUBDIRECTORY_NAMES = ("archive", "recall", "remove", "failed", "links", "work")
_LOCK_FILE_NAME = "lock"


class StateDirectory:
    storage_id: str | None = None

    def __init__(self, root: str, mount_point: str | None) -> None:
        self.root_path = "/" + os.path.normpath(root).lstrip("/")
        self._mount_point = mount_point and os.path.normpath(mount_point)

    @property
    def root(self) -> ExportRoot:
        return get_export_root(self.root_path, self._mount_point, self.storage_id)

    def get_path(self, name: str) -> str:
        return f"{self.root_path}/{STATE_DIRECTORY_NAME}/{name}"

    def make_work_path(self, prefix: str) -> str:
        """Return an unused host path for a temporary file."""
        return self.get_path(f"work/{prefix}-{secrets.token_hex(12)}")

    def create_directories(self) -> None:
        """Create what is missing. Raise `Unavailable` if the buffer's file system is not mounted."""
        root_fd = self.root.open_path("/", READ_DIRECTORY)
        try:
            for name in ("", *_SUBDIRECTORY_NAMES):
                with suppress(FileExistsError):
                    os.mkdir(f"{STATE_DIRECTORY_NAME}/{name}", 0o700, dir_fd=root_fd)
            lock_path = f"{STATE_DIRECTORY_NAME}/{_LOCK_FILE_NAME}"
            os.close(os.open(lock_path, os.O_RDWR | os.O_CREAT, 0o600, dir_fd=root_fd))
        finally:
            os.close(root_fd)

    def sync_directory(self, name: str) -> None:
        directory_fd = os.open(self.get_path(name), READ_DIRECTORY)
        try:
            os.fsync(directory_fd)
        finally:
            os.close(directory_fd)

    def try_lock(self, lock_number: int) -> int | None:
        """Return a descriptor that holds the lock until it is closed, or None if the lock is taken."""
        try:
            fd = os.open(self.get_path(_LOCK_FILE_NAME), os.O_RDWR)
        except FileNotFoundError:
            self.create_directories()
            fd = os.open(self.get_path(_LOCK_FILE_NAME), os.O_RDWR)
        is_acquired = False
        try:
            is_acquired = locks.try_lock(fd, locks.make_range(lock_number))
        finally:
            if not is_acquired:
                os.close(fd)
        return fd if is_acquired else None

    def wait_for_lock(self, lock_number: int) -> int:
        """As `try_lock`, for a lock that is held briefly. Raise EBUSY after a timeout."""
        delay = locks.RetryDelay()
        while (fd := self.try_lock(lock_number)) is None:
            delay.wait(locks.make_retry_error())
        return fd
