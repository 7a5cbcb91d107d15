"""Serves a GET or PUT of a small file whose head repeats that of the connection's previous request.

Only the path, and the range or length, may differ. So the checks of the headers and of the credential still
hold, and the file takes one storage call. Any other request, and any file that the call does not handle,
stays unread for the general handlers.
"""

import re
import threading
import time
from collections.abc import Callable
from http import HTTPStatus as Status

from msgspec.structs import replace

from gftpd.auth.namespace import is_normalized_path
from gftpd.auth.tokens.scopes import Activity, Authorization
from gftpd.dsi import Direction
from gftpd.dsi.cancellation import thread_state
from gftpd.ipc.messages import TransferInfo
from gftpd.ipc.rpc_job import RpcJob
from gftpd.storage.small_files import SmallFileExport, find_small_file_export
from gftpd.webdav.conditions import format_etag
from gftpd.webdav.exchange import MAX_SMALL_BODY_BYTES, format_response_head
from gftpd.webdav.framing import RequestHeadReader
from gftpd.webdav.methods.get import MAX_BUFFERED_BYTES, format_file_head
from gftpd.webdav.request import Request
from gftpd.webdav.tape_api import TAPE_API_PATH
from gftpd.webdav.transfer_reporter import NotATransferError

_NEUTRAL_HEADERS = frozenset(
    (
        "accept",
        "accept-encoding",
        "authorization",
        "clientinfo",
        "connection",
        "content-type",
        "host",
        "keep-alive",
        "te",
        "user-agent",
    )
)
"""The headers that do not change how a file is transferred."""
_VARYING_HEADERS = {"GET": (None, "range"), "PUT": ("content-length",)}

FailRequest = Callable[[RpcJob, bool], None]
"""Sends the error of a job. The second argument is True if the job's own thread is blocked in the storage."""


