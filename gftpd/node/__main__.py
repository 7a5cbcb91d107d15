"""The entry point of a local node, which is connected to the front end by an inherited socket."""

import argparse
import os
import pwd
import signal
import socket
import threading
from contextlib import suppress

from gftpd.auth.x509.trust_store import TrustStore
from gftpd.node.ipc_connection import LocalIpcConnection
from gftpd.node.service import NodeService
from gftpd.privsep.helpers.agent_stub import use_helpers
from gftpd.privsep.privileges import switch_account
from gftpd.runtime import log
from gftpd.runtime.memory import tune_garbage_collector
from gftpd.storage.backends import SERVER


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--link", type=int, required=True)
    parser.add_argument("--ca-dir", required=True)
    parser.add_argument("--state-dir", required=True)
    parser.add_argument("--run-as")
    parser.add_argument("--spawner", type=int)
    arguments = parser.parse_args()

    tune_garbage_collector()
    stop_requested = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop_requested.set())
    # A terminal sends these signals to the whole process group. Only the front end handles them.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if arguments.run_as:
        switch_account(pwd.getpwnam(arguments.run_as))
    if arguments.spawner is not None:
        use_helpers(socket.socket(fileno=arguments.spawner), SERVER)
    service = NodeService(
        LocalIpcConnection(socket.socket(fileno=arguments.link)),
        TrustStore(arguments.ca_dir),
        arguments.state_dir,
    )
    try:
        with suppress(ConnectionError):
            service.serve_front_end(stop_requested)
    except Exception as error:
        log.log_bug(error)
    log.flush()
    os._exit(0)  # no thread that a plugin started may keep an orphan alive


if __name__ == "__main__":
    main()
