"""Makes transfers wait for a slot, and throttles those of a lower priority.

A transfer starts only with a slot. If it loses the slot, its rate limit is 0 until it gets another.
"""

import time
from dataclasses import dataclass, field

from twisted.internet.task import LoopingCall

from gftpd.config.endpoint import Config
from gftpd.dsi import Direction, Unavailable
from gftpd.frontend.admission.allocation import (
    MIN_BYTES_PER_SECOND,
    SlotRequest,
    allocate_rate_limits,
    allocate_slots,
)
from gftpd.frontend.reactor_utils import AsyncCondition, reactor
from gftpd.frontend.transfer import Transfer

_TICK_SECONDS = 1.0
_IDLE_BYTES_PER_SECOND = 8 * MIN_BYTES_PER_SECOND
_PEAK_DECAY = 0.999
_BURST_SECONDS = 0.05
_PRIORITY_HOLD_SECONDS = 0.25
"""How long a priority stays active after a transfer, which covers the gaps between pipelined files."""


@dataclass(eq=False)
class _ChannelSlot(SlotRequest):
    """The slot of one channel. Its pipelined transfers share it, since they run one at a time."""

    transfers: list[Transfer] = field(default_factory=list)
    successor: Transfer | None = None
    """The next transfer of the channel, if it needs a new slot because other requests are waiting."""
    rate_limit: float | None = None
    reply_time: float = 0.0
    ended_bytes: int = 0
    bytes_at_tick: int = 0
    had_slot_all_tick: bool = False
    stalled_seconds: float = 0.0
    queue_time: float = field(default_factory=time.monotonic)
    """When it began to wait for a slot."""


