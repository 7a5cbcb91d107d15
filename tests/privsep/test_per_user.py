"""run_as = "$USER": the kernel's permissions for the mapped account decide."""

import contextlib
import os
import pwd
import signal
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.privsep.unix_accounts import (
    create_owned_path,
    find_account_processes,
    has_exited,
    list_process_tree,
)
from tests.support.curl import build_curl_command
from tests.support.endpoint import GFTPD
from tests.support.ftp_client import RawFtpClient
from tests.support.mode_e_blocks import encode_block
from tests.support.processes import require_program, run_program, wait_until
from tests.support.remote_node import RemoteNode, make_node_listener_settings
from tests.support.token_issuer import LocalIssuer
from tests.webdav.client import Dav

CHECKSUM_ATTRIBUTE = "user.gftpd.adler32"


@pytest.fixture
def alice(per_user_server, pki):
    with RawFtpClient.login(per_user_server, pki, "alice") as ftp:
        ftp.expect(f"CWD {per_user_server.path()}", 250)
        yield ftp


@pytest.fixture
def bob(per_user_server, pki):
    with RawFtpClient.login(per_user_server, pki, "bob") as ftp:
        ftp.expect(f"CWD {per_user_server.path()}", 250)
        yield ftp


def is_denied(reply):
    return reply.code == 550 and "Permission denied" in reply.text


def compute_adler32(content):
    return f"{zlib.adler32(content):08x}"


def test_globus_url_copy_round_trips_a_private_file(per_user_server, accounts, pki, local):
    home = create_owned_path(per_user_server.root / "home", accounts.alice, 0o700)
    (local.root / "out").write_bytes(content := os.urandom(3 << 20))
    copy = require_program("globus-url-copy", "globus-gass-copy-progs"), "-p", 4, "-verify-checksum"

    run_program(*copy, local.url("out"), per_user_server.url("home/f"), env=pki.env())
    run_program(*copy, "-stripe", per_user_server.url("home/f"), per_user_server.url("home/g"), env=pki.env())
    run_program(*copy, per_user_server.url("home/g"), local.url("back"), env=pki.env())

    assert (local.root / "back").read_bytes() == content
    owners = {(path.stat().st_uid, path.stat().st_gid) for path in home.iterdir()}
    assert owners == {(accounts.alice.pw_uid, accounts.alice.pw_gid)}


def test_https_acts_as_the_account(per_user_server, accounts, pki, local):
    home = create_owned_path(per_user_server.root / "home", accounts.alice, 0o700)
    (local.root / "out").write_bytes(b"by https")

    def run_curl(user, *arguments):
        tls = "--capath", pki.ca_dir, "--cert", pki.cert(user), "--key", pki.key(user)
        return run_program(*build_curl_command(), "-sS", "-w", " %{http_code}", *tls, *arguments).stdout

    url = per_user_server.https_url("home/f")
    output = run_curl("alice", "-T", local.root / "out", url)
    assert output.endswith(" 201")
    output = run_curl("alice", url)
    assert output == "by https 200"
    output = run_curl("bob", url)
    assert output.endswith(" 403")
    output = run_curl("bob", "-X", "DELETE", url)
    assert output.endswith(" 403")
    assert (home / "f").stat().st_uid == accounts.alice.pw_uid


def test_token_without_account_is_denied(make_endpoint, pki):
    with LocalIssuer(pki) as issuer:
        trusted = {"url": issuer.url, "audiences": ["se.example.org"]}
        server = make_endpoint("$USER", {"https": {"issuer": [trusted]}})
        server.update_config({"export": [server.make_export(read=["*", issuer.url], write=[issuer.url])]})
        (server.root / "f").touch()
        server.root.chmod(0o777)
        dav = Dav(server.start(), token=issuer.issue_token({"scope": "storage.modify:/ storage.read:/"}))

        requests = ("GET", "f"), ("PUT", "g"), ("MKCOL", "d"), ("DELETE", "f")
        responses = [dav(*request) for request in requests]
        certificate_response = Dav(server)("GET", "f")

        assert [response.status for response in responses] == [403] * 4
        assert b"need a Unix account" in responses[0].body
        assert certificate_response.status == 200


