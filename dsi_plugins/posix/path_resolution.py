"""Opens paths under an export's root, on the pinned storage, without following symbolic links.

A path without links or ".." cannot leave the root. A path with a link raises `SymbolicLinkError`,
and the caller repeats the call with the resolved path, so no race with a link can leave it either.
"""

import errno
import os
import posixpath
import stat
from functools import lru_cache
from typing import NoReturn

from dsi_plugins.posix import syscalls
from dsi_plugins.posix.mounts import is_within, locate_mount
from dsi_plugins.posix.syscalls import AT_FDCWD, encode_path, make_os_error
from gftpd.dsi import STAGE_PREFIX, Denied, SymbolicLinkError, Unavailable

MAX_LINK_COUNT = 40
READ_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY
SEARCH_DIRECTORY = os.O_PATH | os.O_DIRECTORY
SAFE_OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
"""A name may become a link, a FIFO that would block the thread, or a terminal after its type was checked."""
_READ_FILE = os.O_RDONLY | SAFE_OPEN_FLAGS
# ENOSYS is a kernel before 5.6, and EPERM a seccomp filter that does not know openat2.
_WALK_ERRNOS = (errno.ELOOP, errno.ENOSYS, errno.EPERM, errno.ENAMETOOLONG)


class ExportRoot:
    """Holds no descriptor between calls, so it never prevents an unmount."""

    def __init__(self, path: str, mount_point: str | None, storage_id: str | None) -> None:
        self.path = path
        self.real_path = ""
        """`path` without links or a trailing slash, as of the last verification."""
        self._mount_point = mount_point
        self._storage_id = storage_id
        self._verified_root: tuple[bytes, int, int] | None = None
        self._mount_key: bytes | None = None
        """The mount of the verified root. While it is None, every call opens and verifies the root."""

    def open_path(self, path: str, flags: int) -> int:
        """Open `path` with O_PATH or O_DIRECTORY. Raise `SymbolicLinkError` if a component is a link."""
        if self._mount_key and "/.." not in path:
            fd = syscalls.open_without_links(AT_FDCWD, encode_path(self.real_path + path), flags)
            if fd >= 0:
                if syscalls.get_mount_key(fd) == self._mount_key:
                    return fd
                os.close(fd)
        # The error may be that of the directory under a lost mount, so repeat from a verified root.
        root_fd = self._open_root()
        try:
            return self._open_relative(root_fd, path, flags)
        finally:
            os.close(root_fd)

    def open_parent(self, path: str) -> tuple[int, str]:
        """Return a descriptor of the parent of `path`, and the last component.

        The descriptor is an O_PATH one if the account may not read the directory.
        """
        parent, _, name = path.rpartition("/")
        if name == "..":
            self.raise_link_error(path)
        try:
            try:
                return self.open_path(parent or "/", READ_DIRECTORY), name or "."
            except PermissionError:
                return self.open_path(parent or "/", SEARCH_DIRECTORY), name or "."
        except SymbolicLinkError as error:
            raise SymbolicLinkError(path, posixpath.join(error.resolved_path, name), False) from None

    def open_file_for_reading(self, path: str) -> tuple[int, os.stat_result]:
        """Open the regular file at `path`. Its type is checked first, since opening a device acts on it."""
        if self._mount_key and "/.." not in path:
            host_path = encode_path(self.real_path + path)
            mode, inode, mount_key = syscalls.get_mode_inode_and_mount_key(host_path)
            if stat.S_ISREG(mode) and mount_key == self._mount_key:
                fd = syscalls.open_without_links(AT_FDCWD, host_path, _READ_FILE)
                if fd >= 0:
                    status = stat_regular_file(fd)
                    if status.st_ino == inode:
                        return fd, status
                    os.close(fd)
        return self.open_file(path, os.O_RDONLY)

    def open_file(self, path: str, flags: int) -> tuple[int, os.stat_result]:
        directory_fd, name = self.open_parent(path)
        try:
            self.stat_file(path, directory_fd, name)
            return open_regular_file(directory_fd, name, flags)
        finally:
            os.close(directory_fd)

    def stat_file(self, path: str, directory_fd: int, name: str) -> os.stat_result | None:
        """Return the status of `name`, the last component of `path`, which is a regular file or missing."""
        status = stat_name(directory_fd, name)
        if status:
            if stat.S_ISLNK(status.st_mode):
                self.raise_link_error(path)
            check_regular_file(status)
        return status

    def raise_link_error(self, path: str) -> NoReturn:
        root_fd = self._open_root()
        try:
            raise self._make_link_error(root_fd, path)
        finally:
            os.close(root_fd)

    def get_storage_id(self) -> str:
        """Return the `mount_point` option, or else the path of the root within its file system."""
        if self._mount_point:
            return self._mount_point
        os.close(self._open_root_directory(is_pinned=True))  # also triggers an automount
        return locate_mount(os.path.realpath(self.path)).file_system_path

    def _open_root_directory(self, is_pinned: bool) -> int:
        try:
            return os.open(self.path, SEARCH_DIRECTORY)
        except OSError as error:
            if not is_pinned or error.errno in (errno.EACCES, errno.EMFILE, errno.ENFILE):
                raise
            self._verified_root = self._mount_key = None
            # gfal2 would derive ENOENT from the text of strerror, so give the symbolic name.
            cause = errno.errorcode.get(error.errno or errno.EIO)
            raise Unavailable(
                f"the export's root directory is missing or unreachable ({cause}); "
                "check that its file system is mounted"
            ) from None

    def _open_root(self) -> int:
        root_fd = self._open_root_directory(is_pinned=bool(self._storage_id or self._mount_point))
        try:
            status = os.fstat(root_fd)
            mount_key = syscalls.get_mount_key(root_fd)
            if (mount_key, status.st_dev, status.st_ino) != self._verified_root:
                self._verified_root = self._mount_key = None
                real_path = os.path.realpath(self.path)
                self._verify_storage(real_path, status)
                self.real_path = real_path.rstrip("/")
                self._verified_root = mount_key, status.st_dev, status.st_ino
                # A link in `path` can be repointed while `real_path` stays valid.
                self._mount_key = mount_key if real_path == self.path else None
        except BaseException:
            os.close(root_fd)
            raise
        return root_fd

    def _verify_storage(self, real_path: str, status: os.stat_result) -> None:
        if not (self._mount_point or self._storage_id):
            return
        location = locate_mount(real_path)
        if self._mount_point and location.mount_point != os.path.realpath(self._mount_point):
            raise Unavailable(
                "the export's file system is not mounted: root is not on the mount at mount_point"
            )
        if self._storage_id not in (None, self._mount_point or location.file_system_path):
            raise Unavailable(
                "the export's file system is not mounted: root is on other storage than at its first use "
                "(after a deliberate move, set the mount_point option)"
            )
        current_fd = self._open_root_directory(is_pinned=True)
        try:
            if not os.path.samestat(status, os.fstat(current_fd)):
                raise Unavailable("the export's file system is being mounted or unmounted")
        finally:
            os.close(current_fd)

    def _open_relative(self, root_fd: int, path: str, flags: int) -> int:
        names = _split_path(path)
        if not names and flags & os.O_PATH:
            return os.dup(root_fd)  # looking up "." would need search permission on the root
        if ".." in names:
            raise self._make_link_error(root_fd, path)
        fd = syscalls.open_without_links(root_fd, encode_path("/".join(names) or "."), flags)
        if fd >= 0:
            return fd
        if -fd not in _WALK_ERRNOS:
            raise make_os_error(-fd)
        for _ in range(MAX_LINK_COUNT):
            if -fd != errno.ELOOP and (walked_fd := _open_by_components(root_fd, names, flags)) is not None:
                return walked_fd
            error = self._make_link_error(root_fd, path)
            if error.resolved_path != path:
                raise error
            fd = 0  # the link has just been removed
        raise make_os_error(errno.ELOOP)

    def _make_link_error(self, root_fd: int, path: str) -> SymbolicLinkError:
        parent, name = posixpath.split(path)
        resolved_parent = self._resolve_links(root_fd, parent)
        if resolved_parent != parent and name != "..":
            return SymbolicLinkError(path, posixpath.join(resolved_parent, name), False)
        resolved_path = self._resolve_links(root_fd, path)
        return SymbolicLinkError(path, resolved_path, resolved_path != path and name != "..")

    def _resolve_links(self, root_fd: int, path: str) -> str:
        """Return `path` with every link replaced. Missing components are kept, for the next call to find."""
        pending, resolved = _split_path(path)[::-1], list[str]()
        link_count = 0
        while pending:
            name = pending.pop()
            if name == "..":
                if not resolved:
                    raise Denied("a link leads outside the export")
                os.stat("/".join([*resolved, "."]), dir_fd=root_fd)  # only a directory has a parent entry
                resolved.pop()
                continue
            try:
                target = os.readlink("/".join([*resolved, name]), dir_fd=root_fd)
            except OSError:
                resolved.append(name)
                continue
            link_count += 1
            if link_count > MAX_LINK_COUNT:
                raise make_os_error(errno.ELOOP)
            if target.startswith("/"):
                target, resolved = self._strip_root(target), []
            if f"/{STAGE_PREFIX}" in f"/{target.lower()}":
                raise Denied("a link leads to a reserved name")
            pending += reversed(_split_path(target))
        return "/" + "/".join(resolved)

    def _strip_root(self, target: str) -> str:
        for root in (self.path, self.real_path):
            if is_within(target, root):
                return target[len(root.rstrip("/")) :]
        raise Denied("a link leads outside the export")


