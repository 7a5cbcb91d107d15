"""The PROXY protocol header, built here from HAProxy's specification."""

import socket
import struct

import pytest

from gftpd.wire.proxy_header import is_load_balancer, parse_proxy_header

SIGNATURE = bytes.fromhex("0d0a0d0a000d0a515549540a")
IPV4_BLOCK = socket.inet_aton("192.0.2.7") + socket.inet_aton("192.0.2.1") + struct.pack("!HH", 4000, 2811)


def encode_version_2(body, command=0x21, family=0x11):
    return SIGNATURE + struct.pack("!BBH", command, family, len(body)) + body


def encode_ipv6_block(host):
    return socket.inet_pton(socket.AF_INET6, host) + bytes(16) + struct.pack("!HH", 4000, 2811)


@pytest.mark.parametrize(
    ("header", "expected_client"),
    [
        (b"PROXY TCP4 192.0.2.7 192.0.2.1 4000 2811\r\n", ("192.0.2.7", 4000)),
        (b"PROXY TCP6 2001:db8::7 2001:db8::1 4000 2811\r\n", ("2001:db8::7", 4000)),
        (b"PROXY UNKNOWN\r\n", None),
        (encode_version_2(IPV4_BLOCK), ("192.0.2.7", 4000)),
        (encode_version_2(IPV4_BLOCK + b"\x04\x00\x02ab"), ("192.0.2.7", 4000)),
        (encode_version_2(encode_ipv6_block("2001:db8::7"), family=0x21), ("2001:db8::7", 4000)),
        (encode_version_2(encode_ipv6_block("::ffff:192.0.2.7"), family=0x21), ("192.0.2.7", 4000)),
        (encode_version_2(b"", command=0x20, family=0), None),
    ],
)
def test_valid_header_is_parsed_only_once_complete(header, expected_client):
    prefix_results = [parse_proxy_header(header[:length]) for length in range(len(header))]
    result = parse_proxy_header(header + b"USER anonymous\r\n")

    assert prefix_results == [None] * len(header)
    assert result == (len(header), expected_client)


@pytest.mark.parametrize(
    "data",
    [
        b"\x16\x03\x01",
        b"PROXY TCP4 192.0.2.7 192.0.2.1 4000\r\n",
        b"PROXY TCP4 2001:db8::7 192.0.2.1 4000 2811\r\n",
        b"PROXY TCP4 example.org 192.0.2.1 4000 2811\r\n",
        b"PROXY TCP4 \xff 192.0.2.1 4000 2811\r\n",
        b"PROXY TCP6 fe80::1%\nforged ::1 4000 2811\r\n",
        b"PROXY TCP4 192.0.2.7 192.0.2.1 65536 2811\r\n",
        b"PROXY UNKNOWN " + b"x" * 100,
        encode_version_2(IPV4_BLOCK[:-1]),
        encode_version_2(IPV4_BLOCK, command=0x11),
        encode_version_2(IPV4_BLOCK, family=0x12),
        encode_version_2(bytes(5000))[:16],
    ],
)
def test_malformed_header_raises_value_error(data):
    with pytest.raises(ValueError, match=r"PROXY protocol|octets|decode"):
        parse_proxy_header(data)


def test_load_balancers_match_addresses_and_networks_of_both_families():
    hosts = ["192.0.2.10", "::ffff:192.0.2.10", "2001:db8::5", "192.0.2.11", "::1"]

    results = [is_load_balancer(host, ("192.0.2.10", "2001:db8::/64")) for host in hosts]

    assert results == [True, True, True, False, False]
