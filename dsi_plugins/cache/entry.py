"""The cache entry of one path: an index file, and a sparse copy of one version that sendfile can read.

The index holds the SHA-256 of the version, the random suffix of the data file's name, and one flag byte for
each block. A flag is set once its block is verified and durable, and a flagged block is never written
again. A writer locks the flags of the blocks that it fills, so all nodes of a host can share an entry.
"""

import fcntl
import hashlib
import os
import secrets
import struct
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from gftpd.dsi import Bytes

BLOCK_BYTES = 1 << 20
_INDEX_HEADER = struct.Struct("32s16s")
_STRUCT_FLOCK = struct.Struct("hhqqi0q")


class CacheEntry:
    """An open entry. The shared `flock` on both its files prevents their eviction until `close`."""

    def __init__(self, index_path: str, version: str, size: int) -> None:
        """Open the entry at `index_path`, and replace it with an empty one unless it holds `version`."""
        self._index_path, self._size = index_path, size
        self._digest = hashlib.sha256(ascii((version, size)).encode()).digest()
        self.block_count, self.is_new = -(-size // BLOCK_BYTES), False
        try:
            self._index_fd, self.fd = self._open_files()
        except OSError:
            self._index_fd, self.fd = self._create_files()
            self.is_new = True

    def read_flags(self, blocks: range) -> bytes:
        """Return one byte for each of `blocks`, which is nonzero if that block is present."""
        flags = os.pread(self._index_fd, len(blocks), _INDEX_HEADER.size + blocks.start)
        return flags.ljust(len(blocks), b"\0")

    def lock_absent_blocks(self, blocks: range) -> bool:
        """Lock `blocks` until `close`. Return False if any is present, or is locked by another download."""
        lock = _STRUCT_FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, blocks.start, len(blocks), 0)
        try:
            fcntl.fcntl(self._index_fd, fcntl.F_OFD_SETLK, lock)
            return not any(self.read_flags(blocks))
        except OSError:
            return False

    def try_write(self, offset: int, data: Bytes) -> bool:
        """Write `data` into locked blocks. Return False on an error, which must not fail the download.

        A removed entry takes no more data, since eviction cannot count its space against `max_bytes`.
        """
        try:
            return os.fstat(self.fd).st_nlink > 0 and os.pwrite(self.fd, data, offset) == len(data)
        except OSError:
            return False

    def publish_blocks(self, block_indexes: Iterable[int]) -> None:
        """Set the flags of these blocks, after a flush, so that a power failure leaves no false flag."""
        os.fdatasync(self.fd)
        for index in block_indexes:
            os.pwrite(self._index_fd, b"\1", _INDEX_HEADER.size + index)

    def close(self) -> None:
        os.close(self.fd)
        os.close(self._index_fd)

    def _open_files(self) -> tuple[int, int]:
        """Return descriptors of the index and the data. Remove an invalid entry, and raise OSError."""
        with ExitStack() as stack:
            index_fd = _open_file(self._index_path, stack)
            digest, data_path = _read_header(index_fd, self._index_path)
            with suppress(OSError):
                fd = _open_file(data_path, stack)
                if digest == self._digest and os.fstat(fd).st_size == self._size:
                    stack.pop_all()
                    return index_fd, fd
        remove_entry_files(self._index_path)
        raise FileNotFoundError(data_path)

    def _create_files(self) -> tuple[int, int]:
        directory, name = os.path.split(self._index_path)
        os.makedirs(directory, mode=0o700, exist_ok=True)
        suffix = secrets.token_bytes(16)
        data_path = _get_data_path(self._index_path, suffix)
        with ExitStack() as stack, tempfile.NamedTemporaryFile(dir=directory, prefix=name) as index_file:
            fd = _open_file(data_path, stack, os.O_CREAT | os.O_EXCL)
            stack.callback(os.unlink, data_path)
            os.ftruncate(fd, self._size)
            index_fd = _open_file(index_file.name, stack)
            os.write(index_fd, _INDEX_HEADER.pack(self._digest, suffix))
            os.link(index_file.name, self._index_path)  # EEXIST if a concurrent download has created it
            stack.pop_all()
        return index_fd, fd


def remove_entry_files(index_path: str) -> None:
    """Remove an entry, if there is one. Downloads that have it open are unaffected."""
    with suppress(OSError), open(index_path, "rb") as index_file:
        os.unlink(index_path)
        os.unlink(_read_header(index_file.fileno(), index_path)[1])


def _open_file(file_path: str, stack: ExitStack, flags: int = 0) -> int:
    """Open and lock a file of an entry, and set its time of last use. `stack` closes the descriptor."""
    fd = os.open(file_path, os.O_RDWR | os.O_NOFOLLOW | flags, 0o600)
    stack.callback(os.close, fd)
    if os.fstat(fd).st_uid != os.geteuid():
        raise PermissionError(f"{file_path} belongs to another account, so it could hold any data")
    fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    os.utime(fd)
    return fd


def _read_header(index_fd: int, index_path: str) -> tuple[bytes, str]:
    """Return the version's digest and the path of the data file."""
    header = os.pread(index_fd, _INDEX_HEADER.size, 0).ljust(_INDEX_HEADER.size, b"\0")
    digest, suffix = _INDEX_HEADER.unpack(header)
    return digest, _get_data_path(index_path, suffix)


def _get_data_path(index_path: str, suffix: bytes) -> str:
    return f"{index_path}-{suffix.hex()}"
