"""Expands the shell wildcards in a path or URL."""

import errno
import glob
import os
import re
from fnmatch import fnmatchcase
from urllib.parse import unquote

from gftpd.client.errors import ErrorWithHint, call_or_get_error
from gftpd.client.location import Location, PathOrUrl, parse_location, split_url
from gftpd.client.storage.base import CopyStorage
from gftpd.dsi import STAGE_PREFIX, Entry
from gftpd.runtime.job import Job

_WILDCARD_PATTERN = re.compile(r"[*?]|\[.+\]")
_ESCAPES_PATTERN = re.compile(r"(?:%[0-9a-fA-F]{2})+")


def expand_wildcards(storage: CopyStorage, pattern: PathOrUrl) -> list[Location]:
    """Return the matches of `pattern`. A percent escape in a URL is never a wildcard."""
    location = parse_location(pattern)
    if isinstance(pattern, Location):
        return [location]
    text = os.fspath(pattern)
    url_parts = split_url(text)
    components = (url_parts[1] if url_parts else text).split("/")
    index = next((index for index, name in enumerate(components) if _WILDCARD_PATTERN.search(name)), None)
    if index is None or isinstance(call_or_get_error(storage.stat, location.path, Job()), Entry):
        return [location]
    root = "".join(f"{name}/" for name in components[:index])
    matches = [parse_location(url_parts[0] + root if url_parts else root or "./")]
    remaining_components = [name for name in components[index:] if name]
    for depth, component in enumerate(remaining_components, 1):
        name_pattern = _ESCAPES_PATTERN.sub(_decode_as_literal, component) if url_parts else component
        needs_directory = depth < len(remaining_components) or text.endswith("/")
        matches = [
            directory.join_name(name)
            for directory in matches
            for name in _match_names(storage, directory, name_pattern, needs_directory)
        ]
    if not matches:
        raise ErrorWithHint("nothing matches the wildcard; check the pattern with gftpd ls", errno.ENOENT)
    return matches


def _decode_as_literal(escapes: re.Match[str]) -> str:
    return glob.escape(unquote(escapes[0], errors="surrogateescape"))


def _match_names(storage: CopyStorage, directory: Location, pattern: str, needs_directory: bool) -> list[str]:
    """Return the matching names in `directory`. As in a shell, only a literal dot matches a leading one."""
    listing = storage.listdir(directory.path, Job())
    if listing.incomplete_error:
        raise listing.incomplete_error
    names = [entry.name for entry in listing.entries if entry.is_dir or not needs_directory]
    return sorted(
        name
        for name in (*names, *(() if needs_directory else listing.errors))
        if fnmatchcase(name, pattern)
        and name not in ("", ".", "..")
        and (pattern.startswith(".") or not name.startswith("."))
        and not name.startswith(STAGE_PREFIX)
    )
