"""Staging files: their names, locks and resume tokens.

An upload uses the name `stage`, or `stage~1`, `stage~2` and so on while that is locked. The size of
the index file `stage~0` is the highest number in use, so one lookup shows whether there are any.
Only the holder of a staging file's lock removes or renames it.

A resume token is the file's name, "/" and a random id that is stored in the inode.
"""

import errno
import os
import secrets
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dsi_plugins.posix import locks
from dsi_plugins.posix.path_resolution import SAFE_OPEN_FLAGS, is_name_of, open_regular_file, stat_name
from dsi_plugins.posix.syscalls import make_os_error
from dsi_plugins.posix.versions import SECOND_NS
from gftpd.dsi import STAGE_PREFIX, Failure, StagingState

_ID_ATTRIBUTE = "user.gftpd.upload"
_CREATE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_MAX_SUFFIX = 4096


def make_busy_error() -> Failure:
    return Failure("a running upload has the staging file open", errno.EBUSY)


def create_staging_file(directory_fd: int, stage: str, mode: int) -> tuple[int, str, bool]:
    """Create and lock a staging file. Return its descriptor, its name, and whether it replaced any."""
    has_replaced = False
    if os.access(f"{stage}~0", os.F_OK, dir_fd=directory_fd):
        has_replaced = StagingState.INTERRUPTED in _remove_suffixed_files(directory_fd, stage)
    fd = _try_create(directory_fd, stage, mode)
    if fd is None and remove_unlocked_file(directory_fd, stage) is StagingState.INTERRUPTED:
        fd, has_replaced = _try_create(directory_fd, stage, mode), True
    if fd is not None:
        return fd, stage, has_replaced
    with _lock_index(directory_fd, stage) as index_fd:
        highest_suffix = os.fstat(index_fd).st_size
        for suffix in range(1, _MAX_SUFFIX + 1):
            if suffix > highest_suffix:
                os.ftruncate(index_fd, suffix)
            if (fd := _try_create(directory_fd, f"{stage}~{suffix}", mode)) is not None:
                return fd, f"{stage}~{suffix}", has_replaced
    raise Failure(f"{_MAX_SUFFIX} uploads to this path are running", errno.EBUSY)


def create_only_staging_file(directory_fd: int, stage: str, mode: int) -> tuple[int, str, bool]:
    """As `create_staging_file`, but raise EBUSY if `stage` has another staging file, locked or not."""
    has_index = os.access(f"{stage}~0", os.F_OK, dir_fd=directory_fd)
    if has_index or (fd := _try_create(directory_fd, stage, mode)) is None:
        raise make_busy_error()
    return fd, stage, False


def remove_staging_file(directory_fd: int, fd: int, stage: str) -> None:
    """Remove the staging file `fd`, whose lock the caller holds."""
    if is_name_of(directory_fd, stage, os.fstat(fd)):
        os.unlink(stage, dir_fd=directory_fd)
    remove_unused_index(directory_fd, stage)


def reopen_staging_file(directory_fd: int, token: str, is_secondary_stripe: bool) -> tuple[int, str]:
    """Open and lock the staging file of `token`. Return its descriptor and name."""
    name, file_id = _parse_token(token)
    fd, status = open_regular_file(directory_fd, name, os.O_WRONLY)
    try:
        if not _has_id(fd, file_id):
            raise make_os_error(errno.ENOENT)
        lock = locks.make_secondary_stripe_lock() if is_secondary_stripe else locks.ALL_STRIPE_LOCKS
        is_acquired = locks.try_lock(fd, lock)
        if not is_name_of(directory_fd, name, status):
            raise make_os_error(errno.ENOENT)
        if not is_acquired:
            raise make_busy_error()
        if not is_secondary_stripe:
            locks.release_lock(fd, locks.SECONDARY_STRIPE_LOCKS)
    except BaseException:
        os.close(fd)
        raise
    return fd, name


def assign_token(fd: int, name: str) -> str:
    """Store a new id in the staging file, and return its token."""
    try:
        os.setxattr(fd, _ID_ATTRIBUTE, secrets.token_bytes(12))
    except OSError:
        # Without extended attributes the atime is the id. Under relatime, reading keeps a future atime.
        atime_ns = time.time_ns() + 30 * 86400 * SECOND_NS + secrets.randbelow(10**8 * SECOND_NS)
        os.utime(fd, ns=(atime_ns, os.fstat(fd).st_mtime_ns))
    return f"{name}/{_read_id(fd)}"


def remove_token(fd: int) -> None:
    """Remove the id from a file that has been published."""
    try:
        os.removexattr(fd, _ID_ATTRIBUTE)
    except OSError:
        with suppress(OSError):
            mtime_ns = os.fstat(fd).st_mtime_ns
            os.utime(fd, ns=(mtime_ns, mtime_ns))


def has_staging_file(directory_fd: int, stage: str) -> bool:
    """Return True if `stage` has a staging file in any state, with or without a suffix."""
    return os.access(stage, os.F_OK, dir_fd=directory_fd) or os.access(
        f"{stage}~0", os.F_OK, dir_fd=directory_fd
    )


def get_staging_state(directory_fd: int, stage: str, token: str | None) -> StagingState:
    if token is not None:
        return get_file_state(directory_fd, *_parse_token(token))
    names = [stage, *_list_suffixed_names(stage, stat_name(directory_fd, f"{stage}~0"))]
    states = {get_file_state(directory_fd, name) for name in names}
    if StagingState.RUNNING in states:
        return StagingState.RUNNING
    return StagingState.INTERRUPTED if StagingState.INTERRUPTED in states else StagingState.ABSENT


