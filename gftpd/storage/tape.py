"""Locality, recall and release for both protocols, and the wait of a download for its recall."""

import errno
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from gftpd.auth.namespace import ANONYMOUS, ExportPath, Namespace
from gftpd.dsi import DSI, Denied, Failure, Locality, Offline, SymbolicLinkError, unwrap_result
from gftpd.ipc.errors import get_errno, to_failure
from gftpd.ipc.messages import FileResult
from gftpd.runtime.job import POLL_SECONDS, Job
from gftpd.storage.session import MAX_LINKS, Authorize, OpenSource, StorageSession

Result = TypeVar("Result")
BatchCall = Callable[[DSI, Sequence[str]], Sequence[Result | OSError]]

MAX_BATCH_SIZE = 200
_DOWNLOAD_PIN_SECONDS = 600.0
"""The pin of a file whose download waits for it. The download opens it at its next poll."""
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.05, 5.0
_MAX_KEEPALIVE_SECONDS = 10.0


class PathResult(NamedTuple, Generic[Result]):
    path: str
    """The path in the namespace, after the symbolic links that were followed."""
    result: Result | Failure


def get_localities(
    session: StorageSession, paths: Sequence[str], authorize: Authorize, job: Job
) -> list[PathResult[Locality]]:
    return _run_batches(session, paths, authorize, job, lambda dsi, batch: dsi.get_localities(batch))


def recall_stored_files(
    session: StorageSession, paths: Sequence[str], pin_seconds: float, job: Job
) -> tuple[FileResult, ...]:
    """Recall the files of a stored request. Links are not followed, since its token's scope is unknown."""

    def recall_batch(dsi: DSI, batch: Sequence[str]) -> Sequence[bool | OSError]:
        return dsi.recall_files(batch, pin_seconds)

    return _to_file_results(_run_batches(session, paths, Namespace.authorize_read, job, recall_batch, False))


def release_stored_files(session: StorageSession, paths: Sequence[str], job: Job) -> tuple[FileResult, ...]:
    def cancel_and_release(dsi: DSI, batch: Sequence[str]) -> list[OSError | None]:
        cancel_errors = dsi.cancel_recalls(batch)
        return [
            first or second for first, second in zip(cancel_errors, dsi.release_files(batch), strict=True)
        ]

    return _to_file_results(
        _run_batches(session, paths, Namespace.authorize_read, job, cancel_and_release, False)
    )


def stage_file(session: StorageSession, path: str, timeout: float, job: Job) -> bool:
    """Start recalling `path`, and return whether it is online within `timeout`. A directory is online."""
    [(path, locality)] = get_localities(session, [path], Namespace.authorize_read, job)
    if isinstance(locality, Failure) and locality.errno == errno.EISDIR:
        return True
    check_recallable(locality)
    if session.identity.user == ANONYMOUS:
        if locality is Locality.TAPE:
            raise Denied("anonymous clients may not recall files")
        return True
    pin_seconds = session.namespace.authorize_read(session.identity, path).export.pin_lifetime
    return _wait_for_recall(session, path, pin_seconds, timeout, job, lambda: None)


def check_recallable(locality: Locality | Failure) -> None:
    """Raise the error in `locality`, or one for a file that is lost."""
    if unwrap_result(locality) is Locality.LOST:
        raise Failure("the storage has lost the file's data")


def open_with_recall(
    session: StorageSession,
    path: str,
    job: Job,
    send_keepalive: Callable[[], None] = lambda: None,
    module: tuple[str, str] | None = None,
) -> OpenSource:
    """As `StorageSession.open_download`, but wait up to `export.recall_timeout` for an offline file.

    `send_keepalive` is called when the wait starts and then periodically, so that the peer keeps waiting.
    """
    try:
        return session.open_download(path, job, module)
    except Offline:
        [(resolved_path, _)] = get_localities(session, [path], Namespace.authorize_read, job)
        timeout = session.namespace.authorize_read(session.identity, resolved_path).export.recall_timeout
        if timeout is None:
            raise
    if not _wait_for_recall(session, resolved_path, _DOWNLOAD_PIN_SECONDS, timeout, job, send_keepalive):
        raise Offline(f"the file is still offline after {timeout:g} s (export.recall_timeout)")
    return session.open_download(path, job, module)


