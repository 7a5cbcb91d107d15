"""Real clients resume after a crash or a broken connection."""

import contextlib
import re
import signal

import psutil
import pytest

from tests.faults.blocking_dsi import BLOCKING_DSI, PLUGIN_ENV, Barrier
from tests.faults.conftest import FREQUENT_MARKERS
from tests.faults.crashes import kill_endpoint, kill_front_end, kill_nodes, wait_for_nodes
from tests.support.curl import build_curl_command
from tests.support.endpoint import Endpoint
from tests.support.files import compute_fingerprint, snapshot_directory, write_random_file
from tests.support.globus import build_guc_command, run_globus_url_copy
from tests.support.mode_e_upload import ModeEUpload, count_range_bytes, parse_restart_markers
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS, Process, require_program, run_program, wait_until

MIB = 1 << 20
SIZE, BARRIER_OFFSET = 4 * MIB - 1234, 2 * MIB
RESTART_OPTIONS = ["-rst", "-rst-interval", 1]


@pytest.fixture(scope="module")
def shared_blocking_endpoint(tmp_path_factory, pki):
    server = Endpoint(tmp_path_factory.mktemp("gftpd"), pki, FREQUENT_MARKERS, env=PLUGIN_ENV)
    everybody = ["*", "anonymous"]
    export = server.make_export(dsi=BLOCKING_DSI, read=everybody, write=everybody)
    server.update_config({"export": [export]})
    with server:
        yield server


@pytest.fixture
def blocking_server(shared_blocking_endpoint):
    """An empty directory whose transfers block at `BARRIER_OFFSET` until `barrier.open()`."""
    view = shared_blocking_endpoint.create_subdirectory()
    view.barrier = Barrier(shared_blocking_endpoint.root, "data")
    view.barrier.close(BARRIER_OFFSET)
    wait_for_nodes(view)
    yield view
    view.barrier.open()
    shared_blocking_endpoint.process = view.process
    print(view.read_log())


@pytest.fixture
def start_client(tmp_path, pki):
    with contextlib.ExitStack() as stack:

        def start(command):
            client = Process(command, tmp_path / "client.log", env=pki.env(LFTP_HOME=tmp_path))
            stack.callback(lambda: print(re.sub(r".*buffer 0x.*\n", "", client.read_output())))
            stack.callback(client.kill)
            return client

        yield start


def wait_for_markers(client, count=BARRIER_OFFSET):
    client.wait_until(
        lambda: count_range_bytes(parse_restart_markers(client.read_output())) >= count, "restart markers"
    )


def crash_at_barrier(blocking_server, crash, client):
    """Run `crash` while `client` is stopped, since globus-url-copy exits if it finds the port closed."""
    client.popen.send_signal(signal.SIGSTOP)
    crash(blocking_server)
    blocking_server.barrier.open()
    client.popen.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    "source, options, crash",
    [
        ("globus", "-p 3", kill_nodes),
        ("globus", "-p 2 -dcpriv", kill_front_end),
        ("globus", "-stripe -p 2", kill_endpoint),
        ("server", "-stripe -sbs 300000 -verify-checksum -checksum-alg ADLER32", kill_nodes),
    ],
)
def test_rst_resumes_overwrite_after_destination_crash(
    request, blocking_server, start_client, source, options, crash
):
    source = request.getfixturevalue(source)
    write_random_file(source.root / "f", SIZE)
    old = write_random_file(blocking_server.root / "f", SIZE + 5)
    client = start_client(
        build_guc_command(
            "-dbg", *RESTART_OPTIONS, *options.split(), source.url("f"), blocking_server.url("f")
        )
    )
    wait_for_markers(client)
    assert compute_fingerprint((blocking_server.root / "f").read_bytes()) == compute_fingerprint(old)

    crash_at_barrier(blocking_server, crash, client)

    assert client.popen.wait(DEFAULT_TIMEOUT_SECONDS) == 0
    assert snapshot_directory(blocking_server.root) == snapshot_directory(source.root)
    assert blocking_server.wait_for_record("transfer", result="ok")["bytes"] <= SIZE - BARRIER_OFFSET


