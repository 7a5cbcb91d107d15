"""The control connection: line framing, RFC 2228 protection, and flow control in both directions."""

import binascii
import select
import socket
from collections.abc import Callable

from twisted.python.failure import Failure as TwistedFailure

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.gsi.context import SecurityContext
from gftpd.frontend.direct_write_protocol import DirectWriteProtocol
from gftpd.frontend.reactor_utils import AsyncCondition
from gftpd.wire.addresses import parse_ip
from gftpd.wire.control_codec import LineBuffer, Reply, is_end_of_reply, parse_command

MAX_LINE_BYTES_BEFORE_LOGIN = 64 << 10
MAX_LINE_BYTES = 1 << 20
"""The range list of a striped restart can be long."""
_SPACE = ord(" ")
_PROTECTION_VERBS = ("ENC", "MIC", "CONF")
_USUAL_VERBS = (b"ENC", b"MIC")
UNPROTECTED = "\0"
"""The verb that is passed to `on_commands` for a plain command on a protected connection."""


class ControlConnection(DirectWriteProtocol[bytes]):
    def __init__(self, forwarded_host: str | None = None) -> None:
        super().__init__()
        self.forwarded_host = forwarded_host
        """The client that a load balancer has named, if the connection comes from one."""
        self.on_commands: Callable[[list[tuple[str, str]]], None]
        """Receives the verb and the argument of each command that has arrived."""
        self.on_change: Callable[[], None]
        """Called when the connection has become writable, or has closed."""
        self.protection: SecurityContext | None = None
        self.max_line_bytes = MAX_LINE_BYTES_BEFORE_LOGIN
        self.is_open = True
        self.changed = AsyncCondition()
        self._lines = LineBuffer()

    def connectionMade(self) -> None:
        self._socket: socket.socket = self.transport.getHandle()
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_OOBINLINE, 1)  # ABOR comes as urgent data
        self.client_host = str(parse_ip(self.forwarded_host or self.transport.getPeer().host))
        self.local_host = str(parse_ip(self.transport.getHost().host))
        super().connectionMade()

    def connectionLost(self, reason: TwistedFailure | None = None) -> None:
        self.is_open = False
        self._notify_change()

    def receive_bytes(self, data: bytes) -> None:
        try:
            lines = self._lines.feed(data, self.max_line_bytes)
        except ValueError:
            self.close(Reply(500, f"Line too long: the limit is {self.max_line_bytes} bytes."))
        if not self.is_open:
            return
        if self.protection is None:
            self.on_commands(list(map(parse_command, lines)))
            return
        commands = []
        for line in lines:
            protection_verb, _, token = line.partition(b" ")
            if protection_verb not in _USUAL_VERBS and parse_command(line)[0] not in _PROTECTION_VERBS:
                commands.append((UNPROTECTED, ""))
                continue
            try:
                command = self.protection.unwrap(binascii.a2b_base64(token))
            except (AuthenticationError, ValueError):
                self.on_commands(commands)
                self.set_protection(None)  # its state can no longer be trusted
                self.close(Reply(535, "The command failed its security check."))
                return
            # One token is one command, so a line break in a name cannot inject another.
            commands.append(
                parse_command(command.removesuffix(b"\0").removesuffix(b"\n").removesuffix(b"\r"))
            )
        self.on_commands(commands)

    def set_protection(self, protection: SecurityContext | None) -> None:
        self.flush()  # earlier replies have the earlier protection
        self.protection = protection

    def serialize_items(self, items: list[bytes]) -> bytes:
        if not self.is_open:
            return b""
        if self.protection is None:
            return b"".join(items)
        try:
            tokens = self.protection.wrap_all(items)
        except AuthenticationError:
            self.transport.abortConnection()
            return b""
        # Clients accept one token for each reply, or one for each of its lines.
        lines: list[bytes] = []
        for reply, token in zip(items, tokens):  # noqa: B905 (the keyword costs as much as the loop)
            is_end = reply[3] == _SPACE != reply[0] or is_end_of_reply(reply)
            lines += b"632 " if is_end else b"632-", binascii.b2a_base64(token, newline=False), b"\r\n"
        return b"".join(lines)

    def close(self, final_reply: Reply | None = None) -> None:
        if self.is_open:
            if final_reply:
                self.write_soon(final_reply.encode())
            self.flush()
            self.is_open = False
            self.transport.unregisterProducer()
            self.transport.loseConnection()
            self._notify_change()

    def is_peer_closed(self) -> bool:
        """Return True if the client has disconnected, even if the reactor has not detected it yet."""
        if not self.is_open:
            return True
        poller = select.poll()
        poller.register(self._socket, select.POLLRDHUP)
        return bool(poller.poll(0))

    def resumeProducing(self) -> None:
        super().resumeProducing()
        self._notify_change()

    def _notify_change(self) -> None:
        self.changed.notify_all()
        self.on_change()
