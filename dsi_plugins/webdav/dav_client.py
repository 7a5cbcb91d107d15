"""The WebDAV methods by export path, with workarounds for the differences between stores."""

import errno
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from posixpath import dirname, join
from typing import NamedTuple
from urllib.parse import unquote, urlsplit
from uuid import uuid4

from zlib_ng import zlib_ng

from dsi_plugins.range_retry import CHUNK_BYTES
from dsi_plugins.webdav.digests import make_content_md5_header
from dsi_plugins.webdav.http_client import HttpClient, get_redirect_url
from dsi_plugins.webdav.properties import (
    METADATA_QUERY,
    XML_HEADERS,
    Resource,
    build_checksum_update,
    normalize_etag,
    parse_http_date,
    parse_multistatus,
)
from gftpd.dsi import STAGE_PREFIX, Denied, Entry, Failure, Invalid


class DownloadedChecksum(NamedTuple):
    adler32: str
    etag: str
    """That of the response, or "" if it has none."""


def make_temporary_path(sibling_path: str) -> str:
    """Return an unused path with a reserved name, in the directory of `sibling_path`."""
    return join(dirname(sibling_path.rstrip("/")), STAGE_PREFIX + uuid4().hex)


class DavClient:
    """Sends WebDAV requests. To move or delete a directory, end its path with a slash."""

    def __init__(self, http: HttpClient) -> None:
        self.http = http
        self.expects_small_file = False
        """Whether the last download was of a small file, whose GET response described it as PROPFIND does."""
        self.commit_directories: list[str] = []
        """The directory of each running commit with a staging file. The path lock prevents its removal."""
        self._decodes_destination: bool | None = None

    def find_resource(self, path: str, query: bytes = METADATA_QUERY) -> Resource | None:
        """Return the resource at `path`, or None if there is none."""
        try:
            resources = [resource for name, resource in self._send_propfind(path, "0", query) if name is None]
        except FileNotFoundError:
            resources = []
        except (Invalid, Denied):  # The responses of Apache and lighttpd to a path below a file.
            if path != "/" and (parent := self.find_resource(dirname(path))) and not parent.is_dir:
                raise NotADirectoryError(errno.ENOTDIR, path) from None
            raise
        if path == "/" and not (resources and resources[0].is_dir):
            raise Failure("the WebDAV store has no collection at the export's url")
        return resources[0] if resources else None

    def require_directory(self, path: str) -> None:
        resource = self.find_resource(path)
        if resource is None or not resource.is_dir:
            raise OSError(errno.ENOTDIR if resource else errno.ENOENT, path)

    def list_directory(self, path: str) -> Iterator[Entry]:
        is_response_empty = True
        for name, resource in self._send_propfind(path.rstrip("/") + "/", "1", METADATA_QUERY):
            is_response_empty = False
            if name is not None:
                yield resource.to_entry(name)
            elif not resource.is_dir:
                raise NotADirectoryError(errno.ENOTDIR, path)
        if is_response_empty:
            raise Failure("the WebDAV store's listing is incomplete: it omits the collection itself")

    def make_collection(self, path: str) -> None:
        self.http.send_request("MKCOL", self.http.get_url(path + "/"))

    def put(self, path: str, data: bytes) -> None:
        self.http.send_request("PUT", self.http.get_url(path), make_content_md5_header(data), data)

    def resolve_upload_url(self, path: str) -> str:
        """Create `path` empty, and return the URL to which a streamed PUT must go.

        A streamed body cannot be sent twice, so this request receives any redirect or rejection first.
        """
        url = self.http.get_url(path)
        return get_redirect_url(url, self.http.send_request("PUT", url, body=b"", follow_redirects=False))

    def read_file(self, path: str) -> Generator[bytes, None, None]:
        with self.http.open("GET", self.http.get_url(path)) as response:
            yield from iter(lambda: response.read(CHUNK_BYTES), b"")

    def download_checksum(self, path: str) -> DownloadedChecksum:
        checksum = 1
        with self.http.open("GET", self.http.get_url(path)) as response:
            while chunk := response.read(CHUNK_BYTES):
                checksum = zlib_ng.adler32(chunk, checksum)
        return DownloadedChecksum(f"{checksum:08x}", normalize_etag(response.headers.get("etag", "")))

    def store_adler32(self, path: str, etag: str, adler32: str) -> None:
        with suppress(OSError):  # Many stores have no custom properties, and it can be recomputed.
            body = build_checksum_update(adler32, etag)
            self.http.send_request("PROPPATCH", self.http.get_url(path), XML_HEADERS, body)

    def delete_resource(self, path: str) -> None:
        """Send DELETE. For a directory, most stores also delete its contents."""
        if self.http.send_request("DELETE", self.http.get_url(path)).status == 207:
            raise Failure("the WebDAV store's DELETE failed for some resources (HTTP 207)")

    def delete_if_exists(self, path: str) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            self.delete_resource(path)

    def delete_tree(self, path: str) -> None:
        """Delete the directory `path` recursively. It must hold nothing but gftpd's temporary files."""
        try:
            self.delete_resource(path + "/")
        except OSError:  # XRootD deletes only empty directories.
            for entry in list(self.list_directory(path)):
                with suppress(FileNotFoundError):
                    (self.delete_tree if entry.is_dir else self.delete_resource)(join(path, entry.name))
            self.delete_resource(path + "/")

    def move_resource(self, path: str, target: str, overwrite: bool) -> None:
        """Send MOVE. Check `target` first: XRootD ignores `overwrite`, and lighttpd enters a directory."""
        self._send_move(path, self._get_destination_header(target), overwrite)

    def _send_move(self, path: str, destination: str, overwrite: bool) -> None:
        headers = {"Destination": destination, "Overwrite": "T" if overwrite else "F"}
        if self.http.send_request("MOVE", self.http.get_url(path), headers).status == 207:
            raise Failure("the WebDAV store's MOVE failed for some resources (HTTP 207)")

    def _send_propfind(self, path: str, depth: str, query: bytes) -> Iterator[tuple[str | None, Resource]]:
        """Yield each resource with its name within `path`, or with None if it is `path` itself."""
        url = self.http.get_url(path)
        with self.http.open("PROPFIND", url, XML_HEADERS | {"Depth": depth}, query) as response:
            # The store's clock sets modification times, so ages are measured with it where possible.
            response_time = parse_http_date(response.headers.get("date", "")) or time.time()
            request_paths = [
                _decode_segments(_split_href(request_url)) for request_url in (url, response.url)
            ]
            for resource in parse_multistatus(response, response_time):
                yield self._match_href(resource.href, request_paths, path, depth), resource

    def _match_href(self, href: str, request_paths: list[list[str]], path: str, depth: str) -> str | None:
        """Return the child name that `href` refers to, or None if it is one of `request_paths`."""
        segments = _split_href(href)
        # Some versions of XRootD do not encode hrefs, so the undecoded form is tried too.
        for candidate in (_decode_segments(segments), segments) if href else ():
            if candidate in request_paths:
                return None
            if depth == "1" and candidate[:-1] in request_paths:
                name = self._decode_name(path, segments[-1])
                if name not in (".", "..") and "/" not in name:
                    return name
        raise Failure("the WebDAV store's PROPFIND response has an href that does not match the request")

    def _decode_name(self, directory: str, segment: str) -> str:
        """Percent-decode `segment`, unless XRootD has a file of that literal name in `directory`."""
        name = unquote(segment, errors="surrogateescape")
        if name != segment and self.http.is_xrootd and self.find_resource(directory + segment):
            return segment
        return name

    def _get_destination_header(self, target: str) -> str:
        """Return the URL of `target`, unencoded for the versions of XRootD that do not decode this header."""
        url = self.http.get_url(target)
        if "%" not in url or not self.http.is_xrootd:
            return url
        if self._decodes_destination is None:
            self._decodes_destination = self._probe_destination_decoding(make_temporary_path(target))
        # The empty query stops XRootD from trimming trailing spaces and non-ASCII bytes.
        return url if self._decodes_destination else unquote(url, "latin-1") + "?"

    def _probe_destination_decoding(self, path: str) -> bool:
        decoded_path, undecoded_path = path + "-", path + "%2D"
        self.put(path, b"")
        try:
            self._send_move(path, unquote(self.http.get_url(path), "latin-1") + "%2D", overwrite=True)
            return self.find_resource(decoded_path) is not None
        finally:
            for scratch_path in (path, decoded_path, undecoded_path):
                self.delete_if_exists(scratch_path)


def _split_href(href: str) -> list[str]:
    """Return the non-empty path segments of a URL or path. Stores collapse repeated slashes."""
    path = href if href.startswith("/") else urlsplit(href).path
    return [segment for segment in path.split("/") if segment]


def _decode_segments(segments: list[str]) -> list[str]:
    return [unquote(segment, errors="surrogateescape") for segment in segments]
