"""The subclasses of `OSError` that a plugin can raise.

A plain `OSError` reaches the client as the standard text of its errno and nothing more, since its
message may name local paths. The errors here also carry a message that is sent to the client.
"""

import errno as codes
from typing import ClassVar


class Failure(OSError):
    """An error whose `explanation` is sent to the client, so it must contain no local path or secret."""

    default_errno: ClassVar[int] = codes.EIO

    def __init__(self, explanation: str = "", errno: int | None = None) -> None:
        super().__init__(errno or self.default_errno, explanation)

    def __str__(self) -> str:
        return str(self.strerror)


class Denied(Failure):
    """The identity lacks the permission for the operation."""

    default_errno = codes.EACCES


class Invalid(Failure):
    """An argument of the request is invalid."""

    default_errno = codes.EINVAL


class Unsupported(Failure):
    """The store does not support the operation, or cannot perform it safely."""

    default_errno = codes.ENOTSUP


class Changed(Failure):
    """The file is no longer the version that was opened."""

    default_errno = codes.ESTALE


class Unavailable(Failure):
    """The store is down or overloaded; a later attempt may succeed."""

    default_errno = codes.EAGAIN


class Offline(Unavailable):
    """The file's data is only on tape, so it cannot be read before a recall."""

    def __init__(
        self, explanation: str = "the file is offline; stage it first", errno: int | None = None
    ) -> None:
        super().__init__(explanation, errno)


class SymbolicLinkError(Failure):
    """`path` passes through a symbolic link. Raised, before any change, by `DSI.without_link_following`."""

    default_errno = codes.ELOOP

    def __init__(self, path: str, resolved_path: str, is_link: bool) -> None:
        super().__init__()
        self.path = path
        self.resolved_path = resolved_path
        """`path` with at least one link replaced by its target: normalised, and within the export."""
        self.is_link = is_link
        """True if the last component of `path` is the link that was replaced."""
