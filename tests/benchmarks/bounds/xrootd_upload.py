"""Time the least client that sends small files to XRootD with verification, beside gftpd and rclone.

Each file takes a PUT to a staging name, a GET that is compared, and a MOVE. The client has no retries,
redirects or error messages, and imports only ssl. XRootD's CPU time for each method is printed last.
Run `python -m tests.benchmarks.bounds.xrootd_upload`.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from tests.benchmarks import markdown_report
from tests.benchmarks.cases.client_protocols import make_davs_case
from tests.benchmarks.cases.https import create_xrootd
from tests.benchmarks.definitions import Role
from tests.benchmarks.environment import BenchmarkEnvironment
from tests.benchmarks.implementations import create_local_directory, make_copy_implementation
from tests.benchmarks.measure import measure_case

MINIMAL_CLIENT = r"""
import os, socket, ssl, sys, time
source, port, prefix, ca_cert, proxy, server_pid, log_path = sys.argv[1:]
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.load_verify_locations(ca_cert)
context.load_cert_chain(proxy)

def connect():
    sock = socket.create_connection(("127.0.0.1", int(port)))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return context.wrap_socket(sock, server_hostname="localhost")

def read_body(connection):
    head, _, body = connection.recv(65536).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 2"), head
    length = int(head.partition(b"Content-Length:")[2].split()[0])
    while len(body) < length:
        body += connection.recv(65536)
    return body

def send_requests(method, get_headers, get_body=lambda name: b""):
    cpu_clock = ~int(server_pid) << 3 | 2  # as clock_getcpuclockid computes it
    start_seconds, bodies = time.clock_gettime(cpu_clock), []
    for index, name in enumerate([*contents, *[None] * len(connections)]):
        connection = connections[index % len(connections)]
        if index >= len(connections):
            bodies.append(read_body(connection))
        if name:
            head = f"{method} {prefix}/.{name} HTTP/1.1\r\nHost: localhost\r\n{get_headers(name)}\r\n"
            connection.sendall(head.encode() + get_body(name))
    microseconds = (time.clock_gettime(cpu_clock) - start_seconds) / len(contents) * 1e6
    print(method, round(microseconds), file=log)
    return bodies

log, connections = open(log_path, "a"), [connect() for _ in range(4)]
contents = {name: open(f"{source}/{name}", "rb", 0).read() for name in os.listdir(source)}
send_requests("PUT", lambda name: f"Content-Length: {len(contents[name])}\r\n", contents.get)
assert send_requests("GET", lambda name: "") == list(contents.values())
send_requests("MOVE", lambda name: f"Destination: https://localhost:{port}{prefix}/{name}\r\n")
log.close()
"""


def main():
    def build_minimal_command(source, destination, _name):
        pki, server = destination.pki, (destination.port, destination.prefix)
        arguments = [source.root, *server, pki.ca_cert, pki.proxy(), destination.pid, log_path]
        return [sys.executable, "-c", MINIMAL_CLIENT, *arguments]

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--rounds", type=int, default=3, help="runs of each program (default: 3)")
    rounds = parser.parse_args().rounds
    case = make_davs_case("bound", "to XRootD", create_xrootd, "other")
    gftpd, _, rclone, _ = case.implementations
    _, _, checked_rclone, _ = make_davs_case(
        "", "", create_xrootd, "other", is_downloaded=True
    ).implementations
    minimal = make_copy_implementation(
        "minimal", Role.BASELINE, create_local_directory, create_xrootd, build_minimal_command
    )
    case = replace(
        case, implementations=[gftpd, minimal, rclone, replace(checked_rclone, name="rclone + check")]
    )
    with BenchmarkEnvironment(Path("/dev/shm")) as environment:
        log_path = environment.directory / "server-cpu"
        result = measure_case(case, environment, rounds, scale=1)
        samples = [line.split() for line in log_path.read_text().splitlines()]
    print(markdown_report.format_header(), markdown_report.format_case(result), sep="\n")
    for method in ("PUT", "GET", "MOVE"):
        microseconds = min(int(value) for name, value in samples if name == method)
        print(f"{method}: {microseconds} us of XRootD's CPU time")


if __name__ == "__main__":
    main()
