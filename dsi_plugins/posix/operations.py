"""Every operation whose result depends on a path or on the caller's account.

That includes extended attributes: the kernel checks the caller's permission even on an open file.
No method follows a symbolic link or waits for a file's lock or lease. It raises `SymbolicLinkError`
or BlockingIOError before any change, and the plugin repeats the call.
"""

import errno
import grp
import os
import posixpath
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace as replace_fields

from dsi_plugins.posix import directories, listing, locks, probe, publishing, small_files, staging, versions
from dsi_plugins.posix.path_resolution import (
    MAX_LINK_COUNT,
    READ_DIRECTORY,
    get_export_root,
    open_regular_file,
    stat_name,
)
from dsi_plugins.posix.syscalls import make_os_error
from gftpd.dsi import (
    Agent,
    Capability,
    Command,
    Delete,
    Descriptor,
    DiscardStage,
    Entry,
    EntryBatch,
    Failure,
    FileContent,
    GetSpace,
    Invalid,
    MakeDirectory,
    MakeLink,
    RemoveDirectory,
    Rename,
    SetGroup,
    SetMode,
    SetTime,
    SmallUpload,
    Space,
    StagingState,
    StoredFile,
    SymbolicLinkError,
    Truncate,
    Unavailable,
)

_INVALID_GID = 2**32 - 1


