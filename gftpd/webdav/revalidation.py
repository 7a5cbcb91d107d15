"""Aborts the running HTTPS requests whose credential has expired, or is revoked or unmapped."""

import threading
import time
from collections.abc import Callable

from gftpd.auth.revalidation import REVALIDATION_INTERVAL_SECONDS, Revalidator, find_invalid_authorizations
from gftpd.auth.tokens.scopes import Authorization
from gftpd.runtime.log import log_bug

AbortRequest = Callable[[Authorization, str], None]
"""Called on the monitor's thread, with the invalid authorization and the reason."""


class RequestRevalidator:
    """Revalidates a node's running requests periodically, on its own thread."""

    def __init__(self, revalidate: Revalidator) -> None:
        self.running_requests: dict[AbortRequest, Authorization] = {}
        """Each connection adds an entry for the duration of a request."""
        self._revalidate = revalidate
        self._thread = threading.Thread(target=self._run_loop, name="revalidation", daemon=True)

    def start(self) -> None:
        """Start the thread, unless it is already running."""
        if not self._thread.is_alive():
            self._thread.start()

    def _run_loop(self) -> None:
        while True:
            time.sleep(REVALIDATION_INTERVAL_SECONDS)
            try:
                self._abort_invalid_requests()
            except Exception as error:
                log_bug(error)

    def _abort_invalid_requests(self) -> None:
        reasons = find_invalid_authorizations(self.running_requests.copy().values(), self._revalidate)
        if not reasons:
            return
        for abort_request, authorization in self.running_requests.copy().items():
            if reason := reasons.get(authorization):
                abort_request(authorization, reason)
