"""Plans and runs the copy of one source, or of several into a directory."""

import errno
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence

from gftpd.client.copy.planner import TreePlanner, find_destination_directory, list_destination, plan_file
from gftpd.client.copy.scheduler import CopyScheduler
from gftpd.client.errors import ErrorWithHint, is_fatal, wrap_errors
from gftpd.client.events import Event, Summary
from gftpd.client.location import Location
from gftpd.client.options import CopyOptions
from gftpd.client.storage.base import CopyStorage
from gftpd.client.storage.local import LocalStorage
from gftpd.runtime.job import Job

StorageGetter = Callable[[Location], CopyStorage]
EventHandler = Callable[[Event], None]


def copy_source(
    get_storage: StorageGetter,
    source: Location,
    destination: Location,
    options: CopyOptions,
    on_event: EventHandler,
) -> Summary:
    """Copy a file to or into `destination`, or the contents of a directory into it."""
    start_time, job = time.monotonic(), Job()
    source_storage, destination_storage = get_storage(source), get_storage(destination)
    with wrap_errors(source):
        entry = source_storage.stat(source.path, job)
        if entry.is_dir and not options.recursive:
            raise _make_directory_error()
    require_option_support(source, source_storage, destination, destination_storage, options)
    if not entry.is_dir:
        task = plan_file(source, entry, destination_storage, destination, options, job)
        return CopyScheduler(source_storage, destination_storage, options, job).run(
            [task], on_event, start_time
        )
    copy = _DirectoryCopy(source_storage, destination_storage, destination, options)
    with wrap_errors(destination):
        copy.planner.add_directory(source, copy.directory, options.sync and copy.has_directory, [entry])
    copy.make_directories()
    return copy.scheduler.run(copy.planner.tasks, on_event, start_time)


def copy_into_directory(
    get_storage: StorageGetter,
    sources: Sequence[Location],
    destination: Location,
    options: CopyOptions,
    on_event: EventHandler,
) -> Summary:
    """Copy each source to its own name in `destination`, the sources of one server after another's."""
    if options.offset or options.length is not None:
        raise ValueError("a byte range applies to one file, not to several sources")
    sources = list(dict.fromkeys(sources))
    for name, count in Counter(source.name for source in sources).items():
        if name in ("", ".", ".."):
            raise ValueError('one of several sources cannot be a root, "." or ".."; copy it separately')
        if count > 1:
            raise ValueError(f"{count} sources are named {name!r}; copy them to different directories")
    start_time, summary, errors = time.monotonic(), Summary(0, 0, 0, 0.0), list[OSError]()
    copies = [
        _plan_sources(
            get_storage, [source for source in sources if source.server == server], destination, options
        )
        for server in dict.fromkeys(source.server for source in sources)
    ]
    for copy in copies:
        copy.make_directories()
    for copy in copies:
        try:
            copied, skipped, size, seconds = copy.scheduler.run(copy.planner.tasks, on_event, start_time)
        except OSError as error:
            if error is not copy.scheduler.first_error:
                raise
            errors.append(error)
        else:
            summary = Summary(
                summary.copied + copied, summary.skipped + skipped, summary.size + size, seconds
            )
    if errors:
        raise errors[0]
    return summary


def require_option_support(
    source: Location,
    source_storage: CopyStorage,
    destination: Location,
    destination_storage: CopyStorage,
    options: CopyOptions,
) -> None:
    for location, storage in ((source, source_storage), (destination, destination_storage)):
        with wrap_errors(location):
            if options.checksum and not storage.can_checksum(Job()):
                raise ErrorWithHint("the server has no checksums; copy without (--no-verify)", errno.ENOTSUP)
    with wrap_errors(destination):
        if options.preserve_times and not destination_storage.can_set_times(Job()):
            raise ErrorWithHint(
                "this storage cannot set modification times; omit --preserve-times", errno.ENOTSUP
            )


class _DirectoryCopy:
    """A copy whose files all go below `directory`."""

    def __init__(
        self, source: CopyStorage, destination: CopyStorage, directory: Location, options: CopyOptions
    ) -> None:
        self.job, self._options = Job(), options
        with wrap_errors(directory):
            self.has_directory = find_destination_directory(destination, directory, self.job) is not None
            if directory.server is None and not options.dry_run:  # confine the copy to the directory
                destination.make_directory_and_parents(directory.path, self.job)
                directory = Location(None, os.path.realpath(directory.path))
                destination, self.has_directory = LocalStorage(directory.path), True
        self.directory, self.destination = directory, destination
        self.scheduler = CopyScheduler(source, destination, options, self.job)
        self.planner = TreePlanner(source, destination, self.scheduler.report_failure, self.job)

    def make_directories(self) -> None:
        if not self._options.dry_run:
            with wrap_errors(self.directory):
                self.planner.make_directories(self.directory, self.has_directory)


def _plan_sources(
    get_storage: StorageGetter, sources: Sequence[Location], destination: Location, options: CopyOptions
) -> _DirectoryCopy:
    source_storage, destination_storage = get_storage(sources[0]), get_storage(destination)
    require_option_support(sources[0], source_storage, destination, destination_storage, options)
    with wrap_errors(sources[0]):
        entries = source_storage.stat_all([source.path for source in sources], Job())
        if fatal_error := next(
            (item for item in entries if isinstance(item, OSError) and is_fatal(item)), None
        ):
            raise fatal_error
    copy = _DirectoryCopy(source_storage, destination_storage, destination, options)
    with wrap_errors(destination):
        existing = list_destination(copy.destination, copy.directory, copy.job) if options.sync else {}
        for source, entry in zip(sources, entries, strict=True):
            if isinstance(entry, OSError):
                copy.scheduler.report_failure(source, destination, entry)
            elif entry.is_dir and not options.recursive:
                copy.scheduler.report_failure(source, destination, _make_directory_error())
            else:
                copy.planner.add_entry(source, entry, copy.directory, existing)
    return copy


def _make_directory_error() -> ErrorWithHint:
    return ErrorWithHint("is a directory; use a recursive copy (-r)", errno.EISDIR)
