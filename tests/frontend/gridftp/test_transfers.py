"""Transfers in stream mode and MODE E, and their failures."""

import contextlib
import os
import re
import socket
import struct
import zlib

import pytest

from tests.support.files import compute_fingerprint, snapshot_directory, write_random_file
from tests.support.ftp_client import parse_addresses, read_to_end
from tests.support.mode_e_blocks import (
    CLOSE,
    EOD,
    EOF,
    HEADER,
    assemble_blocks,
    encode_block,
    encode_last_block,
    read_blocks,
    read_streams,
)
from tests.support.processes import wait_until

LARGE_FILE_BYTES = 256 << 20


def create_sparse_file(path, size=LARGE_FILE_BYTES):
    with path.open("wb") as file:
        file.truncate(size)


def encode_file(content):
    return encode_block(content) + encode_last_block(1)


def store_blocks(ftp, *streams, line="STOR f"):
    ftp.expect("MODE E", 200)
    address = ftp.request_passive_address()
    for stream in streams:
        with ftp.connect(address) as data:
            data.sendall(stream)
    return ftp.command(line)


def read_reply_codes(ftp, count):
    return [ftp.read_final_reply().code for _ in range(count)]


def test_appe_esto_eret_and_rest_use_byte_ranges(ftp, endpoint):
    reply_codes = [ftp.upload("APPE f", content).code for content in (b"0123", b"456789")]
    assert reply_codes == [226, 226]
    reply = ftp.upload("ESTO A 2 f", b"xy")
    assert reply.code == 226
    reply = store_blocks(ftp, encode_file(b"!"), line="APPE f")
    assert reply.code == 226
    ftp.expect("MODE S", 200)
    assert (endpoint.root / "f").read_bytes() == b"01xy456789!"
    expected_by_range = {"1 3": b"1xy", "8 99": b"89!", "8 -1": b"89!", "50 5": b"", "1 0": b""}
    actual_by_range = {byte_range: ftp.download(f"ERET P {byte_range} f") for byte_range in expected_by_range}
    assert actual_by_range == expected_by_range
    ftp.expect("REST 7", 350)
    downloads = [ftp.download("RETR f") for _ in range(2)]
    assert downloads == [b"789!", b"01xy456789!"]
    ftp.expect("REST 12", 350)
    ftp.connect_passive()
    reply = ftp.expect("RETR f", 554)
    assert "past the end of the file" in reply.text


def test_restart_ranges_and_block_offsets_are_relative_to_eret_offset(ftp, endpoint):
    content = write_random_file(endpoint.root / "f", 2000)
    ftp.expect("MODE E", 200)
    listener = ftp.listen_active()
    ftp.send("REST 0-100,200-300", "ERET P 1000 500 f")
    sent = [(offset, data) for _, offset, data in read_blocks(ftp.accept_connection(listener)) if data]
    assert sent == [(100, content[1100:1200]), (300, content[1300:1500])]
    reply_codes = read_reply_codes(ftp, 2)
    assert reply_codes == [350, 226]


def test_type_a_converts_line_ends_and_ignores_allo(ftp, endpoint):
    ftp.expect("TYPE A", 200)
    ftp.expect("ALLO 6", 200)
    reply = ftp.upload("STOR f", b"a\r\nb\r\n")
    assert reply.code == 226
    assert (endpoint.root / "f").read_bytes() == b"a\nb\n"
    downloaded = ftp.download("RETR f")
    assert downloaded == b"a\r\nb\r\n"


def test_transfer_without_matching_data_channel_returns_425(ftp, endpoint):
    write_random_file(endpoint.root / "f", 1)
    ftp.download("RETR f")
    reply = ftp.expect("RETR f", 425)
    assert "send PORT or PASV first" in reply.text
    ftp.expect("MODE E", 200)
    ftp.connect_passive()
    reply = ftp.expect("RETR f", 425)
    assert "sender connects" in reply.text


@pytest.mark.parametrize("verb", ["PASV", "EPSV", "SPAS"])
def test_delayed_passive_address_precedes_150(ftp, endpoint, verb):
    content = write_random_file(endpoint.root / "f", 10)
    ftp.expect("OPTS PASV AllowDelayed=1;", 200)
    ftp.expect(verb, 200)
    ftp.send("RETR f")
    reply = ftp.read_reply()
    assert reply.code == (129 if verb == "EPSV" else 127)
    [address] = parse_addresses(reply) or [("127.0.0.1", int(reply.text.split("|")[3]))]
    received = read_to_end(ftp.connect(address))
    assert received == content
    reply_codes = [ftp.read_reply().code for _ in range(2)]
    assert reply_codes == [150, 226]


