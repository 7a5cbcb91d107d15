"""The queues of the site commands: one small file for each job, whose mtime is its due time."""

import heapq
import os
import random
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from dsi_plugins.hsm.state_directory import StateDirectory

_MAX_BACKLOG_LENGTH = 10_000
_LISTING_INTERVAL_FACTOR = 20
"""The interval between two listings of a queue, as a multiple of the time that the first one took."""


class Job(msgspec.Struct, frozen=True, omit_defaults=True):
    key: str
    encoded_path: bytes = b""
    pin_seconds: float = 0
    location: str = ""
    error: str = ""
    errno: int = 0

    @property
    def path(self) -> str:
        return os.fsdecode(self.encoded_path)


class JobQueue:
    """Any process adds and removes jobs. Only the leader process takes them."""

    def __init__(self, state: StateDirectory, name: str) -> None:
        self._state, self._name, self._directory = state, name, state.get_path(name)
        self._backlog: deque[str] = deque()
        """The keys of the oldest due jobs in the last listing."""
        self._running_keys: set[str] = set()
        self._next_listing_time = 0.0
        self._lock = threading.Lock()

    def has_job(self, key: str) -> bool:
        return os.path.lexists(f"{self._directory}/{key}")

    def add_job(self, job: Job, delay_seconds: float = 0, is_durable: bool = False) -> None:
        """Add `job`, unless the queue has one with its key."""
        if self.has_job(job.key):
            return
        try:
            self._write_job(job, time.time() + delay_seconds, is_durable)
        except FileNotFoundError:
            self._state.create_directories()
            self._write_job(job, time.time() + delay_seconds, is_durable)

    def read_job(self, key: str) -> Job | None:
        """Return the job `key`, or None. A job that a power failure has truncated is removed."""
        try:
            with open(f"{self._directory}/{key}", "rb") as file:
                return msgspec.json.decode(file.read(), type=Job)
        except FileNotFoundError:
            return None
        except (msgspec.DecodeError, UnicodeDecodeError):
            self.remove_job(key)
            return None

    def remove_job(self, key: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(f"{self._directory}/{key}")

    def postpone_job(self, key: str, min_delay_seconds: float) -> None:
        """Delay the job by a random time, which separates it from a file that makes its batch fail."""
        due_time = time.time() + min_delay_seconds * random.uniform(1, 2)
        with suppress(FileNotFoundError):
            os.utime(f"{self._directory}/{key}", (due_time, due_time))

    def list_jobs(self, due_before: float) -> Iterator[tuple[float, str]]:
        """Yield the due time and the key of each job that is due before that Unix time."""
        with os.scandir(self._directory) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if (due_time := entry.stat().st_mtime) <= due_before:
                        yield due_time, entry.name

    def take_batch(self, max_count: int) -> list[Job]:
        """Return the oldest due jobs. No other batch gets them before `end_batch`."""
        jobs: list[Job] = []
        with self._lock:
            if not self._backlog and time.monotonic() >= self._next_listing_time:
                self._fill_backlog()
            while self._backlog and len(jobs) < max_count:
                if job := self.read_job(self._backlog.popleft()):
                    jobs.append(job)
            self._running_keys.update(job.key for job in jobs)
        return jobs

    def end_batch(self, jobs: list[Job]) -> None:
        with self._lock:
            self._running_keys.difference_update(job.key for job in jobs)

    def _fill_backlog(self) -> None:
        start_time = time.monotonic()
        waiting_jobs = (item for item in self.list_jobs(time.time()) if item[1] not in self._running_keys)
        self._backlog.extend(key for _, key in heapq.nsmallest(_MAX_BACKLOG_LENGTH, waiting_jobs))
        self._next_listing_time = start_time + (time.monotonic() - start_time) * _LISTING_INTERVAL_FACTOR

    def _write_job(self, job: Job, due_time: float, is_durable: bool) -> None:
        work_path = self._state.make_work_path("job")
        try:
            with open(work_path, "xb") as file:
                file.write(msgspec.json.encode(job))
                file.flush()
                os.utime(file.fileno(), (due_time, due_time))
                if is_durable:
                    os.fsync(file.fileno())
            os.rename(work_path, f"{self._directory}/{job.key}")
        except BaseException:
            with suppress(OSError):
                os.unlink(work_path)
            raise
        if is_durable:
            self._state.sync_directory(self._name)
