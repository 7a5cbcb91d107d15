"""The exports as one identity sees them, and the operations that read them."""

import errno
import re
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import TypeVar

from msgspec.structs import replace

from gftpd.auth.namespace import ExportPath, Namespace, normalize_path
from gftpd.config.exports import Export
from gftpd.dsi import (
    DSI,
    STAGE_PREFIX,
    Direction,
    DiscardStage,
    Entry,
    EntryBatch,
    Failure,
    GetSpace,
    Identity,
    Offline,
    Source,
    Space,
    SymbolicLinkError,
    Unavailable,
    Unsupported,
)
from gftpd.ipc.errors import get_errno
from gftpd.runtime.job import Job
from gftpd.state.usage import UNKNOWN_FREE_BYTES, get_free_bytes
from gftpd.storage.audit import Requester
from gftpd.storage.backends import Backend, run_cleanup
from gftpd.storage.context import StorageContext
from gftpd.storage.export_operation import ExportOperation, ExportSession
from gftpd.storage.modules import ModuleSource
from gftpd.storage.upload_records import has_upload_record

T = TypeVar("T")

Authorize = Callable[[Namespace, Identity, str], ExportPath]
"""One of the methods of `Namespace` that check a grant."""

_WRITE_CHECKS = (Namespace.authorize_write, Namespace.authorize_delete)
MAX_LINKS = 40
_LINK_ATTEMPTS = range(MAX_LINKS)
STAGING_FILE_NAME = re.compile(re.escape(STAGE_PREFIX) + "[0-9a-f]{24}(~[0-9]+)?")


class OpenSource:
    """A context manager that yields an open file, and then closes it and its operation."""

    def __init__(self, operation: ExportOperation, source: Source) -> None:
        self._operation, self._source = operation, source

    def __enter__(self) -> Source:
        return self._source

    def __exit__(self, error_type: object, *_: object) -> None:
        run_cleanup(self._source.close)
        self._operation.close(error_type is None)


