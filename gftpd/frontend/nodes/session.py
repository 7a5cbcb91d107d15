"""The front end's handle on a session of a node, which runs its requests in order."""

import errno
import socket

from twisted.internet.protocol import Factory
from twisted.python.failure import Failure as TwistedFailure

from gftpd.dsi import Failure, Identity
from gftpd.frontend.descriptor_limits import get_max_session_sockets
from gftpd.frontend.nodes.connection import NODE_LOST, IpcProtocol, MessageHandler, NodeCall, NodeConnection
from gftpd.frontend.reactor_utils import reactor
from gftpd.ipc.messages import CallError, CloseSession, OpenSession, SessionRequest

_IDLE_SECONDS = 1.0
"""A session that sends no request for this long closes its socket, which also ends its thread on the node."""
_SESSION_LOST = CallError(errno.EAGAIN, "an earlier request of this session is blocked in the storage")

_open_sockets: set["_SessionSocket"] = set()
"""Those of all nodes."""


class SessionHandle:
    """A busy session of a local node has a socket of its own. Any other uses the node's connection."""

    def __init__(self, node: NodeConnection, identity: Identity, client_host: str) -> None:
        self.node = node
        self.is_lost = False
        self.number = node.allocate_number()
        self.calls: dict[int, NodeCall] = {}
        self._socket: _SessionSocket | None = None
        self._was_active = self._is_closed = False
        node.send(OpenSession(identity, client_host), 0, self.number)

    def start_call(self, request: SessionRequest, handler: MessageHandler) -> NodeCall:
        """Send `request`. `handler` is not called before this returns."""
        node = self.node
        call = NodeCall(node, node.allocate_number(), handler)
        if self.is_lost or node.loss_reason is not None:
            reactor.callLater(
                0, call.deliver_outcome, _SESSION_LOST if node.loss_reason is None else NODE_LOST
            )
            return call
        # Changing sockets later would reorder requests.
        if not (self._socket or self.calls or node.data_host):
            self._open_socket()
        call.session, self.calls[call.number], self._was_active = self, call, True
        (self._socket or node).write_soon((self.number, call.number, request))
        return call

    def fail_calls(self, error: CallError = _SESSION_LOST) -> None:
        """End all calls with `error`, since the node will not run them, and close the session."""
        self.is_lost = True
        for call in list(self.calls.values()):
            call.deliver_outcome(error)
        self._close_socket()
        if not self._is_closed:
            self._is_closed = True
            self.node.send(CloseSession(), 0, self.number)

    def close(self, cause: Failure) -> None:
        """Cancel all calls, and close the session once they have ended."""
        for call in self.calls.values():
            call.cancel(cause)
        self._close_when_idle()

    def _close_when_idle(self) -> None:
        if self.calls:
            reactor.callLater(0.02, self._close_when_idle)
        else:
            self.fail_calls()

    def _open_socket(self) -> None:
        if len(_open_sockets) >= get_max_session_sockets():
            return
        try:
            own_end, node_end = socket.socketpair()
        except OSError:
            return
        with own_end, node_end:
            own_end.setblocking(False)
            protocol = _SessionSocket(self)
            try:
                factory = Factory.forProtocol(lambda: protocol)
                reactor.adoptStreamConnection(own_end.fileno(), socket.AF_UNIX, factory)
            except OSError:
                return
            if self.node.pass_socket(self.number, node_end):
                self._socket = protocol
                self.node.session_sockets.add(protocol)
                _open_sockets.add(protocol)
                reactor.callLater(_IDLE_SECONDS, self._close_socket_if_idle, protocol)

    def _close_socket_if_idle(self, protocol: "_SessionSocket") -> None:
        if protocol is self._socket and (self.calls or self._was_active):
            self._was_active = False
            reactor.callLater(_IDLE_SECONDS, self._close_socket_if_idle, protocol)
        elif protocol is self._socket:
            self._close_socket()

    def _close_socket(self) -> None:
        protocol, self._socket = self._socket, None
        if protocol:
            protocol.transport.abortConnection()

    def handle_socket_loss(self, protocol: "_SessionSocket") -> None:
        self.node.session_sockets.discard(protocol)
        _open_sockets.discard(protocol)
        if protocol is self._socket:
            self._socket = None
            self.fail_calls(NODE_LOST)


class _SessionSocket(IpcProtocol):
    def __init__(self, session: SessionHandle) -> None:
        super().__init__()
        self._session = session

    def receive_bytes(self, data: bytes) -> None:
        self._session.node.dispatch_bytes(self._decoder, data)

    def connectionLost(self, reason: TwistedFailure | None = None) -> None:
        self._session.handle_socket_loss(self)
