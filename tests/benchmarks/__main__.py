"""Time gftpd against its peers, alternating in one run, and print the best time of each."""

import argparse
import datetime
import fnmatch
import os
import platform
import shlex
import sys
import traceback
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from tests.benchmarks import chart, markdown_report
from tests.benchmarks.cases import load_cases
from tests.benchmarks.dataset import GIB
from tests.benchmarks.environment import BenchmarkEnvironment
from tests.benchmarks.measure import measure_case
from tests.benchmarks.results import BenchmarkResults
from tests.support.processes import run_program

PROGRAM = "python -m tests.benchmarks"


def parse_arguments(cases):
    parser = argparse.ArgumentParser(
        prog=PROGRAM,
        description=__doc__,
        epilog="cases:\n" + "\n".join(f"  {case.name:24}{case.workload}, {case.title}" for case in cases),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("patterns", nargs="*", metavar="CASE", default=["*"], help="a name, or a pattern like 'bulk-*'")
    add("-n", "--rounds", type=int, default=3, help="runs of each implementation (default: 3)")
    add("--scale", type=float, default=1, help="multiply the size of a single file, or the number of many")
    add(
        "--dir",
        type=Path,
        default=Path("/dev/shm"),
        help="the directory for the test files (default: /dev/shm)",
    )
    add("--default-peer", action="store_true", help="omit the peers that have non-default settings")
    add("--svg", type=Path, help="draw a bar chart into this file")
    add_exclusive = parser.add_mutually_exclusive_group().add_argument
    add_exclusive("--json", type=Path, help="write every sample to this file")
    add_exclusive(
        "--load", type=Path, metavar="JSON", help="summarise the results in this file instead of measuring"
    )
    options = parser.parse_args()
    if options.rounds < 1 or options.scale <= 0:
        parser.error("--rounds and --scale must be positive")
    for pattern in options.patterns:
        if not select_cases(cases, [pattern]):
            parser.error(f"no case matches {pattern}")
    return options


def select_cases(cases, patterns):
    return [case for case in cases if any(fnmatch.fnmatch(case.name, pattern) for pattern in patterns)]


def omit_tuned_peers(case):
    implementations = [
        implementation for implementation in case.implementations if not implementation.is_tuned
    ]
    return replace(case, implementations=implementations)


def describe_machine(directory):
    file_system = run_program(
        "findmnt", "--noheadings", "--output", "FSTYPE", "--target", directory
    ).stdout.split()[-1]
    return (
        f"{len(os.sched_getaffinity(0))} cores, {psutil.virtual_memory().total / GIB:.0f} GiB, "
        f"Python {platform.python_version()}, files on {file_system}, loopback"
    )


def measure_cases(cases, options):
    """Measure and print each case. Return the results, and whether every case succeeded."""
    command = f"{PROGRAM} {shlex.join(sys.argv[1:])}".strip()
    results = BenchmarkResults(command, datetime.date.today().isoformat(), describe_machine(options.dir), [])
    print(results.machine, markdown_report.format_header(), sep="\n\n", flush=True)
    with BenchmarkEnvironment(options.dir.resolve()) as environment:
        for case in cases:
            try:
                results.cases.append(measure_case(case, environment, options.rounds, options.scale))
            except (Exception, pytest.skip.Exception, pytest.fail.Exception):  # raised if a peer is missing
                print(f"{case.name} has no result:\n{traceback.format_exc()}", file=sys.stderr)
            else:
                print(markdown_report.format_case(results.cases[-1]), flush=True)
                if options.json:  # after every case, so that an interrupted run keeps its results
                    results.write_json(options.json)
    return results, len(results.cases) == len(cases)


def main():
    cases = load_cases()
    options = parse_arguments(cases)
    if options.load:
        results, is_complete = BenchmarkResults.from_json_file(options.load), True
        results.cases = select_cases(results.cases, options.patterns)
        print(results.machine, markdown_report.format_summary(results.cases), sep="\n\n")
    else:
        if options.default_peer:
            cases = [omit_tuned_peers(case) for case in cases]
        results, is_complete = measure_cases(select_cases(cases, options.patterns), options)
    if options.svg:
        options.svg.write_text(chart.draw_chart(results))
    return 0 if is_complete else 1


if __name__ == "__main__":
    sys.exit(main())
