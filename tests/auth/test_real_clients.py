"""Logins with the grid-mapfiles and the certificates that sites really have, against a running server."""

import getpass
import shutil
from datetime import timedelta

import pytest
from cryptography import x509

from tests.support import admin, ftp_client
from tests.support.certificates import write_crl, write_lsc_file
from tests.support.curl import build_curl_command
from tests.support.endpoint import GFTPD, Endpoint
from tests.support.ftp_client import RawFtpClient
from tests.support.globus import Globus, run_globus_url_copy
from tests.support.processes import run_program, wait_until

ACCOUNT = getpass.getuser()
MALFORMED_LINES = [
    '"/CN=carol"',
    '"/CN=carol "C" Jones" carol',
    '"/CN=carol" carol guest',
    '"/CN=carol carol',
]


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory, pki):
    endpoint = Endpoint(tmp_path_factory.mktemp("logins"), pki)
    write_lsc_file(pki, endpoint.directory / "voms")
    ca_dir = shutil.copytree(pki.ca_dir, endpoint.directory / "certificates")
    (endpoint.root / "file").write_text("content")
    endpoint.update_config(
        {
            "https": {},
            "admin": {},
            "nodes": {"local": 1},
            "security": {"ca_dir": ca_dir, "voms_dir": endpoint.directory / "voms"},
            "export": [endpoint.make_export(), endpoint.make_export(path="/vo", read=["/lsst"], write=[])],
        }
    )
    with endpoint:
        yield endpoint


@pytest.fixture
def server(shared_server, pki):
    pki.write_gridmap(shared_server.settings["security"]["gridmap"])
    shared_server.reset_log()
    yield shared_server
    assert not shared_server.get_log_records("bug")


@pytest.fixture(scope="module")
def reference_server(tmp_path_factory, pki):
    with Globus(tmp_path_factory.mktemp("globus"), pki) as globus:
        yield globus


def write_gridmap(server, text):
    (server.directory / "grid-mapfile").write_text(text)


def try_login(server, pki, credential, account=":globus-mapping:"):
    """Return the last reply of a GSI login."""
    with RawFtpClient(server.port) as ftp:
        reply = ftp.authenticate_gsi(credential, pki.ca_dir)
        if reply.code == 235:
            reply = ftp.command(f"USER {account}")
        return ftp.command("PASS dummy") if reply.code == 331 else reply


def download_with_guc(server, pki, proxy, destination, name="file"):
    return run_globus_url_copy(
        server.url(name), f"file://{destination}", env=pki.env(X509_USER_PROXY=proxy), check=False
    )


def download_with_curl(server, pki, proxy, name="file", **variables):
    """Return the response body, followed by the status code."""
    command = build_curl_command("-sS", "--capath", pki.ca_dir, "--cert", proxy, "-w", " %{http_code}")
    return run_program(*command, server.https_url(name), env=pki.env(**variables), check=False).stdout


@pytest.mark.parametrize(
    ("template", "requested_account", "is_accepted"),
    [
        ('"{subject}" other\n"{subject}" {account}', ACCOUNT, False),
        ('"{subject}" {account}\n"{subject}" other', ":globus-mapping:", True),
        ('"{subject}"\n"{subject}" {account}', ":globus-mapping:", False),
        ('"{subject}" other {account}', ACCOUNT, True),
        ('"{subject} other\n"{subject}" {account}', ":globus-mapping:", True),
        *((f'{line}\n"{{subject}}" {{account}}', ":globus-mapping:", True) for line in MALFORMED_LINES),
    ],
)
def test_gridmap_is_interpreted_as_on_globus(
    server, reference_server, pki, template, requested_account, is_accepted
):
    text = template.format(subject=pki.subject("alice"), account=ACCOUNT) + "\n"
    write_gridmap(server, text)
    write_gridmap(reference_server, text)

    reply = try_login(server, pki, pki.proxy(), requested_account)
    globus_reply = try_login(reference_server, pki, pki.proxy(), requested_account)

    assert reply.code == globus_reply.code == (230 if is_accepted else 530)


def test_malformed_gridmap_lines_are_named_in_log_check_and_healthz(server, pki):
    write_gridmap(server, "\n".join([f'"{pki.subject("alice")}" alice', *MALFORMED_LINES]))

    result = run_program(GFTPD, "check", "--config", server.config_file, check=False)
    https_output = download_with_curl(server, pki, pki.proxy())
    admin.wait_for_problem(server, "line 5 ")
    health = admin.get_page(server, "/healthz").data.decode()
    wait_until(lambda: "line 5 " in server.read_log(), "the log to name the last line")

    assert result.returncode == 1
    assert https_output == "content 200"
    assert "carol" not in health
    for output in (result.stderr, health, server.read_log()):
        assert [number for number in range(1, 6) if f"gridmap: line {number} " in output] == [2, 3, 4, 5]


