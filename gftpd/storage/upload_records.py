"""Reads and writes the records of uploads, through the front end's state store."""

import hashlib
import time
from contextlib import suppress

from gftpd.dsi import STAGE_PREFIX, Failure, Identity, LockingDSI, StagingState
from gftpd.ipc.messages import FindUploads, InvalidateUploads, SaveUpload
from gftpd.state.records import MISSING_FILE_VERSION, MarkerSummary, UploadRecord, UploadState
from gftpd.storage.export_operation import ExportOperation
from gftpd.storage.restart import can_have_size, get_recent_markers
from gftpd.wire.extents import Extent, ExtentSet
from gftpd.wire.ranges import RangeSet

OPTIONAL_REQUEST_TIMEOUT_SECONDS = 5.0
"""The timeout of a request to the state store that its operation can succeed without."""
_MAX_MARKER_HISTORY = 64


def get_staging_name(identity: Identity, path: str) -> str:
    """Return the staging file name that every endpoint uses for uploads by `identity` to `path`."""
    key = f"{identity.user}\0{identity.subject}\0{path.rpartition('/')[2]}"
    return STAGE_PREFIX + hashlib.blake2s(key.encode("utf-8", "surrogatepass"), digest_size=12).hexdigest()


def invalidate_interrupted_uploads(
    operation: ExportOperation, full_path: str, owner: Identity | None = None
) -> tuple[UploadRecord, ...]:
    """Invalidate the interrupted uploads to `full_path`, and return their records.

    It costs no request if there are none.
    """
    frontend, on_wait = operation.context.frontend, operation.job.record_activity
    if full_path in frontend.interrupted_paths:
        with suppress(Failure):
            request = InvalidateUploads(full_path, owner)
            return frontend.send_request(request, on_wait, OPTIONAL_REQUEST_TIMEOUT_SECONDS).records
    return ()


def has_upload_record(directory: ExportOperation, record_id: str) -> bool:
    """Return True if `record_id` is an unfinished upload below the path of `directory`."""
    request = FindUploads(directory.full_path, is_directory=True)
    response = directory.context.frontend.send_request(
        request, directory.job.record_activity_or_raise, OPTIONAL_REQUEST_TIMEOUT_SECONDS
    )
    return any(record.id == record_id for record in response.records)


def load_records(
    operation: ExportOperation, identity: Identity
) -> tuple[list[UploadRecord], UploadState | None, float]:
    """Return the identity's records of the path, and the state of its staging file that has no record.

    Other endpoints change the storage without updating these records, so they are corrected from it.
    The third value is how many seconds a running record may outlast its endpoint, in a cluster.
    """
    dsi, path = operation.dsi, operation.path
    response = operation.context.frontend.send_request(
        FindUploads(operation.full_path), operation.job.record_activity_or_raise
    )
    records = [record for record in response.records if record.is_owned_by(identity)]
    lease_seconds = response.lease_seconds or 0.0
    if not isinstance(dsi, LockingDSI):
        return records, None, lease_seconds
    entry = operation.find_entry(path)
    version = entry.version if entry else MISSING_FILE_VERSION
    has_recorded_file = False
    for record in records:
        state = StagingState.ABSENT
        if record.has_staged_data and record.resume_token:
            state = dsi.get_staging_state(path, record.stage or record.id, record.resume_token)
        has_recorded_file |= state is not StagingState.ABSENT
        if record.state is not UploadState.RUNNING:
            _correct_record(record, state, version)
    if has_recorded_file:
        return records, None, lease_seconds
    state = dsi.get_staging_state(path, get_staging_name(identity, path))
    return records, None if state is StagingState.ABSENT else UploadState[state.name], lease_seconds


def _correct_record(record: UploadRecord, staging_state: StagingState, destination_version: str) -> None:
    """Update `record`, in memory, to match the state of its staging file and the destination's version."""
    has_new_destination = record.base_version not in (None, destination_version)
    if record.state is not UploadState.INTERRUPTED:
        if has_new_destination:
            record.mark_invalidated()
    elif staging_state is StagingState.RUNNING:
        record.state = UploadState.RUNNING
    elif staging_state is StagingState.INTERRUPTED:
        if has_new_destination:
            record.clear_extents()
    elif record.final_size_and_checksum is None:  # otherwise this upload may itself be the new destination
        record.clear_extents()
        if has_new_destination:
            record.mark_invalidated()


