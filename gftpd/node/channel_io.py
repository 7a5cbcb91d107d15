"""Sends or receives the data of one GridFTP transfer in its channel's mode: MODE E, stream or ASCII."""

from collections.abc import Iterable
from contextlib import closing

from gftpd.dsi import Bytes, Filter, Source
from gftpd.ipc.messages import (
    ChannelParameters,
    SendFile,
    UploadRequest,
)
from gftpd.ipc.rpc_job import RpcJob
from gftpd.net import ascii_mode
from gftpd.net.channel import ActiveChannel, Channel, PassiveChannel
from gftpd.net.connection import Connection
from gftpd.net.range_reader import read_ranges
from gftpd.net.receiving import (
    TransferProtocolError,
    Write,
    receive_blocks,
    receive_stream,
)
from gftpd.net.sending import end_blocks, send_blocks, send_chunks, send_stream
from gftpd.node.stripes import get_stripe_ranges
from gftpd.storage.filters import read_filtered
from gftpd.storage.restart import RestartError
from gftpd.wire.ranges import ByteRange, RangeSet

_UNVERIFIED_PREFIX_BYTES = 64 << 10


def send_source_ranges(
    channel: Channel,
    request: SendFile,
    source: Source,
    ranges: list[ByteRange],
    requested_range: ByteRange,
    job: RpcJob,
) -> None:
    parameters = request.channel
    if parameters.is_mode_e:
        assert isinstance(channel, ActiveChannel)
        stripe_ranges: Iterable[ByteRange] = ranges
        if request.layout:
            job.notify_before_wait()  # the other stripes start only after this report
            stripe_ranges = get_stripe_ranges(request.layout, source, ranges, requested_range)
        send_blocks(
            channel.open_streams(job, parameters.stream_count), source, stripe_ranges, requested_range, job
        )
    elif parameters.is_ascii:
        with closing(read_ranges(source, ranges)) as chunks:
            send_generated(channel, parameters, ascii_mode.encode_line_ends(chunks), job)
    else:
        send_stream(channel.open_stream(job, receiving=False), source, ranges, job)
        channel.close()


def send_filtered(
    channel: Channel, request: SendFile, source: Source, data_filter: Filter, job: RpcJob
) -> None:
    """Send the output of `data_filter`. A secondary stripe sends only its end of file."""
    with closing(read_filtered(source, data_filter, job)) as output:
        chunks: Iterable[Bytes] = () if request.layout and request.layout.index else output
        if request.channel.is_ascii:
            chunks = ascii_mode.encode_line_ends(chunks)
        send_generated(channel, request.channel, chunks, job)


def send_generated(
    channel: Channel, parameters: ChannelParameters, chunks: Iterable[Bytes], job: RpcJob
) -> None:
    """Send data whose length is not known in advance."""
    job.notify_before_wait()
    if parameters.is_mode_e:
        assert isinstance(channel, ActiveChannel)
        connections = channel.open_streams(job, parameters.stream_count)
        send_chunks(connections[0], chunks, True, job)
        end_blocks(connections)
    else:
        send_chunks(channel.open_stream(job, receiving=False), chunks, False, job)
        channel.close()


def receive_data(
    channel: Channel,
    parameters: ChannelParameters,
    request: UploadRequest,
    job: RpcJob,
    write: Write,
    expected_end: int | None,
) -> None:
    job.get_peer_host = channel.get_peer_host
    if expected_end is not None:
        job.expected_bytes = max(expected_end - request.offset - count_bytes(request.restart_ranges), 0)
    if parameters.is_mode_e:
        assert isinstance(channel, PassiveChannel)
        receive_blocks(channel, write, job)
        return
    may_be_empty = (expected_end or 0) <= request.restart_offset
    connection = channel.open_stream(job, receiving=True, may_be_empty=may_be_empty)
    # Any host can connect to a passive port, and without DCAU only the size tells it from the sender.
    is_unverified = isinstance(channel, PassiveChannel) and not channel.is_trusted(connection)
    if is_unverified and request.size is None and connection.unread:
        raise TransferProtocolError(
            "unauthenticated stream data from a host other than the client's needs ALLO;"
            " or use DCAU A or MODE E"
        )
    if is_unverified:
        _check_unverified_prefix(connection, request, expected_end, parameters.is_ascii)
    if parameters.is_ascii:
        decoder = ascii_mode.AsciiDecoder(write)
        receive_stream(connection, decoder.write, 0, job)
        decoder.flush()
        if is_unverified:  # ALLO may count each line end as one byte or as two
            _check_unverified_size(decoder.byte_count, request)
            if job.bytes_transferred < (request.size or 0):
                raise _build_short_data_error(job.bytes_transferred, request.size or 0)
    else:
        receive_stream(connection, write, request.restart_offset, job)
        if is_unverified:
            _check_unverified_size(job.bytes_transferred, request)
    channel.close()


def _check_unverified_prefix(
    connection: Connection, request: UploadRequest, expected_end: int | None, is_ascii: bool
) -> None:
    """Reject a short stray message before it is written, since a resume would retain its bytes."""
    expected_bytes = ((request.size if is_ascii else expected_end) or 0) - request.restart_offset
    while len(connection.unread) < min(expected_bytes, _UNVERIFIED_PREFIX_BYTES):
        if not connection.receive_more():
            raise _build_short_data_error(len(connection.unread), expected_bytes)
    line_end_count = bytes(connection.unread).count(b"\r\n") if is_ascii else 0
    _check_unverified_size(len(connection.unread) - line_end_count, request)


def _build_short_data_error(byte_count: int, expected_bytes: int) -> TransferProtocolError:
    return TransferProtocolError(
        f"the unauthenticated data ends after {byte_count} of {expected_bytes} bytes"
    )


def _check_unverified_size(byte_count: int, request: UploadRequest) -> None:
    if byte_count > (request.size or 0):
        raise TransferProtocolError(f"{byte_count} unauthenticated bytes arrived after ALLO {request.size}")


def count_bytes(ranges: Iterable[ByteRange]) -> int:
    return sum(end - start for start, end in ranges)


def get_remaining_ranges(
    requested_range: ByteRange, restart_ranges: tuple[ByteRange, ...]
) -> list[ByteRange]:
    start, end = requested_range
    if not restart_ranges:
        return [requested_range] if start < end else []
    if start + restart_ranges[-1][1] > end:
        raise RestartError("the restart point lies past the end of the file")
    return RangeSet((start + first, start + last) for first, last in restart_ranges).find_gaps(start, end)