def test_healthz_reports_missing_gridmap_and_expired_crl_until_they_are_fixed(server, pki):
    security = server.settings["security"]
    try_login(server, pki, pki.proxy())

    security["gridmap"].unlink()
    write_crl(pki, security["ca_dir"], lifetime=timedelta(hours=-1))
    try:
        admin.wait_for_problem(server, "cannot read its grid-mapfile")
        admin.wait_for_problem(server, f"the revocation list of {pki.subject('ca')} has expired")
    finally:
        pki.write_gridmap(security["gridmap"])
        write_crl(pki, security["ca_dir"])

    wait_until(lambda: admin.get_status(server)["health"] == "ok", "the endpoint to be healthy again")


def test_expired_voms_attributes_allow_login_without_groups(server, pki, tmp_path):
    proxy = pki.make_voms_proxy("alice", tmp_path / "proxy", ["/lsst"], "-pastac", "5:00", "-vomslife", 1)

    account_result = download_with_guc(server, pki, proxy, tmp_path / "copy")
    group_result = download_with_guc(server, pki, proxy, tmp_path / "denied", "vo/file")
    account_output = download_with_curl(server, pki, proxy)
    group_output = download_with_curl(server, pki, proxy, name="vo/file")

    assert account_result.returncode == 0, account_result.stderr
    assert (tmp_path / "copy").read_text() == "content"
    assert "no read grant" in group_result.stderr
    assert account_output == "content 200"
    assert group_output.endswith(" 403")


def test_unmapped_user_is_told_that_voms_attributes_expired(server, pki, tmp_path):
    proxy = pki.make_voms_proxy("mallory", tmp_path / "proxy", ["/lsst"], "-pastac", "5:00", "-vomslife", 1)

    reply = try_login(server, pki, proxy)

    assert reply.code == 530
    assert "VOMS attributes of lsst are ignored: they expired" in reply.text


@pytest.mark.parametrize("has_voms_attributes", [False, True])
def test_t61string_subject_works_with_every_client(server, pki, tmp_path, has_voms_attributes):
    config = tmp_path / "openssl.cnf"
    config.write_text("[req]\nstring_mask = nombstr\ndistinguished_name = names\n[names]\n")
    command = ["openssl", "req", "-x509", "-config", config, "-utf8", "-subj", pki.subject("José"), "-noenc"]
    command += ["-CA", pki.ca_cert, "-CAkey", pki.ca_key, "-addext", "keyUsage=digitalSignature"]
    run_program(*command, "-newkey", "rsa:2048", "-keyout", pki.key("t61"), "-out", pki.cert("t61"))
    assert (
        b"\x14\x04Jos\xe9"
        in x509.load_pem_x509_certificate(pki.cert("t61").read_bytes()).tbs_certificate_bytes
    )
    proxy = tmp_path / "proxy"
    if has_voms_attributes:
        name = "vo/file"
        pki.make_voms_proxy("t61", proxy, ["/lsst"])
    else:
        name = "file"
        pki.make_proxy("t61", proxy)
        write_gridmap(server, '"{}" alice\n'.format(pki.subject(r"Jos\xE9")))

    guc_result = download_with_guc(server, pki, proxy, tmp_path / "guc", name)
    curl_output = download_with_curl(server, pki, proxy, name=name)
    run_program(GFTPD, "copy", server.url(name), tmp_path / "gftpd", env=pki.env(X509_USER_PROXY=proxy))

    assert guc_result.returncode == 0, guc_result.stderr
    assert (tmp_path / "guc").read_text() == (tmp_path / "gftpd").read_text() == "content"
    assert curl_output == "content 200"


def test_1024_bit_proxy_is_rejected_with_its_key_size(server, pki, tmp_path):
    proxy = pki.make_proxy("alice", tmp_path / "proxy", "-bits", 1024)
    config = tmp_path / "openssl.cnf"  # Lets the clients themselves use the key, as on older systems.
    config.write_text(
        "openssl_conf = init\n[init]\nssl_conf = ssl\n[ssl]\nsystem_default = tls\n"
        "[tls]\nCipherString = DEFAULT@SECLEVEL=1\n"
    )
    env = pki.env(X509_USER_PROXY=proxy, OPENSSL_CONF=config)

    guc_result = run_globus_url_copy(server.url("file"), f"file://{tmp_path}/copy", env=env, check=False)
    curl_output = download_with_curl(server, pki, proxy, OPENSSL_CONF=config)
    client_result = run_program(GFTPD, "ls", server.url(), env=pki.env(X509_USER_PROXY=proxy), check=False)

    assert "has a 1024-bit key" in guc_result.stderr
    assert "has a 1024-bit key" in curl_output
    assert curl_output.endswith(" 401")
    assert "1024-bit key" in client_result.stderr


def test_delegation_key_is_reused_for_one_subject_only(server, pki, monkeypatch):
    public_keys, sign_proxy_request = [], ftp_client.sign_proxy_request

    def record_and_sign(request, credential):
        public_keys.append(x509.load_der_x509_csr(request).public_key())
        return sign_proxy_request(request, credential)

    monkeypatch.setattr(ftp_client, "sign_proxy_request", record_and_sign)

    for user in ("alice", "bob", "alice"):
        RawFtpClient.login(server, pki, user, delegate=True).close()

    assert public_keys[0] != public_keys[1]
    assert public_keys[0] == public_keys[2]
