"""gftpd's client beside globus-url-copy, each with its default flags, against the same gftpd."""

from tests.benchmarks.client_commands import (
    GET,
    PUT,
    THROUGH_FILES,
    THROUGH_MEMORY,
    build_gftpd_copy,
    build_guc_copy,
    make_fsspec_builder,
)
from tests.benchmarks.dataset import GIB, KIB, FileSet
from tests.benchmarks.definitions import BenchmarkCase, Role
from tests.benchmarks.implementations import create_gftpd, create_local_directory, make_copy_implementation

BULK, SMALL, TREE = FileSet(GIB), FileSet(4 * KIB), FileSet(4 * KIB, 1000)
UPLOAD, DOWNLOAD = (create_local_directory, create_gftpd), (create_gftpd, create_local_directory)


def make_case(name, title, workload, servers, goal, subject=("gftpd copy", build_gftpd_copy)):
    implementations = [
        make_copy_implementation(subject[0], Role.SUBJECT, *servers, subject[1]),
        make_copy_implementation("globus-url-copy", Role.PEER, *servers, build_guc_copy),
    ]
    return BenchmarkCase(name, title, workload, implementations, goal)


def make_fsspec_case(name, title, workload, servers, program):
    goal = 0.8 if workload is BULK and program in (GET, PUT) else None
    return make_case(
        f"client-fsspec{name}", title, workload, servers, goal, ("fsspec", make_fsspec_builder(program))
    )


CASES = [
    make_case("client-put", "upload, default flags", BULK, UPLOAD, 1),
    make_case("client-get", "download, default flags", BULK, DOWNLOAD, 1),
    make_case("client-third-party", "third party, default flags", BULK, (create_gftpd, create_gftpd), None),
    make_case("client-put-small", "upload, with its login", SMALL, UPLOAD, None),
    make_case("client-get-small", "download, with its login", SMALL, DOWNLOAD, None),
    make_case("client-put-tree", "upload, -r", TREE, UPLOAD, 2),
    make_case("client-get-tree", "download, -r", TREE, DOWNLOAD, 2),
    make_fsspec_case("", "read as a file object", BULK, DOWNLOAD, THROUGH_FILES),
    make_fsspec_case("-write", "written as a file object", BULK, UPLOAD, THROUGH_FILES),
    *(
        make_fsspec_case(f"-{method}{suffix}", f"by fsspec's {method}", workload, servers, program)
        for suffix, workload in (("", BULK), ("-tree", FileSet(4 * KIB, 200)))
        for method, servers, program in (
            ("cat", DOWNLOAD, THROUGH_MEMORY),
            ("pipe", UPLOAD, THROUGH_MEMORY),
            ("get", DOWNLOAD, GET),
            ("put", UPLOAD, PUT),
        )
    ),
]