class AdmissionController:
    def __init__(self, config: Config) -> None:
        self._slots: dict[object, _ChannelSlot] = {}
        self._is_contended = self._is_allocation_scheduled = False
        self._peak_rate = 0.0
        self._priority_expiry_times: dict[int, float] = {}
        self._timer = LoopingCall(self._run_tick)
        self.apply_config(config)

    def apply_config(self, config: Config) -> None:
        settings, exports = config.admission, {export.path: export for export in config.exports}
        self._settings = settings
        self.peer_wait_seconds = config.limits.connect_timeout / 3
        """How long a transfer may keep its peer waiting for a connection, or block a slot as a sender."""
        self.is_needed = bool(
            settings.max_transfers
            or settings.max_transfers_per_user
            or settings.bytes_per_second
            or any(export.max_transfers for export in config.exports)
            or len({export.priority for export in config.exports}) > 1
        )
        for slot in self._slots.values():
            slot.export = exports.get(slot.export.path, slot.export)
        self._update_allocation()

    async def acquire_slot(self, transfer: Transfer) -> None:
        """Return once `transfer` has a slot or has failed, as it does after `admission.queue_timeout`."""
        export, queue_key = transfer.export, transfer.queue_key
        if not (self.is_needed and export):
            return
        transfer.changed = AsyncCondition()
        if slot := self._slots.get(queue_key):
            can_share_slot = (slot.export.path, slot.direction) == (export.path, transfer.info.direction)
            if can_share_slot and slot.has_slot and not self._is_contended:
                slot.transfers.append(transfer)
                transfer.set_rate_limit(slot.rate_limit)
                return
            transfer.is_waiting = True
            slot.successor = transfer
            await transfer.changed.wait_until(lambda: transfer.failure or queue_key not in self._slots)
            transfer.raise_if_failed()
        identity = transfer.info.identity
        user = identity.user or identity.subject  # VO members and token bearers may have no account
        self._slots[queue_key] = slot = _ChannelSlot(
            export, user, transfer.info.direction, transfers=[transfer]
        )
        transfer.is_waiting = True
        if not self._timer.running:
            self._timer.start(_TICK_SECONDS, now=False)
        self._schedule_allocation()
        await transfer.changed.wait_until(lambda: transfer.failure or slot.has_slot)

    def get_reply_delay(self, transfer: Transfer) -> float:
        """Count the bytes of the ended `transfer` against its rate limit, and return its reply's delay.

        A node lets each transfer burst, so a sequence of small files would otherwise have no rate limit.
        """
        slot = self._slots.get(transfer.queue_key)
        if not (transfer.rate_limit and slot):
            return 0.0
        cost = min(transfer.bytes_transferred / transfer.rate_limit, _BURST_SECONDS)
        slot.reply_time = max(slot.reply_time, transfer.monotonic_start_time) + cost
        return max(slot.reply_time - time.monotonic(), 0.0)

    def release_slot(self, transfer: Transfer) -> None:
        slot = self._slots.get(transfer.queue_key)
        if not (slot and transfer in slot.transfers):
            return
        slot.transfers.remove(transfer)
        slot.ended_bytes += transfer.bytes_transferred
        if not slot.transfers:
            del self._slots[transfer.queue_key]
            if transfer.bytes_transferred and self._slots:
                self._priority_expiry_times[slot.export.priority] = reactor.seconds() + _PRIORITY_HOLD_SECONDS
            self._schedule_allocation()
            if slot.successor:
                slot.successor.notify_change()

    def _schedule_allocation(self) -> None:
        if not self._is_allocation_scheduled:
            self._is_allocation_scheduled = True
            reactor.callLater(0, self._update_allocation)

    def _update_allocation(self) -> None:
        self._is_allocation_scheduled = False
        slots = list(self._slots.values())
        selected: set[SlotRequest] = set()
        for direction in Direction:
            selected |= allocate_slots(
                [slot for slot in slots if slot.direction is direction], self._settings
            )
        for slot in slots:
            slot.has_slot = slot in selected
            slot.is_started |= slot.has_slot
            if not slot.has_slot:
                slot.is_idle = slot.had_slot_all_tick = False
        self._is_contended = len(selected) < len(slots)
        now = reactor.seconds()
        priorities = [slot.export.priority for slot in selected if not slot.is_idle]
        priorities += (
            priority for priority, expiry_time in self._priority_expiry_times.items() if expiry_time > now
        )
        rate_limits: dict[SlotRequest, float | None] = {}
        for direction in Direction:
            running = [slot for slot in selected if slot.direction is direction]
            rate_limits |= allocate_rate_limits(
                running, self._settings, max(priorities, default=None), self._peak_rate
            )
        for slot in slots:
            slot.rate_limit = rate_limits.get(slot, 0.0 if slot.is_started else None)
            for transfer in slot.transfers[:]:
                transfer.set_rate_limit(slot.rate_limit)
                if transfer.is_waiting == slot.has_slot:
                    transfer.is_waiting = not slot.has_slot
                    transfer.notify_change()

    def _run_tick(self) -> None:
        self._measure_rates()
        self._update_allocation()
        self._reject_expired_requests()
        if not self._slots:
            self._timer.stop()

    def _measure_rates(self) -> None:
        total_rate = 0.0
        for slot in self._slots.values():
            byte_count = slot.ended_bytes + sum(transfer.bytes_transferred for transfer in slot.transfers)
            rate, slot.bytes_at_tick = (byte_count - slot.bytes_at_tick) / _TICK_SECONDS, byte_count
            total_rate += rate
            # Before the file is open, the storage causes any delay, so the slot does not count as idle.
            if slot.had_slot_all_tick and (byte_count or slot.transfers[0].is_file_open):
                slot.is_idle = rate < min(_IDLE_BYTES_PER_SECOND, (slot.rate_limit or float("inf")) / 2)
                slot.stalled_seconds += _TICK_SECONDS * (slot.direction is Direction.SEND)
                slot.is_stalled |= slot.stalled_seconds >= self.peer_wait_seconds
            if rate:  # a suspended sender finishes its current block once its peer reads again
                slot.is_stalled, slot.stalled_seconds = False, 0.0
            slot.had_slot_all_tick = slot.has_slot
            slot.wait_seconds += 0 if slot.has_slot else _TICK_SECONDS
        is_throttling = len({slot.export.priority for slot in self._slots.values()}) > 1
        self._peak_rate = max(total_rate, self._peak_rate * (1 if is_throttling else _PEAK_DECAY))

    def _reject_expired_requests(self) -> None:
        now, timeout = time.monotonic(), self._settings.queue_timeout
        for slot in list(self._slots.values()):
            if slot.has_slot or slot.is_stalled:  # a stalled sender is bound by its peer's timeout
                slot.queue_time = now
            elif now - slot.queue_time >= timeout:
                message = (
                    f"no transfer slot was free for {timeout:g} s (admission.queue_timeout); retry later"
                )
                for transfer in slot.transfers[:]:
                    transfer.cancel(Unavailable(message))
