"""Client command lines that several benchmark cases use.

A copy command takes two `ServerDirectory` objects, and a file name or "" for the whole directory.
A list command takes one `ServerDirectory`.
"""

import os
import sys

from tests.support.curl import build_https_curl_command
from tests.support.endpoint import GFTPD
from tests.support.gfal import build_gfal_command
from tests.support.globus import build_guc_command
from tests.support.server_base import LocalDirectory

# These programs get two file systems, a directory in each, and the files' `names`.
_FSSPEC_SETUP = """
import os, shutil, sys, fsspec
source, destination, directory = sys.argv[1:]
names = os.listdir(directory)
(source_fs, source), (destination_fs, destination) = map(fsspec.url_to_fs, (source, destination))
"""
THROUGH_FILES = """
for name in names:
    target = f"{destination}/{name}"
    with source_fs.open(f"{source}/{name}") as reader, destination_fs.open(target, "wb") as writer:
        shutil.copyfileobj(reader, writer, 8 << 20)
"""
THROUGH_MEMORY = """
for name in names:
    destination_fs.pipe(f"{destination}/{name}", source_fs.cat(f"{source}/{name}"))
"""
GET = 'source_fs.get(f"{source}/", destination, recursive=True)'
PUT = 'destination_fs.put(f"{source}/", destination, recursive=True)'
_FSSPEC_LIST = "import sys, fsspec; files, path = fsspec.url_to_fs(sys.argv[1]); print(files.ls(path))"


def make_guc_builder(options):
    def build_command(source, destination, name):
        return build_guc_command(*options.split(), source.url(name), destination.url(name))

    return build_command


def build_guc_copy(*servers):
    return build_guc_command(*_build_arguments(*servers))


def build_gfal_copy(source, destination, name):
    """List multiple files with --from-file, because gfal2 cannot list rclone's directories."""
    if name:
        return build_gfal_command("copy", source.url(name), destination.url(name))
    urls = write_list_file(source, map(source.url, sorted(os.listdir(source.root))))
    return build_gfal_command("copy", "--from-file", urls, destination.url())


def write_list_file(sibling_directory, lines):
    path = sibling_directory.root.with_name("list")
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def build_gftpd_copy(*servers):
    return [GFTPD, "copy", *_build_arguments(*servers)]


def _build_arguments(source, destination, name):
    return [*([] if name else ["-r"]), source.url(name), destination.url(name)]


def make_fsspec_builder(program):
    def build_command(source, destination, _name):
        return [
            sys.executable,
            "-c",
            _FSSPEC_SETUP + program,
            source.url(),
            destination.url(),
            source.root,
        ]

    return build_command


def build_fsspec_copy(source, destination, name):
    return make_fsspec_builder(PUT if isinstance(source, LocalDirectory) else GET)(source, destination, name)


def build_curl_request(pki, *arguments):
    return build_https_curl_command(pki, "-f", *arguments)


def build_curl_copy(source, destination, name):
    """Copy multiple files on one connection, without `Expect: 100-continue` (20 ms per file on XRootD)."""
    pattern = name or f"[000000-{len(os.listdir(source.root)) - 1:06}].dat"
    if isinstance(source, LocalDirectory):
        options = [] if name else ["-H", "Expect:"]
        return build_curl_request(
            destination.pki, *options, "-T", source.root / pattern, destination.https_url(name)
        )
    return build_curl_request(
        source.pki, "-o", destination.root / (name or "#1.dat"), source.https_url() + pattern
    )


def make_curl_parallel_options(connection_count):
    return ["--parallel", "--parallel-immediate", "--parallel-max", connection_count, "--no-progress-meter"]


def build_parallel_curl_copy(source, destination, name):
    """Copy on 8 HTTP/1.1 connections. Without --cacert, curl parses the system's CAs for each of them."""
    pki = (destination if isinstance(source, LocalDirectory) else source).pki
    options = ["--http1.1", "--cacert", pki.ca_cert, *make_curl_parallel_options(8)]
    return [*build_curl_copy(source, destination, name), *options]


def build_guc_list(directory):
    return build_guc_command("-list", directory.url())


def build_gfal_list(directory):
    return build_gfal_command("ls", "-l", directory.url())


def build_gftpd_list(directory):
    return [GFTPD, "ls", "-l", directory.url()]


def build_fsspec_list(directory):
    return [sys.executable, "-c", _FSSPEC_LIST, directory.url()]


def build_curl_list(directory):
    return build_curl_request(directory.pki, "-X", "PROPFIND", "-H", "Depth: 1", directory.https_url())
