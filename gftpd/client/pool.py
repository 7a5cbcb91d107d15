"""A pool of logged-in sessions, because a login costs more than most commands."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gftpd.client.control import ControlChannel
from gftpd.client.credentials import CredentialLoader
from gftpd.client.errors import LoginError, get_error_message, is_transient
from gftpd.client.location import ServerAddress
from gftpd.client.session import FtpSession
from gftpd.runtime.job import Job


class SessionPool:
    def __init__(self, credentials: CredentialLoader, timeout: float, encrypt: bool, passive: bool) -> None:
        self.credentials, self.timeout, self.encrypt, self.passive = credentials, timeout, encrypt, passive
        self.passive_only_servers: set[ServerAddress] = set()
        self.short_download_counts: Counter[ServerAddress] = Counter()
        self._idle: dict[ServerAddress, list[FtpSession]] = {}
        self._pid = os.getpid()

    @contextmanager
    def acquire_session(self, server: ServerAddress, job: Job) -> Iterator[FtpSession]:
        """Yield an idle or new session. An exception closes it, which also aborts a running transfer."""
        job.raise_if_failed()
        if self._pid != os.getpid():
            self.close()
        idle = self._idle
        session = self._pop_idle_session(server) or self._log_in(server, job)
        session.control.connection.check_cancelled = job.raise_if_failed
        try:
            yield session
        except BaseException:
            session.close()
            raise
        if idle is self._idle:
            idle.setdefault(server, []).append(session)
        else:  # the pool was closed meanwhile
            session.close()

    def close(self) -> None:
        """Close all idle sessions. A forked process only closes its copies of the parent's descriptors."""
        idle, self._idle = self._idle, {}
        is_forked, self._pid = self._pid != os.getpid(), os.getpid()
        for sessions in list(idle.values()):
            for session in sessions:
                session.close(cleanly=not is_forked)

    def _pop_idle_session(self, server: ServerAddress) -> FtpSession | None:
        with suppress(LookupError):
            while not (session := self._idle[server].pop()).is_usable:
                session.close()
            return session
        return None

    def _log_in(self, server: ServerAddress, job: Job) -> FtpSession:
        credential = self.credentials.load_credential() if server.scheme == "gsiftp" else None
        session = FtpSession(ControlChannel(server, self.timeout, job.raise_if_failed))
        try:
            session.log_in(self.credentials, credential)
        except BaseException as error:
            session.close()
            if isinstance(error, OSError) and is_transient(error):
                hint = "check the port, or try again later"
                raise LoginError(
                    f"cannot log in to {server}: {get_error_message(error)}; {hint}", error.errno
                ) from None
            raise
        return session
