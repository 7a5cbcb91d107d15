"""The POSIX plugin's confinement, and the metadata that it stores in an inode."""

import errno
import os
import socket
import stat
import struct
import threading
from contextlib import closing, suppress

import pytest

from dsi_plugins.posix import syscalls
from dsi_plugins.posix.path_resolution import ExportRoot
from gftpd.dsi import (
    Delete,
    Denied,
    DiscardStage,
    Failure,
    GetSpace,
    Invalid,
    MakeDirectory,
    MakeLink,
    RemoveDirectory,
    Rename,
    SetGroup,
    SetMode,
    SetTime,
    Truncate,
    Upload,
)
from tests.dsi_plugins.posix_support import (
    STAGE,
    commit_upload,
    compute_adler32,
    get_stored_checksum,
    open_session,
    read_file,
    start_upload,
    write_file,
)

CHECKSUM_ATTRIBUTE = "user.gftpd.adler32"
ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture
def root(tmp_path):
    (tmp_path / "export").mkdir()
    return tmp_path / "export"


@pytest.fixture
def outside(tmp_path):
    """A directory whose path has the root's as a prefix. The fixture fails if a test changes it."""
    directory = tmp_path / "export-not"
    (directory / "empty").mkdir(parents=True)
    (directory / "f").write_bytes(b"secret")

    def get_ctimes():
        return {path: path.stat().st_ctime_ns for path in (directory, *directory.rglob("*"))}

    before = get_ctimes()
    yield directory
    assert get_ctimes() == before


@pytest.fixture(params=["openat2", "component walk"])
def dsi(root, request, monkeypatch):
    if request.param == "component walk":
        monkeypatch.setattr(syscalls, "open_without_links", lambda *_: -errno.ENOSYS)
    before = list_open_paths(root.parent)
    yield open_session(root)
    assert list_open_paths(root.parent) == before


@pytest.fixture
def require_xattrs(root):
    try:
        os.setxattr(root, "user.probe", b"")
    except OSError:
        pytest.skip("this file system has no extended attributes")


def list_open_paths(directory):
    targets = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return [target for target in targets if target.startswith(str(directory))]


FILE_OPERATIONS = {
    "stat": lambda dsi, path: dsi.stat(path),
    "read": read_file,
    "upload": write_file,
    "patch": lambda dsi, path: dsi.patch(path, False).close(),
    "chmod": lambda dsi, path: dsi.command(SetMode(path, 0o777)),
    "chgrp": lambda dsi, path: dsi.command(SetGroup(path, str(os.getegid()))),
    "utime": lambda dsi, path: dsi.command(SetTime(path, 0)),
    "truncate": lambda dsi, path: dsi.command(Truncate(path, 0)),
}
"""The operations that follow a link in the last component."""
DIRECTORY_OPERATIONS = {
    "list": lambda dsi, directory: list(dsi.listdir(directory)),
    "space": lambda dsi, directory: dsi.command(GetSpace(directory)),
    "create": lambda dsi, directory: write_file(dsi, f"{directory}/new"),
    "mkdir": lambda dsi, directory: dsi.command(MakeDirectory(f"{directory}/new")),
    "rmdir": lambda dsi, directory: dsi.command(RemoveDirectory(f"{directory}/empty")),
    "delete": lambda dsi, directory: dsi.command(Delete(f"{directory}/f")),
    "link": lambda dsi, directory: dsi.command(MakeLink(f"{directory}/new", "/own")),
    "move in": lambda dsi, directory: dsi.command(Rename(f"{directory}/f", "/taken")),
    "move out": lambda dsi, directory: dsi.command(Rename("/own", f"{directory}/f")),
    "discard": lambda dsi, directory: dsi.command(DiscardStage(f"{directory}/f", STAGE)),
}


@pytest.mark.parametrize("link_kind", ["absolute", "relative", "chained", "root and back", "dots"])
def test_path_through_link_or_dots_to_outside_is_denied(dsi, root, outside, link_kind):
    (root / "own").touch()
    (root / "intermediate").symlink_to(outside)
    targets = {
        "absolute": outside,
        "relative": f"../{outside.name}",
        "chained": "intermediate",
        "root and back": f"{root}/../{outside.name}",
    }
    directory = f"/../{outside.name}" if link_kind == "dots" else "/link"
    (root / "link").symlink_to(targets.get(link_kind, "unused"))

    for operation in FILE_OPERATIONS.values():
        with pytest.raises(Denied):
            operation(dsi, f"{directory}/f")
    for operation in DIRECTORY_OPERATIONS.values():
        with pytest.raises(Denied):
            operation(dsi, directory)


@pytest.mark.parametrize("name", ["f", "missing"])
def test_last_link_to_outside_is_denied(dsi, root, outside, name):
    (root / "link").symlink_to(outside / name)

    for operation in FILE_OPERATIONS.values():
        with pytest.raises(Denied):
            operation(dsi, "/link")
    assert list(dsi.listdir("/")) == []


