"""The records that the state store holds.

They are stored formats. `UploadRecord` is stored by field name, so a renamed attribute keeps its key with
`field(name=...)`. `MarkerSummary` and `FileEvent` are stored by position.
"""

import time
from enum import StrEnum
from typing import Self

from msgspec import Struct, field

from gftpd.dsi import Entry, Identity
from gftpd.wire.extents import Extent
from gftpd.wire.ranges import RangeSet

MISSING_FILE_VERSION = ""
"""The value of `UploadRecord.base_version` if the destination did not exist."""


class UploadState(StrEnum):
    RUNNING = "running"
    INTERRUPTED = "idle"
    """Even without resumable data, the record prevents APPE and ESTO from changing the old file."""
    PUBLISHED = "published"
    """The record is retained for a while, so that a client that missed the 226 can repeat REST and STOR."""
    INVALIDATED = "void"
    """The record is retained so that its restart markers are not attributed to a later upload."""


class MarkerSummary(Struct, frozen=True, array_like=True):
    """A summary of the union of all restart markers that a client had at one time, relative to `origin`."""

    origin: int
    first_start: int
    first_end: int
    end: int
    byte_count: int

    @classmethod
    def from_ranges(cls, ranges: RangeSet, origin: int = 0) -> Self:
        return cls(origin, *next(iter(ranges), (0, 0)), ranges.end, ranges.total)

    def matches_restart_ranges(self, ranges: RangeSet) -> bool:
        """Return True if `ranges` are all acknowledged ranges, or only the first of them."""
        first = MarkerSummary(self.origin, self.first_start, self.first_end, self.first_end, self.first_end)
        return MarkerSummary.from_ranges(ranges) in (self, first)

    def matches_esto_offset(self, offset: int) -> bool:
        """Return True if ESTO could continue at `offset`. globus-url-copy may omit the origin from it."""
        return offset > 0 and offset in (self.origin, self.first_end, self.origin + self.first_end)


class UploadRecord(Struct, omit_defaults=True):
    id: str = field(name="name")
    path: str
    owner: Identity
    size: int | None = None
    """The size that the client announced."""
    state: UploadState = UploadState.RUNNING
    modified_time: float = field(name="touched", default_factory=time.time)
    has_staged_data: bool = field(name="occupies_storage", default=True)
    resume_token: str | None = field(name="token", default=None)
    is_rewritable: bool = field(name="rewritable", default=False)
    """True if the sink accepts a second write of the same bytes."""
    durable_extents: tuple[Extent, ...] = field(name="held", default=())
    acknowledged_extents: tuple[Extent, ...] = field(name="marked", default=())
    """The durable extents that restart markers have named."""
    marker_origin: int = field(name="origin", default=0)
    """The file offset that the client's restart markers count from."""
    marker_history: tuple[MarkerSummary, ...] = field(name="receipts", default=())
    """The latest values of `acknowledged_extents`, oldest first."""
    final_size_and_checksum: tuple[int, str | None] | None = field(name="sealed", default=None)
    """Set once all data has arrived, so the file may have been published."""
    stage: str | None = None
    """The name of the staging file, if it is not `id`."""
    moved_path: str | None = None
    """Replaces `path` for removing the staged data, after a parent directory was renamed."""
    base_version: str | None = None
    """The destination's version at the start, or after publishing. None unless the DSI is a `LockingDSI`."""
    has_unknown_predecessor: bool = False
    """True if the upload replaced a staging file whose restart markers another endpoint may have sent."""
    endpoint: str = ""
    """In a cluster, the id of the endpoint that ran the upload last."""

    @property
    def is_unfinished(self) -> bool:
        return self.state in (UploadState.RUNNING, UploadState.INTERRUPTED)

    @property
    def was_published(self) -> bool:
        return self.final_size_and_checksum is not None and not self.is_unfinished

    def is_owned_by(self, identity: Identity) -> bool:
        return (self.owner.user, self.owner.subject) == (identity.user, identity.subject)

    def clear_extents(self) -> None:
        """Make the record useless for a resume. Its staged data is then removed."""
        self.durable_extents, self.acknowledged_extents, self.final_size_and_checksum = (), (), None

    def mark_invalidated(self) -> None:
        """Set the state to INVALIDATED, and remove what a resume could use."""
        if self.state is UploadState.PUBLISHED and self.final_size_and_checksum:
            # A restart from a marker that covers the whole file sends no data, so it can corrupt nothing.
            size = self.final_size_and_checksum[0]
            self.marker_history = tuple(marker for marker in self.marker_history if marker.byte_count < size)
            self.durable_extents = self.acknowledged_extents = ()
        elif self.state is UploadState.INTERRUPTED:
            self.clear_extents()
        self.state = UploadState.INVALIDATED


class FileEvent(Struct, array_like=True):
    id: str
    export: str
    path: str
    owner: Identity
    time: float
    size: int | None
    adler32: str | None
    """This and `size` are None until they are known."""
    is_published: bool = False
    """False while the event is pending: the file may be published at any time, or never."""
    replaced_file_fingerprint: str | None = None
    """For a rename, the version, size and time of the file that had the name before, or "" for none."""


def strip_credential(identity: Identity) -> Identity:
    """Return `identity` without its delegated proxy, which must never be stored."""
    return Identity(identity.user, identity.subject, identity.groups)


def get_file_fingerprint(entry: Entry | None) -> str:
    """Return the value for `FileEvent.replaced_file_fingerprint`."""
    return f"{entry.version} {entry.size} {entry.mtime}" if entry else ""
