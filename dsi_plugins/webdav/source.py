"""Ranged reads of one version of a file."""

import errno
import hashlib
import math
import time
from collections.abc import Iterator
from contextlib import suppress

from dsi_plugins.http_connection import Response
from dsi_plugins.range_retry import (
    CHUNK_BYTES,
    IncompleteBodyError,
    read_range_with_retries,
    translate_body_errors,
)
from dsi_plugins.webdav.commit import get_resource, wait_for_next_timestamp
from dsi_plugins.webdav.dav_client import DavClient
from dsi_plugins.webdav.digests import fetch_digest
from dsi_plugins.webdav.errors import is_transient
from dsi_plugins.webdav.probe import CLOCK_TICK_SECONDS
from dsi_plugins.webdav.properties import (
    METADATA_AND_CHECKSUM_QUERY,
    Resource,
    normalize_etag,
    parse_http_date,
)
from gftpd.dsi import Bytes, Changed, Failure, Source, Unavailable

_CHANGED_MESSAGE = "the file was changed on the WebDAV store"
_MAX_PREFETCH_BYTES = 256 << 10
_PREFETCH_HEADERS = {"Range": f"bytes=0-{_MAX_PREFETCH_BYTES - 1}"}


def format_hashed_version(resource: Resource, content: bytes) -> str:
    return f"{resource.version}-{hashlib.blake2s(content, digest_size=12).hexdigest()}"


