"""The files of a GridFTP or FTP server."""

import errno
import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, suppress
from functools import partial

from gftpd.client import channels
from gftpd.client.channel_cache import ChannelLayout
from gftpd.client.errors import (
    ErrorWithHint,
    MalformedReplyError,
    call_or_get_error,
    make_line_break_error,
    make_reply_error,
    make_special_file_error,
    wrap_parse_errors,
)
from gftpd.client.file_task import FileRange, FileTask
from gftpd.client.location import ServerAddress
from gftpd.client.pool import SessionPool
from gftpd.client.session import FtpSession
from gftpd.client.session_transfer import run_control_and_data
from gftpd.client.storage.base import BatchLimits, CopyStorage, DirectoryListing, RecallPoller
from gftpd.dsi import Entry, Source
from gftpd.net.connection import Connection
from gftpd.net.receiving import Write, receive_blocks, receive_stream
from gftpd.runtime.job import Job
from gftpd.wire.checksums import parse_checksum_value
from gftpd.wire.control_codec import Reply, decode, is_single_line
from gftpd.wire.listing_format import format_time
from gftpd.wire.listing_parser import MlsxFacts, parse_fact_line

_MAX_SESSIONS = 16

ConnectionReader = Callable[[Connection, Job], None]
"""Reads a data connection to its end."""


