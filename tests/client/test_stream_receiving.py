"""A stream-mode download on two threads."""

import errno
import os
import socket
import struct

import pytest

from gftpd.client.stream_receiving import receive_stream_concurrently
from gftpd.net.connection import Connection
from gftpd.runtime.job import Job
from gftpd.runtime.thread_pool import submit
from gftpd.wire.addresses import Address


@pytest.fixture
def sender_and_receiver():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        receiver = Connection.connect(Address(*listener.getsockname()), 30)
        with listener.accept()[0] as sender:
            yield sender, receiver
        receiver.close()


@pytest.mark.parametrize("size", [0, 1, (5 << 20) + 1])
def test_stream_is_written_at_its_offsets(sender_and_receiver, size):
    (sender, receiver), content, blocks, job = sender_and_receiver, os.urandom(size), {}, Job()
    submit(lambda: (sender.sendall(content), sender.shutdown(socket.SHUT_WR)))

    receive_stream_concurrently(receiver, lambda offset, data: blocks.update({offset: bytes(data)}), 7, job)

    assert all(content[offset - 7 :].startswith(block) for offset, block in blocks.items())
    assert sum(map(len, blocks.values())) == job.bytes_transferred == size


def test_reset_raises_instead_of_ending_the_stream(sender_and_receiver):
    sender, receiver = sender_and_receiver
    sender.sendall(b"data")
    sender.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sender.close()

    with pytest.raises(OSError) as caught:
        receive_stream_concurrently(receiver, lambda *_: None, 0, Job())

    assert caught.value.errno == errno.ECONNABORTED


def test_sender_that_stalls_below_one_block_times_out_with_its_bytes_written(sender_and_receiver):
    (sender, receiver), blocks = sender_and_receiver, []
    receiver.timeout = 0.01
    sender.sendall(b"data")

    with pytest.raises(OSError) as caught:
        receive_stream_concurrently(receiver, lambda _, data: blocks.append(bytes(data)), 0, Job())

    assert (caught.value.errno, blocks) == (errno.ETIMEDOUT, [b"data"])
