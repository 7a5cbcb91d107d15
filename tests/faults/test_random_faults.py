"""A short run of the random fault injection."""

from tests.faults.random_faults import FAULT_WEIGHTS, RandomFaultRunner


def test_guarantees_hold_after_each_kind_of_fault(needs_root, tmp_path, pki):
    with RandomFaultRunner(tmp_path, pki) as runner:
        for number, fault in enumerate(FAULT_WEIGHTS):
            runner.run_round(seed=1, number=number, fault=fault, has_small_files=False)
        for number in (8, 9):  # GridFTP and HTTPS
            runner.run_round(seed=1, number=number, fault="node killed", has_small_files=True)
        for number in range(10, 40):
            runner.run_round(seed=1, number=number)

    assert runner.counts["resumed from a marker"]
    assert runner.counts["small files interrupted"] and runner.counts["runs of small PUTs"]
    assert runner.counts["files stored in a batch of several"]
