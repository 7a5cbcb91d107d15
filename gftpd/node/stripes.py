"""One node's part in a striped transfer."""

import errno
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue

from gftpd.auth.namespace import Namespace
from gftpd.auth.x509.trust_store import TrustStore
from gftpd.dsi import Direction, Sink, Source, Upload
from gftpd.ipc.errors import get_errno
from gftpd.ipc.messages import (
    ReceiveStripe,
    StripeCheckpoint,
    StripeFailed,
    StripeLayout,
    StripeTarget,
    TransferStarted,
)
from gftpd.ipc.rpc_job import RpcJob
from gftpd.net.channel import Channel
from gftpd.net.range_reader import select_stripe_blocks
from gftpd.net.receiving import Write
from gftpd.node.relay import listen_for_stripes, open_relay
from gftpd.runtime.job import POLL_SECONDS
from gftpd.storage.backends import run_cleanup
from gftpd.storage.export_operation import ExportOperation
from gftpd.storage.restart import RestartError
from gftpd.storage.session import StorageSession
from gftpd.storage.upload import UploadOperation
from gftpd.storage.upload_writer import UploadWriter
from gftpd.wire.ranges import ByteRange

Receive = Callable[[Write, int | None], None]
"""Passes this stripe's data to a write function. The second argument is the expected end of the file."""

_SMALL_SOURCE_BYTES = 8 << 20
_FAILED_STRIPES_TIMEOUT_SECONDS = 15.0


def get_stripe_ranges(
    layout: StripeLayout, source: Source, ranges: list[ByteRange], requested_range: ByteRange
) -> Iterator[ByteRange]:
    """Return the parts of `ranges` that the stripe `layout.index` sends."""
    block_size = source.piece_size if layout.block_size is None else layout.block_size
    if source.piece_size >= source.size > _SMALL_SOURCE_BYTES:
        block_size = 0  # the source reads from its start on every request, so each stripe makes only one
    origin, end = requested_range
    relative_ranges = [(start - origin, stop - origin) for start, stop in ranges]
    blocks = select_stripe_blocks(
        relative_ranges, layout.index, layout.count, block_size or -(-(end - origin) // layout.count)
    )
    return ((start + origin, stop + origin) for start, stop in blocks)


def receive_as_primary(
    upload: UploadOperation,
    secondary_count: int,
    channel: Channel,
    trust_store: TrustStore,
    receive: Receive,
    job: RpcJob,
    write: Write,
) -> None:
    """Start the secondary stripes, receive this stripe's data, and wait until all stripes have ended.

    They write to the staging file if the sink accepts any order, and otherwise relay their blocks here.
    `write` takes the blocks that arrive on this node.
    """
    writer, parameters = upload.writer, upload.parameters
    job.inbox, job.on_stripe_checkpoint = SimpleQueue(), writer.add_stripe_extents
    is_shared = writer.accepts_any_order and writer.is_resumable and bool(upload.staging_name)
    if is_shared:
        writer.sink.sync()  # makes the staging file visible on other hosts
    if is_shared and writer.sink.token:
        job.send_report(
            TransferStarted(stripe_target=StripeTarget(parameters, upload.staging_name, writer.sink.token))
        )
        try:
            receive(write, parameters.expected_end)
        except BaseException as error:
            cause = job.record_failure(error)
            job.send_report(StripeFailed(get_errno(cause), str(cause)))
        _wait_for_secondary_stripes(job)
        return
    with ExitStack() as cleanup:

        def receive_all_stripes() -> None:
            relays = listen_for_stripes(
                secondary_count,
                channel.address.host,
                channel.options,
                trust_store,
                write,
                job,
                cleanup,
            )
            job.send_report(TransferStarted(stripe_target=StripeTarget(parameters, relays=relays)))
            receive(write, parameters.expected_end)

        job.run_and_join_workers(receive_all_stripes)
    _wait_for_secondary_stripes(job)


def _wait_for_secondary_stripes(job: RpcJob) -> None:
    """Wait for `StripesEnded` even if the job has failed, so that their last checkpoints are recorded."""
    assert job.inbox
    deadline = math.inf
    while (now := time.monotonic()) < deadline:
        job.record_activity()
        if job.failure:
            deadline = min(deadline, now + _FAILED_STRIPES_TIMEOUT_SECONDS)
        with suppress(Empty):
            job.inbox.get(timeout=POLL_SECONDS)
            break
    job.raise_if_failed()


def receive_as_secondary(
    storage: StorageSession,
    request: ReceiveStripe,
    channel: Channel,
    trust_store: TrustStore,
    receive: Receive,
    job: RpcJob,
) -> None:
    target, parameters = request.target, request.target.parameters
    if target.relays:
        with open_relay(target.relays[request.secondary_index], channel.options, trust_store, job) as write:
            receive(write, parameters.expected_end)
        return

    def open_sink(operation: ExportOperation) -> Sink:
        operation.start_transfer(Direction.RECEIVE, storage.is_encrypted)
        may_replace = parameters.request.replace and not operation.export.write_once
        upload = Upload(
            target.stage, parameters.file_size, target.resume_token, may_replace, is_secondary_stripe=True
        )
        try:
            return operation.dsi.recv(operation.path, upload)
        except OSError as error:
            if get_errno(error) != errno.ENOENT:
                raise
            raise RestartError("this node's storage is not the same as the other nodes'") from None

    operation, sink = storage.begin_operation(
        parameters.request.path, Namespace.authorize_write, job, open_sink
    )
    try:
        writer = UploadWriter(
            sink, parameters, job, storage.context, lambda new: job.send_report(StripeCheckpoint(new))
        )
        try:
            receive(writer.write, parameters.expected_end)
        except BaseException as error:
            job.record_failure(error)
        writer.finish_writes()
        writer.write_checkpoint()
        job.raise_if_failed()
    except BaseException as error:
        raise job.record_failure(error) from None
    finally:
        run_cleanup(sink.suspend)
        operation.close(is_success=job.failure is None)
