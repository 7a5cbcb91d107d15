"""Changes to a directory's entries, and flushing them."""

import errno
import os
import secrets
import stat
from contextlib import ExitStack, suppress

from dsi_plugins.posix import staging, syscalls
from dsi_plugins.posix.path_resolution import READ_DIRECTORY, SEARCH_DIRECTORY
from dsi_plugins.posix.syscalls import make_os_error
from gftpd.dsi import STAGE_PREFIX, StagingState, Unsupported

_NO_HARD_LINK_ERRNOS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK)


def sync_directory(directory_fd: int, file_fd: int | None = None) -> None:
    """Flush the directory, or its file system if the account may not read it. `file_fd` is a file in it."""
    try:
        os.fsync(directory_fd)
    except OSError as error:
        if error.errno != errno.EBADF:  # an O_PATH descriptor
            raise
        with ExitStack() as stack:
            syscalls.sync_file_system(_open_any_inode(directory_fd, stack) if file_fd is None else file_fd)


def rename_to_new_name(source_directory_fd: int, source: str, target_directory_fd: int, target: str) -> bool:
    """Rename `source` unless `target` exists, also in a race. Return False if it exists."""
    code = syscalls.rename_noreplace(source_directory_fd, source, target_directory_fd, target)
    if code in (0, errno.EEXIST):
        return not code
    if code not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        raise make_os_error(code)
    # NFS and CephFS lack RENAME_NOREPLACE, but link and mkdir also fail if the name exists.
    try:
        if stat.S_ISDIR(os.stat(source, dir_fd=source_directory_fd, follow_symlinks=False).st_mode):
            _rename_over_placeholder(source_directory_fd, source, target_directory_fd, target)
        else:
            _link_and_unlink(source_directory_fd, source, target_directory_fd, target)
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
            raise
        return False
    return True


def is_special_entry(entry: os.DirEntry[str]) -> bool:
    return not (entry.is_file(follow_symlinks=False) or entry.is_dir(follow_symlinks=False))


def remove_directory(parent_fd: int, name: str) -> None:
    """Remove the directory with its interrupted staging files, if it holds nothing else."""
    try:
        os.rmdir(name, dir_fd=parent_fd)
        return
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
    directory_fd = os.open(name, READ_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent_fd)
    try:
        _remove_reserved_entries(directory_fd)
    finally:
        os.close(directory_fd)
    os.rmdir(name, dir_fd=parent_fd)


def _remove_reserved_entries(directory_fd: int) -> None:
    staging_names: list[str] = []
    special_names: list[str] = []
    with os.scandir(directory_fd) as children:
        for child in children:
            if not child.name.startswith(STAGE_PREFIX) or child.is_dir(follow_symlinks=False):
                raise make_os_error(errno.ENOTEMPTY)
            (special_names if is_special_entry(child) else staging_names).append(child.name)
    for inspect_file in (staging.get_file_state, staging.remove_unlocked_file):
        if any(inspect_file(directory_fd, name) is StagingState.RUNNING for name in staging_names):
            raise staging.make_busy_error()
    for name in special_names:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=directory_fd)


def _link_and_unlink(source_directory_fd: int, source: str, target_directory_fd: int, target: str) -> None:
    try:
        os.link(
            source,
            target,
            src_dir_fd=source_directory_fd,
            dst_dir_fd=target_directory_fd,
            follow_symlinks=False,
        )
    except OSError as error:
        if error.errno in _NO_HARD_LINK_ERRNOS:
            raise Unsupported("the file system allows neither RENAME_NOREPLACE nor a hard link") from None
        raise
    try:
        os.unlink(source, dir_fd=source_directory_fd)
    except PermissionError:
        os.unlink(target, dir_fd=target_directory_fd)
        raise


def _rename_over_placeholder(
    source_directory_fd: int, source: str, target_directory_fd: int, target: str
) -> None:
    os.mkdir(target, 0o700, dir_fd=target_directory_fd)
    try:
        os.rename(source, target, src_dir_fd=source_directory_fd, dst_dir_fd=target_directory_fd)
    except OSError:
        with suppress(OSError):
            os.rmdir(target, dir_fd=target_directory_fd)
        raise


def _open_any_inode(directory_fd: int, stack: ExitStack) -> int:
    """Open a readable ancestor on the directory's file system, or else a temporary file in the directory."""
    ancestor_fd, status = directory_fd, os.fstat(directory_fd)
    with suppress(PermissionError):
        while True:
            ancestor_fd = os.open("..", SEARCH_DIRECTORY, dir_fd=ancestor_fd)
            stack.callback(os.close, ancestor_fd)
            child_status, status = status, os.fstat(ancestor_fd)
            if status.st_dev != child_status.st_dev or status.st_ino == child_status.st_ino:
                break
            with suppress(PermissionError):
                fd = os.open(".", READ_DIRECTORY, dir_fd=ancestor_fd)
                stack.callback(os.close, fd)
                return fd
    name = STAGE_PREFIX + secrets.token_hex(12)
    fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory_fd)
    stack.callback(os.close, fd)
    os.unlink(name, dir_fd=directory_fd)
    return fd
