"""Copies the owner, group, mode, ACLs and security labels of a file to its replacement."""

import errno
import os
from collections.abc import Iterable
from contextlib import suppress

from gftpd.dsi import Denied

_POSIX_ACL = "system.posix_acl_access"
_NFS4_ACL = "system.nfs4_acl"
_ACCESS_ATTRIBUTES = frozenset(
    {
        _POSIX_ACL,
        _NFS4_ACL,
        "system.nfs4_acl_xdr",
        "system.gpfs_nfs4_acl",
        "system.richacl",
        "system.cifs_acl",
        "security.selinux",
        "security.SMACK64",
        "security.NTACL",
        "security.nfs4acl_ndr",
        "security.nfs4acl_xdr",
        "user.NTACL",
    }
)


def copy_access_control(old_fd: int, old_status: os.stat_result, new_fd: int, extra_mode: int = 0) -> bool:
    """Give `new_fd` the access rules of `old_fd`, or raise `Denied`. Return whether anything changed."""
    new_status = os.fstat(new_fd)
    is_changed = False
    if new_status.st_uid != old_status.st_uid:
        with suppress(PermissionError):
            os.fchown(new_fd, old_status.st_uid, -1)
            is_changed = True
    if new_status.st_gid != old_status.st_gid:
        try:
            os.fchown(new_fd, -1, old_status.st_gid)
        except PermissionError:
            raise Denied(
                "the file belongs to a group that this account cannot give to its replacement"
            ) from None
        is_changed = True
    # The ACLs come before the mode, which would otherwise activate an ACL inherited from the directory.
    attributes = _read_access_attributes(old_fd, {_NFS4_ACL})  # some file systems do not list it
    if _write_access_attributes(new_fd, attributes):
        new_status, is_changed = os.fstat(new_fd), True
    mode = old_status.st_mode & 0o777 | extra_mode
    if new_status.st_mode & 0o7777 != mode:
        os.fchmod(new_fd, mode)
        is_changed = True
        if attributes.keys() - {_POSIX_ACL} and not extra_mode:
            _write_access_attributes(new_fd, attributes)  # chmod rewrites an NFSv4 ACL
    return is_changed


def _read_access_attributes(fd: int, unlisted_names: Iterable[str]) -> dict[str, bytes]:
    try:
        names = _ACCESS_ATTRIBUTES.intersection(os.listxattr(fd))
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        names = frozenset({_POSIX_ACL})
    attributes = {}
    for name in names.union(unlisted_names):
        try:
            attributes[name] = os.getxattr(fd, name)
        except OSError as error:
            if error.errno not in (errno.ENODATA, errno.ENOTSUP):
                raise
    return attributes


def _write_access_attributes(fd: int, attributes: dict[str, bytes]) -> bool:
    """Return whether the attributes of `fd` differed from `attributes`."""
    current = _read_access_attributes(fd, attributes)
    has_extra_acl = _POSIX_ACL in current and _POSIX_ACL not in attributes
    if has_extra_acl:
        os.removexattr(fd, _POSIX_ACL)
    names = [name for name, value in attributes.items() if current.get(name) != value]
    for name in names:
        try:
            os.setxattr(fd, name, attributes[name])
        except OSError as error:
            if error.errno in (errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.EINVAL):
                raise Denied(f"this account cannot give the file's {name} to its replacement") from None
            raise
    return has_extra_acl or bool(names)
