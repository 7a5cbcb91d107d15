"""Parsing of the grid-mapfile."""

import pytest

from gftpd.auth.gridmap import GridMap


@pytest.mark.parametrize(
    ("subject", "expected_accounts"),
    [("alice@EXAMPLE.ORG", ("alice",)), ("ALICE@EXAMPLE.ORG", ()), ("/CN=ALICE", ("alice",))],
)
def test_principals_are_case_sensitive_but_subjects_are_not(subject, expected_accounts):
    gridmap = GridMap(b'"alice@EXAMPLE.ORG" alice\n"/CN=alice" alice\n')

    accounts = gridmap.get_accounts(subject)

    assert accounts == expected_accounts


def test_bom_line_endings_escapes_and_comments_are_accepted():
    text = (
        '\ufeff# users\r\n\r\n  "/CN=Al \\"X\\" Li"\tal , ops # both\r\n/CN=Zo\\xc3\\xab zoe\r/CN=Léa\xa0lea,'
    )

    gridmap = GridMap(text.encode())

    assert gridmap.errors == []
    assert gridmap.get_accounts('/CN=al "x" li') == ("al", "ops")
    assert gridmap.get_accounts(r"/CN=Zo\xC3\xAB") == ("zoe",)
    assert gridmap.get_accounts(r"/CN=L\xC3\xA9a") == ("lea",)
    assert gridmap.get_accounts("/CN=Al") == ()


def test_first_line_of_a_subject_counts_and_a_different_later_line_is_reported():
    gridmap = GridMap(b"/CN=a first\n/cn=A second\n/CN=a first\n")

    assert gridmap.get_accounts("/CN=a") == ("first",)
    assert gridmap.errors == []
    assert gridmap.warnings == ["line 2 is ignored: line 1 has the same subject"]


@pytest.mark.parametrize(
    ("line", "expected_error", "expected_accounts"),
    [
        ('"/CN=a"', "has no account", ()),
        ('"/CN=a" # disabled', "has no account", ()),
        ('"/CN=a a', "has no valid subject", ()),
        ("alice", "has no valid subject", ()),
        ("\u201c/CN=a\u201d a", "has no valid subject", ()),
        ('"/CN=a "b" c" a', "has a quote after the subject", ()),
        ('"/CN=a" a b', "has accounts separated by spaces", ("a", "b")),
        ('"/CN=a" ../a,b', "has an invalid account name", ()),
        ('"/CN=a" a,../b', "has an invalid account name", ("a",)),
    ],
)
def test_malformed_line_is_reported_and_affects_no_other_subject(line, expected_error, expected_accounts):
    gridmap = GridMap(f"# users\n{line}\n/CN=z zoe\n".encode())

    [error] = gridmap.errors
    assert error.startswith(f"line 2 {expected_error}")
    assert gridmap.get_accounts("/CN=a") == expected_accounts
    assert gridmap.get_accounts("/CN=z") == ("zoe",)
