"""Implements the checksum algorithms, and computes the checksum of a stored file."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Protocol

from zlib_ng import zlib_ng

from gftpd.dsi import Bytes, Source
from gftpd.net.range_reader import RangeReader, read_ranges
from gftpd.runtime.job import Job
from gftpd.wire.extents import ExtentSet
from gftpd.wire.ranges import ByteRange, clamp_range

_MIN_PARALLEL_BYTES = 32 << 20
_MAX_THREADS = 4


class Digest(Protocol):
    def update(self, data: Bytes, /) -> None: ...
    def hexdigest(self) -> str: ...


def compute_adler32(data: Bytes) -> int:
    return zlib_ng.adler32(data)


class _IncrementalChecksum:
    def __init__(self, function: Callable[[Bytes, int], int], start: int) -> None:
        self._function, self._value = function, start

    def update(self, data: Bytes, /) -> None:
        self._value = self._function(data, self._value)

    def hexdigest(self) -> str:
        return f"{self._value:08x}"


def create_digest(algorithm: str) -> Digest:
    """Return a new digest for `algorithm`, which is a key of `gftpd.wire.checksums.ALGORITHMS`."""
    if algorithm == "adler32":
        return _IncrementalChecksum(zlib_ng.adler32, 1)
    if algorithm == "crc32c":
        import crc32c  # slow to import, and seldom requested

        return _IncrementalChecksum(crc32c.crc32c, 0)
    return hashlib.new(algorithm, usedforsecurity=False)


def compute_checksum(
    source: Source, algorithm: str, job: Job, offset: int = 0, length: int | None = None
) -> str:
    byte_range = clamp_range(source.size, offset, length)
    is_whole_file = byte_range == (0, source.size)
    if is_whole_file and (stored_value := source.checksum(algorithm)):
        return stored_value
    if (
        algorithm == "adler32"
        and source.fileno is not None
        and byte_range[1] - byte_range[0] > _MIN_PARALLEL_BYTES
    ):
        value = _compute_adler32_in_parallel(source, byte_range, job)
    else:
        with closing(read_ranges(source, [byte_range])) as chunks:
            value = _digest_chunks(chunks, algorithm, job)
    if is_whole_file:
        source.remember(algorithm, value)
    return value


def _digest_chunks(chunks: Iterable[Bytes], algorithm: str, job: Job) -> str:
    digest = create_digest(algorithm)
    for chunk in chunks:
        digest.update(chunk)
        job.add_progress(len(chunk))
    return digest.hexdigest()


def _compute_adler32_in_parallel(source: Source, byte_range: ByteRange, job: Job) -> str:
    """Return the Adler-32 of `byte_range`. The threads read adjacent ranges, which keeps disk order."""
    extents, extents_lock = ExtentSet(), threading.Lock()
    worker_group = Job()  # `job` may have other workers, which this function must not join

    def checksum_ranges() -> None:
        for read_range in reader:
            value = int(_digest_chunks(reader.read_chunks(read_range), "adler32", job), 16)
            with extents_lock:
                extents.add(read_range.start, read_range.end, value)
            worker_group.raise_if_failed()

    with RangeReader(source, [byte_range]) as reader:
        for _ in range(min(len(os.sched_getaffinity(0)), _MAX_THREADS) - 1):
            worker_group.start_worker(checksum_ranges)
        worker_group.run_and_join_workers(checksum_ranges)
    source.verify()
    return str(extents.adler32)
