"""Handlers for the commands that read metadata, checksums and listings over the control channel."""

import time
from collections.abc import Awaitable, Callable

from gftpd.dsi import Entry, GetSpace
from gftpd.frontend.gridftp.commands.arguments import parse_argument, parse_length, parse_number, split_fields
from gftpd.frontend.gridftp.commands.transfers import strip_ls_flags
from gftpd.frontend.gridftp.reply_queue import ReplySlot
from gftpd.frontend.gridftp.session import ControlSession, NodeQuery
from gftpd.frontend.nodes.connection import MessageHandler, PendingResult
from gftpd.frontend.reactor_utils import run_in_background, run_in_thread
from gftpd.ipc import messages
from gftpd.ipc.messages import CallResult, ListFormat
from gftpd.state.usage import UNKNOWN_FREE_BYTES
from gftpd.wire.checksums import parse_algorithm
from gftpd.wire.control_codec import Reply, format_body_line
from gftpd.wire.listing_format import are_owner_names_cached, format_fact_line, format_time
from gftpd.wire.markers import create_status_marker


async def stat_path(session: ControlSession, path: str) -> Entry:
    call_result = await session.client.run_query(messages.Stat(session.resolve_path(path)))
    assert call_result.entry
    return call_result.entry


def quote_path(path: str) -> str:
    return '"' + path.replace('"', '""') + '"'


def _query_entry(
    session: ControlSession, path: str, create_reply: Callable[[Entry], Reply | Awaitable[Reply]]
) -> NodeQuery:
    def pass_entry(result: CallResult) -> Reply | Awaitable[Reply]:
        assert result.entry
        return create_reply(result.entry)

    return NodeQuery(messages.Stat(session.resolve_path(path)), pass_entry)


def handle_size(session: ControlSession, path: str) -> NodeQuery:
    return _query_entry(session, path, lambda entry: Reply(213, str(entry.size)))


def handle_mdtm(session: ControlSession, path: str) -> NodeQuery:
    return _query_entry(session, path, lambda entry: Reply(213, format_time(int(entry.mtime))))


def handle_mlst(session: ControlSession, path: str) -> NodeQuery:
    name, facts = path or session.directory, session.options.facts

    def format_reply(entry: Entry) -> Reply:
        return Reply(250, "Status follows.", [format_fact_line(entry, name, facts)])

    def create_reply(entry: Entry) -> Reply | Awaitable[Reply]:
        return format_reply(entry) if are_owner_names_cached(entry) else run_in_thread(format_reply, entry)

    return _query_entry(session, path, create_reply)


def handle_pwd(session: ControlSession, _argument: str) -> Reply:
    return Reply(257, f"{quote_path(session.directory)} is the current directory.")


async def handle_cwd(session: ControlSession, path: str) -> Reply:
    if not (await stat_path(session, path)).is_dir:
        raise NotADirectoryError
    session.directory = session.resolve_path(path)
    return Reply(250, "Directory changed.")


async def handle_cdup(session: ControlSession, _argument: str) -> Reply:
    return await handle_cwd(session, "..")


async def handle_site_usage(session: ControlSession, argument: str) -> Reply:
    path = (
        split_fields(argument, 3, "TOKEN, its name and a path")[2]
        if argument.startswith("TOKEN ")
        else argument
    )
    call_result = await session.client.run_query(messages.RunCommand(GetSpace(session.resolve_path(path))))
    assert call_result.space
    used_bytes, free_bytes = call_result.space.used, call_result.space.free
    total_bytes = UNKNOWN_FREE_BYTES if free_bytes == UNKNOWN_FREE_BYTES else used_bytes + free_bytes
    return Reply(250, f"USAGE {used_bytes} FREE {free_bytes} TOTAL {total_bytes}")


async def handle_cksm(session: ControlSession, argument: str) -> Reply:
    name, offset, length_text, path = split_fields(
        argument, 4, "an algorithm, an offset, a length and a path"
    )
    slot, interval, marker_time = session.slot, session.options.checksum_marker_interval, time.time()
    algorithm = parse_argument(parse_algorithm, name)
    query = messages.Checksum(
        session.resolve_path(path), algorithm, parse_number(offset), parse_length(length_text)
    )

    def send_status_marker(report: messages.ToFrontEnd) -> None:
        nonlocal marker_time
        if interval and isinstance(report, messages.ProgressReport) and time.time() - marker_time >= interval:
            marker_time = time.time()
            slot.send_reply(create_status_marker(marker_time, report.bytes_transferred).encode())

    return Reply(213, (await run_abortable_query(session, query, send_status_marker)).text)


async def handle_mlsc(session: ControlSession, path: str) -> Reply:
    return await _list_in_reply(session, 250, path, ListFormat.FACTS)


async def handle_stat(session: ControlSession, argument: str) -> Reply:
    if argument:
        return await _list_in_reply(session, 213, strip_ls_flags(argument), ListFormat.LONG)
    options = session.options
    state = f"TYPE {'A' if options.is_ascii else 'I'}, MODE {'E' if options.is_mode_e else 'S'}"
    return Reply(211, "Session status.", [f"Logged in as {session.client.identity.user}", state])


async def _list_in_reply(session: ControlSession, code: int, path: str, list_format: ListFormat) -> Reply:
    """Send the listing of `path` as one multi-line reply.

    The node sends a batch only once the previous one is written, so memory use is constant.
    """
    slot, connection, has_first_line = session.slot, session.connection, False
    listing = messages.Listing(session.resolve_path(path), list_format, session.options.facts)

    async def forward_lines(lines: list[str]) -> None:
        nonlocal has_first_line
        has_first_line = has_first_line or _send_first_line(slot, code)
        for line in lines:
            slot.send_reply(format_body_line(line))
        await connection.changed.wait_until(lambda: not (connection.is_congested and connection.is_open))
        if session.query:
            session.query.send(messages.ContinueCall())

    def on_report(report: messages.ToFrontEnd) -> None:
        if isinstance(report, messages.ListingBatch):
            run_in_background(forward_lines(report.lines))

    try:
        await run_abortable_query(session, messages.ReadListing(listing), on_report)
    except OSError:
        if has_first_line:  # the reply code was sent, so only a disconnect can report the failure
            connection.close()
        raise
    if not has_first_line:
        _send_first_line(slot, code)
    return Reply(code, "End.")


def _send_first_line(slot: ReplySlot, code: int) -> bool:
    slot.send_reply(Reply(code, "Listing follows.").encode_first_line())
    return True


async def run_abortable_query(
    session: ControlSession, query: messages.Query, on_report: MessageHandler
) -> CallResult:
    result = PendingResult(on_report)
    session.query = await session.client.start_query(query, result)
    try:
        return await result.wait()
    finally:
        session.query = None
