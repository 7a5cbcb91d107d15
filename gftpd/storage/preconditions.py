"""Conditions on the file that an operation replaces or removes."""

import errno
from collections.abc import Callable
from typing import TypeVar

from gftpd.dsi import Changed, Entry, Failure
from gftpd.ipc.errors import get_errno

T = TypeVar("T")

Precondition = Callable[[Entry | None], None]
"""A function that takes the current entry of a path, or None, and raises to reject the operation."""

_MAX_ATTEMPTS = 1000


def require_version(version: str | None) -> Precondition:
    """Return the precondition that the file still has `version`. It never holds for an unknown version."""

    def check_version(entry: Entry | None) -> None:
        if not (version and entry and entry.version == version):
            raise Failure("another client has replaced the file", errno.EBUSY)

    return check_version


def retry_on_conflict(attempt: Callable[[], T], may_replace: bool) -> T:
    """Call `attempt` until no other writer has intervened between its check and its conditional change.

    `attempt` reads the current entry, checks it, and then changes only that version, or only a missing
    name. If the operation `may_replace` a file, EEXIST from the plugin means that one appeared meanwhile.
    """
    for _ in range(_MAX_ATTEMPTS):
        try:
            return attempt()
        except OSError as error:
            is_new_file = get_errno(error) == errno.EEXIST and not isinstance(error, WriteOnceError)
            if not (isinstance(error, Changed) or (may_replace and is_new_file)):
                raise
    raise Failure(f"other clients changed the file during each of {_MAX_ATTEMPTS} attempts", errno.EBUSY)


class WriteOnceError(Failure):
    """The name belongs to a published file of a write-once export."""

    default_errno = errno.EEXIST
