"""The changes to files in the disk buffer. Any process may make them, and may be killed at any step.

Eviction and recall each rename a complete new inode over the old one, under the `posix` plugin's name
lock. An open download therefore keeps its data, and no crash leaves a partial file.

A tape copy is removed only on proof that its file is gone. Whoever may unlink a file first gives it a
hard link in the state directory. An inode with several links is never replaced, so if that link is the
last one, the file was deleted or overwritten. The link's name ends with its inode number, because a
copy of it in a restored backup proves nothing.
"""

import errno
import hashlib
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from msgspec.structs import replace as replace_fields

from dsi_plugins.hsm import records
from dsi_plugins.hsm.job_queue import Job, JobQueue
from dsi_plugins.hsm.options import HsmOptions
from dsi_plugins.hsm.records import ArchiveRecord, FileState
from dsi_plugins.hsm.state_directory import StateDirectory
from dsi_plugins.posix import directories, locks, versions
from dsi_plugins.posix.access_control import copy_access_control
from dsi_plugins.posix.path_resolution import MAX_LINK_COUNT, check_regular_file
from dsi_plugins.posix.syscalls import make_os_error
from gftpd.dsi import Locality, SymbolicLinkError, get_cancellation

LEADER_LOCK_NUMBER = 0
_FIRST_INODE_LOCK_NUMBER = 1
_FIRST_LINK_LOCK_NUMBER = 1 << 56
_SCAN_REQUEST_NAME = "scan"


class LockedFile(FileState):
    """A regular file whose name is locked."""

    def __init__(self, directory_fd: int, name: str, fd: int) -> None:
        super().__init__(fd, os.fstat(fd))
        self.directory_fd, self.name, self.fd = directory_fd, name, fd

    @property
    def is_replaceable(self) -> bool:
        return self.status.st_nlink == 1


