"""Open files. Each one has exclusive use of a connection until it is closed."""

import errno
import posixpath
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress

from dsi_plugins.fsspec.connections import FileSystemConnection
from dsi_plugins.fsspec.errors import make_os_error
from dsi_plugins.fsspec.pool import ConnectionPool
from dsi_plugins.fsspec.versions import Info, get_mtime
from gftpd.dsi import Bytes, Changed, Failure, Order, Sink, Source, Unsupported, Upload, raise_if_lock_lost

_CHUNK_BYTES = 1 << 20

Locator = Callable[[FileSystemConnection], tuple[str, Info | None]]
"""Returns the file's location and its metadata, if it exists, on the connection that will access it."""


class FileSource(Source):
    """One version of a file.

    Until `stable_time` a write may leave the version unchanged, so `verify` reads again what was read
    before then, and compares.
    """

    _content: bytes | None = None
    """The whole file, if it was read and verified on opening. The connection has then been released."""

    def __init__(self, pool: ConnectionPool, locate: Locator) -> None:
        self._lock = threading.Lock()
        self._unverified_chunks: list[tuple[int, int, int]] = []  # offset, length, CRC-32
        with ExitStack() as stack:
            self._connection = connection = stack.enter_context(pool.acquire())
            self._location, info = locate(connection)
            info = info or connection.get_info(self._location)  # raises ENOENT or ENOTDIR
            connection.wait_for_stable_version(self._location, info)
            if info["type"] == "directory":
                raise make_os_error(errno.EISDIR)
            self.size, self.version = info["size"], connection.get_version(info)
            if self.size is None or not self.version:
                raise Unsupported("this storage reports no size, ETag or time with which to detect a change")
            self.mtime, self.stable_time = get_mtime(info), connection.get_stable_time(self._location, info)
            self.has_weak_version = connection.has_coarse_version(info)
            read_count = 1 if time.monotonic() >= self.stable_time else 2
            if small_file := connection.read_small_file(self._location, self.size, read_count):
                self._check_unchanged(small_file.contents[0] == small_file.contents[-1], small_file.info)
                self._content = small_file.contents[0]
                return
            if not connection.has_cheap_seek:
                self.piece_size = self.size or 1
            self._file = stack.enter_context(connection.open(self._location, "rb"))
            self.verify()  # the file may have been replaced before it was opened
            self._cleanup = stack.pop_all()

    def read(self, offset: int, length: int) -> Iterator[Bytes]:
        end = offset + length
        if self._content is not None:
            yield self._content[offset:end]
            return
        for start in range(offset, end, _CHUNK_BYTES):
            with self._lock, self._connection.track_errors():
                is_stable = time.monotonic() >= self.stable_time
                data = self._read_chunk(start, min(_CHUNK_BYTES, end - start))
                if not is_stable:
                    self._unverified_chunks.append((start, len(data), zlib.crc32(data)))
            yield data

    def verify(self) -> None:
        if self._content is not None:
            return
        with self._lock, self._connection.track_errors():
            has_same_content = all(
                zlib.crc32(self._read_chunk(offset, length)) == crc
                for offset, length, crc in self._unverified_chunks
            )
            self._check_unchanged(has_same_content, self._connection.find_info(self._location))
            self._unverified_chunks.clear()

    def close(self) -> None:
        if self._content is None:
            with self._lock:
                self._cleanup.close()

    def _check_unchanged(self, has_same_content: bool, info: Info | None) -> None:
        connection = self._connection
        if not (
            has_same_content
            and info
            and connection.get_version(info) == self.version
            and connection.is_usable()
        ):
            raise Changed("the file changed while it was being read")

    def _read_chunk(self, offset: int, length: int) -> bytes:
        self._file.seek(offset)
        data: bytes = self._file.read(length)
        if len(data) != length:
            raise Changed("the file shrank while it was being read")
        return data


