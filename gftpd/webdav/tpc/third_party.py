"""Handle a third-party COPY: validate it, then send performance markers and the result line."""

import errno
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from functools import partial
from http import HTTPStatus as Status

from gftpd.auth.tokens.scopes import Activity
from gftpd.dsi import Direction, Failure, Invalid, Unavailable
from gftpd.ipc.errors import describe_failure, to_failure
from gftpd.ipc.rpc_job import RpcJob
from gftpd.runtime.job import POLL_SECONDS
from gftpd.runtime.thread_pool import submit
from gftpd.webdav.methods.destination import get_local_destination
from gftpd.webdav.methods.put import authorize_upload
from gftpd.webdav.request import Request
from gftpd.webdav.tpc.http_client import RemoteResource
from gftpd.webdav.tpc.options import ThirdPartyCopyOptions
from gftpd.webdav.tpc.pull import PullTransfer
from gftpd.webdav.tpc.push import push_file
from gftpd.webdav.tpc.urls import Url

_THIRD_PARTY_HEADER_PREFIXES = (
    "source",
    "credential",
    "transferheader",
    "x-number-of-streams",
    "requirechecksumverification",
)
_MAX_RESULT_BYTES = 900  # davix reads lines of up to 1024 bytes


def is_third_party_copy(request: Request) -> bool:
    return (
        any(name.startswith(_THIRD_PARTY_HEADER_PREFIXES) for name in request.headers)
        or get_local_destination(request) is None
    )


def handle_third_party_copy(request: Request) -> None:
    """Run a pull or a push. Errors found before it starts get a status, which gfal2 maps to an errno."""
    headers, path, storage = request.headers, request.path, request.storage
    is_pull = "source" in headers
    if is_pull == ("destination" in headers):
        raise Invalid("a COPY has either a Source or a Destination")
    url, options = (
        Url.parse(headers["source" if is_pull else "destination"]),
        ThirdPartyCopyOptions.from_request(request),
    )
    if is_pull:
        location = storage.namespace.authorize_write(storage.identity, path)
        may_replace = authorize_upload(request, options.overwrite)
    else:
        request.require_activity(Activity.DOWNLOAD, path)
        location, may_replace = storage.namespace.authorize_read(storage.identity, path), False
        if request.stat(path).is_dir:
            raise IsADirectoryError
    if request.principal.anonymous_reason:
        raise Failure("anonymous clients may not have this server connect to others", errno.EACCES)
    remote = RemoteResource(request, url, location.export.require_encryption)
    _ThirdPartyCopy(request, remote, options).run_copy(
        Direction.RECEIVE if is_pull else Direction.SEND, may_replace
    )


class _ThirdPartyCopy:
    """Runs the transfer on a worker thread, so that markers continue while it is queued or blocked."""

    def __init__(self, request: Request, remote: RemoteResource, options: ThirdPartyCopyOptions) -> None:
        self._request, request.job.on_abandon = request, self._abandon_copy
        self._remote, self._options = remote, options
        self._abandon_cause: Failure | None = None

    def run_copy(self, direction: Direction, may_replace: bool) -> None:
        request = self._request
        self._remote.flow_label = request.get_flow_label(direction)
        streams = self._options.streams if direction is Direction.RECEIVE else 1
        try:
            transfer_future = submit(
                request.run_transfer,
                direction,
                request.path,
                partial(self._copy_file, direction, may_replace),
                streams,
                str(self._remote.url),
            )
        except RuntimeError:
            raise Unavailable("cannot start a thread for the copy") from None
        try:
            request.exchange.stream_response(
                Status.ACCEPTED,
                {"Content-Type": "text/perf-marker-stream"},
                self._generate_lines(transfer_future),
            )
        except OSError:
            request.job.record_failure(Failure("the client disconnected", errno.ECANCELED))
            raise
        finally:
            wait([transfer_future])  # it uses this connection's storage

    def _copy_file(self, direction: Direction, may_replace: bool) -> str | None:
        request, job = self._request, self._request.job
        job.raise_if_failed()
        try:
            if direction is Direction.RECEIVE:
                return PullTransfer(request, self._remote, self._options, job).run(may_replace)
            return push_file(request, self._remote, self._options, job)
        finally:
            self._remote.close()

    def _abandon_copy(self, job: RpcJob) -> None:
        self._request.exchange.keep_alive = False
        self._abandon_cause = job.failure

    def _generate_lines(self, transfer_future: Future[None]) -> Iterator[bytes]:
        interval, deadline = self._request.context.settings.marker_interval, 0.0
        while not (transfer_future.done() or self._abandon_cause):
            self._request.exchange.check_client_connected()
            if time.monotonic() >= deadline:
                deadline = time.monotonic() + interval
                yield self._format_marker()
            wait([transfer_future], min(interval, POLL_SECONDS))
        error = self._abandon_cause or transfer_future.exception()
        if error is None:
            yield self._format_marker() + b"success: Created\n"
        else:
            message = " ".join(describe_failure(to_failure(error)).message.split())
            yield f"failure: {message}".encode(errors="replace")[:_MAX_RESULT_BYTES] + b"\n"

    def _format_marker(self) -> bytes:
        connections = ",".join(f"tcp:{address}" for address in sorted(self._remote.addresses.copy()))
        lines = [
            "Perf Marker",
            f"Timestamp: {int(time.time())}",
            "Stripe Index: 0",
            f"Stripe Bytes Transferred: {self._request.job.bytes_transferred}",
            "Total Stripe Count: 1",
            *([f"RemoteConnections: {connections}"] if connections else []),
            "End\n",
        ]
        return "\n".join(lines).encode()
