"""An upload, from selecting and opening its sink to publishing it, for both protocols."""

import errno
import secrets
import time
from contextlib import AbstractContextManager
from functools import partial

from msgspec.structs import replace

from gftpd.auth.namespace import Namespace
from gftpd.dsi import (
    STAGE_PREFIX,
    Bytes,
    Direction,
    Failure,
    LockingSink,
    Order,
    Sink,
    Unsupported,
    Upload,
)
from gftpd.ipc.errors import get_errno
from gftpd.ipc.messages import ConfirmClient, RestartMarker, UploadParameters, UploadRequest, WriteMode
from gftpd.ipc.rpc_job import RpcJob
from gftpd.net.range_reader import read_ranges
from gftpd.net.receiving import TransferProtocolError
from gftpd.state.records import MISSING_FILE_VERSION, UploadRecord, UploadState, strip_credential
from gftpd.storage import checksums, write_once
from gftpd.storage.backends import run_cleanup
from gftpd.storage.duplicates import DuplicateSink, find_duplicate_of_upload, open_duplicate_sink
from gftpd.storage.export_operation import ExportOperation
from gftpd.storage.file_events import check_outbox_space, create_event, needs_event, record_event
from gftpd.storage.fingerprint import UploadFingerprint
from gftpd.storage.preconditions import Precondition, WriteOnceError
from gftpd.storage.publish import publish_sink
from gftpd.storage.restart import RestartError, plan_restart
from gftpd.storage.session import StorageSession
from gftpd.storage.sinks import (
    ComparingSink,
    InPlaceSink,
    open_comparing_sink,
    open_in_place_sink,
    open_published_file,
)
from gftpd.storage.upload_records import (
    UploadRecorder,
    get_staging_name,
    invalidate_interrupted_uploads,
    load_records,
)
from gftpd.storage.upload_writer import UploadWriter
from gftpd.wire.extents import Extent, ExtentSet
from gftpd.wire.ranges import RangeSet

_PEER_FAILURE_ERRNOS = (errno.ECONNABORTED, errno.ENOTCONN, errno.ETIMEDOUT, errno.ECANCELED, errno.EPROTO)
_PREVIOUS_ATTEMPT_TIMEOUT_SECONDS = 3.0
"""How long a resume waits for the previous attempt, which may not yet have noticed its disconnect."""
_PREVIOUS_ATTEMPT_POLL_SECONDS = 0.02
_MAX_UNRECORDED_BYTES = 64 << 10


