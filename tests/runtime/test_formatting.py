import pytest

from gftpd.runtime.formatting import escape_unprintable, format_duration, format_size


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("étoile 星", "étoile 星"),
        ("a\udcff", "a\\xff"),
        ("\x1b[0m\n", "\\x1b[0m\\x0a"),
        ("\u202egpj", "\\u202egpj"),
    ],
)
def test_only_unprintable_characters_are_escaped(text, expected_text):
    assert escape_unprintable(text) == escape_unprintable(expected_text) == expected_text


def test_size_and_duration_use_largest_fitting_unit():
    assert [format_size(count) for count in (0, 999, 999_990, 2e15)] == ["0 B", "999 B", "1.0 MB", "2.0 PB"]
    assert [format_duration(seconds) for seconds in (-1, 119, 120, 200_000)] == [
        "0 s",
        "119 s",
        "2 min",
        "2 d",
    ]
