"""The POSIX plugin's storage id: nothing is read or written while the export's file system is missing."""

import os
from contextlib import ExitStack

import pytest

from gftpd.dsi import (
    Delete,
    DiscardStage,
    GetSpace,
    Identity,
    MakeDirectory,
    Rename,
    SetMode,
    Truncate,
    Unavailable,
)
from gftpd.dsi.registry import create_dsi
from tests.dsi_plugins.posix_support import (
    STAGE,
    commit_upload,
    mount_file_system,
    open_session,
    patch_file,
    read_file,
    start_upload,
    write_file,
)
from tests.support.processes import run_program

TMPFS = "-t", "tmpfs", "gftpd-test"
OPERATIONS = {
    "stat": lambda dsi: dsi.stat("/f"),
    "stat missing": lambda dsi: dsi.stat("/missing/f"),
    "list": lambda dsi: list(dsi.listdir("/")),
    "read": lambda dsi: read_file(dsi, "/f"),
    "upload": lambda dsi: write_file(dsi, "/new"),
    "patch": lambda dsi: patch_file(dsi, "/f", b"new"),
    "staging state": lambda dsi: dsi.get_staging_state("/missing/f", STAGE),
    "discard": lambda dsi: dsi.command(DiscardStage("/missing/f", STAGE)),
    "delete": lambda dsi: dsi.command(Delete("/f")),
    "conditional delete": lambda dsi: dsi.run_conditional_command(Delete("/missing/f"), "version", None),
    "rename": lambda dsi: dsi.command(Rename("/f", "/g")),
    "mkdir": lambda dsi: dsi.command(MakeDirectory("/d")),
    "chmod": lambda dsi: dsi.command(SetMode("/f", 0o600)),
    "truncate": lambda dsi: dsi.command(Truncate("/f", 0)),
    "space": lambda dsi: dsi.command(GetSpace("/")),
}


def open_pinned_session(root):
    """Pin the instance after the session has started and been used, which must make no difference."""
    dsi = create_dsi("posix", {"root": str(root)})
    session = dsi.init(Identity("alice"))
    session.stat("/")
    dsi.pin_storage_id(dsi.get_storage_id())
    session.stat("/")
    return session


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("kind", ["tmpfs", "bind"])
def test_call_after_unmount_is_unavailable_until_remount(tmp_path, kind, name):
    (root := tmp_path / "mount point").mkdir()
    (root / "f").write_bytes(b"underneath")
    (tmp_path / "data").mkdir()
    arguments = TMPFS if kind == "tmpfs" else ("--bind", tmp_path / "data")
    with mount_file_system(root, *arguments):
        dsi = open_pinned_session(root)

    with pytest.raises(Unavailable, match="not mounted"):
        OPERATIONS[name](dsi)
    with mount_file_system(root, *arguments):
        write_file(dsi, "/f", b"mounted")
        content = read_file(dsi, "/f")

    assert content == b"mounted"
    assert {path.name: path.read_bytes() for path in root.iterdir()} == {"f": b"underneath"}


@pytest.mark.parametrize("name", OPERATIONS)
def test_call_without_root_directory_is_unavailable(tmp_path, name):
    (root := tmp_path / "root").mkdir()
    dsi = open_pinned_session(root)
    root.rmdir()

    with pytest.raises(Unavailable, match="root directory is missing"):
        OPERATIONS[name](dsi)


def test_upload_is_not_published_after_lazy_unmount(tmp_path):
    with mount_file_system(tmp_path / "root", *TMPFS) as root:
        sink = start_upload(open_pinned_session(root), "/f")
        run_program("umount", "--lazy", root)
        try:
            with pytest.raises(Unavailable, match="not mounted"):
                commit_upload(sink)
        finally:
            run_program("mount", *TMPFS, root)


def test_storage_id_ignores_bind_mount_of_root_onto_itself(tmp_path):
    """systemd's ReadWritePaths makes such a mount."""
    expected_id = open_session(tmp_path).get_storage_id()

    with mount_file_system(tmp_path, "--bind", tmp_path):
        storage_id = open_session(tmp_path).get_storage_id()

    assert storage_id == expected_id


def test_storage_id_ignores_hidden_mount(tmp_path):
    (root := tmp_path / "outer" / "root").mkdir(parents=True)
    with ExitStack() as stack:
        stack.enter_context(mount_file_system(root, *TMPFS))
        stack.enter_context(mount_file_system(root.parent, *TMPFS))
        root.mkdir()

        storage_id = open_session(root).get_storage_id()

    assert storage_id == "/root"


def test_mount_below_root_is_served(tmp_path):
    dsi = open_pinned_session(tmp_path)

    with mount_file_system(tmp_path / "below", *TMPFS):
        write_file(dsi, "/below/f")
        content = read_file(dsi, "/below/f")

    assert content == b"new"


def test_mount_point_option_applies_before_any_pin(tmp_path):
    (root := tmp_path / "root").mkdir()
    dsi = open_session(root, mount_point=str(root))

    with pytest.raises(Unavailable, match="mount_point"):
        write_file(dsi, "/f")
    with mount_file_system(root, *TMPFS):
        dsi.pin_storage_id(dsi.get_storage_id())
        write_file(dsi, "/f")

    assert os.listdir(root) == []


def test_relative_mount_point_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="mount_point must be an absolute path"):
        open_session(tmp_path, mount_point="relative")
