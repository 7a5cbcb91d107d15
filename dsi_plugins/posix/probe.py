"""Tests the file system features that the plugin relies on, with one scratch file in the export's root."""

import errno
import os
import secrets
from contextlib import ExitStack, suppress
from itertools import islice

from dsi_plugins.posix import locks, syscalls, versions
from dsi_plugins.posix.path_resolution import SEARCH_DIRECTORY, ExportRoot
from gftpd.dsi import STAGE_PREFIX, Capability, Unsupported

_MAX_CHECKED_CHILDREN = 1000
_LOCKS, _NO_REPLACE = "fcntl locks", "atomic no-replace"
_ATTRIBUTES, _TIMESTAMPS = "extended attributes", "sub-second timestamps"


def probe_file_system(root: ExportRoot, writable: bool) -> list[Capability]:
    root_fd = root.open_path("/", SEARCH_DIRECTORY)
    try:
        capabilities = [_probe_openat2()]
        reason = "the export is read-only"
        if writable:
            try:
                return capabilities + _probe_scratch_file(root_fd)
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT):
                    raise
                reason = f"cannot create a file in root: {error.strerror}"
        names = _LOCKS, _NO_REPLACE, _ATTRIBUTES, _TIMESTAMPS
        return capabilities + [Capability(name, None, reason) for name in names]
    finally:
        os.close(root_fd)


def check_writable(root: ExportRoot) -> None:
    """Raise OSError if the file system is read-only or full, or no top-level directory is writable.

    It writes nothing. A root that only holds writable directories, such as one for each VO, is valid.
    """
    with ExitStack() as stack:
        root_fd = root.open_path("/", SEARCH_DIRECTORY)
        stack.callback(os.close, root_fd)
        status, path = os.fstatvfs(root_fd), f"/proc/self/fd/{root_fd}"
        if status.f_flag & os.ST_RDONLY:
            raise syscalls.make_os_error(errno.EROFS)
        if (status.f_blocks and not status.f_bavail) or (status.f_files and not status.f_favail):
            raise syscalls.make_os_error(errno.ENOSPC)
        if _is_writable_directory(path):
            return
        children = islice(stack.enter_context(os.scandir(path)), _MAX_CHECKED_CHILDREN)
        if not any(
            child.is_dir(follow_symlinks=False) and _is_writable_directory(child.path) for child in children
        ):
            raise syscalls.make_os_error(errno.EACCES)


def _is_writable_directory(path: str) -> bool:
    return os.access(path, os.W_OK | os.X_OK, effective_ids=True)


def _make_capability(name: str, is_supported: bool, consequence: str) -> Capability:
    return Capability(name, is_supported, "" if is_supported else consequence)


def _probe_openat2() -> Capability:
    fd = syscalls.open_without_links(syscalls.AT_FDCWD, b"/", SEARCH_DIRECTORY)
    if fd >= 0:
        os.close(fd)
    return _make_capability("openat2", fd >= 0, "paths are opened one component at a time")


def _probe_scratch_file(root_fd: int) -> list[Capability]:
    name = STAGE_PREFIX + secrets.token_hex(12)
    with ExitStack() as stack:
        stack.callback(_remove_files, root_fd, name, f"{name}-renamed")
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=root_fd)
        stack.callback(os.close, fd)
        second_fd = os.open(name, os.O_WRONLY | os.O_NOFOLLOW, dir_fd=root_fd)
        stack.callback(os.close, second_fd)
        try:
            has_locks = locks.try_lock(fd, locks.VERSION_LOCK) and locks.is_locked(
                second_fd, locks.VERSION_LOCK
            )
        except Unsupported:
            has_locks = False
        status, version = versions.assign_version(fd)
        versions.store_checksum(fd, version, "00000001")
        has_attributes = versions.read_checksum(fd, version) is not None
        timestamp_consequence = (
            "versions include a generation attribute, and an upload's mtime is one second earlier"
            if has_attributes
            else "reading, replacing or deleting a file waits until the second of its last write has passed"
        )
        return [
            _make_capability(_LOCKS, has_locks, "uploads, renames and deletes of files are rejected"),
            _probe_no_replace(root_fd, name, f"{name}-renamed"),
            _make_capability(_ATTRIBUTES, has_attributes, "every checksum request reads the file"),
            _make_capability(_TIMESTAMPS, status.st_mtime_ns % versions.SECOND_NS > 0, timestamp_consequence),
        ]


def _probe_no_replace(root_fd: int, source: str, target: str) -> Capability:
    if not syscalls.rename_noreplace(root_fd, source, root_fd, target):
        return Capability(_NO_REPLACE, True)
    try:
        os.link(source, target, src_dir_fd=root_fd, dst_dir_fd=root_fd)
    except OSError:
        return Capability(_NO_REPLACE, False, "uploads and renames that must not replace are rejected")
    return Capability(_NO_REPLACE, True, "by link and mkdir, since RENAME_NOREPLACE is unsupported")


def _remove_files(root_fd: int, *names: str) -> None:
    for name in names:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=root_fd)
