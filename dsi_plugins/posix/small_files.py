"""Reads or stores several small files in one call.

Both functions stop at the first file that meets an error, a link or a lock. gftpd repeats that file with
`send` or `recv`, which handle the cause or report it.
"""

import os
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress

from dsi_plugins.posix import directories, publishing, staging, syscalls, versions
from dsi_plugins.posix.path_resolution import ExportRoot
from gftpd.dsi import Entry, FileContent, SmallUpload, StoredFile

_StagedUpload = tuple[int, str, str, str]
"""The descriptor and name of a staging file, the name of its destination, and its version."""


def read_files(
    root: ExportRoot, paths: Sequence[str], max_bytes: int, byte_range: tuple[int, int] | None
) -> list[FileContent]:
    """Implement `DSI.read_small_files`."""
    files = []
    try:
        for path in paths:
            fd, status = root.open_file_for_reading(path)
            try:
                start, end = byte_range or (0, status.st_size)
                max_bytes -= end - start
                if max_bytes < 0 or versions.get_remaining_tick_seconds(status):
                    break
                version, data = versions.get_version(fd, status), os.pread(fd, end - start, start)
                current = os.fstat(fd)
            finally:
                os.close(fd)
            is_unchanged = (
                current.st_mtime_ns == status.st_mtime_ns and current.st_ctime_ns == status.st_ctime_ns
            )
            if not (is_unchanged and len(data) == end - start):
                break
            files.append(FileContent(Entry("", False, status.st_size, status.st_mtime, version), data))
    except OSError:
        pass
    return files


def store_files(
    root: ExportRoot, uploads: Sequence[SmallUpload], replace: bool, check_cancelled: Callable[[], None]
) -> list[StoredFile]:
    """Implement `LockingDSI.store_small_files` for the leading `uploads` that share a directory.

    All are written before the first is flushed, and the directory is flushed once, so a journaling file
    system needs two commits for the batch instead of two for each file.
    """
    try:
        directory_fd, name = root.open_parent(uploads[0].path)
    except OSError:
        return []
    staged: list[_StagedUpload] = []
    stored: list[StoredFile] = []
    try:
        if _stage_files(directory_fd, uploads[0].path.removesuffix(name), uploads, replace, staged):
            check_cancelled()
            try:
                fd, stage, _, version = staged[0]
                publishing.verify_staging_file(root, directory_fd, fd, stage, uploads[0].path, version)
                for fd, stage, name, version in staged:
                    replaced_size = publishing.rename_into_place(directory_fd, fd, stage, name, replace, None)
                    stored.append(StoredFile(version, replaced_size))
            except OSError:
                pass
            if stored:
                directories.sync_directory(directory_fd, staged[0][0])
    finally:
        for index, (fd, stage, _, _) in enumerate(staged):
            if index >= len(stored):
                _discard_staging_file(directory_fd, fd, stage)
            else:
                os.close(fd)
        os.close(directory_fd)
    return stored


def _stage_files(
    directory_fd: int, parent: str, uploads: Sequence[SmallUpload], replace: bool, staged: list[_StagedUpload]
) -> bool:
    """Add the leading `uploads` in `parent` to `staged`. Return True if there are any, all flushed."""
    try:
        for upload in uploads:
            name = upload.path.removeprefix(parent)
            if "/" in name:
                break
            staged.append(_write_staging_file(directory_fd, name, upload, replace))
    except OSError:
        pass
    try:
        for fd, _, _, _ in staged[1:]:
            syscalls.start_writeback(fd)
        for fd, _, _, _ in staged:
            os.fsync(fd)
    except OSError:
        return False
    return bool(staged)


def _write_staging_file(directory_fd: int, name: str, upload: SmallUpload, replace: bool) -> _StagedUpload:
    """Create a staging file with the data, version and checksum of `upload`, or raise and leave none."""
    stage, data = upload.stage, upload.data
    if not os.access(name, os.F_OK, dir_fd=directory_fd, follow_symlinks=False):
        fd, _, _ = staging.create_only_staging_file(directory_fd, stage, 0o666)
    elif replace and stat.S_ISREG(os.lstat(name, dir_fd=directory_fd).st_mode):
        fd, _, _ = publishing.create_replacement(directory_fd, name, stage, staging.create_only_staging_file)
    else:
        raise FileExistsError
    try:
        if os.write(fd, data) != len(data):
            raise OSError
        version = versions.assign_version(fd)[1]
        versions.store_checksum(fd, version, upload.adler32)
    except BaseException:
        _discard_staging_file(directory_fd, fd, stage)
        raise
    return fd, stage, name, version


def _discard_staging_file(directory_fd: int, fd: int, stage: str) -> None:
    with suppress(OSError):
        staging.remove_staging_file(directory_fd, fd, stage)
    os.close(fd)
