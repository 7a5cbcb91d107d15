import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from gftpd.dsi import Failure
from gftpd.runtime.buffers import BufferPool
from gftpd.runtime.job import Job
from gftpd.storage import assembler
from gftpd.storage.assembler import PartAssembler, SpillArea

PART_BYTES = 4096


@pytest.fixture(autouse=True)
def limit_upload_to_two_buffers(monkeypatch):
    monkeypatch.setattr(assembler, "MAX_UPLOAD_BUFFER_BYTES", 2 * PART_BYTES)


def get_part_extent(offset):
    start = offset - offset % PART_BYTES
    return range(start, start + PART_BYTES)


class AssemblerFixture:
    """An assembler whose sink appends (offset, data, is_whole) to `parts`."""

    def __init__(self, directory, is_ordered=True, spill_bytes=100 * PART_BYTES):
        self.parts, self.job, self.spill = [], Job(), SpillArea(str(directory), spill_bytes)
        next_offset = 0 if is_ordered else None
        self.assembler = PartAssembler(get_part_extent, self.record_part, next_offset, self.spill, self.job)
        self.write = self.assembler.write

    def record_part(self, offset, data, is_whole):
        self.parts.append((offset, bytes(data), is_whole))


@pytest.mark.parametrize("is_ordered", [True, False])
def test_shuffled_blocks_from_several_threads_are_delivered_as_parts(tmp_path, is_ordered):
    generator = random.Random(1)
    for _ in range(40):
        content = generator.randbytes(
            generator.choice([12 * PART_BYTES, generator.randrange(50, 12 * PART_BYTES)])
        )
        boundaries = sorted(generator.sample(range(1, len(content)), generator.randrange(30)))
        blocks = [
            (start, content[start:end])
            for start, end in zip([0, *boundaries], [*boundaries, len(content)], strict=True)
        ]
        generator.shuffle(blocks)
        upload = AssemblerFixture(tmp_path, is_ordered)

        with ThreadPoolExecutor(len(blocks)) as pool:
            list(pool.map(upload.write, *zip(*blocks, strict=True)))
        upload.assembler.flush_parts(len(content))

        assert (upload.parts if is_ordered else sorted(upload.parts)) == [
            (start, content[start : start + PART_BYTES], start + PART_BYTES <= len(content))
            for start in range(0, len(content), PART_BYTES)
        ]


def test_out_of_order_parts_spill_up_to_quota_and_release_it(tmp_path):
    upload = AssemblerFixture(tmp_path, spill_bytes=3 * PART_BYTES)
    upload.write(PART_BYTES, bytes(5 * PART_BYTES))

    with pytest.raises(Failure, match=r"exceeds limits\.spill_bytes \(12288\)"):
        upload.write(6 * PART_BYTES, b"x")
    upload.assembler.flush_parts(None)
    upload.assembler.release_resources()
    upload.spill.reserve_bytes(3 * PART_BYTES)

    assert (upload.parts, list(tmp_path.iterdir())) == ([], [])


def test_ordered_data_is_not_spilled(tmp_path):
    upload = AssemblerFixture(tmp_path, spill_bytes=0)

    upload.write(0, bytes(50 * PART_BYTES))
    upload.assembler.flush_parts(50 * PART_BYTES)

    assert len(upload.parts) == 50


@pytest.mark.parametrize(
    ("is_ordered", "max_pending_parts"), [(True, 2), (False, assembler.MAX_WRITER_THREADS + 2)]
)
def test_ordered_data_stays_few_parts_ahead_of_sink(tmp_path, monkeypatch, is_ordered, max_pending_parts):
    monkeypatch.setattr(assembler, "MAX_UPLOAD_BUFFER_BYTES", 100 * PART_BYTES)
    upload, pending_counts = AssemblerFixture(tmp_path, is_ordered), []

    for index in range(50):
        upload.write(index * PART_BYTES, bytes(PART_BYTES))
        pending_counts.append(index + 1 - len(upload.parts))
    upload.assembler.flush_parts(50 * PART_BYTES)

    assert max(pending_counts) <= max_pending_parts


@pytest.mark.parametrize("offset", [5, PART_BYTES + 5], ids=["delivered", "open"])
def test_overlapping_write_is_rejected(tmp_path, offset):
    upload = AssemblerFixture(tmp_path)
    upload.write(0, bytes(PART_BYTES + 10))

    with pytest.raises(Failure, match="overlap"):
        upload.write(offset, b"x")


def test_last_part_with_gap_is_not_delivered(tmp_path):
    upload = AssemblerFixture(tmp_path)

    upload.write(0, b"a")
    upload.write(2, b"c")
    upload.assembler.flush_parts(3)

    assert upload.parts == []


def test_sink_error_fails_job_and_stops_delivery(tmp_path):
    class FailingFixture(AssemblerFixture):
        def record_part(self, *part):
            super().record_part(*part)
            raise Failure("full")

    upload = FailingFixture(tmp_path)

    upload.write(PART_BYTES, bytes(PART_BYTES))
    upload.write(0, bytes(PART_BYTES))
    upload.assembler.flush_parts(2 * PART_BYTES)

    assert (str(upload.job.failure), len(upload.parts)) == ("full", 1)


def test_release_frees_sink_without_garbage_collection(tmp_path):
    upload = AssemblerFixture(tmp_path)
    part_assembler, sink_reference = upload.assembler, weakref.ref(upload)

    part_assembler.flush_parts(0)
    part_assembler.release_resources()
    del upload

    assert sink_reference() is None


def test_upload_completes_while_stalled_uploads_hold_whole_budget(tmp_path, monkeypatch):
    pool = BufferPool(3 * PART_BYTES)
    monkeypatch.setattr(assembler, "buffer_pool", pool)
    stalled_uploads = [AssemblerFixture(tmp_path) for _ in range(5)]
    for stalled_upload in stalled_uploads:
        stalled_upload.write(0, b"x")
    upload = AssemblerFixture(tmp_path, spill_bytes=PART_BYTES)
    content = random.Random(1).randbytes(20 * PART_BYTES)

    upload.write(0, content)
    upload.assembler.flush_parts(len(content))
    spare_buffer = pool.try_acquire(1)

    assert b"".join(data for _, data, _ in upload.parts) == content
    assert spare_buffer is None
