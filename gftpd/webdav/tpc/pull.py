"""Download a file from the remote server, in parallel ranges and with retries."""

import errno
import threading
import time
from collections import deque
from contextlib import ExitStack
from functools import partial

from gftpd.dsi import Bytes, Changed, Failure
from gftpd.ipc.rpc_job import RpcJob
from gftpd.net.connection import ConnectError, ConnectionLostError
from gftpd.net.receiving import TransferProtocolError, Write
from gftpd.webdav.dates import parse_date
from gftpd.webdav.digests import compare_checksums
from gftpd.webdav.methods.put import store_upload
from gftpd.webdav.ranges import parse_content_range
from gftpd.webdav.request import Request
from gftpd.webdav.tpc.http_client import WANT_DIGEST, WANT_REPR_DIGEST, RemoteResource, Response
from gftpd.webdav.tpc.options import ThirdPartyCopyOptions
from gftpd.wire.ranges import ByteRange

RANGE_BYTES = 16 << 20
_RETRY_DELAYS_SECONDS = (0.0, 0.2, 1.0, 3.0, 5.0)
"""The delay before each retry. The sequence restarts whenever an attempt receives data."""


class PullTransfer:
    def __init__(
        self, request: Request, remote: RemoteResource, options: ThirdPartyCopyOptions, job: RpcJob
    ) -> None:
        self._request, self._remote, self._options, self._job = request, remote, options, job
        self._first_response = ExitStack()
        self._offset_lock = threading.Lock()

    def run(self, may_replace: bool) -> str | None:
        """Store the remote file. The source is opened first, so that a missing one creates no directory."""
        with self._first_response:
            response = self._open_source(is_ranged=self._options.streams > 1)
            self._read_metadata(response)
            if response.status == 206 and not self._can_verify_ranges(response):
                response = self._open_source(is_ranged=False)
                self._read_metadata(response)
            request, read_body = self._request, partial(self._receive_ranges, response)
            return store_upload(
                request, request.path, self._size, may_replace, read_body, self._checksums
            ).adler32

    def _open_source(self, is_ranged: bool) -> Response:
        self._first_response.close()
        headers = (
            WANT_DIGEST | WANT_REPR_DIGEST | (_format_range_header((0, RANGE_BYTES)) if is_ranged else {})
        )
        response = self._first_response.enter_context(self._remote.send_request("GET", headers, self._job))
        # For an empty file, XRootD responds with an invalid Content-Range.
        has_range = response.status == 206 and parse_content_range(response.headers.get("content-range", ""))
        if is_ranged and not (has_range or response.status == 200):
            return self._open_source(is_ranged=False)
        response.check_status(200, 206 if is_ranged else 200)
        self._first_range, self._size = _get_range_and_size(response)
        if self._first_range[0]:
            raise TransferProtocolError("the remote server sent a range that was not requested")
        return response

    def _read_metadata(self, response: Response) -> None:
        """Collect the validator, and every checksum that the client or the remote server supplies."""
        remote_checksums = response.parse_checksums() or self._remote.fetch_checksums(self._job)
        self._options.check_remote_checksums(remote_checksums)
        compare_checksums(self._options.checksums, remote_checksums, "the source")
        self._checksums = self._options.checksums | remote_checksums
        self._validator = _get_validator(response)
        # Without a checksum or a validator, two responses could be of two versions unnoticed.
        self._can_resume = bool(self._checksums or self._validator) and self._size is not None

    def _can_verify_ranges(self, response: Response) -> bool:
        """Return False if only a response with the whole file lets every checksum be verified."""
        if "content-md5" in response.headers or "content-digest" in response.headers:
            return False  # these describe the range on some servers, and the file on others
        return self._first_range[1] == self._size or (self._can_resume and len(self._checksums) <= 1)

    def _receive_ranges(self, response: Response, write: Write) -> None:
        self._next_offset, self._job.expected_bytes = self._first_range[1], self._size
        remaining_range_count = -(-((self._size or 0) - self._next_offset) // RANGE_BYTES)

        def run_streams() -> None:
            for _ in range(min(self._options.streams - 1, remaining_range_count)):
                try:
                    self._job.start_worker(partial(self._fetch_remaining_ranges, write))
                except RuntimeError:  # no thread can be started, so use fewer streams
                    break
            self._fetch_with_retries(self._first_range, write, response)
            self._fetch_remaining_ranges(write)

        self._job.run_and_join_workers(run_streams)
        if self._validator and self._size and not self._checksums:
            # Few servers detect a write during a GET, so check again. A signed URL may forbid HEAD.
            with self._remote.send_request("GET", _format_range_header((0, 1)), self._job) as final_response:
                self._check_same_version(final_response)

    def _fetch_remaining_ranges(self, write: Write) -> None:
        while True:
            with self._offset_lock:
                start = self._next_offset
                self._next_offset = end = min(start + RANGE_BYTES, self._size or 0)
            if start >= end:
                return
            self._fetch_with_retries((start, end), write)

    def _fetch_with_retries(
        self, byte_range: ByteRange, write: Write, open_response: Response | None = None
    ) -> None:
        """Write `byte_range`, from `open_response` if given, and resume it after a lost connection."""
        position, end = byte_range
        retry_delays = deque(_RETRY_DELAYS_SECONDS)

        def write_and_track(offset: int, data: Bytes) -> None:
            nonlocal position
            write(offset, data)
            position = offset + len(data)

        while True:
            attempt_offset = position
            try:
                if open_response:
                    with self._first_response:
                        open_response.read_body(write_and_track, self._job, position)
                else:
                    self._fetch_range((position, end), write_and_track)
                break
            except (ConnectionLostError, ConnectError):
                self._job.raise_if_failed()
                retry_delays = deque(_RETRY_DELAYS_SECONDS) if position > attempt_offset else retry_delays
                if not (self._can_resume and retry_delays):
                    raise
            open_response = None
            self._wait_before_retry(retry_delays.popleft())
        if self._size is not None and position != end:
            raise TransferProtocolError("the remote server's body does not have the announced length")

    def _fetch_range(self, byte_range: ByteRange, write: Write) -> None:
        with self._remote.send_request("GET", _format_range_header(byte_range), self._job) as response:
            self._check_same_version(response)
            if _get_range_and_size(response)[0] != byte_range:
                raise Failure("the remote server ignored the Range header of a retry", errno.ECONNABORTED)
            response.read_body(write, self._job, byte_range[0])

    def _check_same_version(self, response: Response) -> None:
        response.check_status(200, 206)
        has_changed = self._validator and _get_validator(response) != self._validator
        if has_changed or _get_range_and_size(response)[1] != self._size:
            raise Changed("the remote server's file changed while it was being fetched")

    def _wait_before_retry(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(0.05)
            self._job.record_activity_or_raise()


def _format_range_header(byte_range: ByteRange) -> dict[str, str]:
    return {"Range": f"bytes={byte_range[0]}-{byte_range[1] - 1}"}


def _get_range_and_size(response: Response) -> tuple[ByteRange, int | None]:
    """Return the byte range of the body, and the file size if the response gives it."""
    if response.status == 200:
        length = response.body.length if response.body else None
        return (0, length or 0), length
    extent = parse_content_range(response.headers.get("content-range", ""))
    if not extent:
        raise TransferProtocolError("the remote server's Content-Range is malformed")
    return extent


def _get_validator(response: Response) -> str | None:
    """Return the ETag or Last-Modified value if it is a strong validator (RFC 9110, section 8.8)."""
    headers = response.headers
    if headers.get("etag", "W/").startswith("W/"):
        modified, now = parse_date(headers.get("last-modified")), parse_date(headers.get("date"))
        return headers["last-modified"] if modified and now and modified < now else None
    return headers["etag"]
