"""Sources that a copy reads: a buffer in memory, and wrappers that control checksums."""

import threading
from collections.abc import Iterable, Iterator

from gftpd.dsi import Bytes, Source
from gftpd.net.range_reader import ObservedSource
from gftpd.runtime.job import Job
from gftpd.storage.checksums import compute_adler32, compute_checksum, create_digest
from gftpd.wire.extents import ExtentSet
from gftpd.wire.ranges import ByteRange

_LOCAL_PIECE_BYTES = 1 << 20
"""Small enough that parallel streams share a local file evenly."""


class MemorySource(Source):
    def __init__(self, data: Bytes) -> None:
        self._view = memoryview(data).cast("B")
        self.size = len(self._view)

    def read(self, offset: int, length: int) -> Iterator[Bytes]:
        yield self._view[offset : offset + length]


class _UncachedSource(Source):
    """Neither reads nor writes the checksum that the store keeps for a file."""

    def __init__(self, source: Source) -> None:
        self._source, self.size, self.fileno = source, source.size, source.fileno
        self.piece_size, self.read_ahead = source.piece_size, source.read_ahead

    def read(self, offset: int, length: int) -> Iterable[Bytes]:
        return self._source.read(offset, length)

    def verify(self) -> None:
        self._source.verify()


class ChecksummingSource(ObservedSource):
    """Computes the checksum of the bytes that are read from `window`, so that they are read only once."""

    def __init__(self, source: Source, window: ByteRange, algorithm: str) -> None:
        self.inner, self.size, self.version, self.fileno = source, source.size, source.version, source.fileno
        self.piece_size = source.piece_size if source.fileno is None else _LOCAL_PIECE_BYTES
        self._window, self._lock = window, threading.Lock()
        self._extents = ExtentSet()
        # Only Adler-32 values can be combined. The other algorithms need the bytes in order.
        self._digest = None if algorithm == "adler32" else create_digest(algorithm)
        self._digest_offset: int | None = window[0]
        self.read_ahead = 0 if self._digest else source.read_ahead

    def read(self, offset: int, length: int) -> Iterator[Bytes]:
        for chunk in self.inner.read(offset, length):
            self._add_chunk(offset, chunk)
            offset += len(chunk)
            yield chunk

    def verify(self) -> None:
        self.inner.verify()

    def checksum(self, algorithm: str) -> str | None:
        return self.inner.checksum(algorithm)

    def get_read_checksum(self) -> str | None:
        """Return the checksum of `window`, or None if a byte was omitted, repeated or out of order."""
        start, end = self._window
        if self._digest:
            return self._digest.hexdigest() if self._digest_offset == end else None
        return self._extents.adler32 if self._extents.is_whole(end - start) else None

    def _add_chunk(self, offset: int, chunk: Bytes) -> None:
        if self._digest is None:
            start, value = offset - self._window[0], compute_adler32(chunk)
            with self._lock:
                self._extents.add(start, start + len(chunk), value)
            return
        with self._lock:
            if offset == self._digest_offset:
                self._digest.update(chunk)
                self._digest_offset += len(chunk)
            else:
                self._digest_offset = None


def read_checksum(source: Source, window: ByteRange | None, algorithm: str, job: Job) -> str:
    """Read `window` of `source`, or all of it, and return the checksum."""
    start, end = window or (0, source.size)
    return compute_checksum(_UncachedSource(source), algorithm, job, start, end - start)


def compute_buffer_checksum(data: Bytes, algorithm: str) -> str:
    digest = create_digest(algorithm)
    digest.update(data)
    return digest.hexdigest()
