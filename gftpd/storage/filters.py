"""Runs a `Filter` on a download or an upload.

An upload's filter comes before its `UploadOperation`. That therefore sees only the bytes to store, and its
checksums, quota, write-once comparison and event all describe those.
"""

import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager

from gftpd.dsi import Bytes, Filter, Source
from gftpd.net.range_reader import read_ranges
from gftpd.net.receiving import TransferProtocolError, Write
from gftpd.runtime.job import Job
from gftpd.storage.assembler import PartAssembler, SpillArea, get_ordered_part
from gftpd.storage.backends import run_cleanup


@contextmanager
def open_filter(filter_class: type[Filter], arguments: str) -> Iterator[Filter]:
    data_filter = filter_class(arguments)
    try:
        yield data_filter
    finally:
        run_cleanup(data_filter.close)


def read_filtered(source: Source, data_filter: Filter, job: Job) -> Generator[Bytes, None, None]:
    """Yield the filter's nonempty output for `source`, which is verified before `Filter.finish_stream`."""
    with closing(read_ranges(source, [(0, source.size)])) as chunks:
        for chunk in chunks:
            job.record_activity_or_raise()
            yield from filter(len, data_filter.process_chunk(chunk))
    yield from filter(len, data_filter.finish_stream())


class FilterWriter:
    """Passes consecutive blocks through a filter, and its output to `write_output`."""

    def __init__(self, data_filter: Filter, write_output: Write, job: Job) -> None:
        self._filter, self._write_output, self._job = data_filter, write_output, job
        self.input_bytes = self._output_bytes = 0

    def write(self, _offset: int, data: Bytes) -> None:
        self._write_chunks(self._filter.process_chunk(data))
        self.input_bytes += len(data)

    def finish_input(self, announced_size: int | None) -> None:
        """Write the filter's last output. Raise if the input was shorter than `announced_size`."""
        if self.input_bytes < (announced_size or 0):
            raise TransferProtocolError(f"the data ends after {self.input_bytes} of {announced_size} bytes")
        self._write_chunks(self._filter.finish_stream())

    def _write_chunks(self, chunks: Iterable[Bytes]) -> None:
        for chunk in chunks:
            self._job.record_activity_or_raise()
            if len(chunk):
                self._write_output(self._output_bytes, chunk)
                self._output_bytes += len(chunk)


@contextmanager
def reorder_blocks(writer: FilterWriter, spill_area: SpillArea, job: Job) -> Iterator[Write]:
    """Yield a thread-safe function that takes blocks in any order. On exit, `writer` has all of them."""
    received_end, lock = 0, threading.Lock()
    assembler = PartAssembler(
        get_ordered_part, lambda offset, data, _is_whole: writer.write(offset, data), 0, spill_area, job
    )

    def write_block(offset: int, data: Bytes) -> None:
        nonlocal received_end
        with lock:
            received_end = max(received_end, offset + len(data))
        assembler.write(offset, data)

    try:
        yield write_block
    except BaseException as error:
        job.record_failure(error)  # stops the assembler's thread
        raise
    finally:
        assembler.flush_parts(received_end)
        assembler.release_resources()
    job.raise_if_failed()
    if writer.input_bytes < received_end:
        raise TransferProtocolError(
            f"the data has a gap between bytes {writer.input_bytes} and {received_end}"
        )