def test_striped_globus_source_that_skips_blocks_after_rest_leaves_old_file(
    blocking_server, striped_globus, start_client
):
    """Its stripes send nothing if REST covers their first block, and it replies 226."""
    write_random_file(striped_globus.root / "f", SIZE)
    old = write_random_file(blocking_server.root / "f", 1000)
    client = start_client(
        build_guc_command(
            "-dbg", *RESTART_OPTIONS, "-stripe", striped_globus.url("f"), blocking_server.url("f")
        )
    )
    wait_for_markers(client)

    crash_at_barrier(blocking_server, kill_endpoint, client)

    client.wait_until(
        lambda: f"426 Bad transfer: the data ends after {BARRIER_OFFSET}" in client.read_output(),
        "the 426 reply",
    )
    assert (blocking_server.root / "f").read_bytes() == old


@pytest.mark.parametrize(
    "destination, options, crash",
    [
        ("globus", "-p 2", kill_endpoint),
        ("striped_globus", "-stripe", kill_nodes),
        ("server", "-p 2", kill_nodes),
    ],
)
def test_rst_resumes_after_source_crash(request, blocking_server, start_client, destination, options, crash):
    destination = request.getfixturevalue(destination)
    write_random_file(blocking_server.root / "f", SIZE)
    client = start_client(
        build_guc_command(
            "-dbg", *RESTART_OPTIONS, *options.split(), blocking_server.url("f"), destination.url("f")
        )
    )
    wait_for_markers(client, 1)

    crash_at_barrier(blocking_server, crash, client)

    assert client.popen.wait(DEFAULT_TIMEOUT_SECONDS) == 0
    assert re.search(r"^REST \d+-\d+", client.read_output(), re.MULTILINE)
    assert snapshot_directory(destination.root) == snapshot_directory(blocking_server.root)


def interrupt_and_wait_for_dump(client, dump):
    wait_for_markers(client)
    wait_until(
        lambda: psutil.Process(client.pid).status() == psutil.STATUS_SLEEPING,
        "the client to process the markers",
    )
    client.popen.send_signal(signal.SIGINT)  # it saves an offset only on SIGINT, and once a minute
    wait_until(
        lambda: str(BARRIER_OFFSET) in dump.read_text().rpartition('"')[2], "an offset in the dump file"
    )
    client.kill()  # if it saw its transfer fail, it would drop the offset


@pytest.mark.parametrize("options, crash", [("-p 2", kill_front_end), ("-stripe", kill_nodes)])
def test_df_resumes_copy_after_crash(blocking_server, globus, start_client, pki, tmp_path, options, crash):
    write_random_file(globus.root / "f", SIZE)
    write_random_file(blocking_server.root / "f", SIZE + 5)
    arguments = ["-df", tmp_path / "dump", *options.split(), globus.url("f"), blocking_server.url("f")]
    interrupt_and_wait_for_dump(
        client := start_client(build_guc_command("-dbg", *arguments)), tmp_path / "dump"
    )

    crash_at_barrier(blocking_server, crash, client)

    assert f"REST 0-{BARRIER_OFFSET}" in run_globus_url_copy(*arguments, env=pki.env()).stderr
    assert snapshot_directory(blocking_server.root) == snapshot_directory(globus.root)


def test_df_resumes_put_only_from_durable_bytes(blocking_server, local, start_client, pki, tmp_path):
    write_random_file(local.root / "f", SIZE)
    old = write_random_file(blocking_server.root / "f", 1000)
    urls = local.url("f"), blocking_server.url("f")
    wait_for_markers(client := start_client(build_guc_command("-dbg", "-p", 1, *urls)))
    crash_at_barrier(blocking_server, kill_nodes, client)
    client.kill()

    def resume_upload(offset):
        (tmp_path / "dump").write_text('"{}" "{}" {}\n'.format(*urls, offset))  # what it had sent by then
        return run_globus_url_copy("-df", tmp_path / "dump", "-p", 1, *urls, env=pki.env(), check=False)

    assert "554 Cannot resume" in resume_upload(BARRIER_OFFSET + 1).stderr
    assert (blocking_server.root / "f").read_bytes() == old
    result = resume_upload(BARRIER_OFFSET - 12345)
    assert result.returncode == 0
    assert snapshot_directory(blocking_server.root) == snapshot_directory(local.root)


