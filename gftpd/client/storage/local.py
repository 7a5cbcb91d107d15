"""Local files, accessed through the POSIX plugin for its staging, atomic commit and confinement."""

import os
import secrets
import shutil
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from dsi_plugins.posix.plugin import Posix, PosixOptions
from dsi_plugins.posix.versions import format_version
from gftpd.client.errors import ErrorWithHint, make_changed_error, make_special_file_error
from gftpd.client.file_task import FileRange, FileTask
from gftpd.client.storage.base import CopyStorage, DirectoryListing
from gftpd.client.storage.open_writers import has_other_writer
from gftpd.client.storage.sources import MemorySource, compute_buffer_checksum
from gftpd.dsi import Bytes, Changed, DiscardStage, Entry, MakeDirectory, SetTime, Sink, Source, Upload
from gftpd.runtime.job import Job

_WRITER_IDLE_SECONDS = 30
"""A file that is open for writing counts as complete once it has been unchanged for this long."""


class LocalStorage(CopyStorage):
    protocol = "local"
    stat_thread_count = 1

    def __init__(self, root: str = "/") -> None:
        """Confine the access of a copy, also through symbolic links, to the real path `root`."""
        self._root = root.rstrip("/")
        self._dsi = Posix(PosixOptions(root))

    def stat(self, path: str, job: Job) -> Entry:
        if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
            raise make_special_file_error()
        return self._dsi.stat(self._to_dsi_path(path))

    def listdir(self, path: str, job: Job) -> DirectoryListing:
        entries = {entry.name: entry for entry in self._dsi.listdir(self._to_dsi_path(path))}
        errors = {}
        for name in sorted(set(os.listdir(path)) - entries.keys()):
            if error := self._explain_omission(os.path.join(path, name)):
                errors[name] = error
        return DirectoryListing(list(entries.values()), errors)

    def _explain_omission(self, path: str) -> OSError | None:
        """Return why the plugin did not list the link `path`, or None if it is not a link to data."""
        if not os.path.islink(path):
            return None
        try:
            mode = os.stat(path).st_mode
            if stat.S_ISREG(mode) or stat.S_ISDIR(mode):
                self._dsi.stat(self._to_dsi_path(path))
        except OSError as error:
            return ErrorWithHint(
                f"the link cannot be followed: {error.strerror}; fix or remove it", error.errno
            )
        return None

    def make_directory(self, path: str, job: Job) -> None:
        self._dsi.command(MakeDirectory(self._to_dsi_path(path)))

    def remove_directory(self, path: str, job: Job) -> None:
        os.rmdir(path)

    def remove_file(self, path: str, job: Job) -> None:
        os.unlink(path)

    def remove_tree(self, path: str, job: Job) -> None:
        try:
            os.unlink(path)
        except IsADirectoryError:
            shutil.rmtree(path)

    def rename(self, path: str, target: str, job: Job) -> None:
        os.rename(path, target)

    def can_set_times(self, job: Job) -> bool:
        return True

    def set_times(self, tasks: Sequence[FileTask], job: Job) -> None:
        for task in tasks:
            self._dsi.command(SetTime(self._to_dsi_path(task.destination.path), task.entry.mtime))

    def get_temporary_path(self, task: FileTask, job: Job) -> str:
        """Return the staging path, which is next to the link's target if the destination is a link."""
        return os.path.join(os.path.dirname(os.path.realpath(task.destination.path)), task.staging_name)

    def _publish_file(self, task: FileTask, job: Job) -> None:
        with self.open_sink(task, reopen=True) as sink:
            sink.commit(task.size, None, replace=True)

    def discard(self, tasks: Sequence[FileTask], job: Job) -> None:
        for task in tasks:
            path = self._to_dsi_path(task.destination.path)
            self._dsi.command(DiscardStage(path, task.staging_name, task.resume_token))

    def load_contents(self, tasks: Sequence[FileTask], algorithm: str | None, job: Job) -> None:
        """Read each file with few system calls. The general method finds the cause if that fails."""
        for task in tasks:
            job.raise_if_failed()
            task.content = _read_unchanged_file(task.source.path, task.entry)
            if task.content is None:
                super().load_contents([task], algorithm, job)
            elif algorithm:
                task.source_checksums[algorithm] = compute_buffer_checksum(task.content, algorithm)

    @contextmanager
    def open_source(self, file_range: FileRange) -> Iterator[Source]:
        with closing(self._dsi.send(self._to_dsi_path(file_range.path))) as source:
            assert source.fileno is not None and source.mtime is not None
            if file_range.version is not None:  # the source of a copy
                if _is_being_written(source.fileno, source.mtime):
                    raise Changed("another process is still writing the file")
                if file_range.version != source.version:
                    raise make_changed_error()
            if not source.size and os.pread(source.fileno, 1, 0):
                source.verify()
                raise ErrorWithHint("the file has contents but no size, as in /proc; copy it with cp first")
            yield source

    @contextmanager
    def open_sink(self, task: FileTask, reopen: bool) -> Iterator[Sink]:
        """Create or reopen the staging file of `task`, and store its name and resume token in `task`."""
        # A resume record of an earlier release has no resume token. The plugin accepts the name as one.
        resume_token = (task.resume_token or task.staging_name) if reopen else None
        path = self._to_dsi_path(task.destination.path)
        sink = self._dsi.recv(path, Upload(task.staging_name, task.size, resume_token))
        try:
            task.staging_name, task.resume_token = sink.stage, sink.token
            yield sink
        finally:
            sink.suspend()

    def _to_dsi_path(self, path: str) -> str:
        return path.removeprefix(self._root).rstrip("/") or "/"


def _is_being_written(descriptor: int, mtime: float) -> bool:
    return abs(time.time() - mtime) < _WRITER_IDLE_SECONDS and bool(has_other_writer(descriptor))


def _read_unchanged_file(path: str, entry: Entry) -> bytes | None:
    """Return the content of `path`, or None unless it is certainly the complete file of `entry`."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            content = os.read(descriptor, entry.size + 1)
            is_unchanged = (
                len(content) == entry.size and format_version(os.fstat(descriptor)) == entry.version
            )
            if is_unchanged and not _is_being_written(descriptor, entry.mtime):
                return content
        finally:
            os.close(descriptor)
    return None


class MemoryStorage(LocalStorage):
    """A buffer in this process as the source of a copy."""

    def __init__(self, data: Bytes) -> None:
        super().__init__()
        self._source = MemorySource(data)
        # A random version prevents a later run from resuming this upload with other data.
        self.entry = Entry("", size=self._source.size, version=secrets.token_hex())

    def stat(self, path: str, job: Job) -> Entry:
        return self.entry

    load_contents = CopyStorage.load_contents

    @contextmanager
    def open_source(self, file_range: FileRange) -> Iterator[Source]:
        yield self._source
