"""Transfers whole small files with one plugin call for each batch, for both protocols.

A batch has no sink or upload record, so it applies only where the export needs none. Its files share one lock
and one transaction for their events. It handles a prefix of its files, possibly none. The caller runs the
next file as a general transfer, which also finds and reports any error.
"""

import errno
from collections.abc import Callable, Sequence
from typing import cast

from gftpd.auth.namespace import Namespace
from gftpd.dsi import DSI, Direction, FileContent, LockingDSI, SmallUpload, StoredFile
from gftpd.runtime.job import Job
from gftpd.storage.checksums import compute_adler32
from gftpd.storage.export_operation import ExportSession
from gftpd.storage.file_events import NOT_PUBLISHED, PendingEvents, create_event, needs_event
from gftpd.storage.session import StorageSession
from gftpd.storage.upload_records import get_staging_name
from gftpd.wire.ranges import ByteRange


class SmallFileExport:
    """An export on which a session has the grant for one direction."""

    def __init__(self, session: StorageSession, path_prefix: str, export_session: ExportSession) -> None:
        self._context, self._identity, self._path_prefix = session.context, session.identity, path_prefix
        self._namespace = session.namespace
        self.export, dsi, self._operations = export_session
        self._dsi = cast(LockingDSI, dsi)  # any DSI for downloads

    def contains_path(self, path: str) -> bool:
        """Return True if `path` belongs to this export, and no reload has replaced the export."""
        return self._namespace is self._context.backends.namespace and path.startswith(self._path_prefix)

    def read_files(
        self, paths: list[str], max_bytes: int, job: Job, byte_range: ByteRange | None = None
    ) -> Sequence[FileContent]:
        """Return the content, or `byte_range`, of the leading `paths` that fit in `max_bytes` together."""
        if not (export_paths := self._begin_operation(paths, job)):
            return ()
        try:
            return self._dsi.read_small_files(export_paths, max_bytes, byte_range)
        finally:
            self._operations.discard(job)

    def store_files(
        self, paths: list[str], contents: Sequence[memoryview], job: Job, check_cancelled: Callable[[], None]
    ) -> list[tuple[str, str]]:
        """Publish `contents` at the leading `paths`. Return the version and Adler-32 of each stored file."""
        if not self._context.frontend.interrupted_paths.isdisjoint(paths):
            return []
        if not (export_paths := self._begin_operation(paths, job)):
            return []
        try:
            uploads = []
            for path, data in zip(export_paths, contents):  # noqa: B905
                stage = get_staging_name(self._identity, path)
                uploads.append(SmallUpload(path, stage, data, f"{compute_adler32(data):08x}"))
            if self.export.events:
                stored = self._store_with_events(tuple(paths[: len(uploads)]), uploads, job, check_cancelled)
            else:
                stored = self._dsi.store_small_files(uploads, not self.export.write_once, check_cancelled)
        finally:
            self._operations.discard(job)
        results, added_bytes = [], 0
        for upload, file in zip(uploads, stored):  # noqa: B905
            results.append((file.version, upload.adler32))
            added_bytes += len(upload.data) - file.replaced_size
        self._context.usage.changes.append((self.export.path, added_bytes))
        return results

    def _store_with_events(
        self,
        full_paths: tuple[str, ...],
        uploads: list[SmallUpload],
        job: Job,
        check_cancelled: Callable[[], None],
    ) -> Sequence[StoredFile]:
        """Store `uploads` under the lock of their `full_paths`, once their pending events are durable.

        The plugin writes the staging files meanwhile, and waits in the check that precedes its renames.
        """
        export, identity = self.export, self._identity
        events_by_index = {
            index: create_event(export, full_paths[index], identity, len(upload.data), upload.adler32)
            for index, upload in enumerate(uploads)
            if upload.data and needs_event(export, upload.path)
        }
        if not events_by_index or export.path in self._context.frontend.full_outboxes:
            return ()
        pending = PendingEvents(self._context, job, list(events_by_index.values()), identity, full_paths)

        def wait_and_check() -> None:
            pending.wait_until_durable()
            check_cancelled()
            job.check_commit_allowed()

        try:
            stored = self._dsi.store_small_files(uploads, not export.write_once, wait_and_check)
        except BaseException:
            error_code = errno.EIO if pending.is_durable else NOT_PUBLISHED  # any of them may be published
            pending.send_results([error_code] * len(events_by_index), waits_for_save=False)
            raise
        errnos = [0 if index < len(stored) else NOT_PUBLISHED for index in events_by_index]
        pending.send_results(errnos, waits_for_save=False)
        return stored

    def _begin_operation(self, paths: list[str], job: Job) -> list[str]:
        """Count `job` against `export.max_operations`, and return the leading `paths` within the export."""
        if self._namespace is not self._context.backends.namespace:
            return []
        prefix, export_paths = self._path_prefix, []
        for path in paths:
            if not path.startswith(prefix):
                break
            export_paths.append(path[len(prefix) - 1 :])
        if not export_paths or len(self._operations) >= self.export.max_operations:
            return []
        self._operations.add(job)
        return export_paths


def find_small_file_export(session: StorageSession, direction: Direction) -> SmallFileExport | None:
    """Return the export of the session's last transfer in `direction`, if batches may use it."""
    is_download = direction is Direction.SEND
    grant = session.find_last_grant(Namespace.authorize_read if is_download else Namespace.authorize_write)
    if not grant or session.context.fireflies:
        return None
    export, dsi, _ = grant[1]
    if type(dsi).trev is not DSI.trev or (export.require_encryption and not session.is_encrypted):
        return None
    if is_download:
        is_allowed = type(dsi).read_small_files is not DSI.read_small_files and not dsi.needs_read_lock
    else:
        is_allowed = LockingDSI in type(dsi).__mro__ and export.quota_bytes is None
    return SmallFileExport(session, *grant) if is_allowed else None
