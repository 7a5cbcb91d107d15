"""Caches MODE E connections between transfers, which saves round trips and a handshake."""

import select
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from gftpd.net.channel import Channel
from gftpd.runtime.thread_pool import spawn

ChannelT = TypeVar("ChannelT", bound=Channel)

_IDLE_TIMEOUT_SECONDS = 10
"""How long a channel is cached. It is below the timeout at which firewalls drop idle connections."""


class ChannelLayout(NamedTuple):
    streams: int
    striped: bool


class ChannelCache:
    """The idle data channels of one session. A thread closes them after a timeout, to free their ports."""

    def __init__(self) -> None:
        self._idle: dict[ChannelLayout, Sequence[Channel]] = {}
        """At most one entry. An atomic pop transfers ownership; a lock could stay held after a fork."""
        self._expiry_time = 0.0
        self._has_expiry_thread = False

    def release(self, channels: Sequence[Channel], layout: ChannelLayout) -> None:
        self._expiry_time = time.monotonic() + _IDLE_TIMEOUT_SECONDS
        self._idle[layout] = channels
        if not self._has_expiry_thread:
            self._has_expiry_thread = True
            spawn(self._close_after_timeout)

    def acquire(self, channel_type: type[ChannelT], layout: ChannelLayout) -> list[ChannelT]:
        """Remove and return one cached channel per stripe, or an empty list if they cannot be reused."""
        channels = self._idle.pop(layout, ())
        reusable = [
            channel for channel in channels if isinstance(channel, channel_type) and _is_reusable(channel)
        ]
        if len(reusable) == len(channels):
            return reusable
        for channel in channels:
            channel.close()
        return []

    def close(self, cleanly: bool = True) -> None:
        with suppress(KeyError):
            for channel in self._idle.popitem()[1]:
                channel.close(cleanly)

    def _close_after_timeout(self) -> None:
        while (remaining_seconds := self._expiry_time - time.monotonic()) > 0:
            time.sleep(remaining_seconds)
        self._has_expiry_thread = False
        self.close()


def _is_reusable(channel: Channel) -> bool:
    """Return True if `channel` is connected and has no input. Input on an idle channel means EOF."""
    connections = channel.connections
    return bool(connections) and not any(
        connection.has_unread() or connection.is_ready(select.POLLIN) for connection in connections
    )
