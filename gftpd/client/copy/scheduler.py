"""Runs the batches of a copy on worker threads, retries failures, and delivers events to the caller."""

import errno
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import NamedTuple

from gftpd.client.copy.batch_attempt import BatchAttempt
from gftpd.client.copy.batching import (
    MAX_BUFFERED_BYTES,
    combine_limits,
    estimate_buffer_bytes,
    split_into_batches,
)
from gftpd.client.copy.resume_record import ResumeRecord
from gftpd.client.copy.transfer import CopyContext
from gftpd.client.errors import (
    LoginError,
    get_error_message,
    is_fatal,
    is_transient,
    to_builtin_error,
    wrap_errors,
)
from gftpd.client.events import Copied, Event, Failed, Planned, Progress, Retrying, Skipped, Summary
from gftpd.client.file_task import FileTask
from gftpd.client.jobs import make_cancellation_error
from gftpd.client.location import Location
from gftpd.client.options import CopyOptions
from gftpd.client.storage.base import BatchLimits, CopyStorage
from gftpd.runtime.backoff import get_backoff_seconds
from gftpd.runtime.job import Job
from gftpd.runtime.thread_pool import submit

_POLL_SECONDS = 0.1
_CLEANUP_TIMEOUT_SECONDS = 3.0
_CANCELLATION_TIMEOUT_SECONDS = 4.0
_NON_RESUMABLE_ERRNOS = (errno.ESTALE, errno.EBADMSG, errno.ERANGE, errno.EBUSY)


class _BatchCost(NamedTuple):
    transfer_count: int
    buffer_bytes: int


