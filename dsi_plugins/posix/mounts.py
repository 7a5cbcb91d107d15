"""Finds the mount that holds a path, from /proc/self/mountinfo."""

import os
import re
from typing import NamedTuple


class MountLocation(NamedTuple):
    mount_point: str
    file_system_path: str
    """The path from the root of the file system. Bind mounts, as in containers, do not change it."""


class _Mount(NamedTuple):
    mount_id: bytes
    parent_id: bytes
    root: str
    mount_point: str


def locate_mount(real_path: str) -> MountLocation:
    """Return the location of `real_path`, which must contain no symbolic link."""
    mounts = [mount for mount in _read_mounts() if is_within(real_path, mount.mount_point)]
    mount_ids = {mount.mount_id for mount in mounts}
    visible = _Mount(b"", b"", "/", "/")  # mountinfo omits the mount that holds a chroot directory
    children = [mount for mount in mounts if mount.parent_id not in mount_ids - {mount.mount_id}]
    while children:
        # Of two mounts with one parent, the one nearer to "/" hides the other.
        visible = min(children, key=lambda mount: len(mount.mount_point))
        children = [mount for mount in mounts if mount.parent_id == visible.mount_id and mount is not visible]
    relative_path = os.path.relpath(real_path, visible.mount_point)
    return MountLocation(visible.mount_point, os.path.normpath(os.path.join(visible.root, relative_path)))


def is_within(path: str, directory: str) -> bool:
    return f"{path}/".startswith(directory.rstrip("/") + "/")


def _read_mounts() -> list[_Mount]:
    with open("/proc/self/mountinfo", "rb") as mountinfo:
        rows = [line.split(b" ", 5) for line in mountinfo]
    return [_Mount(row[0], row[1], _unescape_path(row[3]), _unescape_path(row[4])) for row in rows]


def _unescape_path(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field))
