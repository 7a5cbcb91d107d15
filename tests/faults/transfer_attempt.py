"""One attempt at an upload or a third-party copy, run by a raw client through a `TcpFaultRelay`."""

import contextlib
import socket
import threading
from dataclasses import dataclass

from tests.faults.tcp_fault_relay import TcpFaultRelay
from tests.support.ftp_client import RawFtpClient, format_host_port, parse_addresses
from tests.support.mode_e_blocks import encode_block, encode_last_block
from tests.support.mode_e_upload import format_ranges, get_missing_ranges, parse_restart_markers
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS

BLOCK_SIZE = 40_000


@dataclass(frozen=True)
class TransferShape:
    third_party: bool
    mode: str  # "S", "E" or "striped"
    streams: int
    announces_size: bool


class TransferAttempt(contextlib.ExitStack):
    """Sends `content` except `restart_ranges`. A third-party copy sends the source's file `/f`."""

    def __init__(self, source, destination, name, content, shape, restart_ranges=(), pause_offset=None):
        super().__init__()
        self.reply, self.acknowledged_ranges = None, []
        self._content, self._shape, self._restart_ranges = content, shape, restart_ranges
        servers = [destination, source] if shape.third_party else [destination]
        self._controls = [self.enter_context(RawFtpClient.login(server, server.pki)) for server in servers]
        for ftp in self._controls:
            ftp.expect(f"MODE {'S' if shape.mode == 'S' else 'E'}", 200)
            if restart_ranges:
                ftp.expect(f"REST {format_ranges(restart_ranges)}", 350)
        receiver = self._controls[0]
        if shape.mode == "S":
            receiver.expect("TREV restart 1", 200)
        if shape.announces_size:
            receiver.expect(f"ALLO {len(content)}", 200)
        targets = parse_addresses(receiver.expect("SPAS" if shape.mode == "striped" else "PASV", 227, 229))
        self.relay = self.enter_context(TcpFaultRelay(targets, pause_offset))
        receiver.send(f"STOR {destination.path(name)}")
        self._threads = [threading.Thread(target=self._read_replies, daemon=True)]
        if shape.third_party:
            self._start_copy(self._controls[1])
        else:
            self._threads += self._create_sender_threads()
        for thread in self._threads:
            thread.start()

    def wait_for_reply(self, timeout=DEFAULT_TIMEOUT_SECONDS):
        """Wait up to `timeout` seconds for the destination's final reply or EOF, and then disconnect."""
        self._threads[0].join(timeout)
        self.disconnect_control()
        self._threads[0].join()

    def disconnect_control(self):
        for ftp in self._controls:
            with contextlib.suppress(OSError):
                ftp.socket.shutdown(socket.SHUT_RDWR)

    def disconnect_data(self):
        self.relay.disconnect_all()

    def _read_replies(self):
        with contextlib.suppress(EOFError, ConnectionError):
            while (reply := self._controls[0].read_reply()).code < 200:
                self.acknowledged_ranges += parse_restart_markers(reply.lines[0])
            self.reply = reply
        self.relay.paused.set()

    def _start_copy(self, sender):
        streams = self._shape.streams
        sender.expect(f"OPTS RETR Parallelism={streams},{streams},{streams};", 200)
        verb = "SPOR" if self._shape.mode == "striped" else "PORT"
        sender.expect(f"{verb} {' '.join(map(format_host_port, self.relay.addresses))}", 200)
        sender.send("RETR /f")

    def _create_sender_threads(self):
        missing = get_missing_ranges(self._restart_ranges, len(self._content))
        spans = [
            (offset, min(offset + BLOCK_SIZE, end))
            for start, end in missing
            for offset in range(start, end, BLOCK_SIZE)
        ]
        streams = [
            (address, stream) for address in self.relay.addresses for stream in range(self._shape.streams)
        ]
        return [
            threading.Thread(
                target=self._send_spans, args=(*stream, spans[index :: len(streams)]), daemon=True
            )
            for index, stream in enumerate(streams)
        ]

    def _send_spans(self, address, stream, spans):
        as_blocks = self._shape.mode != "S"
        with contextlib.suppress(OSError), socket.create_connection(address, DEFAULT_TIMEOUT_SECONDS) as data:
            for start, end in spans:
                data.sendall(
                    encode_block(self._content[start:end], start) if as_blocks else self._content[start:end]
                )
            if as_blocks:
                data.sendall(encode_last_block(None if stream else self._shape.streams))
