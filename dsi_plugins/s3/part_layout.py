"""Divides a file into at most 10,000 parts, whether or not its size is known.

Parts are buffered in memory, so they start small. They double in size at higher part numbers, which
also allows a client to send more than it announced.
"""

import errno
from collections.abc import Callable

from gftpd.dsi import Failure

MIB = 1 << 20
_MAX_PART_COUNT = 10_000
_MAX_PART_BYTES = 5 << 30
_MIN_PART_BYTES = 8 * MIB
_SINGLE_PUT_LIMIT_BYTES = 32 * MIB
"""A file that is announced as smaller is one short part, and therefore one PutObject request."""


class PartLayout:
    def __init__(
        self,
        file_size: int | None,
        min_part_bytes: int = _MIN_PART_BYTES,
        accepts_unequal_parts: Callable[[], bool] = lambda: True,
    ) -> None:
        """Compute the part sizes for `file_size`, which is None if it is unknown.

        `accepts_unequal_parts` is called only for an offset at which the part size would grow.
        """
        if file_size is None:
            part_counts = [1000] * 10
        else:
            part_counts = [9000] + [100] * 10
            is_single_put = file_size < _SINGLE_PUT_LIMIT_BYTES
            required_bytes = file_size + 1 if is_single_put else -(-file_size // part_counts[0])
            min_part_bytes = max(min_part_bytes, -(-required_bytes // MIB) * MIB)
        self._tiers = [
            (part_count, min(min_part_bytes << tier_index, _MAX_PART_BYTES))
            for tier_index, part_count in enumerate(part_counts)
        ]
        self._accepts_unequal_parts = accepts_unequal_parts

    def locate_part(self, offset: int) -> tuple[int, range]:
        """Return the number and the extent of the part that contains `offset`."""
        tiers, hint = self._tiers, ""
        part_count, part_bytes = tiers[0]
        if offset >= part_count * part_bytes and not self._accepts_unequal_parts():
            tiers = [(_MAX_PART_COUNT, part_bytes)]
            hint = "; this store requires equal parts, so announce the size with ALLO or Content-Length"
        first_number, tier_start = 1, 0
        for part_count, part_bytes in tiers:
            index = (offset - tier_start) // part_bytes
            if index < part_count:
                part_start = tier_start + index * part_bytes
                return first_number + index, range(part_start, part_start + part_bytes)
            first_number += part_count
            tier_start += part_count * part_bytes
        raise Failure(
            f"the file exceeds the {tier_start} bytes that fit in 10,000 S3 parts{hint}", errno.EFBIG
        )

    def list_parts(self, file_size: int) -> dict[int, range]:
        """Return the extent of each part of a file, by part number."""
        parts, offset = {}, 0
        while offset < file_size:
            part_number, extent = self.locate_part(offset)
            parts[part_number] = range(offset, min(extent.stop, file_size))
            offset = extent.stop
        return parts
