"""The argument parsers of the client's commands. Implementations are imported on use."""

import argparse
import gc
import signal
from typing import Any

from gftpd.wire.checksums import ALGORITHMS

COMMANDS = ("copy", "ls", "stat", "sum", "mkdir", "mv", "rm", "stage", "demo")
_URL_HELP = "a local path, or a gsiftp://, davs://, https://, s3:// or ftp:// URL"
_PATTERN_HELP = f"{_URL_HELP}; it may have wildcards"


def register_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    copy = _add_command(commands, "copy", "copy files to, from or between servers")
    add = copy.add_argument
    add("sources", nargs="+", metavar="SRC", help=_PATTERN_HELP)
    add("destination", metavar="DST", help="a file, or a directory to copy into")
    add("-r", "--recursive", action="store_true", help="copy the contents of a directory")
    add("-p", "--streams", type=int, metavar="N", help="connections per file (default: 4; 1 on a LAN)")
    add("-c", "--concurrency", type=int, metavar="N", help="concurrent transfers (default: by latency)")
    add("--no-pipelining", dest="pipelining", action="store_false", help="wait for each file's reply")
    add("--striped", action="store_true", help="use several of a server's data nodes for one file")
    _add_range_arguments(copy)
    verification = copy.add_mutually_exclusive_group()
    verification.add_argument("--checksum", **_ALGORITHM_ARGUMENT, help="verify with this (default: adler32)")
    verification.add_argument("--no-verify", action="store_true", help="compare no checksums")
    add("--sync", action="store_true", help="skip files with the same size and checksum")
    add("--watch", action="store_true", help="keep running, and send each file of SRC as it is completed")
    add("-t", "--preserve-times", action="store_true", help="copy the files' modification times")
    add("-n", "--dry-run", action="store_true", help="print what would be copied, and change nothing")
    add("--no-resume", dest="resume", action="store_false", help="restart interrupted files from 0")
    add("--retries", type=int, default=5, metavar="N", help="retries without progress (default: 5)")
    add("--passive", action="store_true", help="never ask the server to connect to this host")
    add("-q", "--quiet", action="store_true", help="print only errors")

    ls = _add_command(commands, "ls", "list a directory, or describe a file")
    ls.add_argument("url", metavar="URL", help=_PATTERN_HELP)
    ls.add_argument("-l", "--long", action="store_true", help="with mode, size and time (UTC)")

    checksum = _add_command(commands, "sum", "print checksums")
    checksum.add_argument("urls", nargs="+", metavar="URL", help=_PATTERN_HELP)
    checksum.add_argument("-a", "--algorithm", **_ALGORITHM_ARGUMENT, help="default: adler32")
    _add_range_arguments(checksum)

    _register_namespace_commands(commands)

    demo = commands.add_parser("demo", help="show a copy that resumes after a data node is killed")
    demo.set_defaults(run=_run_demo)


def _register_namespace_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    add = _add_command(commands, "stat", "describe files and directories").add_argument
    add("urls", nargs="+", metavar="URL", help=_PATTERN_HELP)

    add = _add_command(commands, "mkdir", "create directories").add_argument
    add("urls", nargs="+", metavar="URL", help=_URL_HELP)
    add(
        "-p",
        "--parents",
        action="store_true",
        help="create missing parents, and accept an existing directory",
    )

    add = _add_command(commands, "mv", "rename files or directories within one server").add_argument
    add("urls", nargs="+", metavar="SRC", help=_PATTERN_HELP)
    add("destination", metavar="DST", help="the new name, or a directory to move into")
    add("-n", "--dry-run", action="store_true", help="print what would be renamed, and change nothing")

    add = _add_command(
        commands, "rm", "delete files as a user (for the operator's command, see remove)"
    ).add_argument
    add("urls", nargs="+", metavar="URL", help=_PATTERN_HELP)
    add("-r", "--recursive", action="store_true", help="delete directories too; no link is followed")
    add("-f", "--force", action="store_true", help="ignore missing files and wildcards without a match")
    add("-n", "--dry-run", action="store_true", help="print what would be deleted, and change nothing")

    add = _add_command(
        commands, "stage", "recall files from tape, and wait until they are online"
    ).add_argument
    add("urls", nargs="+", metavar="URL", help=_PATTERN_HELP)
    add("--wait", type=float, metavar="SECONDS", help="stop waiting after this time; the recall continues")


_ALGORITHM_ARGUMENT: dict[str, Any] = {"type": str.lower, "choices": list(ALGORITHMS), "default": "adler32"}


def _add_command(
    commands: "argparse._SubParsersAction[argparse.ArgumentParser]", name: str, description: str
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=description, description=description)
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON object per line")
    add("--encrypt", action="store_true", help="encrypt the data, not only the commands")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="idle timeout (default: 300)")
    parser.set_defaults(run=_run_client_command, command=name, passive=False)
    return parser


def _add_range_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--offset", type=int, default=0, metavar="BYTES", help="start of the byte range")
    parser.add_argument("--length", type=int, metavar="BYTES", help="maximum length of the byte range")


def _run_client_command(arguments: argparse.Namespace) -> int:
    # Modules live as long as the process, so the collector need not search them, now or at exit.
    gc.disable()
    from gftpd.cli.client_commands import run_command
    from gftpd.runtime.memory import tune_garbage_collector

    tune_garbage_collector()
    gc.enable()
    _install_interrupt_handlers()
    try:
        return run_command(arguments)
    finally:
        gc.freeze()


def _run_demo(_arguments: argparse.Namespace) -> int:
    from gftpd.cli.demo import run_demo

    _install_interrupt_handlers()
    return run_demo()


def _install_interrupt_handlers() -> None:
    """Treat SIGTERM and SIGHUP like Ctrl-C, unless they are ignored, as under nohup."""
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) is not signal.SIG_IGN:
            signal.signal(signal_number, signal.default_int_handler)
