"""The types and validators that the configuration tables share."""

from typing import Annotated

from msgspec import Meta, Struct

from gftpd.wire.addresses import parse_host_and_port, parse_ip
from gftpd.wire.ranges import MAX_OFFSET

Seconds = Annotated[float, Meta(gt=0, le=1e9)]
Count = Annotated[int, Meta(gt=0, le=MAX_OFFSET)]


class Section(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The base class of a TOML table."""


def check_address(key: str, text: str | None) -> None:
    """Raise ValueError for `key` unless `text` is None or HOST:PORT."""
    try:
        if text is not None:
            parse_host_and_port(text)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None


def check_ip(key: str, text: str | None) -> None:
    """Raise ValueError for `key` unless `text` is None or an IP address."""
    try:
        if text is not None:
            parse_ip(text)
    except ValueError:
        raise ValueError(f"{key}: expected an IP address, got {text!r}") from None


def parse_ports(text: str | int | None) -> range | None:
    """Parse an inclusive range such as "50000-51000", or one port. Raise ValueError if it is invalid."""
    if text is None:
        return None
    first, dash, last = (part.strip() for part in str(text).replace(",", "-").partition("-"))
    last = last if dash else first
    if not (first.isdecimal() and last.isdecimal() and 0 < int(first) <= int(last) < 65536):
        raise ValueError(f'data_ports: expected a range such as "50000-51000", got {text!r}')
    return range(int(first), int(last) + 1)
