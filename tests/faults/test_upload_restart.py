"""Which uploads can be resumed and by whom, and what readers see meanwhile."""

import contextlib
import errno
import os
import re
import zlib

import pytest

from gftpd.dsi import Failure
from gftpd.runtime.job import Job
from tests.faults.conftest import FREQUENT_MARKERS
from tests.faults.crashes import kill_endpoint, kill_front_end, kill_nodes
from tests.faults.small_tmpfs import SmallTmpfs
from tests.support.mode_e_blocks import assemble_blocks, encode_last_block, read_blocks
from tests.support.mode_e_upload import ModeEUpload, get_missing_ranges
from tests.support.processes import wait_until

SIZE = 4000
OLD, NEW, OTHER = os.urandom(700), os.urandom(SIZE), os.urandom(SIZE)
CANNOT_RESUME = 554


class TargetFile:
    """The destination of a test's uploads. It starts with the content `OLD`."""

    def __init__(self, server, login):
        self.server, self.path, self.file = server, server.path("f"), server.root / "f"
        self.login = lambda user="alice": login(server, user)
        self.file.write_bytes(OLD)

    def start_stor(self, *restart_ranges, user="alice", size=SIZE, **options):
        return ModeEUpload(self.login(user), f"STOR {self.path}", size, restart_ranges, **options)

    def start_esto(self, offset, size=None, restart_ranges=()):
        return ModeEUpload(self.login(), f"ESTO A {offset} {self.path}", size, restart_ranges)

    def interrupt_upload(self, *spans, content=NEW, **options):
        assert (
            self.start_stor(**options).send(content, *spans).wait_for_marker(*spans).disconnect_data().code
            == 426
        )

    def resume_upload(self, offset, content=NEW, **options):
        return self.start_stor((0, offset), **options).send(content, (offset, SIZE)).finish_upload()

    def list_staging_files(self):
        return [entry for entry in os.listdir(self.server.root) if entry != "f"]

    def assert_content(self, content):
        assert self.file.read_bytes() == content
        checksum = self.login().expect(f"CKSM ADLER32 0 -1 {self.path}", 213).text
        assert int(checksum, 16) == zlib.adler32(content)


@pytest.fixture
def target(server, login):
    return TargetFile(server, login)


def test_upload_resumes_from_range_list(target):
    target.interrupt_upload((0, 1000), (2000, 3000))
    target.assert_content(OLD)

    reply = target.start_stor((0, 1000), (2000, 3000)).send(NEW, (3000, SIZE), (1000, 2000)).finish_upload()
    assert reply.code == 226

    target.assert_content(NEW)
    assert not target.list_staging_files()


def test_resume_before_last_marker_succeeds(target):
    target.interrupt_upload((0, 3000))

    reply = target.resume_upload(1000)
    assert reply.code == 226
    target.assert_content(NEW)


@pytest.mark.parametrize(
    ("restart_offset", "expected_content"),
    [(1000, NEW[:1000] + OTHER[1000:2000] + NEW[2000:]), (2000, NEW)],
    ids=["outside-rest-ranges", "within-rest-ranges"],
)
def test_resume_that_resends_acknowledged_bytes_and_crashes_leaves_true_checksum(
    target, restart_offset, expected_content
):
    target.interrupt_upload((0, 2000))
    (ftp := target.login()).expect("TREV restart 600", 200)
    [staging_file] = (target.server.root / name for name in target.list_staging_files())
    upload = ModeEUpload(ftp, f"STOR {target.path}", SIZE, [(0, restart_offset)])
    upload.send(OTHER, (1000, 2000), (3000, SIZE))
    wait_until(lambda: staging_file.stat().st_size == SIZE, "the last block")
    kill_nodes(target.server)

    reply = target.resume_upload(2000)

    assert reply.code == 226
    target.assert_content(expected_content)