def test_parallel_streams_are_counted_and_reused(ftp, endpoint):
    content = write_random_file(endpoint.root / "f", 3 << 18)
    listener = socket.create_server(("127.0.0.1", 0))
    ftp.send("MODE E", "SBUF 1048576", "OPTS RETR Parallelism=3,3,3;markers=1;")
    ftp.send(f"EPRT |1|127.0.0.1|{listener.getsockname()[1]}|", "RETR f")
    reply_codes = read_reply_codes(ftp, 4)
    assert reply_codes == [200] * 4
    with listener:
        streams = [ftp.accept_connection(listener) for _ in range(3)]
    for expected_preliminary_code in (150, 125):
        blocks = read_streams(streams)
        assert compute_fingerprint(assemble_blocks(blocks)) == compute_fingerprint(content)
        assert [block.offset for block in blocks if block.flags & EOF] == [3]
        reply = ftp.read_final_reply()
        assert (reply.code, ftp.preliminary_replies[0].code) == (226, expected_preliminary_code)
        reply = ftp.expect("RETR missing", 550)
        assert "No such file" in reply.text
        ftp.send("RETR f")


VALID_BLOCK_SEQUENCES = {
    "backwards": [encode_block(b"def", 3) + encode_block(b"abc") + encode_last_block(1)],
    "EOF first": [encode_block(offset=1, flags=EOF) + encode_block(b"abcdef", flags=EOD)],
    "EOF with a count": [encode_block(b"abcdef") + HEADER.pack(EOF | EOD, 99, 1)],
    "closing": [encode_block(b"abcdef") + encode_block(offset=1, flags=EOF | EOD | CLOSE)],
    "empty blocks": [
        encode_block(offset=999) + encode_block(b"abcdef") + encode_block() + encode_last_block(1)
    ],
    "ignored flags": [encode_block(b"abcdef", flags=0x80) + encode_last_block(1)],
    "overlapping": [encode_block(b"abcd") + encode_block(b"cdef", 2) + encode_last_block(1)],
    "idle streams": [encode_last_block(3), encode_last_block(), encode_block(b"abcdef", flags=EOD)],
    "a stray that closes": [b"", encode_file(b"abcdef")],
}


@pytest.mark.parametrize("streams", VALID_BLOCK_SEQUENCES.values(), ids=VALID_BLOCK_SEQUENCES)
def test_valid_block_sequence_is_stored(ftp, endpoint, streams):
    reply = store_blocks(ftp, *streams)
    assert reply.code == 226
    assert (endpoint.root / "f").read_bytes() == b"abcdef"
    reply = ftp.command("CKSM ADLER32 0 -1 f")
    assert reply.text == f"{zlib.adler32(b'abcdef'):08x}"


def test_mode_e_upload_sends_first_and_last_performance_marker(ftp):
    reply = store_blocks(ftp, encode_file(b"abc"))
    assert reply.code == 226
    counts = [reply.lines[3] for reply in ftp.preliminary_replies if reply.code == 112]
    assert (counts[0], counts[-1]) == (" Stripe Bytes Transferred: 0", " Stripe Bytes Transferred: 3")


def test_sender_may_reconnect_for_each_file(ftp, endpoint):
    ftp.expect("MODE E", 200)
    address = ftp.request_passive_address()
    endings = [
        encode_block(offset=1, flags=EOF | EOD | CLOSE),
        encode_last_block(1) + encode_block(flags=CLOSE),
        encode_last_block(1),
    ]
    for index, ending in enumerate(endings):
        with ftp.connect(address) as data:
            data.sendall(encode_block(b"%d" % index) + ending)
        ftp.expect(f"STOR {index}", 226)
    assert snapshot_directory(endpoint.root) == {name: compute_fingerprint(name.encode()) for name in "012"}


