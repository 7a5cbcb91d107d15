"""Keep receiving from a client that sends its next request before it reads the current response."""

import select
import tempfile
from contextlib import suppress
from typing import IO

from gftpd.dsi import Failure, Unavailable
from gftpd.net.connection import Connection
from gftpd.runtime.job import POLL_SECONDS
from gftpd.storage.assembler import SpillArea

_READ_BYTES = 64 << 10


class SpoolingConnection(Connection):
    """A TLS connection that spools its input to a temporary file while a send is blocked.

    A client that writes a large PUT behind a GET reads nothing until the PUT is sent. Without the spool,
    both sides would block in their sends until the stall timeout.
    """

    spill_area: SpillArea | None = None
    """Provides the directory and the quota of the spool. None disables spooling."""
    _spool: tuple[IO[bytes], SpillArea] | None = None
    _read_offset = _write_offset = 0

    def has_unread(self) -> bool:
        return self._spool is not None or super().has_unread()

    def receive_once(self) -> bool:
        return self._spool is not None or super().receive_once()

    def receive_more(self) -> bool:
        if self._spool is None:
            return super().receive_more()
        file = self._spool[0]
        file.seek(self._read_offset)
        data = file.read(_READ_BYTES)
        self._read_offset += len(data)
        self.unread = memoryview(bytes(self.unread) + data)
        if self._read_offset == self._write_offset:
            self._close_spool()
        return True

    def receive_into(self, buffer: memoryview) -> int:
        if self._spool is None:
            return super().receive_into(buffer)
        if not self.unread:
            self.receive_more()
        data = self.consume_unread(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close_with_reset(self) -> None:
        self._close_spool()
        super().close_with_reset()

    def _unblock_peer(self) -> bool:
        if self.spill_area is None:
            return False
        start_offset, poller = self._write_offset, select.poll()
        poller.register(self, select.POLLIN | select.POLLOUT)
        while poller.poll(POLL_SECONDS * 1000) == [(self.fileno(), select.POLLIN)]:
            self.check_cancelled()
            if not (data := self._receive_record()):
                break
            self._append_to_spool(data, self.spill_area)
        return self._write_offset > start_offset

    def _append_to_spool(self, data: bytes, spill_area: SpillArea) -> None:
        """Store `data`. A failure ends the response, since `data` cannot be received again."""
        if self._spool is None:
            self._spool = tempfile.TemporaryFile(dir=spill_area.directory), spill_area  # noqa: SIM115
        file, spill_area = self._spool
        try:
            spill_area.reserve_bytes(len(data))
        except Failure:
            raise Unavailable("the requests pipelined behind this one exceed limits.spill_bytes") from None
        self._write_offset += len(data)
        file.seek(self._write_offset - len(data))
        file.write(data)

    def _close_spool(self) -> None:
        if self._spool:
            (file, spill_area), self._spool = self._spool, None
            spill_area.release_bytes(self._write_offset)
            self._read_offset = self._write_offset = 0
            with suppress(OSError):
                file.close()
