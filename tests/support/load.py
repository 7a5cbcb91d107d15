"""Concurrent sessions and transfers, and the resource usage of a server's processes."""

import contextlib
import os
from typing import NamedTuple

import psutil

from tests.support.ftp_client import RawFtpClient
from tests.support.mode_e_blocks import encode_block
from tests.support.mode_e_upload import ModeEUpload

CHUNK_BYTES = 128 << 10


class ResourceUsage(NamedTuple):
    descriptors: int
    threads: int
    memory: int  # the proportional set size

    @classmethod
    def from_endpoint(cls, endpoint):
        processes = [psutil.Process(pid) for pid in (endpoint.pid, *endpoint.node_pids())]
        usages = [
            (process.num_fds(), process.num_threads(), process.memory_full_info().pss)
            for process in processes
        ]
        return cls(*map(sum, zip(*usages, strict=True)))

    def is_within(self, earlier):
        return self.descriptors <= earlier.descriptors and self.threads <= earlier.threads


@contextlib.contextmanager
def open_sessions(endpoint, count):
    """Yield `count` logged-in clients, each with a session on a node."""
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(RawFtpClient.login(endpoint, endpoint.pki)) for _ in range(count)]
        for ftp in clients:
            ftp.expect(f"MLST {endpoint.path()}", 250)
        yield clients


def run_concurrent_transfers(endpoint, clients, size):
    """Upload with half of `clients` and download with the rest. All start first, then chunks alternate."""
    content = os.urandom(size)
    (endpoint.root / "source").write_bytes(content)
    uploads, downloads = [], []
    for index, ftp in enumerate(clients):
        if index % 2:
            uploads.append(ModeEUpload(ftp, f"STOR {endpoint.path(index)}", size))
        else:
            downloads.append((ftp, ftp.connect_passive().makefile("rb")))
            ftp.send(f"RETR {endpoint.path('source')}")
        assert (reply := ftp.read_reply()).code == 150, reply
    for offset in range(0, size, CHUNK_BYTES):
        chunk = content[offset : offset + CHUNK_BYTES]
        for upload in uploads:
            upload.data[0].sendall(encode_block(chunk, offset))
        for _, data in downloads:
            has_expected_content = data.read(len(chunk)) == chunk
            assert has_expected_content
    for ftp, data in downloads:
        with data:
            assert not data.read()
        assert (reply := ftp.read_final_reply()).code == 226, reply
    for upload in uploads:
        assert (reply := upload.finish_upload()).code == 226, reply
    for index in range(1, len(clients), 2):
        has_expected_content = (path := endpoint.root / str(index)).read_bytes() == content
        assert has_expected_content
        path.unlink()
