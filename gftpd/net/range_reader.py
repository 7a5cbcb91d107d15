"""Splits the requested ranges of a source into read ranges, which any number of streams share."""

import mmap
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from time import monotonic
from typing import NamedTuple, Self

from gftpd.dsi import Bytes, Failure, Source
from gftpd.runtime.buffers import buffer_pool
from gftpd.runtime.thread_pool import submit
from gftpd.wire.ranges import ByteRange

_CHUNK_BYTES = 1 << 20
_FIRST_BYTE_SECONDS = 0.01
_FAST_BYTES_PER_SECOND = 500e6
"""A store is not read ahead while it meets both this latency and this throughput."""


class ReadRange(NamedTuple):
    start: int
    end: int
    prefetch: Future[mmap.mmap] | None = None


class ObservedSource(Source):
    """A source that must read every byte that is sent, although it has a `fileno` for sendfile."""

    def observe_range(self, start: int, end: int) -> None:
        """Read and discard a range just before sendfile, which then finds it in the page cache."""
        deque(self.read(start, end - start), maxlen=0)


def select_stripe_blocks(
    ranges: Sequence[ByteRange], index: int, count: int, block_size: int
) -> Iterator[ByteRange]:
    """Yield the ranges of stripe `index`: every `count`th block of `ranges`."""
    for start, end in ranges:
        first = start // block_size
        for block in range(first + (index - first) % count, -(-end // block_size), count):
            yield max(start, block * block_size), min(end, (block + 1) * block_size)


class RangeReader:
    """A thread-safe iterator of `ReadRange`. Its `with` block ends all reads, before the source is closed.

    Buffering doubles the CPU cost per byte, so ranges are streamed until the store is measured as slow.
    """

    def __init__(self, source: Source, ranges: Iterable[ByteRange], size: int | None = None) -> None:
        self._source = source
        self._range_size = size or max(source.piece_size, 1)
        self._ranges = (byte_range for byte_range in ranges if byte_range[0] < byte_range[1])
        self._remaining_range: ByteRange | None = None
        """The part of the current span that is not yet assigned to a read range."""
        self._prefetched_ranges: deque[ReadRange] = deque()
        self._active_prefetches: set[Future[mmap.mmap]] = set()
        self._streaming_reads: dict[int, Generator[Bytes, None, None]] = {}
        """The latest streaming read, by thread id."""
        self._time_allowance_seconds = _FIRST_BYTE_SECONDS
        self._is_slow = False
        self._assigned_bytes = self._streamed_bytes = 0
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # An exception's traceback would keep these generators, and their connections, open.
        for read in list(self._streaming_reads.values()):
            with suppress(ValueError):  # the generator is still running if its join was interrupted
                read.close()
        if self._active_prefetches:
            wait(self._active_prefetches)
            self._active_prefetches.clear()
            self._prefetched_ranges.clear()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> ReadRange:
        with self._lock:
            if self._prefetched_ranges:
                read_range = self._prefetched_ranges.popleft()
            elif self._has_remaining_range():
                read_range = ReadRange(*self._split_next_range(self._get_streaming_length()))
                self._assigned_bytes += read_range.end - read_range.start
            else:
                raise StopIteration
            self._start_prefetches()
            return read_range

    def read_chunks(self, read_range: ReadRange) -> Iterable[Bytes]:
        """Return the data of `read_range`. Each chunk is valid until the next one is requested."""
        if read_range.prefetch:
            return self._yield_prefetched_chunks(read_range.prefetch, read_range.end - read_range.start)
        chunks = self._streaming_reads[threading.get_ident()] = self._read_exactly(
            read_range.start, read_range.end
        )
        return self._measure_chunks(chunks) if self._source.read_ahead else chunks

    def _has_remaining_range(self) -> bool:
        self._remaining_range = self._remaining_range or next(self._ranges, None)
        return self._remaining_range is not None

    def _split_next_range(self, length: int) -> ByteRange:
        assert self._remaining_range
        start, end = self._remaining_range
        self._remaining_range = (start + length, end) if start + length < end else None
        return start, min(start + length, end)

    def _get_streaming_length(self) -> int:
        """Return the next range's length. It is longer for a single stream, which idles between reads."""
        is_single_stream = 0 < self._streamed_bytes == self._assigned_bytes
        return self._range_size * (self._source.read_ahead if is_single_stream and not self._is_slow else 1)

    def _measure_chunks(self, chunks: Iterator[Bytes]) -> Iterator[Bytes]:
        request_time = monotonic()
        for chunk in chunks:
            wait_seconds = monotonic() - request_time
            with self._lock:
                self._streamed_bytes += len(chunk)
                self._time_allowance_seconds += len(chunk) / _FAST_BYTES_PER_SECOND - wait_seconds
                self._is_slow |= self._time_allowance_seconds < 0
                self._start_prefetches()
            yield chunk
            request_time = monotonic()

    def _start_prefetches(self) -> None:
        max_prefetches = self._source.read_ahead if self._is_slow else 0
        while (
            len(self._prefetched_ranges) < max_prefetches
            and len(self._active_prefetches) < 2 * max_prefetches
            and self._has_remaining_range()
        ):
            buffer = buffer_pool.try_acquire(self._range_size, is_optional=True)
            if buffer is None:
                return  # __next__ streams the ranges that were not prefetched
            byte_range = self._split_next_range(self._range_size)
            self._active_prefetches.add(future := submit(self._fill_buffer, buffer, *byte_range))
            self._prefetched_ranges.append(ReadRange(*byte_range, future))

    def _fill_buffer(self, buffer: mmap.mmap, start: int, end: int) -> mmap.mmap:
        buffer.seek(0)
        for chunk in self._read_exactly(start, end):
            buffer.write(chunk)
        return buffer

    def _yield_prefetched_chunks(self, prefetch: Future[mmap.mmap], length: int) -> Iterator[Bytes]:
        buffer = prefetch.result()
        for start in range(0, length, _CHUNK_BYTES):
            yield memoryview(buffer)[start : min(start + _CHUNK_BYTES, length)]
        self._active_prefetches.discard(prefetch)
        buffer_pool.release(buffer)

    def _read_exactly(self, start: int, end: int) -> Generator[Bytes, None, None]:
        for chunk in self._source.read(start, end - start):
            start += len(chunk)
            if start > end:
                raise Failure("the storage returned more bytes than were requested")
            if chunk:
                yield chunk
        if start < end:
            raise Failure("the storage returned fewer bytes than the file has")


def read_ranges(source: Source, ranges: Iterable[ByteRange]) -> Generator[Bytes, None, None]:
    """Yield the bytes of `ranges` in order, then verify that they were all of one version.

    A caller that binds the generator to a name must close it: a traceback would keep its reads open.
    """
    with RangeReader(source, ranges) as reader:
        for read_range in reader:
            yield from reader.read_chunks(read_range)
    source.verify()


def read_small_range(source: Source, start: int, end: int) -> bytes:
    """Return the bytes of a range that fits in memory. The caller verifies the source afterwards."""
    length = end - start
    if length > source.piece_size:
        with RangeReader(source, [(start, end)]) as reader:
            return b"".join(bytes(chunk) for read_range in reader for chunk in reader.read_chunks(read_range))
    data = b""
    for chunk in source.read(start, length):
        data += chunk
        if len(data) > length:
            raise Failure("the storage returned more bytes than were requested")
    if len(data) < length:
        raise Failure("the storage returned fewer bytes than the file has")
    return data
