"""Parsers for command arguments. Each raises `CommandError` with code 501 for an invalid one."""

from collections.abc import Callable
from typing import TypeVar

from gftpd.frontend.gridftp.session import CommandError
from gftpd.wire.ranges import MAX_OFFSET

T = TypeVar("T")


def parse_argument(parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise CommandError(501, f"Invalid argument: {error}.") from None


def parse_number(text: str, minimum: int = 0, maximum: int = MAX_OFFSET) -> int:
    text = text.strip()
    if not (text.isascii() and text.isdecimal() and len(text) < 20 and minimum <= int(text) <= maximum):
        raise CommandError(501, f"Expected a number from {minimum} to {maximum}.")
    return int(text)


def parse_length(text: str) -> int | None:
    """Return the length in `text`, or None for -1, which means up to the end of the file."""
    return None if text == "-1" else parse_number(text)


def split_fields(argument: str, field_count: int, usage: str) -> list[str]:
    """Split `argument` at spaces. The last field keeps its spaces, since it may be a path."""
    fields = argument.split(" ", field_count - 1)
    if len(fields) < field_count or not all(fields):
        raise CommandError(501, f"Expected {usage}.")
    return fields
