"""Compare the upload rates of one endpoint and of three, on equally limited links. It needs root."""

import argparse
import contextlib
import filecmp
import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.cluster.example import SERVER_NAMES, create_example_database, render_haproxy_config
from tests.support.cluster import HAProxy
from tests.support.endpoint import Endpoint
from tests.support.globus import build_guc_command
from tests.support.network import Network
from tests.support.pki import Pki
from tests.support.postgres import Postgres
from tests.support.processes import run_program

_CLIENT_COUNT = 6
_MIN_SPEEDUP = 2.7


def measure_upload_rate(directory, pki, file_bytes):
    """Return the bytes per second of concurrent uploads through HAProxy. Their content is compared."""
    source, names = directory / "source", [f"file{index}" for index in range(_CLIENT_COUNT)]
    source.write_bytes(os.urandom(file_bytes))

    def upload_file(name):
        command = build_guc_command("-p", 2, source.as_uri(), f"gsiftp://localhost:2811/{name}")
        run_program(*command, env=pki.env(), timeout=3600)

    start_time = time.monotonic()
    with ThreadPoolExecutor(_CLIENT_COUNT) as pool:
        list(pool.map(upload_file, names))
    seconds = time.monotonic() - start_time
    assert all(filecmp.cmp(source, directory / "root" / name, shallow=False) for name in names)
    return _CLIENT_COUNT * file_bytes / seconds


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.cluster_scaling", description=__doc__)
    parser.add_argument("--megabits", type=int, default=40, help="the rate of each endpoint's link")
    parser.add_argument("--seconds", type=float, default=10, help="the approximate duration of each run")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cluster-")))
        pki, network = Pki(directory / "pki"), stack.enter_context(Network(directory / "network"))
        client_host = network.add_host()  # it also runs HAProxy and PostgreSQL
        hosts = [network.add_host(megabits=arguments.megabits) for _ in SERVER_NAMES]
        stack.enter_context(client_host.enter_namespaces())
        database_url = create_example_database(stack.enter_context(Postgres(client_host.address)))
        ports = {port: port for port in (2811, 8443, 9811)}
        config = render_haproxy_config([host.address for host in hosts], ports, client_host.address)
        haproxy, rates = stack.enter_context(HAProxy(directory / "haproxy", config)), {}
        for count, host in enumerate(hosts, 1):
            settings = {
                "cluster": {"database": database_url, "load_balancers": [client_host.address]},
                "gridftp": {"listen": f"{host.address}:2811"},
                "admin": {"listen": f"{host.address}:9811"},
                "nodes": {"local": 1},
            }
            with host.enter_namespaces():
                stack.enter_context(
                    Endpoint(directory / host.address, pki, settings, root=directory / "root")
                )
            if count in (1, len(hosts)):
                haproxy.wait_for_servers("gridftp", SERVER_NAMES[:count])
                total_bytes = count * arguments.megabits * 125_000 * arguments.seconds
                rates[count] = measure_upload_rate(directory, pki, int(total_bytes / _CLIENT_COUNT))
                print(f"endpoints: {count}, {rates[count] / 125_000:.1f} Mbit/s", flush=True)
    speedup = rates[len(hosts)] / rates[1]
    print(f"speedup: {speedup:.2f}")
    return 0 if speedup >= _MIN_SPEEDUP else 1


if __name__ == "__main__":
    sys.exit(main())
