"""Sends each file of a local tree as it is completed, over connections that stay open."""

import errno
import os
import stat
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass

from dsi_plugins.posix.mounts import is_within
from gftpd.client.copy.operation import require_option_support
from gftpd.client.copy.planner import find_destination_directory, find_name_error, list_destination
from gftpd.client.copy.scheduler import CopyScheduler
from gftpd.client.copy.tree_watcher import FileState, FoundFile, TreeWatcher, get_retry_deadline
from gftpd.client.errors import ErrorWithHint, to_builtin_error, wrap_errors
from gftpd.client.events import Copied, Event, Failed, Skipped
from gftpd.client.file_task import FileTask
from gftpd.client.jobs import map_concurrently
from gftpd.client.location import Location
from gftpd.client.options import CopyOptions
from gftpd.client.storage.base import CopyStorage
from gftpd.client.storage.local import LocalStorage
from gftpd.client.storage.open_writers import has_other_writer
from gftpd.dsi import Entry
from gftpd.runtime.job import Job
from gftpd.runtime.thread_pool import submit

_BUSY_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.02, 0.5
_PING_INTERVAL_SECONDS = 15
"""Below the idle timeout of common servers, such as 20 s on Amazon S3."""
_WRITER_POLL_SECONDS = 1.0
_SETTLE_SECONDS = {FileState.EXISTING: 5.0, FileState.CREATED: 300.0}
"""A file whose writers cannot be known counts as complete once it has been unchanged for this long."""
_MAX_REMEMBERED_FILES = 100_000


@dataclass
class _WaitingFile:
    state: FileState
    may_be_copied: bool
    deadline: float = 0.0
    failure_count: int = 0

    def schedule_retry(self) -> None:
        self.failure_count += 1
        self.deadline = get_retry_deadline(self.failure_count)


def watch_directory(
    directory: Location,
    storage: CopyStorage,
    destination: Location,
    options: CopyOptions,
    on_event: Callable[[Event], None],
) -> None:
    if directory.server or options.dry_run or options.offset or options.length is not None:
        raise ValueError("a watch needs a local directory, and takes neither a byte range nor a dry run")
    directory = Location(None, os.path.realpath(directory.path))
    if not destination.server and is_within(os.path.realpath(destination.path), directory.path):
        raise ValueError("the destination is inside the watched directory; choose another")
    with wrap_errors(directory):
        if not LocalStorage().stat(directory.path, Job()).is_dir:
            raise ErrorWithHint("not a directory; watch the directory that contains it", errno.ENOTDIR)
    require_option_support(directory, LocalStorage(), destination, storage, options)
    with wrap_errors(destination):
        find_destination_directory(storage, destination, Job())
    _Watch(directory, storage, destination, options, on_event).run()


