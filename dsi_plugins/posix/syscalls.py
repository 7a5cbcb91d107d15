"""The Linux system calls that the `os` module lacks. Each releases the GIL, since storage may hang."""

import ctypes
import os
import struct
from functools import cache

AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH = 0x100, 0x1000
_RENAME_NOREPLACE = 1
_RESOLVE_NO_SYMLINKS = 4
_SYNC_FILE_RANGE_WRITE = 2
_WHOLE_FILE = ctypes.c_int64(0)
_SYS_OPENAT2 = 437
_STATX_TYPE, _STATX_INO, _STATX_MNT_ID, _STATX_MNT_ID_UNIQUE = 0x1, 0x100, 0x1000, 0x4000
_STATX_MOUNT = _STATX_MNT_ID | _STATX_MNT_ID_UNIQUE
_STATX_FIELDS = struct.Struct("28xH2xQ96x16s")  # stx_mode, stx_ino, and stx_dev_major to stx_mnt_id
_OPEN_HOW = struct.Struct("QQQ")
_OPEN_HOW_SIZE = ctypes.c_size_t(_OPEN_HOW.size)

_StatxBuffer = ctypes.c_char * 256
_libc = ctypes.CDLL(None, use_errno=True)
_syscall, _statx, _renameat2 = _libc.syscall, _libc.statx, _libc.renameat2


def make_os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def encode_path(path: str) -> bytes:
    """Encode `path` for a C function, which would silently truncate it at a null byte."""
    if "\0" in path:
        raise ValueError("embedded null byte")
    return path.encode() if path.isascii() else os.fsencode(path)


@cache
def _pack_open_how(flags: int) -> bytes:
    return _OPEN_HOW.pack(flags | os.O_CLOEXEC, 0, _RESOLVE_NO_SYMLINKS)


def open_without_links(directory_fd: int, path: bytes, flags: int) -> int:
    """Open `path` with openat2(RESOLVE_NO_SYMLINKS). Return the descriptor, or the negated errno."""
    fd: int = _syscall(_SYS_OPENAT2, directory_fd, path, _pack_open_how(flags), _OPEN_HOW_SIZE)
    return fd if fd >= 0 else -ctypes.get_errno()


def get_mount_key(fd: int) -> bytes:
    """Return the device number and mount id of `fd`, or b"" if statx fails."""
    buffer = _StatxBuffer()
    return b"" if _statx(fd, b"", _AT_EMPTY_PATH, _STATX_MOUNT, buffer) else buffer.raw[136:152]


def get_mode_inode_and_mount_key(path: bytes) -> tuple[int, int, bytes]:
    """Describe `path` without following a link in its last component. All fields are zero on failure."""
    buffer = _StatxBuffer()
    _statx(AT_FDCWD, path, _AT_SYMLINK_NOFOLLOW, _STATX_TYPE | _STATX_INO | _STATX_MOUNT, buffer)
    return _STATX_FIELDS.unpack_from(buffer)


def rename_noreplace(source_directory_fd: int, source: str, target_directory_fd: int, target: str) -> int:
    """Call renameat2(RENAME_NOREPLACE). Return 0, or the errno."""
    failed = _renameat2(
        source_directory_fd, encode_path(source), target_directory_fd, encode_path(target), _RENAME_NOREPLACE
    )
    return ctypes.get_errno() if failed else 0


def start_writeback(fd: int) -> None:
    """Start writing the dirty pages of `fd` without waiting. The next fsync reports any error."""
    _libc.sync_file_range(fd, _WHOLE_FILE, _WHOLE_FILE, _SYNC_FILE_RANGE_WRITE)


def sync_file_system(fd: int) -> None:
    if _libc.syncfs(fd):
        raise make_os_error(ctypes.get_errno())
