"""gftpd's client beside rclone, gfal-copy and globus-url-copy, each with its fastest settings.

The cases across a long link need root.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import uuid
from pathlib import Path

from tests.benchmarks.cases.https import create_https_gftpd, create_xrootd
from tests.benchmarks.dataset import KIB, FileSet
from tests.benchmarks.definitions import BenchmarkCase, BenchmarkRun, Implementation, Role
from tests.benchmarks.environment import create_scratch_directory
from tests.benchmarks.implementations import (
    CLIENT_TIMEOUT_SECONDS,
    create_local_directory,
    make_copy_implementation,
    run_client,
)
from tests.support.endpoint import GFTPD, Endpoint
from tests.support.gfal import build_gfal_command
from tests.support.globus import build_guc_command
from tests.support.network import Network
from tests.support.processes import require_program, run_program
from tests.support.storage_servers import MinIO

SMALL_FILES = FileSet(4 * KIB, 1000)
ROUND_TRIP_MS = 100
GFAL_TIMEOUT_SECONDS = 10
"""gfal-copy sends one file at a time. This is long enough to show that rclone is the faster peer."""


def get_davs_url(directory):
    return directory.https_url().replace("https", "davs", 1)


def build_gftpd_davs_copy(source, destination, _name):
    return [GFTPD, "copy", "-r", source.root, get_davs_url(destination)]


def build_gftpd_gsiftp_copy(source, destination, _name):
    return [GFTPD, "copy", "-r", source.root, destination.url()]


def build_gfal_davs_copy(source, destination, _name):
    """gfal2 opens three connections for each file, and would parse the system's CA bundle for each."""
    flags = ["-D", "HTTP PLUGIN:RETRIEVE_BEARER_TOKEN=false", "-r", "-K", "ADLER32"]
    command = build_gfal_command("copy", *flags, source.url(), get_davs_url(destination))
    return ["env", f"SSL_CERT_FILE={destination.pki.ca_cert}", *command]


def build_rclone_command(transfer_count, *arguments):
    program = require_program("rclone", "rclone (conda-forge)")
    return [program, "copy", "--config", "", "--no-check-dest", "--transfers", transfer_count, *arguments]


def make_rclone_webdav_builder(transfer_count, vendor, is_downloaded=False):
    """With the vendor owncloud, rclone verifies a checksum. On XRootD it can compare only sizes.

    With `is_downloaded`, `rclone check --download` then compares the bytes.
    """

    def build_command(source, destination, _name):
        pki = destination.pki
        arguments = ["--webdav-url", destination.https_url(), "--webdav-vendor", vendor]
        arguments += ["--webdav-pacer-min-sleep", "0s", "--ca-cert", pki.ca_cert]
        arguments += ["--client-cert", pki.proxy(), "--client-key", pki.proxy(), source.root, ":webdav:"]
        copy = build_rclone_command(transfer_count, *arguments)
        check = [copy[0], "check", "--config", "", "--download", "--checkers", transfer_count, *arguments]
        script = " && ".join(shlex.join(map(str, command)) for command in (copy, check))
        return ["sh", "-c", script] if is_downloaded else copy

    return build_command


def make_guc_builder(options):
    """globus-url-copy can compute only the MD5 of a local file."""

    def build_command(source, destination, _name):
        return build_guc_command(
            "-r", "-fast", *options.split(), "-verify-checksum", source.url(), destination.url()
        )

    return build_command


def make_davs_case(name, title, server, vendor, is_downloaded=False):
    def make_implementation(label, command, **options):
        role = _get_role(label)
        return make_copy_implementation(label, role, create_local_directory, server, command, **options)

    implementations = [
        make_implementation("gftpd copy", build_gftpd_davs_copy),
        *(
            make_implementation(f"rclone {count}", make_rclone_webdav_builder(count, vendor, is_downloaded))
            for count in (4, 16)
        ),
        make_implementation("gfal-copy", build_gfal_davs_copy, timeout=GFAL_TIMEOUT_SECONDS),
    ]
    return BenchmarkCase(name, title, SMALL_FILES, implementations, goal=2)


