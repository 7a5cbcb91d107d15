"""Parses the command line, runs the command, and prints an input error as one line."""

import argparse
import signal
import sys

from gftpd import __version__
from gftpd.cli import client


def main() -> int:
    if sys.argv[1:2] in (["serve"], ["node"]):
        # Defer a reload until the server has started. Its default action would terminate the process.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    parser = argparse.ArgumentParser(
        prog="gftpd", description="A GridFTP and WebDAV storage server, and its client."
    )
    parser.add_argument("--version", action="version", version=f"gftpd {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    input_errors: tuple[type[Exception], ...] = ()
    try:
        if sys.argv[1:] and sys.argv[1] in client.COMMANDS:  # skip the server's slow imports
            client.register_commands(commands)
        else:
            input_errors = _register_all_commands(commands)
        arguments = _parse_arguments(parser)
        exit_status: int = arguments.run(arguments)
    except input_errors as error:
        _print_plugin_traceback(error)
        print(f"gftpd: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("gftpd: interrupted", file=sys.stderr)
        return 130
    return exit_status


def _parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parse the command line. Only a command with `extra_arguments` accepts undeclared arguments."""
    arguments, extra_arguments = parser.parse_known_args()
    if extra_arguments and "extra_arguments" not in arguments:
        parser.error(f"unrecognized arguments: {' '.join(extra_arguments)}")
    arguments.extra_arguments = extra_arguments
    return arguments


def _register_all_commands(
    commands: "argparse._SubParsersAction[argparse.ArgumentParser]",
) -> tuple[type[Exception], ...]:
    """Register every command, and return the exception types that report invalid input."""
    from gftpd.cli import admin_commands, dsi, serve
    from gftpd.config.load import ConfigError
    from gftpd.dsi.registry import PluginError

    for command_module in (serve, client, admin_commands, dsi):
        command_module.register_commands(commands)
    return ConfigError, PluginError


def _print_plugin_traceback(error: BaseException | None) -> None:
    """Show a plugin's author where it failed, if a `PluginCodeError` led to `error`."""
    import traceback

    from gftpd.dsi.registry import PluginCodeError

    while error is not None and not isinstance(error, PluginCodeError):
        error = error.__context__
    if error is not None:
        traceback.print_exception(error.__cause__)
