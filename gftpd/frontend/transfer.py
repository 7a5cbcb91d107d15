"""The state of a GridFTP or HTTPS transfer that admission and the status page use."""

import secrets
import time
from functools import cached_property

from gftpd.config.exports import Export
from gftpd.dsi import Failure
from gftpd.frontend.nodes.connection import NodeCall
from gftpd.frontend.reactor_utils import AsyncCondition
from gftpd.ipc.messages import ProgressReport, SetRateLimit, TransferInfo

_RATE_TOLERANCE = 0.05
"""The smallest relative change of a rate limit that is sent. Each one resets the node's rate limiter."""


class Transfer:
    """A running transfer. Its defaults are class attributes, since one is created for every file."""

    bytes_transferred = 0
    has_ended_with_error = False
    is_waiting = False
    """True while it has no slot: it has not started, or it is suspended."""
    is_file_open = False
    expected_bytes: int | None = None
    peer_host: str | None = None
    """The host that has connected to a passive data channel."""
    rate_limit: float | None = None
    failure: Failure | None = None
    changed: AsyncCondition | None = None
    """Set by the admission controller, and notified when the transfer fails."""

    def __init__(self, info: TransferInfo, export: Export | None) -> None:
        self.info, self.export = info, export
        self.monotonic_start_time = time.monotonic()
        self.calls: list[NodeCall] = []
        """One for each stripe."""

    @cached_property
    def id(self) -> str:
        """The argument of `gftpd cancel`. It is random, so that it selects no transfer after a restart."""
        return secrets.token_hex(5)

    @property
    def queue_key(self) -> object:
        """A key that is equal for transfers that run sequentially."""
        return self

    def record_report_details(self, report: ProgressReport) -> None:
        self.is_file_open, self.expected_bytes = True, report.expected_bytes
        self.peer_host = self.peer_host or report.peer_host

    def raise_if_failed(self) -> None:
        if self.failure:
            raise self.failure

    def cancel(self, cause: Failure) -> None:
        """Fail the transfer, unless it already has a cause of failure."""
        if not self.failure:
            self.failure = cause
            for call in self.calls:
                call.cancel(cause)
            self.notify_change()

    def notify_change(self) -> None:
        if self.changed:
            self.changed.notify_all()

    def set_rate_limit(self, rate: float | None) -> None:
        """Limit all stripes together to `rate` bytes per second. 0 suspends the transfer."""
        current = self.rate_limit
        if rate != current and not (rate and current and abs(rate / current - 1) < _RATE_TOLERANCE):
            self.rate_limit = rate
            self.send_rate_limit()

    def send_rate_limit(self) -> None:
        for call in self.calls:
            call.send(SetRateLimit(self.rate_limit and self.rate_limit / len(self.calls)))