class StorageSession:
    """Every path is normalised, and every call checks the identity's grants."""

    def __init__(
        self, context: StorageContext, identity: Identity, protocol: str = "", client_host: str = ""
    ) -> None:
        self.context, self.identity = context, identity
        self.requester = Requester(identity, protocol, client_host)
        self.authorize_link: Callable[[str, str, bool], None] | None = None
        """Is given a path, the path that its symbolic links lead to, and whether the operation writes.

        It raises if a token's scope forbids the second path.
        """
        self.is_encrypted = True
        """False while file data would travel unencrypted."""
        self._dsi_sessions: dict[Backend, tuple[DSI, DSI]] = {}
        """The result of `DSI.init`, and its view that follows no links."""
        self._grants: dict[Authorize, tuple[Namespace, str, ExportSession]] = {}
        """The last success of each check: its namespace, the path prefix that it covers, and the export."""

    @property
    def namespace(self) -> Namespace:
        return self.context.backends.namespace

    def close(self) -> None:
        """End the plugin sessions. No operation may be running."""
        self._grants.clear()
        while self._dsi_sessions:
            backend, (session, _) = self._dsi_sessions.popitem()
            run_cleanup(session.destroy)
            backend.release()

    def begin_operation(
        self, path: str, authorize: Authorize, job: Job, first_step: Callable[[ExportOperation], T]
    ) -> tuple[ExportOperation, T]:
        """Authorize `path`, and return its operation and the result of `first_step`. The caller closes it.

        If the plugin finds a symbolic link, both are repeated for the link's target, so that the grants
        and rules that apply are those of the file's own export.
        """
        for _ in _LINK_ATTEMPTS:
            operation = self.open_operation(path, authorize, job)
            try:
                return operation, first_step(operation)
            except SymbolicLinkError as link:
                operation.close(is_success=False)
                path = self.follow_link(operation, link, authorize in _WRITE_CHECKS)
            except BaseException:
                operation.close(is_success=False)
                raise
        raise Failure(errno=errno.ELOOP)

    def find_last_grant(self, authorize: Authorize) -> tuple[str, ExportSession] | None:
        """Return the export that `authorize` last allowed, with the path prefix that selects it."""
        grant = self._grants.get(authorize)
        return grant[1:] if grant and grant[0] is self.context.backends.namespace else None

    def find_granted_export(self, path: str, authorize: Authorize) -> str:
        """Return the path of the export that holds `path`, or "" if `authorize` denies access."""
        grant = self.find_last_grant(authorize)
        if grant and path.startswith(grant[0]):
            return grant[1].export.path
        try:
            return authorize(self.namespace, self.identity, path).export.path
        except Failure:
            return ""

    def follow_link(self, operation: ExportOperation, link: SymbolicLinkError, is_write: bool) -> str:
        """Return the path in the namespace that `link` leads to, if the token's scope allows it."""
        target = normalize_path(operation.to_full_path(link.resolved_path))
        if self.authorize_link:
            self.authorize_link(operation.to_full_path(link.path), target, is_write)
        return target

    def create_operation(self, path: str, location: ExportPath, job: Job) -> ExportOperation:
        """Return an operation on `location`, which the caller has authorized and later closes."""
        return ExportOperation(
            self.context, self._get_export_session(location.export), path, location.path, job
        )

    def stat(self, path: str, job: Job) -> Entry:
        name, is_link = path.rpartition("/")[2], False

        def stat_and_detect_link(operation: ExportOperation) -> Entry:
            nonlocal is_link
            try:
                return operation.stat()
            except SymbolicLinkError as link:
                is_link |= link.is_link
                raise

        try:
            operation, entry = self.begin_operation(path, Namespace.authorize_stat, job, stat_and_detect_link)
        except OSError as error:
            if self._is_virtual_directory(path, error):
                return _describe_virtual_directory(name)
            raise
        operation.close()
        link = operation.full_path if is_link else entry.link and operation.to_full_path(entry.link)
        return replace(entry, name=name, link=link) if link or entry.name != name else entry

    def find_entry(self, path: str, job: Job) -> Entry | None:
        """Return the entry of `path`, or None if there is none."""
        try:
            return self.stat(path, job)
        except OSError as error:
            if get_errno(error) in (errno.ENOENT, errno.ENOTDIR):
                return None
            raise

    def get_space(self, path: str, job: Job) -> Space:
        """Return the used and free bytes of the export of `path`. The latter may be `UNKNOWN_FREE_BYTES`."""
        operation, storage_free_bytes = self.begin_operation(
            path, Namespace.authorize_stat, job, _find_free_bytes
        )
        operation.close()
        if (used_bytes := self.context.usage.find_used_bytes(operation.export)) is None:
            raise Unavailable("the export's usage is unknown until `gftpd scan` has run")
        free_bytes = get_free_bytes(operation.export, used_bytes, storage_free_bytes)
        return Space(used_bytes, UNKNOWN_FREE_BYTES if free_bytes is None else free_bytes)

    def listdir(self, path: str, job: Job) -> Generator[Entry, None, None]:
        for batch in self.list_batches(path, job, unused_fields=frozenset()):
            yield from batch

    def list_batches(
        self, path: str, job: Job, unused_fields: frozenset[str]
    ) -> Generator[EntryBatch, None, None]:
        """Yield the entries of `path` that the identity may see, with the exports that are mounted there."""
        mount_names = self.namespace.list_child_mount_names(self.identity, path)
        try:
            start_listing = partial(_start_listing, unused_fields)
            operation, batches = self.begin_operation(path, Namespace.authorize_read, job, start_listing)
            try:
                for batch in batches:
                    has_mount = mount_names and not mount_names.isdisjoint(batch.names)
                    if has_mount or any(batch.links) or STAGE_PREFIX in "".join(batch.names):
                        yield from EntryBatch.from_entries(
                            self._filter_entries(operation, batch, mount_names)
                        )
                    else:
                        yield batch
            finally:
                operation.close()
        except OSError as error:
            if not self._is_virtual_directory(path, error):
                raise
        yield from EntryBatch.from_entries(map(_describe_virtual_directory, sorted(mount_names)))

    def open_download(self, path: str, job: Job, module: tuple[str, str] | None = None) -> OpenSource:
        """Open the file `path`, or the output of the data processing `module` for it."""
        operation, source = self.begin_operation(path, Namespace.authorize_read, job, self._start_download)
        if module:
            try:
                source = ModuleSource(source, operation.export, *module)
            except BaseException:
                run_cleanup(source.close)
                operation.close(is_success=False)
                raise
        return OpenSource(operation, source)

    def open_for_checksum(self, path: str, job: Job, is_whole_file: bool = True) -> OpenSource:
        """Open the file `path`. Checksums of short ranges reveal the content, so they need a read grant."""
        authorize = Namespace.authorize_stat if is_whole_file else Namespace.authorize_read
        return OpenSource(*self.begin_operation(path, authorize, job, ExportOperation.open_source))

    def open_operation(self, path: str, authorize: Authorize, job: Job) -> ExportOperation:
        """Authorize `path`, and return an operation that the caller closes. The grant is kept for reuse."""
        grant = self._grants.get(authorize)
        if grant and grant[0] is self.context.backends.namespace and path.startswith(grant[1]):
            return ExportOperation(self.context, grant[2], path, path[len(grant[1]) - 1 :], job)
        namespace = self.namespace
        export, export_path = authorize(namespace, self.identity, path)
        export_session = self._get_export_session(export)
        if not namespace.has_exports_below(export.path):
            self._grants[authorize] = namespace, export.path.rstrip("/") + "/", export_session
        return ExportOperation(self.context, export_session, path, export_path, job)

    def _start_download(self, operation: ExportOperation) -> Source:
        operation.start_transfer(Direction.SEND, self.is_encrypted)
        source = operation.open_source()
        if source.is_offline:
            run_cleanup(source.close)
            raise Offline
        return source

    def _filter_entries(
        self, directory: ExportOperation, batch: EntryBatch, mount_names: set[str]
    ) -> Iterator[Entry]:
        """Omit staging files, entries that an export hides, and links whose targets may not be seen."""
        for entry in batch:
            if entry.name.startswith(STAGE_PREFIX):
                self._discard_if_expired(directory, entry)
            elif entry.name in mount_names:
                continue
            elif not entry.link:
                yield entry
            elif self._can_see_link_target(directory, entry):
                yield replace(entry, link=directory.to_full_path(entry.link))

    def _can_see_link_target(self, directory: ExportOperation, entry: Entry) -> bool:
        assert entry.link
        link = SymbolicLinkError(f"{directory.path.rstrip('/')}/{entry.name}", entry.link, True)
        try:
            self.namespace.authorize_stat(self.identity, self.follow_link(directory, link, False))
        except Failure:
            return False
        return True

    def _discard_if_expired(self, directory: ExportOperation, entry: Entry) -> None:
        """Remove a staging file that a crash left without a record. A `LockingDSI` spares a locked one."""
        is_expired = entry.mtime and time.time() - entry.mtime > self.context.staging.expire_after
        if is_expired and directory.export.write and STAGING_FILE_NAME.fullmatch(entry.name):
            with suppress(OSError):
                if directory.locking_dsi or not has_upload_record(directory, entry.name):
                    directory.dsi.command(
                        DiscardStage(f"{directory.path.rstrip('/')}/{entry.name}", entry.name)
                    )

    def _is_virtual_directory(self, path: str, error: OSError) -> bool:
        """Return True if `path`, for which no export has an entry, is a parent of a usable export."""
        is_missing = get_errno(error) in (errno.ENOENT, errno.EISDIR, errno.EACCES)
        return is_missing and bool(self.namespace.list_child_mount_names(self.identity, path))

    def _get_export_session(self, export: Export) -> ExportSession:
        backends = self.context.backends
        with backends.lock:
            backend = backends.by_path.get(export.path)
            if backend is None or backend.settings != (export.dsi, export.options):
                raise Unavailable("the export has just been changed or removed")
            if backend in self._dsi_sessions:
                return ExportSession(export, self._dsi_sessions[backend][1], backend.operations)
            backend.acquire()
        try:
            session = backend.dsi.init(self.identity)
            self._dsi_sessions[backend] = session, session.without_link_following()
        except BaseException:
            backend.release()
            raise
        return ExportSession(export, self._dsi_sessions[backend][1], backend.operations)


def _find_free_bytes(operation: ExportOperation) -> int | None:
    try:
        space = operation.dsi.command(GetSpace(operation.path))
    except Unsupported:
        return None
    return space.free if space else None


def _start_listing(unused_fields: frozenset[str], operation: ExportOperation) -> Iterator[EntryBatch]:
    """Fetch the first batch, so that a generator raises its errors now."""
    batches = iter(operation.dsi.list_batches(operation.path, unused_fields))
    return chain(list(islice(batches, 1)), batches)


def _describe_virtual_directory(name: str) -> Entry:
    return Entry(name, is_dir=True, mode=0o555)
