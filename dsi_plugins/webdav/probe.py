"""Tests, in scratch directories, the behaviours of the store that the plugin relies on."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from itertools import filterfalse
from posixpath import join
from typing import NamedTuple
from zlib import adler32

from dsi_plugins.probing import ProbeCache
from dsi_plugins.webdav.dav_client import DavClient, make_temporary_path
from dsi_plugins.webdav.digests import fetch_digest, make_content_md5_header
from dsi_plugins.webdav.errors import is_transient
from dsi_plugins.webdav.properties import Resource
from gftpd.dsi import Capability, Failure, Invalid, Unavailable, Unsupported

CLOCK_TICK_SECONDS = 0.01
"""The coarsest tick of the kernel clock that sets modification times."""
_MAX_ETAG_PROBE_ATTEMPTS = 4


class WriteCapabilities(NamedTuple):
    can_overwrite: bool
    has_precise_etags: bool
    honors_no_overwrite: bool
    protects_directories: bool
    move_keeps_etag: bool
    failed_move_keeps_target: bool
    verifies_content_md5: bool
    reports_adler32: bool
    accepts_chunked_put: bool

    @property
    def move_checks_target(self) -> bool:
        """Whether a MOVE with Overwrite: F fails with EEXIST for any existing target."""
        return self.honors_no_overwrite and self.protects_directories


_WRITE_CAPABILITY_LABELS = {
    "can_overwrite": ("overwrite", "uploads and renames onto an existing file are rejected"),
    "has_precise_etags": ("sub-second ETags", "an overwrite waits until the old file is 1 s old"),
    "honors_no_overwrite": ("Overwrite: F", "no-replace holds only against gftpd's own writers"),
    "protects_directories": ("Overwrite: F for a directory", "a PROPFIND precedes each MOVE"),
    "move_keeps_etag": ("MOVE keeps the ETag", "a PROPFIND follows each HTTPS upload"),
    "failed_move_keeps_target": (
        "failed MOVE keeps its target",
        "the target is moved to a backup path first",
    ),
    "verifies_content_md5": ("Content-MD5 verification", "uploads are verified by Digest, TLS or a download"),
    "reports_adler32": ("Adler-32 Digest", "gftpd computes checksums"),
    "accepts_chunked_put": ("chunked PUT", "a file of unknown size is spooled to spool_dir"),
}
"""For each field of `WriteCapabilities`: its name in `gftpd check`, and the consequence if it is false."""


class _NameClass(NamedTuple):
    description: str
    pattern: bytes
    sample: str
    is_store_metadata: bool = False
    """True if such files belong to the store itself, so that a listing without them is complete."""


_NAME_CLASSES = (
    _NameClass("a leading dot", rb"^\.", ".a"),
    _NameClass("a prefix that Apache reserves", rb"^\.DAV\Z|^\.davfs\.tmp", ".DAV", is_store_metadata=True),
    _NameClass("a trailing dot", rb"\.\Z", "a."),
    _NameClass("a leading or trailing space", rb"^ | \Z", " a "),
    _NameClass("a backslash", rb"\\", "a\\b"),
    _NameClass("a question mark", rb"\?", "a?b"),
    _NameClass("a colon", rb":", "a:b"),
    _NameClass("one of % # + ; & =", rb"[%#+;&=]", "a%41#+;&=b"),
    _NameClass("one of < > \" ' * |", rb"[<>\"'*|]", "a<>\"'*|b"),
    _NameClass("a control character", rb"[\x00-\x1f\x7f]", "a\x01\t\x7fb\r"),
    _NameClass("a line feed", rb"\n", "a\nb"),
    _NameClass("a non-ASCII character", rb"[\x80-\xff]", "\xe9e\u0301\U0001f52d"),
    _NameClass("bytes that are not UTF-8", rb"\xed[\xb2\xb3]", "a\udce9"),
    _NameClass("over 255 bytes", rb"(?s).{256}", "n" * 256),
)
"""Patterns match a name's UTF-8 encoding, with surrogate escapes encoded as surrogates."""
_is_plain_name = re.compile(r"(?!\.)[0-9A-Za-z_.-]{0,255}(?<!\.)").fullmatch
"""Matches only names of no class."""


class _NameResult(Enum):
    STORED = auto()
    REJECTED_OR_ALTERED = auto()
    UNLISTED = auto()


