"""`gftpd scan`: corrects an export's usage, removes expired staging files, dumps and verifies its files.

It calls the DSI and the state store directly, so it works whether or not the server is running.
"""

import errno
import io
import posixpath
import signal
import sqlite3
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

from gftpd.auth.namespace import Namespace
from gftpd.cli.local_access import LocalAccess
from gftpd.cli.operator_commands import send_request
from gftpd.cli.scan_output import DumpFile, ScanReport, show_progress
from gftpd.config.endpoint import Config
from gftpd.config.exports import Export
from gftpd.config.load import ConfigError, parse_endpoint_config, read_config, wrap_config_errors
from gftpd.dsi import DSI, DiscardStage, Failure, LockingDSI
from gftpd.ipc.errors import get_errno
from gftpd.ipc.operator_messages import EndpointState, StoreUsage
from gftpd.runtime.formatting import escape_unprintable, format_size
from gftpd.runtime.job import Job
from gftpd.state.scrub_queue import ScrubQueue
from gftpd.state.usage import ExportUsage
from gftpd.storage.backends import wrap_export_errors
from gftpd.storage.scrub import FileStatus, verify_file
from gftpd.storage.session import STAGING_FILE_NAME
from gftpd.storage.tree_walk import is_concurrent_change, walk_export

_REPORT_DELAY_SECONDS = 0.5
"""The time within which another endpoint of a cluster stores a change of usage."""


class ScanOptions(NamedTuple):
    dump_path: Path | None
    verifies: bool
    bytes_per_second: float
    """0 for no limit."""
    restarts: bool


def scan_export(config_path: Path, export_path: str, options: ScanOptions) -> int:
    """Return 0, or 1 if a file is damaged or unreadable, or if the storage or the state store fails."""
    config = parse_endpoint_config(read_config(config_path))
    export = _find_export(config, export_path)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the locale cannot encode
    access, report = LocalAccess(config, export), ScanReport(export.path)
    access.switch_account()
    try:
        with ExitStack() as stack:
            # SIGTERM, as from timeout(1), saves the progress and removes a partial dump, as SIGINT does.
            stack.callback(
                signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler)
            )
            dump = stack.enter_context(closing(DumpFile(options.dump_path))) if options.dump_path else None
            queue = (
                stack.enter_context(closing(_open_queue(access, config, export)))
                if options.verifies
                else None
            )
            dsi = stack.enter_context(access.open_dsi()).without_link_following()
            _ExportScan(config, export, access, dsi, report).run(dump, queue)
            if queue:
                _verify_files(dsi, queue, options, report)
    except (Failure, sqlite3.Error) as error:
        print(f"gftpd: {escape_unprintable(str(error))}", file=sys.stderr)
        return 1
    return int(report.has_failures)


def _find_export(config: Config, path: str) -> Export:
    exports = {export.path: export for export in config.exports}
    if export := exports.get(path.rstrip("/") or path):
        return export
    raise ConfigError(f"export: expected one of {', '.join(exports)}, got {path!r}")


def _open_queue(access: LocalAccess, config: Config, export: Export) -> ScrubQueue:
    with access.use_state_dir(), wrap_config_errors("state_dir", OSError, sqlite3.Error):
        try:
            return ScrubQueue(config.state_dir, export)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
    raise ConfigError(f"--verify: another scan is verifying the export {export.path}")


