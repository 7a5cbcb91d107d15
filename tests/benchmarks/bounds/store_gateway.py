"""Time the least Python gateway to a remote store beside gftpd and rclone, in the cases `*-small-*`.

It has gftpd's shape: a Twisted front end for FTP, one IPC round trip for each file, and a node for each core,
which also serves HTTPS. It has no logins, grants, path locks, limits, logs, overwrites or error handling.
"""

import argparse
import contextlib
import itertools
import json
import os
import socket
import ssl
import sys
import threading
from functools import partial
from pathlib import Path

from twisted.internet.protocol import Factory
from twisted.protocols.basic import LineOnlyReceiver

from tests.benchmarks import client_commands
from tests.benchmarks.bounds.store_clients import STORE_CLASSES, receive_message
from tests.benchmarks.cases import stores
from tests.benchmarks.definitions import Role
from tests.benchmarks.environment import BenchmarkEnvironment
from tests.benchmarks.measure import measure_case
from tests.support.processes import allocate_port, run_server_process
from tests.support.server_base import PeerServer

FIXED_REPLIES = {
    b"USER": b"331 OK",
    b"PASS": b"230 OK",
    b"TYPE": b"200 OK",
    b"ALLO": b"200 OK",
    b"QUIT": b"221 OK",
}


class ControlChannel(LineOnlyReceiver):
    """Has its own IPC socket to a node thread, and one data port for all its transfers."""

    def connectionMade(self):
        from twisted.internet import reactor

        self.transport.setTcpNoDelay(True)
        front_end_socket, node_socket = socket.socketpair()
        with front_end_socket, node_socket, socket.create_server(("127.0.0.1", 0)) as listener:
            self._passive_reply = b"227 (127,0,0,1,%d,%d)" % divmod(listener.getsockname()[1], 256)
            self.factory.nodes.append(node := self.factory.nodes.pop(0))
            socket.send_fds(node, [b"."], [node_socket.fileno(), listener.fileno()])
            self._ipc = LineOnlyReceiver()
            self._ipc.lineReceived = self.sendLine
            front_end_socket.setblocking(False)
            ipc_factory = Factory.forProtocol(lambda: self._ipc)
            reactor.adoptStreamConnection(front_end_socket.fileno(), socket.AF_UNIX, ipc_factory)
        self.sendLine(b"220 OK")

    def connectionLost(self, reason):
        self._ipc.transport.loseConnection()

    def lineReceived(self, line):
        verb = line[:4]
        if verb in (b"STOR", b"RETR"):
            self._ipc.sendLine(line)
            self.sendLine(b"150 OK")
        else:
            self.sendLine(self._passive_reply if verb == b"PASV" else FIXED_REPLIES.get(verb, b"500 No"))


class Node:
    def __init__(self, create_store):
        self._create_store, self._idle_stores = create_store, []

    def serve_ftp(self, front_end):
        while descriptors := socket.recv_fds(front_end, 1, 2)[1]:
            self._start_session(self._transfer_files, *(socket.socket(fileno=item) for item in descriptors))

    def serve_https(self, listener, context):
        while True:
            self._start_session(partial(self._answer_requests, context), listener.accept()[0])

    def _start_session(self, serve_session, *sockets):
        def run_session():
            try:
                store = self._idle_stores.pop()
            except IndexError:
                store = None
            store = store or self._create_store()
            with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
                serve_session(store, *sockets)
            self._idle_stores.append(store)

        threading.Thread(target=run_session, daemon=True).start()

    def _transfer_files(self, store, ipc, listener):
        with ipc, listener:
            while request := ipc.recv(4096):
                path = request[5:-2].decode()
                with listener.accept()[0] as data_channel:
                    if request.startswith(b"STOR"):
                        store.put_file(path, b"".join(iter(partial(data_channel.recv, 65536), b"")))
                    else:
                        data_channel.sendall(store.get_file(path))
                ipc.sendall(b"226 OK\r\n")

    def _answer_requests(self, context, store, sock):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with context.wrap_socket(sock, server_side=True) as connection:
            while request := receive_message(connection):
                method, path, _ = request[0].decode().split(" ", 2)
                body = (store.put_file(path, request[1]) or b"") if method == "PUT" else store.get_file(path)
                connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))


