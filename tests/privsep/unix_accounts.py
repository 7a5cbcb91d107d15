"""Temporary Unix accounts for tests, and queries for their processes."""

import contextlib
import grp
import os
import pwd
import secrets

import psutil

from tests.support.processes import require_program, run_program


class UnixAccounts:
    """alice and bob, who share only the group `team`, and a service account. `stack` removes them."""

    def __init__(self, stack):
        self._stack, self._prefix = stack, f"gftpd-test-{secrets.token_hex(3)}"
        run_program(require_program("groupadd", "passwd"), team := f"{self._prefix}-team")
        stack.callback(run_program, require_program("groupdel", "passwd"), team)
        self.team = grp.getgrnam(team)
        self.alice = self.add_account("alice", "--groups", team)
        self.bob = self.add_account("bob", "--groups", team)
        self.service = self.add_account("service")

    def add_account(self, name, *options):
        name = f"{self._prefix}-{name}"
        flags = ["--no-create-home", "--no-log-init", "--user-group", "--shell", "/usr/sbin/nologin"]
        run_program(require_program("useradd", "passwd"), *flags, *options, name)
        self._stack.callback(run_program, require_program("userdel", "passwd"), "--force", name)
        return pwd.getpwnam(name)

    def write_gridmap(self, path, pki, **overrides):
        accounts = {"alice": self.alice.pw_name, "bob": self.bob.pw_name} | overrides
        path.write_text("".join(f'"{pki.subject(user)}" {name}\n' for user, name in accounts.items()))


def create_owned_path(path, account, mode, content=None, group=None):
    """Create a file that `account` owns, or a directory if `content` is None."""
    if content is None:
        path.mkdir()
    else:
        path.write_bytes(content)
    os.chown(path, account.pw_uid, group.gr_gid if group else account.pw_gid)
    path.chmod(mode)
    return path


def list_process_tree(pid):
    """Return the process `pid` and its descendants."""
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def find_account_processes(pid, account):
    processes = []
    for process in list_process_tree(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.uids().real == account.pw_uid:
                processes.append(process)
    return processes


def has_exited(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