class UploadOperation:
    """One upload: opens a sink, records its checkpoints, and publishes or aborts it.

    The caller writes to `writer` and then calls `commit` or `abort`, or it calls `commit_content`.
    """

    adler32: str | None = None
    """The checksum of the published file, if it is known."""
    version: str | None = None
    """The version of the published file, if it is known."""
    parameters: UploadParameters
    staging_name = ""
    """The name of the staging file, or "" for a change in place."""
    has_postponed_record = False
    """True while a small upload to a DSI without locks has no record. Using `writer` saves it.

    The record makes a resume after a crash fail instead of extending the old file. `commit_content` needs
    none if the client has had no preliminary reply: to it, a crash then equals a command that never arrived.
    """
    _recorder: UploadRecorder | None = None
    """The recorder of the upload, or None while it has no record."""
    _writer: UploadWriter | None = None
    _locking_sink: LockingSink | None = None
    """The sink, if it is a `LockingSink`. An `isinstance` test of an abstract class is slow."""
    _duplicate_sink: DuplicateSink | None = None
    """The sink, if the destination is a published file of a write-once export."""
    _fingerprint: UploadFingerprint | None = None
    """Set on a write-once export whose staged data cannot be read, in case a concurrent upload wins."""
    _has_unknown_predecessor = False

    def __init__(
        self,
        session: StorageSession,
        request: UploadRequest,
        job: RpcJob,
        precondition: Precondition | None = None,
    ) -> None:
        """Authorize `request` and open its sink. `precondition` is checked atomically with publishing."""
        self._session, self._request, self._job, self._precondition = session, request, job, precondition
        self._operation, sink = session.begin_operation(
            request.path, Namespace.authorize_write, job, self._open_sink
        )
        self._sink = sink
        if self._operation.export.quota_bytes is not None:
            self._reserve_quota()
        if self.parameters.mode is not WriteMode.STAGE or request.restart_ranges or request.checksum:
            try:
                self._start_writer()
            except BaseException as error:
                self.abort(error, has_started=False)
                raise

    @property
    def writer(self) -> UploadWriter:
        """The writer of the sink. It is created on first use, since `commit_content` usually needs none."""
        if self.has_postponed_record:
            self._save_postponed_record()
        return self._writer or self._start_writer()

    def set_expected_checksum(self, algorithm: str, value: str) -> None:
        """Supply the value of the request's checksum, for a sender that knows it only after the data."""
        self._request = replace(self._request, checksum=(algorithm, value))

    def commit_content(self, content: Bytes, needs_version: bool = False) -> None:
        """Write `content`, which is all the data of this request, and commit."""
        sink, size, self.has_postponed_record = self._sink, len(content), False
        is_simple = (
            not (self._writer or self._fingerprint)
            and (sink.order is not Order.PARTS or size <= len(sink.part(0)))
            and self._request.size in (None, size)
        )
        try:
            if size:
                # A sink may retain a short last part, so it must not be a view of the receive buffer.
                data = content if sink.order is Order.ANY else bytes(content)
                (sink if is_simple else self.writer).write(0, data)
            self._job.add_progress(size)
            if is_simple:
                self._publish_file(size, f"{checksums.compute_adler32(content):08x}", needs_version)
        except BaseException as error:
            self.abort(error)
            raise
        if is_simple:
            self._operation.close()
        else:
            self.commit(needs_version=needs_version)

    def commit(self, needs_version: bool = False) -> None:
        """Verify the data and publish it, or abort the upload and raise.

        With `needs_version`, set `version` even if that costs a request to the store.
        """
        self.has_postponed_record = False
        writer, parameters = self.writer, self.parameters
        try:
            writer.finish_writes(
                writer.received_end if writer.received_end >= (parameters.file_size or 0) else None
            )
            self._job.raise_if_failed()
            stored_extents = writer.get_stored_extents()
            if self._request.is_stream_mode and stored_extents.end != parameters.expected_end:
                # No announced size shows that the data is complete, so the client must still be connected.
                self._job.report_and_wait(ConfirmClient())
            if parameters.is_partial and self._is_incomplete(stored_extents):
                self._suspend_partial_upload(stored_extents)
            else:
                self._verify_and_publish(stored_extents, needs_version)
        except BaseException as error:
            self.abort(error)
            raise
        self._operation.close()

    def abort(self, error: BaseException, has_started: bool = True) -> None:
        """Fail the job with `error`. Retain the data that arrived if a client could resume from it.

        `has_started` is False if the request failed before its client could send data.
        """
        writer, sink, cause = self._writer, self._sink, self._job.record_failure(error)
        try:
            is_retained = bool(self.parameters.durable_extents)
            if writer:
                run_cleanup(writer.finish_writes)
                # After a failure of the storage itself, only earlier checkpoints justify retaining the data.
                is_peer_failure = cause.errno in _PEER_FAILURE_ERRNOS and writer.has_unsynced_data
                if writer.is_resumable and (writer.durable_extents or is_peer_failure):
                    run_cleanup(writer.write_checkpoint)
                is_retained = writer.is_resumable and bool(writer.durable_extents)
            is_restartable = (has_started or is_retained) and self._request.checkpoint_interval is not None
            recorder = (
                self._get_or_create_recorder() if is_restartable and self.staging_name else self._recorder
            )
            run_cleanup(sink.suspend if is_retained else sink.abort)
            if recorder and isinstance(sink, ComparingSink):
                recorder.save_published(sink.size, sink.adler32, None)
            elif recorder and (is_restartable or recorder.may_be_stored):
                recorder.save_interrupted(is_retained, is_restartable)
        finally:
            self._operation.close(is_success=False)

    def _reserve_quota(self) -> None:
        """Reserve the announced size, or abort the upload and raise. The writer reserves further bytes."""
        operation, sink, parameters = self._operation, self._sink, self.parameters
        if isinstance(sink, ComparingSink | DuplicateSink):
            return
        get_old_size = partial(operation.get_file_size, operation.path)
        try:
            operation.reserve_quota(
                max(parameters.file_size or 0, parameters.expected_end or 0),
                sink.unchanged_size if isinstance(sink, InPlaceSink) else get_old_size,
            )
        except BaseException as error:
            self.abort(error, has_started=False)
            raise

    def _start_writer(self) -> UploadWriter:
        context = self._session.context
        self._writer = UploadWriter(self._sink, self.parameters, self._job, context, self._record_checkpoint)
        self._writer.reservation, self._writer.fingerprint = self._operation.reservation, self._fingerprint
        if self.parameters.mode is WriteMode.EXTEND:
            self._copy_published_file()
        return self._writer

    def _save_postponed_record(self) -> None:
        assert self._recorder
        self.has_postponed_record = False
        self._recorder.save_or_raise()
        # In a cluster, the save can reveal an upload that another endpoint has just recorded.
        invalidate_interrupted_uploads(
            self._operation, self._operation.full_path, self._recorder.record.owner
        )

    def _open_sink(self, operation: ExportOperation) -> Sink:
        request, export = self._request, operation.export
        if operation.path == "/":
            raise IsADirectoryError
        if export.events:
            check_outbox_space(operation)
        operation.start_transfer(Direction.RECEIVE, self._session.is_encrypted)
        if request.mode is WriteMode.STAGE and not request.restart_ranges:
            self.parameters = UploadParameters(request, WriteMode.STAGE, request.size, request.size)
            return self._create_staging_file(operation)
        records, unrecorded_state = self._wait_for_previous_attempt(operation)
        self.parameters, record = plan_restart(request, records, unrecorded_state)
        if record:
            return self._resume_upload(
                operation, record, next(other for other in records if other.id == record.id)
            )
        if self.parameters.mode is WriteMode.EXTEND:
            return self._create_staging_file(operation)
        return open_in_place_sink(operation, request)

    def _wait_for_previous_attempt(
        self, operation: ExportOperation
    ) -> tuple[list[UploadRecord], UploadState | None]:
        """Return the records and the state from `load_records` once none is running, or after a timeout."""
        deadline = time.monotonic() + _PREVIOUS_ATTEMPT_TIMEOUT_SECONDS
        while True:
            records, unrecorded_state, lease_seconds = load_records(operation, self._session.identity)
            states = (unrecorded_state, *(record.state for record in records))
            if UploadState.RUNNING not in states or time.monotonic() > deadline + lease_seconds:
                return records, unrecorded_state
            time.sleep(_PREVIOUS_ATTEMPT_POLL_SECONDS * (10 if lease_seconds else 1))
            self._job.record_activity_or_raise()

    def _create_staging_file(self, operation: ExportOperation) -> Sink:
        request, export, dsi, identity = (
            self._request,
            operation.export,
            operation.dsi,
            self._session.identity,
        )
        if export.write_once:
            entry = operation.find_entry(operation.path)
            is_whole_file = self.parameters.mode is WriteMode.STAGE
            if entry and is_whole_file and write_once.is_published_file(export, operation.path, entry):
                self._duplicate_sink = open_duplicate_sink(operation, entry, request, self._precondition)
                return self._duplicate_sink
            write_once.check_replaceable(export, operation.path, entry)
            if not operation.locking_dsi:
                self._fingerprint = UploadFingerprint()
        may_replace = request.replace and not export.write_once
        sink: Sink
        if locking_dsi := operation.locking_dsi:
            staging_name = get_staging_name(identity, operation.path)
            sink = self._locking_sink = locking_dsi.recv(
                operation.path,
                Upload(staging_name, request.size, None, may_replace, False, request.archive_metadata),
            )
            self.staging_name = sink.stage
            self._has_unknown_predecessor = sink.has_replaced_staging_file
        else:
            # Nothing in this storage would reveal the upload after a crash, so it needs a record.
            is_small = request.size is not None and request.size <= _MAX_UNRECORDED_BYTES
            self.has_postponed_record = (
                is_small
                and self.parameters.mode is WriteMode.STAGE
                # An interrupted upload is invalidated below, so this record must reject a resume instead.
                and operation.full_path not in operation.context.frontend.interrupted_paths
            )
            recorder = UploadRecorder(operation, self._create_record(operation))
            try:
                if not self.has_postponed_record:
                    recorder.save_or_raise()
                sink = dsi.recv(
                    operation.path,
                    Upload(
                        recorder.record.id, request.size, None, may_replace, False, request.archive_metadata
                    ),
                )
            except BaseException:
                if not self.has_postponed_record:
                    recorder.save_interrupted(has_staged_data=False, is_resumable=False)
                raise
            self._recorder, self.staging_name = recorder, recorder.record.id
        if operation.context.frontend.interrupted_paths:
            predecessors = invalidate_interrupted_uploads(
                operation, operation.full_path, strip_credential(identity)
            )
            self._has_unknown_predecessor &= not any(record.has_staged_data for record in predecessors)
        return sink

    def _resume_upload(
        self, operation: ExportOperation, record: UploadRecord, previous: UploadRecord
    ) -> Sink:
        """Replace `previous` with `record`, unless another session has changed it, and open its sink."""
        recorder = UploadRecorder(operation, record)
        try:
            recorder.save_or_raise(is_durable=True, expected_modified_time=previous.modified_time)
            sink = self._reopen_staging_file(operation, record)
        except BaseException:
            # The front end ignores this unless the save above, which may have timed out, took effect.
            UploadRecorder(operation, previous).try_save(expected_modified_time=record.modified_time)
            raise
        self._recorder, self.staging_name = recorder, record.stage or record.id
        self._locking_sink = sink if isinstance(sink, LockingSink) else None
        return sink

    def _reopen_staging_file(self, operation: ExportOperation, record: UploadRecord) -> Sink:
        final = record.final_size_and_checksum
        if record.resume_token is not None:
            may_replace = self._request.replace and not operation.export.write_once
            try:
                upload = Upload(record.stage or record.id, record.size, record.resume_token, may_replace)
                return operation.dsi.recv(operation.path, upload)
            except OSError as error:
                if get_errno(error) != errno.ENOENT:
                    raise
        if final and (final[1] or record.resume_token is None):
            return open_comparing_sink(operation, *final)
        raise RestartError("the staged data is gone, or this node's storage is not the same as the others'")

    def _copy_published_file(self) -> None:
        message = "there is no interrupted upload, and the REST offset is not the published file's size"
        source = open_published_file(self._operation, self._request.restart_offset, message)
        try:
            offset = 0
            for chunk in read_ranges(source, [(0, source.size)]):
                self.writer.write(offset, chunk)
                offset += len(chunk)
                self._job.record_activity_or_raise()
        finally:
            run_cleanup(source.close)

    def _create_record(self, operation: ExportOperation) -> UploadRecord:
        owner = strip_credential(self._session.identity)
        return UploadRecord(
            STAGE_PREFIX + secrets.token_hex(12), operation.full_path, owner, self._request.size
        )

    def _get_or_create_recorder(self) -> UploadRecorder:
        if self._recorder is None:
            sink, record = self._locking_sink, self._create_record(self._operation)
            assert sink
            record.stage, record.base_version = sink.stage, sink.base_version or MISSING_FILE_VERSION
            record.has_unknown_predecessor = self._has_unknown_predecessor
            self._recorder = UploadRecorder(self._operation, record)
        return self._recorder

    def _record_checkpoint(self, new_extents: tuple[Extent, ...]) -> None:
        """Save the record, and only then send a restart marker for `new_extents`."""
        writer, sink = self.writer, self._sink
        if writer.reservation and new_extents:
            writer.reservation.extend_to(new_extents[-1][1])  # secondary stripes may have written them
        acknowledged = new_extents if self._request.sends_markers else ()
        if not isinstance(sink, InPlaceSink | ComparingSink | DuplicateSink):
            recorder = self._get_or_create_recorder()
            if new_extents or recorder.record.resume_token != sink.token:
                recorder.record.resume_token, recorder.record.is_rewritable = (
                    sink.token,
                    writer.accepts_any_order,
                )
                acknowledged = recorder.save_checkpoint(writer.durable_extents, acknowledged)
        if acknowledged:
            origin = self._request.offset if self.parameters.is_partial else 0
            ranges = RangeSet((start - origin, end - origin) for start, end, _ in acknowledged)
            self._job.send_report(RestartMarker(tuple(ranges)))

    def _is_incomplete(self, stored_extents: ExtentSet) -> bool:
        return not stored_extents.is_whole(
            max(self.parameters.file_size or 0, stored_extents.end, self.writer.received_end)
        )

    def _suspend_partial_upload(self, stored_extents: ExtentSet) -> None:
        writer = self.writer
        end = max(writer.received_end, self.parameters.expected_end or 0)
        if not stored_extents.to_range_set().contains_ranges([(self._request.offset, end)]):
            raise TransferProtocolError("the data has a gap, or does not end where this storage can pause")
        writer.write_checkpoint()
        writer.sink.suspend()
        recorder = self._get_or_create_recorder()
        recorder.record.state = UploadState.INTERRUPTED
        recorder.save_or_raise(is_durable=True)

    def _verify_and_publish(self, stored_extents: ExtentSet, needs_version: bool) -> None:
        writer, sink, recorder = self.writer, self._sink, self._recorder
        checksum: str | None
        if isinstance(sink, ComparingSink):
            size, checksum = sink.size, sink.adler32
        else:
            self._check_complete(stored_extents)
            size, checksum = stored_extents.end, stored_extents.adler32
        was_resumable, writer.is_resumable = writer.is_resumable, False  # a resume would only fail again
        if self._request.checksum:
            _check_checksum(self._request.checksum, writer.digest.hexdigest() if writer.digest else checksum)
        if recorder and recorder.record.resume_token:
            recorder.record.final_size_and_checksum = size, checksum
            recorder.try_save()
        try:
            self._publish_file(size, None if isinstance(sink, InPlaceSink) else checksum, needs_version)
        except OSError as error:
            # A cancellation before the rename, or a failure of the state store, leaves the data intact.
            is_cancelled = error is self._job.failure and self._locking_sink is not None
            is_postponed = get_errno(error) == errno.EAGAIN and self._operation.is_preparing_commit
            writer.is_resumable = was_resumable and (is_cancelled or is_postponed)
            raise

    def _publish_file(self, size: int, adler32: str | None, needs_version: bool) -> None:
        operation = self._operation
        if operation.reservation:
            operation.reservation.confirm_size(size)
        if self._duplicate_sink:
            self._duplicate_sink.commit(size, adler32, False)
            self.version, self.adler32 = self._duplicate_sink.entry.version, adler32
            return
        try:
            self.version = publish_sink(
                operation,
                self._sink,
                self._locking_sink,
                size,
                adler32,
                self._request.replace,
                self._precondition,
                needs_version,
                self._lock_destination,
            )
        except WriteOnceError:  # a concurrent upload was published first
            entry = find_duplicate_of_upload(operation, self.staging_name, self._fingerprint)
            if not entry:
                raise
            run_cleanup(self._sink.abort)
            self.version = entry.version
        self.adler32 = adler32
        if operation.context.frontend.interrupted_paths and self.staging_name:
            invalidate_interrupted_uploads(operation, operation.full_path)
        if self._recorder and self._recorder.may_be_stored:
            self._record_published(self._recorder, size, adler32)

    def _lock_destination(self, size: int, adler32: str | None) -> AbstractContextManager[None]:
        """Return the context for publishing: the path lock, and the pending event if the file needs one."""
        operation, identity = self._operation, self._session.identity
        export, full_path = operation.export, operation.full_path
        if not (size and needs_event(export, operation.path)):
            return operation.hold_lock()
        file_size, adler32 = (size, adler32) if self.staging_name else (None, None)
        upload_id = self._recorder.record.id if self._recorder else ""
        event = create_event(export, full_path, identity, file_size, adler32, upload_id)
        return record_event(operation, event, identity, needs_lock=True)

    def _record_published(self, recorder: UploadRecorder, size: int, adler32: str | None) -> None:
        """Save the final record. An upload that had restart markers gets a last one for the whole file."""
        needs_marker = bool(size and recorder.record.marker_history) and not self.parameters.is_partial
        if needs_marker:
            recorder.add_marker(((0, size, None),))
        if (
            recorder.save_published(size, adler32, self.version)
            and needs_marker
            and self._request.sends_markers
        ):
            self._job.send_report(RestartMarker(((0, size),)))

    def _check_complete(self, stored_extents: ExtentSet) -> None:
        """Raise if `stored_extents` have a gap, or end before the announced or previously sent data."""
        parameters, received_end = self.parameters, max(stored_extents.end, self.writer.received_end)
        size = max(received_end, parameters.expected_end or 0)
        if not stored_extents.is_whole(size):
            if received_end < size:
                raise TransferProtocolError(f"the data ends after {received_end} of {size} bytes")
            raise TransferProtocolError(
                f"the data has a gap at byte {stored_extents.to_range_set().find_gaps(0, size)[0][0]}"
            )
        if parameters.expected_end is None and parameters.durable_extents:
            request_end = max(self._request.restart_offset, self.writer.received_end)
            if size == parameters.durable_extents[-1][1] > request_end:
                raise RestartError("the data is shorter than what the interrupted upload had sent")


def _check_checksum(expected: tuple[str, str], actual: str | None) -> None:
    algorithm, value = expected
    if actual is None:
        raise Unsupported("some bytes were sent twice, so the checksum cannot be verified")
    if actual != value:
        raise Failure(f"expected {algorithm} {value}, received {actual}", errno.EBADMSG)
