"""A scriptable HTTP server that plays the remote side of a third-party copy."""

import os
import re
import threading
import zlib
from contextlib import suppress
from http.client import HTTPMessage
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class RecordedRequest(NamedTuple):
    method: str
    target: str
    headers: HTTPMessage
    client_address: tuple


def make_adler32_header(content):
    return {"Digest": f"adler32={zlib.adler32(content):08x}"}


def make_etag_header(content):
    return {"ETag": f'"{zlib.crc32(content)}"'}


class RemoteServer(ThreadingHTTPServer):
    """Serves `content` at every path, on loopback, for a `with` block. It ignores all preconditions."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RemoteHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/f"
        self.content = os.urandom(300_000)
        self.make_headers = make_adler32_header
        """Returns the response headers for `content`."""
        self.transform_upload = bytes
        self.intercept = lambda request: None
        """May return a status and headers, to respond with no body."""
        self.interruptions = []
        """Each is called halfway through one GET, whose connection is then closed."""
        self.requests = []
        self.open_connections = set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def get_header_values(self, name, method="GET"):
        return [request.headers[name] for request in self.requests if request.method == method]


class _RemoteHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        self.server.open_connections.add(self)
        with suppress(ConnectionError):
            super().handle()
        self.server.open_connections.discard(self)

    def dispatch_request(self):
        remote = self.server
        remote.requests.append(RecordedRequest(self.command, self.path, self.headers, self.client_address))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if response := remote.intercept(RecordedRequest(self.command, self.path, self.headers, ())):
            self.send_head(*response)
        elif self.command == "PUT":
            remote.content = remote.transform_upload(body)
            self.send_head(201, make_etag_header(body))
        elif self.command == "DELETE":
            remote.content = None
            self.send_head(204, {})
        else:
            self.send_content()

    do_GET = do_HEAD = do_PUT = do_DELETE = do_MKCOL = dispatch_request

    def send_head(self, status, headers, length=0):
        self.send_response_only(status)
        for name, value in ({"Content-Length": length} | headers).items():
            self.send_header(name, value)
        self.end_headers()

    def send_content(self):
        remote, status = self.server, 200
        body, headers = remote.content, remote.make_headers(remote.content)
        if match := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            start, body, status = int(match[1]), body[int(match[1]) : int(match[2]) + 1], 206
            headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{len(remote.content)}"
        self.send_head(status, headers, len(body))
        if self.command == "GET" and remote.interruptions:
            self.wfile.write(body[: len(body) // 2])
            remote.interruptions.pop(0)()
            self.close_connection = True
        elif self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
