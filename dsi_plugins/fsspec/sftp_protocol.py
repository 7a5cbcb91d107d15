"""The requests of SFTP version 3 (draft-ietf-secsh-filexfer-02), pipelined on an SSH channel.

paramiko's public client waits for each reply, has no fsync, and loses the error of a pipelined write.
"""

import errno
import itertools
import struct
from enum import IntEnum
from typing import NamedTuple, Protocol, Self

from dsi_plugins.fsspec.errors import make_os_error

_MAX_PACKET_BYTES = 1 << 20
_MAX_BUFFERED_BYTES = 64 << 10
_HEADER = struct.Struct("!IBI")
"""The length of the rest of the packet, its type and its request id."""
_CLOSED_MESSAGE = "the store closed the SFTP connection"
_STATUS_TYPE = 101
_OK, _END_OF_FILE = 0, 1
_ERRNOS_BY_STATUS = {2: errno.ENOENT, 3: errno.EACCES}
HAS_SIZE, HAS_OWNER, HAS_MODE, HAS_TIMES, _HAS_EXTENSIONS = 1, 2, 4, 8, 1 << 31

Argument = str | bytes | int
"""An int has 32 bits."""


class RequestType(IntEnum):
    OPEN = 3
    CLOSE = 4
    READ = 5
    WRITE = 6
    LSTAT = 7
    FSTAT = 8
    SETSTAT = 9
    FSETSTAT = 10
    OPENDIR = 11
    READDIR = 12
    REMOVE = 13
    MKDIR = 14
    RMDIR = 15
    REALPATH = 16
    RENAME = 18
    READLINK = 19
    EXTENDED = 200


Request = tuple[RequestType, *tuple[Argument, ...]]


class Attributes(NamedTuple):
    size: int | None
    uid: int | None
    gid: int | None
    mode: int
    mtime: int


class Channel(Protocol):
    def sendall(self, data: bytes) -> None: ...
    def recv(self, max_bytes: int) -> bytes: ...


class Reply:
    """Reads the fields of a reply in order."""

    def __init__(self, reply_type: int, payload: bytes) -> None:
        self._type, self._payload, self._offset = reply_type, payload, 0

    def check_status(self) -> Self:
        """Raise EOFError for the end of a file or directory, and OSError for a failure. Call it first."""
        if self._type != _STATUS_TYPE or (status := self.read_int()) == _OK:
            return self
        if status == _END_OF_FILE:
            raise EOFError
        if status in _ERRNOS_BY_STATUS:
            raise make_os_error(_ERRNOS_BY_STATUS[status])
        raise OSError(f"the store replied with SFTP status {status}")

    def read_int(self, byte_count: int = 4) -> int:
        return int.from_bytes(self._consume_bytes(byte_count))

    def read_bytes(self) -> bytes:
        return self._consume_bytes(self.read_int())

    def read_text(self) -> str:
        return self.read_bytes().decode(errors="surrogateescape")

    def read_attributes(self) -> Attributes:
        flags = self.read_int()
        size = self.read_int(8) if flags & HAS_SIZE else None
        uid, gid = (self.read_int(), self.read_int()) if flags & HAS_OWNER else (None, None)
        mode = self.read_int() if flags & HAS_MODE else 0
        mtime = self.read_int(8) & 0xFFFFFFFF if flags & HAS_TIMES else 0  # it follows the atime
        for _ in range(2 * self.read_int() if flags & _HAS_EXTENSIONS else 0):
            self.read_bytes()
        return Attributes(size, uid, gid, mode, mtime)

    def _consume_bytes(self, byte_count: int) -> bytes:
        start, self._offset = self._offset, self._offset + byte_count
        if self._offset > len(self._payload):
            raise ConnectionAbortedError(errno.ECONNABORTED, "the store's SFTP reply is malformed")
        return self._payload[start : self._offset]


class SftpSession:
    """For one thread at a time. The channel has completed the version exchange."""

    def __init__(self, channel: Channel) -> None:
        self.is_interrupted = False
        """True after a send has failed, since part of a packet may have been sent."""
        self._channel = channel
        self._request_ids = itertools.count(1)
        self._unsent, self._unread = bytearray(), bytearray()
        self._replies: dict[int, Reply] = {}
        self._ignored_ids: set[int] = set()

    def run_request(self, request_type: RequestType, *arguments: Argument) -> Reply:
        return self.wait_for_reply(self.send_request(request_type, *arguments))

    def run_pipeline(self, *requests: Request) -> list[Reply]:
        """Run `requests` in one round trip, and return their replies with the statuses unchecked.

        The store runs the requests for one file in order (section 6.1), even after one has failed.
        """
        request_ids = [self.send_request(*request) for request in requests]
        return [self._receive_reply(request_id) for request_id in request_ids]

    def send_request(self, request_type: RequestType, *arguments: Argument) -> int:
        """Return the request's id. A short request shares an SSH packet with those up to the next wait."""
        request_id = next(self._request_ids) & 0xFFFFFFFF
        payload = b"".join(map(_encode_argument, arguments))
        self._unsent += _HEADER.pack(len(payload) + 5, request_type, request_id) + payload
        if len(self._unsent) > _MAX_BUFFERED_BYTES:
            self._flush()
        return request_id

    def send_without_reply(self, request_type: RequestType, *arguments: Argument) -> None:
        self.ignore_reply(self.send_request(request_type, *arguments))
        self._flush()

    def ignore_reply(self, request_id: int) -> None:
        if self._replies.pop(request_id, None) is None:
            self._ignored_ids.add(request_id)

    def wait_for_reply(self, request_id: int) -> Reply:
        """Return the reply. Raise EOFError for the end of a file or directory, and OSError for a failure."""
        return self._receive_reply(request_id).check_status()

    def _receive_reply(self, request_id: int) -> Reply:
        self._flush()
        while request_id not in self._replies:
            self._receive_packet()
        return self._replies.pop(request_id)

    def _flush(self) -> None:
        if self._unsent:
            data, self._unsent = bytes(self._unsent), bytearray()
            try:
                self._channel.sendall(data)
            except BaseException as error:
                self.is_interrupted = True
                if isinstance(error, EOFError):  # paramiko's failed write, not the end of a file or listing
                    raise ConnectionResetError(errno.ECONNRESET, _CLOSED_MESSAGE) from None
                raise

    def _receive_packet(self) -> None:
        self._receive_at_least(_HEADER.size)
        length, reply_type, request_id = _HEADER.unpack_from(self._unread)
        if not 5 <= length <= _MAX_PACKET_BYTES:
            raise ConnectionAbortedError(
                errno.ECONNABORTED, f"the store sent an SFTP packet of {length} bytes"
            )
        self._receive_at_least(4 + length)
        if request_id in self._ignored_ids:
            self._ignored_ids.remove(request_id)
        else:
            self._replies[request_id] = Reply(reply_type, bytes(self._unread[_HEADER.size : 4 + length]))
        del self._unread[: 4 + length]

    def _receive_at_least(self, byte_count: int) -> None:
        while len(self._unread) < byte_count:
            if not (data := self._channel.recv(_MAX_PACKET_BYTES)):
                raise ConnectionResetError(errno.ECONNRESET, _CLOSED_MESSAGE)
            self._unread += data


def split_int64(value: int) -> tuple[int, int]:
    """Return the two arguments that encode an offset or a size."""
    return divmod(value, 1 << 32)


def _encode_argument(argument: Argument) -> bytes:
    if isinstance(argument, int):
        return argument.to_bytes(4)
    data = argument.encode(errors="surrogateescape") if isinstance(argument, str) else argument
    return len(data).to_bytes(4) + data
