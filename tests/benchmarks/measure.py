"""Run the implementations of a case alternately, under the same conditions."""

import mmap
import os
import shutil
import subprocess
import sys
import time

from tests.benchmarks.dataset import MIB, Dataset
from tests.benchmarks.definitions import Role
from tests.benchmarks.resource_usage import UsageMonitor
from tests.benchmarks.results import CaseResult, ImplementationResult, Sample


def measure_case(case, environment, rounds, scale):
    workload = case.workload.apply_scale(scale)
    dataset = Dataset(environment.directory / "dataset", workload)
    samples = {implementation.name: [] for implementation in case.implementations}
    try:
        with _prefault_memory(workload.total_bytes * 3 // 2 + 512 * MIB):
            for round_index in range(rounds):
                first_index = round_index % len(case.implementations)
                for implementation in (
                    *case.implementations[first_index:],
                    *case.implementations[:first_index],
                ):
                    if any(sample.is_timed_out for sample in samples[implementation.name]):
                        continue
                    if sample := _measure_once(implementation, environment, dataset):
                        samples[implementation.name].append(sample)
    finally:
        shutil.rmtree(dataset.directory)
    entries = [
        ImplementationResult(implementation.name, implementation.role, samples[implementation.name])
        for implementation in case.implementations
        if samples[implementation.name]
    ]
    return CaseResult(case.name, f"{workload}, {case.title}", workload.total_bytes, case.goal, entries)


def _measure_once(implementation, environment, dataset):
    dataset.modify_files()
    with implementation.prepare_run(environment, dataset) as benchmark_run:
        os.sync()  # do not charge this run for flushing an earlier run's data
        with UsageMonitor(benchmark_run.server_pids) as usage:
            start, is_timed_out = time.perf_counter(), False
            try:
                result = benchmark_run.run()
            except subprocess.TimeoutExpired:
                if implementation.role != Role.PEER:
                    raise
                is_timed_out = True
            except AssertionError as error:
                if not implementation.may_abort:
                    raise
                print(
                    f"a run of {implementation.name} failed: {str(error).splitlines()[-1]}", file=sys.stderr
                )
                return None
            seconds = time.perf_counter() - start
        if not is_timed_out:
            benchmark_run.verify(result)
    return Sample(seconds, usage.cpu_seconds, usage.peak_bytes, usage.client_cpu_seconds, is_timed_out)


def _prefault_memory(size):
    """Fault in `size` bytes and free all but one page per MiB. Return the mapping of those pages.

    A virtual machine returns large free blocks to its host, and the next access to them is several times
    slower. The retained pages prevent such blocks from forming.
    """
    mapping = mmap.mmap(-1, size // MIB * MIB, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    for start in range(0, len(mapping), MIB):
        mapping.madvise(mmap.MADV_DONTNEED, start + mmap.PAGESIZE, MIB - mmap.PAGESIZE)
    return mapping
