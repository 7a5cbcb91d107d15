"""Tracks and selects the connected nodes, and supervises the local ones."""

import os
import socket
from collections.abc import Awaitable, Callable

from twisted.internet.defer import Deferred, gatherResults
from twisted.internet.protocol import Factory

from gftpd.config.endpoint import Config
from gftpd.config.exports import Export
from gftpd.config.field_types import parse_ports
from gftpd.dsi import Failure, Unavailable
from gftpd.frontend.nodes.connection import NodeConnection
from gftpd.frontend.nodes.launcher import Launcher
from gftpd.frontend.nodes.ports import PortPool
from gftpd.frontend.nodes.privileged_launcher import PrivilegedLauncher
from gftpd.frontend.nodes.storage_ids import StorageIds
from gftpd.frontend.reactor_utils import AsyncCondition, reactor, run_in_background, run_in_thread, sleep
from gftpd.ipc.codec import HEARTBEAT_TIMEOUT_SECONDS
from gftpd.ipc.messages import Configure, Heartbeat, ProbeExport, ToNode
from gftpd.runtime.log import log

CONFIGURE_TIMEOUT_SECONDS = 120.0
"""A plugin that blocks while it loads must not block all later reloads and node registrations."""
_READY_TIMEOUT_SECONDS = 10.0
_RESTART_DELAY_SECONDS = 1.0


