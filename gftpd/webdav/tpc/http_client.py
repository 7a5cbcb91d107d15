"""Send the requests of a third-party copy for one file on the remote server."""

import errno
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from gftpd import __version__
from gftpd.auth.peer_policy import get_peer_rejection_reason
from gftpd.dsi import Denied, Failure
from gftpd.net.connection import ConnectError, Connection, ConnectionLostError, StallTimeoutError
from gftpd.net.fireflies import FlowLabel, mark_flow
from gftpd.net.receiving import TransferProtocolError, Write
from gftpd.runtime.job import Job
from gftpd.webdav.digests import parse_checksums
from gftpd.webdav.framing import BodyReader, Headers, is_persistent, parse_body_length, read_response_head
from gftpd.webdav.request import Request
from gftpd.webdav.tpc.connection_pool import HttpConnectionPool, resolve_host
from gftpd.webdav.tpc.urls import Url, can_send_credentials, filter_permitted_addresses, get_transfer_headers
from gftpd.wire.addresses import Address

MAX_REDIRECTS = 8
WANT_DIGEST = {"Want-Digest": "adler32,md5;q=0.5"}
WANT_REPR_DIGEST = {"Want-Repr-Digest": "adler=9,md5=5,sha-256=2,sha-512=1"}
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_CONTINUE_TIMEOUT_SECONDS = 5.0
_MAX_INTERIM_RESPONSE_COUNT = 10_000
_MAX_DISCARDED_BYTES = 16 << 10
"""An unread body up to this size is discarded so that the connection can be reused."""
_ERRNO_BY_STATUS = {
    401: errno.EACCES,
    403: errno.EACCES,
    404: errno.ENOENT,
    409: errno.EEXIST,
    503: errno.EAGAIN,
    504: errno.ETIMEDOUT,
    507: errno.ENOSPC,
}

SendBody = Callable[[Connection], None]


@dataclass
class Response:
    method: str
    status: int
    headers: Headers
    connection: Connection
    body: BodyReader | None
    """None if the body is delimited only by the end of the connection."""
    is_reusable: bool
    is_early: bool
    """True if it arrived before the request body was sent."""

    def check_status(self, *expected_statuses: int) -> None:
        if self.status not in expected_statuses:
            message = f"the remote server responded with status {self.status}"
            raise Failure(message, _ERRNO_BY_STATUS.get(self.status))

    def read_body(self, write: Write, job: Job, offset: int) -> None:
        if self.body is None:
            raise TransferProtocolError("the remote server sent neither Content-Length nor chunks")
        self.body.read_body(write, job, offset)

    def parse_checksums(self) -> dict[str, str]:
        """Return the checksums in the headers that describe the whole file."""
        headers = dict(self.headers)
        if self.status != 200:
            headers.pop("content-md5", None)
        if self.status != 200 or self.method == "HEAD":
            headers.pop("content-digest", None)
        try:
            return parse_checksums(headers)
        except ValueError as error:
            raise TransferProtocolError(f"the remote server's digest is malformed: {error}") from None


