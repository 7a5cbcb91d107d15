"""Assembles out-of-order blocks into whole parts, for sinks that do not accept arbitrary offsets.

A new part waits only while this upload's own sink is writing. Otherwise, if no buffer is available, it is
spilled to disk. So neither another transfer nor a stream that is ahead can block the missing block.
"""

import errno
import mmap
import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO

from gftpd.dsi import Bytes, Failure
from gftpd.net.receiving import TransferProtocolError
from gftpd.runtime.buffers import buffer_pool
from gftpd.runtime.job import POLL_SECONDS, Job
from gftpd.runtime.thread_pool import spawn_for_job
from gftpd.wire.ranges import RangeSet

MAX_UPLOAD_BUFFER_BYTES = 128 << 20
MAX_WRITER_THREADS = 4
_ORDERED_PART_BYTES = 4 << 20
_MAX_COPIED_PART_BYTES = 256 << 10


class SpillArea:
    """A node's disk space for spilled parts, limited to `quota_bytes` bytes."""

    def __init__(self, directory: str, quota_bytes: int) -> None:
        self.directory, self.quota_bytes = directory, quota_bytes
        self._used_bytes = 0
        self._lock = threading.Lock()

    def reserve_bytes(self, byte_count: int) -> None:
        with self._lock:
            if self._used_bytes + byte_count > self.quota_bytes:
                message = f"buffering the upload's parts needs {self._used_bytes + byte_count} bytes of disk"
                raise Failure(
                    f"{message}, which exceeds limits.spill_bytes ({self.quota_bytes})", errno.EAGAIN
                )
            self._used_bytes += byte_count

    def release_bytes(self, byte_count: int) -> None:
        with self._lock:
            self._used_bytes -= byte_count


@dataclass
class _Part:
    extent: range
    buffer: mmap.mmap | None
    spill_offset: int = 0
    """The part's offset in the spill file, if `buffer` is None."""
    reserved_ranges: RangeSet = field(default_factory=RangeSet)
    filled_bytes: int = 0


def get_ordered_part(offset: int) -> range:
    """Return the extent of the part that contains `offset`, for a sink that defines no parts."""
    start = offset - offset % _ORDERED_PART_BYTES
    return range(start, start + _ORDERED_PART_BYTES)


