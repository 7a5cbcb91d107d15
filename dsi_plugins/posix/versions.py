"""File versions, and the stored checksums that are bound to them.

A version is the inode number, size and mtime. Inode numbers are reused, so the mtime must be unique:
the plugin gives each file that it writes a nanosecond mtime from the clock. An mtime of whole
microseconds is coarse: a client has set it, or the file system has truncated it. The version of such
a file also has the random value of its generation attribute.

A `file` parameter is a descriptor or a path, as for `os.getxattr`.
"""

import errno
import os
import re
import secrets
import stat
import time
from contextlib import suppress

from gftpd.dsi import Denied, Entry, Invalid

CHECKSUM_ATTRIBUTE = "user.gftpd.adler32"
GENERATION_ATTRIBUTE = "user.gftpd.generation"
SECOND_NS = 1_000_000_000
_CHECKSUM_FORMAT = "1"
_CLOCK_TICK_NS = 12_000_000  # the kernel's clock for file times advances at least every 10 ms
_is_adler32 = re.compile("[0-9a-f]{8}").fullmatch


def format_version(status: os.stat_result) -> str:
    """Return the version without a generation."""
    return "%x-%x-%x" % (status.st_ino, status.st_size, status.st_mtime_ns)  # noqa: UP031 (faster)


def get_version(file: int | str, status: os.stat_result) -> str:
    version = format_version(status)
    if status.st_mtime_ns % 1000 or not stat.S_ISREG(status.st_mode):
        return version
    return add_generation(file, version)


def add_generation(file: int | str, version: str) -> str:
    """Return `version` with the generation of `file`, if it has one."""
    try:
        return f"{version}-{os.getxattr(file, GENERATION_ATTRIBUTE)[:8].hex()}"
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.ENOTSUP, errno.EACCES, errno.EPERM, errno.ENOENT):
            return version
        raise


def make_entry(name: str, file: int | str, status: os.stat_result) -> Entry:
    mode = status.st_mode
    is_directory = stat.S_ISDIR(mode)
    if not (is_directory or stat.S_ISREG(mode)):
        raise Denied("only regular files and directories are served")
    return Entry(
        name,
        is_directory,
        status.st_size,
        status.st_mtime,
        get_version(file, status),
        mode & 0o7777,
        status.st_uid,
        status.st_gid,
        f"{status.st_dev:x}-{status.st_ino:x}",
    )


def get_remaining_tick_seconds(status: os.stat_result) -> float:
    """Return for how long a further write could leave the mtime of `status` unchanged."""
    mtime_ns = status.st_mtime_ns
    if mtime_ns != status.st_ctime_ns:  # a write sets both
        return 0.0
    tick_ns = _CLOCK_TICK_NS if mtime_ns % SECOND_NS else SECOND_NS + _CLOCK_TICK_NS
    remaining_ns = mtime_ns + tick_ns - time.time_ns()
    return remaining_ns / SECOND_NS if 0 < remaining_ns <= 2 * tick_ns else 0.0


def assign_version(fd: int, atime_ns: int | None = None) -> tuple[os.stat_result, str]:
    """Give the written file `fd` a version that no other content has had. Return its status and version."""
    now_ns = time.time_ns() | 1
    try:
        os.utime(fd, ns=(atime_ns or now_ns, now_ns))
    except PermissionError:  # only the owner may choose a time
        return _advance_mtime(fd)
    status = os.fstat(fd)
    if status.st_mtime_ns % 1000:
        return status, format_version(status)
    if _renew_generation(fd) and status.st_mtime_ns % SECOND_NS == 0:
        # With an mtime in the previous second, every later write changes the version.
        os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns - SECOND_NS))
        status = os.fstat(fd)
    return status, get_version(fd, status)


def reassign_version(fd: int) -> None:
    """As `assign_version`, for a published file, whose intermediate versions clients may have seen."""
    remove_checksum(fd)
    status, version = assign_version(fd)
    if status.st_mtime_ns % SECOND_NS == 0 and version == format_version(status):
        _advance_mtime(fd)


def set_mtime(path: str, mtime: float) -> None:
    """Set the mtime, keep a valid checksum, and never return the file to an earlier version."""
    if not abs(mtime) < 2**62:
        raise Invalid(f"the modification time {mtime} is out of range")
    mtime_ns = int(mtime // 1) * SECOND_NS + round(mtime % 1 * 1e6) * 1000
    old_status = os.stat(path)
    if not stat.S_ISREG(old_status.st_mode) or mtime_ns == old_status.st_mtime_ns:
        os.utime(path, ns=(mtime_ns, mtime_ns))
        return
    adler32 = read_checksum(path, get_version(path, old_status))
    if os.geteuid() != old_status.st_uid:
        # Let a missing permission fail the command before the generation changes.
        os.utime(path, ns=(old_status.st_atime_ns, old_status.st_mtime_ns))
    has_generation = _renew_generation(path)
    os.utime(path, ns=(mtime_ns, mtime_ns if has_generation else mtime_ns + (secrets.randbelow(10**6) | 1)))
    status = os.stat(path)
    if adler32 and status.st_size == old_status.st_size:
        store_checksum(path, get_version(path, status), adler32)
    else:
        remove_checksum(path)


def has_extended_attributes(file: int | str) -> bool:
    try:
        os.getxattr(file, GENERATION_ATTRIBUTE)
    except OSError as error:
        return error.errno != errno.ENOTSUP
    return True


def read_checksum(file: int | str, version: str | None) -> str | None:
    """Return the Adler-32 that is stored for `version`, or with None, for any version."""
    try:
        binding, _, adler32 = os.getxattr(file, CHECKSUM_ATTRIBUTE).decode("latin-1").rpartition(" ")
    except OSError:
        return None
    # Whoever may write the file may write the attribute, and its value goes into a reply.
    is_bound = binding == f"{_CHECKSUM_FORMAT} {version}" or version is None
    return adler32 if is_bound and _is_adler32(adler32) else None


def store_checksum(file: int | str, version: str, adler32: str) -> None:
    try:
        os.setxattr(file, CHECKSUM_ATTRIBUTE, f"{_CHECKSUM_FORMAT} {version} {adler32}".encode())
    except OSError:
        return  # without the attribute, CKSM reads the file


def remove_checksum(file: int | str) -> None:
    with suppress(OSError):
        os.removexattr(file, CHECKSUM_ATTRIBUTE)


def _renew_generation(file: int | str) -> bool:
    try:
        os.setxattr(file, GENERATION_ATTRIBUTE, secrets.token_bytes(8))
    except OSError:
        return False
    return True


def _advance_mtime(fd: int) -> tuple[os.stat_result, str]:
    """Wait until the file system's clock has passed the mtime of `fd`, and then set the mtime to now."""
    time.sleep(get_remaining_tick_seconds(os.fstat(fd)))
    os.utime(fd)
    status = os.fstat(fd)
    return status, get_version(fd, status)