class CopyScheduler:
    """Call `run`, or else `add_tasks` and `poll` repeatedly and then `stop`."""

    def __init__(self, source: CopyStorage, destination: CopyStorage, options: CopyOptions, job: Job) -> None:
        self._source, self._destination, self._options, self._job = source, destination, options, job
        self._attempt = BatchAttempt(CopyContext(source, destination, options, self._report_retry), job)
        self._events: SimpleQueue[Event] = SimpleQueue()
        self._pending_batches: deque[list[FileTask]] = deque()
        self._workers: dict[Future[None], _BatchCost] = {}
        self._running: dict[FileTask, ResumeRecord | None] = {}
        self._limits: BatchLimits | None = None
        self._can_resume = False
        self._progress = Progress(0, 0, 0, 0)
        """It counts only the finished files."""
        self._summary = Summary(0, 0, 0, 0.0)
        self.first_error: OSError | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._workers or (self._pending_batches and not self._job.failure))

    def report_failure(self, source: Location, destination: Location, error: OSError) -> None:
        self._events.put(Failed(str(source), str(destination), to_builtin_error(error, source)))

    def run(self, tasks: Sequence[FileTask], on_event: Callable[[Event], None], start_time: float) -> Summary:
        """Copy all `tasks`, calling `on_event` on this thread. Raise the first error at the end, if any."""
        try:
            self.add_tasks(tasks)
            self._start_workers()
            while True:
                wait(self._workers, _POLL_SECONDS, FIRST_COMPLETED)
                self.poll(on_event)
                if not self.is_busy:
                    break
        finally:
            self.stop()
        if self.first_error:
            raise self.first_error
        return self._summary._replace(seconds=time.monotonic() - start_time)

    def get_limits(self) -> BatchLimits:
        if self._limits is None:
            storages = self._source, self._destination
            self._can_resume = self._options.resume and all(
                storage.can_checksum(self._job) for storage in storages
            )
            source_limits, destination_limits = (storage.get_batch_limits(self._job) for storage in storages)
            self._limits = combine_limits(source_limits, destination_limits, self._options.concurrency)
        return self._limits

    def add_tasks(self, tasks: Sequence[FileTask], is_urgent: bool = False) -> None:
        """Queue `tasks`, ahead of the waiting ones if `is_urgent`."""
        if not tasks:
            return
        with wrap_errors(tasks[0].destination):
            batches = list(split_into_batches(tasks, self.get_limits()))
        if is_urgent:
            self._pending_batches.extendleft(reversed(batches))
        else:
            self._pending_batches.extend(batches)
        done, total, files_done, files_total = self._progress
        total += sum(task.size for task in tasks)
        self._progress = Progress(done, total, files_done, files_total + len(tasks))

    def poll(self, on_event: Callable[[Event], None]) -> None:
        """Start the batches for which there is capacity, and deliver the waiting events."""
        for worker in [worker for worker in self._workers if worker.done()]:
            del self._workers[worker]
            worker.result()
        self._start_workers()
        while not self._events.empty():
            self._count_result(event := self._events.get())
            on_event(event)
        running = self._running.copy()
        for resume_record in filter(None, running.values()):
            resume_record.save_progress()
        done, total, files_done, files_total = self._progress
        done += sum(task.progress for task in running)
        on_event(Progress(min(done, total), total, min(files_done, files_total), files_total))

    def stop(self) -> None:
        """Cancel the running batches. One that is blocked on a stalled server is cleaned up from here."""
        self._job.record_failure(make_cancellation_error())
        if wait(self._workers, _CANCELLATION_TIMEOUT_SECONDS).not_done:
            self._abandon_tasks(list(self._running.copy()), keep=self._can_resume)

    def _start_workers(self) -> None:
        while self._pending_batches and not self._job.failure:
            batch, running_costs = self._pending_batches[0], self._workers.values()
            if sum(cost.transfer_count for cost in running_costs) >= self.get_limits().concurrency:
                return
            new_cost = _BatchCost(1, 0)  # the user's concurrency counts batches, and has no memory limit
            if not self._options.concurrency:
                new_cost = _BatchCost(
                    self._destination.get_connection_count(batch), estimate_buffer_bytes(batch)
                )
            if sum(cost.buffer_bytes for cost in (new_cost, *running_costs)) > MAX_BUFFERED_BYTES:
                return
            self._workers[submit(self._run_batch, self._pending_batches.popleft())] = new_cost

    def _count_result(self, event: Event) -> None:
        (done, total, files_done, files_total), (copied, skipped, size, _) = self._progress, self._summary
        if isinstance(event, Failed):
            self.first_error = self.first_error or event.error
        elif isinstance(event, Skipped):
            done, skipped = done + event.size, skipped + 1
        elif isinstance(event, Copied | Planned):
            done, copied, size = done + event.size, copied + 1, size + event.size
        else:
            return
        self._progress = Progress(done, total, files_done + 1, files_total)
        self._summary = Summary(copied, skipped, size, 0.0)

    def _report_retry(self, task: FileTask, error: OSError) -> None:
        confirmed_bytes = task.get_confirmed_ranges().total
        self._events.put(
            Retrying(str(task.source), str(task.destination), get_error_message(error), confirmed_bytes)
        )

    def _run_batch(self, batch: list[FileTask]) -> None:
        for task in batch:
            resume_record = ResumeRecord(task) if task.is_large and not self._options.dry_run else None
            if resume_record:
                resume_record.restore_progress(self._can_resume)
            self._running[task] = resume_record
        try:
            self._copy_with_retries(batch)
        finally:
            self._abandon_tasks([task for task in batch if task in self._running], keep=self._can_resume)

    def _copy_with_retries(self, batch: list[FileTask]) -> None:
        """Copy `batch`, bisecting it after a failure.

        A pipeline's error does not reliably identify the file that caused it, so a failure is attributed only
        in a batch of one.
        """
        while batch and not self._job.failure:
            is_single_file = len(batch) == 1
            try:
                self._attempt_batch(batch)
                return
            except OSError as error:
                batch = [task for task in batch if task in self._running]
                if self._job.failure or not batch:
                    return
                # No file causes a LoginError, and each step of a bisection could take a timeout.
                split_index = 1 if isinstance(error, LoginError) else len(batch) // 2
                if is_single_file:
                    batch = batch if self._prepare_retry(batch[0], error) else []
                    continue
            for task in batch:
                if not task.is_complete:
                    task.was_attempted = True
                    task.reset_progress(task.entry)
            self._copy_with_retries(batch[:split_index])
            batch = batch[split_index:]

    def _attempt_batch(self, batch: list[FileTask]) -> None:
        for task in batch:
            if task.failure_count and (entry := self._source.stat(task.source.path, self._job)) != task.entry:
                task.reset_progress(entry)
        candidates = [task for task in batch if task.sync_candidate]
        identical_tasks = self._attempt.find_identical(candidates, self._options.checksum)
        if identical_tasks and self._options.preserve_times and not self._options.dry_run:
            self._destination.set_times(
                [task for task in identical_tasks if _has_other_time(task)], self._job
            )
        for task in identical_tasks:
            if task.get_confirmed_ranges():
                self._destination.discard([task], self._job)
            self._finish_task(task, Skipped(str(task.source), str(task.destination), task.size))
        for task in candidates:
            task.sync_candidate = None
        batch = [task for task in batch if task in self._running]
        if self._options.dry_run:
            for task in batch:
                self._finish_task(task, Planned(str(task.source), str(task.destination), task.size))
        elif batch:
            for task in self._attempt.run(batch):
                self._report_success(task)

    def _prepare_retry(self, task: FileTask, error: OSError) -> bool:
        """Return True, after the backoff delay, if `task` should be retried. Otherwise report its result."""
        if self._is_already_copied(task, error):
            self._report_success(task)
            return False
        # The resumed staging file may be missing, or may be the cause of the error.
        is_stale = bool(task.resumed) and not (is_transient(error) or is_fatal(error))
        if is_stale or error.errno in _NON_RESUMABLE_ERRNOS or not (self._can_resume and task.is_large):
            is_stale = is_stale or bool(task.resumed)
            task.reset_progress(task.entry)
        task.is_confirmed, task.was_attempted = False, True
        task.failure_count = (
            1 if task.get_confirmed_ranges().total > task.max_confirmed_bytes else task.failure_count + 1
        )
        task.max_confirmed_bytes = max(task.max_confirmed_bytes, task.get_confirmed_ranges().total)
        if not (is_stale or (is_transient(error) and task.failure_count <= self._options.retries)):
            self._fail_task(task, error)
            return False
        self._report_retry(task, error)
        deadline = time.monotonic() + get_backoff_seconds(task.failure_count)
        while time.monotonic() < deadline and not self._job.failure:
            time.sleep(_POLL_SECONDS / 2)
        return True

    def _is_already_copied(self, task: FileTask, error: OSError) -> bool:
        """Return True if an earlier attempt stored the file and only its reply was lost.

        A write-once export rejects the retry in that case.
        """
        if (
            task.was_attempted
            and error.errno in (errno.EEXIST, errno.EACCES)
            and not isinstance(error, LoginError)
        ):
            algorithm = self._options.checksum or "adler32"
            with suppress(OSError):
                if self._attempt.find_identical([task], algorithm):
                    if self._options.preserve_times:
                        self._destination.set_times([task], self._job)
                    task.verified_algorithm = algorithm
                    return True
        return False

    def _report_success(self, task: FileTask) -> None:
        checksum = (
            task.verified_algorithm
            and f"{task.verified_algorithm}:{task.source_checksums[task.verified_algorithm]}"
        )
        self._finish_task(
            task, Copied(str(task.source), str(task.destination), task.size, task.resumed, checksum)
        )

    def _fail_task(self, task: FileTask, error: OSError) -> None:
        self._abandon_tasks(
            [task], keep=self._can_resume and (is_transient(error) or isinstance(error, LoginError))
        )
        reported_error = to_builtin_error(error, f"{task.source} -> {task.destination}")
        if is_fatal(error):
            cancellation_error = make_cancellation_error()
            if self._job.record_failure(cancellation_error) is not cancellation_error:
                return  # another worker has reported a fatal error
        self._events.put(Failed(str(task.source), str(task.destination), reported_error))

    def _finish_task(self, task: FileTask, event: Event) -> None:
        if resume_record := self._running.pop(task, None):
            resume_record.close(keep=False)
        self._events.put(event)

    def _abandon_tasks(self, tasks: Sequence[FileTask], keep: bool) -> None:
        """Remove the staging files of `tasks`, except, if `keep`, those that a resume record refers to."""
        discarded_tasks = []
        for task in tasks:
            try:
                resume_record = self._running.pop(task)
            except KeyError:
                continue  # `stop` and the worker may both abandon a task
            is_kept = (
                keep
                and bool(task.get_confirmed_ranges())
                and resume_record is not None
                and resume_record.exists
            )
            if resume_record:
                resume_record.close(is_kept)
            if not is_kept:
                discarded_tasks.append(task)
        if discarded_tasks and not self._options.dry_run:
            job = Job()  # self._job may have been cancelled
            wait([submit(self._destination.discard, discarded_tasks, job)], _CLEANUP_TIMEOUT_SECONDS)
            job.record_failure(make_cancellation_error())


def _has_other_time(task: FileTask) -> bool:
    return task.sync_candidate is None or int(task.sync_candidate.mtime) != int(task.entry.mtime)
