"""Runs a data node for a front end on another host."""

import signal
import sys
import threading
from pathlib import Path

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.x509.credentials import watch_credential
from gftpd.auth.x509.trust_store import TrustStore
from gftpd.cli.daemon_setup import check_ca_dir, exit_if_launcher_died, initialize_daemon
from gftpd.config.load import ConfigError, parse_config, read_config, wrap_config_errors
from gftpd.config.node import NodeConfig
from gftpd.frontend.nodes.launcher import Launcher
from gftpd.node.remote import run_remote_node
from gftpd.privsep.helpers.agent_stub import use_helpers
from gftpd.privsep.helpers.spawner import Spawner
from gftpd.privsep.privileges import find_service_account
from gftpd.storage.backends import SERVER


def run_node(path: Path) -> None:
    config = parse_config(read_config(path), NodeConfig)
    if sys.getfilesystemencoding() != "utf-8":
        raise ConfigError("file names are UTF-8 on the wire; start the node with PYTHONUTF8=1")
    security = config.security
    account = find_service_account(security)
    spawner = Spawner(security) if security.is_per_user else None
    launcher = initialize_daemon(
        config.state_dir, account, Launcher([security.host_cert, security.host_key], spawner=spawner)
    )
    if spawner:
        use_helpers(spawner.client_socket, SERVER)
    check_ca_dir(security)
    host_credential = watch_credential(security.host_cert, security.host_key, launcher.open)
    with wrap_config_errors("security.host_cert, security.host_key", OSError, AuthenticationError):
        host_credential.get()
    shutdown_requested = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: shutdown_requested.set())
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    run_remote_node(
        config.node, host_credential, TrustStore(security.ca_dir), config.state_dir, shutdown_requested
    )
    exit_if_launcher_died(launcher)
