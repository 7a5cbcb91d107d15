"""The commands that use a data channel. Each starts a transfer, which sends its own replies."""

import re
import time

from msgspec.structs import replace

from gftpd.auth.namespace import Namespace, is_normalized_path
from gftpd.dsi import Direction, Invalid, Unsupported
from gftpd.frontend.gridftp.session import NO_PENDING_OPTIONS, ControlSession
from gftpd.frontend.gridftp.transfer import GridFTPTransfer
from gftpd.ipc import messages
from gftpd.ipc.messages import ChannelParameters, ListFormat, TransferInfo, WriteMode
from gftpd.wire.control_codec import Reply
from gftpd.wire.ranges import ByteRange

_ERET_RANGE = re.compile(r"P +([0-9]{1,18}) +(-1|[0-9]{1,18}) (.+)", re.IGNORECASE)
_MODULE = re.compile(r'([\w.-]+)="(.*?)" (.+)', re.DOTALL)  # without the flag it can take quadratic time
_ESTO_OFFSET = re.compile(r"A +([0-9]{1,18}) (.+)", re.IGNORECASE)
_LS_FLAGS = re.compile(r"-[aAlLdFR1]+(?: +(?:\*$)?|$)")


def handle_retr(session: ControlSession, path: str) -> None:
    if not _repeat_transfer(session, "RETR", path):
        _start_download(session, "RETR", path)


def handle_eret(session: ControlSession, argument: str) -> None:
    if match := _ERET_RANGE.fullmatch(argument):
        _start_download(session, "ERET", match[3], int(match[1]), None if match[2] == "-1" else int(match[2]))
    elif match := _MODULE.fullmatch(argument):
        _start_download(session, "ERET", match[3], module=(match[1], match[2]))
    else:
        error = Invalid('expected P OFFSET LENGTH PATH, or MODULE="ARGUMENTS" PATH')
        _create_transfer(session, Direction.SEND, "ERET", "", error=error)


def handle_stor(session: ControlSession, path: str) -> None:
    if not _repeat_transfer(session, "STOR", path):
        _start_upload(session, "STOR", path, WriteMode.STAGE)


def handle_appe(session: ControlSession, path: str) -> None:
    _start_upload(session, "APPE", path, WriteMode.APPEND)


def handle_esto(session: ControlSession, argument: str) -> None:
    if match := _ESTO_OFFSET.fullmatch(argument):
        _start_upload(session, "ESTO", match[2], WriteMode.PATCH, int(match[1]))
    elif match := _MODULE.fullmatch(argument):
        _start_upload(session, "ESTO", match[3], WriteMode.STAGE, module=(match[1], match[2]))
    else:
        error = Invalid('expected A OFFSET PATH, or MODULE="ARGUMENTS" PATH')
        _create_transfer(session, Direction.RECEIVE, "ESTO", "", error=error)


def handle_list(session: ControlSession, argument: str) -> None:
    _start_listing(session, "LIST", strip_ls_flags(argument), ListFormat.LONG)


def handle_nlst(session: ControlSession, argument: str) -> None:
    _start_listing(session, "NLST", strip_ls_flags(argument), ListFormat.NAMES)


def handle_mlsd(session: ControlSession, path: str) -> None:
    _start_listing(session, "MLSD", path, ListFormat.FACTS)


def handle_mlsr(session: ControlSession, path: str) -> None:
    _start_listing(session, "MLSR", path, ListFormat.FACTS)


def handle_abor(_session: ControlSession, _argument: str) -> Reply:
    """Confirm the abort. The interpreter has cancelled the running commands, and they have replied."""
    return Reply(226, "Abort successful.")


def strip_ls_flags(argument: str) -> str:
    """Remove the `ls` flags that many clients send. A name that resembles them is listed as ./-l."""
    match = _LS_FLAGS.match(argument)
    return argument[match.end() :] if match else argument


