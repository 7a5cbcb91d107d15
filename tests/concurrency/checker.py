"""Decides whether a history is linearizable with respect to the model.

The search is just-in-time linearization: it reads the calls and returns in order, and tracks every
configuration that a valid order of the operations so far can reach. Its cost is linear in the length of
the history, and exponential only in the number of concurrent operations.
"""

from typing import NamedTuple

from tests.concurrency.model import Method, ModelState, Operation, Outcome, apply_operation


class HistoryEntry(NamedTuple):
    call_time: int
    return_time: int
    """Both times are distinct values of one logical clock."""
    operation: Operation
    client_name: str = ""


class _Configuration(NamedTuple):
    state: ModelState
    applied_indexes: frozenset[int]
    """The operations that have taken effect, but have not returned."""


def find_violation(history: list[HistoryEntry], initial_state: ModelState) -> HistoryEntry | None:
    """Return the first entry whose return no valid order explains, or None if `history` is linearizable."""
    events = sorted(
        (time, index) for index, entry in enumerate(history) for time in (entry.call_time, entry.return_time)
    )
    configurations = {_Configuration(initial_state, frozenset())}
    pending: dict[int, Operation] = {}
    for _, index in events:
        if index not in pending:
            pending[index] = history[index].operation
            continue
        configurations = _linearize_operation(index, configurations, pending)
        del pending[index]
        if not configurations:
            return history[index]
    return None


def _linearize_operation(returning_index, configurations, pending):
    """Return the configurations in which `returning_index` has taken effect, after any pending operations."""
    result, visited, stack = set(), set(configurations), list(configurations)
    while stack:
        state, applied_indexes = stack.pop()
        if returning_index in applied_indexes:
            result.add(_Configuration(state, applied_indexes - {returning_index}))
            continue
        for successor in _find_successors(state, applied_indexes, pending):
            if successor not in visited:
                visited.add(successor)
                stack.append(successor)
    return result


def _find_successors(state, applied_indexes, pending):
    """Return the configurations after one more operation.

    An operation that never changes the state loses no valid order by taking effect as soon as it can, so it
    is then the only one.
    """
    successors = []
    for index in pending.keys() - applied_indexes:
        operation = pending[index]
        if (new_state := apply_operation(state, operation)) is not None:
            successor = _Configuration(new_state, applied_indexes | {index})
            if operation.method is Method.GET or operation.outcome is not Outcome.SUCCESS:
                return [successor]
            successors.append(successor)
    return successors


def format_violation(history: list[HistoryEntry], violation: HistoryEntry) -> str:
    """Describe `violation`, and list the operations that precede or overlap it."""
    entries = sorted(entry for entry in history if entry.call_time < violation.return_time)
    lines = [
        f"{'>' if entry is violation else ' '} {entry.call_time}-{entry.return_time} {entry.client_name}: "
        + " ".join(
            f"{name}={value}" for name, value in entry.operation._asdict().items() if value is not None
        )
        for entry in entries
        if entry.return_time > violation.call_time - 40
    ]
    return "\n".join(["no valid order explains the marked operation:", *lines])
