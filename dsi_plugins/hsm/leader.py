"""The background work of a buffer. Of all processes that serve it, only the holder of one lock does it."""

import errno
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from dsi_plugins.hsm.archiver import Archiver, remove_batch
from dsi_plugins.hsm.buffer import LEADER_LOCK_NUMBER, DiskBuffer
from dsi_plugins.hsm.evictor import Evictor
from dsi_plugins.hsm.job_queue import Job, JobQueue
from dsi_plugins.hsm.recaller import RECALL_FILE_PREFIX, Recaller
from dsi_plugins.hsm.site_command import SiteCommandRunner, logger
from gftpd.dsi import Cancellation, Failure

_STALE_SECONDS = 1800
"""The age at which a temporary file or an unreported recall error no longer has an owner."""
_STOP_TIMEOUT_SECONDS = 10.0


class Leader:
    def __init__(self, buffer: DiskBuffer) -> None:
        self._buffer, self._options = buffer, buffer.options
        self._stop_signal = Cancellation()
        self._thread = threading.Thread(target=self._run_when_elected, name="hsm", daemon=True)
        self._start_lock = threading.Lock()
        self._next_cleanup_time = 0.0

    def start_threads(self) -> None:
        if self._start_lock.acquire(blocking=False):
            self._thread.start()

    def stop_threads(self) -> None:
        """Kill the running commands and release the lock. Their jobs stay queued for the next leader."""
        self._stop_signal.cancel(Failure("the export is closing", errno.ECANCELED))
        if self._thread.is_alive():
            self._thread.join(_STOP_TIMEOUT_SECONDS)

    def _run_when_elected(self) -> None:
        self._repeat_step(self._try_leading)

    def _try_leading(self) -> None:
        """If the lock is free, do the background work until the stop signal."""
        if (leader_fd := self._buffer.state.try_lock(LEADER_LOCK_NUMBER)) is None:
            return
        threads: list[threading.Thread] = []
        try:
            self._buffer.state.create_directories()
            self._remove_stale_files(is_takeover=True)
            for step in self._create_steps(leader_fd):
                thread = threading.Thread(target=self._repeat_step, args=(step,), name="hsm", daemon=True)
                while not self._try_start_thread(thread):
                    self._stop_signal.wait(self._options.poll_interval)
                    self._stop_signal.raise_if_cancelled()
                threads.append(thread)
            self._repeat_step(self._clean_state_directory)
        finally:
            for thread in threads:
                thread.join()
            os.close(leader_fd)

    @staticmethod
    def _try_start_thread(thread: threading.Thread) -> bool:
        try:
            thread.start()
        except RuntimeError:  # the process has reached its thread limit
            return False
        return True

    def _create_steps(self, leader_fd: int) -> list[Callable[[], bool | None]]:
        """Return the function that each worker thread repeats."""
        buffer, options, stop_signal = self._buffer, self._options, self._stop_signal
        archive_runner, recall_runner, remove_runner = (
            SiteCommandRunner(name, getattr(options, name), options.command_timeout, leader_fd, stop_signal)
            for name in ("archive_command", "recall_command", "remove_command")
        )
        evictor = Evictor(buffer, stop_signal)
        archiver = Archiver(buffer, archive_runner, stop_signal)
        recaller = Recaller(buffer, recall_runner, evictor, stop_signal)
        command_steps: list[Callable[[], bool | None]] = [
            partial(self._run_batch, buffer.archive_queue, archiver.archive_batch),
            partial(self._run_batch, buffer.recall_queue, recaller.recall_batch),
            partial(self._run_batch, buffer.remove_queue, partial(remove_batch, buffer, remove_runner)),
        ]
        return [evictor.maintain_buffer, *command_steps * options.max_commands]

    def _repeat_step(self, step: Callable[[], bool | None]) -> None:
        """Call `step` until the stop signal: at once if it returns True, otherwise after `poll_interval`."""
        last_message = ""
        while not self._stop_signal.is_cancelled:
            try:
                has_more_work, last_message = step(), ""
            except Exception as error:
                if str(error) != last_message and not self._stop_signal.is_cancelled:
                    is_bug = not isinstance(error, OSError)
                    logger.error(
                        "background work in %s failed: %s", self._options.root, error, exc_info=is_bug
                    )
                has_more_work, last_message = False, str(error)
            if not has_more_work:
                self._stop_signal.wait(self._options.poll_interval)

    def _run_batch(self, queue: JobQueue, run_jobs: Callable[[list[Job]], None]) -> bool:
        if jobs := queue.take_batch(self._options.batch_size):
            try:
                run_jobs(jobs)
            finally:
                queue.end_batch(jobs)
        return len(jobs) == self._options.batch_size

    def _clean_state_directory(self) -> None:
        self._buffer.remove_abandoned_links()
        if time.monotonic() >= self._next_cleanup_time:
            self._remove_stale_files(is_takeover=False)

    def _remove_stale_files(self, is_takeover: bool) -> None:
        """Remove what killed processes left. Only the leader has recall files, and they can be large."""
        self._next_cleanup_time = time.monotonic() + _STALE_SECONDS / 10
        stale_time = time.time() - _STALE_SECONDS
        for entry in list(os.scandir(self._buffer.state.get_path("work"))):
            with suppress(OSError):
                is_recall_file = entry.name.startswith(RECALL_FILE_PREFIX)
                if is_takeover if is_recall_file else entry.stat().st_ctime < stale_time:
                    os.unlink(entry.path)
        for _, key in self._buffer.failed_recalls.list_jobs(due_before=stale_time):
            self._buffer.failed_recalls.remove_job(key)
