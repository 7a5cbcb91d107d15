"""Optional features: accounts, events, write-once, modules and Kerberos."""

import contextlib
import os
import sys
import zipfile
from functools import partial
from unittest import mock

from tests.benchmarks.client_commands import make_guc_builder
from tests.benchmarks.dataset import GIB, KIB, FileSet
from tests.benchmarks.definitions import BenchmarkCase, BenchmarkRun, Implementation, Role
from tests.benchmarks.environment import create_scratch_directory
from tests.benchmarks.implementations import (
    create_gftpd,
    create_local_directory,
    make_copy_implementation,
    make_gridftp_implementations,
    run_client,
)
from tests.privsep.kdc import REALM, KerberosRealm
from tests.privsep.unix_accounts import UnixAccounts
from tests.privsep.unprivileged import create_unprivileged_endpoint
from tests.support.endpoint import Endpoint
from tests.support.event_receivers import KafkaBroker, WebhookServer
from tests.support.ftp_client import RawFtpClient
from tests.support.globus import build_guc_command
from tests.support.processes import wait_until

LOGIN_COUNT = 200
OVERHEAD_GOAL = 0.75  # a feature takes at most a third more time than the default settings


def create_with_export(directory, pki, **changes):
    endpoint = create_gftpd(directory, pki)
    endpoint.update_config({"export": [endpoint.make_export(**changes)]})
    return endpoint


@contextlib.contextmanager
def create_per_user(directory, pki):
    with contextlib.ExitStack() as stack:
        options = {"settings": {"nodes": None}, "root": directory}
        yield stack.enter_context(
            create_unprivileged_endpoint(UnixAccounts(stack), pki, "$USER", **options)
        ).start()


def create_write_once(directory, pki):
    return create_with_export(directory, pki, write_once=True)


@contextlib.contextmanager
def create_with_webhook(directory, pki):
    webhook = WebhookServer().start()
    try:
        with create_with_export(directory, pki, events={"webhook": webhook.url}) as endpoint:
            endpoint.events = lambda: webhook.events
            yield endpoint
    finally:
        webhook.stop()


@contextlib.contextmanager
def create_with_kafka(directory, pki):
    directory.mkdir()
    broker = KafkaBroker(directory)
    try:
        with create_with_export(directory, pki, events={"kafka": broker.address}) as endpoint:
            endpoint.events = partial(broker.read, "root")
            yield endpoint
    finally:
        broker.process.kill()


def wait_for_events(directory, dataset):
    def has_all_events():
        return {event["payload"]["path"] for event in directory.events()} >= set(
            map(directory.path, dataset.names)
        )

    wait_until(has_all_events, "an event for each file")


def make_feature_cases(name, title, source, destination, **options):
    """Yield the cases of one feature: three against Globus without it, and one against default gftpd."""
    for suffix, workload, flags in [
        ("bulk", FileSet(GIB), "-p 4"),
        ("small", FileSet(4 * KIB), ""),
        ("files", FileSet(4 * KIB, 1000), "-r -fast -pp"),
    ]:
        subject = make_copy_implementation(
            "gftpd", Role.SUBJECT, source, destination, make_guc_builder(flags), **options
        )
        description = ", ".join(filter(None, [flags, title]))
        yield BenchmarkCase(
            f"{name}-{suffix}",
            description,
            workload,
            [subject, *make_gridftp_implementations(make_guc_builder(flags))[1:]],
        )
    build_copy = make_guc_builder("-r -fast -pp")
    yield BenchmarkCase(
        f"{name}-overhead",
        f"-r -fast -pp, {title}",
        FileSet(4 * KIB, 4000),
        [
            make_copy_implementation("gftpd", Role.SUBJECT, source, destination, build_copy, **options),
            make_copy_implementation("default gftpd", Role.PEER, create_gftpd, create_gftpd, build_copy),
        ],
        goal=OVERHEAD_GOAL,
    )


def create_with_zip(directory, pki):
    return create_with_export(directory, pki, modules=["zip"])


def build_module_download(server, download_directory):
    return build_guc_command(
        "-p", 4, "-smn", "zip", "-smp", "member", server.url("a.zip"), download_directory.url("member")
    )


