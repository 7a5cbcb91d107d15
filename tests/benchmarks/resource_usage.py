"""The CPU time and memory that servers use, and the CPU time that clients use, during a benchmark run."""

import contextlib
import resource
import threading

import psutil

SAMPLE_INTERVAL_SECONDS = 0.2  # a sample costs milliseconds of the CPU that is being measured


class UsageMonitor:
    """Measures the processes `pids` and their descendants during a `with` block."""

    def __init__(self, pids):
        self._roots = [psutil.Process(pid) for pid in pids]
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample_until_done)
        self.cpu_seconds = self.client_cpu_seconds = 0.0
        self.peak_bytes = 0

    def __enter__(self):
        self._cpu_before = self._get_total_cpu_seconds()
        self._clients_before = _get_reaped_children_cpu_seconds()
        self._sampler.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._sampler.join()
        self._sample_memory()
        self.cpu_seconds = self._get_total_cpu_seconds() - self._cpu_before
        self.client_cpu_seconds = _get_reaped_children_cpu_seconds() - self._clients_before

    def _get_total_cpu_seconds(self):
        # A reading misses a child that ends after its parent was read.
        return max(self._sum_over_processes(_get_cpu_seconds) for _ in range(3))

    def _sample_until_done(self):
        while not self._done.wait(SAMPLE_INTERVAL_SECONDS):
            self._sample_memory()

    def _sample_memory(self):
        self.peak_bytes = max(self.peak_bytes, self._sum_over_processes(_get_memory_bytes))

    def _sum_over_processes(self, measure):
        total = 0
        for root in self._roots:
            for process in (root, *root.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    total += measure(process)
        return total


def _get_cpu_seconds(process):
    # Globus forks for each session, and a child's time passes to its parent when it ends.
    times = process.cpu_times()
    return times.user + times.system + times.children_user + times.children_system


def _get_reaped_children_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _get_memory_bytes(process):
    """The proportional set size, in which a page that processes share counts once."""
    return process.memory_full_info().pss
