"""Handles the calls that nodes open: state store operations, path locks, admission and identity mapping."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import cast

from gftpd.auth.errors import AuthenticationError
from gftpd.dsi import Direction, Failure
from gftpd.frontend.context import EndpointContext
from gftpd.frontend.https.transfer import HttpsTransfer
from gftpd.frontend.nodes.connection import NodeConnection
from gftpd.frontend.nodes.token_rules import TokenRulePublisher
from gftpd.frontend.reactor_utils import reactor, run_in_background, run_in_thread
from gftpd.ipc import messages
from gftpd.ipc.codec import encode_frame
from gftpd.ipc.errors import get_errno, to_failure
from gftpd.ipc.messages import FrontEndResponse
from gftpd.state.records import UploadRecord, UploadState
from gftpd.state.store import Retention, get_retention

_SUCCESS = FrontEndResponse()
_MAX_LOCK_EXTENSION_SECONDS = 5.0


class NodeRequestHandler:
    def __init__(self, endpoint: EndpointContext) -> None:
        self._endpoint = endpoint
        self._token_rules = TokenRulePublisher(endpoint.identity_mapper, endpoint.pool)
        run_in_background(self._token_rules.publish_forever())

    def add_node(self, node: NodeConnection) -> None:
        node.on_request = self._handle_message
        if table := self._endpoint.path_locks.table:  # a node that does not get it requests shared locks
            node.write_with_descriptor(encode_frame([(0, 0, messages.AttachLockTable())]), table.descriptor)
        self._token_rules.send_rules(node)
        self._endpoint.uploads.send_interrupted_paths(node)
        self._endpoint.outbox.send_full_outboxes(node)
        self._endpoint.usage.broadcast_totals()

    def remove_node(self, node: NodeConnection) -> None:
        """Release everything that the lost `node` held."""
        endpoint = self._endpoint
        endpoint.events.release_events(node)
        endpoint.uploads.release_uploads(node)
        endpoint.usage.remove_node(node)
        endpoint.upload_expiry.discard_soon(has_lost_node=True)
        locks, cluster = endpoint.path_locks, endpoint.cluster
        for key in locks.list_keys():
            if cast(tuple[Hashable, int], key)[0] is not node:
                continue
            if cluster and cluster.locks.is_held_exclusively(key):  # the node may use the rest of its lease
                reactor.callLater(cluster.lease_timeout, locks.release_lock, key)
            else:
                locks.release_lock(key)

    def _handle_message(self, node: NodeConnection, call: int, message: messages.ToFrontEnd) -> None:
        endpoint = self._endpoint
        match message:
            case messages.SmallTransfersEnded(info, files):
                endpoint.tracker.record_small_files(info, files)
            case messages.TransferEnded(info, seconds, outcome) if outcome:
                endpoint.tracker.record_transfer(info, seconds, outcome, outcome.bytes_transferred, 1)
            case messages.AuditReport(records, is_logged):
                endpoint.tracker.record_audit(records, is_logged)
            case messages.LoginFailed(client_host, reason, used_cas):
                endpoint.identity_mapper.trust_store.add_used_cas(used_cas)
                endpoint.tracker.statistics.count_login_failure("https", client_host, reason)
            case messages.UsageReport():
                endpoint.usage.add_report(node, message)
            case messages.LockPaths(paths, is_shared):
                on_granted = partial(self._send_lease, node, call, call)
                self._request_lock((node, call), paths, is_shared, on_granted)
            case messages.AddEvents(lock_paths=paths) if paths:
                on_granted = partial(self._add_events_under_lock, node, call, message)
                self._request_lock((node, call), paths, False, on_granted)
            case messages.ResolveEvents() if not call:
                run_in_background(self._resolve_events(node, message, may_postpone=True))
            case messages.RenewLock(lock_call):
                self._send_lease(node, call, lock_call)
            case messages.UnlockPaths():
                endpoint.path_locks.release_lock((node, call))
            case messages.BeginTransfer():
                HttpsTransfer(endpoint, node, call, message)
            case _:
                run_in_background(self._run_and_respond(node, call, message))

    def _request_lock(
        self, key: Hashable, paths: tuple[str, ...], is_shared: bool, on_granted: Callable[[], None]
    ) -> None:
        locks = self._endpoint.path_locks
        locks.request_lock(key, paths, is_shared, on_granted)
        if locks.has_waiters:  # the holder may wait for a postponed operation
            self._endpoint.state_worker.flush_queue()

    async def _resolve_events(
        self, node: NodeConnection, request: messages.ResolveEvents, may_postpone: bool
    ) -> None:
        """Save the results of `request`, and then release its lock unless `request.keeps_lock`."""
        locks = self._endpoint.path_locks
        key = None if request.keeps_lock else (node, request.add_call)
        timer = reactor.callLater(_MAX_LOCK_EXTENSION_SECONDS, locks.release_lock, key)
        with suppress(Failure):  # the worker saves the events again once the state store has recovered
            await self._endpoint.events.resolve_events(
                node, request.add_call, request.errnos, may_postpone and not locks.has_waiters
            )
        if timer.active():
            timer.cancel()
            locks.release_lock(key)

    def _add_events_under_lock(self, node: NodeConnection, call: int, request: messages.AddEvents) -> None:
        if node.loss_reason is None:  # `remove_node` can grant one lock of the node by releasing another
            run_in_background(self._run_and_respond(node, call, request))

    def _send_lease(self, node: NodeConnection, call: int, lock_call: int) -> None:
        try:
            seconds = self._endpoint.path_locks.get_lease_seconds((node, lock_call))
        except Failure as error:
            node.send(FrontEndResponse(get_errno(error), str(error)), call)
        else:
            node.send(_SUCCESS if seconds is None else FrontEndResponse(lease_seconds=seconds), call)

    async def _run_and_respond(self, node: NodeConnection, call: int, request: messages.ToFrontEnd) -> None:
        try:
            response = await self._run_request(node, call, request)
        except Exception as error:
            failure = to_failure(error)
            response = FrontEndResponse(get_errno(failure), str(failure))
        if call:
            node.send(response, call)

    async def _run_request(
        self, node: NodeConnection, call: int, request: messages.ToFrontEnd
    ) -> FrontEndResponse:
        endpoint = self._endpoint
        match request:
            case messages.MapIdentity():
                return await run_in_thread(self._map_identity, request)
            case messages.FindUploads(path, is_directory):
                records = await endpoint.uploads.find_records(path, is_directory)
                return FrontEndResponse(records=tuple(records), lease_seconds=self._get_owner_lease(records))
            case messages.SaveUpload(record):
                await endpoint.uploads.save_record(node, request, is_postponed=not call)
                if get_retention(record) is Retention.DISCARD:
                    endpoint.upload_expiry.discard_soon()
            case messages.InvalidateUploads(path, owner):
                if owner is None and not self._has_active_upload(path):
                    endpoint.uploads.invalidate_on_exit(path)
                records = await endpoint.uploads.invalidate_records(path, owner)
                endpoint.upload_expiry.discard_soon()
                return FrontEndResponse(records=tuple(records))
            case messages.InvalidateUploadsBelow(directory, new_directory):
                await endpoint.uploads.invalidate_records_below(directory, new_directory)
                await endpoint.upload_expiry.discard_and_wait()
            case messages.SynchronizeUsage():
                await endpoint.usage.synchronize_totals()
            case messages.AddStageRequest() | messages.FindStageRequest() | messages.EndStageFiles():
                return await endpoint.tape_scheduler.run_request(request)
            case messages.AddEvents() | messages.ResolveEvents():
                return await self._run_event_request(node, call, request)
        return _SUCCESS

    async def _run_event_request(
        self, node: NodeConnection, call: int, request: messages.AddEvents | messages.ResolveEvents
    ) -> FrontEndResponse:
        events, locks = self._endpoint.events, self._endpoint.path_locks
        if isinstance(request, messages.ResolveEvents):
            await self._resolve_events(node, request, may_postpone=False)
        elif request.lock_paths:
            locks.get_lease_seconds((node, call))  # raises if the lock has failed
            await events.add_pending_events(node, call, request)
            return FrontEndResponse(lease_seconds=locks.get_lease_seconds((node, call)))
        else:
            await events.add_pending_events(node, call, request)
        return _SUCCESS

    def _get_owner_lease(self, records: list[UploadRecord]) -> float | None:
        """Return `cluster.lease_timeout` if another endpoint is running one of `records`."""
        cluster, own_id = self._endpoint.cluster, self._endpoint.state_worker.endpoint_id
        running = (record for record in records if record.state is UploadState.RUNNING)
        return (
            cluster.lease_timeout
            if cluster and any(record.endpoint != own_id for record in running)
            else None
        )

    def _has_active_upload(self, path: str) -> bool:
        return any(
            transfer.info.path == path
            and transfer.info.direction is Direction.RECEIVE
            and not transfer.failure
            for transfer in self._endpoint.tracker.transfers
        )

    def _map_identity(self, request: messages.MapIdentity) -> FrontEndResponse:
        """Map or revalidate the identity in `request`. It blocks on the grid-mapfile and the CRLs."""
        mapper = self._endpoint.identity_mapper
        try:
            if request.authorization:
                mapper.revalidate_authorization(request.authorization)
            return FrontEndResponse(
                authorization=request.authorization or mapper.map_der_chain(request.chain)
            )
        except AuthenticationError as error:
            return FrontEndResponse(message=str(error))
