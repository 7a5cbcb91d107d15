"""Sends a source in stream mode or as MODE E blocks.

The end of the file is sent only after the source has been verified as unchanged.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from gftpd.dsi import Bytes, Source
from gftpd.net.connection import Connection
from gftpd.net.range_reader import ObservedSource, RangeReader, ReadRange, read_small_range
from gftpd.runtime.job import Job
from gftpd.wire import mode_e
from gftpd.wire.ranges import ByteRange

_SENDFILE_STEP_BYTES = 2 << 20
_RATE_LIMITED_STEP_BYTES = 256 << 10
_COPIED_TAIL_BYTES = 4 << 20
"""The length of the tail that is copied instead of sent by sendfile.

sendfile queues the file's own pages, which a writer can still change. The source is verified only after the
peer has acknowledged them, and sending the tail hides that wait.
"""
_HIGH_LATENCY_TAIL_BYTES = 256 << 20
"""The copied tail on a high-latency path. It exceeds the bytes in flight, which saves a round trip."""
_MAX_SMALL_FILE_BYTES = 32 << 10
_MIN_BYTES_PER_STREAM = 256 << 10
_HIGH_LATENCY_RANGE_BYTES = 1 << 20
"""A smaller read range for high-latency streams, since the others idle while one sends the last."""


class _StreamSender:
    """Sends the part of a download that one connection carries."""

    def __init__(self, connection: Connection, job: Job, origin: int | None) -> None:
        self._connection, self._job = connection, job
        self._origin = origin
        """The file offset that block offsets are relative to. None in stream mode."""
        self._bytes_since_zero_copy: int | None = None

    def send_ranges(self, source: Source, reader: RangeReader, end: int) -> None:
        has_high_latency = self._connection.has_high_latency
        # A remote store delays each chunk, and a high-latency link drains the queue in bursts.
        self._connection.set_queue_depth(is_deep=source.fileno is None or has_high_latency)
        tail_start = end - (_HIGH_LATENCY_TAIL_BYTES if has_high_latency else _COPIED_TAIL_BYTES)
        descriptor = None if self._connection.tls else source.fileno
        for read_range in reader:
            if descriptor is not None and read_range.start < tail_start:
                zero_copy_end = min(read_range.end, tail_start)
                if isinstance(source, ObservedSource):
                    source.observe_range(read_range.start, zero_copy_end)
                self._send_zero_copy(descriptor, read_range.start, zero_copy_end)
                if zero_copy_end == read_range.end:
                    continue
                read_range = ReadRange(zero_copy_end, read_range.end)
            chunks = reader.read_chunks(read_range)
            if self._origin is None and read_range.end == end:
                chunks = self._verify_before_last_chunk(source, chunks, read_range.end - read_range.start)
            self.send_buffered(read_range.start, chunks, read_range.end - read_range.start)
        self._wait_for_zero_copy_delivery()

    def send_buffered(self, offset: int, chunks: Iterable[Bytes], length: int) -> None:
        self._send_block_header(offset, length)
        for chunk in chunks:
            self._connection.send(chunk)
            self._job.add_progress(len(chunk))
            if self._bytes_since_zero_copy is not None:
                self._bytes_since_zero_copy += len(chunk)

    def _verify_before_last_chunk(
        self, source: Source, chunks: Iterable[Bytes], length: int
    ) -> Iterator[Bytes]:
        """Yield `chunks`, and verify `source` before the last, which completes a file of known length."""
        last_chunk = b""
        for chunk in chunks:
            length -= len(chunk)
            if length:
                yield chunk
            else:
                last_chunk = bytes(chunk)
        self._wait_for_zero_copy_delivery()
        source.verify()
        yield last_chunk

    def _wait_for_zero_copy_delivery(self) -> None:
        if self._bytes_since_zero_copy is not None:
            self._connection.wait_for_delivery(self._bytes_since_zero_copy)
            self._bytes_since_zero_copy = None

    def _send_zero_copy(self, descriptor: int, offset: int, end: int) -> None:
        self._send_block_header(offset, end - offset)
        self._bytes_since_zero_copy = 0
        while offset < end:
            step = _RATE_LIMITED_STEP_BYTES if self._job.bytes_per_second else _SENDFILE_STEP_BYTES
            sent = self._connection.send_file(descriptor, offset, min(end - offset, step))
            offset += sent
            self._job.add_progress(sent)

    def _send_block_header(self, offset: int, length: int) -> None:
        if self._origin is not None:
            self._connection.send(mode_e.pack_data_header(offset - self._origin, length), more=True)


def send_stream(connection: Connection, source: Source, ranges: Sequence[ByteRange], job: Job) -> None:
    """Send `ranges` of `source` in stream mode."""
    if ranges:
        with RangeReader(source, ranges) as reader:
            _StreamSender(connection, job, None).send_ranges(source, reader, ranges[-1][1])


def send_blocks(
    connections: Sequence[Connection],
    source: Source,
    ranges: Iterable[ByteRange],
    requested_range: ByteRange,
    job: Job,
    get_trailer: Callable[[], bytes] | None = None,
) -> None:
    """Send `ranges`, which lie within `requested_range`, and end the transfer on every connection.

    `get_trailer` is called after the last read. Its result is sent as a block that follows the file.
    """
    origin, end = requested_range
    size = end - origin
    if size <= _MAX_SMALL_FILE_BYTES:
        assert get_trailer is None, "a small file's checksum is sent before it"
        _send_small_file(connections, source, ranges, origin, job)
        return
    job.notify_before_wait()
    used_connections = connections[: -(-size // _MIN_BYTES_PER_STREAM)]
    balanced_bytes = -(-size // (2 * len(used_connections) * _MIN_BYTES_PER_STREAM)) * _MIN_BYTES_PER_STREAM
    max_range_bytes = _HIGH_LATENCY_RANGE_BYTES if connections[0].has_high_latency else source.piece_size
    range_bytes = None if source.fileno is None else min(max_range_bytes, balanced_bytes)
    with RangeReader(source, ranges, range_bytes) as reader:
        first, *others = (
            partial(_StreamSender(connection, job, origin).send_ranges, source, reader, end)
            for connection in used_connections
        )
        for sender in others:
            job.start_worker(sender)
        job.run_and_join_workers(first)
    source.verify()
    if get_trailer:
        trailer = get_trailer()
        connections[0].send(mode_e.pack_data_header(size, len(trailer)) + trailer, more=True)
    end_blocks(connections)


def send_chunks(connection: Connection, chunks: Iterable[Bytes], is_mode_e: bool, job: Job) -> None:
    """Send `chunks`, whose total length is not known in advance."""
    sender, offset = _StreamSender(connection, job, 0 if is_mode_e else None), 0
    connection.set_queue_depth(is_deep=True)  # the kernel sends one chunk while the next is produced
    for chunk in chunks:
        sender.send_buffered(offset, [chunk], len(chunk))
        offset += len(chunk)


def end_blocks(connections: Sequence[Connection]) -> None:
    """End a MODE E transfer: send EOD on all `connections`, and the EOD count on the first."""
    first, *others = connections
    first.send(mode_e.pack_closing_header(len(connections)))
    for connection in others:
        connection.send(mode_e.pack_closing_header())


def _send_small_file(
    connections: Sequence[Connection], source: Source, ranges: Iterable[ByteRange], origin: int, job: Job
) -> None:
    """Send the blocks and the end of file in one write, which blocks only if the socket is full."""
    data, byte_count = b"", 0
    for start, end in ranges:
        data += mode_e.HEADER.pack(0, end - start, start - origin) + read_small_range(source, start, end)
        byte_count += end - start
    source.verify()
    job.add_progress(byte_count)
    data += mode_e.pack_closing_header(len(connections))
    if (sent := connections[0].send_while_writable([data], len(data), 0)) < len(data):
        job.notify_before_wait()
        connections[0].send(data[sent:])
    for connection in connections[1:]:
        connection.send(mode_e.pack_closing_header())
