"""The `zip` module: sends one member of an archive, reading only that member and the central directory."""

import errno
import struct
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from zlib_ng import zlib_ng

from gftpd.dsi import Bytes, Failure, Invalid, Source, SourceReader, Unsupported

_CHUNK_BYTES = 1 << 20
_MAX_CENTRAL_DIRECTORY_BYTES = 32 << 20
_ENCRYPTED_FLAG = 0x1
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field


def zip_member(source: Source, name: str) -> Source:
    """Return the member `name` of the zip archive `source`."""
    with _wrap_archive_errors():
        archive = zipfile.ZipFile(_BoundedReader(source))
        try:
            member = archive.getinfo(name)
        except KeyError:
            raise Failure("the archive has no such member", errno.ENOENT) from None
        if member.is_dir():
            raise Failure("the member is a directory", errno.EISDIR)
        if member.flag_bits & _ENCRYPTED_FLAG:
            raise Unsupported("the member is encrypted")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Unsupported("the member is neither stored nor deflated")
        archive.open(member).close()  # checks its local header against the central directory
    return _ZipMemberSource(source, member)


class _BoundedReader(SourceReader):
    def read(self, size: int = -1) -> bytes:
        if size > _MAX_CENTRAL_DIRECTORY_BYTES:  # zipfile reads it whole, at its declared size
            raise Unsupported("the central directory is too large: the limit is 32 MiB")
        return super().read(size)


class _ZipMemberSource(Source):
    """One member. A stored member maps to a byte range of the archive, so it supports ranged reads."""

    def __init__(self, source: Source, member: zipfile.ZipInfo) -> None:
        reader = SourceReader(source)
        reader.seek(member.header_offset)
        lengths: tuple[int, int] = _LOCAL_HEADER.unpack(reader.read(_LOCAL_HEADER.size))
        self._source, self._start = source, reader.tell() + sum(lengths)
        self._end = self._start + member.compress_size
        self.size, self._expected_crc = member.file_size, member.CRC
        self._range_crcs: dict[int, tuple[int, int]] = {}  # offset: length and CRC
        self._is_stored = member.compress_type == zipfile.ZIP_STORED
        if self._is_stored:
            self.piece_size, self.read_ahead = source.piece_size, source.read_ahead
        else:
            self.piece_size = self.size or 1  # each read has to inflate from the start
        if self._end > source.size or (self._is_stored and member.compress_size != self.size):
            raise Invalid("damaged zip archive: the member's size is wrong")

    def read(self, offset: int, length: int) -> Iterator[Bytes]:
        if not self._is_stored:
            return self._inflate_range(offset, offset + length)
        return self._record_crc(offset, self._source.read(self._start + offset, length))

    def _inflate_range(self, offset: int, end: int) -> Iterator[Bytes]:
        position = 0
        with _wrap_archive_errors():
            for chunk in self._record_crc(0, self._inflate_prefix(end)):
                yield memoryview(chunk)[max(offset - position, 0) :]
                position += len(chunk)

    def _inflate_prefix(self, end: int) -> Iterator[bytes]:
        """Yield the first `end` bytes of the member. zlib-ng is twice as fast as zipfile's zlib."""
        inflater, reader = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS), SourceReader(self._source)
        reader.seek(self._start)
        while end:
            compressed = inflater.unconsumed_tail or reader.read(min(_CHUNK_BYTES, self._end - reader.tell()))
            chunk = inflater.decompress(compressed, min(end, _CHUNK_BYTES))
            if not chunk and (inflater.eof or not compressed):
                raise EOFError
            end -= len(chunk)
            yield chunk

    def _record_crc(self, offset: int, chunks: Iterable[Bytes]) -> Iterator[Bytes]:
        length = crc = 0
        for chunk in chunks:
            length, crc = length + len(chunk), zlib_ng.crc32(chunk, crc)
            yield chunk
        self._range_crcs[offset] = max(self._range_crcs.get(offset, (0, 0)), (length, crc))

    def verify(self) -> None:
        """Check the member's CRC-32, if this node has read all of the member."""
        position = crc = 0
        while range_crc := self._range_crcs.pop(position, None):
            length, next_crc = range_crc
            crc = zlib_ng.crc32_combine(crc, next_crc, length)
            position += length
        if position == self.size and crc != self._expected_crc:
            raise Invalid("damaged zip archive: the member's CRC-32 is wrong")


@contextmanager
def _wrap_archive_errors() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib_ng.error, EOFError, UnicodeDecodeError) as error:  # type: ignore[misc]
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None  # zipfile reports storage errors as BadZipFile
        raise Invalid(f"damaged zip archive: {str(error) or 'the member ends early'}") from error
    except NotImplementedError as error:
        raise Unsupported(f"cannot read this archive: {error}") from error
