"""The open files of the plugin: an online file, a stub, and an upload."""

from collections.abc import Callable, Iterable

from dsi_plugins.hsm.buffer import DiskBuffer
from dsi_plugins.hsm.records import ArchiveRecord, to_stable_version
from gftpd.dsi import Bytes, ForwardingSink, ForwardingSource, LockingSink, Offline, Source


class BufferSource(ForwardingSource):
    def __init__(self, inner: Source, record: ArchiveRecord | None) -> None:
        super().__init__(inner)
        self.version = to_stable_version(inner.version)
        self._record = record if record and (record.is_offline or record.version == self.version) else None

    def checksum(self, algorithm: str) -> str | None:
        if self._record:
            return {"adler32": self._record.adler32, "sha256": self._record.sha256}.get(algorithm)
        return super().checksum(algorithm)


class StubSource(BufferSource):
    def __init__(self, inner: Source, record: ArchiveRecord) -> None:
        super().__init__(inner, record)
        self.is_offline = True

    def read(self, offset: int, length: int) -> Iterable[Bytes]:
        raise Offline


class BufferSink(ForwardingSink, LockingSink):
    """Queues the published file for archiving, and the tape copy of the file that it replaces for removal."""

    inner: LockingSink

    def __init__(self, inner: LockingSink, buffer: DiskBuffer, path: str) -> None:
        super().__init__(inner)
        self._buffer, self._path = buffer, path
        self.base_version = inner.base_version and to_stable_version(inner.base_version)

    def commit(self, size: int, adler32: str | None, replace: bool) -> None:
        LockingSink.commit(self, size, adler32, replace)

    def publish(
        self,
        size: int,
        adler32: str | None,
        replace: bool,
        expected_version: str | None,
        check_cancelled: Callable[[], None],
    ) -> str:
        with self._buffer.track_file(self._path):
            posix_version = self._buffer.find_posix_version(self._path, expected_version)
            version = self.inner.publish(size, adler32, replace, posix_version, check_cancelled)
        self.replaced_size = self.inner.replaced_size
        self._buffer.queue_if_unarchived(self._path)
        return to_stable_version(version)
