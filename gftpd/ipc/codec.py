"""IPC frames: a version byte, an encoding byte, a length, and a msgpack array of messages."""

import struct
from collections.abc import Sequence
from typing import Generic, TypeVar

import msgspec

from gftpd.ipc.messages import VERSION, ToFrontEnd, ToNode
from gftpd.runtime.serialization import pack_with_surrogates, unpack_with_surrogates

MAX_FRAME_BYTES = 64 << 20
HEARTBEAT_INTERVAL_SECONDS = 2.0
HEARTBEAT_TIMEOUT_SECONDS = 20.0

NodeEnvelope = tuple[int, int, ToNode]
"""A session number or 0, a call number or 0, and a message."""
FrontEndEnvelope = tuple[int, ToFrontEnd]
"""A call number or 0, and a message."""

E = TypeVar("E")

_HEADER = struct.Struct("!BBI")
_HEADER_BYTES = _HEADER.size
_STRICT_UTF8, _SURROGATE_ESCAPE = 0, 1
"""The values of the encoding byte. Only a frame with a non-UTF-8 string uses the slower second one."""
_encode_strictly = msgspec.msgpack.Encoder().encode


class IpcProtocolError(Exception):
    """The peer violated the IPC protocol."""


def encode_frame(envelopes: Sequence[NodeEnvelope] | Sequence[FrontEndEnvelope]) -> bytes:
    try:
        encoding, body = _STRICT_UTF8, _encode_strictly(envelopes)
    except UnicodeEncodeError:
        encoding, body = _SURROGATE_ESCAPE, pack_with_surrogates(envelopes)
    return _HEADER.pack(VERSION, encoding, len(body)) + body


NODE_ENVELOPES = msgspec.msgpack.Decoder(list[NodeEnvelope])
FRONT_END_ENVELOPES = msgspec.msgpack.Decoder(list[FrontEndEnvelope])


class FrameDecoder(Generic[E]):
    """Converts a byte stream to the envelopes of one direction, and checks them against their types."""

    def __init__(self, body_decoder: msgspec.msgpack.Decoder[list[E]]) -> None:
        self._body_decoder = body_decoder
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[E]:
        """Return the envelopes of all frames that `data` completes."""
        if not self._buffer and data.startswith(
            _HEADER.pack(VERSION, _STRICT_UTF8, abs(len(data) - _HEADER_BYTES))
        ):
            try:
                return self._body_decoder.decode(data[_HEADER_BYTES:])  # exactly one frame, as is usual
            except (ValueError, RecursionError, msgspec.DecodeError):
                pass  # reported below
        buffer = self._buffer
        buffer += data
        envelopes: list[E] = []
        while len(buffer) >= _HEADER_BYTES:
            version, encoding, length = _HEADER.unpack_from(buffer)
            if version != VERSION:
                raise IpcProtocolError(f"the peer uses IPC version {version}, and this side uses {VERSION}")
            if length > MAX_FRAME_BYTES:
                raise IpcProtocolError(f"a frame of {length} bytes exceeds the limit of {MAX_FRAME_BYTES}")
            end = _HEADER_BYTES + length
            if len(buffer) < end:
                break
            envelopes += self._decode_body(encoding, buffer[_HEADER_BYTES:end])
            del buffer[:end]
        return envelopes

    def _decode_body(self, encoding: int, body: bytes | bytearray) -> list[E]:
        try:
            if encoding == _STRICT_UTF8:
                return self._body_decoder.decode(body)
            envelopes: list[E] = unpack_with_surrogates(body, self._body_decoder.type)
            return envelopes
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise IpcProtocolError(f"a message is malformed: {error!r}") from None
