import itertools
import socket
import threading
from types import SimpleNamespace

import pytest

from gftpd.config.events import EventsSection
from gftpd.frontend.events import webhook
from gftpd.frontend.events.file_event import DeliveryResult, EventMessage


def test_slow_webhook_returns_partial_batch_after_timeout(monkeypatch):
    destination = webhook.Webhook(EventsSection(webhook="http://127.0.0.1/unused", timeout=10))
    monkeypatch.setattr(destination, "_post_event", lambda _body: 200)
    monkeypatch.setattr(webhook, "time", SimpleNamespace(monotonic=itertools.count(step=4).__next__))

    result = destination.deliver_messages([EventMessage(b"", b"{}")] * 500)
    assert result == DeliveryResult(3)


@pytest.mark.parametrize(
    ("response", "requests_per_connection", "expected_connection_count"),
    [
        (b"HTTP/1.1 204 No Content\r\n\r\n", 3, 1),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n", 3, 1),
        (b"HTTP/1.0 200 OK\r\n\r\nok", 1, 3),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok", 2, 2),  # it is closed without notice
    ],
)
def test_events_arrive_in_order_on_connections_that_are_reused_while_open(
    response, requests_per_connection, expected_connection_count
):
    requests = []

    def serve_connections():
        for _ in range(expected_connection_count):
            with listener.accept()[0] as connection:
                for _ in range(min(requests_per_connection, 3 - len(requests))):
                    requests.append(connection.recv(4096))
                    connection.sendall(response)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve_connections, daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a b?c=%2F"
        destination = webhook.Webhook(EventsSection(webhook=url))

        result = destination.deliver_messages([EventMessage(b"", body) for body in (b"1", b"2", b"3")])

    assert result == DeliveryResult(3)
    assert [request[-1:] for request in requests] == [b"1", b"2", b"3"]
    assert requests[0].startswith(b"POST /a%20b?c=%2F HTTP/1.1\r\n")
