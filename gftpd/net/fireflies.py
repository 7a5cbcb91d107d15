"""SciTags fireflies: UDP datagrams that name the experiment and the activity of a TCP flow.

A flow lasts from a connection's first tagged transfer until it closes, or its tag or direction changes. So
many small files on one connection cause two fireflies.
"""

import math
import socket
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from gftpd import __version__
from gftpd.config.scitags import MAX_SCITAG, MIN_SCITAG, SciTagsSection
from gftpd.net.connection import Connection
from gftpd.runtime.log import log
from gftpd.runtime.thread_pool import spawn
from gftpd.wire.addresses import Address, parse_host_and_port

PEER_PORT = 10514
_RESOLVE_INTERVAL_SECONDS = 300.0
_ACTIVITY_BITS = 6


def parse_scitag(text: str) -> int | None:
    """Return the value of a SciTag header, or None if it is invalid, which must not fail a transfer."""
    is_number = text.isascii() and text.isdecimal() and len(text) < 10
    return int(text) if is_number and MIN_SCITAG <= int(text) <= MAX_SCITAG else None


class FireflySender:
    """Sends without blocking, and drops a firefly that cannot be sent. It is thread-safe."""

    def __init__(self, settings: SciTagsSection) -> None:
        self.settings = settings
        self._hostname = socket.gethostname()
        self._collector: Address | None = None
        self._resolve_time = math.inf
        if settings.collector:
            self._resolve_collector()

    def send_firefly(self, document: dict[str, object], peer_host: str) -> None:
        header = f"<134>1 {_format_current_time()} {self._hostname} gftpd - firefly-json - "  # RFC 5424
        datagram = header.encode() + msgspec.json.encode(document)
        peer = Address(peer_host, PEER_PORT) if self.settings.send_to_peer else None
        for address in filter(None, (peer, self._collector)):
            family = socket.AF_INET6 if address.is_ipv6 else socket.AF_INET
            with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as sock:
                sock.sendto(datagram, socket.MSG_DONTWAIT, address)
        if time.monotonic() > self._resolve_time:
            self._resolve_time = math.inf
            with suppress(RuntimeError):  # without a thread, the last address stays in use
                spawn(self._resolve_collector)

    def _resolve_collector(self) -> None:
        assert self.settings.collector
        host, port = parse_host_and_port(self.settings.collector)
        try:
            self._collector = Address(
                str(socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0][4][0]), port
            )
        except (OSError, UnicodeError) as error:
            log("network", error=f"scitags.collector: cannot resolve {host}: {error}")
        self._resolve_time = time.monotonic() + _RESOLVE_INTERVAL_SECONDS


class FlowLabel(NamedTuple):
    sender: FireflySender
    scitag: int
    is_outbound: bool
    """True if this host sends the file data."""


def mark_flow(connection: Connection, label: FlowLabel | None) -> None:
    """Start a flow with `label` on `connection`, after ending one with another label."""
    flow = connection.close_observer
    if isinstance(flow, _Flow):
        if flow.label == label:
            return
        connection.close_observer = None
        flow()
    if label:
        with suppress(OSError):
            connection.close_observer = _Flow(connection, label)


class _Flow:
    """Sends the start firefly when it is created, and the end firefly when it is called."""

    def __init__(self, connection: Connection, label: FlowLabel) -> None:
        self.label, self._connection = label, connection
        self._initial_counts = connection.get_byte_counts()
        local, peer = connection.get_local_address(), connection.peer
        source, destination = (local, peer) if label.is_outbound else (peer, local)
        self._start_time = _format_current_time()
        self._document: dict[str, object] = {
            "version": 1,
            "flow-id": {
                "afi": "ipv6" if peer.is_ipv6 else "ipv4",
                "src-ip": source.host,
                "dst-ip": destination.host,
                "protocol": "tcp",
                "src-port": source.port,
                "dst-port": destination.port,
            },
            "context": {
                "experiment-id": label.scitag >> _ACTIVITY_BITS,
                "activity-id": label.scitag & (1 << _ACTIVITY_BITS) - 1,
                "application": f"gftpd {__version__}",
            },
        }
        self._send_state({"state": "start", "current-time": self._start_time})

    def __call__(self) -> None:
        counts = self._initial_counts
        with suppress(OSError):
            counts = self._connection.get_byte_counts()
        sent, received = (
            count - initial for count, initial in zip(counts, self._initial_counts, strict=True)
        )
        if not self.label.is_outbound:  # the usage is that of the source
            sent, received = received, sent
        self._document["usage"] = {"sent": sent, "received": received}
        end_time = _format_current_time()
        self._send_state({"state": "end", "current-time": end_time, "end-time": end_time})

    def _send_state(self, lifecycle: dict[str, str]) -> None:
        self._document["flow-lifecycle"] = lifecycle | {"start-time": self._start_time}
        self.label.sender.send_firefly(self._document, self._connection.peer.host)


def _format_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")
