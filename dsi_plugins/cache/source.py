"""Reads a file from its cache entry, and fills the absent blocks from the store."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

from dsi_plugins.cache.directory import CacheDirectory
from dsi_plugins.cache.entry import BLOCK_BYTES, CacheEntry
from gftpd.dsi import Bytes, Failure, ForwardingSource, Source

_READ_BYTES = 256 << 10  # stays in the CPU cache on its way to a socket or a checksum


class CachedSource(ForwardingSource):
    """Other downloads see the blocks that this one fills only after `inner.verify` has succeeded."""

    def __init__(self, inner: Source, directory: CacheDirectory, entry: CacheEntry, may_fill: bool) -> None:
        super().__init__(inner)
        self._directory, self._entry, self._may_fill = directory, entry, may_fill
        self._filled_blocks: set[int] = set()
        self._verified_blocks: set[int] = set()
        self._has_read_store = False
        if all(self._get_presence(range(entry.block_count))):
            self.fileno, self.piece_size, self.read_ahead = entry.fd, Source.piece_size, 0

    def read(self, offset: int, length: int) -> Iterator[Bytes]:
        end = offset + length
        blocks = range(offset // BLOCK_BYTES, -(-end // BLOCK_BYTES) if length else 0)
        first_index = blocks.start
        for is_present, flags in groupby(self._get_presence(blocks)):
            run = range(first_index, first_index := first_index + len(list(flags)))
            run_end = min(run.stop * BLOCK_BYTES, end)
            if is_present:
                yield from self._read_entry(offset, run_end)
            elif self._may_fill and self._entry.lock_absent_blocks(run):
                yield from self._fill_blocks(run, offset, run_end)
            else:
                yield from self._read_store(offset, run_end)
            offset = run_end

    def verify(self) -> None:
        """Verify what was read from the store. The entry's other blocks are known to be of `version`."""
        filled_blocks = self._filled_blocks.copy()
        if self._has_read_store:
            self.inner.verify()
        self._verified_blocks = filled_blocks

    def close(self) -> None:
        try:
            self.inner.close()
        finally:
            with suppress(OSError):
                if self._verified_blocks:
                    self._entry.publish_blocks(self._verified_blocks)
            self._entry.close()
            if self._filled_blocks:
                self._directory.recheck_space()

    def _get_presence(self, blocks: range) -> list[bool]:
        try:
            flags = self._entry.read_flags(blocks)
        except OSError:
            flags = bytes(len(blocks))
        return [flag == 1 or index in self._filled_blocks for index, flag in zip(blocks, flags, strict=True)]

    def _read_entry(self, offset: int, end: int) -> Iterator[Bytes]:
        with suppress(OSError):
            while offset < end and (data := os.pread(self._entry.fd, min(end - offset, _READ_BYTES), offset)):
                offset += len(data)
                yield data
        if offset < end:  # the cache's disk has failed
            yield from self._read_store(offset, end)

    def _read_store(self, offset: int, end: int) -> Iterator[Bytes]:
        self._has_read_store = True
        return iter(self.inner.read(offset, end - offset))

    def _fill_blocks(self, blocks: range, offset: int, end: int) -> Iterator[Bytes]:
        """Copy the locked `blocks` into the entry, and yield their bytes from `offset` to `end`."""
        position = written_end = blocks.start * BLOCK_BYTES
        blocks_end = min(blocks.stop * BLOCK_BYTES, self.size)
        for chunk in self._read_store(position, blocks_end):
            data = memoryview(chunk)
            if position + len(data) > blocks_end:
                raise Failure("the storage returned more bytes than were requested")
            if position == written_end:
                written_end += self._write_entry(position, data)
            yield data[max(offset - position, 0) : max(end - position, 0)]
            position += len(data)
        filled_stop = blocks.stop if written_end == blocks_end else written_end // BLOCK_BYTES
        self._filled_blocks.update(range(blocks.start, filled_stop))

    def _write_entry(self, offset: int, data: memoryview) -> int:
        """Write as much of `data` as the cache has space for, and return that number of bytes."""
        for start in range(0, len(data), BLOCK_BYTES):
            part = data[start : start + BLOCK_BYTES]
            if not (self._directory.reserve_space(len(part)) and self._entry.try_write(offset + start, part)):
                self._may_fill = False
                return start
        return len(data)