class StoreProbe:
    """The probe results of one plugin instance. Each test runs once, when a write first needs it.

    A test runs in the directory of that write, since the credentials may not be valid elsewhere.
    """

    def __init__(self) -> None:
        self._write_capabilities = ProbeCache[WriteCapabilities]()
        self._name_results = {name_class: ProbeCache[_NameResult]() for name_class in _NAME_CLASSES}
        self.has_precise_etags = False
        """False until a write has run the probe. Read paths use it, since they must not write."""

    def get_write_capabilities(self, dav: DavClient, directory: str) -> WriteCapabilities:
        capabilities = self._write_capabilities.get_result(lambda: _probe_writes(dav, directory))
        self.has_precise_etags = capabilities.has_precise_etags
        return capabilities

    def require_storable_path(self, dav: DavClient, directory: str, path: str) -> None:
        """Raise Invalid if the store would reject, alter or not list a component of `path`."""
        for name in filterfalse(_is_plain_name, path.split("/")):
            for name_class in _NAME_CLASSES:
                if (
                    re.search(name_class.pattern, name.encode(errors="surrogatepass"))
                    and self._get_name_result(dav, directory, name_class) is not _NameResult.STORED
                ):
                    raise Invalid(
                        f"the WebDAV store cannot store and list names with {name_class.description}"
                    )

    def find_unlisted_name_class(self, dav: DavClient, directory: str) -> str | None:
        """Return the description of a class of names that the store omits from listings, if there is one."""
        for name_class in _NAME_CLASSES:
            if name_class.is_store_metadata:
                continue
            if self._get_name_result(dav, directory, name_class) is _NameResult.UNLISTED:
                return name_class.description
        return None

    def list_capabilities(self, dav: DavClient) -> Iterator[Capability]:
        """Run every test in the export's root and yield the results."""
        for field_name, is_supported in self.get_write_capabilities(dav, "/")._asdict().items():
            label, consequence = _WRITE_CAPABILITY_LABELS[field_name]
            yield Capability(label, is_supported, "" if is_supported else consequence)
        # No request shows whether the store checks and renames in one step. Apache does not.
        yield Capability("atomic no-replace", None, "gftpd's path lock serializes its writers")
        is_complete = self.find_unlisted_name_class(dav, "/") is None
        yield Capability(
            "complete listings", is_complete, "" if is_complete else "directory removal is rejected"
        )
        for name_class in _NAME_CLASSES:
            is_stored = self._get_name_result(dav, "/", name_class) is _NameResult.STORED
            yield Capability(
                f"names with {name_class.description}", is_stored, "" if is_stored else "rejected"
            )

    def _get_name_result(self, dav: DavClient, directory: str, name_class: _NameClass) -> _NameResult:
        return self._name_results[name_class].get_result(
            lambda: _probe_name(dav, directory, name_class.sample)
        )


@contextmanager
def _make_scratch_directory(dav: DavClient, parent: str) -> Iterator[str]:
    """Create a directory in `parent`, and delete it afterwards.

    A failed deletion is raised, so that results obtained while the store was failing are not cached.
    """
    dav.require_directory(parent)
    path = make_temporary_path(join(parent, "probe"))
    dav.make_collection(path)
    try:
        yield path
    except OSError:
        with suppress(OSError):
            dav.delete_tree(path)
        raise
    dav.delete_tree(path)


def _probe_name(dav: DavClient, parent: str, name: str) -> _NameResult:
    with _make_scratch_directory(dav, parent) as scratch_directory:
        staging_path, directory = join(scratch_directory, "staging"), join(scratch_directory, "first")
        dav.put(staging_path, b"name")
        dav.make_collection(directory)
        with _suppress_rejection():
            # PUT fails cleanly for an invalid name, whereas a failed MOVE corrupts rclone's directory cache.
            dav.put(join(directory, name), b"name")
            dav.delete_resource(join(directory, name))
            dav.move_resource(staging_path, join(directory, name), overwrite=False)
            with _suppress_rejection():
                # Under a new path, the directory is listed from storage and not from the store's cache.
                dav.move_resource(directory + "/", join(scratch_directory, "second/"), overwrite=False)
                directory = join(scratch_directory, "second")
            listed_names = [entry.name for entry in dav.list_directory(directory)]
            if not listed_names:
                return _NameResult.UNLISTED
            if listed_names == [name] and b"".join(dav.read_file(join(directory, name))) == b"name":
                return _NameResult.STORED
        return _NameResult.REJECTED_OR_ALTERED


