"""The operations that change the namespace or a file's metadata."""

import errno
import stat
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import partial

from msgspec.structs import replace

from gftpd.auth.namespace import ExportPath, Namespace, find_grant
from gftpd.dsi import (
    STAGE_PREFIX,
    Command,
    Delete,
    Denied,
    DiscardStage,
    Entry,
    Failure,
    LockingDSI,
    MakeDirectory,
    MakeLink,
    RemoveDirectory,
    Rename,
    SetMode,
    SetTime,
    SymbolicLinkError,
    Truncate,
)
from gftpd.ipc.errors import get_errno, to_failure
from gftpd.ipc.messages import FindUploads, InvalidateUploadsBelow
from gftpd.runtime.job import Job
from gftpd.state.records import UploadState, get_file_fingerprint
from gftpd.storage import write_once
from gftpd.storage.audit import describe_command, find_export, mark_failed
from gftpd.storage.checksums import compute_checksum
from gftpd.storage.duplicates import find_published_duplicate
from gftpd.storage.export_operation import ExportOperation
from gftpd.storage.file_events import check_outbox_space, create_event, needs_event, record_event
from gftpd.storage.preconditions import Precondition, require_version, retry_on_conflict
from gftpd.storage.session import MAX_LINKS, StorageSession
from gftpd.storage.upload_records import (
    OPTIONAL_REQUEST_TIMEOUT_SECONDS,
    get_staging_name,
    invalidate_interrupted_uploads,
)

RECURSIVE_DELETE_MESSAGE = "this export forbids recursive deletes (export.recursive_delete)"
_TARGET_COMMANDS = (Rename, MakeLink)
_NAME_COMMANDS = (Delete, Rename, MakeDirectory, RemoveDirectory, Truncate)


def run_command(
    session: StorageSession, command: Command, job: Job, precondition: Precondition | None = None
) -> None:
    """Authorize, run and audit `command`. `precondition` applies to `path` in Delete, Rename and SetTime."""
    try:
        if type(command) is Delete and precondition is None and _try_plain_delete(session, command, job):
            return
        for _ in range(MAX_LINKS):
            operation = session.create_operation(command.path, _authorize_command(session, command), job)
            try:
                _CommandRun(session, operation, command, precondition).run()
                return
            except SymbolicLinkError as link:
                target = session.follow_link(operation, link, is_write=True)
                if isinstance(command, Rename) and link.path != operation.path:
                    command = replace(command, target=target)
                else:
                    command = replace(command, path=target)
            finally:
                operation.close()
        raise Failure(errno=errno.ELOOP)
    except OSError as error:
        audit_failed_command(session, command, job, to_failure(error))
        raise


def _try_plain_delete(session: StorageSession, command: Delete, job: Job) -> bool:
    """Run `command` in one plugin call if it needs no lock, rule or invalidation. Return False otherwise."""
    operation = session.open_operation(command.path, Namespace.authorize_delete, job)
    try:
        export, dsi, context = operation.export, operation.locking_dsi, session.context
        if (
            not dsi
            or export.write_once
            or export.events
            or command.path in context.frontend.interrupted_paths
        ):
            return False
        if operation.path == "/" or session.namespace.has_exports_below(command.path):
            return False
        job.check_commit_allowed()
        freed_bytes = dsi.try_delete_file(operation.path, get_staging_name(session.identity, operation.path))
        if freed_bytes is None:
            return False
        operation.record_usage_change(-freed_bytes)
        context.audit_log.add_record(describe_command(session.requester, command, export))
        return True
    finally:
        operation.close()


def audit_failed_command(session: StorageSession, command: Command, job: Job, failure: Failure) -> None:
    record = describe_command(session.requester, command, find_export(session.namespace, command.path))
    session.context.audit_log.add_record(mark_failed(record, failure))
    job.is_failure_audited = True


def discard_staged_data(session: StorageSession, command: DiscardStage, job: Job) -> None:
    """Remove the staged data of an upload record. It needs no grant, since it must outlast the owner's."""
    if location := session.namespace.find_export_path(command.path):
        operation = session.create_operation(command.path, location, job)
        try:
            operation.dsi.command(replace(command, path=operation.path))
        finally:
            operation.close()


