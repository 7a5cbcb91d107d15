"""Run seeded random faults against two endpoints. It needs root, to mount a small disk."""

import argparse
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.faults.random_faults import RandomFaultRunner
from tests.support.pki import Pki


def run_rounds(directory, pki, seed, round_numbers):
    with RandomFaultRunner(directory, pki) as runner:
        for number in round_numbers:
            runner.run_round(seed, number)
    return runner.counts


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="the number of faults (default: 1000)")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--workers", type=int, default=2, help="pairs of endpoints at once (default: 2)")
    options = parser.parse_args()
    start_time, workers = time.monotonic(), options.workers
    with tempfile.TemporaryDirectory(prefix="gftpd-faults-") as name, ProcessPoolExecutor(workers) as pool:
        pki = Pki(Path(name, "pki"))
        futures = [
            pool.submit(
                run_rounds, Path(name, str(index)), pki, options.seed, range(index, options.faults, workers)
            )
            for index in range(workers)
        ]
        counts = sum((future.result() for future in futures), Counter())
    for label, count in sorted(counts.items()):
        print(f"{count:6} {label}")
    seconds = time.monotonic() - start_time
    print(f"{options.faults} faults with seed {options.seed} violated no guarantee, in {seconds:.0f} s")


if __name__ == "__main__":
    main()
