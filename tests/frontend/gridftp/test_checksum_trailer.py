"""SCKS with TRAILER: the checksum follows the data."""

import hashlib

import pytest

from tests.support.mode_e_upload import ModeEUpload

DIGEST = hashlib.md5(b"new").hexdigest().encode()


@pytest.mark.parametrize(
    ("trailer", "expected_code", "expected_content"),
    [(DIGEST, 226, b"new"), (b"0" * 32, 550, b"old"), (b"", 426, b"old"), (DIGEST + b"0", 426, b"old")],
    ids=["matching", "different", "missing", "too-long"],
)
def test_upload_is_published_only_with_matching_trailer(
    ftp, endpoint, trailer, expected_code, expected_content
):
    (endpoint.root / "f").write_bytes(b"old")
    ftp.expect("SCKS MD5 TRAILER", 200)

    reply = (
        ModeEUpload(ftp, "STOR f", 3).send(b"new" + trailer, (0, 3), (3, 3 + len(trailer))).finish_upload()
    )

    assert reply.code == expected_code
    assert (endpoint.root / "f").read_bytes() == expected_content


def test_trailer_without_allo_returns_501(ftp, endpoint):
    ftp.expect("SCKS MD5 TRAILER", 200)

    reply = ModeEUpload(ftp, "STOR f").read_final_reply()

    assert reply.code == 501
    assert not (endpoint.root / "f").exists()
