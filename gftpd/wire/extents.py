"""Tracks the received extents of a file and their Adler-32, in any order of arrival."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from operator import itemgetter

from gftpd.wire.ranges import RangeSet

_MODULUS = 65521
_get_start, _get_end = itemgetter(0), itemgetter(1)

Extent = tuple[int, int, int | None]
"""Start, end, and the Adler-32 of those bytes: None once any of them was written twice."""


def combine_adler32(first: int, second: int, second_length: int) -> int:
    """Return the Adler-32 of two concatenated byte strings, given the Adler-32 of each."""
    first_sum = (first & 0xFFFF) - 1
    low = first_sum + (second & 0xFFFF)
    high = (first >> 16) + (second >> 16) + second_length * first_sum
    return high % _MODULUS << 16 | low % _MODULUS


class ExtentSet:
    def __init__(self, extents: Iterable[Extent] = ()) -> None:
        self._extents: list[Extent] = []
        if extents:
            self.update(extents)

    def __iter__(self) -> Iterator[Extent]:
        return iter(self._extents)

    def __len__(self) -> int:
        return len(self._extents)

    def update(self, extents: Iterable[Extent]) -> None:
        for extent in extents:
            self.add(*extent)

    def add(self, start: int, end: int, adler32: int | None) -> None:
        if start >= end:
            return
        extents = self._extents
        if not extents:
            extents.append((start, end, adler32))
            return
        first = bisect_left(extents, start, key=_get_end)
        stop = bisect_right(extents, end, first, key=_get_start)
        for other_start, other_end, other_adler32 in extents[first:stop]:
            if adler32 is None or other_adler32 is None:
                adler32 = None
            elif other_end == start:
                adler32 = combine_adler32(other_adler32, adler32, end - start)
            elif other_start == end:
                adler32 = combine_adler32(adler32, other_adler32, other_end - other_start)
            else:
                adler32 = None
            start, end = min(start, other_start), max(end, other_end)
        extents[first:stop] = [(start, end, adler32)]

    @property
    def end(self) -> int:
        return self._extents[-1][1] if self._extents else 0

    @property
    def adler32(self) -> str | None:
        """The Adler-32 in hex, or None if there are several extents or a byte was written twice."""
        if not self._extents:
            return "00000001"
        value = self._extents[0][2]
        return None if value is None or len(self._extents) > 1 else f"{value:08x}"

    def to_range_set(self) -> RangeSet:
        return RangeSet((start, end) for start, end, _ in self._extents)

    def is_whole(self, size: int) -> bool:
        """Return True if the extents are exactly the bytes from 0 to `size`."""
        return self.end == size and (size == 0 or self._extents[-1][0] == 0)