class RemoteResource:
    """The file on the remote server. Call `close` when the copy has ended."""

    def __init__(self, request: Request, url: Url, requires_encryption: bool) -> None:
        """Raise Denied if the client may not make this server connect to `url`."""
        self.url = url
        self.addresses: set[Address] = set()
        """The addresses connected to so far."""
        self.flow_label: FlowLabel | None = None
        self._context, self._client = request.context, request.client
        self._identity = request.storage.identity
        self._transfer_headers = get_transfer_headers(request.headers)
        self._requires_encryption = requires_encryption
        self._addresses_by_origin = {url.origin: self._resolve_addresses(url)}
        # dCache allocates a mover for each redirect, and frees it only when its connections close. So all
        # ranges use the first redirect's URL, and those connections do not outlive this copy.
        self._download_chain: list[Url] | None = None
        self._redirect_pool = HttpConnectionPool(self._context.trust)

    def close(self) -> None:
        self._redirect_pool.close_expired(math.inf)

    @contextmanager
    def send_request(
        self,
        method: str,
        headers: Headers,
        job: Job,
        send_body: SendBody | None = None,
        url: Url | None = None,
    ) -> Iterator[Response]:
        """Send a request for the file, or for `url`, follow redirects, and yield the final response."""
        if method == "GET" and (chain := self._download_chain):
            try:
                response = self._send_to_last_url(method, chain, headers, job, None)
            except (ConnectError, ConnectionLostError):
                job.raise_if_failed()
            else:
                try:
                    if response.status in (200, 206):
                        yield response
                        return
                finally:
                    self._release_connection(chain, response)
            self._download_chain = None  # the redirect has expired, so request a new one
        chain = [url or self.url]
        while len(chain) <= MAX_REDIRECTS + 1:
            response = self._send_to_last_url(method, chain, headers, job, send_body)
            try:
                if response.status not in _REDIRECT_STATUSES or "location" not in response.headers:
                    if method == "GET" and len(chain) > 1:
                        self._download_chain = chain
                    yield response
                    return
            finally:
                self._release_connection(chain, response)
            chain.append(chain[-1].resolve_redirect(response.headers["location"]))
        raise Failure(f"the remote server redirects more than {MAX_REDIRECTS} times")

    def fetch_status(self, method: str, job: Job, url: Url | None = None) -> int:
        with self.send_request(method, {}, job, url=url) as response:
            return response.status

    def fetch_checksums(self, job: Job) -> dict[str, str]:
        """Return the checksums that HEAD reports: none if it fails, since a signed URL may forbid HEAD.

        The two headers are sent separately, because dCache ignores Want-Digest beside Want-Repr-Digest.
        """
        for headers in (WANT_DIGEST, WANT_REPR_DIGEST):
            with self.send_request("HEAD", headers, job) as response:
                if response.status != 200:
                    break
                if checksums := response.parse_checksums():
                    return checksums
        return {}

    def _resolve_addresses(self, url: Url) -> list[str]:
        if self._requires_encryption and not url.is_secure:
            raise Denied("this export requires encrypted data, so the remote URL must use https")
        return filter_permitted_addresses(resolve_host(url), self._client, self._context.allow_local_peers)

    def _format_request_head(self, method: str, chain: list[Url], headers: Headers) -> bytes:
        """Values are constants, or were validated by the parser of the client's request."""
        url = chain[-1]
        fields = {"host": url.authority, "user-agent": f"gftpd/{__version__}"}
        if can_send_credentials(chain):
            fields |= self._transfer_headers
        fields |= {name.lower(): value for name, value in headers.items()}
        # XRootD recognises some headers only in title case.
        lines = "".join(f"{name.title()}: {value}\r\n" for name, value in fields.items())
        return f"{method} {url.target} HTTP/1.1\r\n{lines}\r\n".encode("latin-1")

    def _select_pool(self, method: str, chain: list[Url]) -> tuple[HttpConnectionPool, object]:
        """Return the pool and the key. XRootD honours a token for as long as its connection lasts."""
        is_redirected_read = len(chain) > 1 and method in ("GET", "HEAD")
        pool = self._redirect_pool if is_redirected_read else self._context.connection_pool
        return pool, (chain[-1].origin, self._identity, self._transfer_headers)

    def _send_to_last_url(
        self, method: str, chain: list[Url], headers: Headers, job: Job, send_body: SendBody | None
    ) -> Response:
        context, url, head = self._context, chain[-1], self._format_request_head(method, chain, headers)
        if url.origin not in self._addresses_by_origin:
            self._addresses_by_origin[url.origin] = self._resolve_addresses(url)
        pool, key = self._select_pool(method, chain)
        if connection := pool.acquire(key):
            initial_byte_count = job.bytes_transferred
            if get_peer_rejection_reason(connection.peer.host, self._client, context.allow_local_peers):
                connection.close()
            else:
                try:
                    return self._send_on_connection(connection, method, head, job, send_body)
                except ConnectionLostError:  # the server may have closed the idle connection just now
                    if send_body and job.bytes_transferred != initial_byte_count:
                        raise
        addresses = self._addresses_by_origin[url.origin]
        connection = pool.connect(
            url, addresses, context.storage.limits.connect_timeout, job.record_activity_or_raise
        )
        return self._send_on_connection(connection, method, head, job, send_body)

    def _send_on_connection(
        self, connection: Connection, method: str, head: bytes, job: Job, send_body: SendBody | None
    ) -> Response:
        connection.check_cancelled, connection.timeout = (
            job.record_activity_or_raise,
            self._context.storage.limits.stall_timeout,
        )
        self.addresses.add(connection.peer)
        if method in ("GET", "PUT"):
            mark_flow(connection, self.flow_label)
        try:
            connection.send(head)
            status, version, headers = _wait_for_continue(connection) if send_body else (100, "", {})
            is_early = status >= 200
            if send_body and not is_early:
                send_body(connection)
            for _ in range(_MAX_INTERIM_RESPONSE_COUNT):  # each restarts the timeout, as during a recall
                if status >= 200:
                    break
                status, version, headers = read_response_head(
                    connection, time.monotonic() + connection.timeout
                )
            else:
                raise Failure(f"the remote server sent {_MAX_INTERIM_RESPONSE_COUNT} interim responses")
            body = None
            if method == "HEAD" or status in (204, 304):
                body = BodyReader(connection, 0)
            elif "content-length" in headers or "transfer-encoding" in headers:
                body = BodyReader(connection, parse_body_length(version, headers))
        except BaseException:
            connection.close_with_reset()
            raise
        is_reusable = not is_early and is_persistent(version, headers)
        return Response(method, status, headers, connection, body, is_reusable, is_early)

    def _release_connection(self, chain: list[Url], response: Response) -> None:
        body = response.body
        if body and response.is_reusable:
            if not body.has_started and body.length is not None and body.length <= _MAX_DISCARDED_BYTES:
                with suppress(OSError):
                    body.read_body(lambda *_: None, Job())
            if body.is_finished:
                pool, key = self._select_pool(response.method, chain)
                pool.release(key, response.connection)
                return
        response.connection.close()


def _wait_for_continue(connection: Connection) -> tuple[int, str, Headers]:
    """Return the response to Expect: 100-continue. A timeout counts as 100, since some servers send none."""
    timeout, connection.timeout = connection.timeout, min(_CONTINUE_TIMEOUT_SECONDS, connection.timeout)
    try:
        return read_response_head(connection, time.monotonic() + timeout)
    except StallTimeoutError:
        return 100, "", {}
    finally:
        connection.timeout = timeout
