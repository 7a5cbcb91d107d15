"""Runs a batch of small GridFTP transfers. The front end repeats the files that the batch does not report."""

import time
from collections.abc import Callable
from functools import partial

from gftpd.dsi import Direction
from gftpd.ipc.codec import FrontEndEnvelope
from gftpd.ipc.messages import FilesTransferred, TransferStarted
from gftpd.ipc.rpc_job import RpcJob
from gftpd.net.channel import Channel, PassiveChannel
from gftpd.net.small_files import MAX_BATCH_BYTES, SmallFileReceiver, get_max_batch_bytes, send_small_files
from gftpd.storage.session import StorageSession
from gftpd.storage.small_files import SmallFileExport, find_small_file_export

QueueReport = Callable[[FrontEndEnvelope], None]
"""Adds a report to the session's next write, which happens within 0.1 s even if its thread blocks."""

_MAX_BATCH_SECONDS = 0.02
"""After this time a batch starts no further step, so that the client gets replies and sends more commands."""


class BatchRunner:
    """Each step of a batch transfers the next files that fit in memory together."""

    def __init__(self, storage: StorageSession, queue_report: QueueReport) -> None:
        self._storage, self._queue_report = storage, queue_report
        self._export: SmallFileExport | None = None
        self._is_download = False

    def forget_export(self) -> None:
        """Check the export's rules again, since the settings of the data channel have changed."""
        self._export = None

    def send_files(self, channel: Channel, paths: list[str], job: RpcJob) -> None:
        if not (channel.connections and (export := self._find_export(paths[0], is_download=True))):
            return
        connections, deadline = channel.open_streams(job, 1), time.monotonic() + _MAX_BATCH_SECONDS
        while files := export.read_files(paths, get_max_batch_bytes(connections), job):
            job.record_activity_or_raise()
            contents = [file.data for file in files]
            sizes = list(map(len, contents))
            report_blocked = partial(self._report_blocked, job, sizes)
            sent_count = send_small_files(connections, contents, report_blocked)
            del sizes[len(sizes) - (len(files) - sent_count) :]
            self._queue_report((job.call, FilesTransferred(sizes)))
            if not (paths := paths[sent_count:]) or sent_count < len(files) or time.monotonic() > deadline:
                return
            del files, contents  # the next read then reuses their memory

    def receive_files(self, channel: Channel, paths: list[str], size: int | None, job: RpcJob) -> None:
        """`size` is the announced size of the first file."""
        if not (
            type(channel) is PassiveChannel and (export := self._find_export(paths[0], is_download=False))
        ):
            return
        deadline = None
        while True:
            receiver = SmallFileReceiver(channel)
            contents = receiver.peek_files(len(paths), MAX_BATCH_BYTES, may_wait=deadline is None)
            if not contents or (size is not None and size != len(contents[0])):
                return
            deadline = deadline or time.monotonic() + _MAX_BATCH_SECONDS
            if not (stored := export.store_files(paths, contents, job, job.check_commit_allowed)):
                return
            receiver.consume_files(len(stored))
            sizes = list(map(len, contents[: len(stored)]))
            self._queue_report((job.call, FilesTransferred(sizes, [adler32 for _, adler32 in stored])))
            if not (paths := paths[len(stored) :]) or job.failure or time.monotonic() > deadline:
                return
            size = None
            del contents

    def _report_blocked(self, job: RpcJob, sizes: list[int], complete_count: int) -> None:
        """Report the complete files and remove them from `sizes`, and report the start of the next one."""
        self._queue_report((job.call, FilesTransferred(sizes[:complete_count])))
        del sizes[:complete_count]
        job.send_report(TransferStarted())

    def _find_export(self, path: str, is_download: bool) -> SmallFileExport | None:
        export = self._export
        if not (export and self._is_download is is_download and export.contains_path(path)):
            direction, self._is_download = Direction.SEND if is_download else Direction.RECEIVE, is_download
            export = self._export = find_small_file_export(self._storage, direction)
        return export
