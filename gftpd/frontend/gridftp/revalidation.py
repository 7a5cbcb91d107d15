"""Closes the GridFTP sessions whose credential has expired, or is revoked or unmapped."""

from collections.abc import Callable, Iterable

from twisted.internet import defer

from gftpd.auth.identity_mapper import IdentityMapper
from gftpd.auth.revalidation import (
    REVALIDATION_INTERVAL_SECONDS,
    REVALIDATION_TIMEOUT_MESSAGE,
    REVALIDATION_TIMEOUT_SECONDS,
    find_invalid_authorizations,
    log_access_ended,
)
from gftpd.auth.tokens.scopes import Authorization
from gftpd.dsi import Denied
from gftpd.frontend.gridftp.session import ControlSession
from gftpd.frontend.reactor_utils import reactor, run_in_thread, sleep
from gftpd.runtime.log import log_bug
from gftpd.wire.control_codec import Reply


async def revalidate_sessions_forever(
    mapper: IdentityMapper, get_sessions: Callable[[], Iterable[ControlSession]]
) -> None:
    """Revalidate the open sessions periodically in a worker thread, so that commands need no check."""
    while True:
        try:
            await _revalidate_sessions(mapper, get_sessions)
        except Exception as error:
            log_bug(error)
        await sleep(REVALIDATION_INTERVAL_SECONDS)


async def _revalidate_sessions(
    mapper: IdentityMapper, get_sessions: Callable[[], Iterable[ControlSession]]
) -> None:
    authorizations = [session.authorization for session in get_sessions() if session.authorization]

    def check_files() -> dict[Authorization, str]:
        mapper.find_problems()  # Logs the faulty lines of a new grid-mapfile, even if nobody logs in.
        return find_invalid_authorizations(authorizations, mapper.revalidate_authorization)

    try:
        reasons = await run_in_thread(check_files).addTimeout(REVALIDATION_TIMEOUT_SECONDS, reactor)
    except defer.TimeoutError:
        reasons = dict.fromkeys(authorizations, REVALIDATION_TIMEOUT_MESSAGE)
    if not reasons:
        return
    for session in list(get_sessions()):
        if session.authorization and (reason := reasons.get(session.authorization)):
            log_access_ended(session.authorization, session.connection.client_host, reason)
            session.authorization = None
            session.cancel_all(Denied(reason))
            session.connection.close(Reply(421, f"Permission denied: {reason}"))
