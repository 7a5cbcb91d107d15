# A read-write DSI over a directory that only it writes to. Uploads create their parent directories.
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gftpd.dsi import DSI, Bytes, Entry, Options, Sink, Source, Upload


class Reader(Source):
    def __init__(self, path: Path) -> None:
        st = os.fstat((file := path.open("rb")).fileno())  # an open file keeps its version
        self.file, self.size, self.version = file, st.st_size, f"{st.st_ino}-{st.st_mtime_ns}"

    def read(self, offset: int, length: int) -> Iterator[Bytes]:
        yield os.pread(self.file.fileno(), length, offset)

    def close(self) -> None:
        self.file.close()


class Writer(Sink):
    def __init__(self, path: Path, upload: Upload) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self.file = path, path.with_name(upload.stage).open("xb")

    def write(self, offset: int, data: Bytes) -> None:
        self.file.write(data)  # gftpd has put the blocks in order

    def commit(self, size: int, adler32: str | None, replace: bool) -> None:
        self.file.flush()
        os.fsync(self.file)
        (os.replace if replace else os.link)(self.file.name, self.path)
        os.fsync(directory := os.open(self.path.parent, os.O_RDONLY))
        os.close(directory)
        self.abort()

    def abort(self) -> None:
        Path(self.file.name).unlink(missing_ok=True)
        self.file.close()


class Folder(DSI):
    class options_type(Options, frozen=True):
        root: str

    def stat(self, path: str) -> Entry:
        st = (file := Path(self.options.root + path)).stat()
        return Entry(file.name, file.is_dir(), st.st_size, st.st_mtime, f"{st.st_ino}-{st.st_mtime_ns}")

    def listdir(self, path: str) -> Iterator[Entry]:
        for name in os.listdir(self.options.root + path):
            with suppress(FileNotFoundError):  # removed during the listing
                yield self.stat(f"{path}/{name}")

    def send(self, path: str) -> Source:
        return Reader(Path(self.options.root + path))

    def recv(self, path: str, upload: Upload) -> Sink:
        return Writer(Path(self.options.root + path), upload)
