"""The values that pass between the core and a plugin.

A path is absolute within its export and already normalised: "/" or "/a/b", with no "." or "..".
Bytes that are not UTF-8 appear as surrogate escapes, as in `os.fsdecode`.
"""

from enum import StrEnum

from msgspec import Struct

STAGE_PREFIX = ".gftpd-"
"""Names with this prefix are reserved for staged data. The core rejects them and omits them in listings."""


class Options(Struct, frozen=True, forbid_unknown_fields=True):
    """Base of a plugin's settings. The export's `options` table is checked against the subclass's fields."""


class Identity(Struct, frozen=True):
    """The authenticated client of a session."""

    user: str
    """The mapped account, or "anonymous"."""
    subject: str = ""
    """The certificate subject, Kerberos principal or token subject."""
    groups: tuple[str, ...] = ()
    credential: bytes | None = None
    """The delegated proxy as PEM: certificate, key, chain."""

    def __repr__(self) -> str:
        return f"Identity({self.user!r}, {self.subject!r})"  # omits the private key


class Entry(Struct, frozen=True):
    """A file or directory. Omit the fields that the store does not provide."""

    name: str
    is_dir: bool = False
    size: int = 0
    mtime: float = 0.0
    version: str = ""
    """Changes whenever the content does, and is the same on every node, like an ETag."""
    mode: int | None = None
    """Permission bits only."""
    uid: int | None = None
    gid: int | None = None
    unique: str | None = None
    """The same for two paths only if they are one object. Clients use it to detect cycles."""
    link: str | None = None
    """For a symbolic link, the path of its target. The other fields describe that target."""


class Upload(Struct, frozen=True):
    """The parameters of `DSI.recv`."""

    stage: str
    """The name of the staged upload. It starts with `STAGE_PREFIX`, and is a valid file name."""
    size: int | None = None
    """The size of the whole file, if the client announced it."""
    token: str | None = None
    """`Sink.token` of the staged upload to reopen, to resume it or to join it as another stripe."""
    replace: bool = True
    """False if `Sink.commit` may get `replace=False`. If that cannot be atomic, `recv` raises."""
    is_secondary_stripe: bool = False
    """True if `token` names an upload that is running on another node, which alone commits it."""
    archive_metadata: str | None = None
    """The JSON text of the client's `ArchiveMetadata` header, with hints for a tape system."""


class FileContent(Struct, frozen=True):
    """One result of `DSI.read_small_files`."""

    entry: Entry
    """The size, mtime and version of the whole file."""
    data: bytes


class SmallUpload(Struct, frozen=True):
    """One file for `LockingDSI.store_small_files`."""

    path: str
    stage: str
    """The same as `Upload.stage`."""
    data: memoryview
    adler32: str


class StoredFile(Struct, frozen=True):
    """One result of `LockingDSI.store_small_files`."""

    version: str
    replaced_size: int = 0


class Capability(Struct, frozen=True):
    """One result of `DSI.probe`: a behaviour of the store that the plugin relies on."""

    name: str
    is_supported: bool | None
    """None if it was not tested, as on a read-only export."""
    detail: str = ""
    """The consequence: how the plugin adapts, or which operation it rejects."""


class SiteCommand(Struct, frozen=True):
    """A plugin's own GridFTP command: `SITE NAME ARGUMENT... PATH`."""

    name: str
    """Upper-case letters, digits, "-" and "_"."""
    argument_count: int = 0
    """The number of words between the name and the path."""
    is_read_only: bool = False
    """True if a read grant suffices. Otherwise it needs a write grant, and write-once exports reject it."""


class Space(Struct, frozen=True):
    """Used and free bytes, or as the result of a command that changes files, the change in each."""

    used: int
    free: int

    @classmethod
    def from_freed_bytes(cls, byte_count: int) -> "Space":
        return cls(-byte_count, byte_count)


class Direction(StrEnum):
    SEND = "send"
    RECEIVE = "receive"


class Phase(StrEnum):
    STARTED = "started"
    PROGRESS = "progress"
    FINISHED = "finished"
    ABORTED = "aborted"


class TransferEvent(Struct, frozen=True):
    """One STARTED before `send` or `recv`, any number of PROGRESS, then one FINISHED or ABORTED."""

    phase: Phase
    transfer: int
    """The transfer's id, which is the same in all its events."""
    direction: Direction
    path: str
    moved: int = 0
    """The number of bytes transferred so far."""
