"""Time a minimal sender and receiver of one large file beside gftpd, Globus and `cp`.

The two processes read the file, send it on four connections, and checksum and write it. They have no
login, control channel, block headers, checkpoints or error handling, so their time is that of OpenSSL,
the checksum and the kernel. Run `python -m tests.benchmarks.bounds.bulk_copy [--plain]`.
"""

import argparse
import contextlib
import multiprocessing
import os
import socket
import threading
from pathlib import Path

from zlib_ng import zlib_ng

from gftpd.auth.x509.credentials import Credential
from gftpd.auth.x509.trust_store import TrustStore
from gftpd.net.tls_connection import TlsConnection
from tests.benchmarks.client_commands import make_guc_builder
from tests.benchmarks.dataset import GIB, KIB, MIB, FileSet
from tests.benchmarks.definitions import BenchmarkCase, BenchmarkRun, Implementation, Role
from tests.benchmarks.environment import BenchmarkEnvironment, create_scratch_directory
from tests.benchmarks.implementations import CP, make_gridftp_implementations
from tests.benchmarks.measure import measure_case
from tests.support.server_base import LocalDirectory

STREAM_COUNT = 4
READ_BYTES, WRITE_BYTES, UNSENT_BYTES = 256 * KIB, MIB, 128 * KIB


def send_range(sock, tls_context, fd, offset, end):
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
    if tls_context:
        tls = TlsConnection(tls_context, sock)
        tls.set_connect_state()
        tls.do_handshake()
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, True)
    while offset < end:
        if tls_context:
            offset += tls.write_records(os.pread(fd, min(READ_BYTES, end - offset), offset))
        else:
            offset += os.sendfile(sock.fileno(), fd, offset, end - offset)
    sock.shutdown(socket.SHUT_WR)


def receive_range(sock, tls_context, fd, offset, end):
    if tls_context:
        tls = TlsConnection(tls_context, sock)
        tls.set_accept_state()
        tls.do_handshake()
    buffer = memoryview(bytearray(WRITE_BYTES))
    while block := buffer[: end - offset]:
        count = tls.read_records_into(block) if tls_context else sock.recv_into(block, 0, socket.MSG_WAITALL)
        assert count == len(block), f"the stream ended at offset {offset + count}, before {end}"
        zlib_ng.adler32(block)
        offset += os.pwrite(fd, block, offset)


def run_streams(transfer_range, sockets, tls_context, path, size):
    """Call `transfer_range` on one thread for each of `sockets`, each with an equal part of the file."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT)
    for index, sock in enumerate(sockets):
        start, end = size * index // len(sockets), size * (index + 1) // len(sockets)
        threading.Thread(target=transfer_range, args=(sock, tls_context, fd, start, end)).start()


def copy_file(source_path, destination_path, tls_context):
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:
        senders, receivers, size = [], [], source_path.stat().st_size
        for _ in range(STREAM_COUNT):
            senders.append(stack.enter_context(socket.create_connection(listener.getsockname())))
            receivers.append(stack.enter_context(listener.accept()[0]))
        processes = [
            multiprocessing.get_context("fork").Process(target=run_streams, args=arguments)
            for arguments in (
                (send_range, senders, tls_context, source_path, size),
                (receive_range, receivers, tls_context, destination_path, size),
            )
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()


def make_minimal_implementation(is_encrypted):
    @contextlib.contextmanager
    def prepare_run(environment, dataset):
        pki, name, tls_context = environment.pki, dataset.names[0], None
        if is_encrypted:
            credential = Credential.from_pem(pki.proxy().read_bytes())
            tls_context = TrustStore(str(pki.ca_dir)).get_context(credential, any_purpose=True)
        with create_scratch_directory(LocalDirectory(environment.directory / "minimal")) as destination:
            yield BenchmarkRun(
                run=lambda: copy_file(dataset.directory / name, destination.root / name, tls_context),
                verify=lambda _: dataset.verify_copy(destination.root),
            )

    return Implementation("minimal", Role.BASELINE, prepare_run)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plain", action="store_true", help="do not encrypt the data")
    parser.add_argument("--size", type=float, default=3, help="the file's size in GiB (default: 3)")
    parser.add_argument("-n", "--rounds", type=int, default=3, help="runs of each program (default: 3)")
    options = parser.parse_args()
    guc_options = f"-p {STREAM_COUNT}" + ("" if options.plain else " -dcpriv")
    gftpd, globus, *_ = make_gridftp_implementations(make_guc_builder(guc_options))
    implementations = [gftpd, make_minimal_implementation(not options.plain), globus]
    case = BenchmarkCase("bound", guc_options, FileSet(GIB), implementations + [CP] * options.plain)
    with BenchmarkEnvironment(Path("/dev/shm")) as environment:
        result = measure_case(case, environment, options.rounds, options.size)
    peer_seconds = result.get_fastest(Role.PEER).best.seconds
    for entry in result.entries:
        seconds = entry.best.seconds
        print(f"{entry.implementation:8} {seconds:6.2f} s, ratio {peer_seconds / seconds:.2f}")


if __name__ == "__main__":
    main()
