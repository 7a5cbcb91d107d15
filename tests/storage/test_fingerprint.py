"""The comparison of an upload's blocks with a published file."""

import pytest

from gftpd.dsi import Source
from gftpd.runtime.job import Job
from gftpd.storage.fingerprint import UploadFingerprint


class MemorySource(Source):
    def __init__(self, content):
        self.content, self.size = content, len(content)

    def read(self, offset, length):
        yield self.content[offset : offset + length]

    def close(self):
        pass


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [
        ([(0, b"ab"), (2, b"cdef")], True),
        ([(4, b"ef"), (0, b"a"), (2, b"cd"), (1, b"b")], True),
        ([(4, b"ef"), (0, b"abcX")], False),
        ([(0, b"ab"), (4, b"ef")], False),
        ([(2, b"cdef")], False),
        ([(0, b"abcde")], False),
        ([(0, b"abcdefg")], False),
        ([(0, b"abcdef"), (1, b"X")], False),
        ([], False),
    ],
)
def test_blocks_match_only_if_they_cover_source_with_its_bytes(blocks, expected):
    fingerprint = UploadFingerprint()
    for offset, data in blocks:
        fingerprint.add_block(offset, data)

    is_match = fingerprint.matches_source(MemorySource(b"abcdef"), Job())

    assert is_match == expected
