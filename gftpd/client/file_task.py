"""The state of one file in a copy."""

import posixpath
import secrets
import threading
from functools import cached_property
from typing import NamedTuple

from gftpd.client.location import Location
from gftpd.dsi import STAGE_PREFIX, Entry
from gftpd.runtime.job import Job
from gftpd.wire.extents import ExtentSet
from gftpd.wire.ranges import ByteRange, RangeSet, clamp_range

LARGE_FILE_BYTES = 32 << 20
"""A larger file is transferred alone and is resumable. Smaller files are batched, and restart from 0."""
MAX_PRELOADED_BYTES = 128 << 10
"""A file up to this size is read into memory, with the others of its batch, before it is sent."""


def make_staging_name() -> str:
    return STAGE_PREFIX + secrets.token_hex(12)


class FileRange(NamedTuple):
    """The byte range `window` of a file, or the whole file if `window` is None."""

    path: str
    window: ByteRange | None = None
    version: str | None = None
    size: int | None = None
    """With `version`, what the whole file must still have when it is opened."""


class FileTask:
    def __init__(
        self,
        source: Location,
        destination: Location,
        entry: Entry,
        offset: int = 0,
        length: int | None = None,
    ) -> None:
        self.source, self.destination = source, destination
        self.resume_token: str | None = None
        """Identifies a local staging file, whose name another copy may reuse, or a multipart upload."""
        self.sync_candidate: Entry | None = None
        """The destination's entry if it has the same size, so that `sync` may skip the file."""
        self.content: bytes | None = None
        """The whole source, during the transfer of a small file."""
        self.was_attempted = False
        self.failure_count = 0
        self.max_confirmed_bytes = 0
        """The highest confirmed byte count at the end of a failed attempt."""
        self._offset, self._length = offset, length
        self._lock = threading.Lock()
        self.reset_progress(entry)

    @cached_property
    def staging_name(self) -> str:
        """The hidden file name at the destination until the file is verified."""
        return make_staging_name()

    def compare_with(self, existing: Entry | None) -> None:
        """Make the task a sync candidate if `existing`, the destination's entry, is a file of its size."""
        if existing and not existing.is_dir and existing.size == self.size:
            self.sync_candidate = existing

    def reset_progress(self, entry: Entry) -> None:
        """Discard all progress, and use `entry` as the source's metadata."""
        self.entry = entry
        self.window = clamp_range(entry.size, self._offset, self._length)
        self.size = self.window[1] - self.window[0]
        self._confirmed_ranges = RangeSet()
        self._stored_parts = ExtentSet()
        self.source_checksums: dict[str, str] = {}
        """By algorithm. Kept across attempts, because they are expensive for a large file."""
        self.begin_attempt()

    def begin_attempt(self) -> None:
        self.resumed = self._count_confirmed_bytes()
        self.attempt_job = Job()
        """Counts the bytes of this attempt."""
        self.is_transferred = self.is_confirmed = self.is_published = False
        self.destination_checksums: dict[str, str] = {}
        self.verified_algorithm: str | None = None

    @property
    def is_complete(self) -> bool:
        return self.is_transferred and self.is_confirmed

    @property
    def is_large(self) -> bool:
        return self.size > LARGE_FILE_BYTES

    @property
    def is_preloaded(self) -> bool:
        return self.size == self.entry.size <= MAX_PRELOADED_BYTES

    @property
    def source_range(self) -> FileRange:
        window = None if self.size == self.entry.size else self.window
        return FileRange(self.source.path, window, self.entry.version, self.entry.size)

    @property
    def staging_path(self) -> str:
        return posixpath.join(posixpath.dirname(self.destination.path), self.staging_name)

    @property
    def progress(self) -> int:
        return min(
            self.size, max(self._count_confirmed_bytes(), self.resumed + self.attempt_job.bytes_transferred)
        )

    def _count_confirmed_bytes(self) -> int:
        if not self._confirmed_ranges:
            return 0
        with self._lock:
            return self._confirmed_ranges.total

    def get_confirmed_ranges(self) -> RangeSet:
        """Return the ranges that the destination has confirmed, relative to the start of `window`."""
        with self._lock:
            return RangeSet(self._confirmed_ranges)

    def confirm_range(self, start: int, end: int) -> None:
        with self._lock:
            self._confirmed_ranges.add(start, min(end, self.size))

    def confirm_part(self, start: int, end: int, adler32: int | None) -> None:
        """Confirm a range that cannot be read back before it is published, with its Adler-32."""
        with self._lock:
            self._stored_parts.add(start, end, adler32)
        self.confirm_range(start, end)

    def get_stored_parts(self) -> ExtentSet:
        with self._lock:
            return ExtentSet(self._stored_parts)

    def get_missing_ranges(self) -> list[ByteRange]:
        """Return the ranges that remain to be transferred, as offsets in the source file."""
        window_start = self.window[0]
        return [
            (window_start + start, window_start + end)
            for start, end in self.get_confirmed_ranges().find_gaps(0, self.size)
        ]
