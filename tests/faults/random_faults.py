"""Inject faults at random offsets of uploads, copies and runs of small files, and check the guarantees.

A seed fixes every file, every fault and the byte at which it is injected. The server's progress at that
time depends on the scheduler.
"""

import contextlib
import os
import random
import shutil
import time
import zlib
from collections import Counter
from functools import partial

import psutil

from tests.faults.blocking_dsi import PLUGIN_ENV
from tests.faults.crashes import kill_and_wait, kill_endpoint, kill_front_end, wait_for_nodes
from tests.faults.small_file_attempt import SmallFileAttempt, download_files
from tests.faults.small_tmpfs import SmallTmpfs
from tests.faults.transfer_attempt import TransferAttempt, TransferShape
from tests.support.admin import get_status
from tests.support.batch_dsi import BatchLog
from tests.support.endpoint import Endpoint
from tests.support.ftp_client import RawFtpClient
from tests.support.mode_e_upload import count_range_bytes, merge_ranges
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS, wait_until

# The relative frequencies. Faults that require a restart are rarer.
FAULT_WEIGHTS = {
    "client killed": 24,
    "data connections cut": 20,
    "control connection cut": 10,
    "disk filled": 20,
    "node killed": 14,
    "source's node killed": 4,
    "front end killed": 4,
    "endpoint killed": 4,
}
NAMES = [f"file-{number}" for number in range(6)]
MAX_FILE_SIZE = 3 << 20
SETTINGS = {"gridftp": {"marker_interval": 0.05}, "staging": {"marker_bytes": 128 << 10}}
SMALL_FILE_ROUND_SHARE = 0.3
SMALL_FILE_COUNT = 60
SMALL_FILE_STREAM_COUNTS = [1, None, 1, 3]
"""Used in turn. None selects HTTPS."""


