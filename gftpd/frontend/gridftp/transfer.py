"""Forwards a transfer command to the nodes of its stripes, and converts their reports to replies."""

import errno
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from gftpd.config.exports import Export
from gftpd.dsi import Denied, Direction, Failure
from gftpd.frontend.gridftp.reply_queue import ReplySlot
from gftpd.frontend.gridftp.session import ControlSession, TransferTemplate
from gftpd.frontend.nodes.connection import NodeCall, PendingResult, convert_call_error
from gftpd.frontend.nodes.session import SessionHandle
from gftpd.frontend.reactor_utils import reactor, run_in_background, sleep
from gftpd.frontend.transfer import Transfer
from gftpd.ipc import messages
from gftpd.ipc.errors import describe_failure, get_errno, to_failure
from gftpd.ipc.messages import CallError, CallResult, ChannelParameters, TransferInfo, TransferRequest
from gftpd.wire.control_codec import Reply
from gftpd.wire.markers import create_performance_marker, create_range_marker
from gftpd.wire.ranges import RangeSet

CreateRequest = Callable[[ChannelParameters, int], TransferRequest]
"""Returns the request for the primary stripe, given the number of stripes."""

_OPENING_REPLY = Reply(150, "Beginning transfer.").encode()
REUSING_REPLY = Reply(125, "Beginning transfer; reusing existing data connection.").encode()
COMPLETE_REPLY = Reply(226, "Transfer complete.").encode()
_MIN_BYTES_FOR_MARKERS = 1 << 20
"""Smaller files on a reused data connection get no final performance marker."""
_ACCEPT_INTERVAL_SECONDS = 0.5
_REJECTION_CLOSE_DELAY_SECONDS = 0.5
"""Lets the client see the reply before the reset of the data connections, which it would report instead."""
_CONTROL_CLOSE_GRACE_SECONDS = 0.01
"""A client that dies closes its sockets one by one, and the data connection may be the first."""


