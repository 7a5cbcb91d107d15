import random
import threading
import weakref

import pytest

from gftpd.dsi import Failure, Source
from gftpd.net import range_reader
from gftpd.net.range_reader import RangeReader, read_ranges
from gftpd.runtime.buffers import BufferPool
from gftpd.runtime.job import Job
from tests.support.processes import wait_until

RANGE_BYTES = 1000
DATA = random.Random(1).randbytes(20 * RANGE_BYTES + 7)


class FakeSource(Source):
    """A source with a fake clock, on which each read at or after offset `slow_from` takes one second."""

    size, piece_size, read_ahead = len(DATA), RANGE_BYTES, 4

    def __init__(self, monkeypatch, slow_from):
        self.now, self.slow_from, self.read_lengths, self.reader_threads = 0, slow_from, [], set()
        monkeypatch.setattr(range_reader, "monotonic", lambda: self.now)

    def read(self, offset, length):
        self.read_lengths.append(length)
        self.reader_threads.add(threading.current_thread())
        self.now += offset >= self.slow_from
        for start in range(offset, offset + length, 300):
            yield DATA[start : min(start + 300, offset + length)]


def read_all(source):
    return b"".join(map(bytes, read_ranges(source, [(0, len(DATA))])))


def test_fast_source_is_streamed_in_long_reads(monkeypatch):
    source = FakeSource(monkeypatch, slow_from=len(DATA))

    content = read_all(source)

    assert content == DATA
    assert source.read_lengths == [RANGE_BYTES, *[4 * RANGE_BYTES] * 4, 3 * RANGE_BYTES + 7]
    assert source.reader_threads == {threading.current_thread()}


def test_concurrent_streams_on_fast_source_get_single_ranges(monkeypatch):
    with RangeReader(FakeSource(monkeypatch, slow_from=len(DATA)), [(0, len(DATA))]) as reader:
        first_range, _second_range = next(reader), next(reader)
        list(reader.read_chunks(first_range))
        next_range = next(reader)

    assert next_range[:2] == (2 * RANGE_BYTES, 3 * RANGE_BYTES)


def test_slow_source_is_prefetched_up_to_read_ahead(monkeypatch):
    source = FakeSource(monkeypatch, slow_from=0)
    with RangeReader(source, [(0, len(DATA))]) as reader:
        next(iter(reader.read_chunks(next(reader))))
    assert source.read_lengths == [RANGE_BYTES] * 5


@pytest.mark.parametrize("slow_from", [0, 3 * RANGE_BYTES, len(DATA)])
@pytest.mark.parametrize("stream_count", [1, 12])
def test_streams_get_each_requested_byte_once(monkeypatch, slow_from, stream_count):
    spans = [(3, 2500), (2500, 2500), (2600, len(DATA))]
    chunks, job = [], Job()

    def read_ranges():
        for read_range in reader:
            chunks.append((read_range.start, b"".join(map(bytes, reader.read_chunks(read_range)))))

    with RangeReader(FakeSource(monkeypatch, slow_from), spans) as reader:
        for _ in range(stream_count - 1):
            job.start_worker(read_ranges)
        job.run_and_join_workers(read_ranges)
    assert b"".join(data for _, data in sorted(chunks)) == DATA[3:2500] + DATA[2600:]


@pytest.mark.parametrize(("length_error", "expected_message"), [(-1, "fewer"), (1, "more")])
def test_prefetched_range_of_wrong_length_fails(monkeypatch, length_error, expected_message):
    class WrongLengthSource(FakeSource):
        def read(self, offset, length):
            return super().read(offset, length + length_error * (offset == 2 * RANGE_BYTES))

    with pytest.raises(Failure, match=expected_message):
        read_all(WrongLengthSource(monkeypatch, slow_from=0))


@pytest.mark.parametrize("slow_from", [0, len(DATA)])
def test_abandoned_download_closes_reads_and_frees_buffers(monkeypatch, slow_from):
    open_offsets, acquired_buffers = set(), weakref.WeakSet()

    class TrackingSource(FakeSource):
        def read(self, offset, length):
            open_offsets.add(offset)
            try:
                yield from super().read(offset, length)
            finally:
                open_offsets.remove(offset)

    class TrackingBufferPool(BufferPool):
        def try_acquire(self, size, **options):
            acquired_buffers.add(buffer := super().try_acquire(size, **options))
            return buffer

    monkeypatch.setattr(range_reader, "buffer_pool", TrackingBufferPool())
    with RangeReader(TrackingSource(monkeypatch, slow_from), [(0, len(DATA))]) as reader:
        retained_chunks = iter(reader.read_chunks(next(reader)))
        next(retained_chunks)
        assert 0 in open_offsets
    assert open_offsets == set()
    wait_until(lambda: not acquired_buffers, "the buffers to be freed")


@pytest.mark.parametrize(("budget_bytes", "expected_read_count"), [(1, 1), (3 * RANGE_BYTES, 3)])
def test_read_ahead_stops_at_buffer_budget(monkeypatch, budget_bytes, expected_read_count):
    monkeypatch.setattr(range_reader, "buffer_pool", BufferPool(budget_bytes))
    stalled_source = FakeSource(monkeypatch, slow_from=0)

    with RangeReader(stalled_source, [(0, len(DATA))]) as stalled_reader:
        next(iter(stalled_reader.read_chunks(next(stalled_reader))))
        other_download = read_all(FakeSource(monkeypatch, slow_from=0))

    assert len(stalled_source.read_lengths) == expected_read_count
    assert other_download == DATA
