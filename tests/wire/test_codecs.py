"""Lines, addresses, blocks, markers, checksums and facts."""

import random
from ipaddress import IPv4Address, IPv6Address

import pytest

from gftpd.dsi import Entry, EntryBatch
from gftpd.wire import mode_e
from gftpd.wire.addresses import Address, parse_address, parse_host_and_port
from gftpd.wire.checksums import parse_algorithm, parse_checksum_value
from gftpd.wire.control_codec import LineBuffer, Reply, decode, encode, format_command, parse_command
from gftpd.wire.listing_format import (
    DEFAULT_FACTS,
    are_owner_names_cached,
    format_fact_line,
    format_fact_lines,
    format_long_line,
    format_time,
    parse_time,
)
from gftpd.wire.markers import create_performance_marker
from tests.support.mode_e_blocks import encode_block, encode_last_block


def test_commands_round_trip_with_any_fragmentation():
    generator = random.Random(1)
    for _ in range(300):
        names = [generator.randbytes(generator.randrange(30)).translate(None, b"\r\n\0") for _ in range(5)]
        stream = b"".join(format_command("stor", decode(name)) for name in names)
        buffer, lines = LineBuffer(), []
        while stream:
            count = generator.randrange(1, 40)
            lines += buffer.feed(stream[:count], 100)
            stream = stream[count:]
        commands = [parse_command(line) for line in lines]
        assert [(verb, encode(name)) for verb, name in commands] == [("STOR", name) for name in names]
        assert buffer.feed(b"\n", 100) == [b""]


def test_format_command_rejects_line_break():
    with pytest.raises(ValueError, match="line break"):
        format_command("DELE", "a\r\nDELE b")


def test_reply_text_cannot_change_line_structure():
    generator = random.Random(2)
    for _ in range(500):
        texts = ["".join(generator.choices(["\r", "\n", "\0", "226 ", "\udcff"], k=4)) for _ in range(4)]
        first, *body, last = Reply(250, texts[0], texts[1:]).encode().splitlines()
        assert (first[:4], [line[:1] for line in body], last) == (b"250-", [b" "] * 3, b"250 End.")
        assert len(Reply(550, texts[0]).encode().splitlines()) == 1


def test_addresses_round_trip():
    generator = random.Random(3)
    for _ in range(300):
        ipv4_address = Address(str(IPv4Address(generator.getrandbits(32))), generator.randrange(65536))
        ipv6_address = Address(str(IPv6Address(generator.getrandbits(128))), generator.randrange(65536))
        assert parse_address(ipv4_address.format_classic()) == ipv4_address
        for address in (ipv4_address, ipv6_address):
            assert parse_address(address.format_extended()) == parse_host_and_port(str(address)) == address


@pytest.mark.parametrize(
    ("text", "host"),
    [
        ("192,0,2,001,4,1", "192.0.2.1"),
        ("!2!::ffff:192.0.2.1!1025!", "192.0.2.1"),
        ("|2|::1%\udcff|1025|", "::1"),
    ],
)
def test_parse_address_normalizes_host(text, host):
    assert parse_address(text) == (host, 1025)


@pytest.mark.parametrize(
    "text", ["", "1,2,3,4,5", "1,2,3,256,4,1", "|1|192.0.2.1|65536|", "|3|::1|5000|", "|1|example.org|5000|"]
)
def test_parse_address_rejects_malformed_text(text):
    with pytest.raises(ValueError, match=r"expected|does not appear"):
        parse_address(text)


def test_block_headers_match_independent_encoder():
    assert mode_e.pack_data_header(2**40, 3) + b"abc" == encode_block(b"abc", 2**40)
    assert [mode_e.pack_closing_header(), mode_e.pack_closing_header(4)] == [
        encode_last_block(),
        encode_last_block(4),
    ]


def test_performance_marker_timestamp_has_one_decimal():
    assert create_performance_marker(1798894145.349, 1, 2, 30).encode() == (
        b"112-Perf Marker\r\n Timestamp: 1798894145.3\r\n Stripe Index: 1\r\n"
        b" Stripe Bytes Transferred: 30\r\n Total Stripe Count: 2\r\n112 End.\r\n"
    )


def test_checksum_is_lowercased_and_padded():
    assert (parse_algorithm("SHA-256"), parse_checksum_value("adler32", "AB01")) == ("sha256", "0000ab01")
    with pytest.raises(ValueError, match="8 hexadecimal"):
        parse_checksum_value("adler32", "123456789")


def test_times_round_trip():
    generator = random.Random(4)
    for seconds in (generator.randrange(-(2**32), 2**36) for _ in range(200)):
        assert parse_time(format_time(seconds)) == seconds
    assert parse_time("19700102000000.25") == 86400.25


def test_parse_time_accepts_leap_second():
    assert parse_time("20161231235960") == parse_time("20170101000000")
    with pytest.raises(ValueError):
        parse_time("20161231235961")


@pytest.mark.parametrize(
    ("mtime", "expected_text"), [(2.0**62, "99991231235959"), (-(2.0**62), "10000101000000")]
)
def test_out_of_range_mtime_is_clamped(mtime, expected_text):
    assert f"Modify={expected_text};" in format_fact_line(Entry("f", mtime=mtime), "f")
    assert format_long_line(Entry("f", mtime=mtime)).endswith(f"{expected_text[:4]} f")


def test_fact_values_are_percent_encoded():
    entry = Entry("n", size=6, unique='"e t;g"', link="/a b;\n")
    assert format_fact_line(entry, "x y", ["Size", "Unique", "UNIX.slink"]) == (
        "Size=6;Unique=%22e%20t%3Bg%22;UNIX.slink=/a%20b%3B%0A; x y"
    )


def test_unknown_owner_is_numeric_and_cached():
    entry = Entry("f", uid=1_987_654_321, gid=1_987_654_322)
    assert not are_owner_names_cached(entry)
    assert "UNIX.owner=1987654321;" in format_fact_line(entry, "f")
    assert are_owner_names_cached(entry)


@pytest.mark.parametrize("unique", ["1f-2a", "a b;", None])
@pytest.mark.parametrize("selected", [DEFAULT_FACTS, ("Size",)])
@pytest.mark.parametrize(("link", "mtime"), [(None, 1.7e9), ("/a b", 0), (None, -4e10), (None, 1e12)])
def test_batch_of_fact_lines_equals_single_lines(unique, selected, link, mtime):
    entries = [
        Entry("file", size=3, mtime=1e9 + 0.5, mode=0o640, uid=0, gid=0, unique=unique),
        Entry("no owner", mtime=-0.5, unique="1f-2b"),
        Entry("directory", is_dir=True, unique="1f-2c"),
        Entry("link", unique="1f-2d", link=link, mtime=mtime),
    ]
    (batch,) = EntryBatch.from_entries(entries)

    lines = format_fact_lines(batch, selected)

    assert lines == [format_fact_line(entry, entry.name, selected) for entry in entries]


@pytest.mark.parametrize("name", ["b", "line\nbreak"])
def test_batch_with_one_time_and_owner_equals_single_lines(name):
    entries = [Entry("a", size=1, mtime=1e9, unique="1"), Entry(name, size=2, mtime=1e9 + 0.5, unique="2")]
    (batch,) = EntryBatch.from_entries(entries)

    lines = format_fact_lines(batch, DEFAULT_FACTS)

    assert lines == [format_fact_line(entry, entry.name) for entry in entries]
