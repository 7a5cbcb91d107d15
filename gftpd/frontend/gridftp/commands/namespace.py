"""Handlers for the commands that change files and directories."""

import posixpath
import re

from gftpd import dsi
from gftpd.auth.namespace import MAX_PATH_LENGTH
from gftpd.frontend.gridftp.commands.arguments import parse_argument, parse_number, split_fields
from gftpd.frontend.gridftp.commands.metadata import quote_path, stat_path
from gftpd.frontend.gridftp.session import CommandError, ControlSession, NodeQuery
from gftpd.ipc.messages import RunCommand
from gftpd.storage.audit import Requester, create_audit_record, find_export, mark_failed
from gftpd.wire.control_codec import Reply
from gftpd.wire.listing_format import parse_time

_LONG_UTIME = re.compile(r"(.+) \d{14} (\d{14}) \d{14} UTC")
_OK_REPLY = Reply(250, "OK.")


def _create_query(command: dsi.Command, reply: Reply = _OK_REPLY, is_recursive: bool = False) -> NodeQuery:
    return NodeQuery(RunCommand(command, is_recursive), lambda _result: reply)


def _audit_failure(session: ControlSession, operation: str, path: str, failure: dsi.Failure) -> None:
    """Audit a change that fails before it is sent to a node."""
    requester = Requester(session.client.identity, "gridftp", session.client.host)
    record = create_audit_record(requester, operation, path, find_export(session.endpoint.namespace, path))
    session.endpoint.tracker.record_audit([mark_failed(record, failure)])


def _resolve_path(session: ControlSession, operation: str, path: str) -> str:
    """Return the absolute form of `path`. Audit the rejection of `operation` if the path is invalid."""
    try:
        return session.resolve_path(path)
    except dsi.Failure as failure:
        _audit_failure(session, operation, path[:MAX_PATH_LENGTH], failure)
        raise


def handle_mkd(session: ControlSession, path: str) -> NodeQuery:
    path = _resolve_path(session, "mkdir", path)
    return _create_query(dsi.MakeDirectory(path), Reply(257, f"{quote_path(path)} created."))


def handle_rmd(session: ControlSession, path: str) -> NodeQuery:
    return _create_query(dsi.RemoveDirectory(_resolve_path(session, "rmdir", path)))


def handle_site_rdel(session: ControlSession, path: str) -> NodeQuery:
    return _create_query(dsi.RemoveDirectory(_resolve_path(session, "rmdir", path)), is_recursive=True)


def handle_dele(session: ControlSession, path: str) -> NodeQuery:
    return _create_query(dsi.Delete(_resolve_path(session, "delete", path)))


async def handle_rnfr(session: ControlSession, path: str) -> Reply:
    session.rename_from = None
    path = _resolve_path(session, "rename", path)
    try:
        await stat_path(session, path)
    except dsi.Failure as failure:
        _audit_failure(session, "rename", path, failure)
        raise
    session.rename_from = path
    return Reply(350, "Send RNTO.")


def handle_rnto(session: ControlSession, path: str) -> NodeQuery:
    source, session.rename_from = session.rename_from, None
    if source is None:
        raise CommandError(503, "Send RNFR first.")
    return _create_query(dsi.Rename(source, _resolve_path(session, "rename", path)))


def _parse_set_time(session: ControlSession, argument: str) -> tuple[dsi.SetTime, Reply]:
    """Return the command for a time and a path, and MFMT's reply to it."""
    timestamp, path = split_fields(argument, 2, "a time and a path")
    command = dsi.SetTime(_resolve_path(session, "utime", path), parse_argument(parse_time, timestamp))
    return command, Reply(213, f"Modify={timestamp}; {path}")


def handle_mfmt(session: ControlSession, argument: str) -> NodeQuery:
    return _create_query(*_parse_set_time(session, argument))


def handle_site_utime(session: ControlSession, argument: str) -> NodeQuery:
    match = _LONG_UTIME.fullmatch(argument)  # as lftp sends it
    command, _ = _parse_set_time(session, f"{match[2]} {match[1]}" if match else argument)
    return _create_query(command)


def handle_site_chmod(session: ControlSession, argument: str) -> NodeQuery:
    mode, path = split_fields(argument, 2, "a mode and a path")
    if not re.fullmatch("0*[0-7]{1,4}", mode):
        raise CommandError(501, "Expected an octal mode such as 0644.")
    return _create_query(dsi.SetMode(_resolve_path(session, "chmod", path), int(mode, 8)))


def handle_site_chgrp(session: ControlSession, argument: str) -> NodeQuery:
    group, path = split_fields(argument, 2, "a group and a path")
    return _create_query(dsi.SetGroup(_resolve_path(session, "chgrp", path), group))


def handle_site_trnc(session: ControlSession, argument: str) -> NodeQuery:
    size, path = split_fields(argument, 2, "a length and a path")
    return _create_query(dsi.Truncate(_resolve_path(session, "truncate", path), parse_number(size)))


def handle_site_symlinkfrom(session: ControlSession, target: str) -> Reply:
    session.link_target = target
    return Reply(350, "Send SITE SYMLINKTO.")


def handle_site_symlinkto(session: ControlSession, path: str) -> NodeQuery:
    target, session.link_target = session.link_target, None
    if target is None:
        raise CommandError(503, "Send SITE SYMLINKFROM first.")
    link = _resolve_path(session, "symlink", path)
    return _create_query(
        dsi.MakeLink(link, _resolve_path(session, "symlink", posixpath.join(posixpath.dirname(link), target)))
    )
