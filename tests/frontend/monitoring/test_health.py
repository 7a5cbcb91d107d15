"""Faults as /healthz, the metrics and `gftpd check` show them."""

import os
import shutil
import socket
import subprocess
from datetime import timedelta

import pytest

from gftpd.auth.x509.certificate_authority import CertificateAuthority
from tests.support.admin import get_metric, get_page, get_status, wait_for_problem
from tests.support.certificates import write_crl
from tests.support.endpoint import GFTPD, Endpoint
from tests.support.ftp_client import RawFtpClient
from tests.support.processes import allocate_port, run_program, wait_until
from tests.support.token_issuer import DISCOVERY_PATH, LocalIssuer
from tests.webdav.client import Dav


@pytest.fixture(scope="module")
def issuer(pki):
    with LocalIssuer(pki) as token_issuer:
        yield token_issuer


@pytest.fixture(scope="module")
def server(tmp_path_factory, pki, issuer):
    directory = tmp_path_factory.mktemp("health")
    settings = {
        "nodes": {"local": 1},
        "admin": {},
        "https": {"issuer": [{"url": issuer.url, "audiences": ["se.example.org"]}]},
        "gridftp": {"data_ports": allocate_port()},
        "limits": {"port_wait": 0.1},
        "security": {"ca_dir": shutil.copytree(pki.ca_dir, directory / "certificates")},
    }
    with Endpoint(directory, pki, settings) as endpoint:
        yield endpoint


def run_check(server):
    return run_program(GFTPD, "check", "--config", server.config_file, check=False)


def wait_until_healthy(server):
    wait_until(lambda: get_status(server)["health"] == "ok", "the health to be ok")


def test_warnings_keep_health_ok_and_check_passing_while_endpoint_has_its_ports(server, pki):
    write_crl(pki, server.settings["security"]["ca_dir"], lifetime=timedelta(hours=2))
    server.reload({"export": [server.make_export(read=["*", "alcie"])]})

    wait_for_problem(server, "'alcie' can never match")
    wait_for_problem(server, "expires at")
    response, result = get_page(server, "/healthz"), run_check(server)

    assert (response.status, result.returncode) == (200, 0)
    assert [line.partition(":")[0] for line in response.data.decode().splitlines()] == [
        "ok",
        "warning",
        "warning",
    ]
    assert result.stderr.count("gftpd: warning: ") == 2
    assert get_metric(server, "gftpd_warnings") == 2
    assert get_metric(server, "gftpd_health_findings", check="grant", severity="warning") == 1


def test_expired_crl_and_unreachable_issuer_fail_health_and_check_until_fixed(server, pki, issuer):
    ca_dir, metadata = server.settings["security"]["ca_dir"], issuer.documents.pop(DISCOVERY_PATH)
    server.reload()
    wait_for_problem(server, f"cannot fetch the keys of {issuer.url}")
    issuer_status = get_page(server, "/healthz").status
    write_crl(pki, ca_dir, lifetime=timedelta(hours=-1))

    wait_for_problem(server, "has expired")
    crl_status, result = get_page(server, "/healthz").status, run_check(server)
    gauges = [get_metric(server, name) for name in ("gftpd_serving", "gftpd_usable_cas")]
    issuer.documents[DISCOVERY_PATH] = metadata
    write_crl(pki, ca_dir)
    server.reload()
    wait_until_healthy(server)

    assert (issuer_status, crl_status, result.returncode, gauges) == (200, 503, 1, [0, 0])
    assert "has expired" in result.stderr
    assert "cannot fetch the keys" in result.stderr


def test_ports_of_another_program_are_reported(server, pki, tmp_path):
    data_port = server.settings["gridftp"]["data_ports"]
    other = Endpoint(tmp_path, pki, {"gridftp": server.settings["gridftp"]})

    with socket.create_server(("127.0.0.1", data_port)), RawFtpClient.login(server, pki) as ftp:
        ftp.expect("PASV", 425)
        problems, result = get_status(server)["problems"], run_check(other)
    with RawFtpClient.login(server, pki) as ftp:
        ftp.expect("PASV", 227)

    assert [problem.partition(":")[0] for problem in problems] == ["gridftp.data_ports"]
    assert get_status(server)["problems"] == []
    assert result.returncode == 1
    assert f"gridftp.listen: cannot listen on 127.0.0.1:{server.port}" in result.stderr
    assert "gridftp.data_ports: no port" in result.stderr


def test_rejected_credentials_are_counted_but_absent_ones_are_not(server, pki):
    pki.issue_certificate("unmapped")
    proxy = server.directory / "unmapped.pem"
    proxy.write_bytes(pki.cert("unmapped").read_bytes() + pki.key("unmapped").read_bytes())
    clients = Dav(server, None), Dav(server), Dav(server, token="invalid"), Dav(server, proxy=proxy)

    statuses = [client("PROPFIND", Depth=0).status for client in clients]
    with RawFtpClient(server.port) as ftp:
        ftp.expect("USER alice", 331)
        ftp.expect("PASS secret", 530)
    wait_until(lambda: "not mapped" in str(get_status(server)["login_failures"]), "the last HTTPS report")

    assert statuses == [401, 207, 401, 401]
    assert get_metric(server, "gftpd_login_failures_total", protocol="https") == 2
    assert get_metric(server, "gftpd_login_failures_total", protocol="gridftp") == 1


def test_invalid_crl_becomes_a_problem_when_it_rejects_an_https_client(server, tmp_path):
    ca, ca_dir = CertificateAuthority.create_self_signed("/CN=Other"), server.settings["security"]["ca_dir"]
    ca.install_in_directory(tmp_path / "other")
    next((tmp_path / "other").glob("*.0")).with_suffix(".r0").write_text("<html>404</html>")
    installed_paths = [shutil.copy(path, ca_dir) for path in (tmp_path / "other").iterdir()]
    (tmp_path / "user.pem").write_bytes(ca.issue_credential("/CN=Other/CN=user").to_pem())

    try:
        status = Dav(server, proxy=tmp_path / "user.pem")("PROPFIND", Depth=0).status
        problems = wait_until(lambda: get_status(server)["problems"], "a problem")
    finally:
        for path in installed_paths:
            os.unlink(path)

    assert status == 401
    assert problems == ["security.ca_dir: the revocation list of /CN=Other cannot be read"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root to mount")
def test_root_that_becomes_read_only_degrades_health_and_fails_check(pki, tmp_path):
    script = 'mount -t tmpfs tmpfs "$0" && exec "$@"'
    launcher = ["unshare", "--mount", "sh", "-c", script, tmp_path / "root"]
    with Endpoint(tmp_path, pki, {"nodes": {"local": 1}, "admin": {}}, launcher=launcher) as server:
        enter_namespace = ["nsenter", "--mount", f"--target={server.pid}"]
        before = get_status(server)["health"]

        subprocess.run([*enter_namespace, "mount", "-o", "remount,ro", server.root], check=True)
        wait_for_problem(server, "export /: its root is not writable: Permission denied (read-only storage)")
        response = get_page(server, "/healthz")
        result = run_program(*enter_namespace, GFTPD, "check", "--config", server.config_file, check=False)

    assert (before, response.status, response.data.split()[0]) == ("ok", 200, b"degraded")
    assert result.returncode == 1
    assert "its root is not writable" in result.stderr
