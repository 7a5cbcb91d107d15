"""Implements `gftpd serve --config`."""

from collections.abc import Callable
from pathlib import Path

from gftpd.cli.daemon_setup import check_ca_dir, exit_if_launcher_died, initialize_daemon, lock_state_dir
from gftpd.config.load import (
    parse_endpoint_config,
    read_config,
    wrap_config_errors,
)
from gftpd.frontend.nodes.launcher import Launcher
from gftpd.frontend.server import FrontEndServer
from gftpd.privsep.privileges import find_service_account


def serve_endpoint(path: Path, format_hint: Callable[[list[str]], str] = lambda _: "") -> None:
    """Serve the configuration at `path` until shutdown. `format_hint(urls)` follows the ready line."""
    config_path = str(path.absolute())
    config = parse_endpoint_config(read_config(path))
    account = find_service_account(config.security)
    launcher = initialize_daemon(
        config.state_dir, account, Launcher.for_endpoint(config, config_path, account)
    )
    check_ca_dir(config.security)
    with wrap_config_errors("state_dir", OSError):
        lock_state_dir(config.state_dir)
        server = FrontEndServer(config, config_path, launcher)
    server.run(lambda urls: print(f"gftpd ready: {' '.join(urls)}{format_hint(urls)}", flush=True))
    exit_if_launcher_died(launcher)