class UploadRecorder:
    """Updates the record of one running upload."""

    def __init__(self, operation: ExportOperation, record: UploadRecord) -> None:
        self.record = record
        self.may_be_stored = False
        """True once a save has been attempted."""
        self._operation = operation
        self._earlier_markers: list[MarkerSummary] | None = None
        self._unacknowledged_extents: tuple[Extent, ...] = ()

    def save_or_raise(self, is_durable: bool = False, expected_modified_time: float | None = None) -> None:
        """Save the record, or raise `Failure` with the cause."""
        self.record.modified_time, self.may_be_stored = time.time(), True
        request = SaveUpload(self.record, is_durable, expected_modified_time)
        self._operation.context.frontend.send_request(request, self._operation.job.record_activity_or_raise)

    def try_save(self, is_durable: bool = False, expected_modified_time: float | None = None) -> bool:
        """Save the record, even if the job has failed. Return False if the state store failed."""
        operation, self.record.modified_time, self.may_be_stored = self._operation, time.time(), True
        try:
            request = SaveUpload(self.record, is_durable, expected_modified_time)
            operation.context.frontend.send_request(
                request, operation.job.record_activity, OPTIONAL_REQUEST_TIMEOUT_SECONDS
            )
        except Failure:
            return False
        return True

    def save_checkpoint(
        self, durable_extents: tuple[Extent, ...], new_extents: tuple[Extent, ...]
    ) -> tuple[Extent, ...]:
        """Store `durable_extents`, and return those that a restart marker may name now.

        `new_extents` are the extents that the client has not been told of. They are withheld until the next
        checkpoint if the record cannot be saved, or if their marker would be ambiguous.
        """
        record = self.record
        record.durable_extents = durable_extents
        self._unacknowledged_extents += new_extents
        is_acknowledging = False
        with suppress(Failure):
            acknowledged = ExtentSet((*record.acknowledged_extents, *self._unacknowledged_extents))
            is_acknowledging = not self._is_ambiguous(acknowledged.to_range_set()) and bool(
                self._unacknowledged_extents
            )
        previous_extents, previous_history = record.acknowledged_extents, record.marker_history
        if is_acknowledging:
            self.add_marker(tuple(acknowledged))
        if not (self.try_save(is_durable=True) and is_acknowledging):
            record.acknowledged_extents, record.marker_history = previous_extents, previous_history
            return ()
        new_extents, self._unacknowledged_extents = self._unacknowledged_extents, ()
        return new_extents

    def add_marker(self, acknowledged: tuple[Extent, ...]) -> None:
        """Add a marker to the record's history. `acknowledged` is the union of all markers so far."""
        record, origin = self.record, self.record.marker_origin
        record.acknowledged_extents = acknowledged
        ranges = RangeSet((start - origin, end - origin) for start, end, _ in acknowledged)
        marker = MarkerSummary.from_ranges(ranges, origin)
        record.marker_history = (*record.marker_history[-_MAX_MARKER_HISTORY:], marker)

    def save_published(self, size: int, adler32: str | None, version: str | None) -> bool:
        """Record that the file was published. Return False if the state store failed."""
        record = self.record
        record.state, record.final_size_and_checksum = UploadState.PUBLISHED, (size, adler32)
        record.has_staged_data, record.resume_token, record.base_version = False, None, version
        record.durable_extents = ((0, size, None),)
        frontend = self._operation.context.frontend
        if record.marker_history or not frontend.lock_table:  # in a cluster, others must see it end at once
            return self.try_save()
        record.modified_time = time.time()
        frontend.send(0, SaveUpload(record))  # it only deletes the record
        return True

    def save_interrupted(self, has_staged_data: bool, is_resumable: bool) -> None:
        """Record that the upload ended unpublished. If not `is_resumable`, no client can return to it."""
        record = self.record
        record.state, record.has_staged_data = UploadState.INTERRUPTED, has_staged_data
        if not has_staged_data:
            record.resume_token = None
            record.clear_extents()
        if not is_resumable:
            record.mark_invalidated()
        self.try_save()

    def _is_ambiguous(self, acknowledged: RangeSet) -> bool:
        """Return True if a marker for `acknowledged` is among the last ones of an earlier upload.

        A resume from it could come from that upload's client, and would be rejected.
        """
        if self._earlier_markers is None:
            self._earlier_markers = self._load_earlier_markers()
        return any(marker.matches_restart_ranges(acknowledged) for marker in self._earlier_markers)

    def _load_earlier_markers(self) -> list[MarkerSummary]:
        """Return the last markers of the owner's ended uploads of the path, and invalidate published ones."""
        operation, own_record = self._operation, self.record
        request, job = FindUploads(own_record.path), operation.job
        response = operation.context.frontend.send_request(
            request, job.record_activity, OPTIONAL_REQUEST_TIMEOUT_SECONDS
        )
        others = [
            record
            for record in response.records
            if record.id != own_record.id and record.is_owned_by(own_record.owner)
        ]
        for record in others:
            if record.state is UploadState.PUBLISHED:
                record.mark_invalidated()
                UploadRecorder(operation, record).try_save(expected_modified_time=record.modified_time)
        earlier = (
            record for record in others if not record.is_unfinished and can_have_size(record, own_record.size)
        )
        return [marker for record in earlier for marker in get_recent_markers(record)]