def remove_tree(session: StorageSession, path: str, job: Job) -> None:
    """Remove the directory `path` and its contents, one entry at a time. Links are not followed.

    Each entry is audited. The caller audits an error after which `job.is_failure_audited` is false.
    """
    _authorize_command(session, RemoveDirectory(path))
    if session.stat(path, job).link:
        run_command(session, Delete(path), job)
        return
    operation, top = session.begin_operation(path, Namespace.authorize_delete, job, ExportOperation.stat)
    operation.close()
    path = operation.full_path
    _authorize_command(session, RemoveDirectory(path))
    if not operation.export.recursive_delete:
        _remove_empty_directory(session, path, job)
        return
    for entry_path, entry in _walk_tree(session, path, top, job):
        if entry.is_dir and not entry.link:
            _remove_listed_directory(session, entry_path, job)
        else:
            _remove_tree_entry(session, Delete(entry_path), job)


def _remove_listed_directory(session: StorageSession, path: str, job: Job) -> None:
    """Remove a directory whose listed entries are gone. It may still hold links and special files."""
    command = RemoveDirectory(path)
    try:
        _run_without_links(session, command, job)
        return
    except OSError as error:
        if get_errno(error) != errno.ENOTEMPTY:
            audit_failed_command(session, command, job, to_failure(error))
            raise
    special_names: Sequence[str] = ()
    with (
        closing(session.create_operation(path, _authorize_command(session, command), job)) as operation,
        suppress(OSError),  # the second attempt reports the error
    ):
        special_names = operation.dsi.list_special_names(operation.path)
    for name in special_names:
        if not name.startswith(STAGE_PREFIX):
            _remove_tree_entry(session, Delete(f"{path}/{name}"), job)
    _remove_tree_entry(session, command, job)


def _remove_empty_directory(session: StorageSession, path: str, job: Job) -> None:
    try:
        _run_without_links(session, RemoveDirectory(path), job)
    except OSError as error:
        if get_errno(error) != errno.ENOTEMPTY:
            raise
        raise Denied(RECURSIVE_DELETE_MESSAGE) from None


def _remove_tree_entry(session: StorageSession, command: Delete | RemoveDirectory, job: Job) -> None:
    job.record_activity_or_raise()
    try:
        _run_without_links(session, command, job)
    except OSError as error:
        audit_failed_command(session, command, job, to_failure(error))
        raise


def _run_without_links(session: StorageSession, command: Delete | RemoveDirectory, job: Job) -> None:
    """Run `command` without following links: one that has replaced a listed directory leaves the tree."""
    operation = session.create_operation(command.path, _authorize_command(session, command), job)
    try:
        _CommandRun(session, operation, command, None).run()
    except SymbolicLinkError:
        raise Failure("a directory of the tree was replaced by a link", errno.ENOTEMPTY) from None
    finally:
        operation.close()


def _walk_tree(session: StorageSession, path: str, top: Entry, job: Job) -> Iterator[tuple[str, Entry]]:
    """Yield the path and entry of everything in a tree, each directory after its contents."""
    stack = [(path, top, False)]
    while stack:
        path, entry, is_listed = stack.pop()
        job.record_activity_or_raise()
        if entry.link or not entry.is_dir or is_listed:
            yield path, entry
        else:
            stack.append((path, entry, True))
            stack += ((f"{path}/{child.name}", child, False) for child in session.listdir(path, job))


def _authorize_command(session: StorageSession, command: Command) -> ExportPath:
    namespace, path = session.namespace, command.path
    if type(command) is Delete or type(command) is RemoveDirectory:
        location = namespace.authorize_delete(session.identity, path)
        _reject_export_root(namespace, path, location)
        return location
    if isinstance(command, MakeDirectory) and namespace.list_child_mount_names(session.identity, path):
        raise FileExistsError
    location = namespace.authorize_write(session.identity, path)
    if isinstance(command, MakeDirectory) and location.path == "/":
        raise FileExistsError
    if isinstance(command, Rename):
        _reject_export_root(namespace, path, location)
    return location


def _reject_export_root(namespace: Namespace, path: str, location: ExportPath) -> None:
    if location.path == "/" or namespace.has_exports_below(path):
        raise Denied("this directory is, or holds, the root of an export")


