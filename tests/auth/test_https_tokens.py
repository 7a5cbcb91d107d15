"""Bearer tokens and third-party trust, against a running server."""

import os
import shutil

import jwt
import pytest
from cryptography.hazmat.primitives import serialization

from tests.support.certificates import write_crl
from tests.support.endpoint import Endpoint
from tests.support.files import write_random_file
from tests.support.processes import require_program, run_program
from tests.support.token_issuer import KEYS, LocalIssuer
from tests.webdav.client import Dav


@pytest.fixture(scope="module")
def issuer(pki):
    with LocalIssuer(pki) as token_issuer:
        token_issuer.publish_keys("ES256")
        yield token_issuer


def make_server(directory, pki, issuer, env=None):
    """Return an endpoint, not yet started, that trusts `issuer` and has its own copy of the CA directory."""
    server = Endpoint(directory, pki, env=env)
    issuer_settings = {"url": issuer.url, "audiences": ["se.example.org"], "groups": ["/lsst"]}
    grants = [issuer.url, "/lsst"]
    server.update_config(
        {
            "https": {"issuer": [issuer_settings]},
            "nodes": {"local": 1},
            "security": {"ca_dir": shutil.copytree(pki.ca_dir, directory / "certificates")},
            "export": [
                server.make_export(read=grants, write=grants),
                server.make_export(path="/vo", read=["/lsst"], write=["/lsst"]),
            ],
        }
    )
    write_random_file(server.root / "pub/file", 10)
    write_random_file(server.root / "private", 10)
    return server


@pytest.fixture(scope="module")
def server(tmp_path_factory, pki, issuer):
    with make_server(tmp_path_factory.mktemp("tokens"), pki, issuer) as endpoint:
        yield endpoint
        assert not endpoint.get_log_records("bug")


def get_statuses(server, token, *requests):
    client = Dav(server, token=token)
    return [client(*request.split()).status for request in requests]


def test_scope_limits_the_grants_of_the_tokens_groups(server, issuer):
    token = issuer.issue_token({"scope": "read:/vo/pub", "wlcg.groups": ["/lsst"]})

    statuses = get_statuses(server, token, "GET vo/pub/file", "GET vo/private", "PUT vo/pub/new")

    assert statuses == [200, 403, 403]


@pytest.mark.parametrize("claims", [{"scope": "openid"}, {"scope": None, "wlcg.groups": ["/atlas"]}])
def test_valid_token_without_rights_gets_403(server, issuer, claims):
    requests = "GET private", "HEAD private", "PROPFIND pub", "PUT new", "MKCOL new", "DELETE private"

    statuses = get_statuses(server, issuer.issue_token(claims), *requests)

    assert statuses == [403] * len(requests)


@pytest.mark.parametrize("profile", ["scitokens1", "scitokens2", "atjwt", "wlcg"])
def test_token_from_scitokens_create_is_accepted(server, issuer, tmp_path, profile):
    pem, key = serialization.Encoding.PEM, KEYS["ES256"]
    (tmp_path / "key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    (tmp_path / "public").write_bytes(
        key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
    )
    command = [
        require_program("scitokens-create", "scitokens-cpp"),
        "--issuer",
        issuer.url,
        "--profile",
        profile,
    ]
    command += ["--cred", tmp_path / "public", "--key", tmp_path / "key", "--keyid", "ES256"]
    token = run_program(*command, "--claim", "scope=read:/pub").stdout.strip()

    statuses = get_statuses(server, token, "GET pub/file", "GET private")

    assert statuses == [200, 403]


def test_token_without_key_id_is_verified_with_the_only_key(server, issuer):
    key = jwt.PyJWK(jwt.get_algorithm_by_name("ES256").to_jwk(KEYS["ES256"], as_dict=True))
    token = jwt.encode({"iss": issuer.url, "exp": issuer.now + 600, "scope": "read"}, key, "ES256")

    statuses = get_statuses(server, token, "GET private", "PUT new")

    assert statuses == [200, 403]


def test_access_token_parameter_is_accepted_and_not_logged(server, issuer):
    token, client = issuer.issue_token({"scope": "storage.read:/pub"}), Dav(server, None)
    server.reset_log()

    statuses = [client("GET", f"{name}?access_token={token}").status for name in ("pub/file", "private")]
    server.wait_for_record("transfer", path="/pub/file")
    server.wait_for_record("request", path="/private")

    assert statuses == [200, 403]
    assert token.rpartition(".")[2] not in server.read_log()


@pytest.mark.parametrize("is_public_ca", [False, True])
def test_third_party_peer_needs_a_signing_policy_only_if_its_grid_ca_has_one(
    https_endpoint, pki, issuer, tmp_path, is_public_ca
):
    write_random_file(https_endpoint.root / "file", 10)
    system_cas = pki.ca_cert if is_public_ca else os.devnull
    with make_server(tmp_path, pki, issuer, {"SSL_CERT_FILE": system_cas}) as destination:
        client = Dav(destination, token=issuer.issue_token({"scope": "storage.modify:/"}))
        policy_file = next(tmp_path.glob("certificates/*.signing_policy"))

        def pull_file():
            # A new macaroon for each copy prevents the reuse of a connection.
            source_token = Dav(https_endpoint).request_macaroon("file", "DOWNLOAD")
            headers = {"TransferHeaderAuthorization": f"Bearer {source_token}"}
            return client("COPY", "copy", Source=https_endpoint.https_url("file"), **headers).body.decode()

        policy_file.write_text(policy_file.read_text().replace("example/*", "grid/*"))
        outside_policy_result = pull_file()
        policy_file.unlink()
        no_policy_result = pull_file()
        write_crl(pki, policy_file.parent, ["localhost"])
        revoked_result = pull_file()

    assert ("success" if is_public_ca else "outside the signing policy") in outside_policy_result
    assert "success" in no_policy_result
    assert "is revoked" in revoked_result
    assert (destination.root / "copy").read_bytes() == (https_endpoint.root / "file").read_bytes()
