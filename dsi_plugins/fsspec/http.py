"""A read-only connection to an HTTP store, with its own metadata requests.

fsspec reports every URL as a file and every error as a missing file.
"""

import errno
import io
import os
import re
from contextlib import suppress
from html.parser import HTMLParser
from typing import IO, TYPE_CHECKING, cast
from urllib.parse import quote, unquote, urljoin, urlsplit

from aiohttp import ClientResponseError
from fsspec import AbstractFileSystem

from dsi_plugins.fsspec.connections import FileSystemConnection
from dsi_plugins.fsspec.errors import make_os_error
from dsi_plugins.fsspec.versions import Info, get_mtime
from gftpd.dsi import Denied, Unavailable, Unsupported

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_SKIP_BYTES = 1 << 20


class HttpStoreConnection(FileSystemConnection):
    """An HTTP store. Its locations are percent-encoded URLs, so create `fs` with `encoded=True`."""

    has_links = False
    has_cheap_seek = False
    read_only_reason = "an HTTP store is read-only; use the webdav plugin to write"
    unsafe_characters = re.compile(r"[\x00-\x1f\ud800-\udfff\\]")

    def __init__(self, fs: AbstractFileSystem, root: str) -> None:
        super().__init__(fs, quote(root, safe="%/:@?=&+,;[]!$'()*").rstrip("/"))

    def join_location(self, location: str, name: str) -> str:
        return f"{location}/{quote(name, safe='')}"

    def get_name(self, info: Info) -> str:
        return unquote(super().get_name(info))

    def get_info(self, location: str) -> Info:
        """Return the metadata of `location`.

        A URL is a directory if it redirects to a trailing slash or returns a generated HTML page.
        """
        directory_info = {"name": location, "type": "directory", "size": 0}
        try:
            info: Info = self.fs.info(location)
        except FileNotFoundError as error:
            cause = error.__cause__ or error
            if not isinstance(cause, ClientResponseError):
                raise Unavailable(f"cannot connect to the store: {type(cause).__name__}") from None
            if cause.status in (403, 404) and (
                location == self.root or cause.request_info.url.path.endswith("/")
            ):
                return directory_info  # it has no index page
            raise _convert_status(cause.status) from None
        is_index_page = info.get("mimetype") == "text/html" and (
            location == self.root or not self.get_version(info)
        )
        return directory_info if is_index_page or urlsplit(info["url"]).path.endswith("/") else info

    def has_coarse_version(self, info: Info) -> bool:
        """Return True if `info` has an mtime, even with an ETag: nginx derives that from the second."""
        return bool(get_mtime(info))

    def open(self, location: str, mode: str) -> IO[bytes]:
        return cast(IO[bytes], _HttpFile(self.fs, location, self.get_info(location)["size"]))

    def _list_children(self, location: str) -> list[Info]:
        """Return the children that the directory's generated index page links to."""
        directory_url = f"{location}/"
        try:
            page = self.fs.cat_file(directory_url)
        except ClientResponseError as error:
            raise _convert_status(error.status) from None
        except FileNotFoundError:
            raise Unsupported("the store has no index page for this directory") from None
        with suppress(FileNotFoundError, ClientResponseError):
            if self.fs.cat_file(f"{directory_url}index.html") == page:
                raise Unsupported("the store serves index.html instead of a listing of this directory")
        parser = _IndexPageParser(directory_url)
        parser.feed(page.decode(errors="replace"))
        return [info for name in parser.names if (info := self.find_info(self.join_location(location, name)))]


class _IndexPageParser(HTMLParser):
    """Collects the names of the direct children of `directory_url` that a page links to."""

    def __init__(self, directory_url: str) -> None:
        super().__init__()
        self.names: set[str] = set()
        self._directory_url = directory_url

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (href := dict(attrs).get("href")):
            directory, link = urlsplit(self._directory_url), urlsplit(urljoin(self._directory_url, href))
            parent, _, name = unquote(link.path).removesuffix("/").rpartition("/")
            is_child = link.hostname == directory.hostname and f"{parent}/" == unquote(directory.path)
            if is_child and name not in ("", ".", ".."):
                self.names.add(name)


class _HttpFile(io.RawIOBase):
    """Reads with Range requests, or sequentially from one GET if the server ignores Range."""

    def __init__(self, fs: AbstractFileSystem, url: str, size: int) -> None:
        self._fs, self._url, self._size = fs, url, size
        self._position = 0
        self._stream: IO[bytes] | None = None
        self._ranged_file = fs.open(url, cache_type="none", size=size) if size else io.BytesIO()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if position < 0:
            raise make_os_error(errno.EINVAL)
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer).cast("B")
        data = self._read_range(len(view))
        view[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        super().close()

    def _read_range(self, length: int) -> bytes:
        if self._stream is None:
            with suppress(ValueError):  # fsspec's error for a 200 response to a Range request
                self._ranged_file.seek(self._position)
                return bytes(self._ranged_file.read(length))
        if self._stream and self._stream.tell() > self._position:
            self._stream.close()
            self._stream = None
        stream = self._stream = self._stream or self._fs.open(self._url, block_size=0)
        while (gap := self._position - stream.tell()) and stream.read(min(gap, _SKIP_BYTES)):
            pass
        data = bytearray()
        while len(data) < length and (chunk := stream.read(length - len(data))):
            data += chunk
        return bytes(data)


def _convert_status(status: int) -> OSError:
    if status in (404, 410):
        return make_os_error(errno.ENOENT)
    return (Denied if status in (401, 403) else Unavailable)(f"the store responded with HTTP status {status}")
