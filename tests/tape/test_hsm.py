"""The `hsm` plugin with real site commands, without an endpoint."""

import errno
import os
import shutil
from collections import Counter
from contextlib import ExitStack, closing

import psutil
import pytest

from dsi_plugins.hsm.buffer import DiskBuffer
from gftpd.dsi import (
    Changed,
    Delete,
    Locality,
    MakeDirectory,
    Rename,
    SetMode,
    SetTime,
    Truncate,
    Unsupported,
    Upload,
    create_dsi,
    unwrap_result,
)
from gftpd.dsi.conformance.driver import Driver, make_random_bytes, read_source
from tests.faults.small_tmpfs import SmallTmpfs
from tests.support.processes import wait_until
from tests.support.tape_library import TapeLibrary

CONTENT = make_random_bytes(50_000)
MIB = 1 << 20
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="mounting a tmpfs needs root")


class HsmDriver(Driver):
    def get_locality(self, path):
        return unwrap_result(self.dsi.get_localities([path])[0])

    def wait_for_locality(self, expected_locality, *paths):
        wait_until(lambda: set(self.dsi.get_localities(paths)) == {expected_locality}, f"{expected_locality}")

    def put_archived_files(self, *paths, content=CONTENT):
        for path in paths:
            self.put(path, content)
        self.wait_for_locality(Locality.DISK_AND_TAPE, *paths)

    def put_offline_files(self, *paths, content=CONTENT):
        self.put_archived_files(*paths, content=content)
        self.dsi.release_files(paths)
        self.wait_for_locality(Locality.TAPE, *paths)

    def recall_and_wait(self, *paths, pin_seconds=3600):
        """Repeat `recall_files` as the core does, and return True or the error for each path."""
        results = dict.fromkeys(paths, False)

        def poll_pending_files():
            pending_paths = [path for path in paths if results[path] is False]
            results.update(zip(pending_paths, self.dsi.recall_files(pending_paths, pin_seconds), strict=True))
            return False not in results.values()

        wait_until(poll_pending_files, "the recalls")
        return list(results.values())


@pytest.fixture
def library(tmp_path):
    return TapeLibrary(tmp_path / "library")


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def open_plugin(library, root):
    """A function that creates one more plugin instance on the buffer, as another node would."""
    with ExitStack() as stack:

        def open_instance(is_started=True, root=root, **changes):
            dsi = stack.enter_context(closing(create_dsi("hsm", library.make_options(root, **changes))))
            if is_started:
                dsi.start_background_tasks()
            return HsmDriver(dsi)

        yield open_instance


@pytest.fixture
def hsm(open_plugin):
    return open_plugin()


@pytest.fixture
def small_disk(tmp_path):
    with SmallTmpfs(tmp_path / "mount", "12m") as disk:
        yield disk


def list_state_files(root, name):
    return os.listdir(root / ".gftpd-hsm" / name)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_evicted_file_has_no_blocks_and_keeps_its_metadata(hsm, root):
    hsm.put_archived_files("/file")
    hsm.command(SetMode("/file", 0o640))
    before = hsm.dsi.stat("/file")

    hsm.dsi.release_files(["/file"])

    after = hsm.dsi.stat("/file")
    assert (after.size, after.mtime, after.version, after.mode) == (
        len(CONTENT),
        before.mtime,
        before.version,
        0o640,
    )
    assert (root / "file").stat().st_blocks * 512 <= 4096
    assert hsm.list_names("/") == ["file"]


def test_special_names_are_data_to_commands_and_survive_round_trip(hsm, library, root):
    paths = ["/a b", "/-rf", "/line\nbreak", "/$(touch pwned); x", '/"quoted\\', "/\udcff", "/é"]

    hsm.put_offline_files(*paths)
    results = hsm.recall_and_wait(*paths)

    assert results == [True] * len(paths)
    assert [hsm.get(path) for path in paths] == [CONTENT] * len(paths)
    assert set(library.list_paths("archive")) == set(paths)
    assert all(request["file"].isascii() for request in library.list_requests("recall"))


