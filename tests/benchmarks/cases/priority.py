"""Raw data while products saturate both endpoints, against the same copy alone."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.benchmarks.dataset import GIB, MIB, FileSet
from tests.benchmarks.definitions import BenchmarkCase, BenchmarkRun, Implementation, Role
from tests.benchmarks.environment import create_scratch_directory
from tests.benchmarks.implementations import run_client
from tests.support.endpoint import Endpoint
from tests.support.files import write_random_file
from tests.support.globus import build_guc_command
from tests.support.processes import wait_until

PRODUCT_COPIES, PRODUCT_SIZE = 4, 128 * MIB


def make_endpoint_factory(priority):
    """Raw data is at "/", and products are at "/products"."""

    def create_endpoint(directory, pki):
        endpoint = Endpoint(directory, pki, {"nodes": None})
        (directory / "products").mkdir()
        products = endpoint.make_export(path="/products", options={"root": directory / "products"})
        endpoint.update_config({"export": [endpoint.make_export(priority=priority), products]})
        return endpoint

    return create_endpoint


@contextlib.contextmanager
def generate_load(environment, source, target):
    """Copy products continuously. Yields after each worker has made two copies, when the load is steady."""
    original, stop_event, copy_counts = (
        source.directory / "products/f",
        threading.Event(),
        [0] * PRODUCT_COPIES,
    )
    if not original.exists():
        write_random_file(original, PRODUCT_SIZE)

    def copy_until_stopped(index):
        while not stop_event.is_set():
            run_client(
                environment,
                build_guc_command("-p", 4, source.url("products/f"), target.url(f"products/{index}")),
            )
            copy_counts[index] += 1

    with ThreadPoolExecutor(PRODUCT_COPIES) as pool:
        futures = [pool.submit(copy_until_stopped, index) for index in range(PRODUCT_COPIES)]
        try:
            wait_until(
                lambda: min(copy_counts) >= 2 or any(future.done() for future in futures), "a steady load"
            )
            yield
        finally:
            stop_event.set()
    for future in futures:
        future.result()
    for index in range(PRODUCT_COPIES):
        (target.directory / f"products/{index}").unlink()


def make_raw_copy_implementation(name, role, priority, is_loaded):
    @contextlib.contextmanager
    def prepare_run(environment, dataset):
        servers = [
            environment.get_server(f"priority-{priority}-{server}", make_endpoint_factory(priority))
            for server in ("source", "target")
        ]
        load = generate_load(environment, *servers) if is_loaded else contextlib.nullcontext()
        with (
            create_scratch_directory(servers[0]) as source_directory,
            create_scratch_directory(servers[1]) as destination_directory,
            dataset.move_temporarily(source_directory.root),
            load,
        ):
            command = build_guc_command(
                "-p", 4, source_directory.url(dataset.names[0]), destination_directory.url(dataset.names[0])
            )
            pids = [server.pid for server in servers]
            yield BenchmarkRun(
                lambda: run_client(environment, command),
                lambda _: dataset.verify_copy(destination_directory.root),
                pids,
            )

    return Implementation(name, role, prepare_run)


IMPLEMENTATIONS = [
    make_raw_copy_implementation("under load", Role.SUBJECT, priority=1, is_loaded=True),
    make_raw_copy_implementation("alone", Role.PEER, priority=1, is_loaded=False),
    make_raw_copy_implementation("no priority", Role.PEER, priority=0, is_loaded=True),
]

CASES = [
    BenchmarkCase("priority", "raw data among 4 copies of products", FileSet(GIB), IMPLEMENTATIONS, goal=0.77)
]  # 1 / 1.3