INVALID_UPLOADS = {
    "short": (encode_file(b"abc"), "ends after 3 of 6"),
    "holed": (encode_block(b"ab") + encode_block(b"ef", 4) + encode_last_block(1), "gap at byte 2"),
    "far past the size": (
        encode_block(b"abcdef") + encode_block(b"x", 1 << 40) + encode_last_block(1),
        "far past",
    ),
    "past any size": (encode_block(b"x", 2**64 - 1), "not a MODE E block"),
    "cut in a block": (encode_block(b"abcdef")[:-1], "closed it"),
    "cut in a header": (encode_block(b"abcdef") + b"\x48", "closed it"),
    "no EOD": (encode_block(b"abcdef"), "closed it"),
    "two EOFs": (encode_block(offset=1, flags=EOF) + encode_file(b"abcdef"), "second end-of-file"),
    "too many streams": (encode_block(b"abcdef") + encode_last_block(65), "limit is 64"),
    "not blocks": (b"GET / HTTP/1.1\r\n\r\n", "not a MODE E block"),
}


@pytest.mark.parametrize(("stream", "cause"), INVALID_UPLOADS.values(), ids=INVALID_UPLOADS)
def test_invalid_upload_returns_426_and_keeps_old_file(ftp, endpoint, stream, cause):
    old_content = write_random_file(endpoint.root / "f", 10)
    ftp.expect("ALLO 6", 200)
    reply = store_blocks(ftp, stream)
    assert reply.code == 426 and cause in reply.text
    assert (endpoint.root / "f").read_bytes() == old_content
    assert (
        endpoint.wait_for_record("transfer", result="failed", path=endpoint.path("f"))["error"] == reply.text
    )
    reply = store_blocks(ftp, encode_file(b"new"))
    assert reply.code == 226
    wait_until(
        lambda: snapshot_directory(endpoint.root) == {"f": compute_fingerprint(b"new")},
        "removal of the staging file",
    )


def test_stream_may_be_longer_but_not_shorter_than_allo(ftp, endpoint):
    for content, code in [(b"1234567", 226), (b"123", 426)]:
        ftp.expect("ALLO 6", 200)
        reply = ftp.upload("STOR f", content)
        assert reply.code == code
        assert (endpoint.root / "f").read_bytes() == b"1234567"


@pytest.mark.parametrize("disconnect_kind", ["closes both", "resets the data"])
def test_disconnect_in_stream_mode_keeps_old_file(ftp, endpoint, disconnect_kind):
    old_content, data = write_random_file(endpoint.root / "f", 10), ftp.connect_passive()
    ftp.send("STOR f")
    reply = ftp.read_reply()
    assert reply.code == 150
    data.sendall(b"half")
    assert (endpoint.root / "f").read_bytes() == old_content
    if disconnect_kind == "closes both":
        ftp.close()
    else:
        data.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        data.close()
    endpoint.wait_for_record("transfer", result="failed", path=endpoint.path("f"))
    assert (endpoint.root / "f").read_bytes() == old_content


@pytest.mark.parametrize("mode", "SE")
def test_upload_ignores_connections_without_data(ftp, endpoint, mode):
    ftp.expect(f"MODE {mode}", 200)
    address = ftp.request_passive_address()
    ftp.connect(address).close()
    ftp.connect(address)
    with ftp.connect(address) as data:
        data.sendall(encode_file(b"real") if mode == "E" else b"real")
    ftp.connect(address)
    ftp.expect("STOR f", 226)
    assert (endpoint.root / "f").read_bytes() == b"real"


def test_port_scan_before_sender_is_not_stored_as_empty_file(ftp, endpoint):
    ftp.expect("ALLO 4", 200)
    address = ftp.request_passive_address()
    ftp.send("STOR f")
    with ftp.connect(address) as scan, contextlib.suppress(ConnectionError):
        scan.shutdown(socket.SHUT_WR)
        scan.recv(1)
    with ftp.connect(address) as data:
        data.sendall(b"real")
    reply = ftp.read_final_reply()
    assert reply.code == 226
    assert (endpoint.root / "f").read_bytes() == b"real"


@pytest.mark.parametrize("change", ["rewritten", "shrunk"])
@pytest.mark.parametrize("mode", "SE")
def test_modified_source_fails_download_and_resets_connection(ftp, endpoint, change, mode):
    create_sparse_file(endpoint.root / "f", 48 << 20)
    os.utime(endpoint.root / "f", (0, 0))
    ftp.expect(f"MODE {mode}", 200)
    listener = ftp.listen_active()
    ftp.send("RETR f")
    data = ftp.accept_connection(listener)
    data.recv(1, socket.MSG_PEEK)
    with (endpoint.root / "f").open("r+b") as file:
        file.write(b"x") if change == "rewritten" else file.truncate(20 << 20)
    with pytest.raises(ConnectionResetError):
        read_to_end(data) if mode == "S" else read_blocks(data)
    reply = ftp.read_final_reply()
    assert reply.text.startswith("Source changed")


