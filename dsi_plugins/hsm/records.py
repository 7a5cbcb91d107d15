"""The tape state of a file. It is in extended attributes, so it follows renames and all hosts see it."""

import errno
import hashlib
import os
import time
from collections.abc import Callable

import msgspec
from zlib_ng import zlib_ng

from dsi_plugins.posix import versions
from gftpd.dsi import Failure, Locality

RECORD_ATTRIBUTE = "user.gftpd.hsm"
PIN_ATTRIBUTE = "user.gftpd.pin"
METADATA_ATTRIBUTE = "user.gftpd.archive_metadata"
MISSING_FILE_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP)
"""The errors that show that a path does not name a regular file."""
_READ_BYTES = 1 << 20


class DamagedRecordError(Failure):
    """The value of `RECORD_ATTRIBUTE` is not a record."""


class ArchiveRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    id: str
    """Names the tape copy in all site commands. It is stored before the archive command starts."""
    version: str = ""
    """The file version that the archive command has confirmed, or "" if there is none."""
    size: int = 0
    adler32: str = ""
    sha256: str = ""
    location: str = ""
    """The text that the archive command returned."""
    is_offline: bool = False
    """True in a stub: a sparse file with the size, times and access rules of the evicted file."""


class FileState:
    """The state of a regular file in the buffer. `file` is a descriptor or a host path."""

    def __init__(self, file: int | str, status: os.stat_result) -> None:
        self.status = status
        self.posix_version = versions.get_version(file, status)
        self.version = to_stable_version(self.posix_version)
        self.record = read_record(file)

    @property
    def locality(self) -> Locality:
        if self.record and self.record.is_offline:
            return Locality.TAPE
        if not self.status.st_size:
            return Locality.EMPTY
        return (
            Locality.DISK_AND_TAPE if self.record and self.record.version == self.version else Locality.DISK
        )


def to_stable_version(posix_version: str) -> str:
    """Remove the inode number from `posix_version`, since eviction and recall replace the inode.

    Other programs' files can share a size and a coarse mtime. Without a generation, the inode number
    takes its place, and `copy_attributes` stores it as the generation of the next inode.
    """
    inode, _, version = posix_version.partition("-")
    mtime_and_generation = version.partition("-")[2]
    if "-" in mtime_and_generation[1:] or int(mtime_and_generation, 16) % 1000:
        return version
    return f"{version}-{inode:0>16}"


def copy_attributes(old_fd: int, new_fd: int) -> None:
    """Copy the user extended attributes of `old_fd` to the inode that replaces it."""
    status, names = os.fstat(old_fd), os.listxattr(old_fd)
    if status.st_mtime_ns % 1000 == 0 and versions.GENERATION_ATTRIBUTE not in names:
        os.setxattr(new_fd, versions.GENERATION_ATTRIBUTE, status.st_ino.to_bytes(8))
    for name in names:
        if name.startswith("user."):
            os.setxattr(new_fd, name, os.getxattr(old_fd, name))


def read_attribute(file: int | str, name: str) -> bytes | None:
    try:
        return os.getxattr(file, name)
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.ENOTSUP):
            return None
        raise


def read_record(file: int | str) -> ArchiveRecord | None:
    """Return the record of `file`. A damaged one is an error, since a stub would read as zeros."""
    if (value := read_attribute(file, RECORD_ATTRIBUTE)) is None:
        return None
    try:
        return msgspec.json.decode(value, type=ArchiveRecord)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise DamagedRecordError(f"the file's attribute {RECORD_ATTRIBUTE} is damaged") from None


def write_record(fd: int, record: ArchiveRecord) -> None:
    os.setxattr(fd, RECORD_ATTRIBUTE, msgspec.json.encode(record))


def read_pin_expiry(file: int | str) -> int:
    """Return the Unix time until which `file` must stay online, or 0."""
    value = read_attribute(file, PIN_ATTRIBUTE) or b""
    return int(value) if value.isdigit() else 0


def is_pinned(file: int | str) -> bool:
    return read_pin_expiry(file) > time.time()


def extend_pin(fd: int, pin_seconds: float) -> None:
    if (expiry_time := int(time.time() + pin_seconds) + 1) > read_pin_expiry(fd):
        os.setxattr(fd, PIN_ATTRIBUTE, b"%d" % expiry_time)


def remove_pin(fd: int) -> None:
    if read_attribute(fd, PIN_ATTRIBUTE) is not None:
        os.removexattr(fd, PIN_ATTRIBUTE)


def compute_checksums(fd: int, check_stopped: Callable[[], None]) -> tuple[str, str]:
    """Return the Adler-32 and the SHA-256 of the file `fd`. `check_stopped` raises to end the read."""
    adler32, sha256, offset = 1, hashlib.sha256(), 0
    while data := os.pread(fd, _READ_BYTES, offset):
        check_stopped()
        adler32 = zlib_ng.adler32(data, adler32)
        sha256.update(data)
        offset += len(data)
    return f"{adler32:08x}", sha256.hexdigest()


def describe_copy(record: ArchiveRecord, path: str, host_path: str) -> dict[str, object]:
    """Return the fields of a request line that the archive and recall commands share."""
    return {
        "file": host_path,
        "path": path,
        "size": record.size,
        "adler32": record.adler32,
        "sha256": record.sha256,
        "location": record.location,
    }