class _ExportScan:
    """One walk of an export."""

    def __init__(
        self, config: Config, export: Export, access: LocalAccess, dsi: DSI, report: ScanReport
    ) -> None:
        self._config, self._export, self._access, self._dsi, self._report = (
            config,
            export,
            access,
            dsi,
            report,
        )
        self._file_count = self._byte_count = self._removed_count = 0
        self._is_complete = True

    def run(self, dump: DumpFile | None, queue: ScrubQueue | None) -> None:
        export = self._export
        at_start = self._load_usage()
        self._walk_files(dump, queue, at_start.used_bytes if at_start.is_known(export) else None)
        size_text = f"{self._byte_count} bytes ({format_size(self._byte_count)})"
        print(f"export {export.path}: {self._file_count} files, {size_text}")
        print(f"expired staging files removed: {self._removed_count}")
        if dump:
            print(f"dump: {escape_unprintable(str(dump.publish_dump(self._is_complete)))}")
        before = self._load_usage()
        with self._access.open_state_store() as store:
            used_bytes = store.usage.record_scan(export, at_start, self._byte_count, self._is_complete)
        previous = before.used_bytes if before.is_known(export) else "unknown"
        print(f"usage: {used_bytes} bytes, was {previous}", flush=True)

    def _load_usage(self) -> ExportUsage:
        """Return the stored usage, with the changes that running endpoints have made until now."""
        with self._access.open_state_store() as store:
            unsynchronized_count = len(store.usage.load_reservations())
        with suppress(ConfigError):  # this host's endpoint is not running
            send_request(self._config.state_dir, StoreUsage(), EndpointState)
            unsynchronized_count -= 1
        if unsynchronized_count > 0:
            time.sleep(_REPORT_DELAY_SECONDS)
        with self._access.open_state_store() as store:
            return store.usage.load_usage().get(self._export.path, ExportUsage())

    def _walk_files(
        self, dump: DumpFile | None, queue: ScrubQueue | None, expected_bytes: int | None
    ) -> None:
        export, namespace = self._export, Namespace(self._config.exports)
        batches = walk_export(self._dsi, export, namespace, self._report_directory_error)
        with show_progress("listing", expected_bytes) as update_progress:
            while True:
                with wrap_export_errors(export.path):
                    if (batch := next(batches, None)) is None:
                        return
                self._file_count += len(batch.files)
                self._byte_count += sum([size for _, size in batch.files])
                if dump:
                    dump.write_paths(export.path.rstrip("/") + batch.prefix, batch.files)
                if queue:
                    queue.add_files(batch.prefix, batch.files)
                for name in filter(STAGING_FILE_NAME.fullmatch, batch.reserved_names if export.write else ()):
                    self._remove_if_expired(batch.prefix + name)
                update_progress(self._file_count, self._byte_count)

    def _report_directory_error(self, path: str, error: OSError) -> None:
        self._is_complete &= is_concurrent_change(error)
        self._report.add_error(f"{path}/", error)

    def _remove_if_expired(self, path: str) -> None:
        """Remove the staging file `path`, unless it is recent, or an upload has its lock or its record."""
        name = posixpath.basename(path)
        try:
            mtime = self._dsi.stat(path).mtime
            if not mtime or time.time() - mtime <= self._config.staging.expire_after:
                return
            if not isinstance(self._dsi, LockingDSI):
                with self._access.open_state_store() as store:
                    if store.has_unfinished_upload(name):
                        return
            self._dsi.command(DiscardStage(path, name))
            if not name.endswith("~0"):  # that is an index, which stays while it is in use
                self._removed_count += 1
        except OSError as error:
            if get_errno(error) not in (errno.ENOENT, errno.EBUSY):
                self._report.add_error(path, error)


def _verify_files(dsi: DSI, queue: ScrubQueue, options: ScanOptions, report: ScanReport) -> None:
    if options.restarts:
        queue.reset_progress()
    elif queue.resume_path:
        print(f"resuming after {escape_unprintable(report.to_full_path(queue.resume_path))}", flush=True)
    job, file_count, done_bytes, start_bytes = Job(), 0, 0, 0
    job.bytes_per_second = options.bytes_per_second
    with show_progress("verifying", queue.get_pending_bytes()) as update_progress:
        job.on_progress = lambda: update_progress(
            file_count, done_bytes + job.bytes_transferred - start_bytes
        )
        for path, size in queue.iterate_pending_files():
            result = verify_file(dsi, path, job)
            queue.record_result(path, result.has_failed)
            report.add_result(path, result)
            file_count, done_bytes, start_bytes = file_count + 1, done_bytes + size, job.bytes_transferred
            job.on_progress()
    queue.reset_progress()
    print(
        ", ".join(
            f"{status}: {report.counts[status]}" for status in FileStatus if status is not FileStatus.LINK
        )
    )
