"""Converts line ends for TYPE A: LF in storage, CRLF on the wire."""

from collections.abc import Iterable, Iterator

from gftpd.dsi import Bytes
from gftpd.net.receiving import Write


def encode_line_ends(chunks: Iterable[Bytes]) -> Iterator[bytes]:
    return (bytes(chunk).replace(b"\n", b"\r\n") for chunk in chunks)


class AsciiDecoder:
    """Converts CRLF to LF in a stream that starts at offset 0, and passes the result to `write`."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self.byte_count = 0
        """The number of bytes passed to `write`."""
        self._pending_carriage_return = b""

    def write(self, _offset: int, data: Bytes) -> None:
        text = (self._pending_carriage_return + data).replace(b"\r\n", b"\n")
        self._pending_carriage_return = b"\r" if text.endswith(b"\r") else b""
        self._write_decoded(text.removesuffix(self._pending_carriage_return))

    def flush(self) -> None:
        self._write_decoded(self._pending_carriage_return)

    def _write_decoded(self, text: bytes) -> None:
        if text:
            self._write(self.byte_count, text)
            self.byte_count += len(text)
