"""Event receivers: a webhook, and a Kafka broker that is read with kcat."""

import json
import re
import socket
import sys
import threading
from contextlib import suppress

from tests.support.processes import Process, allocate_port, require_program, run_program, wait_until

# No broker is packaged, but librdkafka's mock cluster speaks the wire protocol on a loopback port.
_BROKER_PROGRAM = """
import signal, confluent_kafka
host = confluent_kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
[broker] = host.list_topics(timeout=60).brokers.values()
print(f"{broker.host}:{broker.port}", flush=True)
signal.pause()
"""
_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)\r\n", re.IGNORECASE)


class WebhookServer:
    """Records the events that it accepts with status 200. The port is closed until `start`.

    It keeps connections alive and parses little, since it shares the processors with a benchmark.
    """

    def __init__(self):
        self.port = allocate_port()
        self.url = f"http://127.0.0.1:{self.port}/arrivals?token=s3cret"
        self.status = 200
        self.events, self.rejected_events = [], []
        self.last_request_head = None
        self.can_respond = threading.Event()
        self.can_respond.set()
        self._listener, self._connections = None, []

    def start(self):
        self._listener = socket.create_server(("127.0.0.1", self.port))
        threading.Thread(target=self._accept_connections, args=[self._listener], daemon=True).start()
        return self

    def stop(self):
        self.can_respond.set()
        if listener := self._listener:
            self._listener = None
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()
        while self._connections:
            with suppress(OSError):
                self._connections.pop().shutdown(socket.SHUT_RDWR)

    def _accept_connections(self, listener):
        with suppress(OSError):
            while True:
                connection, _ = listener.accept()
                self._connections.append(connection)
                threading.Thread(target=self._serve_connection, args=[connection], daemon=True).start()

    def _serve_connection(self, connection):
        unread = b""
        with connection, suppress(OSError):
            while data := connection.recv(65536):
                head, separator, body = (unread := unread + data).partition(b"\r\n\r\n")
                if separator and len(body) == int(_CONTENT_LENGTH.search(head + separator)[1]):
                    unread, status, self.last_request_head = b"", self.status, head + separator
                    if not self.can_respond.is_set():
                        self.can_respond.wait()
                    (self.events if status == 200 else self.rejected_events).append(json.loads(body.decode()))
                    connection.sendall(b"HTTP/1.1 %d Status\r\nContent-Length: 0\r\n\r\n" % status)

    def get_event_paths(self):
        return [event["payload"]["path"] for event in self.events]

    def wait_for_event(self, path):
        wait_until(lambda: path in self.get_event_paths(), f"an event for {path}")
        return self.events[self.get_event_paths().index(path)]


class KafkaBroker:
    def __init__(self, directory):
        self.process = Process([sys.executable, "-c", _BROKER_PROGRAM], directory / "broker.log")
        self.process.wait_until(lambda: self.process.read_output().endswith("\n"), "its address")
        self.address = self.process.read_output().split()[-1]

    def read(self, topic):
        kcat = [require_program("kcat", "kcat"), "-C", "-b", self.address, "-t", topic, "-e", "-q"]
        lines = run_program(*kcat, "-X", "fetch.wait.max.ms=10").stdout.splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]

    def write(self, topic, line):
        run_program(require_program("kcat", "kcat"), "-P", "-b", self.address, "-t", topic, input=f"{line}\n")