def test_data_before_disconnect_is_recorded(target):
    ftp = target.login()
    ftp.expect("TREV restart 3600", 200)
    upload = ModeEUpload(ftp, f"STOR {target.path}", SIZE).send(NEW, (0, 1234))

    reply = upload.disconnect_data()
    assert reply.code == 426
    assert upload.acknowledged_ranges == [(0, 1234)]
    reply = target.resume_upload(1234)
    assert reply.code == 226
    target.assert_content(NEW)


def test_marker_bytes_triggers_marker_before_interval(start_endpoint, login):
    server = start_endpoint({"gridftp": {"marker_interval": 3600}, "staging": {"marker_bytes": 1000}})

    TargetFile(server, login).start_stor().send(NEW, (0, 1000)).wait_for_marker((0, 1000))


def test_stream_mode_gets_markers_only_after_trev_and_resumes(target):
    ftp = target.login()
    ftp.expect(f"ALLO {SIZE}", 200)
    last_reply = ftp.upload(f"STOR {target.path}", NEW[:500])
    assert last_reply.code == 426
    assert not ftp.preliminary_replies

    for line in ("TREV restart 1", f"ALLO {SIZE}", "REST 500"):
        ftp.expect(line, 200, 350)
    last_reply = ftp.upload(f"STOR {target.path}", NEW[500:900])
    assert last_reply.code == 426
    assert [reply.text for reply in ftp.preliminary_replies] == ["Range Marker 500-900"]

    ftp.expect("REST 900", 350)
    last_reply = ftp.upload(f"STOR {target.path}", NEW[900:])
    assert last_reply.code == 226
    target.assert_content(NEW)


def test_download_skips_rest_ranges(target):
    ftp = target.login()
    ftp.expect("REST 0-100,300-400", 350)
    downloaded = ftp.download(f"RETR {target.path}")
    assert downloaded == OLD[100:300] + OLD[400:]

    ftp.expect("MODE E", 200)
    listener = ftp.listen_active()
    ftp.expect("REST 0-100,300-400", 350)
    ftp.send(f"RETR {target.path}")
    assert (
        assemble_blocks(read_blocks(ftp.accept_connection(listener)))
        == bytes(100) + OLD[100:300] + bytes(100) + OLD[400:]
    )
    assert ftp.read_final_reply().code == 226


def test_download_with_rest_beyond_end_returns_554(target):
    ftp = target.login()
    ftp.connect_passive()
    ftp.expect(f"REST {len(OLD) + 1}", 350)

    ftp.expect(f"RETR {target.path}", CANNOT_RESUME)


@pytest.mark.parametrize("ranges", ["-5", "5-", "9-3", "1-2,", "1-2;3-4", "x", "0-" + "9" * 30, "٣"])
def test_malformed_rest_returns_501(target, ranges):
    target.login().expect(f"REST {ranges}", 501)


@pytest.mark.parametrize(
    "restart_ranges, options",
    [((0, 1001), {}), ((0, 1000), {"user": "bob"}), ((0, 1000), {"size": SIZE + 1})],
    ids=["more bytes", "another identity", "another size"],
)
def test_rest_with_mismatched_range_user_or_size_returns_554(target, restart_ranges, options):
    target.interrupt_upload((0, 1000))

    reply = target.start_stor(restart_ranges, **options).finish_upload()
    assert reply.code == CANNOT_RESUME

    target.assert_content(OLD)
    reply = target.resume_upload(1000)
    assert reply.code == 226
    target.assert_content(NEW)


@pytest.mark.parametrize("offset", [100, len(OLD)])
def test_mode_e_rest_without_interrupted_upload_returns_554(target, offset):
    reply = target.resume_upload(offset)
    assert reply.code == CANNOT_RESUME
    target.assert_content(OLD)


def test_stream_mode_rest_extends_published_file_only_at_its_size(target):
    ftp = target.login()
    for offset, code in ((len(OLD) - 1, CANNOT_RESUME), (len(OLD) + 1, CANNOT_RESUME), (len(OLD), 226)):
        ftp.expect(f"REST {offset}", 350)
        reply = ftp.upload(f"STOR {target.path}", b"tail")
        assert reply.code == code

    target.assert_content(OLD + b"tail")


