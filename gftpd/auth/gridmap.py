"""The grid-mapfile, which maps subjects, Kerberos principals, VOMS FQANs and token groups to accounts."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import takewhile

from msgspec import Struct

from gftpd.auth.x509.distinguished_names import canonicalize_subject

is_account_name = re.compile(r"(?!\.)[\w.@$+\\-]+").fullmatch
"""A leading dot denotes a pool of accounts."""
is_group_name = re.compile(r"(?:/[\w.*-]+)+(?:/Role=[\w.*-]+)?(?:/Capability=[\w.*-]+)?").fullmatch
"""Matches a VOMS FQAN or a token group, which may contain wildcards."""
is_token_subject = re.compile(r"https://[^\s#]+#.+").fullmatch
_POOL_ACCOUNT = re.compile(r"\.[\w-]*")
_GROUP_PREFIX = re.compile(r"/[^=/]*(?:/|\Z)")
_ENTRY = re.compile(r'(?:"(?P<quoted>(?:[^"\\]|\\.)+)"|(?P<unquoted>(?:/|https://)\S+))(?P<accounts>.*)')
_COMMENT = re.compile(r"\s#.*")
_SPACE_SEPARATOR = re.compile(r"[^\s,]\s+[^\s,]")
_EXPECTED_FORMAT = 'expected "SUBJECT" ACCOUNT[,ACCOUNT...]'


class AccountRules(Struct, frozen=True):
    """The lines of a grid-mapfile that name no certificate. Nodes have a copy, to map tokens."""

    accounts_by_token_subject: dict[str, tuple[str, ...]] = {}
    """By the result of `canonicalize_token_subject`."""
    group_lines: list[tuple[str, tuple[str, ...]]] = []
    """The pattern and the accounts of each line, in the order of the file."""

    def get_group_accounts(self, groups: Iterable[str]) -> tuple[str, ...]:
        """Return the accounts of the first line that matches the earliest of `groups` that has a line."""
        for group in groups:
            # Patterns that were written for LCMAPS match the long form of an FQAN.
            with_role = group if "/Role=" in group else f"{group}/Role=NULL"
            forms = group, with_role, f"{with_role}/Capability=NULL"
            for pattern, accounts in self.group_lines:
                if any(fnmatchcase(form, pattern) for form in forms):
                    return accounts
        return ()

    def get_token_accounts(self, subject: str, groups: Iterable[str]) -> tuple[str, ...]:
        accounts = self.accounts_by_token_subject.get(canonicalize_token_subject(subject))
        return accounts or self.get_group_accounts(groups)


class GridMap:
    """A parsed grid-mapfile. As on Globus, a subject's first line applies.

    A malformed line does not affect the other lines.
    """

    def __init__(self, contents: bytes) -> None:
        self.errors: list[str] = []
        """One message for each malformed line. It quotes no subject, because /healthz shows it."""
        self.warnings: list[str] = []
        """One message for each line that is ignored because an earlier line maps its subject differently."""
        self._entries: dict[bytes, tuple[int, tuple[str, ...]]] = {}
        self.rules = AccountRules()
        for line_number, line in split_lines(contents):
            self._add_line(line_number, line)

    def get_accounts(self, subject: str, groups: Iterable[str] = ()) -> tuple[str, ...]:
        """Return the accounts of `subject`, or else of its `groups`, the default first. There may be none."""
        entry = self._entries.get(_make_lookup_key(subject))
        return (entry and entry[1]) or self.rules.get_group_accounts(groups)

    def list_accounts(self) -> set[str]:
        return {account for _, accounts in self._entries.values() for account in accounts}

    def has_certificate_subjects(self) -> bool:
        return any(key.startswith(b"/") and b"=" in key.split(b"/")[1] for key in self._entries)

    def _add_line(self, line_number: int, line: str) -> None:
        entry = _ENTRY.fullmatch(line)
        if entry is None:
            self.errors.append(f"line {line_number} has no valid subject; {_EXPECTED_FORMAT}")
            return
        accounts, error = _parse_accounts(entry["accounts"])
        if error:
            self.errors.append(f"line {line_number} {error}; {_EXPECTED_FORMAT}")
        subject = (entry["quoted"] or entry["unquoted"]).strip()
        if is_token_subject(subject):
            subject = canonicalize_token_subject(subject)
        key = _make_lookup_key(subject)
        first_line_number, first_accounts = self._entries.setdefault(key, (line_number, accounts))
        if accounts != first_accounts:
            self.warnings.append(
                f"line {line_number} is ignored: line {first_line_number} has the same subject"
            )
        elif is_token_subject(subject):
            self.rules.accounts_by_token_subject[subject] = accounts
        elif is_group_name(subject):
            self.rules.group_lines.append((subject, accounts))
        elif subject.startswith("https://") or _GROUP_PREFIX.match(subject):
            self.errors.append(f"line {line_number} has no valid ISSUER#SUB or /VO[/GROUP][/Role=ROLE]")


def canonicalize_token_subject(subject: str) -> str:
    """Return ISSUER#SUB without the issuer's trailing slash. Both forms have one discovery URL."""
    issuer, _, name = subject.partition("#")
    return f"{issuer.rstrip('/')}#{name}"


def split_lines(contents: bytes) -> Iterator[tuple[int, str]]:
    """Yield the number and the stripped text of each line that is neither blank nor a comment."""
    text = contents.decode("utf-8-sig", "surrogateescape")
    for line_number, line in enumerate(map(str.strip, re.split(r"\r\n?|\n", text)), start=1):
        if line and not line.startswith("#"):
            yield line_number, line


def _parse_accounts(text: str) -> tuple[tuple[str, ...], str | None]:
    """Return the accounts in the `text` after a subject, up to the first invalid name, and any error."""
    text = _COMMENT.sub("", text)
    if '"' in text:
        return (), 'has a quote after the subject (write \\" for a quote inside a subject)'
    names = text.replace(",", " ").split()
    accounts = tuple(takewhile(is_account_name, names))
    if not names:
        return accounts, "has no account"
    if len(accounts) < len(names) and _POOL_ACCOUNT.fullmatch(names[len(accounts)]):
        return accounts, "names a pool account, and pool accounts are not supported"
    if len(accounts) < len(names):
        return accounts, "has an invalid account name"
    if _SPACE_SEPARATOR.search(text):
        return accounts, "has accounts separated by spaces, or an unquoted subject with a space"
    return accounts, None


def _make_lookup_key(subject: str) -> bytes:
    """Canonicalize a certificate subject. Any other name is case-sensitive and stays as it is."""
    if subject.startswith("/") and not _GROUP_PREFIX.match(subject):
        return canonicalize_subject(subject)
    return subject.encode(errors="surrogateescape")
