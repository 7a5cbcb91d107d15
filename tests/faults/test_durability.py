"""The order of the flushes that a restart marker, an event and a 226 reply depend on."""

import re

import pytest

from gftpd.dsi import STAGE_PREFIX
from tests.faults.conftest import FREQUENT_MARKERS
from tests.support.endpoint import Endpoint
from tests.support.ftp_client import RawFtpClient
from tests.support.mode_e_pipeline import UploadPipeline
from tests.support.mode_e_upload import ModeEUpload
from tests.support.processes import allocate_port, require_program
from tests.support.stream_upload import store_file
from tests.webdav.client import Dav

STAGING_FILE = r"\d+<[^>]*/root/\.[^/>]+>"
WRITE_AHEAD_LOG = r"\d+<[^>]*/state.sqlite3-wal>"
STEP_PATTERNS = {
    "write": rf"(pwrite64|write)\({STAGING_FILE}",
    "sync data": rf"f(data)?sync\({STAGING_FILE}",
    "sync directory": r"fsync\(\d+<[^>]*/root>",
    "write record": rf"pwrite64\({WRITE_AHEAD_LOG}.*held",
    "write event": rf"pwrite64\({WRITE_AHEAD_LOG}.*/small",
    "sync state": rf"f(data)?sync\({WRITE_AHEAD_LOG}",
    "publish": r'(rename|link)\w*\(.*"(large|small)"',
    "111": r"(write|sendto)\(.*111 Range Marker",
    "226": r"(write|sendto)\(.*226 Transfer",
}


def parse_steps(trace, patterns=STEP_PATTERNS):
    """Return each step's name, and the numbers of the lines on which its call began and returned."""
    steps, unfinished_calls = [], {}
    for end, line in enumerate(trace.splitlines()):
        thread, call = line.split(maxsplit=1)
        start = end
        if call.endswith("<unfinished ...>"):
            unfinished_calls[thread] = end, call
            continue
        if call.startswith("<..."):
            start, call = unfinished_calls.pop(thread)
        steps += [(name, start, end) for name, pattern in patterns.items() if re.match(pattern, call)]
    return steps


def assert_in_order(steps, first_name, *names):
    """Starting from the last step named `first_name`, assert that each returns before the next begins."""
    *middle_names, last_name = names
    position = max(end for name, _, end in steps if name == first_name)
    limit = min(start for name, start, _ in steps if name == last_name and start > position)
    for expected in middle_names:
        ends = [end for name, start, end in steps if name == expected and position < start <= end < limit]
        assert ends, f"no {expected} between lines {position} and {limit}: {steps}"
        position = min(ends)


def find_step(steps, name):
    return [step[0] for step in steps].index(name)


@pytest.fixture(scope="module")
def traced_server(tmp_path_factory, pki):
    """An endpoint under strace, which writes to its `trace_path`."""
    directory = tmp_path_factory.mktemp("traced")
    calls = "trace=pwrite64,write,sendto,fsync,fdatasync,rename,renameat,renameat2,linkat"
    strace = [require_program("strace", "strace"), "-f", "--seccomp-bpf", "-yy", "-s", 4096, "-e", calls]
    settings = FREQUENT_MARKERS | {"nodes": {"local": 1}, "https": {}}
    server = Endpoint(directory / "gftpd", pki, settings, launcher=[*strace, "-o", directory / "trace"])
    server.trace_path = directory / "trace"
    # The replies to an anonymous client are not encrypted.
    export = server.make_export(path="/plain", write=["anonymous", "alice"])
    events_root = directory / "events/root"
    events_root.mkdir(parents=True)
    events = {"webhook": f"http://127.0.0.1:{allocate_port()}/"}
    events_export = export | {"path": "/events", "options": {"root": events_root}, "events": events}
    server.update_config({"export": [export, events_export]})
    with server:
        yield server


