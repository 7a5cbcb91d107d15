"""Publishes a complete upload, with the lock and the conditions that its export and request need."""

import errno
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from gftpd.dsi import LockingSink, Sink
from gftpd.ipc.errors import get_errno
from gftpd.runtime.log import log_bug
from gftpd.storage import write_once
from gftpd.storage.export_operation import ExportOperation
from gftpd.storage.preconditions import Precondition, retry_on_conflict
from gftpd.storage.sinks import ComparingSink, InPlaceSink

_CommitSink = Callable[[bool, str | None], str | None]
"""Takes `may_replace` and `expected_version`, and returns the new version if it is known."""


def publish_sink(
    operation: ExportOperation,
    sink: Sink,
    locking_sink: LockingSink | None,
    size: int,
    adler32: str | None,
    may_replace: bool,
    precondition: Precondition | None,
    needs_version: bool,
    lock_destination: Callable[[int, str | None], AbstractContextManager[None]],
) -> str | None:
    """Publish the data of `sink` at the operation's path. Return its version, if that is known.

    `locking_sink` is `sink` if that is a `LockingSink`. It needs a path lock only for an export with events,
    or to replace a provisional file. `lock_destination(size, adler32)` holds it, and records any event.
    """
    export = operation.export
    needs_lock = not locking_sink or export.events or (export.write_once and locking_sink.base_version)
    if locking_sink and not (needs_lock or precondition):
        try:
            version: str | None = locking_sink.publish(
                size, adler32, may_replace and not export.write_once, None, operation.job.raise_if_failed
            )
            operation.context.usage.changes.append((export.path, size - locking_sink.replaced_size))
            return version
        except OSError as error:
            if not (export.write_once and get_errno(error) == errno.EEXIST):
                raise
            needs_lock = True  # a file has appeared during the upload, and it may be provisional
    commit_sink = partial(_commit_sink, operation, sink, locking_sink, size, adler32)
    check_and_commit = partial(
        _check_and_commit, operation, commit_sink, locking_sink is not None, may_replace, precondition
    )
    if not needs_lock:
        return retry_on_conflict(check_and_commit, may_replace)
    operation.is_preparing_commit = True
    with lock_destination(size, adler32):
        if precondition or (export.write_once and not isinstance(sink, ComparingSink)):
            version = retry_on_conflict(check_and_commit, may_replace)
        else:
            version = commit_sink(may_replace, None)
        if needs_version and version is None:
            version = _find_version(operation)
    return version


def _check_and_commit(
    operation: ExportOperation,
    commit_sink: _CommitSink,
    is_locking_sink: bool,
    may_replace: bool,
    precondition: Precondition | None,
) -> str | None:
    """Check the destination's current entry, and commit on the condition that it is unchanged."""
    entry = operation.find_entry(operation.path)
    if precondition:
        precondition(entry)
    if operation.export.write_once:
        write_once.check_replaceable(operation.export, operation.path, entry)
    # A name that was free must still be free, unless the path lock already guarantees that.
    is_lock_sufficient = not (is_locking_sink or operation.export.write_once)
    may_replace = may_replace and (entry is not None or is_lock_sufficient)
    return commit_sink(may_replace, entry.version if entry and may_replace else None)


def _commit_sink(
    operation: ExportOperation,
    sink: Sink,
    locking_sink: LockingSink | None,
    size: int,
    adler32: str | None,
    may_replace: bool,
    expected_version: str | None,
) -> str | None:
    operation.job.check_commit_allowed()
    operation.is_preparing_commit = False
    if locking_sink:
        version = locking_sink.publish(
            size, adler32, may_replace, expected_version, operation.job.check_commit_allowed
        )
        operation.record_usage_change(size - locking_sink.replaced_size)
        return version
    is_new_file = not isinstance(sink, InPlaceSink | ComparingSink)
    needs_stat = is_new_file and may_replace and not operation.dsi.reports_space_changes
    old_size = operation.get_file_size(operation.path) if needs_stat else 0
    operation.job.check_commit_allowed()
    sink.commit(size, adler32, may_replace)
    if is_new_file:
        operation.record_usage_change(size - (old_size if needs_stat else sink.replaced_size))
    return sink.published_version


def _find_version(operation: ExportOperation) -> str | None:
    """Return the published file's version, or None after an error, which must not fail the upload."""
    try:
        return operation.dsi.stat(operation.path).version
    except OSError:
        return None
    except Exception as error:
        log_bug(error)
        return None
