"""`RequestHeadReader` reuses the previous request's headers only where parsing would give the same."""

import random
from types import SimpleNamespace

import pytest

from gftpd.webdav.framing import FramingError, RequestHeadReader

HEADER_LINES = [
    b"Accept: */*",
    b"Range: bytes=0-9",
    b"Range: bytes=10-19",
    b"Range: bytes=5-",
    b"range: bytes=1-2",
    b"Content-Length: 7",
    b"Content-Length: 12",
    b"Content-Length: 7x",
    b"Content-Length: -1",
    b"content-length: 8",
    b"Transfer-Encoding: chunked",
    b" folded",
    b"Bad Name: x",
]


def read_head(reader, data):
    """Return the parsed head, or the status of its rejection."""
    connection = SimpleNamespace(
        unread=memoryview(data), consume_unread=lambda count: memoryview(data)[:count]
    )
    try:
        return reader.read_head(connection, 0)
    except FramingError as error:
        return error.status


@pytest.mark.parametrize("seed", range(4))
def test_reused_reader_matches_new_reader(seed):
    generator, reused_reader, lines = random.Random(seed), RequestHeadReader(), []
    for _ in range(3000):
        if generator.random() < 0.3 or not lines:
            lines = generator.choices(HEADER_LINES, k=generator.randrange(4))
        else:
            lines[generator.randrange(len(lines))] = generator.choice(HEADER_LINES)
        method = generator.choice([b"GET", b"GET", b"GET", b"PUT"])
        target = generator.choice([b"/a", b"/b?c=d", b"/a b", b"/\x7f"])
        data = b"\r\n".join([b"%b %b HTTP/1.1" % (method, target), b"Host: h", *lines, b"", b""])

        result = read_head(reused_reader, data)

        assert result == read_head(RequestHeadReader(), data), data
