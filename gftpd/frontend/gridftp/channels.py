"""A session's data channels, one for each stripe, and the nodes and ports that they hold."""

import errno
import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from gftpd.auth.namespace import ANONYMOUS
from gftpd.dsi import Failure
from gftpd.frontend.client_session import ClientSession
from gftpd.frontend.context import EndpointContext
from gftpd.frontend.nodes.connection import NodeConnection, PendingResult
from gftpd.frontend.nodes.session import SessionHandle
from gftpd.frontend.reactor_utils import reactor, sleep
from gftpd.ipc.messages import CloseChannel, Connect, Listen
from gftpd.wire.addresses import Address
from gftpd.wire.control_codec import Reply

_PORT_RETRY_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class Stripe:
    handle: SessionHandle
    address: Address
    """The peer's address, or the one to advertise for a passive channel."""

    @property
    def node(self) -> NodeConnection:
        return self.handle.node


class DataChannels:
    def __init__(self, endpoint: EndpointContext, client: ClientSession, local_host: str) -> None:
        self.stripes: list[Stripe] = []
        self.is_passive = False
        self.is_used = False
        self.open_delayed: Callable[[], Awaitable[Reply]] | None = None
        """Opens the passive channels that the client requested, once a transfer needs them."""
        self._endpoint, self._client, self._local_host = endpoint, client, local_host

    async def connect(self, addresses: Sequence[Address]) -> None:
        self.close()
        nodes = await self._endpoint.pool.choose_nodes(len(addresses))
        self.is_passive = False
        for index, address in enumerate(addresses):
            handle = self._client.get_handle(nodes[index % len(nodes)], index // len(nodes))
            handle.start_call(Connect(address), lambda _: None)
            self._add_stripe(handle, address)

    async def open_listeners(self, stripe_count: int, prefers_local: bool = False) -> list[Stripe]:
        """Open up to `stripe_count` passive channels. Only the first waits for a free port."""
        self.close()
        self.is_passive = True
        timeout = self._endpoint.config.limits.port_wait
        for node in await self._endpoint.pool.choose_nodes(stripe_count, prefers_local):
            try:
                await self._listen_on(node, 0 if self.stripes else timeout)
            except Failure as error:
                if not self.stripes:
                    if error.errno == errno.ENOTCONN:
                        self._endpoint.pool.port_failure_time = reactor.seconds()
                    raise
        self._endpoint.pool.port_failure_time = None
        return self.stripes

    def close(self, delay_seconds: float = 0) -> None:
        stripes, self.stripes, self.is_used, self.open_delayed = self.stripes, [], False, None
        for stripe in stripes:
            _close_stripe(stripe, self.is_passive, delay_seconds)

    async def _listen_on(self, node: NodeConnection, timeout: float) -> None:
        client, deadline = self._client, reactor.seconds() + timeout
        host = node.data_host or self._local_host
        for attempt in itertools.count(1):
            port = await node.ports.lease_port(deadline - reactor.seconds())
            if port is None:
                break
            try:
                result = PendingResult()
                request = Listen(Address(host, port), client.host, client.identity.user == ANONYMOUS)
                client.get_handle(node).start_call(request, result)
                bound_port = (await result.wait()).port
                handle = client.get_handle(node)  # raises if the client has disconnected meanwhile
            except OSError as error:
                node.ports.release(port)
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                self._add_stripe(
                    handle, Address(node.data_host or self._endpoint.get_advertised_host(host), bound_port)
                )
                return
            if attempt >= node.ports.size:  # other programs hold all ports that are not leased
                if reactor.seconds() >= deadline:
                    break
                await sleep(_PORT_RETRY_SECONDS)
        raise Failure("no data port is free", errno.ENOTCONN)

    def _add_stripe(self, handle: SessionHandle, address: Address) -> None:
        handle.node.channel_count += 1
        self.stripes.append(Stripe(handle, address))


def _close_stripe(stripe: Stripe, is_passive: bool, delay_seconds: float) -> None:
    node = stripe.node
    node.channel_count -= 1
    stripe.handle.start_call(
        CloseChannel(delay_seconds), lambda _: node.ports.release(stripe.address.port) if is_passive else None
    )
