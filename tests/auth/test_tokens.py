"""JWT verification and key discovery, against a token issuer on loopback."""

import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from msgspec.structs import replace

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.tokens import issuer_keys
from gftpd.auth.tokens.scopes import Activity
from gftpd.auth.tokens.verifier import TokenVerifier
from gftpd.config.https import Issuer
from tests.auth.helpers import get_allowed_activities
from tests.support.certificates import write_crl
from tests.support.processes import wait_until
from tests.support.token_issuer import DISCOVERY_PATH, KEYS, LocalIssuer

NOW = 4_000_000_000
READ_ACTIVITIES = {"stat", "list", "download"}


@pytest.fixture
def issuer(pki):
    with LocalIssuer(pki, now=NOW) as server:
        yield server


def make_verifier(issuer, ca_dir, **changes):
    settings = Issuer(issuer.url, ("se.example.org",), base_path="/base", user="svc", groups=("/lsst",))
    return TokenVerifier([replace(settings, **changes)], str(ca_dir), lambda: issuer.now)


@pytest.fixture
def verifier(issuer, pki):
    return make_verifier(issuer, pki.ca_dir)


def test_both_algorithms_verify_with_one_key_fetch(issuer, verifier):
    tokens = [issuer.issue_token({"aud": ["x", "https://wlcg.cern.ch/jwt/v1/any"]}, name) for name in KEYS]

    results = [verifier.verify(token) for token in tokens]

    assert {(item.subject, item.user, item.issuer) for item in results} == {
        (f"{issuer.url}#u1", "svc", issuer.url)
    }
    assert issuer.requests == [DISCOVERY_PATH, "/vo/keys"]


def test_scopes_match_whole_components_below_base_path(issuer, verifier):
    scope = "openid storage.read:/foo/bar storage.create:/new/a%20b/ storage.modify:/m storage.stage:/tape"
    expected_activities = {
        "/base/foo/bar/f": READ_ACTIVITIES,
        "/base/foo/bargain": set(),
        "/foo/bar": set(),
        "/base/new/a b/f": {"stat", "upload", "mkdir", "rename"},
        "/base/new/a b": {"stat", "mkdir"},
        "/base/new": {"stat", "mkdir"},
        "/base/m": {"stat", "upload", "mkdir", "rename", "delete", "set_metadata"},
        "/base/tape": {"stat", "stage", "poll"},
    }

    authorization = verifier.verify(issuer.issue_token({"scope": scope, "wlcg.groups": ["/lsst"]}))

    assert authorization.groups == ()
    assert {
        path: get_allowed_activities(authorization, path) for path in expected_activities
    } == expected_activities


def test_scitoken_write_scope_does_not_allow_download(issuer, verifier):
    token = issuer.issue_token({"wlcg.ver": None, "ver": "scitoken:2.0", "aud": "ANY", "scope": "write:/w"})

    authorization = verifier.verify(token)

    assert authorization.allows_activity(Activity.DELETE, "/base/w/f")
    assert not authorization.allows_activity(Activity.DOWNLOAD, "/base/w/f")


@pytest.mark.parametrize(
    "claims",
    [
        {"wlcg.ver": None, "scope": "read:/", "aud": None, "sub": None, "jti": None},
        {"wlcg.ver": None, "ver": "scitokens:1.0", "scope": "read:/"},
        {"wlcg.ver": None, "ver": "scitokens:2.0", "scope": "read:/"},
        {"wlcg.ver": None, "scope": "storage.read:/"},
        {"wlcg.ver": None, "scope": "read"},
        {"scope": "storage.read", "jti": None},
    ],
)
def test_token_forms_of_scitokens_cpp_are_accepted_within_base_path(issuer, verifier, claims):
    authorization = verifier.verify(issuer.issue_token(claims))

    assert get_allowed_activities(authorization, "/base/f") == READ_ACTIVITIES
    assert get_allowed_activities(authorization, "/other") == set()


@pytest.mark.parametrize("scope", ["openid", "openid wlcg.groups:/lsst/prod"])
def test_token_without_storage_scopes_has_only_its_trusted_groups(issuer, verifier, scope):
    token = issuer.issue_token({"scope": scope, "wlcg.groups": ["/lsst/prod", "/lsstx", "/atlas"]})

    authorization = verifier.verify(token)

    assert (authorization.groups, authorization.user, authorization.issuer) == (("/lsst/prod",), "", "")
    assert authorization.allows_activity(Activity.UPLOAD, "/base/f")
    assert not authorization.allows_activity(Activity.UPLOAD, "/f")


@pytest.mark.parametrize("scope", ["compute.read", "condor:/READ"])
def test_capability_for_another_service_disables_groups(issuer, verifier, scope):
    authorization = verifier.verify(issuer.issue_token({"scope": scope, "wlcg.groups": ["/lsst"]}))

    assert authorization.scopes == ()


