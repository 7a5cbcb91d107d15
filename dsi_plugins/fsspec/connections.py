"""One connection to a store. Subclasses add what fsspec's common methods lack."""

import errno
import posixpath
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

from fsspec import AbstractFileSystem

from dsi_plugins.fsspec import versions
from dsi_plugins.fsspec.errors import make_os_error, wrap_store_errors
from dsi_plugins.fsspec.versions import MTIME_RESOLUTION_SECONDS, Info, get_mtime
from gftpd.dsi import Changed, Denied, Unsupported

_MAX_MTIME_ADVANCE_SECONDS = 3600
"""An mtime further in the future was set deliberately, so the next version does not inherit it."""


class SmallFile(NamedTuple):
    contents: list[bytes]
    """The whole file, once for each read."""
    info: Info | None
    """Its metadata after the reads."""


def is_file_or_directory(info: Info) -> bool:
    return info["type"] in ("file", "directory") and not info.get("islink")


class FileSystemConnection:
    """Any fsspec file system. One thread uses it at a time, because many are not thread-safe.

    A `location` is the store's name for a file: a path or URL that starts with `root`.
    """

    is_posix = False
    """Whether files accept writes at any offset, and can be synced and renamed safely."""
    has_links = True
    """Whether each component of a path must be checked for a symbolic link."""
    has_cheap_seek = True
    read_only_reason: str | None = None
    unsafe_characters = re.compile(r"[\x00-\x1f\ud800-\udfff\\?#%*\[]|::")
    """Characters that some implementation parses as syntax, so that it would access another file."""

    def __init__(self, fs: AbstractFileSystem, root: str) -> None:
        self.fs = fs
        self.root = root
        self.last_synced_directory: str | None = None
        self._is_broken = False

    @contextmanager
    def track_errors(self) -> Iterator[None]:
        """Convert errors, and mark the connection unusable unless the error is a reply from the store."""
        try:
            with wrap_store_errors():
                yield
        except OSError as error:
            is_converted = not isinstance(error.__cause__, OSError | None)
            self._is_broken |= is_converted or isinstance(error, TimeoutError | ConnectionError)
            raise

    def is_usable(self) -> bool:
        return not self._is_broken

    def close(self) -> None:
        pass

    def join_location(self, location: str, name: str) -> str:
        return posixpath.join(location, name)

    def get_name(self, info: Info) -> str:
        return posixpath.basename(str(info["name"]).rstrip("/"))

    def get_info(self, location: str) -> Info:
        self.fs.dircache.clear()  # other clients change the store too
        return self._add_mtime(self.fs.info(location))

    def find_info(self, location: str) -> Info | None:
        """Return the metadata of `location`, or None if it does not exist."""
        with suppress(FileNotFoundError, NotADirectoryError), self.track_errors():
            return self.get_info(location)
        return None

    def find_infos(self, locations: Sequence[str]) -> Iterator[Info | None]:
        """Yield the result of `find_info` for each location. An error is raised only when it is reached."""
        return map(self.find_info, locations)

    def wait_for_stable_version(self, location: str, info: Info) -> None:
        """If the whole-second time in `info` is the current second, wait until it ends."""
        delay = get_mtime(info) + MTIME_RESOLUTION_SECONDS - time.time()
        if self.has_coarse_version(info) and 0 < delay < 2 * MTIME_RESOLUTION_SECONDS:
            self.get_stable_time(location, info)  # records the version's first-seen time
            time.sleep(delay)
            if self.get_version(self.get_info(location)) != self.get_version(info):
                raise Changed("the file is still being written")

    def list_directory(self, location: str) -> list[Info]:
        if self.get_info(location)["type"] != "directory":
            raise make_os_error(errno.ENOTDIR)
        return self._list_children(location)

    def read_link(self, location: str) -> str:
        raise Denied("this storage serves no links or special files")

    def get_version(self, info: Info) -> str:
        return versions.make_version(info)

    def has_coarse_version(self, info: Info) -> bool:
        """Return whether a write within the second of the file's time may leave its version unchanged."""
        return get_mtime(info).is_integer() and not versions.has_content_id(info)

    def get_stable_time(self, location: str, info: Info) -> float:
        """Return the `time.monotonic` value after which every write changes the file's version."""
        if not self.has_coarse_version(info):
            return 0.0
        return versions.get_stable_time((location, self.get_version(info)), get_mtime(info))

    def open(self, location: str, mode: str) -> IO[bytes]:
        file: IO[bytes] = self.fs.open(location, mode)
        return file

    def read_small_file(self, location: str, size: int, read_count: int) -> SmallFile | None:
        """Read all `size` bytes `read_count` times by pipelined requests, or else return None."""
        return None

    def publish_new_file(
        self, file: IO[bytes], location: str, target: str, size: int, replace: bool
    ) -> Info | None:
        """Sync and close `file`, and rename it durably, by pipelined requests. Return its metadata.

        Return None and leave it open if `target` exists, its size is not `size`, or there is no pipelining.
        """
        return None

    def sync_file(self, file: IO[bytes]) -> None:
        """Flush `file` to stable storage. fsspec itself offers nothing but closing it."""

    def sync_directory(self, location: str) -> None:
        pass

    def copy_permissions(self, location: str, old_info: Info) -> None:
        """Give a file the mode and group of the one that it will replace."""

    def set_mtime(self, location: str, mtime: int) -> None:
        raise Unsupported("this storage would give the new file the version of the one that it replaces")

    def delete_file(self, location: str) -> None:
        with self.track_errors():
            self.fs.rm_file(location)  # `rm` would expand wildcards

    def make_directory(self, location: str) -> None:
        self.fs.mkdir(location, create_parents=False)

    def remove_directory(self, location: str) -> None:
        self.fs.rmdir(location)

    def rename(self, location: str, target: str, replace: bool) -> None:
        if not replace:
            raise Unsupported("this storage cannot rename without replacing")
        self.fs.mv(location, target)

    def ensure_new_version(self, location: str, old_info: Info) -> None:
        """Advance a file's time if its size and second equal those of the file that it will replace."""
        if self.has_coarse_version(old_info) and (
            self.get_version(old_info) == self.get_version(self.get_info(location))
        ):
            self.set_mtime(location, int(get_mtime(old_info)) + 1)

    def advance_mtime_past(self, location: str, old_info: Info) -> None:
        """Give an uploaded file a later second than the file that it will replace, if the store allows it.

        Otherwise three uploads within a second could give the third the version of the first.
        """
        if self.has_coarse_version(old_info):
            old_mtime = int(get_mtime(old_info))
            if 0 <= old_mtime - get_mtime(self.get_info(location)) < _MAX_MTIME_ADVANCE_SECONDS:
                with suppress(Unsupported):
                    self.set_mtime(location, old_mtime + 1)

    def _list_children(self, location: str) -> list[Info]:
        infos = self.fs.ls(location, detail=True)
        # Object stores list the directory's own marker.
        return [self._add_mtime(info) for info in infos if info["name"].rstrip("/") != location.rstrip("/")]

    def _add_mtime(self, info: Info) -> Info:
        """Add the time from `modified` for implementations that omit it from `info`, such as memory://."""
        if info["type"] == "file" and not self.get_version(info):
            with suppress(NotImplementedError, KeyError, TypeError, FileNotFoundError):
                if (modified := self.fs.modified(info["name"])).timestamp():
                    return {**info, "mtime": modified}
        return info


class ArchiveConnection(FileSystemConnection):
    """The members of one version of an archive, which is the root file of another connection."""

    has_cheap_seek = False
    read_only_reason = "an archive is read-only"
    unsafe_characters = re.compile("\0")

    def __init__(
        self, fs: AbstractFileSystem, root: str, parent: FileSystemConnection, archive_info: Info
    ) -> None:
        super().__init__(fs, root)
        self._parent, self._archive_info = parent, archive_info
        self._archive_version = parent.get_version(archive_info)

    def is_usable(self) -> bool:
        info = super().is_usable() and self._parent.is_usable() and self._parent.find_info(self._parent.root)
        return bool(info and self._parent.get_version(info) == self._archive_version)

    def get_version(self, info: Info) -> str:
        return self._archive_version

    def get_stable_time(self, location: str, info: Info) -> float:
        return self._parent.get_stable_time(self._parent.root, self._archive_info)

    def close(self) -> None:
        self._parent.close()
