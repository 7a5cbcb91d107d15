"""Time the least Python client that copies and verifies 1 GiB, beside gftpd and globus-url-copy.

It logs in anonymously, and has no staging file, restart record or error handling. A download asks for the
checksum on a second connection, and receives, checksums and writes on two threads. An upload checksums each
block and sends it by sendfile. Two variants also import pyOpenSSL, which a GSI login needs, and fsspec.
Run `python -m tests.benchmarks.bounds.verified_copy download`, or `upload`.
"""

import argparse
import sys
from pathlib import Path

from tests.benchmarks import markdown_report
from tests.benchmarks.cases.client import BULK, make_case
from tests.benchmarks.client_commands import build_fsspec_copy
from tests.benchmarks.definitions import Role
from tests.benchmarks.environment import BenchmarkEnvironment
from tests.benchmarks.implementations import create_local_directory, make_copy_implementation
from tests.benchmarks.measure import measure_case
from tests.support.endpoint import Endpoint
from tests.support.server_base import LocalDirectory

COMMON_DEFINITIONS = r"""
import os, socket, struct, sys, threading
from zlib_ng import zlib_ng
port, remote_path, local_path = sys.argv[1:]
BLOCK_BYTES = 1 << 20
checksums = {}

def log_in(commands):
    control = socket.create_connection(("127.0.0.1", int(port)))
    control.sendall(f"USER anonymous\r\nPASS -\r\nTYPE I\r\n{commands}\r\n".encode())
    return control, control.makefile()

def read_reply(replies, code):
    return next(line for line in replies if line.startswith((code, "4", "5")))[4:].strip()

def open_data_connections(replies, count):
    address = "127.0.0.1", int(read_reply(replies, "229").split("|")[3])
    return [socket.create_connection(address) for _ in range(count)]

def run_threads(function, connections):
    threads = [threading.Thread(target=function, args=[connection]) for connection in connections]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

def verify_checksum(replies):
    low, high = 1, 0
    for _, (value, length) in sorted(checksums.items()):
        low, high = low + (value & 0xFFFF) - 1, high + (value >> 16) + length * (low - 1)
    assert f"{high % 65521:04x}{low % 65521:04x}" == read_reply(replies, "213")
"""
MINIMAL_DOWNLOAD = r"""
def receive_blocks(data):
    buffer = memoryview(bytearray(BLOCK_BYTES))
    while True:
        with receive_lock:
            block = buffer[: data.recv_into(buffer, 0, socket.MSG_WAITALL)]
            offset = next(offsets)
        if not block:
            return
        checksums[offset] = zlib_ng.adler32(block), len(block)
        with write_lock:
            os.pwrite(descriptor, block, offset)

_, checksum_replies = log_in(f"CKSM ADLER32 0 -1 {remote_path}")
control, replies = log_in("EPSV")
[data] = open_data_connections(replies, 1)
data.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, BLOCK_BYTES)
control.sendall(f"RETR {remote_path}\r\n".encode())
descriptor, offsets = os.open(local_path, os.O_WRONLY | os.O_CREAT), iter(range(0, sys.maxsize, BLOCK_BYTES))
receive_lock, write_lock = threading.Lock(), threading.Lock()
run_threads(receive_blocks, [data, data])
os.fsync(descriptor)
verify_checksum(checksum_replies)
"""
MINIMAL_UPLOAD = r"""
HEADER, END_OF_FILE, END_OF_DATA = struct.Struct(">BQQ"), 64, 8

def send_blocks(data):
    data.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    data.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 64 << 10)
    buffer = memoryview(bytearray(BLOCK_BYTES))
    for offset in offsets:
        length = os.preadv(descriptor, [buffer], offset)
        checksums[offset] = zlib_ng.adler32(buffer[:length]), length
        data.sendall(HEADER.pack(0, length, offset), socket.MSG_MORE)
        assert os.sendfile(data.fileno(), descriptor, offset, length) == length
    data.sendall(HEADER.pack(END_OF_DATA | (END_OF_FILE if data is connections[0] else 0), 0, STREAM_COUNT))

descriptor, size = os.open(local_path, os.O_RDONLY), os.path.getsize(local_path)
offsets = iter(range(0, size, BLOCK_BYTES))
control, replies = log_in(f"MODE E\r\nEPSV\r\nALLO {size}\r\nSTOR {remote_path}")
connections = open_data_connections(replies, STREAM_COUNT)
run_threads(send_blocks, connections)
read_reply(replies, "226")
control.sendall(f"CKSM ADLER32 0 -1 {remote_path}\r\n".encode())
verify_checksum(replies)
"""


def create_anonymous_gftpd(directory, pki):
    users = ["*", "anonymous"]
    export = {"path": "/", "read": users, "write": users, "options": {"root": str(directory / "root")}}
    return Endpoint(directory, pki, {"nodes": None, "export": [export]})


DIRECTIONS = {
    "download": ((create_anonymous_gftpd, create_local_directory), MINIMAL_DOWNLOAD),
    "upload": ((create_local_directory, create_anonymous_gftpd), MINIMAL_UPLOAD),
}


def make_minimal_implementation(label, servers, program):
    def build_command(source, destination, name):
        local, remote = (source, destination) if isinstance(source, LocalDirectory) else (destination, source)
        return [sys.executable, "-c", program, remote.port, remote.path(name), local.root / name]

    return make_copy_implementation(label, Role.BASELINE, *servers, build_command)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("direction", choices=DIRECTIONS)
    parser.add_argument("-n", "--rounds", type=int, default=3, help="runs of each program (default: 3)")
    parser.add_argument(
        "-p", "--streams", type=int, default=1, help="streams of a minimal upload (default: 1)"
    )
    arguments = parser.parse_args()
    servers, transfer = DIRECTIONS[arguments.direction]
    program = f"\nSTREAM_COUNT = {arguments.streams}{COMMON_DEFINITIONS}{transfer}"
    case = make_case("bound", arguments.direction, BULK, servers, 1)
    case.implementations.extend(
        [
            make_copy_implementation("fsspec", Role.BASELINE, *servers, build_fsspec_copy),
            make_minimal_implementation("minimal", servers, program),
            make_minimal_implementation("with pyOpenSSL", servers, "import OpenSSL.SSL" + program),
            make_minimal_implementation("with fsspec too", servers, "import OpenSSL.SSL, fsspec" + program),
        ]
    )
    with BenchmarkEnvironment(Path("/dev/shm")) as environment:
        result = measure_case(case, environment, arguments.rounds, scale=1)
    print(markdown_report.format_header(), markdown_report.format_case(result), sep="\n")


if __name__ == "__main__":
    main()
