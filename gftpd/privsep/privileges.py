"""Selects the service account, and drops root privileges."""

import os
import pwd

from gftpd.config.load import ConfigError
from gftpd.config.security import SecuritySection
from gftpd.privsep.import_paths import keep_modules_importable


def find_service_account(security: SecuritySection) -> pwd.struct_passwd | None:
    """Return the account to switch to, or None to keep the current one. Raise ConfigError if invalid."""
    is_root = os.geteuid() == 0
    if security.run_as is None:
        if is_root:
            raise ConfigError("security.run_as: required when started as root; name the account to serve as")
        return None
    if security.is_per_user and not is_root:
        raise ConfigError('security.run_as: "$USER" needs gftpd to be started as root')
    key, name = (
        ("service_account", security.service_account) if security.is_per_user else ("run_as", security.run_as)
    )
    try:
        account = pwd.getpwnam(name)
    except (KeyError, ValueError):
        raise ConfigError(f"security.{key}: there is no account {name!r}") from None
    if security.is_per_user and account.pw_uid == 0:
        raise ConfigError("security.service_account: name an account that is not root")
    if account.pw_uid == os.geteuid():
        return None
    if not is_root:
        raise ConfigError(f"security.run_as: only root can change to the account {name!r}")
    return account


def switch_account(account: pwd.struct_passwd) -> None:
    change_ids(account.pw_uid, account.pw_gid, os.getgrouplist(account.pw_name, account.pw_gid))
    os.environ.update(HOME=account.pw_dir, USER=account.pw_name, LOGNAME=account.pw_name)


def change_ids(uid: int, gid: int, groups: list[int]) -> None:
    """Set the real, effective and saved ids, so that the change cannot be reversed."""
    keep_modules_importable()
    os.setgroups(groups)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
