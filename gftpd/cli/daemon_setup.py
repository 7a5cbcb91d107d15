"""The startup and exit steps that `gftpd serve` and `gftpd node` share."""

import fcntl
import os
import pwd
import resource
import sys

from gftpd.config.load import ConfigError, wrap_config_errors
from gftpd.config.security import SecuritySection
from gftpd.frontend.nodes.launcher import Launcher
from gftpd.frontend.nodes.privileged_launcher import PrivilegedLauncher
from gftpd.privsep.privileges import switch_account
from gftpd.runtime.memory import tune_garbage_collector


def initialize_daemon(
    state_dir: str, account: pwd.struct_passwd | None, launcher: Launcher
) -> Launcher | PrivilegedLauncher:
    """Create `state_dir`, switch to `account` if there is one, and return the launcher to use afterwards."""
    tune_garbage_collector()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with wrap_config_errors("state_dir", OSError):
        os.makedirs(state_dir, mode=0o700, exist_ok=True)
        if account is None:
            return launcher
        os.chown(state_dir, account.pw_uid, account.pw_gid)
    privileged_launcher = PrivilegedLauncher(launcher)
    switch_account(account)
    return privileged_launcher


def exit_if_launcher_died(launcher: Launcher | PrivilegedLauncher) -> None:
    if isinstance(launcher, PrivilegedLauncher) and launcher.has_died:
        sys.exit("gftpd: stopped, because the privileged launcher has exited")


def check_ca_dir(security: SecuritySection) -> None:
    with wrap_config_errors("security.ca_dir", OSError):
        os.listdir(security.ca_dir)


def lock_state_dir(state_dir: str) -> None:
    """Lock `state_dir` until the process exits. Raise ConfigError if another process has locked it."""
    try:
        fcntl.flock(os.open(state_dir, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConfigError(f"state_dir: another gftpd is using {state_dir}") from None