def _wait_for_recall(
    session: StorageSession,
    path: str,
    pin_seconds: float,
    timeout: float,
    job: Job,
    send_keepalive: Callable[[], None],
) -> bool:
    """Recall `path`, and return whether it is online within `timeout`. The polls become less frequent."""
    keepalive_interval = min(session.context.limits.stall_timeout / 3, _MAX_KEEPALIVE_SECONDS)
    start_time = keepalive_time = time.monotonic()
    while True:
        [result] = recall_stored_files(session, [path], pin_seconds, job)
        if result.errno:
            raise Failure(result.message, result.errno)
        elapsed_seconds = time.monotonic() - start_time
        if result.is_online or elapsed_seconds >= timeout:
            return result.is_online
        delay = min(max(elapsed_seconds / 10, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)
        poll_time = start_time + min(elapsed_seconds + delay, timeout)
        while (now := time.monotonic()) < poll_time:
            if now >= keepalive_time:
                keepalive_time = now + keepalive_interval
                send_keepalive()
            time.sleep(min(poll_time - now, POLL_SECONDS))
            job.record_activity_or_raise()


def _run_batches(
    session: StorageSession,
    paths: Sequence[str],
    authorize: Authorize,
    job: Job,
    call: BatchCall[Result],
    follows_links: bool = True,
) -> list[PathResult[Result]]:
    """Authorize each path, and pass those of each export to `call`. An error affects only its own paths."""
    unresolved = Failure(errno=errno.ELOOP)
    results: list[PathResult[Result]] = [PathResult(path, unresolved) for path in paths]
    pending_indexes = list(range(len(paths)))
    for _ in range(MAX_LINKS if follows_links else 1):
        locations_by_export: dict[str, list[tuple[int, ExportPath]]] = defaultdict(list)
        for index in pending_indexes:
            try:
                location = authorize(session.namespace, session.identity, results[index].path)
                locations_by_export[location.export.path].append((index, location))
            except Failure as error:
                results[index] = results[index]._replace(result=error.with_traceback(None))
        pending_indexes = []
        for locations in locations_by_export.values():
            for start in range(0, len(locations), MAX_BATCH_SIZE):
                job.record_activity_or_raise()
                batch = locations[start : start + MAX_BATCH_SIZE]
                pending_indexes += _run_batch(session, batch, job, call, results)
        if not pending_indexes:
            break
    return results


def _run_batch(
    session: StorageSession,
    batch: Sequence[tuple[int, ExportPath]],
    job: Job,
    call: BatchCall[Result],
    results: list[PathResult[Result]],
) -> list[int]:
    """Store the results for one export in `results`. Return the indexes whose path is now a link's target."""
    first_index, first_location = batch[0]
    try:
        operation = session.create_operation(results[first_index].path, first_location, job)
        try:
            plugin_results = list(call(operation.dsi, [location.path for _, location in batch]))
        finally:
            operation.close()
        if len(plugin_results) != len(batch):
            raise Failure(f"the plugin returned {len(plugin_results)} results for {len(batch)} paths")
    except Exception as error:
        plugin_results = [Failure(str(failure := to_failure(error)), failure.errno)] * len(batch)
    link_indexes = []
    for (index, _), result in zip(batch, plugin_results, strict=True):
        path = results[index].path
        if isinstance(result, SymbolicLinkError):
            try:
                path = session.follow_link(operation, result, False)
                link_indexes.append(index)
            except Failure as error:
                result = error.with_traceback(None)
        results[index] = PathResult(path, to_failure(result) if isinstance(result, OSError) else result)
    return link_indexes


def _to_file_results(results: Sequence[PathResult[Result]]) -> tuple[FileResult, ...]:
    return tuple(
        FileResult(False, get_errno(result), str(result))
        if isinstance(result, Failure)
        else FileResult(bool(result))
        for _, result in results
    )
