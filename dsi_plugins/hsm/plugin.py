"""The DSI class. It forwards to the `posix` plugin, and adds the tape state of each file."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Self, TypeVar

from msgspec.structs import replace as replace_fields

from dsi_plugins.hsm import records
from dsi_plugins.hsm.buffer import DiskBuffer
from dsi_plugins.hsm.files import BufferSink, BufferSource, StubSource
from dsi_plugins.hsm.job_queue import Job
from dsi_plugins.hsm.leader import Leader
from dsi_plugins.hsm.options import HsmOptions
from dsi_plugins.hsm.records import to_stable_version
from dsi_plugins.hsm.state_directory import STATE_DIRECTORY_NAME
from dsi_plugins.posix import versions
from gftpd.dsi import (
    Capability,
    Command,
    Delete,
    Entry,
    Failure,
    ForwardingDSI,
    Identity,
    Locality,
    LockingDSI,
    LockingSink,
    Patch,
    Rename,
    SetGroup,
    SetMode,
    SetTime,
    Source,
    Space,
    StagingState,
    Truncate,
    Unsupported,
    Upload,
    create_dsi,
    get_cancellation,
    map_paths,
)

Result = TypeVar("Result")

_IN_PLACE_MESSAGE = "a file on tape-backed storage cannot be changed in place"
_OWNER_READ_WRITE = 0o600
_RELEASE_TIMEOUT_SECONDS = 1.0
_RELEASE_RETRY_SECONDS = 0.02


class Hsm(ForwardingDSI[HsmOptions], LockingDSI[HsmOptions]):
    """A disk buffer in front of a site's archive, recall and remove commands."""

    inner: LockingDSI
    _follows_links = True

    def __init__(self, options: HsmOptions) -> None:
        super().__init__(
            options, create_dsi("posix", {"root": options.root, "mount_point": options.mount_point})
        )
        self._buffer = DiskBuffer(options)
        self._leader = Leader(self._buffer)

    def init(self, identity: Identity) -> Self:
        """Serve every client as the node's account, which must be able to evict and recall all files."""
        return self

    def without_link_following(self) -> Self:
        view = super().without_link_following()
        view._follows_links = False
        return view

    def start_background_tasks(self) -> None:
        self._leader.start_threads()

    def close(self) -> None:
        self._leader.stop_threads()
        super().close()

    def pin_storage_id(self, storage_id: str) -> None:
        self._buffer.state.storage_id = storage_id
        super().pin_storage_id(storage_id)

    def probe(self, writable: bool) -> Sequence[Capability]:
        options = self.options
        if not versions.has_extended_attributes(options.root):
            raise Unsupported("the file system of root has no user extended attributes, which hsm requires")
        for name in ("archive_command", "recall_command", "remove_command"):
            if not os.access(program := getattr(options, name)[0], os.X_OK):
                raise Failure(f"{name}: {program} is not an executable file")
        return super().probe(writable)

    def stat(self, path: str) -> Entry:
        return _with_stable_version(self.inner.stat(path))

    def listdir(self, path: str) -> Iterator[Entry]:
        entries = self.inner.listdir(path)
        return (_with_stable_version(entry) for entry in entries if entry.name != STATE_DIRECTORY_NAME)

    def scan_directory(self, path: str) -> Iterator[tuple[str, int | None]]:
        return (item for item in self.inner.scan_directory(path) if item[0] != STATE_DIRECTORY_NAME)

    def send(self, path: str) -> Source:
        return _wrap_source(self.inner.send(path))

    def open_for_scrub(self, path: str) -> Source:
        return _wrap_source(self.inner.open_for_scrub(path))

    def recv(self, path: str, upload: Upload) -> LockingSink:
        sink = BufferSink(self.inner.recv(path, upload), self._buffer, path)
        if upload.archive_metadata is not None:
            try:
                self._store_metadata(path, sink.stage, upload.archive_metadata)
            except BaseException:
                sink.abort()
                raise
        return sink

    def patch(self, path: str, exclusive: bool) -> Patch:
        raise Unsupported(_IN_PLACE_MESSAGE)

    def get_staging_state(self, path: str, stage: str, token: str | None = None) -> StagingState:
        return self.inner.get_staging_state(path, stage, token)

    def command(self, command: Command) -> Space | None:
        match command:
            case Truncate():
                raise Unsupported(_IN_PLACE_MESSAGE)
            case Delete() | Rename() | SetTime():
                return self.run_conditional_command(command, None, None)
            case SetMode(path, mode):
                # Without these bits, the node could not write the file's extended attributes.
                with self._buffer.track_file(path):
                    self.inner.command(SetMode(path, mode | _OWNER_READ_WRITE))
            case SetGroup(path):
                with self._buffer.track_file(path):
                    self.inner.command(command)
            case _:
                return self.inner.command(command)
        return None

    def run_conditional_command(
        self,
        command: Delete | Rename | SetTime,
        expected_version: str | None,
        expected_target_version: str | None,
    ) -> Space | None:
        buffer, path = self._buffer, command.path
        target = command.target if isinstance(command, Rename) else path
        with buffer.track_file(path), nullcontext() if target == path else buffer.track_file(target):
            space_change = self.inner.run_conditional_command(
                command,
                buffer.find_posix_version(path, expected_version),
                buffer.find_posix_version(target, expected_target_version),
            )
        if not isinstance(command, Delete):
            buffer.queue_if_unarchived(target)
        return space_change

    def get_localities(self, paths: Sequence[str]) -> Sequence[Locality | OSError]:
        return self._map_files(self._get_locality, paths)

    def recall_files(self, paths: Sequence[str], pin_seconds: float) -> Sequence[bool | OSError]:
        return self._map_files(partial(self._recall_file, pin_seconds=pin_seconds), paths)

    def release_files(self, paths: Sequence[str]) -> Sequence[OSError | None]:
        deadline = time.monotonic() + _RELEASE_TIMEOUT_SECONDS
        return self._map_files(partial(self._release_file, deadline=deadline), paths)

    def cancel_recalls(self, paths: Sequence[str]) -> Sequence[OSError | None]:
        return self._map_files(self._cancel_recall, paths)

    def _map_files(self, function: Callable[[str], Result], paths: Sequence[str]) -> list[Result | OSError]:
        cancellation = get_cancellation()

        def run_for_path(path: str) -> Result:
            cancellation.raise_if_cancelled()
            return function(self._buffer.resolve_links(path) if self._follows_links else path)

        return map_paths(run_for_path, paths)

    def _get_locality(self, path: str) -> Locality:
        locality = self._buffer.get_file_state(path).locality
        if locality is Locality.DISK:
            self._buffer.request_archive(path)
        return locality

    def _recall_file(self, path: str, pin_seconds: float) -> bool:
        buffer = self._buffer
        record = buffer.get_file_state(path).record
        if not (record and record.is_offline):
            with buffer.lock_file(path) as file:
                record = file.record
                if not (record and record.is_offline):
                    records.extend_pin(file.fd, pin_seconds)
                    return True
        if buffer.recall_queue.has_job(record.id):
            return False
        if failure := buffer.failed_recalls.read_job(record.id):
            buffer.failed_recalls.remove_job(record.id)  # the next call starts a new attempt
            raise Failure(failure.error, failure.errno)
        buffer.recall_queue.add_job(Job(record.id, os.fsencode(path), pin_seconds))
        return False

    def _release_file(self, path: str, deadline: float) -> None:
        """Unpin and evict `path`. Wait until `deadline` for an operation that has linked the file."""
        while True:
            with self._buffer.lock_file(path) as file:
                records.remove_pin(file.fd)
                if file.locality is not Locality.DISK_AND_TAPE or self._buffer.evict_file(file):
                    return
            if time.monotonic() > deadline or get_cancellation().wait(_RELEASE_RETRY_SECONDS):
                return

    def _cancel_recall(self, path: str) -> None:
        if record := self._buffer.get_file_state(path).record:
            self._buffer.recall_queue.remove_job(record.id)
            self._buffer.failed_recalls.remove_job(record.id)

    def _store_metadata(self, path: str, stage: str, metadata: str) -> None:
        if self._follows_links:
            with suppress(FileNotFoundError):
                path = self._buffer.resolve_links(path)
        staging_path = self._buffer.resolve_links(f"{path.rpartition('/')[0]}/{stage}")
        fd, _ = self._buffer.state.root.open_file(staging_path, os.O_RDONLY)
        try:
            os.setxattr(fd, records.METADATA_ATTRIBUTE, metadata.encode())
        finally:
            os.close(fd)


def _wrap_source(source: Source) -> Source:
    try:
        assert source.fileno is not None
        record = records.read_record(source.fileno)
    except BaseException:
        source.close()
        raise
    return StubSource(source, record) if record and record.is_offline else BufferSource(source, record)


def _with_stable_version(entry: Entry) -> Entry:
    return entry if entry.is_dir else replace_fields(entry, version=to_stable_version(entry.version))
