"""One HTTPS connection: the TLS handshake, then its requests in order."""

import errno
import math
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus as Status

from gftpd.auth.errors import AuthenticationError
from gftpd.dsi import Identity
from gftpd.ipc.errors import describe_failure, to_failure
from gftpd.ipc.rpc_job import RpcJob
from gftpd.net.connection import ConnectionLostError, StallTimeoutError
from gftpd.net.proxy_protocol import receive_proxy_header
from gftpd.runtime.log import log
from gftpd.runtime.thread_pool import spawn
from gftpd.storage.audit import Requester
from gftpd.webdav import tape_api
from gftpd.webdav.audit import OPERATIONS_BY_METHOD, audit_failed_request
from gftpd.webdav.authentication import (
    ConnectionAuthenticator,
    Principal,
    RejectedTokenError,
    make_unauthorized_error,
)
from gftpd.webdav.context import HttpsContext
from gftpd.webdav.exchange import Exchange, HttpError
from gftpd.webdav.framing import FramingError, RequestHeadReader
from gftpd.webdav.methods.dispatch import ALLOW, METHODS
from gftpd.webdav.pipelining import SpoolingConnection
from gftpd.webdav.repeated_requests import RequestRepeater, create_repeater
from gftpd.webdav.request import Request, decode_path
from gftpd.webdav.space_report import SPACE_REPORT_PATH, handle_space_report
from gftpd.webdav.tape_api import TAPE_API_PATH
from gftpd.wire.addresses import Address
from gftpd.wire.proxy_header import is_load_balancer

_RETRY_AFTER_SECONDS = 10


