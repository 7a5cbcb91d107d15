"""The calls that a node opens to the front end."""

import itertools
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from gftpd.dsi import Failure, Unavailable
from gftpd.ipc.messages import FrontEndResponse, NodeRequest, ToFrontEnd
from gftpd.runtime.job import POLL_SECONDS
from gftpd.state.lock_table import LockTable

SendMessage = Callable[[int, ToFrontEnd], None]


class PendingRequest:
    def __init__(self, call: int, name: str, inboxes: dict[int, SimpleQueue[FrontEndResponse]]) -> None:
        self.call, self.start_time = call, time.monotonic()
        self._name, self._inboxes = name, inboxes
        self._inbox = inboxes[call] = SimpleQueue()

    def wait_for_response(self, on_wait: Callable[[], None], timeout: float | None) -> FrontEndResponse:
        """Return the response, or raise its error. `timeout` counts from `start_time`."""
        try:
            while True:
                try:
                    response = self._inbox.get(timeout=POLL_SECONDS)
                except Empty:
                    on_wait()
                    if timeout is not None and time.monotonic() - self.start_time > timeout:
                        raise Unavailable(f"{self._name} timed out after {timeout:g} s") from None
                    continue
                if response.errno:
                    raise Failure(response.message, response.errno)
                return response
        finally:
            self.ignore_response()

    def ignore_response(self) -> None:
        self._inboxes.pop(self.call, None)


class FrontEndClient:
    """Sends requests to the front end and waits for their responses. It is thread-safe."""

    def __init__(self, send: SendMessage) -> None:
        self.send = send
        self.allocate_call = itertools.count(-1, -1).__next__
        self.interrupted_paths: set[str] = set()
        """The paths that may have an interrupted upload. The front end keeps it current."""
        self.full_outboxes: frozenset[str] = frozenset()
        """The paths of the exports that have reached `events.max_pending`."""
        self.lock_table: LockTable | None = None
        """None on a remote node, and in a cluster."""
        self._inboxes: dict[int, SimpleQueue[FrontEndResponse]] = {}

    def send_request(
        self, message: NodeRequest, on_wait: Callable[[], None], timeout: float | None = None, call: int = 0
    ) -> FrontEndResponse:
        """Send `message` and return its response, or raise the error in the response.

        `on_wait` is called periodically, and raises to end the wait. `call` is a number from
        `allocate_call`, for a caller that refers to the call later.
        """
        return self.start_request(message, call).wait_for_response(on_wait, timeout)

    def start_request(self, message: NodeRequest, call: int = 0) -> PendingRequest:
        """Send `message`. The caller must wait for the response, or abandon the request."""
        request = PendingRequest(call or self.allocate_call(), type(message).__name__, self._inboxes)
        self.send(request.call, message)
        return request

    def deliver_response(self, call: int, response: FrontEndResponse) -> None:
        if inbox := self._inboxes.get(call):
            inbox.put(response)
