"""A raw FTP client for protocol and fault tests. It shares no code with gftpd.

with RawFtpClient.login(endpoint, pki) as ftp:
    assert ftp.command(f"SIZE {endpoint.path('f')}").code == 213
    ftp.expect("MODE E", 200)
    data = ftp.connect_passive()
    ftp.send(f"STOR {endpoint.path('g')}")
    data.sendall(encode_block(b"hello", offset=0) + encode_last_block(eod_count=1))
    assert ftp.read_final_reply().code == 226
"""

import base64
import contextlib
import re
import socket
import ssl
from dataclasses import dataclass

from tests.support.delegation import sign_proxy_request
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS


@dataclass
class FtpReply:
    code: int
    lines: list[str]  # as sent, codes included

    @property
    def text(self):
        """The reply without its first code."""
        return "\n".join(self.lines)[4:]


class RawFtpClient:
    """One control connection. After `authenticate_gsi`, lines are wrapped and unwrapped transparently."""

    def __init__(self, port, host="127.0.0.1"):
        self.socket = socket.create_connection((host, port), timeout=DEFAULT_TIMEOUT_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.tls = None
        self.preliminary_replies = []  # the 1xx replies that the last `read_final_reply` skipped
        self._input = self.socket.makefile("rb")
        self._unwrapped = b""
        self._data_sockets = []
        self.greeting = self.read_reply()

    @classmethod
    def login(cls, server, pki, user="alice", **options):
        """Log in by GSI, then choose TYPE I and DCAU N. Options are those of `authenticate_gsi`."""
        ftp = cls(server.port)
        reply = ftp.authenticate_gsi(pki.proxy(user), pki.ca_dir, **options)
        assert reply.code == 235, reply
        ftp.log_in_as(":globus-mapping:")
        ftp.expect("DCAU N", 200)
        return ftp

    @classmethod
    def login_anonymously(cls, server):
        ftp = cls(server.port)
        ftp.log_in_as("anonymous")
        return ftp

    def log_in_as(self, user):
        self.expect(f"USER {user}", 331, 230)
        self.expect("PASS dummy", 230)
        self.expect("TYPE I", 200)

    def authenticate_gsi(self, credential, ca_dir, *, delegate=False, version=ssl.TLSVersion.TLSv1_3):
        """Run AUTH and ADAT with a PEM file of certificate, key and chain. Return the last reply."""
        context = ssl.create_default_context(capath=ca_dir)
        context.minimum_version = context.maximum_version = version
        context.load_cert_chain(credential)
        self._from_server, self._to_server = ssl.MemoryBIO(), ssl.MemoryBIO()
        tls = context.wrap_bio(self._from_server, self._to_server, server_hostname="localhost")
        self.expect("AUTH GSSAPI", 334)
        while not _advance_handshake(tls) or self._to_server.pending:
            if (reply := self._exchange_tokens()).code != 335:
                return reply
        _read_all(tls)  # under TLS 1.3, the server sends one zero byte as a placeholder
        tls.write(b"D" if delegate else b"0")
        reply = self._exchange_tokens()
        if delegate and reply.code == 335:
            tls.write(sign_proxy_request(_read_all(tls), credential))
            reply = self._exchange_tokens()
        if reply.code == 235:
            self.tls = tls
        return reply

    def _exchange_tokens(self):
        reply = self.command(b"ADAT " + base64.b64encode(self._to_server.read()))
        if reply.text.startswith("ADAT="):
            self._from_server.write(base64.b64decode(reply.text.removeprefix("ADAT=")))
        return reply

    def encode(self, line):
        """Return the wire bytes of a command. Commands must be sent in the order of encoding."""
        line = (line if isinstance(line, bytes) else line.encode(errors="surrogateescape")) + b"\r\n"
        if self.tls is None:
            return line
        self.tls.write(line)
        return b"ENC " + base64.b64encode(self._to_server.read()) + b"\r\n"

    def send(self, *lines):
        """Send commands in one write, without waiting for replies."""
        self.socket.sendall(b"".join(self.encode(line) for line in lines))

    def read_reply(self):
        """Read the next reply. Raises EOFError if the server has disconnected."""
        lines = [self._read_line()]
        while not re.match(r"\d{3} ", lines[-1]):
            lines.append(self._read_line())
        return FtpReply(int(lines[-1][:3]), lines)

    def _read_line(self):
        while b"\r\n" not in self._unwrapped:
            line = self._input.readline()
            if not line:
                raise EOFError("the server closed the control connection")
            if self.tls and re.match(rb"63[123][ -]", line):
                self._from_server.write(base64.b64decode(line[4:]))
                line = _read_all(self.tls)
            self._unwrapped += line
        line, self._unwrapped = self._unwrapped.split(b"\r\n", 1)
        return line.decode(errors="surrogateescape")

    def read_final_reply(self):
        """Read up to the next reply that is not 1xx."""
        self.preliminary_replies = []
        while (reply := self.read_reply()).code < 200:
            self.preliminary_replies.append(reply)
        return reply

    def command(self, line):
        """Send a command and return its final reply."""
        self.send(line)
        return self.read_final_reply()

    def expect(self, line, *codes):
        reply = self.command(line)
        assert reply.code in codes, f"{line!r} got {reply}"
        return reply

    def request_passive_address(self):
        """Send PASV and return (host, port)."""
        return parse_addresses(self.expect("PASV", 227))[0]

    def connect(self, address):
        """Open a data connection that is closed along with this client."""
        return self._register_socket(socket.create_connection(address))

    def connect_passive(self):
        """Send PASV and return a data connection to that address."""
        return self.connect(self.request_passive_address())

    def listen_active(self):
        """Send PORT and return the listening socket, for `accept_connection`."""
        listener = self._register_socket(socket.create_server(("127.0.0.1", 0)))
        self.expect(f"PORT {format_host_port(listener.getsockname())}", 200)
        return listener

    def accept_connection(self, listener):
        return self._register_socket(listener.accept()[0])

    def _register_socket(self, data_socket):
        data_socket.settimeout(DEFAULT_TIMEOUT_SECONDS)
        self._data_sockets.append(data_socket)
        return data_socket

    def download(self, line):
        """Run RETR, ERET or a listing in stream mode, and return the bytes. It must succeed."""
        with self.connect_passive() as data:
            self.send(line)
            assert (reply := self.read_reply()).code < 200, reply
            content = read_to_end(data)
        assert (reply := self.read_final_reply()).code == 226, reply
        return content

    def upload(self, line, content):
        """Run STOR, APPE or ESTO in stream mode, and return the final reply, even an error."""
        with self.connect_passive() as data:
            self.send(line)
            if (reply := self.read_reply()).code >= 200:
                return reply
            with contextlib.suppress(ConnectionError):  # the reply gives the cause
                data.sendall(content)
        return self.read_final_reply()

    def close(self):
        for resource in (self._input, self.socket, *self._data_sockets):
            resource.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def parse_addresses(reply):
    """Return every h,h,h,h,p,p in a reply to PASV or SPAS, as (host, port)."""
    matches = re.findall(r"(\d+,\d+,\d+,\d+),(\d+),(\d+)", reply.text)
    return [(host.replace(",", "."), int(high) * 256 + int(low)) for host, high, low in matches]


def format_host_port(address):
    """Format `address` as the argument of PORT or SPOR."""
    host, port = address
    return f"{host.replace('.', ',')},{port // 256},{port % 256}"


def read_to_end(data_socket):
    return b"".join(iter(lambda: data_socket.recv(1 << 20), b""))


def _advance_handshake(tls):
    try:
        tls.do_handshake()
    except ssl.SSLWantReadError:
        return False
    return True


def _read_all(tls):
    plaintext = b""
    with contextlib.suppress(ssl.SSLWantReadError):
        while record := tls.read(1 << 16):
            plaintext += record
    return plaintext
