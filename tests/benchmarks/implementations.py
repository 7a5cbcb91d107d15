"""Server factories and implementations that several benchmark cases use."""

import contextlib
import re
from dataclasses import replace

from tests.benchmarks.dataset import MIB
from tests.benchmarks.definitions import BenchmarkRun, Implementation, Role
from tests.benchmarks.environment import create_scratch_directory
from tests.support.endpoint import Endpoint
from tests.support.globus import Globus
from tests.support.processes import assert_succeeded, run_program
from tests.support.server_base import LocalDirectory

CLIENT_TIMEOUT_SECONDS = 1800


def create_gftpd(directory, pki):
    """Create an endpoint with default settings, for `BenchmarkEnvironment.get_server`."""
    return Endpoint(directory, pki, {"nodes": None})


def create_globus(directory, pki):
    return Globus(directory, pki)


def create_large_block_globus(directory, pki):
    return Globus(directory, pki, "-bs", MIB)


def create_threaded_globus(directory, pki):
    return Globus(directory, pki, "-bs", MIB, "-threads", 2)


GRIDFTP_SERVERS = [
    ("gftpd", Role.SUBJECT, create_gftpd),
    ("Globus", Role.PEER, create_globus),
    ("Globus -bs", Role.PEER, create_large_block_globus),
    ("Globus -threads", Role.PEER, create_threaded_globus),
]
TUNED_PEERS = (create_large_block_globus, create_threaded_globus)


def create_local_directory(directory, _pki):
    return contextlib.nullcontext(LocalDirectory(directory))


def run_client(environment, command, timeout=CLIENT_TIMEOUT_SECONDS):
    """Run a client. A gfal2 crash at exit is ignored, because verification checks its result."""
    result = run_program(*command, env=environment.pki.env(), timeout=timeout, check=False)
    is_gfal = any("/gfal-" in argument for argument in result.args)
    return result if result.returncode < 0 and is_gfal else assert_succeeded(result)


def make_copy_implementation(
    name,
    role,
    source,
    destination,
    command,
    extra_check=lambda directory, dataset: None,
    timeout=CLIENT_TIMEOUT_SECONDS,
):
    """Return an implementation that copies the dataset between the servers of two factories.

    `command` builds the client's command line, like the functions in `client_commands`.
    A peer that exceeds `timeout` seconds is killed, reported with that lower bound, and not run again.
    """

    @contextlib.contextmanager
    def prepare_run(environment, dataset):
        servers = [
            environment.get_server(f"{source.__name__}-source", source),
            environment.get_server(f"{destination.__name__}-destination", destination),
        ]
        with (
            create_scratch_directory(servers[0]) as source_directory,
            create_scratch_directory(servers[1]) as destination_directory,
            dataset.move_temporarily(source_directory.root),
        ):
            arguments = command(
                source_directory,
                destination_directory,
                dataset.names[0] if dataset.workload.count == 1 else "",
            )
            yield BenchmarkRun(
                run=lambda: run_client(environment, arguments, timeout),
                verify=lambda _: (
                    dataset.verify_copy(destination_directory.root),
                    extra_check(destination_directory, dataset),
                ),
                server_pids=[server.pid for server in servers if not isinstance(server, LocalDirectory)],
            )

    return Implementation(name, role, prepare_run)


def make_gridftp_implementations(command, source=None, destination=None):
    """Return one implementation per GridFTP server, gftpd first. `source` or `destination` fixes a side."""
    return [
        replace(
            make_copy_implementation(name, role, source or factory, destination or factory, command),
            may_abort=factory is create_threaded_globus,
            is_tuned=factory in TUNED_PEERS,
        )
        for name, role, factory in GRIDFTP_SERVERS
    ]


def make_query_implementation(name, role, factory, command, verify):
    """Return an implementation that runs `command(directory)` on a directory that contains the dataset.

    `verify(output, dataset)` returns whether the client's output is correct.
    """

    @contextlib.contextmanager
    def prepare_run(environment, dataset):
        server = environment.get_server(f"{factory.__name__}-source", factory)
        with create_scratch_directory(server) as directory, dataset.move_temporarily(directory.root):
            yield make_query_run(
                environment, command(directory), server, lambda output: verify(output, dataset)
            )

    return Implementation(name, role, prepare_run, is_tuned=factory in TUNED_PEERS)


def make_query_run(environment, arguments, server, is_correct):
    def verify_output(result):
        if not is_correct(result.stdout):
            raise AssertionError(f"{arguments[0]} printed incorrect output")

    return BenchmarkRun(lambda: run_client(environment, arguments), verify_output, [server.pid])


def lists_all_files(output, dataset):
    return set(re.findall(r"[0-9]{6}\.dat", output)) == set(dataset.names)


def _build_cp_command(source, destination, name):
    return ["cp", "--reflink=never", source.root / name, destination.root]


CP = make_copy_implementation(
    "cp", Role.BASELINE, create_local_directory, create_local_directory, _build_cp_command
)
