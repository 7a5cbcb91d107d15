"""The sequential specification of put, get, rename and delete on a few paths."""

from enum import StrEnum
from typing import NamedTuple

ModelState = tuple[int | None, ...]
"""The content id of each path, or None if it has no file. Every put writes a new content id."""


class Method(StrEnum):
    PUT = "put"
    GET = "get"
    RENAME = "rename"
    DELETE = "delete"


class Outcome(StrEnum):
    SUCCESS = "success"
    NOT_FOUND = "not found"
    PRECONDITION_FAILED = "precondition failed"
    SOURCE_CHANGED = "source changed"
    """A get failed because its file was replaced after it was opened. It has no effect."""


class Operation(NamedTuple):
    method: Method
    path_index: int
    content_id: int | None = None
    """The content that a put writes, or that a successful get returned."""
    target_index: int | None = None
    expected_content_id: int | None = None
    """The content whose ETag is sent in If-Match."""
    may_replace: bool = True
    """False for a put with `If-None-Match: *`, and for a rename with `Overwrite: F`."""
    outcome: Outcome = Outcome.SUCCESS


def apply_operation(state: ModelState, operation: Operation) -> ModelState | None:
    """Return the state after `operation`, or None if it cannot have its outcome in `state`."""
    method, current_id = operation.method, state[operation.path_index]
    destination_index = operation.target_index if method is Method.RENAME else operation.path_index
    is_missing = current_id is None and method is not Method.PUT
    has_failed_precondition = operation.expected_content_id not in (None, current_id) or (
        not operation.may_replace and state[destination_index] is not None
    )
    if operation.outcome is Outcome.NOT_FOUND:
        return state if is_missing else None
    if operation.outcome is Outcome.PRECONDITION_FAILED:
        return state if has_failed_precondition else None
    if operation.outcome is Outcome.SOURCE_CHANGED:
        return state if method is Method.GET and not is_missing else None
    if is_missing or has_failed_precondition:
        return None
    if method is Method.GET:
        return state if current_id == operation.content_id else None
    new_state = list(state)
    new_state[operation.path_index] = operation.content_id if method is Method.PUT else None
    if method is Method.RENAME:
        new_state[destination_index] = current_id
    return tuple(new_state)
