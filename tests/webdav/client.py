"""A WebDAV client on `http.client`, which sends each path exactly as it is given."""

import http.client
import json
import socket
import ssl
from typing import NamedTuple

from tests.support.processes import DEFAULT_TIMEOUT_SECONDS


class DavResponse(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def copy_result(self):
        """The last line of the response to a third-party copy."""
        assert self.status == 202, self.body
        return self.body.decode().splitlines()[-1]


class Dav:
    """Call it to send a request. Paths are relative to `server.root`; in header names, _ stands for -."""

    def __init__(self, server, user="alice", *, token=None, proxy=None, port=None):
        self.server, self.port = server, port or server.https_port
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.tls.load_verify_locations(server.pki.ca_cert)
        if proxy or (user and not token):
            self.tls.load_cert_chain(proxy or server.pki.proxy(user))
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.connection = http.client.HTTPSConnection(
            "127.0.0.1", self.port, timeout=DEFAULT_TIMEOUT_SECONDS, context=self.tls
        )

    def start_request(self, method, path="", body=None, **headers):
        """Send a request, and return its response with the body unread."""
        fields = self._headers | {name.replace("_", "-"): str(value) for name, value in headers.items()}
        self.connection.request(method, self.server.path(path), body, fields)
        return self.connection.getresponse()

    def __call__(self, method, path="", body=None, **headers):
        response = self.start_request(method, path, body, **headers)
        return DavResponse(response.status, response.headers, response.read())

    def request_macaroon(self, path, activities):
        body = json.dumps({"caveats": [f"activity:{activities}"], "validity": "PT30M"})
        response = self("POST", path, body, Content_Type="application/macaroon-request")
        return json.loads(response.body)["macaroon"]

    def send_raw(self, data):
        """Open a new connection, send `data` on it, and return its socket."""
        tcp_socket = socket.create_connection(("127.0.0.1", self.port), DEFAULT_TIMEOUT_SECONDS)
        sock = self.tls.wrap_socket(tcp_socket, server_hostname="127.0.0.1")
        sock.sendall(data.encode() if isinstance(data, str) else data)
        return sock


def read_status(sock):
    return int(sock.recv(65536).split()[1])
