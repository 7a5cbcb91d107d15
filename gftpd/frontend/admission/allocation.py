"""Allocates slots and rate limits. Both are pure functions of the current slot requests."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from gftpd.config.admission import AdmissionSection
from gftpd.config.exports import Export
from gftpd.dsi import Direction

MIN_BYTES_PER_SECOND = 128 << 10
"""The lowest rate limit. It lets each of 64 streams make progress before its peer times out."""


@dataclass(eq=False)
class SlotRequest:
    export: Export
    user: str
    direction: Direction
    has_slot: bool = False
    is_started: bool = False
    """True once it has had a slot. Without one, it is then suspended."""
    is_idle: bool = False
    """True if it has a slot, but uses little of its rate limit."""
    is_stalled: bool = False
    """True for a sender whose peer has stopped accepting data."""
    wait_seconds: float = 0.0


def allocate_slots(requests: Sequence[SlotRequest], settings: AdmissionSection) -> set[SlotRequest]:
    """Return those of `requests` that get a slot. They have one direction, and the oldest is first.

    A stalled sender comes last, since its receiver may be queued behind a copy that is queued here. A
    receiver never stalls, so both endpoints converge on the receiver's order and cannot deadlock.
    """
    max_priority = max((request.export.priority for request in requests), default=0)
    overdue = next(
        (
            request
            for request in requests
            if request.wait_seconds >= settings.overdue_after and not request.is_stalled
        ),
        None,
    )

    def get_sort_key(request: SlotRequest) -> tuple[bool, int, bool]:
        if request is overdue:  # it gets the next free slot, but takes none from an equal priority
            return request.is_stalled, -max_priority, not request.has_slot
        return request.is_stalled, -request.export.priority, not request.is_started

    selected: set[SlotRequest] = set()
    slot_counts: Counter[tuple[str, str]] = Counter()
    for request in sorted(requests, key=get_sort_key):
        limits = {
            ("endpoint", ""): settings.max_transfers,
            ("export", request.export.path): request.export.max_transfers,
            ("user", request.user): settings.max_transfers_per_user,
        }
        if all(limit is None or slot_counts[scope] < limit for scope, limit in limits.items()):
            selected.add(request)
            slot_counts.update(limits.keys())
    return selected


def allocate_rate_limits(
    requests: Sequence[SlotRequest], settings: AdmissionSection, top_priority: int | None, peak_rate: float
) -> dict[SlotRequest, float | None]:
    """Return the rate limit of each of `requests`, which have slots and one direction.

    Those with a priority below `top_priority` are throttled to a share of `admission.bytes_per_second`,
    or of `peak_rate` if that is not set.
    """
    rate_limits: dict[SlotRequest, float | None] = {}
    total_rate = settings.bytes_per_second
    unthrottled: list[SlotRequest] = []
    throttled: list[SlotRequest] = []
    for request in requests:
        is_throttled = top_priority is not None and request.export.priority < top_priority
        (throttled if is_throttled else unthrottled).append(request)
    throttled_rate = (
        settings.low_priority_share * (peak_rate if total_rate is None else total_rate) if throttled else 0.0
    )
    for group, budget in (
        (throttled, throttled_rate),
        (unthrottled, None if total_rate is None else total_rate - throttled_rate),
    ):
        active_count = sum(not request.is_idle for request in group)
        rate_limits |= dict.fromkeys(
            group, None if budget is None else max(budget / max(active_count, 1), MIN_BYTES_PER_SECOND)
        )
    return rate_limits