class PosixOperations(Agent):
    def __init__(self, root: str, mount_point: str | None, storage_id: str | None) -> None:
        self._root = get_export_root(root, mount_point, storage_id)

    def probe_file_system(self, writable: bool) -> list[Capability]:
        return probe.probe_file_system(self._root, writable)

    def check_writable(self) -> None:
        probe.check_writable(self._root)

    def stat_path(self, path: str) -> Entry:
        fd = self._root.open_path(path, os.O_PATH)
        try:
            return versions.make_entry(path.rpartition("/")[2], f"/proc/self/fd/{fd}", os.fstat(fd))
        finally:
            os.close(fd)

    def stat_link_target(self, path: str) -> Entry:
        """As `stat_path`, but follow links, and set `Entry.link` if `path` is one."""
        resolved_path, is_link = path, False
        for _ in range(MAX_LINK_COUNT):
            try:
                entry = self.stat_path(resolved_path)
            except SymbolicLinkError as error:
                resolved_path, is_link = error.resolved_path, is_link or error.is_link
                continue
            if is_link:
                return replace_fields(entry, name=path.rpartition("/")[2], link=resolved_path)
            return entry
        raise make_os_error(errno.ELOOP)

    def list_directory(self, path: str, unused_fields: frozenset[str]) -> Iterator[EntryBatch]:
        directory_fd = self._root.open_path(path, READ_DIRECTORY)
        try:
            yield from listing.read_batches(
                directory_fd, unused_fields, partial(self._find_link_target, path)
            )
        finally:
            os.close(directory_fd)

    def scan_directory(self, path: str) -> Iterator[tuple[str, int | None]]:
        directory_fd = self._root.open_path(path, READ_DIRECTORY)
        try:
            with os.scandir(directory_fd) as children:
                for child in children:
                    if child.is_file(follow_symlinks=False):
                        try:
                            size = child.stat(follow_symlinks=False).st_size
                        except FileNotFoundError:
                            continue
                        yield child.name, size
                    elif child.is_dir(follow_symlinks=False):
                        yield child.name, None
                    elif (entry := self._find_link_target(path, child.name)) and not entry.is_dir:
                        yield child.name, 0
        finally:
            os.close(directory_fd)

    def list_special_names(self, path: str) -> list[str]:
        directory_fd = self._root.open_path(path, READ_DIRECTORY)
        try:
            with os.scandir(directory_fd) as children:
                return [child.name for child in children if directories.is_special_entry(child)]
        finally:
            os.close(directory_fd)

    def open_source(self, path: str) -> tuple[Descriptor, int, str, float, float, int]:
        """Open `path` for reading. Return the descriptor, size, version, mtime, ctime and link count."""
        fd, status = self._root.open_file_for_reading(path)
        try:
            if remaining_seconds := versions.get_remaining_tick_seconds(status):
                time.sleep(remaining_seconds)  # after this, every write changes the version
            version = versions.get_version(fd, status)
        except BaseException:
            os.close(fd)
            raise
        return Descriptor(fd), status.st_size, version, status.st_mtime, status.st_ctime, status.st_nlink

    def has_version(self, fd: Descriptor, version: str, ctime: float, link_count: int) -> bool:
        """Return whether the file still has the `version`, `ctime` and `link_count` from `open_source`."""
        status = os.fstat(fd)
        if versions.get_version(fd, status) != version:
            return False
        # With whole seconds and no generation, only the ctime shows a write whose mtime was set back.
        if status.st_ctime == ctime or status.st_ctime % 1 or status.st_nlink != link_count:
            return True
        return versions.has_extended_attributes(fd)

    def read_checksum(self, fd: Descriptor, version: str) -> str | None:
        return versions.read_checksum(fd, version)

    def store_checksum(self, fd: Descriptor, version: str, adler32: str) -> None:
        if versions.get_version(fd, os.fstat(fd)) == version:
            versions.store_checksum(fd, version, adler32)

    def read_small_files(
        self, paths: Sequence[str], max_bytes: int, byte_range: tuple[int, int] | None
    ) -> list[FileContent]:
        return small_files.read_files(self._root, paths, max_bytes, byte_range)

    def store_small_files(
        self, uploads: Sequence[SmallUpload], replace: bool, check_cancelled: Callable[[], None]
    ) -> list[StoredFile]:
        return small_files.store_files(self._root, uploads, replace, check_cancelled)

    def open_patch(self, path: str, exclusive: bool) -> Descriptor:
        directory_fd, name = self._root.open_parent(path)
        try:
            is_new = self._root.stat_file(path, directory_fd, name) is None
            fd, _ = open_regular_file(directory_fd, name, os.O_WRONLY | os.O_CREAT)
            try:
                if exclusive and not locks.try_lock(fd, locks.APPEND_LOCK):
                    raise Unavailable("another client is appending to this file")
                if is_new:
                    directories.sync_directory(directory_fd, fd)
                versions.remove_checksum(fd)
            except BaseException:
                os.close(fd)
                raise
            return Descriptor(fd)
        finally:
            os.close(directory_fd)

    def renew_version(self, fd: Descriptor) -> int:
        """Give a file that was written in place a new version. Return its link count."""
        if not locks.try_lock(fd, locks.VERSION_LOCK):
            raise locks.make_retry_error()
        try:
            versions.reassign_version(fd)
            return os.fstat(fd).st_nlink
        finally:
            locks.release_lock(fd, locks.VERSION_LOCK)

    def open_staging_file(
        self, path: str, stage: str, token: str | None, is_secondary_stripe: bool
    ) -> tuple[Descriptor, Descriptor, str, str | None, bool]:
        """Return descriptors of the directory and the staging file, and the fields of `LockingSink`."""
        directory_fd, name = self._root.open_parent(path)
        try:
            status = self._root.stat_file(path, directory_fd, name)
            base_version = publishing.get_name_version(directory_fd, name, status)
            has_replaced = False
            if token is not None:
                fd, stage = staging.reopen_staging_file(directory_fd, token, is_secondary_stripe)
            elif status is None:
                fd, stage, has_replaced = staging.create_staging_file(directory_fd, stage, 0o666)
            else:
                fd, stage, has_replaced = publishing.create_replacement(
                    directory_fd, name, stage, staging.create_staging_file
                )
        except BaseException:
            os.close(directory_fd)
            raise
        return Descriptor(directory_fd), Descriptor(fd), stage, base_version, has_replaced

    def assign_token(self, fd: Descriptor, stage: str) -> str:
        return staging.assign_token(fd, stage)

    def sync_staging_name(self, directory_fd: Descriptor, fd: Descriptor, stage: str) -> None:
        staging.sync_index(directory_fd, stage)
        directories.sync_directory(directory_fd, fd)

    def _flush_staging_file(self, fd: Descriptor, size: int, adler32: str | None, has_token: bool) -> str:
        """Give the staging file its final size, version and checksum, and flush it. Return the version."""
        atime_ns = os.fstat(fd).st_atime_ns if has_token else None  # it may be the token's id
        status, version = versions.assign_version(fd, atime_ns)
        if status.st_size > size:  # an earlier attempt wrote further than it recorded
            os.ftruncate(fd, size)
            status, version = versions.assign_version(fd, atime_ns)
        if status.st_size != size:
            raise Failure(f"the staging file has {status.st_size} bytes, but {size} were written to it")
        if adler32:
            versions.store_checksum(fd, version, adler32)
        os.fsync(fd)
        return version

    def rename_staging_file(
        self,
        directory_fd: Descriptor,
        fd: Descriptor,
        stage: str,
        path: str,
        version: str,
        replace: bool,
        expected_version: str | None,
        has_token: bool,
    ) -> int:
        """Rename the flushed staging file, which has `version`, to `path`, and flush the directory.

        Return the size of the file that it has replaced, or 0.
        """
        publishing.verify_staging_file(self._root, directory_fd, fd, stage, path, version)
        name = path.rpartition("/")[2]
        replaced_size = publishing.rename_into_place(directory_fd, fd, stage, name, replace, expected_version)
        if has_token:
            staging.remove_token(fd)
        directories.sync_directory(directory_fd, fd)
        if "~" in stage:
            with suppress(OSError):  # the file is published, and the next upload removes the index
                staging.remove_unused_index(directory_fd, stage)
        return replaced_size

    def publish_staging_file(
        self,
        directory_fd: Descriptor,
        fd: Descriptor,
        stage: str,
        path: str,
        size: int,
        adler32: str | None,
        replace: bool,
        expected_version: str | None,
        has_token: bool,
        check_cancelled: Callable[[], None],
    ) -> tuple[str, int | None]:
        """Flush the staging file and rename it, in one call to a helper process.

        Return its version, and the result of `rename_staging_file` or None if `path` is locked.
        """
        version = self._flush_staging_file(fd, size, adler32, has_token)
        check_cancelled()
        try:
            return version, self.rename_staging_file(
                directory_fd, fd, stage, path, version, replace, expected_version, has_token
            )
        except BlockingIOError:
            return version, None

    def remove_staging_file(self, directory_fd: Descriptor, fd: Descriptor, stage: str) -> None:
        staging.remove_staging_file(directory_fd, fd, stage)

    def get_staging_state(self, path: str, stage: str, token: str | None) -> StagingState:
        try:
            directory_fd = self._open_staging_directory(path)
        except (FileNotFoundError, NotADirectoryError):
            return StagingState.ABSENT
        try:
            return staging.get_staging_state(directory_fd, stage, token)
        finally:
            os.close(directory_fd)

    def try_delete_file(self, path: str, stage: str) -> int | None:
        try:
            directory_fd, name = self._root.open_parent(path)
        except OSError:
            return None
        try:
            if staging.has_staging_file(directory_fd, stage):
                return None
            return self._unlink_name(directory_fd, name, path, None)
        except BlockingIOError:
            return None
        finally:
            os.close(directory_fd)

    def run_command(
        self, command: Command, expected_version: str | None, expected_target_version: str | None
    ) -> Space | None:
        match command:
            case Delete():
                return _describe_freed_bytes(self._delete_file(command.path, expected_version))
            case DiscardStage():
                self._discard_staging_files(command.path, command.stage, command.token)
            case Rename() | MakeDirectory() | RemoveDirectory() | MakeLink():
                return _describe_freed_bytes(
                    self._change_directory(command, expected_version, expected_target_version)
                )
            case SetMode() | SetGroup() | SetTime():
                self._change_inode(command, expected_version)
            case Truncate(path, size):
                return Space.from_freed_bytes(self._truncate_file(path, size) - size)
            case GetSpace(path):
                fd = self._root.open_path(path, os.O_PATH)
                try:
                    usage = os.statvfs(fd)
                finally:
                    os.close(fd)
                return Space(
                    (usage.f_blocks - usage.f_bfree) * usage.f_frsize, usage.f_bavail * usage.f_frsize
                )
        return None

    def _find_link_target(self, directory: str, name: str) -> Entry | None:
        """Return None if the link is dangling, loops, or leads to something that is not served."""
        try:
            return self.stat_link_target(posixpath.join(directory, name))
        except Unavailable:
            raise
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.EIO, errno.ENOMEM):
                raise
            return None

    def _discard_staging_files(self, path: str, stage: str, token: str | None) -> None:
        if path.rpartition("/")[2] == stage:
            token = stage  # selects this file without the files that have a suffix
        try:
            directory_fd = self._open_staging_directory(path)
            try:
                staging.discard_staging_files(directory_fd, stage, token)
            finally:
                os.close(directory_fd)
        except (FileNotFoundError, NotADirectoryError):
            pass

    def _delete_file(self, path: str, expected_version: str | None) -> int:
        directory_fd, name = self._open_parent_of_version(path, expected_version)
        try:
            return self._unlink_name(directory_fd, name, path, expected_version)
        finally:
            os.close(directory_fd)

    def _unlink_name(self, directory_fd: int, name: str, path: str, expected_version: str | None) -> int:
        """Remove `name`, the last component of `path`, durably. Return its size if it was a regular file."""
        name_locks = locks.NameLocks()
        try:
            status = self._lock_version(name_locks, directory_fd, name, path, expected_version)
            if not status:  # a new name takes no lock, so a file may have appeared since
                raise make_os_error(errno.ENOENT)
            publishing.check_inode_is_reusable(status)
            os.unlink(name, dir_fd=directory_fd)
        finally:
            name_locks.release()
        directories.sync_directory(directory_fd)
        return publishing.get_file_size(status)

    def _open_staging_directory(self, path: str) -> int:
        """Open the directory in which an upload to `path` has its staging files."""
        directory_fd, name = self._root.open_parent(path)
        try:
            status = stat_name(directory_fd, name)
            if status and stat.S_ISLNK(status.st_mode):
                self._root.raise_link_error(path)
        except BaseException:
            os.close(directory_fd)
            raise
        return directory_fd

    def _change_directory(
        self,
        command: Rename | MakeDirectory | RemoveDirectory | MakeLink,
        expected_version: str | None,
        expected_target_version: str | None,
    ) -> int:
        """Run `command`, and return the size of the file that it has replaced, or 0."""
        directory_fd, name = self._open_parent_of_version(command.path, expected_version)
        freed_bytes = 0
        try:
            match command:
                case Rename():
                    freed_bytes = self._rename_path(
                        directory_fd, name, command, expected_version, expected_target_version
                    )
                case MakeDirectory():
                    os.mkdir(name, dir_fd=directory_fd)
                case RemoveDirectory():
                    directories.remove_directory(directory_fd, name)
                case MakeLink(target=target):
                    # The target is absolute, so that moving the link cannot change what it leads to.
                    os.symlink(self._root.path.rstrip("/") + target, name, dir_fd=directory_fd)
            directories.sync_directory(directory_fd)
        finally:
            os.close(directory_fd)
        return freed_bytes

    def _open_parent_of_version(self, path: str, expected_version: str | None) -> tuple[int, str]:
        try:
            return self._root.open_parent(path)
        except (FileNotFoundError, NotADirectoryError):
            publishing.check_version(None, expected_version)
            raise

    def _lock_version(
        self,
        name_locks: locks.NameLocks,
        directory_fd: int,
        name: str,
        path: str,
        expected_version: str | None,
    ) -> os.stat_result | None:
        """Lock `name`, check that it has `expected_version`, and return its status."""
        status = name_locks.lock_name(directory_fd, name)
        if expected_version is not None:
            if status and stat.S_ISLNK(status.st_mode):
                entry = self._find_link_target(posixpath.dirname(path), name)
                publishing.check_version(entry.version if entry else None, expected_version)
            else:
                publishing.check_version(
                    publishing.get_name_version(directory_fd, name, status), expected_version
                )
        return status

    def _rename_path(
        self,
        source_directory_fd: int,
        source: str,
        command: Rename,
        expected_version: str | None,
        expected_target_version: str | None,
    ) -> int:
        opened_fd, target = self._open_parent_of_version(command.target, expected_target_version)
        try:
            is_same_directory = os.path.samestat(os.fstat(opened_fd), os.fstat(source_directory_fd))
            target_directory_fd = source_directory_fd if is_same_directory else opened_fd
            name_locks = locks.NameLocks()
            try:
                status = self._lock_version(
                    name_locks, source_directory_fd, source, command.path, expected_version
                )
                if not status:
                    raise make_os_error(errno.ENOENT)
                target_status = self._lock_version(
                    name_locks, target_directory_fd, target, command.target, expected_target_version
                )
                publishing.rename_locked(
                    source_directory_fd, source, target_directory_fd, target, target_status, command.replace
                )
            finally:
                name_locks.release()
            if not is_same_directory:
                directories.sync_directory(target_directory_fd)
        finally:
            os.close(opened_fd)
        return (
            0
            if target_status and os.path.samestat(status, target_status)
            else publishing.get_file_size(target_status)
        )

    def _change_inode(self, command: SetMode | SetGroup | SetTime, expected_version: str | None) -> None:
        # A descriptor cannot be redirected by a link, and O_PATH needs no permission on the file.
        fd = self._root.open_path(command.path, os.O_PATH)
        try:
            proc_path = f"/proc/self/fd/{fd}"
            entry = versions.make_entry("", proc_path, os.fstat(fd))  # rejects special files
            publishing.check_version(entry.version, expected_version)
            match command:
                case SetMode(mode=mode):
                    os.chmod(proc_path, mode)
                case SetGroup(group=group):
                    os.chown(proc_path, -1, _find_gid(group))
                case SetTime(mtime=mtime):
                    versions.set_mtime(proc_path, mtime)
        finally:
            os.close(fd)

    def _truncate_file(self, path: str, size: int) -> int:
        """Set the size of the file, and return its previous size."""
        fd, _ = self._root.open_file(path, os.O_WRONLY)
        try:
            if not (locks.try_lock(fd, locks.VERSION_LOCK) and (status := os.fstat(fd)).st_nlink):
                raise locks.make_retry_error()
            versions.remove_checksum(fd)
            os.ftruncate(fd, size)
            versions.reassign_version(fd)
            locks.release_lock(fd, locks.VERSION_LOCK)
            os.fsync(fd)
        finally:
            os.close(fd)
        return status.st_size


def _describe_freed_bytes(byte_count: int) -> Space | None:
    return Space.from_freed_bytes(byte_count) if byte_count else None


def _find_gid(group: str) -> int:
    if group.isdecimal() and len(group) <= 10 and int(group) < _INVALID_GID:
        return int(group)
    try:
        return grp.getgrnam(group).gr_gid
    except KeyError:
        raise Invalid("unknown group") from None
