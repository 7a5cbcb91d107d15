"""The protocol interpreter: it runs a session's commands in order, and sends their replies."""

import errno
from collections import deque
from collections.abc import Awaitable
from functools import partial

from gftpd.dsi import Failure
from gftpd.frontend.context import EndpointContext
from gftpd.frontend.gridftp.commands.dispatch import CommandSpec, find_command_spec
from gftpd.frontend.gridftp.control import UNPROTECTED, ControlConnection
from gftpd.frontend.gridftp.reply_queue import ReplyQueue, ReplySlot
from gftpd.frontend.gridftp.session import CommandError, ControlSession, NodeQuery
from gftpd.frontend.gridftp.small_files import start_batch
from gftpd.frontend.nodes.connection import convert_call_error
from gftpd.frontend.reactor_utils import reactor, run_in_background
from gftpd.ipc.errors import describe_failure, to_failure
from gftpd.ipc.messages import CallError, CallResult, ToFrontEnd
from gftpd.wire.control_codec import Reply

_MAX_QUEUED_COMMANDS = 256
_MAX_QUEUED_BYTES = 2 << 20
_MAX_PIPELINED_COMMANDS = 64
_READ_ONLY_VERBS = frozenset(("SIZE", "MLST", "MDTM", "CKSM", "NOOP"))
"""Commands that clients send between transfers, and that do not invalidate a transfer template."""
_ABORTED = "\0\0"
_FIXED_REPLIES = {
    UNPROTECTED: Reply(533, "Commands must be protected after a secure login."),
    _ABORTED: Reply(426, "The operation was aborted."),
}


