"""A plugin whose agent waits for as long as a test holds a named pipe open."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from dsi_plugins.posix import Posix
from gftpd.dsi import Agent, Descriptor, Entry, agent_for


class FileReaderAgent(Agent):
    def count_bytes(self, path: str) -> int:
        return len(Path(path).read_bytes())

    def iterate_bytes(self, fd: Descriptor) -> Iterator[bytes]:
        yield from iter(lambda: os.read(fd, 1), b"")

    def iterate_zeros(self, lengths: list[int]) -> Iterator[bytes]:
        return map(bytes, lengths)

    def write_after_delay(self, fd: Descriptor, seconds: float, check_cancelled: Callable[[], None]) -> int:
        time.sleep(seconds)
        check_cancelled()
        return os.write(fd, b"written")

    def _get_uid(self) -> int:
        return os.getuid()


class FifoPosix(Posix):
    def init(self, identity):
        session = super().init(identity)
        session.reader = agent_for(identity, FileReaderAgent)
        return session

    def stat(self, path):
        return (
            super().stat(path)
            if path == "/"
            else Entry(path, size=self.reader.count_bytes(self._root + path))
        )
