"""Dropping root privileges, and the requests that the privileged process rejects."""

import os
import sys

import pytest

from gftpd.config.load import ConfigError
from gftpd.config.security import SecuritySection
from gftpd.frontend.nodes.launcher import Launcher
from gftpd.privsep.privileges import find_service_account
from tests.support.processes import run_program


@pytest.mark.parametrize(
    ("run_as", "expected_message"),
    [("$USER", "needs gftpd to be started as root"), ("root", "only root can change")],
)
def test_switching_account_without_root_is_rejected(monkeypatch, run_as, expected_message):
    monkeypatch.setattr(os, "geteuid", lambda: 4321)

    with pytest.raises(ConfigError, match=expected_message):
        find_service_account(SecuritySection(run_as=run_as))


def test_launcher_opens_only_configured_files(tmp_path):
    for name in ("key", "other"):
        (tmp_path / name).touch()
    launcher = Launcher([str(tmp_path / "key")])

    os.close(launcher.open(str(tmp_path / "key")))
    with pytest.raises(PermissionError):
        launcher.open(str(tmp_path / "other"))


def test_modules_under_private_directory_stay_importable_and_other_files_do_not(accounts, tmp_path):
    tmp_path.chmod(0o700)
    (package := tmp_path / "modules" / "early").mkdir(parents=True)
    for module in (package / "__init__.py", package / "late.py", package.with_name("late.py")):
        module.touch()
    (tmp_path / "secret").touch()
    program = f"""
import early, os, pwd, sys
from gftpd.privsep.privileges import switch_account
switch_account(pwd.getpwnam({accounts.service.pw_name!r}))
import early.late, late
paths = {str(tmp_path / "secret")!r}, early.__path__[0] + "/../../secret"
print(*(os.access(path, os.R_OK) for path in paths))
"""

    result = run_program(sys.executable, "-c", program, env=os.environ | {"PYTHONPATH": str(package.parent)})

    assert result.stdout == "False False\n"
