"""The command-line tools of gfal2, the library under FTS."""

from tests.support.processes import require_program, run_program

# gfal2 2.21 now and then corrupts its heap as it cleans up, with a Globus server too, which loses the exit
# status. This runs a tool's own code, and exits without cleanup as soon as it returns. Its code
# for HTTP 503 is 256, which would become the exit status 0.
_RUN_WITHOUT_CLEANUP = """
import os, sys
from gfal2_util import base, shell
execute = base.CommandBase.execute
base.CommandBase.execute = lambda *arguments: os._exit(min(execute(*arguments) or 0, 255))
del sys.argv[0]
shell.Gfal2Shell().main(sys.argv)
"""


def run_gfal_tool(tool, *arguments, env, check=True):
    """Run gfal-copy, gfal-ls and so on. The result's `returncode` is an errno."""
    python = [env["GFAL_PYTHONBIN"], "-u", "-Wignore", "-c", _RUN_WITHOUT_CLEANUP]
    return run_program(*python, *build_gfal_command(tool, *arguments), env=env, check=check)


def build_gfal_command(tool, *arguments):
    return [require_program(f"gfal-{tool}", "gfal2-util-scripts"), *arguments]
