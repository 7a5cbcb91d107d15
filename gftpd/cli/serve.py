"""`gftpd serve`, `gftpd check` and `gftpd node`. Each imports only the server that it runs."""

import argparse
from pathlib import Path

from gftpd.config.load import ConfigError


def register_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    serve = commands.add_parser("serve", help="run an endpoint")
    source_group = serve.add_mutually_exclusive_group(required=True)
    source_group.add_argument("directory", nargs="?", type=Path, help="serve this directory on loopback")
    source_group.add_argument("--config", type=Path, metavar="FILE")
    serve.add_argument(
        "--port", type=int, help="with a directory: the GridFTP port (default: 2811, or a free one)"
    )
    serve.set_defaults(run=_run_serve)
    for name, description, run in (
        ("check", "validate a configuration and probe its exports", _run_check),
        ("node", "run a data node for a front end on another host", _run_node),
    ):
        parser = commands.add_parser(name, help=description)
        parser.add_argument("--config", type=Path, metavar="FILE", required=True)
        parser.set_defaults(run=run)


def _run_serve(arguments: argparse.Namespace) -> int:
    from gftpd.cli.endpoint import serve_endpoint
    from gftpd.cli.quickstart import QuickStart

    if arguments.config and arguments.port is not None:
        raise ConfigError("--port: requires a directory; with --config, set gridftp.listen")
    if arguments.config:
        serve_endpoint(arguments.config)
    else:
        quick_start = QuickStart(arguments.directory, arguments.port)
        serve_endpoint(quick_start.write_config(), quick_start.format_usage_hint)
    return 0


def _run_check(arguments: argparse.Namespace) -> int:
    from gftpd.cli.check import check_endpoint

    return 0 if check_endpoint(arguments.config) else 1


def _run_node(arguments: argparse.Namespace) -> int:
    from gftpd.cli.node import run_node

    run_node(arguments.config)
    return 0
