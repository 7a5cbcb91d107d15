"""Open files: a published one that is read or patched, and a staging file.

What needs only a descriptor is done here, in the node. The rest goes to `PosixOperations`.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress

from dsi_plugins.posix import locks, versions
from dsi_plugins.posix.operations import PosixOperations
from dsi_plugins.posix.write_limiter import WriteLimiter
from gftpd.dsi import Bytes, Changed, Descriptor, DiscardStage, LockingSink, Order, Patch, Source, Upload

_READ_BYTES = 256 << 10  # stays in the CPU cache on its way to a socket or a checksum
_MAX_UNLIMITED_WRITE_BYTES = 64 << 10
_CLOSED = Descriptor(-1)


class FileSource(Source):
    fileno: Descriptor

    def __init__(self, path: str, operations: PosixOperations) -> None:
        self._operations = operations
        self.fileno, self.size, self.version, self.mtime, self._ctime, self._link_count = (
            operations.open_source(path)
        )

    def read(self, offset: int, length: int) -> Iterator[bytes]:
        end = offset + length
        while offset < end:
            data = os.pread(self.fileno, min(end - offset, _READ_BYTES), offset)
            if not data:
                raise Changed("the file shrank while it was being read")
            offset += len(data)
            yield data

    def verify(self) -> None:
        status = os.fstat(self.fileno)
        if status.st_mtime_ns % 1000:
            is_unchanged = versions.format_version(status) == self.version
        else:
            is_unchanged = self._operations.has_version(
                self.fileno, self.version, self._ctime, self._link_count
            )
        if not is_unchanged:
            raise Changed("the file changed while it was being read")

    def checksum(self, algorithm: str) -> str | None:
        if algorithm != "adler32":
            return None
        # The node's own account can read the attribute of most files, which saves a call to a helper.
        adler32 = versions.read_checksum(self.fileno, self.version)
        return adler32 or self._operations.read_checksum(self.fileno, self.version)

    def remember(self, algorithm: str, value: str) -> None:
        if algorithm == "adler32":
            self._operations.store_checksum(self.fileno, self.version, value)

    def close(self) -> None:
        os.close(self.fileno)


class ScrubSource(FileSource):
    """Reads from the disk instead of the page cache, and reports the checksum of an earlier version too.

    gftpd removes the checksum before it writes in place, so only another program's write leaves one behind.
    """

    def __init__(self, path: str, operations: PosixOperations) -> None:
        super().__init__(path, operations)
        self._evict_cached_pages()

    def checksum(self, algorithm: str) -> str | None:
        return versions.read_checksum(self.fileno, None) if algorithm == "adler32" else None

    def close(self) -> None:
        self._evict_cached_pages()
        super().close()

    def _evict_cached_pages(self) -> None:
        with suppress(OSError):
            os.posix_fadvise(self.fileno, 0, 0, os.POSIX_FADV_DONTNEED)


class StagedFile(LockingSink):
    """A hidden file beside its destination, so that it has that directory's file system, group and quota."""

    order = Order.ANY
    _is_name_durable = False
    _is_suspended = False

    def __init__(self, path: str, operations: PosixOperations, upload: Upload, limiter: WriteLimiter) -> None:
        self._operations, self._limiter = operations, limiter
        self._path = path
        self._token = upload.token
        self._token_lock = threading.Lock()
        self._is_secondary_stripe = upload.is_secondary_stripe
        self._directory_fd, self._fd, self.stage, self.base_version, self.has_replaced_staging_file = (
            operations.open_staging_file(path, upload.stage, upload.token, upload.is_secondary_stripe)
        )

    @property
    def token(self) -> str | None:  # type: ignore[override]
        """None only if the sink was closed before a token could be assigned."""
        return self._assign_token()

    def write(self, offset: int, data: Bytes) -> None:
        if len(data) <= _MAX_UNLIMITED_WRITE_BYTES:
            _write_all(self._fd, offset, data)
            return
        with self._limiter:
            _write_all(self._fd, offset, data)

    def sync(self) -> None:
        if self._is_name_durable:
            os.fdatasync(self._fd)
            return
        self._assign_token()
        os.fsync(self._fd)  # fdatasync would omit the token's id
        self._operations.sync_staging_name(self._directory_fd, self._fd, self.stage)
        self._is_name_durable = True

    def publish(
        self,
        size: int,
        adler32: str | None,
        replace: bool,
        expected_version: str | None,
        check_cancelled: Callable[[], None],
    ) -> str:
        operations, directory_fd, fd = self._operations, self._directory_fd, self._fd
        stage, path, has_token = self.stage, self._path, self._token is not None
        version, replaced_size = operations.publish_staging_file(
            directory_fd,
            fd,
            stage,
            path,
            size,
            adler32,
            replace,
            expected_version,
            has_token,
            check_cancelled,
        )
        delay = None
        while replaced_size is None:
            check_cancelled()
            try:
                replaced_size = operations.rename_staging_file(
                    directory_fd, fd, stage, path, version, replace, expected_version, has_token
                )
            except BlockingIOError as error:
                delay = delay or locks.RetryDelay()
                delay.wait(error)
        self.replaced_size = replaced_size
        self._directory_fd = self._fd = _CLOSED
        os.close(directory_fd)
        os.close(fd)
        return version

    def abort(self) -> None:
        if self._is_secondary_stripe:
            self._close()
        elif self._fd != _CLOSED:
            try:
                self._operations.remove_staging_file(self._directory_fd, self._fd, self.stage)
            finally:
                self._close()
        elif self._is_suspended and self._token:
            self._operations.run_command(DiscardStage(self._path, self.stage, self._token), None, None)

    def suspend(self) -> None:
        if self._fd != _CLOSED:
            self._is_suspended = True
            with suppress(OSError):
                self._assign_token()
            self._close()

    def _assign_token(self) -> str | None:
        with self._token_lock:
            if self._token is None and self._fd != _CLOSED:
                self._token = self._operations.assign_token(self._fd, self.stage)
            return self._token

    def _close(self) -> None:
        with self._token_lock:
            directory_fd, fd = self._directory_fd, self._fd
            self._directory_fd = self._fd = _CLOSED
        if fd != _CLOSED:
            os.close(directory_fd)
            locks.close_locked_file(fd, locks.ALL_STRIPE_LOCKS)


