"""A short seeded run on each store. `python -m tests.concurrency` does long ones."""

import pytest

from tests.concurrency.checker import find_violation, format_violation
from tests.concurrency.model import Method, Outcome
from tests.concurrency.stores import STORE_NAMES, get_batch_log, serve_store
from tests.concurrency.workload import INITIAL_STATE, Workload


@pytest.mark.parametrize("store_name", [name for name in STORE_NAMES if name != "apache-cluster"])
def test_random_history_is_linearizable(store_name, tmp_path, pki):
    operation_count = 1500 if store_name == "posix-tmpfs" else 300

    with serve_store(store_name, tmp_path, pki) as endpoints:
        history = Workload(endpoints, seed=1, size_count=2).run_operations(operation_count)
    violation = find_violation(history, INITIAL_STATE)

    assert violation is None, format_violation(history, violation)
    operations = [entry.operation for entry in history]
    assert len(operations) == operation_count
    assert {operation.method for operation in operations if operation.outcome is Outcome.SUCCESS} == set(
        Method
    )
    if store_name.startswith("posix"):
        assert get_batch_log(tmp_path).read_batches("read") and get_batch_log(tmp_path).read_batches("store")
    assert not [record for endpoint in endpoints for record in endpoint.get_log_records("bug")]
