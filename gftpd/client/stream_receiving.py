"""Receives a large stream-mode download on two threads."""

import mmap
import socket
import threading

from gftpd.net.connection import Connection
from gftpd.net.receiving import Write
from gftpd.runtime.job import Job

_BUFFER_BYTES = 1 << 20


def receive_stream_concurrently(connection: Connection, write: Write, offset: int, job: Job) -> None:
    """Pass the data of `connection` to the thread-safe `write`, from `offset`, until the peer closes it.

    One thread receives and checksums a block while the other writes the previous one. A third would not
    help, because the kernel serializes the writes to a file.
    """
    receive_lock = threading.Lock()
    if not connection.tls:
        # Wake the receiver once for each block, not for each segment. The end of the stream also wakes it.
        with socket.fromfd(connection.fileno(), socket.AF_INET6, socket.SOCK_STREAM) as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _BUFFER_BYTES)

    def receive_and_write_blocks() -> None:
        nonlocal offset
        buffer = memoryview(mmap.mmap(-1, _BUFFER_BYTES, mmap.MAP_PRIVATE))
        while True:
            with receive_lock:
                try:
                    job.raise_if_failed()
                    byte_count = connection.receive_into(buffer)
                except OSError as error:  # bytes may be lost, so the other thread must not receive more
                    raise job.record_failure(error) from None
                block_offset, offset = offset, offset + byte_count
            if not byte_count:
                return
            write(block_offset, buffer[:byte_count])
            job.add_progress(byte_count)

    job.start_worker(receive_and_write_blocks)
    job.run_and_join_workers(receive_and_write_blocks)
