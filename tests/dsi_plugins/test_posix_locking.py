"""The POSIX plugin as a `LockingDSI`: staging files, resume tokens and conditional commits."""

import errno
import fcntl
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import pytest

from dsi_plugins.posix import locks
from gftpd.dsi import (
    Changed,
    Delete,
    DiscardStage,
    Failure,
    RemoveDirectory,
    Rename,
    StagingState,
    Unsupported,
    Upload,
)
from tests.dsi_plugins.posix_support import (
    STAGE,
    mount_file_system,
    open_session,
    read_file,
    start_upload,
    write_file,
)


@pytest.fixture
def dsi(tmp_path):
    return open_session(tmp_path)


@contextmanager
def raises_errno(code):
    with pytest.raises(OSError) as caught:
        yield
    assert caught.value.errno == code


def publish_upload(sink, size=3, replace=True, expected_version=None):
    return sink.publish(size, None, replace, expected_version, lambda: None)


def interrupt_upload(dsi, path="/f"):
    """Leave an unlocked staging file, and return its token."""
    sink = start_upload(dsi, path)
    sink.sync()
    sink.suspend()
    return sink.token


def test_staging_state_follows_the_sink(dsi):
    states = [dsi.get_staging_state("/f", STAGE)]
    sink = start_upload(dsi, "/f")
    states.append(dsi.get_staging_state("/f", STAGE))
    sink.suspend()
    states.append(dsi.get_staging_state("/f", STAGE, sink.token))
    publish_upload(dsi.recv("/f", Upload(STAGE, token=sink.token)))
    states.append(dsi.get_staging_state("/f", STAGE))

    assert states == ["absent", "running", "interrupted", "absent"]


def test_concurrent_uploads_get_suffixes_and_leave_no_files(dsi, tmp_path):
    sinks = [start_upload(dsi, "/f", b"%3d" % index) for index in range(4)]
    assert len({sink.stage for sink in sinks}) == 4

    publish_upload(sinks[0])
    sinks[1].abort()
    publish_upload(sinks[2])
    state = dsi.get_staging_state("/f", STAGE)
    publish_upload(sinks[3])

    assert state is StagingState.RUNNING
    assert (os.listdir(tmp_path), read_file(dsi, "/f")) == (["f"], b"  3")


def test_next_upload_replaces_interrupted_file_with_suffix(dsi, tmp_path):
    first, second, third = (start_upload(dsi, "/f") for _ in range(3))
    third.suspend()
    publish_upload(first)
    publish_upload(second)
    assert dsi.get_staging_state("/f", STAGE) is StagingState.INTERRUPTED

    publish_upload(sink := start_upload(dsi, "/f"))

    assert sink.has_replaced_staging_file and not first.has_replaced_staging_file
    assert os.listdir(tmp_path) == ["f"]


@pytest.mark.parametrize("file_system", ["tmpfs", "ramfs"])
def test_token_identifies_one_staging_file(tmp_path, file_system):
    with mount_file_system(tmp_path, "-t", file_system, "gftpd-test"):
        dsi = open_session(tmp_path)
        old_token, new_token = interrupt_upload(dsi), interrupt_upload(dsi)

        with raises_errno(errno.ENOENT):
            dsi.recv("/f", Upload(STAGE, token=old_token))
        dsi.command(DiscardStage("/f", STAGE, old_token))
        state = dsi.get_staging_state("/f", STAGE, old_token)
        publish_upload(dsi.recv("/f", Upload(STAGE, token=new_token)))

        assert state is StagingState.ABSENT
        assert "user.gftpd.upload" not in os.listxattr(tmp_path / "f")
        assert (tmp_path / "f").stat().st_atime <= (tmp_path / "f").stat().st_ctime + 1
        assert read_file(dsi, "/f") == b"new"


def test_file_name_as_token_reopens_the_staging_file(dsi, tmp_path):
    (tmp_path / STAGE).write_bytes(b"old")

    publish_upload(dsi.recv("/f", Upload(STAGE, token=STAGE)))

    assert read_file(dsi, "/f") == b"old"


