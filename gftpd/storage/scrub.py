"""Compares a file's bytes with its stored checksum. It never stores a checksum, and never recalls a file."""

from contextlib import closing
from enum import StrEnum
from typing import NamedTuple

from gftpd.dsi import DSI, Changed, Offline, SymbolicLinkError
from gftpd.ipc.errors import describe_failure, to_failure
from gftpd.net.range_reader import read_ranges
from gftpd.runtime.job import Job
from gftpd.storage.checksums import create_digest
from gftpd.storage.tree_walk import is_concurrent_change


class FileStatus(StrEnum):
    VERIFIED = "verified"
    MISMATCH = "mismatch"
    UNREADABLE = "unreadable"
    CHANGED = "changed"
    """It was removed, replaced or written to during the scan."""
    NO_CHECKSUM = "without checksum"
    OFFLINE = "offline"
    LINK = "link"


class FileResult(NamedTuple):
    status: FileStatus
    detail: str = ""

    @classmethod
    def from_error(cls, error: OSError) -> "FileResult":
        status = FileStatus.CHANGED if is_concurrent_change(error) else FileStatus.UNREADABLE
        return cls(status, describe_failure(to_failure(error)).message)

    @property
    def has_failed(self) -> bool:
        return self.status in (FileStatus.MISMATCH, FileStatus.UNREADABLE)


def verify_file(dsi: DSI, path: str, job: Job) -> FileResult:
    """Read the file `path` at the rate limit of `job`, and compare its Adler-32 with the stored one."""
    try:
        return _compare_checksums(dsi, path, job)
    except SymbolicLinkError:
        return FileResult(FileStatus.LINK)
    except Offline:
        return FileResult(FileStatus.OFFLINE)
    except Exception as error:  # a plugin's bug with one file must not end the scrub
        return FileResult.from_error(to_failure(error))


def _compare_checksums(dsi: DSI, path: str, job: Job) -> FileResult:
    with closing(dsi.open_for_scrub(path)) as source:
        if source.is_offline:
            return FileResult(FileStatus.OFFLINE)
        if (stored_value := source.checksum("adler32")) is None:
            return FileResult(FileStatus.NO_CHECKSUM)
        digest = create_digest("adler32")
        with closing(read_ranges(source, [(0, source.size)])) as chunks:
            for chunk in chunks:
                digest.update(chunk)
                job.add_progress(len(chunk))
    if digest.hexdigest() == stored_value:
        return FileResult(FileStatus.VERIFIED)
    with closing(dsi.open_for_scrub(path)) as current:
        if (current.version, current.checksum("adler32")) != (source.version, stored_value):
            raise Changed("the file changed while it was being read")
    return FileResult(FileStatus.MISMATCH, f"stored adler32 {stored_value}, computed {digest.hexdigest()}")
