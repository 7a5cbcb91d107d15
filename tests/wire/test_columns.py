"""The batch formatters give the same text as the standard library."""

import random
import re
from datetime import datetime, timedelta

import pytest

from gftpd.wire.columns import (
    collapse_columns,
    format_days_and_times,
    format_integers,
    format_times,
    join_rows,
)

MIN_SECONDS, MAX_SECONDS = -62_135_596_800, 253_402_300_799


@pytest.mark.parametrize("values", [[], [0], [-1, 2**63 - 1, 2**70]])
def test_integers_are_formatted_in_decimal(values):
    texts = format_integers(values)

    assert texts == [str(value) for value in values]


def test_times_in_four_digit_years_equal_isoformat():
    seconds = [
        MIN_SECONDS,
        MAX_SECONDS,
        -1,
        0,
        *random.Random(1).sample(range(MIN_SECONDS, MAX_SECONDS), 2000),
    ]
    expected = [(datetime(1970, 1, 1) + timedelta(seconds=value)).isoformat() for value in seconds]

    times, (days, times_of_day) = format_times(seconds), format_days_and_times(seconds)

    assert times == [re.sub("[-:T]", "", text) for text in expected]
    assert list(map("T".join, zip(days, times_of_day, strict=True))) == expected


@pytest.mark.parametrize("seconds", [MIN_SECONDS - 1, MAX_SECONDS + 1, 2**63, -(2**70)])
def test_time_outside_four_digit_years_raises_value_error(seconds):
    with pytest.raises(ValueError, match="out of range"):
        format_times([0, seconds])


def test_rows_repeat_constant_columns():
    text = join_rows(["<", ["a", "b"], ["="], ["1", "2"]], 2)

    assert text == "<a=1<b=2"


@pytest.mark.parametrize(
    ("columns", "expected_columns"),
    [(([1, 1, 1], [2, 2, 2]), [[1], [2]]), (([1, 1, 1], [2, 3, 2]), [[1, 1, 1], [2, 3, 2]])],
)
def test_columns_collapse_only_if_all_rows_are_equal(columns, expected_columns):
    collapsed_columns = collapse_columns(*columns)

    assert list(collapsed_columns) == expected_columns
