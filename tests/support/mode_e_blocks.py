"""MODE E blocks for tests that implement one end of a data connection. Shares no code with gftpd."""

import struct
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

HEADER = struct.Struct(">BQQ")
EOF, EOD, CLOSE = 0x40, 0x08, 0x04


class Block(NamedTuple):
    flags: int
    offset: int  # with EOF, the number of EODs instead
    data: bytes


def encode_block(data=b"", offset=0, flags=0):
    return HEADER.pack(flags, len(data), offset) + data


def encode_last_block(eod_count=None):
    """End a connection's part of a transfer. Exactly one connection also sends `eod_count`."""
    return encode_block(flags=EOD) if eod_count is None else encode_block(offset=eod_count, flags=EOD | EOF)


def read_blocks(connection):
    """Read one connection's blocks up to its EOD, and no further."""
    blocks = []
    while not (blocks and blocks[-1].flags & EOD):
        flags, count, offset = HEADER.unpack(_read_exactly(connection, HEADER.size))
        blocks.append(Block(flags, offset, b"" if flags & EOF else _read_exactly(connection, count)))
    return blocks


def read_streams(connections):
    """Read all `connections` concurrently, because the sender ends none until all data is sent."""
    with ThreadPoolExecutor(len(connections)) as pool:
        return [block for blocks in pool.map(read_blocks, connections) for block in blocks]


def assemble_blocks(blocks):
    """Return the file content of `blocks`. A gap reads as zeros."""
    content = bytearray()
    for _, offset, data in blocks:
        if data:
            content.extend(bytes(max(0, offset - len(content))))
            content[offset : offset + len(data)] = data
    return bytes(content)


def _read_exactly(connection, count):
    data = bytearray()
    while len(data) < count:
        if not (chunk := connection.recv(count - len(data))):
            raise EOFError("the data connection closed before its EOD")
        data += chunk
    return bytes(data)