class FileSource(Source):
    _content: bytes | None = None
    """The whole file, if its version has a content hash."""
    _prefetched_content: bytes | None = None
    """The whole file, if it was downloaded and verified on opening."""
    _was_read = False

    def __init__(self, dav: DavClient, path: str, has_precise_etags: bool) -> None:
        self._dav, self._http, self._path = dav, dav.http, path
        self._has_precise_etags = has_precise_etags
        self._url = dav.http.get_url(path)
        self._resource = self._open_resource()
        if self._resource.is_dir:
            raise IsADirectoryError(errno.EISDIR, path)
        self.size, self.version, self.mtime = (
            self._resource.size,
            self._resource.version,
            self._resource.mtime,
        )
        self.has_weak_version = not (has_precise_etags or self._resource.needs_content_hash)
        if self._resource.needs_content_hash:
            content = b"".join(self.read(0, self.size))
            self.verify()
            self._content, self.version = content, format_hashed_version(self._resource, content)
        elif not (self._resource.etag or self._resource.mtime):
            self.stable_time = math.inf
        elif self._resource.age_seconds < 1 + CLOCK_TICK_SECONDS:  # an ETag may derive from a whole second
            self.stable_time = time.monotonic() + 1 + CLOCK_TICK_SECONDS
        if self.size <= self.piece_size:
            return
        # Otherwise a change between two ranged reads might keep the version.
        wait_for_next_timestamp(self._resource, has_precise_etags)
        if self._supports_ranges():
            self.read_ahead = 4
        else:
            self.piece_size = self.size

    def read(self, offset: int, length: int) -> Iterator[Bytes]:
        self._was_read = True
        if content := self._content or self._prefetched_content:
            return iter([content[offset : offset + length]])
        return read_range_with_retries(self._read_range, offset, offset + length, self._http.options.attempts)

    def verify(self) -> None:
        if self._content is None and self._prefetched_content is None:
            self._check_version()

    def checksum(self, algorithm: str) -> str | None:
        if self._content is not None:
            return None
        if algorithm == "adler32" and self._resource.adler32:
            return self._resource.adler32
        try:
            digest = fetch_digest(self._http, self._url, algorithm)
        except OSError:
            return None  # The core then reads the file, which gives the checksum or the actual error.
        if digest is not None:
            self._check_version()
        return digest

    def remember(self, algorithm: str, value: str) -> None:
        # Only a write runs the probe, so nothing is written to the store of a read-only export.
        if algorithm == "adler32" and self.size > CHUNK_BYTES and self._has_precise_etags:
            self._dav.store_adler32(self._path, self._resource.etag, value)

    def close(self) -> None:
        if self._prefetched_content and not self._was_read:  # as for a cache hit or a stored checksum
            self._dav.expects_small_file = False

    def _check_version(self) -> None:
        current = self._dav.find_resource(self._path)
        if current is None or current.version != self.version:
            raise Changed(_CHANGED_MESSAGE)

    def _open_resource(self) -> Resource:
        """Describe the file. If a small one is expected, download it first, so that one PROPFIND suffices.

        HEAD cannot replace the PROPFIND: a caching proxy would answer it as stale as the GET.
        """
        prefetched = self._prefetch_content() if self._dav.expects_small_file else None
        current = get_resource(self._dav, self._path, METADATA_AND_CHECKSUM_QUERY)
        if prefetched and (prefetched.etag, prefetched.size) == (current.etag, current.size):
            return prefetched  # it has the file's age at the time of the download
        self._prefetched_content = None
        return current

    def _prefetch_content(self) -> Resource | None:
        """Download a small file and describe it. Return None if only PROPFIND can tell what the path is."""
        try:
            with (
                self._http.open("GET", self._url, _PREFETCH_HEADERS, follow_redirects=False) as response,
                suppress(Unavailable),  # `read` repeats an interrupted download
            ):
                content = response.read(_MAX_PREFETCH_BYTES)
                if (resource := _describe_small_file(response)) and resource.size == len(content):
                    self._prefetched_content = content
                    return resource
        except OSError as error:
            if is_transient(error):
                raise
        self._dav.expects_small_file = False
        return None

    def _supports_ranges(self) -> bool:
        with self._http.open("GET", self._url, {"Range": "bytes=0-0"}) as response:
            response.read(1)
            return response.status == 206

    def _read_range(self, offset: int, end: int) -> Iterator[bytes]:
        headers = {"Range": f"bytes={offset}-{end - 1}"}
        try:
            with self._http.open("GET", self._url, headers) as response, translate_body_errors():
                yield from self._read_body(response, offset, end)
        except OSError as error:
            if isinstance(error, IncompleteBodyError) or not isinstance(error, Unavailable):
                self.verify()  # If the file was truncated or deleted, report that as the cause.
            raise

    def _read_body(self, response: Response, offset: int, end: int) -> Iterator[bytes]:
        self._check_headers(response, offset)
        described = _describe_small_file(response) if response.url == self._url else None
        self._dav.expects_small_file = bool(
            described and (described.etag, described.mtime) == (self._resource.etag, self._resource.mtime)
        )
        position = 0 if response.status == 200 else offset  # Status 200 means that Range was ignored.
        while position < end:
            chunk = response.read(min(CHUNK_BYTES, (offset if position < offset else end) - position))
            if not chunk:
                raise Unavailable(f"the WebDAV store's response ended at offset {position}, expected {end}")
            if position >= offset:
                yield chunk
            position += len(chunk)
        if end == self.size and response.length_remaining is None and response.read(1):
            raise Failure(f"the WebDAV store sent more than the file's {self.size} bytes")

    def _check_headers(self, response: Response, offset: int) -> None:
        """Raise unless `response` holds the stored bytes of the opened version, from `offset` or from 0."""
        if response.status == 200:
            total_size = response.headers.get("content-length", "*")
        else:
            byte_range, _, total_size = response.headers.get("content-range", "").partition("/")
            if not byte_range.startswith(f"bytes {offset}-"):
                raise Failure(f"the WebDAV store's Content-Range does not start at the offset {offset}")
        # Apache's AddEncoding labels a stored .gz file, which then still has its stored size.
        is_encoded = response.headers.get("content-encoding", "identity") != "identity"
        if is_encoded and total_size != str(self.size):
            raise Failure("the WebDAV store compresses its response despite Accept-Encoding: identity")
        etag = normalize_etag(response.headers.get("etag", ""))
        is_etag_changed = etag and self._resource.etag and etag != self._resource.etag
        if is_etag_changed or total_size not in ("*", str(self.size)):
            raise Changed(_CHANGED_MESSAGE)


def _describe_small_file(response: Response) -> Resource | None:
    """Return the file that a ranged GET has returned whole, or None if `response` could be anything else.

    For a directory, a store may send an HTML page. Content-Location shows that it chose another file.
    """
    headers, size = response.headers, response.headers.get("content-length", "")
    etag, mtime = normalize_etag(headers.get("etag", "")), parse_http_date(headers.get("last-modified", ""))
    if not (
        response.status == 206
        and etag
        and size.isdecimal()
        and int(size) <= _MAX_PREFETCH_BYTES
        and headers.get("content-range") == f"bytes 0-{int(size) - 1}/{size}"
        and "html" not in headers.get("content-type", "").lower()
        and "content-encoding" not in headers
        and "content-location" not in headers
    ):
        return None
    response_time = parse_http_date(headers.get("date", "")) or time.time()
    return Resource(response.url, False, int(size), mtime, etag, None, response_time - mtime)