class RequestRepeater:
    """It reuses one job. Whoever takes `_response_lock` responds: the job's thread, or the job monitor."""

    _head: re.Match[bytes]
    _path = ""

    def __init__(
        self,
        request: Request,
        direction: Direction,
        export: SmallFileExport,
        head_reader: RequestHeadReader,
        expiry_time: float,
        fail_request: FailRequest,
        disconnect: Callable[[], None],
    ) -> None:
        self._export, self._match_head, self._expiry_time = (
            export,
            head_reader.match_repeated_head,
            expiry_time,
        )
        self._reporter, self._connection = request.context.reporter, request.exchange.connection
        self._check_client, self._fail_request = request.exchange.check_client_connected, fail_request
        info = request.describe_transfer(direction, request.path, 0.0, 1, None)
        self._info = replace(info, export_path=export.export.path)
        self._is_upload = direction is Direction.RECEIVE
        self._authorization = None if request.principal.is_unrestricted else request.principal.authorization
        self._response_lock, self._disconnect = threading.Lock(), disconnect
        self._job = self._reporter.create_job(self._abandon_request)

    def match_request(self) -> bool:
        """Return True if the connection's unread input starts with a whole request that is a repetition."""
        connection = self._connection
        if not (head := self._match_head(connection.unread)):
            return False
        self._head, self._path = head, (path := head[2].decode())
        if not is_normalized_path(path) or path.startswith(TAPE_API_PATH) or self._reporter.needs_admission:
            return False
        if self._authorization and not _is_allowed(self._authorization, self._is_upload, path):
            return False
        if not self._is_upload:
            return True
        end = head.end() + int(head[5])
        while (unread_count := len(connection.unread)) < end <= MAX_SMALL_BODY_BYTES:
            if not connection.receive_once() or len(connection.unread) == unread_count:
                return False
        return unread_count >= end

    def serve_request(self) -> bool:
        """Respond to the matched request, or return False if it needs the general handlers.

        After an error response, raise the error, which ends the connection.
        """
        job, reporter, start_time = self._job, self._reporter, time.monotonic()
        if start_time >= self._expiry_time:
            return False
        thread_state.job, has_response = job, False
        reporter.start_small_transfer(job, (self._describe_transfer, start_time, self._check_client))
        try:
            response, byte_count, adler32 = self._store_file() if self._is_upload else self._read_file()
            if not (has_response := self._response_lock.acquire(False)):
                job.raise_if_failed()
            self._connection.send(response)
        except BaseException as error:
            is_declined = isinstance(error, NotATransferError) and not job.failure
            reporter.report_end(job, None if is_declined else job.describe_error(error))
            reporter.end_job(job)
            if not has_response and self._response_lock.acquire(False):
                if is_declined:
                    return False
                self._fail_request(job, False)
            raise job.record_failure(error) from None
        file = self._path, byte_count, adler32, time.monotonic() - start_time
        reporter.end_small_transfer(job, self._info, file)
        if job.failure:  # too late for this request
            self._expiry_time = 0.0
        else:
            self._response_lock.release()
        return True

    def _read_file(self) -> tuple[bytes, int, None]:
        byte_range = None
        if range_header := self._head[5]:
            first, _, last = range_header.removeprefix(b"bytes=").partition(b"-")
            byte_range = int(first), int(last) + 1
            if byte_range[0] >= byte_range[1]:
                raise NotATransferError
        if not (files := self._export.read_files([self._path], MAX_BUFFERED_BYTES, self._job, byte_range)):
            raise NotATransferError
        self._check_cancelled()
        self._connection.consume_unread(self._head.end())
        data = files[0].data
        status, header_lines = format_file_head(files[0].entry, byte_range)
        return (
            format_response_head(status, f"{header_lines}Content-Length: {len(data)}\r\n") + data,
            len(data),
            None,
        )

    def _store_file(self) -> tuple[bytes, int, str]:
        connection, start, length = self._connection, self._head.end(), int(self._head[5])
        content = connection.unread[start : start + length]
        if not (
            stored := self._export.store_files([self._path], [content], self._job, self._check_cancelled)
        ):
            raise NotATransferError
        [(version, adler32)] = stored
        connection.consume_unread(start + length)
        header_lines = f"ETag: {format_etag(version)}\r\nContent-Length: 0\r\n"
        return format_response_head(Status.CREATED, header_lines), length, adler32

    def _check_cancelled(self) -> None:
        """Raise if the job has failed, or if the credential has become due for a check meanwhile."""
        self._job.check_commit_allowed()
        if time.monotonic() >= self._expiry_time:
            raise NotATransferError

    def _describe_transfer(self) -> TransferInfo:
        return replace(self._info, path=self._path, start_time=time.time())

    def _abandon_request(self, job: RpcJob) -> None:
        if self._response_lock.acquire(False):
            self._fail_request(job, True)
        else:
            self._disconnect()  # the response has started, and its send is blocked


def create_repeater(
    request: Request,
    head_reader: RequestHeadReader,
    expiry_time: float,
    fail_request: FailRequest,
    disconnect: Callable[[], None],
) -> RequestRepeater | None:
    """Return a repeater of the successful `request`, unless its method, headers or export rule that out.

    `expiry_time` is the monotonic time until which the credential of `request` needs no further check.
    """
    exchange = request.exchange
    varying_name = head_reader.varying_header_name
    if not (head_reader.is_repeatable and varying_name in _VARYING_HEADERS.get(exchange.method, ())):
        return None
    if not _NEUTRAL_HEADERS.issuperset(exchange.headers.keys() - {varying_name}):
        return None
    direction = Direction.SEND if exchange.method == "GET" else Direction.RECEIVE
    if not (export := find_small_file_export(request.storage, direction)):
        return None
    return RequestRepeater(request, direction, export, head_reader, expiry_time, fail_request, disconnect)


def _is_allowed(authorization: Authorization, is_upload: bool, path: str) -> bool:
    activities = (Activity.UPLOAD, Activity.DELETE) if is_upload else (Activity.STAT, Activity.DOWNLOAD)
    return all(authorization.allows_activity(activity, path) for activity in activities)