get_export_root = lru_cache(maxsize=1024)(ExportRoot)
"""Returns the process's one `ExportRoot` for these arguments, so that sessions share its verification."""


def stat_name(directory_fd: int, name: str) -> os.stat_result | None:
    try:
        return os.stat(name, dir_fd=directory_fd, follow_symlinks=False)
    except FileNotFoundError:
        return None


def is_name_of(directory_fd: int, name: str, status: os.stat_result) -> bool:
    """Return whether `name` leads to the open inode that `status` describes."""
    current = stat_name(directory_fd, name)
    return current is not None and current.st_ino == status.st_ino and current.st_dev == status.st_dev


def check_regular_file(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise make_os_error(errno.EISDIR) if stat.S_ISDIR(status.st_mode) else Denied("not a regular file")


def stat_regular_file(fd: int) -> os.stat_result:
    """Return the status of `fd`. Close it and raise if it is not a regular file."""
    try:
        status = os.fstat(fd)
        check_regular_file(status)
    except BaseException:
        os.close(fd)
        raise
    return status


def open_regular_file(directory_fd: int, name: str, flags: int) -> tuple[int, os.stat_result]:
    """Open `name`. Raise BlockingIOError while the kernel breaks another process's lease on it."""
    fd = os.open(name, flags | SAFE_OPEN_FLAGS, 0o666, dir_fd=directory_fd)
    return fd, stat_regular_file(fd)


def _split_path(path: str) -> list[str]:
    return [name for name in path.split("/") if name and name != "."]


def _open_by_components(root_fd: int, names: list[str], flags: int) -> int | None:
    """Open a path with one `openat` per component. Return None if a component is a link."""
    fd = os.dup(root_fd)
    try:
        for name in names:
            parent_fd, fd = fd, os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=fd)
            os.close(parent_fd)
            if stat.S_ISLNK(os.fstat(fd).st_mode):
                return None
        return os.open(".", flags, dir_fd=fd) if flags & os.O_DIRECTORY else os.dup(fd)
    finally:
        os.close(fd)
