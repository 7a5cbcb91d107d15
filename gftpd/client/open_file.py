"""Opens one version of a file for random access, on any storage."""

from contextlib import ExitStack
from typing import Protocol

from gftpd.client.errors import wrap_errors
from gftpd.client.file_task import FileRange
from gftpd.client.location import Location
from gftpd.client.storage.base import CopyStorage
from gftpd.dsi import Entry
from gftpd.net.range_reader import read_ranges


class OpenFile(Protocol):
    entry: Entry

    def read(self, start: int, end: int) -> bytes:
        """Return the bytes from `start` to `end`, truncated at the end of the file."""

    def close(self) -> None: ...


class _SourceFile:
    def __init__(self, storage: CopyStorage, location: Location) -> None:
        self._location, self._exit_stack = location, ExitStack()
        self._source = source = self._exit_stack.enter_context(storage.open_source(FileRange(location.path)))
        self.entry = Entry(location.name, False, source.size, source.mtime or 0.0, source.version)

    def read(self, start: int, end: int) -> bytes:
        with wrap_errors(self._location):
            return b"".join(map(bytes, read_ranges(self._source, [(start, min(end, self.entry.size))])))

    def close(self) -> None:
        self._exit_stack.close()


def open_file(storage: CopyStorage, location: Location, block_size: int) -> OpenFile:
    if storage.protocol != "gridftp":
        return _SourceFile(storage, location)
    from gftpd.client.remote_file import RemoteFile
    from gftpd.client.storage.gridftp import GridFtpStorage

    assert isinstance(storage, GridFtpStorage)
    return RemoteFile(storage, location, block_size)
