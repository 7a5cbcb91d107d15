"""The restart rules: which interrupted upload, if any, a REST, ESTO or APPE continues."""

import copy
import errno
from collections.abc import Sequence

from gftpd.dsi import Failure, Unsupported
from gftpd.ipc.messages import UploadParameters, UploadRequest, WriteMode
from gftpd.state.records import MarkerSummary, UploadRecord, UploadState
from gftpd.wire.extents import Extent, ExtentSet
from gftpd.wire.ranges import MAX_OFFSET, RangeSet

_MARKERS_IN_FLIGHT = 4
"""A client that reconnects is assumed to have received one of this many latest markers."""


class RestartError(Failure):
    default_errno = errno.ERANGE


def plan_restart(
    request: UploadRequest, records: Sequence[UploadRecord], unrecorded_state: UploadState | None = None
) -> tuple[UploadParameters, UploadRecord | None]:
    """Return how to run `request`, and an updated copy of the record that it continues, if any.

    `records` are those of the identity's uploads to the path. `unrecorded_state` is the state of a staging
    file of that identity that no record describes, if there is one. Raise `RestartError` if the request
    could mix the bytes of two uploads, and EBUSY if the upload that it continues is still running.
    """
    if request.mode is WriteMode.APPEND and request.restart_ranges:
        raise Unsupported("APPE cannot follow REST")
    if request.mode is WriteMode.APPEND:
        if unrecorded_state or any(record.is_unfinished for record in records):
            raise RestartError(
                "your upload to this name was interrupted, and APPE would add to the old file; send it again"
            )
        record = None
    else:
        select_record = _select_for_esto if request.mode is WriteMode.PATCH else _select_for_rest
        record = select_record(request, records)
    if record:
        return _plan_resume(request, copy.copy(record))
    if unrecorded_state:
        raise RestartError(
            "your upload to this name was interrupted, and this endpoint has no restart record of it;"
            " send the file again"
        )
    if request.mode is WriteMode.STAGE:
        return UploadParameters(request, WriteMode.EXTEND, request.size, request.size), None
    if request.checksum:
        raise Unsupported("a change in place cannot be verified before it is made")
    extents = tuple((start, end, None) for start, end in request.restart_ranges)
    return UploadParameters(request, request.mode, request.size, durable_extents=extents), None


def get_recent_markers(record: UploadRecord) -> tuple[MarkerSummary, ...]:
    return record.marker_history[-_MARKERS_IN_FLIGHT:]


def can_have_size(record: UploadRecord, size: int | None) -> bool:
    return record.size is None or size in (None, record.size)


def _plan_resume(request: UploadRequest, record: UploadRecord) -> tuple[UploadParameters, UploadRecord]:
    is_partial = request.mode is WriteMode.PATCH
    if request.offset != record.marker_origin:
        record.marker_origin, record.acknowledged_extents = request.offset, ()
    if record.is_rewritable and record.resume_token and not is_partial:
        if record.size is None:  # this attempt alone determines where the file ends
            record.durable_extents = _truncate_extents(record.durable_extents, request.restart_offset)
            record.acknowledged_extents = _truncate_extents(
                record.acknowledged_extents, request.restart_offset
            )
        if tuple(ExtentSet(record.acknowledged_extents).to_range_set()) == request.restart_ranges:
            # The other bytes are sent again, and an extent that is written twice loses its checksum.
            record.durable_extents = record.acknowledged_extents
    record.state = UploadState.RUNNING
    if is_partial:
        expected_end = request.size and request.offset + request.size
    else:
        expected_end = request.size if record.size is None else record.size
    if record.is_rewritable and not request.checksum:
        _drop_checksums_before_rewrite(request, record, (is_partial and expected_end) or MAX_OFFSET)
    extents = record.durable_extents
    return UploadParameters(request, WriteMode.STAGE, expected_end, record.size, extents, is_partial), record


def _drop_checksums_before_rewrite(request: UploadRequest, record: UploadRecord, end: int) -> None:
    """Remove the checksums from `record` if `request`, which ends at `end`, sends durable bytes again.

    After a crash they would otherwise describe bytes that were overwritten. `UploadWriter` never
    overwrites extents that still have their checksums.
    """
    origin = request.offset
    omitted_ranges = RangeSet((start + origin, stop + origin) for start, stop in request.restart_ranges)
    if any(
        adler32 is None or omitted_ranges.find_gaps(max(start, origin), min(stop, end))
        for start, stop, adler32 in record.durable_extents
    ):
        record.durable_extents = tuple((start, stop, None) for start, stop, _ in record.durable_extents)
        record.acknowledged_extents = tuple(
            (start, stop, None) for start, stop, _ in record.acknowledged_extents
        )


