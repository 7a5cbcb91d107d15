"""Parse and prepare the Destination of a MOVE or a local COPY."""

import errno
import posixpath
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus as Status
from urllib.parse import urlsplit

from gftpd.auth.tokens.scopes import Activity, is_within
from gftpd.dsi import (
    Delete,
    Denied,
    Entry,
    Invalid,
    RemoveDirectory,
    Rename,
)
from gftpd.ipc.errors import describe_failure, get_errno, to_failure
from gftpd.runtime.log import log
from gftpd.storage.commands import RECURSIVE_DELETE_MESSAGE, audit_failed_command, remove_tree
from gftpd.storage.preconditions import Precondition
from gftpd.webdav.conditions import check_conditions
from gftpd.webdav.exchange import HttpError
from gftpd.webdav.methods.put import check_overwrite
from gftpd.webdav.request import Request, decode_path

MISSING_PARENT_MESSAGE = "the parent directory does not exist"


def get_local_destination(request: Request) -> str | None:
    """Return the percent-encoded path of the Destination, or None if it is on another server."""
    try:
        url = urlsplit(request.headers["destination"], allow_fragments=False)
    except (KeyError, ValueError):
        raise Invalid("expected a URL as the Destination") from None
    hosts = {name.lower().removesuffix(":443") for name in (url.netloc, request.headers.get("host", ""))}
    return url.path if not url.netloc or len(hosts) == 1 else None


def parse_destination(request: Request) -> str:
    encoded_path = get_local_destination(request)
    if encoded_path is None:
        raise HttpError(Status.BAD_GATEWAY, "the Destination is on another server")
    target = decode_path(encoded_path)
    _reject_overlap(request.path, target)
    return target


def _reject_overlap(source: str, target: str) -> None:
    if is_within(target, source) or is_within(source, target):
        raise Denied("the source and the destination are the same, or one contains the other")


def _resolve_links(request: Request, path: str) -> str:
    resolved = "/"
    for name in path.split("/")[1:]:
        resolved = posixpath.join(resolved, name)
        entry = request.find_entry(resolved)
        resolved = (entry and entry.link) or resolved
    return resolved


def remove_entry(
    request: Request, path: str, entry: Entry | None, precondition: Precondition | None = None
) -> None:
    """Delete a file, a link, or a directory with its contents."""
    if entry and entry.is_dir and not entry.link:
        remove_tree(request.storage, path, request.job)
    else:
        request.run_command(Delete(path), precondition)


@contextmanager
def prepare_destination(request: Request, entry: Entry, target: str) -> Iterator[tuple[bool, bool]]:
    """Check that `entry` may go to `target`. Yield whether it may overwrite, and whether `target` existed."""
    check_conditions(request.exchange.method, request.headers, entry)
    # A link must not replace what it leads to, nor a tree be copied into itself.
    if entry.is_dir or entry.link:
        directory, name = posixpath.split(target)
        _reject_overlap(
            _resolve_links(request, request.path), posixpath.join(_resolve_links(request, directory), name)
        )
    overwrite, old_entry = request.parse_overwrite(), request.find_entry(target)
    if old_entry is None:
        parent = request.find_entry(posixpath.dirname(target))
        if not (parent and parent.is_dir):
            raise HttpError(Status.CONFLICT, MISSING_PARENT_MESSAGE)
        try:
            yield overwrite and request.is_allowed(Activity.DELETE, target) and not entry.is_dir, False
        except OSError as error:
            if get_errno(error) == errno.EEXIST:  # another client created the target meanwhile
                check_overwrite(request, target, overwrite)
            raise
        return
    check_overwrite(request, target, overwrite)
    if not (old_entry.is_dir or entry.is_dir):
        yield True, True
        return
    if not request.parse_overwrite(default=False):  # gfal-rename sends no Overwrite header
        raise HttpError(Status.CONFLICT, "File exists: to replace a directory, or by one, send Overwrite: T")
    if old_entry.is_dir and not old_entry.link:
        _check_recursive_delete(request, target)
    # No store replaces a directory atomically, so keep a backup until the new entry exists.
    backup_path = posixpath.join(posixpath.dirname(target), f".tmp.replaced.{secrets.token_hex(8)}")
    request.run_command(Rename(target, backup_path))
    try:
        yield False, True
    except BaseException:
        # Do not overwrite the target: after a partly failed move, it is the only copy of the source.
        with log_cleanup_failure(request, backup_path):
            request.run_command(Rename(backup_path, target, replace=False))
        raise
    with log_cleanup_failure(request, backup_path):
        remove_entry(request, backup_path, old_entry)


def _check_recursive_delete(request: Request, directory: str) -> None:
    location = request.storage.namespace.find_export_path(_resolve_links(request, directory))
    if location and not location.export.recursive_delete:
        failure = Denied(RECURSIVE_DELETE_MESSAGE)
        if request.exchange.method == "COPY":  # a rejected MOVE is audited as a rename
            audit_failed_command(request.storage, RemoveDirectory(directory), request.job, failure)
        raise failure


@contextmanager
def log_cleanup_failure(request: Request, path: str) -> Iterator[None]:
    """Log and suppress an OSError, so that a failed cleanup of `path` does not change the result."""
    try:
        yield
    except OSError as error:
        cause = describe_failure(to_failure(error)).message
        log("request", result="left behind", verb=request.exchange.method, path=path, error=cause)
