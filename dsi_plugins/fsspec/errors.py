"""Converts the exceptions of fsspec implementations to the errors of the DSI."""

import errno
import ftplib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from gftpd.dsi import Denied, Failure, Unavailable, Unsupported

_FTP_ERRNOS = (
    *(errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENOTEMPTY),
    *(errno.ENOSPC, errno.EDQUOT, errno.ENAMETOOLONG),
)


class ConnectionRejectedError(Unavailable):
    """The store is temporarily rejecting new connections."""


class FtpActionNotTakenError(Denied):
    """An FTP 550 reply that names no cause."""


def make_os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


@contextmanager
def wrap_store_errors() -> Iterator[None]:
    """Convert any exception to an `OSError`, without its message, which may contain a password."""
    try:
        yield
    except OSError:
        raise
    except NotImplementedError as error:
        raise Unsupported("this storage does not implement the operation") from error
    except (ftplib.error_perm, ftplib.error_temp) as error:
        raise _convert_ftp_error(str(error)) from None
    except Exception as error:
        raise Failure(f"the store failed with {type(error).__name__}") from error


def _convert_ftp_error(reply: str) -> OSError:
    reply_code, message = reply[:3], f"the store replied with FTP code {reply[:3]}"
    for code in _FTP_ERRNOS:
        if os.strerror(code) in reply:
            return make_os_error(code)
    if reply_code in ("452", "552"):
        return Failure(message, errno.ENOSPC)
    if reply_code.startswith("4"):
        return Unavailable(message)
    if reply_code.startswith("50"):
        return Unsupported(message)
    if reply_code != "550" or re.search("permi|privilege|denied", reply, re.IGNORECASE):
        return Denied(message)
    return FtpActionNotTakenError(message)
