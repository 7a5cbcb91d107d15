"""DELETE, MKCOL and MOVE."""

import errno
from http import HTTPStatus as Status

from gftpd.auth.tokens.scopes import Activity
from gftpd.dsi import (
    MakeDirectory,
    Rename,
)
from gftpd.ipc.errors import get_errno
from gftpd.webdav.exchange import HttpError
from gftpd.webdav.methods.destination import (
    MISSING_PARENT_MESSAGE,
    parse_destination,
    prepare_destination,
    remove_entry,
)
from gftpd.webdav.request import Request


def handle_delete(request: Request) -> None:
    request.require_activity(Activity.DELETE, request.path)
    entry, precondition = request.find_entry(request.path), request.get_precondition()
    if entry and precondition:
        precondition(entry)
    remove_entry(request, request.path, entry, precondition)
    request.exchange.send_response(Status.NO_CONTENT)


def handle_mkcol(request: Request) -> None:
    if request.document:
        raise HttpError(Status.UNSUPPORTED_MEDIA_TYPE, "MKCOL takes no body")
    request.require_activity(Activity.MKDIR, request.path)
    try:
        request.run_command(MakeDirectory(request.path))
    except OSError as error:
        if get_errno(error) == errno.EEXIST:
            raise HttpError(Status.METHOD_NOT_ALLOWED, "File exists") from None
        if get_errno(error) in (errno.ENOENT, errno.ENOTDIR):
            raise HttpError(Status.CONFLICT, MISSING_PARENT_MESSAGE) from None
        raise
    request.exchange.send_response(Status.CREATED)


def handle_move(request: Request) -> None:
    source, target = request.path, parse_destination(request)
    for path in (source, target):
        request.require_activity(Activity.RENAME, path)
        request.storage.namespace.authorize_write(request.storage.identity, path)
    if request.principal.authorization.allows_within(Activity.DOWNLOAD, target):
        request.require_activity(Activity.DOWNLOAD, source)  # otherwise a move would grant read access
    with prepare_destination(request, request.stat(source), target) as (may_replace, _):
        request.run_command(Rename(source, target, may_replace), request.get_precondition())
    request.exchange.send_response(Status.CREATED)  # also after an overwrite: Rucio treats 204 as an error
