"""The `[admission]` table. Each limit applies separately to sending and to receiving."""

from typing import Annotated

from msgspec import Meta

from gftpd.config.field_types import Count, Seconds, Section


class AdmissionSection(Section, frozen=True):
    max_transfers: Count | None = None
    max_transfers_per_user: Count | None = None
    bytes_per_second: Count | None = None
    low_priority_share: Annotated[float, Meta(gt=0, lt=1)] = 0.1
    overdue_after: Seconds = 120
    queue_timeout: Seconds = 240
