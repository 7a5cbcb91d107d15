"""Reads the entries of a directory in batches.

Building an `os.stat_result` takes as long as the system call. So this module calls statx through ctypes,
into one array of structs for each batch, and reads each field as a strided slice of that array.
"""

import ctypes
import os
import stat
from collections.abc import Callable, Iterator
from itertools import compress, islice, repeat
from operator import add, mod, mul
from typing import Any

from dsi_plugins.posix import versions
from gftpd.dsi import Entry, EntryBatch

_BATCH_SIZE = 500
_STATX_BYTES = 256
_STATX_FLAGS = 0x100 | 0x800  # AT_SYMLINK_NOFOLLOW and AT_NO_AUTOMOUNT, as in lstat
_STATX_BASIC_STATS = 0x7FF
# The type code and byte offset of fields in struct statx, which are the same on all architectures.
_UID, _GID, _MODE, _INODE, _SIZE = ("I", 20), ("I", 24), ("H", 28), ("Q", 32), ("Q", 40)
_MTIME_SECONDS, _MTIME_NANOSECONDS = ("q", 112), ("I", 120)
_DEVICE_MAJOR, _DEVICE_MINOR = ("I", 136), ("I", 140)
_SERVED_TYPES = {stat.S_IFREG, stat.S_IFDIR}
_statx = ctypes.CDLL(None).statx

FindLinkTarget = Callable[[str], Entry | None]


def read_batches(
    directory_fd: int, unused_fields: frozenset[str], find_link_target: FindLinkTarget
) -> Iterator[EntryBatch]:
    """Yield the regular files and directories, and what `find_link_target` returns for each link's name."""
    with os.scandir(directory_fd) as children:
        names = [child.name for child in islice(children, _BATCH_SIZE)]
        buffer = ctypes.create_string_buffer(len(names) * _STATX_BYTES)  # no later batch is longer
        pointers = [ctypes.byref(buffer, offset) for offset in range(0, len(buffer), _STATX_BYTES)]
        while names:
            encoded_names = os.fsencode("/".join(names)).split(b"/")
            flags, mask = repeat(_STATX_FLAGS), repeat(_STATX_BASIC_STATS)
            results = list(map(_statx, repeat(directory_fd), encoded_names, flags, mask, pointers))
            statuses = memoryview(buffer).cast("B")[: len(names) * _STATX_BYTES]
            modes = _read_column(statuses, _MODE)
            if any(results) or not _SERVED_TYPES.issuperset(map(stat.S_IFMT, set(modes))):
                are_served = [
                    not result and stat.S_IFMT(mode) in _SERVED_TYPES
                    for result, mode in zip(results, modes, strict=True)
                ]
                other_names = [
                    name for name, is_served in zip(names, are_served, strict=True) if not is_served
                ]
                other_entries = [_find_entry(directory_fd, name, find_link_target) for name in other_names]
                yield from EntryBatch.from_entries(filter(None, other_entries))
                names, statuses = list(compress(names, are_served)), _select_statuses(statuses, are_served)
            if names:
                yield _make_batch(directory_fd, names, statuses, unused_fields)
            names = [child.name for child in islice(children, _BATCH_SIZE)]


def _read_column(statuses: memoryview, field: tuple[Any, int]) -> list[Any]:
    """Return the value of `field` in each struct statx of `statuses`."""
    values = statuses.cast(field[0])
    return values[field[1] // values.itemsize :: _STATX_BYTES // values.itemsize].tolist()


def _select_statuses(statuses: memoryview, selectors: list[bool]) -> memoryview:
    offsets = compress(range(0, len(statuses), _STATX_BYTES), selectors)
    return memoryview(b"".join([statuses[offset : offset + _STATX_BYTES] for offset in offsets]))


def _make_batch(
    directory_fd: int, names: list[str], statuses: memoryview, unused_fields: frozenset[str]
) -> EntryBatch:
    """Return `versions.make_entry` of each name, which is a regular file or a directory."""
    count = len(names)
    modes, sizes = _read_column(statuses, _MODE), _read_column(statuses, _SIZE)
    seconds, nanoseconds = _read_column(statuses, _MTIME_SECONDS), _read_column(statuses, _MTIME_NANOSECONDS)
    inodes = _read_column(statuses, _INODE)
    if modes.count(modes[0]) == count:
        are_dirs, permissions = [stat.S_ISDIR(modes[0])] * count, [stat.S_IMODE(modes[0])] * count
    else:
        are_dirs, permissions = list(map(stat.S_ISDIR, modes)), list(map(stat.S_IMODE, modes))
    file_versions = [""] * count
    if "version" not in unused_fields:
        mtimes_ns = list(map(add, map(mul, seconds, repeat(versions.SECOND_NS)), nanoseconds))
        file_versions = _format_rows(b"%x-%x-%x", inodes, sizes, mtimes_ns)
        if not all(map(mod, nanoseconds, repeat(1000))):
            for index, name in enumerate(names):
                if not (nanoseconds[index] % 1000 or are_dirs[index]):
                    proc_path = f"/proc/self/fd/{directory_fd}/{name}"
                    file_versions[index] = versions.add_generation(proc_path, file_versions[index])
    defaults: list[Any] = [None] * count
    return EntryBatch(
        names,
        are_dirs,
        sizes,
        list(map(add, seconds, map(mul, nanoseconds, repeat(1e-9)))),
        file_versions,
        permissions,  # type: ignore[arg-type]  # lists are invariant
        defaults if "uid" in unused_fields else _read_column(statuses, _UID),
        defaults if "gid" in unused_fields else _read_column(statuses, _GID),
        defaults if "unique" in unused_fields else _format_uniques(statuses, inodes),
        defaults,
    )


def _format_uniques(statuses: memoryview, inodes: list[int]) -> list[Any]:
    majors, minors = _read_column(statuses, _DEVICE_MAJOR), _read_column(statuses, _DEVICE_MINOR)
    if majors.count(majors[0]) == minors.count(minors[0]) == len(inodes):
        return _format_rows(b"%x-%%x" % os.makedev(majors[0], minors[0]), inodes)
    return _format_rows(b"%x-%x", list(map(os.makedev, majors, minors)), inodes)


def _format_rows(row_format: bytes, *columns: list[int]) -> list[str]:
    """Return `row_format % row` for each row of `columns`, from a single format operation."""
    row_count = len(columns[0])
    values = [0] * (row_count * len(columns))
    for index, column in enumerate(columns):
        values[index :: len(columns)] = column
    return (b" ".join([row_format] * row_count) % tuple(values)).decode().split(" ")


def _find_entry(directory_fd: int, name: str, find_link_target: FindLinkTarget) -> Entry | None:
    """Describe a name of any type. Return None if it has been removed or is not served."""
    try:
        status = os.stat(name, dir_fd=directory_fd, follow_symlinks=False)
    except FileNotFoundError:
        return None
    if stat.S_IFMT(status.st_mode) in _SERVED_TYPES:
        return versions.make_entry(name, f"/proc/self/fd/{directory_fd}/{name}", status)
    return find_link_target(name) if stat.S_ISLNK(status.st_mode) else None
