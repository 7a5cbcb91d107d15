"""Starts the HTTPS server on each node, and keeps its settings and credential current."""

import socket
from contextlib import suppress

from msgspec.structs import replace
from twisted.internet.defer import DeferredLock

from gftpd.config.load import ConfigError, wrap_config_errors
from gftpd.dsi import Failure
from gftpd.frontend.context import EndpointContext
from gftpd.frontend.nodes.connection import NodeConnection
from gftpd.frontend.reactor_utils import run_in_background, run_in_thread, sleep
from gftpd.ipc.messages import HttpsMode, StartHttps, WaitForHttpsDrain
from gftpd.wire.addresses import Address, parse_host_and_port

_REFRESH_SECONDS = 1.0


class HttpsController:
    def __init__(self, endpoint: EndpointContext) -> None:
        self._endpoint = endpoint
        self._sent_requests: dict[NodeConnection, StartHttps] = {}
        self._mode = HttpsMode.SERVING
        self._update_lock = DeferredLock()
        self.busy_node_count = 0

    def reserve_listener(self) -> list[str]:
        """Reserve the port before the nodes start, and return the URLs that they will serve."""
        endpoint, config = self._endpoint, self._endpoint.config
        if config.https is None:
            return []
        self._address = parse_host_and_port(config.https.listen)
        if config.nodes.local:
            self._reservation = _reserve_port(self._address)
            self._address = Address(self._address.host, self._reservation.getsockname()[1])
        with wrap_config_errors("state_dir", OSError, ValueError):
            endpoint.macaroon_secret.load_or_create()
        self._credential = endpoint.identity_mapper.host_credential.get().to_pem()
        endpoint.pool.on_configured = self._start_on_node
        run_in_background(self._refresh_nodes())
        return [f"https://{self._address}"]

    async def set_mode(self, mode: HttpsMode) -> None:
        """Apply `mode` on every node. Raise `Failure` if a node cannot listen again.

        In the mode NOT_LISTENING, `busy_node_count` drops to 0 once no client is connected.
        """
        self._mode = mode
        failures = await self._update_nodes()
        if mode is HttpsMode.NOT_LISTENING:
            for node in list(self._sent_requests):
                run_in_background(self._wait_for_drain(node))
        elif failures and mode is HttpsMode.SERVING:
            raise failures[0]

    async def _wait_for_drain(self, node: NodeConnection) -> None:
        self.busy_node_count += 1
        with suppress(Failure):
            await node.run_request(WaitForHttpsDrain())
        self.busy_node_count -= 1

    async def _update_nodes(self) -> list[Failure]:
        """Send the current settings to the nodes. Return the errors of those that are still connected."""
        failures = []
        async with self._update_lock:  # a node runs concurrent requests in any order
            self._sent_requests = {
                node: request for node, request in self._sent_requests.items() if node.loss_reason is None
            }
            for node in list(self._sent_requests):
                try:
                    await self._start_on_node(node)
                except Failure as error:
                    if node.loss_reason is None:
                        failures.append(error)
        return failures

    async def _start_on_node(self, node: NodeConnection) -> None:
        config = self._endpoint.config
        assert config.https
        request = StartHttps(
            replace(config.https, listen=str(self._address)),
            self._endpoint.macaroon_secret.value,
            config.security.allow_local_peers,
            self._endpoint.tracker.admission.is_needed,
            self._credential if node.data_host is None else None,  # the host key is not sent to remote nodes
            self._mode,
            load_balancers=config.cluster.load_balancers,
        )
        if self._sent_requests.get(node) != request:
            self._sent_requests[node] = request
            await node.run_request(request)

    async def _refresh_nodes(self) -> None:
        """Send reloaded settings and a renewed host credential to the nodes, which cannot read its key."""
        while True:
            await sleep(_REFRESH_SECONDS)
            self._credential = (
                await run_in_thread(self._endpoint.identity_mapper.host_credential.get)
            ).to_pem()
            await self._update_nodes()


def _reserve_port(address: Address) -> socket.socket:
    """Bind `address` without listening, which reserves the port and leaves all connections to the nodes."""
    sock = socket.socket(socket.AF_INET6 if address.is_ipv6 else socket.AF_INET)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        sock.bind(address)  # not yet shared, so that another endpoint on this port is detected
    except OSError as error:
        sock.close()
        raise ConfigError(f"https.listen: cannot listen on {address}: {error.strerror}") from None
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    return sock
