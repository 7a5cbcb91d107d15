"""Runs the archive and remove commands. A failed job is logged, and repeated after `retry_delay`."""

import os
import threading
import uuid
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

import msgspec
from msgspec.structs import replace as replace_fields

from dsi_plugins.hsm import records
from dsi_plugins.hsm.buffer import DiskBuffer
from dsi_plugins.hsm.job_queue import Job
from dsi_plugins.hsm.records import ArchiveRecord
from dsi_plugins.hsm.site_command import SiteCommandRunner, logger
from dsi_plugins.posix import versions
from gftpd.dsi import Cancellation, Failure, Locality, unwrap_result


class _PreparedFile(NamedTuple):
    job: Job
    link_path: str
    link_context: ExitStack
    record: ArchiveRecord
    """The record to store when the command confirms the file."""


class _ArchiveRunningError(Exception):
    """The file is being archived under another path: it was renamed, or has a second hard link."""


class Archiver:
    def __init__(self, buffer: DiskBuffer, runner: SiteCommandRunner, stop_signal: Cancellation) -> None:
        self._buffer, self._runner, self._stop_signal = buffer, runner, stop_signal
        self._running_ids: set[str] = set()
        """A second command for one id could destroy the copy that the first one has confirmed."""
        self._lock = threading.Lock()

    def archive_batch(self, jobs: list[Job]) -> None:
        files: dict[str, _PreparedFile] = {}
        requests, options = {}, self._buffer.options
        with ExitStack() as stack:
            for job in jobs:
                link_context = stack.enter_context(ExitStack())
                try:
                    file = self._prepare_file(job, link_context)
                    if file is None:
                        link_context.close()
                        self._finish_job(job)
                    else:
                        requests[file.record.id], files[file.record.id] = _build_request(file), file
                except _ArchiveRunningError:
                    delay_seconds = max(options.archive_delay, options.poll_interval)
                    self._buffer.archive_queue.postpone_job(job.key, delay_seconds)
                except OSError as error:
                    link_context.close()
                    self._fail_job(job, error)
            for archive_id, result in stack.enter_context(closing(self._runner.run_batch(requests))):
                file = files[archive_id]
                try:
                    with file.link_context:
                        location = unwrap_result(result).location
                        _store_record(file.link_path, replace_fields(file.record, location=location))
                    self._finish_job(file.job)
                except OSError as error:
                    self._fail_job(file.job, error)

    def _prepare_file(self, job: Job, link_context: ExitStack) -> _PreparedFile | None:
        """Link the file and compute its checksums. Return None if it needs no archive command."""
        with ExitStack() as lock_context:
            try:
                file = lock_context.enter_context(self._buffer.lock_file(job.path))
            except OSError as error:
                if error.errno in records.MISSING_FILE_ERRNOS:
                    return None
                raise
            if file.locality is not Locality.DISK:
                return None
            old_record = file.record or ArchiveRecord(uuid.uuid4().hex)
            with self._lock:
                if old_record.id in self._running_ids:
                    raise _ArchiveRunningError
                self._running_ids.add(old_record.id)
            link_context.callback(self._running_ids.remove, old_record.id)
            records.write_record(file.fd, old_record)
            stored_adler32 = versions.read_checksum(file.fd, file.posix_version)
            link_path = link_context.enter_context(self._buffer.create_link(file.directory_fd, file.name))
        with open(link_path, "rb", buffering=0) as content:
            adler32, sha256 = records.compute_checksums(
                content.fileno(), self._stop_signal.raise_if_cancelled
            )
        if stored_adler32 not in (None, adler32):
            raise Failure(
                f"the buffer's copy has the Adler-32 {adler32}, but the upload had {stored_adler32}"
            )
        record = replace_fields(
            old_record, version=file.version, size=file.status.st_size, adler32=adler32, sha256=sha256
        )
        if old_record.version and old_record.sha256 == sha256:  # only the mtime has changed
            _store_record(link_path, record)
            return None
        _store_record(link_path, replace_fields(record, version=""))
        return _PreparedFile(job, link_path, link_context, record)

    def _finish_job(self, job: Job) -> None:
        """Remove `job`, and queue it again for a version that was published while it existed."""
        self._buffer.archive_queue.remove_job(job.key)
        self._buffer.queue_if_unarchived(job.path)

    def _fail_job(self, job: Job, error: OSError) -> None:
        self._stop_signal.raise_if_cancelled()
        logger.error("cannot archive %s: %s", job.path, error)
        self._buffer.archive_queue.postpone_job(job.key, self._buffer.options.retry_delay)


def remove_batch(buffer: DiskBuffer, runner: SiteCommandRunner, jobs: list[Job]) -> None:
    with closing(runner.run_batch({job.key: {"location": job.location} for job in jobs})) as results:
        for archive_id, result in results:
            if isinstance(result, Failure):
                logger.error("cannot remove the tape copy %s: %s", archive_id, result)
                buffer.remove_queue.postpone_job(archive_id, buffer.options.retry_delay)
            else:
                buffer.remove_queue.remove_job(archive_id)


def _build_request(file: _PreparedFile) -> dict[str, object]:
    metadata, document = None, records.read_attribute(file.link_path, records.METADATA_ATTRIBUTE)
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        metadata = msgspec.json.decode(document or b"null")
    return records.describe_copy(file.record, file.job.path, file.link_path) | {"metadata": metadata}


def _store_record(link_path: str, record: ArchiveRecord) -> None:
    with open(link_path, "rb", buffering=0) as file:
        records.write_record(file.fileno(), record)
        os.fsync(file.fileno())
