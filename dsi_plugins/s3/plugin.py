"""The DSI that presents a bucket as a tree of files."""

import errno
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from posixpath import basename

from dsi_plugins.s3.bucket import SMALL_OBJECT_BYTES, Bucket, Response
from dsi_plugins.s3.directories import build_file_entry
from dsi_plugins.s3.glacier import get_object_locality, map_paths_concurrently, restore_object
from dsi_plugins.s3.options import S3Options
from dsi_plugins.s3.rename import ObjectRename
from dsi_plugins.s3.report import report_capabilities
from dsi_plugins.s3.sink import ObjectSink, discard_staged_upload
from dsi_plugins.s3.source import ObjectSource, ScrubSource
from dsi_plugins.s3.store import ObjectStore
from gftpd.dsi import (
    DSI,
    STAGE_PREFIX,
    Capability,
    Command,
    Delete,
    Denied,
    DiscardStage,
    Entry,
    Invalid,
    Locality,
    MakeDirectory,
    RemoveDirectory,
    Rename,
    Sink,
    Source,
    Space,
    Unsupported,
    Upload,
)


class S3(DSI):
    """Objects in an S3 bucket."""

    options_type = S3Options
    needs_read_lock = True  # a rename is a copy and a delete
    reports_space_changes = True

    def __init__(self, options: S3Options) -> None:
        super().__init__(options)
        self._store = ObjectStore(options)
        self._bucket, self._directories = self._store.bucket, self._store.directories

    @property
    def bucket(self) -> Bucket:
        """The requests to the store, for gftpd's client, which emulates no directories."""
        return self._bucket

    def close(self) -> None:
        self._bucket.close()

    def probe(self, writable: bool) -> Sequence[Capability]:
        return report_capabilities(self._store, writable)

    def check_writable(self) -> None:
        """Start a multipart upload and abort it, which creates no object or version."""
        key = self._bucket.to_key(f"/{STAGE_PREFIX}write-check")
        upload_id = self._bucket.send_request("create_multipart_upload", Key=key)["UploadId"]
        with suppress(Denied):
            self._store.publisher.abort_upload(key, upload_id)

    def stat(self, path: str) -> Entry:
        if metadata := self._get_file_metadata(path):
            return build_file_entry(basename(path), metadata["ContentLength"], metadata)
        if self._directories.is_directory(path):
            return Entry(basename(path), is_dir=True)
        raise FileNotFoundError(errno.ENOENT, path)

    def listdir(self, path: str, on_omitted: Callable[[Entry], None] = lambda _: None) -> Iterator[Entry]:
        """gftpd's client passes `on_omitted`, which receives the entries that no path can address."""
        is_empty = True
        for entry in self._directories.list_entries(path, on_omitted):
            is_empty = False
            yield entry
        if is_empty and path != "/" and not self._directories.is_directory(path):
            raise self._build_not_directory_error(path)

    def open_for_scrub(self, path: str) -> Source:
        return ScrubSource(self._store, self._bucket.to_key(path))

    def send(self, path: str) -> Source:
        if path != "/":
            with suppress(FileNotFoundError):
                source = ObjectSource(self._store, self._bucket.to_key(path))
                if not self._store.names.is_alias(path):
                    return source
        raise self._build_not_file_error(path)

    def recv(self, path: str, upload: Upload) -> Sink:
        self._store.names.check_new_path(path)
        if upload.size is None or upload.size > SMALL_OBJECT_BYTES:
            self._directories.check_file_path(path)  # commit repeats it, which suffices for a small file
        return ObjectSink(self._store, path, upload)

    def command(self, command: Command) -> Space | None:
        match command:
            case MakeDirectory(path):
                self._make_directory(path)
            case RemoveDirectory(path):
                self._remove_directory(path)
            case Delete(path):
                return Space.from_freed_bytes(self._delete_file(path))
            case Rename(path, target, replace):
                return Space.from_freed_bytes(self._rename_path(path, target, replace))
            case DiscardStage(path, stage, token):
                discard_staged_upload(self._store, self._bucket.to_key(path), stage, token)
            case _:
                return super().command(command)
        return None

    def get_localities(self, paths: Sequence[str]) -> Sequence[Locality | OSError]:
        return map_paths_concurrently(lambda path: get_object_locality(self._require_file(path)), paths)

    def recall_files(self, paths: Sequence[str], pin_seconds: float) -> Sequence[bool | OSError]:
        def recall_file(path: str) -> bool:
            key, metadata = self._bucket.to_key(path), self._require_file(path)
            return restore_object(self._bucket, key, metadata, pin_seconds, self.options.restore_tier)

        return map_paths_concurrently(recall_file, paths)

    def _require_file(self, path: str) -> Response:
        """Return the metadata of the file `path`, or raise EISDIR or ENOENT."""
        if metadata := self._get_file_metadata(path):
            return metadata
        raise self._build_not_file_error(path)

    def _make_directory(self, path: str) -> None:
        self._store.names.check_new_path(path)
        if self._directories.is_directory(path) or self._get_file_metadata(path):
            raise FileExistsError(errno.EEXIST, path)
        self._directories.check_ancestors(path)
        self._directories.create_marker(path)

    def _remove_directory(self, path: str) -> None:
        if path == "/":
            raise Denied("the root directory of an export cannot be removed")
        if not self._directories.is_directory(path):
            raise self._build_not_directory_error(path)
        self._directories.delete_markers(path)
        self._directories.preserve_parent(path)

    def _delete_file(self, path: str) -> int:
        """Delete the object of `path`, and return its size."""
        self._store.probe.get_capabilities()  # the alias check needs to know whether the store ignores case
        metadata = self._require_file(path)
        self._bucket.send_request("delete_object", Key=self._bucket.to_key(path))
        self._directories.preserve_parent(path)
        return int(metadata["ContentLength"])

    def _rename_path(self, path: str, target: str, replace: bool) -> int:
        """Rename `path`, and return the size of the object that it has replaced, or 0."""
        self._store.names.check_new_path(target)
        metadata = self._get_file_metadata(path)
        if metadata is None:
            self._rename_directory(path, target)
        elif self._directories.is_directory(target):
            raise OSError(errno.EISDIR if replace else errno.EEXIST, target)
        elif (target_metadata := self._get_file_metadata(target)) and not replace:
            raise FileExistsError(errno.EEXIST, target)
        elif path != target:
            self._directories.check_ancestors(target)
            source_key, target_key = self._bucket.to_key(path), self._bucket.to_key(target)
            ObjectRename(self._store, source_key, metadata, target_key).move_object(replace)
            self._directories.preserve_parent(path)
            return target_metadata["ContentLength"] if target_metadata else 0
        return 0

    def _rename_directory(self, path: str, target: str) -> None:
        if not self._directories.is_directory(path):
            raise FileNotFoundError(errno.ENOENT, path)
        if path == "/" or not self._directories.is_empty(path):
            raise Unsupported("S3 cannot rename a directory with its contents atomically")
        if target.startswith(path + "/"):
            raise Invalid("a directory cannot be moved into itself")
        self._make_directory(target)
        self._remove_directory(path)

    def _get_file_metadata(self, path: str) -> Response | None:
        metadata = None if path == "/" else self._bucket.head_object(self._bucket.to_key(path))
        return None if metadata is None or self._store.names.is_alias(path) else metadata

    def _build_not_file_error(self, path: str) -> OSError:
        return OSError(errno.EISDIR if self._directories.is_directory(path) else errno.ENOENT, path)

    def _build_not_directory_error(self, path: str) -> OSError:
        return OSError(errno.ENOTDIR if self._get_file_metadata(path) else errno.ENOENT, path)
