"""The handler for SITE STAGE, which follows the HPSS DSI of the Globus server."""

import errno

from gftpd.dsi import Failure
from gftpd.frontend.gridftp.commands.arguments import parse_number, split_fields
from gftpd.frontend.gridftp.commands.metadata import run_abortable_query
from gftpd.frontend.gridftp.session import ControlSession
from gftpd.ipc.errors import describe_failure
from gftpd.ipc.messages import StageFile
from gftpd.wire.control_codec import Reply

MAX_WAIT_SECONDS = 60
_TRANSIENT_ERRNOS = (errno.EAGAIN, errno.EBUSY, errno.ECANCELED)


async def handle_site_stage(session: ControlSession, argument: str) -> Reply:
    seconds, path = split_fields(argument, 2, "a number of seconds and a path")
    timeout = min(parse_number(seconds), MAX_WAIT_SECONDS)
    try:
        query = StageFile(session.resolve_path(path), timeout)
        [result] = (await run_abortable_query(session, query, lambda _: None)).file_results
    except Failure as error:
        if error.errno in _TRANSIENT_ERRNOS:
            raise
        # Clients take any 4xx reply to mean "pending", and 50x to mean "no tape".
        return Reply(550, describe_failure(error).message)
    return (
        Reply(250, "The file is online.") if result.is_online else Reply(450, "The file is being recalled.")
    )
