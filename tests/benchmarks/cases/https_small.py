"""Small HTTPS requests to gftpd and XRootD, from one curl process on one connection or on eight."""

import contextlib
import random
from functools import partial

from tests.benchmarks.cases.https import SERVERS
from tests.benchmarks.client_commands import build_curl_copy, make_curl_parallel_options
from tests.benchmarks.dataset import FileSet
from tests.benchmarks.definitions import BenchmarkCase, BenchmarkRun, Implementation
from tests.benchmarks.environment import create_scratch_directory
from tests.benchmarks.implementations import create_local_directory, run_client
from tests.support.curl import build_curl_command

WORKLOAD = FileSet(9000, 2000)
NEW_CONNECTIONS_FORMAT = r"%{stderr}%{num_connects}\n"


@contextlib.contextmanager
def prepare_gets(remote, local, dataset):
    """Yield a curl command, and a function that verifies the bytes that it transferred."""
    with dataset.move_temporarily(remote.root):
        command = [*build_curl_copy(remote, local, ""), "-w", NEW_CONNECTIONS_FORMAT]
        yield command, partial(dataset.verify_copy, local.root)


@contextlib.contextmanager
def prepare_puts(remote, local, dataset):
    with dataset.move_temporarily(local.root):
        command = [*build_curl_copy(local, remote, ""), "-w", NEW_CONNECTIONS_FORMAT]
        yield command, partial(dataset.verify_copy, remote.root)


@contextlib.contextmanager
def prepare_range_reads(remote, local, dataset):
    """Concatenate the dataset into one remote file, and read each member as a range, in random order."""
    size = dataset.workload.size
    (remote.root / "file").write_bytes(
        b"".join((dataset.directory / name).read_bytes() for name in dataset.names)
    )
    requests = [
        f'url = "{remote.https_url("file")}"\nrange = {index * size}-{(index + 1) * size - 1}\n'
        f'capath = "{remote.pki.ca_dir}"\ncert = "{remote.pki.proxy()}"\nfail\n'
        f'output = "{local.root / name}"\nwrite-out = "{NEW_CONNECTIONS_FORMAT}"\n'
        for index, name in enumerate(dataset.names)
    ]
    random.Random(0).shuffle(requests)
    config = local.root.with_name("ranges.curl")
    config.write_text("next\n".join(requests))
    yield build_curl_command("-sS", "--config", config), partial(dataset.verify_copy, local.root)


def make_implementation(name, role, factory, prepare_requests, connection_count):
    parallel_options = make_curl_parallel_options(connection_count)

    @contextlib.contextmanager
    def prepare_run(environment, dataset):
        server = environment.get_server(f"{factory.__name__}-source", factory)
        disk = environment.get_server("https-local", create_local_directory)
        expected_count = min(connection_count, dataset.workload.count)
        with (
            create_scratch_directory(server) as remote,
            create_scratch_directory(disk) as local,
            prepare_requests(remote, local, dataset) as (command, verify_bytes),
        ):

            def verify(result):
                verify_bytes()
                actual_count = sum(map(int, result.stderr.split()))
                if actual_count != expected_count:
                    raise AssertionError(f"curl opened {actual_count} connections, expected {expected_count}")

            arguments = [*command, *(parallel_options if connection_count > 1 else [])]
            yield BenchmarkRun(partial(run_client, environment, arguments), verify, [server.pid])

    return Implementation(name, role, prepare_run)


CASES = [
    BenchmarkCase(
        f"https-small-{name}{suffix}",
        f"{title} on {connections}",
        WORKLOAD,
        [make_implementation(*server, prepare_requests, connection_count) for server in SERVERS],
        goal,
    )
    for suffix, connections, connection_count in [("", "one connection", 1), ("-8", "8 connections", 8)]
    for name, title, prepare_requests, goal in [
        ("gets", "GET", prepare_gets, 0.9),
        ("ranges", "ranges of one file", prepare_range_reads, 0.9),
        ("puts", "PUT", prepare_puts, 0.7),
    ]
]
