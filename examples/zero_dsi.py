"""Memory-to-memory network tests: reading /500M or /10G gives that many zeros, and uploads are discarded."""

import errno
import re
from collections.abc import Iterator

from gftpd.dsi import DSI, Bytes, Command, DiscardStage, Entry, Failure, Order, Sink, Source, Space, Upload

UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
ZEROS = memoryview(bytes(1 << 20))


class Zeros(Source):
    def __init__(self, size: int) -> None:
        self.size = size

    def read(self, offset: int, length: int) -> Iterator[Bytes]:
        for position in range(0, length, len(ZEROS)):
            yield ZEROS[: length - position]


class Null(Sink):
    order = Order.ANY  # so that gftpd neither buffers nor reorders
    token = "null"  # so that each stripe discards its own blocks, rather than relay them

    def write(self, offset: int, data: Bytes) -> None:
        pass

    def commit(self, size: int, adler32: str | None, replace: bool) -> None:
        pass

    def abort(self) -> None:
        pass


class Zero(DSI):
    def stat(self, path: str) -> Entry:
        if path == "/":
            return Entry("", is_dir=True)
        if not (size := re.fullmatch(r"/([0-9]{1,6})([KMGT]?)", path)):
            raise Failure("the file name must be a size, such as 10G", errno.ENOENT)
        return Entry(path[1:], size=int(size[1]) * UNITS[size[2]])

    def listdir(self, path: str) -> Iterator[Entry]:
        return map(self.stat, ("/1M", "/1G", "/1T"))

    def send(self, path: str) -> Source:
        if path == "/":
            raise Failure("the file name must be a size, such as 10G", errno.EISDIR)
        return Zeros(self.stat(path).size)

    def recv(self, path: str, upload: Upload) -> Sink:
        return Null()

    def command(self, command: Command) -> Space | None:
        return None if isinstance(command, DiscardStage) else super().command(command)
