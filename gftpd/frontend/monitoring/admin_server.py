"""The `[admin]` port: four read-only documents over plain HTTP."""

from http import HTTPStatus

import msgspec
from twisted.internet.interfaces import IAddress
from twisted.web.http import HTTPChannel, HTTPFactory, Request

from gftpd.frontend.descriptor_limits import get_max_admin_connections
from gftpd.frontend.monitoring import metrics, status_html
from gftpd.frontend.monitoring.statistics import TransferStatistics
from gftpd.frontend.monitoring.status import Health
from gftpd.frontend.monitoring.status_collector import StatusCollector

_IDLE_TIMEOUT_SECONDS = 30
_TEXT_CONTENT_TYPE = "text/plain; charset=utf-8"


class AdminHttpFactory(HTTPFactory):
    noisy = False

    def __init__(self, collector: StatusCollector, statistics: TransferStatistics) -> None:
        super().__init__(timeout=_IDLE_TIMEOUT_SECONDS)
        self._collector, self._statistics = collector, statistics
        self.connection_count = 0

    def buildProtocol(self, addr: IAddress | None) -> "_AdminChannel | None":  # type: ignore[override]
        return _AdminChannel(self) if self.connection_count < get_max_admin_connections() else None

    def log(self, request: Request) -> None:
        """Override Twisted's access log, so that scrapes are not logged."""

    def build_response(self, path: bytes) -> tuple[HTTPStatus, str, bytes]:
        status = self._collector.get_status()
        match path:
            case b"/":
                return HTTPStatus.OK, "text/html; charset=utf-8", status_html.render_page(status)
            case b"/status.json":
                return HTTPStatus.OK, "application/json", msgspec.json.encode(status)
            case b"/metrics":
                return HTTPStatus.OK, metrics.CONTENT_TYPE, metrics.render_metrics(status, self._statistics)
            case b"/healthz":
                code = HTTPStatus.SERVICE_UNAVAILABLE if status.health is Health.DOWN else HTTPStatus.OK
                warnings = (f"warning: {warning}" for warning in status.warnings)
                return (
                    code,
                    _TEXT_CONTENT_TYPE,
                    "\n".join([status.health, *status.problems, *warnings, ""]).encode(),
                )
        return (
            HTTPStatus.NOT_FOUND,
            _TEXT_CONTENT_TYPE,
            b"The pages are /, /status.json, /metrics and /healthz.\n",
        )


class _AdminRequest(Request):
    def gotLength(self, length: int | None) -> None:
        super().gotLength(0)  # type: ignore[no-untyped-call]

    def handleContentChunk(self, data: bytes) -> None:
        """Discard the body. Twisted would spool one of any size to disk."""

    def process(self) -> None:
        if self.method in (b"GET", b"HEAD"):
            code, content_type, body = self.channel.factory.build_response(self.path)
        else:
            code, content_type, body = (
                HTTPStatus.METHOD_NOT_ALLOWED,
                _TEXT_CONTENT_TYPE,
                b"These pages are read-only.\n",
            )
        self.setResponseCode(code)
        headers = {
            "Allow": "GET, HEAD",
            "Cache-Control": "no-store",
            "Content-Length": str(len(body)),
            "Content-Security-Policy": status_html.CONTENT_SECURITY_POLICY,
            "Content-Type": content_type,
            "X-Content-Type-Options": "nosniff",
        }
        for name, value in headers.items():
            self.responseHeaders.addRawHeader(name, value)
        self.write(body)  # type: ignore[no-untyped-call]
        self.finish()  # type: ignore[no-untyped-call]


class _AdminChannel(HTTPChannel):
    requestFactory = _AdminRequest

    def __init__(self, factory: AdminHttpFactory) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.factory, self.timeOut = factory, _IDLE_TIMEOUT_SECONDS
        factory.connection_count += 1

    def connectionLost(self, reason: object = None) -> None:
        self.factory.connection_count -= 1
        super().connectionLost(reason)  # type: ignore[no-untyped-call]
