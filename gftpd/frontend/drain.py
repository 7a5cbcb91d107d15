"""Takes an endpoint out of service without failing a transfer, and returns it to service."""

from twisted.internet.base import DelayedCall
from twisted.internet.defer import DeferredLock

from gftpd.config.load import ConfigError
from gftpd.dsi import Failure
from gftpd.frontend.gridftp.server import GridFTPFactory
from gftpd.frontend.https.controller import HttpsController
from gftpd.frontend.reactor_utils import reactor, run_in_background
from gftpd.frontend.tcp_listener import TcpListener
from gftpd.frontend.transfer_tracker import TransferTracker
from gftpd.ipc.messages import HttpsMode
from gftpd.runtime.log import log


class DrainController:
    """A drain first fails the health check, and closes the ports only after a delay.

    During the delay a load balancer still sends clients. They are served, but without keep-alive.
    """

    def __init__(self, tracker: TransferTracker, gridftp: GridFTPFactory, https: HttpsController) -> None:
        self.is_draining = self.is_shutting_down = False
        self.is_listening = True
        self.gridftp_listener: TcpListener | None = None
        self._tracker, self._gridftp, self._https = tracker, gridftp, https
        self._close_timer: DelayedCall | None = None
        self._undo_error: str | None = None
        self._lock = DeferredLock()

    @property
    def is_drained(self) -> bool:
        """True if the ports are closed, and no client is connected."""
        return not (
            self.is_listening
            or self._tracker.transfers
            or self._gridftp.sessions
            or self._https.busy_node_count
        )

    @property
    def is_in_delay(self) -> bool:
        return bool(self._close_timer and self._close_timer.active())

    def list_outages(self) -> list[str]:
        """Return the reasons why a load balancer should send no client."""
        if self.is_shutting_down:
            return ["the server is shutting down"]
        if not self.is_draining:
            return []
        return ["the endpoint is draining; `gftpd drain --undo` ends that", *filter(None, [self._undo_error])]

    async def start_drain(self, delay: float) -> None:
        """Fail the health check now, and close the ports in `delay` seconds, or earlier if scheduled so."""
        async with self._lock:
            if not self.is_draining:
                self.is_draining = True
                if not self.is_shutting_down:
                    log("drain", state="started", transfers=len(self._tracker.transfers))
                self._close_timer = reactor.callLater(delay, lambda: run_in_background(self._close_ports()))
                await self._https.set_mode(HttpsMode.NO_KEEP_ALIVE)
            elif (timer := self._close_timer) and timer.active():
                timer.reset(max(min(delay, timer.getTime() - reactor.seconds()), 0))

    async def undo_drain(self) -> None:
        """Open the ports, and then pass the health check. Raise, and stay drained, if a port is in use."""
        async with self._lock:
            if self.is_shutting_down:
                raise Failure("the server is shutting down")
            if not self.is_draining:
                return
            if self._close_timer and self._close_timer.active():
                self._close_timer.cancel()
            self._close_timer = None
            try:
                if self.gridftp_listener:
                    self.gridftp_listener.open()
                await self._https.set_mode(HttpsMode.SERVING)
                if self.is_shutting_down:
                    raise Failure("the server is shutting down")
            except (ConfigError, Failure) as error:
                self._undo_error = str(error)
                log("drain", state="started", error=self._undo_error)
                await self._stop_listening()
                raise
            self.is_draining, self.is_listening, self._undo_error = False, True, None
            self._gridftp.closes_idle_sessions = False
            log("drain", state="undone")

    async def _close_ports(self) -> None:
        timer = self._close_timer
        async with self._lock:
            if timer is self._close_timer:  # not undone while waiting for the lock
                await self._stop_listening()

    async def _stop_listening(self) -> None:
        if self.gridftp_listener:
            await self.gridftp_listener.close()
        self._gridftp.closes_idle_sessions = True
        await self._https.set_mode(HttpsMode.NOT_LISTENING)
        self.is_listening = False