def test_instances_together_respect_batch_size_and_max_commands(open_plugin, library):
    paths = [f"/file{index}" for index in range(12)]
    writer = open_plugin(is_started=False)
    for path in paths:
        writer.put(path, CONTENT)
    library.inject_code(
        "archive",
        "import fcntl; lock = open(f'{directory}/only-one', 'w')\n"
        "fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)",
    )

    for _ in range(3):
        open_plugin(batch_size=5, max_commands=1)
    writer.wait_for_locality(Locality.DISK_AND_TAPE, *paths)

    assert [len(batch) for batch in library.list_batches("archive")] == [5, 5, 2]
    assert len(library.list_copies()) == 12


UNCONFIRMING_CODES = [
    "sys.exit(0)",
    "sys.exit(3)",
    "print(json.dumps({'id': requests[0]['id'], 'error': ''}))",
    "print(json.dumps({'id': requests[0]['id'], 'eror': 'typo'}))",
    "print(json.dumps({'id': 'other'}), 'x' * 500_000, flush=True); os.write(1, b'\\xff')",
]


def test_unconfirmed_file_is_never_evicted_and_is_archived_by_retry(open_plugin, library):
    library.inject_code(
        "archive",
        "attempt_index = len(open(f'{directory}/archive.log').readlines()) - 1\n"
        f"exec({UNCONFIRMING_CODES}[attempt_index % {len(UNCONFIRMING_CODES)}]); sys.exit()",
    )
    hsm = open_plugin(high_watermark=0, low_watermark=0, retry_delay=0.01)
    hsm.put("/file", CONTENT)

    wait_until(lambda: len(library.list_batches("archive")) > len(UNCONFIRMING_CODES), "a retry after each")
    hsm.dsi.release_files(["/file"])
    state_while_failing = hsm.get_locality("/file"), hsm.get("/file")
    library.restore_command("archive")
    hsm.wait_for_locality(Locality.TAPE, "/file")

    assert state_while_failing == (Locality.DISK, CONTENT)
    assert [copy.read_bytes() for copy in library.list_copies()] == [CONTENT]


def test_file_overwritten_during_archive_is_archived_again_and_old_copy_removed(hsm, library):
    library.block_command("archive")
    hsm.put("/file", b"old content")
    wait_until(lambda: library.list_batches("archive"), "the archive command")

    hsm.put("/file", CONTENT)
    library.restore_command("archive")
    hsm.wait_for_locality(Locality.DISK_AND_TAPE, "/file")
    wait_until(lambda: library.list_batches("remove") and len(library.list_copies()) == 1, "the removal")

    assert library.list_copies()[0].read_bytes() == CONTENT


def test_file_renamed_during_archive_gets_no_second_command(open_plugin, library):
    hsm = open_plugin(max_commands=3)
    library.block_command("archive")
    hsm.put("/old", CONTENT)
    wait_until(lambda: library.list_batches("archive"), "the archive command")

    hsm.command(Rename("/old", "/new"))
    hsm.put("/later", CONTENT)
    wait_until(lambda: "/later" in library.list_paths("archive"), "the later job")
    library.restore_command("archive")
    hsm.wait_for_locality(Locality.DISK_AND_TAPE, "/new", "/later")

    assert library.list_paths("archive") == ["/old", "/later"]


def test_buffer_restored_from_backup_with_temporary_link_keeps_tape_copy(hsm, open_plugin, library, root):
    backup_root = root.with_name("backup")
    hsm.put_archived_files("/file")
    hsm.dsi.close()
    with DiskBuffer(hsm.dsi.options).track_file("/file"):
        shutil.copytree(root / ".gftpd-hsm/links", backup_root / ".gftpd-hsm/links")
    hsm.dsi.release_files(["/file"])
    shutil.copy2(root / "file", backup_root / "file")

    restored = open_plugin(root=backup_root)
    wait_until(lambda: not list_state_files(backup_root, "links"), "the removal of the link")
    wait_until(lambda: not list_state_files(backup_root, "remove"), "the removal queue")

    assert (restored.recall_and_wait("/file"), library.list_batches("remove")) == ([True], [])
    assert restored.get("/file") == CONTENT


