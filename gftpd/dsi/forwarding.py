"""Base classes for a plugin that wraps another. Every method that a subclass omits goes to `inner`."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, Self

from gftpd.dsi.commands import Command, Delete, Rename, SetTime
from gftpd.dsi.data_types import (
    Capability,
    Entry,
    FileContent,
    Identity,
    SiteCommand,
    Space,
    TransferEvent,
    Upload,
)
from gftpd.dsi.entry_batch import EntryBatch
from gftpd.dsi.interface import DSI, Bytes, OptionsType, Patch, Sink, Source
from gftpd.dsi.locking import LockingDSI, LockingSink, StagingState
from gftpd.dsi.registry import DSIConfig
from gftpd.dsi.tape import Locality


class ForwardingSource(Source):
    """A `Source` with the same bytes as `inner`.

    `fileno` is not forwarded if the subclass overrides `read`, because sendfile would bypass that method.
    """

    def __init__(self, inner: Source) -> None:
        self.inner = inner
        self.size, self.version, self.mtime = inner.size, inner.version, inner.mtime
        self.piece_size, self.read_ahead = inner.piece_size, inner.read_ahead
        self.stable_time, self.is_offline = inner.stable_time, inner.is_offline
        self.has_weak_version = inner.has_weak_version
        if type(self).read is ForwardingSource.read:
            self.fileno = inner.fileno

    def read(self, offset: int, length: int) -> Iterable[Bytes]:
        return self.inner.read(offset, length)

    def verify(self) -> None:
        self.inner.verify()

    def checksum(self, algorithm: str) -> str | None:
        return self.inner.checksum(algorithm)

    def remember(self, algorithm: str, value: str) -> None:
        self.inner.remember(algorithm, value)

    def close(self) -> None:
        self.inner.close()


class ForwardingSink(Sink):
    """A `Sink` that writes to `inner`. It is a `LockingSink` if `inner` is, and `publish` calls `commit`."""

    _publish_inner: Callable[[int, str | None, bool], None] | None = None
    """Replaces `inner.commit` during `publish`."""

    def __init__(self, inner: Sink) -> None:
        self.inner, self.order = inner, inner.order
        if isinstance(inner, LockingSink):
            self.stage, self.base_version = inner.stage, inner.base_version
            self.has_replaced_staging_file = inner.has_replaced_staging_file
            self.__class__ = _add_base(type(self), _LockingSinkMethods)

    @property
    def token(self) -> str | None:  # type: ignore[override]
        return self.inner.token

    def write(self, offset: int, data: Bytes) -> None:
        self.inner.write(offset, data)

    def part(self, offset: int) -> range:
        return self.inner.part(offset)

    def sync(self) -> None:
        self.inner.sync()

    def commit(self, size: int, adler32: str | None, replace: bool) -> None:
        (self._publish_inner or self.inner.commit)(size, adler32, replace)
        self.replaced_size, self.published_version = self.inner.replaced_size, self.inner.published_version

    def abort(self) -> None:
        self.inner.abort()

    def suspend(self) -> None:
        self.inner.suspend()


class _LockingSinkMethods(ForwardingSink, LockingSink):
    inner: LockingSink

    def publish(
        self,
        size: int,
        adler32: str | None,
        replace: bool,
        expected_version: str | None,
        check_cancelled: Callable[[], None],
    ) -> str:
        version = ""

        def publish_inner(size: int, adler32: str | None, replace: bool) -> None:
            nonlocal version
            version = self.inner.publish(size, adler32, replace, expected_version, check_cancelled)

        self._publish_inner = publish_inner
        try:
            self.commit(size, adler32, replace)
        finally:
            self._publish_inner = None
        return version


class ForwardingDSI(DSI[OptionsType]):
    """A DSI that forwards every call to `inner`. It is a `LockingDSI` if `inner` is.

    A session is a shallow copy whose `inner` is the inner DSI's session, so all sessions share the
    objects that `__init__` creates.
    """

    def __init__(self, options: OptionsType, inner: DSI) -> None:
        super().__init__(options)
        self._set_inner(inner)

    @classmethod
    def is_process_local(cls, options: OptionsType) -> bool:
        return any(config.is_process_local() for config in _find_dsi_configs(options))

    @classmethod
    def get_site_commands(cls, options: OptionsType) -> Sequence[SiteCommand]:
        return [command for config in _find_dsi_configs(options) for command in config.get_site_commands()]

    def init(self, identity: Identity) -> Self:
        return self._copy_with_inner(self.inner.init(identity))

    def without_link_following(self) -> Self:
        return self._copy_with_inner(self.inner.without_link_following())

    def destroy(self) -> None:
        self.inner.destroy()

    def close(self) -> None:
        self.inner.close()

    def start_background_tasks(self) -> None:
        self.inner.start_background_tasks()

    def set_remote_writers(self, has_remote_writers: bool) -> None:
        self.inner.set_remote_writers(has_remote_writers)

    def probe(self, writable: bool) -> Sequence[Capability]:
        return self.inner.probe(writable)

    def check_writable(self) -> None:
        self.inner.check_writable()

    def get_storage_id(self) -> str | None:
        return self.inner.get_storage_id()

    def pin_storage_id(self, storage_id: str) -> None:
        self.inner.pin_storage_id(storage_id)

    def stat(self, path: str) -> Entry:
        return self.inner.stat(path)

    def listdir(self, path: str) -> Iterator[Entry]:
        return self.inner.listdir(path)

    def send(self, path: str) -> Source:
        return self.inner.send(path)

    def read_small_files(
        self, paths: Sequence[str], max_bytes: int, byte_range: tuple[int, int] | None
    ) -> Sequence[FileContent]:
        is_forwarded = type(self).send is ForwardingDSI.send
        return self.inner.read_small_files(paths, max_bytes, byte_range) if is_forwarded else ()

    def list_batches(self, path: str, unused_fields: frozenset[str]) -> Iterator[EntryBatch]:
        if type(self).listdir is ForwardingDSI.listdir:
            return self.inner.list_batches(path, unused_fields)
        return super().list_batches(path, unused_fields)

    def scan_directory(self, path: str) -> Iterator[tuple[str, int | None]]:
        is_forwarded = type(self).listdir is ForwardingDSI.listdir
        return self.inner.scan_directory(path) if is_forwarded else super().scan_directory(path)

    def list_special_names(self, path: str) -> Sequence[str]:
        return self.inner.list_special_names(path)

    def open_for_scrub(self, path: str) -> Source:
        return self.inner.open_for_scrub(path) if type(self).send is ForwardingDSI.send else self.send(path)

    def recv(self, path: str, upload: Upload) -> Sink:
        return self.inner.recv(path, upload)

    def patch(self, path: str, exclusive: bool) -> Patch:
        return self.inner.patch(path, exclusive)

    def command(self, command: Command) -> Space | None:
        return self.inner.command(command)

    def run_site_command(self, name: str, path: str, arguments: Sequence[str]) -> str:
        return self.inner.run_site_command(name, path, arguments)

    def get_localities(self, paths: Sequence[str]) -> Sequence[Locality | OSError]:
        return self.inner.get_localities(paths)

    def recall_files(self, paths: Sequence[str], pin_seconds: float) -> Sequence[bool | OSError]:
        return self.inner.recall_files(paths, pin_seconds)

    def release_files(self, paths: Sequence[str]) -> Sequence[OSError | None]:
        return self.inner.release_files(paths)

    def cancel_recalls(self, paths: Sequence[str]) -> Sequence[OSError | None]:
        return self.inner.cancel_recalls(paths)

    def trev(self, event: TransferEvent) -> None:
        self.inner.trev(event)

    def _copy_with_inner(self, inner: DSI) -> Self:
        view = copy.copy(self)
        view._set_inner(inner)
        return view

    def _set_inner(self, inner: DSI) -> None:
        self.inner = inner
        self.needs_read_lock = type(self).needs_read_lock or inner.needs_read_lock
        self.reports_space_changes = inner.reports_space_changes
        declared_class = vars(type(self)).get("_declared_class", type(self))
        is_locking = isinstance(inner, LockingDSI)
        self.__class__ = _add_base(declared_class, _LockingDSIMethods) if is_locking else declared_class


class _LockingDSIMethods(ForwardingDSI[Any], LockingDSI):  # type: ignore[misc]  # `recv` returns inner's sink
    inner: LockingDSI

    def get_staging_state(self, path: str, stage: str, token: str | None = None) -> StagingState:
        return self.inner.get_staging_state(path, stage, token)

    def run_conditional_command(
        self,
        command: Delete | Rename | SetTime,
        expected_version: str | None,
        expected_target_version: str | None,
    ) -> Space | None:
        """Call `command`, so that a subclass's override of it also applies to conditional requests."""
        inner = _ConditionalView(self.inner, type(command), expected_version, expected_target_version)
        return self._copy_with_inner(inner).command(command)


class _ConditionalView(ForwardingDSI[Any]):
    """Adds the conditions to the first command of `command_type`."""

    inner: LockingDSI

    def __init__(self, inner: LockingDSI, command_type: type, *expected_versions: str | None) -> None:
        super().__init__(None, inner)
        self._command_type: type | None = command_type
        self._expected_versions = expected_versions

    def command(self, command: Command) -> Space | None:
        if type(command) is not self._command_type or not isinstance(command, Delete | Rename | SetTime):
            return self.inner.command(command)
        self._command_type = None
        return self.inner.run_conditional_command(command, *self._expected_versions)


@cache
def _add_base(declared_class: type, base: type) -> Any:
    """Return a subclass of both. The core detects an optional interface by class, at no cost per call."""
    if issubclass(declared_class, base):
        return declared_class
    bases = (base,) if issubclass(base, declared_class) else (declared_class, base)
    namespace = {"__module__": declared_class.__module__, "_declared_class": declared_class}
    return type(declared_class.__name__, bases, namespace)


def _find_dsi_configs(options: Any) -> list[DSIConfig]:
    values = (getattr(options, name) for name in options.__struct_fields__)
    return [value for value in values if isinstance(value, DSIConfig)]
