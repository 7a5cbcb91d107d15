"""Drives the stored stage requests: it repeats `recall_files` on a node until each file has an outcome.

A poll by a client only reads the state store, so it never waits for the storage.
"""

import errno
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress

from gftpd.auth.bans import BanFile
from gftpd.auth.errors import AuthenticationError
from gftpd.auth.tokens.scopes import Authorization
from gftpd.dsi import Denied, Failure, Identity, Unavailable
from gftpd.frontend.client_session import ClientSession
from gftpd.frontend.nodes.pool import NodePool
from gftpd.frontend.reactor_utils import AsyncCondition, reactor, run_in_background, run_in_thread
from gftpd.frontend.state.worker import StateWorker
from gftpd.ipc import messages
from gftpd.ipc.errors import describe_failure
from gftpd.ipc.messages import FileResult, FrontEndResponse
from gftpd.runtime.log import log
from gftpd.state.store import StateStore
from gftpd.state.tape_records import StageRequest
from gftpd.state.tape_requests import MAX_STORED_BYTES_PER_OWNER

MAX_PENDING_SECONDS = 7 * 86_400
_IDLE_POLL_SECONDS = 5.0
"""How soon this endpoint finds the requests of another one that has stopped."""
_MAX_PAUSE_SECONDS = 1.0
_PAUSE_FACTOR = 19
"""The pause after a check, as a multiple of its duration. A backlog then takes at most 5% of a core."""
_EXPIRY_INTERVAL_SECONDS = 60.0
_EXPIRY_PAGE_SIZE = 10
_TRANSIENT_ERRNOS = (errno.EAGAIN, errno.EBUSY)