def test_concurrent_accounts_cannot_access_each_others_files(per_user_server, accounts, pki):
    for user in ("alice", "bob"):
        home = create_owned_path(per_user_server.root / user, getattr(accounts, user), 0o700)
        create_owned_path(home / "secret", getattr(accounts, user), 0o666, user.encode())

    def run_session(index):
        own_user, other = ("alice", "bob") if index % 2 else ("bob", "alice")
        with RawFtpClient.login(per_user_server, pki, own_user) as ftp:
            ftp.expect(f"CWD {per_user_server.path()}", 250)
            for round_index in range(10):
                content = os.urandom(1000)
                reply = ftp.upload(f"STOR {own_user}/{index}-{round_index}", content)
                assert reply.code == 226
                reply = ftp.upload(f"STOR {other}/intruder", content)
                assert is_denied(reply)
                downloaded = ftp.download(f"RETR {own_user}/{index}-{round_index}")
                assert downloaded == content
                for command in ("SIZE", "DELE", "CKSM ADLER32 0 -1", "SITE CHMOD 777"):
                    reply = ftp.command(f"{command} {other}/secret")
                    assert is_denied(reply)
                with ftp.connect_passive():
                    reply = ftp.command(f"RETR {other}/secret")
                    assert is_denied(reply)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run_session, range(8)))

    for user in ("alice", "bob"):
        owners = [path.stat().st_uid for path in (per_user_server.root / user).iterdir()]
        assert owners == [getattr(accounts, user).pw_uid] * 41


def test_readable_file_of_another_account_cannot_be_changed(per_user_server, accounts, bob):
    file = create_owned_path(per_user_server.root / "f", accounts.alice, 0o644, b"hers")

    reply = bob.upload("STOR f", b"his")
    assert is_denied(reply)
    reply = bob.upload("APPE f", b"his")
    assert is_denied(reply)
    reply = bob.command("SITE UTIME 20200101000000 f")
    assert is_denied(reply)
    downloaded = bob.download("RETR f")
    assert downloaded == b"hers"
    assert list(per_user_server.root.iterdir()) == [file]


def test_group_member_overwrite_keeps_group_and_mode(per_user_server, accounts, bob):
    shared = create_owned_path(per_user_server.root / "shared", accounts.alice, 0o770, group=accounts.team)
    file = create_owned_path(shared / "f", accounts.alice, 0o660, b"old", group=accounts.team)

    reply = bob.upload("STOR shared/f", b"new")
    assert reply.code == 226

    status = file.stat()
    assert (file.read_bytes(), status.st_gid, status.st_mode & 0o777) == (b"new", accounts.team.gr_gid, 0o660)


def test_overwrite_is_denied_if_the_group_would_change(per_user_server, accounts, bob):
    file = create_owned_path(per_user_server.root / "f", accounts.alice, 0o666, b"old")

    reply = bob.upload("STOR f", b"new")
    assert "belongs to a group" in reply.text
    assert (list(per_user_server.root.iterdir()), file.read_bytes()) == ([file], b"old")


def test_unreadable_directory_accepts_uploads_and_denies_listing(per_user_server, accounts, bob):
    drop_box = create_owned_path(per_user_server.root / "drop_box", accounts.alice, 0o733)

    reply = bob.upload("STOR drop_box/f", b"dropped")
    assert reply.code == 226
    with bob.connect_passive():
        reply = bob.command("NLST drop_box")
        assert is_denied(reply)
    assert (drop_box / "f").read_bytes() == b"dropped"


def test_long_listing_with_non_utf8_names_is_complete(per_user_server, accounts, alice):
    home = create_owned_path(per_user_server.root / "home", accounts.alice, 0o700)
    names = {b"%d-\xff" % index + b"x" * 200 for index in range(512)}
    for name in names:
        (home / os.fsdecode(name)).touch()

    lines = alice.download("NLST home").splitlines()

    assert sorted(line.rpartition(b"/")[2] for line in lines) == sorted(names)


def test_checksum_is_stored_read_and_removed_as_the_account(per_user_server, accounts, alice):
    file = create_owned_path(per_user_server.root / "f", accounts.alice, 0o600, b"first")

    reply = alice.expect("CKSM ADLER32 0 -1 f", 213)
    assert reply.text == compute_adler32(b"first")
    stored = os.getxattr(file, CHECKSUM_ATTRIBUTE)
    os.setxattr(file, CHECKSUM_ATTRIBUTE, stored[:-8] + b"0badcafe")
    reply = alice.expect("CKSM ADLER32 0 -1 f", 213)
    assert reply.text == "0badcafe"

    reply = alice.upload("APPE f", b" and more")
    assert reply.code == 226
    assert CHECKSUM_ATTRIBUTE not in os.listxattr(file)
    reply = alice.expect("CKSM ADLER32 0 -1 f", 213)
    assert reply.text == compute_adler32(b"first and more")


