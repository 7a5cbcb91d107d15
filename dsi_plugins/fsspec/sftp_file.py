"""An open SFTP file with pipelined reads and writes."""

import errno
import io
import os
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING

from dsi_plugins.fsspec.errors import make_os_error
from dsi_plugins.fsspec.sftp_protocol import HAS_SIZE, RequestType, SftpSession, split_int64

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

_MAX_IN_FLIGHT_BYTES = 4 << 20
_READ, _WRITE, _CREATE, _TRUNCATE = 0x01, 0x02, 0x08, 0x10
OPEN_FLAGS = {"rb": _READ, "r+b": _READ | _WRITE, "wb": _WRITE | _CREATE | _TRUNCATE}
FSYNC = RequestType.EXTENDED, "fsync@openssh.com"


class SftpFile(io.RawIOBase):
    """An open SFTP file. The error of a write may be raised only by a later write, or by `sync`."""

    handle: bytes | None = None

    def __init__(self, session: SftpSession, location: str, mode: str, request_size: int) -> None:
        self._session, self._request_size, self._is_writable = session, request_size, mode != "rb"
        self._position = 0
        self._pending_writes: deque[int] = deque()
        self._write_error: Exception | None = None
        self.handle = session.run_request(RequestType.OPEN, location, OPEN_FLAGS[mode], 0).read_bytes()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence != os.SEEK_SET:
            offset += self._position if whence == os.SEEK_CUR else self._query_size()
        if offset < 0:
            raise make_os_error(errno.EINVAL)
        self._position = offset
        return offset

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view, filled = memoryview(buffer).cast("B"), 0
        while count := self._read_window(
            self._position + filled, view[filled : filled + _MAX_IN_FLIGHT_BYTES]
        ):
            filled += count
        self._position += filled
        return filled

    def write(self, data: "ReadableBuffer") -> int:
        view = memoryview(data)
        for start in range(0, len(view), self._request_size):
            self.wait_for_writes(max_pending=_MAX_IN_FLIGHT_BYTES // self._request_size)
            block = bytes(view[start : start + self._request_size])
            self._pending_writes.append(
                self._send_request(RequestType.WRITE, *split_int64(self._position + start), block)
            )
        self._position += len(view)
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        self.wait_for_writes()
        size = self._position if size is None else size
        self._session.wait_for_reply(self._send_request(RequestType.FSETSTAT, HAS_SIZE, *split_int64(size)))
        return size

    def sync(self) -> None:
        self.wait_for_writes()
        self._session.run_request(*FSYNC, self.handle or b"")

    def wait_for_writes(self, max_pending: int = 0) -> None:
        while len(self._pending_writes) > max_pending and not self._write_error:
            try:
                self._session.wait_for_reply(self._pending_writes.popleft())
            except Exception as error:
                self._write_error = error  # every later `sync` must fail too
        if self._write_error:
            raise self._write_error

    def detach_handle(self) -> bytes:
        """Return the handle, which the caller then closes."""
        handle, self.handle = self.handle, None
        return handle or b""

    def close(self) -> None:
        """Close the handle. Its errors are ignored: `sync` reports those of the writes."""
        handle, self.handle = self.handle, None
        super().close()
        if handle is None:
            return
        while self._pending_writes:
            self._session.ignore_reply(self._pending_writes.pop())
        with suppress(OSError, EOFError):
            if self._is_writable:
                self._session.run_request(RequestType.CLOSE, handle)
            else:
                self._session.send_without_reply(RequestType.CLOSE, handle)

    def __del__(self) -> None:
        """Send nothing, unlike `io.IOBase`, since another thread may be using the connection."""

    def _query_size(self) -> int:
        return self._session.wait_for_reply(self._send_request(RequestType.FSTAT)).read_attributes().size or 0

    def _read_window(self, offset: int, view: memoryview) -> int:
        """Fill `view` up to the first short reply, and return the byte count, which is 0 at EOF."""
        starts = range(0, len(view), self._request_size)
        request_ids = [
            self._send_request(
                RequestType.READ, *split_int64(offset + start), min(self._request_size, len(view) - start)
            )
            for start in starts
        ]
        filled, pending_ids = 0, iter(request_ids)
        try:
            with suppress(EOFError):
                for start, request_id in zip(starts, pending_ids, strict=True):
                    data = self._session.wait_for_reply(request_id).read_bytes()
                    view[start : (filled := start + len(data))] = data
                    if len(data) != self._request_size:
                        break
        finally:
            for request_id in pending_ids:
                self._session.ignore_reply(request_id)
        return filled

    def _send_request(self, request_type: RequestType, *arguments: int | bytes) -> int:
        return self._session.send_request(request_type, self.handle or b"", *arguments)
