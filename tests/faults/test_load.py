"""Concurrent clients leak no resources. `python -m tests.benchmarks.load` measures a larger load."""

from tests.faults.conftest import FREQUENT_MARKERS
from tests.support.load import ResourceUsage, open_sessions, run_concurrent_transfers
from tests.support.mode_e_upload import ModeEUpload
from tests.support.processes import wait_until

MIB = 1 << 20


def test_descriptors_and_threads_are_released_after_finished_and_abandoned_transfers(start_endpoint):
    server = start_endpoint(FREQUENT_MARKERS)
    with open_sessions(server, 4) as clients:
        run_concurrent_transfers(server, clients, MIB)
    baseline = ResourceUsage.from_endpoint(server)

    with open_sessions(server, 200) as clients:
        assert ResourceUsage.from_endpoint(server).memory - baseline.memory < 200 * 0.2 * MIB
        run_concurrent_transfers(server, clients[:60], MIB)
        for ftp in clients[60:100]:
            ModeEUpload(ftp, "STOR /abandoned", striped=True).send(b"some bytes")

    wait_until(lambda: ResourceUsage.from_endpoint(server).is_within(baseline), f"no more than {baseline}")
