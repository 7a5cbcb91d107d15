"""Reads directory listings from the storage, and formats them as batches of lines."""

import errno
import fnmatch
import posixpath
import re
from collections.abc import Iterator
from itertools import chain, islice

from msgspec.structs import replace

from gftpd.dsi import Entry, EntryBatch
from gftpd.ipc.errors import get_errno
from gftpd.ipc.messages import ListFormat, Listing
from gftpd.runtime.job import Job
from gftpd.storage.session import StorageSession
from gftpd.wire.listing_format import format_fact_line, format_fact_lines, format_long_line

_WILDCARD = re.compile(r"[*?\[]")
_LINE_BREAK_SYMBOLS = str.maketrans(
    "\r\n\0", "\N{SYMBOL FOR CARRIAGE RETURN}\N{SYMBOL FOR LINE FEED}\N{SYMBOL FOR NULL}"
)
"""FTP cannot name a file with a line break. It is listed with a symbol, so that copying it fails visibly."""


def list_in_batches(storage: StorageSession, listing: Listing, job: Job) -> Iterator[list[str]]:
    """Return the lines of `listing`. The first batch is read at once, so that its errors are raised now."""
    batches = map(_replace_line_breaks, _generate_batches(storage, listing, job))
    return chain(list(islice(batches, 1)), batches)


def _generate_batches(storage: StorageSession, listing: Listing, job: Job) -> Iterator[list[str]]:
    """Yield the lines of `listing`, in which a file lists as itself."""
    first_lines: list[str] = []
    try:
        root = storage.stat(listing.path, job)
    except OSError as error:
        directory, pattern = posixpath.split(listing.path)
        is_pattern = listing.format is ListFormat.LONG and _WILDCARD.search(pattern)
        if not (is_pattern and get_errno(error) == errno.ENOENT):
            raise
        is_match = re.compile(fnmatch.translate(pattern)).match
        entries = (entry for entry in storage.listdir(directory, job) if is_match(entry.name))
        batches = EntryBatch.from_entries(entries)
    else:
        if not root.is_dir:
            batches = EntryBatch.from_entries([root])
        elif listing.is_recursive:
            first_lines = [format_fact_line(root, ".", listing.facts).replace("Type=dir;", "Type=cdir;", 1)]
            batches = EntryBatch.from_entries(_walk_tree(storage, listing.path, job))
        else:
            unused_fields = frozenset(() if "X.version" in listing.facts else ("version",))
            batches = storage.list_batches(listing.path, job, unused_fields)
    for batch in batches:
        yield first_lines + _format_batch(batch, listing)
        first_lines = []
    if first_lines:
        yield first_lines


def _walk_tree(storage: StorageSession, root_path: str, job: Job) -> Iterator[Entry]:
    """Yield all entries below `root_path`, named by their relative paths. Links are not descended into."""
    pending_directories = [""]
    while pending_directories:
        directory = pending_directories.pop()
        for entry in storage.listdir(posixpath.join(root_path, directory) if directory else root_path, job):
            relative_path = posixpath.join(directory, entry.name)
            if entry.is_dir and not entry.link:
                pending_directories.append(relative_path)
            yield replace(entry, name=relative_path)


def _format_batch(batch: EntryBatch, listing: Listing) -> list[str]:
    if listing.format is ListFormat.FACTS:
        return format_fact_lines(batch, listing.facts)
    if listing.format is ListFormat.LONG:
        return [format_long_line(entry) for entry in batch]
    return batch.names


def _replace_line_breaks(lines: list[str]) -> list[str]:
    text = "".join(lines)
    if "\r" in text or "\n" in text or "\0" in text:
        return [line.translate(_LINE_BREAK_SYMBOLS) for line in lines]
    return lines