def test_delete_and_rename_act_on_the_link(dsi, root, outside):
    for name in ("deleted", "replaced"):
        (root / name).symlink_to(outside / "f")
    (root / "to-directory").symlink_to(outside / "empty")
    (root / "own").write_bytes(b"own")

    dsi.command(Delete("/deleted"))
    dsi.command(Rename("/own", "/replaced"))
    with pytest.raises(NotADirectoryError):
        dsi.command(RemoveDirectory("/to-directory"))

    assert sorted(os.listdir(root)) == ["replaced", "to-directory"]
    assert read_file(dsi, "/replaced") == b"own"


def test_links_within_root_are_followed_and_kept_by_an_upload(dsi, root):
    (root / "a").mkdir()
    (root / "f").write_bytes(b"old")
    (root / "a" / "relative").symlink_to("../f")
    dsi.command(MakeLink("/a/made", "/a/relative"))

    write_file(dsi, "/a/made")

    assert (root / "f").read_bytes() == b"new"
    assert {entry.name: entry.link for entry in dsi.listdir("/a")} == {"relative": "/f", "made": "/f"}


def test_moved_relative_link_to_outside_is_denied(dsi, root, outside):
    (root / "a").mkdir()
    (root / "a" / "link").symlink_to(f"../{outside.name}/f")
    dsi.command(Rename("/a/link", "/link"))

    with pytest.raises(Denied):
        read_file(dsi, "/link")


def test_link_loop_fails_and_is_not_listed(dsi, root):
    (root / "loop").symlink_to("loop")

    with pytest.raises(OSError) as caught:
        dsi.stat("/loop")
    assert caught.value.errno == errno.ELOOP
    assert list(dsi.listdir("/")) == []


@pytest.mark.parametrize("name", [STAGE, STAGE.upper()])
def test_link_to_staging_file_is_denied(dsi, root, name):
    (root / name).write_bytes(b"half")
    (root / "link").symlink_to(name)

    with pytest.raises(Denied):
        read_file(dsi, "/link")


@pytest.mark.parametrize("operation", ["read", "upload", "patch", "truncate"])
@pytest.mark.parametrize("replacement", ["link", "fifo"])
def test_file_replaced_after_its_type_check_is_not_used(
    dsi, root, outside, monkeypatch, operation, replacement
):
    (root / "f").write_bytes(b"own")
    stat_file = ExportRoot.stat_file

    def stat_and_replace(*arguments):
        status = stat_file(*arguments)
        (root / "f").unlink()
        os.symlink(outside / "f", root / "f") if replacement == "link" else os.mkfifo(root / "f")
        return status

    monkeypatch.setattr(ExportRoot, "stat_file", stat_and_replace)

    with pytest.raises(OSError) as caught:
        FILE_OPERATIONS[operation](dsi, "/f")

    assert caught.value.errno in (errno.ELOOP, errno.ENXIO, errno.EACCES)


def test_directory_swapped_with_link_concurrently_never_leads_outside(dsi, root, outside):
    (root / "real").mkdir()
    (root / "real" / "f").write_bytes(b"new")
    (root / "link").symlink_to(outside)
    stop_event, contents = threading.Event(), []

    def swap_directory():
        while not stop_event.is_set():
            for name in ("real", "link"):
                os.rename(root / name, root / "d")
                os.rename(root / "d", root / name)

    swap_thread = threading.Thread(target=swap_directory)
    swap_thread.start()
    try:
        while len(contents) < 100:
            with suppress(OSError):
                dsi.command(SetMode("/d/f", 0o644))
            with suppress(OSError):
                contents.append(read_file(dsi, "/d/f"))
    finally:
        stop_event.set()
        swap_thread.join()

    assert set(contents) == {b"new"}


def test_upload_whose_directory_became_a_link_is_denied(dsi, root, outside):
    (root / "d").mkdir()
    sink = start_upload(dsi, "/d/f")
    (root / "d").rename(root / "moved")
    (root / "d").symlink_to(outside)

    with pytest.raises(Denied):
        commit_upload(sink)


def test_replaced_staging_file_is_not_published(dsi, root):
    sink = start_upload(dsi, "/f")
    (root / "forged").write_bytes(b"bad")
    (root / "forged").rename(root / STAGE)

    with pytest.raises(Failure, match="replaced"):
        commit_upload(sink)
    assert not (root / "f").exists()


def test_link_or_fifo_as_staging_file_is_not_resumed(dsi, root, outside):
    (root / STAGE).symlink_to(outside / "f")
    with pytest.raises(OSError):
        dsi.recv("/f", Upload(STAGE, token=STAGE))

    (root / STAGE).unlink()
    os.mkfifo(root / STAGE)
    with open(root / STAGE, "r+b", buffering=0), pytest.raises(Denied):
        dsi.recv("/f", Upload(STAGE, token=STAGE))