def _get_role(label):
    return Role.SUBJECT if label.startswith("gftpd") else Role.PEER


@contextlib.contextmanager
def start_long_link(directory, _pki):
    """Yield a client host and a server host. The client's TCP keeps its window while it is idle."""
    with Network(directory) as network:
        client_host, server_host = network.add_host(), network.add_host(round_trip_ms=ROUND_TRIP_MS)
        with client_host.enter_namespaces():
            Path("/proc/sys/net/ipv4/tcp_slow_start_after_idle").write_text("0")
        yield client_host, server_host


def get_far_server(environment, name, factory):
    """Return the two hosts, and the server that `factory(directory, pki, address)` runs on the far one."""
    client_host, server_host = environment.get_server("long-link", start_long_link)
    with server_host.enter_namespaces():
        server = environment.get_server(
            name, lambda directory, pki: factory(directory, pki, server_host.address)
        )
    return client_host, server_host, server


def create_far_gftpd(directory, pki, address):
    host_name = f"host{address.rpartition('.')[2]}"
    pki.issue_certificate(host_name, f"subjectAltName=DNS:{host_name},IP:{address}")
    listeners = {section: {"listen": f"{address}:0"} for section in ("gridftp", "https")}
    security = {"host_cert": pki.cert(host_name), "host_key": pki.key(host_name)}
    return Endpoint(directory, pki, {"nodes": None, "security": security, **listeners})


def make_far_implementation(label, command):
    @contextlib.contextmanager
    def prepare_run(environment, dataset):
        client_host, _, server = get_far_server(environment, "far-gftpd", create_far_gftpd)
        with (
            create_scratch_directory(environment.get_server("far-source", create_local_directory)) as source,
            create_scratch_directory(server) as destination,
            dataset.move_temporarily(source.root),
            client_host.enter_namespaces(),
        ):
            arguments = command(source, destination, "")
            yield BenchmarkRun(
                lambda: run_client(environment, arguments),
                lambda _: dataset.verify_copy(destination.root),
                [server.pid],
            )

    return Implementation(label, _get_role(label), prepare_run)


def make_far_case(name, protocol, commands):
    implementations = [make_far_implementation(label, command) for label, command in commands.items()]
    title = f"verified, {ROUND_TRIP_MS} ms away, {protocol}"
    return BenchmarkCase(name, title, SMALL_FILES, implementations, goal=2)


class Bucket:
    """A new bucket on MinIO, which runs on `server_host` unless that is None."""

    def __init__(self, minio, server_host):
        self._minio = minio
        self._enter_host = server_host.enter_namespaces if server_host else contextlib.nullcontext
        with self._enter_host():
            self.name = minio.create_bucket()["bucket"]
        self.env = os.environ | {
            "AWS_ENDPOINT_URL": minio.url,
            "AWS_ACCESS_KEY_ID": minio.access_key,
            "AWS_SECRET_ACCESS_KEY": minio.secret_key,
            "NO_PROXY": "*",
        }
        self.env.pop("AWS_CA_BUNDLE", None)
        self.rclone_remote = f":s3,provider=Minio,env_auth,endpoint='{minio.url}':{self.name}"

    def verify_copy(self, prefix, dataset):
        with self._enter_host():
            for name in dataset.names:
                body = self._minio.client.get_object(Bucket=self.name, Key=f"{prefix}/{name}")["Body"]
                if body.read() != (dataset.directory / name).read_bytes():
                    raise AssertionError(f"the object {name} differs from the source file")

    def close(self):
        shutil.rmtree(self._minio.directory / "data" / self.name)
        self._minio.empty_trash()


