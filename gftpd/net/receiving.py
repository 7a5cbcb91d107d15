"""Receives stream-mode data or MODE E blocks, and passes them to a `write` function."""

import errno
import mmap
import select
import threading
import time
from collections.abc import Callable
from functools import partial

from gftpd.dsi import Bytes, Failure
from gftpd.net.channel import PassiveChannel
from gftpd.net.connection import Connection, ConnectionLostError, StallTimeoutError
from gftpd.runtime.job import POLL_SECONDS, Job
from gftpd.wire.mode_e import CLOSE, END_OF_DATA, END_OF_FILE, HEADER, KNOWN_FLAGS
from gftpd.wire.ranges import MAX_OFFSET

Write = Callable[[int, Bytes], None]

_BUFFER_BYTES = 1 << 20
_MAX_SMALL_BLOCK_BYTES = 64 << 10


class TransferProtocolError(Failure):
    default_errno = errno.EPROTO


class _ThreadBuffer(threading.local):
    def __init__(self) -> None:
        self.buffer = memoryview(mmap.mmap(-1, _BUFFER_BYTES, mmap.MAP_PRIVATE))
        """Reused for every file, since faulting in new pages costs as much as receiving into them."""


_thread_buffer = _ThreadBuffer()


def receive_stream(connection: Connection, write: Write, offset: int, job: Job) -> None:
    """Pass the data of `connection` to `write`, starting at `offset`, until the peer closes it."""
    buffer = _thread_buffer.buffer
    while count := connection.receive_into(buffer):
        write(offset, buffer[:count])
        offset += count
        job.add_progress(count)


def receive_exactly(connection: Connection, write: Write, offset: int, length: int, job: Job) -> None:
    """Pass the next `length` bytes of `connection` to `write`, starting at `offset`."""
    buffer, end = _thread_buffer.buffer, offset + length
    while offset < end:
        count = connection.receive_into(buffer[: end - offset])
        if not count:
            raise ConnectionLostError("the peer closed it in the middle of the data")
        write(offset, buffer[:count])
        offset += count
        job.add_progress(count)


def receive_blocks(channel: PassiveChannel, write: Write, job: Job) -> None:
    """Pass the blocks of one file to `write`, until all announced connections have sent EOD."""
    job.run_and_join_workers(BlockReceiver(channel, write, job).run)


