"""Lists every file of an export, in constant memory and with one directory open at a time."""

import errno
import marshal
import posixpath
from collections.abc import Callable, Iterator
from itertools import islice
from tempfile import SpooledTemporaryFile
from typing import IO, NamedTuple, cast

from gftpd.auth.namespace import MAX_PATH_LENGTH, Namespace
from gftpd.config.exports import Export
from gftpd.dsi import DSI, STAGE_PREFIX, Failure, SymbolicLinkError
from gftpd.ipc.errors import get_errno

_BATCH_SIZE = 1000
_MAX_QUEUE_MEMORY_BYTES = 1 << 20

OnError = Callable[[str, OSError], None]
"""Takes the path within the export of a directory that could not be listed, and the cause."""


class FileBatch(NamedTuple):
    """Some of the entries of one directory."""

    prefix: str
    """The directory's path within the export, with a trailing slash."""
    files: list[tuple[str, int]]
    """The name and size of each file."""
    reserved_names: list[str]
    """The files whose names start with `STAGE_PREFIX`."""
    directory_names: list[str]


def is_concurrent_change(error: OSError) -> bool:
    """Return True if `error` means that an entry was removed or changed after it had been listed."""
    return isinstance(error, SymbolicLinkError) or get_errno(error) in (
        errno.ENOENT,
        errno.ENOTDIR,
        errno.EISDIR,
        errno.ESTALE,
    )


def walk_export(dsi: DSI, export: Export, namespace: Namespace, on_error: OnError) -> Iterator[FileBatch]:
    """Yield the entries of `export`, breadth first. Raise if its root directory cannot be listed.

    Links are not followed, and the paths of other exports are omitted. The queue of directories spills to
    a temporary file.
    """
    with SpooledTemporaryFile(_MAX_QUEUE_MEMORY_BYTES) as queue:
        marshal.dump("/", queue)
        for directory in _read_queue(queue):
            try:
                for batch in _list_directory(dsi, export, namespace, directory):
                    queue.write(
                        b"".join(marshal.dumps(batch.prefix + name) for name in batch.directory_names)
                    )
                    yield batch
            except OSError as error:
                if directory == "/":
                    raise
                if not (directory == "/lost+found" and get_errno(error) == errno.EACCES):
                    on_error(directory, error)


def _read_queue(queue: IO[bytes]) -> Iterator[str]:
    """Yield each path in `queue`. While the caller runs, the file position is at the end, for appending."""
    offset = 0
    while offset < queue.tell():
        queue.seek(offset)
        path = marshal.load(queue)
        offset = queue.tell()
        queue.seek(0, 2)
        yield path


def _list_directory(dsi: DSI, export: Export, namespace: Namespace, directory: str) -> Iterator[FileBatch]:
    prefix = posixpath.join(directory, "")
    full_prefix = export.path.rstrip("/") + prefix
    if len(full_prefix) > MAX_PATH_LENGTH:
        raise Failure(errno=errno.ENAMETOOLONG)

    def is_in_export(entry: tuple[str, int | None]) -> bool:
        location = namespace.find_export_path(full_prefix + entry[0])
        return location is not None and location.export.path == export.path

    entries = iter(dsi.scan_directory(directory))
    if namespace.has_exports_below(full_prefix[:-1] or "/"):
        entries = filter(is_in_export, entries)
    while page := list(islice(entries, _BATCH_SIZE)):
        yield _classify_entries(prefix, page)


def _classify_entries(prefix: str, entries: list[tuple[str, int | None]]) -> FileBatch:
    names, sizes = zip(*entries, strict=True)
    if None not in sizes and STAGE_PREFIX not in "".join(names):  # the usual case needs no loop
        return FileBatch(prefix, cast(list[tuple[str, int]], entries), [], [])
    batch = FileBatch(prefix, [], [], [])
    for name, size in entries:
        if name.startswith(STAGE_PREFIX):
            if size is not None:
                batch.reserved_names.append(name)
        elif size is None:
            batch.directory_names.append(name)
        else:
            batch.files.append((name, size))
    return batch
