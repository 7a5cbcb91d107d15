"""Serves the operator's commands on a Unix socket that only the service account and root can use."""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from twisted.internet.error import CannotListenError
from twisted.internet.protocol import Factory
from twisted.protocols.basic import LineOnlyReceiver

from gftpd.auth.namespace import is_below, normalize_path
from gftpd.config.load import ConfigError
from gftpd.dsi import Failure
from gftpd.frontend.drain import DrainController
from gftpd.frontend.reactor_utils import reactor, run_in_background, sleep
from gftpd.frontend.state.usage_tracker import UsageTracker
from gftpd.frontend.transfer import Transfer
from gftpd.frontend.transfer_tracker import TransferTracker
from gftpd.ipc import operator_messages as messages
from gftpd.runtime.formatting import escape_unprintable
from gftpd.runtime.log import log

_REQUEST_TIMEOUT_SECONDS = 10.0
_CANCEL_TIMEOUT_SECONDS = 5.0
_POLL_SECONDS = 0.02


class OperatorSocket:
    def __init__(
        self,
        tracker: TransferTracker,
        drain: DrainController,
        usage: UsageTracker,
        count_sessions: Callable[[], int],
    ) -> None:
        self.ports: list[int] = []
        self._usage = usage
        self._tracker, self._drain, self._count_sessions = tracker, drain, count_sessions

    def start_listening(self, state_dir: str) -> None:
        """Create the socket. The caller has locked `state_dir`, so an existing socket is stale."""
        path = messages.get_socket_path(os.open(state_dir, os.O_PATH))
        factory = Factory.forProtocol(lambda: _OperatorConnection(self))
        try:
            with suppress(FileNotFoundError):
                os.unlink(path)
            reactor.listenUNIX(path, factory, mode=0o600)
        except (OSError, CannotListenError) as error:
            cause = error.socketError if isinstance(error, CannotListenError) else error
            raise ConfigError(f"state_dir: cannot create {messages.SOCKET_NAME}: {cause.strerror}") from None

    async def handle_request(self, request: messages.OperatorRequest) -> messages.OperatorResponse:
        drain = self._drain
        match request:
            case messages.CancelTransfers():
                return await self._cancel_transfers(request)
            case messages.StartDrain(delay):
                await drain.start_drain(delay)
            case messages.UndoDrain():
                await drain.undo_drain()
            case messages.StoreUsage():
                await self._usage.synchronize_totals()
        return messages.EndpointState(
            drain.is_draining,
            drain.is_listening,
            drain.is_drained,
            len(self._tracker.transfers),
            self._count_sessions(),
            self.ports,
        )

    async def _cancel_transfers(self, request: messages.CancelTransfers) -> messages.CancelResponse:
        """Cancel the selected transfers, and wait for their outcomes: one that is committing may succeed."""
        selected = self._select_transfers(request)
        if not request.is_dry_run:
            log("cancel", transfers=len(selected))
            for transfer in selected:
                transfer.cancel(Failure("the operator cancelled the transfer", errno.ECANCELED))
            deadline = reactor.seconds() + _CANCEL_TIMEOUT_SECONDS
            while not self._tracker.transfers.isdisjoint(selected) and reactor.seconds() < deadline:
                await sleep(_POLL_SECONDS)
        return messages.CancelResponse([self._describe_result(transfer) for transfer in selected])

    def _select_transfers(self, request: messages.CancelTransfers) -> list[Transfer]:
        ids = set(request.ids)
        path = None if request.path is None else normalize_path(request.path.decode(errors="surrogateescape"))

        def is_selected(transfer: Transfer) -> bool:
            info = transfer.info
            return (
                (not ids or transfer.id in ids)
                and request.user in (None, info.identity.user, info.identity.subject)
                and (path is None or info.path == path or is_below(info.path, path))
            )

        return sorted(filter(is_selected, self._tracker.transfers), key=lambda item: item.info.start_time)

    def _describe_result(self, transfer: Transfer) -> messages.CancelResult:
        if transfer not in self._tracker.transfers:
            state = "cancelled" if transfer.has_ended_with_error else "completed"
        else:
            state = "cancelling" if transfer.failure else "waiting" if transfer.is_waiting else "running"
        info = transfer.info
        path, user = map(escape_unprintable, (info.path, info.identity.user or info.identity.subject))
        return messages.CancelResult(transfer.id, info.verb, path, user, info.client_host, state)


class _OperatorConnection(LineOnlyReceiver):
    transport: Any
    delimiter = b"\n"
    MAX_LENGTH = 1 << 20

    def __init__(self, server: OperatorSocket) -> None:
        self._server = server

    def connectionMade(self) -> None:
        self._timer = reactor.callLater(_REQUEST_TIMEOUT_SECONDS, self.transport.loseConnection)

    def lineReceived(self, line: bytes) -> None:
        if self._timer.active():  # only the first line is a request
            self._timer.cancel()
            run_in_background(self._send_response(line))

    async def _send_response(self, line: bytes) -> None:
        try:
            response = await self._server.handle_request(
                msgspec.json.decode(line, type=messages.OperatorRequest)
            )
        except (msgspec.DecodeError, UnicodeError, RecursionError, ConfigError, OSError) as error:
            response = messages.RequestError(escape_unprintable(str(error)))
        self.transport.write(msgspec.json.encode(response) + b"\n")
        self.transport.loseConnection()
