"""Sinks for the uploads that do not create a file: changes in place, and repeats of a published upload."""

import errno
import threading

from gftpd.dsi import Bytes, Denied, Order, Patch, Sink, Source
from gftpd.ipc.errors import get_errno
from gftpd.ipc.messages import UploadRequest, WriteMode
from gftpd.storage import write_once
from gftpd.storage.checksums import compute_checksum
from gftpd.storage.export_operation import ExportOperation
from gftpd.storage.restart import RestartError


class InPlaceSink(Sink):
    """Writes an ESTO or APPE to the published file. Offsets are relative to `origin`."""

    order = Order.ANY
    token = ""

    def __init__(self, operation: ExportOperation, patch: Patch, origin: int) -> None:
        self._patch: Patch | None = patch
        self._operation, self._write, self._sync, self._origin = operation, patch.write, patch.sync, origin
        self.unchanged_size = patch.size - origin
        """The offset beyond which a write extends the file."""
        self._written_end = self.unchanged_size
        self._lock = threading.Lock()

    def write(self, offset: int, data: Bytes) -> None:
        self._write(self._origin + offset, data)
        with self._lock:
            self._written_end = max(self._written_end, offset + len(data))

    def sync(self) -> None:
        self._sync()

    def commit(self, size: int, adler32: str | None, replace: bool) -> None:
        self.sync()
        self.suspend()

    def abort(self) -> None:
        self.suspend()

    def suspend(self) -> None:
        patch, self._patch = self._patch, None
        if patch:
            own_estimate = self._written_end - self.unchanged_size
            self._operation.record_usage_change(
                own_estimate if patch.added_bytes is None else patch.added_bytes
            )
            patch.close()


class ComparingSink(Sink):
    """Compares the bytes of a resumed upload with the published file, for a client that missed the 226."""

    order = Order.ANY

    def __init__(self, published: Source, adler32: str) -> None:
        self._published: Source | None = published
        self.size, self.adler32 = published.size, adler32

    def write(self, offset: int, data: Bytes) -> None:
        assert self._published
        if offset + len(data) > self.size or b"".join(self._published.read(offset, len(data))) != bytes(data):
            raise RestartError("that upload was completed, and these bytes differ from it")

    def commit(self, size: int, adler32: str | None, replace: bool) -> None:
        assert self._published
        self._published.verify()
        self.suspend()

    def abort(self) -> None:
        self.suspend()

    def suspend(self) -> None:
        published, self._published = self._published, None
        if published:
            published.close()


def open_in_place_sink(operation: ExportOperation, request: UploadRequest) -> InPlaceSink:
    if operation.export.write_once:
        raise Denied(write_once.ERROR_MESSAGE)
    is_append = request.mode is WriteMode.APPEND
    patch = operation.dsi.patch(operation.path, exclusive=is_append)
    if request.restart_ranges and request.offset + request.restart_offset > patch.size:
        patch.close()
        raise RestartError(f"the REST ranges end past the file's size of {patch.size} bytes")
    return InPlaceSink(operation, patch, patch.size if is_append else request.offset)


def open_comparing_sink(operation: ExportOperation, size: int, adler32: str | None) -> ComparingSink:
    """Open the published file. Raise `RestartError` unless it has this `size` and `adler32`."""
    published = open_published_file(
        operation, size, "the staged data is gone, and the published file differs"
    )
    try:
        actual = compute_checksum(published, "adler32", operation.job)
        if adler32 not in (None, actual):
            raise RestartError("the staged data is gone, and the published file has another checksum")
    except BaseException:
        published.close()
        raise
    return ComparingSink(published, actual)


def open_published_file(operation: ExportOperation, size: int, error_message: str) -> Source:
    """Open the operation's file. Raise `RestartError` if it is missing or does not have this `size`."""
    try:
        source = operation.dsi.send(operation.path)
    except OSError as error:
        if get_errno(error) != errno.ENOENT:
            raise
        raise RestartError(error_message) from None
    if source.size != size:
        source.close()
        raise RestartError(error_message)
    return source