@pytest.mark.parametrize("abor_encoding", ["plain", "behind Telnet signals", "all urgent"])
def test_abor_cancels_download_and_queued_commands(ftp, endpoint, abor_encoding):
    create_sparse_file(endpoint.root / "f")
    ftp.connect_passive()
    ftp.send("RETR f", "DELE f")
    reply = ftp.read_reply()
    assert reply.code == 150
    if abor_encoding == "behind Telnet signals":
        ftp.socket.sendall(b"\xff\xf4")
        ftp.socket.sendall(b"\xff\xf2", socket.MSG_OOB)
    ftp.socket.sendall(ftp.encode("ABOR"), socket.MSG_OOB if abor_encoding == "all urgent" else 0)
    reply_codes = read_reply_codes(ftp, 3)
    assert reply_codes == [426, 426, 226]
    downloaded = ftp.download("ERET P 0 1 f")
    assert downloaded == b"\0"


def test_abor_of_upload_keeps_old_file_and_each_abor_returns_226(ftp, endpoint):
    old_content, data = write_random_file(endpoint.root / "f", 10), ftp.connect_passive()
    ftp.send("STOR f")
    reply = ftp.read_reply()
    assert reply.code == 150
    data.sendall(b"half")
    ftp.send("ABOR", "ABOR")
    reply_codes = read_reply_codes(ftp, 3)
    assert reply_codes == [426, 226, 226]
    assert (endpoint.root / "f").read_bytes() == old_content


def test_disconnect_with_full_command_queue_cancels_transfer(ftp, endpoint):
    create_sparse_file(endpoint.root / "f")
    ftp.connect_passive()
    ftp.send("RETR f")
    reply = ftp.read_reply()
    assert reply.code == 150
    ftp.send(*["NOOP"] * 300)
    ftp.socket.shutdown(socket.SHUT_WR)
    record = endpoint.wait_for_record("transfer", result="failed", path=endpoint.path("f"))
    assert "control connection was closed" in record["error"]


def test_pipelined_uploads_keep_data_and_reply_order(ftp, endpoint):
    files = [(f"f{index % 45}", b"%d" % index * index) for index in range(60)]
    ftp.expect("MODE E", 200)
    ftp.connect_passive().sendall(b"".join(encode_file(content) for _, content in files))
    ftp.send(
        *(line for name, content in files for line in (f"ALLO {len(content)}", f"STOR {name}")), "SIZE f14"
    )
    for _ in files:
        reply_codes = read_reply_codes(ftp, 2)
        assert reply_codes == [200, 226] and ftp.preliminary_replies[0].code in (125, 150)
    reply = ftp.read_reply()
    assert reply.text == "118"
    assert snapshot_directory(endpoint.root) == {
        name: compute_fingerprint(content) for name, content in files
    }


@pytest.mark.parametrize("failing_path", ["missing/f", ".gftpd-f"], ids=["on the node", "in the front end"])
def test_failed_pipelined_upload_fails_later_uploads(ftp, endpoint, failing_path):
    ftp.expect("MODE E", 200)
    ftp.connect_passive().sendall(encode_file(b"a") + encode_file(b"bad") + encode_file(b"c"))
    ftp.send("STOR a", f"STOR {failing_path}", "STOR c", "NOOP")
    reply_codes = read_reply_codes(ftp, 4)
    assert re.fullmatch("226 550 42[56] 200", " ".join(map(str, reply_codes)))
    wait_until(
        lambda: snapshot_directory(endpoint.root) == {"a": compute_fingerprint(b"a")}, "only the first file"
    )


@pytest.mark.parametrize("failing_path", ["missing", ".gftpd-f"], ids=["on the node", "in the front end"])
def test_failed_pipelined_download_fails_later_downloads(ftp, endpoint, failing_path):
    first, _ = write_random_file(endpoint.root / "a", 10), write_random_file(endpoint.root / "c", 10)
    ftp.expect("MODE E", 200)
    listener = ftp.listen_active()
    ftp.send("RETR a", f"RETR {failing_path}", "RETR c")
    data = ftp.accept_connection(listener)
    reply_codes = read_reply_codes(ftp, 3)
    assert re.fullmatch("226 550 42[56]", " ".join(map(str, reply_codes)))
    assert assemble_blocks(read_blocks(data)) == first
    with pytest.raises((EOFError, ConnectionError)):
        read_blocks(data)
