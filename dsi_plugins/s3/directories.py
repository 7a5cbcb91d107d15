"""Emulates directories. A directory is a prefix that has keys; an empty one has a marker object."""

import errno
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import compress, islice
from posixpath import dirname
from typing import NamedTuple

from dsi_plugins.s3.bucket import Bucket, Response, get_etag
from dsi_plugins.s3.probe import StoreProbe
from dsi_plugins.s3.scratch import ScratchSpace
from gftpd.dsi import STAGE_PREFIX, Denied, Entry, Failure, Unsupported

_FALLBACK_MARKER_NAME = f"{STAGE_PREFIX}directory"
"""The marker on a store that cannot keep the usual one, whose key is the prefix itself."""
_MAX_CONCURRENT_PREFIX_CHECKS = 8


class _Commit(NamedTuple):
    directory: str
    path: str


class Directories:
    def __init__(self, bucket: Bucket, scratch: ScratchSpace, probe: StoreProbe) -> None:
        self._bucket, self._scratch, self._probe = bucket, scratch, probe
        self._last_commit = _Commit("/", "/")

    def is_directory(self, path: str) -> bool:
        """Return whether `path` is a directory.

        It sends a listing request even for "/": unlike those of HEAD, its errors name their cause.
        """
        return self._bucket.has_keys(self._bucket.to_prefix(path)) or path == "/"

    def list_entries(self, path: str, on_omitted: Callable[[Entry], None]) -> Iterator[Entry]:
        """Omit the markers, and pass to `on_omitted` the keys such as "a//b" that no path can address."""
        prefix = self._bucket.to_prefix(path)
        for page in self._bucket.list_pages(prefix, Delimiter="/"):
            subprefixes = self._omit_empty_prefixes(
                [item["Prefix"] for item in page.get("CommonPrefixes", ())]
            )
            entries = [
                *(
                    build_file_entry(_to_name(item["Key"], prefix), item["Size"], item)
                    for item in page.get("Contents", ())
                ),
                *(Entry(_to_name(subprefix[:-1], prefix), is_dir=True) for subprefix in subprefixes),
            ]
            for entry in entries:
                if entry.name not in ("", ".", "..", _FALLBACK_MARKER_NAME):
                    yield entry
                elif entry.is_dir or entry.name in (".", ".."):
                    on_omitted(entry)

    def check_file_path(self, path: str) -> None:
        """Raise EISDIR if `path` is a directory, and ENOTDIR if an ancestor is a file.

        If a sibling's commit ends during this call, the ancestors need no request. That commit has checked
        them under its path lock, which then overlaps the caller's, so none can have become a file since.
        """
        earlier_commit = self._last_commit
        if self.is_directory(path):
            raise IsADirectoryError(errno.EISDIR, path)
        commit = self._last_commit
        if commit is earlier_commit or commit.directory != dirname(path):
            self.check_ancestors(path)

    def record_commit(self, path: str) -> None:
        """Record that the file `path` was just published. The caller still holds its path lock."""
        self._last_commit = _Commit(dirname(path), path)

    def check_ancestors(self, path: str) -> None:
        """Raise ENOTDIR if an ancestor of `path` is a file. S3 itself would accept a key below it."""
        while (path := dirname(path)) != "/":
            if dirname(path) != "/" and (self._has_last_committed_file(path) or self.is_directory(path)):
                return  # the ancestors were checked when this directory was created
            if self._bucket.head_object(self._bucket.to_key(path)):
                raise NotADirectoryError(errno.ENOTDIR, path)

    def create_marker(self, path: str) -> None:
        prefix = self._bucket.to_prefix(path)
        has_directory_markers = self._probe.get_capabilities().has_directory_markers
        if has_directory_markers is not False:
            self._scratch.put_object(prefix)
            if has_directory_markers or self.is_directory(path):
                return
            self._bucket.send_request("delete_object", Key=prefix)
        self._scratch.put_object(prefix + _FALLBACK_MARKER_NAME)

    def preserve_parent(self, path: str) -> None:
        """Create a marker for the parent of the deleted `path` if that was the parent's last key."""
        parent = dirname(path)
        if parent != "/" and not self.is_directory(parent):
            self.create_marker(parent)

    def is_empty(self, path: str) -> bool:
        return self._list_markers_if_empty(path) is not None

    def delete_markers(self, path: str) -> None:
        """Remove the empty directory `path`, by no request that could delete another object."""
        if (marker_keys := self._list_markers_if_empty(path)) is None:
            raise OSError(errno.ENOTEMPTY, path)
        is_marker_unsafe = self._probe.get_capabilities().has_directory_markers is False
        if is_marker_unsafe and self._bucket.to_prefix(path) in marker_keys:
            raise Unsupported("this S3 store deletes a directory marker together with the keys below it")
        for key in marker_keys:
            self._bucket.send_request("delete_object", Key=key)
        if self.is_directory(path):
            raise Failure("the S3 store retains the directory after its marker is deleted", errno.ENOTEMPTY)

    def _has_last_committed_file(self, directory: str) -> bool:
        """Return True if the last commit's file exists in `directory`, which is then a directory.

        This HEAD request takes constant time, whereas MinIO reads a whole directory to list its first key.
        """
        commit = self._last_commit
        with suppress(Denied):  # the credential may allow only writes and listings
            return commit.directory == directory and bool(
                self._bucket.head_object(self._bucket.to_key(commit.path))
            )
        return False

    def _list_markers_if_empty(self, path: str) -> list[str] | None:
        """Return the marker keys of the directory `path`, or None if it has any other key."""
        prefix = self._bucket.to_prefix(path)
        keys = list(islice(self._bucket.list_keys(prefix, page_size=3), 3))
        return keys if set(keys) <= {prefix, prefix + _FALLBACK_MARKER_NAME} else None

    def _omit_empty_prefixes(self, prefixes: list[str]) -> list[str]:
        """Filter out prefixes without a current key, which MinIO lists in a versioned bucket."""
        capabilities = self._probe.known_capabilities
        is_inexact = capabilities is not None and capabilities.has_exact_prefixes is False
        if not prefixes or (not is_inexact and self._scratch.is_versioned() is False):
            return prefixes
        with ThreadPoolExecutor(_MAX_CONCURRENT_PREFIX_CHECKS, "s3-list") as pool:
            return list(compress(prefixes, pool.map(self._bucket.has_keys, prefixes)))


def build_file_entry(name: str, size: int, metadata: Response) -> Entry:
    return Entry(name, size=size, mtime=get_mtime(metadata), version=get_etag(metadata))


def get_mtime(metadata: Response) -> int:
    """Return the time in whole seconds: a listing has milliseconds, and a HEAD response does not."""
    return int(metadata["LastModified"].timestamp())


def _to_name(key: str, prefix: str) -> str:
    name = key[len(prefix) :]
    if not key.startswith(prefix) or "/" in name:
        raise Failure("the S3 store listed a key that does not match the requested prefix and delimiter")
    return name
