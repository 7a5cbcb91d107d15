"""run_as = "account": one process stays root, and it has no network sockets."""

import os
import pwd
import shutil
import signal
import zipfile
from pathlib import Path

import psutil
import pytest

from tests.privsep.unix_accounts import find_account_processes, has_exited, list_process_tree
from tests.support.endpoint import GFTPD
from tests.support.ftp_client import RawFtpClient
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS, run_program, wait_until

ROOT = pwd.getpwuid(0)


@pytest.fixture
def server(make_endpoint, accounts):
    return make_endpoint(accounts.service.pw_name)


def run_check(server):
    return run_program(GFTPD, "check", "--config", server.config_file, check=False)


def test_check_fails_unless_root_or_a_subdirectory_is_writable(server, accounts):
    os.chown(server.root, 0, 0)
    server.root.chmod(0o755)

    unwritable = run_check(server)
    (server.root / "vo").mkdir()
    os.chown(server.root / "vo", accounts.service.pw_uid, -1)
    with_subdirectory = run_check(server)

    assert (unwritable.returncode, with_subdirectory.returncode) == (1, 0)
    assert "its root is not writable: Permission denied" in unwritable.stderr


def test_only_the_launcher_stays_root_and_has_no_network_sockets(server, accounts, pki):
    server.start()
    with RawFtpClient.login(server, pki) as ftp:
        reply = ftp.upload("STOR /f", b"stored")
        assert reply.code == 226
        [launcher] = find_account_processes(server.pid, ROOT)
        assert launcher.net_connections("inet") == []

    assert (server.root / "f").stat().st_uid == accounts.service.pw_uid
    unprivileged_processes = [process for process in list_process_tree(server.pid) if process != launcher]
    assert len(unprivileged_processes) == 2
    for process in unprivileged_processes:
        assert (*process.uids(), *process.gids()) == (accounts.service.pw_uid,) * 3 + (
            accounts.service.pw_gid,
        ) * 3
        status = Path(f"/proc/{process.pid}/status").read_text()
        assert f"Groups:\t{accounts.service.pw_gid} \n" in status
        assert "CapPrm:\t0000000000000000" in status


def test_root_only_host_key_is_reloaded_without_restart(server, pki):
    server.start()
    pki.issue_certificate("renewed", "subjectAltName=DNS:localhost")
    shutil.copy(pki.cert("renewed"), server.settings["security"]["host_cert"])
    shutil.copy(pki.key("renewed"), server.settings["security"]["host_key"])

    with RawFtpClient.login(server, pki) as ftp:
        assert ftp.tls.getpeercert()["subject"][-1] == (("commonName", "renewed"),)


def test_sighup_to_process_group_reloads_root_only_config_and_imports_a_plugin(server, pki):
    with zipfile.ZipFile(server.root / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("member", b"inside")
    server.start()
    processes = list_process_tree(server.pid)
    server.update_config({"export": [server.make_export(path="/new", modules=["zip"])]})
    os.killpg(server.pid, signal.SIGHUP)
    server.wait_for_record("reload", result="ok")

    with RawFtpClient.login(server, pki) as ftp:
        downloaded = ftp.download('ERET zip="member" /new/a.zip')
        assert downloaded == b"inside"
    assert list_process_tree(server.pid) == processes


def test_killed_node_is_replaced_with_the_same_account(server, accounts, pki):
    server.start()
    [old_pid] = server.node_pids()
    os.kill(old_pid, signal.SIGKILL)
    server.wait_for_records(2, "node", state="ready")
    wait_until(lambda: not psutil.pid_exists(old_pid), "the old node to be reaped")

    [new_pid] = server.node_pids()
    assert psutil.Process(new_pid).uids().effective == accounts.service.pw_uid
    with RawFtpClient.login(server, pki) as ftp:
        reply = ftp.upload("STOR /f", b"stored")
        assert reply.code == 226


def test_all_processes_exit_with_a_killed_front_end(server):
    server.update_config({"nodes": {"local": 2}})
    processes = list_process_tree(server.start().pid)
    os.kill(server.node_pids()[0], signal.SIGSTOP)
    os.kill(server.pid, signal.SIGKILL)

    wait_until(lambda: all(map(has_exited, processes)), "every process to end")


def test_nodes_exit_before_the_front_end_on_sigterm(server):
    nodes = [psutil.Process(pid) for pid in server.start().node_pids()]
    server.process.popen.terminate()

    assert server.process.popen.wait(DEFAULT_TIMEOUT_SECONDS) == 0
    assert all(map(has_exited, nodes))


def test_endpoint_exits_with_status_1_when_the_launcher_dies(server):
    processes = list_process_tree(server.start().pid)
    find_account_processes(server.pid, ROOT)[0].kill()

    assert server.process.popen.wait(DEFAULT_TIMEOUT_SECONDS) == 1
    assert "the privileged launcher has exited" in server.read_log()
    wait_until(lambda: all(map(has_exited, processes)), "every process to end")


def test_check_probes_exports_as_the_service_account(server):
    hidden = server.directory / "secrets" / "data"
    hidden.mkdir()
    server.update_config(
        {"export": [server.make_export(), server.make_export(path="/hidden", options={"root": hidden})]}
    )

    result = run_check(server)

    assert (result.returncode, result.stdout.splitlines()[0]) == (1, "export /: ok")
    assert "export /hidden: Permission denied" in result.stderr


@pytest.mark.parametrize(
    ("security", "expected_message"),
    [
        ({"run_as": None}, "security.run_as: required when started as root"),
        ({"run_as": "no such"}, "security.run_as: there is no account 'no such'"),
        ({"run_as": "$USER", "service_account": "no such"}, "security.service_account: there is no account"),
        ({"run_as": "$USER", "service_account": "root"}, "name an account that is not root"),
    ],
)
def test_check_names_an_invalid_account(server, security, expected_message):
    server.update_config({"security": security})

    result = run_check(server)

    assert result.returncode == 2
    assert expected_message in result.stderr
