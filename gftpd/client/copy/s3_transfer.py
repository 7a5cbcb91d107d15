"""Sends files to an S3 store: one PutObject for a small file, and a resumable multipart upload otherwise."""

import mmap
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing

from gftpd.client.copy.transfer import CopyContext
from gftpd.client.errors import make_checksum_error
from gftpd.client.file_task import FileTask
from gftpd.client.jobs import ChildJob
from gftpd.client.storage.s3 import S3Storage, format_resume_token
from gftpd.dsi import Sink, Source
from gftpd.net.range_reader import read_ranges
from gftpd.runtime.buffers import buffer_pool
from gftpd.runtime.job import Job
from gftpd.runtime.thread_pool import submit
from gftpd.storage.checksums import compute_adler32
from gftpd.wire.ranges import ByteRange, RangeSet

_DEFAULT_CONCURRENT_PARTS = 4


def transfer_files(context: CopyContext, tasks: Sequence[FileTask], algorithm: str | None, job: Job) -> None:
    """The store verifies each request's checksum, and the bytes read are compared with the source's."""
    store = context.destination
    assert isinstance(store, S3Storage)
    context.preload_small_files(tasks, algorithm, job)
    for task in tasks:
        task.attempt_job = ChildJob(job)
        with context.open_source(task, algorithm) as source:
            if task.is_large or not store.can_put_object(task.destination.path):
                _upload_parts(context, store, task, source, algorithm)
            else:
                _put_object(context, store, task, source, algorithm)
        if algorithm:
            task.destination_checksums[algorithm] = task.source_checksums[algorithm]
        task.is_transferred = task.is_confirmed = True


def _put_object(
    context: CopyContext, store: S3Storage, task: FileTask, source: Source, algorithm: str | None
) -> None:
    job = task.attempt_job
    buffers = [] if task.content is not None else list(_read_parts(source, task, [(0, task.size)]))
    if algorithm:
        context.finish_source(task, source, algorithm, job)
    job.raise_if_failed()
    store.put_object(task.destination.path, memoryview(buffers[0]) if buffers else task.content or b"")
    for buffer in buffers:
        buffer_pool.release(buffer)


def _upload_parts(
    context: CopyContext, store: S3Storage, task: FileTask, source: Source, algorithm: str | None
) -> None:
    job = task.attempt_job
    if not task.resumed:
        store.discard([task], job)
    sink = store.open_sink(task)
    extents = _list_missing_parts(sink, task)
    uploads: set[Future[None]] = set()
    try:
        with closing(_read_parts(source, task, extents)) as buffers:
            for buffer, (start, _) in zip(buffers, extents, strict=True):
                uploads.add(submit(_upload_part, sink, task, start, buffer))
                if len(uploads) >= (context.options.streams or _DEFAULT_CONCURRENT_PARTS):
                    finished_uploads, uploads = wait(uploads, return_when=FIRST_COMPLETED)
                    for upload in finished_uploads:
                        upload.result()
    finally:
        wait(uploads)
    for upload in uploads:
        upload.result()
    adler32 = task.get_stored_parts().adler32
    if algorithm:
        expected = context.finish_source(task, source, algorithm, job)
        if algorithm == "adler32" and adler32 != expected:  # the parts of an earlier run are of other data
            raise make_checksum_error(algorithm, expected, adler32)
    job.raise_if_failed()
    sink.commit(task.size, adler32, replace=True)
    task.resume_token = None


def _list_missing_parts(sink: Sink, task: FileTask) -> list[ByteRange]:
    parts = []
    for start, end in task.get_stored_parts().to_range_set().find_gaps(0, task.size):
        while start < end:
            parts.append((start, min(sink.part(start).stop, end)))
            start = parts[-1][1]
    return parts


def _upload_part(sink: Sink, task: FileTask, start: int, buffer: mmap.mmap) -> None:
    data = memoryview(buffer)
    try:
        sink.write(start, data)
    finally:
        task.resume_token = sink.token and format_resume_token(task, sink.token)
    task.confirm_part(start, start + len(data), compute_adler32(data))
    del data
    task.attempt_job.add_progress(len(buffer))
    buffer_pool.release(buffer)


def _read_parts(
    source: Source, task: FileTask, extents: Sequence[ByteRange]
) -> Generator[mmap.mmap, None, None]:
    """Yield a buffer for each non-empty extent of the task's window, then verify the source."""
    origin, ranges = task.window[0], RangeSet(extents)
    sizes = (end - start for start, end in extents)
    buffer = None
    with closing(read_ranges(source, [(origin + start, origin + end) for start, end in ranges])) as chunks:
        for chunk in chunks:
            task.attempt_job.raise_if_failed()
            remainder = memoryview(chunk)
            while remainder:
                if buffer is None:
                    buffer = _acquire_buffer(next(sizes))
                remainder = remainder[buffer.write(remainder[: len(buffer) - buffer.tell()]) :]
                if buffer.tell() == len(buffer):
                    yield buffer
                    buffer = None


def _acquire_buffer(size: int) -> mmap.mmap:
    buffer = buffer_pool.try_acquire(size) or mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    buffer.seek(0)
    return buffer
