"""The protocol of the operator socket: one JSON line with a request, and one with its response."""

import os
from typing import Annotated

from msgspec import Meta, Struct

SOCKET_NAME = "operator.sock"
MAX_DELAY_SECONDS = 86_400


def get_socket_path(directory_descriptor: int) -> str:
    """Return a short path of the socket in the open `state_dir`. A socket path is limited to 107 bytes."""
    return os.path.join("/proc/self/fd", str(directory_descriptor), SOCKET_NAME)


class _Message(Struct, tag=True, forbid_unknown_fields=True):
    pass


class CancelTransfers(_Message):
    """Cancel the transfers that match every given field."""

    ids: tuple[str, ...] = ()
    user: str | None = None
    """An account or a subject."""
    path: bytes | None = None
    """A file, or a directory with everything below it. Bytes, since a name need not be UTF-8."""
    is_dry_run: bool = False


class StartDrain(_Message):
    delay: Annotated[float, Meta(ge=0, le=MAX_DELAY_SECONDS)]


class UndoDrain(_Message):
    pass


class GetEndpointState(_Message):
    pass


class StoreUsage(_Message):
    """Answered once the changes of usage that the nodes have made are in the state store."""


class CancelResult(Struct):
    id: str
    verb: str
    path: str
    user: str
    client: str
    state: str
    """One of cancelled, cancelling and completed. In a dry run, running or waiting."""


class CancelResponse(_Message):
    results: list[CancelResult]


class EndpointState(_Message):
    is_draining: bool
    is_listening: bool
    is_drained: bool
    transfer_count: int
    session_count: int
    ports: list[int]
    """The TCP ports that the endpoint listens on, unless it is drained."""


class RequestError(_Message):
    message: str


OperatorRequest = CancelTransfers | StartDrain | UndoDrain | GetEndpointState | StoreUsage
OperatorResponse = CancelResponse | EndpointState | RequestError
