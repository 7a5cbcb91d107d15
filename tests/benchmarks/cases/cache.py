"""Downloads from a warm `cache` export over MinIO, beside a POSIX export of the same endpoint."""

import contextlib
import shutil
from functools import partial

from tests.benchmarks import client_commands
from tests.benchmarks.cases.stores import get_gateway_directory, get_single_name, get_store
from tests.benchmarks.dataset import GIB, KIB, MIB, FileSet
from tests.benchmarks.definitions import BenchmarkCase, BenchmarkRun, Implementation, Role
from tests.benchmarks.environment import create_scratch_directory
from tests.benchmarks.implementations import create_local_directory, run_client
from tests.benchmarks.storage_backends import S3Backend, map_in_parallel
from tests.support.endpoint import Endpoint


def get_endpoint(environment, store):
    backend = {"dsi": "s3", "options": store.options}
    exports = {
        "cache": {"directory": environment.directory / "cache", "backend": backend},
        "posix": {"root": environment.directory},
    }
    tables = [
        {"path": f"/{name}", "dsi": name, "read": ["*"], "options": options}
        for name, options in exports.items()
    ]
    return environment.get_server(
        "gftpd-cache", partial(Endpoint, settings={"nodes": None, "export": tables})
    )


@contextlib.contextmanager
def prepare_download(is_cached, build_command, environment, dataset):
    """Download once without timing, which warms the cache, and prepare the same download again."""
    store = get_store(environment, S3Backend)
    server, disk = (
        get_endpoint(environment, store),
        environment.get_server("cache-local", create_local_directory),
    )
    with store.create_directory() as prefix, create_scratch_directory(disk) as destination:
        if is_cached:
            map_in_parallel(
                lambda name: store.put(dataset.directory / name, f"{prefix}/{name}"), dataset.names
            )
        directory = f"cache/{prefix}" if is_cached else f"posix/{dataset.directory.name}"
        source = get_gateway_directory(server, directory, dataset.directory)
        arguments = build_command(source, destination, get_single_name(dataset.names))
        run_client(environment, arguments)
        for file in destination.root.iterdir():
            file.unlink()
        yield BenchmarkRun(
            partial(run_client, environment, arguments),
            lambda _: dataset.verify_copy(destination.root),
            [server.pid],
        )
    shutil.rmtree(environment.directory / "cache", ignore_errors=True)


def make_case(name, workload, options, goal=None):
    build_command = client_commands.make_guc_builder(options)
    implementations = [
        Implementation("warm cache", Role.SUBJECT, partial(prepare_download, True, build_command)),
        Implementation("posix", Role.PEER, partial(prepare_download, False, build_command)),
    ]
    return BenchmarkCase(name, f"{options}, from a warm cache over MinIO", workload, implementations, goal)


CASES = [
    make_case("cache-get", FileSet(GIB), "-p 4", goal=0.8),
    make_case("cache-medium-get", FileSet(20 * MIB, 25), "-r -fast -pp", goal=0.8),
    make_case("cache-small-get", FileSet(4 * KIB, 500), "-r -fast -pp"),
]
