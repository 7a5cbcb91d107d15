"""The events and the summary that a copy reports. Sizes are in bytes."""

from typing import NamedTuple


class Progress(NamedTuple):
    done: int
    total: int
    files_done: int
    files_total: int


class Retrying(NamedTuple):
    source: str
    destination: str
    cause: str
    kept: int
    """The bytes that the destination has confirmed, which are not sent again."""


class Copied(NamedTuple):
    source: str
    destination: str
    size: int
    resumed: int
    """The bytes that earlier attempts transferred."""
    checksum: str | None
    """The checksum that source and destination share, such as "adler32:0a1b2c3d"."""


class Skipped(NamedTuple):
    source: str
    destination: str
    size: int


class Planned(NamedTuple):
    """A file that a dry run would have copied."""

    source: str
    destination: str
    size: int


class Failed(NamedTuple):
    source: str
    destination: str
    error: OSError


Event = Progress | Retrying | Copied | Skipped | Planned | Failed


class Summary(NamedTuple):
    copied: int
    """In a dry run, this and `size` count the planned files."""
    skipped: int
    size: int
    """The total size of the copied files."""
    seconds: float
