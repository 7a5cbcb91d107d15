"""Reads one version of a remote file: range transfers for random access, one stream for sequential reads."""

import errno
import io
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from gftpd.client.errors import ErrorWithHint, is_transient, wrap_errors
from gftpd.client.file_task import FileRange
from gftpd.client.jobs import make_cancellation_error
from gftpd.client.location import Location
from gftpd.client.storage.gridftp import ConnectionReader, GridFtpStorage, format_retrieve_command
from gftpd.dsi import Bytes, Changed, Failure, Source
from gftpd.net.connection import Connection, ConnectionLostError, StallTimeoutError
from gftpd.runtime.job import POLL_SECONDS, Job
from gftpd.runtime.thread_pool import spawn
from gftpd.wire.ranges import ByteRange, RangeSet

_MIN_BLOCK_BYTES = 512 << 10
_GROWTH_FACTOR = 4
_STREAMING_THRESHOLD_BYTES = 4 << 20
_MAX_READ_AHEAD_BLOCKS, _MAX_READ_AHEAD_BYTES = 3, 32 << 20
_IDLE_TIMEOUT_SECONDS = 30
"""A read-ahead transfer ends after this long without a read, to free its slot on the server."""

_RangeTransfer = Callable[[ByteRange, ConnectionReader, Job], None]


class _DataBlock(NamedTuple):
    start: int
    data: bytes

    @property
    def end(self) -> int:
        return self.start + len(self.data)


