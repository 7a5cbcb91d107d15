"""PUT, and the upload steps that it shares with COPY."""

import errno
import posixpath
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from http import HTTPStatus as Status

from msgspec.structs import replace

from gftpd.auth.tokens.scopes import Activity
from gftpd.dsi import Bytes, Direction, Entry, Failure, Filter, Invalid, MakeDirectory, SetTime
from gftpd.ipc.errors import describe_failure, get_errno
from gftpd.ipc.messages import UploadRequest, WriteMode
from gftpd.net.connection import skip_cancellation_check
from gftpd.net.receiving import Write
from gftpd.storage import write_once
from gftpd.storage.checksums import Digest, create_digest
from gftpd.storage.filters import FilterWriter, open_filter
from gftpd.storage.modules import find_upload_filter_class
from gftpd.storage.preconditions import Precondition, require_version
from gftpd.storage.upload import UploadOperation
from gftpd.webdav.archive_metadata import ARCHIVE_METADATA_HEADERS, parse_archive_metadata
from gftpd.webdav.conditions import check_conditions, format_etag, has_conditions
from gftpd.webdav.dates import parse_unix_time
from gftpd.webdav.digests import (
    compare_checksums,
    format_digest_header,
    parse_checksums,
    select_digest_algorithm,
)
from gftpd.webdav.exchange import HttpError
from gftpd.webdav.framing import Headers
from gftpd.webdav.methods.modules import parse_module_query
from gftpd.webdav.request import Request
from gftpd.wire.ranges import MAX_OFFSET


class PreconditionError(Failure):
    """A precondition held when the upload started, but no longer does."""

    default_errno = errno.ECANCELED


def handle_put(request: Request) -> None:
    path, exchange, size = request.path, request.exchange, request.exchange.body_length
    if "content-range" in request.headers:
        raise Invalid("a PUT replaces the whole file, so it takes no Content-Range")
    if size is None:
        size = _parse_expected_length(request.headers)
    if size and size > MAX_OFFSET // 2:
        raise Failure(errno=errno.EFBIG)
    checksums, digest_algorithm = parse_request_checksums(request), select_digest_algorithm(request.headers)
    may_replace = authorize_upload(request, overwrite=True)
    # Hash the data as it arrives: by the time of the response, the path may hold another upload.
    digests = {digest_algorithm: create_digest(digest_algorithm)} if digest_algorithm else {}
    upload: UploadOperation
    read_body = partial(_read_body, request, size, digests)

    def receive_file() -> str | None:
        nonlocal upload
        exchange.connection.check_cancelled = request.job.raise_if_failed
        try:
            if "?" in exchange.target and (module := parse_module_query(exchange.target)):
                with _open_upload_filter(request, module) as data_filter:
                    read_filtered_body = partial(read_body, data_filter=data_filter)
                    upload = store_upload(
                        request, path, None, may_replace, read_filtered_body, checksums, True
                    )
                return upload.adler32
            read_content = None if digests or len(checksums) > 1 else exchange.read_small_body
            upload = store_upload(request, path, size, may_replace, read_body, checksums, True, read_content)
        finally:
            exchange.connection.check_cancelled = skip_cancellation_check
        return upload.adler32

    try:
        request.run_transfer(Direction.RECEIVE, path, receive_file)
    except Failure as error:
        if isinstance(error, PreconditionError) or (error.errno == errno.EEXIST and _is_create_only(request)):
            raise HttpError(Status.PRECONDITION_FAILED, describe_failure(error).message) from None
        raise
    headers = _apply_mtime_header(request, upload.version)
    if not headers and (etag := format_etag(upload.version or "")):  # a new time is a new version
        headers["ETag"] = etag
    if digest_algorithm:
        headers |= format_digest_header(
            request.headers, (digest_algorithm, digests[digest_algorithm].hexdigest())
        )
    exchange.send_response(Status.CREATED, headers)  # also after an overwrite: Rucio treats 204 as an error


def _read_body(
    request: Request,
    size: int | None,
    digests: dict[str, Digest],
    write: Write,
    data_filter: Filter | None = None,
) -> None:
    """Pass the request body through `data_filter`, if any, and the result to `digests` and `write`."""
    has_digest_trailer = digests and "digest" in request.headers.get("trailer", "").lower()
    trailers: Headers | None = {} if has_digest_trailer else None
    write = _wrap_with_digests(write, digests)
    if data_filter:
        filter_writer = FilterWriter(data_filter, write, request.job)
        request.exchange.read_body(filter_writer.write, request.job, trailers)
        filter_writer.finish_input(size)
    else:
        request.exchange.read_body(write, request.job, trailers)
    if trailers is not None:
        _verify_trailers(trailers, digests)


def _open_upload_filter(request: Request, module: tuple[str, str]) -> AbstractContextManager[Filter]:
    export = request.storage.namespace.authorize_write(request.storage.identity, request.path).export
    return open_filter(find_upload_filter_class(export, module[0]), module[1])


def _parse_expected_length(headers: Headers) -> int | None:
    """Return the size that X-Expected-Entity-Length announces for a chunked body, as macOS sends it."""
    text = headers.get("x-expected-entity-length", "")
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 20 else None


def _verify_trailers(trailers: Headers, digests: dict[str, Digest]) -> None:
    """Raise unless the checksums in `trailers` are exactly those of `digests`."""
    try:
        checksums = parse_checksums(trailers)
    except ValueError as error:
        raise Invalid(f"a digest is malformed: {error}") from None
    if checksums.keys() != digests.keys():
        raise Invalid(f"the trailer must have the {', '.join(digests)} digest of Want-Digest, and no other")
    compare_checksums(checksums, {name: digest.hexdigest() for name, digest in digests.items()}, "the data")


