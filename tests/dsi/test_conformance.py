"""The suite passes a correct plugin of each write order, and detects each injected fault."""

import errno
import gzip
import posixpath
import sys
import time
import uuid
import zlib

import pytest

from gftpd.dsi import (
    DSI,
    Delete,
    DiscardStage,
    Entry,
    Options,
    Order,
    Phase,
    RemoveDirectory,
    Sink,
    Source,
    Unavailable,
)
from gftpd.dsi.conformance import Conformance
from tests.support.processes import run_program

PART_BYTES = 1000

# Each fault, and the conformance test that must detect it.
FAULTS = {
    "ignores_offsets": "writes_may_arrive_in_any_order",
    "keeps_the_callers_buffer": "uploaded_file_reads_back",
    "publishes_early": "old_file_is_served_until_commit",
    "shows_a_new_file_early": "new_file_is_invisible_until_commit",
    "deletes_on_abort": "abort_leaves_only_old_file",
    "leaks_aborted_stages": "abort_of_resumed_upload_removes_staged_data",
    "always_replaces": "concurrent_no_replace_commits_have_one_winner",
    "drops_empty_files": "empty_file_commits_without_write",
    "ignores_the_final_size": "unsynced_bytes_beyond_final_size_are_not_published",
    "resumes_from_nothing": "another_node_resumes_upload_from_resume_token",
    "keeps_stages_on_one_node": "another_node_joins_upload_as_stripe",
    "shares_a_stage_per_name": "concurrent_uploads_to_one_path_do_not_mix",
    "discards_only_by_token": "discard_removes_staged_data_and_keeps_file",
    "reads_short": "source_returns_whole_file",
    "reads_from_the_start": "source_returns_requested_range",
    "mixes_versions": "download_returns_opened_version_or_fails",
    "versions_by_size": "changed_content_has_new_version",
    "keeps_stale_checksums": "checksum_is_invalidated_by_change",
    "drops_leading_zeros": "checksum_keeps_leading_zeros",
    "unescapes_names": "special_name_is_stored_exactly_or_rejected",
    "omits_dot_files": "special_name_is_stored_exactly_or_rejected",
    "treats_backslash_as_slash": "upload_to_special_name_does_not_overwrite_similar_path",
    "deletes_unlisted_files": "remove_directory_keeps_file_with_special_name",
    "versions_by_second": "immediate_same_size_overwrite_changes_content_checksum_and_version",
    "replaces_if_multipart": "multipart_no_replace_upload_keeps_file_created_before_commit",
    "stores_checksum_as_content": "storing_a_checksum_does_not_change_content",
    "decompresses_gzip": "gzip_file_is_read_as_stored",
    "gives_eio_for_enoent": "missing_path_raises_enoent",
    "holds_its_drive_after_an_abort": "aborted_downloads_release_their_resources",
}


class MemoryOptions(Options, frozen=True):
    """Holds the stored data too, so that a second instance shares it."""

    files: dict
    staged_uploads: dict
    order: Order = Order.ANY
    fault: str = ""


class SnapshotSource(Source):
    def __init__(self, options, path):
        self.options, self.path = options, path
        self.data, self.version, self.adler32 = options.files[path]
        self.size = len(self.data)

    def read(self, offset, length):
        fault = self.options.fault
        data = self.options.files[self.path][0] if fault == "mixes_versions" else self.data
        yield data[0 if fault == "reads_from_the_start" else offset :][: length - (fault == "reads_short")]

    def checksum(self, algorithm):
        return self.adler32 if algorithm == "adler32" else None


class MemorySink(Sink):
    def __init__(self, options, staged_uploads, path, upload):
        self.options, self.staged_uploads, self.path, self.fault = (
            options,
            staged_uploads,
            path,
            options.fault,
        )
        self.order = options.order
        self.token = path if self.fault == "shares_a_stage_per_name" else upload.stage
        if upload.token is None or self.fault == "resumes_from_nothing":
            staged_uploads.setdefault(self.token, []).clear()
        elif self.token not in staged_uploads:
            raise FileNotFoundError(path)
        self.writes = staged_uploads[self.token]
        self.next_offset = None if upload.token else 0
        if self.fault == "publishes_early" and path in options.files:
            options.files[path] = (b"", "", None)
        if self.fault == "shows_a_new_file_early":
            options.files.setdefault(path, (b"", "", None))

    def part(self, offset):
        return range(offset - offset % PART_BYTES, offset - offset % PART_BYTES + PART_BYTES)

    def write(self, offset, data):
        # Check that the suite itself follows the sink's write order.
        if self.order is Order.PARTS:
            assert offset % PART_BYTES == 0 and len(data) <= PART_BYTES
        if self.order is Order.SEQUENTIAL:
            assert self.next_offset in (None, offset)
        if self.fault == "ignores_offsets":
            offset = self.next_offset or 0
        self.next_offset = offset + len(data)
        self.writes.append((offset, data if self.fault == "keeps_the_callers_buffer" else bytes(data)))

    def commit(self, size, adler32, replace):
        data = bytearray(size)
        for offset, chunk in self.writes:
            data[offset : offset + len(chunk)] = chunk
        if self.fault != "ignores_the_final_size":
            del data[size:]
        if self.fault == "keeps_stale_checksums" and self.path in self.options.files:
            adler32 = adler32 or self.options.files[self.path][2]
        if self.fault == "drops_leading_zeros":
            adler32 = f"{zlib.adler32(data):x}"
        if self.fault == "stores_checksum_as_content" and adler32 and size >= 1 << 20:
            data = adler32.encode()
        if self.fault == "decompresses_gzip" and self.path.endswith(".gz"):
            data = gzip.decompress(data)
        faulty_versions = {"versions_by_size": size, "versions_by_second": int(time.time())}
        file = (bytes(data), str(faulty_versions.get(self.fault, uuid.uuid4())), adler32)
        path = self.path.replace("%20", " ") if self.fault == "unescapes_names" else self.path
        if self.fault == "treats_backslash_as_slash":
            path = path.replace("\\", "/")
        if self.fault == "replaces_if_multipart" and len(self.writes) > 1:
            replace = True
        if self.fault == "drops_empty_files" and not size:
            return
        if replace or self.fault == "always_replaces":
            self.options.files[path] = file
        elif self.options.files.setdefault(path, file) is not file:
            raise FileExistsError(path)
        self.staged_uploads.pop(self.token, None)

    def abort(self):
        if self.fault == "deletes_on_abort":
            self.options.files.pop(self.path, None)
        if self.fault != "leaks_aborted_stages":
            self.staged_uploads.pop(self.token, None)


