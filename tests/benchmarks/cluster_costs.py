"""Measure what each kind of operation costs the database and the front end of a cluster."""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

import psutil
import psycopg

from tests.support.endpoint import Endpoint
from tests.support.event_receivers import WebhookServer
from tests.support.pki import Pki
from tests.support.postgres import Postgres
from tests.support.storage_servers import MinIO
from tests.webdav.client import Dav

_IDLE_SECONDS = 8
_SETTLE_SECONDS = 0.3
"""Covers the work that follows a response, such as deleting a delivered event."""


def read_cpu_seconds(process):
    """Return the CPU time of the living threads of `process`, with a finer resolution than /proc/PID/stat."""
    paths = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in paths) / 1e9


class CostMeter:
    def __init__(self, postgres, connection, endpoint):
        self._connection, self._front_end = connection, psutil.Process(endpoint.pid)
        children = psutil.Process(postgres.process.pid).children()
        self._database_processes = [child for child in children if child.pid != connection.info.backend_pid]

    @contextlib.contextmanager
    def print_costs(self, description, count):
        """Print the costs of the block, divided by `count`."""
        before = self._read_counters()
        yield
        database, front_end, wal = (
            (new - old) / count for old, new in zip(before, self._read_counters(), strict=True)
        )
        print(f"{description:28} {database * 1e3:12.2f} {front_end * 1e3:13.2f} {wal:10.0f}", flush=True)

    def _read_counters(self):
        [(wal_bytes,)] = self._connection.execute("SELECT pg_current_wal_insert_lsn() - '0/0'").fetchall()
        database_seconds = sum(map(read_cpu_seconds, self._database_processes))
        return database_seconds, sum(self._front_end.cpu_times()[:2]), float(wal_bytes)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.cluster_costs", description=__doc__)
    parser.add_argument("--files", type=int, default=300)
    file_count = parser.parse_args().files
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cluster-")))
        postgres = stack.enter_context(Postgres(settings={"fsync": "on", "autovacuum": "off"}))
        bucket, webhook = (
            stack.enter_context(MinIO(directory / "minio")).create_bucket(),
            WebhookServer().start(),
        )
        stack.callback(webhook.stop)
        settings = {"cluster": {"database": postgres.create_database()}, "https": {}, "nodes": {"local": 1}}
        endpoint, events = Endpoint(directory, Pki(directory / "pki"), settings), {"webhook": webhook.url}
        exports = [
            endpoint.make_export(path="/posix"),
            endpoint.make_export(path="/posix-events", events=events),
            endpoint.make_export(path="/s3-events", dsi="s3", options=bucket | {"root": None}, events=events),
        ]
        endpoint.update_config({"export": exports})
        dav = Dav(stack.enter_context(endpoint))
        for export in exports:
            dav("PUT", f"{export['path'][1:]}/warm-up", b"data")
        connection = stack.enter_context(psycopg.connect(postgres.get_url(), autocommit=True))
        meter = CostMeter(postgres, connection, endpoint)
        print(f"{'':28} {'database ms':>12} {'front end ms':>13} {'WAL bytes':>10}")
        with meter.print_costs("idle, for each second", _IDLE_SECONDS):
            time.sleep(_IDLE_SECONDS)
        for method, export in (
            ("PUT", "posix"),
            ("PUT", "posix-events"),
            ("PUT", "s3-events"),
            ("GET", "s3-events"),
        ):
            with meter.print_costs(f"{method} {export}", file_count):
                for index in range(file_count):
                    response = dav(
                        method, f"{export}/{export}{index}", bytes(4096) if method == "PUT" else None
                    )
                    assert response.status in (200, 201), response
                time.sleep(_SETTLE_SECONDS)


if __name__ == "__main__":
    main()