def discard_staging_files(directory_fd: int, stage: str, token: str | None) -> None:
    """Remove the staging file of `token`, or all of `stage`. Raise EBUSY for one that is locked."""
    name, file_id = (stage, "") if token is None else _parse_token(token)
    states = set() if name.endswith("~0") else {remove_unlocked_file(directory_fd, name, file_id)}
    if token is None and stat_name(directory_fd, f"{stage}~0"):
        states |= _remove_suffixed_files(directory_fd, stage)
    remove_unused_index(directory_fd, name)
    if StagingState.RUNNING in states:
        raise make_busy_error()


def get_file_state(directory_fd: int, name: str, file_id: str = "") -> StagingState:
    return _inspect_file(directory_fd, name, file_id, remove=False)


def remove_unlocked_file(directory_fd: int, name: str, file_id: str = "") -> StagingState:
    """Remove the staging file `name` if it is INTERRUPTED. Return the state that it had."""
    return _inspect_file(directory_fd, name, file_id, remove=True)


def remove_unused_index(directory_fd: int, name: str) -> None:
    """Remove the index file if `name` has a suffix, and no file with a suffix is left."""
    stage, separator, _ = name.rpartition("~")
    if separator and stat_name(directory_fd, f"{stage}~0"):
        with _lock_index(directory_fd, stage) as index_fd:
            names = _list_suffixed_names(stage, os.fstat(index_fd))
            if not any(stat_name(directory_fd, name) for name in names):
                os.unlink(f"{stage}~0", dir_fd=directory_fd)


def sync_index(directory_fd: int, name: str) -> None:
    """Flush the index file if `name` has a suffix, so that the staging file is found after a crash."""
    stage, separator, _ = name.rpartition("~")
    if separator:
        with suppress(FileNotFoundError):
            index_fd, _ = open_regular_file(directory_fd, f"{stage}~0", os.O_WRONLY)
            try:
                os.fsync(index_fd)
            finally:
                os.close(index_fd)


def _try_create(directory_fd: int, name: str, mode: int) -> int | None:
    try:
        fd = os.open(name, _CREATE_FLAGS, mode, dir_fd=directory_fd)
    except FileExistsError:
        return None
    try:
        # Until the lock is taken, another upload may find the file unlocked and remove it.
        if locks.try_lock(fd, locks.PRIMARY_STRIPE_LOCK) and os.fstat(fd).st_nlink:
            return fd
    except BaseException:
        with suppress(OSError):
            if is_name_of(directory_fd, name, os.fstat(fd)):
                os.unlink(name, dir_fd=directory_fd)
        os.close(fd)
        raise
    os.close(fd)
    return None


def _inspect_file(directory_fd: int, name: str, file_id: str, remove: bool) -> StagingState:
    status = stat_name(directory_fd, name)
    if status is None or not stat.S_ISREG(status.st_mode):
        return StagingState.ABSENT
    try:
        fd, status, is_writable = locks.open_for_locking(directory_fd, name)
    except FileNotFoundError:
        return StagingState.ABSENT
    except PermissionError:
        return StagingState.RUNNING  # another account's private file, whose lock cannot be tested
    try:
        if not _has_id(fd, file_id):
            return StagingState.ABSENT
        if locks.is_locked(fd, locks.ALL_STRIPE_LOCKS):
            return StagingState.RUNNING
        if remove and not locks.try_lock(fd, locks.ALL_STRIPE_LOCKS, is_writable):
            return StagingState.RUNNING
        if not is_name_of(directory_fd, name, status):
            return StagingState.ABSENT
        if remove:
            os.unlink(name, dir_fd=directory_fd)
        return StagingState.INTERRUPTED
    finally:
        os.close(fd)


def _remove_suffixed_files(directory_fd: int, stage: str) -> set[StagingState]:
    """Remove the unlocked files with a suffix. Return the states that were found."""
    with _lock_index(directory_fd, stage) as index_fd:
        names = _list_suffixed_names(stage, os.fstat(index_fd))
        states = {remove_unlocked_file(directory_fd, name) for name in names}
        if StagingState.RUNNING not in states:
            os.unlink(f"{stage}~0", dir_fd=directory_fd)
    return states


def _list_suffixed_names(stage: str, index_status: os.stat_result | None) -> list[str]:
    highest_suffix = min(index_status.st_size, _MAX_SUFFIX) if index_status else 0
    return [f"{stage}~{suffix}" for suffix in range(1, highest_suffix + 1)]


@contextmanager
def _lock_index(directory_fd: int, stage: str) -> Iterator[int]:
    """Open or create the index file of `stage`, and wait for its lock."""
    name, delay = f"{stage}~0", locks.RetryDelay()
    while True:
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | SAFE_OPEN_FLAGS, 0o666, dir_fd=directory_fd)
        try:
            if locks.try_lock(fd, locks.PRIMARY_STRIPE_LOCK) and is_name_of(directory_fd, name, os.fstat(fd)):
                yield fd
                return
        finally:
            os.close(fd)
        delay.wait(locks.make_retry_error())


def _parse_token(token: str) -> tuple[str, str]:
    """Return the name and id in `token`. A name alone matches any file of that name."""
    name, _, file_id = token.partition("/")
    if not name.startswith(STAGE_PREFIX):
        raise make_os_error(errno.ENOENT)
    return name, file_id


def _has_id(fd: int, file_id: str) -> bool:
    return not file_id or file_id == _read_id(fd)


def _read_id(fd: int) -> str:
    try:
        return os.getxattr(fd, _ID_ATTRIBUTE).hex()
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.ENOTSUP, errno.EACCES, errno.EPERM):
            raise
    return f"{os.fstat(fd).st_atime_ns:x}"
