"""Adapts a `Source` to the file interface, for modules that pass it to a library."""

import errno
import io
import os
from typing import TYPE_CHECKING

from gftpd.dsi.errors import Failure
from gftpd.dsi.interface import Source

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class SourceReader(io.RawIOBase):
    """A seekable, unbuffered file that fetches only what is read. Closing it leaves the source open."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._source.size}[whence]
        if origin + offset < 0:
            raise OSError(errno.EINVAL, "negative position")
        self._position = origin + offset
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer).cast("B")
        byte_count = max(0, min(len(view), self._source.size - self._position))
        for start in range(0, byte_count, self._source.piece_size or 1):
            length = min(self._source.piece_size, byte_count - start)
            piece = bytearray()
            for chunk in self._source.read(self._position + start, length):
                piece += chunk
            if len(piece) != length:  # a library would treat a short read as the end of the file
                raise Failure(f"the storage returned {len(piece)} bytes for a read of {length}")
            view[start : start + length] = piece
        self._position += byte_count
        return byte_count
