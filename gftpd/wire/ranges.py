"""Sets of byte ranges, in the syntax of restart markers and REST."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

MAX_OFFSET = 2**63 - 1
_RANGE_PATTERN = re.compile(r"\s*(?:([0-9]{1,19})-)?([0-9]{1,19})\s*")

ByteRange = tuple[int, int]
"""Half-open: the first offset, and the one after the last."""


class RangeSet:
    """Sorted byte ranges that are neither overlapping nor adjacent."""

    def __init__(self, ranges: Iterable[ByteRange] = ()) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        for start, end in sorted(ranges):
            self.add(start, end)

    @classmethod
    def parse(cls, text: str) -> "RangeSet":
        """Parse "0-10,20-30", where a bare "n" means "0-n"."""
        ranges = []
        for item in text.split(","):
            match = _RANGE_PATTERN.fullmatch(item)
            if not match or not (start := int(match[1] or 0)) <= (end := int(match[2])) <= MAX_OFFSET:
                raise ValueError("expected an offset or a list of ranges such as 0-100,200-300")
            ranges.append((start, end))
        return cls(ranges)

    def __str__(self) -> str:
        return ",".join(f"{start}-{end}" for start, end in self)

    def __iter__(self) -> Iterator[ByteRange]:
        return zip(self._starts, self._ends, strict=True)

    def __len__(self) -> int:
        return len(self._starts)

    @property
    def end(self) -> int:
        return self._ends[-1] if self._ends else 0

    @property
    def total(self) -> int:
        return sum(self._ends) - sum(self._starts)

    def add(self, start: int, end: int) -> None:
        if start >= end:
            return
        first, stop = bisect_left(self._ends, start), bisect_right(self._starts, end)
        if first < stop:
            start, end = min(start, self._starts[first]), max(end, self._ends[stop - 1])
        self._starts[first:stop] = [start]
        self._ends[first:stop] = [end]

    def find_gaps(self, start: int, end: int) -> list[ByteRange]:
        """Return the ranges between `start` and `end` that are not in this set."""
        missing = []
        for index in range(bisect_right(self._ends, start), bisect_left(self._starts, end)):
            if start < self._starts[index]:
                missing.append((start, self._starts[index]))
            start = self._ends[index]
        if start < end:
            missing.append((start, end))
        return missing

    def contains_ranges(self, ranges: Iterable[ByteRange]) -> bool:
        return not any(self.find_gaps(start, end) for start, end in ranges)


def clamp_range(size: int, offset: int, length: int | None) -> ByteRange:
    """Return the part of a range that is within `size`. A `length` of None means up to the end."""
    return min(offset, size), size if length is None else min(offset + length, size)
