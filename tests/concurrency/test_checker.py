"""The checker accepts exactly the linearizable histories."""

import itertools
import random

import pytest

from tests.concurrency.checker import HistoryEntry, find_violation
from tests.concurrency.model import Method, Operation, Outcome, apply_operation

INITIAL_STATE = (1, 2)


def make_put(content_id, **fields):
    return Operation(Method.PUT, 0, content_id, **fields)


def make_get(content_id, path_index=0):
    return Operation(
        Method.GET, path_index, content_id, outcome=Outcome.SUCCESS if content_id else Outcome.NOT_FOUND
    )


DELETE = Operation(Method.DELETE, 0)
RENAME = Operation(Method.RENAME, 0, target_index=1)
REVERSE_RENAME = Operation(Method.RENAME, 1, target_index=0)

VALID_HISTORIES = {
    "reads during a put": [(0, 9, make_put(3)), (1, 2, make_get(1)), (3, 4, make_get(3))],
    "the later call takes effect first": [(0, 3, make_put(3)), (1, 2, make_put(4)), (4, 5, make_get(3))],
    "one conditional put wins": [
        (0, 2, make_put(3, expected_content_id=1, outcome=Outcome.PRECONDITION_FAILED)),
        (1, 3, make_put(4, expected_content_id=1)),
    ],
    "crossed renames": [(0, 2, RENAME), (1, 3, REVERSE_RENAME), (4, 5, make_get(2, path_index=1))],
}
INVALID_HISTORIES = {
    "stale read": [(0, 1, make_put(3)), (2, 3, make_get(1))],
    "new content, then old": [(0, 9, make_put(3)), (1, 2, make_get(3)), (3, 4, make_get(1))],
    "missing during an overwrite": [(0, 3, make_put(3)), (1, 2, make_get(None))],
    "two conditional puts win": [
        (0, 2, make_put(3, expected_content_id=1)),
        (1, 3, make_put(4, expected_content_id=1)),
    ],
    "a conditional put overwrites a plain put": [
        (0, 3, make_put(3, expected_content_id=1)),
        (1, 2, make_put(4)),
        (4, 5, make_get(3)),
    ],
    "a true precondition fails": [
        (0, 1, make_put(3, expected_content_id=1, outcome=Outcome.PRECONDITION_FAILED))
    ],
    "a create-only put replaces": [(0, 1, make_put(3, may_replace=False))],
    "two deletes win": [(0, 2, DELETE), (1, 3, DELETE)],
    "a rename is half done": [(0, 9, RENAME), (1, 2, make_get(1, path_index=1)), (3, 4, make_get(1))],
    "a rename loses a put": [
        (0, 3, RENAME),
        (1, 2, make_put(3)),
        (4, 5, make_get(None)),
        (6, 7, make_get(1, path_index=1)),
    ],
}


@pytest.mark.parametrize("entries", VALID_HISTORIES.values(), ids=VALID_HISTORIES)
def test_linearizable_history_is_accepted(entries):
    violation = find_violation([HistoryEntry(*entry) for entry in entries], INITIAL_STATE)

    assert violation is None


@pytest.mark.parametrize("entries", INVALID_HISTORIES.values(), ids=INVALID_HISTORIES)
def test_invalid_history_is_rejected_at_its_last_operation(entries):
    history = [HistoryEntry(*entry) for entry in entries]

    violation = find_violation(history, INITIAL_STATE)

    assert violation is history[-1]


def is_valid_order(entries):
    state = INITIAL_STATE
    for entry in entries:
        state = state and apply_operation(state, entry.operation)
    pairs = itertools.combinations(entries, 2)
    return state is not None and all(first.call_time < second.return_time for first, second in pairs)


def make_random_history(generator):
    candidates = [make_put(3), make_put(4, expected_content_id=1), make_put(5, may_replace=False)]
    candidates += [DELETE, RENAME, REVERSE_RENAME, make_get(None), make_get(1), make_get(3)]
    times = generator.sample(range(10), 10)
    return [
        HistoryEntry(*sorted(times[2 * index : 2 * index + 2]), operation)
        for index, operation in enumerate(generator.sample(candidates, 5))
    ]


def test_checker_agrees_with_exhaustive_search():
    histories = [make_random_history(random.Random(seed)) for seed in range(300)]
    expected = [any(map(is_valid_order, itertools.permutations(history))) for history in histories]

    results = [find_violation(history, INITIAL_STATE) is None for history in histories]

    assert results == expected
    assert 30 < sum(expected) < 270