def _probe_writes(dav: DavClient, parent: str) -> WriteCapabilities:
    with _make_scratch_directory(dav, parent) as directory:
        path, other_path = join(directory, "a"), join(directory, "b")
        data = os.urandom(16)
        dav.put(other_path, data)
        staged_etag = dav.download_checksum(other_path).etag
        dav.move_resource(other_path, path, overwrite=False)
        if b"".join(dav.read_file(path)) != data:
            raise Failure("the WebDAV store does not return the bytes that were uploaded")
        move_keeps_etag = bool(staged_etag) and staged_etag == _get_resource(dav, path).etag
        reports_adler32 = _probe_digest(dav, path, data)
        can_overwrite, has_precise_etags = _probe_overwrite(dav, path, other_path)
        return WriteCapabilities(
            can_overwrite=can_overwrite,
            has_precise_etags=has_precise_etags,
            honors_no_overwrite=_probe_no_overwrite(dav, path, other_path),
            protects_directories=_probe_move_onto_directory(dav, other_path, join(directory, "directory")),
            move_keeps_etag=move_keeps_etag,
            failed_move_keeps_target=_probe_failed_move(dav, join(directory, "missing"), path),
            verifies_content_md5=_probe_content_md5(dav, join(directory, "md5")),
            reports_adler32=reports_adler32,
            accepts_chunked_put=_probe_chunked_put(dav, join(directory, "chunked")),
        )


def _probe_digest(dav: DavClient, path: str, data: bytes) -> bool:
    with _suppress_rejection():
        return fetch_digest(dav.http, dav.http.get_url(path), "adler32") == f"{adler32(data):08x}"
    return False


def _probe_overwrite(dav: DavClient, path: str, other_path: str) -> tuple[bool, bool]:
    """Return whether MOVE replaces a file and its version, and whether ETags differ within one second."""
    for _ in range(_MAX_ETAG_PROBE_ATTEMPTS):
        dav.put(path, b"old")
        time.sleep(2 * CLOCK_TICK_SECONDS)
        dav.put(other_path, b"new")
        old_file = _get_resource(dav, path)
        with _suppress_rejection():
            dav.move_resource(other_path, path, overwrite=True)
        if b"".join(dav.read_file(path)) != b"new":
            return False, False
        new_file = _get_resource(dav, path)
        if new_file.mtime == old_file.mtime:
            has_precise_etags = new_file.etag != old_file.etag
            return has_precise_etags or new_file.mtime != 0, has_precise_etags
    return True, False


def _probe_no_overwrite(dav: DavClient, path: str, other_path: str) -> bool:
    dav.put(other_path, b"must not replace")
    with _suppress_rejection():
        dav.move_resource(other_path, path, overwrite=False)
    return dav.find_resource(other_path) is not None


def _probe_move_onto_directory(dav: DavClient, path: str, directory: str) -> bool:
    """Return whether Overwrite: F rejects the target `directory`. lighttpd moves the file into it."""
    dav.put(path, b"must not enter")
    dav.make_collection(directory)
    with _suppress_rejection():
        try:
            dav.move_resource(path, directory, overwrite=False)
        except FileExistsError:
            return dav.find_resource(path) is not None
    return False


def _probe_failed_move(dav: DavClient, missing_path: str, target: str) -> bool:
    with _suppress_rejection():
        dav.move_resource(missing_path, target, overwrite=True)
    return dav.find_resource(target) is not None


def _probe_content_md5(dav: DavClient, path: str) -> bool:
    with _suppress_rejection():
        dav.http.send_request(
            "PUT", dav.http.get_url(path), make_content_md5_header(b"expected"), b"corrupted"
        )
        return False
    return True


def _probe_chunked_put(dav: DavClient, path: str) -> bool:
    """Return whether a PUT of unknown length works. Some stores accept it and store nothing."""
    try:
        if dav.resolve_upload_url(path) != dav.http.get_url(path):
            return False  # A redirect may be valid for one PUT only.
        dav.http.send_request("PUT", dav.http.get_url(path), body=iter([b"chunk"]))
    except (Unsupported, Invalid, Unavailable):
        return False
    resource = dav.find_resource(path)
    return resource is not None and resource.size == len(b"chunk")


def _get_resource(dav: DavClient, path: str) -> Resource:
    if (resource := dav.find_resource(path)) is None:
        raise Failure("the WebDAV store does not find a file that was just uploaded")
    return resource


@contextmanager
def _suppress_rejection() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_transient(error):
            raise
