"""The `[[export]]` tables."""

import posixpath
import re
from typing import Annotated, Any

from msgspec import Meta, field

from gftpd.config.events import EventsSection
from gftpd.config.field_types import Count, Seconds, Section
from gftpd.config.scitags import MAX_SCITAG, MIN_SCITAG

_KAFKA_TOPIC = re.compile(r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}")


class Export(Section, frozen=True):
    path: str
    dsi: str = "posix"
    options: dict[str, Any] = field(default_factory=dict)
    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    delete: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    write_once: bool = False
    provisional: tuple[str, ...] = ("*.rucio.upload", ".tmp.*", "*.partial")
    recursive_delete: bool = True
    require_encryption: bool = False
    quota_bytes: Annotated[int, Meta(ge=0, le=1 << 60)] | None = None
    max_operations: Count = 2048
    max_transfers: Count | None = None
    priority: Annotated[int, Meta(ge=-100, le=100)] = 0
    recall_timeout: Seconds | None = None
    pin_lifetime: Seconds = 86_400
    scitag: Annotated[int, Meta(ge=MIN_SCITAG, le=MAX_SCITAG)] | None = None
    events: EventsSection | None = None

    def __post_init__(self) -> None:
        if (
            not self.path.startswith("/")
            or self.path.startswith("//")
            or posixpath.normpath(self.path) != self.path
        ):
            raise ValueError(f'path: expected an absolute path such as "/data", got {self.path!r}')
        if self.delete and not self.write_once:
            raise ValueError("delete: applies only with write_once = true; otherwise every writer may delete")
        if self.events and self.events.kafka and not _KAFKA_TOPIC.fullmatch(self.topic):
            raise ValueError(f"events.topic: expected only letters, digits and ._-, got {self.topic!r}")

    @property
    def name(self) -> str:
        """`path` as a single word, such as "lsst-raw" for /lsst/raw."""
        return self.path.strip("/").replace("/", "-") or "root"

    @property
    def topic(self) -> str:
        """The Kafka topic of the export's events."""
        return (self.events and self.events.topic) or self.name