def build_zipfile_extract(server, download_directory):
    return [sys.executable, "-m", "zipfile", "-e", server.root / "a.zip", download_directory.root]


def make_unzip_implementation(name, role, command, method):
    """The member is the dataset's file in hexadecimal, which deflates to about half."""

    @contextlib.contextmanager
    def prepare_run(environment, dataset):
        server, disk = (
            environment.get_server("zip", create_with_zip),
            environment.get_server("zip-local", create_local_directory),
        )
        member = (
            (dataset.directory / dataset.names[0]).read_bytes()[: dataset.workload.size // 2].hex().encode()
        )

        def verify(_):
            if (download_directory.root / "member").read_bytes() != member:
                raise AssertionError(f"the member from {name} is wrong")

        with (
            create_scratch_directory(server) as directory,
            create_scratch_directory(disk) as download_directory,
        ):
            with zipfile.ZipFile(directory.root / "a.zip", "w", method, compresslevel=1) as archive:
                archive.writestr("member", member)
            pids = [server.pid] if role is Role.SUBJECT else []
            yield BenchmarkRun(
                partial(run_client, environment, command(directory, download_directory)), verify, pids
            )

    return Implementation(name, role, prepare_run)


def make_zip_case(name, method):
    variants = [("gftpd", Role.SUBJECT, build_module_download), ("zipfile", Role.PEER, build_zipfile_extract)]
    return BenchmarkCase(
        f"zip-{name}",
        f"a {name} zip member",
        FileSet(300_000_000),
        [make_unzip_implementation(*variant, method) for variant in variants],
    )


@contextlib.contextmanager
def create_with_kerberos(directory, pki):
    directory.mkdir()
    realm = KerberosRealm(directory)
    settings = {
        "security": {"keytab": realm.create_keytab("ftp/localhost", directory / "keytab")},
        "nodes": None,
    }
    endpoint = Endpoint(directory, pki, settings, env=realm.environment | {"KRB5RCACHEDIR": directory})
    with endpoint.settings["security"]["gridmap"].open("a") as gridmap:
        gridmap.write(f'"alice@{REALM}" alice\n')
    with realm.run_kdc(), mock.patch.dict(os.environ, realm.obtain_ticket("alice")), endpoint:
        yield endpoint


def log_in_with_ticket(server, _pki):
    from tests.privsep.kerberos_client import KerberosFtpClient  # only this case needs gssapi

    ftp = KerberosFtpClient(server.port).authenticate_ticket()
    ftp.log_in_as("anonymous")
    return ftp


def make_login_implementation(name, role, log_in):
    @contextlib.contextmanager
    def prepare_run(environment, dataset):
        server = environment.get_server("kerberos", create_with_kerberos)

        def download_file(name):
            with log_in(server, environment.pki) as ftp:
                return ftp.download(f"RETR {directory.path(name)}")

        def verify(contents):
            if contents != [(dataset.directory / file_name).read_bytes() for file_name in dataset.names]:
                raise AssertionError(f"the files by {name} are wrong")

        with create_scratch_directory(server) as directory, dataset.move_temporarily(directory.root):
            yield BenchmarkRun(lambda: [*map(download_file, dataset.names)], verify, [server.pid])

    return Implementation(name, role, prepare_run)


CASES = [
    *make_feature_cases("accounts", "as the user's own account", create_per_user, create_per_user),
    *make_feature_cases("write-once", "write-once", create_gftpd, create_write_once),
    *make_feature_cases(
        "webhook", "events to a webhook", create_gftpd, create_with_webhook, extra_check=wait_for_events
    ),
    *make_feature_cases(
        "kafka", "events to Kafka", create_gftpd, create_with_kafka, extra_check=wait_for_events
    ),
    make_zip_case("stored", zipfile.ZIP_STORED),
    make_zip_case("deflated", zipfile.ZIP_DEFLATED),
    BenchmarkCase(
        "kerberos",
        "a Kerberos login for each",
        FileSet(4 * KIB, LOGIN_COUNT),
        [
            make_login_implementation("Kerberos", Role.SUBJECT, log_in_with_ticket),
            make_login_implementation("GSI", Role.PEER, RawFtpClient.login),
        ],
    ),
]
