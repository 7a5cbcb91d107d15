"""Certificates, VOMS attributes, JWTs and macaroons, against the exports' grants."""

import json

import pytest

from tests.support.endpoint import Endpoint
from tests.support.files import write_random_file
from tests.support.globus import build_guc_command
from tests.support.processes import run_program, wait_until
from tests.support.token_issuer import LocalIssuer
from tests.webdav.client import Dav


@pytest.fixture(scope="module")
def issuer(pki):
    with LocalIssuer(pki) as server:
        yield server


@pytest.fixture(scope="module")
def identity_endpoint(tmp_path_factory, pki, issuer):
    server = Endpoint(tmp_path_factory.mktemp("identities"), pki)
    lsc = server.directory / "voms/lsst/voms.example.org.lsc"
    lsc.parent.mkdir(parents=True)
    lsc.write_text(f"{pki.subject('localhost')}\n{pki.subject('ca')}\n")
    grants = {
        "data": (["*", issuer.url], ["alice", issuer.url]),
        "vo": (["/lsst"], ["/lsst/prod/Role=writer"]),
        "public": (["anonymous"], []),
    }
    exports = []
    for name, (read, write) in grants.items():
        write_random_file(server.root / name / "f", 10)
        exports.append(
            server.make_export(path=f"/{name}", read=read, write=write, options={"root": server.root / name})
        )
    for name in ("foo/bar/f", "foo/bargain"):
        write_random_file(server.root / "data" / name, 10)
    trusted = {"url": issuer.url, "audiences": ["se.example.org"], "groups": ["/lsst"]}
    server.update_config(
        {"https": {"issuer": [trusted]}, "security": {"voms_dir": lsc.parents[1]}, "export": exports}
    )
    with server:
        yield server
        assert not server.get_log_records("bug")


def get_statuses(dav, *requests):
    return [dav(*request.split()).status for request in requests]


def test_certificate_has_grants_of_its_account(identity_endpoint):
    requests = "GET public/f", "GET data/f", "PUT data/new", "GET vo/f"
    assert get_statuses(Dav(identity_endpoint), *requests) == [200, 200, 201, 403]
    assert get_statuses(Dav(identity_endpoint, "bob"), *requests) == [200, 200, 403, 403]
    for unmapped_user in ("mallory", None):
        assert get_statuses(Dav(identity_endpoint, unmapped_user), *requests) == [200, 401, 401, 401]
    assert b"not mapped" in Dav(identity_endpoint, "mallory")("GET", "data/f").body


@pytest.mark.parametrize(
    ("fqan", "signer", "expected"),
    [
        ("/lsst/prod/Role=writer", "localhost", [200, 201, 403]),
        ("/lsst/prod", "localhost", [200, 403, 403]),
        ("/lsst/prod/Role=writer", "mallory", [401, 401, 401]),
    ],
)
def test_only_valid_voms_attributes_apply_to_https_and_gridftp(
    identity_endpoint, pki, tmp_path, fqan, signer, expected
):
    proxy = pki.make_voms_proxy(
        "mallory", tmp_path / "proxy", [fqan, "/lsst/Role=NULL/Capability=NULL"], signer=signer
    )
    assert (
        get_statuses(Dav(identity_endpoint, proxy=proxy), "GET vo/f", "PUT vo/new", "GET data/f") == expected
    )
    upload = build_guc_command(
        f"file://{identity_endpoint.root}/vo/f", identity_endpoint.url("vo/by-gridftp")
    )
    result = run_program(*upload, env=pki.env(X509_USER_PROXY=proxy), check=False)
    assert (result.returncode == 0) == (expected[1] == 201), result.stderr


def test_scope_matches_whole_components_and_its_activities_only(identity_endpoint, issuer):
    dav = Dav(identity_endpoint, token=issuer.issue_token({"scope": "storage.read:/data/foo/bar"}))
    requests = "GET data/foo/bar/f", "GET data/foo/bargain", "GET data/foo/bar/%2e%2e/bargain", "GET data/foo"

    results = get_statuses(dav, *requests, "PUT data/foo/bar/g", "DELETE data/foo/bar/f")

    assert results == [200, *[403] * 5]


def test_create_scope_cannot_overwrite_or_delete(identity_endpoint, issuer):
    dav = Dav(identity_endpoint, token=issuer.issue_token({"scope": "storage.create:/data/made/deep"}))
    a, b = "data/made/deep/a", "data/made/deep/b"
    put_statuses = [dav("PUT", name, name.encode()).status for name in (a, b, a)]
    assert put_statuses == [201, 201, 403]
    statuses = get_statuses(dav, f"DELETE {a}", f"GET {a}", f"HEAD {a}")
    assert statuses == [403, 403, 200]
    move_statuses = [dav("MOVE", a, Destination=f"/{name}").status for name in (b, "data/out", f"{b}2")]
    assert move_statuses == [403, 403, 201]
    copy_response = dav("COPY", b, Source=identity_endpoint.https_url("public/f"))
    assert copy_response.status == 403
    assert (identity_endpoint.root / b).read_text() == b