def test_eviction_flushes_removed_links_before_it_replaces_file(hsm, root, monkeypatch):
    hsm.put_archived_files("/file")
    hsm.dsi.close()
    inode, fsync, flushes = (root / "file").stat().st_ino, os.fsync, []

    def record_fsync(fd):
        flushes.append((os.path.basename(os.readlink(f"/proc/self/fd/{fd}")), (root / "file").stat().st_ino))
        fsync(fd)

    monkeypatch.setattr(os, "fsync", record_fsync)
    hsm.dsi.release_files(["/file"])

    assert hsm.get_locality("/file") is Locality.TAPE
    assert ("links", inode) in flushes


def test_file_changed_in_place_by_other_program_is_archived_again_before_eviction(hsm, library, root):
    hsm.put_archived_files("/file")
    library.block_command("archive")

    (root / "file").write_bytes(CONTENT[::-1])
    hsm.dsi.release_files(["/file"])
    locality_after_change = hsm.get_locality("/file")
    library.restore_command("archive")
    hsm.wait_for_locality(Locality.DISK_AND_TAPE, "/file")

    assert locality_after_change is Locality.DISK
    assert [copy.read_bytes() for copy in library.list_copies()] == [CONTENT[::-1]]


def test_corrupt_buffer_copy_is_not_archived(open_plugin, library, root, caplog):
    open_plugin(is_started=False).put("/file", CONTENT)
    status = (root / "file").stat()
    (root / "file").write_bytes(CONTENT[::-1])
    os.utime(root / "file", ns=(status.st_atime_ns, status.st_mtime_ns))

    hsm = open_plugin()
    wait_until(lambda: "but the upload had" in caplog.text, "the error")

    assert (hsm.get_locality("/file"), library.list_batches("archive")) == (Locality.DISK, [])


WRONG_RECALLS = {
    "/wrong-bytes": ("open(bad['file'], 'wb').write(bytes(bad['size']))", errno.EBADMSG, "other bytes"),
    "/short": ("open(bad['file'], 'wb').write(b'short')", errno.EBADMSG, "wrote 5 bytes"),
    "/no-file": ("pass", errno.EIO, "wrote no file"),
    "/link": ("os.link(f\"{directory}/{bad['location']}/{bad['id']}\", bad['file'])", errno.EIO, "hard link"),
}


def test_wrong_recall_fails_only_its_file_and_can_be_repeated(hsm, library, root):
    codes = {path: code for path, (code, _, _) in WRONG_RECALLS.items()}
    hsm.put_offline_files("/good", *codes)
    library.inject_code(
        "recall",
        f"for bad in [item for item in requests if item['path'] != '/good']:\n"
        f"    requests.remove(bad); exec({codes}[bad['path']]); print(json.dumps({{'id': bad['id']}}))",
    )

    result, *errors = hsm.recall_and_wait("/good", *codes)
    localities_after_errors = set(hsm.dsi.get_localities(list(codes)))
    library.restore_command("recall")

    assert (result, localities_after_errors) == (True, {Locality.TAPE})
    for error, (_, expected_errno, expected_message) in zip(errors, WRONG_RECALLS.values(), strict=True):
        assert error.errno == expected_errno and expected_message in str(error)
    assert hsm.recall_and_wait(*codes) == [True] * len(codes)
    assert {hsm.get(path) for path in ("/good", *codes)} == {CONTENT}
    wait_until(lambda: not list_state_files(root, "work"), "the removal of the recall files")


