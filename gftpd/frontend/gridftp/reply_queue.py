"""Keeps replies in the order of their commands, although pipelined transfers run concurrently."""

from collections import deque
from collections.abc import Callable, Sequence

from gftpd.frontend.reactor_utils import AsyncCondition


class ReplySlot:
    """The position of one unfinished command's replies."""

    allows_pipelining = False
    """True once the next transfer may start before this command ends."""
    is_finished = False
    pending_replies: tuple[bytes, ...] = ()
    """Replies to write once this slot is the first."""

    def __init__(self, queue: "ReplyQueue") -> None:
        self._queue = queue
        queue.slots.append(self)

    @property
    def is_first(self) -> bool:
        return self._queue.slots[0] is self

    def send_reply(self, reply: bytes) -> None:
        self.send_replies((reply,))

    def send_replies(self, replies: Sequence[bytes]) -> None:
        if self._queue.slots and self._queue.slots[0] is self:
            self._queue.write(*replies)
        elif not self.is_finished:
            self.pending_replies += tuple(replies)

    def send_final_replies(self, *replies: bytes) -> None:
        """Send the command's last `replies`, and then those of the finished commands behind it."""
        queue = self._queue
        self.pending_replies += replies
        self.is_finished = self.allows_pipelining = True
        slots = queue.slots
        if slots[0] is self:
            while slots:
                first = slots[0]
                if first.pending_replies:
                    queue.write(*first.pending_replies)
                    first.pending_replies = ()
                if not first.is_finished:
                    queue.advanced.notify_all()
                    break
                slots.popleft()
        queue.on_change()

    async def wait_until_first(self) -> None:
        await self._queue.advanced.wait_until(lambda: self.is_first)


class ReplyQueue:
    def __init__(self, write: Callable[..., None], on_change: Callable[[], None]) -> None:
        self.write, self.on_change = write, on_change
        self.slots: deque[ReplySlot] = deque()
        self.advanced = AsyncCondition()

    def append_reply(self, reply: bytes) -> None:
        """Send the only reply of a command that needs no slot, after the replies of all earlier commands."""
        if self.slots:
            slot = ReplySlot(self)
            slot.pending_replies = (reply,)
            slot.is_finished = slot.allows_pipelining = True
        else:
            self.write(reply)
