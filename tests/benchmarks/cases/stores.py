"""gftpd in front of remote stores, beside `rclone serve` on the same store and the store's own speed."""

import contextlib
import copy
import os
from functools import partial

from tests.benchmarks import client_commands
from tests.benchmarks.dataset import GIB, KIB, MIB, FileSet
from tests.benchmarks.definitions import BenchmarkCase, BenchmarkRun, Implementation, Role
from tests.benchmarks.environment import create_scratch_directory
from tests.benchmarks.gateways import get_gftpd_gateway, get_rclone_gateway
from tests.benchmarks.implementations import (
    create_local_directory,
    lists_all_files,
    make_query_run,
    run_client,
)
from tests.benchmarks.storage_backends import S3Backend, SftpBackend, WebDavBackend, map_in_parallel
from tests.support.ftp_client import RawFtpClient
from tests.support.globus import build_guc_command
from tests.support.mode_e_blocks import encode_block, encode_last_block

SMALL_FILES = FileSet(4 * KIB, 500)
CURL_BUILDERS = (
    client_commands.build_curl_copy,
    client_commands.build_parallel_curl_copy,
    client_commands.build_curl_list,
)


def get_store(environment, backend_class):
    return environment.get_server(
        f"{backend_class.dsi}-store", lambda *_: contextlib.nullcontext(backend_class(environment))
    )


def get_single_name(names):
    return names[0] if len(names) == 1 else ""


def get_gateway_directory(server, directory, root):
    """Return `directory` of the store as `server` exports it. `root` has files of the same names."""
    view = copy.copy(server)
    view.prefix, view.root = f"/{directory}", root
    return view


def needs_https(gateway, command):
    is_gfal = command is client_commands.build_gfal_copy
    return command in CURL_BUILDERS or (is_gfal and gateway is get_rclone_gateway)


# Each transfer method returns the function to time and the ids of the processes to measure.


def make_gateway_method(gateway, command):
    def prepare_gateway_transfer(environment, store, local, directory, dataset, upload):
        server = gateway(environment, store, https=needs_https(gateway, command))
        servers = local, get_gateway_directory(server, directory, dataset.directory)
        arguments = command(*(servers if upload else reversed(servers)), get_single_name(dataset.names))
        return partial(run_client, environment, arguments), [server.pid]

    return prepare_gateway_transfer


def build_guc_for_gftpd(source, destination, name):
    """Copy a single file in stream mode, the only mode that rclone supports."""
    return client_commands.make_guc_builder("" if name else "-r -fast -cc 8")(source, destination, name)


def build_guc_for_rclone(source, destination, name):
    """List the files with -f, so that rclone serves no listing."""
    if name:
        return client_commands.make_guc_builder("")(source, destination, name)
    pairs = (
        f"{source.url(file_name)} {destination.url(file_name)}"
        for file_name in sorted(os.listdir(source.root))
    )
    return build_guc_command("-cc", 8, "-f", client_commands.write_list_file(source, pairs))


def prepare_anonymous_transfer(environment, store, local, directory, dataset, upload):
    """Use gftpd by the same command and protocol as rclone, which has neither GSI nor MODE E."""
    server = get_gftpd_gateway(environment, store)
    view = get_gateway_directory(server, directory, dataset.directory)
    view.scheme = "ftp"
    arguments = build_guc_for_rclone(*((local, view) if upload else (view, local)), "")
    return partial(run_client, environment, arguments), [server.pid]


def prepare_direct_transfer(_lab, store, local, directory, dataset, upload):
    def transfer_file(name):
        local_path, store_path = local.root / name, f"{directory}/{name}"
        store.put(local_path, store_path) if upload else store.get(store_path, local_path)

    return partial(map_in_parallel, transfer_file, dataset.names, 8), []


