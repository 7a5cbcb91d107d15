"""The values of the batched tape operations. A batch has one result for each path, in the same order."""

from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import TypeVar

Result = TypeVar("Result")


class Locality(StrEnum):
    """Where a file's data is. The values are those of the WLCG Tape REST API."""

    DISK = "DISK"
    """Readable, and not yet archived."""
    TAPE = "TAPE"
    """Archived, and not readable before a recall."""
    DISK_AND_TAPE = "DISK_AND_TAPE"
    EMPTY = "NONE"
    """The file has no data."""
    LOST = "LOST"
    """No copy of the data remains."""


def map_paths(function: Callable[[str], Result], paths: Iterable[str]) -> list[Result | OSError]:
    """Return `function(path)` for each path, or the `OSError` that it raised."""
    results: list[Result | OSError] = []
    for path in paths:
        try:
            results.append(function(path))
        except OSError as error:
            results.append(error.with_traceback(None))  # the traceback would form a cycle with `results`
    return results


def unwrap_result(result: Result | OSError) -> Result:
    """Return one result of a batch, or raise it if it is an error."""
    if isinstance(result, OSError):
        raise result
    return result
