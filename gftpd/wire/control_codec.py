"""Encodes and decodes the commands and replies of the control channel."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_TELNET_BYTES = bytes(range(0xF0, 0x100))
_LAST_LINE = re.compile(b"[0-9]{3} ")
_LINE_BREAK = re.compile("[\r\n\0]")


def decode(data: bytes) -> str:
    """Decode UTF-8. File names are arbitrary bytes, so invalid ones become surrogate escapes."""
    return data.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def is_single_line(text: str) -> bool:
    return text.isprintable() or not _LINE_BREAK.search(text)


def parse_command(line: bytes) -> tuple[str, str]:
    """Return the verb and argument of `line`, without the Telnet signals that may precede ABOR."""
    verb, _, argument = line.lstrip(_TELNET_BYTES).partition(b" ")
    return verb.upper().decode("utf-8", "surrogateescape"), argument.decode("utf-8", "surrogateescape")


def format_command(verb: str, argument: str = "") -> bytes:
    if not is_single_line(argument):
        raise ValueError("a name with a line break cannot be sent over FTP")
    return encode(f"{verb} {argument}\r\n" if argument else f"{verb}\r\n")


class Reply(NamedTuple):
    code: int
    text: str
    body: Sequence[str] = ()
    """The lines of a multi-line reply, between `text` and the closing line."""

    def encode(self) -> bytes:
        code, text, body = self
        if not body and text.isascii() and text.isprintable():  # most replies, without a further call
            return f"{code} {text}\r\n".encode()
        if not body:
            return encode(f"{code} {_replace_line_breaks(text)}\r\n")
        lines = "\r\n ".join(map(_replace_line_breaks, (text, *body)))
        return encode(f"{code}-{lines}\r\n{code} End.\r\n")

    def encode_first_line(self) -> bytes:
        return encode(f"{self.code}-{_replace_line_breaks(self.text)}\r\n")


def is_end_of_reply(lines: bytes) -> bool:
    return _LAST_LINE.match(lines, lines.rfind(b"\n", 0, -1) + 1) is not None


def format_body_line(text: str) -> bytes:
    """Encode a line of a multi-line reply. The leading space distinguishes it from the last line."""
    return encode(f" {_replace_line_breaks(text)}\r\n")


def _replace_line_breaks(text: str) -> str:
    return text if text.isprintable() else _LINE_BREAK.sub("?", text)


class LineBuffer:
    """Splits a byte stream into lines that end in CRLF or LF."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes, max_line_bytes: int) -> list[bytes]:
        """Return the lines that `data` completes. Raise ValueError if any exceeds `max_line_bytes`."""
        if pending := self._pending:
            pending += data
            if b"\n" not in data and len(pending) <= max_line_bytes:
                return []
            data = bytes(pending)
        lines = data.replace(b"\r\n", b"\n").split(b"\n")
        if len(data) > max_line_bytes and max(map(len, lines)) > max_line_bytes:
            raise ValueError(f"a line exceeds {max_line_bytes} bytes")
        pending[:] = lines.pop()
        return lines
