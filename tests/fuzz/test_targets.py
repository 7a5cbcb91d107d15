import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_target_accepts_its_seeds(name, tmp_path):
    check, seeds = TARGETS[name](tmp_path)
    assert seeds
    for seed in seeds:
        check(seed)
