"""Delivers events to a webhook, one per POST request."""

import ssl
import string
import time
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import quote, urlsplit

from dsi_plugins.http_connection import HttpConnection, MalformedResponseError
from gftpd.config.events import EventsSection
from gftpd.frontend.events.file_event import DeliveryResult, EventMessage

_MAX_RESPONSE_BYTES = 64 << 10


class Webhook:
    """Sends its requests on one persistent connection."""

    def __init__(self, settings: EventsSection) -> None:
        assert settings.webhook
        url, self._timeout = urlsplit(settings.webhook), settings.timeout
        self._tls_context = ssl.create_default_context() if url.scheme == "https" else None
        self._address = url.hostname or "", url.port or (443 if self._tls_context else 80)
        self._target = quote((url.path or "/") + (url.query and f"?{url.query}"), string.punctuation)
        host = url.netloc if url.netloc.isascii() else url.netloc.encode("idna").decode()
        defaults = {"Host": host, "User-Agent": "gftpd", "Content-Type": "application/json"}
        configured_names = {name.title() for name in settings.headers}
        self._headers = {name: value for name, value in defaults.items() if name not in configured_names}
        self._headers |= settings.headers
        self._idle_connection: HttpConnection | None = None

    def deliver_messages(self, messages: Sequence[EventMessage]) -> DeliveryResult:
        deadline = time.monotonic() + self._timeout
        if self._idle_connection and not self._idle_connection.is_idle():
            self._idle_connection.close()
            self._idle_connection = None
        for index, message in enumerate(messages):
            try:
                status = self._post_event(message.body)
            except OSError as error:
                return DeliveryResult(index, f"webhook: {self._describe_error(error)}")
            if not 200 <= status < 300:
                return DeliveryResult(index, f"webhook: HTTP status {status}")
            if time.monotonic() > deadline:  # lets the outbox free space and apply a reload
                return DeliveryResult(index + 1)
        return DeliveryResult(len(messages))

    def _post_event(self, body: bytes) -> int:
        """Return the status of the response. If a reused connection was closed, repeat the request."""
        connection, self._idle_connection = self._idle_connection, None
        if connection:
            with suppress(ConnectionError, ssl.SSLEOFError):
                return self._send_request(connection, body)
        connection = HttpConnection(self._address, self._tls_context, self._timeout, lambda error: error)
        return self._send_request(connection, body)

    def _send_request(self, connection: HttpConnection, body: bytes) -> int:
        try:
            connection.send_request("POST", self._target, self._headers, body)
            response = connection.read_response("POST", "")
            if not response.is_connection_reusable:
                response.read(_MAX_RESPONSE_BYTES)
            if response.is_connection_reusable:
                self._idle_connection = connection
        finally:
            if not self._idle_connection:
                connection.close()
        return response.status

    def _describe_error(self, error: OSError) -> str:
        if isinstance(error, TimeoutError):
            return f"no response in {self._timeout:g} s"
        if isinstance(error, ssl.SSLError):
            return f"TLS failed: {getattr(error, 'verify_message', None) or error.reason}"
        if isinstance(error, MalformedResponseError):
            return "invalid HTTP response"
        return error.strerror or "the server closed the connection"
