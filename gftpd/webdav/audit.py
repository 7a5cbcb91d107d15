"""Audits the changes that fail before they reach the operations layer, which audits all others."""

from contextlib import suppress
from http import HTTPStatus as Status
from urllib.parse import urlsplit

from gftpd.auth.namespace import MAX_PATH_LENGTH
from gftpd.ipc.errors import to_failure
from gftpd.storage.audit import Requester, create_audit_record, find_export, mark_failed
from gftpd.storage.context import StorageContext
from gftpd.webdav.exchange import Exchange, HttpError
from gftpd.webdav.request import decode_path

OPERATIONS_BY_METHOD = {"DELETE": "delete", "MOVE": "rename", "MKCOL": "mkdir", "PROPPATCH": "utime"}


def audit_failed_request(
    storage: StorageContext,
    exchange: Exchange,
    requester: Requester,
    path: str | None,
    response: HttpError,
    cause: BaseException | None = None,
) -> None:
    """Record that a request got `response` because of `cause`. `path` is None if it was malformed."""
    export = find_export(storage.backends.namespace, path) if path else None
    path = path or exchange.target.partition("?")[0][:MAX_PATH_LENGTH]
    record = create_audit_record(requester, OPERATIONS_BY_METHOD[exchange.method], path, export)
    if isinstance(cause, OSError):
        mark_failed(record, to_failure(cause))
    record.result, record.error = "failed", str(response)
    if response.status in (Status.UNAUTHORIZED, Status.FORBIDDEN):
        record.result, record.grant = "refused", None
    if exchange.method == "MOVE":
        with suppress(KeyError, ValueError, OSError, HttpError):
            record.target = decode_path(urlsplit(exchange.headers["destination"], allow_fragments=False).path)
    storage.audit_log.add_record(record)
