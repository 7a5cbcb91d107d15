"""Finds the files of a copy, and creates their destination directories."""

import errno
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence

from gftpd.client.errors import ErrorWithHint, is_fatal, make_line_break_error, wrap_errors
from gftpd.client.file_task import FileTask
from gftpd.client.location import Location
from gftpd.client.options import CopyOptions
from gftpd.client.storage.base import CopyStorage
from gftpd.dsi import STAGE_PREFIX, Entry, Failure
from gftpd.runtime.job import Job
from gftpd.wire.control_codec import is_single_line

FailureHandler = Callable[[Location, Location, OSError], None]
_MAX_DEPTH = 256
_INTERNAL_NAME_PATTERN = re.compile(rf"{re.escape(STAGE_PREFIX)}([0-9a-f]{{24}}.*|claim-.*|directory)")
"""Staging files, locks and directory markers, which are not the user's data."""


def plan_file(
    source: Location,
    entry: Entry,
    storage: CopyStorage,
    destination: Location,
    options: CopyOptions,
    job: Job,
) -> FileTask:
    """Return the task for one file. If `destination` is a directory, the file is copied into it."""
    with wrap_errors(source):
        if options.offset > entry.size:
            raise ErrorWithHint(
                f"offset {options.offset} exceeds the size {entry.size}; use a smaller offset"
            )
    with wrap_errors(destination):
        existing = storage.find_entry(destination.path.rstrip("/") or "/", job)
        if destination.path.endswith("/") or (existing and existing.is_dir):
            _require_directory_or_none(existing)
            if not (existing or options.dry_run or storage.creates_parent_directories(job)):
                storage.make_directory_and_parents(destination.path, job)
            destination = destination.join_name(source.name)
            existing = existing and storage.find_entry(destination.path, job)
        elif not (
            existing
            or storage.creates_parent_directories(job)
            or storage.find_entry(destination.parent.path, job)
        ):
            raise ErrorWithHint(
                "the parent directory does not exist; create it, or end the path with /", errno.ENOENT
            )
        if existing and existing.is_dir:
            raise ErrorWithHint(
                f"{source.name} is a directory at the destination; choose another name", errno.EISDIR
            )
    task = FileTask(source, destination, entry, options.offset, options.length)
    task.compare_with(existing if options.sync else None)
    return task


def find_destination_directory(storage: CopyStorage, destination: Location, job: Job) -> Entry | None:
    """Return the entry of the directory `destination`, or None if it does not exist."""
    existing = storage.find_entry(destination.path.rstrip("/") or "/", job)
    _require_directory_or_none(existing)
    return existing


def _require_directory_or_none(entry: Entry | None) -> None:
    if entry and not entry.is_dir:
        raise Failure(errno=errno.ENOTDIR)


def list_destination(storage: CopyStorage, directory: Location, job: Job) -> dict[str, Entry]:
    """Return the entries of `directory` by name, or none if it does not exist."""
    if storage.find_entry(directory.path, job) is None:
        return {}
    return {entry.name: entry for entry in storage.listdir(directory.path, job).entries}


def find_name_error(source: Location, destination: Location) -> OSError | None:
    """Return the error if the last component of `source` cannot be copied to `destination`."""
    if (name := source.name).startswith(STAGE_PREFIX):
        return ErrorWithHint(f"names that start with {STAGE_PREFIX} are reserved; rename it")
    if not is_single_line(name) and any(
        location.server and location.server.is_ftp for location in (source, destination)
    ):
        return make_line_break_error()
    return None


def plan_pairs(
    source: CopyStorage,
    destination: CopyStorage,
    pairs: Sequence[tuple[Location, Location]],
    on_failure: FailureHandler,
    job: Job,
) -> list[FileTask]:
    """Return the tasks for `pairs`, and create their directories. The last pair for a destination wins."""
    with wrap_errors(pairs[0][0]):
        entries = source.stat_all([source_file.path for source_file, _ in pairs], job)
    tasks, directories = {}, set()
    for (source_file, destination_file), entry in zip(pairs, entries, strict=True):
        if isinstance(entry, OSError):
            on_failure(source_file, destination_file, entry)
        elif entry.is_dir:
            directories.add(destination_file)
        else:
            destination_file = (
                destination_file.join_name(source_file.name)
                if destination_file.path.endswith("/")
                else destination_file
            )
            tasks[destination_file] = FileTask(source_file, destination_file, entry)
            directories.add(destination_file.parent)
    for directory in sorted(directories, key=str):
        with wrap_errors(directory):
            destination.make_directory_and_parents(directory.path, job)
    with wrap_errors(pairs[0][1]):
        return reject_directory_destinations(destination, list(tasks.values()), on_failure, job)


