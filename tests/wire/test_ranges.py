"""Range arithmetic, against sets of integers and zlib."""

import random
import zlib

import pytest

from gftpd.wire.extents import ExtentSet, combine_adler32
from gftpd.wire.ranges import MAX_OFFSET, RangeSet, clamp_range


def make_random_ranges(generator):
    starts = [generator.randrange(60) for _ in range(generator.randrange(8))]
    return [(start, start + generator.randrange(12)) for start in starts]


def to_offset_set(byte_ranges):
    return {offset for start, end in byte_ranges for offset in range(start, end)}


def test_range_set_merges_added_ranges():
    generator = random.Random(1)
    for _ in range(1000):
        ranges, byte_ranges = RangeSet(), make_random_ranges(generator)
        for byte_range in byte_ranges:
            ranges.add(*byte_range)
        edges = [edge for byte_range in ranges for edge in byte_range]
        assert edges == sorted(set(edges))
        assert to_offset_set(ranges) == to_offset_set(byte_ranges)
        assert (ranges.total, ranges.end) == (
            len(to_offset_set(byte_ranges)),
            max(to_offset_set(byte_ranges), default=-1) + 1,
        )
        assert list(RangeSet.parse(str(ranges) or "0")) == list(RangeSet(byte_ranges)) == list(ranges)


def test_find_gaps_returns_complement():
    generator = random.Random(2)
    for _ in range(1000):
        byte_ranges, window = make_random_ranges(generator), sorted(generator.choices(range(80), k=2))
        gaps = RangeSet(byte_ranges).find_gaps(*window)
        assert to_offset_set(gaps) == to_offset_set([window]) - to_offset_set(byte_ranges)
        assert gaps == list(RangeSet(gaps))
        assert RangeSet(byte_ranges).contains_ranges([window]) == (not gaps)


def test_bare_offset_parses_as_range_from_zero():
    assert list(RangeSet.parse("7")) == [(0, 7)]
    assert list(RangeSet.parse(f"20-{MAX_OFFSET}, 0-5")) == [(0, 5), (20, MAX_OFFSET)]


@pytest.mark.parametrize("text", ["", "-1", "5-", "9-3", "1,,2", "1-2-3", "0x10", "\u0663", str(2**63)])
def test_parse_rejects_malformed_range_list(text):
    with pytest.raises(ValueError, match="expected an offset"):
        RangeSet.parse(text)


def test_clamp_range_limits_to_file_size():
    windows = [
        clamp_range(10, *offset_and_length)
        for offset_and_length in [(2, 3), (2, None), (8, 9), (11, 1), (4, 0)]
    ]
    assert windows == [(2, 5), (2, 10), (8, 10), (10, 10), (4, 4)]


def test_combine_adler32_equals_adler32_of_concatenation():
    generator = random.Random(3)
    samples = [b"", b"\xff" * 65521, bytes(65522), *(generator.randbytes(size) for size in (1, 300, 200_000))]
    for first in samples:
        for second in samples:
            combined = combine_adler32(zlib.adler32(first), zlib.adler32(second), len(second))
            assert combined == zlib.adler32(first + second)


def test_extents_in_any_order_give_adler32_of_file():
    generator = random.Random(4)
    for _ in range(300):
        content = generator.randbytes(generator.randrange(20, 3000))
        cuts = sorted(generator.sample(range(1, len(content)), generator.randrange(12)))
        byte_ranges = list(zip([0, *cuts], [*cuts, len(content)], strict=True))
        generator.shuffle(byte_ranges)
        extents = ExtentSet()
        for start, end in byte_ranges:
            assert not extents.is_whole(len(content))
            extents.add(start, end, zlib.adler32(content[start:end]))
        assert extents.is_whole(len(content))
        assert extents.adler32 == f"{zlib.adler32(content):08x}"


def test_extent_has_adler32_unless_bytes_overlap():
    generator = random.Random(5)
    content = generator.randbytes(80)
    for _ in range(1000):
        byte_ranges = make_random_ranges(generator)
        extents = ExtentSet((start, end, zlib.adler32(content[start:end])) for start, end in byte_ranges)
        assert list(extents.to_range_set()) == list(RangeSet(byte_ranges))
        for start, end, value in extents:
            written = sum(last - first for first, last in byte_ranges if start <= first < end)
            assert value == (zlib.adler32(content[start:end]) if written == end - start else None)
