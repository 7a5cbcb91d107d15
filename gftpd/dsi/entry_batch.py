"""Directory entries by column, so that a large listing needs no object and no Python call per entry."""

from collections.abc import Iterable, Iterator
from itertools import compress, islice
from operator import attrgetter
from typing import Self

from msgspec import Struct
from msgspec.structs import astuple

from gftpd.dsi.data_types import Entry

_BATCH_SIZE = 256
_get_fields = attrgetter(*Entry.__struct_fields__)  # a plugin's subclass of Entry may have more


class EntryBatch(Struct, frozen=True):
    """At least one entry. Each list holds one field of `Entry`, and all have the same length."""

    names: list[str]
    are_dirs: list[bool]
    sizes: list[int]
    mtimes: list[float]
    versions: list[str]
    modes: list[int | None]
    uids: list[int | None]
    gids: list[int | None]
    uniques: list[str | None]
    links: list[str | None]

    @classmethod
    def from_entries(cls, entries: Iterable[Entry]) -> Iterator[Self]:
        """Yield `entries` in batches of up to 256."""
        rows = map(_get_fields, entries)
        while columns := list(map(list, zip(*islice(rows, _BATCH_SIZE), strict=False))):
            yield cls(*columns)

    def __iter__(self) -> Iterator[Entry]:
        return map(Entry, *astuple(self))

    def select_entries(self, selectors: list[bool]) -> Self:
        """Return the batch of the entries whose element of `selectors` is True."""
        return type(self)(*(list(compress(column, selectors)) for column in astuple(self)))
