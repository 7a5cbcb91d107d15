"""A store that behaves like tape: few drives, a slow mount, and data only in order."""

import threading
import time
from collections.abc import Iterator
from pathlib import Path

from examples.folder_dsi import Folder, Reader, Writer
from gftpd.dsi import Bytes, Failure, Order, Phase, Sink, Source, TransferEvent, Unavailable, Upload

RECORD_BYTES = 256 << 10


class TapeOptions(Folder.options_type, frozen=True):
    drives: int = 2
    """The number of drives on each node."""
    mount_seconds: float = 2
    queue_seconds: float = 60


class TapeReader(Reader):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.piece_size = self.size or 1  # one pass, rather than a seek for every stream

    def read(self, offset: int, length: int) -> Iterator[Bytes]:
        for position in range(0, length, RECORD_BYTES):
            yield from super().read(offset + position, min(RECORD_BYTES, length - position))


class TapeWriter(Writer):
    order = Order.SEQUENTIAL

    def write(self, offset: int, data: Bytes) -> None:
        if offset != self.file.tell():
            raise Failure("a tape cannot be written out of order")
        super().write(offset, data)


class Tape(Folder):
    options_type = TapeOptions

    def __init__(self, options: TapeOptions) -> None:
        super().__init__(options)
        self._free_drives = threading.Semaphore(options.drives)
        self._transfers_with_drive: set[int] = set()

    def trev(self, event: TransferEvent) -> None:
        """Acquire a drive at the start. Release it at the final event, which every transfer gets."""
        if event.phase is Phase.STARTED:
            if not self._free_drives.acquire(timeout=self.options.queue_seconds):
                raise Unavailable("all drives are busy")
            self._transfers_with_drive.add(event.transfer)
        elif event.phase is not Phase.PROGRESS and event.transfer in self._transfers_with_drive:
            self._transfers_with_drive.remove(event.transfer)
            self._free_drives.release()

    def send(self, path: str) -> Source:
        return TapeReader(self._mount_tape(path))

    def recv(self, path: str, upload: Upload) -> Sink:
        return TapeWriter(self._mount_tape(path), upload)

    def _mount_tape(self, path: str) -> Path:
        time.sleep(self.options.mount_seconds)
        return Path(self.options.root + path)
