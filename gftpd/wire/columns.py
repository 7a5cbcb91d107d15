"""Formats a list of values at a time, so that the loops over a large directory listing run in C."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import msgspec

_encode_json = msgspec.json.Encoder().encode
_SEPARATORS_TO_SPACES = bytes.maketrans(b"T,", b"  ")


def format_integers(values: list[int]) -> list[str]:
    """Return each of `values` in decimal."""
    return _encode_json(values).decode()[1:-1].split(",") if values else []


def format_times(seconds: list[int]) -> list[str]:
    """Return each Unix time as in "20270102125057". Raise ValueError outside the years 1 to 9999."""
    return _encode_times(seconds).translate(None, b'["]-:TZ').decode().split(",") if seconds else []


def format_days_and_times(seconds: list[int]) -> tuple[list[str], list[str]]:
    """As `format_times`, but return the days as in "2027-01-02", and the times of day as in "12:50:57"."""
    fields = _encode_times(seconds).translate(_SEPARATORS_TO_SPACES, b'["]Z').decode().split()
    return fields[::2], fields[1::2]


def _encode_times(seconds: list[int]) -> bytes:
    """Return a JSON array of RFC 3339 dates."""
    return _encode_json(msgspec.convert(seconds, list[datetime], strict=False))


def collapse_columns(*columns: list[Any]) -> Sequence[list[Any]]:
    """Return only the first row of `columns` if all rows are equal, so that it is formatted once."""
    if all(column[-1] == column[0] and column.count(column[0]) == len(column) for column in columns):
        return [column[:1] for column in columns]
    return columns


def join_rows(columns: Sequence[str | list[str]], row_count: int) -> str:
    """Concatenate `row_count` rows. A column that is a string, or has one element, applies to all rows."""
    row, variable_columns = [""], []
    for column in columns:
        if isinstance(column, str):
            row[-1] += column
        elif len(column) == 1:
            row[-1] += column[0]
        else:
            variable_columns.append(column)
            row += "", ""
    parts = row * row_count
    for index, column in enumerate(variable_columns):
        parts[2 * index + 1 :: len(row)] = column
    return "".join(parts)