HANGING_CODE = """
if not (child_pid := os.fork()):
    time.sleep(600)
open(f'{directory}/pids.tmp', 'w').write(f'{os.getpid()} {child_pid}')
os.rename(f'{directory}/pids.tmp', f'{directory}/pids')
time.sleep(600)
"""


def wait_for_hanging_pids(library):
    wait_until((library.directory / "pids").exists, "the command")
    return [int(pid) for pid in (library.directory / "pids").read_text().split()]


def test_hanging_command_times_out_and_is_killed_with_its_children(open_plugin, library):
    writer = open_plugin()
    writer.put_offline_files("/file")
    writer.dsi.close()
    script = 'sleep 600 & echo $$ $! > "$0/pids"; wait'  # a shell starts within the timeout under load
    command = ["/bin/sh", "-c", script, str(library.directory)]

    [error] = open_plugin(recall_command=command, command_timeout=1).recall_and_wait("/file")

    assert (error.errno, str(error)) == (
        errno.ETIMEDOUT,
        "recall_command gave no result for 1 s (command_timeout)",
    )
    pids = wait_for_hanging_pids(library)
    wait_until(lambda: not any(map(is_running, pids)), "the processes to end")


def test_cancel_kills_command_and_archiving_continues_meanwhile(hsm, library):
    hsm.put_offline_files("/file")
    library.inject_code("recall", HANGING_CODE)
    hsm.dsi.recall_files(["/file"], 60)
    pids = wait_for_hanging_pids(library)

    hsm.put_archived_files("/other")
    hsm.dsi.cancel_recalls(["/file"])
    wait_until(lambda: not any(map(is_running, pids)), "the processes to end")
    library.restore_command("recall")

    assert hsm.recall_and_wait("/file") == [True]


def test_missing_program_fails_probe_and_recall_with_option_name(open_plugin):
    hsm = open_plugin(recall_command=["/nonexistent/recall"])
    hsm.put_offline_files("/file")

    [error] = hsm.recall_and_wait("/file")

    assert str(error) == "recall_command cannot be started (ENOENT)"
    with pytest.raises(OSError, match="recall_command: /nonexistent/recall is not an executable file"):
        hsm.dsi.probe(writable=False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"recall_command": "recall --all"}, "Expected `array`"),
        ({"recall_command": ["recall"]}, "must be an absolute path"),
        ({"low_watermark": 0.9, "high_watermark": 0.5}, "exceeds high_watermark"),
        ({"high_watermark": 90}, "high_watermark"),
    ],
)
def test_invalid_option_is_rejected(open_plugin, changes, message):
    with pytest.raises(ValueError, match=message):
        open_plugin(**changes)


def test_delete_overwrite_and_rename_remove_only_unreferenced_copies(hsm, library, root):
    hsm.put_offline_files("/deleted", "/overwritten", "/replaced", "/renamed", "/kept", "/linked")
    ids = {request["path"]: request["id"] for request in library.list_requests("archive")}
    os.link(root / "linked", root / "second-name")

    hsm.command(Delete("/deleted"))
    hsm.put("/overwritten", b"")
    hsm.command(Rename("/renamed", "/replaced"))
    hsm.command(Delete("/linked"))
    with pytest.raises(FileExistsError):
        hsm.command(Rename("/replaced", "/kept", replace=False))
    with pytest.raises(Changed):
        hsm.dsi.run_conditional_command(Delete("/kept"), "other-version", None)
    wait_until(lambda: not list_state_files(root, "remove"), "the removals")

    assert {copy.name for copy in library.list_copies()} == {ids["/renamed"], ids["/kept"], ids["/linked"]}
    assert hsm.recall_and_wait("/replaced", "/kept", "/second-name") == [True] * 3


def test_failed_removal_is_repeated(hsm, library):
    hsm.put_archived_files("/file")
    library.inject_code("remove", "sys.exit(1)")

    hsm.command(Delete("/file"))
    wait_until(lambda: len(library.list_batches("remove")) >= 2, "a retry")
    library.restore_command("remove")

    wait_until(lambda: not library.list_copies(), "the removal")


