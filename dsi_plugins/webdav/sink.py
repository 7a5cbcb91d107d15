"""An upload: a PUT to a staging path, a verification, and a MOVE.

A large file is streamed. If its size is unknown and the store needs one, it is spooled to disk first.
"""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from posixpath import dirname, join

from zlib_ng import zlib_ng

from dsi_plugins.webdav.commit import move_to_target, require_overwrite_support, wait_for_next_timestamp
from dsi_plugins.webdav.dav_client import DavClient
from dsi_plugins.webdav.digests import fetch_digest
from dsi_plugins.webdav.probe import StoreProbe
from dsi_plugins.webdav.streaming_put import StreamingPut
from gftpd.dsi import Bytes, Failure, Sink, Upload

_MAX_BUFFERED_BYTES = 1 << 20
"""A file up to this size is buffered in memory for one PUT, which can be retried and redirected."""
_MAX_DIGEST_REQUEST_BYTES = 1 << 30
"""The store may need longer than `timeout` to compute the digest of a larger file."""


def get_staging_path(path: str, staging_name: str) -> str:
    return join(dirname(path), staging_name)


class FileSink(Sink):
    def __init__(self, dav: DavClient, probe: StoreProbe, path: str, upload: Upload) -> None:
        self._dav, self._http, self._path, self._announced_size = dav, dav.http, path, upload.size
        self._staging_path = get_staging_path(path, upload.stage)
        self._directory = directory = dirname(path)
        probe.require_storable_path(dav, directory, path)
        self._capabilities = capabilities = probe.get_write_capabilities(dav, directory)
        self._expects_new_file = capabilities.move_checks_target
        """Whether `commit` tries a MOVE before it examines the target."""
        is_small = upload.size is not None and upload.size <= _MAX_BUFFERED_BYTES
        if not (is_small and capabilities.move_checks_target and capabilities.has_precise_etags):
            self._check_target(upload.replace)  # for a small file, the check in `commit` suffices
        elif directory not in dav.commit_directories:
            dav.require_directory(directory)
        # Resolved now, so that the store rejects the upload before any data is sent.
        is_large = (upload.size or 0) > _MAX_BUFFERED_BYTES
        self._upload_url = dav.resolve_upload_url(self._staging_path) if is_large else None
        self._buffer = tempfile.SpooledTemporaryFile(_MAX_BUFFERED_BYTES, dir=dav.http.options.spool_dir)  # noqa: SIM115
        self._stream: StreamingPut | None = None
        self._bytes_written = 0
        self._running_adler32 = 1
        """Computed only without TLS, where an upload is verified even if the core has no checksum."""

    def write(self, offset: int, data: Bytes) -> None:
        self._bytes_written += len(data)
        if not self._http.uses_tls:
            self._running_adler32 = zlib_ng.adler32(data, self._running_adler32)
        if offset <= _MAX_BUFFERED_BYTES < self._bytes_written:
            if self._upload_url is not None:
                self._start_stream(self._upload_url, self._announced_size)
            elif self._capabilities.accepts_chunked_put:
                self._start_stream(self._dav.resolve_upload_url(self._staging_path), None)
        spool_limit = self._http.options.spool_limit
        if self._stream is not None:
            self._stream.write(data)
        elif self._bytes_written > max(_MAX_BUFFERED_BYTES, spool_limit):
            raise Failure(f"an upload of unknown size exceeds spool_limit ({spool_limit} bytes)", errno.EFBIG)
        else:
            self._buffer.write(data)

    def commit(self, size: int, adler32: str | None, replace: bool) -> None:
        if not self._http.uses_tls:
            adler32 = adler32 or f"{self._running_adler32:08x}"
        with self._buffer:
            if size > _MAX_BUFFERED_BYTES:
                self._publish_file(self._finish_large_upload(size, adler32), replace)
                return
            self._dav.put(self._staging_path, b"".join(self._read_buffer()))
        self._dav.commit_directories.append(self._directory)
        try:
            etag = "" if self._capabilities.verifies_content_md5 else self._verify_checksum(size, adler32)
            self._publish_file(etag, replace)
        finally:
            self._dav.commit_directories.remove(self._directory)

    def abort(self) -> None:
        self._buffer.close()
        if self._stream is not None:
            self._stream.cancel()
        self._dav.delete_if_exists(self._staging_path)

    def _check_target(self, replace: bool) -> None:
        """Raise if the upload cannot be published, and wait until it would get a new version."""
        existing = self._dav.find_resource(self._path)
        if existing is None:
            self._dav.require_directory(self._directory)
            return
        if existing.is_dir:
            raise IsADirectoryError(errno.EISDIR, self._path)
        self._expects_new_file = False
        if replace:
            require_overwrite_support(self._capabilities)
            if not existing.needs_content_hash:
                wait_for_next_timestamp(existing, self._capabilities.has_precise_etags)

    def _publish_file(self, etag: str, replace: bool) -> None:
        """Move the staging file, whose ETag is `etag` unless that is "", to the target."""
        if self._expects_new_file:
            with suppress(FileExistsError):
                self._dav.move_resource(self._staging_path, self._path, overwrite=False)
                self.published_version = etag if etag and self._capabilities.move_keeps_etag else None
                return
        self.replaced_size = move_to_target(
            self._dav, self._capabilities, self._staging_path, self._path, replace
        )

    def _finish_large_upload(self, size: int, adler32: str | None) -> str:
        """End the PUT and verify the staging file. Return its ETag."""
        stream = self._stream or self._start_stream(self._dav.resolve_upload_url(self._staging_path), size)
        stream.finish_request()
        staged_file = self._dav.find_resource(self._staging_path)
        if staged_file is None or staged_file.size != size:
            stored_size = staged_file.size if staged_file else 0
            raise Failure(f"the WebDAV store holds {stored_size} of the {size} bytes that were uploaded")
        self._verify_checksum(size, adler32)
        if adler32 is not None and self._capabilities.has_precise_etags:
            self._dav.store_adler32(self._staging_path, staged_file.etag, adler32)
        return staged_file.etag

    def _verify_checksum(self, size: int, adler32: str | None) -> str:
        """Compare `adler32` with the store's digest. With neither a digest nor TLS, download the file.

        Return the ETag of that download, or "".
        """
        if adler32 is None:
            return ""
        stored_adler32, etag = None, ""
        if self._capabilities.reports_adler32 and size <= _MAX_DIGEST_REQUEST_BYTES:
            stored_adler32 = fetch_digest(self._http, self._http.get_url(self._staging_path), "adler32")
        if stored_adler32 is None and not self._http.uses_tls:
            stored_adler32, etag = self._dav.download_checksum(self._staging_path)
        if stored_adler32 not in (None, adler32):
            raise Failure(f"the WebDAV store holds data with Adler-32 {stored_adler32}, expected {adler32}")
        return etag

    def _start_stream(self, url: str, size: int | None) -> StreamingPut:
        self._stream = StreamingPut(self._http, url, size)
        for block in self._read_buffer():
            self._stream.write(block)
        return self._stream

    def _read_buffer(self) -> Iterator[bytes]:
        self._buffer.seek(0)
        return iter(lambda: self._buffer.read(_MAX_BUFFERED_BYTES), b"")
