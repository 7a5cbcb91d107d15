"""Runs the state store on a worker thread, with one transaction for all operations that are waiting."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from twisted.internet.defer import Deferred

from gftpd.dsi import Failure
from gftpd.frontend.reactor_utils import AsyncCondition, reactor, run_in_background, run_in_thread
from gftpd.ipc.errors import to_failure
from gftpd.runtime.log import log
from gftpd.state.database import Database, DeadlockError, StateStoreError
from gftpd.state.journal_import import import_new_segments, remove_journals
from gftpd.state.store import StateStore

T = TypeVar("T")

_MAX_QUEUED_OPERATIONS = 100_000
_SLOW_TRANSACTION_SECONDS = 5.0
_MAX_DEADLOCK_RETRIES = 3
_POSTPONEMENT_SECONDS = 0.02


class _Operation(NamedTuple):
    function: Callable[[StateStore], Any]
    is_durable: bool
    result: Deferred[Any]


class StateWorker:
    def __init__(
        self,
        database: Database,
        get_timeout: Callable[[], float],
        timeout_name: str = "limits.stall_timeout",
        *,
        journal_directory: Path | None = None,
        endpoint_id: str = "",
    ) -> None:
        """The journals in `journal_directory` are imported first. `endpoint_id` is "" without a cluster."""
        self.endpoint_id = endpoint_id
        self._get_timeout, self._timeout_name = get_timeout, timeout_name
        self._database, self._journal_directory = database, journal_directory
        self._store = StateStore(database, endpoint_id)
        self._is_migrated = False
        self._queue: list[_Operation] = []
        self._transaction_start_time: float | None = None
        self._timeout_error: Failure | None = None
        """Set while the running transaction is overdue."""
        self._last_error: Failure | None = None
        self._became_idle = AsyncCondition()
        self._is_queue_due = self._is_timer_running = False

    @property
    def problem(self) -> str | None:
        """Why the state store is not working, if it is not."""
        if self._timeout_error:
            return str(self._timeout_error)
        start_time = self._transaction_start_time
        if start_time is not None and reactor.seconds() - start_time > _SLOW_TRANSACTION_SECONDS:
            seconds = reactor.seconds() - start_time
            return f"the state store in {self._database.name} has not answered for {seconds:.0f} s"
        return str(self._last_error) if self._last_error else None

    @property
    def is_busy(self) -> bool:
        return self._transaction_start_time is not None

    def run(
        self, function: Callable[[StateStore], T], is_durable: bool = False, is_postponed: bool = False
    ) -> Deferred[T]:
        """Call `function` in a transaction, after all earlier operations.

        An operation that fails with a timeout still runs once the database responds, so that the
        operations that undo it are not lost. After a deadlock with another endpoint, it is called again.
        With `is_postponed`, it waits up to `_POSTPONEMENT_SECONDS` to share another operation's transaction.
        """
        result: Deferred[T] = Deferred()
        if len(self._queue) < _MAX_QUEUED_OPERATIONS:
            self._queue.append(_Operation(function, is_durable, result))
        else:
            result.errback(StateStoreError(f"{_MAX_QUEUED_OPERATIONS} operations wait for the state store"))
        if self._timeout_error and not result.called:
            result.errback(self._timeout_error)
        if not is_postponed:
            self.flush_queue()
        elif not self._is_timer_running:
            self._is_timer_running = True
            reactor.callLater(_POSTPONEMENT_SECONDS, self._end_postponement)
        return result

    def flush_queue(self) -> None:
        """Run the queued operations as soon as possible, including the postponed ones."""
        if self._queue:
            self._is_queue_due = True
            if self._transaction_start_time is None:
                run_in_background(self._run_queue())

    def run_without_waiting(self, function: Callable[[StateStore], object], is_durable: bool = False) -> None:
        """Queue `function` and ignore its result, for a change that is repeated if it is lost."""
        self.run(function, is_durable).addErrback(lambda _: None)

    async def check_health(self, repair: Callable[[StateStore], object]) -> None:
        """Raise `Failure` unless a test write succeeds.

        After a failure, the same transaction calls `repair` to redo lost changes, and clears `problem`.
        """
        has_failed = self._last_error is not None

        def check_and_repair(store: StateStore) -> None:
            self._database.check_integrity()
            store.write_test_row()
            if has_failed:
                repair(store)

        await self.run(check_and_repair, is_durable=True)
        if has_failed:
            self.clear_problem()

    def clear_problem(self) -> None:
        if self._last_error:
            log("state", result="ok")
            self._last_error = None

    def check_schema_again(self) -> None:
        """Make the next transaction check the schema version, which another endpoint has changed."""
        self._is_migrated = False

    async def close(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the queued operations, and close the database."""
        self.flush_queue()
        if await self._became_idle.wait_until(lambda: not self.is_busy, timeout):
            self._database.close()

    def _end_postponement(self) -> None:
        self._is_timer_running = False
        self.flush_queue()

    async def _run_queue(self) -> None:
        while self._is_queue_due:
            batch, self._queue, self._is_queue_due = self._queue, [], False
            self._transaction_start_time = reactor.seconds()
            timer = reactor.callLater(self._get_timeout(), self._fail_overdue_operations, batch)
            results: list[Any] | Exception
            try:
                results = await run_in_thread(self._run_with_retries, batch)
            except Exception as error:
                results = self._record_error(to_failure(error))
            if timer.active():
                timer.cancel()
            self._timeout_error = None
            for index, operation in enumerate(batch):
                if not operation.result.called:
                    _complete_operation(
                        operation.result, results if isinstance(results, Exception) else results[index]
                    )
        self._transaction_start_time = None
        self._became_idle.notify_all()

    def _record_error(self, error: Failure) -> Failure:
        if str(error) != str(self._last_error):
            log("state", error=str(error))
        self._last_error = error
        return error

    def _fail_overdue_operations(self, batch: list[_Operation]) -> None:
        name, timeout = self._database.name, self._get_timeout()
        message = f"the state store in {name} timed out after {timeout:g} s ({self._timeout_name})"
        self._timeout_error = self._record_error(StateStoreError(message))
        for operation in (*batch, *self._queue):
            if not operation.result.called:
                operation.result.errback(self._timeout_error)

    def _run_with_retries(self, batch: list[_Operation]) -> list[Any]:
        for _ in range(_MAX_DEADLOCK_RETRIES):
            with suppress(DeadlockError):
                return self._run_transaction(batch)
        return self._run_transaction(batch)

    def _run_transaction(self, batch: list[_Operation]) -> list[Any]:
        """Run `batch` in one transaction on the worker thread, and return each operation's result."""
        if not self._is_migrated:
            with self._database.begin_transaction(is_durable=True):
                self._store.migrate_schema()
                if self._journal_directory:
                    import_new_segments(self._journal_directory, self._store)
            if self._journal_directory:
                remove_journals(self._journal_directory)
        self._is_migrated = False  # after a failure, the operator may replace the database
        with self._database.begin_transaction(any(operation.is_durable for operation in batch)):
            results = [operation.function(self._store) for operation in batch]
        self._is_migrated = True
        return results


def _complete_operation(result: Deferred[Any], value: object) -> None:
    if isinstance(value, Exception):
        result.errback(value)
    else:
        result.callback(value)