class HttpConnection:
    def __init__(
        self, context: HttpsContext, sock: socket.socket, peer: Address, is_accepting: Callable[[], bool]
    ) -> None:
        self.deadline = time.monotonic() + context.settings.header_timeout
        """The monotonic time at which the server closes the connection if it is still waiting for input."""
        self.descriptor = sock.fileno()
        self._context, self._socket, self._is_accepting = context, sock, is_accepting
        self._connection = SpoolingConnection(sock, peer, context.settings.header_timeout)
        self._authenticator = ConnectionAuthenticator(context, self._connection.peer.host, self.interrupt_io)
        self._head_reader = RequestHeadReader()
        self._repeater: RequestRepeater | None = None
        self._idle_timeout = context.settings.header_timeout
        self._close_lock = threading.Lock()
        self._awaits_proxy_header = is_load_balancer(peer.host, context.load_balancers)

    def serve_requests(self) -> bool:
        """Serve a readable connection. Return True when the client is idle, or False to close it.

        The thread waits for the next request in its TLS read, so a busy client costs no poll and no hand-off.
        """
        connection = self._connection
        try:
            if connection.tls:
                is_open = self._serve_request()
            elif self._awaits_proxy_header:
                return self._read_proxy_header()
            else:
                is_open = self._run_handshake()
            while is_open:
                # One TLS read lasts for as long as a slow client keeps adding bytes to its record.
                now = time.monotonic()
                self.deadline = now + 2 * self._context.settings.header_timeout + 1
                if not (connection.unread or connection.receive_once()):
                    self.deadline = now + self._idle_timeout
                    break
                repeater = self._repeater
                if repeater and repeater.match_request() and self._is_accepting():
                    self.deadline = math.inf
                    is_open = repeater.serve_request() or self._serve_request()
                else:
                    is_open = self._serve_request()
        except OSError:
            return False
        return is_open

    def interrupt_io(self) -> None:
        """Make all blocked and later I/O on the socket fail. Safe on any thread."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close_socket(self) -> None:
        with self._close_lock:
            self._connection.close()

    def close(self) -> None:
        """Close the socket and end the storage session, which may block."""
        self.close_socket()
        self._repeater = None
        self._authenticator.close()

    def _read_proxy_header(self) -> bool:
        """Take the client's address from the load balancer. Return False if the connection must be closed."""
        connection, self._awaits_proxy_header = self._connection, False
        try:
            header = receive_proxy_header(self._socket)
        except ValueError as error:
            log("network", client=connection.peer.host, error=str(error))
            return False
        if header and header.client:
            connection.peer = header.client
            self._authenticator = ConnectionAuthenticator(
                self._context, header.client.host, self.interrupt_io
            )
        return header is not None

    def _run_handshake(self) -> bool:
        context = self._context
        if not self._socket.recv(1, socket.MSG_PEEK):
            return False  # a load balancer's probe
        try:
            self._connection.start_tls(
                context.trust.get_context(context.credential(), require_peer=False), True
            )
        except AuthenticationError as error:
            log("login", result="refused", client=self._connection.peer.host, error=str(error))
            context.reporter.report_login_failure(
                self._connection.peer.host, error, context.trust.get_used_cas()
            )
            return False
        return True

    def _serve_request(self) -> bool:
        context, connection, self._repeater = self._context, self._connection, None
        exchange = Exchange(connection)
        connection.timeout = context.settings.header_timeout
        deadline = time.monotonic() + connection.timeout
        self.deadline = deadline + connection.timeout  # for a client that sends one TLS record slowly
        try:
            exchange.read_head(self._head_reader, deadline)
        except StallTimeoutError:
            exchange.send_error(
                HttpError(
                    Status.REQUEST_TIMEOUT, f"the headers were incomplete after {connection.timeout:g} s"
                )
            )
            return False
        except FramingError as error:
            exchange.send_error(HttpError(error.status, str(error)))
        else:
            self.deadline = math.inf
            exchange.keep_alive &= self._is_accepting()
            job = context.reporter.create_job(partial(self._abandon_request, exchange))
            context.reporter.start_job(job)
            try:
                self._handle_request(exchange, job)
            finally:
                context.reporter.end_job(job)
        self._idle_timeout = context.storage.limits.idle_timeout
        if not exchange.keep_alive:
            self.deadline = time.monotonic() + self._idle_timeout
            with self._close_lock:
                exchange.drain_request_body()
        return exchange.keep_alive

    def _handle_request(self, exchange: Exchange, job: RpcJob) -> None:
        """Authenticate the request and run its handler. Turn any exception into an error response."""
        principal, path = None, None
        try:
            encoded_path, _, query = exchange.target.partition("?")
            if exchange.method == "OPTIONS":
                exchange.send_response(Status.OK, {"DAV": "1", "Allow": ALLOW})
                return
            if exchange.method not in METHODS:
                raise HttpError(Status.METHOD_NOT_ALLOWED, "the method is not supported", {"Allow": ALLOW})
            handler: Callable[[Request], None]
            if encoded_path.startswith(TAPE_API_PATH):
                handler, document = (
                    tape_api.handle_tape_request,
                    exchange.read_document(tape_api.MAX_BODY_BYTES),
                )
            else:
                handler = METHODS[exchange.method]
                document = b"" if exchange.method == "PUT" else exchange.read_document()
            self._connection.timeout = self._context.storage.limits.stall_timeout
            path = decode_path(encoded_path)
            principal = self._authenticator.begin_request(exchange, query, job)
            # Anonymous clients must not be able to fill the spill area.
            self._connection.spill_area = (
                None if principal.anonymous_reason else self._context.storage.spill_area
            )
            storage = self._authenticator.get_storage_session(principal)
            request = Request(self._context, exchange, path, document, principal, storage, job)
            (handle_space_report if path == SPACE_REPORT_PATH else handler)(request)
            self._repeater = create_repeater(
                request,
                self._head_reader,
                self._authenticator.revalidation_time,
                self._fail_repeated_request,
                self.interrupt_io,
            )
        except BaseException as error:  # a plugin's SystemExit fails only its own request
            if isinstance(error, RejectedTokenError):
                principal = error.principal
            http_error = _convert_to_http_error(error, principal)
            if http_error.status in (Status.UNAUTHORIZED, Status.FORBIDDEN):
                self._log_rejection(exchange, path, principal, http_error)
            if exchange.target.startswith(TAPE_API_PATH):
                http_error = tape_api.to_problem_document(http_error)
            elif exchange.method in OPERATIONS_BY_METHOD and not job.is_failure_audited:
                requester = self._describe_requester(principal)
                audit_failed_request(self._context.storage, exchange, requester, path, http_error, error)
            self._send_error(exchange, http_error)
        finally:
            self._authenticator.end_request()

    def _describe_requester(self, principal: Principal | None) -> Requester:
        identity, token_id = (
            (principal.logged_identity, principal.token_id) if principal else (Identity(""), None)
        )
        return Requester(identity, "https", self._connection.peer.host, token_id)

    def _log_rejection(
        self, exchange: Exchange, path: str | None, principal: Principal | None, http_error: HttpError
    ) -> None:
        log(
            "request",
            result="refused",
            verb=exchange.method,
            path=path,
            user=principal and principal.authorization.user,
            subject=(principal and principal.logged_identity.subject) or None,
            client=self._connection.peer.host,
            error=str(http_error),
        )

    def _send_error(self, exchange: Exchange, http_error: HttpError) -> None:
        """Send `http_error`, or break the connection if a response has already started."""
        with self._close_lock, suppress(OSError):
            if not exchange.has_responded:
                exchange.send_error(http_error)
                return
        exchange.keep_alive = False
        self.interrupt_io()  # the truncated body tells the client of the failure

    def _fail_repeated_request(self, job: RpcJob, is_abandoned: bool) -> None:
        """Send the error of a repeater's `job`, and end the connection."""
        assert job.failure
        if is_abandoned:
            self._abandon_request(Exchange(self._connection), job)
        else:
            self._send_error(Exchange(self._connection), _convert_to_http_error(job.failure, None))

    def _abandon_request(self, exchange: Exchange, job: RpcJob) -> None:
        """Send the error of `job`, whose thread is stuck in a plugin. Does not block the calling thread."""

        def send_failure() -> None:
            assert job.failure
            self._send_error(exchange, _convert_to_http_error(job.failure, None))
            self.interrupt_io()

        exchange.keep_alive = False
        try:
            spawn(send_failure)
        except RuntimeError:  # no thread can be started
            self.interrupt_io()


def _convert_to_http_error(error: BaseException, principal: Principal | None) -> HttpError:
    """Return the response for `error`. An anonymous client gets 401 instead of 403."""
    if isinstance(error, HttpError):
        return error
    failure = to_failure(error)
    if failure.errno == errno.EACCES and principal and principal.anonymous_reason:
        return make_unauthorized_error(principal.anonymous_reason)
    answer = describe_failure(failure)
    if failure.errno == errno.EAGAIN:
        return HttpError(answer.http, answer.message, {"Retry-After": str(_RETRY_AFTER_SECONDS)})
    return HttpError(
        Status.BAD_REQUEST if isinstance(failure, ConnectionLostError) else answer.http, answer.message
    )
