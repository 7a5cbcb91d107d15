"""Measures an export for the front end: the free space of its storage, and the size of its files."""

import time

from gftpd.dsi import Failure, GetSpace, Space, Unavailable, Unsupported
from gftpd.state.usage import clamp_bytes
from gftpd.storage.backends import Backend, BackendRegistry, wrap_export_errors
from gftpd.storage.tree_walk import is_concurrent_change, walk_export

MAX_COUNTED_ENTRIES = 100_000
MAX_COUNT_SECONDS = 60.0
"""Without a quota, a larger export is left to `gftpd scan`, so that the operator decides when it is read."""


def find_storage_space(backends: BackendRegistry, export_path: str) -> Space | None:
    """Return the space of the storage that holds the export, or None if the plugin does not report it."""
    with (
        wrap_export_errors(export_path),
        _get_backend(backends, export_path).open_server_session() as session,
    ):
        try:
            return session.command(GetSpace("/"))
        except Unsupported:
            return None


def count_used_bytes(backends: BackendRegistry, export_path: str) -> Space | None:
    """Return the size of the export's files as `used`, or None if it has too many to count.

    Raise `Failure` if a directory cannot be listed.
    """

    def raise_unless_changed(_directory: str, error: OSError) -> None:
        if not is_concurrent_change(error):
            raise Failure(f"a directory cannot be listed: {error}")

    namespace, backend = backends.namespace, _get_backend(backends, export_path)
    location = namespace.find_export_path(export_path)
    assert location
    entry_count, used_bytes, deadline = 0, 0, time.monotonic() + MAX_COUNT_SECONDS
    with wrap_export_errors(export_path), backend.open_server_session() as session:
        for batch in walk_export(
            session.without_link_following(), location.export, namespace, raise_unless_changed
        ):
            used_bytes += sum(size for _, size in batch.files)
            entry_count += len(batch.files) + len(batch.directory_names)
            is_over_limit = entry_count > MAX_COUNTED_ENTRIES or time.monotonic() > deadline
            if is_over_limit and location.export.quota_bytes is None:
                return None
    return Space(clamp_bytes(used_bytes), 0)


def _get_backend(backends: BackendRegistry, export_path: str) -> Backend:
    if backend := backends.by_path.get(export_path):
        return backend
    raise Unavailable("the export has just been removed")
