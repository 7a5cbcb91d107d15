"""Writes an upload's blocks to a sink, and tracks which bytes are stored and which are durable."""

import threading
import time
from collections.abc import Callable

from gftpd.dsi import Bytes, Order, Sink, Unsupported
from gftpd.ipc.messages import UploadParameters
from gftpd.ipc.rpc_job import RpcJob
from gftpd.net.receiving import TransferProtocolError
from gftpd.runtime.thread_pool import spawn
from gftpd.storage.assembler import PartAssembler, get_ordered_part
from gftpd.storage.checksums import Digest, compute_adler32, create_digest
from gftpd.storage.context import StorageContext
from gftpd.storage.fingerprint import UploadFingerprint
from gftpd.storage.usage import QuotaReservation
from gftpd.wire.extents import Extent, ExtentSet
from gftpd.wire.ranges import MAX_OFFSET, RangeSet

MAX_EXCESS_BYTES = 64 << 20
"""How far the data may exceed ALLO, which can be an estimate."""
MAX_EXTENTS = 100_000
_DRAIN_SECONDS = 0.5
"""How long to keep reading after a disconnect. The sender counts what is in socket buffers as sent."""

OnCheckpoint = Callable[[tuple[Extent, ...]], None]
"""A callback that takes the extents that have become durable, or none if the upload cannot be resumed."""