def test_move_into_readable_scope_requires_read_access_to_source(identity_endpoint, issuer):
    dav = Dav(
        identity_endpoint,
        token=issuer.issue_token({"scope": "storage.create:/data storage.read:/data/open/bargain"}),
    )

    response = dav("MOVE", "data/foo", Destination="/data/open")

    assert response.status == 403
    assert b"does not allow download" in response.body


def test_token_is_limited_by_export_grants(identity_endpoint, issuer):
    scoped_client = Dav(
        identity_endpoint, token=issuer.issue_token({"scope": "storage.modify:/ storage.read:/"})
    )
    assert get_statuses(scoped_client, "PUT data/t", "GET vo/f", "PUT public/t") == [201, 403, 403]
    member = Dav(identity_endpoint, token=issuer.issue_token({"scope": "openid", "wlcg.groups": ["/lsst"]}))
    assert get_statuses(member, "GET vo/f", "PUT vo/t", "GET data/f") == [200, 403, 403]


@pytest.mark.parametrize(
    "token_options",
    [
        {"changes": {"iss": "https://localhost/other"}},
        {"changes": {"aud": "another.example.org"}},
        {"changes": {"exp": 1}},
        {"algorithm": "RS256", "kid": "ES256"},
        {"key": "k" * 32, "algorithm": "HS256", "kid": "RS256"},
    ],
)
def test_invalid_token_returns_401_despite_certificate_and_is_not_logged(
    identity_endpoint, issuer, token_options
):
    token, record_count = (
        issuer.issue_token(**token_options),
        len(identity_endpoint.get_log_records("request", path="/data/foo/bargain")),
    )
    header_response = Dav(identity_endpoint)("GET", "data/foo/bargain", Authorization=f"Bearer {token}")
    query_response = Dav(identity_endpoint)("GET", f"data/foo/bargain?authz={token}")
    assert (header_response.status, query_response.status) == (401, 401)
    identity_endpoint.wait_for_records(record_count + 2, "request", path="/data/foo/bargain")
    assert token.rpartition(".")[2] not in identity_endpoint.read_log()


def test_reload_adds_issuer_and_its_removal_revokes_macaroons(start_endpoint, issuer):
    server = start_endpoint({"https": {}, "nodes": {"local": 1}})
    dav = Dav(server, token=issuer.issue_token())
    response = dav("HEAD")
    assert response.status == 401
    server.reload(
        {"https": {"issuer": [{"url": issuer.url, "audiences": ["se.example.org"], "user": "bob"}]}}
    )
    wait_until(lambda: dav("HEAD").status == 200, "the token to be accepted")
    macaroon = dav.request_macaroon("", "LIST")
    assert Dav(server, token=macaroon)("HEAD").status == 200
    server.reload({"https": {"issuer": []}})
    wait_until(lambda: Dav(server, token=macaroon)("HEAD").status == 401, "the macaroon to be rejected")


def test_unmapping_revokes_macaroon(start_endpoint, pki, tmp_path):
    gridmap = pki.write_gridmap(tmp_path / "gridmap")
    server = start_endpoint({"https": {}, "nodes": {"local": 1}, "security": {"gridmap": gridmap}})
    macaroon = Dav(server).request_macaroon("", "LIST")
    assert Dav(server, token=macaroon)("HEAD").status == 200
    pki.write_gridmap(gridmap, "another")
    wait_until(lambda: Dav(server, token=macaroon)("HEAD").status == 401, "the macaroon to be rejected")


def test_macaroon_expires_with_voms_attributes(identity_endpoint, pki, tmp_path):
    dav = Dav(
        identity_endpoint, proxy=pki.make_voms_proxy("mallory", tmp_path / "proxy", ["/lsst"], "-vomslife", 1)
    )
    response = dav("POST", "vo", '{"validity": "PT9H"}', Content_Type="application/macaroon-request")
    assert 0 < json.loads(response.body)["expires_in"] <= 3600


def test_macaroon_restricts_requester_and_works_on_every_node(identity_endpoint):
    token = Dav(identity_endpoint).request_macaroon("data/m", "UPLOAD,DOWNLOAD")
    dav = Dav(identity_endpoint, token=token)
    assert get_statuses(dav, "PUT data/m", "PUT data/m", "GET data/f", "DELETE data/m") == [
        201,
        403,
        403,
        403,
    ]
    assert {Dav(identity_endpoint, None)("GET", f"data/m?authz={token}").status for _ in range(16)} == {200}
    assert (
        Dav(identity_endpoint, token=dav.request_macaroon("data", "DOWNLOAD,DELETE"))(
            "DELETE", "data/m"
        ).status
        == 403
    )
    assert (
        Dav(identity_endpoint, token=Dav(identity_endpoint, "bob").request_macaroon("data/m2", "UPLOAD"))(
            "PUT", "data/m2"
        ).status
        == 403
    )
    assert Dav(identity_endpoint, token=token[:-2])("GET", "data/m").status == 401
    assert (
        Dav(identity_endpoint, None)("POST", "public/f", Content_Type="application/macaroon-request").status
        == 401
    )
