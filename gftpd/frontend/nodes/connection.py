"""The front end's side of the IPC connection to one node, and the calls that run on it."""

import errno
import itertools
import socket
from collections.abc import Callable
from typing import Protocol

from twisted.internet.defer import Deferred
from twisted.python.failure import Failure as TwistedFailure

from gftpd.dsi import Failure
from gftpd.frontend.direct_write_protocol import DirectWriteProtocol
from gftpd.frontend.nodes.ports import PortPool
from gftpd.frontend.reactor_utils import reactor
from gftpd.ipc import messages
from gftpd.ipc.codec import FRONT_END_ENVELOPES, FrameDecoder, IpcProtocolError, NodeEnvelope, encode_frame
from gftpd.ipc.errors import get_errno
from gftpd.ipc.messages import CallError, CallResult, ToFrontEnd, ToNode

NODE_LOST = CallError(errno.EAGAIN, "the data node was lost")
_LAST_MESSAGE_TYPES = frozenset((CallResult, CallError, messages.TransferEnded))

MessageHandler = Callable[[ToFrontEnd], None]
"""Receives the reports of a call, and then its outcome."""


def convert_call_error(error: CallError) -> Failure:
    return Failure(error.message, error.errno)


class CallSession(Protocol):
    """The part of `SessionHandle` that a call uses."""

    number: int
    calls: dict[int, "NodeCall"]
    is_lost: bool

    def fail_calls(self) -> None: ...


class NodeCall:
    """Registers itself with its node, until the call ends."""

    __slots__ = ("handler", "node", "number", "session")

    def __init__(self, node: "NodeConnection", number: int, handler: MessageHandler) -> None:
        self.node, self.number, self.handler = node, number, handler
        self.session: CallSession | None = None
        node.calls[number] = self

    def send(self, message: ToNode) -> None:
        if self.node.calls.get(self.number) is self:  # the files of an HTTPS COPY reuse one number
            self.node.send(message, self.number, self.session.number if self.session else 0)

    def cancel(self, cause: Failure) -> None:
        self.send(messages.Cancel(get_errno(cause), str(cause)))

    def deliver_outcome(self, outcome: ToFrontEnd) -> None:
        if self.node.calls.pop(self.number, None):
            handler, session = self.handler, self.session
            del self.handler  # it refers to this call, and the cycle would outlive the transfer
            if session:
                del session.calls[self.number]
                if isinstance(outcome, CallError) and outcome.is_session_lost:
                    reactor.callLater(0, session.fail_calls)
                    session.is_lost = True
            handler(outcome)


class PendingResult:
    """A `MessageHandler` for a coroutine that awaits the call's result."""

    def __init__(self, on_report: MessageHandler | None = None) -> None:
        self._on_report = on_report
        self._outcome: Deferred[messages.Outcome] = Deferred()
        """Fires with a value in both cases, since a Twisted failure is slow to create."""

    def __call__(self, message: ToFrontEnd) -> None:
        if isinstance(message, CallResult | CallError):
            self._outcome.callback(message)
        elif self._on_report:
            self._on_report(message)

    async def wait(self) -> CallResult:
        outcome = await self._outcome
        if isinstance(outcome, CallError):
            raise convert_call_error(outcome)
        return outcome


class IpcProtocol(DirectWriteProtocol[NodeEnvelope]):
    """Sends all messages that one input causes in one frame."""

    def __init__(self) -> None:
        super().__init__()
        self._decoder = FrameDecoder(FRONT_END_ENVELOPES)

    def serialize_items(self, items: list[NodeEnvelope]) -> bytes:
        return encode_frame(items)


class NodeConnection(IpcProtocol):
    def __init__(self, name: str, on_change: Callable[["NodeConnection"], None]) -> None:
        super().__init__()
        self.name = name
        self.ports = PortPool(None)
        self.data_host: str | None = None
        """None for a local node, whose address is the one at which the client reached the front end."""
        self.channel_count = 0
        self.is_draining = False
        self.loss_reason: str | None = None
        """Set once the connection is lost."""
        self.last_receive_time: float = reactor.seconds()
        self.calls: dict[int, NodeCall] = {}
        self.allocate_number = itertools.count(1).__next__
        """Returns a new number for a call or a session."""
        self.on_request: Callable[[NodeConnection, int, ToFrontEnd], None] | None = None
        """Receives the messages that belong to no call of the front end."""
        self.session_sockets: set[IpcProtocol] = set()
        self._on_change = on_change

    @property
    def load(self) -> int:
        return len(self.calls) + self.channel_count

    def send(self, message: ToNode, call: int = 0, session: int = 0) -> None:
        if self.loss_reason is None:
            self.write_soon((session, call, message))

    async def run_request(self, request: messages.AdminRequest, timeout: float | None = None) -> CallResult:
        if self.loss_reason is not None:
            raise convert_call_error(NODE_LOST)
        result = PendingResult()
        call = NodeCall(self, self.allocate_number(), result)
        self.send(request, call.number)
        if timeout is None:
            return await result.wait()
        error = CallError(errno.ETIMEDOUT, f"{type(request).__name__} timed out after {timeout:g} s")
        timer = reactor.callLater(timeout, call.deliver_outcome, error)
        try:
            return await result.wait()
        finally:
            if timer.active():
                timer.cancel()

    def pass_socket(self, session: int, sock: socket.socket) -> bool:
        """Send `sock` to the local node's `session`. Return False if that is not possible now."""
        return self.write_with_descriptor(
            encode_frame([(session, 0, messages.AttachSocket())]), sock.fileno()
        )

    def abort_connection(self, reason: str) -> None:
        if self.loss_reason is None:
            self.transport.abortConnection()
            self._handle_loss(reason)

    def receive_bytes(self, data: bytes) -> None:
        self.last_receive_time = reactor.seconds()
        self.dispatch_bytes(self._decoder, data)

    def dispatch_bytes(self, decoder: FrameDecoder[tuple[int, ToFrontEnd]], data: bytes) -> None:
        """Handle `data` from this connection or from the socket of one of its sessions."""
        try:
            envelopes = decoder.feed(data)
        except IpcProtocolError as error:
            self.abort_connection(str(error))
            return
        for number, message in envelopes:
            if call := self.calls.get(number):
                if type(message) in _LAST_MESSAGE_TYPES:
                    call.deliver_outcome(message)
                else:
                    call.handler(message)
            elif self.loss_reason is None:
                self.handle_message(number, message)

    def handle_message(self, number: int, message: ToFrontEnd) -> None:
        if isinstance(message, messages.Draining):
            self.is_draining = True
            self._on_change(self)
        elif self.on_request and isinstance(
            message,
            messages.NodeRequest
            | messages.UnlockPaths
            | messages.UsageReport
            | messages.TransferEnded
            | messages.SmallTransfersEnded
            | messages.AuditReport
            | messages.LoginFailed,
        ):
            self.on_request(self, number, message)

    def connectionLost(self, reason: TwistedFailure | None = None) -> None:
        self._handle_loss("the node exited" if self.is_draining else "the IPC connection was closed")

    def _handle_loss(self, reason: str) -> None:
        if self.loss_reason is None:
            for session_socket in list(self.session_sockets):
                session_socket.receive_pending_bytes()  # results that the node sent before it exited
            self.loss_reason = reason
            self._on_change(self)
            for call in list(self.calls.values()):
                call.deliver_outcome(NODE_LOST)
            for session_socket in list(self.session_sockets):
                session_socket.transport.abortConnection()
