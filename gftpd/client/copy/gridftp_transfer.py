"""Transfers a batch of files over GridFTP: download, upload or third-party copy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from gftpd.client import channels
from gftpd.client.channel_cache import ChannelLayout
from gftpd.client.copy.local_transfer import open_writer
from gftpd.client.copy.transfer import CopyContext
from gftpd.client.errors import wrap_parse_errors
from gftpd.client.file_task import MAX_PRELOADED_BYTES, FileTask
from gftpd.client.jobs import ChildJob
from gftpd.client.session import PIPELINE_DEPTH, FtpSession
from gftpd.client.session_transfer import run_control_and_data
from gftpd.client.storage.gridftp import GridFtpStorage, format_retrieve_command, make_stream_reader
from gftpd.client.storage.local import LocalStorage
from gftpd.client.stream_receiving import receive_stream_concurrently
from gftpd.dsi import Source
from gftpd.net.channel import ActiveChannel
from gftpd.net.connection import Connection
from gftpd.net.range_reader import select_stripe_blocks
from gftpd.net.receiving import Write, receive_blocks, receive_stream
from gftpd.net.sending import send_blocks, send_stream
from gftpd.runtime.job import Job
from gftpd.wire.checksums import TRAILER_CHECKSUM
from gftpd.wire.control_codec import Reply
from gftpd.wire.ranges import RangeSet
from gftpd.wire.reply_parser import parse_stripe_progress

_DEFAULT_STREAM_COUNT = 4
_MIN_BYTES_PER_STREAM = 1 << 20
_STRIPE_BLOCK_BYTES = 4 << 20


def transfer_files(context: CopyContext, tasks: Sequence[FileTask], algorithm: str | None, job: Job) -> None:
    batch = _BatchTransfer(context, tasks, algorithm, job)
    match context.source, context.destination:
        case GridFtpStorage() as source, LocalStorage() as destination:
            batch.run_with_source_checksums(partial(batch.download_files, source, destination))
        case GridFtpStorage() as source, GridFtpStorage() as destination:
            batch.run_with_source_checksums(partial(batch.copy_third_party, source, destination))
        case _, GridFtpStorage() as destination:
            batch.upload_files(destination)


class _BatchTransfer:
    def __init__(
        self, context: CopyContext, tasks: Sequence[FileTask], algorithm: str | None, job: Job
    ) -> None:
        self._context, self._tasks, self._algorithm, self._job = context, tasks, algorithm, job
        self._striped, self._requested_stream_count = context.options.striped, context.options.streams
        self._pipeline_depth = PIPELINE_DEPTH if context.options.pipelining else 1
        self._server_algorithm = algorithm if context.destination.has_server_side_staging(job) else None
        """The algorithm of SCKS. A later comparison would let a corrupt file replace the old one."""
        self._deferred_checksum_request: Callable[[], None] | None = None

    def run_with_source_checksums(self, transfer: Callable[[], None]) -> None:
        """Run `transfer`, and ask the source server for its checksums, meanwhile if the file is large."""
        if self._algorithm:
            compute = partial(self._context.compute_source_checksums, self._tasks, self._algorithm, self._job)
            if self._tasks[0].is_large and not self._server_algorithm:
                self._deferred_checksum_request = compute
            else:
                compute()  # also detects unreadable sources
        self._job.run_and_join_workers(transfer)

    def _start_deferred_checksum_request(self) -> None:
        """Call it once the transfer holds its session, so that the data does not wait for a second login."""
        request, self._deferred_checksum_request = self._deferred_checksum_request, None
        if request:
            self._job.start_worker(request)

    def _get_stream_count(self, prefers_single_stream: bool) -> int:
        stream_count = self._requested_stream_count or (1 if prefers_single_stream else _DEFAULT_STREAM_COUNT)
        return min(stream_count, 1 + max(task.size for task in self._tasks) // _MIN_BYTES_PER_STREAM)

    def download_files(self, source: GridFtpStorage, destination: LocalStorage) -> None:
        with suppress(channels.ActiveModeError), source.acquire_session(self._job) as session:
            stream_count = self._get_stream_count(channels.prefers_single_stream(source.pool, session))
            needs_mode_e = (
                len(self._tasks) > 1 or stream_count > 1 or self._striped or _has_holes(self._tasks[0])
            )
            if not (needs_mode_e or self._tasks[0].is_large):
                needs_mode_e = channels.count_short_download(source.pool, session)
            if needs_mode_e and channels.can_accept_connections(source.pool, session):
                self._download_blocks(source, session, destination, stream_count)
                return
        for task in self._tasks:
            # Stream mode can only resume after a contiguous prefix.
            position = next(iter(task.get_confirmed_ranges().find_gaps(0, task.size)), (task.size,))[0]
            task.resumed, task.attempt_job = position, ChildJob(self._job)
            with open_writer(destination, task) as write:
                request = [
                    *([f"REST {position}"] if position else []),
                    format_retrieve_command(task.source_range),
                ]
                receive = self._receive_large_stream if task.is_large else receive_stream
                reader = make_stream_reader(write, position, receive)
                source.receive_over_stream(request, reader, task.attempt_job)
            task.is_transferred = task.is_confirmed = True

    def _receive_large_stream(self, connection: Connection, write: Write, offset: int, job: Job) -> None:
        self._start_deferred_checksum_request()
        receive_stream_concurrently(connection, write, offset, job)

    def _download_blocks(
        self, source: GridFtpStorage, session: FtpSession, destination: LocalStorage, stream_count: int
    ) -> None:
        self._start_deferred_checksum_request()
        with channels.open_inbound_channels(
            source.pool, session, ChannelLayout(stream_count, self._striped)
        ) as stripes:

            def transfer_data(job: Job) -> None:
                for task in self._tasks:
                    task.attempt_job = ChildJob(job)
                    with open_writer(destination, task) as write:
                        _run_stripes(
                            [partial(receive_blocks, stripe, write) for stripe in stripes], task.attempt_job
                        )
                    task.is_transferred = True

            requests = [
                [*_format_restart_commands(task), format_retrieve_command(task.source_range)]
                for task in self._tasks
            ]
            run_control_and_data(
                session, partial(self._run_requests, session, self._tasks, requests), transfer_data, self._job
            )

    def upload_files(self, destination: GridFtpStorage) -> None:
        self._context.preload_small_files(self._tasks, self._algorithm, self._job)
        with destination.acquire_session(self._job) as session:
            accepts_trailer = "SCKS" in session.features and not self._striped
        if self._server_algorithm:
            # Only an Adler-32 can be computed from parallel streams, and a resume does not read every byte.
            has_trailer = accepts_trailer and self._server_algorithm == "adler32"
            self._context.compute_source_checksums(
                [
                    task
                    for task in self._tasks
                    if not has_trailer or task.resumed or task.size <= MAX_PRELOADED_BYTES
                ],
                self._server_algorithm,
                self._job,
            )
        requests = self._format_store_requests(destination)
        with destination.acquire_session(self._job) as session:
            if session.is_gridftp:
                self._upload_blocks(destination, session, requests)
                return
            for task, request in zip(self._tasks, requests, strict=True):
                self._upload_stream(destination, session, task, request[-1])

    @contextmanager
    def _open_source(self, task: FileTask, job: Job) -> Iterator[tuple[Source, Callable[[], bytes] | None]]:
        """Yield the source of `task`, and the function that returns its checksum trailer if it needs one."""
        algorithm = None if self._algorithm in task.source_checksums else self._algorithm
        with self._context.open_source(task, algorithm) as source:
            if algorithm is None:
                yield source, None
            elif self._server_algorithm:
                yield source, lambda: self._context.finish_source(task, source, algorithm, job).encode()
            else:
                yield source, None
                self._context.finish_source(task, source, algorithm, job)

    def _upload_blocks(
        self, destination: GridFtpStorage, session: FtpSession, requests: Sequence[Sequence[str]]
    ) -> None:
        missing_ranges = [task.get_missing_ranges() for task in self._tasks]  # fixed with the REST commands
        stream_count = self._get_stream_count(channels.prefers_single_stream(destination.pool, session))
        with channels.open_outbound_channels(
            destination.pool, session, ChannelLayout(stream_count, self._striped)
        ) as stripes:

            def send(
                file: Source,
                get_trailer: Callable[[], bytes] | None,
                index: int,
                stripe: int,
                channel: ActiveChannel,
                job: Job,
            ) -> None:
                ranges = missing_ranges[index]
                stripe_ranges = (
                    select_stripe_blocks(ranges, stripe, len(stripes), _STRIPE_BLOCK_BYTES)
                    if len(stripes) > 1
                    else ranges
                )
                connections = channel.open_streams(job, stream_count)
                send_blocks(connections, file, stripe_ranges, self._tasks[index].window, job, get_trailer)

            def transfer_data(job: Job) -> None:
                for index, task in enumerate(self._tasks):
                    task.attempt_job = ChildJob(job)
                    with self._open_source(task, job) as (file, get_trailer):
                        _run_stripes(
                            [
                                partial(send, file, get_trailer, index, *stripe)
                                for stripe in enumerate(stripes)
                            ],
                            task.attempt_job,
                        )
                    task.is_transferred = True

            run_control_and_data(
                session, partial(self._run_requests, session, self._tasks, requests), transfer_data, self._job
            )

    def _upload_stream(
        self, destination: GridFtpStorage, session: FtpSession, task: FileTask, command: str
    ) -> None:
        """Upload one file in stream mode, for a plain FTP server."""
        with channels.open_outbound_stream(destination.pool, session) as channel:

            def transfer_data(job: Job) -> None:
                task.attempt_job = ChildJob(job)
                with self._open_source(task, job) as (file, _):
                    send_stream(
                        channel.open_stream(job, receiving=False), file, [task.window], task.attempt_job
                    )
                channel.close()
                task.is_transferred = True

            run_control_and_data(
                session, partial(self._run_requests, session, [task], [[command]]), transfer_data, self._job
            )

    def copy_third_party(self, source: GridFtpStorage, destination: GridFtpStorage) -> None:
        store_requests = self._format_store_requests(destination)
        retrieve_requests = [
            [*_format_restart_commands(task), format_retrieve_command(task.source_range)]
            for task in self._tasks
        ]
        with source.acquire_session(self._job) as sender, destination.acquire_session(self._job) as receiver:
            self._start_deferred_checksum_request()
            channels.negotiate_mode(source.pool, [sender, receiver], use_mode_e=True)
            addresses = channels.request_passive_mode(receiver, self._striped)
            channels.request_active_mode(
                sender, addresses, self._get_stream_count(prefers_single_stream=False)
            )
            # The Globus server continues after an unreadable file, so the next file would get its name.
            can_pipeline = sender.is_gftpd or all(task.source_checksums for task in self._tasks)

            def transfer_data(job: Job) -> None:
                sender.control.connection.check_cancelled = job.raise_if_failed
                replies = sender.run_pipeline(
                    retrieve_requests,
                    self._pipeline_depth if can_pipeline else 1,
                    is_timeout_suspended=lambda: True,
                )
                for task, reply in zip(self._tasks, replies, strict=True):
                    sender.check_reply(reply)
                    task.is_transferred = True

            def run_control(_is_transferring: Callable[[], bool]) -> None:
                self._run_requests(
                    receiver, self._tasks, store_requests, lambda: False, use_performance_markers=True
                )

            run_control_and_data(receiver, run_control, transfer_data, self._job)

    def _format_store_requests(self, destination: GridFtpStorage) -> list[list[str]]:
        requests = []
        for task in self._tasks:
            request = [f"ALLO {task.size}", *_format_restart_commands(task)]
            if algorithm := self._server_algorithm:
                checksum = task.source_checksums.get(algorithm, TRAILER_CHECKSUM)
                request.append(f"SCKS {algorithm.upper()} {checksum}")
            requests.append([*request, f"STOR {destination.get_temporary_path(task, self._job)}"])
        return requests

    def _run_requests(
        self,
        session: FtpSession,
        tasks: Sequence[FileTask],
        requests: Sequence[Sequence[str]],
        is_timeout_suspended: Callable[[], bool],
        use_performance_markers: bool = False,
    ) -> None:
        """Send `requests`, record their restart markers, and check their replies.

        With `use_performance_markers`, progress is taken from 112 replies, as a third-party copy requires.
        """
        bytes_by_stripe: dict[int, int] = {}

        def on_marker(marker: Reply) -> None:
            if marker.code == 111 and task.destination.server:
                with wrap_parse_errors(session.server):
                    for byte_range in RangeSet.parse(marker.text.rpartition("Marker")[2]):
                        task.confirm_range(*byte_range)
            elif marker.code == 112 and use_performance_markers:
                bytes_by_stripe.update([parse_stripe_progress(marker)])
                task.attempt_job.bytes_transferred = sum(bytes_by_stripe.values())

        replies = session.run_pipeline(requests, self._pipeline_depth, on_marker, is_timeout_suspended)
        for task in tasks:
            session.check_reply(next(replies))
            task.is_confirmed = True
            if algorithm := self._server_algorithm:
                task.destination_checksums[algorithm] = task.source_checksums[algorithm]
            bytes_by_stripe.clear()


def _has_holes(task: FileTask) -> bool:
    return len(task.get_missing_ranges()) > 1


def _format_restart_commands(task: FileTask) -> list[str]:
    return [f"REST {task.get_confirmed_ranges()}"] if task.resumed else []


def _run_stripes(stripes: Sequence[Callable[[Job], None]], job: Job) -> None:
    first, *others = stripes
    if not others:
        first(job)
        return
    for run_stripe in others:
        job.start_worker(partial(run_stripe, ChildJob(job)))
    job.run_and_join_workers(partial(first, ChildJob(job)))