def test_resume_is_busy_while_any_stripe_is_open(dsi):
    primary = start_upload(dsi, "/f")
    resume = Upload(STAGE, token=primary.token)
    stripes = [dsi.recv("/f", Upload(STAGE, token=primary.token, is_secondary_stripe=True)) for _ in range(2)]

    for sink in (primary, *stripes):
        with raises_errno(errno.EBUSY):
            dsi.recv("/f", resume)
        sink.suspend()
    publish_upload(dsi.recv("/f", resume))

    assert read_file(dsi, "/f") == b"new"


def test_locked_staging_file_is_not_removed(dsi, tmp_path):
    (tmp_path / "d").mkdir()
    sink = start_upload(dsi, "/d/f")

    for command in (
        DiscardStage("/d/f", STAGE),
        DiscardStage("/d/f", STAGE, sink.token),
        RemoveDirectory("/d"),
    ):
        with raises_errno(errno.EBUSY):
            dsi.command(command)
    publish_upload(sink)

    assert read_file(dsi, "/d/f") == b"new"


def test_abort_after_suspend_keeps_a_later_staging_file(dsi):
    first = start_upload(dsi, "/f")
    first.suspend()
    token = interrupt_upload(dsi)

    first.abort()

    assert dsi.get_staging_state("/f", STAGE, token) is StagingState.INTERRUPTED


def test_publish_can_be_repeated_after_a_failed_condition(dsi):
    write_file(dsi, "/f", b"old")
    sink = start_upload(dsi, "/f")
    assert sink.base_version == dsi.stat("/f").version

    with raises_errno(errno.EEXIST):
        publish_upload(sink, replace=False)
    with pytest.raises(Changed):
        publish_upload(sink, expected_version="other")
    version = publish_upload(sink, expected_version=sink.base_version)

    assert (version, read_file(dsi, "/f")) == (dsi.stat("/f").version, b"new")


def test_cancellation_prevents_the_rename(dsi, tmp_path):
    def raise_cancelled():
        raise Failure(errno=errno.ECANCELED)

    sink = start_upload(dsi, "/f")

    with raises_errno(errno.ECANCELED):
        sink.publish(3, None, True, None, raise_cancelled)
    sink.abort()

    assert os.listdir(tmp_path) == []


def test_upload_is_not_published_into_a_renamed_directory(dsi, tmp_path):
    (tmp_path / "d").mkdir()
    sink = start_upload(dsi, "/d/f")
    (tmp_path / "d").rename(tmp_path / "moved")
    (tmp_path / "d").mkdir()

    with pytest.raises(Failure, match="renamed during the upload"):
        publish_upload(sink)
    sink.abort()

    assert os.listdir(tmp_path / "moved") == os.listdir(tmp_path / "d") == []


@pytest.mark.parametrize(
    ("command", "versions"),
    [
        (Delete("/f"), ("other", None)),
        (Delete("/missing"), ("other", None)),
        (Delete("/missing/f"), ("other", None)),
        (Rename("/f", "/g"), ("other", None)),
        (Rename("/f", "/g"), (None, "other")),
        (Rename("/f", "/missing"), (None, "other")),
    ],
)
def test_conditional_command_with_other_version_changes_nothing(dsi, tmp_path, command, versions):
    for path in ("/f", "/g"):
        write_file(dsi, path)

    with pytest.raises(Changed):
        dsi.run_conditional_command(command, *versions)

    assert sorted(os.listdir(tmp_path)) == ["f", "g"]


def test_conditional_commands_with_current_versions_run(dsi, tmp_path):
    for path in ("/f", "/g"):
        write_file(dsi, path)
    version = dsi.stat("/f").version

    dsi.run_conditional_command(Rename("/f", "/g"), version, dsi.stat("/g").version)
    dsi.run_conditional_command(Delete("/g"), version, None)

    assert os.listdir(tmp_path) == []


