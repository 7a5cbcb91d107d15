import pytest

from gftpd.runtime.backoff import get_backoff_seconds


@pytest.mark.parametrize(
    ("failure_count", "expected_seconds"), [(0, 0.5), (1, 0.5), (2, 1), (5, 8), (6, 10), (1_000_000, 10)]
)
def test_backoff_doubles_from_initial_delay_up_to_maximum(failure_count, expected_seconds):
    seconds = get_backoff_seconds(failure_count, initial_seconds=0.5, max_seconds=10)

    assert seconds == expected_seconds
