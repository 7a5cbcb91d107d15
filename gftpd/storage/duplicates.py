"""Recognizes a duplicate: an upload or a provisional file with the same bytes as a write-once file.

All bytes are compared, since two files with one Adler-32 are easy to find.
"""

import errno
import posixpath
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

from gftpd.dsi import Bytes, Entry, Order, Sink, Source, Unavailable
from gftpd.ipc.errors import get_errno
from gftpd.ipc.messages import UploadRequest
from gftpd.net.range_reader import read_ranges, read_small_range
from gftpd.storage import write_once
from gftpd.storage.backends import run_cleanup
from gftpd.storage.export_operation import ExportOperation
from gftpd.storage.fingerprint import UploadFingerprint
from gftpd.storage.preconditions import Precondition, WriteOnceError
from gftpd.wire.checksums import TRAILER_CHECKSUM

_MISMATCH_MESSAGE = f"{write_once.ERROR_MESSAGE}, and the published file has other content"


class _SequentialComparer:
    """Compares consecutive chunks with a source, which it reads as one stream."""

    def __init__(self, source: Source) -> None:
        self._chunks = read_ranges(source, [(0, source.size)])
        self._unread = memoryview(b"")

    def compare_next(self, data: Bytes) -> bool:
        """Return True if `data` equals the next bytes of the source, which must have that many."""
        remaining, is_equal = memoryview(data), True
        while remaining:
            self._unread = self._unread or memoryview(next(self._chunks))
            length = min(len(remaining), len(self._unread))
            is_equal &= bytes(remaining[:length]) == bytes(self._unread[:length])
            remaining, self._unread = remaining[length:], self._unread[length:]
        return is_equal

    def close(self) -> None:
        self._chunks.close()


class DuplicateSink(Sink):
    """Stores nothing, and commits only if the upload equals the published file.

    A difference is reported only after all data has arrived. An earlier error would let a client without a
    read grant guess the content byte by byte.
    """

    def __init__(self, operation: ExportOperation, entry: Entry, precondition: Precondition | None) -> None:
        self.entry, self._operation, self._precondition = entry, operation, precondition
        self._source = operation.open_source()
        self._is_open, self._has_mismatch = True, False
        # A request for each block would be slow on a remote store.
        self._comparer = _SequentialComparer(self._source) if self._source.fileno is None else None
        self.order = Order.SEQUENTIAL if self._comparer else Order.ANY

    def check_supplied_checksum(self, algorithm: str, value: str) -> None:
        """Reject the upload before its data moves if the published file has another stored checksum."""
        if self._source.checksum(algorithm) not in (None, value):
            raise WriteOnceError(_MISMATCH_MESSAGE)

    def write(self, offset: int, data: Bytes) -> None:
        end = offset + len(data)
        if end > self._source.size:
            raise WriteOnceError(_MISMATCH_MESSAGE)
        if self._comparer:
            is_equal = self._comparer.compare_next(data)
        else:
            is_equal = read_small_range(self._source, offset, end) == bytes(data)
        if not is_equal:
            self._has_mismatch = True

    def commit(self, size: int, adler32: str | None, replace: bool) -> None:
        operation = self._operation
        entry = operation.find_entry(operation.path)
        if self._precondition:
            self._precondition(entry)
        if not (entry and entry.version == self.entry.version and entry.size == self._source.size):
            raise Unavailable("the published file was removed during the upload; send the file again")
        self._source.verify()
        if self._has_mismatch or size != entry.size:
            raise WriteOnceError(_MISMATCH_MESSAGE)
        self.abort()

    def abort(self) -> None:
        if self._is_open:
            self._is_open = False
            if self._comparer:
                run_cleanup(self._comparer.close)
            run_cleanup(self._source.close)


def open_duplicate_sink(
    operation: ExportOperation, entry: Entry, request: UploadRequest, precondition: Precondition | None
) -> DuplicateSink:
    """Open the published file of `entry`. Raise `WriteOnceError` if `request` is known to differ from it."""
    if request.size not in (None, entry.size):
        raise WriteOnceError(_MISMATCH_MESSAGE)
    try:
        sink = DuplicateSink(operation, entry, precondition)
    except OSError as error:
        if get_errno(error) != errno.EACCES:
            raise
        raise WriteOnceError(write_once.ERROR_MESSAGE) from None
    try:
        if request.checksum and request.checksum[1] != TRAILER_CHECKSUM:
            sink.check_supplied_checksum(*request.checksum)
    except BaseException:
        sink.abort()
        raise
    return sink


def find_published_duplicate(operation: ExportOperation, path: str, published_path: str) -> Entry | None:
    """Return the entry of `published_path` if it is a published file with the same bytes as `path`."""
    return _find_matching_entry(operation, published_path, partial(_has_same_content, operation, path))


def find_duplicate_of_upload(
    operation: ExportOperation, staging_name: str, fingerprint: UploadFingerprint | None
) -> Entry | None:
    """Return the entry of the operation's path if a concurrent upload has published the same bytes there.

    Only the staging file of a `LockingSink` can be read. Any other upload needs its `fingerprint`.
    """
    if operation.locking_dsi:
        staging_path = posixpath.join(posixpath.dirname(operation.path), staging_name)
        return find_published_duplicate(operation, staging_path, operation.path)
    if fingerprint is None:
        return None

    def matches_fingerprint(path: str) -> bool:
        with closing(operation.dsi.send(path)) as source:
            return fingerprint.matches_source(source, operation.job)

    return _find_matching_entry(operation, operation.path, matches_fingerprint)


def _find_matching_entry(
    operation: ExportOperation, path: str, has_expected_content: Callable[[str], bool]
) -> Entry | None:
    """Return the entry of `path` if it is a published file for which `has_expected_content` holds."""
    entry = operation.find_entry(path)
    if not (entry and write_once.is_published_file(operation.export, path, entry)):
        return None
    try:
        return entry if has_expected_content(path) else None
    except OSError as error:
        if get_errno(error) not in (errno.ENOENT, errno.EACCES):
            raise
        return None


def _has_same_content(operation: ExportOperation, path: str, other_path: str) -> bool:
    with ExitStack() as stack:
        source, other = (
            stack.enter_context(closing(operation.dsi.send(name))) for name in (path, other_path)
        )
        if source.size != other.size:
            return False
        comparer = stack.enter_context(closing(_SequentialComparer(other)))
        is_equal = True
        for chunk in stack.enter_context(closing(read_ranges(source, [(0, source.size)]))):
            is_equal &= comparer.compare_next(chunk)
            operation.job.record_activity_or_raise()
        other.verify()
        return is_equal
