"""A remote node, which connects to the front end, and reconnects with backoff."""

import socket
import threading

from OpenSSL import SSL

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.peer_policy import check_ipc_peer
from gftpd.auth.reloading_file import ReloadingFile
from gftpd.auth.x509.credentials import Credential
from gftpd.auth.x509.trust_store import TrustStore
from gftpd.config.node import NodeSection
from gftpd.ipc.codec import HEARTBEAT_TIMEOUT_SECONDS, IpcProtocolError
from gftpd.ipc.messages import Hello
from gftpd.node.ipc_connection import TlsIpcConnection
from gftpd.node.service import NodeService
from gftpd.runtime.backoff import get_backoff_seconds
from gftpd.runtime.log import log
from gftpd.wire.addresses import parse_host_and_port

_MAX_RETRY_SECONDS = 5.0


def run_remote_node(
    settings: NodeSection,
    host_credential: ReloadingFile[Credential],
    trust_store: TrustStore,
    state_dir: str,
    stop_requested: threading.Event,
) -> None:
    failure_count = 0
    while not stop_requested.is_set():
        try:
            with socket.create_connection(
                parse_host_and_port(settings.front_end), HEARTBEAT_TIMEOUT_SECONDS
            ) as sock:
                connection = TlsIpcConnection(
                    sock, trust_store.get_context(host_credential.get(), any_purpose=True)
                )
                check_ipc_peer(trust_store.authenticate_peer(connection.tls), settings.subjects)
                connection.send(0, Hello(settings.data_address or sock.getsockname()[0], settings.data_ports))
                service = NodeService(
                    connection, trust_store, state_dir, settings.https_listen, host_credential.get
                )
                try:
                    service.serve_front_end(stop_requested)
                finally:
                    failure_count = 0 if service.has_served else failure_count
        except (OSError, SSL.Error, IpcProtocolError, AuthenticationError) as error:
            if not stop_requested.is_set():
                log("node", front_end=settings.front_end, error=str(error))
        failure_count += 1
        stop_requested.wait(get_backoff_seconds(failure_count, max_seconds=_MAX_RETRY_SECONDS))