class RandomFaultRunner(contextlib.ExitStack):
    """Two endpoints. The destination's files and its state share a small disk."""

    def __init__(self, directory, pki):
        super().__init__()
        self.counts = Counter()
        self._directory, self._pki = directory, pki
        self._published = {}
        self._batch_log = BatchLog(directory / "batches")

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._disk = stack.enter_context(SmallTmpfs(self._directory / "disk", 48 << 20))
            settings = SETTINGS | {"state_dir": self._disk.mount_point / "state", "https": {}, "admin": {}}
            self.destination = Endpoint(
                self._directory / "destination", self._pki, settings, root=self._disk.root, env=PLUGIN_ENV
            )
            export = self.destination.make_export(**self._batch_log.get_export_settings(self._disk.root))
            self.destination.update_config({"export": [export]})
            stack.enter_context(self.destination)
            stack.callback(lambda: self.counts.update(self._batch_log.count_files()))
            self.source = stack.enter_context(Endpoint(self._directory / "source", self._pki))
            self.push(stack.pop_all())
        return self

    def run_round(self, seed, number, fault=None, has_small_files=None):
        """Inject one fault. `fault` and `has_small_files` are random unless they are given."""
        generator = random.Random(f"{seed}/{number}")
        fault = fault or generator.choices(list(FAULT_WEIGHTS), FAULT_WEIGHTS.values())[0]
        if has_small_files is None:
            has_small_files = fault != "source's node killed" and generator.random() < SMALL_FILE_ROUND_SHARE
        if has_small_files:
            stream_count = SMALL_FILE_STREAM_COUNTS[number % len(SMALL_FILE_STREAM_COUNTS)]
            description = f"small files, {f'{stream_count} streams' if stream_count else 'HTTPS'}"
            run_transfers = partial(self._run_small_file_round, f"small-{number}", stream_count)
        else:
            shape, name = _choose_shape(generator, fault), generator.choice(NAMES)
            content = generator.randbytes(generator.randrange(1, MAX_FILE_SIZE))
            description = f"{shape}, {name}, {len(content)} bytes"
            run_transfers = partial(self._run_single_file_round, shape, name, content)
        try:
            run_transfers(generator, fault)
        except BaseException as error:
            error.add_note(f"seed {seed}, round {number}: {fault}, {description}")
            error.add_note(self.destination.read_log()[-2000:])
            raise

    def _run_small_file_round(self, directory_name, stream_count, generator, fault):
        """Upload new and existing files in batches. Send those again that were not acknowledged."""
        server, directory = self.destination, self._disk.root / directory_name
        paths = [f"/{directory_name}/{index}" for index in range(SMALL_FILE_COUNT)]
        contents = {path: generator.randbytes(int(generator.random() ** 4 * 60_000)) for path in paths}
        old_contents = {path: path.encode() for path in generator.sample(paths, len(paths) // 3)}
        directory.mkdir()
        for path, old_content in old_contents.items():
            (self._disk.root / path[1:]).write_bytes(old_content)
        self.counts.update([fault, "pipelines of small files" if stream_count else "runs of small PUTs"])
        if not stream_count:
            wait_for_nodes(server)  # the HTTPS port is closed while no node runs
        server.reset_log()
        with SmallFileAttempt(
            server, contents, stream_count, generator.randrange(1, len(paths) // 2)
        ) as first:
            first.is_fault_due.wait()
            time.sleep(generator.random() ** 2 * 0.002)
            self._inject_fault(fault, first, generator)
            first.wait_for_replies()
        self._disk.free_space()
        wait_until(lambda: not get_status(server)["transfers"], "the first attempt to end")
        remaining = {
            path: content for path, content in contents.items() if path not in first.acknowledged_paths
        }
        self.counts["small files interrupted" if remaining else "acknowledged despite the fault"] += 1
        for path, content in contents.items():
            local_path = self._disk.root / path[1:]
            actual = local_path.read_bytes() if local_path.exists() else None
            is_right = actual == content or (path in remaining and actual == old_contents.get(path))
            assert is_right, (
                f"{path} holds {actual and len(actual)} bytes, neither its old nor its new content"
            )
        if remaining:
            with SmallFileAttempt(server, remaining, stream_count) as second:
                second.wait_for_replies()
            assert second.acknowledged_paths == list(remaining)
        is_identical = download_files(server, paths, stream_count) == list(contents.values())
        assert is_identical, "the downloaded files differ from the uploaded ones"
        wait_until(lambda: len(os.listdir(directory)) == len(paths), "staging files to be removed", 20)
        shutil.rmtree(directory)

    def _run_single_file_round(self, shape, name, content, generator, fault):
        if name in self._published and generator.random() < 0.3:
            with self._open_session() as ftp:
                ftp.expect(f"DELE /{name}", 250)
            del self._published[name]
        if shape.third_party:
            (self.source.root / "f").unlink(missing_ok=True)
            (self.source.root / "f").write_bytes(content)
        self.counts.update([fault, "copies" if shape.third_party else "uploads"])
        self.counts["overwrites"] += name in self._published

        def start_attempt(**options):
            return TransferAttempt(self.source, self.destination, name, content, shape, **options)

        # One fault in five races the commit.
        fault_offset = len(content) if generator.random() < 0.2 else generator.randrange(len(content))
        self.destination.reset_log()
        with start_attempt(pause_offset=fault_offset) as first:
            first.relay.paused.wait()
            if fault_offset == len(content):
                first.relay.release()
                time.sleep(generator.random() ** 2 * 0.004)
            else:
                time.sleep(generator.random() * 0.02)  # lets the server process some of the data
                if generator.random() < 0.3:
                    first.relay.release()
            self._inject_fault(fault, first, generator)
            first.relay.release()
            # A stream that was cut before its first block is waited for, so the client must time out.
            first.wait_for_reply(
                1 if fault in ("data connections cut", "source's node killed") else DEFAULT_TIMEOUT_SECONDS
            )
        self._disk.free_space()
        if not (first.reply or first.acknowledged_ranges or fault in ("front end killed", "endpoint killed")):
            # Otherwise the next attempt could run concurrently with the first.
            self.destination.wait_for_record("transfer", verb="STOR")
        acknowledged = bool(first.reply and first.reply.code == 226)
        self._verify_files(name, content, must_be_new=acknowledged)
        if acknowledged:
            self.counts["acknowledged despite the fault"] += 1
        else:
            self._resume_transfer(start_attempt, merge_ranges(first.acknowledged_ranges), len(content))
            self._verify_files(name, content, must_be_new=True)
        wait_until(
            lambda: sorted(os.listdir(self._disk.root)) == sorted(self._published),
            "staging files to be removed",
            20,
        )

    def _inject_fault(self, fault, attempt, generator):
        match fault:
            case "client killed":
                attempt.disconnect_control()
                attempt.disconnect_data()
            case "data connections cut":
                attempt.disconnect_data()
            case "control connection cut":
                attempt.disconnect_control()
            case "disk filled":
                self._disk.fill_space()
            case "node killed":
                kill_and_wait(*_find_transferring_nodes(self.destination)[generator.randrange(-1, 1) :][:1])
            case "source's node killed":
                kill_and_wait(*_find_transferring_nodes(self.source)[:1])
            case "front end killed":
                kill_front_end(self.destination)
            case "endpoint killed":
                kill_endpoint(self.destination)

    def _resume_transfer(self, start_attempt, restart_ranges, size):
        with start_attempt(restart_ranges=restart_ranges) as second:
            second.wait_for_reply()
        assert second.reply and second.reply.code == 226, f"resuming from {restart_ranges} got {second.reply}"
        allowed = size - count_range_bytes(restart_ranges)
        assert second.relay.byte_count <= allowed * 1.001 + 2000, (
            f"{second.relay.byte_count} bytes for {allowed}"
        )
        self.counts["resumed from a marker" if restart_ranges else "sent again, having had no marker"] += 1

    def _verify_files(self, name, content, must_be_new):
        """Assert that `name` has the old or the new content, and that no other name has changed."""
        for file_name in NAMES:
            path = self._disk.root / file_name
            actual = path.read_bytes() if path.exists() else None
            if file_name == name and (must_be_new or actual == content):
                self._published[name] = content
            is_right = actual == self._published.get(file_name)
            assert is_right, f"{file_name} holds {actual and len(actual)} bytes that were never one file"
        with self._open_session() as ftp:
            listed = {line.rpartition("/")[2] for line in ftp.download("NLST /").decode().split()}
            assert listed - {name} == self._published.keys() - {name}
            if must_be_new:
                assert int(ftp.expect(f"CKSM ADLER32 0 -1 /{name}", 213).text, 16) == zlib.adler32(content)

    def _open_session(self):
        return RawFtpClient.login(self.destination, self._pki)


def _choose_shape(generator, fault):
    third_party = fault == "source's node killed" or generator.random() < 0.35
    mode = generator.choice(["S", "E", "E", "striped"])
    # Without a size, only a client that dies along with its stream can be told from one that has finished.
    needs_size = mode == "S" and (third_party or fault == "data connections cut")
    return TransferShape(
        third_party,
        mode,
        1 if mode == "S" else generator.randint(1, 3),
        needs_size or generator.random() < 0.7,
    )


def _find_transferring_nodes(endpoint):
    """Return the process ids of the nodes that have TCP connections, or else of all nodes."""
    nodes = endpoint.node_pids()
    return [pid for pid in nodes if psutil.Process(pid).net_connections("tcp")] or nodes
