"""A shorter iteration of Twisted's epoll reactor, for commands that arrive one at a time.

The stock iteration checks the timers twice, and passes each read through five functions. That is an eighth of
the front end's time for such a command. No other module uses the reactor's private names.
"""

import select
import time

from gftpd.frontend.direct_write_protocol import DirectWriteProtocol
from gftpd.frontend.reactor_utils import reactor

_MAX_EVENTS = 256
_MAX_ITERATION_SECONDS = 0.05
"""Bounds the delay of a timer that is reset to an earlier time, which the loop does not notice."""


def install_event_loop() -> None:
    reactor.doIteration = _handle_events


def _handle_events(timeout: float | None) -> None:
    """Wait up to `timeout` for events. Continue while all are plain reads, and no timer is new or due."""
    poll, selectables = reactor._poller.poll, reactor._selectables
    timer_time = time.monotonic() + timeout if timeout is not None else float("inf")
    events = poll(timeout, _MAX_EVENTS)
    deadline = min(timer_time, time.monotonic() + _MAX_ITERATION_SECONDS)
    while events:
        for descriptor, event in events:
            if (selectable := selectables.get(descriptor)) is None:
                continue
            protocol = getattr(selectable, "protocol", None)
            if not (
                event == select.EPOLLIN
                and isinstance(protocol, DirectWriteProtocol)
                and protocol.read_socket()
            ):
                reactor._doReadOrWrite(selectable, descriptor, event)
                deadline = 0.0
        if reactor._newTimedCalls or (timeout := deadline - time.monotonic()) <= 0:
            return
        events = poll(timeout, _MAX_EVENTS)
