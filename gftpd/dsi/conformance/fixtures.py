"""A subclass defines `dsi`, and may override `second_dsi`, `identity`, `samples` and `commit_lock`."""

import errno
import posixpath
import threading
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from itertools import islice

import pytest

from gftpd.dsi import DSI, STAGE_PREFIX, Delete, Identity, MakeDirectory, Order, RemoveDirectory, Unsupported
from gftpd.dsi.conformance.driver import WRITE_BYTES, Driver, make_random_bytes

MAX_SAMPLE_BYTES = 32 << 20
ATOMIC_NO_REPLACE = "atomic no-replace"


class Fixtures:
    @pytest.fixture
    def second_dsi(self, dsi: DSI) -> Iterator[DSI]:
        """A second plugin instance, as another node would create it."""
        with closing(type(dsi)(dsi.options)) as second:
            yield second

    @pytest.fixture
    def identity(self) -> Identity:
        return Identity("conformance")

    @pytest.fixture
    def samples(self, store: Driver) -> dict[str, bytes]:
        """Paths and contents of files in a read-only store. By default, up to three, read by the plugin."""
        return {path: store.get(path) for path in islice(_find_sample_paths(store, "/"), 3)}

    @pytest.fixture
    def commit_lock(self, store: Driver, scratch: str) -> AbstractContextManager[object]:
        """The lock that concurrent no-replace commits hold, in place of the core's path lock.

        It does nothing, unless `DSI.probe` lists `ATOMIC_NO_REPLACE` as unsupported or untested.
        """
        needs_lock = any(
            capability.name == ATOMIC_NO_REPLACE and not capability.is_supported
            for capability in store.dsi.probe(writable=True)
        )
        return threading.Lock() if needs_lock else nullcontext()

    @pytest.fixture
    def store(self, dsi: DSI, identity: Identity) -> Iterator[Driver]:
        with _open_session(dsi, identity) as driver:
            yield driver

    @pytest.fixture
    def other_node(self, second_dsi: DSI, identity: Identity) -> Iterator[Driver]:
        with _open_session(second_dsi, identity) as driver:
            yield driver

    @pytest.fixture
    def scratch_if_writable(self, store: Driver) -> Iterator[str | None]:
        path = f"/conformance-{uuid.uuid4().hex[:12]}"
        try:
            with suppress(Unsupported):  # Directories may be implied by file paths.
                store.dsi.command(MakeDirectory(path))
            with store.open_upload(f"{path}/probe"):
                is_writable = True
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EROFS):
                raise
            is_writable = False
        yield path if is_writable else None
        _remove_tree(store, path)

    @pytest.fixture
    def scratch(self, scratch_if_writable: str | None) -> str:
        return scratch_if_writable or pytest.skip("this storage is read-only")

    @pytest.fixture
    def path(self, scratch: str) -> str:
        """A path in the scratch directory that does not exist."""
        return f"{scratch}/file"

    @pytest.fixture
    def data(self, store: Driver, path: str) -> bytes:
        """Content that takes several writes, of which the last is short."""
        with store.open_upload(path) as probe:
            size = len(probe.sink.part(0)) * 2 if probe.sink.order is Order.PARTS else WRITE_BYTES * 8
        return make_random_bytes(size + 1234)

    @pytest.fixture
    def files(
        self, request: pytest.FixtureRequest, store: Driver, scratch_if_writable: str | None
    ) -> dict[str, bytes]:
        """Paths and contents of existing files: an uploaded one, or `samples` if the store is read-only."""
        if scratch_if_writable is None:
            samples: dict[str, bytes] = request.getfixturevalue("samples")
            return samples or pytest.skip("this storage has no file to read")
        path, data = f"{scratch_if_writable}/sample", make_random_bytes(300_007)
        store.put(path, data)
        return {path: data}


@contextmanager
def _open_session(dsi: DSI, identity: Identity) -> Iterator[Driver]:
    session = dsi.init(identity)
    try:
        yield Driver(session)
    finally:
        session.destroy()


def _find_sample_paths(store: Driver, directory: str) -> Iterator[str]:
    for entry in list(islice(store.dsi.listdir(directory), 100)):
        path = posixpath.join(directory, entry.name)
        if entry.is_dir and entry.link is None:
            yield from _find_sample_paths(store, path)
        elif not entry.is_dir and 0 < entry.size <= MAX_SAMPLE_BYTES:
            yield path


def _remove_tree(store: Driver, directory: str) -> None:
    """Delete the files below `directory`, and the directories too if the plugin supports that."""
    with suppress(FileNotFoundError, Unsupported):
        # Links are deleted first: a plugin may omit a dangling link from its listing.
        for entry in sorted(store.dsi.listdir(directory), key=lambda entry: entry.link is None):
            path = f"{directory}/{entry.name}"
            if entry.is_dir and entry.link is None:
                _remove_tree(store, path)
            elif not entry.name.startswith(STAGE_PREFIX):
                store.dsi.command(Delete(path))
        # A subdirectory remains if the plugin rejects RemoveDirectory as unsupported.
        remaining_entries = list(store.dsi.listdir(directory))
        if not any(entry.is_dir and not entry.name.startswith(STAGE_PREFIX) for entry in remaining_entries):
            store.dsi.command(RemoveDirectory(directory))
