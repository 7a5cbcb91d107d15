"""Reads the PROXY protocol header of a control connection that comes from a load balancer."""

from collections.abc import Callable
from typing import Any

from twisted.internet.protocol import Protocol
from twisted.python.failure import Failure as TwistedFailure

from gftpd.frontend.reactor_utils import reactor
from gftpd.runtime.log import log
from gftpd.wire.proxy_header import parse_proxy_header

_HEADER_TIMEOUT_SECONDS = 5.0


class ProxyHeaderReceiver(Protocol):
    """Passes its transport to `create_protocol(client_host)` once the header has arrived."""

    transport: Any

    def __init__(self, create_protocol: Callable[[str], Protocol]) -> None:
        self._create_protocol, self._data = create_protocol, b""

    def connectionMade(self) -> None:
        message = (
            f"no PROXY protocol header arrived from cluster.load_balancers in {_HEADER_TIMEOUT_SECONDS:g} s"
        )
        self._timer = reactor.callLater(_HEADER_TIMEOUT_SECONDS, self._reject_connection, message)

    def connectionLost(self, reason: TwistedFailure | None = None) -> None:
        if self._timer.active():
            self._timer.cancel()

    def dataReceived(self, data: bytes) -> None:
        self._data += data
        try:
            header = parse_proxy_header(self._data)
        except ValueError as error:
            self._reject_connection(str(error))
            return
        if header:
            self._timer.cancel()
            protocol = self._create_protocol((header.client or self.transport.getPeer()).host)
            self.transport.protocol = protocol
            protocol.makeConnection(self.transport)  # type: ignore[no-untyped-call]
            if remainder := self._data[header.length :]:
                protocol.dataReceived(remainder)

    def _reject_connection(self, message: str) -> None:
        log("network", client=self.transport.getPeer().host, error=message)
        self.transport.abortConnection()