def run_gateway(dsi, options, port, certificate=None, key=None):
    """Serve HTTPS if there is a `certificate`, and otherwise FTP."""
    listener, nodes = socket.create_server(("127.0.0.1", port)), []
    for _ in os.sched_getaffinity(0):
        front_end_socket, node_socket = socket.socketpair()
        nodes.append(front_end_socket)
        if os.fork() == 0:
            node = Node(partial(STORE_CLASSES[dsi], options))
            if certificate:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(certificate, key)
                node.serve_https(listener, context)
            node.serve_ftp(node_socket)
    from twisted.internet import reactor  # its epoll descriptor must not be shared with the nodes

    if not certificate:
        factory = Factory.forProtocol(ControlChannel)
        factory.nodes = nodes
        listener.setblocking(False)
        reactor.adoptStreamPort(listener.fileno(), socket.AF_INET, factory)
    reactor.run()


class MinimalGateway(PeerServer):
    def __init__(self, store, https, directory, pki):
        super().__init__(directory, allocate_port(), host="localhost" if https else "127.0.0.1")
        self.scheme, self.pki = "https" if https else "ftp", pki
        tls_files = [str(pki.host_cert), str(pki.host_key)] if https else []
        self._arguments = [store.dsi, store.options, self.port, *tls_files]

    def https_url(self, name=""):
        return self.url(name)

    def _start(self, stack):
        command = [sys.executable, "-m", __spec__.name, "--serve", json.dumps(self._arguments)]
        return stack.enter_context(run_server_process(command, port=self.port, log=self.root / "log"))


def get_minimal_gateway(environment, store, https=False):
    return environment.get_server(f"minimal-{store.dsi}-{https}", partial(MinimalGateway, store, https))


def print_case(environment, store_name, protocol, verb, rounds):
    backend_class = next(backend for name, _, backend in stores.STORES if name == store_name)
    command = client_commands.build_parallel_curl_copy if protocol == "https" else stores.build_guc_for_rclone
    minimal = "minimal", Role.BASELINE, stores.make_gateway_method(get_minimal_gateway, command)
    gateways = [*(stores.HTTPS_GATEWAYS if protocol == "https" else stores.FTP_GATEWAYS), minimal]
    case = stores.make_case("", "", stores.SMALL_FILES, backend_class, verb == "put", gateways)
    result = measure_case(case, environment, rounds, 1)
    for entry in result.entries:
        sample, file_count = entry.best, stores.SMALL_FILES.count
        print(
            f"{store_name:7}{protocol:6}{verb:4}{entry.implementation:8}{sample.seconds:5.2f} s,"
            f" ratio {result.get_fastest(Role.PEER).best.seconds / sample.seconds:.2f},"
            f" CPU for each file: gateway {sample.server_cpu_seconds / file_count * 1e3:.2f} ms,"
            f" client {sample.client_cpu_seconds / file_count * 1e3:.2f} ms",
            flush=True,
        )


def main():
    store_names = [name for name, _, _ in stores.STORES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", nargs="+", choices=store_names, default=store_names)
    parser.add_argument("--protocols", nargs="+", choices=["ftp", "https"], default=["ftp", "https"])
    parser.add_argument("--verbs", nargs="+", choices=["put", "get"], default=["put", "get"])
    parser.add_argument("-n", "--rounds", type=int, default=3, help="runs of each gateway (default: 3)")
    parser.add_argument("--serve", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        run_gateway(*options.serve)
        return
    with BenchmarkEnvironment(Path("/dev/shm")) as environment:
        for case in itertools.product(options.stores, options.protocols, options.verbs):
            print_case(environment, *case, options.rounds)


if __name__ == "__main__":
    main()
