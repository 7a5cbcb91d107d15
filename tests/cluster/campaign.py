"""Kill endpoints, restart the database and drain endpoints, while real clients copy through HAProxy.

python -m tests.cluster.campaign --rounds 1
"""

import argparse
import contextlib
import itertools
import signal
import tempfile
import threading
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

from gftpd.state.encoding import decode_record
from gftpd.state.records import UploadRecord
from tests.cluster.example import SERVER_NAMES, ExampleCluster
from tests.support.admin import get_status
from tests.support.cli import run_operator_command
from tests.support.gfal import run_gfal_tool
from tests.support.globus import Globus, run_globus_url_copy
from tests.support.pki import Pki
from tests.support.postgres import Postgres, run_sql
from tests.support.processes import wait_until
from tests.support.storage_servers import MinIO
from tests.webdav.client import Dav

EXPORTS = ("/disk", "/objects")
SETTINGS = {
    "cluster": {"lease_timeout": 4},
    "gridftp": {"marker_interval": 0.2},
    "admission": {"bytes_per_second": 16 << 20},  # so that a copy lasts for seconds
}
_LARGE_BYTES, _SMALL_BYTES = (33 << 20) + 123, (1 << 20) + 123
_MAX_ATTEMPTS = 30


class Campaign:
    """Every copy has its own name, and is compared with its source as soon as its client reports success."""

    def __init__(self, cluster, source):
        self.counts = Counter()
        self._cluster, self._source = cluster, source
        self._contents = {
            "large": Random(1).randbytes(_LARGE_BYTES),
            "small": Random(2).randbytes(_SMALL_BYTES),
        }
        for name, content in self._contents.items():
            (source.root / name).write_bytes(content)
        self._file_numbers = itertools.count(1)
        self._acknowledged_files = {}
        """The size and Adler-32 of each, by path."""
        self._futures = []
        self._running_indices = set(range(len(SERVER_NAMES)))

    @contextlib.contextmanager
    def run_copy_load(self, globus_exports=EXPORTS, gfal_exports=EXPORTS):
        """Keep globus-url-copy and gfal2 copying to those exports. No copy may fail in the end."""
        operations = [(self._copy_with_globus, export) for export in globus_exports]
        operations += [(self._copy_with_gfal, export) for export in gfal_exports]
        with self._repeat_operations(operations):
            yield

    @contextlib.contextmanager
    def run_https_load(self):
        """Keep HTTPS clients that never retry uploading to and downloading from both exports."""
        with self._repeat_operations([(self._transfer_over_https, export) for export in EXPORTS * 2]):
            yield

    def kill_endpoint(self, export, indices):
        """Kill one of the endpoints `indices` while it receives a file into `export` that has a marker."""
        index, path = self._wait_until(lambda: self._find_marked_upload(export, indices), "a marker", 180)
        victim = self._cluster.endpoints[index]
        victim.kill()
        self._running_indices.remove(index)
        self._wait_until(lambda: path in self._acknowledged_files, f"{path} to be copied")
        survivors = [endpoint for endpoint in self._cluster.endpoints if endpoint is not victim]
        [record] = self._wait_until(
            lambda: [
                record
                for endpoint in survivors
                for record in endpoint.get_log_records("transfer", path=path, result="ok")
            ],
            f"another endpoint to log {path}",
        )
        assert record["bytes"] < _LARGE_BYTES, f"{path} was sent again instead of resumed"
        self.counts[f"endpoints killed, and a copy to {export} resumed at another"] += 1

    def restart_database(self, signal_number):
        """Restart it while a copy is running, and keep it down until a client has been rejected."""
        self._wait_until(lambda: self._find_marked_upload("/objects", self._running_indices), "a marker")
        failure_count = self._count_database_failures()
        self._cluster.postgres.stop(signal_number)
        self._wait_until(lambda: self._count_database_failures() > failure_count, "a rejected transfer")
        self._cluster.postgres.start()
        self._wait_for_balancer()
        self.counts["database crashes" if signal_number == signal.SIGQUIT else "database restarts"] += 1

    def drain_endpoint(self, indices):
        """Drain and stop the first of the endpoints `indices` that is running."""
        index = min(self._running_indices.intersection(indices))
        endpoint = self._cluster.endpoints[index]
        self._wait_until(lambda: endpoint.get_log_records("transfer", verb="PUT"), "HTTPS clients")
        result = run_operator_command(endpoint, "drain", "--delay", 1.5, "--timeout", 60)
        assert result.exit_status == 0, result
        assert endpoint.stop() == 0
        self._running_indices.remove(index)
        endpoint_rows = run_sql(self._cluster.database_url, "SELECT id FROM endpoints")
        assert len(endpoint_rows) == len(self._running_indices)
        self.counts["endpoints drained"] += 1

    def start_endpoint(self, index):
        self._cluster.endpoints[index].start()
        self._running_indices.add(index)
        self._wait_for_balancer()

    def check_events(self):
        """Assert that the stored files are those acknowledged, and that they and no others have events."""
        cluster, files = self._cluster, self._acknowledged_files
        wait_until(lambda: files.keys() <= set(cluster.webhook.get_event_paths()), "an event for every file")
        assert cluster.list_stored_paths() == files.keys()
        for payload in (event["payload"] for event in list(cluster.webhook.events)):
            assert (payload["bytes"], payload["checksum-adler"]) == files[payload["path"]]
        self.counts["files, each with its event"] = len(files)
        self.counts["events"] = len(cluster.webhook.events)
        assert not [record for endpoint in cluster.endpoints for record in endpoint.get_log_records("bug")]

    @contextlib.contextmanager
    def _repeat_operations(self, operations):
        def repeat_operation(function, export):
            while not is_stopped.is_set():
                function(export)

        is_stopped = threading.Event()
        with ThreadPoolExecutor(8) as pool:
            self._futures = [pool.submit(repeat_operation, *operation) for operation in operations]
            try:
                yield
            finally:
                is_stopped.set()
        for future in self._futures:
            future.result()

    def _wait_until(self, probe, description, timeout=60):
        """Like `wait_until`, but raise the error of a client that has failed."""

        def probe_unless_failed():
            for future in self._futures:
                if future.done():
                    future.result()
            return probe() or threading.Event().wait(0.1)

        return wait_until(probe_unless_failed, description, timeout)

    def _wait_for_balancer(self):
        names = [SERVER_NAMES[index] for index in self._running_indices]
        self._cluster.haproxy.wait_for_servers("gridftp", names)

    def _find_marked_upload(self, export, indices):
        """Return the endpoint's index and the path of an upload that has a marker, and much data to come."""
        for index in indices:
            for transfer in get_status(self._cluster.endpoints[index])["transfers"]:
                path, is_early = transfer["path"], (9 << 20) < transfer["bytes"] < _LARGE_BYTES - (10 << 20)
                if path.startswith(f"{export}/globus") and is_early and self._has_marker(path):
                    return index, path
        return None

    def _has_marker(self, path):
        statement = "SELECT record FROM uploads WHERE retention = 'running' AND path = %s"
        rows = run_sql(self._cluster.database_url, statement, [path.encode()])
        return any(decode_record(blob, UploadRecord).marker_history for (blob,) in rows)

    def _count_database_failures(self):
        records = [
            record for server in self._cluster.endpoints for record in server.get_log_records("transfer")
        ]
        return sum("cluster.database" in record.get("error", "") for record in records)

    def _copy_with_globus(self, export):
        name = f"{export[1:]}/globus{next(self._file_numbers)}"
        options = ["-p", 2, "-rst", "-rst-interval", 1, "-rst-retries", _MAX_ATTEMPTS]
        urls = self._source.url("large"), self._cluster.url(name)
        run_globus_url_copy(*options, *urls, env=self._cluster.pki.env(), timeout=300)
        self._verify_file(name, self._contents["large"], "copies by globus-url-copy")

    def _copy_with_gfal(self, export):
        """Copy over either protocol. gfal2 cannot resume, so the copy is repeated as FTS would."""
        number, cluster = next(self._file_numbers), self._cluster
        name = f"{export[1:]}/gfal{number}"
        urls = self._source.url("small"), cluster.url(name)
        if number % 2:
            urls = (self._source.root / "small").as_uri(), cluster.https_url(name)
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            arguments = "--force", "--checksum", "ADLER32", *urls
            result = run_gfal_tool("copy", *arguments, env=cluster.pki.env(), check=attempt == _MAX_ATTEMPTS)
            threading.Event().wait(1)
            if result.returncode == 0:
                break
            self.counts["attempts that gfal2 had to repeat"] += 1
        self._verify_file(name, self._contents["small"], "copies by gfal2")

    def _transfer_over_https(self, export):
        dav = Dav(self._cluster)
        with contextlib.closing(dav.connection):
            for _ in range(5):
                number = next(self._file_numbers)
                name, content = f"{export[1:]}/https{number}", Random(number).randbytes(300_000)
                put_response, get_response = dav("PUT", name, content), dav("GET", name)
                assert (put_response.status, get_response.status) == (201, 200), put_response.body
                assert get_response.body == content
                self._verify_file(name, content, "HTTPS uploads and downloads during drains, none failed")

    def _verify_file(self, name, content, description):
        assert self._cluster.read_stored_file(f"/{name}") == content, f"{name} has the wrong bytes"
        self._acknowledged_files[f"/{name}"] = len(content), f"{zlib.adler32(content):08x}"
        self.counts[description] += 1


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.cluster.campaign", description=__doc__)
    parser.add_argument(
        "--rounds", type=int, default=1, help="each kills every endpoint once for each export"
    )
    rounds = parser.parse_args().rounds
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cluster-")))
        pki = Pki(directory / "pki")
        postgres, minio = stack.enter_context(Postgres()), stack.enter_context(MinIO(directory / "minio"))
        cluster = stack.enter_context(ExampleCluster(directory, pki, postgres, minio, SETTINGS))
        campaign = Campaign(cluster, stack.enter_context(Globus(directory / "globus", pki)))
        for _ in range(rounds):
            with campaign.run_copy_load():
                for export, index in itertools.product(EXPORTS, range(3)):
                    campaign.kill_endpoint(export, [index])
                    campaign.start_endpoint(index)
                for signal_number in (signal.SIGINT, signal.SIGQUIT):
                    campaign.restart_database(signal_number)
            with campaign.run_https_load():
                for index in range(3):
                    campaign.drain_endpoint([index])
                    campaign.start_endpoint(index)
        campaign.check_events()
    for description, count in sorted(campaign.counts.items()):
        print(f"{count:6} {description}")


if __name__ == "__main__":
    main()