class MemoryDSI(DSI):
    def __init__(self, options):
        super().__init__(options)
        self.staged_uploads = {} if options.fault == "keeps_stages_on_one_node" else options.staged_uploads
        self.active_transfers = set()

    def stat(self, path):
        if file := self.options.files.get(path):
            return Entry(posixpath.basename(path), size=len(file[0]), version=file[1])
        if path == "/" or self.list_child_paths(path):
            return Entry(posixpath.basename(path), is_dir=True)
        raise OSError(errno.EIO if self.options.fault == "gives_eio_for_enoent" else errno.ENOENT, path)

    def list_child_paths(self, path):
        prefix = path.rstrip("/") + "/"
        relative_paths = (
            name.removeprefix(prefix) for name in list(self.options.files) if name.startswith(prefix)
        )
        return {prefix + name.split("/")[0] for name in relative_paths}

    def listdir(self, path):
        self.stat(path)
        entries = [self.stat(child) for child in self.list_child_paths(path)]
        if self.options.fault in ("omits_dot_files", "deletes_unlisted_files"):
            entries = [entry for entry in entries if not entry.name.startswith(".")]
        return iter(entries)

    def send(self, path):
        if self.stat(path).is_dir:
            raise IsADirectoryError(path)
        return SnapshotSource(self.options, path)

    def recv(self, path, upload):
        return MemorySink(self.options, self.staged_uploads, path, upload)

    def command(self, command):
        match command:
            case Delete():
                self.send(command.path)
                del self.options.files[command.path]
            case DiscardStage():
                by_token = self.options.fault == "discards_only_by_token"
                self.staged_uploads.pop(command.token if by_token else command.stage, None)
            case RemoveDirectory() if self.options.fault == "deletes_unlisted_files":
                if list(self.listdir(command.path)):
                    raise OSError(errno.ENOTEMPTY, command.path)
                self.options.files.clear()
            case _:
                super().command(command)

    def trev(self, event):
        if event.phase is Phase.STARTED:
            if len(self.active_transfers) == 2:
                raise Unavailable("all drives are busy")
            self.active_transfers.add(event.transfer)
            return
        assert event.transfer in self.active_transfers
        leaks = event.phase is Phase.ABORTED and self.options.fault == "holds_its_drive_after_an_abort"
        if event.phase is not Phase.PROGRESS and not leaks:
            self.active_transfers.remove(event.transfer)


class TestCorrectPlugin(Conformance):
    @pytest.fixture(params=Order)
    def dsi(self, request):
        dsi = MemoryDSI(MemoryOptions({}, {}, request.param))
        yield dsi
        assert dsi.options.files == {}
        assert dsi.active_transfers == set()


class FaultyPluginSuite(Conformance):
    """Collected only by the pytest subprocess of `failed_test_lines`."""

    @pytest.fixture(params=FAULTS)
    def dsi(self, request):
        return MemoryDSI(MemoryOptions({}, {}, fault=request.param))


@pytest.fixture(scope="module")
def failed_test_lines():
    selection = " or ".join(f"({fault} and {test})" for fault, test in FAULTS.items())
    arguments = [
        __file__,
        "-o",
        "python_classes=FaultyPluginSuite",
        "-k",
        f"FaultyPluginSuite and ({selection})",
        "-rf",
        "--tb=no",
        "--noconftest",
    ]
    output = run_program(sys.executable, "-m", "pytest", *arguments, check=False).stdout
    return [line for line in output.splitlines() if line.startswith("FAILED")]


@pytest.mark.parametrize("fault", FAULTS)
def test_suite_detects_fault(fault, failed_test_lines):
    assert any(f"test_{FAULTS[fault]}[" in line and fault in line for line in failed_test_lines)