class ProtocolInterpreter:
    def __init__(self, endpoint: EndpointContext, connection: ControlConnection) -> None:
        self.connection = connection
        self._replies = ReplyQueue(connection.write_soon, self._start_queued_commands)
        self.session = ControlSession(endpoint, connection, self._replies)
        self._queue: deque[tuple[str, str]] = deque()
        self._is_starting_commands = self._is_paused = self._is_shutting_down = self._was_active = False
        self._connect_time = self._last_activity_time = reactor.seconds()

    def receive_commands(self, commands: list[tuple[str, str]]) -> None:
        for command in commands:
            if command[0] == "ABOR":
                self._start_queued_commands()
                self._abort_queued_commands()
                self.session.cancel_all(Failure("the client sent ABOR", errno.ECANCELED))
            self._queue.append(command)
        self._start_queued_commands()
        if self._queue:
            self._apply_flow_control()

    def handle_connection_change(self) -> None:
        if self.connection.is_open:
            self._start_queued_commands()
        else:
            self._queue.clear()
            self.session.close()

    def start_shutdown(self) -> None:
        """Start no further command, and close the connection once the running ones have ended."""
        self._is_shutting_down = True
        self._start_queued_commands()

    def check_timeouts(self) -> None:
        limits, now = self.session.endpoint.config.limits, reactor.seconds()
        if self.session.authenticated_client is None and now - self._connect_time > limits.login_timeout:
            self.connection.close(Reply(421, f"No login within {limits.login_timeout:g} s."))
        elif self._is_paused and self.connection.is_peer_closed():  # the reactor is not reading
            self.connection.close()
        elif self._was_active or (self._replies.slots and not self.connection.is_congested):
            self._last_activity_time, self._was_active = now, False
        elif now - self._last_activity_time > limits.idle_timeout:
            self.connection.close(Reply(421, f"Idle for {limits.idle_timeout:g} s."))

    def get_idle_seconds(self) -> float:
        """Return the time since `check_timeouts` last found a command running or started."""
        return 0.0 if self._replies.slots else float(reactor.seconds() - self._last_activity_time)

    def _abort_queued_commands(self) -> None:
        """Mark the commands after the last queued ABOR as aborted. That ABOR keeps its own reply."""
        aborted_count = 0
        while self._queue and self._queue[-1][0] != "ABOR":
            self._queue.pop()
            aborted_count += 1
        self._queue += [(_ABORTED, "")] * aborted_count

    def _start_queued_commands(self) -> None:
        """Start the queued commands that can run now."""
        if self._is_starting_commands or not (
            self._queue or self._is_paused or self._is_shutting_down or self.session.has_quit
        ):
            return
        self._is_starting_commands, connection = True, self.connection
        try:
            while (
                self._queue and connection.is_open and not (self._is_shutting_down or connection.is_congested)
            ):
                if not self._start_next_command():
                    break
        finally:
            self._is_starting_commands = False
        if (self._is_shutting_down or self.session.has_quit) and not self._replies.slots:
            self.connection.close(
                None if self.session.has_quit else Reply(421, "The server is shutting down.")
            )
        if self._is_paused:
            self._apply_flow_control()

    def _start_next_command(self) -> bool:
        """Start the first command of the queue. Return False if it has to wait for the running ones."""
        session, slots = self.session, self._replies.slots
        verb, argument = self._queue[0]
        spec, argument = find_command_spec(verb, argument)
        if slots:
            session.has_pipelined |= spec.can_pipeline
            if not (
                spec.can_pipeline and slots[-1].allows_pipelining and len(slots) < _MAX_PIPELINED_COMMANDS
            ):
                return False
        if session.has_quit:
            return False
        self._was_active = True
        if template := session.transfer_template:
            if verb == template.info.verb and start_batch(session, template, self._queue):
                return True
            if not (spec.can_pipeline or verb in _READ_ONLY_VERBS):
                session.transfer_template = None
        self._queue.popleft()
        self._run_handler(verb, spec, argument)
        return True

    def _run_handler(self, verb: str, spec: CommandSpec, argument: str) -> None:
        session = self.session
        try:
            if (session.authenticated_client is None and spec.precondition.needs_login) or (
                not argument and spec.precondition.needs_argument
            ):
                raise _describe_failed_precondition(session, spec)
            result = _FIXED_REPLIES.get(verb) or spec.handler(session, argument)
        except Exception as error:
            result = _to_reply(error)
        if result is None:
            return
        if isinstance(result, Reply):
            self._replies.append_reply(result.encode())
        elif isinstance(result, NodeQuery):
            slot = ReplySlot(self._replies)
            if handle := session.client.find_ready_handle():
                handle.start_call(result.query, partial(self._finish_query, result, slot))
            else:
                run_in_background(self._await_reply(self._run_query(result), slot))
        else:
            session.slot = ReplySlot(self._replies)
            run_in_background(self._await_reply(result, session.slot))

    def _finish_query(self, query: NodeQuery, slot: ReplySlot, message: ToFrontEnd) -> None:
        """Reply to `query` if `message` is its outcome, and not a progress report."""
        try:
            if isinstance(message, CallResult):
                reply = query.create_reply(message)
            elif isinstance(message, CallError):
                reply = _to_reply(convert_call_error(message))
            else:
                return
        except Exception as error:
            reply = _to_reply(error)
        if isinstance(reply, Reply):
            slot.send_final_replies(reply.encode())
        else:
            run_in_background(self._await_reply(reply, slot))

    async def _run_query(self, query: NodeQuery) -> Reply:
        reply = query.create_reply(await self.session.client.run_query(query.query))
        return reply if isinstance(reply, Reply) else await reply

    async def _await_reply(self, pending_reply: Awaitable[Reply], slot: ReplySlot) -> None:
        try:
            reply = await pending_reply
        except Exception as error:
            reply = _to_reply(error)
        if protection := self.session.take_new_protection():
            # These commands followed the last token unprotected, so a third party could have added them.
            self._queue = deque((UNPROTECTED, "") for _ in self._queue)
        slot.send_final_replies(reply.encode())
        if protection:
            self.connection.set_protection(protection)

    def _apply_flow_control(self) -> None:
        is_full = len(self._queue) > _MAX_QUEUED_COMMANDS or (
            sum([len(argument) for _, argument in self._queue]) > _MAX_QUEUED_BYTES
        )
        if is_full != self._is_paused and self.connection.is_open:
            self._is_paused = is_full
            if is_full:
                self.connection.transport.pauseProducing()
            else:
                self.connection.transport.resumeProducing()


def _describe_failed_precondition(session: ControlSession, spec: CommandSpec) -> CommandError:
    if session.authenticated_client is None and spec.precondition.needs_login:
        return CommandError(530, "Please log in first.")
    return CommandError(501, "This command needs an argument.")


def _to_reply(error: Exception) -> Reply:
    if isinstance(error, CommandError):
        return error.reply
    response = describe_failure(to_failure(error))
    return Reply(response.ftp, response.message)