def prepare_delayed_stream_upload(environment, store, local, directory, dataset, _upload):
    """Every other MiB of the first GiB arrives last, so each part there stays unfinished to the end."""
    server, (name,) = get_gftpd_gateway(environment, store), dataset.names
    path = local.root / name
    size = path.stat().st_size
    delayed_offsets = range(0, min(size, GIB), 2 * MIB)

    def send(connection, offsets, eod_count=None):
        with path.open("rb") as file:
            for offset in offsets:
                file.seek(offset)
                connection.sendall(encode_block(file.read(MIB), offset))
        connection.sendall(encode_last_block(eod_count))

    def run():
        with RawFtpClient.login(server, environment.pki) as ftp:
            ftp.expect("MODE E", 200)
            ftp.expect(f"ALLO {size}", 200)
            address = ftp.request_passive_address()
            slow, fast = ftp.connect(address), ftp.connect(address)
            ftp.send(f"STOR /{directory}/{name}")
            send(fast, (offset for offset in range(0, size, MIB) if offset not in delayed_offsets))
            send(slow, delayed_offsets, eod_count=2)
            assert (reply := ftp.read_final_reply()).code == 226, reply

    return run, [server.pid]


def make_store_implementation(name, role, method, backend_class, upload):
    @contextlib.contextmanager
    def prepare_run(environment, dataset):
        store, disk = (
            get_store(environment, backend_class),
            environment.get_server("stores-local", create_local_directory),
        )
        with (
            store.create_directory() as directory,
            create_scratch_directory(disk) as upload_directory,
            create_scratch_directory(disk) as download_directory,
        ):

            def verify(_):
                if upload:
                    prepare_direct_transfer(
                        environment, store, download_directory, directory, dataset, False
                    )[0]()
                dataset.verify_copy(download_directory.root)

            with dataset.move_temporarily(upload_directory.root):
                if not upload:
                    prepare_direct_transfer(environment, store, upload_directory, directory, dataset, True)[
                        0
                    ]()
                run, pids = method(
                    environment,
                    store,
                    upload_directory if upload else download_directory,
                    directory,
                    dataset,
                    upload,
                )
                yield BenchmarkRun(run, verify, pids)

    return Implementation(name, role, prepare_run)


def make_listing_implementation(name, role, gateway, command, backend_class):
    @contextlib.contextmanager
    def prepare_run(environment, dataset):
        store = get_store(environment, backend_class)
        with store.create_directory() as directory:
            map_in_parallel(
                lambda file_name: store.put(dataset.directory / file_name, f"{directory}/{file_name}"),
                dataset.names,
            )
            server = gateway(environment, store, https=needs_https(gateway, command))
            arguments = command(get_gateway_directory(server, directory, dataset.directory))
            yield make_query_run(
                environment, arguments, server, lambda output: lists_all_files(output, dataset)
            )

    return Implementation(name, role, prepare_run)


STORES = [
    ("s3", "MinIO", S3Backend),
    ("webdav", "Apache mod_dav", WebDavBackend),
    ("sftp", "OpenSSH", SftpBackend),
]
DIRECTIONS = [("put", "into"), ("get", "out of")]
COPY_BUILDERS = {
    "curl": client_commands.build_curl_copy,
    "gfal": client_commands.build_gfal_copy,
    "gftpd": client_commands.build_gftpd_copy,
    "fsspec": client_commands.build_fsspec_copy,
}
LIST_BUILDERS = {
    "guc": client_commands.build_guc_list,
    "curl": client_commands.build_curl_list,
    "gfal": client_commands.build_gfal_list,
    "gftpd": client_commands.build_gftpd_list,
    "fsspec": client_commands.build_fsspec_list,
}
# rclone's FTP has no MLST, so gfal copies by its WebDAV, and globus-url-copy replaces the other clients.
RCLONE_COPY_BUILDERS = {"curl": client_commands.build_curl_copy, "gfal": client_commands.build_gfal_copy}
RCLONE_LIST_BUILDERS = {"curl": client_commands.build_curl_list}

