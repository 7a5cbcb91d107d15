"""Runs the recall command, and publishes each file that has the archived size and checksum."""

import errno
import os
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from msgspec.structs import replace as replace_fields

from dsi_plugins.hsm import records
from dsi_plugins.hsm.buffer import DiskBuffer, LockedFile
from dsi_plugins.hsm.evictor import Evictor
from dsi_plugins.hsm.job_queue import Job
from dsi_plugins.hsm.records import ArchiveRecord
from dsi_plugins.hsm.site_command import SiteCommandRunner, logger
from dsi_plugins.posix import locks
from dsi_plugins.posix.path_resolution import SAFE_OPEN_FLAGS, stat_regular_file
from gftpd.dsi import Cancellation, Failure, unwrap_result

RECALL_FILE_PREFIX = "recall"
_STUB_SAMPLE_BYTES = 64 << 10


class _Recall(NamedTuple):
    job: Job
    record: ArchiveRecord
    work_path: str


class Recaller:
    def __init__(
        self, buffer: DiskBuffer, runner: SiteCommandRunner, evictor: Evictor, stop_signal: Cancellation
    ) -> None:
        self._buffer, self._runner, self._evictor, self._stop_signal = buffer, runner, evictor, stop_signal

    def recall_batch(self, jobs: list[Job]) -> None:
        """Recall those `jobs` that fit into the buffer. The others stay queued, unless none fits in time."""
        recalls = {job.key: recall for job in jobs if (recall := self._prepare_recall(job))}
        try:
            reserved_keys = self._evictor.reserve_space(
                {key: recall.record.size for key, recall in recalls.items()},
                lambda: self._is_abandoned(recalls),
            )
        except Failure as error:
            for recall in recalls.values():
                self._fail_job(recall.job, error)
            return
        with ExitStack() as stack:
            pending = {key: recalls[key] for key in reserved_keys}
            for recall in pending.values():
                stack.callback(self._release_space, recall)
            requests = {
                key: records.describe_copy(recall.record, recall.job.path, recall.work_path)
                for key, recall in pending.items()
            }
            results = self._runner.run_batch(requests, lambda: self._is_abandoned(pending))
            for key, result in stack.enter_context(closing(results)):
                recall = pending.pop(key)
                try:
                    unwrap_result(result)
                    self._publish_file(recall)
                    self._buffer.recall_queue.remove_job(key)
                except OSError as error:
                    self._release_space(recall)  # on a full disk, this makes room for the error
                    self._fail_job(recall.job, error)
                else:
                    self._release_space(recall)

    def _prepare_recall(self, job: Job) -> _Recall | None:
        """Return None, and end `job`, if its path no longer leads to its stub or the file can never fit."""
        try:
            record = self._buffer.get_file_state(job.path).record
            if record and record.is_offline and record.id == job.key:
                self._evictor.check_capacity(record.size)
                return _Recall(job, record, self._buffer.state.make_work_path(RECALL_FILE_PREFIX))
        except OSError as error:
            if error.errno not in records.MISSING_FILE_ERRNOS:
                self._fail_job(job, error)
                return None
        self._buffer.recall_queue.remove_job(job.key)
        return None

    def _is_abandoned(self, recalls: dict[str, _Recall]) -> bool:
        return not any(map(self._buffer.recall_queue.has_job, recalls))

    def _publish_file(self, recall: _Recall) -> None:
        try:
            work_fd = os.open(recall.work_path, os.O_RDONLY | SAFE_OPEN_FLAGS)
        except FileNotFoundError:
            raise Failure("recall_command reported success, but wrote no file") from None
        status, expected = stat_regular_file(work_fd), recall.record
        try:
            if status.st_nlink != 1:
                raise Failure("recall_command made a hard link instead of a copy")
            if status.st_size != expected.size:
                message = f"recall_command wrote {status.st_size} bytes, but {expected.size} were archived"
                raise Failure(message, errno.EBADMSG)
            if records.compute_checksums(work_fd, self._stop_signal.raise_if_cancelled)[1] != expected.sha256:
                raise Failure("recall_command wrote other bytes than were archived", errno.EBADMSG)
            os.fchmod(work_fd, 0o600)
            os.fsync(work_fd)
            self._replace_stub(recall, work_fd)
        finally:
            os.close(work_fd)

    def _replace_stub(self, recall: _Recall, work_fd: int) -> None:
        """Do nothing if the stub was renamed, deleted or overwritten during the recall."""
        delay = locks.RetryDelay()
        while True:
            with ExitStack() as stack:
                try:
                    stub = stack.enter_context(self._buffer.lock_file(recall.job.path))
                except OSError as error:
                    if error.errno in records.MISSING_FILE_ERRNOS:
                        return
                    raise
                if stub.record != recall.record:
                    return
                if _was_written(stub, recall.record):
                    raise Failure("another program has written to the offline file in the disk buffer")
                if stub.is_replaceable:
                    if self._buffer.recall_queue.has_job(recall.job.key):
                        records.extend_pin(stub.fd, recall.job.pin_seconds)
                    online_record = replace_fields(recall.record, is_offline=False)
                    self._buffer.replace_inode(stub, recall.work_path, work_fd, online_record)
                    return
            try:
                delay.wait(locks.make_retry_error())
            except Failure:
                raise Failure("the offline file has several hard links in the disk buffer") from None

    def _release_space(self, recall: _Recall) -> None:
        with suppress(OSError):
            os.unlink(recall.work_path)
        self._evictor.release_space(recall.job.key)

    def _fail_job(self, job: Job, error: OSError) -> None:
        """Store `error` for the next `recall_files` call, unless the recall was cancelled."""
        self._stop_signal.raise_if_cancelled()
        if error.errno == errno.ECANCELED or not self._buffer.recall_queue.has_job(job.key):
            return
        logger.error("cannot recall %s: %s", job.path, error)
        message = str(error) if isinstance(error, Failure) else ""  # other messages contain host paths
        self._buffer.failed_recalls.add_job(Job(job.key, error=message, errno=error.errno or errno.EIO))
        self._buffer.recall_queue.remove_job(job.key)


def _was_written(stub: LockedFile, record: ArchiveRecord) -> bool:
    """Return True if `stub` holds data, of which it would be the only copy."""
    if stub.version == record.version:
        return False
    if stub.status.st_size != record.size:
        return True
    try:
        offset = os.lseek(stub.fd, 0, os.SEEK_DATA)
    except OSError as error:
        if error.errno == errno.ENXIO:
            return False
        raise
    return any(os.pread(stub.fd, _STUB_SAMPLE_BYTES, offset))  # NFSv3 reports holes as data
