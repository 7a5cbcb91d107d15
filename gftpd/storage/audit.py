"""Writes one `audit` record for each change of the namespace or of a file's metadata, done or not."""

import errno
from collections import deque

from msgspec import Struct

from gftpd.auth.namespace import Namespace, find_grant
from gftpd.config.exports import Export
from gftpd.dsi import (
    Command,
    Delete,
    Failure,
    Identity,
    MakeDirectory,
    MakeLink,
    RemoveDirectory,
    Rename,
    SetGroup,
    SetMode,
    SetTime,
    Truncate,
)
from gftpd.ipc.errors import describe_failure, get_errno
from gftpd.ipc.frontend_client import FrontEndClient
from gftpd.ipc.messages import AuditRecord, AuditReport
from gftpd.runtime.log import get_log_time, log_record
from gftpd.storage.preconditions import WriteOnceError

_OPERATION_NAMES: dict[type, str] = {
    Delete: "delete",
    RemoveDirectory: "rmdir",
    Rename: "rename",
    MakeDirectory: "mkdir",
    MakeLink: "symlink",
    SetMode: "chmod",
    SetGroup: "chgrp",
    SetTime: "utime",
    Truncate: "truncate",
}
_REJECTION_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS)
_MAX_VALUE_LENGTH = 256
"""A client can send a group name as long as a command line."""
_MAX_REPORT_RECORDS = 500
"""Keeps a report of the longest paths and credentials below the size limit of an IPC frame."""


class Requester(Struct):
    """Who requests the operations of a session."""

    identity: Identity
    protocol: str = ""
    client_host: str = ""
    token_id: str | None = None


def create_audit_record(
    requester: Requester, operation: str, path: str, export: Export | None
) -> AuditRecord:
    """Return the record of a successful `operation` on `path`, which `export` contains."""
    identity = requester.identity
    grant = None
    if export and export.delete and operation in ("delete", "rmdir"):
        grant = find_grant(identity, export.delete)
    if export and not grant:
        grant = find_grant(identity, export.write)
    return AuditRecord(
        get_log_time(),
        "audit",
        "ok",
        operation,
        path,
        requester.protocol,
        requester.client_host,
        identity.user,
        identity.subject,
        identity.groups,
        requester.token_id,
        grant,
        export.path if export else "",
    )


def describe_command(requester: Requester, command: Command, export: Export | None) -> AuditRecord:
    """Return the record of a successful `command`, whose paths are in the endpoint's namespace."""
    record = create_audit_record(requester, _OPERATION_NAMES[type(command)], command.path, export)
    match command:
        case Delete():
            pass
        case Rename(target=target) | MakeLink(target=target):
            record.target = target
        case SetMode(mode=mode):
            record.value = f"{mode:04o}"
        case SetGroup(group=value) | SetTime(mtime=value) | Truncate(size=value):
            record.value = str(value)[:_MAX_VALUE_LENGTH]
    return record


def find_export(namespace: Namespace, path: str) -> Export | None:
    location = namespace.find_export_path(path)
    return location.export if location else None


def mark_failed(record: AuditRecord, failure: Failure) -> AuditRecord:
    """Add `failure` to `record`, and return the record. No grant allowed an operation that was rejected."""
    code = get_errno(failure)
    record.result, record.error = "failed", describe_failure(failure).message
    record.errno = errno.errorcode.get(code, "EIO")
    if code in _REJECTION_ERRNOS or isinstance(failure, WriteOnceError):
        record.result, record.grant = "refused", None
    return record


class AuditLog:
    """A node's records. They reach the front end, which counts them, in periodic reports.

    A local node shares the front end's log and writes its records itself, so that they do not depend on the
    report. The front end writes those of a remote node.
    """

    def __init__(self, frontend: FrontEndClient, is_remote: bool) -> None:
        self._frontend, self._is_remote = frontend, is_remote
        self._unreported: deque[AuditRecord] = deque()

    def add_record(self, record: AuditRecord) -> None:
        if not self._is_remote:
            log_record(record)
        self._unreported.append(record)

    def send_reports(self) -> None:
        """Report the records so far. Only one thread may call it."""
        while count := min(len(self._unreported), _MAX_REPORT_RECORDS):
            records = [self._unreported.popleft() for _ in range(count)]
            self._frontend.send(0, AuditReport(records, is_logged=not self._is_remote))
            if count < _MAX_REPORT_RECORDS:
                break

    def stop_reporting(self) -> None:
        """Write the unreported and all later records to this node's log, since the front end is gone."""
        was_remote, self._is_remote = self._is_remote, False
        for record in self._unreported.copy() if was_remote else ():
            log_record(record)
