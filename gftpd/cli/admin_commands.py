"""The argument parsers of the operator's commands. Implementations are imported on use."""

import argparse
import math
import os
from contextlib import suppress
from pathlib import Path

from gftpd.config.load import ConfigError
from gftpd.ipc.operator_messages import MAX_DELAY_SECONDS, CancelTransfers

_DEFAULT_DELAY_SECONDS = 10.0
_DEFAULT_RATE_MB = 100


def register_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    status = commands.add_parser("status", help="show the health and transfers of a running endpoint")
    address_group = status.add_mutually_exclusive_group()
    address_group.add_argument(
        "url", nargs="?", help="the URL of admin.listen (default: http://127.0.0.1:9811)"
    )
    address_group.add_argument("--config", type=Path, metavar="FILE", help="read admin.listen from this file")
    status.set_defaults(run=_run_status)
    remove_help = "operator's command: remove a file on the server's host, even from a write-once export"
    remove = commands.add_parser(
        "remove", help=remove_help, description=f"{remove_help}. Users run gftpd rm."
    )
    remove.add_argument("path", help="the path that clients use, such as /raw/night/exposure.fits")
    remove.add_argument("--config", type=Path, metavar="FILE", required=True)
    remove.add_argument("--reason", required=True, help="the reason to record in removals.log")
    remove.set_defaults(run=_run_remove)
    _add_scan_arguments(commands.add_parser("scan", help="count, dump and verify the files of an export"))
    move = commands.add_parser("move-state", help="move a stopped endpoint's state into cluster.database")
    move.add_argument("--config", type=Path, metavar="FILE", required=True)
    move.set_defaults(run=_run_move_state)
    _add_cancel_arguments(commands.add_parser("cancel", help="cancel transfers on a running endpoint"))
    _add_drain_arguments(commands.add_parser("drain", help="take a running endpoint out of service"))


def _add_scan_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("export", metavar="EXPORT", help="the export's path, such as /raw")
    parser.add_argument("--config", type=Path, metavar="FILE", required=True)
    parser.add_argument("--dump", type=Path, metavar="FILE", help="write the path of every file to FILE")
    parser.add_argument("--verify", action="store_true", help="compare each file with its stored checksum")
    parser.add_argument(
        "--rate",
        type=_parse_rate,
        metavar="MB/S",
        help=f"with --verify: megabytes to read per second, or 0 for no limit (default: {_DEFAULT_RATE_MB})",
    )
    parser.add_argument("--restart", action="store_true", help="with --verify: do not resume an earlier run")
    parser.set_defaults(run=_run_scan)


def _add_cancel_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="*", metavar="ID", help="a transfer id from `gftpd status`")
    parser.add_argument("--config", type=Path, metavar="FILE", required=True)
    parser.add_argument("--user", help="select the transfers of this account or subject")
    parser.add_argument("--path", help="select the transfers of this file, or below this directory")
    parser.add_argument("--all", action="store_true", help="select every transfer")
    parser.add_argument("--dry-run", action="store_true", help="only list the selected transfers")
    parser.set_defaults(run=_run_cancel)


def _add_drain_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", required=True)
    parser.add_argument(
        "--delay",
        type=_parse_seconds,
        default=_DEFAULT_DELAY_SECONDS,
        metavar="SECONDS",
        help="how long the ports stay open after /healthz turns to 503 (default: %(default)g)",
    )
    mode_group = parser.add_mutually_exclusive_group()
    mode_group.add_argument("--timeout", type=_parse_seconds, metavar="SECONDS", help="limit the wait")
    mode_group.add_argument("--no-wait", action="store_true", help="return once the drain has started")
    mode_group.add_argument("--undo", action="store_true", help="return the endpoint to service")
    parser.set_defaults(run=_run_drain)


def _parse_seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= MAX_DELAY_SECONDS:
        raise argparse.ArgumentTypeError(f"expected seconds from 0 to {MAX_DELAY_SECONDS}, got {text!r}")
    return seconds


def _parse_rate(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (rate := float(text)) < math.inf:
            return rate
    raise argparse.ArgumentTypeError(f"expected megabytes per second, got {text!r}")


def _run_scan(arguments: argparse.Namespace) -> int:
    from gftpd.cli.scan import ScanOptions, scan_export

    if not arguments.verify and (arguments.restart or arguments.rate is not None):
        raise ConfigError(f"{'--restart' if arguments.restart else '--rate'}: requires --verify")
    bytes_per_second = 1e6 * (_DEFAULT_RATE_MB if arguments.rate is None else arguments.rate)
    options = ScanOptions(arguments.dump, arguments.verify, bytes_per_second, arguments.restart)
    return scan_export(arguments.config, arguments.export, options)


def _run_cancel(arguments: argparse.Namespace) -> int:
    from gftpd.cli.operator_commands import cancel_transfers

    user, path = arguments.user, arguments.path
    if user == "":  # an unset shell variable must not select the transfers without an account
        raise ConfigError("--user: must not be empty")
    if path is not None and not path.startswith("/"):
        raise ConfigError(f"--path: expected an absolute path, got {path!r}")
    if arguments.all == bool(arguments.ids or user or path):
        raise ConfigError("cancel: give either --all, or any of ID, --user and --path")
    request = CancelTransfers(tuple(arguments.ids), user, path and os.fsencode(path), arguments.dry_run)
    return cancel_transfers(arguments.config, request)


def _run_drain(arguments: argparse.Namespace) -> int:
    from gftpd.cli.operator_commands import drain_endpoint, undo_drain

    if arguments.undo:
        return undo_drain(arguments.config)
    return drain_endpoint(arguments.config, arguments.delay, arguments.timeout, not arguments.no_wait)


def _run_status(arguments: argparse.Namespace) -> int:
    from gftpd.cli.status import get_admin_url, show_status

    return show_status(arguments.url or get_admin_url(arguments.config))


def _run_move_state(arguments: argparse.Namespace) -> int:
    from gftpd.cli.move_state import move_state

    return move_state(arguments.config)


def _run_remove(arguments: argparse.Namespace) -> int:
    from gftpd.cli.remove import remove_file

    return remove_file(arguments.config, arguments.path, arguments.reason)
