"""Kill the processes of an endpoint, and restart it."""

import json
import os
import signal

import psutil

from tests.support.processes import wait_until


def has_exited(pid):
    """Return True if `pid` has exited. A zombie's other threads may still hold its sockets."""
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.NoSuchProcess:
        return True


def kill_and_wait(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: all(map(has_exited, pids)), "the killed processes to exit")


def wait_for_nodes(endpoint):
    """Wait until all local nodes are ready."""

    def are_ready():
        # Not `endpoint.get_log_records`, which omits what was logged before the test began.
        lines = endpoint.log_file.read_text().split("\n")[:-1]
        records = [json.loads(line) for line in lines if '"ready"' in line]
        ready_names = {record["node"] for record in records if record.get("state") == "ready"}
        ready_count = sum(f"local:{pid}" in ready_names for pid in endpoint.node_pids())
        return ready_count == endpoint.settings["nodes"]["local"]

    endpoint.process.wait_until(are_ready, "its nodes were ready")


def kill_nodes(endpoint):
    kill_and_wait(*endpoint.node_pids())


def kill_front_end(endpoint):
    """Kill and restart only the front end, and wait until its old nodes exit by themselves."""
    nodes = endpoint.node_pids()
    kill_and_wait(endpoint.pid)
    endpoint.process.popen.wait()
    endpoint.start()
    wait_until(lambda: all(map(has_exited, nodes)), "the orphaned nodes to exit")


def kill_endpoint(endpoint):
    endpoint.kill()
    endpoint.start()
