"""Passive data ports. Each is leased to one stripe, since a data connection does not identify its session."""

from collections import deque

from gftpd.frontend.reactor_utils import AsyncCondition


class PortPool:
    def __init__(self, ports: range | None) -> None:
        """If `ports` is None, every lease is port 0, so that the kernel picks one."""
        self.size = len(ports) if ports else 1
        self._free = deque(ports) if ports else None
        self._released = AsyncCondition()

    async def lease_port(self, timeout: float) -> int | None:
        """Return a free port, or None if none is released within `timeout` seconds."""
        if self._free is None:
            return 0
        return self._free.popleft() if await self._released.wait_until(lambda: self._free, timeout) else None

    def release(self, port: int) -> None:
        if self._free is not None:
            self._free.append(port)  # reused last, so that a late connection reaches no other transfer
            self._released.notify_all()
