"""Locks on inodes and names, and the retry delay for an operation that finds one taken.

All are open file description locks on bytes far beyond the end of any file. Unlike `flock`, they give
one inode several independent locks, do not conflict with a local reader's `flock`, and can be tested
without being taken. No lock is waited for while another is held, so there is no deadlock.
"""

import errno
import fcntl
import os
import random
import stat
import struct
import time
import zlib
from contextlib import suppress
from typing import NamedTuple

from dsi_plugins.posix.path_resolution import open_regular_file, stat_name
from dsi_plugins.posix.syscalls import encode_path
from gftpd.dsi import Failure, Unavailable, Unsupported

LOCK_TIMEOUT_SECONDS = 15.0
LEASE_TIMEOUT_SECONDS = 50.0  # the kernel revokes a lease after fs.lease-break-time, 45 s by default
_MAX_RETRY_DELAY_SECONDS = 0.05
_FLOCK = struct.Struct("hhqqi4x")
_BASE_OFFSET = 1 << 62
_STRIPE_COUNT = 1 << 60


class LockRange(NamedTuple):
    """The `struct flock` arguments for one byte range."""

    write_lock: bytes
    read_lock: bytes
    unlock: bytes


def make_range(offset: int, length: int = 1) -> LockRange:
    start = _BASE_OFFSET + offset
    return LockRange(
        _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0),
        _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, start, length, 0),
        _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, start, length, 0),
    )


VERSION_LOCK = make_range(0)
"""Held while a file's version is checked and changed, or its name is removed."""
APPEND_LOCK = make_range(2)
PRIMARY_STRIPE_LOCK = make_range(4)
SECONDARY_STRIPE_LOCKS = make_range(5, _STRIPE_COUNT)
ALL_STRIPE_LOCKS = make_range(4, 1 + _STRIPE_COUNT)


def make_secondary_stripe_lock() -> LockRange:
    return make_range(5 + random.SystemRandom().randrange(_STRIPE_COUNT))


def make_retry_error() -> BlockingIOError:
    """Return the BlockingIOError that makes the plugin repeat an operation after a `RetryDelay`."""
    return BlockingIOError(errno.EALREADY, "the lock is taken")


def try_lock(fd: int, lock: LockRange, is_writable: bool = True) -> bool:
    """Take `lock` exclusively, and return False if another open file has it.

    A write lock needs a writable descriptor. Otherwise take a read lock and then test for other
    holders: of two contenders, at least one sees the other.
    """
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, lock.write_lock if is_writable else lock.read_lock)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL):
            raise Unsupported("the file system has no fcntl locks; mount it with locking enabled") from None
        raise
    if is_writable or not is_locked(fd, lock):
        return True
    release_lock(fd, lock)
    return False


def is_locked(fd: int, lock: LockRange) -> bool:
    """Return whether another open file holds any part of `lock`."""
    lock_type: int = _FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, lock.write_lock))[0]
    return lock_type != fcntl.F_UNLCK


def release_lock(fd: int, lock: LockRange) -> None:
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, lock.unlock)


def open_for_locking(directory_fd: int, name: str) -> tuple[int, os.stat_result, bool]:
    """Open `name` in any mode that the account may. Return the descriptor, its status and `is_writable`."""
    try:
        return *open_regular_file(directory_fd, name, os.O_RDONLY), False
    except PermissionError:
        return *open_regular_file(directory_fd, name, os.O_WRONLY), True


class NameLocks:
    """Locks names against other publishers, `Delete` and `Rename`, until `release`.

    The lock on a file's inode holds across hosts. A symbolic link, a directory and a file that the
    account may not open have no such lock, so a byte of the parent directory is locked for each name too.
    """

    def __init__(self) -> None:
        self._directory_locks: list[tuple[int, LockRange]] = []
        self._file_fds: dict[tuple[int, int], int] = {}

    def lock_name(self, directory_fd: int, name: str, for_overwrite: bool = False) -> os.stat_result | None:
        """Lock `name` and return its status, or None if it is missing.

        Raise BlockingIOError if a lock is taken. Names in one directory must come with one `directory_fd`.
        With `for_overwrite`, raise PermissionError unless the account may write the file.
        """
        self._lock_directory_byte(directory_fd, name)
        status = stat_name(directory_fd, name)
        if status is None or not stat.S_ISREG(status.st_mode):
            return status
        if (status.st_dev, status.st_ino) in self._file_fds:
            return status  # a second hard link
        try:
            if for_overwrite:
                (fd, status), is_writable = open_regular_file(directory_fd, name, os.O_WRONLY), True
            else:
                fd, status, is_writable = open_for_locking(directory_fd, name)
        except PermissionError:
            if for_overwrite:
                raise
            return status
        except FileNotFoundError:
            raise make_retry_error() from None
        if self._file_fds.setdefault((status.st_dev, status.st_ino), fd) != fd:
            os.close(fd)
            raise make_retry_error()
        if try_lock(fd, VERSION_LOCK, is_writable):
            current_status = stat_name(directory_fd, name)
            if current_status and os.path.samestat(current_status, status):
                return current_status
        raise make_retry_error()

    def get_file_fd(self, status: os.stat_result) -> int:
        """Return the descriptor of the locked file that `status` describes."""
        return self._file_fds[status.st_dev, status.st_ino]

    def release(self) -> None:
        try:
            for directory_fd, lock in self._directory_locks:
                release_lock(directory_fd, lock)
        finally:
            for fd in self._file_fds.values():
                os.close(fd)

    def _lock_directory_byte(self, directory_fd: int, name: str) -> None:
        lock = make_range(2 * zlib.crc32(encode_path(name)))
        try:
            is_acquired = try_lock(directory_fd, lock, is_writable=False)
        except OSError:  # an O_PATH descriptor, or a file system that locks only regular files
            return
        if not is_acquired:
            raise make_retry_error()
        self._directory_locks.append((directory_fd, lock))


class RetryDelay:
    """Randomized exponential backoff for an operation that raised BlockingIOError."""

    def __init__(self) -> None:
        self._start_time = time.monotonic()
        self._delay_seconds = 0.0005

    def wait(self, error: BlockingIOError) -> None:
        """Sleep before the next attempt, or raise if the timeout for the cause of `error` has passed."""
        elapsed_seconds = time.monotonic() - self._start_time
        if error.errno == errno.EAGAIN:
            if elapsed_seconds > LEASE_TIMEOUT_SECONDS:
                raise Unavailable(f"another process has held a lease on the file for {elapsed_seconds:.0f} s")
        elif elapsed_seconds > LOCK_TIMEOUT_SECONDS:
            raise Failure(f"another process has locked the file for {elapsed_seconds:.0f} s", errno.EBUSY)
        time.sleep(random.uniform(0, self._delay_seconds))
        self._delay_seconds = min(2 * self._delay_seconds, _MAX_RETRY_DELAY_SECONDS)


def close_locked_file(fd: int, lock: LockRange) -> None:
    """Release `lock` and close `fd`. A helper process may not yet have closed its copy of `fd`."""
    with suppress(OSError):
        release_lock(fd, lock)
    os.close(fd)
