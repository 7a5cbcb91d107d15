"""The files of a WebDAV or HTTP server, accessed through the WebDAV plugin's client."""

import errno
import posixpath
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby

from dsi_plugins.http_connection import Response
from dsi_plugins.webdav.digests import make_want_digest_header, parse_digest
from dsi_plugins.webdav.http_client import Request
from dsi_plugins.webdav.plugin import WebDAV
from dsi_plugins.webdav.properties import XML_HEADERS
from dsi_plugins.webdav.source import FileSource
from gftpd.client.errors import ErrorWithHint, make_changed_error, make_checksum_error
from gftpd.client.file_task import MAX_PRELOADED_BYTES, FileRange, FileTask
from gftpd.client.jobs import map_concurrently
from gftpd.client.storage.base import (
    BatchLimits,
    CopyStorage,
    DirectoryListing,
    RecallPoller,
    get_unpipelined_limits,
    normalize_path,
)
from gftpd.client.storage.http_client import UserDavClient, UserHttpClient
from gftpd.client.storage.sources import compute_buffer_checksum
from gftpd.client.storage.tape_api import start_tape_recall
from gftpd.dsi import Entry, Failure, RemoveDirectory, Source
from gftpd.runtime.job import Job

_SET_TIME_DOCUMENT = (
    b'<?xml version="1.0"?><propertyupdate xmlns="DAV:"><set><prop>'
    b"<lastmodified>%d</lastmodified></prop></set></propertyupdate>"
)
_MAX_MULTISTATUS_BYTES = 16 << 10
_MAX_XROOTD_CHECKSUMS = 3
_MAX_READ_BACK_BYTES = 1 << 20
_INTERLEAVED_CONNECTIONS = 8
_INTERLEAVED_BATCH_FILES = 64
_LAN_CONNECT_SECONDS = 0.002


