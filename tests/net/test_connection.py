"""A connection's TLS reads and writes, its limit on unsent bytes, and zero-copy sends."""

import os
import select
import socket
import threading
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest

from dsi_plugins.posix.plugin import Posix, PosixOptions
from gftpd.auth.x509.credentials import Credential
from gftpd.auth.x509.trust_store import TrustStore
from gftpd.net.connection import Connection, ConnectionLostError, StallTimeoutError
from gftpd.net.sending import send_blocks, send_stream
from gftpd.runtime.job import Job
from gftpd.runtime.thread_pool import submit
from gftpd.wire.addresses import Address
from gftpd.wire.mode_e import HEADER
from tests.support.files import write_random_file
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS


@pytest.fixture
def connection_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sender = Connection.connect(Address(*listener.getsockname()), DEFAULT_TIMEOUT_SECONDS)
        sock, peer = listener.accept()
    receiver = Connection(sock, Address(*peer), DEFAULT_TIMEOUT_SECONDS)
    yield sender, receiver
    sender.close_with_reset()
    receiver.close_with_reset()


@pytest.fixture
def tls_pair(connection_pair, pki):
    sender, receiver = connection_pair
    context = TrustStore(str(pki.ca_dir)).get_context(
        Credential.from_pem(pki.proxy().read_bytes()), any_purpose=True
    )
    handshake = submit(receiver.start_tls, context, True)
    sender.start_tls(context, False)
    handshake.result()
    return sender, receiver


def receive_to_end(connection, buffer_bytes):
    content, buffer = bytearray(), memoryview(bytearray(buffer_bytes))
    while count := connection.receive_into(buffer):
        content += buffer[:count]
    return content


def discard_input(connection, max_bytes=1 << 30):
    count = 0
    while count < max_bytes and connection.receive_more():
        count += len(connection.consume_unread(max_bytes))
    return count


@pytest.mark.parametrize("buffer_bytes", [1000, 16384, 100_001])
@pytest.mark.parametrize("has_close_alert", [True, False])
def test_tls_stream_arrives_whole_for_any_buffer_size(tls_pair, buffer_bytes, has_close_alert):
    (sender, receiver), content = tls_pair, os.urandom(700_001)
    receiving = submit(receive_to_end, receiver, buffer_bytes)

    for part in (content[:17], b"", bytearray(content[17:20_000]), memoryview(content)[20_000:]):
        sender.send(part)
    if not has_close_alert:
        sender.tls = None
    sender.close()

    assert receiving.result() == content
    assert not receiver.receive_more()


def test_tls_send_continues_after_socket_timeout(tls_pair):
    (sender, receiver), content, has_blocked = tls_pair, os.urandom(8 << 20), threading.Event()
    sender.check_cancelled = has_blocked.set
    receiving = submit(
        lambda: has_blocked.wait(DEFAULT_TIMEOUT_SECONDS) and receive_to_end(receiver, 1 << 20)
    )

    sender.send(content)
    sender.close()

    assert receiving.result() == content


def test_invalid_tls_record_after_valid_data_raises_connection_lost(tls_pair):
    sender, receiver = tls_pair
    sender.send(b"valid")
    os.write(sender.fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))

    with pytest.raises(ConnectionLostError, match="TLS failed"):
        receive_to_end(receiver, 1000)


def test_tls_receive_from_silent_peer_raises_stall_timeout(tls_pair):
    _, receiver = tls_pair
    receiver.timeout = 0.1

    with pytest.raises(StallTimeoutError):
        receiver.receive_into(memoryview(bytearray(1000)))


def test_corked_socket_remains_writable(connection_pair):
    sender, receiver = connection_pair
    reading = submit(discard_input, receiver, 8 << 20)
    sender.send(bytes(8 << 20))  # segments grow with the peer's window
    reading.result()
    with socket.socket(fileno=os.dup(sender.fileno())) as sock:
        sender.set_cork(True)
        sender.send(bytes(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) - 1))
    assert sender.is_ready(select.POLLOUT)


def test_close_sends_tls_alert_when_socket_is_full(tls_pair):
    sender, receiver = tls_pair
    receiver.tls, sent = None, 0
    with socket.socket(fileno=os.dup(sender.fileno())) as sock, suppress(BlockingIOError):
        while True:
            sent += sock.send(bytes(16384))
    sender.close()
    assert discard_input(receiver) > sent


@pytest.mark.parametrize(
    ("is_local", "local_rtt_seconds", "is_deep"), [(True, 60, False), (True, 0, True), (False, 60, True)]
)
def test_send_queue_is_short_only_for_local_file_and_low_rtt(
    connection_pair, tmp_path, monkeypatch, is_local, local_rtt_seconds, is_deep
):
    sender, receiver = connection_pair
    monkeypatch.setattr("gftpd.net.connection._LOCAL_RTT_SECONDS", local_rtt_seconds)
    (tmp_path / "f").write_bytes(b"data")
    sender.set_queue_depth(not is_deep)  # as the file before may have left it
    with closing(Posix(PosixOptions(str(tmp_path))).send("/f")) as file:
        source = (
            file
            if is_local
            else SimpleNamespace(fileno=None, piece_size=4, read_ahead=0, read=file.read, verify=file.verify)
        )
        send_stream(sender, source, [(0, 4)], Job())
    assert discard_input(receiver, 4) == 4
    sender.set_cork(True)  # as TLS does, which must not undo it
    with socket.socket(fileno=os.dup(sender.fileno())) as sock:
        assert (sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT) > 1 << 20) == is_deep


@pytest.mark.parametrize(("local_rtt_seconds", "zero_copy_mib", "block_mib"), [(60, 8, 6), (0, 3, 1)])
def test_high_rtt_uses_shorter_blocks_and_longer_copied_tail(
    connection_pair, tmp_path, monkeypatch, local_rtt_seconds, zero_copy_mib, block_mib
):
    def send_file(*arguments, real=Connection.send_file):
        zero_copy_counts.append(real(*arguments))
        return zero_copy_counts[-1]

    (sender, receiver), zero_copy_counts, size = connection_pair, [], 12 << 20
    monkeypatch.setattr("gftpd.net.connection._LOCAL_RTT_SECONDS", local_rtt_seconds)
    monkeypatch.setattr("gftpd.net.sending._HIGH_LATENCY_TAIL_BYTES", 9 << 20)
    monkeypatch.setattr(Connection, "send_file", send_file)
    content = write_random_file(tmp_path / "f", size)
    with socket.socket(fileno=os.dup(receiver.fileno())) as sock, sock.makefile("rb") as wire:
        sock.settimeout(DEFAULT_TIMEOUT_SECONDS)
        with closing(Posix(PosixOptions(str(tmp_path))).send("/f")) as file:
            sending = submit(send_blocks, [sender], file, [(0, size)], (0, size), Job())
            blocks = []
            while count := HEADER.unpack(wire.read(HEADER.size))[1]:
                blocks.append(wire.read(count))
            sending.result()
    assert b"".join(blocks) == content
    assert (sum(zero_copy_counts), max(map(len, blocks))) == (zero_copy_mib << 20, block_mib << 20)
