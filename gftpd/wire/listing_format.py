"""Formats directory entries for MLSD, MLST and LIST."""

import grp
import math
import pwd
import re
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Protocol
from urllib.parse import quote

from gftpd.wire.columns import collapse_columns, format_integers, format_times, join_rows

DEFAULT_FACTS = (
    "Type",
    "Size",
    "Modify",
    "Perm",
    "UNIX.mode",
    "UNIX.owner",
    "UNIX.uid",
    "UNIX.group",
    "UNIX.gid",
    "Unique",
    "UNIX.slink",
)
FACTS = (*DEFAULT_FACTS, "X.version")
_HALF_YEAR_SECONDS = 183 * 86400
_YEAR_1000, _END_OF_9999 = -30_610_224_000, 253_402_300_799
_MAX_CACHED_ACCOUNTS = 65536
_is_unescaped = re.compile("[0-9A-Za-z-]*").fullmatch
_account_names: dict[tuple[object, int | None], str] = {(pwd.getpwuid, None): "-", (grp.getgrgid, None): "-"}


class EntryLike(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def is_dir(self) -> bool: ...
    @property
    def size(self) -> int: ...
    @property
    def mtime(self) -> float: ...
    @property
    def version(self) -> str: ...
    @property
    def mode(self) -> int | None: ...
    @property
    def uid(self) -> int | None: ...
    @property
    def gid(self) -> int | None: ...
    @property
    def unique(self) -> str | None: ...
    @property
    def link(self) -> str | None: ...


class EntryBatchLike(Protocol):
    @property
    def names(self) -> list[str]: ...
    @property
    def are_dirs(self) -> list[bool]: ...
    @property
    def sizes(self) -> list[int]: ...
    @property
    def mtimes(self) -> list[float]: ...
    @property
    def modes(self) -> list[int | None]: ...
    @property
    def uids(self) -> list[int | None]: ...
    @property
    def gids(self) -> list[int | None]: ...
    @property
    def uniques(self) -> list[str | None]: ...
    @property
    def links(self) -> list[str | None]: ...
    def __iter__(self) -> Iterator[EntryLike]: ...


@lru_cache(maxsize=1024)
def format_time(seconds: int) -> str:
    return time.strftime("%Y%m%d%H%M%S", _to_clamped_utc(seconds))


def _to_clamped_utc(seconds: float) -> time.struct_time:
    """Convert `seconds` to UTC, clamped to four-digit years, so that no mtime fails a listing."""
    return time.gmtime(min(max(seconds, _YEAR_1000), _END_OF_9999))


def parse_time(text: str) -> float:
    whole_seconds, _, fraction = text.partition(".")
    if len(whole_seconds) != 14 or not f"{whole_seconds}{fraction}".isdecimal() or whole_seconds[12:] > "60":
        raise ValueError("expected a time as YYYYMMDDHHMMSS")
    # The seconds are added separately, because datetime rejects a leap second.
    minute = datetime.fromisoformat(f"{whole_seconds[:8]}T{whole_seconds[8:12]}Z")
    return minute.timestamp() + float(text[12:])


def format_fact_line(entry: EntryLike, name: str, selected_facts: tuple[str, ...] = DEFAULT_FACTS) -> str:
    entry_type = "dir" if entry.is_dir else "file"
    access = _format_access(entry.is_dir, entry.mode, entry.uid, entry.gid)
    facts = f"Type={entry_type};Size={entry.size};Modify={format_time(int(entry.mtime))};{access}"
    if entry.unique:
        facts += (
            f"Unique={entry.unique if _is_unescaped(entry.unique) else _escape_fact_value(entry.unique)};"
        )
    if entry.link:
        facts += f"UNIX.slink={_escape_fact_value(entry.link)};"
    if selected_facts != DEFAULT_FACTS:
        facts += f"X.version={_escape_fact_value(entry.version)};" if entry.version else ""
        facts = "".join(f"{fact};" for fact in facts.split(";") if fact.partition("=")[0] in selected_facts)
    return f"{facts} {name}"


def format_fact_lines(batch: EntryBatchLike, selected_facts: tuple[str, ...]) -> list[str]:
    """Return `format_fact_line` of each entry. With the default facts, it works on a column at a time."""
    (seconds,), uniques = (
        collapse_columns(list(map(math.trunc, batch.mtimes))),
        list(filter(None, batch.uniques)),
    )
    if (
        selected_facts != DEFAULT_FACTS
        or any(batch.links)
        or len(uniques) < len(batch.names)
        or not _is_unescaped("".join(uniques))
        or "\n" in "".join(batch.names)
        or not _YEAR_1000 <= min(seconds) <= max(seconds) <= _END_OF_9999
    ):
        return [format_fact_line(entry, entry.name, selected_facts) for entry in batch]
    access_columns = collapse_columns(batch.are_dirs, batch.modes, batch.uids, batch.gids)
    columns = (
        ["Type=dir;Size=" if is_dir else "Type=file;Size=" for is_dir in access_columns[0]],
        format_integers(batch.sizes),
        ";Modify=",
        format_times(seconds),
        ";",
        list(map(_format_access, *access_columns)),
        "Unique=",
        uniques,
        "; ",
        batch.names,
        "\n",
    )
    return join_rows(columns, len(uniques)).split("\n")[:-1]


def format_long_line(entry: EntryLike) -> str:
    """Format `entry` like `ls -l`."""
    mode = stat.filemode(
        _get_mode_or_default(entry.is_dir, entry.mode) | (stat.S_IFDIR if entry.is_dir else stat.S_IFREG)
    )
    is_recent = abs(time.time() - entry.mtime) < _HALF_YEAR_SECONDS
    date = time.strftime("%b %e %H:%M" if is_recent else "%b %e  %Y", _to_clamped_utc(entry.mtime))
    owner, group = _get_account_name(pwd.getpwuid, entry.uid), _get_account_name(grp.getgrgid, entry.gid)
    return f"{mode}   1 {owner:>8} {group:>8} {entry.size:>12} {date} {entry.name}"


@lru_cache(maxsize=1024)
def _format_access(is_dir: bool, mode: int | None, uid: int | None, gid: int | None) -> str:
    mode = _get_mode_or_default(is_dir, mode)
    read_permissions, write_permissions = ("el", "cfmp") if is_dir else ("r", "adfw")
    permissions = (write_permissions if mode & 0o222 else "") + (read_permissions if mode & 0o444 else "")
    facts = f"Perm={permissions};UNIX.mode=0{mode:03o};"
    if uid is not None:
        facts += f"UNIX.owner={_get_account_name(pwd.getpwuid, uid)};UNIX.uid={uid};"
    if gid is not None:
        facts += f"UNIX.group={_get_account_name(grp.getgrgid, gid)};UNIX.gid={gid};"
    return facts


def _get_mode_or_default(is_dir: bool, mode: int | None) -> int:
    """Return `mode`, or a default if the store has none: gfal2 detects a directory only by its mode."""
    return (0o755 if is_dir else 0o644) if mode is None else mode


def are_owner_names_cached(entry: EntryLike) -> bool:
    """Return True if formatting `entry` needs no user or group lookup, which may block."""
    return (pwd.getpwuid, entry.uid) in _account_names and (grp.getgrgid, entry.gid) in _account_names


def _get_account_name(lookup: Callable[[int], Sequence[object]], account_id: int | None) -> str:
    if (name := _account_names.get((lookup, account_id))) is None:
        try:
            name = _escape_fact_value(str(lookup(account_id or 0)[0]))
        except KeyError:
            name = str(account_id)
        if len(_account_names) < _MAX_CACHED_ACCOUNTS:
            _account_names[lookup, account_id] = name
    return name


def _escape_fact_value(value: str) -> str:
    """Percent-encode `value`, since a space would end the fact list."""
    return quote(value, errors="surrogateescape")
