"""The objects of an S3 bucket, accessed through the S3 plugin."""

import errno
import os
import posixpath
import re
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import islice

from dsi_plugins.probing import ProbeCache
from dsi_plugins.s3 import S3
from dsi_plugins.s3.bucket import SMALL_OBJECT_BYTES
from dsi_plugins.s3.checksums import RequestChecksum
from dsi_plugins.s3.errors import ChecksumRejectedError
from dsi_plugins.s3.options import S3Options
from gftpd.client.errors import ErrorWithHint, make_changed_error
from gftpd.client.file_task import FileRange, FileTask
from gftpd.client.jobs import map_concurrently
from gftpd.client.storage.base import (
    BatchLimits,
    CopyStorage,
    DirectoryListing,
    RecallPoller,
    get_unpipelined_limits,
    normalize_path,
)
from gftpd.client.storage.sources import ChecksummingSource, read_checksum
from gftpd.dsi import (
    STAGE_PREFIX,
    Bytes,
    Denied,
    DiscardStage,
    Entry,
    Failure,
    Invalid,
    MakeDirectory,
    RemoveDirectory,
    Rename,
    Sink,
    Source,
    Unsupported,
    Upload,
)
from gftpd.runtime.job import Job

_MD5_ETAG_PATTERN = re.compile('"([0-9a-f]{32})"')
_RESTORE_SECONDS = 86_400
_DELETE_BATCH_KEYS = 1000


