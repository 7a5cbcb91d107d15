"""The lines of the grid-mapfile that map VOMS FQANs, token groups and token subjects."""

import pytest

from gftpd.auth.bans import parse_ban_list
from gftpd.auth.errors import AuthenticationError
from gftpd.auth.gridmap import GridMap
from gftpd.auth.tokens.verifier import TokenVerifier
from gftpd.config.https import Issuer
from tests.support.token_issuer import LocalIssuer

GROUP_LINES = b"""
"/DC=org/CN=alice" alice
"/lsst/Role=production/Capability=NULL" prod,operator
/lsst/ap/Role=NULL ap
"/lsst/Role=pilot" .pilots
"/lsst/*" member
/cms cms
"""


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        (["/lsst/Role=production", "/lsst"], ("prod", "operator")),
        (["/lsst", "/lsst/Role=production"], ("member",)),
        (["/lsst/ap"], ("ap",)),
        (["/lsst/ap/Role=other"], ("member",)),
        (["/lsst/Role=pilot", "/lsst"], ()),
        (["/atlas", "/cms"], ("cms",)),
        (["/cms/Role=production"], ()),
        (["/lsst2", "/LSST"], ()),
    ],
)
def test_earliest_group_with_line_selects_accounts(groups, expected):
    accounts = GridMap(GROUP_LINES).get_accounts("/DC=org/CN=bob", groups)

    assert accounts == expected


def test_subject_line_takes_precedence_over_group_line():
    accounts = GridMap(GROUP_LINES).get_accounts("/DC=org/CN=alice", ["/cms"])

    assert accounts == ("alice",)


@pytest.mark.parametrize("subject", ["/DC=org/CN=bob", "/lsst", "https://iam.example.org/#u1"])
def test_pool_account_is_reported_and_not_mapped(subject):
    gridmap = GridMap(f'"{subject}" .lsst\n'.encode())

    assert gridmap.list_accounts() == set()
    assert "line 1 names a pool account, and pool accounts are not supported" in gridmap.errors[0]


@pytest.mark.parametrize(
    "name", ["https://iam.example.org/", "/lsst/role=production", "/lsst/", "/lsst/[ab]"]
)
def test_malformed_group_or_token_subject_is_reported(name):
    gridmap = GridMap(f'"{name}" account\n'.encode())

    assert gridmap.errors == ["line 1 has no valid ISSUER#SUB or /VO[/GROUP][/Role=ROLE]"]


@pytest.fixture(scope="module")
def issuer(pki):
    with LocalIssuer(pki) as server:
        yield server


@pytest.fixture(scope="module")
def verifier(issuer, pki):
    settings = Issuer(issuer.url, ("se.example.org",), user="default", groups=("/lsst",))
    return TokenVerifier([settings], str(pki.ca_dir))


@pytest.mark.parametrize(
    ("claims", "expected_account", "expected_groups"),
    [
        ({"sub": "Reaper", "wlcg.groups": ["/lsst"]}, "reaper", ()),
        ({"sub": "reaper"}, "default", ()),
        ({"wlcg.groups": ["/lsst/ap"]}, "ap", ()),
        ({"wlcg.groups": ["/lsst/ap"], "scope": "openid"}, "ap", ("/lsst/ap",)),
        ({"wlcg.groups": ["/cms"]}, "default", ()),
        ({"wlcg.groups": ["/cms"], "scope": "openid"}, "", ()),
    ],
)
def test_token_maps_by_subject_then_trusted_group(
    issuer, verifier, claims, expected_account, expected_groups
):
    rules = GridMap(GROUP_LINES + f"{issuer.url}#Reaper reaper\n".encode()).rules

    authorization = verifier.verify(issuer.issue_token(claims), rules)
    verifier.revalidate_authorization(authorization, rules)

    assert (authorization.user, authorization.groups) == (expected_account, expected_groups)


@pytest.mark.parametrize("new_lines", [b"", b"/lsst other"])
def test_token_revalidation_fails_after_its_line_changes(issuer, verifier, new_lines):
    authorization = verifier.verify(
        issuer.issue_token({"wlcg.groups": ["/lsst"]}), GridMap(GROUP_LINES).rules
    )

    with pytest.raises(AuthenticationError, match="no longer trusted for its account"):
        verifier.revalidate_authorization(authorization, GridMap(new_lines).rules)


def test_unmapped_token_without_storage_scope_does_not_keep_issuer_account(issuer, verifier):
    token = issuer.issue_token({"wlcg.groups": ["/lsst"], "scope": "openid"})
    authorization = verifier.verify(token, GridMap(b"/lsst default").rules)

    with pytest.raises(AuthenticationError, match="no longer trusted for its account"):
        verifier.revalidate_authorization(authorization, GridMap(b"").rules)


@pytest.mark.parametrize("line", ["https://iam.example.org/#u 1", "https://iam.example.org#u 1"])
@pytest.mark.parametrize("subject", ["https://iam.example.org/#u 1", "https://iam.example.org#u 1"])
def test_token_line_matches_with_or_without_trailing_slash_of_issuer(line, subject):
    gridmap = GridMap(f'"{line}" reaper'.encode())

    accounts = gridmap.rules.get_token_accounts(subject, ())

    assert (accounts, gridmap.errors) == (("reaper",), [])


@pytest.mark.parametrize("scope", ["storage.read:/", "read:/"])
def test_group_ban_matches_token_group_outside_issuer_groups(issuer, verifier, scope):
    token = issuer.issue_token({"wlcg.groups": ["/lsst", "/cms/pilots"], "scope": scope})
    authorization = verifier.verify(token)
    verifier.revalidate_authorization(authorization)

    with pytest.raises(AuthenticationError, match="the group /cms of"):
        parse_ban_list(b"/cms").check_authorization(authorization)
