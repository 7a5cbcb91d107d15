"""Calls a plugin as the core does, including transfer events."""

import errno
import itertools
import os
import random
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import pytest

from gftpd.dsi import (
    DSI,
    STAGE_PREFIX,
    Command,
    Direction,
    Order,
    Phase,
    Sink,
    Source,
    Space,
    TransferEvent,
    Unsupported,
    Upload,
)

WRITE_BYTES = 70_001  # Not a multiple of any page or buffer size.

_transfer_ids = itertools.count(1)


class _Content(bytes):
    """Bytes that are not iterable. Under -v or in CI, pytest diffs iterables, which can take minutes."""

    __iter__ = None  # type: ignore[assignment]


def make_random_bytes(size: int, seed: int = 0) -> bytes:
    return _Content(random.Random(seed).randbytes(size))


def compute_adler32(data: bytes) -> str:
    return f"{zlib.adler32(data):08x}"


def make_staging_name() -> str:
    return STAGE_PREFIX + uuid.uuid4().hex


def get_errno(error: OSError) -> int | None:
    """Return the errno of `error`, or the one that its class implies, as for `FileNotFoundError(path)`."""
    implied = (code for code in errno.errorcode if type(OSError(code, "")) is type(error) is not OSError)
    return error.errno or next(implied, None)


@contextmanager
def raises_errno(*codes: int) -> Iterator[None]:
    with pytest.raises(OSError) as caught:
        yield
    assert get_errno(caught.value) in codes, f"expected {os.strerror(codes[0])!r}, got {caught.value!r}"


@contextmanager
def skip_if_unsupported() -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        pytest.skip(str(error))


def read_source(source: Source, offset: int = 0, length: int | None = None) -> bytes:
    end = source.size if length is None else offset + length
    data = bytearray()
    for start in range(offset, end, source.piece_size or 1):
        for chunk in source.read(start, min(source.piece_size, end - start)):
            data += chunk
    return _Content(data)


class OpenUpload:
    """An upload's sink, and whether it is still open."""

    def __init__(self, sink: Sink, stage: str) -> None:
        self.sink = sink
        self.stage = stage
        self.is_open = True
        self.is_published = False

    def get_write_ranges(self, size: int) -> list[range]:
        """Return the byte range of each write for a file of `size` bytes, in order."""
        ranges: list[range] = []
        offset = 0
        while offset < size:
            stop = self.sink.part(offset).stop if self.sink.order is Order.PARTS else offset + WRITE_BYTES
            assert stop > offset, "Sink.part(offset) must contain offset"
            ranges.append(range(offset, min(stop, size)))
            offset = stop
        return ranges

    def write(self, data: bytes, ranges: Iterable[range] | None = None) -> None:
        for byte_range in self.get_write_ranges(len(data)) if ranges is None else ranges:
            buffer = bytearray(data[byte_range.start : byte_range.stop])
            self.sink.write(byte_range.start, memoryview(buffer))
            if self.sink.order is not Order.PARTS or byte_range == self.sink.part(byte_range.start):
                buffer[:] = bytes(len(buffer))  # The core reuses all but a short last part.

    def commit(self, data: bytes, replace: bool = True, with_checksum: bool = True) -> None:
        self.sink.commit(len(data), compute_adler32(data) if with_checksum else None, replace)
        self.is_open = False
        self.is_published = True

    def abort(self) -> None:
        self.is_open = False
        self.sink.abort()

    def sync_for_token(self) -> str:
        self.sink.sync()
        if self.sink.token is None:
            pytest.skip("the sink has no resume token")
        return self.sink.token

    def suspend(self) -> None:
        self.is_open = False
        self.sink.suspend()


class Driver:
    """One plugin session."""

    def __init__(self, session: DSI) -> None:
        self.dsi = session

    @contextmanager
    def open_source(self, path: str) -> Iterator[Source]:
        with self._emit_events(Direction.SEND, path):
            source = self.dsi.send(path)
            try:
                yield source
            finally:
                source.close()

    @contextmanager
    def open_upload(self, path: str, upload: Upload | None = None) -> Iterator[OpenUpload]:
        """Yield an open upload, and abort it afterwards unless the caller has ended it."""
        upload = upload or Upload(make_staging_name())
        with suppress(_NotPublishedError), self._emit_events(Direction.RECEIVE, path):
            open_upload = OpenUpload(self.dsi.recv(path, upload), upload.stage)
            try:
                yield open_upload
            finally:
                if open_upload.is_open:
                    open_upload.abort()
            if not open_upload.is_published:
                raise _NotPublishedError

    def get(self, path: str) -> bytes:
        with self.open_source(path) as source:
            data = read_source(source)
            source.verify()
        return data

    def put(self, path: str, data: bytes, with_checksum: bool = True) -> None:
        with self.open_upload(path, Upload(make_staging_name(), len(data))) as open_upload:
            open_upload.write(data)
            open_upload.commit(data, with_checksum=with_checksum)

    def patch(self, path: str, offset: int, data: bytes) -> None:
        with self._emit_events(Direction.RECEIVE, path):
            with skip_if_unsupported():
                patch = self.dsi.patch(path, exclusive=False)
            try:
                patch.write(offset, data)
                patch.sync()
            finally:
                patch.close()

    def command(self, command: Command) -> Space | None:
        with skip_if_unsupported():
            return self.dsi.command(command)

    def list_names(self, path: str) -> list[str]:
        """Return the sorted names in the directory `path`, including any staged data that is listed."""
        return sorted(entry.name for entry in self.dsi.listdir(path))

    def list_names_if_exists(self, directory: str) -> list[str]:
        """Return the names in `directory`, which may exist only while it contains a file."""
        with suppress(FileNotFoundError):
            return self.list_names(directory)
        return []

    def assert_missing(self, path: str) -> None:
        with raises_errno(errno.ENOENT):
            self.dsi.stat(path)

    @contextmanager
    def _emit_events(self, direction: Direction, path: str) -> Iterator[None]:
        transfer_id = next(_transfer_ids)
        self.dsi.trev(TransferEvent(Phase.STARTED, transfer_id, direction, path))
        final_phase = Phase.ABORTED
        try:
            yield
            self.dsi.trev(TransferEvent(Phase.PROGRESS, transfer_id, direction, path))
            final_phase = Phase.FINISHED
        finally:
            self.dsi.trev(TransferEvent(final_phase, transfer_id, direction, path))


class _NotPublishedError(Exception):
    """Raised internally, so that an unpublished upload ends with an ABORTED event."""
