"""Translates the store's errors and botocore's, which contain URLs and key ids, to errors for clients."""

import errno
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

from botocore import exceptions

from dsi_plugins.http_connection import ConnectError
from gftpd.dsi import Changed, Denied, Failure, Invalid, Offline, Unavailable, Unsupported


class EmptyObjectError(Failure):
    """The store returned 416: the object is empty, or shorter than the requested range."""


class ChecksumRejectedError(Unavailable):
    """The body that the store received does not match the request's checksum."""


class RestoreInProgressError(Unavailable):
    """Another RestoreObject request for the object is running."""


class InternalStoreError(Unavailable):
    """The store returned 500 to every attempt, as some do for a request that they do not implement."""


_OFFLINE_MESSAGE = "the object is offline in an archive storage class; stage it first"
_CHECKSUM_MESSAGE = "the data was corrupted between the data node and the S3 store"

_ERRORS_BY_CODE: dict[str, tuple[type[Failure], str, int | None]] = {
    "NoSuchBucket": (Failure, "the S3 store has no bucket of the configured name", None),
    "InvalidAccessKeyId": (Denied, "the S3 store does not know the export's access key", None),
    "SignatureDoesNotMatch": (Denied, "the S3 store rejects the export's secret key", None),
    "ExpiredToken": (Denied, "the export's S3 keys have expired", None),
    "RequestTimeTooSkewed": (Failure, "this host's clock is too far from the S3 store's", None),
    "InvalidObjectState": (Offline, _OFFLINE_MESSAGE, None),
    "ObjectNotInActiveTierError": (Offline, _OFFLINE_MESSAGE, None),
    "RestoreAlreadyInProgress": (RestoreInProgressError, "the object is being restored", None),
    "RequestTimeout": (Unavailable, "the S3 store timed out waiting for the data", None),
    "BadDigest": (ChecksumRejectedError, _CHECKSUM_MESSAGE, None),
    "XAmzContentChecksumMismatch": (ChecksumRejectedError, _CHECKSUM_MESSAGE, None),
    "EntityTooLarge": (Failure, "the file is larger than the S3 store allows", errno.EFBIG),
    "KeyTooLongError": (Failure, "the name is longer than the S3 store allows", errno.ENAMETOOLONG),
    "QuotaExceeded": (Failure, "the bucket is full", errno.EDQUOT),
    "XMinioAdminBucketQuotaExceeded": (Failure, "the bucket is full", errno.EDQUOT),
}

_ERRORS_BY_STATUS: dict[int, tuple[type[Failure], str, int | None]] = {
    400: (Invalid, "the S3 store rejects the request", None),
    403: (Denied, "the S3 store denies this request to the export's keys", None),
    409: (Unavailable, "the S3 store reports a conflicting operation on the object", None),
    412: (Changed, "the object was replaced", None),
    429: (Unavailable, "the S3 store is throttling requests", None),
    500: (InternalStoreError, "the S3 store failed", None),
    501: (Unsupported, "the S3 store does not implement the request", None),
    507: (Failure, "the S3 store is full", errno.ENOSPC),
}


@contextmanager
def translate_botocore_errors() -> Iterator[None]:
    """Raise an `OSError` in place of each error in finding the settings and the credentials."""
    try:
        yield
    except (exceptions.NoCredentialsError, exceptions.CredentialRetrievalError):
        raise Denied("the export has no keys for the S3 store") from None
    except exceptions.ProfileNotFound:
        raise Denied("the AWS settings have no profile of the configured name") from None
    except exceptions.InvalidRegionError:
        raise Invalid("the export's region is not a valid region name") from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError):
        raise Unavailable("cannot reach the service that issues the export's S3 keys") from None
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        raise Failure(f"the AWS settings cannot be loaded ({type(error).__name__})") from None


def make_connection_error(cause: OSError) -> Failure:
    if isinstance(cause, ConnectError):
        return Unavailable("cannot connect to the S3 store")
    if isinstance(cause, TimeoutError):
        return Unavailable("the S3 store did not respond within the export's timeout")
    if isinstance(cause, ssl.SSLCertVerificationError):
        return Failure("TLS with the S3 store failed: is its certificate trusted?")
    if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError):
        return Unavailable(f"TLS with the S3 store failed ({cause.reason})")
    return Unavailable("the connection to the S3 store was lost")


def is_transient(error: OSError) -> bool:
    """Return True if `error` is temporary, so that a probe must not cache it as a missing capability."""
    return isinstance(error, Unavailable) and not isinstance(error, InternalStoreError)


def make_response_error(code: str, status: int) -> OSError:
    if code in _ERRORS_BY_CODE:
        error_type, message, error_number = _ERRORS_BY_CODE[code]
        return error_type(message, error_number)
    if status == 404:
        return FileNotFoundError(errno.ENOENT, code)
    if status == 416:
        return EmptyObjectError("the object is shorter than the requested range")
    default_type = Unavailable if status >= 500 else Failure
    error_type, message, error_number = _ERRORS_BY_STATUS.get(
        status, (default_type, "the S3 store failed", None)
    )
    # The store's message may contain the object key, so only its error code is reported.
    detail = f" {code}" if re.fullmatch("[A-Za-z]{1,60}", code) else ""
    return error_type(f"{message} (HTTP {status}{detail})", error_number)
