"""Implements `gftpd move-state`."""

import sys
from contextlib import closing
from pathlib import Path

from gftpd.cli.daemon_setup import lock_state_dir
from gftpd.config.endpoint import Config
from gftpd.config.load import ConfigError, parse_config, read_config, wrap_config_errors
from gftpd.dsi import Failure
from gftpd.privsep.privileges import find_service_account, switch_account
from gftpd.state.connect import create_database
from gftpd.state.local_state import move_rows


def move_state(config_path: Path) -> int:
    """Move the state of a stopped endpoint into `cluster.database`. Return the exit status."""
    config = parse_config(read_config(config_path), Config)
    if config.cluster.database is None:
        raise ConfigError("cluster.database: must be set, since it is where the state is moved to")
    destination = create_database(config)
    if account := find_service_account(config.security):
        switch_account(account)
    with wrap_config_errors("state_dir", OSError):
        lock_state_dir(config.state_dir)
    try:
        with closing(destination):
            row_counts = move_rows(Path(config.state_dir), destination)
    except Failure as error:
        print(f"gftpd: {error}; nothing is lost, and the command can be repeated", file=sys.stderr)
        return 1
    details = ", ".join(f"{table}: {count}" for table, count in row_counts.items() if count)
    print(f"moved {sum(row_counts.values())} rows" + (f" ({details})" if details else ""))
    return 0
