"""Measure idle sessions, concurrent transfers and leaks: `python -m tests.benchmarks.load`."""

import argparse
import contextlib
import multiprocessing
import resource
import statistics
import time
from pathlib import Path

from tests.benchmarks.dataset import MIB
from tests.benchmarks.environment import BenchmarkEnvironment
from tests.benchmarks.implementations import create_gftpd
from tests.support.ftp_client import RawFtpClient
from tests.support.load import ResourceUsage, open_sessions, run_concurrent_transfers

SETTLING_SECONDS = 8


def time_mlst(endpoint, pipe):
    """Time MLST until `pipe` is readable. Runs in its own process, so that the load does not delay it."""
    seconds = []
    with RawFtpClient.login(endpoint, endpoint.pki) as ftp:
        while not pipe.poll(0.02):
            start_time = time.perf_counter()
            ftp.expect("MLST /", 250)
            seconds.append(time.perf_counter() - start_time)
    pipe.send(seconds)


@contextlib.contextmanager
def report_mlst_latency(endpoint):
    parent_pipe, child_pipe = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(
        target=time_mlst, args=(endpoint, child_pipe), daemon=True
    ).start()
    child_pipe.close()
    yield
    parent_pipe.send(None)
    latencies_ms = sorted(seconds * 1000 for seconds in parent_pipe.recv())
    print(
        f"MLST meanwhile, {len(latencies_ms)} times: median {statistics.median(latencies_ms):.1f} ms,",
        end=" ",
    )
    percentile_99 = latencies_ms[len(latencies_ms) * 99 // 100]
    print(f"99th percentile {percentile_99:.0f} ms, worst {latencies_ms[-1]:.0f} ms")


def report_usage(label, endpoint, settle=True):
    time.sleep(SETTLING_SECONDS * settle)
    usage = ResourceUsage.from_endpoint(endpoint)
    print(f"{label}: {usage.descriptors} descriptors, {usage.threads} threads, {usage.memory / MIB:.0f} MiB")
    return usage


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=5000)
    parser.add_argument("--transfers", type=int, default=500)
    parser.add_argument("--mib", type=int, default=8, help="the size of each transfer")
    parser.add_argument("--rounds", type=int, default=2, help="more than one distinguishes leaks from caches")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    with BenchmarkEnvironment(Path("/dev/shm")) as environment:
        endpoint = environment.get_server("gftpd", create_gftpd)
        with open_sessions(endpoint, 4) as clients:
            run_concurrent_transfers(endpoint, clients, MIB)
        start = report_usage("at the start", endpoint)
        for _ in range(options.rounds):
            with open_sessions(endpoint, options.sessions):
                idle = report_usage(f"with {options.sessions} idle sessions", endpoint, settle=False)
                print(f"each session: {(idle.memory - start.memory) / options.sessions / MIB:.3f} MiB")
            with report_mlst_latency(endpoint), open_sessions(endpoint, options.transfers) as clients:
                start_time = time.perf_counter()
                run_concurrent_transfers(endpoint, clients, options.mib * MIB)
                seconds = time.perf_counter() - start_time
                print(f"{options.transfers} concurrent transfers, no error: {seconds:.1f} s")
            report_usage("afterwards", endpoint)


if __name__ == "__main__":
    main()
