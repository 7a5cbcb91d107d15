"""Run an operator's command against an `Endpoint`."""

import contextlib
import io
import sys
from typing import NamedTuple
from unittest import mock

from gftpd.cli.main import main


class CommandResult(NamedTuple):
    exit_status: int
    stdout: str
    stderr: str


def run_operator_command(server, command, *arguments):
    """Run `gftpd COMMAND --config FILE ARGUMENTS` in this process, which saves starting an interpreter."""
    argv = ["gftpd", command, "--config", str(server.config_file), *map(str, arguments)]
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", argv),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        try:
            exit_status = main()
        except SystemExit as error:
            exit_status = error.code
    return CommandResult(exit_status, stdout.getvalue(), stderr.getvalue())
