"""The client's errors, their classification for retries, and hints for the user."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from gftpd.client.plugin_errors import find_store_fault, reword_message
from gftpd.dsi import Changed, Failure
from gftpd.runtime.formatting import escape_unprintable
from gftpd.wire.control_codec import Reply
from gftpd.wire.reply_parser import get_reply_text, parse_errno

P = ParamSpec("P")
T = TypeVar("T")

_TRANSIENT_ERRNOS = {
    *(errno.ECONNABORTED, errno.ECONNREFUSED, errno.ENOTCONN, errno.ETIMEDOUT, errno.EAGAIN, errno.EBUSY),
    *(errno.ESTALE, errno.EBADMSG, errno.ERANGE),
}
_NO_SPACE_HINT = "free some space or choose another destination"
_RESUME_HINT = "run the same command again to resume"
_HINT_BY_ERRNO: dict[int | None, str] = {
    errno.ENOENT: "check the path",
    errno.ENOTDIR: "check the path",
    errno.EACCES: "check the permissions",
    errno.EEXIST: "choose another name, or remove it first",
    errno.EISDIR: "name a file, or use -r",
    errno.EAGAIN: "try again later",
    errno.ENOSPC: _NO_SPACE_HINT,
    errno.EDQUOT: _NO_SPACE_HINT,
    errno.EFBIG: _NO_SPACE_HINT,
    errno.ESTALE: "try again when nothing is writing to it",
    errno.EBADMSG: "check the storage and the network at both ends",
    errno.ENOTCONN: "check that no firewall blocks the server's data ports",
    errno.ECONNABORTED: _RESUME_HINT,
    errno.ETIMEDOUT: _RESUME_HINT,
}


class ErrorWithHint(Failure):
    """An error whose message already ends with a hint."""

    default_errno = errno.EINVAL


class LoginError(ErrorWithHint):
    """No session can be opened, so every file of a copy would fail."""

    default_errno = errno.EACCES


class MalformedReplyError(ErrorWithHint):
    """The server's reply violates the protocol."""

    default_errno = errno.EPROTO


def make_special_file_error() -> ErrorWithHint:
    return ErrorWithHint("not a regular file or directory; check the path")


def make_line_break_error() -> ErrorWithHint:
    return ErrorWithHint("FTP cannot carry a line break in a name; rename it")


def make_changed_error() -> Changed:
    return Changed("the file changed while it was being copied")


def make_checksum_error(algorithm: str, expected: str, actual: str | None) -> Failure:
    return Failure(f"the source has {algorithm} {expected}, but the copy had {actual}", errno.EBADMSG)


def make_reply_error(reply: Reply, server: object) -> Failure:
    return Failure(
        f"{get_reply_text(reply)[:500].rstrip('.')} ({reply.code} from {server})", parse_errno(reply)
    )


def is_transient(error: OSError) -> bool:
    return error.errno in _TRANSIENT_ERRNOS


def is_fatal(error: OSError) -> bool:
    """Return whether every other file would fail in the same way, possibly after a long timeout."""
    return (
        isinstance(error, LoginError)
        or error.errno in (errno.ENOSPC, errno.EDQUOT, errno.ENOTCONN)
        or _find_plugin_fault(error) is not None
    )


def _find_plugin_fault(error: OSError) -> tuple[str, int] | None:
    return find_store_fault(str(error)) if isinstance(error, Failure) else None


def get_error_message(error: OSError) -> str:
    """Return the cause of `error`. A plugin's plain `OSError` has a path in place of a message."""
    if fault := _find_plugin_fault(error):
        return fault[0]
    message = error.strerror if isinstance(error, Failure) else None
    return escape_unprintable(reword_message(message or os.strerror(error.errno or errno.EIO)))


def to_builtin_error(error: OSError, subject: object) -> OSError:
    """Return the built-in error for `error.errno`, with `subject`, cause and hint in one line."""
    fault = _find_plugin_fault(error)
    hint = None if fault or isinstance(error, ErrorWithHint) else _HINT_BY_ERRNO.get(error.errno)
    message = get_error_message(error) + (f"; {hint}" if hint else "")
    return OSError(
        fault[1] if fault else error.errno,
        message if isinstance(error, LoginError) else f"{escape_unprintable(str(subject))}: {message}",
    )


def call_or_get_error(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | OSError:
    try:
        return function(*args, **kwargs)
    except OSError as error:
        return error


@contextmanager
def wrap_errors(subject: object) -> Iterator[None]:
    """Convert an `OSError` raised in the block with `to_builtin_error`."""
    try:
        yield
    except OSError as error:
        raise to_builtin_error(error, subject) from None


@contextmanager
def wrap_parse_errors(server: object) -> Iterator[None]:
    """Convert a `ValueError` raised in the block to a `MalformedReplyError` that names `server`."""
    try:
        yield
    except ValueError as error:
        raise MalformedReplyError(
            f"{server} sent a malformed reply: {error}; check that it is a GridFTP server"
        ) from None