class S3Storage(CopyStorage):
    protocol = "s3"

    def __init__(self, bucket_name: str, timeout: float, requires_tls: bool) -> None:
        """The endpoint, the region and the keys come from the standard AWS settings."""
        self._bucket_name, self._timeout = bucket_name, timeout
        self._dsi = self._create_dsi("/")
        self._bucket = self._dsi.bucket
        self._uses_tls = self._bucket.endpoint_url.startswith("https:")
        if requires_tls and not self._uses_tls:
            raise ErrorWithHint("the data cannot be encrypted; use an https:// AWS_ENDPOINT_URL")
        self._min_request_seconds = float("inf")
        self._verifies_crc32 = ProbeCache[bool]()
        self._writer: tuple[str, S3] | None = None
        self._writer_lock = threading.Lock()

    def close(self) -> None:
        self._dsi.close()
        if self._writer:
            self._writer[1].close()

    def get_batch_limits(self, job: Job) -> BatchLimits:
        if self._min_request_seconds == float("inf"):
            self.send_ping("/", job)
        return get_unpipelined_limits(self._min_request_seconds)

    def send_ping(self, path: str, job: Job) -> None:
        start_time = time.monotonic()
        with suppress(Denied):  # any response shows the round-trip time
            self._bucket.head_object(self._to_key(f"{path}/{STAGE_PREFIX}ping"))
        self._min_request_seconds = min(self._min_request_seconds, time.monotonic() - start_time)

    def stat(self, path: str, job: Job) -> Entry:
        try:
            return self._dsi.stat(normalize_path(path))
        except Denied:
            # Unlike that of HEAD, a listing's error names its cause.
            self._bucket.has_keys(self._to_key(path))
            raise

    def listdir(self, path: str, job: Job) -> DirectoryListing:
        omitted_entries: list[Entry] = []
        entries = list(self._dsi.listdir(normalize_path(path), omitted_entries.append))
        error = ErrorWithHint('keys with an empty, "." or ".." component have no path; rename those objects')
        return DirectoryListing(entries, {entry.name: error for entry in omitted_entries})

    @contextmanager
    def open_source(self, file_range: FileRange) -> Iterator[Source]:
        with closing(self._open_object(file_range)) as source:
            if self._uses_tls or file_range.window or _get_md5_etag(source.version) is None:
                yield source
            else:  # the ETag may then be the only way to detect corruption in transit
                yield ChecksummingSource(source, (0, source.size), "md5")

    def get_source_checksum(
        self, source: Source, file_range: FileRange, algorithm: str, read_value: str | None, job: Job
    ) -> str:
        """Prefer the stored checksum. Without one, TLS or the ETag must confirm the bytes read."""
        is_intact = self._uses_tls or (
            isinstance(source, ChecksummingSource)
            and source.get_read_checksum() == _get_md5_etag(source.version)
        )
        # The plugin computes the checksum of a small object from the bytes that it has received.
        has_tag = source.size > SMALL_OBJECT_BYTES and not file_range.window
        trusted_value = (source.checksum(algorithm) if has_tag else None) or (
            read_value if is_intact else None
        )
        return trusted_value or self._read_checksum(file_range, algorithm, job)

    def get_checksums(self, file_ranges: Sequence[FileRange], algorithm: str, job: Job) -> list[str]:
        checksums = []
        for file_range in file_ranges:
            with closing(self._open_object(file_range)) as source:
                stored_value = None if file_range.window else source.checksum(algorithm)
                checksums.append(stored_value or read_checksum(source, file_range.window, algorithm, job))
        return checksums

    def get_entry_md5(self, entry: Entry) -> str | None:
        return _get_md5_etag(entry.version)

    def has_server_side_staging(self, job: Job) -> bool:
        return True

    def creates_parent_directories(self, job: Job) -> bool:
        return True

    def can_put_object(self, path: str) -> bool:
        """Return whether the store verifies CRC32, so that `put_object` needs none of the plugin's probes."""
        return self._verifies_crc32.get_result(lambda: self._probe_crc32(posixpath.dirname(path)))

    def put_object(self, path: str, data: Bytes) -> None:
        """Publish `data` with one request. It requires `can_put_object`."""
        checksum = RequestChecksum.CRC32.build_parameters(data)
        self._bucket.send_data("put_object", data, Key=self._to_key(path), **checksum)

    def open_sink(self, task: FileTask) -> Sink:
        """Start the upload of `task`, or reopen the multipart upload of its resume token."""
        dsi, (path,) = self._get_writer(task.destination.path)
        return dsi.recv(path, Upload(task.staging_name, task.size, _get_upload_id(task)))

    def discard(self, tasks: Sequence[FileTask], job: Job) -> None:
        for task in tasks:
            if upload_id := _get_upload_id(task):
                dsi, (path,) = self._get_writer(task.destination.path)
                dsi.command(DiscardStage(path, task.staging_name, upload_id))
                task.resume_token = None

    def make_directory(self, path: str, job: Job) -> None:
        dsi, (relative_path,) = self._get_writer(path)
        dsi.command(MakeDirectory(relative_path))

    def remove_directory(self, path: str, job: Job) -> None:
        dsi, (relative_path,) = self._get_writer(path)
        dsi.command(RemoveDirectory(relative_path))

    def remove_file(self, path: str, job: Job) -> None:
        if self.stat(path, job).is_dir:
            raise Failure(errno=errno.EISDIR)
        self._delete_object(self._to_key(path))

    def remove_tree(self, path: str, job: Job) -> None:
        if not self.stat(path, job).is_dir:
            self._delete_object(self._to_key(path))
            return
        prefix = self._bucket.to_prefix(normalize_path(path))
        keys = (key for key in self._bucket.list_keys(prefix) if key.startswith(prefix))
        marker_keys = []
        while batch := list(islice(keys, _DELETE_BATCH_KEYS)):
            marker_keys += [key for key in batch if key.endswith("/")]
            map_concurrently(self._delete_object, [key for key in batch if not key.endswith("/")])
        for key in sorted(marker_keys, reverse=True):
            self._delete_object(key)

    def rename(self, path: str, target: str, job: Job) -> None:
        dsi, (relative_path, relative_target) = self._get_writer(path, target)
        dsi.command(Rename(relative_path, relative_target))

    def start_recall(self, paths: Sequence[str], job: Job) -> RecallPoller:
        return lambda: self._dsi.recall_files([normalize_path(path) for path in paths], _RESTORE_SECONDS)

    def _open_object(self, file_range: FileRange) -> Source:
        source = self._dsi.send(normalize_path(file_range.path))
        if file_range.version not in (None, source.version):
            source.close()
            raise make_changed_error()
        return source

    def _create_dsi(self, prefix: str) -> S3:
        return S3(
            S3Options(self._bucket_name, prefix, _get_endpoint_variable(), timeout=self._timeout, attempts=2)
        )

    def _get_writer(self, *paths: str) -> tuple[S3, list[str]]:
        """Return a plugin for the deepest directory that contains all writes, and `paths` within it.

        The plugin's probes write at the top of its prefix, and the user's keys may be limited to one.
        """
        paths = tuple(map(normalize_path, paths))
        with self._writer_lock:
            earlier_prefixes = [self._writer[0]] if self._writer else []
            prefix = posixpath.commonpath([*map(posixpath.dirname, paths), *earlier_prefixes])
            if self._writer is None or self._writer[0] != prefix:
                self._writer = prefix, self._dsi if prefix == "/" else self._create_dsi(prefix)
            return self._writer[1], [path.removeprefix(prefix.rstrip("/")) for path in paths]

    def _to_key(self, path: str) -> str:
        return self._bucket.to_key(normalize_path(path))

    def _delete_object(self, key: str) -> None:
        self._bucket.send_request("delete_object", Key=key)

    def _probe_crc32(self, directory: str) -> bool:
        """Send an object with a wrong CRC32. A store that verifies it stores nothing."""
        key = self._to_key(f"{directory}/{STAGE_PREFIX}probe-{secrets.token_hex(12)}")
        try:
            self._bucket.send_data(
                "put_object", b"a", Key=key, **RequestChecksum.CRC32.build_parameters(b"b")
            )
        except ChecksumRejectedError:
            return True
        except (Invalid, Unsupported):
            return False
        self._delete_object(key)
        return False


def _get_endpoint_variable() -> str | None:
    """Return the endpoint in the environment. botocore would load its whole model of S3 to find it."""
    url = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")
    is_ignored = "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS" in os.environ
    return url if re.match("https?://[^/]", url) and not is_ignored else None


def _get_md5_etag(version: str) -> str | None:
    """Return the ETag's digits if it looks like an MD5. That of an encrypted object is not its MD5."""
    match = _MD5_ETAG_PATTERN.fullmatch(version)
    return match[1] if match else None


def format_resume_token(task: FileTask, upload_id: str) -> str:
    """Return `upload_id` in the form that a resume record accepts."""
    return f"{task.staging_name}/{upload_id.encode().hex()}"


def _get_upload_id(task: FileTask) -> str | None:
    with suppress(ValueError):
        return bytes.fromhex((task.resume_token or "").partition("/")[2]).decode() or None
    return None
