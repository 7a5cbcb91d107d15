"""Parses the header of HAProxy's PROXY protocol, versions 1 and 2, which names a connection's real client."""

import struct
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network
from typing import NamedTuple

from gftpd.wire.addresses import Address, parse_ip

_V1_SIGNATURE, _V2_SIGNATURE = b"PROXY ", b"\r\n\r\n\0\r\nQUIT\n"
_V1_MAX_BYTES = 107
_V1_ADDRESS_TYPES: dict[bytes, type[IPv4Address | IPv6Address]] = {b"TCP4": IPv4Address, b"TCP6": IPv6Address}
_V2_FIXED_PART = struct.Struct("!12xBBH")
"""After the signature: the version and command, the address family and transport, the remaining length."""
_V2_LOCAL_COMMAND, _V2_PROXY_COMMAND = 0x20, 0x21
_V2_ADDRESS_BLOCKS = {0x11: struct.Struct("!4s4xH2x"), 0x21: struct.Struct("!16s16xH2x")}
"""The source address and port, for TCP over IPv4 and IPv6."""
MAX_HEADER_BYTES = 4096


class ProxyHeader(NamedTuple):
    length: int
    client: Address | None
    """None if the load balancer itself is the client, as in a health check."""


def parse_proxy_header(data: bytes) -> ProxyHeader | None:
    """Parse the header at the start of `data`. Return None if it is incomplete, or raise ValueError."""
    if data.startswith(_V2_SIGNATURE):
        return _parse_version_2(data)
    if data.startswith(_V1_SIGNATURE):
        return _parse_version_1(data)
    if _V1_SIGNATURE.startswith(data) or _V2_SIGNATURE.startswith(data):
        return None
    raise ValueError("a connection from cluster.load_balancers must start with a PROXY protocol header")


@lru_cache(4)
def parse_networks(texts: tuple[str, ...]) -> tuple[IPv4Network | IPv6Network, ...]:
    """Parse IP addresses and CIDR networks. Raise ValueError for anything else."""
    return tuple(ip_network(text) for text in texts)


def is_load_balancer(host: str, load_balancers: tuple[str, ...]) -> bool:
    return any(parse_ip(host) in network for network in parse_networks(load_balancers))


def _parse_version_1(data: bytes) -> ProxyHeader | None:
    line, terminator, _ = data[:_V1_MAX_BYTES].partition(b"\r\n")
    if not terminator and len(data) < _V1_MAX_BYTES:
        return None
    match line.split(b" ") if terminator else None:
        case [_, b"UNKNOWN", *_]:
            return ProxyHeader(len(line) + 2, None)
        case [_, family, host, _, port, _] if (
            family in _V1_ADDRESS_TYPES and port.isdigit() and int(port) < 65536 and b"%" not in host
        ):
            address = _V1_ADDRESS_TYPES[family](host.decode("ascii"))
            return ProxyHeader(len(line) + 2, Address(str(parse_ip(str(address))), int(port)))
    raise ValueError("the PROXY protocol header (version 1) is malformed")


def _parse_version_2(data: bytes) -> ProxyHeader | None:
    if len(data) < _V2_FIXED_PART.size:
        return None
    command, family, remaining_bytes = _V2_FIXED_PART.unpack_from(data)
    length, block = _V2_FIXED_PART.size + remaining_bytes, _V2_ADDRESS_BLOCKS.get(family)
    if length > MAX_HEADER_BYTES:
        raise ValueError(f"the PROXY protocol header has {length} bytes, and the limit is {MAX_HEADER_BYTES}")
    if len(data) < length:
        return None
    if command == _V2_LOCAL_COMMAND:
        return ProxyHeader(length, None)
    if command != _V2_PROXY_COMMAND or block is None or remaining_bytes < block.size:
        raise ValueError("the PROXY protocol header (version 2) is malformed, or names no TCP client")
    packed_host, port = block.unpack_from(data, _V2_FIXED_PART.size)
    address = IPv4Address(packed_host) if len(packed_host) == 4 else IPv6Address(packed_host)
    return ProxyHeader(length, Address(str(parse_ip(str(address))), port))
