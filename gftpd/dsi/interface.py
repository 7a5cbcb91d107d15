"""The classes that a plugin derives from. Every method may block, and is called on a worker thread."""

import errno
import secrets
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Any, ClassVar, Generic, get_args, get_origin

from typing_extensions import TypeVar

from gftpd.dsi.blocking import BlockingInterface
from gftpd.dsi.commands import Command
from gftpd.dsi.data_types import (
    STAGE_PREFIX,
    Capability,
    Entry,
    FileContent,
    Identity,
    Options,
    SiteCommand,
    Space,
    TransferEvent,
    Upload,
)
from gftpd.dsi.entry_batch import EntryBatch
from gftpd.dsi.errors import Denied, Failure, Invalid, Unsupported
from gftpd.dsi.tape import Locality, map_paths, unwrap_result

Bytes = bytes | bytearray | memoryview
OptionsType = TypeVar("OptionsType", bound=Options, default=Any)


class Source(BlockingInterface):
    """One version of a file, open for reading."""

    size: int
    version: str = ""
    """The same value as `Entry.version`. It must be equal on all stripes of one download."""
    mtime: float | None = None
    """The same value as `Entry.mtime`. If it is set, an HTTP GET needs no `stat` call."""
    stable_time: float = 0.0
    """The `time.monotonic` value until which a write could leave `version` unchanged."""
    has_weak_version: bool = False
    """True if `version` is only a size and a whole-second time, so that a renamed file may share it."""
    fileno: int | None = None
    """A descriptor of a file with exactly this content, if there is one. The core then uses sendfile."""
    is_offline: bool = False
    """True if the data is only on tape. `read` then raises `Offline`, and the other members still work."""
    piece_size: int = 8 << 20
    """The length of one `read`. A store without ranged reads sets it to `size`."""
    read_ahead: int = 0
    """How many reads of `piece_size` bytes to prefetch into memory concurrently, if the store is slow.

    While the store is fast, a single `read` may cover `read_ahead` times `piece_size` bytes instead.
    """

    @abstractmethod
    def read(self, offset: int, length: int) -> Iterable[Bytes]:
        """Yield `length` bytes from `offset`, in chunks of any size. Several threads may read at once."""

    def verify(self) -> None:
        """Raise `Changed` if what was read may not all be of `version`. Called after the last read."""

    def checksum(self, algorithm: str) -> str | None:
        """Return this version's stored checksum in lower-case hex, or None. `algorithm` is e.g. "md5"."""
        return None

    def remember(self, algorithm: str, value: str) -> None:
        """Store a checksum that the core has computed, bound to this version, if that is cheap."""

    def close(self) -> None:
        """Release the file. Called exactly once."""


class Order(Enum):
    """The order of writes that a sink accepts. The core reorders incoming blocks to match."""

    ANY = auto()
    """Any bytes at any offset, from several threads. Other nodes join the upload by its resume token."""
    PARTS = auto()
    """Whole parts as `Sink.part` defines them, each once, from several threads. The last may be short."""
    SEQUENTIAL = auto()
    """One write after another, each starting where the last ended."""


class Sink(BlockingInterface):
    """An upload in progress, invisible to readers. It ends by `commit`, `abort` or `suspend`."""

    order: Order = Order.SEQUENTIAL
    token: str | None = None
    """The resume token from which `recv` can reopen this upload on any node. Set by the end of `sync`."""
    replaced_size: int = 0
    """With `DSI.reports_space_changes`, `commit` sets it to the size of the file that it replaced."""
    published_version: str | None = None
    """The new file's `Entry.version`. If `commit` sets it, an HTTP PUT needs no `stat` call."""

    @abstractmethod
    def write(self, offset: int, data: Bytes) -> None:
        """Write all of `data`. The buffer is reused afterwards, unless it holds a short last part."""

    def part(self, offset: int) -> range:
        """For `Order.PARTS`, return the range of the part that contains `offset`, also after a resume."""
        raise NotImplementedError

    def sync(self) -> None:
        """Make every completed write durable. It runs concurrently with further writes.

        Restart markers depend on it, but only if there is a `token`. They never cover a short part.
        """

    @abstractmethod
    def commit(self, size: int, adler32: str | None, replace: bool) -> None:
        """Make the file durable and publish it in one step, with its checksum if the store can keep one.

        Unless `replace`, fail with EEXIST if the path exists, also in a race.
        A failure is followed by `abort`.
        """

    @abstractmethod
    def abort(self) -> None:
        """Remove the staged data and leave the published file unchanged."""

    def suspend(self) -> None:
        """Close the sink but keep its data, for a resume or the primary stripe. Requires a `token`."""