class _Watch:
    def __init__(
        self,
        directory: Location,
        storage: CopyStorage,
        destination: Location,
        options: CopyOptions,
        on_event: Callable[[Event], None],
    ) -> None:
        self._directory, self._storage, self._destination = directory, storage, destination
        self._options, self._on_event, self._source = options, on_event, LocalStorage()
        self._waiting_files: dict[str, _WaitingFile] = {}
        self._sending_files: dict[str, _WaitingFile] = {}
        self._sent_versions: dict[str, str] = {}
        """Of recent files. A scan and an event may both report one file."""
        self._created_directories: set[str] = set()
        self._create_scheduler()
        with wrap_errors(destination):
            self._connection_count = self._scheduler.get_limits().concurrency
        self._ping, self._ping_deadline = (
            submit(self._ping_destination),
            time.monotonic() + _PING_INTERVAL_SECONDS,
        )

    def run(self) -> None:
        with wrap_errors(self._directory):
            watcher = TreeWatcher(self._directory.path, self._report_error)
        try:
            with closing(watcher):
                with wrap_errors(self._directory):
                    self._add_files(watcher.scan_tree())
                while True:
                    self._send_due_files()
                    self._scheduler.poll(self._handle_event)
                    self._maintain_connections()
                    timeout = _BUSY_POLL_SECONDS if self._scheduler.is_busy else _IDLE_POLL_SECONDS
                    with wrap_errors(self._directory):
                        self._add_files(watcher.read_files(timeout))
        finally:
            self._scheduler.stop()

    def _create_scheduler(self) -> None:
        self._job = Job()
        self._scheduler = CopyScheduler(self._source, self._storage, self._options, self._job)

    def _add_files(self, files: Iterable[FoundFile]) -> None:
        for path, state, may_be_copied in files:
            # Linux reports a creation before the creator counts as a writer.
            deadline = time.monotonic() + _WRITER_POLL_SECONDS if state is FileState.CREATED else 0.0
            self._waiting_files[path] = _WaitingFile(state, may_be_copied, deadline)

    def _send_due_files(self) -> None:
        """Queue the complete files. A file that changes during its transfer is sent again afterwards."""
        now = time.monotonic()
        if self._job.failure:
            return
        files_by_directory: dict[str, list[tuple[str, Entry]]] = {}
        for path, file in list(self._waiting_files.items()):
            if (
                file.deadline <= now
                and path not in self._sending_files
                and (entry := self._stat_if_complete(path))
            ):
                files_by_directory.setdefault(os.path.dirname(path), []).append((path, entry))
        tasks = []
        for directory, files in files_by_directory.items():
            for path, _ in files:
                self._sending_files[path] = self._waiting_files.pop(path)
            try:
                tasks += self._plan_files(directory, files)
            except OSError as error:
                self._report_error(directory, error)
                self._retry_later([path for path, _ in files])
        try:
            self._scheduler.add_tasks([task for task in tasks if task.sync_candidate])
            self._scheduler.add_tasks([task for task in tasks if not task.sync_candidate], is_urgent=True)
        except OSError as error:
            self._on_event(Failed(str(self._directory), str(self._destination), error))
            self._job.record_failure(error)

    def _stat_if_complete(self, path: str) -> Entry | None:
        """Return the entry of a waiting file that is ready. Otherwise postpone the file, or forget it."""
        file = self._waiting_files[path]
        try:
            entry = self._source.stat(path, self._job) if stat.S_ISREG(os.stat(path).st_mode) else None
            if entry and entry.version != self._sent_versions.get(path):
                if error := find_name_error(Location(None, path), self._destination):
                    raise error
                if _is_complete(path, entry, file.state):
                    return entry
                file.deadline = time.monotonic() + _WRITER_POLL_SECONDS
                return None
        except ErrorWithHint as error:  # no retry can succeed
            self._report_error(path, error)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                self._report_error(path, error)
                file.schedule_retry()
                return None
        del self._waiting_files[path]
        return None

    def _plan_files(self, directory: str, files: list[tuple[str, Entry]]) -> list[FileTask]:
        target = self._get_destination(directory)
        may_be_copied = any(self._sending_files[path].may_be_copied for path, _ in files)
        existing = list_destination(self._storage, target, self._job) if may_be_copied else {}
        if not (
            target.path in self._created_directories or self._storage.creates_parent_directories(self._job)
        ):
            self._storage.make_directory_and_parents(target.path, self._job)
            self._created_directories.add(target.path)
        tasks = []
        for path, entry in files:
            tasks.append(
                task := FileTask(Location(None, path), target.join_name(os.path.basename(path)), entry)
            )
            task.compare_with(
                existing.get(task.source.name) if self._sending_files[path].may_be_copied else None
            )
            self._sent_versions[path] = entry.version
        if len(self._sent_versions) > _MAX_REMEMBERED_FILES:
            self._sent_versions.clear()
            self._created_directories.clear()
        return tasks

    def _get_destination(self, path: str) -> Location:
        relative_path = os.path.relpath(path, self._directory.path)
        return self._destination if relative_path == "." else self._destination.join_name(relative_path)

    def _handle_event(self, event: Event) -> None:
        if isinstance(event, Copied | Skipped):
            self._sending_files.pop(event.source, None)
        elif isinstance(event, Failed):
            self._retry_later([event.source])
        self._on_event(event)

    def _retry_later(self, paths: Iterable[str]) -> None:
        self._created_directories.clear()  # a directory may have been removed
        for path in paths:
            self._sent_versions.pop(path, None)
            if file := self._sending_files.pop(path, None):
                file.schedule_retry()
                self._waiting_files.setdefault(path, file)

    def _report_error(self, path: str, error: OSError) -> None:
        self._on_event(Failed(path, str(self._get_destination(path)), to_builtin_error(error, path)))

    def _maintain_connections(self) -> None:
        """Replace the scheduler after an error that affects every file, and ping an idle destination."""
        if self._scheduler.is_busy:
            return
        if self._job.failure:
            self._scheduler.poll(self._handle_event)
            self._retry_later(list(self._sending_files))
            self._create_scheduler()
        elif time.monotonic() >= self._ping_deadline and self._ping.done():
            self._ping = submit(self._ping_destination)
            self._ping_deadline = time.monotonic() + _PING_INTERVAL_SECONDS

    def _ping_destination(self) -> None:
        """Use as many connections at once as a burst of files would. The next transfer reports any error."""

        def send_ping(_index: int) -> None:
            with suppress(OSError):
                self._storage.send_ping(self._destination.path, Job())

        map_concurrently(send_ping, range(self._connection_count), self._connection_count)


def _is_complete(path: str, entry: Entry, state: FileState) -> bool:
    with open(path, "rb", buffering=0) as file:
        has_writer = has_other_writer(file.fileno())
    if has_writer is None:
        return state is FileState.CLOSED or abs(time.time() - entry.mtime) >= _SETTLE_SECONDS[state]
    return not has_writer