class BlockReceiver:
    """Receives one MODE E file. It handles buffered blocks inline, and starts threads for the rest."""

    _has_keepalive = False
    """Set by an empty block, which a sender that waits for a recall repeats."""

    def __init__(self, channel: PassiveChannel, write: Write, job: Job) -> None:
        self._channel, self._write, self._job = channel, write, job
        self._handled_connections: set[Connection] = set()
        """The connections that have sent EOD, or that a worker thread is reading."""
        self._active_connections: set[Connection] = set()
        self._eod_count = 0
        self._expected_eod_count: int | None = None
        self._lock = threading.Lock()

    def run(self) -> None:
        last_byte_count, last_progress_time = self._job.bytes_transferred, time.monotonic()
        while not self._is_complete():
            ready = self._find_readable(0)
            if not ready and not self._is_complete():
                self._job.notify_before_wait()
                ready = self._find_readable(POLL_SECONDS)
            for connection in ready:
                self._handle_readable(connection)
            if last_byte_count != self._job.bytes_transferred or self._has_keepalive:
                self._has_keepalive = False
                last_byte_count, last_progress_time = self._job.bytes_transferred, time.monotonic()
            if not ready:
                self._check_stall_timeout(last_progress_time)
        if self._active_connections:
            raise TransferProtocolError("more connections carried data than the sender announced")

    def _find_readable(self, timeout: float) -> list[Connection]:
        waiting = [
            connection
            for connection in self._channel.connections[:]
            if connection not in self._handled_connections
        ]
        return [connection for connection in waiting if connection.has_unread()] or self._channel.wait(
            waiting, timeout
        )

    def _is_complete(self) -> bool:
        self._job.raise_if_failed()
        with self._lock:
            return self._expected_eod_count is not None and self._eod_count >= self._expected_eod_count

    def _check_stall_timeout(self, last_progress_time: float) -> None:
        if self._active_connections & self._handled_connections:
            return  # the worker threads have their own timeouts
        if not self._handled_connections:
            self._channel.check_peer_timeout(self._job, last_progress_time)
        elif time.monotonic() - last_progress_time > (timeout := self._channel.options.stall_timeout):
            raise StallTimeoutError(f"the sender did not finish within {timeout:g} s of its last block")

    def _handle_readable(self, connection: Connection) -> None:
        connection.check_cancelled = self._job.raise_if_failed
        if not connection.unread and not self._receive_first_bytes(connection):
            return
        # With a single reused connection, there is no other connection to accept or poll meanwhile.
        is_only_connection = (
            connection in self._channel.verified_connections and len(self._channel.connections) == 1
        )
        while connection.unread if is_only_connection else _has_whole_block(connection):
            if self._read_block(connection):
                return
        if connection.unread:
            self._job.notify_before_wait()
            self._handled_connections.add(connection)
            self._active_connections.add(connection)
            self._job.start_worker(partial(self._read_to_end, connection))

    def _receive_first_bytes(self, connection: Connection) -> bool:
        try:
            if connection.receive_more():
                return True
            raise ConnectionLostError("the peer closed it before the end of the data")
        except ConnectionLostError:
            if connection in self._active_connections or connection in self._channel.verified_connections:
                raise
        self._channel.close_connection(connection)
        return False

    def _read_to_end(self, connection: Connection) -> None:
        try:
            while not self._read_block(connection):
                pass
        except BaseException as error:
            self._job.record_failure(error)
        self._channel.interrupt_wait()

    def _read_block(self, connection: Connection) -> bool:
        """Read one block. Return True if it was the last on `connection`."""
        while len(connection.unread) < HEADER.size:
            if not connection.receive_more():
                raise ConnectionLostError("the peer closed it before the end of the data")
        flags, count, offset = HEADER.unpack(connection.consume_unread(HEADER.size))
        if flags & ~KNOWN_FLAGS or (not flags & END_OF_FILE and offset + count > MAX_OFFSET):
            raise TransferProtocolError("not a MODE E block")
        if flags == CLOSE and not count and connection not in self._active_connections:
            self._handled_connections.add(connection)
            self._channel.close_connection(connection, cleanly=True)  # a CLOSE after the previous file
            return True
        self._active_connections.add(connection)
        if flags & END_OF_FILE:
            self._set_expected_eod_count(offset)
        elif count > len(connection.unread):
            receive_exactly(connection, self._write, offset, count, self._job)
        elif count:
            self._write(offset, connection.consume_unread(count))
            self._job.add_progress(count)
        elif not flags:
            self._has_keepalive = True
            self._job.record_activity_or_raise()
        if flags & END_OF_DATA:
            self._handle_eod(connection, is_closing=bool(flags & CLOSE))
        return bool(flags & END_OF_DATA)

    def _set_expected_eod_count(self, count: int) -> None:
        if self._expected_eod_count is not None:
            raise TransferProtocolError("a second end-of-file block")
        if not 0 < count <= self._channel.options.max_streams:
            raise TransferProtocolError(
                f"the sender announced {count} streams; the limit is {self._channel.options.max_streams}"
            )
        self._expected_eod_count = count

    def _handle_eod(self, connection: Connection, is_closing: bool) -> None:
        self._handled_connections.add(connection)
        if is_closing:
            self._channel.close_connection(connection, cleanly=True)
        else:
            self._channel.verified_connections.add(connection)
        with self._lock:
            self._active_connections.discard(connection)
            self._eod_count += 1


def _has_whole_block(connection: Connection) -> bool:
    """Return True if a whole block is buffered. Complete a small one if that needs no waiting."""
    while True:
        required_bytes = HEADER.size
        if len(connection.unread) >= required_bytes:
            flags, count, _ = HEADER.unpack_from(connection.unread)
            required_bytes += 0 if flags & END_OF_FILE else count
        if len(connection.unread) >= required_bytes:
            return True
        if required_bytes > _MAX_SMALL_BLOCK_BYTES or not (
            connection.is_ready(select.POLLIN) and connection.receive_more()
        ):
            return False
