"""The POSIX plugin on file systems with coarse timestamps, leases, foreign ACLs or missing system calls."""

import errno
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest

from gftpd.dsi import Changed, Delete, Denied, Invalid, RemoveDirectory, SetTime, Truncate
from tests.dsi_plugins.posix_support import (
    compute_adler32,
    get_stored_checksum,
    mount_file_system,
    mount_whole_second_ext4,
    open_session,
    patch_file,
    read_file,
    write_file,
)
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS, require_program, run_program

NFS4_ACL = "system.nfs4_acl"
MTIME = 1_600_000_000


@pytest.fixture(scope="module")
def whole_second_mount(tmp_path_factory):
    with mount_whole_second_ext4(tmp_path_factory.mktemp("ext4")) as mount_point:
        yield mount_point


@pytest.fixture
def whole_second_root(whole_second_mount, tmp_path):
    (root := whole_second_mount / tmp_path.name).mkdir()
    return root


@pytest.fixture
def no_xattr_root(tmp_path):
    with mount_file_system(tmp_path / "ramfs", "-t", "ramfs", "gftpd-test") as mount_point:
        yield mount_point


@pytest.fixture(params=["tmp_path", "whole_second_root", "no_xattr_root"])
def root(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def shared_directory():
    """A directory that every account may enter, unlike `tmp_path`."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


def disable_extended_attributes(monkeypatch):
    def raise_enotsup(*_):
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

    for name in ("getxattr", "setxattr", "listxattr", "removexattr"):
        monkeypatch.setattr(os, name, raise_enotsup)


def wait_for_start_of_second():
    """Make it likely that the next steps share one second. The assertions hold in any case."""
    if time.time() % 1 > 0.6:
        time.sleep(1.02 - time.time() % 1)


def rewrite_locally(path, content):
    with path.open("r+b") as file:
        file.write(content)


def run_with_strace(root, trace_options, statements):
    """Run `statements` with the session `dsi`, and return strace's output."""
    program = (
        "import os, sys\n"
        "from gftpd.dsi import *\n"
        "from gftpd.dsi.registry import create_dsi\n"
        "dsi = create_dsi('posix', {'root': sys.argv[1]})\n"
    )
    strace = require_program("strace", "strace"), "-f", "--seccomp-bpf", *trace_options
    return run_program(*strace, sys.executable, "-c", program + statements, root).stderr


def test_local_rewrite_in_the_second_of_a_checksum_invalidates_it(whole_second_root):
    dsi = open_session(whole_second_root)
    wait_for_start_of_second()
    (whole_second_root / "f").write_bytes(b"old")
    with closing(dsi.send("/f")) as source:
        source.checksum("adler32")
        source.remember("adler32", compute_adler32(b"old"))
    assert get_stored_checksum(dsi, "/f") == compute_adler32(b"old")

    rewrite_locally(whole_second_root / "f", b"new")

    assert get_stored_checksum(dsi, "/f") is None


def test_local_rewrite_in_the_second_of_an_upload_invalidates_its_checksum(whole_second_root):
    dsi = open_session(whole_second_root)
    wait_for_start_of_second()
    write_file(dsi, "/f", b"old")
    assert get_stored_checksum(dsi, "/f") == compute_adler32(b"old")

    rewrite_locally(whole_second_root / "f", b"new")

    assert get_stored_checksum(dsi, "/f") is None


def test_local_rewrite_right_after_opening_fails_the_download(root):
    wait_for_start_of_second()
    (root / "f").write_bytes(b"old")

    with closing(open_session(root).send("/f")) as source:
        rewrite_locally(root / "f", b"new")

        with pytest.raises(Changed):
            source.verify()


@pytest.mark.parametrize("step", ["overwrite", "delete", "set time", "patch", "truncate"])
def test_different_contents_of_one_size_have_different_versions(root, step):
    dsi, versions = open_session(root), []

    for index in range(8):
        content = b"%d" % index
        if step == "truncate" and index:
            dsi.command(Truncate("/f", 0))
        patch_file(dsi, "/f", content) if step in ("patch", "truncate") else write_file(dsi, "/f", content)
        if step == "set time":
            dsi.command(SetTime("/f", MTIME))
        versions.append(dsi.stat("/f").version)
        if step == "delete":
            dsi.command(Delete("/f"))

    assert len(set(versions)) == len(versions)


def test_versions_differ_with_whole_seconds_and_no_extended_attributes(whole_second_root, monkeypatch):
    disable_extended_attributes(monkeypatch)
    dsi, versions = open_session(whole_second_root), set()

    for content in (b"1", b"2", b"3"):
        write_file(dsi, "/f", content)
        versions.add(dsi.stat("/f").version)

    assert len(versions) == 3


def test_stat_listing_and_source_agree_on_the_version(root):
    dsi = open_session(root)
    write_file(dsi, "/f", b"content")
    dsi.command(SetTime("/f", MTIME))

    entry = dsi.stat("/f")

    assert list(dsi.listdir("/")) == [entry]
    with closing(dsi.send("/f")) as source:
        assert source.version == entry.version
    assert int(entry.mtime) == MTIME


def check_patch_and_set_time_fail_the_download(root):
    dsi = open_session(root)
    write_file(dsi, "/f", b"old")
    dsi.command(SetTime("/f", MTIME))
    with closing(dsi.send("/f")) as source:
        patch_file(dsi, "/f", b"new")
        dsi.command(SetTime("/f", MTIME))

        with pytest.raises(Changed):
            source.verify()


def test_patch_and_set_time_during_a_download_fail_it(root):
    check_patch_and_set_time_fail_the_download(root)


def test_patch_and_set_time_fail_a_download_without_extended_attributes(whole_second_root, monkeypatch):
    disable_extended_attributes(monkeypatch)

    check_patch_and_set_time_fail_the_download(whole_second_root)


def test_overwrite_during_a_download_does_not_fail_it(root):
    dsi = open_session(root)
    write_file(dsi, "/f", b"old")
    dsi.command(SetTime("/f", MTIME))

    with closing(dsi.send("/f")) as source:
        write_file(dsi, "/f", b"new")
        content = b"".join(source.read(0, 3))
        source.verify()

    assert content == b"old"


@pytest.mark.parametrize("mtime_ns", [MTIME * 10**9, MTIME * 10**9 + 123])
def test_existing_file_keeps_its_version_and_stored_checksum(tmp_path, mtime_ns):
    (file := tmp_path / "f").write_bytes(b"old")
    os.utime(file, ns=(0, mtime_ns))
    version = f"{file.stat().st_ino:x}-3-{mtime_ns:x}"
    os.setxattr(file, "user.gftpd.adler32", f"1 {version} 0badcafe".encode())
    dsi = open_session(tmp_path)

    assert dsi.stat("/f").version == version
    assert get_stored_checksum(dsi, "/f") == "0badcafe"


@pytest.fixture
def emulated_nfs4_acl(monkeypatch):
    """Store the NFSv4 ACL in a user attribute, which chmod resets as an NFS server would."""
    getxattr, setxattr, fchmod = os.getxattr, os.setxattr, os.fchmod
    stored_names = {NFS4_ACL: "user.nfs4"}

    def fchmod_and_reset_acl(fd, mode):
        fchmod(fd, mode)
        setxattr(fd, "user.nfs4", b"from mode")

    monkeypatch.setattr(os, "getxattr", lambda file, name: getxattr(file, stored_names.get(name, name)))
    monkeypatch.setattr(
        os, "setxattr", lambda file, name, value: setxattr(file, stored_names.get(name, name), value)
    )
    monkeypatch.setattr(os, "fchmod", fchmod_and_reset_acl)
    return stored_names


@pytest.mark.parametrize("name", [NFS4_ACL, "user.NTACL"])
@pytest.mark.parametrize("mode", [0o640, 0o260])
def test_overwrite_keeps_access_attribute(tmp_path, emulated_nfs4_acl, name, mode):
    (file := tmp_path / "f").touch()
    file.chmod(mode)
    os.setxattr(file, name, b"deny bob")

    write_file(open_session(tmp_path), "/f", b"new")

    assert os.getxattr(file, name) == b"deny bob"
    assert file.stat().st_mode & 0o777 == mode


def test_overwrite_is_rejected_if_the_nfs4_acl_cannot_be_set(tmp_path, emulated_nfs4_acl, monkeypatch):
    (file := tmp_path / "f").write_bytes(b"old")
    os.setxattr(file, NFS4_ACL, b"deny bob")

    def raise_eperm(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "setxattr", raise_eperm)

    with pytest.raises(Denied, match=NFS4_ACL):
        write_file(open_session(tmp_path), "/f", b"new")

    assert (os.listdir(tmp_path), file.read_bytes()) == (["f"], b"old")


RENAME_WITHOUT_REPLACING = """
renames = ("/directory", "/moved"), ("/file", "/renamed"), ("/moved", "/empty"), ("/renamed", "/other")
for source, target in renames:
    try:
        dsi.command(Rename(source, target, replace=False))
    except FileExistsError:
        print("EEXIST", target, file=sys.stderr)
"""


def test_rename_without_replacing_works_where_rename_noreplace_gives_einval(tmp_path):
    for name in ("directory", "empty"):
        (tmp_path / name).mkdir()
    for name in ("directory/child", "file", "other"):
        (tmp_path / name).write_text(name)
    inject_einval = "-e", "trace=renameat2", "-e", "inject=renameat2:error=EINVAL"

    trace = run_with_strace(tmp_path, inject_einval, RENAME_WITHOUT_REPLACING)

    assert "INJECTED" in trace and "EEXIST /empty" in trace and "EEXIST /other" in trace
    assert sorted(os.listdir(tmp_path)) == ["empty", "moved", "other", "renamed"]
    assert [(tmp_path / name).read_text() for name in ("moved/child", "renamed")] == [
        "directory/child",
        "file",
    ]


CHANGE_AS_NOBODY = """
os.seteuid(65534)
sink = dsi.recv(PARENT + "/f", Upload(".gftpd-stage"))
sink.commit(0, None, True)
dsi.command(Delete(PARENT + "/f"))
"""


@pytest.mark.parametrize("parent", ["", "/drop"], ids=["mount root", "subdirectory"])
def test_change_in_unreadable_directory_flushes_only_its_file_system(shared_directory, parent):
    with mount_file_system(shared_directory / "tmpfs", "-t", "tmpfs", "-o", "mode=755", "gftpd-test") as root:
        (directory := root / parent.lstrip("/")).mkdir(exist_ok=True)
        directory.chmod(0o733)

        trace = run_with_strace(root, ["-e", "trace=sync,syncfs"], f"PARENT = {parent!r}{CHANGE_AS_NOBODY}")

        assert (trace.count("syncfs("), trace.count("sync(")) == (2, 0)
        assert os.listdir(directory) == []


HOLD_LEASE = """
import fcntl, os, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
fd = os.open(sys.argv[1], os.O_RDWR)
fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
print(flush=True)
signal.sigtimedwait([signal.SIGIO], float(sys.argv[2]))
time.sleep(0.05)
"""
LEASE_BREAKERS = {
    "overwrite": (lambda dsi: write_file(dsi, "/f", b"new"), b"new"),
    "patch": (lambda dsi: patch_file(dsi, "/f", b"n"), b"nld"),
    "read": (lambda dsi: read_file(dsi, "/f"), b"old"),
}


@pytest.mark.parametrize("name", LEASE_BREAKERS)
def test_operation_waits_for_another_process_to_release_its_lease(tmp_path, name):
    (file := tmp_path / "f").write_bytes(b"old")
    operation, expected_content = LEASE_BREAKERS[name]
    command = [sys.executable, "-c", HOLD_LEASE, file, str(DEFAULT_TIMEOUT_SECONDS)]

    with subprocess.Popen(command, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"\n"
        operation(open_session(tmp_path))

    assert file.read_bytes() == expected_content


def test_links_and_special_files_are_listed_as_special_and_keep_their_directory(tmp_path):
    (directory := tmp_path / "d").mkdir()
    (directory / "dangling").symlink_to("missing")
    os.mkfifo(directory / "fifo")
    dsi = open_session(tmp_path)

    with pytest.raises(OSError, match="not empty"):
        dsi.command(RemoveDirectory("/d"))

    assert sorted(dsi.list_special_names("/d")) == ["dangling", "fifo"]
    assert not dsi.list_special_names("/")


def test_file_with_mtime_in_year_50000_is_served_and_overwritten(no_xattr_root):
    (file := no_xattr_root / "f").write_bytes(b"old")
    os.utime(file, (0, mtime := 48_030 * 31_556_952))
    dsi = open_session(no_xattr_root)

    mtimes, content = [entry.mtime for entry in dsi.listdir("/")], read_file(dsi, "/f")
    write_file(dsi, "/f", b"new")

    assert (mtimes, content, file.read_bytes()) == ([mtime], b"old", b"new")


@pytest.mark.parametrize("mtime", [float("nan"), float("inf"), 1e30])
def test_set_time_out_of_range_is_invalid(tmp_path, mtime):
    (tmp_path / "f").touch()

    with pytest.raises(Invalid, match="out of range"):
        open_session(tmp_path).command(SetTime("/f", mtime))


def get_unsupported_names(root):
    return {result.name for result in open_session(root).probe(writable=True) if not result.is_supported}


def test_probe_reports_whole_second_timestamps(whole_second_root):
    assert get_unsupported_names(whole_second_root) - {"openat2"} == {"sub-second timestamps"}
    assert os.listdir(whole_second_root) == []


def test_probe_reports_missing_extended_attributes(no_xattr_root):
    assert get_unsupported_names(no_xattr_root) - {"openat2"} == {"extended attributes"}


def test_probe_of_read_only_export_writes_nothing(tmp_path):
    os.utime(tmp_path, (MTIME, MTIME))

    results = open_session(tmp_path).probe(writable=False)

    assert {result.is_supported for result in results if result.name != "openat2"} == {None}
    assert tmp_path.stat().st_mtime == MTIME
