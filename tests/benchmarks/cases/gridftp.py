"""gftpd and the Globus server under the same GridFTP clients. Copies are third-party unless named."""

import os
import zlib

from tests.benchmarks.client_commands import (
    build_gfal_copy,
    build_gfal_list,
    build_guc_list,
    make_guc_builder,
)
from tests.benchmarks.dataset import GIB, KIB, FileSet
from tests.benchmarks.definitions import BenchmarkCase, Role
from tests.benchmarks.implementations import (
    CP,
    GRIDFTP_SERVERS,
    create_globus,
    create_local_directory,
    lists_all_files,
    make_copy_implementation,
    make_gridftp_implementations,
    make_query_implementation,
)
from tests.support.gfal import build_gfal_command

BULK, UNALIGNED, SMALL = FileSet(GIB), FileSet(370_000_001), FileSet(4 * KIB)
VERIFY = "-verify-checksum -checksum-alg"


def build_verified_gfal_copy(source, destination, name):
    return build_gfal_command("copy", "-K", "ADLER32", source.url(name), destination.url(name))


def make_bulk_case(name, title, options, goal=None, **servers):
    return BenchmarkCase(
        name, title, BULK, [*make_gridftp_implementations(make_guc_builder(options), **servers), CP], goal
    )


def make_tree_case(name, workload, options, goal):
    return BenchmarkCase(
        name, options, workload, make_gridftp_implementations(make_guc_builder(options)), goal
    )


def make_durable_case(name, workload, options, goal):
    """Follow Globus by `sync -f`, because only gftpd flushes each file. Run it with --dir on a disk."""
    build_copy = make_guc_builder(options)

    def build_copy_and_sync(source, destination, file_name):
        copy_command = build_copy(source, destination, file_name)
        return ["sh", "-c", '"$@" && sync -f "$0"', destination.root, *copy_command]

    implementations = [
        make_gridftp_implementations(build_copy)[0],
        *make_gridftp_implementations(build_copy_and_sync)[1:],
    ]
    return BenchmarkCase(name, f"{options}, Globus with sync -f", workload, implementations, goal)


def make_query_case(name, title, workload, command, verify, goal=None):
    return BenchmarkCase(
        name,
        title,
        workload,
        [make_query_implementation(*server, command, verify) for server in GRIDFTP_SERVERS],
        goal,
    )


def build_gfal_sum(directory):
    return build_gfal_command("sum", directory.url(os.listdir(directory.root)[0]), "ADLER32")


def has_correct_checksum(output, dataset):
    return int(output.split()[-1], 16) == zlib.adler32((dataset.directory / dataset.names[0]).read_bytes())


def build_gfal_remove(directory):
    """Return a command that removes hard links to the files, because later runs need the originals."""
    names = os.listdir(directory.root)
    (directory.root / "links").mkdir()
    for name in names:
        os.link(directory.root / name, directory.root / "links" / name)
    return build_gfal_command("rm", "-r", directory.url("links"))


def is_directory_removed(_output, dataset):
    return not (dataset.directory / "links").exists()


def make_noise_case(name, workload, options):
    implementations = [
        make_copy_implementation(
            "Globus", Role.SUBJECT, create_globus, create_globus, make_guc_builder(options)
        ),
        make_copy_implementation(
            "Globus again", Role.PEER, create_globus, create_globus, make_guc_builder(options)
        ),
    ]
    return BenchmarkCase(name, "noise: Globus against itself", workload, implementations)


CASES = [
    make_noise_case("noise-bulk", BULK, "-p 4"),
    make_noise_case("noise-files", FileSet(4 * KIB, 1000), "-r -fast -pp"),
    make_bulk_case("bulk-1", "1 stream", "-p 1", goal=2),
    make_bulk_case("bulk-4", "4 streams", "-p 4", goal=2),
    make_bulk_case("bulk-private-1", "1 stream, encrypted", "-p 1 -dcpriv", goal=2),
    make_bulk_case("bulk-private-4", "4 streams, encrypted", "-p 4 -dcpriv", goal=2),
    make_bulk_case("bulk-adler32", "4 streams, verified by Adler-32", f"-p 4 {VERIFY} ADLER32", goal=3),
    make_bulk_case("bulk-md5", "4 streams, verified by MD5", f"-p 4 {VERIFY} MD5", goal=1.2),
    make_bulk_case("bulk-get", "4 streams, download", "-p 4", destination=create_local_directory),
    make_bulk_case("bulk-put", "4 streams, upload", "-p 4", source=create_local_directory),
    BenchmarkCase(
        "small-guc",
        "with logins, globus-url-copy",
        SMALL,
        make_gridftp_implementations(make_guc_builder("")),
        goal=6,
    ),
    BenchmarkCase(
        "small-gfal",
        "with logins, gfal-copy -K",
        SMALL,
        make_gridftp_implementations(build_verified_gfal_copy),
        goal=3,
    ),
    make_tree_case("files-1000", FileSet(4 * KIB, 1000), "-r -fast", goal=1),
    make_tree_case("files-1000-pipelined", FileSet(4 * KIB, 1000), "-r -fast -pp", goal=2),
    make_tree_case("files-8000", FileSet(4 * KIB, 8000), "-r -fast -pp", goal=1.5),
    make_tree_case("files-20000", FileSet(4 * KIB, 20_000), "-r -fast -pp", goal=1.5),
    BenchmarkCase(
        "files-deep",
        "-r -fast -pp -cd, five directories deep",
        FileSet(30_000, 3000, depth=5),
        make_gridftp_implementations(make_guc_builder("-r -fast -pp -cd")),
    ),
    make_durable_case("files-8000-durable", FileSet(4 * KIB, 8000), "-r -fast -pp", goal=1),
    BenchmarkCase(
        "files-200-verified",
        "-cc 8, verified by Adler-32",
        FileSet(20_000_000, 200),
        make_gridftp_implementations(make_guc_builder(f"-r -fast -cc 8 {VERIFY} ADLER32")),
        goal=3,
    ),
    make_tree_case("files-medium", FileSet(700_001, 1500), "-r -fast -pp", goal=1.3),
    make_query_case("listing", "listed", FileSet(0, 50_000), build_guc_list, lists_all_files, 1.3),
    BenchmarkCase(
        "gfal-copy",
        "by gfal-copy -K",
        UNALIGNED,
        [*make_gridftp_implementations(build_verified_gfal_copy), CP],
    ),
    BenchmarkCase(
        "gfal-tree",
        "by gfal-copy --from-file",
        FileSet(5001, 10),
        make_gridftp_implementations(build_gfal_copy),
    ),
    make_query_case("gfal-sum", "by gfal-sum", UNALIGNED, build_gfal_sum, has_correct_checksum),
    make_query_case("gfal-ls", "by gfal-ls -l", FileSet(0, 7000), build_gfal_list, lists_all_files),
    make_query_case(
        "gfal-rm", "by gfal-rm -r", FileSet(100, 700), build_gfal_remove, is_directory_removed, goal=1
    ),
]
