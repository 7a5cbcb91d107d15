"""Parses and formats the addresses of PORT, EPRT, PASV and their striped forms."""

import re
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

_CLASSIC_ADDRESS = re.compile(
    r"([0-9]{1,3}),([0-9]{1,3}),([0-9]{1,3}),([0-9]{1,3}),([0-9]{1,3}),([0-9]{1,3})"
)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if self.is_ipv6 else f"{self.host}:{self.port}"

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    def format_classic(self) -> str:
        return f"{self.host.replace('.', ',')},{self.port >> 8},{self.port & 255}"

    def format_extended(self) -> str:
        return f"|{2 if self.is_ipv6 else 1}|{self.host}|{self.port}|"


@lru_cache(1024)
def parse_ip(host: str) -> IPv4Address | IPv6Address:
    """Parse `host`, and convert an IPv4-mapped IPv6 address to IPv4."""
    address = ip_address(host)
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def parse_address(text: str) -> Address:
    """Parse "h,h,h,h,p,p" or "|family|host|port|"."""
    if match := _CLASSIC_ADDRESS.fullmatch(text):
        *host, high, low = (int(number) for number in match.groups())
        if max(*host, high, low) < 256:
            return Address(".".join(map(str, host)), high << 8 | low)
    elif text and len(fields := text.split(text[0])) == 5:
        _, family, name, port, _ = fields
        if family in ("1", "2") and _is_port(port):
            name = name.partition("%")[0]  # a zone id is meaningful only on the client's host
            return Address(str(parse_ip(name.strip("[]"))), int(port))
    raise ValueError("expected h,h,h,h,p,p or |family|host|port|")


def parse_host_and_port(text: str) -> Address:
    """Parse "host:port" or "[::1]:port"."""
    host, _, port = text.rpartition(":")
    if not (host.strip("[]") and host.isprintable() and _is_port(port)):
        raise ValueError(f"expected HOST:PORT, got {text!r}")
    return Address(host.strip("[]"), int(port))


def _is_port(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) <= 5 and int(text) < 65536
