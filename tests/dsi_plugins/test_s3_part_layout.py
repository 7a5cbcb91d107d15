import errno

import pytest

from dsi_plugins.s3.part_layout import MIB, PartLayout

GIB, TIB = 1 << 30, 1 << 40


@pytest.mark.parametrize("is_announced", [True, False])
@pytest.mark.parametrize("size", [1, 32 * MIB, 9000 * 8 * MIB + 1, 100 * GIB, 5 * TIB])
def test_parts_of_up_to_5_tib_are_within_s3_limits(size, is_announced):
    parts = PartLayout(size if is_announced else None).list_parts(size)

    *full_parts, last_part = parts.values()
    assert list(parts) == list(range(1, len(parts) + 1))
    assert len(parts) <= 10_000
    assert all(5 * MIB <= len(part) <= 5 * GIB for part in full_parts)
    assert [part.start for part in parts.values()] == [0, *(part.stop for part in full_parts)]
    assert last_part.stop == size


def test_file_far_larger_than_announced_fits():
    parts = PartLayout(1).list_parts(TIB)

    assert len(parts) <= 10_000


@pytest.mark.parametrize("announced_size", [10 * GIB, None])
def test_parts_of_10_gib_are_at_most_16_mib(announced_size):
    parts = PartLayout(announced_size).list_parts(10 * GIB)

    assert max(map(len, parts.values())) <= 16 * MIB


def test_offset_beyond_last_part_raises_efbig():
    with pytest.raises(OSError) as caught:
        PartLayout(None).locate_part(100 * TIB)

    assert caught.value.errno == errno.EFBIG


@pytest.mark.parametrize(("announced_size", "size"), [(None, 78 * GIB), (5 * TIB, 5 * TIB)])
def test_parts_are_equal_if_store_requires_it(announced_size, size):
    parts = PartLayout(announced_size, accepts_unequal_parts=lambda: False).list_parts(size)

    *full_parts, _ = parts.values()
    assert len(parts) <= 10_000
    assert len(set(map(len, full_parts))) == 1
