"""Writes files to local staging files."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from gftpd.client.copy.transfer import CopyContext
from gftpd.client.file_task import FileTask
from gftpd.client.jobs import ChildJob, make_cancellation_error, run_interruptibly
from gftpd.client.storage.local import LocalStorage
from gftpd.dsi import Bytes, Changed, Source
from gftpd.net.range_reader import read_ranges
from gftpd.runtime.job import Job
from gftpd.storage.checksums import compute_adler32
from gftpd.wire.extents import ExtentSet

if TYPE_CHECKING:
    from gftpd.net.receiving import Write


def transfer_files(context: CopyContext, tasks: Sequence[FileTask], algorithm: str | None, job: Job) -> None:
    destination = context.destination
    assert isinstance(destination, LocalStorage)
    context.preload_small_files(tasks, algorithm, job)
    for task in tasks:
        task.attempt_job = ChildJob(job)
        with context.open_source(task, algorithm) as source:
            with open_writer(destination, task) as write:
                if task.content is None:  # a read may block, and the staging file must close on Ctrl-C
                    run_interruptibly(job, partial(_copy_missing_ranges, task, source, write))
                else:
                    write(0, task.content)
            if algorithm:
                context.finish_source(task, source, algorithm, job)
        task.is_transferred = task.is_confirmed = True


def _copy_missing_ranges(task: FileTask, source: Source, write: "Write") -> None:
    job = task.attempt_job
    for start, end in task.get_missing_ranges():
        with closing(read_ranges(source, [(start, end)])) as chunks:
            for chunk in chunks:
                write(start - task.window[0], chunk)
                job.add_progress(len(chunk))
                start += len(chunk)


@contextmanager
def open_writer(destination: LocalStorage, task: FileTask) -> Iterator["Write"]:
    """Yield a function that writes to the staging file of `task` in any order and computes the Adler-32."""
    received_extents = ExtentSet((start, end, None) for start, end in task.get_confirmed_ranges())
    lock, is_open = threading.Lock(), True
    with destination.open_sink(task, reopen=bool(received_extents)) as sink:

        def write(offset: int, data: Bytes) -> None:
            end = offset + len(data)
            if end > task.size:
                raise Changed("the file grew while it was being copied")
            value = compute_adler32(data)
            with lock:  # the kernel serializes writes to a file with a spinning lock
                if not is_open:
                    raise make_cancellation_error()
                sink.write(offset, data)
                received_extents.add(offset, end, value)
            task.confirm_range(offset, end)

        try:
            yield write
        finally:
            with lock:
                is_open = False
    if not received_extents.is_whole(task.size):
        raise Changed(f"only {received_extents.to_range_set().total} of {task.size} bytes were received")
    if received_extents.adler32:
        task.destination_checksums["adler32"] = received_extents.adler32
