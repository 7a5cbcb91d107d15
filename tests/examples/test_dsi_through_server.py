"""Plugins and modules behind a real server, as globus-url-copy sees them."""

import io
import json
import zipfile

import h5py
import numpy
import pytest

from gftpd.dsi.conformance.driver import make_random_bytes
from tests.support.endpoint import Endpoint
from tests.support.ftp_client import RawFtpClient
from tests.support.globus import run_globus_url_copy
from tests.support.processes import wait_until
from tests.support.sshd import Sshd

CONTENT = make_random_bytes(9_000_001)


@pytest.fixture(scope="module")
def server(tmp_path_factory, pki, pytestconfig):
    """Each export is named after its plugin, and keeps its files in the directory of that name."""
    server = Endpoint(tmp_path_factory.mktemp("gftpd"), pki, env={"PYTHONPATH": pytestconfig.rootpath})

    def create_export(name, dsi, options=None, **extra_options):
        (server.root / name).mkdir()
        options = {"root": server.root / name} | extra_options if options is None else options
        table = {"dsi": dsi, "options": options, "modules": ["zip", "examples.hdf5_slice:hdf5_slice"]}
        return server.make_export(path=f"/{name}") | table

    with Sshd(tmp_path_factory.mktemp("sshd")).run_server() as sshd:
        exports = [
            create_export("posix", "posix"),
            create_export("sftp", "fsspec", sshd.get_plugin_options(server.root / "sftp")),
            create_export("folder", "examples.folder_dsi:Folder"),
            create_export("tape", "examples.tape_dsi:Tape", mount_seconds=0.1),
            create_export("zero", "examples.zero_dsi:Zero", {}),
        ]
        server.update_config({"export": exports})
        with server:
            yield server


@pytest.fixture(scope="module")
def single_node_server(tmp_path_factory, pki, pytestconfig):
    """A server with one node, so that a fault that damages the node also fails the next transfer."""
    server = Endpoint(tmp_path_factory.mktemp("gftpd"), pki, env={"PYTHONPATH": pytestconfig.rootpath})
    tape = {"drives": 1, "mount_seconds": 0, "queue_seconds": 30}
    exports = [
        server.make_export(dsi="tests.examples.faulty_dsi:FaultyDSI"),
        server.make_export(path="/tape", dsi="examples.tape_dsi:Tape", options=tape),
    ]
    server.update_config({"export": exports, "nodes": {"local": 1}, "limits": {"stall_timeout": 3}})
    server.expect_bug("a bug in the plugin")
    with server:
        yield server


@pytest.fixture
def run_guc(pki):
    return lambda *arguments, **options: run_globus_url_copy(*arguments, env=pki.env(), **options)


def wait_for_phases(server, path):
    """Wait for the transfer of `path` to end. Return the phases of its events, except progress."""

    def get_final_events():
        lines = server.root.with_suffix(".events").read_text().split("\n")[:-1]
        events = [event for event in map(json.loads, lines) if event["path"] == path]
        assert len({event["transfer"] for event in events}) <= 1
        return events and events[-1]["phase"] in ("finished", "aborted") and events

    return [
        event["phase"]
        for event in wait_until(get_final_events, "the last event")
        if event["phase"] != "progress"
    ]


@pytest.mark.parametrize("flags", ["-p 8 -verify-checksum", "-p 2 -stripe"])
@pytest.mark.parametrize("export", ["sftp", "folder", "tape"])
def test_file_round_trips_through_plugin_by_third_party_copy(server, run_guc, export, flags):
    name = flags.split()[-1]
    (server.root / "posix/original").write_bytes(CONTENT)

    run_guc(*flags.split(), server.url("posix/original"), server.url(f"{export}/{name}"))
    run_guc(*flags.split(), server.url(f"{export}/{name}"), server.url(f"posix/{export}{name}"))

    assert (server.root / export / name).read_bytes() == CONTENT
    assert (server.root / f"posix/{export}{name}").read_bytes() == CONTENT


def test_interrupted_sftp_upload_resumes_in_another_session(server, pki):
    def upload_part(part, *restart_commands):
        with RawFtpClient.login(server, pki) as ftp:
            for line in ("TYPE I", "DCAU N", f"ALLO {len(CONTENT)}"):
                ftp.expect(line, 200)
            with ftp.connect_passive() as data:
                for line in restart_commands:
                    ftp.expect(line, 350)
                ftp.send("STOR /sftp/resumed")
                assert ftp.read_reply().code < 200
                data.sendall(part)
            return ftp.read_final_reply()

    interrupted_reply = upload_part(CONTENT[:4_000_000])
    was_published_early = (server.root / "sftp/resumed").exists()
    resumed_reply = upload_part(CONTENT[4_000_000:], "REST 4000000")

    assert (interrupted_reply.code, resumed_reply.code) == (426, 226)
    assert f"4000000 of {len(CONTENT)} bytes" in interrupted_reply.text
    assert not was_published_early
    assert (server.root / "sftp/resumed").read_bytes() == CONTENT


