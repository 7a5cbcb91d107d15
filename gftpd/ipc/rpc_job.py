"""A job that the node's job monitor watches, and that reports to the front end."""

from collections.abc import Callable
from queue import Empty, SimpleQueue

from gftpd.dsi import Failure
from gftpd.ipc.errors import get_errno
from gftpd.ipc.frontend_client import SendMessage
from gftpd.ipc.messages import (
    CallControl,
    CallError,
    Cancel,
    ContinueCall,
    Report,
    SetRateLimit,
    StripeCheckpoint,
    StripesEnded,
    TransferStarted,
)
from gftpd.runtime.job import POLL_SECONDS, Job
from gftpd.wire.extents import Extent


class RpcJob(Job):
    """The job of one call. Its defaults are class attributes, since one is created for every request."""

    unsent_start: TransferStarted | None = None
    """Sent only once the job has to wait, which saves a small file one message."""
    on_tick: Callable[[], None] | None = None
    """Called several times a second. It must not block."""
    on_abandon: Callable[["RpcJob"], None] | None = None
    """Called if the job's thread is blocked in a plugin. It reports the failure, and must not block."""
    on_stripe_checkpoint: Callable[[tuple[Extent, ...]], None] | None = None
    inbox: SimpleQueue[ContinueCall | StripesEnded] | None = None
    _is_continue_pending = False
    # The job monitor's state
    checked_activity_count = -1
    last_activity_time = 0.0
    reported_bytes = 0
    reported_expected_bytes: int | None = None
    reported_time = 0.0

    def __init__(self, call: int, send: SendMessage | None) -> None:
        """Create the job of `call`. If `send` is None, its reports are dropped."""
        Job.__init__(self)
        self.call, self.send = call, send

    def send_report(self, message: Report) -> None:
        if send := self.send:
            self.notify_before_wait()
            send(self.call, message)

    def notify_before_wait(self) -> None:
        started, self.unsent_start = self.unsent_start, None
        if started and (send := self.send):
            send(self.call, started)

    def report_and_wait(self, message: Report) -> None:
        self.report_with_flow_control(message)
        self.wait_for_continue()

    def report_with_flow_control(self, message: Report) -> None:
        """Send `message`, once the front end has answered the previous one with `ContinueCall`."""
        self.wait_for_continue()
        self._is_continue_pending, self.inbox = True, SimpleQueue()
        self.send_report(message)

    def wait_for_continue(self) -> None:
        """Wait for a pending `ContinueCall`. If the front end exits, the node fails every job."""
        while self._is_continue_pending and self.inbox:
            self.record_activity_or_raise()
            try:
                self.inbox.get(timeout=POLL_SECONDS)
            except Empty:
                continue
            self._is_continue_pending = False

    def apply_control(self, message: CallControl) -> None:
        match message:
            case Cancel(code, text):
                self.record_failure(Failure(text, code))
            case SetRateLimit(rate):
                self.bytes_per_second = rate
            case StripeCheckpoint(extents):
                if self.on_stripe_checkpoint:
                    self.on_stripe_checkpoint(extents)
            case _:
                if self.inbox:
                    self.inbox.put(message)

    def clear_failure(self) -> None:
        """Clear `failure`, so that the job can clean up after a failed transfer."""
        self.failure = self.cancellation = None

    def describe_error(self, error: BaseException, is_session_lost: bool = False) -> CallError:
        """Fail the job with `error`, and return the outcome that names its first cause."""
        failure = self.record_failure(error)
        return CallError(get_errno(failure), str(failure), self.bytes_transferred, is_session_lost)
