"""Under `run_as = "$USER"`, VO members act as the accounts of their FQANs, groups and token subjects."""

from tests.auth.test_revalidation import log_in
from tests.privsep.unix_accounts import create_owned_path
from tests.support.certificates import write_lsc_file
from tests.support.pki import UNMAPPED_USER
from tests.support.processes import wait_until
from tests.support.stream_upload import store_file
from tests.support.token_issuer import LocalIssuer
from tests.webdav.client import Dav


def test_files_of_vo_members_belong_to_mapped_accounts(make_endpoint, accounts, pki, tmp_path):
    alice, bob = accounts.alice, accounts.bob
    production = pki.make_voms_proxy(UNMAPPED_USER, tmp_path / "p.pem", ["/lsst/Role=production", "/lsst"])
    member = pki.make_voms_proxy(UNMAPPED_USER, tmp_path / "m.pem", ["/lsst/Role=NULL/Capability=NULL"])
    with LocalIssuer(pki) as issuer:
        trusted = {"url": issuer.url, "audiences": ["se.example.org"], "groups": ["/lsst"]}
        server = make_endpoint("$USER", {"https": {"issuer": [trusted]}, "nodes": {"local": 1}})
        write_lsc_file(pki, server.directory / "vomsdir")
        ban_file = server.directory / "bans"
        ban_file.touch(0o600)
        security = {"voms_dir": server.directory / "vomsdir", "ban_file": ban_file}
        server.update_config({"security": security, "export": [server.make_export(write=["*"])]})
        server.settings["security"]["gridmap"].write_text(
            f'"/lsst/Role=production" {alice.pw_name}\n"/lsst/*" {bob.pw_name}\n'
            f'"{issuer.url}#robot" {alice.pw_name}\n'
        )
        server.root.chmod(0o777)
        create_owned_path(server.root / "private", alice, 0o600, b"data")
        server.start()
        clients = {
            "role": Dav(server, proxy=production),
            "macaroon": Dav(server, token=Dav(server, proxy=member).request_macaroon("", "UPLOAD")),
            "subject": Dav(server, token=issuer.issue_token({"sub": "robot", "scope": "storage.create:/"})),
            "group": Dav(server, token=issuer.issue_token({"scope": None, "wlcg.groups": ["/lsst"]})),
        }

        for name, client in clients.items():
            client("PUT", name, b"data")
        with log_in(server, member) as ftp:
            store_file(ftp, "/gridftp", b"data")
        read_statuses = [clients[name]("GET", "private").status for name in ("role", "group")]
        ban_file.write_text(alice.pw_name)

        owners = {name: (server.root / name).stat().st_uid for name in (*clients, "gridftp")}
        assert owners == dict.fromkeys(owners, bob.pw_uid) | dict.fromkeys(["role", "subject"], alice.pw_uid)
        assert read_statuses == [200, 403]
        wait_until(lambda: Dav(server, proxy=production)("GET", "private").status == 401, "the root-only ban")