def test_resume_of_running_upload_returns_450(target):
    running = target.start_stor().send(NEW, (0, 1000)).wait_for_marker((0, 1000))

    reply = target.resume_upload(1000, OTHER)
    assert reply.code == 450
    reply = running.send(NEW, (1000, SIZE)).finish_upload()
    assert reply.code == 226
    target.assert_content(NEW)


def test_marker_of_replaced_upload_does_not_resume_later_upload(target):
    target.interrupt_upload((0, 1000))
    target.interrupt_upload((0, 2000), content=OTHER)

    reply = target.resume_upload(1000)
    assert reply.code == CANNOT_RESUME
    target.assert_content(OLD)


def test_last_marker_of_replaced_upload_is_not_sent_again(target):
    target.interrupt_upload((0, 1000))
    later = target.start_stor().send(OTHER, (0, 1000))

    reply = later.disconnect_data()
    assert reply.code == 426
    assert not later.acknowledged_ranges
    reply = target.resume_upload(1000)
    assert reply.code == CANNOT_RESUME
    target.assert_content(OLD)


def test_last_marker_of_published_upload_is_not_sent_again(target):
    target.interrupt_upload((0, 1000))
    reply = target.resume_upload(1000)
    assert reply.code == 226
    later = target.start_stor().send(OTHER, (0, 1000))

    reply = later.disconnect_data()
    assert reply.code == 426
    assert not later.acknowledged_ranges
    reply = target.resume_upload(1000)
    assert reply.code == CANNOT_RESUME
    target.assert_content(NEW)


def test_marker_of_published_upload_does_not_resume_later_upload(target):
    upload = target.start_stor().send(NEW, (0, 1000)).wait_for_marker((0, 1000))
    reply = upload.send(NEW, (1000, SIZE)).finish_upload()
    assert reply.code == 226
    target.interrupt_upload((0, 2000), content=OTHER)

    reply = target.resume_upload(1000)
    assert reply.code == CANNOT_RESUME
    reply = target.resume_upload(2000, OTHER)
    assert reply.code == 226
    target.assert_content(OTHER)


def test_last_concurrent_upload_to_finish_wins(target):
    first, second = target.start_stor().send(NEW, (0, 1000)), target.start_stor().send(OTHER, (0, 2000))
    first.wait_for_marker((0, 1000))
    second.wait_for_marker((0, 2000))

    reply = second.send(OTHER, (2000, SIZE)).finish_upload()
    assert reply.code == 226
    target.assert_content(OTHER)
    reply = first.send(NEW, (1000, SIZE)).finish_upload()
    assert reply.code == 226
    target.assert_content(NEW)


def test_resume_after_lost_226_requires_same_bytes_and_checksum(target):
    upload = target.start_stor().send(NEW, (0, 1000)).wait_for_marker((0, 1000))
    reply = upload.send(NEW, (1000, SIZE)).finish_upload()
    assert reply.code == 226

    reply = target.resume_upload(1000, OTHER)
    assert reply.code == CANNOT_RESUME
    ftp = target.login()
    ftp.expect("SCKS ADLER32 00000001", 200)
    reply = ModeEUpload(ftp, f"STOR {target.path}", SIZE, [(0, SIZE)]).finish_upload()
    assert reply.code == 550
    reply = target.resume_upload(1000)
    assert reply.code == 226
    reply = target.start_stor((0, SIZE)).finish_upload()
    assert reply.code == 226
    target.assert_content(NEW)
    for pid in target.server.node_pids():
        open_files = [
            os.path.realpath(f"/proc/{pid}/fd/{descriptor}") for descriptor in os.listdir(f"/proc/{pid}/fd")
        ]
        assert str(target.file) not in open_files