def test_set_time_on_read_only_file_does_not_revalidate_stale_checksum(per_user_server, accounts, alice):
    file = create_owned_path(per_user_server.root / "f", accounts.alice, 0o600, b"first")
    alice.expect("SITE UTIME 20200101000000 f", 250)
    alice.expect("CKSM ADLER32 0 -1 f", 213)
    file.write_bytes(b"other")
    file.chmod(0o400)

    alice.expect("SITE UTIME 20200101000000 f", 250)

    reply = alice.expect("CKSM ADLER32 0 -1 f", 213)
    assert reply.text == compute_adler32(b"other")


def test_root_system_and_unknown_accounts_are_denied_with_the_cause(per_user_server, accounts, pki):
    (per_user_server.root / "f").write_bytes(b"")
    reasons = {
        "root": "is root or in root's group",
        accounts.add_account("toor", "--non-unique", "--uid", "0").pw_name: "is root or in root's group",
        accounts.add_account("wheel", "--groups", "0").pw_name: "is root or in root's group",
        "daemon": "is a system account",
        accounts.service.pw_name: "is the server's own account",
        "no-such-account": "there is no Unix account 'no-such-account'",
    }
    for account, reason in reasons.items():
        accounts.write_gridmap(per_user_server.settings["security"]["gridmap"], pki, alice=account)
        with RawFtpClient.login(per_user_server, pki) as ftp:
            reply = ftp.command(f"SIZE {per_user_server.path('f')}")
        assert is_denied(reply) and reason in reply.text
        assert reason in per_user_server.wait_for_record("account", user=account)["error"]


def test_group_removal_applies_to_a_running_session(per_user_server, accounts, pki):
    carol = accounts.add_account("carol", "--groups", accounts.team.gr_name)
    create_owned_path(per_user_server.root / "shared", accounts.alice, 0o770, group=accounts.team).joinpath(
        "f"
    ).touch()
    accounts.write_gridmap(per_user_server.settings["security"]["gridmap"], pki, bob=carol.pw_name)

    with RawFtpClient.login(per_user_server, pki, "bob") as ftp:
        ftp.expect(size := f"SIZE {per_user_server.path('shared/f')}", 213)
        run_program(require_program("gpasswd", "passwd"), "--delete", carol.pw_name, accounts.team.gr_name)
        wait_until(lambda: is_denied(ftp.command(size)), "the access to be denied")


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_killed_or_stopped_helper_is_replaced(per_user_server, accounts, alice, signal_number):
    [helper] = find_account_processes(per_user_server.pid, accounts.alice)
    helper.send_signal(signal_number)
    wait_until(lambda: not helper.is_running(), "the helper to be reaped")

    reply = alice.upload("STOR f", b"stored")
    assert reply.code == 226


def test_all_nodes_share_one_helper_that_leaks_no_descriptor(per_user_server, accounts, pki, alice):
    [helper] = find_account_processes(per_user_server.pid, accounts.alice)
    for index in range(4):
        with RawFtpClient.login(per_user_server, pki) as ftp:
            reply = ftp.upload(f"STOR {per_user_server.path(index)}", b"stored")
            assert reply.code == 226
            downloaded = ftp.download(f"RETR {per_user_server.path(index)}")
            assert downloaded == b"stored"
            ftp.download(f"MLSD {per_user_server.path()}")

    assert find_account_processes(per_user_server.pid, accounts.alice) == [helper]
    wait_until(
        lambda: not any(str(per_user_server.root) in file.path for file in helper.open_files()),
        "files to close",
    )


def test_slow_call_does_not_delay_other_calls_of_the_account(make_endpoint, accounts, pki):
    server = make_endpoint(
        "$USER", env={"PYTHONPATH": Path(__file__).parents[2], "AWS_SECRET_ACCESS_KEY": "hidden"}
    )
    server.update_config({"export": [server.make_export(dsi="tests.privsep.pipe_dsi:FifoPosix")]})
    os.mkfifo(server.root / "slow")
    server.start()

    with RawFtpClient.login(server, pki) as waiting, RawFtpClient.login(server, pki) as other:
        waiting.send("SIZE /slow")
        with (server.root / "slow").open("wb") as pipe:  # returns once the helper has opened it too
            reply = other.command("SIZE /missing")
            assert reply.code == 550
            [helper] = find_account_processes(server.pid, accounts.alice)
            assert "hidden" not in helper.environ().values()
            pipe.write(b"four")
        reply = waiting.read_final_reply()
        assert reply.text == "4"


def test_idle_helper_exits_and_the_session_continues(make_endpoint, accounts, pki):
    server = make_endpoint("$USER", {"security": {"helper_timeout": 0.05}}).start()
    (server.root / "f").touch()

    with RawFtpClient.login(server, pki) as ftp:
        ftp.expect("SIZE /f", 213)
        wait_until(lambda: not find_account_processes(server.pid, accounts.alice), "the helper to exit")
        ftp.expect("SIZE /f", 213)
    assert server.get_log_records("account") == []


