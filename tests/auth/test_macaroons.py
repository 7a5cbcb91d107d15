"""Issuing and verifying macaroons."""

import itertools
import json
import re

import pytest

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.tokens.macaroons import MacaroonIssuer, is_macaroon
from gftpd.auth.tokens.scopes import ALL_ACTIVITIES, Activity, Authorization, Scope, restrict_scopes
from tests.auth.helpers import get_allowed_activities

SECRET = b"s" * 32
NOW = 1_800_000_000  # 2027-01-15T08:00:00Z
ALICE = Authorization("/CN=alice", NOW + 10**6, user="alice", groups=("/lsst",))


def make_issuer(now, secret=SECRET):
    return MacaroonIssuer(secret, lambda: now)


def request_macaroon(path="/x/y/f", authorization=ALICE, **request):
    return json.loads(
        make_issuer(NOW).issue_macaroon(authorization, path, json.dumps(request).encode() if request else b"")
    )


def request_authorization(*arguments, **request):
    return make_issuer(NOW).verify(request_macaroon(*arguments, **request)["macaroon"])


def test_another_issuer_with_the_same_secret_verifies_the_macaroon():
    token = request_macaroon("/caf\udce9", caveats=["activity:LIST,DOWNLOAD"])["macaroon"]

    authorization = make_issuer(NOW).verify(token)

    assert is_macaroon(token)
    assert re.fullmatch(r"[\w.-]+", token, re.ASCII)
    assert (authorization.subject, authorization.user, authorization.groups) == (
        "/CN=alice",
        "alice",
        ("/lsst",),
    )
    assert get_allowed_activities(authorization, "/caf\udce9") == {"stat", "list", "download"}


def test_upload_macaroon_covers_descendants_and_parent_creation():
    authorization = request_authorization(caveats=["activity:UPLOAD"])
    assert (
        get_allowed_activities(authorization, "/x/y/f")
        == get_allowed_activities(authorization, "/x/y/f/g")
        == {"stat", "upload", "mkdir"}
    )
    assert get_allowed_activities(authorization, "/x") == {"stat", "mkdir"}
    assert (
        get_allowed_activities(authorization, "/x/y/food")
        == get_allowed_activities(authorization, "/x/z")
        == set()
    )


def test_all_caveats_apply():
    authorization = request_authorization(
        "/x", caveats=["activity:LIST,DOWNLOAD", "activity:DOWNLOAD,DELETE", "path:/x/y"]
    )
    assert get_allowed_activities(authorization, "/x/y") == {"stat", "download"}
    assert get_allowed_activities(authorization, "/x/z") == set()


def test_macaroon_cannot_be_exchanged_for_a_wider_or_longer_one():
    original = request_authorization(caveats=["activity:DOWNLOAD"], validity="PT60S")

    exchanged = request_authorization("/", original, validity="PT180M")

    assert exchanged == original


def test_restricted_scopes_allow_only_what_both_inputs_allow():
    paths = ["/", "/a", "/ab", "/a/b", "/a/b/c", "/a/c"]
    activity_sets = [
        ALL_ACTIVITIES,
        frozenset({Activity.STAT, Activity.DOWNLOAD}),
        frozenset({Activity.MKDIR}),
    ]
    scopes = list(itertools.starmap(Scope, itertools.product(activity_sets, paths, [False, True])))
    for existing, requested in itertools.product(scopes, repeat=2):
        for intersection, path in itertools.product(restrict_scopes([existing], requested), paths):
            assert get_allowed_activities(intersection, path) <= get_allowed_activities(
                existing, path
            ) & get_allowed_activities(requested, path)


@pytest.mark.parametrize(
    ("request_body", "expected_seconds"),
    [
        ({}, 3600),
        ({"validity": "PT180M"}, 10800),
        ({"validity": "P30D"}, 86400),
        ({"caveats": ["before:2027-01-15T08:00:30Z"]}, 30),
    ],
)
def test_lifetime_is_as_requested_up_to_one_day(request_body, expected_seconds):
    response = request_macaroon(**request_body)
    assert response["expires_in"] == expected_seconds
    make_issuer(NOW + expected_seconds - 1).verify(response["macaroon"])
    with pytest.raises(AuthenticationError, match="expired"):
        make_issuer(NOW + expected_seconds).verify(response["macaroon"])


def test_modified_or_foreign_macaroon_is_rejected():
    token = request_macaroon()["macaroon"]
    modified_tokens = [
        token[:index] + "AB"[token[index] == "A"] + token[index + 1 :] for index in range(len(token))
    ]
    for invalid_token in [*modified_tokens, "", "gftpd1.é.é"]:
        with pytest.raises(AuthenticationError, match="not issued by"):
            make_issuer(NOW).verify(invalid_token)
    with pytest.raises(AuthenticationError, match="not issued by"):
        make_issuer(NOW, b"t" * 32).verify(token)


@pytest.mark.parametrize(
    ("request_body", "expected_message"),
    [
        ({"validity": "an hour"}, "malformed"),
        ({"validity": "-PT1M"}, "expired"),
        ({"caveats": "activity:LIST"}, "malformed"),
        ({"caveats": ["activity:FLY"]}, "must be one of"),
        ({"caveats": ["ip:192.0.2.0/24"]}, "'ip' is not supported"),
        ({"caveats": ["path:/x/../y"]}, "absolute"),
        ({"caveats": ["before:noon"]}, "ISO 8601"),
        ({"caveats": ["activity:LIST"] * 33}, "at most 32"),
    ],
)
def test_invalid_request_is_rejected_with_its_cause(request_body, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        request_macaroon(**request_body)