class StagedFile(Sink):
    """A hidden staging file in the directory of its destination."""

    def __init__(self, pool: ConnectionPool, locate: Locator, upload: Upload) -> None:
        self._pool, self._is_reopened = pool, upload.token is not None
        self._is_name_durable = False
        self._lock = threading.Lock()
        with ExitStack() as stack:
            self._connection = connection = stack.enter_context(pool.acquire())
            self._target, old_info = locate(connection)
            _reject_directory(old_info)
            self._expects_new_file = not (old_info or self._is_reopened)
            if old_info and not connection.is_posix and upload.size in (None, old_info["size"]):
                # The store may be unable to set times, so the new file must be written in a later second.
                time.sleep(max(connection.get_stable_time(self._target, old_info) - time.monotonic(), 0))
            self._staging_location = get_staging_location(self._target, upload.stage)
            mode = "r+b" if upload.token else "wb"
            self._file = stack.enter_context(connection.open(self._staging_location, mode))
            if connection.is_posix:
                self.order, self.token = Order.ANY, upload.stage
                _require_directory_sync(connection, self._staging_location)
            self._cleanup = stack.pop_all()

    def write(self, offset: int, data: Bytes) -> None:
        with self._lock, self._connection.track_errors():
            if self.order is Order.ANY:
                self._file.seek(offset)
            self._file.write(bytes(data))

    def sync(self) -> None:
        with self._lock, self._connection.track_errors():
            self._connection.sync_file(self._file)
            if not self._is_name_durable:
                self._connection.sync_directory(posixpath.dirname(self._staging_location))
                self._is_name_durable = True

    def commit(self, size: int, adler32: str | None, replace: bool) -> None:
        connection = self._connection
        with self._lock, connection.track_errors():
            if self._expects_new_file and (
                info := connection.publish_new_file(
                    self._file, self._staging_location, self._target, size, replace
                )
            ):
                self.published_version = connection.get_version(info)
            else:
                self._publish_file(size, replace)
        self.suspend()

    def abort(self) -> None:
        with suppress(OSError):
            self.suspend()
        # Use any connection, because the upload may have failed by losing its own.
        with self._pool.acquire() as connection:
            discard_staging_file(connection, self._staging_location)

    def suspend(self) -> None:
        with self._lock:
            self._cleanup.close()

    def _publish_file(self, size: int, replace: bool) -> None:
        connection, staging_location = self._connection, self._staging_location
        if self._is_reopened and connection.get_info(staging_location)["size"] > size:
            self._file.truncate(size)  # an earlier attempt wrote beyond its restart markers
        if old_info := connection.find_info(self._target):
            _reject_directory(old_info)
            connection.copy_permissions(staging_location, old_info)
            self.replaced_size = get_file_size(old_info)
        connection.sync_file(self._file)
        self._file.close()
        stored_size = connection.get_info(staging_location)["size"]
        if stored_size != size:  # some implementations ignore errors in `close`
            raise Failure(f"the store kept {stored_size} of {size} bytes")
        if old_info and replace:
            connection.advance_mtime_past(staging_location, old_info)
            connection.ensure_new_version(staging_location, old_info)
        raise_if_lock_lost()
        connection.rename(staging_location, self._target, replace)
        connection.sync_directory(posixpath.dirname(self._target))


def get_file_size(info: Info | None) -> int:
    """Return the size of a regular file, and 0 for anything else."""
    return info["size"] or 0 if info and info["type"] == "file" and not info.get("islink") else 0


def get_staging_location(location: str, staging_name: str) -> str:
    return posixpath.join(posixpath.dirname(location), staging_name)


def discard_staging_file(connection: FileSystemConnection, staging_location: str) -> None:
    try:
        connection.delete_file(staging_location)
    except OSError:
        if connection.find_info(staging_location):  # not every store reports a missing file as ENOENT
            raise


def _reject_directory(info: Info | None) -> None:
    if info and info["type"] == "directory":
        raise make_os_error(errno.EISDIR)


def _require_directory_sync(connection: FileSystemConnection, staging_location: str) -> None:
    """Raise `Unsupported` before any data is sent if the directory cannot be synced."""
    if (directory := posixpath.dirname(staging_location)) == connection.last_synced_directory:
        return
    try:
        connection.sync_directory(directory)
    except OSError as error:
        if isinstance(error, TimeoutError | ConnectionError):
            raise
        connection.delete_file(staging_location)
        raise Unsupported("this storage cannot make a file durable") from error
    connection.last_synced_directory = directory