class UploadWriter:
    """Writes blocks to a sink from any thread, and starts checkpoints in the background.

    Its defaults are class attributes, since a writer is created for every file.
    """

    received_end = 0
    """The end of the furthest block."""
    digest: Digest | None = None
    """Computes a checksum that the client supplied and that needs the bytes in order."""
    reservation: QuotaReservation | None = None
    fingerprint: UploadFingerprint | None = None
    _assembler: PartAssembler | None = None
    _skipped_ranges: RangeSet | None = None
    """Durable bytes that are not written again, since that may fail, or invalidate their checksum."""
    _short_part: tuple[Extent, ...] = ()
    """The extent of a last part that is not full. No checkpoint includes it."""
    _stripe_extents: tuple[Extent, ...] = ()
    """What secondary stripes have made durable since the last checkpoint."""
    _unsynced_bytes = 0
    _is_finished = False

    def __init__(
        self,
        sink: Sink,
        parameters: UploadParameters,
        job: RpcJob,
        context: StorageContext,
        on_checkpoint: OnCheckpoint,
    ) -> None:
        request, expected_end = parameters.request, parameters.expected_end
        self.sink = sink
        self.durable_extents = parameters.durable_extents
        self.is_resumable = request.checkpoint_interval is not None
        self._job, self._on_checkpoint = job, on_checkpoint
        self._checkpoint_interval, self._marker_bytes = (
            request.checkpoint_interval,
            context.staging.marker_bytes,
        )
        self._origin = request.offset if parameters.is_partial else 0
        self._max_end = MAX_OFFSET if expected_end is None else expected_end + MAX_EXCESS_BYTES
        self._unsynced = ExtentSet()
        self._sync_time = time.monotonic()
        self._extents_lock, self._checkpoint_lock = threading.Lock(), threading.Lock()
        if request.checksum or sink.order is not Order.ANY or self.durable_extents:
            self._set_up_ordering(request.checksum, context)
        job.on_tick = self._start_checkpoint_if_due
        if self.is_resumable:
            job.drain_seconds = _DRAIN_SECONDS

    @property
    def accepts_any_order(self) -> bool:
        return self._assembler is None

    @property
    def has_unsynced_data(self) -> bool:
        return bool(self._unsynced or self._stripe_extents)

    def write(self, offset: int, data: Bytes) -> None:
        offset += self._origin
        end = offset + len(data)
        if end > self.received_end:
            if end > self._max_end:
                raise TransferProtocolError(f"a block ends at byte {end}, far past the announced size")
            if self.reservation:
                self.reservation.extend_to(end)
            with self._extents_lock:
                self.received_end = max(self.received_end, end)
        write_block = self._assembler.write if self._assembler else self._write_to_sink
        if self._skipped_ranges is None:
            write_block(offset, data)
        else:
            for start, stop in self._skipped_ranges.find_gaps(offset, end):
                write_block(start, memoryview(data)[start - offset : stop - offset])

    def add_stripe_extents(self, extents: tuple[Extent, ...]) -> None:
        """Include `extents`, from a secondary stripe, in the next checkpoint. Never blocks."""
        with self._extents_lock:
            self._stripe_extents += extents
        self._start_checkpoint()

    def finish_writes(self, file_size: int | None = None) -> None:
        """Wait for all background writes and checkpoints. With `file_size`, also write a short last part."""
        if self._assembler:
            self._assembler.flush_parts(file_size)
            self._assembler.release_resources()
        self._job.on_tick, self._is_finished = None, True
        with self._checkpoint_lock:
            pass

    def get_stored_extents(self) -> ExtentSet:
        """Return what all stripes and attempts have stored. Call it after `finish_writes`."""
        if self.durable_extents or self._stripe_extents or self._short_part:
            return ExtentSet(
                (*self.durable_extents, *self._stripe_extents, *self._unsynced, *self._short_part)
            )
        return self._unsynced

    def write_checkpoint(self) -> None:
        """Flush the sink, and only then report what is durable."""
        with self._extents_lock:
            extents = (*self._unsynced, *self._stripe_extents)
            self._unsynced, self._stripe_extents, self._unsynced_bytes = ExtentSet(), (), 0
        try:
            self.sink.sync()
        except BaseException:
            self.is_resumable = False  # a second fsync would succeed without the pages that the first lost
            raise
        self._sync_time = time.monotonic()
        if self.is_resumable and self.sink.token is not None:
            self.durable_extents = tuple(ExtentSet((*self.durable_extents, *extents)))
            self._on_checkpoint(tuple(ExtentSet(extents)))
        else:
            with self._extents_lock:
                self._unsynced.update(extents)
            self._on_checkpoint(())

    def _set_up_ordering(self, checksum: tuple[str, str] | None, context: StorageContext) -> None:
        sink, durable = self.sink, ExtentSet(self.durable_extents)
        if checksum and checksum[0] != "adler32":
            if durable:
                raise Unsupported("only an Adler-32 can be verified on a resumed upload")
            self.digest, self.is_resumable = create_digest(checksum[0]), False
        has_checksums = all(adler32 is not None for _, _, adler32 in durable)
        if durable and (has_checksums or checksum or sink.order is not Order.ANY):
            self._skipped_ranges = durable.to_range_set()
        if sink.order is not Order.ANY or self.digest:
            get_part = sink.part if sink.order is Order.PARTS else get_ordered_part
            next_offset = durable.end if sink.order is Order.SEQUENTIAL or self.digest else None
            self._assembler = PartAssembler(
                get_part, self._write_to_sink, next_offset, context.spill_area, self._job
            )

    def _write_to_sink(self, offset: int, data: Bytes, is_whole_part: bool = True) -> None:
        if self.digest:
            self.digest.update(data)
        if self.fingerprint:
            self.fingerprint.add_block(offset, data)
        length, checksum = len(data), compute_adler32(data)
        if not is_whole_part and self.sink.order is Order.SEQUENTIAL:
            self.is_resumable = False  # a resume could not start where this part ends
        self.sink.write(offset, data)
        if not is_whole_part:
            self._short_part = ((offset, offset + length, checksum),)
            return
        with self._extents_lock:
            self._unsynced.add(offset, offset + length, checksum)
            self._unsynced_bytes += length
        if len(self._unsynced) > MAX_EXTENTS:
            raise TransferProtocolError(f"the data arrives in more than {MAX_EXTENTS} separate pieces")
        if self._unsynced_bytes >= self._marker_bytes:
            self._start_checkpoint()

    def _start_checkpoint_if_due(self) -> None:
        interval = self._checkpoint_interval
        is_due = interval is not None and time.monotonic() - self._sync_time >= interval
        if self._stripe_extents or (self._unsynced_bytes and is_due):
            self._start_checkpoint()

    def _start_checkpoint(self) -> None:
        """Run a checkpoint on a worker thread, unless one is running, so that flushing overlaps receiving."""
        if self._checkpoint_lock.acquire(blocking=False):
            try:
                if not self._is_finished:
                    spawn(self._run_checkpoint)
                    return
            except RuntimeError:  # no thread could be started, and the next block or tick tries again
                pass
            self._checkpoint_lock.release()

    def _run_checkpoint(self) -> None:
        try:
            self.write_checkpoint()
        except BaseException as error:
            self._job.record_failure(error)
        finally:
            self._checkpoint_lock.release()
