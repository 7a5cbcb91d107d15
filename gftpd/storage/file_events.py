"""Records the events of files before they are published, and the results afterwards."""

import errno
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gftpd.config.exports import Export
from gftpd.dsi import Failure, Identity, Unavailable
from gftpd.ipc.errors import get_errno
from gftpd.ipc.messages import AddEvents, ResolveEvents
from gftpd.runtime.job import Job
from gftpd.state.records import FileEvent, strip_credential
from gftpd.storage.context import StorageContext
from gftpd.storage.export_operation import ExportOperation
from gftpd.storage.lock_lease import LockLease
from gftpd.storage.write_once import has_provisional_name

NOT_PUBLISHED = errno.EPERM
"""An errno that proves to the front end that a file was not published."""
_RESOLVE_TIMEOUT_SECONDS = 5.0
_TIMEOUT_MARGIN_SECONDS = 1.0
"""Lets the timeout of the state store expire first, since its error names the cause."""


def needs_event(export: Export, path: str) -> bool:
    return export.events is not None and not has_provisional_name(export, path)


def check_outbox_space(operation: ExportOperation) -> None:
    if operation.export.path in operation.context.frontend.full_outboxes:
        raise Unavailable("this export's outbox of events is full (events.max_pending)")


def create_event(
    export: Export,
    full_path: str,
    identity: Identity,
    size: int | None,
    adler32: str | None,
    upload_id: str = "",
) -> FileEvent:
    """Return a pending event. Its id derives from `upload_id`, if any, so that a resume repeats it."""
    event_id = uuid.uuid5(uuid.NAMESPACE_URL, upload_id) if upload_id else uuid.uuid4()
    return FileEvent(
        str(event_id), export.path, full_path, strip_credential(identity), time.time(), size, adler32
    )


class PendingEvents:
    """The events of files that may be published between `wait_until_durable` and `send_results`."""

    is_durable = False
    _lease: LockLease | None = None

    def __init__(
        self,
        context: StorageContext,
        job: Job,
        events: list[FileEvent],
        identity: Identity,
        lock_paths: tuple[str, ...],
    ) -> None:
        """Start to lock `lock_paths` and to store `events`. Without paths, the caller holds their locks."""
        self._context, self._job = context, job
        self._request = context.frontend.start_request(AddEvents(events, identity, lock_paths))

    def wait_until_durable(self) -> None:
        if self.is_durable:
            return
        request, job = self._request, self._job
        timeout = self._context.limits.stall_timeout + _TIMEOUT_MARGIN_SECONDS
        try:
            lease_seconds = request.wait_for_response(job.record_activity_or_raise, timeout).lease_seconds
            if lease_seconds is not None:
                self._lease = LockLease(
                    self._context.frontend, request.call, job, request.start_time, lease_seconds
                )
                self._lease.start_enforcing()
        except Failure as error:
            job.raise_if_failed()
            raise Failure(f"the server cannot record the file's event: {error}", error.errno) from None
        self.is_durable = True

    def send_results(
        self, errnos: list[int], waits_for_save: bool, next_lock_holder: ExportOperation | None = None
    ) -> None:
        """Report an errno for each event, 0 if its file was published, and release or pass on the lock.

        Unless `waits_for_save`, a crash just after this call leaves the events in doubt, so the front end
        must be able to inspect their files without a delegated credential. In a cluster it always waits: a
        dead endpoint's locks can pass to other writers before its events are inspected.
        """
        self._request.ignore_response()
        if self._lease:
            self._lease.stop_enforcing()
        frontend, call = self._context.frontend, self._request.call
        if next_lock_holder:
            next_lock_holder.adopt_lock(call)
        message = ResolveEvents(call, errnos, keeps_lock=next_lock_holder is not None)
        if waits_for_save or self._lease:
            with suppress(Failure):  # the pending events are durable, and can be resolved from their files
                frontend.send_request(message, self._job.record_activity, _RESOLVE_TIMEOUT_SECONDS)
        else:
            frontend.send(0, message)


@contextmanager
def record_event(
    operation: ExportOperation, event: FileEvent, identity: Identity, needs_lock: bool
) -> Iterator[None]:
    """Store `event` durably, run the block that publishes its file, and report the result.

    With `needs_lock`, the same request takes the lock of the event's path for the block. If the block fails,
    the lock lasts until `operation.close`, since the store may still publish the file until it is aborted.
    """
    pending = PendingEvents(
        operation.context, operation.job, [event], identity, (event.path,) if needs_lock else ()
    )
    error_code, next_lock_holder = 0, None
    try:
        pending.wait_until_durable()
        yield
    except BaseException as error:
        error_code = get_errno(error) if pending.is_durable else NOT_PUBLISHED
        next_lock_holder = operation if needs_lock and pending.is_durable else None
        raise
    finally:
        pending.send_results([error_code], waits_for_save=True, next_lock_holder=next_lock_holder)
