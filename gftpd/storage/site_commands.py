"""Runs a plugin's own SITE command."""

from collections.abc import Sequence

from gftpd.auth.namespace import Namespace
from gftpd.dsi import Denied, DSIConfig, Failure, SiteCommand, Unsupported
from gftpd.ipc.errors import to_failure
from gftpd.runtime.job import Job
from gftpd.storage import write_once
from gftpd.storage.audit import create_audit_record, find_export, mark_failed
from gftpd.storage.export_operation import ExportOperation
from gftpd.storage.session import StorageSession

MAX_REPLY_LENGTH = 64 << 10


def run_site_command(
    session: StorageSession, command: SiteCommand, path: str, arguments: Sequence[str], job: Job
) -> str:
    """Authorize and run `command`, and return its reply. Audit it, unless it is read-only."""
    resolved_path = path

    def run_on_export(operation: ExportOperation) -> str:
        nonlocal resolved_path
        export, resolved_path = operation.export, operation.full_path
        # The front end has checked the export of `path`, but a link may have led to another.
        if resolved_path != path and command not in DSIConfig(export.dsi, export.options).get_site_commands():
            raise Unsupported(f"this export has no SITE {command.name} command")
        if not command.is_read_only:
            if export.write_once:
                raise Denied(write_once.ERROR_MESSAGE)
            operation.lock_paths(operation.full_path)
        return operation.dsi.run_site_command(command.name, operation.path, arguments)

    authorize = Namespace.authorize_read if command.is_read_only else Namespace.authorize_write
    try:
        operation, text = session.begin_operation(path, authorize, job, run_on_export)
    except BaseException as error:
        failure = to_failure(error)
        _audit_command(session, command, resolved_path, failure)
        raise failure from None
    operation.close()
    _audit_command(session, command, resolved_path, None)
    if not isinstance(text, str) or len(text) > MAX_REPLY_LENGTH:
        raise Failure(f"SITE {command.name} must return a string of at most {MAX_REPLY_LENGTH} characters")
    return text


def _audit_command(session: StorageSession, command: SiteCommand, path: str, failure: Failure | None) -> None:
    if not command.is_read_only:
        record = create_audit_record(session.requester, "site", path, find_export(session.namespace, path))
        record.value = command.name  # the arguments may be secret
        session.context.audit_log.add_record(mark_failed(record, failure) if failure else record)
