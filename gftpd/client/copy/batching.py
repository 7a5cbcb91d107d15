"""Chooses the concurrency of a copy, and divides its files into batches."""

from collections.abc import Iterator, Sequence

from gftpd.client.file_task import LARGE_FILE_BYTES, MAX_PRELOADED_BYTES, FileTask
from gftpd.client.storage.base import BatchLimits

MAX_BUFFERED_BYTES = 512 << 20
"""The default concurrency is reduced so that the batches' buffers stay below this size."""
_MAX_BATCH_BYTES = 128 << 20
_MAX_PRELOADED_BATCH_BYTES = 8 << 20


def combine_limits(first: BatchLimits, second: BatchLimits, concurrency: int | None) -> BatchLimits:
    """Return the limits for a copy between two storages. `concurrency` is the user's choice, if any."""
    default_concurrency = min(
        max(first.concurrency, second.concurrency), first.max_concurrency, second.max_concurrency
    )
    return BatchLimits(
        concurrency or default_concurrency,
        min(first.min_files, second.min_files),
        min(first.max_files, second.max_files),
        min(first.min_bytes, second.min_bytes),
    )


def split_into_batches(tasks: Sequence[FileTask], limits: BatchLimits) -> Iterator[list[FileTask]]:
    """Yield each large file alone, and small files in batches.

    A server stores the files of one batch sequentially, so even a short list is divided among the workers.
    """
    small_file_bytes = sum(task.size for task in tasks if not task.is_large)
    max_file_count = min(max(-(-len(tasks) // limits.concurrency), limits.min_files), limits.max_files)
    max_bytes = min(max(small_file_bytes // limits.concurrency, limits.min_bytes), _MAX_BATCH_BYTES)
    batch: list[FileTask] = []
    batch_bytes = preloaded_bytes = 0
    for task in tasks:
        if task.is_large:
            yield [task]
            continue
        batch.append(task)
        batch_bytes += task.size
        preloaded_bytes += task.size if task.size <= MAX_PRELOADED_BYTES else 0
        is_full = batch_bytes >= max_bytes or preloaded_bytes >= _MAX_PRELOADED_BATCH_BYTES
        if is_full or len(batch) == max_file_count:
            yield batch
            batch, batch_bytes, preloaded_bytes = [], 0, 0
    if batch:
        yield batch


def estimate_buffer_bytes(batch: Sequence[FileTask]) -> int:
    """Return about the most memory that the transfer of `batch` takes, which is that of an S3 upload."""
    preloaded_bytes = sum(task.size for task in batch if task.size <= MAX_PRELOADED_BYTES)
    return preloaded_bytes + min(max(task.size for task in batch), LARGE_FILE_BYTES)