def _predict_usage_change(operation: ExportOperation, command: Command) -> int:
    """Return how many bytes `command` adds if it succeeds. The caller holds the locks of its paths."""
    match command:
        case Delete(path):
            return -operation.get_file_size(path)
        case Rename(path, target, replace=True) if path != target:
            return -operation.get_file_size(target)
        case Truncate(path, size):
            return size - operation.get_file_size(path)
    return 0


class _CommandRun:
    """One command on one export, with its locks, its conditions and its effect on interrupted uploads."""

    def __init__(
        self,
        session: StorageSession,
        operation: ExportOperation,
        command: Command,
        precondition: Precondition | None,
    ) -> None:
        self._session, self._operation, self._precondition = session, operation, precondition
        self._requested_command, self._full_paths = command, [command.path]
        self._command = replace(command, path=operation.path)
        """Its paths are within the export."""
        if isinstance(self._command, _TARGET_COMMANDS):
            full_target = self._command.target
            self._command = replace(self._command, target=self._authorize_target(full_target))
            if isinstance(command, Rename):
                self._full_paths.append(full_target)

    def run(self) -> None:
        operation, command = self._operation, self._command
        if operation.export.write_once:
            write_once.check_command_type(command)
        needs_name_lock = operation.export.events is not None or not operation.locking_dsi
        # On a write-once export, no provisional file may be replaced between its check and a metadata change.
        if operation.export.write_once or (
            needs_name_lock and (self._precondition or isinstance(command, _NAME_COMMANDS))
        ):
            operation.lock_paths(*self._full_paths)
        match command:
            case Delete():
                self._delete_file()
            case Rename():
                self._rename(command)
            case RemoveDirectory():
                self._run_directory_command(None)
            case Truncate(path, size) if operation.export.quota_bytes is not None:
                operation.reserve_quota(size, operation.get_file_size(path))
                self._apply_command()
            case SetMode(mode=mode):
                self._check_mode(mode)
                self._apply_command()
            case _:
                self._apply_command()
        record = describe_command(self._session.requester, self._requested_command, operation.export)
        operation.context.audit_log.add_record(record)

    def _check_mode(self, mode: int) -> None:
        operation = self._operation
        if mode & stat.S_ISUID or (mode & stat.S_ISGID and not operation.dsi.stat(operation.path).is_dir):
            raise Denied("a program cannot be made set-user-ID or set-group-ID")

    def _is_granted_delete(self) -> bool:
        identity, export = self._session.identity, self._operation.export
        return isinstance(self._command, Delete) and bool(find_grant(identity, export.delete))

    def _authorize_target(self, path: str) -> str:
        namespace = self._session.namespace
        location = namespace.authorize_write(self._session.identity, path)
        if location.export.path != self._operation.export.path:
            raise Failure("the two names are in different exports", errno.EXDEV)
        _reject_export_root(namespace, path, location)
        return location.path

    def _delete_file(self) -> None:
        try:
            self._apply_command()
        except OSError as error:
            if get_errno(error) == errno.ENOENT:
                self._invalidate_uploads(self._operation.path)
            raise
        self._invalidate_uploads(self._operation.path)

    def _rename(self, command: Rename) -> None:
        entry = self._find_entry(command.path)
        if entry and entry.is_dir and not entry.link:
            self._run_directory_command(self._full_paths[1])
            return
        if entry and self._is_duplicate_of_target(command, entry):
            self._delete_duplicate(entry)
            return
        with self._record_rename_event(command, entry):
            self._apply_command()
        self._invalidate_uploads(command.path)
        self._invalidate_uploads(command.target)

    def _is_duplicate_of_target(self, command: Rename, entry: Entry) -> bool:
        """Return True if `entry` is a provisional file with the same bytes as the published target."""
        operation = self._operation
        return (
            operation.export.write_once
            and command.replace
            and write_once.is_provisional(operation.export, command.path, entry)
            and find_published_duplicate(operation, command.path, command.target) is not None
        )

    def _delete_duplicate(self, entry: Entry) -> None:
        """Complete a rename by deleting its source, if that is still the version that was compared."""
        if self._precondition:
            self._precondition(entry)
        self._command = Delete(self._command.path)
        self._precondition = require_version(entry.version) if entry.version else None
        self._delete_file()

    def _run_directory_command(self, new_directory: str | None) -> None:
        """Remove or rename a directory, and only then invalidate the interrupted uploads below it."""
        operation = self._operation
        request = partial(
            operation.context.frontend.send_request,
            on_wait=operation.job.record_activity,
            timeout=OPTIONAL_REQUEST_TIMEOUT_SECONDS,
        )
        try:
            records = request(FindUploads(operation.full_path, is_directory=True)).records
        except Failure:
            records = ()  # an upload whose staging file is gone fails by itself
        if any(record.state is UploadState.RUNNING for record in records):
            raise Failure("an upload into this directory is running", errno.EBUSY)
        self._apply_command()
        if records:
            with suppress(Failure):
                request(InvalidateUploadsBelow(operation.full_path, new_directory))

    def _record_rename_event(self, command: Rename, entry: Entry | None) -> AbstractContextManager[None]:
        operation = self._operation
        if not needs_event(operation.export, command.target):
            return nullcontext()
        check_outbox_space(operation)
        if not (entry and entry.size) or entry.link or command.path == command.target:
            return nullcontext()
        source = operation.dsi.send(command.path)
        try:
            size_and_checksum = source.size, compute_checksum(source, "adler32", operation.job)
        finally:
            source.close()
        identity = self._session.identity
        event = create_event(operation.export, self._full_paths[1], identity, *size_and_checksum)
        event.replaced_file_fingerprint = get_file_fingerprint(self._find_entry(command.target))
        return record_event(operation, event, identity, needs_lock=False)

    def _apply_command(self) -> None:
        operation, command = self._operation, self._command
        if self._precondition or (
            operation.export.write_once
            and isinstance(command, write_once.FILE_COMMANDS)
            and not self._is_granted_delete()
        ):
            is_replacing = isinstance(command, Rename) and command.replace and operation.export.write_once
            retry_on_conflict(self._check_and_apply, is_replacing)
        else:
            self._run_in_plugin(command)

    def _run_in_plugin(self, command: Command) -> None:
        """Run `command` without a condition, and record the change in usage."""
        operation = self._operation
        if operation.dsi.reports_space_changes:
            operation.job.check_commit_allowed()
            if space_change := operation.dsi.command(command):
                operation.record_usage_change(space_change.used)
            return
        byte_count = _predict_usage_change(operation, command)
        operation.job.check_commit_allowed()
        operation.dsi.command(command)
        operation.record_usage_change(byte_count)

    def _check_and_apply(self) -> None:
        operation, command, target_entry = self._operation, self._command, None
        entry = self._find_entry(command.path)
        if entry is None:
            raise FileNotFoundError
        if self._precondition:
            self._precondition(entry)
        if operation.export.write_once:
            if not self._is_granted_delete():
                write_once.check_changeable(operation.export, command, entry)
            if isinstance(command, Rename):
                target_entry = self._find_entry(command.target)
                write_once.check_replaceable(operation.export, command.target, target_entry)
                command = replace(command, replace=command.replace and target_entry is not None)
        if isinstance(operation.dsi, LockingDSI) and isinstance(command, Delete | Rename | SetTime):
            operation.job.check_commit_allowed()
            if space_change := operation.dsi.run_conditional_command(
                command, entry.version or None, target_entry.version if target_entry else None
            ):
                operation.record_usage_change(space_change.used)
        else:
            self._run_in_plugin(command)

    def _find_entry(self, path: str) -> Entry | None:
        """Return the entry of `path`. Delete and Rename act on a link itself, others on its target."""
        try:
            return self._operation.find_entry(path)
        except SymbolicLinkError as link:
            if not (link.is_link and isinstance(self._command, Delete | Rename)):
                raise
            # A client's precondition names the version that it can see, which is that of the link's target.
            full_path, job = self._operation.to_full_path(path), self._operation.job
            entry = self._session.find_entry(full_path, job) if self._precondition else None
            return entry or Entry(path.rpartition("/")[2], link=link.resolved_path)

    def _invalidate_uploads(self, path: str) -> None:
        """Invalidate the interrupted uploads of `path`, including the identity's own that has no record."""
        operation = self._operation
        if operation.context.frontend.interrupted_paths:
            invalidate_interrupted_uploads(operation, operation.to_full_path(path))
        if operation.locking_dsi:
            with suppress(OSError):
                operation.dsi.command(DiscardStage(path, get_staging_name(self._session.identity, path)))