class RemoteFile:
    """An open remote file. Each block is returned only after the server has confirmed the version."""

    def __init__(self, storage: GridFtpStorage, location: Location, block_size: int) -> None:
        """Open `location`. A read of less than `block_size` may fetch up to `block_size` bytes."""
        self._storage, self._location, self._block_size = storage, location, block_size
        self.entry = storage.stat(location.path, Job())
        if self.entry.is_dir:
            raise ErrorWithHint("is a directory; name a file", errno.EISDIR)
        self._blocks: deque[_DataBlock] = deque(maxlen=2)  # parsers often seek backwards slightly
        self._sequential_bytes = 0
        """The length of the current run of sequential reads."""
        self._streaming_threshold = _STREAMING_THRESHOLD_BYTES
        self._stream: _ReadAheadStream | None = None
        self._has_changed = False
        self._lock = threading.Lock()

    def read(self, start: int, end: int) -> bytes:
        """Return the bytes from `start` to `end`, truncated at the end of the file."""
        end, parts = min(end, self.entry.size), list[memoryview]()
        position = start
        while position < end:
            block = self._get_block(position, end, end - start)
            if (block.start, block.end) == (start, end):
                return block.data
            parts.append(memoryview(block.data)[position - block.start : end - block.start])
            position = block.end
        return b"".join(parts)

    def read_line(self, start: int, end: int) -> bytes:
        end, parts = min(end, self.entry.size), list[bytes]()
        while start < end and not (parts and parts[-1].endswith(b"\n")):
            block_start, data = self._get_block(start, start + 1, 1)
            stop = data.find(b"\n", start - block_start, end - block_start) + 1 or end - block_start
            parts.append(data[start - block_start : stop])
            start += len(parts[-1])
        return b"".join(parts)

    def close(self) -> None:
        self._stop_streaming()
        self._blocks.clear()

    def _get_block(self, start: int, end: int, next_read_size: int) -> _DataBlock:
        """Return a block that contains `start`. `end` and `next_read_size` determine how much is fetched."""
        with self._lock:
            for block in self._blocks:
                if block.start <= start < block.end:
                    return block
            with wrap_errors(self._location):
                try:
                    block = self._load_block(start, end, next_read_size)
                except BaseException as error:
                    self._has_changed |= isinstance(error, OSError) and error.errno == errno.ESTALE
                    self._stop_streaming()
                    raise
            self._sequential_bytes += len(block.data)
            self._blocks.append(block)
            return block

    def _load_block(self, start: int, end: int, next_read_size: int) -> _DataBlock:
        if self._has_changed:
            raise _make_changed_error()
        is_streamed = self._stream is not None and self._stream.has_in_next_block(start)
        if not (is_streamed or (self._blocks and self._blocks[-1].end == start)):
            self._sequential_bytes = 0
        min_size = min(max(_MIN_BLOCK_BYTES, _GROWTH_FACTOR * self._sequential_bytes), self._block_size)
        end = min(max(end, start + min_size), self.entry.size)
        if self._stream and not is_streamed:
            self._stop_streaming()
            self._streaming_threshold *= _GROWTH_FACTOR  # each aborted stream costs a login
        if not self._stream and self._sequential_bytes >= self._streaming_threshold and end < self.entry.size:
            self._stream = _ReadAheadStream(
                self._transfer_range, self._check_version, (start, end), self.entry.size
            )
        if self._stream:
            try:
                block = self._stream.get_next_block(min(max(next_read_size, min_size), _MAX_READ_AHEAD_BYTES))
                if block.end == self.entry.size:
                    self._stream = None
                return block
            except OSError as error:
                if error.errno == errno.ESTALE:
                    raise
                self._stop_streaming()  # the stream may only have reached its idle timeout
        return self._fetch_block(start, end)

    def _fetch_block(self, start: int, end: int) -> _DataBlock:
        if (
            end - start <= _STREAMING_THRESHOLD_BYTES
            and (short_data := self._fetch_short(start, end)) is not None
        ):
            return _DataBlock(start, short_data)
        data: list[bytes] = []
        self._transfer_range(
            (start, end), lambda source, _: data.append(_receive_exactly(source, end - start)), Job()
        )
        return _DataBlock(start, data[0])

    def _fetch_short(self, start: int, end: int) -> bytes | None:
        """Fetch a range on a cached channel. Return None if the caller should use a new connection."""
        data, received_ranges, job = io.BytesIO(), RangeSet(), Job()

        def write(offset: int, chunk: Bytes) -> None:
            if offset + len(chunk) > end - start:
                raise _make_changed_error()
            data.seek(offset)
            received_ranges.add(offset, offset + data.write(chunk))

        try:
            was_fetched = self._storage.fetch_on_cached_channel(
                self._format_retrieve_command((start, end)), write, job
            )
        except OSError as error:
            if not is_transient(error) or error.errno == errno.ETIMEDOUT:
                raise
            return None
        if not was_fetched or received_ranges.total < end - start:
            return None
        self._check_version(job)
        return data.getvalue()

    def _format_retrieve_command(self, window: ByteRange) -> str:
        return format_retrieve_command(
            FileRange(self._location.path, None if window == (0, self.entry.size) else window)
        )

    def _transfer_range(self, window: ByteRange, read_connection: ConnectionReader, job: Job) -> None:
        def read_to_end(connection: Connection, job: Job) -> None:
            read_connection(connection, job)
            if connection.unread or connection.receive_more():
                raise _make_changed_error()

        try:
            self._storage.receive_over_stream([self._format_retrieve_command(window)], read_to_end, job)
        except ConnectionLostError:
            self._check_version(job)  # a file that shrank also ends early
            raise
        self._check_version(job)

    def _check_version(self, job: Job) -> None:
        entry = self._storage.find_entry(self._location.path, job)
        if entry is None or entry.version != self.entry.version:
            raise _make_changed_error()

    def _stop_streaming(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            stream.stop()


class RemoteFileSource(Source):
    """A remote file as the source of a copy to another protocol. It is read in order, as one stream."""

    def __init__(self, storage: GridFtpStorage, file_range: FileRange) -> None:
        self._file = RemoteFile(
            storage, Location(storage.server, file_range.path), _STREAMING_THRESHOLD_BYTES
        )
        self.size = self.piece_size = self._file.entry.size
        self.version = self._file.entry.version
        if file_range.version not in (None, self.version):
            raise _make_changed_error()

    def read(self, offset: int, length: int) -> Iterator[Bytes]:
        end = offset + length
        for start in range(offset, end, _STREAMING_THRESHOLD_BYTES):
            try:
                data = self._file.read(start, min(start + _STREAMING_THRESHOLD_BYTES, end))
            except OSError as error:
                raise ErrorWithHint(str(error.strerror), error.errno) from None
            yield data

    def close(self) -> None:
        self._file.close()


class _ReadAheadStream:
    """A transfer to the end of the file, on a thread that stays a few blocks ahead of the reader."""

    def __init__(
        self,
        transfer: _RangeTransfer,
        check_version: Callable[[Job], None],
        first_range: ByteRange,
        size: int,
    ) -> None:
        self._check_version, self._size = check_version, size
        self._pending_ranges = deque([first_range])
        self._requests: SimpleQueue[ByteRange] = SimpleQueue()
        self._results: SimpleQueue[_DataBlock | Failure] = SimpleQueue()
        self._job, self._pid = Job(), os.getpid()
        self._requests.put(first_range)
        spawn(self._run, transfer, (first_range[0], size))

    def has_in_next_block(self, offset: int) -> bool:
        """Return whether the next block contains `offset`. False after a fork, which loses the thread."""
        start, end = self._pending_ranges[0]
        return start <= offset < end and self._pid == os.getpid()

    def get_next_block(self, next_size: int) -> _DataBlock:
        if isinstance(block := self._results.get(), Failure):
            raise block
        start = self._pending_ranges[-1][1]
        self._pending_ranges.popleft()
        while (
            start < min(block.end + _MAX_READ_AHEAD_BYTES, self._size)
            and len(self._pending_ranges) < _MAX_READ_AHEAD_BLOCKS
        ):
            self._pending_ranges.append(byte_range := (start, min(start + next_size, self._size)))
            self._requests.put(byte_range)
            start = byte_range[1]
        return block

    def stop(self) -> None:
        self._job.record_failure(make_cancellation_error())

    def _run(self, transfer: _RangeTransfer, window: ByteRange) -> None:
        try:
            transfer(window, self._receive_blocks, self._job)
            self._results.put(self._last_block)
        except BaseException as error:
            self._results.put(self._job.record_failure(error))

    def _receive_blocks(self, connection: Connection, job: Job) -> None:
        while True:
            start, end = self._wait_for_request(job)
            block = _DataBlock(start, _receive_exactly(connection, end - start))
            if end == self._size:
                self._last_block = block  # returned only after the server's final reply
                return
            try:
                self._check_version(job)
            except OSError as error:
                raise self._job.record_failure(error) from None  # do not wait for a final reply
            self._results.put(block)

    def _wait_for_request(self, job: Job) -> ByteRange:
        deadline = time.monotonic() + _IDLE_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            job.raise_if_failed()
            with suppress(Empty):
                return self._requests.get(timeout=POLL_SECONDS)
        raise self._job.record_failure(StallTimeoutError())


class _ReceiveBuffer(io.BytesIO):
    def __del__(self) -> None:
        """Skip the inherited `close`, which prints an error while a traceback references a view."""


def _receive_exactly(connection: Connection, count: int) -> bytes:
    """Receive `count` bytes without an extra copy: `BytesIO.getvalue` shares its buffer."""
    result, filled = _ReceiveBuffer(bytes(count)), 0
    with result.getbuffer() as buffer:
        while filled < count:
            connection.check_cancelled()
            if not (received := connection.receive_into(buffer[filled:])):
                raise ConnectionLostError("the data ended early")
            filled += received
    return result.getvalue()


def _make_changed_error() -> Changed:
    return Changed("the file changed while it was being read")
