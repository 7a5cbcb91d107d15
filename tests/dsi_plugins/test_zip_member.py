import errno
import io
import struct
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from dsi_plugins.zip_member import zip_member
from gftpd.dsi import Invalid, Unavailable, Unsupported
from gftpd.dsi.conformance.driver import make_random_bytes, raises_errno, read_source
from tests.dsi.memory_source import MemorySource

CONTENT = make_random_bytes(1_200_000) + bytes(1_200_000)
parametrize_compression = pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])


def make_archive(method, members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method, compresslevel=1) as archive:
        for name, data in members.items():
            with archive.open(name, "w", force_zip64=True) as member:  # extra field only in the local header
                member.write(data)
    return bytearray(buffer.getvalue())


def patch_central_directory(archive, offset, struct_format, value):
    struct.pack_into(struct_format, archive, archive.rindex(b"PK\1\2") + offset, value)
    return MemorySource(archive)


@parametrize_compression
def test_member_is_read_without_other_members(method):
    source = MemorySource(
        make_archive(
            method, {"a": make_random_bytes(2_000_000), "d/é": CONTENT, "z": make_random_bytes(2_000_000)}
        )
    )
    data = read_source(zip_member(source, "d/é"))
    assert data == CONTENT
    assert source.requested_bytes < len(CONTENT) + 1000


@parametrize_compression
def test_concurrent_range_reads(method):
    member = zip_member(MemorySource(make_archive(method, {"a": b"a", "b": CONTENT})), "b")
    starts = range(1, 2_000_000, 300_000)
    with ThreadPoolExecutor(4) as pool:
        chunks = list(pool.map(lambda start: read_source(member, start, 300_000), starts))
    assert chunks == [CONTENT[start : start + 300_000] for start in starts]


@parametrize_compression
def test_empty_member_is_empty_file(method):
    data = read_source(zip_member(MemorySource(make_archive(method, {"a": b""})), "a"))
    assert data == b""


@pytest.mark.parametrize(("name", "code"), [("b", errno.ENOENT), ("d/", errno.EISDIR)])
def test_missing_member_and_directory_are_rejected(name, code):
    with raises_errno(code):
        zip_member(MemorySource(make_archive(zipfile.ZIP_STORED, {"d/": b""})), name)


@pytest.mark.parametrize("data", [b"", b"short", make_random_bytes(100_000)], ids=len)
def test_non_zip_file_is_rejected(data):
    with pytest.raises(Invalid, match="not a zip file"):
        zip_member(MemorySource(data), "a")


def test_bzip2_and_encrypted_members_are_rejected():
    with pytest.raises(Unsupported, match="neither stored nor deflated"):
        zip_member(MemorySource(make_archive(zipfile.ZIP_BZIP2, {"a": b"a"})), "a")
    with pytest.raises(Unsupported, match="encrypted"):
        zip_member(patch_central_directory(make_archive(zipfile.ZIP_STORED, {"a": b"a"}), 8, "<H", 1), "a")


@parametrize_compression
def test_crc_mismatch_fails(method):
    member = zip_member(patch_central_directory(make_archive(method, {"a": CONTENT}), 16, "<I", 0), "a")
    with pytest.raises(Invalid, match="CRC"):
        read_source(member)
        member.verify()


@parametrize_compression
def test_member_shorter_than_declared_size_fails(method):
    with pytest.raises(Invalid):
        read_source(
            zip_member(patch_central_directory(make_archive(method, {"a": b"data"}), 24, "<I", 10), "a")
        )


def test_oversized_central_directory_is_rejected():
    end_record = struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, 1, 1, 40 << 20, 0, 0)
    with pytest.raises(Unsupported, match="too large"):
        zip_member(MemorySource(bytes(40 << 20) + end_record), "a")


def test_storage_error_is_not_reported_as_damaged_archive():
    class UnavailableSource(MemorySource):
        def read(self, offset, length):
            raise Unavailable("down")

    with pytest.raises(Unavailable):
        zip_member(UnavailableSource(bytes(100)), "a")


@pytest.mark.parametrize("compressed_size", [0, 1000, 1 << 30])
def test_wrong_compressed_size_fails(compressed_size):
    source = patch_central_directory(
        make_archive(zipfile.ZIP_DEFLATED, {"a": CONTENT}), 20, "<I", compressed_size
    )
    with pytest.raises(Invalid, match="damaged"):
        read_source(zip_member(source, "a"))


def test_invalid_deflate_stream_fails():
    archive = make_archive(zipfile.ZIP_DEFLATED, {"a": CONTENT})
    archive[51:99] = b"\xff" * 48
    with pytest.raises(Invalid, match="damaged"):
        read_source(zip_member(MemorySource(archive), "a"))


def test_resumed_read_of_deflated_member_checks_crc():
    archive = make_archive(zipfile.ZIP_DEFLATED, {"a": CONTENT})
    member = zip_member(patch_central_directory(archive, 16, "<I", 0), "a")
    with pytest.raises(Invalid, match="CRC"):
        read_source(member, 2_000_000, len(CONTENT) - 2_000_000)
        member.verify()


def test_highly_compressed_member_is_read_in_bounded_chunks():
    member = zip_member(MemorySource(make_archive(zipfile.ZIP_DEFLATED, {"a": bytes(50 << 20)})), "a")
    sizes = [len(chunk) for chunk in member.read(0, member.size)]
    assert sum(sizes) == 50 << 20 and max(sizes) <= 1 << 20