def test_resume_is_verified_against_checksum_of_whole_file(target):
    target.interrupt_upload((0, 1000))
    ftp = target.login()
    ftp.expect(f"SCKS ADLER32 {zlib.adler32(NEW):08x}", 200)

    reply = (
        ModeEUpload(ftp, f"STOR {target.path}", SIZE, [(0, 1000)]).send(OTHER, (1000, SIZE)).finish_upload()
    )
    assert reply.code == 550
    target.assert_content(OLD)


@pytest.mark.parametrize(("content", "code"), [(NEW, 226), (OTHER, 550)], ids=["same", "changed"])
def test_resume_before_last_marker_is_verified(target, content, code):
    target.interrupt_upload((0, 2000))
    ftp = target.login()
    ftp.expect(f"SCKS ADLER32 {zlib.adler32(NEW[:1000] + content[1000:]):08x}", 200)

    upload = ModeEUpload(ftp, f"STOR {target.path}", SIZE, [(0, 1000)]).send(content, (1000, SIZE))
    reply = upload.finish_upload()
    assert reply.code == code
    target.assert_content(NEW if code == 226 else OLD)


@pytest.mark.parametrize("change", ["STOR {0}", "DELE {0}", "RNFR {0}|RNTO {0}2"])
def test_stor_dele_and_rnto_invalidate_interrupted_upload(target, change):
    target.interrupt_upload((0, 1000))
    bob = target.login("bob")
    for line in change.format(target.path).split("|"):
        assert (bob.upload(line, OLD) if line.startswith("STOR") else bob.command(line)).code < 400

    reply = target.resume_upload(1000)
    assert reply.code == CANNOT_RESUME
    reply = target.start_esto(1000).finish_upload()
    assert reply.code == CANNOT_RESUME
    wait_until(lambda: target.list_staging_files() in ([], ["f2"]), "the staging file to be removed")


def test_staging_file_is_hidden_and_its_name_is_reserved(target):
    target.interrupt_upload((0, 1000))
    [stage] = map(target.server.path, target.list_staging_files())
    ftp = target.login()

    downloaded = ftp.download(f"NLST {target.server.path()}").split()
    assert downloaded in ([b"f"], [target.path.encode()])
    reply = ftp.expect(f"SIZE {target.path}", 213)
    assert reply.text == str(len(OLD))
    for verb in ("SIZE", "MLST", "DELE", "RNFR", "MKD", "CKSM MD5 0 -1", "SITE CHMOD 0777"):
        reply = ftp.expect(f"{verb} {stage}", 550)
        assert "are reserved" in reply.text
    for verb in ("RETR", "STOR", "APPE", "ESTO A 0"):
        reply = ftp.upload(f"{verb} {stage}", b"")
        assert reply.code == 550


@pytest.mark.parametrize("change", ["RMD {0}", "RNFR {0}|RNTO {0}2"])
def test_directory_change_waits_for_running_upload_and_discards_interrupted_one(server, login, change):
    (server.root / "d").mkdir()
    upload = ModeEUpload(login(server), f"STOR {server.path('d/f')}").send(NEW).wait_for_marker((0, SIZE))
    ftp, lines = login(server), change.format(server.path("d")).split("|")

    last_code = [ftp.command(line).code for line in lines][-1]
    assert last_code == 450
    upload.disconnect_data()
    last_code = [ftp.command(line).code for line in lines][-1]
    assert last_code == 250
    assert not [path for path in server.root.rglob("*") if path.is_file()]


def test_appe_is_rejected_only_for_owner_of_interrupted_upload(target):
    target.interrupt_upload((0, 1000))

    reply = target.login().upload(f"APPE {target.path}", b"tail")
    assert reply.code == CANNOT_RESUME
    reply = target.login("bob").upload(f"APPE {target.path}", b"tail")
    assert reply.code == 226
    target.assert_content(OLD + b"tail")


