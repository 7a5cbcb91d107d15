"""`gftpd remove`: removes a file, even from a write-once export.

It calls the DSI directly, so that the server needs no code path that bypasses write-once.
"""

import json
import os
import pwd
import stat
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import TextIO

from gftpd.auth.namespace import Namespace, normalize_path
from gftpd.cli.local_access import LocalAccess
from gftpd.config.load import ConfigError, parse_endpoint_config, read_config, wrap_config_errors
from gftpd.dsi import DSI, Delete, Failure
from gftpd.dsi.registry import create_dsi
from gftpd.ipc.errors import describe_failure, to_failure
from gftpd.privsep.privileges import find_service_account
from gftpd.runtime.formatting import escape_unprintable
from gftpd.state.usage import UsageChange, clamp_bytes
from gftpd.storage.backends import SERVER, run_cleanup


def remove_file(config_path: Path, path: str, reason: str) -> int:
    if not reason.strip():
        raise ConfigError("--reason: must not be empty")
    config = parse_endpoint_config(read_config(config_path))
    with wrap_config_errors("path", OSError):
        path = normalize_path(path)
    if (location := Namespace(config.exports).find_export_path(path)) is None:
        raise ConfigError(f"path: no export contains {escape_unprintable(path)}")
    log_fields = {"path": path, "operator": _get_operator_name(), "reason": reason}
    account = find_service_account(config.security)
    with wrap_config_errors("state_dir", OSError):
        audit_log = open(Path(config.state_dir, "removals.log"), "a", opener=_open_regular_file)  # noqa: SIM115
        if account:
            os.fchown(audit_log.fileno(), account.pw_uid, account.pw_gid)  # it may run the next removal
    access = LocalAccess(config, location.export)
    access.switch_account()
    with audit_log:
        try:
            plugin = create_dsi(location.export.dsi, location.export.options)
            freed_bytes = _log_and_delete(plugin.init(SERVER), location.path, audit_log, log_fields)
        except OSError as error:
            print(
                f"gftpd: {escape_unprintable(path)}: {describe_failure(to_failure(error)).message}",
                file=sys.stderr,
            )
            return 1
    print(f"removed {escape_unprintable(path)}; logged in {audit_log.name}")
    try:
        with access.open_state_store() as store:
            store.usage.add_change(location.export.path, UsageChange(removed_bytes=clamp_bytes(freed_bytes)))
    except Failure as error:
        print(f"gftpd: the export's usage includes the file until the next scan: {error}", file=sys.stderr)
    return 0


def _log_and_delete(session: DSI, path: str, audit_log: TextIO, log_fields: dict[str, str]) -> int:
    """Append a record to `audit_log`, then delete `path` and return its size.

    Nothing is deleted if the record is not written.
    """
    try:
        entry = session.stat(path)
        if entry.is_dir:
            raise IsADirectoryError
        _append_record(audit_log, "remove", **log_fields, bytes=entry.size, version=entry.version)
        try:
            session.command(Delete(path))
        except OSError as error:
            _append_record(
                audit_log, "remove_failed", **log_fields, error=describe_failure(to_failure(error)).message
            )
            raise
    finally:
        run_cleanup(session.destroy)
    return 0 if entry.link else entry.size


def _append_record(audit_log: TextIO, event: str, **fields: object) -> None:
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    print(json.dumps({"time": now, "event": event, **fields}), file=audit_log, flush=True)
    os.fsync(audit_log)


def _open_regular_file(name: str, flags: int) -> int:
    """Open `name`, but no link or special file: the caller may be root, in another account's directory."""
    descriptor = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
        os.close(descriptor)
        raise OSError(f"{name} is not a regular file with a single link")
    return descriptor


def _get_operator_name() -> str:
    try:
        return os.environ.get("SUDO_USER") or pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())
