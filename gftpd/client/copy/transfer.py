"""Selects the transfer for a pair of storages, and opens a file's source so that it is read only once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from gftpd.client.errors import make_checksum_error
from gftpd.client.file_task import FileTask
from gftpd.client.options import CopyOptions
from gftpd.client.storage.base import CopyStorage
from gftpd.client.storage.sources import ChecksummingSource, MemorySource
from gftpd.dsi import Source
from gftpd.runtime.job import Job


@dataclass
class CopyContext:
    source: CopyStorage
    destination: CopyStorage
    options: CopyOptions
    report_retry: Callable[[FileTask, OSError], None]
    can_use_http_copy: bool = True
    """False once a file was streamed through the client after its third-party COPY had failed."""

    def compute_source_checksums(self, tasks: Sequence[FileTask], algorithm: str, job: Job) -> None:
        """Add the missing values to `FileTask.source_checksums`."""
        pending_tasks = [task for task in tasks if algorithm not in task.source_checksums]
        checksums = self.source.get_checksums([task.source_range for task in pending_tasks], algorithm, job)
        for task, checksum in zip(pending_tasks, checksums, strict=True):
            task.source_checksums[algorithm] = checksum

    def preload_small_files(self, tasks: Sequence[FileTask], algorithm: str | None, job: Job) -> None:
        if small_tasks := [task for task in tasks if task.is_preloaded]:
            self.source.load_contents(small_tasks, algorithm, job)

    @contextmanager
    def open_source(self, task: FileTask, algorithm: str | None) -> Iterator[Source]:
        """Yield the source of `task`. With an `algorithm`, call `finish_source` after the last read."""
        if task.content is not None:
            yield MemorySource(task.content)
            return
        with self.source.open_source(task.source_range) as source:
            yield ChecksummingSource(source, task.window, algorithm) if algorithm else source

    def finish_source(self, task: FileTask, source: Source, algorithm: str, job: Job) -> str:
        """Record and return the source's checksum. Raise EBADMSG if the bytes read have another."""
        if task.content is None:
            assert isinstance(source, ChecksummingSource)
            read_value = source.get_read_checksum()
            expected = task.source_checksums.get(algorithm) or self.source.get_source_checksum(
                source.inner, task.source_range, algorithm, read_value, job
            )
            if read_value is not None and read_value != expected:
                raise make_checksum_error(algorithm, expected, read_value)
            task.source_checksums[algorithm] = expected
        return task.source_checksums[algorithm]


def transfer_batch(context: CopyContext, tasks: Sequence[FileTask], algorithm: str | None, job: Job) -> None:
    """Transfer `tasks`. After a failure, `FileTask.is_complete` identifies those that succeeded.

    A transfer records the checksums that it obtains on the way. Each protocol's module is imported on use.
    """
    try:
        match context.source.protocol, context.destination.protocol:
            case ("gridftp", "local") | (_, "gridftp"):
                from gftpd.client.copy.gridftp_transfer import transfer_files
            case _, "http":
                from gftpd.client.copy.http_transfer import transfer_files
            case _, "s3":
                from gftpd.client.copy.s3_transfer import transfer_files
            case _:
                from gftpd.client.copy.local_transfer import transfer_files
        transfer_files(context, tasks, algorithm, job)
    finally:
        for task in tasks:
            task.content = None
