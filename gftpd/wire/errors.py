"""Maps an errno to its FTP code, HTTP status and message.

gfal2 ignores FTP codes and derives the errno from the message. A message therefore never contains a path: a
file named "credentials" would turn any error into EACCES.
"""

import errno
import os
from http import HTTPStatus as Status
from typing import NamedTuple


class ErrorResponse(NamedTuple):
    ftp: int
    http: Status
    message: str = ""


_RESPONSES_BY_ERRNO = {
    errno.ENOENT: ErrorResponse(550, Status.NOT_FOUND),
    errno.ENOTDIR: ErrorResponse(550, Status.NOT_FOUND),
    errno.EACCES: ErrorResponse(550, Status.FORBIDDEN),
    errno.EPERM: ErrorResponse(550, Status.FORBIDDEN, "Permission denied"),
    errno.EROFS: ErrorResponse(550, Status.FORBIDDEN, "Permission denied (read-only storage)"),
    errno.ELOOP: ErrorResponse(550, Status.FORBIDDEN),
    errno.EEXIST: ErrorResponse(553, Status.CONFLICT),
    errno.EISDIR: ErrorResponse(550, Status.CONFLICT),
    errno.ENOTEMPTY: ErrorResponse(550, Status.CONFLICT),
    errno.EXDEV: ErrorResponse(553, Status.FORBIDDEN),
    errno.ENAMETOOLONG: ErrorResponse(553, Status.REQUEST_URI_TOO_LONG),
    errno.EINVAL: ErrorResponse(501, Status.BAD_REQUEST),
    errno.ENOTSUP: ErrorResponse(504, Status.NOT_IMPLEMENTED),
    errno.ENOSPC: ErrorResponse(
        552, Status.INSUFFICIENT_STORAGE, "No space left on device (disk quota exceeded)"
    ),
    errno.EDQUOT: ErrorResponse(552, Status.INSUFFICIENT_STORAGE),
    errno.EFBIG: ErrorResponse(552, Status.REQUEST_ENTITY_TOO_LARGE),
    errno.EBUSY: ErrorResponse(450, Status.LOCKED, "Busy"),
    errno.EAGAIN: ErrorResponse(451, Status.SERVICE_UNAVAILABLE, "Temporarily unavailable"),
    errno.ESTALE: ErrorResponse(451, Status.SERVICE_UNAVAILABLE, "Source changed"),
    errno.ERANGE: ErrorResponse(554, Status.REQUESTED_RANGE_NOT_SATISFIABLE, "Cannot resume"),
    errno.EBADMSG: ErrorResponse(550, Status.PRECONDITION_FAILED, "Checksum mismatch"),
    errno.ENOTCONN: ErrorResponse(425, Status.BAD_GATEWAY, "Cannot open the data connection"),
    errno.ECONNABORTED: ErrorResponse(426, Status.BAD_GATEWAY, "Data connection lost"),
    errno.EPROTO: ErrorResponse(426, Status.BAD_REQUEST, "Bad transfer"),
    errno.ETIMEDOUT: ErrorResponse(426, Status.GATEWAY_TIMEOUT, "Timed out"),
    errno.ECANCELED: ErrorResponse(426, Status.SERVICE_UNAVAILABLE, "The operation was aborted"),
}
_DEFAULT_RESPONSE = ErrorResponse(451, Status.INTERNAL_SERVER_ERROR)


def get_error_response(code: int, detail: str = "") -> ErrorResponse:
    ftp, http, message = _RESPONSES_BY_ERRNO.get(code, _DEFAULT_RESPONSE)
    message = message or os.strerror(code)
    return ErrorResponse(ftp, http, f"{message}: {detail}" if detail else message)