def test_appe_stays_rejected_after_failed_second_attempt(target):
    target.interrupt_upload((0, 1000))
    target.file.unlink()
    target.file.mkdir()
    reply = target.start_stor().finish_upload()
    assert reply.code == 550
    target.file.rmdir()
    target.file.write_bytes(OLD)

    reply = target.login().upload(f"APPE {target.path}", b"tail")
    assert reply.code == CANNOT_RESUME


def test_esto_fills_gaps_and_last_one_publishes(target):
    target.interrupt_upload((0, 1000), (2000, 3000))

    reply = target.start_esto(1500).finish_upload()
    assert reply.code == CANNOT_RESUME
    reply = target.start_esto(3000, 1000).send(NEW[3000:]).finish_upload()
    assert reply.code == 226
    target.assert_content(OLD)
    reply = target.start_esto(1000, 1000).send(NEW[1000:2000]).finish_upload()
    assert reply.code == 226
    target.assert_content(NEW)


def test_esto_after_crash_before_any_marker_returns_554(target):
    ftp = target.login()
    ftp.expect("TREV restart 3600", 200)
    ModeEUpload(ftp, f"STOR {target.path}", SIZE).send(NEW, (0, 1000))
    wait_until(target.list_staging_files, "the staging file")
    kill_nodes(target.server)

    reply = target.start_esto(1000, SIZE - 1000).send(NEW[1000:]).finish_upload()
    assert reply.code == CANNOT_RESUME
    reply = target.start_esto(10, 3).send(b"abc").finish_upload()
    assert reply.code == CANNOT_RESUME  # no record has the file's size
    target.assert_content(OLD)
    target.login().expect(f"DELE {target.path}", 250)
    assert not target.list_staging_files()


def test_esto_after_missing_prefix_returns_554(target):
    target.interrupt_upload((1000, 2000))

    reply = target.start_esto(2000).send(NEW[2000:]).finish_upload()
    assert reply.code == CANNOT_RESUME
    target.assert_content(OLD)


@pytest.mark.parametrize("offset, restart_ranges", [(500, [(0, 2000)]), (2500, []), (2000, [])])
def test_interrupted_esto_resumes_in_each_globus_url_copy_form(target, offset, restart_ranges):
    target.interrupt_upload((0, 500))
    target.start_esto(500).send(NEW[500:], (0, 2000)).wait_for_marker((0, 2000)).disconnect_data()

    rest = NEW[offset:]
    reply = (
        target.start_esto(offset, restart_ranges=restart_ranges)
        .send(rest, (2000 if restart_ranges else 0, len(rest)))
        .finish_upload()
    )
    assert reply.code == 226
    target.assert_content(NEW)


def test_esto_after_staged_data_was_discarded_returns_554(target):
    ftp = target.login()
    ftp.expect("SCKS ADLER32 00000001", 200)
    upload = ModeEUpload(ftp, f"STOR {target.path}", SIZE).send(NEW, (0, 1000)).wait_for_marker((0, 1000))
    reply = upload.send(NEW, (1000, SIZE)).finish_upload()
    assert reply.code == 550

    reply = target.start_esto(1000).send(NEW[1000:]).finish_upload()
    assert reply.code == CANNOT_RESUME
    reply = target.login().upload(f"APPE {target.path}", b"tail")
    assert reply.code == CANNOT_RESUME
    target.assert_content(OLD)


@pytest.mark.parametrize("crash", [kill_nodes, kill_front_end, kill_endpoint])
def test_striped_upload_resumes_after_crash(target, crash):
    upload = target.start_stor(striped=True).send(NEW, (0, 1000)).send(NEW, (2000, 3000), stripe=1)
    upload.wait_for_marker((0, 1000), (2000, 3000))

    crash(target.server)

    target.assert_content(OLD)
    reply = target.login().upload(f"APPE {target.path}", b"tail")
    assert reply.code == CANNOT_RESUME
    reply = (
        target.start_stor(*upload.acknowledged_ranges).send(NEW, (1000, 2000), (3000, SIZE)).finish_upload()
    )
    assert reply.code == 226
    target.assert_content(NEW)
    assert not target.list_staging_files()


