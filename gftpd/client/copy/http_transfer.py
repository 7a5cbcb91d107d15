"""Sends files to an HTTP server, through the client or by third-party COPY."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing

from dsi_plugins.http_connection import Headers
from dsi_plugins.webdav.digests import make_digest_header, make_want_digest_header, parse_digest
from dsi_plugins.webdav.http_client import Request
from gftpd.client.copy.http_third_party import pull_file
from gftpd.client.copy.transfer import CopyContext
from gftpd.client.errors import LoginError
from gftpd.client.file_task import FileTask, make_staging_name
from gftpd.client.jobs import ChildJob
from gftpd.client.storage.base import normalize_path
from gftpd.client.storage.http import HttpStorage
from gftpd.dsi import Bytes
from gftpd.net.range_reader import read_ranges
from gftpd.runtime.job import Job

_MAX_BUFFERED_BYTES = 1 << 20
"""A body up to this size is sent from memory, so that it can be redirected."""


def transfer_files(context: CopyContext, tasks: Sequence[FileTask], algorithm: str | None, job: Job) -> None:
    source, destination = context.source, context.destination
    assert isinstance(destination, HttpStorage)
    for task in tasks:
        task.attempt_job = ChildJob(job)
    upload = _Upload(context, destination, algorithm, job)
    if isinstance(source, HttpStorage) and source.http.uses_tls and destination.http.uses_tls:
        if algorithm and context.can_use_http_copy:
            digests = source.fetch_digests([task.source_range for task in tasks], algorithm)
            for task, digest in zip(tasks, digests, strict=True):
                task.source_checksums |= {algorithm: digest} if digest else {}
        for task in tasks:
            if context.can_use_http_copy and not task.source_range.window:
                upload.pull_or_stream_file(source, task)
    upload.send_files([task for task in tasks if not task.is_complete])


def _build_staging_put(task: FileTask, staging_url: str) -> Request:
    assert task.content is not None
    return Request("PUT", staging_url, {}, task.content)


class _Upload:
    def __init__(self, context: CopyContext, server: HttpStorage, algorithm: str | None, job: Job) -> None:
        self._context, self._server, self._algorithm, self._job = context, server, algorithm, job
        self._created_directories: set[str] = set()

    def pull_or_stream_file(self, source: HttpStorage, task: FileTask) -> None:
        """Try third-party COPY. If only streaming works, the rest of the copy is streamed too."""
        if self._algorithm and self._server.http.is_gftpd:  # it verifies the file before it publishes it
            self._context.compute_source_checksums([task], self._algorithm, self._job)
        directory = task.destination.parent.path
        if self._server.http.is_xrootd and directory not in self._created_directories:
            self._server.make_directory_and_parents(directory, self._job)  # only its PUT creates them
            self._created_directories.add(directory)
        try:
            pull_file(source, self._server, task, self._algorithm, self._context.options.streams)
        except LoginError:
            raise
        except OSError as error:
            self._job.raise_if_failed()
            self._context.report_retry(task, error)
            self._server.discard([task], self._job)
            task.staging_name = make_staging_name()  # the server may still be writing to the old one
            task.attempt_job = ChildJob(self._job)
            self.send_files([task])
            self._context.can_use_http_copy = False
        task.is_transferred = task.is_confirmed = True

    def send_files(self, tasks: Sequence[FileTask]) -> None:
        if not tasks:
            return
        self._context.preload_small_files(tasks, self._algorithm, self._job)
        if not self._server.http.is_gftpd:
            for task, body in self._server.send_interleaved(tasks, _build_staging_put, self._job):
                if body is None:
                    self._put_staging_file(task)
                else:
                    task.attempt_job.add_progress(task.size)
                task.is_transferred = task.is_confirmed = True
            return
        depth = len(tasks) if self._context.options.pipelining else 1
        for start in range(0, len(tasks), depth):
            self._put_pipelined(tasks[start : start + depth])

    def _put_pipelined(self, tasks: Sequence[FileTask]) -> None:
        """Send `tasks` to their final paths on gftpd, which publishes only a file that matches its digest."""
        algorithm = self._algorithm
        with ExitStack() as open_bodies:
            requests = (self._build_verified_put(task, open_bodies) for task in tasks)
            for response, task in zip(self._server.http.send_pipelined(requests), tasks, strict=True):
                task.is_transferred = task.is_confirmed = True
                if algorithm and task.size <= _MAX_BUFFERED_BYTES:
                    task.destination_checksums[algorithm] = task.source_checksums[algorithm]
                elif algorithm and (digest := parse_digest(response, algorithm)):
                    task.destination_checksums[algorithm] = digest

    def _build_verified_put(self, task: FileTask, open_bodies: ExitStack) -> Request:
        url, algorithm = self._server.get_url(task.destination.path), self._algorithm
        if task.size <= _MAX_BUFFERED_BYTES:
            content = self._read_content(task)
            headers = make_digest_header(algorithm, task.source_checksums[algorithm]) if algorithm else {}
            return Request("PUT", url, headers, content)
        body = open_bodies.enter_context(closing(self._generate_chunked_body(task)))
        headers = {"X-Expected-Entity-Length": str(task.size)}
        if algorithm:
            headers |= {"Trailer": "Digest", **make_want_digest_header(algorithm)}
        return Request("PUT", url, headers, body)

    def _put_staging_file(self, task: FileTask) -> None:
        dav, path = self._server.dav, normalize_path(task.staging_path)
        if task.size <= _MAX_BUFFERED_BYTES:
            dav.put(path, self._read_content(task))
            return
        with closing(self._generate_sized_body(task)) as body:
            dav.http.send_request(
                "PUT", dav.resolve_upload_url(path), {"Content-Length": str(task.size)}, body
            )

    def _read_content(self, task: FileTask) -> bytes:
        if task.content is None:
            return b"".join(map(bytes, self._generate_chunks(task)))
        task.attempt_job.add_progress(task.size)
        return task.content

    def _generate_chunks(self, task: FileTask) -> Generator[Bytes, None, None]:
        """Yield the data of `task`. It ends only once the source has been verified."""
        with self._context.open_source(task, self._algorithm) as source:
            with closing(read_ranges(source, [task.window])) as chunks:
                for chunk in chunks:
                    yield chunk
                    task.attempt_job.add_progress(len(chunk))
            if self._algorithm:
                self._context.finish_source(task, source, self._algorithm, self._job)

    def _generate_chunked_body(self, task: FileTask) -> Generator[Bytes | Headers, None, None]:
        yield from self._generate_chunks(task)
        if self._algorithm:
            yield make_digest_header(self._algorithm, task.source_checksums[self._algorithm])

    def _generate_sized_body(self, task: FileTask) -> Generator[Bytes, None, None]:
        """Send the last byte separately: XRootD 5.5 hangs if its buffer fills within the last TLS record."""
        remaining_bytes, last_byte = task.size, b""
        with closing(self._generate_chunks(task)) as chunks:
            for chunk in chunks:
                remaining_bytes -= len(chunk)
                if not remaining_bytes:
                    chunk, last_byte = chunk[:-1], bytes(chunk[-1:])
                yield chunk
        yield last_byte
