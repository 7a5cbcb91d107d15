"""Gives a file its name: the checks and locks that uploads, `Rename` and `Delete` share."""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress

from dsi_plugins.posix import directories, locks, staging, versions
from dsi_plugins.posix.access_control import copy_access_control
from dsi_plugins.posix.path_resolution import ExportRoot, check_regular_file, open_regular_file
from dsi_plugins.posix.syscalls import make_os_error
from gftpd.dsi import Changed, Failure, SymbolicLinkError, Unsupported

CreateStagingFile = Callable[[int, str, int], tuple[int, str, bool]]


def create_replacement(
    directory_fd: int, name: str, stage: str, create_file: CreateStagingFile
) -> tuple[int, str, bool]:
    """Return the result of `create_file`, with the access control of the existing file `name`."""
    try:
        # Opening the old file lets the kernel decide whether this account may overwrite it.
        old_fd, old_status = open_regular_file(directory_fd, name, os.O_WRONLY)
    except FileNotFoundError:
        raise locks.make_retry_error() from None
    try:
        fd, stage, has_replaced = create_file(directory_fd, stage, 0o600)
        try:
            copy_access_control(old_fd, old_status, fd, extra_mode=0o600)
        except BaseException:
            with suppress(OSError):
                staging.remove_staging_file(directory_fd, fd, stage)
            os.close(fd)
            raise
    finally:
        os.close(old_fd)
    return fd, stage, has_replaced


def verify_staging_file(
    root: ExportRoot, directory_fd: int, fd: int, stage: str, path: str, version: str
) -> None:
    """Raise if the storage is gone, or the staging file, which has `version`, is no longer beside `path`."""
    try:
        status = os.lstat(f"{root.real_path}{path.rpartition('/')[0]}/{stage}")
        if versions.format_version(status) == version:
            return
    except OSError:
        pass
    try:
        current_fd, _ = root.open_parent(path)
    except SymbolicLinkError:
        raise Failure("the directory was replaced by a link during the upload", errno.ENOENT) from None
    try:
        if not os.path.samestat(os.fstat(current_fd), os.fstat(directory_fd)):
            raise Failure("the directory was renamed during the upload", errno.ENOENT)
    finally:
        os.close(current_fd)
    if not os.path.samestat(os.fstat(fd), os.stat(stage, dir_fd=directory_fd, follow_symlinks=False)):
        raise Failure("the staging file was replaced by another file")


def rename_into_place(
    directory_fd: int, fd: int, stage: str, name: str, replace: bool, expected_version: str | None
) -> int:
    """Rename the staging file `fd` to `name`. Return the size of the file that it has replaced, or 0."""
    if expected_version is None:
        try:
            if directories.rename_to_new_name(directory_fd, stage, directory_fd, name):
                return 0
        except Unsupported:
            if not replace:
                raise
    return _replace_file(directory_fd, fd, stage, name, replace, expected_version)


def get_file_size(status: os.stat_result | None) -> int:
    return status.st_size if status and stat.S_ISREG(status.st_mode) else 0


def _get_proc_path(directory_fd: int, name: str) -> str:
    """Return a path for functions that have no `dir_fd` parameter."""
    return f"/proc/self/fd/{directory_fd}/{name}"


def get_name_version(directory_fd: int, name: str, status: os.stat_result | None) -> str | None:
    return versions.get_version(_get_proc_path(directory_fd, name), status) if status else None


def check_version(version: str | None, expected_version: str | None) -> None:
    if expected_version not in (None, version):
        raise Changed("the file does not have the expected version")


def check_inode_is_reusable(status: os.stat_result | None) -> None:
    """Delay removing a file with a whole-second mtime until a new file cannot get its version."""
    if status is None or status.st_mtime_ns % versions.SECOND_NS or not stat.S_ISREG(status.st_mode):
        return
    if versions.get_remaining_tick_seconds(status):
        raise locks.make_retry_error()


def _replace_file(
    directory_fd: int, fd: int, stage: str, name: str, replace: bool, expected_version: str | None
) -> int:
    """Rename the staging file `fd` to `name`, under the lock of the file that is there. Return its size."""
    if not replace and expected_version is None:
        raise make_os_error(errno.EEXIST)
    name_locks = locks.NameLocks()
    try:
        status = name_locks.lock_name(directory_fd, name, for_overwrite=True)
        if expected_version is not None:
            check_version(get_name_version(directory_fd, name, status), expected_version)
        if status and replace:
            check_regular_file(status)
            if copy_access_control(name_locks.get_file_fd(status), status, fd):
                os.fsync(fd)
        rename_locked(directory_fd, stage, directory_fd, name, status, replace)
    finally:
        name_locks.release()
    return get_file_size(status)


def rename_locked(
    source_directory_fd: int,
    source: str,
    target_directory_fd: int,
    target: str,
    target_status: os.stat_result | None,
    replace: bool,
) -> None:
    """Rename `source` to the locked name `target`. A missing name may still be created without the lock."""
    if target_status is None:
        try:
            if directories.rename_to_new_name(source_directory_fd, source, target_directory_fd, target):
                return
            raise locks.make_retry_error()
        except Unsupported:
            if not replace:
                raise
    elif not replace:
        raise make_os_error(errno.EEXIST)
    check_inode_is_reusable(target_status)
    os.rename(source, target, src_dir_fd=source_directory_fd, dst_dir_fd=target_directory_fd)