def _repeat_transfer(session: ControlSession, verb: str, path: str) -> bool:
    """Start a transfer that differs from the previous one only in its file. Return False for any other."""
    template, pending = session.transfer_template, session.pending_options
    if not (
        template
        and template.info.verb == verb
        and template.stripes is session.channels.stripes
        and template.namespace is session.endpoint.namespace
        and not pending.restart_ranges
        and path.startswith(template.path_prefix)
        and is_normalized_path(path)
    ):
        return False
    session.pending_options = NO_PENDING_OPTIONS
    channel, previous = template.channels[bool(session.replies.slots)], template.request
    request: messages.TransferRequest
    if type(previous) is messages.ReceiveFile:
        upload = replace(
            previous.upload, path=path, size=pending.size, checksum=pending.checksum, restart_ranges=()
        )
        request = messages.ReceiveFile(channel, upload)
    else:
        request = messages.SendFile(channel, path)
    info = replace(template.info, path=path, start_time=time.time())
    GridFTPTransfer(session, info, template.export).start_from_template(template, request)
    return True


def _start_download(
    session: ControlSession,
    verb: str,
    path: str,
    offset: int = 0,
    length: int | None = None,
    module: tuple[str, str] | None = None,
) -> None:
    restart_ranges, block_size = session.pending_options.restart_ranges, session.options.stripe_block_size

    def create_request(channel: ChannelParameters, stripe_count: int) -> messages.SendFile:
        assert transfer
        layout = messages.StripeLayout(0, stripe_count, block_size) if stripe_count > 1 else None
        return messages.SendFile(channel, transfer.info.path, offset, length, restart_ranges, module, layout)

    if transfer := _create_transfer(session, Direction.SEND, verb, path):
        transfer.start(create_request)


def _start_upload(
    session: ControlSession,
    verb: str,
    path: str,
    mode: WriteMode,
    offset: int = 0,
    module: tuple[str, str] | None = None,
) -> None:
    options, pending = session.options, session.pending_options

    def create_request(channel: ChannelParameters, stripe_count: int) -> messages.ReceiveFile:
        assert transfer
        interval = options.restart_marker_interval
        request = messages.UploadRequest(
            transfer.info.path,
            pending.size,
            mode,
            pending.checksum,
            True,
            session.endpoint.config.gridftp.marker_interval if interval is None else interval,
            # Plain FTP clients take a marker for the final reply, so in stream mode they must send TREV.
            options.is_mode_e or interval is not None,
            not options.is_mode_e,
            offset,
            pending.restart_ranges,
        )
        return messages.ReceiveFile(channel, request, stripe_count - 1, module)

    if transfer := _create_transfer(session, Direction.RECEIVE, verb, path):
        transfer.start(create_request)


def _start_listing(session: ControlSession, verb: str, path: str, list_format: ListFormat) -> None:
    if transfer := _create_transfer(session, Direction.SEND, verb, path, is_listing=True):
        listing = messages.Listing(transfer.info.path, list_format, session.options.facts, verb == "MLSR")
        transfer.start(lambda channel, _stripe_count: messages.SendListing(channel, listing))


def _create_transfer(
    session: ControlSession,
    direction: Direction,
    verb: str,
    path: str,
    is_listing: bool = False,
    error: Exception | None = None,
) -> GridFTPTransfer | None:
    """Authorize a transfer and return it. If that fails, or `error` is given, log and reject it."""
    client, options, channels = session.client, session.options, session.channels
    restart_ranges, session.pending_options = session.pending_options.restart_ranges, NO_PENDING_OPTIONS
    export = None
    try:
        path = session.resolve_path(path.lstrip(" "))  # JGlobus sends two spaces after the verb
        if not (is_listing or error):
            if restart_ranges and not options.is_mode_e:
                _check_stream_restart(restart_ranges, direction, options.is_ascii)
            authorize = Namespace.authorize_read if direction is Direction.SEND else Namespace.authorize_write
            export = authorize(session.endpoint.namespace, client.identity, path).export
    except OSError as denial:
        error = denial
    info = TransferInfo(
        client.identity,
        client.host,
        direction,
        verb,
        path,
        export.path if export else "",
        time.time(),
        options.stream_count if options.is_mode_e else 1,
        task=options.task_id,
        buffer_size=options.buffer_size,
        data_peer=channels.stripes[0].address.host if channels.stripes and not channels.is_passive else None,
    )
    transfer = GridFTPTransfer(session, info, export)
    if error:
        transfer.reject_with_error(error)
        return None
    return transfer


def _check_stream_restart(
    restart_ranges: tuple[ByteRange, ...], direction: Direction, is_ascii: bool
) -> None:
    if is_ascii:
        raise Unsupported("a restart needs TYPE I")
    if direction is Direction.RECEIVE and (len(restart_ranges) > 1 or restart_ranges[0][0]):
        raise Unsupported("in stream mode an upload restarts from one offset")
