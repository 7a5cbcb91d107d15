"""The file objects of the fsspec file system."""

import sys
import tempfile
from contextlib import suppress
from typing import IO, Any

from fsspec.spec import AbstractBufferedFile

from gftpd.client.remote_file import RemoteFile


class GridFTPReader(AbstractBufferedFile):  # type: ignore[misc]
    def __init__(self, fs: Any, path: str, file: RemoteFile, details: dict[str, Any], **options: Any) -> None:
        self._file, self.details = file, details
        # RemoteFile reads ahead itself, and an fsspec cache would add a copy of every byte.
        options |= {"size": None, "cache_type": options.get("cache_type") or "none"}
        super().__init__(fs, path, "rb", **options)

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._file.read(start, end)

    def readline(self, size: int | None = -1) -> bytes:
        """Read one line. The inherited method copies a whole block for each line."""
        if self.closed:
            raise ValueError("I/O operation on closed file.")
        line = self._file.read_line(self.loc, self.size if size is None or size < 0 else self.loc + size)
        self.seek(len(line), 1)
        return line

    def close(self) -> None:
        self._file.close()
        super().close()


class GridFTPWriter(AbstractBufferedFile):  # type: ignore[misc]
    """Spools writes to a local file, and uploads it as an atomic, verified copy on commit."""

    def __init__(self, fs: Any, path: str, mode: str, **options: Any) -> None:
        self._spool: IO[bytes] | None = tempfile.NamedTemporaryFile(prefix="gftpd-")  # noqa: SIM115
        self._exception_at_open = sys.exception()
        super().__init__(fs, path, mode, **options)

    def write(self, data: Any) -> int:
        if self.closed or self._spool is None:
            raise ValueError("I/O operation on closed file.")
        try:
            byte_count = self._spool.write(data)
        except OSError:
            self.discard()  # otherwise `close` would publish a truncated file
            raise
        self.loc += byte_count
        return byte_count

    def _upload_chunk(self, final: bool = False) -> None:
        if final and self.autocommit:
            self.commit()

    def commit(self) -> None:
        if self._spool:
            try:
                self._spool.flush()
                mode = "create" if self.mode == "xb" else "overwrite"
                self.fs.put_file(self._spool.name, self.path, mode=mode)
            finally:
                self.discard()

    def discard(self) -> None:
        spool, self._spool = self._spool, None
        if spool:
            with suppress(OSError):  # closing flushes, which fails again on a full disk
                spool.close()

    def close(self) -> None:
        """Publish the file, unless an exception raised since it was opened is being handled.

        `fsspec.open`, text mode and compression wrap this object and call only `close` on it, so
        `__exit__` would not see the exception. It is raised again, so that a caller who closes the file
        in an `except` block cannot mistake the discard for a success.
        """
        exception = sys.exception()
        if self.closed or self._spool is None or exception in (None, self._exception_at_open):
            super().close()
            return
        self.discard()
        super().close()
        assert exception is not None
        exception.add_note(f"{self.path} was not published, because it was closed during this exception")
        raise exception

    def __del__(self) -> None:
        """Close the file, which gzip and other compressors leave open. Only upload errors are printed."""
        current_exception = sys.exception()
        try:
            self.close()
        except BaseException as error:
            if error is not current_exception:
                raise
