"""Measure round trips per file of a third-party copy: `python -m tests.benchmarks.round_trips`.

Each high-latency small-file case is timed at two sizes, so that the logins cancel out. It needs root.
"""

from pathlib import Path

from tests.benchmarks.cases.network import HIGH_LATENCY_TREE_CASES, ROUND_TRIP_MS
from tests.benchmarks.environment import BenchmarkEnvironment
from tests.benchmarks.measure import measure_case

SMALL_SCALE = 0.25


def main():
    print("| Options | Server | Round trips per file | Before the first file |\n|---|---|---|---|")
    with BenchmarkEnvironment(Path("/dev/shm")) as environment:
        for case in HIGH_LATENCY_TREE_CASES:
            small_results, large_results = (
                measure_case(case, environment, rounds=1, scale=scale).entries for scale in (SMALL_SCALE, 1)
            )
            small_count = case.workload.apply_scale(SMALL_SCALE).count
            for first, second in zip(small_results, large_results, strict=True):
                round_trips = [entry.best.seconds * 1000 / ROUND_TRIP_MS for entry in (first, second)]
                per_file = (round_trips[1] - round_trips[0]) / (case.workload.count - small_count)
                options, fixed = case.title.partition(", ")[2], round_trips[0] - per_file * small_count
                print(f"| {options} | {first.implementation} | {per_file:.2f} | {fixed:.0f} |", flush=True)


if __name__ == "__main__":
    main()