GFTPD = "gftpd", Role.SUBJECT, make_gateway_method(get_gftpd_gateway, build_guc_for_gftpd)
RCLONE = "rclone", Role.PEER, make_gateway_method(get_rclone_gateway, build_guc_for_rclone)
DIRECT = "direct", Role.PEER, prepare_direct_transfer
FTP_GATEWAYS = [("gftpd", Role.SUBJECT, prepare_anonymous_transfer), RCLONE]
HTTPS_GATEWAYS = [
    (name, role, make_gateway_method(gateway, client_commands.build_parallel_curl_copy))
    for name, role, gateway in [
        ("gftpd", Role.SUBJECT, get_gftpd_gateway),
        ("rclone", Role.PEER, get_rclone_gateway),
    ]
]
STORE = "the store", Role.BASELINE, prepare_direct_transfer


def make_case(name, title, workload, backend_class, upload, methods=(GFTPD, RCLONE, STORE), goal=None):
    return BenchmarkCase(
        name,
        title,
        workload,
        [make_store_implementation(*method, backend_class, upload) for method in methods],
        goal,
    )


CASES = [
    make_case("s3-put", "into MinIO", FileSet(GIB), S3Backend, upload=True, goal=2),
    make_case("s3-get", "out of MinIO", FileSet(GIB), S3Backend, upload=False, goal=2),
    make_case("webdav-put", "into Apache mod_dav", FileSet(GIB), WebDavBackend, upload=True, goal=2),
    make_case("webdav-get", "out of Apache mod_dav", FileSet(GIB), WebDavBackend, upload=False, goal=2),
    make_case(
        "sftp-put", "into OpenSSH", FileSet(256 * MIB), SftpBackend, upload=True, methods=[GFTPD, RCLONE]
    ),
    make_case(
        "sftp-get", "out of OpenSSH", FileSet(256 * MIB), SftpBackend, upload=False, methods=[GFTPD, RCLONE]
    ),
    *(
        make_case(
            f"{name}-small-{infix}{verb}",
            f"{protocol}, {method} {title}",
            SMALL_FILES,
            backend_class,
            verb == "put",
            gateways,
            goal=0.9,
        )
        for infix, protocol, gateways in [
            ("", "-cc 8, anonymous FTP", FTP_GATEWAYS),
            ("https-", "8 HTTPS connections", HTTPS_GATEWAYS),
        ]
        for name, title, backend_class in STORES
        for verb, method in DIRECTIONS
    ),
    *(
        make_case(
            f"{name}-{tool}-{size}{verb}",
            f"{method} {title} by {tool}",
            workload,
            backend_class,
            verb == "put",
            [
                ("gftpd", Role.SUBJECT, make_gateway_method(get_gftpd_gateway, command)),
                (
                    "rclone",
                    Role.PEER,
                    make_gateway_method(
                        get_rclone_gateway, RCLONE_COPY_BUILDERS.get(tool, build_guc_for_rclone)
                    ),
                ),
            ],
        )
        for name, title, backend_class in STORES
        for size, workload in [("", FileSet(170_000_001)), ("small-", FileSet(5001, 100))]
        for tool, command in COPY_BUILDERS.items()
        for verb, method in DIRECTIONS
    ),
    *(
        BenchmarkCase(
            f"{name}-{tool}-list",
            f"listed on {title} by {tool}",
            FileSet(0, 3000),
            [
                make_listing_implementation("gftpd", Role.SUBJECT, get_gftpd_gateway, command, backend_class),
                make_listing_implementation(
                    "rclone",
                    Role.PEER,
                    get_rclone_gateway,
                    RCLONE_LIST_BUILDERS.get(tool, client_commands.build_guc_list),
                    backend_class,
                ),
            ],
        )
        for name, title, backend_class in STORES
        for tool, command in LIST_BUILDERS.items()
    ),
    make_case(
        "s3-exposure",
        "-cc 8, into MinIO",
        FileSet(20_000_000, 200),
        S3Backend,
        upload=True,
        methods=[GFTPD, DIRECT],
        goal=0.8,
    ),
    make_case(
        "s3-memory",
        "into MinIO, a stream held back",
        FileSet(10 * GIB),
        S3Backend,
        upload=True,
        methods=[("gftpd", Role.SUBJECT, prepare_delayed_stream_upload)],
    ),
]
