"""Compare `gftpd scan` with `find -printf '%s\\n'`: `python -m tests.benchmarks.scan [--files N]`.

It exits with 1 if a scan takes more than 3 times as long.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.support.endpoint import GFTPD, Endpoint
from tests.support.pki import Pki

FILES_PER_DIRECTORY = 1000
MAX_RATIO = 3


def create_tree(root, file_count):
    """Create sparse files of different sizes, and return their total size."""
    for index in range(file_count):
        if index % FILES_PER_DIRECTORY == 0:
            directory = root / f"{index // 50_000:02}" / f"{index:08}"
            directory.mkdir(parents=True)
        fd = os.open(f"{directory}/exposure-{index:08}.fits", os.O_WRONLY | os.O_CREAT)
        os.ftruncate(fd, index)
        os.close(fd)
    return sum(range(file_count))


def measure_command(command, output_path):
    """Return the seconds and the peak memory in MiB of `command`, whose output goes to `output_path`."""
    with output_path.open("wb") as output:
        start_time = time.perf_counter()
        process = subprocess.Popen(command, stdout=output)
        _, wait_status, resource_usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
    process.returncode = os.waitstatus_to_exitcode(wait_status)
    assert process.returncode == 0, command
    return seconds, resource_usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1_000_000)
    parser.add_argument("--dir", default="/dev/shm")
    parser.add_argument("--serve", action="store_true", help="scan beside a running endpoint")
    parser.add_argument("-n", dest="round_count", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.dir) as name, ExitStack() as stack:
        endpoint = Endpoint(name, Pki(Path(name, "pki")))
        root, dump_path, output_path = endpoint.root, Path(name, "dump"), Path(name, "output")
        if arguments.serve:
            stack.enter_context(endpoint)
        total_bytes = create_tree(root, arguments.files)
        scan_command = [GFTPD, "scan", "--config", endpoint.config_file, "/"]
        commands = {
            "find": ["find", root, "-printf", "%s\n"],
            "scan": scan_command,
            "scan --dump": [*scan_command, "--dump", dump_path],
        }
        results = {title: [] for title in commands}
        for _ in range(arguments.round_count):
            for title, command in commands.items():
                results[title].append(measure_command(command, output_path))
                assert (
                    title == "find"
                    or f"{arguments.files} files, {total_bytes} bytes" in output_path.read_text()
                )
        with dump_path.open() as dump:
            assert sum(1 for _ in dump) == arguments.files
        find_seconds = min(results["find"])[0]
        for title, (seconds, peak_mib) in ((title, min(runs)) for title, runs in results.items()):
            print(
                f"{title}: {seconds:.2f} s, {seconds / find_seconds:.2f} times find, {peak_mib:.0f} MiB",
                flush=True,
            )
    return int(max(min(runs)[0] for runs in results.values()) > MAX_RATIO * find_seconds)


if __name__ == "__main__":
    sys.exit(main())