def test_delete_invalidates_disconnected_upload_that_is_still_writing(blocking_server, login):
    ftp = login(blocking_server)
    upload = (
        ModeEUpload(ftp, f"STOR {blocking_server.path('f')}")
        .send(bytes(SIZE), (0, 10))
        .wait_for_marker((0, 10))
    )
    upload.send(bytes(SIZE), (BARRIER_OFFSET, BARRIER_OFFSET + 10))
    wait_until(blocking_server.barrier.has_waiter, "the write to reach the barrier")

    ftp.close()
    login(blocking_server).expect(f"DELE {blocking_server.path('f')}", 550)
    blocking_server.barrier.open()

    wait_until(lambda: not any(blocking_server.root.iterdir()), "the staging file to be removed")


def build_curl_ftp_command(server, *options):
    return build_curl_command("--verbose", *options, server.url("f", scheme="ftp"))


def build_lftp_command(server, local, script):
    start = f"debug 5; set net:max-retries 1; open ftp://127.0.0.1:{server.port}; cd {server.path()}"
    return [require_program("lftp", "lftp"), "--norc", "-c", f"{start}; lcd {local.root}; {script}"]


def interrupt_upload(blocking_server, client):
    client.wait_until(blocking_server.barrier.has_waiter, "the upload to reach the barrier")
    client.kill()
    blocking_server.barrier.open()
    blocking_server.wait_for_record("transfer", result="failed")


@pytest.mark.parametrize("old_size", [None, 1000])
def test_curl_resume_gives_new_content_or_554(blocking_server, local, start_client, pki, old_size):
    new = write_random_file(local.root / "f", 5 * SIZE)
    old = old_size and write_random_file(blocking_server.root / "f", old_size)
    interrupt_upload(
        blocking_server, start_client(build_curl_ftp_command(blocking_server, "-T", local.root / "f"))
    )

    result = run_program(
        *build_curl_ftp_command(blocking_server, "-C", "-", "-T", local.root / "f"),
        env=pki.env(None),
        check=False,
    )

    assert ("554 Cannot resume" in result.stderr) == bool(result.returncode) == bool(old)
    assert compute_fingerprint((blocking_server.root / "f").read_bytes()) == compute_fingerprint(old or new)


@pytest.mark.parametrize("old_size", [None, 1000, 4 * SIZE])
def test_lftp_reput_gives_new_content_or_554(blocking_server, local, start_client, pki, tmp_path, old_size):
    new = write_random_file(local.root / "f", 5 * SIZE)
    old = old_size and write_random_file(blocking_server.root / "f", old_size)
    interrupt_upload(blocking_server, start_client(build_lftp_command(blocking_server, local, "put f")))

    result = run_program(
        *build_lftp_command(blocking_server, local, "reput f"),
        env=pki.env(None, LFTP_HOME=tmp_path),
        check=False,
    )

    assert not result.returncode or "554 Cannot resume" in result.stderr
    assert compute_fingerprint((blocking_server.root / "f").read_bytes()) == compute_fingerprint(
        old if result.returncode else new
    )


@pytest.mark.parametrize("program", ["curl", "lftp"])
def test_download_resumes_after_node_is_killed(blocking_server, local, start_client, pki, tmp_path, program):
    write_random_file(blocking_server.root / "f", SIZE)
    copy = local.root / "f"
    command = (
        build_curl_ftp_command(blocking_server, "-C", "-", "-o", copy)
        if program == "curl"
        else build_lftp_command(blocking_server, local, "reget f")
    )
    client = start_client(command)
    client.wait_until(lambda: copy.exists() and copy.stat().st_size >= MIB, "a part of the file")

    crash_at_barrier(blocking_server, kill_nodes, client)
    client.popen.wait(DEFAULT_TIMEOUT_SECONDS)
    transcript = run_program(*command, env=pki.env(None, LFTP_HOME=tmp_path)).stderr

    assert re.search(r"REST [1-9]", client.read_output() + transcript)
    assert snapshot_directory(local.root) == snapshot_directory(blocking_server.root)