class HttpStorage(CopyStorage):
    protocol = "http"

    def __init__(self, http: UserHttpClient) -> None:
        self.http, self.dav = http, UserDavClient(http)
        self._xrootd_checksum_slots = threading.Semaphore(_MAX_XROOTD_CHECKSUMS)

    def close(self) -> None:
        self.http.close()

    def get_url(self, path: str) -> str:
        return self.http.get_url(normalize_path(path))

    def send_requests(self, requests: Iterable[Request]) -> Iterator[Response]:
        """Yield the response to each request, and raise the first error. Only gftpd gets a pipeline."""
        if self.http.is_gftpd:
            yield from self.http.send_pipelined(requests)
            return
        for request in requests:
            with ExitStack() as stack:
                if self.http.is_xrootd and "Want-Digest" in request.headers:
                    yield self._request_xrootd_checksum(request, stack)
                else:
                    yield stack.enter_context(self.http.open(*request))

    def _request_xrootd_checksum(self, request: Request, stack: ExitStack) -> Response:
        """Open a request for which XRootD may start a checksum job. A full table of jobs crashes 5.5."""
        with self._xrootd_checksum_slots:
            return stack.enter_context(self.http.open(*request))

    def get_batch_limits(self, job: Job) -> BatchLimits:
        if not self.http.is_gftpd:
            limits = get_unpipelined_limits(self.http.min_connect_seconds)
            # Interleaved connections are idle at the end of each step of a batch.
            return limits._replace(max_files=_INTERLEAVED_BATCH_FILES) if self._should_interleave else limits
        # A pipeline hides the latency of requests, but only more connections shorten TCP's slow start.
        return BatchLimits(min(4 + int(self.http.min_connect_seconds / 0.002), 64), 16, 256, 1 << 20)

    @property
    def _should_interleave(self) -> bool:
        """True for a nearby XRootD, where threads that contend for the interpreter would limit the speed."""
        http = self.http
        return http.can_interleave and http.is_xrootd and http.min_connect_seconds < _LAN_CONNECT_SECONDS

    def get_connection_count(self, tasks: Sequence[FileTask]) -> int:
        if self._should_interleave and all(task.is_preloaded and not task.source.server for task in tasks):
            return min(len(tasks), _INTERLEAVED_CONNECTIONS)
        return 1

    def send_interleaved(
        self, tasks: Sequence[FileTask], build_request: Callable[[FileTask, str], Request], job: Job
    ) -> Iterator[tuple[FileTask, bytes | None]]:
        """Send a request for each staging URL. Yield each task with its response body.

        The tasks that the caller must handle one at a time come last, with None.
        """
        remaining_tasks = dict(enumerate(tasks))
        if (connection_count := self.get_connection_count(tasks)) > 1:
            job.raise_if_failed()
            requests = map(build_request, tasks, self._get_staging_urls(tasks))
            responses = self.http.send_interleaved(requests, connection_count, MAX_PRELOADED_BYTES, job)
            for index, body in responses:
                yield remaining_tasks.pop(index), body
        for task in remaining_tasks.values():
            job.raise_if_failed()
            yield task, None

    def _get_staging_urls(self, tasks: Sequence[FileTask]) -> Iterator[str]:
        """Yield the URL of each staging file. Only its directory needs escapes."""
        for directory, group in groupby(tasks, lambda task: task.destination.path.rpartition("/")[0]):
            directory_url = self.get_url(directory).removesuffix("/")
            yield from (f"{directory_url}/{task.staging_name}" for task in group)

    def send_ping(self, path: str, job: Job) -> None:
        self.http.send_request("OPTIONS", self.get_url(path))

    def stat(self, path: str, job: Job) -> Entry:
        path = normalize_path(path)
        if (resource := self.dav.find_resource(path)) is None:
            raise Failure(errno=errno.ENOENT)
        return resource.to_entry(posixpath.basename(path))

    def listdir(self, path: str, job: Job) -> DirectoryListing:
        return DirectoryListing(list(self.dav.list_directory(normalize_path(path))), {})

    @contextmanager
    def open_source(self, file_range: FileRange) -> Iterator[Source]:
        source = FileSource(self.dav, normalize_path(file_range.path), has_precise_etags=self.http.is_gftpd)
        # The entry of a small file without an ETag has no version.
        if (file_range.version and file_range.version != source.version) or file_range.size not in (
            None,
            source.size,
        ):
            raise make_changed_error()
        yield source

    def load_contents(self, tasks: Sequence[FileTask], algorithm: str | None, job: Job) -> None:
        """Download each whole file with one GET, whose response also has its checksum."""
        headers = make_want_digest_header(algorithm) if algorithm else {}
        requests = [Request("GET", self.get_url(task.source.path), headers) for task in tasks]
        for response, task in zip(self.send_requests(requests), tasks, strict=True):
            job.raise_if_failed()
            content = _read_whole_body(response, task.size)
            if algorithm:
                value, expected = (
                    compute_buffer_checksum(content, algorithm),
                    parse_digest(response, algorithm),
                )
                if expected is None and not self.http.uses_tls:
                    [expected] = self.get_checksums([task.source_range], algorithm, job)
                if expected is not None and expected != value:
                    raise make_checksum_error(algorithm, expected, value)
                task.source_checksums[algorithm] = value
            task.content = content

    def get_checksums(self, file_ranges: Sequence[FileRange], algorithm: str, job: Job) -> list[str]:
        """Ask the server for the checksums. A file for which it reports none is downloaded."""
        digests = self.fetch_digests(file_ranges, algorithm)
        return [
            digest or self._read_checksum(file_range, algorithm, job)
            for file_range, digest in zip(file_ranges, digests, strict=True)
        ]

    def get_staged_checksums(self, tasks: Sequence[FileTask], algorithm: str, job: Job) -> list[str]:
        """Download a small staging file, which costs one request whether or not the server has checksums."""
        checksums = {}
        for task, content in self.send_interleaved(tasks, lambda _, url: Request("GET", url, {}), job):
            if content is None and (task.size > _MAX_READ_BACK_BYTES or self.http.is_gftpd):
                [checksums[task]] = super().get_staged_checksums([task], algorithm, job)
                continue
            if content is None:
                with self.http.open("GET", self.get_url(task.staging_path)) as response:
                    content = response.read(task.size + 1) + response.read(1)
            checksums[task] = compute_buffer_checksum(content, algorithm)
        return [checksums[task] for task in tasks]

    def fetch_digests(self, file_ranges: Sequence[FileRange], algorithm: str) -> list[str | None]:
        """Return the checksum that the server reports for each of `file_ranges`, or None."""
        if not file_ranges or any(file_range.window for file_range in file_ranges):
            return [None] * len(file_ranges)
        headers = make_want_digest_header(algorithm)
        requests = [Request("HEAD", self.get_url(file_range.path), headers) for file_range in file_ranges]
        return [parse_digest(response, algorithm) for response in self.send_requests(requests)]

    def get_source_checksum(
        self, source: Source, file_range: FileRange, algorithm: str, read_value: str | None, job: Job
    ) -> str:
        """Prefer the server's checksum. Without one, only TLS shows that the bytes read are those stored."""
        [stored_value] = self.fetch_digests([file_range], algorithm)
        trusted_value = stored_value or (read_value if self.http.uses_tls else None)
        return trusted_value or self._read_checksum(file_range, algorithm, job)

    def has_server_side_staging(self, job: Job) -> bool:
        return self.http.is_gftpd

    def creates_parent_directories(self, job: Job) -> bool:
        return self.http.is_gftpd or self.http.is_xrootd

    def publish_files(self, tasks: Sequence[FileTask], job: Job) -> Iterator[FileTask]:
        def build_request(task: FileTask, staging_url: str) -> Request:
            return self.dav.build_move_request(staging_url, normalize_path(task.destination.path))

        if self.http.is_gftpd:
            yield from tasks
            return
        for task, body in self.send_interleaved(tasks, build_request, job):
            try:
                if body is None:
                    self._publish_file(task, job)
            except FileNotFoundError:
                task.is_confirmed = False  # upload it again: an earlier MOVE may have lost its response
                raise
            yield task

    def _publish_file(self, task: FileTask, job: Job) -> None:
        path, target = normalize_path(task.staging_path), normalize_path(task.destination.path)
        if self.http.is_xrootd:  # its MOVE is rename(2), which cannot replace a directory with a file
            self.dav.move_resource(path, target, overwrite=True)
        else:
            self._move_resource(path, target, is_dir=False)

    def discard(self, tasks: Sequence[FileTask], job: Job) -> None:
        if not self.http.is_gftpd:
            for task in tasks:
                self.dav.delete_if_exists(normalize_path(task.staging_path))

    def can_set_times(self, job: Job) -> bool:
        return self.http.is_gftpd

    def set_times(self, tasks: Sequence[FileTask], job: Job) -> None:
        requests = [
            Request(
                "PROPPATCH",
                self.get_url(task.destination.path),
                XML_HEADERS,
                _SET_TIME_DOCUMENT % task.entry.mtime,
            )
            for task in tasks
        ]
        for response in self.send_requests(requests):
            if b" 200 OK<" not in response.read(_MAX_MULTISTATUS_BYTES):
                message = "the file is stored, but the server cannot set its time; omit --preserve-times"
                raise ErrorWithHint(message, errno.ENOTSUP)

    def make_directory(self, path: str, job: Job) -> None:
        if self.find_entry(path, job) is None:  # XRootD and rclone accept MKCOL of an existing directory
            try:
                return self.dav.make_collection(normalize_path(path))
            except OSError:
                if self.find_entry(path, job) is None:
                    raise
        raise Failure(errno=errno.EEXIST)

    def remove_directory(self, path: str, job: Job) -> None:
        path = normalize_path(path)
        if not (self.http.is_gftpd or self.http.is_xrootd):  # its listings may omit names
            WebDAV(self.http.options, self.dav).command(RemoveDirectory(path))
        elif not self.stat(path, job).is_dir:
            raise Failure(errno=errno.ENOTDIR)
        elif self.listdir(path, job).entries:
            raise Failure(errno=errno.ENOTEMPTY)
        else:
            self.dav.delete_resource(path)

    def remove_file(self, path: str, job: Job) -> None:
        if self.stat(path, job).is_dir:  # DELETE would be recursive
            raise Failure(errno=errno.EISDIR)
        self.dav.delete_resource(normalize_path(path))

    def remove_tree(self, path: str, job: Job) -> None:
        path = normalize_path(path)
        if not (self.http.is_gftpd or self.http.is_xrootd):
            self.dav.delete_resource(path + "/" * self.stat(path, job).is_dir)
            return
        try:
            self.dav.delete_resource(path)
        except OSError as error:
            # XRootD deletes only empty directories. A link gives another error, so it is not entered.
            if error.errno != errno.ENOTEMPTY:
                raise
            entries = self.listdir(path, job).entries
            file_paths = [posixpath.join(path, entry.name) for entry in entries if not entry.is_dir]
            map_concurrently(self.dav.delete_resource, file_paths)
            for entry in entries:
                if entry.is_dir:
                    self.remove_tree(posixpath.join(path, entry.name), job)
            self.dav.delete_resource(path)

    def rename(self, path: str, target: str, job: Job) -> None:
        is_dir, path, target = self.stat(path, job).is_dir, normalize_path(path), normalize_path(target)
        if path != target:
            self._move_resource(path, target, is_dir)

    def start_recall(self, paths: Sequence[str], job: Job) -> RecallPoller:
        poller = start_tape_recall(self.http, [normalize_path(path) for path in paths])
        return poller or super().start_recall(paths, job)

    def _move_resource(self, path: str, target: str, is_dir: bool) -> None:
        """Send MOVE. Only a file may replace a file, since an overwrite deletes a directory's contents."""
        existing = self.dav.find_resource(target)
        if existing and (existing.is_dir or is_dir):
            raise Failure(errno=errno.EEXIST if is_dir else errno.EISDIR)
        self.dav.move_resource(path + "/" * is_dir, target + "/" * is_dir, overwrite=existing is not None)


def _read_whole_body(response: Response, size: int) -> bytes:
    content = response.read(size + 1)
    if response.read(1) or len(content) != size:  # the second read raises if the connection was lost
        raise make_changed_error()
    return content
