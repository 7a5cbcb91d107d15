"""A node's IPC service, with the test in the role of the front end."""

import errno
import socket
import threading

import pytest

from gftpd.auth.x509.trust_store import TrustStore
from gftpd.config.endpoint import Config
from gftpd.config.exports import Export
from gftpd.dsi import Identity, MakeDirectory
from gftpd.ipc import messages
from gftpd.ipc.codec import FRONT_END_ENVELOPES, FrameDecoder, encode_frame
from gftpd.node.ipc_connection import LocalIpcConnection
from gftpd.node.service import NodeService
from tests.faults.blocking_dsi import BLOCKING_DSI, Barrier
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS


class FakeFrontEnd:
    def __init__(self, sock):
        self._socket, self._decoder, self._received = sock, FrameDecoder(FRONT_END_ENVELOPES), []

    def send(self, *envelopes):
        self._socket.sendall(encode_frame(envelopes))

    def receive_message(self, skip_heartbeats=True):
        """Return the call number and the message of the next heartbeat or envelope of a call."""
        while True:
            while not self._received:
                data = self._socket.recv(65536)
                assert data, "the node closed the connection"
                self._received = self._decoder.feed(data)
            call, message = self._received.pop(0)
            if call > 0 or (isinstance(message, messages.Heartbeat) and not skip_heartbeats):
                return call, message


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def front_end(tmp_path, root, pki):
    """Connected to a node with the sessions 1 and 2."""
    export = Export("/", dsi=BLOCKING_DSI, read=("*",), write=("*",), options={"root": str(root)})
    config = Config(exports=(export,))
    own_end, node_end = socket.socketpair()
    service = NodeService(LocalIpcConnection(node_end), TrustStore(str(pki.ca_dir)), str(tmp_path))
    thread = threading.Thread(target=service.serve_front_end, args=(threading.Event(),), daemon=True)
    thread.start()
    with node_end, own_end:
        own_end.settimeout(DEFAULT_TIMEOUT_SECONDS)
        front_end = FakeFrontEnd(own_end)
        front_end.send((0, 1, messages.Configure(config.exports, config.limits, config.staging, {}, False)))
        assert front_end.receive_message() == (1, messages.CallResult())
        front_end.send(
            *((session, 0, messages.OpenSession(Identity("alice", "/CN=a"))) for session in (1, 2))
        )
        yield front_end
        own_end.shutdown(socket.SHUT_WR)
        thread.join(DEFAULT_TIMEOUT_SECONDS)


def test_requests_of_one_session_run_in_order(front_end):
    calls = range(10, 60)

    front_end.send(*((1, call, messages.RunCommand(MakeDirectory("/d" * (call - 9)))) for call in calls))
    outcomes = [front_end.receive_message() for _ in calls]

    assert outcomes == [(call, messages.CallResult()) for call in calls]


def test_blocked_storage_call_delays_no_other_session_heartbeat_or_cancel(front_end, root, request):
    barrier = Barrier(root, "stat").close()
    request.addfinalizer(barrier.open)
    front_end.send((1, 10, messages.Stat("/blocked")))
    barrier.wait_for_waiter()

    front_end.send((2, 11, messages.Stat("/")))
    other_call, other_outcome = front_end.receive_message()
    _, periodic_message = front_end.receive_message(skip_heartbeats=False)
    front_end.send((1, 10, messages.Cancel(errno.ECANCELED, "the client sent ABOR")))
    cancelled_call, error = front_end.receive_message()

    assert other_call == 11 and other_outcome.entry.is_dir
    assert periodic_message == messages.Heartbeat()
    assert (cancelled_call, error.errno, error.message) == (10, errno.ECANCELED, "the client sent ABOR")