def test_version_from_before_eviction_satisfies_conditions(hsm):
    hsm.put_archived_files("/deleted", "/overwritten")
    versions = [hsm.dsi.stat(path).version for path in ("/deleted", "/overwritten")]
    hsm.dsi.release_files(["/deleted", "/overwritten"])

    hsm.dsi.run_conditional_command(Delete("/deleted"), versions[0], None)
    sink = hsm.dsi.recv("/overwritten", Upload(".gftpd-stage"))
    new_version = sink.publish(0, None, True, versions[1], lambda: None)

    assert sink.base_version == versions[1]
    assert [(entry.name, entry.version) for entry in hsm.dsi.listdir("/")] == [("overwritten", new_version)]


def test_existing_files_with_equal_size_and_mtime_keep_distinct_versions(open_plugin, root):
    root.mkdir()
    for name, content in (("first", CONTENT), ("second", CONTENT[::-1])):
        (root / name).write_bytes(content)
        os.utime(root / name, (1_000_000, 1_000_000))
    hsm, paths = open_plugin(), ["/first", "/second"]
    versions = [hsm.dsi.stat(path).version for path in paths]

    hsm.wait_for_locality(Locality.DISK_AND_TAPE, *paths)
    hsm.dsi.release_files(paths)
    offline_versions = [hsm.dsi.stat(path).version for path in paths]
    hsm.recall_and_wait(*paths)

    assert versions[0] != versions[1]
    assert versions == offline_versions == [hsm.dsi.stat(path).version for path in paths]


