"""Kills processes with SIGKILL during archiving, eviction, recall and removal, and checks every file.

    python -m tests.tape.crash_campaign --plugin-kills 270 --node-kills 24 --endpoint-kills 6

A plugin kill is cheap: it hits a forked process that runs only the `hsm` plugin, at a randomly chosen
file system call of one phase. The other kills hit a real endpoint at a random time after a request.
"""

import argparse
import http.client
import itertools
import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from contextlib import closing
from pathlib import Path

from gftpd.dsi import Delete, Locality, create_dsi, unwrap_result
from gftpd.dsi.conformance.driver import Driver
from tests.support.endpoint import Endpoint
from tests.support.pki import Pki
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS, wait_until
from tests.support.tape_library import TapeLibrary
from tests.tape.api_client import TapeClient

PATHS = ["/a", "/b b", "/-c"]
PHASES_BY_FUNCTION = {
    "archive_batch": "archive",
    "evict_file": "evict",
    "recall_batch": "recall",
    "remove_batch": "remove",
    "track_file": "remove",
    "_remove_link": "remove",
}
PHASES = ["archive", "evict", "recall", "remove", "archive", "evict", "recall"]
MAX_SKIPPED_CALL_COUNT = 40
AUDIT_EVENT_PREFIXES = ("os.", "open", "fcntl.", "subprocess.")


def make_content(generation):
    return random.Random(generation).randbytes(20_000 + generation % 1000)


def install_kill_trigger(phase, rng):
    """Make this process kill itself at a random system call of `phase`, or up to 50 ms after it."""
    calls, fatal_index = itertools.count(), rng.randrange(MAX_SKIPPED_CALL_COUNT)
    delay = rng.choice([0, 0, rng.uniform(0, 0.05)])

    def count_call(event, _arguments):
        if not event.startswith(AUDIT_EVENT_PREFIXES) or event == "os.kill":
            return
        names = [frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())]
        phases = [PHASES_BY_FUNCTION[name] for name in names if name in PHASES_BY_FUNCTION]
        if phases[-1:] == [phase] and next(calls) == fatal_index:
            if not delay:
                os.kill(os.getpid(), signal.SIGKILL)
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()

    sys.addaudithook(count_call)


def run_workload(options, journal_fd, rng):
    """Move each file through upload, archive, eviction and recall forever, and journal every change."""
    store = Driver(create_dsi("hsm", options))
    store.dsi.start_background_tasks()

    def change_file(path, generation):
        os.write(journal_fd, json.dumps([path, generation, "started"]).encode() + b"\n")
        store.dsi.command(Delete(path)) if generation is None else store.put(path, make_content(generation))
        os.write(journal_fd, json.dumps([path, generation, "acknowledged"]).encode() + b"\n")

    while True:
        for path, locality in zip(PATHS, store.dsi.get_localities(PATHS), strict=True):
            if isinstance(locality, FileNotFoundError):
                change_file(path, rng.getrandbits(32))
            elif rng.random() < (0.3 if locality is Locality.DISK_AND_TAPE else 0.005):
                change_file(path, rng.choice([None, rng.getrandbits(32)]))
            elif unwrap_result(locality) is Locality.DISK_AND_TAPE:
                unwrap_result(store.dsi.release_files([path])[0])
            elif locality is Locality.TAPE:
                unwrap_result(store.dsi.recall_files([path], 3600)[0])
        time.sleep(0.02)


def kill_plugin_process(options, phase, rng):
    """Run the workload in a child until it is killed in `phase`. Return its journal."""
    read_fd, write_fd = os.pipe()
    child_rng = random.Random(rng.random())
    if not (pid := os.fork()):
        try:
            signal.alarm(DEFAULT_TIMEOUT_SECONDS)
            install_kill_trigger(phase, child_rng)
            run_workload(options, write_fd, child_rng)
        finally:
            traceback.print_exc()
            os._exit(1)
    os.close(write_fd)
    with open(read_fd) as journal:
        entries = [json.loads(line) for line in journal]
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert exit_code == -signal.SIGKILL, f"the workload ended with {exit_code} before its kill in {phase}"
    return entries


def find_tape_copy(library, host_path):
    record = json.loads(os.getxattr(host_path, "user.gftpd.hsm"))
    return library.directory / record["location"] / record["id"]