class DiskBuffer:
    def __init__(self, options: HsmOptions) -> None:
        self.options = options
        self.state = StateDirectory(options.root, options.mount_point)
        self.archive_queue = JobQueue(self.state, "archive")
        """Keyed by a hash of the path. It only saves the wait for a scan, which finds the same files."""
        self.recall_queue = JobQueue(self.state, "recall")
        """Keyed by archive id, as are the next two. The core's next `recall_files` restores a lost job."""
        self.failed_recalls = JobQueue(self.state, "failed")
        self.remove_queue = JobQueue(self.state, "remove")

    def get_file_state(self, path: str) -> FileState:
        fd, status = self.state.root.open_file_for_reading(path)
        try:
            return FileState(fd, status)
        finally:
            os.close(fd)

    def resolve_links(self, path: str) -> str:
        """Return the path without symbolic links of the existing file or directory `path`."""
        for _ in range(MAX_LINK_COUNT):
            try:
                os.close(self.state.root.open_path(path, os.O_PATH))
            except SymbolicLinkError as error:
                path = error.resolved_path
            else:
                return path
        raise make_os_error(errno.ELOOP)

    @contextmanager
    def lock_file(self, path: str) -> Iterator[LockedFile]:
        """Lock the regular file `path` against publishing, deletion, renaming, eviction and recall."""
        with self._lock_name(path) as (directory_fd, name, fd):
            yield LockedFile(directory_fd, name, fd)

    @contextmanager
    def _lock_name(self, path: str) -> Iterator[tuple[int, str, int]]:
        """Yield a descriptor of the directory, the name, and a descriptor of the regular file `path`."""
        root, delay = self.state.root, locks.RetryDelay()
        directory_fd, name = root.open_parent(path)
        try:
            root.stat_file(path, directory_fd, name)  # raises for a symbolic link
            while True:
                name_locks = locks.NameLocks()
                try:
                    try:
                        status = name_locks.lock_name(directory_fd, name)
                    except BlockingIOError as error:
                        retry_error = error
                    else:
                        yield directory_fd, name, _get_locked_fd(name_locks, status)
                        return
                finally:
                    name_locks.release()
                get_cancellation().raise_if_cancelled()
                delay.wait(retry_error)
        finally:
            os.close(directory_fd)

    @contextmanager
    def create_link(self, directory_fd: int, name: str) -> Iterator[str]:
        """Yield the host path of a new hard link to the locked `name`. Then detect if the file is gone."""
        lock_number = _FIRST_LINK_LOCK_NUMBER + secrets.randbits(56)
        inode = os.stat(name, dir_fd=directory_fd, follow_symlinks=False).st_ino
        link_path = self.state.get_path(f"links/{lock_number}-{inode}")
        lock_fd = self.state.wait_for_lock(lock_number)
        try:
            os.link(name, link_path, src_dir_fd=directory_fd, follow_symlinks=False)
            try:
                yield link_path
            finally:
                with suppress(OSError):  # `remove_abandoned_links` repeats it
                    self._remove_link(link_path)
        finally:
            os.close(lock_fd)

    @contextmanager
    def track_file(self, path: str) -> Iterator[None]:
        """Prevent the eviction and recall of the file `path`, if there is one, and detect its removal."""
        with ExitStack() as stack:
            try:
                with self._lock_name(self.resolve_links(path)) as (directory_fd, name, _):
                    stack.enter_context(self.create_link(directory_fd, name))
            except OSError as error:
                if error.errno not in (*records.MISSING_FILE_ERRNOS, errno.EACCES):
                    raise
            yield

    def remove_abandoned_links(self) -> None:
        """Finish `create_link` for processes that were killed."""
        for name in os.listdir(self.state.get_path("links")):
            lock_number = name.partition("-")[0]
            if lock_number.isdecimal() and (lock_fd := self.state.try_lock(int(lock_number))) is not None:
                try:
                    with suppress(FileNotFoundError):
                        self._remove_link(self.state.get_path(f"links/{name}"))
                finally:
                    os.close(lock_fd)

    def evict_file(self, file: LockedFile) -> bool:
        """Replace `file` by a stub, if its version is archived and it is not pinned. Return True if so."""
        if (
            file.locality is not Locality.DISK_AND_TAPE
            or not file.is_replaceable
            or records.is_pinned(file.fd)
        ):
            return False
        assert file.record
        stub_path = self.state.make_work_path("stub")
        stub_fd = os.open(stub_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            os.ftruncate(stub_fd, file.status.st_size)
            self.replace_inode(file, stub_path, stub_fd, replace_fields(file.record, is_offline=True))
        except BaseException:
            with suppress(OSError):
                os.unlink(stub_path)
            raise
        finally:
            os.close(stub_fd)
        return True

    def replace_inode(self, file: LockedFile, work_path: str, work_fd: int, record: ArchiveRecord) -> None:
        """Give the file at `work_path` the metadata of `file` and `record`, and rename it over `file`."""
        assert file.is_replaceable
        records.copy_attributes(file.fd, work_fd)
        records.write_record(work_fd, replace_fields(record, version=file.version))
        copy_access_control(file.fd, file.status, work_fd)
        os.utime(work_fd, ns=(time.time_ns(), file.status.st_mtime_ns))
        versions.store_checksum(work_fd, versions.get_version(work_fd, os.fstat(work_fd)), record.adler32)
        os.fsync(work_fd)
        # A removed link that a power failure brought back would be the old inode's last one.
        self.state.sync_directory("links")
        os.rename(work_path, file.name, dst_dir_fd=file.directory_fd)
        directories.sync_directory(file.directory_fd, work_fd)

    def find_posix_version(self, path: str, version: str | None) -> str | None:
        """Return the `posix` version of `path` if that file has `version`, and otherwise `version`."""
        if version is not None:
            with suppress(OSError):
                file = self.get_file_state(self.resolve_links(path))
                if file.version == version:
                    return file.posix_version
        return version

    def queue_if_unarchived(self, path: str) -> None:
        """Queue the file `path` unless it is archived. For a directory, request a scan."""
        try:
            path = self.resolve_links(path)
            if self.get_file_state(path).locality is Locality.DISK:
                self.request_archive(path)
        except IsADirectoryError:
            self._request_scan()
        except OSError:
            return  # a concurrent command has removed it

    def request_archive(self, path: str) -> None:
        """Queue `path` for archiving. It never fails, since the next scan also finds the file."""
        encoded_path = os.fsencode(path)
        with suppress(OSError):
            job = Job(hashlib.sha256(encoded_path).hexdigest()[:32], encoded_path)
            self.archive_queue.add_job(job, self.options.archive_delay)

    def take_scan_request(self) -> bool:
        try:
            os.unlink(self.state.get_path(_SCAN_REQUEST_NAME))
        except FileNotFoundError:
            return False
        return True

    def _request_scan(self) -> None:
        with suppress(OSError):
            os.close(os.open(self.state.get_path(_SCAN_REQUEST_NAME), os.O_WRONLY | os.O_CREAT, 0o600))

    def _remove_link(self, link_path: str) -> None:
        """Remove the link. If it is the file's last one, first queue the removal of the tape copy."""
        # Without this lock, the holders of the last two links could each leave the removal to the other.
        lock_fd = self.state.wait_for_lock(_FIRST_INODE_LOCK_NUMBER + os.stat(link_path).st_ino % (1 << 48))
        try:
            record, status = None, os.stat(link_path)
            if status.st_nlink == 1 and link_path.endswith(f"-{status.st_ino}"):
                with suppress(records.DamagedRecordError):  # its tape copy is unknown, and is kept
                    record = records.read_record(link_path)
            if record:
                self.remove_queue.add_job(Job(record.id, location=record.location), is_durable=True)
            os.unlink(link_path)
        finally:
            os.close(lock_fd)


def _get_locked_fd(name_locks: locks.NameLocks, status: os.stat_result | None) -> int:
    if status is None:
        raise make_os_error(errno.ENOENT)
    check_regular_file(status)
    try:
        return name_locks.get_file_fd(status)
    except KeyError:  # the account may not open the file
        raise make_os_error(errno.EACCES) from None