def test_concurrent_conditional_uploads_lose_no_increment(dsi, tmp_path):
    write_file(dsi, "/f", b"  0")

    def increment_counter(_):
        while True:
            with closing(dsi.send("/f")) as source:
                count = int(b"".join(source.read(0, 3)))
            sink = start_upload(dsi, "/f", b"%3d" % (count + 1))
            try:
                return publish_upload(sink, expected_version=source.version)
            except Changed:
                sink.abort()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_counter, range(60)))

    assert (read_file(dsi, "/f"), os.listdir(tmp_path)) == (b" 60", ["f"])


def test_crossed_renames_finish_and_keep_one_file(dsi, tmp_path):
    def rename_file(paths):
        with suppress(FileNotFoundError):
            dsi.command(Rename(*paths))

    with ThreadPoolExecutor(2) as pool:
        for _ in range(30):
            write_file(dsi, "/f")
            write_file(dsi, "/g")

            list(pool.map(rename_file, [("/f", "/g"), ("/g", "/f")]))

            assert len(os.listdir(tmp_path)) == 1


@pytest.mark.parametrize("command", [None, Delete("/f"), Rename("/f", "/g"), Rename("/g", "/f")], ids=str)
def test_every_writer_waits_for_the_inode_lock_until_the_timeout(dsi, tmp_path, monkeypatch, command):
    monkeypatch.setattr(locks, "LOCK_TIMEOUT_SECONDS", 0.01)
    for path in ("/f", "/g"):
        write_file(dsi, path, b"old")

    with (tmp_path / "f").open("r+b") as file:
        assert locks.try_lock(file.fileno(), locks.VERSION_LOCK)
        with raises_errno(errno.EBUSY):
            dsi.command(command) if command else write_file(dsi, "/f")

    assert read_file(dsi, "/f") == read_file(dsi, "/g") == b"old"


def test_flock_of_a_reader_delays_no_writer(dsi, tmp_path):
    write_file(dsi, "/f", b"old")

    with (tmp_path / "f").open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        dsi.patch("/f", exclusive=True).close()
        write_file(dsi, "/f")

    assert read_file(dsi, "/f") == b"new"


def test_append_to_a_file_that_was_overwritten_meanwhile_fails(dsi):
    write_file(dsi, "/f", b"old")

    with closing(dsi.patch("/f", exclusive=True)) as patch:
        write_file(dsi, "/f")
        patch.write(3, b" appended")
        with pytest.raises(Changed, match="replaced or deleted"):
            patch.sync()

    assert read_file(dsi, "/f") == b"new"


def test_upload_is_rejected_on_a_file_system_without_locks(dsi, tmp_path, monkeypatch):
    def raise_enolck(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "fcntl", raise_enolck)

    with pytest.raises(Unsupported, match="no fcntl locks"):
        start_upload(dsi, "/f")

    assert os.listdir(tmp_path) == []
    assert {result.name: result.is_supported for result in dsi.probe(writable=True)}["fcntl locks"] is False


@pytest.mark.parametrize(
    "delete_file", [lambda dsi: dsi.command(Delete("/f")), lambda dsi: dsi.try_delete_file("/f", STAGE)]
)
def test_delete_of_missing_name_spares_file_that_appears_meanwhile(dsi, tmp_path, monkeypatch, delete_file):
    def lock_name_and_create_file(*arguments):
        status = lock_name(*arguments)
        (tmp_path / "f").write_bytes(b"new")
        return status

    lock_name = locks.NameLocks.lock_name
    monkeypatch.setattr(locks.NameLocks, "lock_name", lock_name_and_create_file)

    with raises_errno(errno.ENOENT):
        delete_file(dsi)

    assert (tmp_path / "f").read_bytes() == b"new"


def test_try_delete_file_returns_size_of_removed_file(dsi, tmp_path):
    write_file(dsi, "/f", b"abc")

    freed_bytes = dsi.try_delete_file("/f", STAGE)

    assert (freed_bytes, os.listdir(tmp_path)) == (3, [])


def test_try_delete_file_declines_while_staging_file_exists(dsi):
    write_file(dsi, "/f", b"abc")
    interrupt_upload(dsi)

    freed_bytes = dsi.try_delete_file("/f", STAGE)

    assert (freed_bytes, read_file(dsi, "/f")) == (None, b"abc")
