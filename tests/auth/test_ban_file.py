"""Parsing of the ban file, and the identities that its entries match."""

import math

import pytest

from gftpd.auth.bans import MAX_BAN_FILE_BYTES, BanFile, parse_ban_list
from gftpd.auth.errors import AuthenticationError
from gftpd.auth.reloading_file import open_read_only
from gftpd.auth.tokens.scopes import Authorization
from gftpd.config.load import ConfigError

VO_MEMBER = Authorization(
    r"/DC=org/CN=Jos\xC3\xA9 #1", math.inf, "jose", ("/lsst/ap/Role=pilot", "/lsst/ap", "/lsst")
)
TOKEN = Authorization("https://iam.example.org/#u1", math.inf, token_groups=("/cms/users",))
PRINCIPAL = Authorization("host/a.example.org@EXAMPLE.ORG", math.inf, "backup")
AUTHORIZATIONS = {"member": VO_MEMBER, "token": TOKEN, "principal": PRINCIPAL}


def list_banned(bans):
    names = []
    for name, authorization in AUTHORIZATIONS.items():
        try:
            bans.check_authorization(authorization)
        except AuthenticationError:
            names.append(name)
    return names


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('"/DC=org/CN=José #1"', ["member"]),
        (r"/dc=ORG/cn=jos\xc3\xa9 \#1", ["member"]),
        ("jose", ["member"]),
        ("/lsst", ["member"]),
        ("/lsst/ap/Role=NULL/Capability=NULL", ["member"]),
        ("/lsst/ap/Role=pilot/Capability=NULL", ["member"]),
        ("https://iam.example.org/#u1", ["token"]),
        ("https://iam.example.org#u1", ["token"]),
        ("/cms", ["token"]),
        ("host/a.example.org@EXAMPLE.ORG", ["principal"]),
        ("backup", ["principal"]),
        ("# jose", []),
        ("/DC=org", []),
        ("/ls", []),
        ("/lsst/Role=pilot", []),
        ("https://iam.example.org/#u", []),
        ("https://other.example.org/#u1", []),
    ],
)
def test_entry_bans_only_matching_identities(line, expected):
    bans = parse_ban_list(line.encode())

    assert list_banned(bans) == expected


def test_windows_file_reads_like_clean_one():
    bans = parse_ban_list(b"\xef\xbb\xbfjose \r\n\r\n  # comment\r\n\t/cms\r\n")

    assert bans == parse_ban_list(b"jose\n/cms\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"/DC=org/CN=jose # stolen", "a comment after its entry"),
        (b'"/DC=org/CN=jose" jose', "not one certificate subject"),
        (b'"/DC=org/CN=jose', "not one certificate subject"),
        (b"CN=jose,DC=org", "not one certificate subject"),
        (b"jose, maria", "not one certificate subject"),
        (b"https://iam.example.org/", "not one certificate subject"),
        (b"https://iam.example.org/#u1 jose", "not one certificate subject"),
        (b"/lsst/*", "wildcard"),
        (b"/DC=org/DC=example/*", "wildcard"),
        (b"https://iam.example.org/#*", "wildcard"),
        (b"/lsst/role=pilot", "not one certificate subject"),
        (b".lsst", "not one certificate subject"),
        (b"anonymous", "bans anonymous clients"),
        ("/DC=org/CN=José".encode("latin-1"), "not UTF-8"),
        ("/DC=org/CN=Jose\N{NO-BREAK SPACE}Lopez".encode(), "invisible character"),
        ("jose".encode("utf-16"), "not UTF-8"),
    ],
)
def test_malformed_line_raises_with_line_number(line, message):
    with pytest.raises(ValueError, match=f"line 2 .*{message}") as raised:
        parse_ban_list(b"maria\n" + line)

    assert "jose" not in str(raised.value).lower()


def test_oversized_file_raises_with_limit():
    with pytest.raises(ValueError, match=str(MAX_BAN_FILE_BYTES)):
        parse_ban_list(b"\n" * (MAX_BAN_FILE_BYTES + 1))


def test_missing_file_keeps_previous_bans_until_it_returns(tmp_path):
    path = tmp_path / "bans"
    path.write_text("jose\n")
    ban_file = BanFile(str(path), open_read_only)

    path.unlink()
    while_missing = list_banned(ban_file.get_bans()), ban_file.problem
    path.write_text("backup\n")
    afterwards = list_banned(ban_file.get_bans()), ban_file.problem

    assert while_missing[0] == ["member"] and "No such file" in while_missing[1]
    assert afterwards == (["principal"], None)


def test_malformed_file_at_startup_raises_config_error(tmp_path):
    (tmp_path / "bans").write_text("two names\n")

    with pytest.raises(ConfigError, match=r"security\.ban_file: line 1"):
        BanFile(str(tmp_path / "bans"), open_read_only)


def test_malformed_file_is_parsed_once(tmp_path, monkeypatch):
    path, parsed_contents = tmp_path / "bans", []
    path.write_text("jose\n")
    monkeypatch.setattr(
        "gftpd.auth.bans.parse_ban_list", lambda data: parsed_contents.append(data) or parse_ban_list(data)
    )
    ban_file = BanFile(str(path), open_read_only)
    path.write_text("two names\n")

    banned_names = [list_banned(ban_file.get_bans()) for _ in range(3)]

    assert banned_names == [["member"]] * 3 and "line 1" in ban_file.problem
    assert parsed_contents == [b"jose\n", b"two names\n"]


def test_quoted_token_subject_with_space_is_banned():
    bans = parse_ban_list(b'"https://iam.example.org/#Jose Lopez"')

    with pytest.raises(AuthenticationError, match="is banned"):
        bans.check_authorization(Authorization("https://iam.example.org/#Jose Lopez", math.inf))