def test_invalid_tokens_are_rejected_without_quoting_them(issuer, verifier):
    for token, expected_message in [
        (issuer.issue_token({"aud": "se.example.org.evil"}), "audience"),
        (issuer.issue_token({"aud": "ANY"}), "audience"),
        (issuer.issue_token({"aud": None}), "audience"),
        (issuer.issue_token({"aud": None, "wlcg.ver": None, "ver": "scitoken:2.0"}), "audience"),
        (issuer.issue_token({"aud": "other.example.org", "wlcg.ver": None}), "audience"),
        (issuer.issue_token({"exp": NOW}), "expired"),
        (issuer.issue_token({"exp": None}), "exp"),
        (issuer.issue_token({"nbf": NOW + 61}), "not valid yet"),
        (issuer.issue_token({"wlcg.ver": "2.0"}), "wlcg.ver '2.0' is not supported"),
        (
            issuer.issue_token({"wlcg.ver": None, "ver": "scitoken:3.0"}),
            "ver 'scitoken:3.0' is not supported",
        ),
        (issuer.issue_token({"scope": "storage.read:data"}), "invalid storage.read scope"),
        (issuer.issue_token({"scope": "storage.read:/%2e%2e/etc"}), "invalid storage.read scope"),
        (issuer.issue_token(key=ec.generate_private_key(ec.SECP256R1())), "invalid signature"),
        (issuer.issue_token(algorithm="HS256", key=b"k" * 32, kid="RS256"), "algorithm"),
        (issuer.issue_token(algorithm="none", kid="RS256"), "algorithm"),
        (issuer.issue_token({"padding": "x" * 20000}), "longer than"),
        ("not.a.token", "not a JWT"),
        ("caf\udce9", "not a JWT"),
    ]:
        with pytest.raises(AuthenticationError, match=expected_message) as error_info:
            verifier.verify(token)

        assert token not in str(error_info.value)


@pytest.mark.parametrize("changes", [{"user": "other"}, {"groups": ()}, {"base_path": "/base/narrow"}])
def test_revalidation_fails_after_issuer_settings_are_narrowed(issuer, verifier, pki, changes):
    authorization = verifier.verify(issuer.issue_token({"scope": "read:/", "wlcg.groups": ["/lsst"]}))
    verifier.revalidate_authorization(authorization)

    with pytest.raises(AuthenticationError, match="no longer trusted"):
        make_verifier(issuer, pki.ca_dir, **changes).revalidate_authorization(authorization)


def test_unknown_issuer_is_not_contacted(issuer, verifier):
    with pytest.raises(AuthenticationError, match="not trusted"):
        verifier.verify(issuer.issue_token({"iss": f"{issuer.url}/other"}))

    assert issuer.requests == []


def test_unknown_key_id_triggers_at_most_one_fetch_per_minute(issuer, verifier):
    issuer.publish_keys("RS256")
    verifier.verify(issuer.issue_token(algorithm="RS256"))
    issuer.publish_keys("ES256")

    with pytest.raises(AuthenticationError, match="does not publish"):
        verifier.verify(issuer.issue_token())
    issuer.now += 60
    verifier.verify(issuer.issue_token())
    with pytest.raises(AuthenticationError, match="does not publish"):
        verifier.verify(issuer.issue_token(algorithm="RS256"))

    assert len(issuer.requests) == 4


def test_cached_keys_are_used_for_two_days_while_issuer_is_down(issuer, verifier):
    verifier.verify(issuer.issue_token())
    issuer.documents.clear()

    issuer.now += 7 * 3600
    verifier.verify(issuer.issue_token())
    wait_until(lambda: len(issuer.requests) > 2, "a refresh")
    issuer.now += 2 * 86400

    with pytest.raises(AuthenticationError, match=r"cannot fetch .* 404"):
        verifier.verify(issuer.issue_token())


def test_key_fetch_times_out(issuer, verifier, monkeypatch):
    monkeypatch.setattr(issuer_keys, "FETCH_TIMEOUT_SECONDS", 0.05)
    issuer.can_respond.clear()

    with pytest.raises(AuthenticationError, match="cannot fetch"):
        verifier.verify(issuer.issue_token())


def test_discovery_falls_back_to_rfc_8414_path(issuer, verifier):
    issuer.documents["/.well-known/openid-configuration/vo"] = issuer.documents.pop(DISCOVERY_PATH)

    authorization = verifier.verify(issuer.issue_token())

    assert authorization.issuer == issuer.url


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"jwks_uri": "http://127.0.0.1/keys"}, "no HTTPS jwks_uri"),
        ({"issuer": "https://other.example"}, "another issuer"),
    ],
)
def test_invalid_metadata_is_rejected(issuer, verifier, changes, expected_message):
    issuer.documents[DISCOVERY_PATH] |= changes

    with pytest.raises(AuthenticationError, match=expected_message):
        verifier.verify(issuer.issue_token())


@pytest.mark.parametrize("keys", [None, ["text"], [{"kty": "RSA", "kid": "ES256", "n": 1, "e": 1}]])
def test_malformed_key_set_is_reported_as_fetch_error(issuer, verifier, keys):
    issuer.documents["/vo/keys"] = {"keys": keys}

    with pytest.raises(AuthenticationError, match="cannot fetch"):
        verifier.verify(issuer.issue_token())


def test_issuer_certificate_from_unknown_ca_is_rejected(issuer, tmp_path):
    with pytest.raises(AuthenticationError, match="certificate verify failed"):
        make_verifier(issuer, tmp_path).verify(issuer.issue_token())


def test_revoked_issuer_certificate_is_rejected(issuer, pki, ca_dir):
    write_crl(pki, ca_dir, ["localhost"])

    with pytest.raises(AuthenticationError, match="CN=localhost is revoked"):
        make_verifier(issuer, ca_dir).verify(issuer.issue_token())
