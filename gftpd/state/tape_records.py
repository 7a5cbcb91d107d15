"""The records of the Tape REST API's stage requests."""

from enum import StrEnum

from msgspec import Struct

from gftpd.dsi import Identity


class FileState(StrEnum):
    SUBMITTED = "SUBMITTED"
    STARTED = "STARTED"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"


class RequestedFile(Struct, frozen=True, array_like=True, gc=False):
    requested_path: str
    """As the client spelled it, with repeated slashes collapsed. Clients match replies by this string."""
    path: str
    """The path in the namespace, with symbolic links resolved. Empty if `requested_path` is invalid."""
    state: FileState = FileState.SUBMITTED
    pin_seconds: float = 0
    error: str = ""
    finished_time: float | None = None


class StageRequest(Struct, frozen=True, array_like=True, gc=False):
    id: str
    owner: Identity
    created_time: float
    files: tuple[RequestedFile, ...]
    token_groups: tuple[str, ...] = ()
    """The owner's `Authorization.token_groups`, which only bans match."""
