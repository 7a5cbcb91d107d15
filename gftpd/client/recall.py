"""Starts the recall of files from tape, and polls until they are online."""

import errno
import time
from collections.abc import Callable, Iterator, Sequence

from gftpd.client.errors import ErrorWithHint, is_fatal, is_transient, to_builtin_error, wrap_errors
from gftpd.client.location import Location
from gftpd.client.storage.base import CopyStorage, RecallPoller
from gftpd.runtime.backoff import get_backoff_seconds
from gftpd.runtime.job import Job

RecallResult = tuple[Location, bool | OSError]

_MAX_FAILED_POLLS = 10
"""A recall may take hours, so the server may be unavailable for this many consecutive polls."""


class _ServerRecall:
    """The recall of the files of one server."""

    def __init__(self, locations: Sequence[Location], poll_files: RecallPoller) -> None:
        self._locations, self._poll_files = locations, poll_files
        self.pending_locations = dict.fromkeys(locations)
        self._failure_count = 0

    def poll_results(self) -> Iterator[RecallResult]:
        """Yield the files that have come online or failed since the last call."""
        try:
            results = self._poll_files()
        except OSError as error:
            self._failure_count += 1
            if is_transient(error) and self._failure_count < _MAX_FAILED_POLLS:
                return
            raise to_builtin_error(error, self._locations[0]) from None
        self._failure_count = 0
        for location, result in zip(self._locations, results, strict=True):
            if result is not False and location in self.pending_locations:
                del self.pending_locations[location]
                yield location, to_builtin_error(result, location) if isinstance(result, OSError) else True


def recall_files(
    get_storage: Callable[[Location], CopyStorage], locations: Sequence[Location], wait_seconds: float | None
) -> Iterator[RecallResult]:
    """Start every recall now, and return an iterator that polls for their results."""
    if wait_seconds is not None and not wait_seconds >= 0:
        raise ValueError(f"the time to wait must not be negative, but is {wait_seconds}")
    deadline = time.monotonic() + (float("inf") if wait_seconds is None else wait_seconds)
    results: list[RecallResult] = []
    recalls = []
    for server in dict.fromkeys(location.server for location in locations):
        server_locations = [location for location in dict.fromkeys(locations) if location.server == server]
        storage = get_storage(server_locations[0])
        with wrap_errors(server_locations[0]):
            if files := _select_files(storage, server_locations, results):
                recall = _ServerRecall(files, storage.start_recall([file.path for file in files], Job()))
                recalls.append(recall)
    results += [result for recall in recalls for result in recall.poll_results()]
    return _poll_until(deadline, results, recalls)


def _select_files(
    storage: CopyStorage, locations: Sequence[Location], results: list[RecallResult]
) -> list[Location]:
    """Return the files that can be on tape, and append the result of every other location to `results`."""
    files = []
    entries = storage.stat_all([location.path for location in locations], Job())
    for location, entry in zip(locations, entries, strict=True):
        if isinstance(entry, OSError):
            if is_fatal(entry):
                raise entry
            results.append((location, to_builtin_error(entry, location)))
        elif entry.is_dir:
            error = ErrorWithHint("is a directory; name its files, or use a wildcard", errno.EISDIR)
            results.append((location, to_builtin_error(error, location)))
        elif entry.size:
            files.append(location)
        else:
            results.append((location, True))
    return files


def _poll_until(
    deadline: float, results: Sequence[RecallResult], recalls: Sequence[_ServerRecall]
) -> Iterator[RecallResult]:
    yield from results
    poll_count = 0
    while recalls := [recall for recall in recalls if recall.pending_locations]:
        if (remaining_seconds := deadline - time.monotonic()) <= 0:
            yield from ((location, False) for recall in recalls for location in recall.pending_locations)
            return
        poll_count += 1
        time.sleep(min(get_backoff_seconds(poll_count), remaining_seconds))
        for recall in recalls:
            yield from recall.poll_results()
