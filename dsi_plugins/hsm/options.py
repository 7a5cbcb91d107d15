"""The settings of an `hsm` export."""

import os
from typing import Annotated

from msgspec import Meta

from gftpd.dsi import Options

Arguments = Annotated[tuple[str, ...], Meta(min_length=1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]


class HsmOptions(Options, frozen=True):
    root: str
    archive_command: Arguments
    recall_command: Arguments
    remove_command: Arguments
    mount_point: str | None = None
    batch_size: Annotated[int, Meta(ge=1, le=1000)] = 100
    max_commands: Annotated[int, Meta(ge=1, le=100)] = 2
    """The limit for each of the three commands, on all hosts together."""
    command_timeout: Seconds = 4 * 3600
    """How long a command may run without printing a result."""
    high_watermark: Fraction = 0.9
    low_watermark: Fraction = 0.8
    space_timeout: Seconds = 3600
    archive_delay: Annotated[float, Meta(ge=0, le=1e9)] = 30
    retry_delay: Seconds = 300
    scan_interval: Seconds = 3600
    poll_interval: Seconds = 1

    def __post_init__(self) -> None:
        for name in ("archive_command", "recall_command", "remove_command"):
            if not os.path.isabs(program := getattr(self, name)[0]):
                raise ValueError(f"{name}: the program must be an absolute path, got {program!r}")
        if not os.path.isabs(self.root):
            raise ValueError("root must be an absolute path")
        if self.low_watermark > self.high_watermark:
            raise ValueError(
                f"low_watermark ({self.low_watermark}) exceeds high_watermark ({self.high_watermark})"
            )
