"""The ban file, which lists the identities that get no access."""

import re
import threading
from itertools import accumulate

from msgspec import Struct

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.gridmap import (
    canonicalize_token_subject,
    is_account_name,
    is_group_name,
    is_token_subject,
    split_lines,
)
from gftpd.auth.namespace import ANONYMOUS
from gftpd.auth.reloading_file import FileOpener, ReloadingFile
from gftpd.auth.tokens.scopes import Authorization
from gftpd.auth.x509.distinguished_names import canonicalize_subject
from gftpd.auth.x509.voms import shorten_fqan
from gftpd.config.load import ConfigError
from gftpd.runtime.log import log

MAX_BAN_FILE_BYTES = 4 << 20
_CERTIFICATE_SUBJECT = re.compile(r"/[\w.]+=.+")
_PRINCIPAL = re.compile(r"[\w./-]+@[\w.-]+")
_QUOTED_ENTRY = re.compile(r'"((?:[^"\\]|\\.)+)"')
_TRAILING_COMMENT = re.compile(r"\s#")


class BanList(Struct, frozen=True):
    certificate_subjects: frozenset[bytes] = frozenset()
    """As `canonicalize_subject` returns them."""
    groups: frozenset[str] = frozenset()
    names: frozenset[str] = frozenset()
    """Accounts, Kerberos principals, and token subjects as `canonicalize_token_subject` returns them."""

    def check_authorization(self, authorization: Authorization) -> None:
        """Raise AuthenticationError if the subject, the account or a group of `authorization` is banned."""
        subject = authorization.subject
        name = canonicalize_token_subject(subject) if authorization.is_from_jwt else subject
        if name in self.names or (
            self.certificate_subjects and canonicalize_subject(subject) in self.certificate_subjects
        ):
            raise AuthenticationError(f"{subject} is banned")
        if authorization.user in self.names:
            raise AuthenticationError(f"the account {authorization.user} of {subject} is banned")
        for group in authorization.asserted_groups if self.groups else ():
            for ancestor in accumulate(group.split("/"), "{}/{}".format):
                if ancestor in self.groups:
                    raise AuthenticationError(f"the group {ancestor} of {subject} is banned")


_NO_BANS = BanList()


def parse_ban_list(contents: bytes) -> BanList:
    """Parse a ban file. Raise ValueError for its first line that could never match an identity.

    The message quotes no entry, because /healthz shows it.
    """
    if len(contents) > MAX_BAN_FILE_BYTES:
        raise ValueError(f"the file has {len(contents)} bytes, and the limit is {MAX_BAN_FILE_BYTES}")
    certificate_subjects, groups, names = set(), set(), set()
    for line_number, line in split_lines(contents):
        entry = quoted[1].strip() if (quoted := _QUOTED_ENTRY.fullmatch(line)) else line
        if not entry.isprintable():
            raise ValueError(f"line {line_number} has an invisible character, or is not UTF-8 text")
        if not quoted and _TRAILING_COMMENT.search(entry):
            raise ValueError(f"line {line_number} has a comment after its entry; give it a line of its own")
        if entry == ANONYMOUS:
            raise ValueError(f"line {line_number} bans anonymous clients; remove their grants instead")
        if entry.endswith("*") or ("*" in entry and is_group_name(entry)):
            raise ValueError(f"line {line_number} has a wildcard, and bans do not support wildcards")
        if _CERTIFICATE_SUBJECT.fullmatch(entry):
            certificate_subjects.add(canonicalize_subject(entry))
        elif is_group_name(entry):
            groups.add(shorten_fqan(entry))
        elif is_token_subject(entry) and (quoted or " " not in entry):
            names.add(canonicalize_token_subject(entry))
        elif is_account_name(entry) or _PRINCIPAL.fullmatch(entry):
            names.add(entry)
        else:
            raise ValueError(
                f"line {line_number} is not one certificate subject (/DC=org/CN=NAME),"
                " VOMS FQAN (/VO/Role=ROLE), account or ISSUER#SUB"
            )
    return BanList(frozenset(certificate_subjects), frozenset(groups), frozenset(names))


def _parse_or_describe_error(contents: bytes) -> BanList | str:
    """Return the bans or the error message. `ReloadingFile` caches a result, but not an exception."""
    try:
        return parse_ban_list(contents)
    except ValueError as error:
        return str(error)


class BanFile:
    """The bans of `security.ban_file`. While it is missing or malformed, the last ones stay in force."""

    def __init__(self, path: str | None, opener: FileOpener) -> None:
        """Raise ConfigError if the file cannot be loaded, since no earlier bans exist."""
        self.problem: str | None = None
        """Why the last call of `get_bans` could not load the file."""
        self._file = ReloadingFile([path], _parse_or_describe_error, opener) if path else None
        self._lock = threading.Lock()
        bans = self._load_bans()
        if isinstance(bans, str):
            raise ConfigError(f"security.ban_file: {bans}")
        self._bans = bans

    def get_bans(self) -> BanList:
        """Return the bans in force, and log each change of the file. Performs blocking I/O."""
        with self._lock:
            bans = self._load_bans()
            if isinstance(bans, str):
                problem = f"security.ban_file: {bans}; the previous bans stay in force"
                if problem != self.problem:
                    log("ban_file", result="refused", error=problem)
                self.problem = problem
            elif self.problem or bans is not self._bans:
                ban_count = len(bans.certificate_subjects) + len(bans.groups) + len(bans.names)
                log("ban_file", result="ok", bans=ban_count)
                self._bans, self.problem = bans, None
            return self._bans

    def _load_bans(self) -> BanList | str:
        """Return the bans that the file has now, or the reason why it cannot be loaded."""
        try:
            return self._file.get() if self._file else _NO_BANS
        except OSError as error:
            return f"cannot read the file: {error.strerror}"