@pytest.mark.parametrize("killed_process", ["front end", "launcher"])
def test_helpers_exit_with_a_killed_endpoint(make_endpoint, accounts, pki, killed_process):
    server = make_endpoint("$USER").start()
    with RawFtpClient.login(server, pki) as ftp:
        ftp.expect("MLST /", 250)
        processes = list_process_tree(server.pid)
        [launcher] = find_account_processes(server.pid, pwd.getpwuid(0))
        assert len(find_account_processes(server.pid, accounts.alice)) == 1
        os.kill(launcher.pid if killed_process == "launcher" else server.pid, signal.SIGKILL)

    wait_until(lambda: all(map(has_exited, processes)), "every process to end")


def interrupt_upload(server, pki, content):
    """Leave a staging file for /f with `content`."""
    with RawFtpClient.login(server, pki) as ftp:
        ftp.expect("MODE E", 200)
        with ftp.connect_passive() as data:
            ftp.send("STOR /f")
            data.sendall(encode_block(content, offset=0))
        reply = ftp.read_final_reply()
        assert reply.code == 426


def test_upload_to_private_export_resumes_after_a_crash(make_endpoint, accounts, pki):
    server = make_endpoint("$USER")
    os.chown(server.root, accounts.alice.pw_uid, -1)
    server.root.chmod(0o700)
    result = run_program(GFTPD, "check", "--config", server.config_file)
    assert result.stdout.startswith("export /: ok\n")
    interrupt_upload(server.start(), pki, b"first ")
    server.kill()

    with RawFtpClient.login(server.start(), pki) as ftp:
        ftp.expect("REST 6", 350)
        reply = ftp.upload("STOR /f", b"second")
        assert reply.code == 226
        reply = ftp.expect("CKSM ADLER32 0 -1 /f", 213)
        assert reply.text == compute_adler32(b"first second")
    assert (server.root / "f").read_bytes() == b"first second"


def test_expired_staging_file_is_removed_from_private_export(make_endpoint, accounts, pki):
    server = make_endpoint("$USER")
    os.chown(server.root, accounts.alice.pw_uid, -1)
    server.root.chmod(0o700)
    interrupt_upload(server.start(), pki, b"abandoned")
    assert [path.stat().st_uid for path in server.root.iterdir()] == [accounts.alice.pw_uid]

    server.update_config({"staging": {"expire_after": 0.1}})
    server.restart()

    wait_until(lambda: not any(server.root.iterdir()), "the staging file to be removed")


def test_anonymous_clients_act_as_nobody(make_endpoint, accounts):
    server = make_endpoint("$USER")
    server.update_config({"export": [server.make_export(read=["anonymous"])]})
    create_owned_path(server.root / "public", accounts.alice, 0o644, b"for all")
    create_owned_path(server.root / "own", accounts.service, 0o600, b"the server's")

    with RawFtpClient.login_anonymously(server.start()) as ftp:
        downloaded = ftp.download("RETR /public")
        assert downloaded == b"for all"
        with ftp.connect_passive():
            reply = ftp.command("RETR /own")
            assert is_denied(reply)


@pytest.fixture
def start_remote_node(make_endpoint, pki):
    """Yield a function that connects a node with `run_as` to a "$USER" front end without local nodes."""
    server = make_endpoint("$USER", make_node_listener_settings(pki)).start()
    with contextlib.ExitStack() as stack:

        def start_node(run_as):
            node = RemoteNode(server.directory / "node", server, {"security": {"run_as": run_as}})
            return server, stack.enter_context(node)

        yield start_node


def test_remote_node_has_its_own_helpers(start_remote_node, accounts, pki):
    server, node = start_remote_node("$USER")
    home = create_owned_path(server.root / "home", accounts.alice, 0o700)
    server.wait_for_record("node", state="ready")

    with RawFtpClient.login(server, pki) as ftp, RawFtpClient.login(server, pki, "bob") as other:
        reply = ftp.upload("STOR /home/f", b"remote")
        assert reply.code == 226
        reply = other.command("SIZE /home/f")
        assert is_denied(reply)

    assert (home / "f").stat().st_uid == accounts.alice.pw_uid
    assert [process.pid for process in find_account_processes(node.pid, accounts.service)] == [node.pid]
    assert len(find_account_processes(node.pid, accounts.alice)) == 1


def test_remote_node_without_per_user_setting_is_rejected(start_remote_node):
    server, _ = start_remote_node("root")

    wait_until(
        lambda: "must be set on the front end and on every node" in server.read_log(),
        "the node to be rejected",
    )
    assert server.get_log_records("node", state="ready") == []