def test_zero_dsi_serves_zeros_and_discards_uploads(server, run_guc, local):
    run_guc("-p", "4", server.url("zero/9M"), local.url("zeros"))
    run_guc("-p", "4", "-stripe", server.url("zero/100M"), server.url("zero/null"))
    download = run_guc(server.url("zero/null"), local.url("null"), check=False)

    assert (local.root / "zeros").read_bytes() == bytes(9 << 20)
    assert download.returncode != 0
    assert "No such file" in download.stderr


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("export", ["posix", "sftp"])
def test_zip_module_sends_one_member(server, run_guc, local, export, method):
    with zipfile.ZipFile(server.root / export / "a.zip", "w", method, compresslevel=1) as archive:
        archive.writestr("other", b"other")
        archive.writestr("night 1/selected", CONTENT)

    run_guc(
        "-p", "4", "-smn", "zip", "-smp", "night 1/selected", server.url(f"{export}/a.zip"), local.url("out")
    )

    assert (local.root / "out").read_bytes() == CONTENT


def test_hdf5_module_sends_slice(server, run_guc, local):
    images = numpy.arange(60_000, dtype="i4").reshape(30, 2000)
    with h5py.File(server.root / "folder/a.h5", "w") as file:
        file.create_dataset("run/images", data=images, compression="gzip")
    module = ["-smn", "hdf5_slice", "-smp", "run/images[10:20,:64]"]

    run_guc(*module, server.url("folder/a.h5"), local.url("out"))

    assert numpy.array_equal(numpy.load(io.BytesIO((local.root / "out").read_bytes())), images[10:20, :64])


@pytest.mark.parametrize("fault", ["raises-in-send", "raises-in-read", "reads-short", "blocks-in-read"])
def test_plugin_fault_fails_only_its_download(single_node_server, run_guc, local, fault):
    node_pids = single_node_server.node_pids()
    for name in (fault, f"after-{fault}"):
        (single_node_server.root / name).write_bytes(CONTENT[:500_000])

    result = run_guc("-p", "2", single_node_server.url(fault), local.url("out"), check=False)
    run_guc(single_node_server.url(f"after-{fault}"), local.url("out"))

    assert result.returncode != 0
    assert (local.root / "out").read_bytes() == CONTENT[:500_000]
    assert single_node_server.node_pids() == node_pids
    assert wait_for_phases(single_node_server, f"/after-{fault}") == ["started", "finished"]
    if "blocks" not in fault:
        assert wait_for_phases(single_node_server, f"/{fault}") == ["started", "aborted"]


@pytest.mark.parametrize(
    "fault", ["raises-in-recv", "raises-in-write", "raises-in-commit", "blocks-in-write"]
)
def test_plugin_fault_fails_only_its_upload_and_publishes_nothing(single_node_server, run_guc, local, fault):
    node_pids = single_node_server.node_pids()
    (local.root / "in").write_bytes(CONTENT[:500_000])

    result = run_guc("-p", "2", local.url("in"), single_node_server.url(fault), check=False)
    run_guc(local.url("in"), single_node_server.url(f"after-{fault}"))

    assert result.returncode != 0
    assert (single_node_server.root / f"after-{fault}").read_bytes() == CONTENT[:500_000]
    assert not (single_node_server.root / fault).exists()
    assert single_node_server.node_pids() == node_pids
    assert wait_for_phases(single_node_server, f"/after-{fault}") == ["started", "finished"]
    if "blocks" not in fault:
        assert wait_for_phases(single_node_server, f"/{fault}") == ["started", "aborted"]


def begin_upload(ftp, path):
    ftp.expect("TYPE I", 200)
    ftp.expect("DCAU N", 200)
    data = ftp.connect_passive()
    ftp.send(f"STOR {path}")
    assert ftp.read_reply().code < 200
    data.sendall(b"the beginning")


@pytest.mark.parametrize("interruption", ["abor", "disconnect"])
def test_interrupted_upload_sends_one_started_and_one_aborted_event(single_node_server, pki, interruption):
    with RawFtpClient.login(single_node_server, pki) as ftp:
        begin_upload(ftp, f"/{interruption}")
        if interruption == "abor":
            ftp.send("ABOR")
            reply = ftp.read_final_reply()
            assert (reply.code, "aborted" in reply.text) == (426, True)

    assert wait_for_phases(single_node_server, f"/{interruption}") == ["started", "aborted"]


def test_interrupted_upload_releases_tape_drive(single_node_server, pki, run_guc, local):
    with RawFtpClient.login(single_node_server, pki) as ftp:
        begin_upload(ftp, "/tape/abandoned")
    (local.root / "in").write_bytes(b"next in line")

    run_guc(local.url("in"), single_node_server.url("tape/next"))

    assert (single_node_server.root / "next").read_bytes() == b"next in line"