class NodePool:
    def __init__(
        self, config: Config, launcher: Launcher | PrivilegedLauncher, storage_ids: StorageIds
    ) -> None:
        self.config = config
        self.ready: list[NodeConnection] = []
        """Least recently chosen first."""
        self.connected: set[NodeConnection] = set()
        """Includes the nodes that are starting or draining."""
        self.changed = AsyncCondition()
        self.on_configured: Callable[[NodeConnection], Awaitable[None]] | None = None
        """Awaited before a configured node becomes ready."""
        self.on_connected: Callable[[NodeConnection], None]
        self.on_lost: Callable[[NodeConnection], None]
        self.start_error: str | None = None
        """Why a local node failed to start, unless a node has become ready since."""
        self.port_failure_time: float | None = None
        """When a session last found no data port, unless one has been bound since."""
        self._launcher, self._storage_ids = launcher, storage_ids
        self._local_ports = PortPool(parse_ports(config.gridftp.data_ports))
        self._supervisor_count = 0
        self._reconfigure_count = 0
        self._is_stopping = False

    async def start(self) -> None:
        """Start the local nodes and wait until they are ready. Raise `Failure` if one cannot start."""
        failures: list[Failure] = []
        for _ in range(self.config.nodes.local):
            run_in_background(self._supervise_local_node(failures))
        await self.changed.wait_until(lambda: failures or len(self.ready) >= self.config.nodes.local)
        if failures:
            raise failures[0]

    async def stop(self) -> None:
        self._is_stopping = True
        nodes = list(self.connected)
        for node in nodes:
            node.is_draining = True
        for node in nodes:
            node.abort_connection("the endpoint is stopping")
        await self.changed.wait_until(lambda: not self._supervisor_count)

    async def choose_nodes(self, count: int = 1, prefers_local: bool = False) -> list[NodeConnection]:
        """Return up to `count` ready nodes, the least busy first."""
        if not (self.ready or await self.changed.wait_until(lambda: self.ready, _READY_TIMEOUT_SECONDS)):
            raise Unavailable("no data node is running")
        chosen = sorted(
            self.ready, key=lambda node: (prefers_local and node.data_host is not None, node.load)
        )[:count]
        self.ready.remove(chosen[0])
        self.ready.append(chosen[0])
        return chosen

    def add_node(self, node: NodeConnection) -> None:
        self.connected.add(node)
        self.on_connected(node)

    def broadcast_message(self, message: ToNode) -> None:
        for node in self.connected:
            node.send(message)

    async def validate_config(self, config: Config) -> None:
        """Raise if a node cannot load the exports of `config`, or reach the storage of a new one."""
        if self.ready:
            await self._send_config(self.ready[0], config, is_dry_run=True)

    async def probe_export(self, node: NodeConnection, export: Export) -> None:
        """Raise unless `node` reaches the storage that `export` had before."""
        storage_id = (await node.run_request(ProbeExport(export.path))).text
        if storage_id and export in self.config.exports:
            self._storage_ids.add_id(node.data_host, export, storage_id)

    def has_storage_id(self, node: NodeConnection, export: Export) -> bool:
        return bool(self._storage_ids.get_ids(node.data_host, (export,)))

    async def apply_config(self, config: Config) -> None:
        async def reconfigure_node(node: NodeConnection) -> None:
            try:
                await self._send_config(node, config)
            except Failure as error:
                node.abort_connection(f"the node rejected the new configuration: {error}")

        self.config = config
        self._reconfigure_count += 1
        nodes = [node for node in self.connected if node in self.ready or node.is_draining]
        await gatherResults([Deferred.fromCoroutine(reconfigure_node(node)) for node in nodes])

    async def configure_node(self, node: NodeConnection) -> None:
        await self._send_config(node, self.config)

    async def _send_config(self, node: NodeConnection, config: Config, is_dry_run: bool = False) -> None:
        storage_ids, per_user = (
            self._storage_ids.get_ids(node.data_host, config.exports),
            config.security.is_per_user,
        )
        await node.run_request(
            Configure(
                config.exports,
                config.limits,
                config.staging,
                storage_ids,
                per_user,
                is_dry_run,
                config.scitags,
                bool(config.nodes.listen or config.cluster.database),
            ),
            CONFIGURE_TIMEOUT_SECONDS,
        )

    async def register_node(self, node: NodeConnection) -> None:
        """Configure `node`, and then make it ready."""
        reconfigure_count = None
        while reconfigure_count != self._reconfigure_count:  # `apply_config` skips unready nodes
            reconfigure_count = self._reconfigure_count
            await self.configure_node(node)
            if self.on_configured:
                await self.on_configured(node)
        if node.loss_reason is None and not node.is_draining:
            log("node", node=node.name, state="ready")
            self.ready.insert(0, node)
            self.start_error = None
            self.changed.notify_all()

    def handle_state_change(self, node: NodeConnection) -> None:
        if node in self.ready:
            self.ready.remove(node)
        if node.loss_reason is None:
            log("node", node=node.name, state="draining")
        else:
            if node in self.connected:
                self.connected.remove(node)
                self.on_lost(node)
            log(
                "node",
                node=node.name,
                state="gone",
                **{"reason" if node.is_draining else "error": node.loss_reason},
            )
        self.changed.notify_all()

    def check_heartbeats(self) -> None:
        for node in list(self.connected):
            if reactor.seconds() - node.last_receive_time > HEARTBEAT_TIMEOUT_SECONDS:
                node.abort_connection(f"no heartbeat for {HEARTBEAT_TIMEOUT_SECONDS:g} s")
            else:
                node.send(Heartbeat())

    async def _supervise_local_node(self, failures: list[Failure]) -> None:
        self._supervisor_count += 1
        while not self._is_stopping:
            try:
                await self._run_local_node()
            except OSError as error:
                failures[:] = [
                    error if isinstance(error, Failure) else Failure(f"cannot start a node: {error}")
                ]
                self.start_error = str(failures[0])
                log("node", state="failed", error=self.start_error)
                self.changed.notify_all()
                if not self._is_stopping:
                    await sleep(_RESTART_DELAY_SECONDS)
        self._supervisor_count -= 1
        self.changed.notify_all()

    async def _run_local_node(self) -> None:
        pid, descriptor = await run_in_thread(self._launcher.start_node)
        node = NodeConnection(f"local:{pid}", self.handle_state_change)
        node.ports = self._local_ports
        os.set_blocking(descriptor, False)
        reactor.adoptStreamConnection(descriptor, socket.AF_UNIX, Factory.forProtocol(lambda: node))
        os.close(descriptor)
        self.add_node(node)
        try:
            await self.register_node(node)
            await self.changed.wait_until(lambda: node.loss_reason or self._is_stopping)
        finally:
            node.abort_connection(
                "the endpoint is stopping" if self._is_stopping else "the node could not be configured"
            )
            reaped = run_in_thread(self._launcher.reap_node, pid)
            if self._is_stopping:
                await reaped
