"""The DSI class. It calls `PosixOperations`, and repeats a call that met a link, a lock or a lease."""

import copy
import errno
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, TypeVar

from msgspec.structs import replace as replace_fields

from dsi_plugins.posix.files import FileSource, PatchedFile, ScrubSource, StagedFile
from dsi_plugins.posix.locks import RetryDelay
from dsi_plugins.posix.operations import PosixOperations
from dsi_plugins.posix.path_resolution import MAX_LINK_COUNT, get_export_root
from dsi_plugins.posix.syscalls import make_os_error
from dsi_plugins.posix.write_limiter import WriteLimiter
from gftpd.dsi import (
    DSI,
    Capability,
    Command,
    Delete,
    Entry,
    EntryBatch,
    FileContent,
    Identity,
    LockingDSI,
    LockingSink,
    Options,
    Patch,
    Rename,
    SetTime,
    SmallUpload,
    Source,
    Space,
    StagingState,
    StoredFile,
    SymbolicLinkError,
    Upload,
    agent_for,
)

Result = TypeVar("Result")


class PosixOptions(Options, frozen=True):
    root: str
    mount_point: str | None = None

    def __post_init__(self) -> None:
        if not os.path.isabs(self.root):
            raise ValueError("root must be an absolute path")
        if self.mount_point is not None and not os.path.isabs(self.mount_point):
            raise ValueError("mount_point must be an absolute path")


class _PinnedStorage:
    """Shared by a plugin instance and its sessions, so that a pin also applies to earlier sessions."""

    storage_id: str | None = None


class Posix(LockingDSI):
    """Files in a local or mounted directory."""

    options_type = PosixOptions

    def __init__(self, options: PosixOptions) -> None:
        super().__init__(options)
        self._root = "/" + os.path.normpath(options.root).lstrip("/")
        self._mount_point = options.mount_point and os.path.normpath(options.mount_point)
        self._pinned = _PinnedStorage()
        self._write_limiter = WriteLimiter()
        self._identity: Identity | None = None
        self._follows_links = True
        self._agent: tuple[PosixOperations, str | None] | None = None
        """The session's operations, with the storage id that they were created for."""

    def init(self, identity: Identity) -> DSI:
        session = copy.copy(self)
        session._identity, session._agent = identity, None
        return session

    def without_link_following(self) -> DSI:
        view = copy.copy(self)
        view._follows_links = False
        return view

    def probe(self, writable: bool) -> Sequence[Capability]:
        return self._get_operations().probe_file_system(writable)

    def check_writable(self) -> None:
        self._get_operations().check_writable()

    def get_storage_id(self) -> str:
        return get_export_root(self._root, self._mount_point, None).get_storage_id()

    def pin_storage_id(self, storage_id: str) -> None:
        self._pinned.storage_id = storage_id

    def stat(self, path: str) -> Entry:
        operations = self._get_operations()
        return operations.stat_link_target(path) if self._follows_links else operations.stat_path(path)

    def listdir(self, path: str) -> Iterator[Entry]:
        for batch in self._read_batches(path, unused_fields=frozenset()):
            yield from batch

    def list_batches(self, path: str, unused_fields: frozenset[str]) -> Iterator[EntryBatch]:
        if type(self).listdir is not Posix.listdir:
            return super().list_batches(path, unused_fields)
        return self._read_batches(path, unused_fields)

    def send(self, path: str) -> Source:
        return self._call_with_retries(FileSource, path, self._get_operations())

    def read_small_files(
        self, paths: Sequence[str], max_bytes: int, byte_range: tuple[int, int] | None
    ) -> Sequence[FileContent]:
        if type(self).send is not Posix.send:
            return ()
        return self._get_operations().read_small_files(paths, max_bytes, byte_range)

    def store_small_files(
        self, uploads: Sequence[SmallUpload], replace: bool, check_cancelled: Callable[[], None]
    ) -> Sequence[StoredFile]:
        if type(self).recv is not Posix.recv:
            return ()
        return self._get_operations().store_small_files(uploads, replace, check_cancelled)

    def scan_directory(self, path: str) -> Iterator[tuple[str, int | None]]:
        if self._follows_links or type(self).listdir is not Posix.listdir:
            return super().scan_directory(path)
        return self._get_operations().scan_directory(path)

    def list_special_names(self, path: str) -> Sequence[str]:
        return self._call_with_retries(self._get_operations().list_special_names, path)

    def open_for_scrub(self, path: str) -> Source:
        if type(self).send is not Posix.send:
            return self.send(path)
        return self._call_with_retries(ScrubSource, path, self._get_operations())

    def recv(self, path: str, upload: Upload) -> LockingSink:
        return self._call_with_retries(StagedFile, path, self._get_operations(), upload, self._write_limiter)

    def patch(self, path: str, exclusive: bool) -> Patch:
        return self._call_with_retries(PatchedFile, path, self._get_operations(), exclusive)

    def get_staging_state(self, path: str, stage: str, token: str | None = None) -> StagingState:
        return self._call_with_retries(self._get_operations().get_staging_state, path, stage, token)

    def command(self, command: Command) -> Space | None:
        return self._call_with_retries(self._get_operations().run_command, command, None, None)

    def try_delete_file(self, path: str, stage: str) -> int | None:
        return (
            self._get_operations().try_delete_file(path, stage)
            if type(self).command is Posix.command
            else None
        )

    def run_conditional_command(
        self,
        command: Delete | Rename | SetTime,
        expected_version: str | None,
        expected_target_version: str | None,
    ) -> Space | None:
        run_command = self._get_operations().run_command
        return self._call_with_retries(run_command, command, expected_version, expected_target_version)

    def _get_operations(self) -> PosixOperations:
        agent, storage_id = self._agent, self._pinned.storage_id
        if agent is None or agent[1] != storage_id:
            settings = self._root, self._mount_point, storage_id
            if self._identity is None:
                agent = self._agent = PosixOperations(*settings), storage_id
            else:
                agent = self._agent = agent_for(self._identity, PosixOperations, *settings), storage_id
        return agent[0]

    def _read_batches(self, path: str, unused_fields: frozenset[str]) -> Iterator[EntryBatch]:
        def start_listing(directory: str) -> Iterator[EntryBatch]:
            batches = self._get_operations().list_directory(directory, unused_fields)
            return chain(list(islice(batches, 1)), batches)

        yield from (
            self._call_with_retries(start_listing, path) if self._follows_links else start_listing(path)
        )

    def _call_with_retries(
        self, function: Callable[..., Result], subject: str | Command, *arguments: Any
    ) -> Result:
        """Call `function(subject, *arguments)`, where `subject` is a path or a command."""
        delay, link_count = None, 0
        while True:
            try:
                return function(subject, *arguments)
            except BlockingIOError as error:
                delay = delay or RetryDelay()
                delay.wait(error)
            except SymbolicLinkError as error:
                if not self._follows_links:
                    raise
                link_count += 1
                if link_count > MAX_LINK_COUNT:
                    raise make_os_error(errno.ELOOP) from None
                subject = _replace_path(subject, error)


def _replace_path(subject: str | Command, error: SymbolicLinkError) -> str | Command:
    if isinstance(subject, str):
        return error.resolved_path
    if isinstance(subject, Rename) and subject.path != error.path:
        return replace_fields(subject, target=error.resolved_path)
    return replace_fields(subject, path=error.resolved_path)