class Patch(BlockingInterface):
    """A published file that is being changed in place, for ESTO and APPE."""

    size: int
    """The size when it was opened."""
    added_bytes: int | None = None
    """How much its own writes have extended the file, if the plugin can exclude those of other patches."""

    @abstractmethod
    def write(self, offset: int, data: Bytes) -> None:
        """Write all of `data` at `offset`, as `Sink.write` does under `Order.ANY`."""

    @abstractmethod
    def sync(self) -> None:
        """Make every completed write durable."""

    @abstractmethod
    def close(self) -> None:
        """Release the file. Called exactly once."""


class DSI(BlockingInterface, Generic[OptionsType]):
    """A kind of storage. Each node makes one instance per export and calls it from many threads.

    Deriving from `DSI[Settings]` sets `options_type`, and gives `self.options` that static type.
    """

    options_type: ClassVar[type[Options]] = Options
    needs_read_lock: bool = False
    """True if a reader could see an incomplete commit or rename. `stat` and `send` then wait for it."""
    reports_space_changes: bool = False
    """True if commits and commands report the bytes that they free. Otherwise the core calls `stat` first."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "options_type" in vars(cls):
            return
        for base in vars(cls).get("__orig_bases__", ()):
            if (origin := get_origin(base)) and issubclass(origin, DSI):
                for argument in get_args(base):
                    if isinstance(argument, type) and issubclass(argument, Options):
                        cls.options_type = argument

    def __init__(self, options: OptionsType) -> None:
        """Store the options and create pools. Do not contact the store, which may be unavailable."""
        self.options = options

    @classmethod
    def is_process_local(cls, options: OptionsType) -> bool:
        """Return True if each process would have its own files. gftpd then allows only one data node."""
        return False

    @classmethod
    def get_site_commands(cls, options: OptionsType) -> Sequence[SiteCommand]:
        """Return the commands that `run_site_command` implements. The front end calls this, so do no I/O."""
        return ()

    def init(self, identity: Identity) -> "DSI":
        """Start a session, cheaply, and return the object that serves it."""
        return self

    def destroy(self) -> None:
        """End a session. Called on what `init` returned."""

    def close(self) -> None:
        """Release the pools: the export was changed or removed, and its last session has ended."""

    def start_background_tasks(self) -> None:
        """Start the plugin's own threads, unless they are running. `close` stops them.

        A data node calls it when the export enters service. Tools such as `gftpd check` do not.
        """

    def set_remote_writers(self, has_remote_writers: bool) -> None:
        """Learn whether gftpd nodes on other hosts may change this export, which a local cache cannot see."""

    def probe(self, writable: bool) -> Sequence[Capability]:
        """Test the behaviours of the store that the plugin relies on. Write nothing unless `writable`.

        `gftpd check` prints the result. A plugin runs the same tests itself, once, before it needs them.
        """
        return ()

    def check_writable(self) -> None:
        """Raise OSError if uploads to this export cannot succeed. The health check calls it periodically.

        The default stages one byte and aborts. It ignores `Denied`, which may concern only this identity.
        """
        stage = STAGE_PREFIX + secrets.token_hex(12)
        with suppress(Denied, Invalid, Unsupported):
            sink = self.recv(f"/{stage}-check", Upload(stage, 1))
            try:
                sink.write(0, b"\0")
            finally:
                sink.abort()

    def get_storage_id(self) -> str | None:
        """Return what identifies the storage behind this export, such as a mount point, if it can change."""
        return None

    def pin_storage_id(self, storage_id: str) -> None:
        """Raise `Unavailable` from every later call while the storage's id differs from `storage_id`."""

    def without_link_following(self) -> "DSI":
        """Return a view of this session that raises `SymbolicLinkError` instead of following a link.

        gftpd then authorizes the link's target and repeats the call with that path.
        """
        return self

    @abstractmethod
    def stat(self, path: str) -> Entry:
        """Describe a file or directory, or raise `FileNotFoundError`."""

    @abstractmethod
    def listdir(self, path: str) -> Iterator[Entry]:
        """Yield a directory's entries in any order, without keeping them all in memory."""

    @abstractmethod
    def send(self, path: str) -> Source:
        """Open the file's current version. EISDIR for a directory."""

    def list_batches(self, path: str, unused_fields: frozenset[str]) -> Iterator[EntryBatch]:
        """Yield the entries of `listdir` by column. The caller ignores the fields in `unused_fields`."""
        return EntryBatch.from_entries(self.listdir(path))

    def read_small_files(
        self, paths: Sequence[str], max_bytes: int, byte_range: tuple[int, int] | None
    ) -> Sequence[FileContent]:
        """Return any number of the leading `paths`, each from one version, with at most `max_bytes` together.

        `byte_range` is the start and end offset to read instead of the whole file. Stop without an error at
        a file that fails, is a link, or ends before the range does: gftpd repeats it with `send`.
        """
        return ()

    def scan_directory(self, path: str) -> Iterator[tuple[str, int | None]]:
        """Yield each entry's name and size. A directory has the size None, and a link to a file 0."""
        for entry in self.listdir(path):
            if not entry.is_dir:
                yield entry.name, 0 if entry.link else entry.size
            elif not entry.link:
                yield entry.name, None

    def list_special_names(self, path: str) -> Sequence[str]:
        """Return the names of a directory's links and special files, which a recursive delete removes."""
        return ()

    def open_for_scrub(self, path: str) -> Source:
        """Like `send`, but bypass caches. `Source.checksum` must be a stored value, never a computed one."""
        return self.send(path)

    def recv(self, path: str, upload: Upload) -> Sink:
        """Begin a staged upload, or reopen the one of `upload.token` (ENOENT if it no longer exists)."""
        raise Unsupported("this storage is read-only")

    def patch(self, path: str, exclusive: bool) -> Patch:
        """Open a file for in-place writes, creating it if it is missing. An append sets `exclusive`."""
        raise Unsupported("this storage cannot change a file in place")

    def command(self, command: Command) -> Space | None:
        """Run `command` durably. Pass an unsupported command to this default."""
        raise Unsupported(f"this storage has no {type(command).__name__} command")

    def run_site_command(self, name: str, path: str, arguments: Sequence[str]) -> str:
        """Run the command `name` of `get_site_commands` on `path`, and return the text of the reply."""
        raise Unsupported(f"this storage has no SITE {name} command")

    def get_localities(self, paths: Sequence[str]) -> Sequence[Locality | OSError]:
        """Return the locality or the error of each file, without recalling any. EISDIR for a directory."""

        def get_disk_locality(path: str) -> Locality:
            entry = self.stat(path)
            if entry.is_dir:
                raise Failure(errno=errno.EISDIR)
            return Locality.DISK if entry.size else Locality.EMPTY

        return map_paths(get_disk_locality, paths)

    def recall_files(self, paths: Sequence[str], pin_seconds: float) -> Sequence[bool | OSError]:
        """Start recalling each offline file, without waiting. Return whether it is online, or its error.

        An online file is to stay online for `pin_seconds`. The core repeats the call, on any node, for
        each file whose result is False or `Unavailable`.
        """

        def is_online(path: str) -> bool:
            return unwrap_result(localities[path]) not in (Locality.TAPE, Locality.LOST)

        localities = dict(zip(paths, self.get_localities(paths), strict=True))
        return map_paths(is_online, paths)

    def release_files(self, paths: Sequence[str]) -> Sequence[OSError | None]:
        """End the pin of each file, since no request needs it online. An archived one may be evicted."""
        return [None] * len(paths)

    def cancel_recalls(self, paths: Sequence[str]) -> Sequence[OSError | None]:
        """Stop the recall of each file, if it has one that can be stopped, since no request waits for it."""
        return [None] * len(paths)

    def trev(self, event: TransferEvent) -> None:
        """Handle the start, progress or end of a transfer."""


Module = Callable[[Source, str], Source]
"""A data processing module: from an open file and the client's arguments, the bytes to send instead.

The core verifies and closes both sources.
"""
