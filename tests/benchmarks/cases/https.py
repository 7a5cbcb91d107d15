"""gftpd and XRootD under the same HTTP clients. Copies are between two servers of one kind."""

import contextlib
import json
import random

from tests.benchmarks.client_commands import build_curl_copy, build_curl_list, build_curl_request
from tests.benchmarks.dataset import GIB, KIB, MIB, FileSet
from tests.benchmarks.definitions import BenchmarkCase, BenchmarkRun, Implementation, Role
from tests.benchmarks.environment import create_scratch_directory
from tests.benchmarks.implementations import (
    CP,
    create_local_directory,
    lists_all_files,
    make_copy_implementation,
    make_query_implementation,
    run_client,
)
from tests.support.curl import build_curl_command
from tests.support.endpoint import Endpoint
from tests.support.gfal import build_gfal_command
from tests.support.processes import run_program
from tests.support.xrootd import XRootD

BULK, SMALL_FILES = FileSet(GIB), FileSet(30_001, 700)
READ_COUNT, READ_SIZE = 2000, 4 * KIB


def create_https_gftpd(directory, pki):
    return Endpoint(directory, pki, {"nodes": None, "https": {}})


class _XRootDPeer(XRootD):
    def __init__(self, directory, pki):
        super().__init__(pki, directory.parent)
        self.pki = pki

    def https_url(self, name=""):
        return self.url(name)


def create_xrootd(directory, pki):
    return _XRootDPeer(directory, pki)


SERVERS = [("gftpd", Role.SUBJECT, create_https_gftpd), ("XRootD", Role.PEER, create_xrootd)]


def make_gfal_builder(mode):
    def command(source, destination, name):
        (source.root / name).chmod(0o666)  # XRootD stores its checksum in an extended attribute
        urls = source.https_url(name), destination.https_url(name)
        return build_gfal_command("copy", "--copy-mode", mode, "-K", "ADLER32", *urls)

    return command


def build_curl_pulls(source, destination, _name):
    """Return a curl command that pulls every file on one connection, with one source token."""
    request = json.dumps({"caveats": ["activity:DOWNLOAD,LIST"], "validity": "PT60M"})
    token_arguments = [
        "-H",
        "Content-Type: application/macaroon-request",
        "-d",
        request,
        source.https_url().rstrip("/"),
    ]
    token = json.loads(
        run_program(*build_curl_request(source.pki, *token_arguments), env=source.pki.env()).stdout
    )["macaroon"]
    pki, requests = destination.pki, []
    for path in sorted(source.root.iterdir()):
        path.chmod(0o666)
        requests.append(
            f'url = "{destination.https_url(path.name)}"\nrequest = COPY\ncapath = "{pki.ca_dir}"\n'
            f'cert = "{pki.proxy()}"\nheader = "Source: {source.https_url(path.name)}"\n'
            f'header = "Credential: none"\nheader = "TransferHeaderAuthorization: Bearer {token}"\n'
        )
    config = pki.directory / "pulls.curl"
    config.write_text("next\n".join(requests))
    return build_curl_command("-sS", "--config", config)


def make_https_implementations(command, source=None, destination=None):
    return [
        make_copy_implementation(name, role, source or factory, destination or factory, command)
        for name, role, factory in SERVERS
    ]


def make_range_implementation(name, role, factory):
    @contextlib.contextmanager
    def prepare_run(environment, dataset):
        server, size = environment.get_server(f"{factory.__name__}-source", factory), dataset.workload.size
        length = min(READ_SIZE, size)
        starts = random.Random(size).choices(range(size - length + 1), k=READ_COUNT)
        config, output = environment.directory / "ranges.curl", environment.directory / "ranges"

        def read():
            return run_client(
                environment,
                ["sh", "-c", '"$@" > "$0"', output, *build_curl_command("-sS", "--config", config)],
            )

        def verify(_):
            content = (dataset.directory / dataset.names[0]).read_bytes()
            if output.read_bytes() != b"".join(content[start : start + length] for start in starts):
                raise AssertionError(f"the ranges from {name} are wrong")

        with create_scratch_directory(server) as directory, dataset.move_temporarily(directory.root):
            common = f'url = "{directory.https_url(dataset.names[0])}"\n'
            common += f'capath = "{environment.pki.ca_dir}"\ncert = "{environment.pki.proxy()}"\n'
            config.write_text("next\n".join(f"{common}range = {s}-{s + length - 1}\n" for s in starts))
            yield BenchmarkRun(read, verify, [server.pid])

    return Implementation(name, role, prepare_run)


CASES = [
    BenchmarkCase(
        "https-pull",
        "pulled, verified by Adler-32",
        BULK,
        [*make_https_implementations(make_gfal_builder("pull")), CP],
        goal=2,
    ),
    BenchmarkCase(
        "https-push",
        "pushed, verified by Adler-32",
        BULK,
        [*make_https_implementations(make_gfal_builder("push")), CP],
        goal=2,
    ),
    BenchmarkCase(
        "https-put",
        "PUT by curl",
        BULK,
        [*make_https_implementations(build_curl_copy, source=create_local_directory), CP],
        goal=2,
    ),
    BenchmarkCase(
        "https-get",
        "GET by curl",
        BULK,
        [*make_https_implementations(build_curl_copy, destination=create_local_directory), CP],
        goal=1.2,
    ),
    BenchmarkCase(
        "https-pulls-1000",
        "pulled one after another",
        FileSet(4 * KIB, 1000),
        make_https_implementations(build_curl_pulls),
        goal=2,
    ),
    BenchmarkCase(
        "https-puts",
        "PUT on one connection",
        SMALL_FILES,
        make_https_implementations(build_curl_copy, source=create_local_directory),
    ),
    BenchmarkCase(
        "https-gets",
        "GET on one connection",
        SMALL_FILES,
        make_https_implementations(build_curl_copy, destination=create_local_directory),
    ),
    BenchmarkCase(
        "https-listing",
        "by PROPFIND",
        FileSet(0, 20_000),
        [make_query_implementation(*server, build_curl_list, lists_all_files) for server in SERVERS],
        goal=1,
    ),
    BenchmarkCase(
        "https-ranges",
        f"{READ_COUNT:,} reads of 4 KiB on one connection",
        FileSet(64 * MIB),
        [make_range_implementation(*server) for server in SERVERS],
    ),
]
