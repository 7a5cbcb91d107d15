"""The Twisted reactor, and helpers for coroutines and worker threads."""

import time
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar, cast

from twisted.internet import reactor as _reactor
from twisted.internet.defer import Deferred
from twisted.internet.task import deferLater
from twisted.python.failure import Failure as TwistedFailure

from gftpd.runtime.log import log_bug
from gftpd.runtime.thread_pool import spawn

P = ParamSpec("P")
T = TypeVar("T")

reactor = cast(Any, _reactor)
reactor.seconds = time.monotonic  # Twisted uses the wall clock, so a step of it would expire every timeout


async def sleep(seconds: float) -> None:
    await deferLater(reactor, seconds)


def run_in_background(coroutine: Coroutine[Any, Any, object]) -> None:
    Deferred.fromCoroutine(coroutine).addErrback(_log_failure)


def run_in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Deferred[T]:
    """Run `function` in a worker thread at once. In Twisted's pool, a slow call could delay a login."""
    result: Deferred[T] = Deferred()

    def run() -> None:
        try:
            reactor.callFromThread(result.callback, function(*args, **kwargs))
        except Exception as error:
            reactor.callFromThread(result.errback, error)

    spawn(run)
    return result


class AsyncCondition:
    """A condition variable for coroutines on the reactor thread."""

    def __init__(self) -> None:
        self._waiters: dict[Deferred[None], None] = {}

    def notify_all(self) -> None:
        if self._waiters:
            for waiter in list(self._waiters):
                self._wake_waiter(waiter)

    async def wait_until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait for `condition`, and return False after `timeout`. Waiters are woken in FIFO order."""
        deadline = reactor.seconds() + timeout if timeout is not None else None
        while not condition():
            if deadline is not None and reactor.seconds() >= deadline:
                return False
            waiter: Deferred[None] = Deferred()
            self._waiters[waiter] = None
            timer = deadline and reactor.callLater(
                max(deadline - reactor.seconds(), 0), self._wake_waiter, waiter
            )
            await waiter
            if timer and timer.active():
                timer.cancel()
        return True

    def _wake_waiter(self, waiter: Deferred[None]) -> None:
        if waiter in self._waiters:
            del self._waiters[waiter]
            waiter.callback(None)


def _log_failure(failure: TwistedFailure) -> None:
    assert failure.value
    log_bug(failure.value)
