"""The signal that tells a blocked plugin call that its operation has failed or was cancelled."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from gftpd.dsi.errors import Failure


class Cancellation:
    """The cancellation signal of one operation. All methods are thread-safe."""

    check_lock: Callable[[], None] | None = None

    def __init__(self) -> None:
        self._cause: Failure | None = None
        self._event = threading.Event()
        self._callback_threads: set[threading.Thread] = set()
        """The threads of `call_on_cancel` that have not been started."""
        self._lock = threading.Lock()

    @property
    def is_cancelled(self) -> bool:
        return self._cause is not None

    def raise_if_cancelled(self) -> None:
        """Raise the first cause of the operation's failure, if there is one."""
        if self._cause is not None:
            raise self._cause

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the operation is cancelled, or for `timeout` seconds. Return `is_cancelled`."""
        return self._event.wait(timeout)

    @contextmanager
    def call_on_cancel(self, callback: Callable[[], object]) -> Iterator[None]:
        """Call `callback` on a new thread if the operation is cancelled during the `with` block.

        The block is not entered if the operation is already cancelled. Its exit waits for a running
        `callback`, which therefore never acts on a resource that has been reused.
        """
        thread = threading.Thread(target=callback, daemon=True)
        with self._lock:
            self.raise_if_cancelled()
            self._callback_threads.add(thread)
        try:
            yield
        finally:
            with self._lock:
                self._callback_threads.discard(thread)
            if thread.is_alive():
                thread.join()

    def cancel(self, cause: Failure) -> None:
        """Set the signal, unless it is set. The core calls this, and so can a plugin's tests."""
        with self._lock:
            self._cause = self._cause or cause
            self._event.set()
            while self._callback_threads:
                with suppress(RuntimeError):  # no thread can be started, so the plugin's timeout applies
                    self._callback_threads.pop().start()

    @contextmanager
    def set_as_current(self) -> Iterator[None]:
        """Make `get_cancellation` return this signal on the calling thread, during the `with` block."""
        previous_job, thread_state.job = thread_state.job, self
        try:
            yield
        finally:
            thread_state.job = previous_job

    def get_cancellation(self) -> "Cancellation":
        return self


class _Cancellable(Protocol):
    check_lock: Callable[[], None] | None

    def get_cancellation(self) -> Cancellation: ...


class _ThreadState(threading.local):
    job: _Cancellable | None = None
    """The job that this thread works for. It creates its signal on demand, since few calls need one."""


thread_state = _ThreadState()


def get_cancellation() -> Cancellation:
    """Return the signal of the operation that the calling thread runs.

    Outside an operation, and in cleanup calls such as `Sink.abort`, return a signal that is never set.
    """
    job = thread_state.job
    return job.get_cancellation() if job else Cancellation()


def raise_if_lock_lost() -> None:
    """Raise `Unavailable` if another endpoint of a cluster may soon get the operation's path lock.

    The core checks this before a commit or command. A plugin calls it before each later request that
    replaces or deletes a file, such as a retry.
    """
    job = thread_state.job
    if job and job.check_lock:
        job.check_lock()
