import random

from gftpd.net import ascii_mode
from gftpd.net.range_reader import select_stripe_blocks
from gftpd.wire.ranges import RangeSet


def test_stripe_gets_requested_bytes_of_every_nth_block():
    generator = random.Random(1)
    for _ in range(500):
        byte_ranges = list(RangeSet(tuple(sorted(generator.choices(range(200), k=2))) for _ in range(3)))
        count, size = generator.randrange(1, 6), generator.randrange(1, 40)
        expected_offsets = [offset for byte_range in byte_ranges for offset in range(*byte_range)]
        for index in range(count):
            stripe_ranges = list(select_stripe_blocks(byte_ranges, index, count, size))
            assert all(start < end for start, end in stripe_ranges)
            assert [offset for byte_range in stripe_ranges for offset in range(*byte_range)] == [
                offset for offset in expected_offsets if offset // size % count == index
            ]


def test_ascii_mode_round_trips_with_any_fragmentation():
    generator = random.Random(2)
    for _ in range(500):
        content = bytes(generator.choices(b"\r\na", k=generator.randrange(12)))
        wire, written = b"".join(ascii_mode.encode_line_ends([content[:3], content[3:]])), {}
        converter = ascii_mode.AsciiDecoder(written.__setitem__)
        while wire:
            count = generator.randrange(1, 4)
            converter.write(0, memoryview(wire[:count]))
            wire = wire[count:]
        converter.flush()
        assert b"".join(written.values()) == content
        assert all(content.startswith(chunk, offset) for offset, chunk in written.items())
