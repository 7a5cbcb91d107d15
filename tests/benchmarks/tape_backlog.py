"""Measures an endpoint with a backlog of stage requests, whose recall command never finishes.

    python -m tests.benchmarks.tape_backlog submit DIRECTORY [--requests 500]
    python -m tests.benchmarks.tape_backlog measure DIRECTORY

`submit` creates the offline files, submits the requests and prints the memory use. `measure` restarts that
endpoint, and times polls and disk transfers. An endpoint without a backlog is the baseline.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from dsi_plugins.hsm.records import ArchiveRecord, write_record
from tests.support.endpoint import Endpoint
from tests.support.globus import build_guc_command
from tests.support.pki import Pki
from tests.support.processes import require_program, run_program, wait_until
from tests.tape.api_client import TapeClient

FILES_PER_REQUEST = 200
LARGE_FILE_BYTES = 1 << 30
MEASURE_SECONDS = 2
ROUND_COUNT = 3
POLL_COUNT = 300


def create_endpoint(directory, pki, disk_root):
    server, command = Endpoint(directory, pki), [require_program("sleep", "coreutils"), "3600"]
    options = {f"{operation}_command": command for operation in ("archive", "recall", "remove")}
    exports = [
        server.make_export(dsi="hsm", options={"root": server.root, **options}),
        server.make_export(path="/disk", options={"root": disk_root, "mount_point": "/dev/shm"}),
    ]
    server.update_config({"https": {}, "export": exports})
    return server


def create_stubs(root, run_index):
    """Create the offline files of one request directly, and return their names."""
    (root / f"run{run_index:04}").mkdir()
    names = [f"run{run_index:04}/exposure-{index:06}.fits" for index in range(FILES_PER_REQUEST)]
    for index, name in enumerate(names):
        with open(root / name, "wb") as stub:
            stub.truncate(1000)
            write_record(stub.fileno(), ArchiveRecord(f"{run_index}-{index}", size=1000, is_offline=True))
    return names


def get_memory_mib(server):
    """Return the resident memory of the front end and of each node."""
    return [round(psutil.Process(pid).memory_info().rss / 2**20) for pid in (server.pid, *server.node_pids())]


def submit_requests(server, request_count):
    client, request_ids = TapeClient(server), []
    for index in range(request_count):
        request_ids.append(client.stage_files(*create_stubs(server.root, index)))
        if index == 0 or (index + 1) % 100 == 0:
            wait_until(lambda: client.get_states(request_ids[-1])[0] == "STARTED", "the first check")
            print(f"{(index + 1) * FILES_PER_REQUEST} files: {get_memory_mib(server)} MiB", flush=True)
    (server.directory / "requests.json").write_text(json.dumps(request_ids))


def measure_rate(function):
    """Return the number of calls of `function` per second."""
    start_time, call_count = time.perf_counter(), 0
    while (elapsed_seconds := time.perf_counter() - start_time) < MEASURE_SECONDS / 2:
        function()
        call_count += 1
    return call_count / elapsed_seconds


def measure_transfers(server):
    client, environment = TapeClient(server), server.pki.env()
    download = build_guc_command("-fast", server.url("disk/large"), "file:///dev/null")

    def put_and_get():
        assert client("PUT", "disk/small", bytes(9000)).status == 201
        assert len(client("GET", "disk/small").body) == 9000

    put_and_get()
    return measure_rate(lambda: run_program(*download, env=environment)), measure_rate(put_and_get)


def measure_polls(server, description):
    client, durations = TapeClient(server), []
    for request_id in random.choices(
        json.loads((server.directory / "requests.json").read_text()), k=POLL_COUNT
    ):
        time.sleep(0.01)  # spreads the polls over many checks
        start_time = time.perf_counter()
        response = client.call_api("GET", f"stage/{request_id}")
        durations.append((time.perf_counter() - start_time) * 1000)
        assert response.body.count(b'"STARTED"') == FILES_PER_REQUEST
    p99 = statistics.quantiles(durations, n=100)[-1]
    print(
        f"poll {description}:",
        f"median {statistics.median(durations):.1f} ms, p99 {p99:.1f} ms, max {max(durations):.1f} ms",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("step", choices=["submit", "measure"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--requests", type=int, default=500)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        pki, disk_root = Pki(Path(scratch, "pki")), Path(scratch, "disk")
        disk_root.mkdir()
        backlog = create_endpoint(arguments.directory.absolute(), pki, disk_root)
        if arguments.step == "submit":
            with backlog:
                submit_requests(backlog, arguments.requests)
            return
        with open(disk_root / "large", "wb") as large_file:
            os.posix_fallocate(large_file.fileno(), 0, LARGE_FILE_BYTES)
        with create_endpoint(Path(scratch, "baseline"), pki, disk_root) as baseline, backlog:
            TapeClient(backlog)("HEAD", "disk")
            measure_polls(backlog, "while the plugin scans the buffer at its start")
            compare_transfers(baseline, backlog)
            measure_polls(backlog, "afterwards")
            print("memory:", get_memory_mib(backlog), "MiB")


def compare_transfers(baseline, backlog):
    """Alternate in the order ABBA, which cancels a drift of the machine's speed."""
    rates = {baseline: [], backlog: []}
    for server in [baseline, backlog, backlog, baseline] * ROUND_COUNT:
        with suspend_endpoint(backlog if server is baseline else baseline):
            rates[server].append(measure_transfers(server))
    for name, server in (("baseline", baseline), ("backlog", backlog)):
        large_rate, small_rate = map(statistics.mean, zip(*rates[server], strict=True))
        print(f"{name}: {large_rate:.2f} GiB/s, {small_rate:.0f} PUT+GET/s")


@contextmanager
def suspend_endpoint(server):
    """Stop all processes of `server`, for less than the timeout of its heartbeats."""
    processes = [psutil.Process(pid) for pid in (server.pid, *server.node_pids())]
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


if __name__ == "__main__":
    main()