class PatchedFile(Patch):
    added_bytes: int = 0

    def __init__(self, path: str, operations: PosixOperations, exclusive: bool) -> None:
        self._operations = operations
        self._fd = operations.open_patch(path, exclusive)
        try:
            status = os.fstat(self._fd)
        except BaseException:
            os.close(self._fd)
            raise
        self.size, self._link_count = status.st_size, max(status.st_nlink, 1)
        self._min_size = self.size
        """The size below which the file must have been truncated. The quota reservation assumes it."""
        self._needs_new_version = False
        self._thread_lock = threading.Lock()
        """Held with `VERSION_LOCK`, which does not exclude the threads that share a descriptor."""

    def write(self, offset: int, data: Bytes) -> None:
        try:
            self._write_and_count(offset, data)
        finally:
            self._needs_new_version = True

    def sync(self) -> None:
        """Also raise `Changed` if the file has lost its name, since the written bytes are lost with it."""
        if self._needs_new_version and self._renew_version() < self._link_count:
            self._needs_new_version = True
            raise Changed("the file was replaced or deleted while it was being written")
        os.fsync(self._fd)

    def close(self) -> None:
        try:
            if self._needs_new_version:
                self._renew_version()
        finally:
            locks.close_locked_file(self._fd, locks.APPEND_LOCK)

    def _write_and_count(self, offset: int, data: Bytes) -> None:
        """Write `data`, and count the growth under the lock that every change of size takes."""
        with self._thread_lock:
            delay = locks.RetryDelay()
            while not locks.try_lock(self._fd, locks.VERSION_LOCK):
                delay.wait(locks.make_retry_error())
            try:
                old_status = os.fstat(self._fd)
                if old_status.st_size < self._min_size:
                    raise Changed("the file was truncated while it was being written")
                try:
                    _write_all(self._fd, offset, data)
                    self._min_size = max(self._min_size, offset + len(data) if data else 0)
                finally:
                    if old_status.st_nlink:
                        self.added_bytes += os.fstat(self._fd).st_size - old_status.st_size
            finally:
                locks.release_lock(self._fd, locks.VERSION_LOCK)

    def _renew_version(self) -> int:
        self._needs_new_version = False
        delay = locks.RetryDelay()
        while True:
            try:
                with self._thread_lock:
                    return self._operations.renew_version(self._fd)
            except BlockingIOError as error:
                delay.wait(error)


def _write_all(fd: int, offset: int, data: Bytes) -> None:
    written_bytes = os.pwrite(fd, data, offset)
    while written_bytes < len(data):
        written_bytes += os.pwrite(fd, memoryview(data)[written_bytes:], offset + written_bytes)