def _select_for_rest(request: UploadRequest, records: Sequence[UploadRecord]) -> UploadRecord | None:
    def could_be_resumed_upload(record: UploadRecord) -> bool:
        final = record.final_size_and_checksum if record.state is UploadState.PUBLISHED else None
        is_at_published_end = final is not None and final[0] == request.restart_offset
        return record.is_unfinished or (
            _matches_marker(request, record.marker_history) and not is_at_published_end
        )

    if request.is_stream_mode and not any(map(could_be_resumed_upload, records)):
        return None  # the client took the offset from SIZE
    # On a resume, clients announce either the file's size or the number of remaining bytes.
    total_size = (request.size or 0) + RangeSet(request.restart_ranges).total
    records = [
        record
        for record in records
        if can_have_size(record, request.size) or can_have_size(record, total_size)
    ]
    candidates = [
        record
        for record in records
        if record.is_unfinished or _matches_marker(request, record.marker_history)
    ]
    return _select_unambiguous_record(request, candidates, records)


def _select_for_esto(request: UploadRequest, records: Sequence[UploadRecord]) -> UploadRecord | None:
    unfinished = [record for record in records if record.is_unfinished]
    prefix = RangeSet([(0, request.offset)])
    candidates = [
        record
        for record in unfinished
        if _has_gap_at(record, request.offset)
        or _matches_marker(request, record.marker_history)
        or (_reaches_announced_end(request, record) and _has_durable_ranges(record, prefix))
    ]
    if not candidates and not any(
        record.marker_history or _reaches_announced_end(request, record) for record in unfinished
    ):
        invalidated = (record for record in records if record.state is UploadState.INVALIDATED)
        if any(_matches_marker(request, record.marker_history) for record in invalidated):
            raise RestartError("the upload that this ESTO continues has been replaced; send the file again")
        return None
    record = _select_unambiguous_record(request, candidates, records)
    # globus-url-copy continues at the end of its first range even if that range does not start at 0.
    if _matches_marker(request, record.marker_history) and not _has_durable_ranges(record, prefix):
        raise RestartError(
            f"bytes before offset {request.offset} are missing; send them first, or the whole file again"
        )
    return record


def _select_unambiguous_record(
    request: UploadRequest, candidates: Sequence[UploadRecord], records: Sequence[UploadRecord]
) -> UploadRecord:
    """Return the one candidate that `request` can refer to. The protocol has no upload identifiers."""
    ranges = RangeSet((start + request.offset, end + request.offset) for start, end in request.restart_ranges)
    covering = [record for record in candidates if _has_durable_ranges(record, ranges)]
    if not covering:
        raise RestartError("no interrupted upload by this user contains those bytes; send the file again")
    matching = [record for record in covering if _matches_marker(request, record.marker_history)]
    selected, *alternatives = matching or covering
    others = [record for record in records if record is not selected]
    if matching:
        is_ambiguous = any(_matches_marker(request, get_recent_markers(record)) for record in others)
    else:
        is_ambiguous = selected.has_unknown_predecessor or any(record.marker_history for record in others)
    if alternatives or is_ambiguous:
        raise RestartError(
            "those bytes may belong to another of your uploads to this name; send the file again"
        )
    if selected.state is UploadState.RUNNING:
        raise Failure("that upload is still running", errno.EBUSY)
    return selected


def _matches_marker(request: UploadRequest, markers: Sequence[MarkerSummary]) -> bool:
    """Return True if the client could have derived its restart point from one of `markers`."""
    if request.mode is WriteMode.PATCH:
        return any(marker.matches_esto_offset(request.offset) for marker in markers)
    ranges = RangeSet(request.restart_ranges)
    return any(marker.matches_restart_ranges(ranges) for marker in markers)


def _reaches_announced_end(request: UploadRequest, record: UploadRecord) -> bool:
    """Detect `globus-url-copy -df`, which continues a put from the bytes that it sent, not from a marker."""
    return request.offset > 0 and request.offset + (request.size or 0) == record.size


def _has_durable_ranges(record: UploadRecord, ranges: RangeSet) -> bool:
    return bool(record.durable_extents) and ExtentSet(record.durable_extents).to_range_set().contains_ranges(
        ranges
    )


def _has_gap_at(record: UploadRecord, offset: int) -> bool:
    if offset == 0:
        return bool(record.durable_extents) and record.durable_extents[0][0] > 0
    return any(end == offset for _, end, _ in (*record.durable_extents, *record.acknowledged_extents))


def _truncate_extents(extents: tuple[Extent, ...], size: int) -> tuple[Extent, ...]:
    return tuple(
        (start, min(end, size), adler32 if end <= size else None)
        for start, end, adler32 in extents
        if start < size
    )
