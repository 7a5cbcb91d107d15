"""An unbounded pool of worker threads, which exit when they are idle.

The standard pool never shrinks, and queues tasks that must start at once. The limits on each export's
operations and on each transfer's streams bound the number of threads.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import ParamSpec, TypeVar

from gftpd.dsi.cancellation import thread_state
from gftpd.runtime.log import log_bug
from gftpd.runtime.memory import trim_memory

_IDLE_TIMEOUT_SECONDS = 2.0
P = ParamSpec("P")
T = TypeVar("T")

_idle_inboxes: list[SimpleQueue[Callable[[], object]]] = []
os.register_at_fork(after_in_child=_idle_inboxes.clear)  # a program that uses the client may fork


def spawn(function: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
    """Run `function` at once on an idle or new worker thread. An exception is logged as a bug."""
    try:
        inbox = _idle_inboxes.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_run_worker, args=(inbox,), daemon=True).start()
    inbox.put(partial(function, *args, **kwargs))


def spawn_for_job(function: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
    """Run `function` as `spawn` does, with the cancellation signal of the calling thread's job."""
    job = thread_state.job

    def run() -> None:
        thread_state.job = job
        function(*args, **kwargs)

    spawn(run)


def submit(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
    """Run `function` as `spawn_for_job` does, and return a future of its result."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    spawn_for_job(run)
    return future


def _run_worker(inbox: SimpleQueue[Callable[[], object]]) -> None:
    while True:
        try:
            task = inbox.get(timeout=_IDLE_TIMEOUT_SECONDS)
        except Empty:
            try:
                _idle_inboxes.remove(inbox)
            except ValueError:
                continue  # `spawn` has just selected this thread
            if not _idle_inboxes:
                trim_memory()
            return
        try:
            task()
        except Exception as error:
            log_bug(error)
        del task
        thread_state.job = None
        _idle_inboxes.append(inbox)