def find_stored_generation(store, library, path, generations):
    """Return the one of `generations` that `path` holds in every copy that its locality claims."""
    [locality] = store.dsi.get_localities([path])
    if isinstance(locality, FileNotFoundError):
        assert None in generations, f"{path} is missing"
        return None
    copies = [] if unwrap_result(locality) is Locality.TAPE else [store.get(path)]
    if locality is not Locality.DISK:
        copies.append(find_tape_copy(library, store.dsi.options.root + path).read_bytes())
    for generation in generations - {None}:
        if all(copy == make_content(generation) for copy in copies):
            return generation
    raise AssertionError(f"{path} is {locality}, but its bytes are not those of {generations}")


def run_plugin_kills(directory, kill_count, rng):
    library, root, kill_counts = TapeLibrary(directory / "library"), directory / "root", Counter()
    options, generations = library.make_options(root), dict.fromkeys(PATHS)
    with closing(create_dsi("hsm", options)) as dsi:  # it starts no thread before the last fork
        store = Driver(dsi)
        for phase in itertools.islice(itertools.cycle(PHASES), kill_count):
            allowed = {path: {generation} for path, generation in generations.items()}
            for path, generation, state in kill_plugin_process(options, phase, rng):
                allowed[path] = {generation} | (allowed[path] if state == "started" else set())
            generations = {
                path: find_stored_generation(store, library, path, allowed[path]) for path in PATHS
            }
            kill_counts[f"plugin process in {phase}"] += 1
        dsi.start_background_tasks()
        paths = [path for path in PATHS if generations[path] is not None]
        wait_until(lambda: all(map(unwrap_result, dsi.recall_files(paths, 3600))), "the last recalls")
        wait_until(lambda: Locality.DISK not in dsi.get_localities(paths), "the last archive commands")
        assert [path for path in paths if store.get(path) != make_content(generations[path])] == []
        live_copies = sorted(find_tape_copy(library, f"{root}{path}") for path in paths)
        wait_until(lambda: library.list_copies() == live_copies, "the removal of all other tape copies")
    return kill_counts


def wait_for_client(server):
    def connect():
        client = TapeClient(server)
        client.connection.timeout = 5  # a killed node's listening socket may still have accepted it
        try:
            return client("OPTIONS").status == 200 and client
        except (OSError, http.client.HTTPException):
            return None

    return wait_until(connect, "a node to serve HTTPS")


def run_endpoint_kills(directory, node_kill_count, endpoint_kill_count, rng):
    """Each kill follows an upload, which is archived and evicted at once, and a stage request."""
    library, server = TapeLibrary(directory / "library", 0.05), Endpoint(directory, Pki(directory / "pki"))
    export = server.make_export(
        dsi="hsm", options=library.make_options(server.root, high_watermark=0, low_watermark=0)
    )
    server.update_config({"https": {}, "nodes": {"local": 1}, "export": [export]})
    targets = ["data node"] * node_kill_count + ["whole endpoint"] * endpoint_kill_count
    rng.shuffle(targets)
    request_ids = []
    with server:
        client = wait_for_client(server)
        client("PUT", "0", make_content(0))
        for index, target in enumerate(targets):
            client.wait_for_locality(str(index), "TAPE")
            assert client("PUT", str(index + 1), make_content(index + 1)).status == 201
            request_ids.append(client.stage_files(str(index)))
            time.sleep(rng.uniform(0, 0.4))
            if target == "data node":
                [node_pid] = server.node_pids()
                os.kill(node_pid, signal.SIGKILL)
                wait_until(lambda: server.node_pids() not in ([], [node_pid]), "a new node")  # noqa: B023
            else:
                server.kill()
                server.start()
            client = wait_for_client(server)
            assert [file["state"] for file in client.wait_for_request(request_ids[-1])] == ["COMPLETED"]
            assert client("GET", str(index)).body == make_content(index)
            assert client.post_paths(f"release/{request_ids[-1]}", str(index)).status == 200
        names = [str(index) for index in range(len(targets) + 1)]
        client.wait_for_request(client.stage_files(*names))
        assert [name for name in names if client("GET", name).body != make_content(int(name))] == []
        assert all(client.get_states(request_id) == ["COMPLETED"] for request_id in request_ids)
        assert not server.get_log_records("bug")
    return Counter(targets)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--plugin-kills", type=int, default=270)
    parser.add_argument("--node-kills", type=int, default=24)
    parser.add_argument("--endpoint-kills", type=int, default=6)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as directory:
        kill_counts = run_plugin_kills(Path(directory, "plugin"), arguments.plugin_kills, rng)
        if arguments.node_kills or arguments.endpoint_kills:
            kill_counts += run_endpoint_kills(
                Path(directory, "endpoint"), arguments.node_kills, arguments.endpoint_kills, rng
            )
    print(json.dumps(kill_counts))


if __name__ == "__main__":
    main()