class TapeScheduler:
    def __init__(self, worker: StateWorker, pool: NodePool, ban_file: BanFile) -> None:
        self._worker, self._pool, self._ban_file = worker, pool, ban_file
        self._busy_exports: set[str] = set()
        """Each export has one check at a time, so that slow storage delays only its own requests."""
        self._new_request_count = self._change_count = 0
        self._changed = AsyncCondition()
        self._is_stopped = False

    def start(self) -> None:
        run_in_background(self._dispatch_checks())
        run_in_background(self._expire_requests())

    def stop(self) -> None:
        self._is_stopped = True
        self._notify_change()

    async def run_request(self, request: messages.TapeRequest) -> FrontEndResponse:
        match request:
            case messages.AddStageRequest(stage_request, export_path):
                await self._add_request(stage_request, export_path)
            case messages.FindStageRequest(request_id):
                found = await self._worker.run(lambda store: store.tape.find_request(request_id))
                return FrontEndResponse(stage_request=found)
            case messages.EndStageFiles():
                paths = await self._worker.run(lambda store: _end_files(store, request), is_durable=True)
                await self._release_paths(request.owner, paths)
        return FrontEndResponse()

    async def _add_request(self, request: StageRequest, export_path: str) -> None:
        if not await self._worker.run(lambda store: store.tape.add_request(request, export_path), True):
            raise Unavailable(
                f"this client's stage requests exceed {MAX_STORED_BYTES_PER_OWNER >> 20} MiB;"
                " delete finished ones"
            )
        self._new_request_count += 1
        self._notify_change()

    def _notify_change(self) -> None:
        self._change_count += 1
        self._changed.notify_all()

    async def _dispatch_checks(self) -> None:
        while not self._is_stopped:
            change_count, timeout = self._change_count, _IDLE_POLL_SECONDS
            with suppress(Failure):  # the worker reports it
                check_times = await self._worker.run(lambda store: store.tape.get_check_times())
                for export_path in check_times.keys() - self._busy_exports:
                    if (delay := check_times[export_path] - time.time()) > 0:
                        timeout = min(timeout, delay)
                    else:
                        self._busy_exports.add(export_path)
                        run_in_background(self._check_due_requests(export_path))
            await self._changed.wait_until(lambda: self._change_count != change_count, timeout)  # noqa: B023

    async def _check_due_requests(self, export_path: str) -> None:
        has_failed = True
        try:
            while not self._is_stopped:
                start_time, new_request_count = reactor.seconds(), self._new_request_count
                request = await self._worker.run(lambda store: store.tape.start_check(export_path))
                if request is None:
                    break
                await self._check_request(request)
                await self._changed.wait_until(
                    lambda: self._new_request_count != new_request_count,  # noqa: B023
                    min((reactor.seconds() - start_time) * _PAUSE_FACTOR, _MAX_PAUSE_SECONDS),
                )
            has_failed = False
        except Failure:
            pass  # the worker reports it
        finally:
            self._busy_exports.discard(export_path)
            if not has_failed:
                self._notify_change()

    async def _check_request(self, request: StageRequest) -> None:
        aborted_paths = []
        if failure := await self._find_reason_to_abort(request):
            aborted_paths = [file.path for file in request.files]
            errors = dict.fromkeys(aborted_paths, describe_failure(failure).message)
        else:
            errors = await self._recall_files(request)

        def store_outcomes(store: StateStore) -> list[str]:
            return store.tape.finish_check(request, errors) + store.tape.find_unused_paths(aborted_paths)

        unused_paths = await self._worker.run(store_outcomes)
        for path, error in errors.items():
            if error:
                log("recall", path=path, user=request.owner.user, request=request.id, error=error)
        with suppress(Failure):  # the plugin's pins expire by themselves
            await self._release_paths(request.owner, unused_paths)

    async def _find_reason_to_abort(self, request: StageRequest) -> Failure | None:
        """Return the error of a request that is too old or whose owner is banned. It outlives credentials."""
        if time.time() - request.created_time > MAX_PENDING_SECONDS:
            return Failure(f"the recall took more than {MAX_PENDING_SECONDS} s", errno.ETIMEDOUT)
        owner = request.owner
        try:
            (await run_in_thread(self._ban_file.get_bans)).check_authorization(
                Authorization(
                    owner.subject, math.inf, owner.user, owner.groups, token_groups=request.token_groups
                )
            )
        except AuthenticationError:
            return Denied("the owner of this request is banned")
        return None

    async def _recall_files(self, request: StageRequest) -> dict[str, str]:
        """Return the error of each file that has finished, or "" if it is online."""
        paths_by_pin_seconds, errors = defaultdict(list), {}
        for file in request.files:
            paths_by_pin_seconds[file.pin_seconds].append(file.path)
        for pin_seconds, paths in sorted(paths_by_pin_seconds.items()):
            try:
                results = await self._run_query(
                    request.owner, messages.RecallFiles(tuple(paths), pin_seconds)
                )
            except Failure:
                break  # the node was lost or is blocked, and the next check uses another
            for path, result in zip(paths, results, strict=True):
                if result.is_online:
                    errors[path] = ""
                elif result.errno and result.errno not in _TRANSIENT_ERRNOS:
                    errors[path] = describe_failure(Failure(result.message, result.errno)).message
        return errors

    async def _release_paths(self, identity: Identity, paths: Sequence[str]) -> None:
        """Cancel and release `paths` in the plugin, and repair a request that has arrived meanwhile."""
        if not paths:
            return
        try:
            results = await self._run_query(identity, messages.ReleaseFiles(tuple(paths)))
        finally:
            if await self._worker.run(lambda store: store.tape.restart_files(paths)):
                self._notify_change()
        for result in results:
            if result.errno not in (0, errno.ENOENT, errno.ENOTDIR, errno.EISDIR):
                raise Failure(result.message, result.errno)

    async def _run_query(self, identity: Identity, query: messages.Query) -> Sequence[FileResult]:
        with closing(ClientSession(self._pool, identity)) as client:
            return (await client.run_query(query)).file_results

    async def _expire_requests(self) -> None:
        while not await self._changed.wait_until(lambda: self._is_stopped, _EXPIRY_INTERVAL_SECONDS):
            with suppress(Failure):
                while await self._worker.run(
                    lambda store: store.tape.delete_expired_requests(_EXPIRY_PAGE_SIZE)
                ):
                    pass


def _end_files(store: StateStore, request: messages.EndStageFiles) -> list[str]:
    """Update the rows, and return the paths to release in the plugin."""
    changed_paths = store.tape.end_files(request.owner, request.request_id, request.paths)
    if request.deletes_request and request.request_id:
        store.tape.delete_request(request.request_id)
    return store.tape.find_unused_paths(request.paths if request.is_release else changed_paths)
