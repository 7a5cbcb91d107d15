"""Sessions, file operations and mounts for the tests of the POSIX plugin."""

import os
import zlib
from contextlib import closing, contextmanager

import pytest

from gftpd.dsi import Identity, Upload
from gftpd.dsi.registry import create_dsi
from tests.support.processes import require_program, run_program

STAGE = ".gftpd-stage"


def open_session(root, **options):
    return create_dsi("posix", {"root": str(root), **options}).init(Identity("alice"))


def compute_adler32(content):
    return f"{zlib.adler32(content):08x}"


def start_upload(dsi, path, content=b"new"):
    sink = dsi.recv(path, Upload(STAGE))
    sink.write(0, content)
    return sink


def commit_upload(sink, content=b"new"):
    try:
        sink.commit(len(content), compute_adler32(content), True)
    finally:
        sink.suspend()


def write_file(dsi, path, content=b"new"):
    commit_upload(start_upload(dsi, path, content), content)


def patch_file(dsi, path, content):
    with closing(dsi.patch(path, False)) as patch:
        patch.write(0, content)
        patch.sync()


def read_file(dsi, path):
    with closing(dsi.send(path)) as source:
        return b"".join(source.read(0, source.size))


def get_stored_checksum(dsi, path):
    with closing(dsi.send(path)) as source:
        return source.checksum("adler32")


@contextmanager
def mount_file_system(mount_point, *arguments):
    """The unmount is not lazy, so it fails if the plugin has left a descriptor open."""
    if os.geteuid() != 0:
        pytest.skip("mounting needs root")
    mount_point.mkdir(exist_ok=True)
    run_program("mount", *arguments, mount_point)
    try:
        yield mount_point
    finally:
        if run_program("umount", mount_point, check=False).returncode:
            run_program("umount", "--lazy", mount_point)
            pytest.fail(f"{mount_point} was busy")


@contextmanager
def mount_whole_second_ext4(directory):
    """Mount an ext4 file system with 128-byte inodes, which have no room for nanoseconds."""
    if not os.path.exists("/dev/loop-control"):
        pytest.skip("this machine has no loop devices")
    run_program(
        require_program("mkfs.ext4", "e2fsprogs"), "-q", "-I", 128, image := directory / "image", "8M"
    )
    with mount_file_system(directory / "mount", "-o", "loop", image) as mount_point:
        yield mount_point
    image.unlink()