@pytest.mark.parametrize("kind", ["pipe", "socket", pytest.param("device", marks=needs_root)])
def test_special_files_are_neither_served_nor_listed(dsi, root, monkeypatch, kind):
    monkeypatch.chdir(root)  # a socket's path must be short
    if kind == "pipe":
        os.mkfifo("special")
    elif kind == "device":
        os.mknod("special", stat.S_IFCHR | 0o666, os.stat("/dev/null").st_rdev)
    else:
        with socket.socket(socket.AF_UNIX) as bound_socket:
            bound_socket.bind("special")

    for operation in FILE_OPERATIONS.values():
        with pytest.raises(Denied):
            operation(dsi, "/special")
    assert list(dsi.listdir("/")) == []


@pytest.mark.parametrize(("old_mode", "expected_mode"), [(0o640, 0o640), (0o200, 0o200), (0o6755, 0o755)])
def test_overwrite_keeps_mode_without_set_id_bits(dsi, root, old_mode, expected_mode):
    (root / "f").touch()
    (root / "f").chmod(old_mode)

    write_file(dsi, "/f")

    assert stat.S_IMODE((root / "f").stat().st_mode) == expected_mode


def test_staging_file_is_private_and_gets_the_latest_mode(dsi, root):
    (root / "f").touch(0o600)
    sink = start_upload(dsi, "/f")
    assert stat.S_IMODE((root / STAGE).stat().st_mode) == 0o600

    (root / "f").chmod(0o660)
    commit_upload(sink)

    assert stat.S_IMODE((root / "f").stat().st_mode) == 0o660


@needs_root
def test_overwrite_keeps_owner_and_group(dsi, root):
    (root / "f").touch()
    os.chown(root / "f", 4321, 8765)

    write_file(dsi, "/f")

    assert ((root / "f").stat().st_uid, (root / "f").stat().st_gid) == (4321, 8765)


def pack_read_acl(uid):
    """Return an ACL that lets `uid` read, in the kernel's format: owner, user, group, mask, other."""
    entries = [(0x01, 6, -1), (0x02, 4, uid), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def test_overwrite_keeps_file_acl_and_ignores_default_acl(dsi, root, require_xattrs):
    for name in ("listed", "plain"):
        (root / name).touch(0o640)
    os.setxattr(root / "listed", ACL, pack_read_acl(4321))
    os.setxattr(root, DEFAULT_ACL, pack_read_acl(8765))

    for name in ("listed", "plain", "new"):
        write_file(dsi, f"/{name}")

    assert os.getxattr(root / "listed", ACL) == pack_read_acl(4321)
    assert ACL not in os.listxattr(root / "plain")
    assert os.getxattr(root / "new", ACL) == pack_read_acl(8765)


@pytest.mark.parametrize("group", ["no such group", "4294967295", "9" * 5000])
def test_unknown_group_is_invalid(dsi, root, group):
    (root / "f").touch()

    with pytest.raises(Invalid):
        dsi.command(SetGroup("/f", group))


def test_stored_checksum_survives_rename_and_set_time(dsi, require_xattrs):
    write_file(dsi, "/f")
    dsi.command(Rename("/f", "/g"))
    dsi.command(SetTime("/g", 1000))

    assert get_stored_checksum(dsi, "/g") == compute_adler32(b"new")


def test_set_time_does_not_revalidate_stale_checksum(dsi, root, require_xattrs):
    write_file(dsi, "/f")
    dsi.command(SetTime("/f", 1000))
    (root / "f").write_bytes(b"NEW")
    assert get_stored_checksum(dsi, "/f") is None

    dsi.command(SetTime("/f", 1000))

    assert get_stored_checksum(dsi, "/f") is None


def test_checksum_stored_during_patch_is_removed_despite_same_mtime(dsi, root, require_xattrs):
    write_file(dsi, "/f")
    with closing(dsi.patch("/f", False)) as patch:
        with closing(dsi.send("/f")) as source:
            source.remember("adler32", compute_adler32(b"new"))
        before = (root / "f").stat()
        patch.write(0, b"NEW")
        os.utime(root / "f", ns=(before.st_atime_ns, before.st_mtime_ns))

    assert get_stored_checksum(dsi, "/f") is None


def test_checksum_copied_to_another_file_is_ignored(dsi, root, require_xattrs):
    write_file(dsi, "/f")
    (root / "g").write_bytes(b"NEW")
    os.setxattr(root / "g", CHECKSUM_ATTRIBUTE, os.getxattr(root / "f", CHECKSUM_ATTRIBUTE))
    os.utime(root / "g", ns=(0, (root / "f").stat().st_mtime_ns))

    assert get_stored_checksum(dsi, "/g") is None


def test_malformed_checksum_attribute_is_ignored(dsi, root, require_xattrs):
    write_file(dsi, "/f")
    os.setxattr(root / "f", CHECKSUM_ATTRIBUTE, os.getxattr(root / "f", CHECKSUM_ATTRIBUTE) + b"\r\n226")

    assert get_stored_checksum(dsi, "/f") is None


@pytest.mark.parametrize("root_option", ["relative", ""])
def test_relative_root_is_rejected(root_option):
    with pytest.raises(ValueError, match="absolute"):
        open_session(root_option)
