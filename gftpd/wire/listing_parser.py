"""Parses the fact lines of MLST and MLSD for the client."""

from functools import lru_cache
from typing import NamedTuple

from gftpd.wire.listing_format import parse_time

_parse_time_cached = lru_cache(maxsize=1024)(parse_time)


class MlsxFacts(NamedTuple):
    name: str
    kind: str
    """In lower case: "file", "dir", "cdir" for the listed directory, "pdir" for its parent, or another."""
    size: int
    mtime: float
    mode: int | None
    unique: str | None
    version: str | None


def parse_fact_line(line: str) -> MlsxFacts:
    text, _, name = line.partition(" ")
    facts = {key.lower(): value for key, _, value in (fact.partition("=") for fact in text.split(";"))}
    if not name or "type" not in facts or not facts.get("size", "0").isdecimal():
        raise ValueError(f"expected facts and a name, got {line[:60]!r}")
    return MlsxFacts(
        name,
        facts["type"].lower(),
        int(facts.get("size", 0)),
        _parse_time_cached(facts["modify"]) if "modify" in facts else 0.0,
        int(facts["unix.mode"], 8) & 0o7777 if "unix.mode" in facts else None,
        facts.get("unique"),
        facts.get("x.version"),
    )
