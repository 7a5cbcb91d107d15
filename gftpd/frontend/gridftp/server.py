"""Accepts control connections, up to `limits.sessions`."""

from functools import partial
from typing import Any

from twisted.internet.base import DelayedCall
from twisted.internet.protocol import Factory, Protocol
from twisted.internet.task import LoopingCall
from twisted.python.failure import Failure as TwistedFailure

from gftpd import __version__
from gftpd.frontend.context import EndpointContext
from gftpd.frontend.descriptor_limits import get_max_control_connections
from gftpd.frontend.gridftp.control import ControlConnection
from gftpd.frontend.gridftp.interpreter import ProtocolInterpreter
from gftpd.frontend.gridftp.proxy_protocol import ProxyHeaderReceiver
from gftpd.frontend.gridftp.revalidation import revalidate_sessions_forever
from gftpd.frontend.reactor_utils import reactor, run_in_background
from gftpd.wire.control_codec import Reply
from gftpd.wire.proxy_header import is_load_balancer

_CLOSE_TIMEOUT_SECONDS = 5.0
_DRAIN_IDLE_SECONDS = 5.0


class GridFTPFactory(Factory):
    noisy = False

    def __init__(self, endpoint: EndpointContext) -> None:
        self.endpoint = endpoint
        self.sessions: set[ProtocolInterpreter] = set()
        self.closes_idle_sessions = False
        """True while the endpoint is draining, and its ports are closed."""

    def start_timers(self) -> None:
        LoopingCall(self._check_timeouts).start(0.5)
        mapper = self.endpoint.identity_mapper
        run_in_background(
            revalidate_sessions_forever(
                mapper, lambda: (interpreter.session for interpreter in self.sessions)
            )
        )

    def buildProtocol(self, addr: Any) -> Protocol:
        if is_load_balancer(addr.host, self.endpoint.config.cluster.load_balancers):
            return ProxyHeaderReceiver(partial(_ServerControlConnection, self))
        return _ServerControlConnection(self)

    def start_shutdown(self) -> None:
        for interpreter in list(self.sessions):
            interpreter.start_shutdown()

    def _check_timeouts(self) -> None:
        for interpreter in list(self.sessions):
            interpreter.check_timeouts()
            if self.closes_idle_sessions and interpreter.get_idle_seconds() > _DRAIN_IDLE_SECONDS:
                interpreter.connection.close(Reply(421, "The endpoint is draining."))


class _ServerControlConnection(ControlConnection):
    def __init__(self, factory: GridFTPFactory, forwarded_host: str | None = None) -> None:
        super().__init__(forwarded_host)
        self._factory = factory
        self._abort_timer: DelayedCall | None = None
        self._interpreter = ProtocolInterpreter(factory.endpoint, self)
        self.on_commands, self.on_change = (
            self._interpreter.receive_commands,
            self._interpreter.handle_connection_change,
        )

    def connectionMade(self) -> None:
        super().connectionMade()
        limit = self._factory.endpoint.config.limits.sessions
        if len(self._factory.sessions) >= limit:
            self.close(Reply(421, f"Too many sessions: the limit is {limit}."))
        elif len(self._factory.sessions) >= (limit := get_max_control_connections()):
            self.close(Reply(421, f"Too many sessions: the server's ulimit -n allows {limit}."))
        else:
            self._factory.sessions.add(self._interpreter)
            self.write_soon(Reply(220, f"gftpd {__version__} GridFTP Server ready.").encode())

    def close(self, final_reply: Reply | None = None) -> None:
        if self.is_open:  # a client that does not read would keep the connection open
            self._abort_timer = reactor.callLater(_CLOSE_TIMEOUT_SECONDS, self.transport.abortConnection)
        super().close(final_reply)

    def connectionLost(self, reason: TwistedFailure | None = None) -> None:
        self._factory.sessions.discard(self._interpreter)
        super().connectionLost(reason)
        if self._abort_timer and self._abort_timer.active():
            self._abort_timer.cancel()
        # Break the cycles, so that the TLS state is freed now and not by a later collection.
        self.protection = None
        self.on_change = lambda: None
        del self._interpreter, self.on_commands