def start_tracing(server):
    """Return a function that waits for `count` later steps named `last_name`, and returns all later steps."""
    first_line = server.trace_path.read_text().count("\n")

    def wait_for_steps(last_name, count, patterns=STEP_PATTERNS):
        def read_steps():
            steps = parse_steps(server.trace_path.read_text().rpartition("\n")[0], patterns)
            steps = [step for step in steps if step[1] >= first_line]
            return [name for name, _, _ in steps].count(last_name) >= count and steps

        return server.process.wait_until(read_steps, f"{last_name} was traced")

    return wait_for_steps


def test_marker_publish_and_226_follow_their_flushes(traced_server):
    wait_for_steps = start_tracing(traced_server)

    with RawFtpClient.login_anonymously(traced_server) as ftp:
        store_file(ftp, "/plain/small", b"data")
        small_steps = wait_for_steps("226", 1)
        store_file(ftp, "/events/small", b"data")
        event_steps = wait_for_steps("226", 2)
        ftp.expect("TREV restart 1", 200)
        upload = ModeEUpload(ftp, "STOR /plain/large", 8).send(b"old ").wait_for_marker((0, 4))
        marker_steps = wait_for_steps("111", 1)
        upload.send(b"old text", (4, 8)).finish_upload()
        large_steps = wait_for_steps("226", 3)

    for steps in (small_steps, event_steps, large_steps):
        assert_in_order(steps, "write", "sync data", "publish", "sync directory", "226")
    assert_in_order(event_steps, "write", "write event", "sync state", "publish")
    assert_in_order(marker_steps, "write", "sync data", "sync directory", "write record", "sync state", "111")


@pytest.mark.parametrize("export_path", ["/plain", "/events"])
def test_batch_flushes_each_file_before_its_rename_and_the_directory_before_any_226(
    traced_server, export_path
):
    names = ["small-new", "small-existing", "small-last"]
    with RawFtpClient.login_anonymously(traced_server) as ftp:
        pipeline, wait_for_first = UploadPipeline(ftp), start_tracing(traced_server)
        pipeline.store_files([(f"{export_path}/small-existing", b"old")])
        wait_for_first("226", 1)
        wait_for_steps = start_tracing(traced_server)

        pipeline.store_files([(f"{export_path}/{name}", name.encode()) for name in names])
        wait_for_steps("226", 1)

    patterns = {}
    for name in names:
        *_, stage = re.findall(
            rf'"({re.escape(STAGE_PREFIX)}\w+)".*"{name}"', traced_server.trace_path.read_text()
        )
        patterns[f"write {name}"] = rf'write\(\d+<[^>]*/{stage}>, "{name}"'
        patterns[f"sync {name}"] = rf"fsync\(\d+<[^>]*/{stage}>"
        patterns[f"publish {name}"] = rf'(rename|link)\w*\(.*"{stage}".*"{name}"'
    steps = wait_for_steps("226", 1, STEP_PATTERNS | patterns)
    assert [name for name, _, _ in steps].count("sync directory") == 1  # so it was one batch
    for name in names:
        assert_in_order(steps, f"write {name}", f"sync {name}", f"publish {name}", "sync directory", "226")
    if export_path == "/events":
        assert_in_order(
            steps[: find_step(steps, "publish small-new") + 1],
            "write event",
            "sync state",
            "publish small-new",
        )
    assert find_step(steps, "sync directory") < find_step(steps, "226")


def test_repeated_put_flushes_file_and_directory_before_its_response(traced_server):
    response_pattern = rf"(write|sendto)\(\d+<TCP:\[127.0.0.1:{traced_server.https_port}->"
    batch_write_pattern = rf"write\({STAGING_FILE}"  # the general path uses pwrite64
    patterns = STEP_PATTERNS | {"batch write": batch_write_pattern, "201": response_pattern}
    dav = Dav(traced_server)
    dav("PUT", "plain/first", b"data")
    wait_for_steps = start_tracing(traced_server)

    status = dav("PUT", "plain/small", b"data").status
    dav("PUT", "plain/last", b"data")
    steps = wait_for_steps("batch write", 2, patterns)
    dav.connection.close()

    assert status == 201
    del steps[max(index for index, step in enumerate(steps) if step[0] == "batch write") :]
    assert_in_order(steps, "batch write", "sync data", "publish", "sync directory", "201")
