"""Runs consecutive RETR or STOR commands as one call, for as long as their files prove to be small."""

import time
from collections import deque
from itertools import repeat

from msgspec.structs import replace

from gftpd.auth.namespace import is_normalized_path
from gftpd.frontend.gridftp.reply_queue import ReplySlot
from gftpd.frontend.gridftp.session import NO_PENDING_OPTIONS, ControlSession, TransferTemplate
from gftpd.frontend.gridftp.transfer import COMPLETE_REPLY, REUSING_REPLY, GridFTPTransfer
from gftpd.frontend.nodes.connection import convert_call_error
from gftpd.frontend.transfer import Transfer
from gftpd.ipc import messages
from gftpd.ipc.messages import CallError, CallResult, FilesTransferred

CommandQueue = deque[tuple[str, str]]

_MAX_BATCH_FILES = 6
"""Half of the 11 commands that globus-url-copy keeps in flight, so that both servers have work."""
_MAX_SKIPPED_TRANSFERS = 64


def start_batch(session: ControlSession, template: TransferTemplate, commands: CommandQueue) -> bool:
    """Start the leading `commands` that repeat the transfer of `template`. Return False if there are none."""
    verb, pending, slots = template.info.verb, session.pending_options, session.replies.slots
    if template.skip_count:
        template.skip_count -= 1
        return False
    # A client that pipelines ALLO or SCKS would get batches of one file, which cannot overlap.
    if pending is not NO_PENDING_OPTIONS and (
        pending.checksum or pending.restart_ranges or slots or len(commands) > 1
    ):
        return False
    if (
        template.stripes is not session.channels.stripes
        or template.namespace is not session.endpoint.namespace
    ):
        return False
    paths: list[str] = []
    while commands and len(paths) < _MAX_BATCH_FILES:
        next_verb, path = commands[0]
        if not (next_verb == verb and path.startswith(template.path_prefix) and is_normalized_path(path)):
            break
        paths.append(path)
        commands.popleft()
    if not paths:
        return False
    session.has_pipelined |= len(paths) > 1
    _SmallFileBatch(session, template, commands, paths)
    return True


class _SmallFileBatch(Transfer):
    """It appears as the transfer of its first unfinished file. No command starts until it has ended.

    The node transfers a prefix of the files, and the others return to the front of the command queue.
    """

    _has_completed_file = False
    _has_started_file = False
    """True if the first of `_paths` has had its preliminary reply."""

    def __init__(
        self, session: ControlSession, template: TransferTemplate, commands: CommandQueue, paths: list[str]
    ) -> None:
        Transfer.__init__(
            self, replace(template.info, path=paths[0], start_time=time.time()), template.export
        )
        self._session, self._template, self._commands, self._paths = session, template, commands, paths
        channel = template.channels[bool(session.replies.slots)]
        request: messages.SessionRequest
        if template.info.verb == "RETR":
            request = messages.SendSmallFiles(channel, paths)
        else:
            request = messages.ReceiveSmallFiles(channel, paths, session.pending_options.size)
        self._slot = ReplySlot(session.replies)
        session.transfers.add(self)
        session.endpoint.tracker.transfers.add(self)
        self.calls.append(template.stripes[0].handle.start_call(request, self._handle_message))

    def _handle_message(self, message: messages.ToFrontEnd) -> None:
        if type(message) is FilesTransferred:
            self._complete_files(message)
        elif type(message) is CallResult:
            self._finish_batch()
        elif type(message) is CallError:
            self.cancel(convert_call_error(message))
            self._finish_batch()
        elif type(message) is messages.TransferStarted:
            self._has_started_file = True
            self._slot.send_reply(REUSING_REPLY)

    def _complete_files(self, report: FilesTransferred) -> None:
        """Send the replies of the leading files, and log them."""
        if not (count := len(report.sizes)):
            return
        self._slot.send_replies(((REUSING_REPLY, COMPLETE_REPLY) * count)[self._has_started_file :])
        self._has_started_file, self._has_completed_file = False, True
        seconds = time.monotonic() - self.monotonic_start_time
        files = list(zip(self._paths, report.sizes, report.checksums or repeat(None), repeat(seconds)))
        del self._paths[:count]
        if self._paths:
            self.info = replace(self.info, path=self._paths[0])
        self._session.endpoint.tracker.postpone_small_files(self._template.info, files)

    def _finish_batch(self) -> None:
        session, template = self._session, self._template
        if self._has_completed_file:
            template.next_skip_count, session.pending_options = 1, NO_PENDING_OPTIONS
        else:
            template.skip_count = template.next_skip_count
            template.next_skip_count = min(2 * template.skip_count, _MAX_SKIPPED_TRANSFERS)
        session.transfers.discard(self)
        session.endpoint.tracker.transfers.discard(self)
        if self._paths and self.failure:
            self._fail_remaining_files()
        elif self._paths:
            self._commands.extendleft([(self.info.verb, path) for path in reversed(self._paths)])
        self._slot.send_final_replies()

    def _fail_remaining_files(self) -> None:
        assert self.failure
        session, self.has_ended_with_error = self._session, True
        session.pending_options = NO_PENDING_OPTIONS
        session.channels.close()
        # All take their reply slots before any ends, since its end can start the next queued command.
        transfers = [
            GridFTPTransfer(session, replace(self.info, path=path), self.export) for path in self._paths
        ]
        for transfer in transfers:
            transfer.reject_with_error(self.failure)