def make_s3_implementation(label, prepare_client, is_far):
    """`prepare_client(bucket, dataset)` is a context manager for a function that uploads to "exposure"."""

    @contextlib.contextmanager
    def prepare_run(environment, dataset):
        client_host = server_host = None
        if is_far:
            client_host, server_host, minio = get_far_server(
                environment, "far-minio", lambda directory, _, address: MinIO(directory, address)
            )
        else:
            minio = environment.get_server("minio", lambda directory, _: MinIO(directory))
        with contextlib.closing(Bucket(minio, server_host)) as bucket, contextlib.ExitStack() as stack:
            if client_host:
                stack.enter_context(client_host.enter_namespaces())
            upload = stack.enter_context(prepare_client(bucket, dataset))
            yield BenchmarkRun(upload, lambda _: bucket.verify_copy("exposure", dataset), [minio.process.pid])

    return Implementation(label, _get_role(label), prepare_run)


def prepare_gftpd_copy(bucket, dataset):
    command = [GFTPD, "copy", "-r", dataset.directory, f"s3://{bucket.name}/exposure"]
    return contextlib.nullcontext(
        lambda: run_program(*command, env=bucket.env, timeout=CLIENT_TIMEOUT_SECONDS)
    )


def make_rclone_preparer(transfer_count):
    def prepare_rclone(bucket, dataset):
        flags = ["--s3-no-check-bucket", "--s3-no-head"]
        command = build_rclone_command(
            transfer_count, *flags, dataset.directory, f"{bucket.rclone_remote}/exposure"
        )
        return contextlib.nullcontext(
            lambda: run_program(*command, env=bucket.env, timeout=CLIENT_TIMEOUT_SECONDS)
        )

    return prepare_rclone


@contextlib.contextmanager
def prepare_watch(bucket, dataset):
    """Start a watch and send one exposure. The timed one is the second, as during a night."""

    def send_exposure(name):
        (directory / name).mkdir()
        for file_name in dataset.names:
            os.link(dataset.directory / file_name, directory / name / file_name)
        for _ in dataset.names:
            if not (line := process.stdout.readline()).startswith("Copied"):
                raise AssertionError(f"gftpd copy --watch printed {line!r}")

    directory = dataset.directory.with_name(uuid.uuid4().hex)
    directory.mkdir()
    command = [GFTPD, "copy", "--watch", directory, f"s3://{bucket.name}"]
    with subprocess.Popen(
        command, env=bucket.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            send_exposure("previous")
            yield lambda: send_exposure("exposure")
        finally:
            process.kill()
            shutil.rmtree(directory)


def make_s3_case(name, title, workload, subject, transfer_counts, goal, is_far):
    clients = dict([subject]) | {f"rclone {count}": make_rclone_preparer(count) for count in transfer_counts}
    implementations = [make_s3_implementation(label, prepare, is_far) for label, prepare in clients.items()]
    return BenchmarkCase(name, title, workload, implementations, goal)


CASES = [
    make_davs_case("client-davs", "verified, davs:// to gftpd", create_https_gftpd, "owncloud"),
    make_davs_case("client-davs-xrootd", "to XRootD, rclone unverified", create_xrootd, "other"),
    make_davs_case(
        "client-davs-checked", "verified, davs:// to XRootD", create_xrootd, "other", is_downloaded=True
    ),
    make_far_case(
        "client-far-gsiftp",
        "gsiftp://",
        {
            "gftpd copy": build_gftpd_gsiftp_copy,
            **{f"globus-url-copy {options}": make_guc_builder(options) for options in ("-cc 32", "-cc 64")},
        },
    ),
    make_far_case(
        "client-far-davs",
        "davs://",
        {
            "gftpd copy": build_gftpd_davs_copy,
            **{f"rclone {count}": make_rclone_webdav_builder(count, "owncloud") for count in (64, 256)},
        },
    ),
    make_s3_case(
        "client-exposure",
        "to MinIO",
        FileSet(20_000_000, 200),
        ("gftpd copy", prepare_gftpd_copy),
        (4, 16),
        1,
        False,
    ),
    make_s3_case(
        "client-far-watch",
        f"to MinIO {ROUND_TRIP_MS} ms away, by --watch",
        FileSet(500_000, 200),
        ("gftpd copy --watch", prepare_watch),
        (64, 200),
        2,
        True,
    ),
]
