"""Translates HTTP statuses and network errors to errors for clients."""

import errno
import os
import ssl

from dsi_plugins.http_connection import ConnectError, MalformedResponseError
from dsi_plugins.webdav.tls_context import RevocationError
from gftpd.dsi import Denied, Failure, Invalid, Unavailable, Unsupported


class InternalServerError(Unavailable):
    """HTTP 500, which stores return both for their own faults and for requests that they reject."""


_ERRORS_BY_STATUS: dict[int, tuple[type[Failure], str, int | None]] = {
    400: (Invalid, "the WebDAV store rejects the request", None),
    401: (Denied, "the WebDAV store does not accept the export's credentials", None),
    403: (Denied, "the WebDAV store denies this request to the export's credentials", None),
    405: (Unsupported, "the store does not allow this WebDAV method", None),
    408: (Unavailable, "the WebDAV store timed out waiting for the request", None),
    411: (Unsupported, "the WebDAV store requires a Content-Length", None),
    413: (Failure, "the file is larger than the WebDAV store allows", errno.EFBIG),
    414: (Failure, "the name is longer than the WebDAV store allows", errno.ENAMETOOLONG),
    423: (Failure, "the file is locked on the WebDAV store", errno.EBUSY),
    429: (Unavailable, "the WebDAV store is throttling requests", None),
    501: (Unsupported, "the WebDAV store does not implement this request", None),
    507: (Failure, "the WebDAV store is full", errno.ENOSPC),
}
# 409 means a missing parent. 412 means an existing target: the only precondition sent is "Overwrite: F".
_ERRNOS_BY_STATUS = {404: errno.ENOENT, 409: errno.ENOENT, 410: errno.ENOENT, 412: errno.EEXIST}
# XRootD reports these with status 409 or 500, and ends the body with the errno's text.
_XROOTD_BODY_ERRNOS = (
    errno.ENOTDIR,
    errno.EISDIR,
    errno.ENOTEMPTY,
    errno.ENOSPC,
    errno.EDQUOT,
    errno.ENAMETOOLONG,
)


def is_transient(error: OSError) -> bool:
    """Return whether `error` is temporary. HTTP 500 is not: stores also send it for an invalid request."""
    return isinstance(error, Unavailable) and not isinstance(error, InternalServerError)


def make_status_error(status: int, body: bytes) -> OSError:
    body_suffix = body.decode("latin-1").rpartition("; ")[2].lower()
    for body_errno in _XROOTD_BODY_ERRNOS:
        if body_suffix.startswith(os.strerror(body_errno).lower()):
            return OSError(body_errno, os.strerror(body_errno))
    if status in _ERRNOS_BY_STATUS:
        return OSError(_ERRNOS_BY_STATUS[status], f"HTTP {status}")
    default_class = InternalServerError if status == 500 else Unavailable if status > 500 else Failure
    error_class, message, error_number = _ERRORS_BY_STATUS.get(
        status, (default_class, "the WebDAV store failed", None)
    )
    return error_class(f"{message} (HTTP {status})", error_number)


def make_connection_error(cause: OSError) -> Failure:
    if isinstance(cause, ConnectError):
        return Unavailable("cannot connect to the WebDAV store")
    if isinstance(cause, TimeoutError):
        return Unavailable("the WebDAV store did not respond within the export's timeout")
    if isinstance(cause, MalformedResponseError):
        return Unavailable("the WebDAV store's response is not valid HTTP")
    if isinstance(cause, RevocationError):
        return Failure(cause.args[0])
    if isinstance(cause, ssl.SSLCertVerificationError):
        return Failure("the WebDAV store's certificate is not trusted, or is for another host")
    if isinstance(cause, ssl.SSLError) and cause.reason == "TLSV13_ALERT_CERTIFICATE_REQUIRED":
        return Denied("the WebDAV store requires an X.509 credential")
    if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError):
        return Failure(f"TLS with the WebDAV store failed ({cause.reason})")
    return Unavailable("the connection to the WebDAV store was lost")
