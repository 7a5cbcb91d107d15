"""Tests, on scratch names, the behaviours of a store that writes rely on."""

import secrets
import time
from contextlib import suppress
from typing import NamedTuple

from dsi_plugins.fsspec.connections import FileSystemConnection
from dsi_plugins.fsspec.versions import MTIME_RESOLUTION_SECONDS
from gftpd.dsi import STAGE_PREFIX, Failure, Unavailable, Unsupported

_TRANSIENT_ERRORS = (TimeoutError, ConnectionError, Unavailable)
"""Errors that do not indicate a missing capability. They fail the probe, which then runs again."""


class FileCapabilities(NamedTuple):
    can_replace: bool
    """A rename replaces its target."""
    has_versions: bool
    """Replacing a file with one of the same size changes its version."""
    lists_dot_files: bool


def probe_files(connection: FileSystemConnection, directory: str) -> FileCapabilities:
    """Test writes with two scratch files in `directory`. Raise OSError if they cannot be created."""
    source, target = (
        _make_scratch_location(connection, directory),
        _make_scratch_location(connection, directory),
    )
    try:
        _write_file(connection, target, b"old")
        old_info = connection.get_info(target)
        lists_dot_files = _is_listed(connection, directory, connection.get_name(old_info))
        if not connection.is_posix and connection.has_coarse_version(old_info):
            time.sleep(MTIME_RESOLUTION_SECONDS if connection.get_version(old_info) else 0)
        _write_file(connection, source, b"new")
        if connection.get_info(source)["size"] != 3:  # a full disk must not be recorded as a limitation
            raise Failure("the store did not keep the data of a test file")
        try:
            with connection.track_errors():
                with suppress(Unsupported):
                    connection.ensure_new_version(source, old_info)
                connection.rename(source, target, replace=True)
        except _TRANSIENT_ERRORS:
            raise
        except OSError:
            return FileCapabilities(False, bool(connection.get_version(old_info)), lists_dot_files)
        with connection.open(target, "rb") as file:
            can_replace = file.read(3) == b"new" and connection.find_info(source) is None
        has_versions = connection.get_version(connection.get_info(target)) != connection.get_version(old_info)
        return FileCapabilities(can_replace, has_versions, lists_dot_files)
    finally:
        for location in (source, target):
            with suppress(OSError):
                connection.delete_file(location)


def probe_safe_rmdir(connection: FileSystemConnection, directory: str) -> bool:
    """Return whether `rmdir` leaves the files of a non-empty scratch directory in `directory`."""
    scratch_directory = _make_scratch_location(connection, directory)
    scratch_file = connection.join_location(scratch_directory, f"{STAGE_PREFIX}probe")
    connection.make_directory(scratch_directory)
    try:
        _write_file(connection, scratch_file, b"")
        try:
            with connection.track_errors():
                connection.remove_directory(scratch_directory)
        except _TRANSIENT_ERRORS:
            raise
        except OSError:
            pass
        return connection.find_info(scratch_file) is not None
    finally:
        with suppress(OSError):
            connection.delete_file(scratch_file)
        with suppress(OSError), connection.track_errors():
            connection.remove_directory(scratch_directory)


def _make_scratch_location(connection: FileSystemConnection, directory: str) -> str:
    return connection.join_location(directory, STAGE_PREFIX + secrets.token_hex(12))


def _write_file(connection: FileSystemConnection, location: str, data: bytes) -> None:
    with connection.open(location, "wb") as file:
        file.write(data)


def _is_listed(connection: FileSystemConnection, directory: str, name: str) -> bool:
    with suppress(PermissionError), connection.track_errors():  # the directory may be write-only
        return name in map(connection.get_name, connection.list_directory(directory))
    return False
