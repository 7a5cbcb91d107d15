"""An HTTP relay in front of a real store, which records requests and injects faults."""

import contextlib
import http.client
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class RelayedRequest:
    method: str
    target: str
    headers: http.client.HTTPMessage
    body: bytes
    client_port: int


@dataclass
class RelayedResponse:
    status: int
    headers: dict | None = None
    body: bytes = b""
    truncate_at: int | None = None
    """Close the connection after this many bytes of the body."""


class HttpFaultRelay:
    """A context manager. `handler` maps a request to a `RelayedResponse`, or to None to disconnect."""

    def __init__(self, store_port):
        self._store_port = store_port
        self.requests = []
        self.handler = self.forward_request
        self._stopped = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _RelayHandler)
        self._server.fault_relay = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._server.shutdown()
        self._server.server_close()

    def forward_request(self, request):
        headers = {k: v for k, v in request.headers.items() if k not in ("Expect", "Transfer-Encoding")}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._store_port)) as store:
            store.request(request.method, request.target, request.body or None, headers)
            response = store.getresponse()
            headers = {k: v for k, v in response.getheaders() if k not in ("Connection", "Transfer-Encoding")}
            return RelayedResponse(response.status, headers, response.read())

    def stall_request(self, request):
        self._stopped.wait()

    def drop_response(self, request):
        self.forward_request(request)

    def inject_fault(self, predicate, fault, times=None):
        """Apply `fault`, a response or a handler, to the first `times` requests that match `predicate`."""
        previous_handler = self.handler
        self.injected_count = 0

        def handle_request(request):
            if self.injected_count == times or not predicate(request):
                return previous_handler(request)
            self.injected_count += 1
            return fault if isinstance(fault, RelayedResponse) else fault(request)

        self.handler = handle_request

    def pop_request_methods(self):
        """Return the methods of the requests since the last call."""
        requests, self.requests = self.requests, []
        return [request.method for request in requests]


class _RelayHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError, ValueError):  # the client disconnected mid-request
            super().handle()

    def relay_request(self):
        request = RelayedRequest(
            self.command, self.path, self.headers, self._read_body(), self.client_address[1]
        )
        self.server.fault_relay.requests.append(request)
        response = self.server.fault_relay.handler(request)
        self.close_connection = response is None or response.truncate_at is not None
        if response is not None:
            self.send_response_only(response.status)
            headers = {"Content-Length": len(response.body)} | (response.headers or {})
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(response.body[: response.truncate_at])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_OPTIONS = relay_request
    do_PROPFIND = do_PROPPATCH = do_MKCOL = do_MOVE = do_CONNECT = relay_request

    def _read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self._read_exactly(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self._read_exactly(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def _read_exactly(self, size):
        data = self.rfile.read(size)
        if len(data) < size:
            raise ConnectionAbortedError
        return data
