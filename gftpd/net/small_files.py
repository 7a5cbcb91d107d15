"""Sends and receives whole MODE E files on cached connections, several for each system call."""

from collections.abc import Callable, Sequence

from gftpd.net.channel import PassiveChannel
from gftpd.net.connection import Connection
from gftpd.wire.mode_e import END_OF_DATA, END_OF_FILE, HEADER, pack_closing_header

MAX_BATCH_BYTES = 1 << 20
_MAX_NONBLOCKING_BYTES = 32 << 10
"""What a socket accepts at once. A TLS send cannot stop part-way, and larger files use all streams."""
_FULL_SOCKET_MILLISECONDS = 3
_HEADER_BYTES = HEADER.size
_END_OF_DATA_HEADER = pack_closing_header()


def get_max_batch_bytes(connections: Sequence[Connection]) -> int:
    return _MAX_NONBLOCKING_BYTES if len(connections) > 1 or connections[0].tls else MAX_BATCH_BYTES


def send_small_files(
    connections: Sequence[Connection], contents: Sequence[bytes], before_wait: Callable[[int], None]
) -> int:
    """Send the leading `contents` as files, and return their number.

    If the socket stays full, call `before_wait` with the number of complete files, and finish only the next
    one. Its receiver may wait for replies before it reads any further.
    """
    first, others = connections[0], connections[1:]
    closing_header = pack_closing_header(len(connections))
    parts: list[bytes] = []
    for data in contents:
        parts += (HEADER.pack(0, len(data), 0) if data else b"", data, closing_header)
    size, file_count = sum(map(len, parts)), len(contents)
    if size > _MAX_NONBLOCKING_BYTES:
        first.set_queue_depth(is_deep=True)
    if (sent := first.send_while_writable(parts, size, _FULL_SOCKET_MILLISECONDS)) < size:
        file_count = 0
        while sent >= (file_bytes := sum(map(len, parts[:3]))):
            sent, parts, file_count = sent - file_bytes, parts[3:], file_count + 1
        _send_end_of_data(others, file_count)
        before_wait(file_count)
        first.send(memoryview(b"".join(parts[:3]))[sent:])
        _send_end_of_data(others, 1)
        return file_count + 1
    if others:
        _send_end_of_data(others, file_count)
    return file_count


def _send_end_of_data(connections: Sequence[Connection], file_count: int) -> None:
    for connection in connections:
        connection.send(_END_OF_DATA_HEADER * file_count)


class SmallFileReceiver:
    """Finds the files that have arrived as one block each. They stay unread until `consume_files`.

    So a `BlockReceiver` can take over at any file, and it alone reports errors of the peer.
    """

    def __init__(self, channel: PassiveChannel) -> None:
        self._channel, self._connections = channel, channel.connections[:]
        self._end_offsets = [[0] * len(self._connections)]
        """Where the first file starts, and then where each ends, in the `unread` of each connection."""

    def peek_files(self, max_count: int, max_bytes: int, may_wait: bool) -> list[memoryview]:
        """Return up to `max_count` files, with at most `max_bytes` together.

        With `may_wait`, wait briefly for the first, so that its two replies can share one message.
        """
        contents: list[memoryview] = []
        if self._connections and self._channel.verified_connections.issuperset(self._connections):
            try:
                while len(contents) < max_count:
                    if (content := self._peek_file(max_bytes, may_wait and not contents)) is None:
                        break
                    contents.append(content)
                    max_bytes -= len(content)
            except OSError:
                pass
        return contents

    def consume_files(self, count: int) -> None:
        for connection, end in zip(self._connections, self._end_offsets[count], strict=True):
            connection.consume_unread(end)

    def _peek_file(self, max_bytes: int, may_wait: bool) -> memoryview | None:
        content, connection_count, end_offsets = None, 0, self._end_offsets[-1][:]
        for index, connection in enumerate(self._connections):
            end = end_offsets[index] + _HEADER_BYTES
            if len(connection.unread) < end and not self._wait_for_header(connection, end, may_wait):
                return None
            flags, count, offset = HEADER.unpack_from(connection.unread, end - _HEADER_BYTES)
            if not flags:
                start, end = end, end + count + _HEADER_BYTES
                if offset or content is not None or count > max_bytes:
                    return None
                if len(connection.unread) < end and not _receive_until(connection, end):
                    return None
                content = connection.unread[start : start + count]
                flags, count, offset = HEADER.unpack_from(connection.unread, start + count)
            if flags == END_OF_DATA | END_OF_FILE and not connection_count:
                connection_count = offset
            elif flags != END_OF_DATA or count:
                return None
            end_offsets[index] = end
        if connection_count != len(end_offsets):
            return None
        self._end_offsets.append(end_offsets)
        return memoryview(b"") if content is None else content

    def _wait_for_header(self, connection: Connection, end: int, may_wait: bool) -> bool:
        while len(connection.unread) < end:
            if may_wait:
                has_data = self._channel.wait_for_early_data(connection)
            else:
                has_data = end < MAX_BATCH_BYTES // 8 and connection.receive_within(0)
            if not has_data:
                return False
        return True


def _receive_until(connection: Connection, byte_count: int) -> bool:
    """Extend the non-empty `unread` to `byte_count` bytes. Return False if the peer pauses or fails."""
    if len(unread := connection.unread) >= byte_count:
        return True
    buffer = memoryview(bytearray(byte_count))
    try:
        connection.unread = buffer[: connection.receive_into(buffer)]
    except OSError:
        connection.unread = unread
    return len(connection.unread) == byte_count