def test_expired_data_is_removed_and_late_resume_returns_554(start_endpoint, login):
    target = TargetFile(start_endpoint(FREQUENT_MARKERS | {"nodes": {"local": 1}}), login)
    target.start_stor().send(NEW, (0, 1000)).wait_for_marker((0, 1000))
    assert target.list_staging_files()

    target.server.update_config({"staging": {"expire_after": 2}})
    kill_endpoint(target.server)

    wait_until(lambda: not target.list_staging_files(), "the staging file to be removed")
    reply = target.resume_upload(1000)
    assert reply.code == CANNOT_RESUME
    reply = target.start_esto(1000).send(NEW[1000:]).finish_upload()
    assert reply.code == CANNOT_RESUME
    reply = target.login().upload(f"APPE {target.path}", b"tail")
    assert reply.code == CANNOT_RESUME
    target.assert_content(OLD)


def test_unconnected_stripe_fails_upload_and_leaves_it_resumable(start_endpoint, login):
    target = TargetFile(start_endpoint(FREQUENT_MARKERS | {"limits": {"connect_timeout": 1}}), login)
    upload = target.start_stor(striped=True, connect=False)
    upload.data = [upload.ftp.connect(upload.addresses[0])]

    reply = upload.send(NEW, (0, 1000)).finish_upload()
    assert reply.code == 425
    target.assert_content(OLD)
    reply = (
        target.start_stor(*upload.acknowledged_ranges)
        .send(NEW, *get_missing_ranges(upload.acknowledged_ranges, SIZE))
        .finish_upload()
    )
    assert reply.code == 226
    target.assert_content(NEW)


def test_performance_markers_count_bytes_per_stripe(target):
    upload = target.start_stor(striped=True).send(NEW, (0, 1000)).send(NEW, (1000, SIZE), stripe=1)
    for connection in upload.data:
        connection.sendall(encode_last_block(eod_count=1))

    assert upload.ftp.read_final_reply().code == 226
    markers = "\n".join(reply.text for reply in upload.ftp.preliminary_replies)
    last = dict(re.findall(r"Index: (\d)\n Stripe Bytes Transferred: (\d+)\n Total Stripe Count: 2", markers))
    assert last == {"0": "1000", "1": "3000"}
    target.assert_content(NEW)


@pytest.mark.parametrize("line", ["STOR {}", "ESTO A 0 {}"], ids=["joined", "relayed"])
def test_striped_upload_to_full_disk_returns_552(small_disk_server, login, line):
    upload = ModeEUpload(login(small_disk_server), line.format("/full"), striped=True)
    content = bytes(32 << 20)

    reply = upload.send(content, stripe=1).finish_upload()
    assert reply.code == 552
    assert "No space" in small_disk_server.wait_for_record("transfer")["error"]


@pytest.fixture
def small_disk_server(needs_root, tmp_path, start_endpoint):
    with SmallTmpfs(tmp_path / "disk", 1 << 20) as disk:
        server = start_endpoint(root=disk.root)
        yield server
        server.kill()


@pytest.mark.parametrize("cause, is_drained", [(errno.ECANCELED, True), (errno.ENOSPC, False)])
def test_failed_job_drains_received_blocks_only_after_cancel(cause, is_drained):
    job = Job()
    job.drain_seconds = 3600
    job.record_failure(Failure(errno=cause))

    with contextlib.nullcontext() if is_drained else pytest.raises(Failure):
        job.add_progress(1)
    with pytest.raises(Failure):
        job.raise_if_failed()


@pytest.mark.parametrize("end", [SIZE, 2000])
def test_striped_resume_without_size_ends_at_its_own_data(target, end):
    target.interrupt_upload((0, SIZE), size=None)

    reply = (
        target.start_stor((0, 1000), size=None, striped=True).send(NEW, (1000, end), stripe=1).finish_upload()
    )
    assert reply.code == 226
    target.assert_content(NEW[:end])
