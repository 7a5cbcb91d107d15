"""Accepts and registers remote nodes, over mutual TLS."""

from OpenSSL import SSL
from twisted.internet.defer import DeferredLock
from twisted.internet.interfaces import IHandshakeListener, IOpenSSLServerConnectionCreator
from twisted.internet.protocol import Factory
from twisted.protocols.tls import TLSMemoryBIOFactory
from twisted.python.failure import Failure as TwistedFailure
from zope.interface import implementer

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.identity_mapper import IdentityMapper
from gftpd.auth.peer_policy import check_ipc_peer
from gftpd.auth.x509.trust_store import translate_tls_error
from gftpd.config.field_types import parse_ports
from gftpd.dsi import Failure
from gftpd.frontend.nodes.connection import NodeConnection
from gftpd.frontend.nodes.pool import CONFIGURE_TIMEOUT_SECONDS, NodePool
from gftpd.frontend.nodes.ports import PortPool
from gftpd.frontend.reactor_utils import reactor, run_in_background, sleep
from gftpd.ipc import messages
from gftpd.wire.addresses import parse_ip

_HELLO_TIMEOUT_SECONDS = 5.0
_MAX_COMPARISONS = 5


@implementer(IOpenSSLServerConnectionCreator)
class NodeListener:
    def __init__(self, pool: NodePool, identity_mapper: IdentityMapper) -> None:
        self.pool, self.identity_mapper = pool, identity_mapper
        plain_factory = Factory.forProtocol(lambda: RemoteNodeConnection(self))
        self.factory = TLSMemoryBIOFactory(self, False, plain_factory)  # type: ignore[arg-type]
        self._registration_lock = DeferredLock()

    def serverConnectionForTLS(self, _protocol: object) -> SSL.Connection:
        return SSL.Connection(
            self.identity_mapper.trust_store.get_context(
                self.identity_mapper.host_credential.get(), any_purpose=True
            )
        )

    async def verify_and_register_node(self, node: NodeConnection) -> None:
        async with self._registration_lock:
            try:
                await self.pool.configure_node(node)
                await self._compare_storage(node)
                await self.pool.register_node(node)
            except Failure as error:
                node.abort_connection(str(error))

    async def _compare_storage(self, node: NodeConnection) -> None:
        """Raise if `node` sees other storage than a ready node. Retry, since a root may change meanwhile."""
        request = messages.GetExportFingerprints()
        for attempt in range(_MAX_COMPARISONS):
            if not self.pool.ready:
                return
            expected, actual = [
                set((await compared.run_request(request, CONFIGURE_TIMEOUT_SECONDS)).lines)
                for compared in (self.pool.ready[0], node)
            ]
            if expected == actual:
                return
            await sleep(0.05 * attempt)
        export = min(expected ^ actual).rpartition(" ")[0]
        raise Failure(f"its storage for the export {export} is not the same as the other nodes'")


@implementer(IHandshakeListener)
class RemoteNodeConnection(NodeConnection):
    def __init__(self, listener: NodeListener) -> None:
        super().__init__("", listener.pool.handle_state_change)
        self._listener = listener

    def connectionMade(self) -> None:
        super().connectionMade()
        peer = self.transport.getPeer()
        self.name = f"{peer.host}:{peer.port}"
        self.transport.setTcpNoDelay(True)
        self._tls = self.transport.getHandle()
        reactor.callLater(_HELLO_TIMEOUT_SECONDS, self._require_hello)

    def _require_hello(self) -> None:
        if self.data_host is None:
            self.abort_connection("the peer did not send Hello")

    def handshakeCompleted(self) -> None:
        try:
            peer = self._listener.identity_mapper.trust_store.authenticate_peer(self._tls)
            check_ipc_peer(peer, self._listener.pool.config.nodes.subjects)
        except AuthenticationError as error:
            self.abort_connection(str(error))

    def connectionLost(self, reason: TwistedFailure | None = None) -> None:
        if reason and isinstance(reason.value, SSL.Error):
            self.abort_connection(str(translate_tls_error(self._tls, reason.value)))
        super().connectionLost(reason)

    def handle_message(self, number: int, message: messages.ToFrontEnd) -> None:
        if self.data_host is not None:
            super().handle_message(number, message)
        elif not isinstance(message, messages.Hello):
            self._require_hello()
        else:
            try:
                self.ports, self.data_host = (
                    PortPool(parse_ports(message.data_ports)),
                    str(parse_ip(message.data_host)),
                )
            except ValueError as error:
                self.abort_connection(str(error))
                return
            self._listener.pool.add_node(self)
            run_in_background(self._listener.verify_and_register_node(self))