def reject_directory_destinations(
    storage: CopyStorage, tasks: list[FileTask], on_failure: FailureHandler, job: Job
) -> list[FileTask]:
    """Report each task whose destination is a directory or a link to one, and return the others.

    Publishing would replace such a link.
    """
    if storage.has_server_side_staging(job):  # the server rejects them itself
        return tasks
    accepted_tasks = []
    for task, existing in zip(
        tasks, storage.stat_all([task.destination.path for task in tasks], job), strict=True
    ):
        if isinstance(existing, Entry) and existing.is_dir:
            error = ErrorWithHint(f"{task.destination} is a directory; name a file", errno.EISDIR)
            on_failure(task.source, task.destination, error)
        else:
            accepted_tasks.append(task)
    return accepted_tasks


class TreePlanner:
    """Plans a recursive copy. It lists the whole source first, so that a copy into itself terminates."""

    def __init__(
        self, source: CopyStorage, destination: CopyStorage, on_failure: FailureHandler, job: Job
    ) -> None:
        self._source, self._destination, self._on_failure, self._job = source, destination, on_failure, job
        self.tasks: list[FileTask] = []
        self._directories: list[str] = []

    def add_directory(
        self, source: Location, destination: Location, sync: bool, ancestors: Sequence[Entry]
    ) -> None:
        """Add the tree `source`. `ancestors` holds the entries from the root to `source` inclusive."""
        try:
            entries = self._list_source(source, destination, ancestors)
            existing = list_destination(self._destination, destination, self._job) if sync else {}
        except OSError as error:
            if is_fatal(error):
                raise
            self._on_failure(source, destination, error)
            return
        for entry in entries:
            self.add_entry(source.join_name(entry.name), entry, destination, existing, ancestors)

    def add_entry(
        self,
        source: Location,
        entry: Entry,
        directory: Location,
        existing: dict[str, Entry],
        ancestors: Sequence[Entry] = (),
    ) -> None:
        """Add a file or tree that goes into `directory`. `existing` has the entries that `sync` compares."""
        destination = directory.join_name(name := source.name)
        if error := find_name_error(source, destination):
            self._on_failure(source, destination, error)
        elif entry.is_dir:
            self._directories.append(destination.path)
            self.add_directory(source, destination, name in existing, [*ancestors, entry])
        else:
            self.tasks.append(task := FileTask(source, destination, entry))
            task.compare_with(existing.get(name))

    def make_directories(self, root: Location, has_root: bool) -> None:
        """Create `root`, unless `has_root`, and the planned directories that no upload would create."""
        directories = self._directories
        if self._destination.creates_parent_directories(self._job):
            populated = _list_ancestors(task.destination.path for task in self.tasks)
            empty_directories = [path for path in directories if path not in populated]
            if self.tasks and not empty_directories:
                return
            required = _list_ancestors(empty_directories).union(empty_directories)
            directories = [path for path in directories if path in required]
        if not has_root:
            self._destination.make_directory_and_parents(root.path, self._job)
        self._destination.make_directories(directories, self._job)

    def _list_source(
        self, source: Location, destination: Location, ancestors: Sequence[Entry]
    ) -> list[Entry]:
        """Return the entries to copy, sorted by name, and report those that cannot be listed."""
        unique = ancestors[-1].unique
        if len(ancestors) > _MAX_DEPTH or (
            unique and any(ancestor.unique == unique for ancestor in ancestors[:-1])
        ):
            raise ErrorWithHint("symbolic link loop to an ancestor directory; remove the link", errno.ELOOP)
        listing = self._source.listdir(source.path, self._job)
        for name, error in listing.errors.items():
            self._on_failure(source.join_name(name), destination.join_name(name), error)
        if listing.incomplete_error:
            self._on_failure(source, destination, listing.incomplete_error)
        entries = [entry for entry in listing.entries if not _INTERNAL_NAME_PATTERN.fullmatch(entry.name)]
        return sorted(entries, key=lambda entry: entry.name)


def _list_ancestors(paths: Iterable[str]) -> set[str]:
    ancestors: set[str] = set()
    for path in paths:
        while (path := posixpath.dirname(path)) not in ancestors:
            ancestors.add(path)
    return ancestors