def _apply_mtime_header(request: Request, version: str | None) -> Headers:
    """Give the uploaded `version` the time in rclone's X-OC-Mtime. Return the confirmation header, if any."""
    if "x-oc-mtime" in request.headers and request.is_allowed(Activity.SET_METADATA, request.path):
        with suppress(OSError):  # the file is stored, even if its store or export cannot set times
            if (mtime := parse_unix_time(request.headers["x-oc-mtime"])) is not None:
                request.run_command(SetTime(request.path, mtime), require_version(version))
                return {"X-OC-Mtime": "accepted"}
    return {}


def parse_request_checksums(request: Request) -> dict[str, str]:
    try:
        return parse_checksums(request.headers)
    except ValueError as error:
        raise Invalid(f"a digest is malformed: {error}") from None


def authorize_upload(request: Request, overwrite: bool) -> bool:
    """Check the credential and the preconditions. Return whether the commit may replace an existing file."""
    path, overwrite = request.path, overwrite and not _is_create_only(request)
    request.require_activity(Activity.UPLOAD, path)
    if has_conditions(request.headers):
        check_conditions(request.exchange.method, request.headers, request.find_entry(path))
    if overwrite and request.is_allowed(Activity.DELETE, path):
        return True
    entry = request.find_entry(path)
    if entry and not (overwrite and _is_write_once_file(request, entry)):
        check_overwrite(request, path, overwrite)
    return False


def _is_write_once_file(request: Request, entry: Entry) -> bool:
    """Return True if an upload to `entry` can only be a duplicate, which replaces nothing."""
    location = request.storage.namespace.find_export_path(request.path)
    return location is not None and write_once.is_published_file(*location, entry)


def _is_create_only(request: Request) -> bool:
    return request.headers.get("if-none-match") == "*"


def check_overwrite(request: Request, path: str, overwrite: bool) -> None:
    """Raise unless the existing entry at `path` may be replaced."""
    if not overwrite:
        raise HttpError(Status.PRECONDITION_FAILED, "File exists")
    request.require_activity(Activity.DELETE, path)


def store_upload(
    request: Request,
    path: str,
    size: int | None,
    may_replace: bool,
    read_body: Callable[[Write], None],
    checksums: dict[str, str],
    needs_version: bool = False,
    read_content: Callable[[], Bytes | None] | None = None,
) -> UploadOperation:
    """Store the data that `read_body` writes at `path`, and publish it if it matches all `checksums`.

    With several checksums, `read_body` must write in order. Parents are created only after ENOENT.
    `read_content` is tried first: it returns all the data if that is small, and otherwise None.
    """
    upload_request = UploadRequest(
        path, size, WriteMode.STAGE, next(iter(checksums.items()), None), may_replace
    )
    if not ARCHIVE_METADATA_HEADERS.isdisjoint(request.headers):
        upload_request = replace(upload_request, archive_metadata=parse_archive_metadata(request.headers))
    precondition: Precondition | None = None
    if path == request.path and has_conditions(request.headers):
        precondition = partial(check_conditions_again, request)
    elif not may_replace and request.headers.get("overwrite", "").lower() == "f":
        precondition = _require_missing_file  # a write-once export would accept a duplicate
    try:
        upload = UploadOperation(request.storage, upload_request, request.job, precondition)
    except OSError as error:
        if get_errno(error) != errno.ENOENT:
            raise
        _make_directories(request, posixpath.dirname(path))
        upload = UploadOperation(request.storage, upload_request, request.job, precondition)
    try:
        content = read_content() if read_content else None
        if len(checksums) > 1:
            digests = {algorithm: create_digest(algorithm) for algorithm in list(checksums)[1:]}
            read_body(_wrap_with_digests(upload.writer.write, digests))
            compare_checksums(
                checksums, {name: digest.hexdigest() for name, digest in digests.items()}, "the data"
            )
        elif content is None:
            read_body(upload.writer.write)
    except BaseException as error:
        upload.abort(error)
        raise
    if content is None:
        upload.commit(needs_version=needs_version)
    else:
        upload.commit_content(content, needs_version)
    return upload


def _require_missing_file(entry: Entry | None) -> None:
    if entry:
        raise FileExistsError


def _wrap_with_digests(write: Write, digests: dict[str, Digest]) -> Write:
    """Return a function that updates `digests` and then calls `write`."""

    def hash_and_write(offset: int, data: Bytes) -> None:
        for digest in digests.values():
            digest.update(data)
        write(offset, data)

    return hash_and_write if digests else write


def check_conditions_again(request: Request, entry: Entry | None) -> None:
    try:
        check_conditions(request.exchange.method, request.headers, entry)
    except HttpError:
        raise PreconditionError("a condition of the request no longer holds") from None


def _make_directories(request: Request, directory: str) -> None:
    missing_paths = []
    while directory != "/" and not request.find_entry(directory):
        missing_paths.append(directory)
        directory = posixpath.dirname(directory)
    for path in reversed(missing_paths):
        request.require_activity(Activity.MKDIR, path)
        try:
            request.run_command(MakeDirectory(path))
        except OSError as error:
            if get_errno(error) != errno.EEXIST:  # a concurrent upload created it
                raise