class GridFtpStorage(CopyStorage):
    protocol = "gridftp"

    def __init__(self, pool: SessionPool, server: ServerAddress) -> None:
        self.pool, self.server = pool, server
        self._is_gftpd: bool | None = None

    def acquire_session(self, job: Job) -> AbstractContextManager[FtpSession]:
        return self.pool.acquire_session(self.server, job)

    def run_checked_commands(self, commands: Sequence[str], job: Job) -> list[Reply]:
        """Run `commands`, and raise for the first error reply. The session remains usable."""
        return [self._check_reply(reply) for reply in self._run_commands(commands, job)]

    def get_batch_limits(self, job: Job) -> BatchLimits:
        with self.acquire_session(job) as session:
            round_trip_seconds = session.control.connection.get_round_trip_seconds() or 0
        return BatchLimits(
            min(4 + int(round_trip_seconds / 0.025), _MAX_SESSIONS), max_concurrency=_MAX_SESSIONS
        )

    def send_ping(self, path: str, job: Job) -> None:
        self._run_commands(["NOOP"], job)

    def open_source(self, file_range: FileRange) -> AbstractContextManager[Source]:
        from gftpd.client.remote_file import RemoteFileSource  # that module imports this one

        return closing(RemoteFileSource(self, file_range))

    def get_source_checksum(
        self, source: Source, file_range: FileRange, algorithm: str, read_value: str | None, job: Job
    ) -> str:
        return self.get_checksums([file_range], algorithm, job)[0]

    def make_directory(self, path: str, job: Job) -> None:
        self.run_checked_commands([f"MKD {path}"], job)

    def remove_directory(self, path: str, job: Job) -> None:
        self.run_checked_commands([f"RMD {path}"], job)

    def remove_file(self, path: str, job: Job) -> None:
        self.run_checked_commands([f"DELE {path}"], job)

    def remove_tree(self, path: str, job: Job) -> None:
        """A listing shows a link as its target, so only ENOTEMPTY from RMD proves a real directory."""
        [delete_reply] = self._run_commands([f"DELE {path}"], job)
        if delete_reply.code < 400:
            return
        if not self.stat(path, job).is_dir:
            raise make_reply_error(delete_reply, self.server)
        [remove_reply] = self._run_commands([f"RMD {path}"], job)
        if remove_reply.code < 400:
            return
        if (error := make_reply_error(remove_reply, self.server)).errno != errno.ENOTEMPTY:
            raise error
        if self.has_server_side_staging(job):  # gftpd also removes the links that it does not list
            self.run_checked_commands([f"SITE RDEL {path}"], job)
            return
        listing = self.listdir(path, job)
        file_names = [*listing.errors, *(entry.name for entry in listing.entries if not entry.is_dir)]
        self.run_checked_commands([f"DELE {posixpath.join(path, name)}" for name in file_names], job)
        for entry in listing.entries:
            if entry.is_dir:
                self.remove_tree(posixpath.join(path, entry.name), job)
        self.remove_directory(path, job)

    def rename(self, path: str, target: str, job: Job) -> None:
        self.run_checked_commands(_format_rename_commands(path, target), job)

    def can_set_times(self, job: Job) -> bool:
        with self.acquire_session(job) as session:
            return session.is_gridftp or "MFMT" in session.features

    def set_times(self, tasks: Sequence[FileTask], job: Job) -> None:
        self.run_checked_commands(
            [f"MFMT {format_time(int(task.entry.mtime))} {task.destination.path}" for task in tasks], job
        )

    def start_recall(self, paths: Sequence[str], job: Job) -> RecallPoller:
        results: dict[str, bool | OSError] = dict.fromkeys(paths, False)

        def poll_files() -> list[bool | OSError]:
            pending_paths = [path for path, result in results.items() if result is False]
            replies = self._run_commands([f"SITE STAGE 0 {path}" for path in pending_paths], job)
            for path, reply in zip(pending_paths, replies, strict=True):
                # A server that does not know the command, with a code from 500 to 509, has no tape.
                is_failed = reply.code >= 510
                results[path] = make_reply_error(reply, self.server) if is_failed else reply.code // 100 != 4
            return [results[path] for path in paths]

        return poll_files

    def stat(self, path: str, job: Job) -> Entry:
        return self._parse_mlst_reply(self._run_commands([f"MLST {path}"], job)[0], path)

    def stat_all(self, paths: Sequence[str], job: Job) -> list[Entry | OSError]:
        replies = iter(self._run_commands([f"MLST {path}" for path in paths if is_single_line(path)], job))
        return [
            call_or_get_error(self._parse_mlst_reply, next(replies), path)
            if is_single_line(path)
            else make_line_break_error()
            for path in paths
        ]

    def listdir(self, path: str, job: Job) -> DirectoryListing:
        lines = self._fetch_listing(path, job)
        with wrap_parse_errors(self.server):
            all_facts = [parse_fact_line(line) for line in lines if line]
        entries: dict[str, Entry] = {}
        errors: dict[str, OSError] = {}
        incomplete_error = None
        for facts in all_facts:
            name, is_link = facts.name, "link" in facts.kind
            if name in (".", "..") or not (is_link or facts.kind in ("file", "dir")):
                continue
            if "/" in name or "\0" in name:
                raise MalformedReplyError(
                    f"the listing contains the unsafe name {name!r}; tell the server's operator"
                )
            if is_link:
                errors[name] = ErrorWithHint(
                    "the server does not follow this link; copy its target", errno.ENOENT
                )
            elif name in entries:  # the server has removed a line break from one of the names
                incomplete_error = MalformedReplyError(
                    f"the listing contains the name {name!r} twice; look for a line break in a file name"
                )
            else:
                entries[name] = _make_entry(facts, name)
        return DirectoryListing(list(entries.values()), errors, incomplete_error)

    def make_directories(self, paths: Sequence[str], job: Job) -> None:
        for path, reply in zip(
            paths, self._run_commands([f"MKD {path}" for path in paths], job), strict=True
        ):
            if reply.code >= 400 and not ((entry := self.find_entry(path, job)) and entry.is_dir):
                raise make_reply_error(reply, self.server)

    def get_checksums(self, file_ranges: Sequence[FileRange], algorithm: str, job: Job) -> list[str]:
        replies = self.run_checked_commands(
            [
                f"CKSM {algorithm.upper()} {_format_window(file_range)} {file_range.path}"
                for file_range in file_ranges
            ],
            job,
        )
        with wrap_parse_errors(self.server):
            return [parse_checksum_value(algorithm, reply.text.strip()) for reply in replies]

    def can_checksum(self, job: Job) -> bool:
        with self.acquire_session(job) as session:
            return session.is_gridftp or "CKSM" in session.features

    def has_server_side_staging(self, job: Job) -> bool:
        """Return True for gftpd. Other servers write in place, so the client uploads to a staging name."""
        if self._is_gftpd is None:
            with self.acquire_session(job) as session:
                self._is_gftpd = session.is_gftpd
        return self._is_gftpd

    def publish_files(self, tasks: Sequence[FileTask], job: Job) -> Iterator[FileTask]:
        if self.has_server_side_staging(job):
            yield from tasks
            return
        commands = [
            command
            for task in tasks
            for command in _format_rename_commands(task.staging_path, task.destination.path)
        ]
        replies = self._run_commands(commands, job)
        yield from (task for task, reply in zip(tasks, replies[1::2], strict=True) if reply.code < 400)
        if error_replies := [reply for reply in replies if reply.code >= 400]:
            raise make_reply_error(error_replies[0], self.server)

    def discard(self, tasks: Sequence[FileTask], job: Job) -> None:
        if not self.has_server_side_staging(job):
            self._run_commands([f"DELE {task.staging_path}" for task in tasks], job)

    def receive_over_stream(
        self, request: Sequence[str], read_connection: ConnectionReader, job: Job
    ) -> None:
        """Run `request` and receive its data over one outbound connection, which works through NAT."""
        with (
            self.acquire_session(job) as session,
            channels.open_outbound_stream(self.pool, session) as channel,
        ):

            def transfer_data(job: Job) -> None:
                read_connection(channel.open_stream(job, receiving=True), job)
                channel.close()

            run_control_and_data(
                session, partial(_run_transfer_request, session, request), transfer_data, job
            )

    def fetch_on_cached_channel(self, command: str, write: Write, job: Job) -> bool:
        """Run a short download in MODE E. Return False if no cached channel should or can be used."""
        with suppress(channels.ActiveModeError), self.acquire_session(job) as session:
            if channels.count_short_download(self.pool, session) and channels.can_accept_connections(
                self.pool, session
            ):
                layout = ChannelLayout(1, striped=False)
                with channels.open_inbound_channels(self.pool, session, layout) as (channel, *_):
                    run_control = partial(_run_transfer_request, session, [command])
                    run_control_and_data(session, run_control, partial(receive_blocks, channel, write), job)
                return True
        return False

    def _check_reply(self, reply: Reply) -> Reply:
        if reply.code >= 400:
            raise make_reply_error(reply, self.server)
        return reply

    def _parse_mlst_reply(self, reply: Reply, path: str) -> Entry:
        with wrap_parse_errors(self.server):
            facts = parse_fact_line("".join(self._check_reply(reply).body[:1]))
        if facts.kind not in ("file", "dir", "cdir", "pdir"):
            raise make_special_file_error()
        return _make_entry(facts, posixpath.basename(path.rstrip("/")))

    def _fetch_listing(self, path: str, job: Job) -> Sequence[str]:
        """Return the fact lines of the directory `path`."""
        with self.acquire_session(job) as session:
            has_mlsc = "MLSC" in session.features  # MLSC needs no data connection
        if not has_mlsc:
            listing = bytearray()
            self.receive_over_stream(
                [f"MLSD {path}"], make_stream_reader(lambda _, data: listing.extend(data)), job
            )
            return decode(bytes(listing)).split("\r\n")
        [reply] = self._run_commands([f"MLSC {path}"], job)
        return self._check_reply(reply).body

    def _run_commands(self, commands: Sequence[str], job: Job) -> list[Reply]:
        if not commands:
            return []
        with self.acquire_session(job) as session:
            return session.run_commands(commands)


def _run_transfer_request(
    session: FtpSession, request: Sequence[str], is_transferring: Callable[[], bool]
) -> None:
    session.check_reply(next(session.run_pipeline([request], is_timeout_suspended=is_transferring)))


def make_stream_reader(
    write: Write, offset: int = 0, receive: Callable[[Connection, Write, int, Job], None] = receive_stream
) -> ConnectionReader:
    return lambda connection, job: receive(connection, write, offset, job)


def _format_rename_commands(path: str, new_path: str) -> list[str]:
    return [f"RNFR {path}", f"RNTO {new_path}"]


def format_retrieve_command(file_range: FileRange) -> str:
    return (
        f"ERET P {_format_window(file_range)} {file_range.path}"
        if file_range.window
        else f"RETR {file_range.path}"
    )


def _format_window(file_range: FileRange) -> str:
    return (
        f"{file_range.window[0]} {file_range.window[1] - file_range.window[0]}"
        if file_range.window
        else "0 -1"
    )


def _make_entry(facts: MlsxFacts, name: str) -> Entry:
    version = facts.version or f"{facts.unique}-{facts.size}-{facts.mtime}"
    return Entry(
        name, facts.kind != "file", facts.size, facts.mtime, version, facts.mode, unique=facts.unique
    )