class PartAssembler:
    """Collects blocks into parts, and calls `write_part` for each complete part on a worker thread."""

    def __init__(
        self,
        get_part_extent: Callable[[int], range],
        write_part: Callable[[int, Bytes, bool], None],
        next_offset: int | None,
        spill_area: SpillArea,
        job: Job,
    ) -> None:
        """Create an assembler. `write_part` takes a part's offset, its data and whether it is full.

        Parts are written in order from `next_offset`, or in any order if that is None.
        """
        self._get_part_extent, self._write_part, self._next_offset = get_part_extent, write_part, next_offset
        self._spill_area, self._job = spill_area, job
        self._open_parts: dict[int, _Part] = {}
        self._ready_parts: dict[int, _Part] = {}
        self._closed_ranges = RangeSet()
        self._writer_count = 0
        self._buffered_bytes = 0
        self._free_spill_offsets: defaultdict[int, list[int]] = defaultdict(list)
        self._spill_file: IO[bytes] | None = None
        self._spill_file_size = 0
        self._state_changed = threading.Condition()

    def write(self, offset: int, data: Bytes) -> None:
        remaining = memoryview(data)
        while remaining:
            extent = self._get_part_extent(offset)
            byte_count = min(len(remaining), extent.stop - offset)
            self._fill_part(extent, offset, remaining[:byte_count])
            offset, remaining = offset + byte_count, remaining[byte_count:]

    def flush_parts(self, end: int | None) -> None:
        """Wait until the sink has every full-size part, and the short part that ends at offset `end`.

        The caller writes that part itself, so a small file needs no worker thread.
        """
        with self._state_changed:
            for part in list(self._open_parts.values()):
                if part.extent.start + part.filled_bytes == part.reserved_ranges.end == end:
                    self._close_part(part)
            last_part = self._pop_part_for_new_writer()
            self._writer_count += last_part is not None
        self._run_writer(last_part)
        with self._state_changed:
            while self._writer_count:
                self._state_changed.wait()

    def release_resources(self) -> None:
        """Free all resources after `flush_parts`. Drop `write_part` too: a cycle would pin the last part."""
        self._write_part = _reject_part
        self._open_parts.clear()
        self._ready_parts.clear()
        if self._spill_file:
            self._spill_file.close()
            self._spill_file = None
            self._spill_area.release_bytes(self._spill_file_size)

    def _fill_part(self, extent: range, offset: int, data: memoryview) -> None:
        end = offset + len(data)
        with self._state_changed:
            part = self._open_parts.get(extent.start) or self._get_or_open_part(extent)
            if part.reserved_ranges.find_gaps(offset, end) != [(offset, end)]:
                raise _build_overlap_error()
            part.reserved_ranges.add(offset, end)
        if part.buffer:
            part.buffer[offset - extent.start : end - extent.start] = data
        else:
            self._write_to_spill_file(part.spill_offset + offset - extent.start, data)
        with self._state_changed:
            part.filled_bytes += len(data)
            if part.filled_bytes == len(extent):
                self._close_part(part)
                if ready_part := self._pop_part_for_new_writer():
                    spawn_for_job(self._run_writer, ready_part)
                    # After the spawn, or `flush_parts` would wait for a thread that never started.
                    self._writer_count += 1

    def _get_or_open_part(self, extent: range) -> _Part:
        size = len(extent)
        while extent.start not in self._open_parts:
            if not self._closed_ranges.find_gaps(extent.start, extent.start + 1):
                raise _build_overlap_error()
            if not self._has_sink_backlog() and (buffer := self._try_acquire_buffer(size)):
                self._open_parts[extent.start] = _Part(extent, buffer)
            elif not self._writer_count:
                self._open_parts[extent.start] = _Part(extent, None, self._allocate_spill_offset(size))
            else:
                self._state_changed.wait(POLL_SECONDS)
                self._job.raise_if_failed()
        return self._open_parts[extent.start]

    def _has_sink_backlog(self) -> bool:
        """Return True if complete parts are queued for a busy sink, so that buffering more gains nothing."""
        is_queued = (
            len(self._ready_parts) > 1
            if self._next_offset is None
            else self._next_offset in self._ready_parts
        )
        return self._writer_count > 0 and is_queued

    def _try_acquire_buffer(self, size: int) -> mmap.mmap | None:
        if self._buffered_bytes + size > MAX_UPLOAD_BUFFER_BYTES:
            return None
        buffer = buffer_pool.try_acquire(size, is_optional=self._buffered_bytes > 0)
        if buffer is not None:
            self._buffered_bytes += size
        return buffer

    def _allocate_spill_offset(self, size: int) -> int:
        if free_offsets := self._free_spill_offsets[size]:
            return free_offsets.pop()
        self._spill_file = self._spill_file or tempfile.TemporaryFile(  # noqa: SIM115
            dir=self._spill_area.directory, buffering=0
        )
        padded_size = size + -size % mmap.ALLOCATIONGRANULARITY
        self._spill_area.reserve_bytes(padded_size)
        self._spill_file_size += padded_size
        return self._spill_file_size - padded_size

    def _write_to_spill_file(self, spill_offset: int, data: memoryview) -> None:
        assert self._spill_file
        while data:
            written_bytes = os.pwrite(self._spill_file.fileno(), data, spill_offset)
            spill_offset, data = spill_offset + written_bytes, data[written_bytes:]

    def _close_part(self, part: _Part) -> None:
        self._ready_parts[part.extent.start] = self._open_parts.pop(part.extent.start)
        self._closed_ranges.add(part.extent.start, part.extent.stop)

    def _pop_part_for_new_writer(self) -> _Part | None:
        max_writer_count = MAX_WRITER_THREADS if self._next_offset is None else 1
        return self._pop_ready_part() if self._writer_count < max_writer_count else None

    def _pop_ready_part(self) -> _Part | None:
        start = next(iter(self._ready_parts), -1) if self._next_offset is None else self._next_offset
        part = None if self._job.failure else self._ready_parts.pop(start, None)
        if part and self._next_offset is not None:
            self._next_offset = part.extent.stop
        return part

    def _run_writer(self, part: _Part | None) -> None:
        while part:
            try:
                self._write_part(
                    part.extent.start, self._get_part_data(part), part.filled_bytes == len(part.extent)
                )
                self._job.record_activity_or_raise()
            except BaseException as error:
                self._job.record_failure(error)
            with self._state_changed:
                self._release_part(part)
                part = self._pop_ready_part()
                self._writer_count -= part is None
                self._state_changed.notify_all()

    def _get_part_data(self, part: _Part) -> Bytes:
        if (
            part.buffer
            and part.filled_bytes < len(part.extent)
            and part.filled_bytes <= _MAX_COPIED_PART_BYTES
        ):
            # The sink may retain a short part until commit, and a view would pin the whole buffer.
            return part.buffer[: part.filled_bytes]
        if part.buffer:
            return memoryview(part.buffer)[: part.filled_bytes]
        assert self._spill_file
        return memoryview(mmap.mmap(self._spill_file.fileno(), part.filled_bytes, offset=part.spill_offset))

    def _release_part(self, part: _Part) -> None:
        if part.buffer:
            self._buffered_bytes -= len(part.extent)
            buffer_pool.release(part.buffer)
            part.buffer = None
        elif part.filled_bytes == len(part.extent):  # the sink may retain a short part until commit
            self._free_spill_offsets[len(part.extent)].append(part.spill_offset)


def _reject_part(_offset: int, _data: Bytes, _is_whole: bool) -> None:
    raise TransferProtocolError("data arrived after the end of the upload")


def _build_overlap_error() -> TransferProtocolError:
    return TransferProtocolError("blocks overlap, and this storage cannot write a byte twice")
