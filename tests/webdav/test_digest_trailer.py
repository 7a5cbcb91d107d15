"""A chunked PUT whose digest is a trailer field."""

import zlib

import pytest

from tests.webdav.client import read_status

MATCHING_TRAILER = f"Digest: adler32={zlib.adler32(b'new'):08x}\r\n"


@pytest.mark.parametrize(
    ("length", "trailer", "expected_status", "expected_content"),
    [
        (3, MATCHING_TRAILER, 201, b"new"),
        (3, "Digest: adler32=00000001\r\n", 412, b"old"),
        (3, "", 400, b"old"),
        (4, MATCHING_TRAILER, 400, b"old"),
    ],
    ids=["matching", "different", "missing", "short-body"],
)
def test_put_is_published_only_with_matching_trailer(
    dav, https_endpoint, length, trailer, expected_status, expected_content
):
    (https_endpoint.root / "f").write_bytes(b"old")

    sock = dav.send_raw(
        f"PUT {https_endpoint.path('f')} HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n"
        f"Trailer: Digest\r\nWant-Digest: adler32\r\nX-Expected-Entity-Length: {length}\r\n\r\n"
        f"3\r\nnew\r\n0\r\n{trailer}\r\n"
    )

    assert read_status(sock) == expected_status
    assert (https_endpoint.root / "f").read_bytes() == expected_content
