"""An authenticated identity, and its sessions on the nodes."""

import errno

from gftpd.dsi import Failure, Identity
from gftpd.frontend.nodes.connection import MessageHandler, NodeCall, NodeConnection, PendingResult
from gftpd.frontend.nodes.pool import NodePool
from gftpd.frontend.nodes.session import SessionHandle
from gftpd.ipc.messages import CallResult, Query


class ClientSession:
    def __init__(self, pool: NodePool, identity: Identity, host: str = "") -> None:
        self.identity, self.host = identity, host
        self.is_closed = False
        self._pool = pool
        self._handles: dict[tuple[NodeConnection, int], SessionHandle] = {}
        self._last_handle: SessionHandle | None = None

    def get_handle(self, node: NodeConnection, index: int = 0) -> SessionHandle:
        """Return a session on `node`. Stripes on one node run concurrently, so each has its own `index`."""
        if self.is_closed:
            raise _create_closed_error()
        handle = self._handles.get((node, index))
        if handle is None or handle.is_lost:
            self._handles = {key: other for key, other in self._handles.items() if key[0].loss_reason is None}
            handle = self._handles[node, index] = SessionHandle(node, self.identity, self.host)
        self._last_handle = handle
        return handle

    def find_ready_handle(self) -> SessionHandle | None:
        """Return the session that was used last, which has this identity's plugin sessions, if it works."""
        handle = self._last_handle
        return None if handle is None or handle.is_lost or handle.node not in self._pool.ready else handle

    async def start_query(self, query: Query, handler: MessageHandler) -> NodeCall:
        """Send `query` to a node, after waiting for one if necessary."""
        handle = self.find_ready_handle()
        if handle is None:
            [node] = await self._pool.choose_nodes()
            handle = self.get_handle(node)
        return handle.start_call(query, handler)

    async def run_query(self, query: Query) -> CallResult:
        result = PendingResult()
        await self.start_query(query, result)
        return await result.wait()

    def close(self) -> None:
        self.is_closed, self._last_handle = True, None
        while self._handles:
            self._handles.popitem()[1].close(_create_closed_error())


def _create_closed_error() -> Failure:
    return Failure("the control connection was closed", errno.ECANCELED)