class GridFTPTransfer(Transfer):
    has_started = False
    """True once the preliminary reply has been sent."""
    _is_reusing_connection = False
    _is_pipelined = False
    _has_failed_stripe = False
    _running_stripe_count = 0
    _connection_calls: tuple[NodeCall, ...] = ()
    """The running `OpenConnections` calls."""
    _outcome: messages.Outcome | None = None
    """The outcome of the primary stripe."""
    _stripe_progress: dict[int, tuple[int, float]] | None = None
    """The byte count and the time of the last performance marker, by stripe."""

    def __init__(self, session: ControlSession, info: TransferInfo, export: Export | None) -> None:
        Transfer.__init__(self, info, export)
        self._session = session
        self._slot = ReplySlot(session.replies)
        session.transfers.add(self)
        session.endpoint.tracker.transfers.add(self)

    @property
    def queue_key(self) -> object:
        return self._session

    def start(self, create_request: CreateRequest) -> None:
        """Send the transfer to the nodes, at once in the common case."""
        session, options = self._session, self._session.options
        try:
            if self.export and self.export.require_encryption and not options.is_data_encrypted:
                raise Denied("this export requires encrypted data (PROT P, as with -dcpriv)")
            self._is_pipelined = len(session.replies.slots) > 1 and self._can_pipeline()
            must_wait = len(session.replies.slots) > 1 and not self._is_pipelined
            if must_wait or session.channels.open_delayed or session.endpoint.tracker.admission.is_needed:
                run_in_background(self._wait_and_dispatch(create_request))
            else:
                self._dispatch_to_nodes(create_request)
        except Exception as error:
            self.reject_with_error(error)

    def start_from_template(self, template: TransferTemplate, request: TransferRequest) -> None:
        """Send the transfer to the node of the previous one, whose checks still apply."""
        self._stripes, self._request, self._running_stripe_count = template.stripes, request, 1
        self._is_reusing_connection = self._slot.allows_pipelining = True
        self.calls.append(template.stripes[0].handle.start_call(request, self._handle_primary_message))

    def reject_with_error(self, error: Exception) -> None:
        """End a transfer that has not been sent to a node."""
        self.cancel(to_failure(error))
        self._finish_with_error()

    async def _wait_and_dispatch(self, create_request: CreateRequest) -> None:
        session = self._session
        try:
            self._session.options.get_protection_parameters()
            if not self._is_pipelined:
                await self._slot.wait_until_first()
            if session.channels.open_delayed:
                self._slot.send_reply((await session.channels.open_delayed()).encode())
            self._check_channels()
            await self._wait_for_admission()
            self._dispatch_to_nodes(create_request)
        except Exception as error:
            self.reject_with_error(error)
        else:
            session.replies.on_change()

    async def _wait_for_admission(self) -> None:
        tracker = self._session.endpoint.tracker
        if not tracker.admission.is_needed:
            return
        timer = reactor.callLater(tracker.admission.peer_wait_seconds, self._start_opening_connections)
        try:
            await tracker.wait_for_admission(self)
        finally:
            if timer.active():
                timer.cancel()

    def _start_opening_connections(self) -> None:
        """Connect the peer of a queued transfer, since peers wait longer for data than for a connection."""
        channels = self._session.channels
        if not (channels.is_used or self.failure):
            self._stripes = channels.stripes
            self._send_preliminary_reply()  # a client may accept no connection before it
            for stripe in self._stripes:
                run_in_background(self._open_connections(stripe.handle))

    async def _open_connections(self, handle: SessionHandle) -> None:
        request = messages.OpenConnections(self._get_channel_parameters())
        while not (self.calls or self.failure):
            result = PendingResult()
            call = handle.start_call(request, result)
            self._connection_calls += (call,)
            try:
                await result.wait()
            except Failure as error:
                self.cancel(error)
            self._connection_calls = tuple(other for other in self._connection_calls if other is not call)
            await sleep(_ACCEPT_INTERVAL_SECONDS)

    def cancel(self, cause: Failure) -> None:
        for call in self._connection_calls:
            call.cancel(cause)
        super().cancel(cause)

    def _get_channel_parameters(self) -> ChannelParameters:
        options = self._session.options
        return ChannelParameters(
            options.is_mode_e,
            options.get_protection_parameters(),
            self.info.stream_count,
            options.buffer_size,
            options.is_ascii and not options.is_mode_e,
            self._is_pipelined,
        )

    def _dispatch_to_nodes(self, create_request: CreateRequest) -> None:
        channels, options = self._session.channels, self._session.options
        parameters = self._get_channel_parameters()
        self._check_channels()
        self._stripes = channels.stripes
        self._request = create_request(parameters, len(self._stripes))
        self._is_reusing_connection, channels.is_used = channels.is_used, True
        self._start_stripe(self._request)
        if len(self._stripes) == 1:
            self._slot.allows_pipelining = options.is_mode_e
            self._save_template(parameters)
        elif isinstance(self._request, messages.SendListing):
            for _ in self._stripes[1:]:  # every address needs its end of file
                self._start_stripe(replace(self._request, listing=None))

    def _save_template(self, parameters: ChannelParameters) -> None:
        session, export, request = self._session, self.export, self._request
        endpoint, session.transfer_template = session.endpoint, None
        is_repeatable = parameters.is_mode_e and self.info.verb in ("RETR", "STOR")
        if not (is_repeatable and export) or endpoint.tracker.admission.is_needed:
            return
        assert isinstance(request, messages.SendFile | messages.ReceiveFile)
        if not endpoint.namespace.has_exports_below(export.path):
            prefix = export.path.rstrip("/") + "/"
            channels = replace(parameters, is_pipelined=False), replace(parameters, is_pipelined=True)
            session.transfer_template = TransferTemplate(
                endpoint.namespace, self._stripes, export, prefix, self.info, request, channels
            )

    def _start_stripe(self, request: TransferRequest) -> None:
        index = len(self.calls)
        call = self._stripes[index].handle.start_call(request, partial(self._handle_message, index))
        self.calls.append(call)
        self._running_stripe_count += 1
        if self.failure:
            call.cancel(self.failure)
        elif self.rate_limit is not None:
            self.send_rate_limit()

    def _start_secondary_stripes(self, started: messages.TransferStarted) -> None:
        request = self._request
        for index in range(1, len(self._stripes)):
            if isinstance(request, messages.SendFile) and request.layout:
                self._start_stripe(
                    replace(request, layout=replace(request.layout, index=index), version=started.version)
                )
            elif started.stripe_target:
                self._start_stripe(messages.ReceiveStripe(request.channel, started.stripe_target, index - 1))

    def _handle_primary_message(self, message: messages.ToFrontEnd) -> None:
        """Handle the common case, a small file that reports nothing but its success, in few steps."""
        if (
            type(message) is not CallResult
            or self.has_started
            or message.bytes_transferred >= _MIN_BYTES_FOR_MARKERS
        ):
            self._handle_message(0, message)
            return
        session, self.bytes_transferred = self._session, message.bytes_transferred
        session.transfers.discard(self)
        session.endpoint.tracker.end_transfer(self, message)
        self._slot.send_final_replies(REUSING_REPLY, COMPLETE_REPLY)

    def _handle_message(self, stripe: int, message: messages.ToFrontEnd) -> None:
        match message:
            case CallResult() | CallError():
                self._handle_outcome(stripe, message)
            case messages.TransferStarted():
                self.is_file_open = True
                self._send_preliminary_reply()
                if stripe == 0:
                    self._start_secondary_stripes(message)
            case messages.ProgressReport(byte_count):
                self.record_report_details(message)
                self._report_progress(stripe, byte_count)
            case messages.RestartMarker(ranges):
                self._send_preliminary_reply()
                self._slot.send_reply(create_range_marker(RangeSet(ranges)).encode())
            case messages.StripeCheckpoint():
                self.calls[0].send(message)
            case messages.StripeFailed(code, text):
                self.cancel(Failure(text, code))
            case messages.ConfirmClient():
                reactor.callLater(_CONTROL_CLOSE_GRACE_SECONDS, self._confirm_client)

    def _handle_outcome(self, stripe: int, outcome: messages.Outcome) -> None:
        self._running_stripe_count -= 1
        if stripe == 0:
            self._outcome = outcome
        if self._stripe_progress is None and len(self._stripes) == 1:
            self.bytes_transferred = outcome.bytes_transferred
        else:
            self._update_progress(stripe, outcome.bytes_transferred)
        if isinstance(outcome, CallError):
            self._has_failed_stripe = True
            self.cancel(convert_call_error(outcome))
        if self._running_stripe_count:
            if self._running_stripe_count == 1 and self._outcome is None:
                self.calls[0].send(messages.StripesEnded())
        elif self._has_failed_stripe:
            self._finish_with_error()
        elif self.rate_limit:
            run_in_background(self._finish_after_rate_delay())
        else:
            self._finish_successfully()  # a cancellation, if any, arrived too late

    async def _finish_after_rate_delay(self) -> None:
        await sleep(self._session.endpoint.tracker.admission.get_reply_delay(self))
        self._finish_successfully()

    def _finish_successfully(self) -> None:
        assert self._outcome
        self._record_outcome(self._outcome)
        self._send_preliminary_reply()
        needs_final_markers = (
            not self._is_reusing_connection or self.bytes_transferred >= _MIN_BYTES_FOR_MARKERS
        )
        if needs_final_markers and self._get_performance_interval() is not None:
            if len(self._stripes) == 1:
                self._update_progress(0, self.bytes_transferred)
            for stripe in range(len(self.calls)):
                self._send_performance_marker(stripe)
        if not self._session.options.is_mode_e:
            self._session.channels.close()
        self._slot.send_final_replies(COMPLETE_REPLY)

    def _finish_with_error(self) -> None:
        session, channels, failure = self._session, self._session.channels, self.failure
        assert failure
        session.transfer_template = None
        self._record_outcome(CallError(get_errno(failure), str(failure)))
        # Close the channel, or the peer would attribute the next file's data to this transfer.
        is_channel_reusable = self.info.direction is Direction.SEND and not (
            self.has_started or self.bytes_transferred or session.has_pipelined
        )
        if not (is_channel_reusable and self._can_pipeline()):
            is_rejected_in_queue = self.has_started and not self.calls
            channels.close(_REJECTION_CLOSE_DELAY_SECONDS if is_rejected_in_queue else 0)
        channels.is_used = channels.is_used and self._is_reusing_connection
        response = describe_failure(failure)
        self._slot.send_final_replies(Reply(response.ftp, response.message).encode())

    def _record_outcome(self, outcome: messages.Outcome) -> None:
        self._session.transfers.discard(self)
        self._session.endpoint.tracker.end_transfer(self, outcome)

    def _confirm_client(self) -> None:
        if self._session.connection.is_peer_closed():
            self.cancel(Failure("the control connection was closed", errno.ECANCELED))
        elif not self.failure:
            self.calls[0].send(messages.ContinueCall())

    def _send_preliminary_reply(self) -> None:
        if not self.has_started:
            self.has_started = True
            self._slot.send_reply(REUSING_REPLY if self._is_reusing_connection else _OPENING_REPLY)
            if not self._is_reusing_connection and self._get_performance_interval() is not None:
                for stripe in range(len(self._stripes)):
                    self._send_performance_marker(stripe)

    def _update_progress(self, stripe: int, byte_count: int) -> tuple[int, float]:
        """Store the byte count of `stripe`, and return its progress."""
        progress = self._stripe_progress = self._stripe_progress or {}
        previous_count, marker_time = progress.get(stripe, (0, self.monotonic_start_time))
        progress[stripe] = max(byte_count, previous_count), marker_time
        self.bytes_transferred = sum(count for count, _ in progress.values())
        return progress[stripe]

    def _report_progress(self, stripe: int, byte_count: int) -> None:
        _, marker_time = self._update_progress(stripe, byte_count)
        interval = self._get_performance_interval()
        if interval is not None and time.monotonic() - marker_time >= interval:
            self._send_preliminary_reply()
            self._send_performance_marker(stripe)

    def _send_performance_marker(self, stripe: int) -> None:
        progress = self._stripe_progress = self._stripe_progress or {}
        byte_count = progress.get(stripe, (0,))[0]
        progress[stripe] = byte_count, time.monotonic()
        self._slot.send_reply(
            create_performance_marker(time.time(), stripe, len(self._stripes), byte_count).encode()
        )

    def _get_performance_interval(self) -> float | None:
        options = self._session.options
        if self.info.direction is Direction.SEND:
            return options.download_marker_interval
        if options.performance_marker_interval is None and options.is_mode_e:
            return self._session.endpoint.config.gridftp.marker_interval
        return options.performance_marker_interval

    def _can_pipeline(self) -> bool:
        """Return True if one node runs all transfers on one channel, and so keeps their order."""
        return self._session.options.is_mode_e and len(self._session.channels.stripes) == 1

    def _check_channels(self) -> None:
        channels, is_mode_e = self._session.channels, self._session.options.is_mode_e
        self.raise_if_failed()
        if not channels.stripes:
            raise Failure("send PORT or PASV first", errno.ENOTCONN)
        if is_mode_e and channels.is_passive == (self.info.direction is Direction.SEND):
            raise Failure(
                "in MODE E the sender connects: use PORT to fetch and PASV to store", errno.ENOTCONN
            )
        if len(channels.stripes) > 1 and not is_mode_e:
            raise Failure("stripes need MODE E", errno.ENOTCONN)
