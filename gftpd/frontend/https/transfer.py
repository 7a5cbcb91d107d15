"""An HTTPS transfer that a node has registered, because it needs admission or is long-running."""

from contextlib import suppress

from gftpd.dsi import Failure
from gftpd.frontend.context import EndpointContext
from gftpd.frontend.nodes.connection import NodeCall, NodeConnection, convert_call_error
from gftpd.frontend.reactor_utils import reactor, run_in_background
from gftpd.frontend.transfer import Transfer
from gftpd.ipc import messages


class HttpsTransfer(Transfer):
    def __init__(
        self,
        endpoint: EndpointContext,
        node: NodeConnection,
        call_number: int,
        request: messages.BeginTransfer,
    ) -> None:
        info = request.info
        location = endpoint.namespace.find_export_path(info.export_path) if info.export_path else None
        super().__init__(info, location.export if location else None)
        self._tracker = endpoint.tracker
        self.calls.append(NodeCall(node, call_number, self._handle_message))
        self._tracker.transfers.add(self)
        if request.needs_admission:
            run_in_background(self._wait_for_admission())

    async def _wait_for_admission(self) -> None:
        with suppress(Failure):  # the node has been told to cancel, or has ended the transfer itself
            await self._tracker.wait_for_admission(self)
            if self.rate_limit is None:  # the limit of a COPY's previous file may have arrived after its end
                self.send_rate_limit()
            self.calls[0].send(messages.FrontEndResponse())

    def _handle_message(self, message: messages.ToFrontEnd) -> None:
        match message:
            case messages.ProgressReport(byte_count):
                self.bytes_transferred = byte_count
                self.record_report_details(message)
            case messages.TransferEnded(outcome=None):
                self._tracker.remove_transfer(self)
            case messages.TransferEnded(outcome=outcome) | (messages.CallError() as outcome) if outcome:
                self.bytes_transferred = max(self.bytes_transferred, outcome.bytes_transferred)
                if isinstance(outcome, messages.CallError):
                    self.cancel(convert_call_error(outcome))
                delay = self._tracker.admission.get_reply_delay(self)
                reactor.callLater(delay, self._tracker.end_transfer, self, outcome)
