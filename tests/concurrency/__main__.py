"""Run a long linearizability test on one store. The exit status is 1 if the history has a violation.

SIGINT or SIGTERM ends the run early, and the operations so far are checked.
"""

import argparse
import signal
import sys
import tempfile
from pathlib import Path

from tests.concurrency.checker import find_violation, format_violation
from tests.concurrency.stores import STORE_NAMES, get_batch_log, serve_store
from tests.concurrency.workload import INITIAL_STATE, Workload
from tests.support.pki import Pki


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.concurrency", description=__doc__)
    parser.add_argument("--store", choices=STORE_NAMES, required=True)
    parser.add_argument("--operations", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--sizes", type=int, default=2, help="the number of different file sizes")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    with tempfile.TemporaryDirectory(prefix="concurrency-") as directory_name:
        directory = Path(directory_name)
        with serve_store(arguments.store, directory, Pki(directory / "pki")) as endpoints:
            workload = Workload(endpoints, arguments.seed, arguments.sizes)
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(signal_number, lambda *_: workload.stop())
            history = workload.run_operations(arguments.operations)
            bug_records = [record for endpoint in endpoints for record in endpoint.get_log_records("bug")]
        counts = get_batch_log(directory).count_files()
    counts.update(_describe_operation(entry.operation) for entry in history)
    for description, count in sorted(counts.items()):
        print(f"{count:8} {description}")
    for record in bug_records:
        print(record)
    violation = find_violation(history, INITIAL_STATE)
    result = format_violation(history, violation) if violation else "linearizable"
    print(f"{arguments.store}, seed {arguments.seed}, {len(history)} operations: {result}")
    return 1 if violation or bug_records else 0


def _describe_operation(operation):
    condition = (
        " if match" if operation.expected_content_id else "" if operation.may_replace else " if absent"
    )
    return f"{operation.method}{condition}: {operation.outcome}"


if __name__ == "__main__":
    sys.exit(main())
