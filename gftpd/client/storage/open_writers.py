"""Detects that another process has a local file open for writing."""

import fcntl
import os
import signal
from contextlib import suppress


def has_other_writer(descriptor: int) -> bool | None:
    """Return whether another process has the file open for writing, or None if that cannot be known.

    Linux refuses a read lease on such a file. Only the file's owner or root may request one.
    """
    try:
        # A writer that opens the file during the lease sends a signal, and SIGIO would end this process.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return None if _is_writable_here(descriptor) or _is_network_file(descriptor) else True
    except OSError:
        return None
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


def _is_writable_here(descriptor: int) -> bool:
    """Return whether this process has the file open for writing, as when it uploads a temporary file."""
    status = os.fstat(descriptor)
    for other in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if os.path.samestat(status, os.fstat(other)) and fcntl.fcntl(other, fcntl.F_GETFL) & os.O_ACCMODE:
                return True
    return False


def _is_network_file(descriptor: int) -> bool:
    """Return whether the file is on NFS or SMB, which refuse a lease that the server has not delegated."""
    device = os.fstat(descriptor).st_dev
    device_number = f"{os.major(device)}:{os.minor(device)}"
    with open("/proc/self/mountinfo", errors="replace") as mounts:
        return any(
            line.split()[2] == device_number and line.partition(" - ")[2].startswith(("nfs", "cifs", "smb"))
            for line in mounts
        )
