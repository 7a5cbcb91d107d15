"""The closed set of operations that `DSI.command` receives. The result is None unless stated otherwise.

With `DSI.reports_space_changes`, `Delete`, `Rename` and `Truncate` return `Space.from_freed_bytes`.
"""

from msgspec import Struct


class _Command(Struct, frozen=True, tag=True):
    path: str


class MakeDirectory(_Command, frozen=True):
    """Create a directory. EEXIST if the path exists; ENOENT if a required parent is missing."""


class RemoveDirectory(_Command, frozen=True):
    """Remove a directory and its staging files. ENOTEMPTY if it contains anything else."""


class Delete(_Command, frozen=True):
    """Remove a file. ENOENT if there is none, EISDIR for a directory."""


class Rename(_Command, frozen=True):
    target: str
    replace: bool = True
    """If false, fail with EEXIST rather than replace the target, also in a race."""


class SetMode(_Command, frozen=True):
    mode: int


class SetGroup(_Command, frozen=True):
    group: str


class SetTime(_Command, frozen=True):
    mtime: float


class Truncate(_Command, frozen=True):
    size: int


class MakeLink(_Command, frozen=True):
    target: str


class GetSpace(_Command, frozen=True):
    """Return the used and free bytes as a `Space`."""


class DiscardStage(_Command, frozen=True):
    """Remove the staged data of an unfinished upload to `path`. Succeed if there is none."""

    stage: str
    token: str | None = None
    """None if the upload was interrupted before its token was recorded."""


Command = (
    MakeDirectory
    | RemoveDirectory
    | Delete
    | Rename
    | SetMode
    | SetGroup
    | SetTime
    | Truncate
    | MakeLink
    | GetSpace
    | DiscardStage
)
