"""Moves a file to its final path, and hides the interval in which an overwritten file is missing.

The core holds a path lock around each commit and rename, so a check and the MOVE after it are
atomic against gftpd's other writers. `Overwrite: F` also protects against the store's other clients.
"""

import errno
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from posixpath import basename, dirname, join

from dsi_plugins.webdav.dav_client import DavClient, make_temporary_path
from dsi_plugins.webdav.probe import CLOCK_TICK_SECONDS, WriteCapabilities
from dsi_plugins.webdav.properties import METADATA_QUERY, Resource
from gftpd.dsi import STAGE_PREFIX, Cancellation, Failure, Unsupported

_MAX_OVERWRITE_WAIT_SECONDS = 2
_POLL_INTERVAL_SECONDS = 0.02


def move_to_target(
    dav: DavClient, capabilities: WriteCapabilities, path: str, target: str, replace: bool
) -> int:
    """Move `path`, which ends with a slash if it is a directory, to `target`. Only a file replaces a file.

    Return the size of the replaced file, or 0.
    """
    is_dir = path.endswith("/")
    existing = dav.find_resource(target)
    if existing is None:
        try:
            dav.move_resource(path, target + "/" * is_dir, overwrite=False)
            return 0
        except FileExistsError:
            if (existing := dav.find_resource(target)) is None:
                raise
    if not replace or (existing.is_dir and is_dir):
        raise FileExistsError(errno.EEXIST, target)
    if existing.is_dir or is_dir:
        raise OSError(errno.ENOTDIR if is_dir else errno.EISDIR, target)
    require_overwrite_support(capabilities)
    if capabilities.has_precise_etags:  # a small upload has not waited yet
        wait_for_next_timestamp(existing, has_precise_etags=True)
    source = get_resource(dav, path)
    if _would_keep_version(source, existing, capabilities):
        wait_for_next_timestamp(source, capabilities.has_precise_etags)
        with _make_temporary_copy(dav, path, source.size) as copy_path:
            _overwrite_file(dav, capabilities, copy_path, target)
        dav.delete_resource(path)
    else:
        _overwrite_file(dav, capabilities, path, target)
    return existing.size


def require_overwrite_support(capabilities: WriteCapabilities) -> None:
    if not capabilities.can_overwrite:
        raise Unsupported("the WebDAV store cannot replace a file by MOVE and give it a new version")


def get_resource(dav: DavClient, path: str, query: bytes = METADATA_QUERY) -> Resource:
    """Return the resource at `path`, waiting while an overwrite has removed it. Raise ENOENT otherwise."""
    resource = dav.find_resource(path, query)
    deadline = time.monotonic() + _MAX_OVERWRITE_WAIT_SECONDS
    may_reappear = not _has_atomic_move(dav)
    while resource is None and may_reappear:
        marker = dav.find_resource(_get_marker_path(path))
        # A marker that is older than `timeout` was left by a crashed node.
        is_overwriting = marker is not None and marker.age_seconds <= dav.http.options.timeout + 1
        may_reappear = is_overwriting and time.monotonic() < deadline
        if may_reappear:
            time.sleep(_POLL_INTERVAL_SECONDS)
        resource = dav.find_resource(path, query)
    if resource is None:
        raise FileNotFoundError(errno.ENOENT, path)
    return resource


def wait_for_next_timestamp(resource: Resource, has_precise_etags: bool) -> None:
    """Wait until a file written now cannot have the same version as `resource`."""
    remaining_seconds = 1 + CLOCK_TICK_SECONDS - resource.age_seconds
    if remaining_seconds > 0:
        max_seconds = CLOCK_TICK_SECONDS if has_precise_etags else 1 + CLOCK_TICK_SECONDS
        time.sleep(min(remaining_seconds, max_seconds))


def _would_keep_version(source: Resource, existing: Resource, capabilities: WriteCapabilities) -> bool:
    """Return whether a running download could miss that `source` has replaced `existing`."""
    if source.size == 0 or source.needs_content_hash:
        return False
    if (source.size, source.mtime) != (existing.size, existing.mtime):
        return False
    return not capabilities.has_precise_etags or source.etag == existing.etag


@contextmanager
def _make_temporary_copy(dav: DavClient, path: str, size: int) -> Iterator[str]:
    """Yield the path of a copy with the current time. COPY may preserve the time, and XRootD lacks it."""
    copy_path = make_temporary_path(path)
    try:
        with closing(dav.read_file(path)) as chunks:
            dav.http.send_request(
                "PUT", dav.resolve_upload_url(copy_path), {"Content-Length": str(size)}, chunks
            )
        if dav.download_checksum(copy_path).adler32 != dav.download_checksum(path).adler32:
            raise Failure("the WebDAV store holds other bytes than were uploaded: the Adler-32 differs")
        yield copy_path
    except OSError:
        with suppress(OSError):
            dav.delete_resource(copy_path)
        raise


def _overwrite_file(dav: DavClient, capabilities: WriteCapabilities, path: str, target: str) -> None:
    with _mark_overwrite(dav, target):
        if capabilities.failed_move_keeps_target:
            dav.move_resource(path, target, overwrite=True)
        else:
            _overwrite_with_backup(dav, path, target)


def _overwrite_with_backup(dav: DavClient, path: str, target: str) -> None:
    """Replace `target`, and restore it on failure. rclone deletes a target before it looks for the source."""
    backup_path = make_temporary_path(target)
    try:
        dav.move_resource(target, backup_path, overwrite=False)
        dav.move_resource(path, target, overwrite=False)
    except OSError:
        # This MOVE replaces nothing, so it runs outside the operation, even if its path lock is lost.
        with suppress(OSError), Cancellation().set_as_current():
            dav.move_resource(backup_path, target, overwrite=False)
        raise
    with suppress(OSError):
        dav.delete_resource(backup_path)


def _has_atomic_move(dav: DavClient) -> bool:
    """Return whether an overwriting MOVE is known not to delete its target first (RFC 4918, 9.9.3)."""
    return dav.http.is_xrootd


def _get_marker_path(path: str) -> str:
    name_hash = hashlib.sha256(os.fsencode(basename(path))).hexdigest()
    return join(dirname(path), f"{STAGE_PREFIX}overwrite-{name_hash}")


@contextmanager
def _mark_overwrite(dav: DavClient, path: str) -> Iterator[None]:
    """Keep an empty marker file next to `path`, which makes readers wait. It never blocks a writer."""
    if _has_atomic_move(dav):
        yield
        return
    marker_path = _get_marker_path(path)
    dav.put(marker_path, b"")
    try:
        yield
    finally:
        with suppress(OSError):
            dav.delete_resource(marker_path)
