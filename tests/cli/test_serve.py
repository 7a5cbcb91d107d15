"""`gftpd serve`, `gftpd check` and `gftpd --version`."""

import contextlib
import os
import re
import socket

import pytest

from gftpd import __version__
from tests.support.bug_records import GftpdProcess
from tests.support.endpoint import GFTPD, Endpoint
from tests.support.files import write_random_file
from tests.support.ftp_client import RawFtpClient
from tests.support.processes import require_program, run_program


@contextlib.contextmanager
def run_server(log, *arguments, **options):
    process = GftpdProcess([GFTPD, "serve", *arguments], log, **options)
    try:
        ready = process.wait_until(
            lambda: re.search(r"ready: gsiftp://\S+:(\d+)\s", process.read_output()), "ready"
        )
        yield int(ready[1]), process.read_output()
        assert process.stop() == 0
    finally:
        process.kill()


def test_version_is_printed():
    result = run_program(GFTPD, "--version")
    assert result.stdout == f"gftpd {__version__}\n"


def test_directory_is_served_with_persistent_credentials_outside_it(tmp_path):
    served, env = tmp_path / 'my "data"', os.environ | {"XDG_STATE_HOME": str(tmp_path / "state")}
    content, first_proxy = write_random_file(served / "f", 10), tmp_path / "first.proxy"
    for start in range(2):
        with run_server(tmp_path / f"log{start}", served.name, "--port", 0, env=env, cwd=tmp_path) as (
            port,
            output,
        ):
            printed = dict(re.findall(r"export (\w+)=(\S+)", output))
            if not start:
                os.link(printed["X509_USER_PROXY"], first_proxy)
            with RawFtpClient(port) as ftp:
                reply = ftp.authenticate_gsi(first_proxy, printed["X509_CERT_DIR"])
                assert reply.code == 235
                ftp.log_in_as(":globus-mapping:")
                ftp.expect("DCAU N", 200)
                downloaded = ftp.download("RETR f")
                assert downloaded == content
    assert os.listdir(served) == ["f"]
    assert first_proxy.stat().st_mode & 0o077 == 0
    result = run_program(GFTPD, "serve", tmp_path, env=env, check=False)
    assert "would be served" in result.stderr


def test_relative_paths_resolve_from_working_directory(tmp_path, pki):
    server = Endpoint(tmp_path, pki, {"nodes": {"local": 1}})
    paths = {key: server.settings["security"][key] for key in ("host_cert", "host_key", "ca_dir", "gridmap")}
    relative = {key: os.path.relpath(path, tmp_path) for key, path in paths.items()}
    server.update_config({"state_dir": "state", "security": relative})
    with (
        run_server(tmp_path / "log", "--config", server.config_file.name, cwd=tmp_path),
        RawFtpClient.login(server, pki, delegate=True) as ftp,
    ):
        reply = ftp.upload("STOR f", b"x")
        assert reply.code == 226
    assert (tmp_path / "state").is_dir()


def test_check_reports_each_export(tmp_path, pki):
    server = Endpoint(tmp_path, pki)
    result = run_program(GFTPD, "check", "--config", server.config_file)
    assert "export /: ok" in result.stdout
    server.update_config(
        {
            "export": [
                server.make_export(path="/gone", options={"root": tmp_path / "gone"}),
                server.make_export(),
            ]
        }
    )
    result = run_program(GFTPD, "check", "--config", server.config_file, check=False)
    assert result.returncode == 1 and "export /: ok" in result.stdout
    assert "export /gone: No such file" in result.stderr


@pytest.mark.parametrize(
    ("command", "key"),
    [("check", "host_key"), ("check", "ca_dir"), ("serve", "gridmap"), ("serve", "run_as")],
)
def test_missing_path_or_account_is_reported_with_its_key(tmp_path, pki, command, key):
    server = Endpoint(tmp_path, pki, {"security": {key: "nothing-of-this-name"}})
    result = run_program(GFTPD, command, "--config", server.config_file, check=False)
    assert result.returncode == 2 and f"security.{key}" in result.stderr and "Traceback" not in result.stderr


def test_port_in_use_is_reported_with_its_key(tmp_path, pki):
    server = Endpoint(tmp_path, pki, {"nodes": {"local": 1}})
    with socket.create_server(("127.0.0.1", server.port)):
        result = run_program(GFTPD, "serve", "--config", server.config_file, check=False)
    assert result.returncode == 2 and "gridftp.listen: cannot listen" in result.stderr


def test_printed_curl_command_works(tmp_path, pki):
    require_program("curl", "curl")
    (tmp_path / "served").mkdir()
    (tmp_path / "served/hosts").write_text("served by the quick start")
    env = pki.env(None, XDG_STATE_HOME=tmp_path / "state")
    server = GftpdProcess([GFTPD, "serve", tmp_path / "served", "--port", 0], tmp_path / "log", env=env)
    try:
        server.wait_until(lambda: "/hosts\n" in server.read_output().partition("curl ")[2], "its usage hint")
        lines = [
            line for line in server.read_output().splitlines() if line.startswith(("  export", "  curl"))
        ]
        result = run_program("sh", "-c", "\n".join(lines), env=env)
        assert result.stdout == "served by the quick start"
    finally:
        server.kill()


def test_port_option_with_config_is_rejected(tmp_path, pki):
    result = run_program(
        GFTPD, "serve", "--config", Endpoint(tmp_path, pki).config_file, "--port", 0, check=False
    )
    assert result.returncode == 2 and "gridftp.listen" in result.stderr
