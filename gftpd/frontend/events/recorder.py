"""Records an event for every published file and for no other, even if a process crashes.

A pending event is durable before its node may publish. If the node's result never arrives, the event
is in doubt, and is resolved by comparing it with the file in storage.
"""

import errno
import itertools
from contextlib import closing

from twisted.internet.defer import Deferred, succeed

from gftpd.dsi import Entry, Failure, Identity
from gftpd.frontend.client_session import ClientSession
from gftpd.frontend.events.outbox import Outbox
from gftpd.frontend.nodes.connection import NodeConnection
from gftpd.frontend.nodes.pool import NodePool
from gftpd.frontend.reactor_utils import reactor, run_in_background, sleep
from gftpd.ipc.errors import describe_failure
from gftpd.ipc.messages import AddEvents, Checksum, Stat
from gftpd.runtime.backoff import get_backoff_seconds
from gftpd.runtime.log import log
from gftpd.state.path_locks import PathLocks
from gftpd.state.records import FileEvent, get_file_fingerprint

_NO_FILE_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)
_DENIAL_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTSUP, errno.EXDEV)
_BAD_NAME_ERRNOS = (*_NO_FILE_ERRNOS, errno.EEXIST, errno.ENOTEMPTY, errno.ENAMETOOLONG, errno.ELOOP)
_REJECTION_ERRNOS = (*_DENIAL_ERRNOS, *_BAD_NAME_ERRNOS, errno.EBADMSG, errno.EPROTO, errno.ERANGE)
"""The errors that prove a file was not published. After any other, it may be, now or later."""


class EventRecorder:
    def __init__(self, outbox: Outbox, pool: NodePool, path_locks: PathLocks) -> None:
        self._outbox, self._pool, self._path_locks = outbox, pool, path_locks
        self._publishing_calls: dict[tuple[NodeConnection, int], tuple[list[str], Identity]] = {}
        """The keys and identity of each `AddEvents` whose results have yet to arrive, by node and call."""
        self._in_doubt_keys: dict[str, set[str]] = {}
        """By path."""
        self._identities: dict[str, Identity] = {}
        """By the key of an event in doubt. They include the delegated credential, which is never stored."""

    def add_pending_events(self, node: NodeConnection, call: int, request: AddEvents) -> Deferred[None]:
        """Add the events of `request`. The result fires once they are durable."""
        events = {self._outbox.allocate_key(): event for event in request.events}
        self._publishing_calls[node, call] = list(events), request.identity
        return self._outbox.add_events(events)

    def resolve_events(
        self, node: NodeConnection, add_call: int, errnos: list[int], is_postponed: bool = False
    ) -> Deferred[None]:
        """Handle the results of publishing. The result fires once the confirmed events are saved."""
        if (node, add_call) not in self._publishing_calls:
            return succeed(None)
        keys, identity = self._publishing_calls.pop((node, add_call))
        published_keys = []
        for key, error_code in zip(keys, errnos, strict=True):
            event = self._outbox.events[key]
            if not error_code and event.size is not None and event.adler32:
                published_keys.append(key)
            elif error_code in _REJECTION_ERRNOS and event.replaced_file_fingerprint is None:
                self._withdraw_event(key)
            else:
                # A store that renames by copying can reject the delete after the copy has been published.
                self._identities[key] = identity
                self._add_in_doubt_event(key, may_be_published_later=error_code not in _REJECTION_ERRNOS)
        return self._confirm_events(published_keys, is_postponed) if published_keys else succeed(None)

    def release_events(self, node: NodeConnection) -> None:
        """Put the pending events of `node`, which is lost, in doubt."""
        for node_and_call in [key for key in self._publishing_calls if key[0] is node]:
            keys, identity = self._publishing_calls.pop(node_and_call)
            self._identities |= dict.fromkeys(keys, identity)
            self.resolve_in_doubt_events(keys)

    def resolve_in_doubt_events(self, keys: list[str]) -> None:
        for key in keys:
            self._add_in_doubt_event(key, may_be_published_later=True)

    def _confirm_events(self, keys: list[str], is_postponed: bool = False) -> Deferred[None]:
        for key in keys if self._in_doubt_keys else ():
            # An earlier attempt at this path would be mistaken for this one, and its file has been replaced.
            for other_key in self._in_doubt_keys.pop(self._outbox.events[key].path, set()) - {key}:
                self._withdraw_event(other_key)
            self._identities.pop(key, None)
        return self._outbox.mark_published(keys, is_postponed)

    def _withdraw_event(self, key: str) -> None:
        self._identities.pop(key, None)
        self._outbox.remove_events([key])

    def _add_in_doubt_event(self, key: str, may_be_published_later: bool) -> None:
        event = self._outbox.events[key]
        self._in_doubt_keys.setdefault(event.path, set()).add(key)
        run_in_background(self._resolve_from_file(key, event, may_be_published_later))

    async def _resolve_from_file(self, key: str, event: FileEvent, may_be_published_later: bool) -> None:
        """Inspect the file until it matches, or a timeout expires. A blocked node may still publish it."""
        start_time, last_error = reactor.seconds(), None
        for attempt_count in itertools.count(1):
            config = self._pool.config
            try:
                await self._inspect_file(key, event)
                timeout = config.limits.stall_timeout if may_be_published_later else 0
            except Failure as error:
                timeout = (
                    config.staging.expire_after if may_be_published_later else config.limits.stall_timeout
                )
                if last_error != (last_error := describe_failure(error).message):
                    log("events", path=event.path, error=f"cannot tell if it was published: {last_error}")
            keys = self._in_doubt_keys.get(event.path, set())
            if key not in keys:
                return
            if reactor.seconds() - start_time >= timeout:
                break
            await sleep(get_backoff_seconds(attempt_count))
        if may_be_published_later or last_error:
            log("events", path=event.path, result="withdrawn", error=last_error)
        self._withdraw_event(key)
        keys.remove(key)
        if not keys:
            del self._in_doubt_keys[event.path]

    async def _inspect_file(self, key: str, event: FileEvent) -> None:
        """Confirm the event if the file matches it. A shared path lock excludes writers meanwhile."""
        lock_key, granted = (self, key), Deferred[None]()
        self._path_locks.request_lock(
            lock_key, (event.path,), True, lambda: granted.callback(None), is_reentrant=True
        )
        try:
            await granted
            if key not in self._in_doubt_keys.get(event.path, ()):
                return
            with closing(ClientSession(self._pool, self._identities.get(key, event.owner))) as client:
                entry = await _find_entry(client, event.path)
                if (
                    not entry
                    or entry.is_dir
                    or not entry.size
                    or get_file_fingerprint(entry) == event.replaced_file_fingerprint
                ):
                    return
                adler32 = (await client.run_query(Checksum(event.path, "adler32", 0, None))).text
            is_match = event.size in (None, entry.size) and event.adler32 in (None, adler32)
            if is_match and key in self._in_doubt_keys.get(event.path, ()):
                event.size, event.adler32 = entry.size, adler32
                await self._confirm_events([key])
        finally:
            self._path_locks.release_lock(lock_key)


async def _find_entry(client: ClientSession, path: str) -> Entry | None:
    try:
        return (await client.run_query(Stat(path))).entry
    except Failure as error:
        if error.errno in _NO_FILE_ERRNOS:
            return None
        raise