def test_release_of_hard_linked_files_waits_once_for_the_batch(hsm, root, monkeypatch):
    paths = ["/first", "/second"]
    hsm.put_archived_files(*paths)
    hsm.dsi.close()
    for path in paths:
        os.link(f"{root}{path}", f"{root}{path}-link")
    attempt_counts = Counter()
    monkeypatch.setattr("dsi_plugins.hsm.plugin._RELEASE_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(DiskBuffer, "evict_file", lambda _, file: attempt_counts.update([file.name]))

    results = hsm.dsi.release_files(paths)

    assert (results, attempt_counts["second"]) == ([None, None], 1)


def test_new_mtime_needs_no_second_tape_copy(hsm, library):
    hsm.put_archived_files("/online")
    hsm.put_offline_files("/offline")

    for path in ("/online", "/offline"):
        hsm.command(SetTime(path, 1_000_000))
    hsm.recall_and_wait("/offline")
    hsm.wait_for_locality(Locality.DISK_AND_TAPE, "/online", "/offline")

    assert (hsm.get("/offline"), hsm.dsi.stat("/offline").mtime) == (CONTENT, 1_000_000)
    assert len(library.list_requests("archive")) == 2


def test_files_of_renamed_directory_and_existing_files_are_archived(open_plugin, library, root):
    writer = open_plugin(is_started=False)
    writer.command(MakeDirectory("/old"))
    writer.put("/old/file", CONTENT)
    writer.command(Rename("/old", "/new"))
    (root / "existing").write_bytes(CONTENT)

    open_plugin()
    wait_until(lambda: len(library.list_requests("archive")) == 2, "the archive command")

    assert set(library.list_paths("archive")) == {"/new/file", "/existing"}


def test_open_download_is_unaffected_by_eviction(hsm):
    hsm.put_archived_files("/file")

    with hsm.open_source("/file") as source:
        hsm.dsi.release_files(["/file"])
        content = read_source(source)
        source.verify()

    assert (content, hsm.get_locality("/file")) == (CONTENT, Locality.TAPE)


def test_recall_keeps_data_that_other_program_wrote_into_stub(hsm, root):
    hsm.put_offline_files("/file")
    (root / "file").write_bytes(CONTENT[::-1])

    [error] = hsm.recall_and_wait("/file")

    assert "another program has written" in str(error)
    assert (root / "file").read_bytes() == CONTENT[::-1]


def test_stub_with_damaged_record_is_not_served_as_zeros(hsm, root):
    hsm.put_offline_files("/file")
    os.setxattr(root / "file", "user.gftpd.hsm", b"{")

    with pytest.raises(OSError, match="damaged"):
        hsm.get("/file")
    hsm.command(Delete("/file"))

    assert hsm.list_names("/") == []


def test_change_in_place_is_unsupported(hsm):
    hsm.put("/file", CONTENT)

    with pytest.raises(Unsupported):
        hsm.dsi.patch("/file", exclusive=True)
    with pytest.raises(Unsupported):
        hsm.dsi.command(Truncate("/file", 0))


@needs_root
def test_high_watermark_evicts_least_recently_used_unpinned_files_down_to_low(small_disk, open_plugin):
    writer = open_plugin(root=small_disk.root)
    paths = [f"/file{index}" for index in range(9)]
    writer.put_archived_files(*paths, content=make_random_bytes(MIB))
    writer.recall_and_wait("/file0")
    writer.dsi.close()
    for index, path in enumerate(paths):
        host_path = small_disk.root / path[1:]
        os.utime(host_path, ns=(index, host_path.stat().st_mtime_ns))

    hsm = open_plugin(root=small_disk.root, high_watermark=0.8, low_watermark=0.55)
    hsm.wait_for_locality(Locality.TAPE, *paths[1:5])
    hsm.dsi.close()

    assert [path for path in paths if hsm.get_locality(path) is Locality.TAPE] == paths[1:5]


@needs_root
def test_recall_into_buffer_of_pinned_files_fails_with_enospc_until_release(small_disk, open_plugin):
    hsm, content = open_plugin(root=small_disk.root, space_timeout=0.3), make_random_bytes(6 * MIB)
    hsm.put_offline_files("/large", content=content)
    hsm.put_offline_files("/small")
    hsm.put_archived_files("/pinned", content=content)
    hsm.recall_and_wait("/pinned")

    error, small_result = hsm.recall_and_wait("/large", "/small")
    pinned_content = hsm.get("/pinned")
    hsm.dsi.release_files(["/pinned"])

    assert (error.errno, small_result, pinned_content) == (errno.ENOSPC, True, content)
    assert "space_timeout" in str(error)
    assert (hsm.recall_and_wait("/large"), hsm.get("/large")) == ([True], content)


@needs_root
def test_recall_evicts_unpinned_file_to_make_room(small_disk, open_plugin):
    hsm, content = open_plugin(root=small_disk.root), make_random_bytes(6 * MIB)
    hsm.put_offline_files("/recalled", content=content)
    hsm.put_archived_files("/unpinned", content=content)

    results = hsm.recall_and_wait("/recalled")

    assert (results, hsm.get_locality("/unpinned")) == ([True], Locality.TAPE)


@needs_root
def test_full_buffer_rejects_upload_and_recovers_once_archiving_works(small_disk, open_plugin, library):
    library.inject_code("archive", "sys.exit(1)")
    hsm = open_plugin(root=small_disk.root, high_watermark=0.9, low_watermark=0.5)
    wait_until((small_disk.root / ".gftpd-hsm/reserve").exists, "the reserve")
    content = make_random_bytes(5 * MIB)
    hsm.put("/only-copy", content)
    small_disk.fill_space()

    with pytest.raises(OSError) as caught:
        hsm.put("/rejected", content)
    content_while_full = hsm.get("/only-copy")
    library.restore_command("archive")
    hsm.wait_for_locality(Locality.TAPE, "/only-copy")

    assert (caught.value.errno, content_while_full) == (errno.ENOSPC, content)
    assert [copy.read_bytes() == content for copy in library.list_copies()] == [True]
