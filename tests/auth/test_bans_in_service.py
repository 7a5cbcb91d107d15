"""A ban ends sessions, transfers and macaroons on a remote node. The tests share one revalidation."""

from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest

from tests.auth.test_revalidation import ActiveClient, log_in, start_put
from tests.support.admin import wait_for_problem
from tests.support.certificates import write_lsc_file
from tests.support.endpoint import GFTPD, Endpoint
from tests.support.processes import is_port_open, run_program, wait_until
from tests.support.remote_node import RemoteNode, make_node_listener_settings
from tests.support.token_issuer import LocalIssuer
from tests.webdav.client import Dav

CERTIFICATE_BANS = ["subject", "account", "fqan"]
TOKEN_BANS = ["token-subject", "token-group", "token-account"]


class ActiveTokenClient:
    def __init__(self, server, name, token, exit_stack):
        self.https = Dav(server, token=token)
        self.macaroon = self.https.request_macaroon("", "LIST")
        self.put_socket = exit_stack.enter_context(start_put(self.https, f"/{name}.https?authz={token}"))


@pytest.fixture(scope="module")
def site(tmp_path_factory, pki):
    """Clients of each kind, and two others, that were active when all but the others were banned."""
    directory = tmp_path_factory.mktemp("bans")
    ban_file, gridmap = directory / "bans", directory / "map"
    ban_file.write_text("# nobody\n")
    write_lsc_file(pki, directory / "vomsdir")
    pki.issue_certificate("bystander")
    pki.make_proxy("bystander", directory / "bystander.pem")
    credentials = {
        "subject": pki.proxy("alice"),
        "account": pki.proxy("bob"),
        "fqan": pki.make_voms_proxy("bystander", directory / "voms.pem", ["/lsst/Role=pilot"]),
        "other": directory / "bystander.pem",
    }
    with ExitStack() as stack:
        issuer = stack.enter_context(LocalIssuer(pki))
        lines = [f'"{pki.subject(name)}" {name}\n' for name in ("alice", "bob", "bystander")]
        gridmap.write_text("".join(lines) + f"{issuer.url}#token-account bob\n")
        settings = make_node_listener_settings(pki) | {
            "https": {"issuer": [{"url": issuer.url, "audiences": ["se.example.org"], "groups": ["/cms"]}]},
            "admin": {},
            "security": {"ban_file": ban_file, "gridmap": gridmap, "voms_dir": directory / "vomsdir"},
        }
        server = Endpoint(directory / "endpoint", pki, settings)
        server.update_config(
            {"export": [server.make_export(read=["*", issuer.url], write=["*", issuer.url])]}
        )
        stack.enter_context(server)
        stack.enter_context(RemoteNode(directory / "node", server, {"security": {"ban_file": None}}))
        wait_until(lambda: is_port_open(server.https_port), "the node's HTTPS port")
        clients = {name: ActiveClient(server, name, path, stack) for name, path in credentials.items()}
        for name in (*TOKEN_BANS, "token-other"):
            claims = {
                "sub": name,
                "scope": "storage.read:/ storage.modify:/",
                "wlcg.groups": [f"/cms/{name}"],
            }
            clients[name] = ActiveTokenClient(server, name, issuer.issue_token(claims), stack)
        upload_count = len(clients) + len(credentials)
        wait_until(lambda: len(list(server.root.glob(".gftpd-*"))) == upload_count, "all uploads to start")

        bans = [
            pki.subject("alice"),
            "bob",
            "/lsst/Role=pilot",
            f"{issuer.url}#token-subject",
            "/cms/token-group",
        ]
        ban_file.write_text("\r\n".join(bans))
        yield SimpleNamespace(server=server, clients=clients, credentials=credentials, ban_file=ban_file)


def wait_for_401(client):
    return wait_until(lambda: (response := client("PROPFIND", Depth=0)).status == 401 and [response], "401")[
        0
    ]


@pytest.mark.parametrize("name", CERTIFICATE_BANS)
def test_ban_closes_gridftp_sessions_and_rejects_login(site, name):
    client = site.clients[name]

    idle_reply, upload_reply = client.idle_ftp.read_reply(), client.uploading_ftp.read_final_reply()

    assert idle_reply.code == 421 and "is banned" in idle_reply.text
    assert upload_reply.code >= 400
    assert not (site.server.root / f"{name}.ftp").exists()
    with pytest.raises(AssertionError, match="is banned"):
        log_in(site.server, site.credentials[name])


@pytest.mark.parametrize("name", CERTIFICATE_BANS + TOKEN_BANS)
def test_ban_ends_https_upload_connection_and_macaroon(site, name):
    client, response_bytes = site.clients[name], b""

    with suppress(ConnectionError):
        response_bytes = client.put_socket.recv(1000)
    responses = wait_for_401(client.https), wait_for_401(Dav(site.server, token=client.macaroon))

    assert response_bytes == b""
    assert all(b"is banned" in response.body for response in responses)
    assert not (site.server.root / f"{name}.https").exists()


@pytest.mark.parametrize("name", ["subject", "token-subject"])
def test_delete_by_banned_identity_is_audited_with_its_subject(site, pki, name):
    client = site.clients[name]
    wait_for_401(client.https)

    client.https("DELETE", name)
    Dav(site.server, token=client.macaroon)("DELETE", name)

    records = site.server.wait_for_records(2, "audit", path=f"/{name}", result="refused")
    expected_suffix = pki.subject("alice") if name == "subject" else f"#{name}"
    assert all(record["subject"].endswith(expected_suffix) for record in records)
    assert all("is banned" in record["error"] for record in records) and records[1]["token_id"]


@pytest.mark.parametrize("name", ["other", "token-other"])
def test_upload_of_other_identity_completes(site, name):
    put_socket = site.clients[name].put_socket

    put_socket.sendall(b"cd")

    assert put_socket.recv(1000).startswith(b"HTTP/1.1 201")


def test_malformed_file_keeps_bans_and_is_reported(site):
    server = site.server

    site.ban_file.write_text("bystander\ntwo names\n")
    wait_for_problem(server, "security.ban_file: line 2")
    check = run_program(GFTPD, "check", "--config", server.config_file, check=False)

    assert check.returncode != 0 and "security.ban_file: line 2" in check.stderr
    assert "previous bans stay in force" in server.wait_for_record("ban_file", result="refused")["error"]
    assert Dav(server, "alice")("PROPFIND", Depth=0).status == 401
    assert Dav(server, proxy=site.credentials["other"])("PROPFIND", Depth=0).status == 207
