"""Parses a signing_policy file, which lists the subjects that a CA may sign."""

import re
import shlex
from fnmatch import fnmatchcase

from gftpd.auth.x509.distinguished_names import canonicalize_subject

_DIRECTIVE = re.compile(r"^\s*(access_id_CA|pos_rights|cond_subjects)\s+\S+\s+(.*?)\s*$", re.MULTILINE)
_QUOTED = re.compile(r"'(.*)'|(\S+)")


class SigningPolicy:
    def __init__(self, contents: bytes) -> None:
        self._patterns_by_ca: dict[bytes, list[bytes]] = {}
        ca_name, may_sign = b"", False
        for keyword, argument in _DIRECTIVE.findall(contents.decode("utf-8-sig", "surrogateescape")):
            quoted = _QUOTED.match(argument)
            value = (quoted[1] or quoted[2] or "") if quoted else ""
            if keyword == "access_id_CA":
                ca_name, may_sign = canonicalize_subject(value), False
            elif keyword == "pos_rights":
                may_sign = value == "CA:sign"
            elif may_sign:
                # Only * and ? are wildcards, so [ is escaped for fnmatch.
                globs = shlex.split(value) if '"' in value else [value]
                patterns = (canonicalize_subject(glob).replace(b"[", b"[[]") for glob in globs)
                self._patterns_by_ca.setdefault(ca_name, []).extend(patterns)

    def can_sign(self, ca_name: str, subject: str) -> bool:
        """Return whether the CA with the subject `ca_name` may sign `subject`."""
        canonical_subject = canonicalize_subject(subject)
        return any(
            fnmatchcase(canonical_subject, pattern)
            for pattern in self._patterns_by_ca.get(canonicalize_subject(ca_name), ())
        )
