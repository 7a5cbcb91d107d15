"""The control channel: sends commands, receives replies, and protects both (RFC 2228)."""

import binascii
import errno
import select
import socket
from collections import deque
from collections.abc import Callable, Iterable

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.gsi.context import SecurityContext
from gftpd.client.errors import ErrorWithHint, LoginError, wrap_parse_errors
from gftpd.client.location import ServerAddress
from gftpd.net.connection import Connection, ConnectionLostError
from gftpd.wire.addresses import Address, parse_ip
from gftpd.wire.control_codec import Reply, format_command
from gftpd.wire.reply_parser import ReplyAssembler, ReplyLineBuffer

CONNECT_TIMEOUT_SECONDS = 30
_PROTECTED_REPLY_CODES = ("631", "632", "633")


class ControlChannel:
    def __init__(self, server: ServerAddress, timeout: float, check_cancelled: Callable[[], None]) -> None:
        self.server = server
        self.connection = _connect(server, min(timeout, CONNECT_TIMEOUT_SECONDS), check_cancelled)
        self.connection.timeout = timeout
        self.protection: SecurityContext | None = None
        self._wire_lines, self._unwrapped_lines, self._assembler = (
            ReplyLineBuffer(),
            ReplyLineBuffer(),
            ReplyAssembler(),
        )
        self._replies: deque[Reply] = deque()
        with socket.fromfd(self.connection.fileno(), socket.AF_INET6, socket.SOCK_STREAM) as sock:
            self.local_host = str(parse_ip(sock.getsockname()[0]))
            # The connection is idle during a long download, and a NAT would drop its mapping.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)

    def send(self, commands: Iterable[str]) -> None:
        self.connection.send(b"".join(map(self._encode, commands)))

    def receive_reply(self) -> Reply:
        while not self._replies:
            if not self.connection.receive_more():
                raise ConnectionLostError(f"{self.server} closed the connection")
            with wrap_parse_errors(self.server):
                for line in self._wire_lines.feed(
                    bytes(self.connection.consume_unread(len(self.connection.unread)))
                ):
                    self._replies += filter(None, map(self._assembler.add_line, self._unwrap(line)))
        return self._replies.popleft()

    def is_idle(self) -> bool:
        """Return True if no input is pending.

        On an unused session, input means that the server is closing it.
        """
        return not (self._replies or self.connection.is_ready(select.POLLIN))

    def _encode(self, command: str) -> bytes:
        verb, _, argument = command.partition(" ")
        try:
            line = format_command(verb, argument)
        except ValueError as error:
            raise ErrorWithHint(f"{error}; rename it") from None
        return b"ENC " + encode_token(self.protection.wrap(line)) + b"\r\n" if self.protection else line

    def _unwrap(self, line: str) -> list[str]:
        if self.protection is None:
            return [line]
        if not line.startswith(_PROTECTED_REPLY_CODES):  # an unprotected reply may be forged
            raise ConnectionLostError(f"{self.server} sent an unprotected reply: {line[:200]}")
        try:
            text = self.protection.unwrap(binascii.a2b_base64(line[4:])).removesuffix(b"\0")
        except AuthenticationError as error:
            raise ConnectionLostError(
                f"a reply from {self.server} failed its security check: {error}"
            ) from None
        return self._unwrapped_lines.feed(text if text.endswith(b"\n") else text + b"\n") if text else []


def encode_token(token: bytes) -> bytes:
    return binascii.b2a_base64(token, newline=False)


def _connect(server: ServerAddress, timeout: float, check_cancelled: Callable[[], None]) -> Connection:
    try:
        address_infos = socket.getaddrinfo(server.host, server.port, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        cause = f"cannot find the host {server.host}: {error.strerror}; check its name"
        raise LoginError(cause, errno.EHOSTUNREACH) from None
    for *_, address in address_infos:
        try:
            return Connection.connect(Address(str(address[0]), server.port), timeout, check_cancelled)
        except OSError as error:
            check_cancelled()
            cause = str(error).rpartition(": ")[2]
    hint = "check the host and the port, and that the server is running"
    raise LoginError(f"cannot connect to {server}: {cause}; {hint}", errno.ECONNREFUSED)
