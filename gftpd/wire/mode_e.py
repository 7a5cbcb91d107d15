"""MODE E block headers."""

import struct

HEADER = struct.Struct("!BQQ")
"""Descriptor, byte count, offset."""

# Plain integers rather than an IntFlag, whose operators cost a microsecond on every block.
END_OF_FILE = 0x40
"""No payload; the offset field counts the END_OF_DATA blocks that the receiver must wait for."""
END_OF_DATA = 0x08
"""The last block of this transfer on this connection."""
CLOSE = 0x04
"""The sender will close this connection."""
KNOWN_FLAGS = END_OF_FILE | END_OF_DATA | CLOSE | 0x80 | 0x20 | 0x10


def pack_data_header(offset: int, length: int) -> bytes:
    return HEADER.pack(0, length, offset)


def pack_closing_header(connection_count: int | None = None) -> bytes:
    """Return an END_OF_DATA header. One connection also sends END_OF_FILE with `connection_count`."""
    if connection_count is None:
        return HEADER.pack(END_OF_DATA, 0, 0)
    return HEADER.pack(END_OF_DATA | END_OF_FILE, 0, connection_count)
