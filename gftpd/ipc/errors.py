"""Converts any exception to a `Failure` that is safe to send to a client."""

import errno
import os

from gftpd.dsi import Failure
from gftpd.runtime.log import log_bug
from gftpd.wire.errors import ErrorResponse, get_error_response

# Libraries raise these without an errno.
_ERRNOS_BY_CLASS = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    PermissionError: errno.EACCES,
    IsADirectoryError: errno.EISDIR,
    NotADirectoryError: errno.ENOTDIR,
    TimeoutError: errno.ETIMEDOUT,
}


_TRANSFER_ERRNOS = (
    errno.ENOTCONN,
    errno.ECONNABORTED,
    errno.ECANCELED,
    errno.EPROTO,
    errno.EBADMSG,
    errno.ESTALE,
    errno.ERANGE,
)
"""In a `Failure` these describe the transfer. In a plain `OSError` they come from the storage."""


def get_errno(error: BaseException) -> int:
    """Return the errno of `error`. Callers test this and not the class, since a plugin may set either."""
    if not isinstance(error, OSError):
        return errno.EIO
    return (
        error.errno
        if isinstance(error.errno, int) and error.errno > 0
        else _ERRNOS_BY_CLASS.get(type(error), errno.EIO)
    )


def to_failure(error: BaseException) -> Failure:
    """Convert `error`. Only a `Failure` keeps its message: others may contain paths or secrets."""
    if isinstance(error, Failure):
        return error
    if isinstance(error, OSError):
        code = get_errno(error)
        if code in _TRANSFER_ERRNOS:
            return Failure(f"the storage reported {errno.errorcode[code]} ({os.strerror(code)})")
        return Failure(errno=code)
    log_bug(error)
    return Failure(f"internal error ({type(error).__name__}); the server's log has the details")


def describe_failure(failure: Failure) -> ErrorResponse:
    return get_error_response(get_errno(failure), str(failure))
