"""Third-party copies between network namespaces, over slow or distant links. They need root."""

import contextlib

from tests.benchmarks.dataset import KIB, MIB, FileSet
from tests.benchmarks.definitions import BenchmarkCase, BenchmarkRun, Implementation, Role
from tests.benchmarks.environment import create_scratch_directory
from tests.benchmarks.implementations import run_client
from tests.support.endpoint import Endpoint
from tests.support.globus import Globus, build_guc_command
from tests.support.network import Network
from tests.support.remote_node import RemoteNode, make_node_listener_settings

NODE_MEGABITS = 200
ROUND_TRIP_MS = 100


def create_gftpd_on_host(host, directory, pki, settings=None):
    return Endpoint(directory, pki, {"gridftp": {"listen": f"{host.address}:0"}} | (settings or {}))


def create_globus_on_host(host, directory, pki):
    return Globus(directory, pki, host=host.address)


def start_on_host(network, host, factory, *arguments):
    with host.enter_namespaces():
        return network.enter_context(factory(host, *arguments))


@contextlib.contextmanager
def start_cluster(directory, pki):
    """A source, and a front end whose two nodes each have a limited link."""
    with Network(directory) as network:
        client, front_end_host = network.add_host(), network.add_host()
        source = start_on_host(network, client, create_gftpd_on_host, directory / "source", pki)
        settings = make_node_listener_settings(pki, host=front_end_host.address)
        front_end = start_on_host(
            network, front_end_host, create_gftpd_on_host, directory / "front-end", pki, settings
        )
        nodes = []
        for name in ("node-1", "node-2"):
            with network.add_host(megabits=NODE_MEGABITS).enter_namespaces():
                nodes.append(network.enter_context(RemoteNode(directory / name, front_end)))
        front_end.wait_for_records(2, "node", state="ready")
        yield client, source, front_end, *nodes


def make_distant_pair(factory):
    """Return a server name and factory for two distant hosts. The client runs on the source host."""

    @contextlib.contextmanager
    def start(directory, pki):
        with Network(directory) as network:
            source_host, far = network.add_host(), network.add_host(round_trip_ms=ROUND_TRIP_MS)
            yield (
                source_host,
                *(
                    start_on_host(network, host, factory, directory / host.address, pki)
                    for host in (source_host, far)
                ),
            )

    return f"far-{factory.__name__}", start


def make_copy_implementation(name, role, topology, options):
    @contextlib.contextmanager
    def prepare_run(environment, dataset):
        client, *servers = environment.get_server(*topology)
        path = dataset.names[0] if dataset.workload.count == 1 else ""
        subject = ["-subject", environment.pki.subject("localhost")]  # every host has that certificate
        with (
            create_scratch_directory(servers[0]) as source_directory,
            create_scratch_directory(servers[1]) as destination_directory,
            dataset.move_temporarily(source_directory.root),
            client.enter_namespaces(),
        ):
            command = build_guc_command(
                *subject, *options.split(), source_directory.url(path), destination_directory.url(path)
            )
            yield BenchmarkRun(
                run=lambda: run_client(environment, command),
                verify=lambda _: dataset.verify_copy(destination_directory.root),
                server_pids=[server.pid for server in servers],
            )

    return Implementation(name, role, prepare_run)


def make_high_latency_case(name, workload, options):
    implementations = [
        make_copy_implementation("gftpd", Role.SUBJECT, make_distant_pair(create_gftpd_on_host), options),
        make_copy_implementation("Globus", Role.PEER, make_distant_pair(create_globus_on_host), options),
    ]
    return BenchmarkCase(name, f"{ROUND_TRIP_MS} ms away, {options}", workload, implementations, goal=1)


STRIPES = [
    make_copy_implementation("two stripes", Role.SUBJECT, ("cluster", start_cluster), "-p 2 -stripe"),
    make_copy_implementation("one stripe", Role.PEER, ("cluster", start_cluster), "-p 2"),
]
HIGH_LATENCY_TREE_CASES = [
    make_high_latency_case("far-files", FileSet(4 * KIB, 20), "-r"),
    make_high_latency_case("far-files-fast", FileSet(4 * KIB, 20), "-r -fast"),
    make_high_latency_case("far-files-pipelined", FileSet(4 * KIB, 200), "-r -fast -pp"),
    make_high_latency_case(
        "far-files-verified", FileSet(4 * KIB, 20), "-r -fast -verify-checksum -checksum-alg ADLER32"
    ),
]
CASES = [
    BenchmarkCase("stripes", f"to nodes of {NODE_MEGABITS} Mbit/s", FileSet(256 * MIB), STRIPES, goal=1.8),
    make_high_latency_case("far-small", FileSet(4 * KIB), "-p 1"),
    make_high_latency_case("far-bulk", FileSet(256 * MIB), "-p 4"),
    make_high_latency_case("far-medium", FileSet(6_000_001, 30), "-r -fast -pp -p 4"),
    *HIGH_LATENCY_TREE_CASES,
]
