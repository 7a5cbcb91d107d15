import os

import pytest

from gftpd.dsi import Failure, SourceReader
from tests.dsi.memory_source import MemorySource


def test_reader_seeks_and_reads_like_file():
    reader = SourceReader(MemorySource(b"0123456789", piece_size=3))

    head = reader.read(7)
    positions = reader.seek(-5, os.SEEK_CUR), reader.tell()
    remainder = reader.read()
    reader.seek(-2, os.SEEK_END)
    tail = reader.read(5)
    reader.seek(20)
    beyond_end = reader.read(5)

    assert (head, remainder, tail, beyond_end) == (b"0123456", b"23456789", b"89", b"")
    assert positions == (2, 2)
    with pytest.raises(OSError):
        reader.seek(-11, os.SEEK_END)


def test_short_read_raises_failure():
    source = MemorySource(b"01234")
    source.size = 10
    with pytest.raises(Failure, match="returned 5 bytes for a read of 10"):
        SourceReader(source).read(10)
