"""The options of a copy."""

from dataclasses import dataclass

from gftpd.wire.checksums import parse_algorithm
from gftpd.wire.ranges import MAX_OFFSET

_BOUNDS = {
    "streams": (1, 64),
    "concurrency": (1, 256),
    "retries": (0, 1_000_000),
    "offset": (0, MAX_OFFSET),
    "length": (0, MAX_OFFSET),
}


@dataclass(frozen=True, kw_only=True)
class CopyOptions:
    recursive: bool = False
    streams: int | None = None
    """The maximum number of connections per file and stripe. By default it depends on the latency."""
    concurrency: int | None = None
    """The maximum number of concurrent transfers. By default it depends on the protocol and the latency."""
    pipelining: bool = True
    striped: bool = False
    offset: int = 0
    length: int | None = None
    checksum: str | None = "adler32"
    """The algorithm that verifies each file, or None."""
    sync: bool = False
    """Skip files whose destination has the same size and `checksum`."""
    resume: bool = True
    retries: int = 5
    """The maximum number of consecutive retries of a file without progress."""
    preserve_times: bool = False
    """Give each file the modification time of its source."""
    dry_run: bool = False
    """Change nothing, and report each file that would be copied as `Planned`."""

    def __post_init__(self) -> None:
        for name, (minimum, maximum) in _BOUNDS.items():
            if (value := getattr(self, name)) is not None and not minimum <= value <= maximum:
                raise ValueError(f"{name} must be from {minimum} to {maximum}, not {value}")
        if self.recursive and (self.offset or self.length is not None):
            raise ValueError("a byte range applies to one file, not to a recursive copy")
        if self.checksum is not None:
            object.__setattr__(self, "checksum", parse_algorithm(self.checksum))
